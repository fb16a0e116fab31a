//! Upserts and updates that give the same result in any order.
//!
//! Each document has a marker field with the rank of the row that wrote it. One atomic statement compares that rank and
//! sets the fields, so neither an earlier item, an older run nor a stale consumer overwrites a later write.

use bson::raw::{CStr, cstr};
use bson::{RawDocumentBuf, rawdoc};
use chunkline_connector::sink::{ItemIndex, ItemOutcome, SinkBatch, UnwrittenItems};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::Row;
use chunkline_ledger::{Position, WriteRank};
use itertools::Itertools;

use super::encode::encode_bytes;
use super::statements::{Operation, StatementRunner};
use super::{MongoSink, MongoWriteMode};

impl MongoSink {
    pub(super) async fn update_items(
        &self,
        batch: &SinkBatch<'_>,
        mut runner: StatementRunner<'_, '_>,
    ) -> Result<UnwrittenItems> {
        let scheme = *self
            .position_scheme
            .get()
            .ok_or_else(|| Error::fatal("`Sink::open` was not called before a write"))?;
        let rank = runner.commit.read_write_rank().await?;
        let positions = scheme.read_positions(runner.commit, &batch.chunks).await?;

        let (mut statements, mut unwritten_items) = (Vec::new(), UnwrittenItems::new());
        for item in batch.list_items() {
            let position = positions[item.index.chunk][item.index.item];
            let build_statement = |(row_number, (row, row_id)): (i64, (&Row, &u128))| {
                Ok((
                    item.index,
                    self.build_update(
                        row,
                        *row_id,
                        encode_rank(rank, position, row_number),
                        rank.attempted_at,
                    )?,
                ))
            };
            match (0..)
                .zip(item.rows.iter().zip(&item.row_ids))
                .map(build_statement)
                .collect::<Result<Vec<_>>>()
            {
                Ok(item_statements) => statements.extend(item_statements),
                Err(error) => _ = unwritten_items.insert(item.index, ItemOutcome::Failed(error)),
            }
        }
        for (item, error) in self.run_updates(&mut runner, &statements).await? {
            unwritten_items.entry(item).or_insert(ItemOutcome::Failed(error));
        }
        let failed_items = unwritten_items.keys().copied().collect_vec();
        scheme.store_positions(runner.commit, &batch.chunks, failed_items, &positions).await?;
        Ok(unwritten_items)
    }

    /// Returns the items whose statements were rejected or matched no document. A reply reports only the total match
    /// count, so unmatched statements are found by bisection. This executes statements again, which is safe because
    /// they are idempotent.
    async fn run_updates(
        &self,
        runner: &mut StatementRunner<'_, '_>,
        statements: &[(ItemIndex, RawDocumentBuf)],
    ) -> Result<Vec<(ItemIndex, Error)>> {
        let (mut failures, mut pending_groups) =
            (Vec::new(), vec![(statements.iter().collect_vec(), false)]);
        while let Some((group, is_retry)) = pending_groups.pop() {
            let statement_documents = group.iter().map(|(_, statement)| statement).collect_vec();
            let mut result = runner.run_statements(Operation::Update, &statement_documents).await?;
            let (mut accepted, mut conflicting) = (Vec::new(), Vec::new());
            for (index, statement) in group.into_iter().enumerate() {
                match result.rejections.remove(&index) {
                    None => accepted.push(statement),
                    // A concurrent upsert may have inserted the key, in which case a retry updates that document.
                    Some(rejection) if rejection.is_duplicate_key && !is_retry => {
                        conflicting.push(statement)
                    }
                    Some(rejection) => failures.push((statement.0, rejection.error)),
                }
            }
            if !conflicting.is_empty() {
                pending_groups.push((conflicting, true));
            }
            if result.matched_count == 0 {
                let error = Error::item(format!(
                    "no document has its {}",
                    self.iter_key_names().join(" and ")
                ));
                failures.extend(accepted.iter().map(|(item, _)| (*item, error.clone())));
            } else if result.matched_count < accepted.len() {
                let second_half = accepted.split_off(accepted.len() / 2);
                pending_groups.extend([(second_half, is_retry), (accepted, is_retry)]);
            }
        }
        Ok(failures)
    }

    /// Builds the statement that writes `row` unless its document has a marker that takes precedence. Between two
    /// attempts to write the same row, the later takes precedence, since the source may have changed the row and its
    /// position.
    fn build_update(
        &self,
        row: &Row,
        row_id: u128,
        rank: Vec<u8>,
        attempted_at: i64,
    ) -> Result<RawDocumentBuf> {
        let mut filter = RawDocumentBuf::new();
        for field in &self.key_fields {
            filter.append(&field.name, rawdoc! { "$eq": field.encode_key(row)? });
        }
        let mut fields = RawDocumentBuf::new();
        self.other_fields.iter().try_for_each(|field| field.append_field(row, &mut fields))?;
        let (rank, row_id, marker_name) =
            (encode_bytes(rank), row_id as i64, self.marker_name.as_str());
        let mut marker = rawdoc! { "row": row_id, "attempt": attempted_at };
        marker.append(cstr!("rank"), rank.clone());
        fields.append(<&CStr>::try_from(marker_name).map_err(Error::fatal)?, marker);

        // A missing field is less than any value.
        let takes_precedence = rawdoc! { "$cond": [
            { "$eq": [format!("${marker_name}.row"), row_id] },
            { "$lte": [format!("${marker_name}.attempt"), attempted_at] },
            { "$lte": [format!("${marker_name}.rank"), rank] },
        ] };
        let new_document = rawdoc! { "$mergeObjects": ["$$ROOT", { "$literal": fields }] };
        Ok(rawdoc! {
            "q": filter,
            "u": [{ "$replaceWith": { "$cond": [takes_precedence, new_document, "$$ROOT"] } }],
            "upsert": self.mode == MongoWriteMode::Upsert,
        })
    }
}

/// Returns bytes that sort in write order. MongoDB compares binary data of equal length bytewise, under any collation.
fn encode_rank(rank: WriteRank, position: Position, row_number: i64) -> Vec<u8> {
    let parts =
        [rank.run_started_at, rank.step_started_at, position.major, position.minor, row_number];
    parts.into_iter().flat_map(|part| (part ^ i64::MIN).to_be_bytes()).collect()
}
