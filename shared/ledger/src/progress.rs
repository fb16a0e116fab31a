//! The progress of chunks with API calls in flight, for the progress bar and for `skip_limit`.

use chunkline_core::error::Result;
use chunkline_core::execution::StepExecutionId;
use chunkline_database::{Lock, arguments};

use crate::{Ledger, format_in_list};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ChunkProgress {
    pub finished_count: u64,
    pub failed_count: u64,
}

impl Ledger {
    /// Replaces the progress of each of `chunks`.
    pub async fn record_progress(
        &self,
        execution: &StepExecutionId,
        chunks: &[(i64, ChunkProgress)],
    ) -> Result<()> {
        let StepExecutionId { run, step, epoch } = execution;
        let numbers = format_in_list(chunks.iter().map(|(number, _)| *number));
        let rows = chunks.iter().filter(|(_, progress)| *progress != ChunkProgress::default());
        let rows = rows.map(|(number, progress)| {
            arguments![run, *step, *number, *epoch, progress.finished_count, progress.failed_count]
        });
        let rows = rows.collect();
        let mut transaction = self.database.begin(Lock::Shared("progress")).await?;
        let sql = format!(
            "DELETE FROM chunkline_progress WHERE run = $1 AND step = $2 AND epoch <= $3 AND chunk IN ({numbers})"
        );
        transaction.execute(&sql, &arguments![run, *step, *epoch]).await?;
        transaction.insert_skipping_duplicates("chunkline_progress", rows).await?;
        transaction.commit().await
    }

    /// Returns how many items have failed in the API calls of `execution`, in complete and incomplete chunks.
    pub async fn count_items_failed_in_calls(&self, execution: &StepExecutionId) -> Result<u64> {
        let sum = self.database.dialect().cast_to_integer("coalesce(sum(items_failed), 0)");
        let sql = &format!(
            "SELECT {sum} FROM chunkline_progress WHERE run = $1 AND step = $2 AND epoch = $3"
        );
        let row = self
            .database
            .fetch(sql, &arguments![&execution.run, execution.step, execution.epoch])
            .await?
            .pop();
        Ok(row.map_or(0, |(count,): (i64,)| count.cast_unsigned()))
    }

    /// Returns (chunk number, finished item count) for each chunk with a nonzero count. Completed chunks may be
    /// included.
    pub async fn list_finished_counts(
        &self,
        execution: &StepExecutionId,
    ) -> Result<Vec<(i64, i64)>> {
        let sql = "SELECT chunk, items_finished FROM chunkline_progress
                   WHERE run = $1 AND step = $2 AND epoch = $3 AND items_finished > 0";
        self.database.fetch(sql, &arguments![&execution.run, execution.step, execution.epoch]).await
    }
}
