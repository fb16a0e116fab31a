//! Stores the pages of a listing, because a listing source cannot be read a second time.
//!
//! The records of a step's pages have consecutive positions from 1. A page holds the records in the half-open range
//! `(start_position, end_position]`.

use chunkline_core::bounds::Bounds;
use chunkline_core::crash::crash_point;
use chunkline_core::error::{Error, Result};
use chunkline_core::execution::{StepExecutionId, StepId};
use chunkline_core::item::Value;
use chunkline_database::arguments;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{CursorState, Ledger, decode_msgpack, encode_msgpack};

/// Small enough that a DELETE does not block other runs' commits for long, even on SQLite.
const PAGES_PER_DELETE: usize = 500;

const DELETE_PAGES: &str =
    "DELETE FROM chunkline_pages WHERE run = $1 AND step = $2 AND start_position BETWEEN $3 AND $4";

/// The incremental cursor of a listing.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ListingCursor {
    /// The step lists the records from this version on, or all records if it is `None`.
    pub since: Option<Value>,
    /// A watermark: every change up to this version has been listed. It advances when the step's last page is stored.
    pub settled_version: Option<Value>,
    /// The greatest version that any complete listing has contained.
    pub max_version: Option<Value>,
}

/// A row of `chunkline_pages`. The caller serializes `state`, `hashes` and `records`, which are opaque to the ledger.
pub struct StoredPage {
    pub page: i64,
    pub start_position: i64,
    pub end_position: i64,
    pub state: Vec<u8>,
    pub hashes: Vec<u8>,
    pub records: Option<Vec<u8>>,
}

/// The result of a completed chunk.
pub struct ChunkOutcome {
    pub chunk: i64,
    pub bounds: Bounds,
    /// Whether every item was written or filtered out.
    pub is_resolved: bool,
}

impl Ledger {
    /// Stores `page`, and replaces the step's cursor with `cursor` if it is set. Fails with `Stopped` if `execution` is
    /// stale. Unless `is_durable` is set, a crash of the database may lose the page until [`Self::flush_pages`] is called.
    pub async fn store_page(
        &self,
        execution: &StepExecutionId,
        page: StoredPage,
        cursor: Option<ListingCursor>,
        is_durable: bool,
    ) -> Result<()> {
        let StoredPage { page, start_position, end_position, state, hashes, records } = page;
        let StepExecutionId { run, step, .. } = execution;
        let mut transaction = self.begin_fenced_transaction(execution).await?;
        let sql = "SELECT page FROM chunkline_pages WHERE run = $1 AND step = $2
                   ORDER BY start_position DESC, page DESC LIMIT 1";
        let last_page = transaction.fetch::<(i64,)>(sql, &arguments![run, *step]).await?.pop();
        let sql = "INSERT INTO chunkline_pages VALUES ($1, $2, $3, $4, $5, $6, $7, $8)";
        let row =
            arguments![run, *step, start_position, page, end_position, state, hashes, records];
        // The database may have lost a commit, or have applied one that it did not confirm.
        if last_page.unwrap_or_default() != (page - 1,)
            || !transaction.insert_unless_duplicate(sql, &row).await?
        {
            return Err(Error::transient(format!(
                "page {page} does not follow the last stored page, reloading the listing"
            )));
        }
        if let Some(cursor) = cursor {
            let sql = "UPDATE chunkline_steps SET cursor_state = $3 WHERE run = $1 AND step = $2";
            let state = encode_msgpack(&CursorState::Listing(cursor));
            transaction.execute(sql, &arguments![run, *step, state]).await?;
        }
        crash_point("before-page-write");
        transaction.commit_with_durability(is_durable).await?;
        crash_point("after-page-write");
        Ok(())
    }

    /// Makes the pages up to `position` durable. Fails with a transient error if the database has lost one of them.
    pub async fn flush_pages(&self, execution: &StepExecutionId, position: i64) -> Result<()> {
        if self.database.dialect().get_async_commit_statement().is_none() {
            return Ok(());
        }
        // This no-op UPDATE forces a WAL flush: a commit waits for the disk only if its transaction has written a row.
        let sql = "UPDATE chunkline_pages SET end_position = end_position
                   WHERE run = $1 AND step = $2 AND end_position >= $3 AND start_position = (
                       SELECT max(start_position) FROM chunkline_pages WHERE run = $1 AND step = $2 AND start_position < $3)";
        match self
            .database
            .execute(sql, &arguments![&execution.run, execution.step, position])
            .await?
        {
            0 => Err(Error::transient(format!(
                "the database has lost the page of position {position}, reloading the listing"
            ))),
            _ => Ok(()),
        }
    }

    /// Returns the next pages after `after`, in order and without their records.
    pub async fn list_pages(
        &self,
        step: &StepId,
        after: Option<&StoredPage>,
    ) -> Result<Vec<StoredPage>> {
        let (start_position, page) = after.map_or((0, 0), |last| (last.start_position, last.page));
        let sql = "SELECT page, start_position, end_position, state, hashes
                   FROM chunkline_pages WHERE run = $1 AND step = $2 AND start_position >= $3 AND page > $4
                   ORDER BY start_position, page LIMIT 200";
        let rows = self
            .database
            .fetch(sql, &arguments![&step.run, step.step, start_position, page])
            .await?;
        let build_page = |(page, start_position, end_position, state, hashes)| StoredPage {
            page,
            start_position,
            end_position,
            state,
            hashes,
            records: None,
        };
        Ok(rows.into_iter().map(build_page).collect())
    }

    /// Returns the start position and the records of the page that holds `position`, or `None` if it has none.
    pub async fn find_page_records(
        &self,
        step: &StepId,
        position: i64,
    ) -> Result<Option<(i64, Vec<u8>)>> {
        let sql = "SELECT start_position, end_position, records FROM chunkline_pages
                   WHERE run = $1 AND step = $2 AND start_position < $3
                   ORDER BY start_position DESC, page DESC LIMIT 1";
        let arguments = arguments![&step.run, step.step, position];
        let page = self.database.fetch::<(i64, i64, Option<Vec<u8>>)>(sql, &arguments).await?.pop();
        Ok(page.and_then(|(start_position, end_position, records)| {
            Some((start_position, records.filter(|_| position <= end_position)?))
        }))
    }

    /// Returns the outcomes of the chunks that follow `after_chunk`, up to the first incomplete one.
    pub async fn list_chunk_outcomes(
        &self,
        execution: &StepExecutionId,
        after_chunk: i64,
    ) -> Result<Vec<ChunkOutcome>> {
        let sql = "SELECT chunk, bounds, (SELECT planned.items - items_done - items_filtered FROM chunkline_completions
                                          WHERE run = $1 AND step = $2 AND chunk = planned.chunk)
                   FROM chunkline_chunks planned WHERE run = $1 AND step = $2 AND chunk > $3 ORDER BY chunk LIMIT 2000";
        let arguments = arguments![&execution.run, execution.step, after_chunk];
        let chunks = self.database.fetch::<(i64, Vec<u8>, Option<i64>)>(sql, &arguments).await?;
        let decode_outcome = |(chunk, bounds, unresolved_count): (i64, Vec<u8>, Option<i64>)| {
            let is_resolved = unresolved_count? == 0;
            Some(decode_msgpack(&bounds).map(|bounds| ChunkOutcome { chunk, bounds, is_resolved }))
        };
        chunks.into_iter().map_while(decode_outcome).collect()
    }

    /// Deletes the records of the pages that are entirely within the position range `(after, through]`. Their hashes
    /// and cursors are kept. Returns the end position of the last such page, or `after` if there is none.
    pub async fn delete_page_records(
        &self,
        execution: &StepExecutionId,
        after: i64,
        through: i64,
    ) -> Result<i64> {
        let filter =
            "run = $1 AND step = $2 AND start_position BETWEEN $3 AND $4 AND end_position <= $4";
        let arguments = arguments![&execution.run, execution.step, after, through];
        let mut transaction = self.begin_fenced_transaction(execution).await?;
        let sql = format!("UPDATE chunkline_pages SET records = NULL WHERE {filter}");
        transaction.execute(&sql, &arguments).await?;
        let sql = format!("SELECT max(end_position) FROM chunkline_pages WHERE {filter}");
        let end = transaction.fetch::<(Option<i64>,)>(&sql, &arguments).await?.pop();
        transaction.commit().await?;
        Ok(end.and_then(|(end,)| end).unwrap_or(after))
    }

    /// Deletes the step's pages, except those that hold one of `kept_positions`, which must be in ascending order.
    pub async fn delete_pages(
        &self,
        execution: &StepExecutionId,
        kept_positions: &[i64],
    ) -> Result<()> {
        for (first, last) in self.list_page_ranges(&execution.into(), kept_positions).await? {
            let mut transaction = self.begin_fenced_transaction(execution).await?;
            let arguments = arguments![&execution.run, execution.step, first, last];
            transaction.execute(DELETE_PAGES, &arguments).await?;
            transaction.commit().await?;
        }
        Ok(())
    }

    /// Deletes the pages of a step whose run is pruned.
    pub(crate) async fn prune_pages(&self, step: &StepId) -> Result<()> {
        for (first, last) in self.list_page_ranges(step, &[]).await? {
            self.database
                .execute(DELETE_PAGES, &arguments![&step.run, step.step, first, last])
                .await?;
        }
        Ok(())
    }

    /// Returns inclusive ranges of `start_position` that cover the pages which hold none of `kept_positions`.
    async fn list_page_ranges(
        &self,
        step: &StepId,
        kept_positions: &[i64],
    ) -> Result<Vec<(i64, i64)>> {
        let sql = "SELECT start_position, max(end_position) FROM chunkline_pages WHERE run = $1 AND step = $2
                   GROUP BY start_position ORDER BY start_position";
        let pages: Vec<(i64, i64)> =
            self.database.fetch(sql, &arguments![&step.run, step.step]).await?;
        let is_kept = |(start, end): &(i64, i64)| {
            let index = kept_positions.partition_point(|position| position <= start);
            kept_positions.get(index).is_some_and(|position| position <= end)
        };
        let batches = pages.split(is_kept).flat_map(|pages| pages.chunks(PAGES_PER_DELETE));
        Ok(batches.map(|batch| (batch[0].0, batch[batch.len() - 1].0)).collect_vec())
    }
}
