//! One sink of a group.

use chunkline_connector::sink::{
    Commit, ItemIndex, ItemOutcome, OpenContext, Setup, Sink, SinkChunk, UnwrittenItems,
};
use chunkline_core::error::Result;
use chunkline_core::item::{Row, Value};
use itertools::Itertools;

use super::projection::{ProjectedChunk, Projection, ReturnedValues};
use super::returning::{Returning, RowReader};
use crate::sink::{SinkSettings, SqlSink, WriteSet};

pub(super) struct Member {
    pub sink: SqlSink,
    projection: Projection,
    pub returning: Returning,
}

/// The result of one write to a member's table.
#[derive(Default)]
pub(super) struct MemberWrite {
    pub written_rows: Vec<Row>,
    /// The item of each of `written_rows`.
    pub written_items: Vec<ItemIndex>,
    /// The items that no sink of the group may write.
    pub unwritten_items: UnwrittenItems,
    /// Whether the table has rows of `unwritten_items`.
    pub needs_rollback: bool,
}

impl MemberWrite {
    /// Returns the written rows of the chunk at `chunk_index`.
    pub fn get_chunk_rows(&self, chunk_index: usize) -> &[Row] {
        let find_start = |chunk| self.written_items.partition_point(|item| item.chunk < chunk);
        &self.written_rows[find_start(chunk_index)..find_start(chunk_index + 1)]
    }
}

impl Member {
    /// `setup.input` contains the processors' `processed_field_count` output fields, followed by the fields that
    /// earlier sinks return.
    pub async fn new(
        index: usize,
        setup: &Setup<'_>,
        processed_field_count: usize,
    ) -> Result<Self> {
        let mut options: SinkSettings = setup.settings.parse()?;
        let projection = Projection::new(&options, setup, processed_field_count)?;
        let returned_columns = std::mem::take(&mut options.returning);
        let origins =
            &projection.field_indexes.iter().map(|field| setup.origins[*field]).collect_vec();
        let mut sink =
            SqlSink::new(options, &Setup { input: &projection.columns, origins, ..*setup })?;
        sink.index = index;
        let returning = Returning::new(returned_columns, &mut sink, setup).await?;
        Ok(Self { sink, projection, returning })
    }

    /// Whether both members write to one table, and the order of their writes could affect its rows.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let sinks = [&self.sink, &other.sink];
        sinks.iter().map(|sink| sink.table_name.to_string().to_lowercase()).all_equal()
            && sinks
                .iter()
                .any(|sink| sink.policy.depends_on_order() || sink.policy.ignores_conflicts())
    }

    pub async fn open(&self, context: &OpenContext<'_>) -> Result<()> {
        self.sink.open(context).await?;
        self.returning.open(&self.sink, context.database).await
    }

    /// Writes this sink's rows of `chunks`, except those of `excluded_items`. Appends its returned fields to each
    /// chunk's entry in `returned_values`.
    pub async fn write(
        &self,
        chunks: &[SinkChunk<'_>],
        excluded_items: &UnwrittenItems,
        returned_values: &mut [ReturnedValues],
        commit: &mut Commit<'_>,
    ) -> Result<MemberWrite> {
        let (mut projected_chunks, mut outcomes) = (Vec::new(), UnwrittenItems::new());
        for (chunk, input) in chunks.iter().enumerate() {
            let is_excluded = |item| excluded_items.contains_key(&ItemIndex { chunk, item });
            let mut projected = self.projection.project_chunk(
                input,
                &returned_values[chunk],
                &self.sink,
                is_excluded,
            );
            for (item, error) in projected.errors.drain(..) {
                outcomes.insert(ItemIndex { chunk, item }, ItemOutcome::Failed(error));
            }
            projected_chunks.push(projected);
        }

        let skipped_items = excluded_items.keys().chain(outcomes.keys()).copied().collect_vec();
        let sink_chunks = build_sink_chunks(chunks, &projected_chunks, &skipped_items);
        let reader = self.returning.get_reader();
        let mut write_set = WriteSet::new(&sink_chunks, &self.sink.skip_limit);
        write_set.generated_key = reader.and_then(|reader| reader.generated_key.as_ref());
        let (writer, table) = self.sink.get_writer()?;
        outcomes.extend(writer.write_items(table, commit, &mut write_set).await?);
        let generated_keys = std::mem::take(&mut write_set.generated_keys);

        let mut result = MemberWrite::default();
        if let Some(reader) = reader {
            let rows =
                read_returned_rows(reader, &projected_chunks, &generated_keys, &outcomes, commit)
                    .await?;
            let unreadable_items =
                self.append_returned_values(chunks, &projected_chunks, rows, returned_values);
            result.needs_rollback = !unreadable_items.is_empty();
            outcomes.extend(unreadable_items);
        }
        for (chunk, ProjectedChunk { rows, item_indexes, .. }) in
            projected_chunks.into_iter().enumerate()
        {
            for (row, item) in rows.into_iter().zip(item_indexes) {
                if !outcomes.contains_key(&ItemIndex { chunk, item }) {
                    result.written_rows.push(row);
                    result.written_items.push(ItemIndex { chunk, item });
                }
            }
        }
        // Other sinks still write an item that a trigger of this table discarded, unless they may need its values.
        outcomes.retain(|_, outcome| reader.is_some() || *outcome != ItemOutcome::Discarded);
        let add_table_name = |(item, outcome)| match outcome {
            ItemOutcome::Failed(error) => {
                (item, ItemOutcome::Failed(error.at(format!("table `{}`", table.name))))
            }
            outcome => (item, outcome),
        };
        result.unwritten_items = outcomes.into_iter().map(add_table_name).collect();
        Ok(result)
    }

    /// Copies `returned_rows`, which has an entry for each projected row, to the rows of `chunks`. A row that was not
    /// written gets nulls. Returns the items for which an entry is an error.
    fn append_returned_values(
        &self,
        chunks: &[SinkChunk<'_>],
        projected_chunks: &[ProjectedChunk],
        returned_rows: Vec<Result<Row>>,
        returned_values: &mut [ReturnedValues],
    ) -> UnwrittenItems {
        let (mut unreadable_items, mut offset) = (UnwrittenItems::new(), 0);
        for (chunk, projected) in projected_chunks.iter().enumerate() {
            let nulls = vec![Value::Null; chunks[chunk].rows.len()];
            let mut fields = vec![nulls; self.returning.iter_fields().len()];
            for (row, projected_row) in projected.row_index_pairs.iter().copied() {
                match &returned_rows[offset + projected_row] {
                    Ok(values) => fields
                        .iter_mut()
                        .zip(values)
                        .for_each(|(field, value)| field[row] = value.clone()),
                    Err(error) => {
                        let item = ItemIndex { chunk, item: projected.item_indexes[projected_row] };
                        unreadable_items.insert(item, ItemOutcome::Failed(error.clone()));
                    }
                }
            }
            returned_values[chunk].append(&mut fields);
            offset += projected.rows.len();
        }
        unreadable_items
    }
}

/// Returns `chunks` with their projected rows. `row_ids` is not adjusted, because an `sql` sink does not use it.
fn build_sink_chunks<'a>(
    chunks: &[SinkChunk<'a>],
    projected_chunks: &'a [ProjectedChunk],
    skipped_items: &[ItemIndex],
) -> Vec<SinkChunk<'a>> {
    let mut sink_chunks = Vec::new();
    for (chunk, ProjectedChunk { rows, item_indexes, .. }) in chunks.iter().zip(projected_chunks) {
        let unwritten_items = chunk.unwritten_items.clone();
        sink_chunks.push(SinkChunk { rows, item_indexes, unwritten_items, ..*chunk });
    }
    for ItemIndex { chunk, item } in skipped_items {
        sink_chunks[*chunk].unwritten_items.push(*item);
    }
    sink_chunks
}

/// Returns the returned fields of each row of `projected_chunks`. The entry for a row of `unwritten_items` is empty.
async fn read_returned_rows(
    reader: &RowReader,
    projected_chunks: &[ProjectedChunk],
    generated_keys: &[Value],
    unwritten_items: &UnwrittenItems,
    commit: &mut Commit<'_>,
) -> Result<Vec<Result<Row>>> {
    let (mut returned_rows, mut written_indexes, mut keys) = (Vec::new(), Vec::new(), Vec::new());
    for (chunk, projected) in projected_chunks.iter().enumerate() {
        for (row, item) in projected.rows.iter().zip(projected.item_indexes.iter().copied()) {
            if !unwritten_items.contains_key(&ItemIndex { chunk, item }) {
                written_indexes.push(returned_rows.len());
                keys.push(reader.get_key(row, generated_keys.get(returned_rows.len())));
            }
            returned_rows.push(Ok(Row::new()));
        }
    }
    let rows = reader.read_rows(&mut commit.transaction, keys).await?;
    written_indexes.into_iter().zip(rows).for_each(|(index, row)| returned_rows[index] = row);
    Ok(returned_rows)
}
