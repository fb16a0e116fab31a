//! The number of rows that a step wrote to each of its sinks. Pruning keeps these counts.

use chunkline_core::error::Result;
use chunkline_core::execution::StepId;
use chunkline_database::arguments;

use crate::{Commit, Ledger};

/// A count is spread over this many rows, so that concurrent commits seldom wait for the same row lock.
const SHARD_COUNT: i64 = 16;

impl Commit<'_> {
    /// Adds `row_counts`, which has an entry for each sink, to the step's counts. `chunk` selects the shard. A step
    /// whose only sink receives every row need not call this.
    pub async fn add_sink_row_counts(&mut self, chunk: i64, row_counts: &[u64]) -> Result<()> {
        let update_sql = "UPDATE chunkline_sink_counts SET row_count = row_count + $5
                          WHERE run = $1 AND step = $2 AND sink = $3 AND shard = $4";
        let insert_sql = "INSERT INTO chunkline_sink_counts VALUES ($1, $2, $3, $4, $5)";
        let (execution, shard) = (self.execution, chunk % SHARD_COUNT);
        for (row_count, sink) in row_counts.iter().zip(0i64..).filter(|(count, _)| **count > 0) {
            let arguments = arguments![&execution.run, execution.step, sink, shard, *row_count];
            if self.transaction.execute(update_sql, &arguments).await? == 0
                && !self.transaction.insert_unless_duplicate(insert_sql, &arguments).await?
            {
                self.transaction.execute(update_sql, &arguments).await?;
            }
        }
        Ok(())
    }
}

impl Ledger {
    /// Returns the number of rows that `step` wrote to its sink at `sink_index`.
    pub async fn count_sink_rows(&self, step: &StepId, sink_index: usize) -> Result<u64> {
        Ok(self.list_sink_row_counts(step).await?.get(sink_index).copied().unwrap_or(0))
    }

    /// Returns the row count of each sink of `step`, up to the last sink that has rows.
    pub(crate) async fn list_sink_row_counts(&self, step: &StepId) -> Result<Vec<u64>> {
        let sql = "SELECT sink, row_count FROM chunkline_sink_counts WHERE run = $1 AND step = $2";
        let shards: Vec<(u64, u64)> =
            self.database.fetch(sql, &arguments![&step.run, step.step]).await?;
        let Some(last_sink) = shards.iter().map(|(sink, _)| *sink).max() else {
            return Ok(vec![self.get_counts(step, &[]).await?.rows_written]);
        };
        let mut row_counts = vec![0; last_sink as usize + 1];
        for (sink, row_count) in shards {
            row_counts[sink as usize] += row_count;
        }
        Ok(row_counts)
    }
}
