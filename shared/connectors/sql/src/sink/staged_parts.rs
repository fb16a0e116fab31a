//! The format of the parts that the sink stages in the ledger.

use chunkline_connector::sink::{Commit, SinkChunk};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Key, Row, estimate_size};
use chunkline_ledger::StagedPart;
use itertools::Itertools;

/// A part ends with the item that brings its total size to this threshold. This bounds the publication's memory, and
/// keeps a part under MySQL's default `max_allowed_packet`.
const TARGET_PART_BYTES: usize = 1 << 20;

/// An item's source key and its rows.
pub(super) type StagedItem = (Key, Vec<Row>);

/// Returns the index and the rows of each item of `chunk` that has rows.
pub(super) fn list_item_rows<'a>(chunk: &SinkChunk<'a>) -> Vec<(usize, &'a [Row])> {
    let mut remaining_rows = chunk.rows;
    let take_rows = |(item, row_count)| {
        let (rows, rest) = remaining_rows.split_at(row_count);
        remaining_rows = rest;
        (item, rows)
    };
    chunk.count_rows_by_item().map(take_rows).collect()
}

/// Stages the `items` of `chunk`, whose rows have the values of `fields`.
pub(super) async fn stage_items(
    commit: &mut Commit<'_>,
    chunk: i64,
    fields: &[String],
    mut items: &[(&Key, &[Row])],
) -> Result<()> {
    let mut part_number = 0;
    while !items.is_empty() {
        let mut byte_count = 0;
        let last_index = items.iter().position(|(key, rows)| {
            byte_count += estimate_size(rows.iter().flatten().chain(&key.0));
            byte_count >= TARGET_PART_BYTES
        });
        let (part_items, rest) = items.split_at(last_index.map_or(items.len(), |index| index + 1));
        let row_count = part_items.iter().map(|(_, rows)| rows.len() as u64).sum();
        commit
            .stage_part(StagedPart { chunk, number: part_number, row_count }, &(fields, part_items))
            .await?;
        (items, part_number) = (rest, part_number + 1);
    }
    Ok(())
}

/// Fails if `part` was staged with other `fields`, before the job was edited.
pub(super) async fn read_items(
    commit: &mut Commit<'_>,
    part: StagedPart,
    fields: &[String],
) -> Result<Vec<StagedItem>> {
    let (staged_fields, items): (Vec<String>, _) = commit.read_staged_part(part).await?;
    if staged_fields == fields {
        return Ok(items);
    }
    Err(Error::fatal(format!(
        "the step staged the fields {}, and now has {}; repeat it with `resume --from-step`",
        staged_fields.iter().format(", "),
        fields.iter().format(", ")
    ))
    .with_code("staged_fields_changed"))
}
