//! Completions: the rows that make each chunk take effect exactly once.

use std::collections::BTreeSet;
use std::ops::AddAssign;

use chunkline_core::crash::crash_point;
use chunkline_core::error::Result;
use chunkline_core::execution::StepExecutionId;
use chunkline_database::{Argument, Record, ResultRow, Transaction, arguments};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::remote_commit::RemoteCommit;
use crate::{Failure, Ledger, failures, format_in_list};

/// Item counts by outcome. Each item in `items_read` or `items_retried` is done, filtered or failed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ItemCounts {
    pub chunk_count: u64,
    pub items_read: u64,
    /// Items that had failed in an earlier chunk.
    pub items_retried: u64,
    pub items_done: u64,
    pub items_filtered: u64,
    pub items_failed: u64,
    pub rows_written: u64,
}

impl ItemCounts {
    pub(crate) const COLUMNS: [&str; 6] = [
        "items_read",
        "items_retried",
        "items_done",
        "items_filtered",
        "items_failed",
        "rows_written",
    ];

    /// Returns the number of items whose latest attempt failed. `self` must be the total of a whole step.
    pub fn count_unresolved_failures(&self) -> u64 {
        self.items_failed.saturating_sub(self.items_retried)
    }

    /// Returns how many of a whole step's items are done, filtered and failed after their latest attempt.
    pub fn get_latest_outcomes(&self) -> [u64; 3] {
        [self.items_done, self.items_filtered, self.count_unresolved_failures()]
    }
}

impl AddAssign for ItemCounts {
    fn add_assign(&mut self, other: Self) {
        self.chunk_count += other.chunk_count;
        self.items_read += other.items_read;
        self.items_retried += other.items_retried;
        self.items_done += other.items_done;
        self.items_filtered += other.items_filtered;
        self.items_failed += other.items_failed;
        self.rows_written += other.rows_written;
    }
}

/// Reads the column `chunks`, and [`ItemCounts::COLUMNS`].
impl Record for ItemCounts {
    fn decode(row: &ResultRow<'_>) -> Result<Self> {
        Ok(Self {
            chunk_count: row.get("chunks")?,
            items_read: row.get("items_read")?,
            items_retried: row.get("items_retried")?,
            items_done: row.get("items_done")?,
            items_filtered: row.get("items_filtered")?,
            items_failed: row.get("items_failed")?,
            rows_written: row.get("rows_written")?,
        })
    }
}

struct CompletionRow {
    chunk: i64,
    counts: ItemCounts,
}

impl Record for CompletionRow {
    fn decode(row: &ResultRow<'_>) -> Result<Self> {
        Ok(Self { chunk: row.get("chunk")?, counts: ItemCounts::decode(row)? })
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Completion {
    pub chunk: i64,
    pub counts: ItemCounts,
    /// The sum of the digests of the items that did not fail.
    pub digest: u64,
    pub failures: Vec<Failure>,
}

/// The one transaction in which some chunks' completions, results and failed items are written.
pub struct Commit<'a> {
    /// A transaction of the ledger's database or, if the sink has a `url`, of that database.
    pub transaction: Transaction,
    pub(crate) execution: &'a StepExecutionId,
    pub(crate) remote: Option<RemoteCommit<'a>>,
}

impl Ledger {
    /// Begins a commit transaction. Fails with `Stopped` if the run is cancelled or has a newer epoch.
    pub async fn begin_commit<'a>(&self, execution: &'a StepExecutionId) -> Result<Commit<'a>> {
        Ok(Commit {
            transaction: self.begin_fenced_transaction(execution).await?,
            execution,
            remote: None,
        })
    }

    /// Returns the number and counts of each of `chunks` that is complete.
    pub async fn find_completed_chunks(
        &self,
        execution: &StepExecutionId,
        chunks: &[i64],
    ) -> Result<Vec<(i64, ItemCounts)>> {
        if chunks.is_empty() {
            return Ok(Vec::new());
        }
        let (count_columns, chunks) =
            (ItemCounts::COLUMNS.join(", "), format_in_list(chunks.iter().copied()));
        let one_literal = self.database.dialect().cast_to_integer("1");
        let sql = format!(
            "SELECT chunk, {one_literal} AS chunks, {count_columns} FROM chunkline_completions
             WHERE run = $1 AND step = $2 AND chunk IN ({chunks})"
        );
        let rows: Vec<CompletionRow> =
            self.database.fetch(&sql, &arguments![&execution.run, execution.step]).await?;
        Ok(rows.into_iter().map(|row| (row.chunk, row.counts)).collect())
    }
}

impl Commit<'_> {
    /// Inserts `completions`, and returns the numbers of the chunks that were not already complete. Results may be
    /// written only for those chunks. If another
    /// transaction is inserting the same completion, this blocks until it commits or rolls back.
    pub async fn claim_chunks(&mut self, completions: &[Completion]) -> Result<BTreeSet<i64>> {
        let sorted_completions = completions.iter().sorted_by_key(|completion| completion.chunk);
        let rows =
            sorted_completions.map(|completion| self.build_completion_row(completion)).collect();
        let claimed =
            self.transaction.insert_if_absent("chunkline_completions", rows, ("chunk", 2));
        Ok(claimed.await?.into_iter().collect())
    }

    /// Updates a claimed `completion` after the database has rejected some of its rows.
    pub async fn update_completion(&mut self, completion: &Completion) -> Result<()> {
        // A receipt is inserted last, with its final counts.
        if self.remote.is_some() {
            return Ok(());
        }
        let sql = "UPDATE chunkline_completions
                   SET items_read = $4, items_retried = $5, items_done = $6, items_filtered = $7, items_failed = $8,
                       rows_written = $9, digest = $10
                   WHERE run = $1 AND step = $2 AND chunk = $3";
        let row = self.build_completion_row(completion);
        self.transaction.execute(sql, &row).await.map(drop)
    }

    /// Releases the leases of chunks that this transaction completes.
    pub async fn release_leases(&mut self, chunks: impl IntoIterator<Item = i64>) -> Result<()> {
        let sql = format!(
            "DELETE FROM chunkline_leases WHERE run = $1 AND step = $2 AND chunk IN ({})",
            format_in_list(chunks)
        );
        self.transaction
            .execute(&sql, &arguments![&self.execution.run, self.execution.step])
            .await
            .map(drop)
    }

    /// Records the failed items of the claimed completions, and commits.
    pub async fn finish(mut self, claimed: &[Completion]) -> Result<()> {
        failures::insert_failures(&mut self.transaction, self.execution, claimed).await?;
        crash_point("before-commit");
        self.transaction.commit().await?;
        crash_point("after-commit");
        Ok(())
    }

    fn build_completion_row(
        &self,
        Completion { chunk, counts, digest, .. }: &Completion,
    ) -> [Argument; 10] {
        let ItemCounts {
            items_read,
            items_retried,
            items_done,
            items_filtered,
            items_failed,
            rows_written,
            ..
        } = *counts;
        arguments![
            &self.execution.run,
            self.execution.step,
            *chunk,
            items_read,
            items_retried,
            items_done,
            items_filtered,
            items_failed,
            rows_written,
            *digest
        ]
    }
}
