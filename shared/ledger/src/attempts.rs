//! Crash counts for poison-item detection: how often a consumer crashed while it processed a key range in isolation.

use std::collections::HashMap;

use chunkline_core::error::Result;
use chunkline_core::execution::StepExecutionId;
use chunkline_database::arguments;

use crate::Ledger;

impl Ledger {
    /// Returns the number of unfinished attempts by key range. The counts persist across epochs, and are deleted when
    /// the run ends or pauses.
    pub async fn get_crash_counts(
        &self,
        execution: &StepExecutionId,
    ) -> Result<HashMap<String, i64>> {
        let sql = "SELECT items, attempts FROM chunkline_attempts WHERE run = $1 AND step = $2";
        let records = self.database.fetch(sql, &arguments![&execution.run, execution.step]).await?;
        Ok(records.into_iter().collect())
    }

    /// Sets the crash count of `key_range` to `attempt`. The write is idempotent, so a retry or a duplicate delivery to
    /// another consumer is counted once.
    pub async fn begin_attempt(
        &self,
        execution: &StepExecutionId,
        key_range: &str,
        attempt: i64,
    ) -> Result<()> {
        let upsert =
            self.database.dialect().format_upsert_clause(&["run", "step", "items"], &["attempts"]);
        let sql = &format!("INSERT INTO chunkline_attempts VALUES ($1, $2, $3, $4) {upsert}");
        let arguments = arguments![&execution.run, execution.step, key_range, attempt];
        self.database.execute(sql, &arguments).await.map(drop)
    }

    /// Deletes the count of `key_range`: the consumer did not crash, so these items did not cause earlier crashes.
    pub async fn clear_crash_count(
        &self,
        execution: &StepExecutionId,
        key_range: &str,
    ) -> Result<()> {
        let sql = "DELETE FROM chunkline_attempts WHERE run = $1 AND step = $2 AND items = $3";
        self.database
            .execute(sql, &arguments![&execution.run, execution.step, key_range])
            .await
            .map(drop)
    }
}
