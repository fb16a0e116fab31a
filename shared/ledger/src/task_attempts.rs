//! Records each attempt of a task, so that a retry can detect that the task's writes may not have been rolled back.

use chunkline_core::error::Result;
use chunkline_core::execution::StepExecutionId;
use chunkline_database::arguments;

use crate::{Commit, Ledger};

impl Ledger {
    pub async fn has_task_attempt(&self, execution: &StepExecutionId) -> Result<bool> {
        let sql = "SELECT step FROM chunkline_task_attempts WHERE run = $1 AND step = $2";
        let records: Vec<(i64,)> =
            self.database.fetch(sql, &arguments![&execution.run, execution.step]).await?;
        Ok(!records.is_empty())
    }

    /// Records an attempt in a separate transaction, so that the task's rollback does not remove the record.
    pub async fn record_task_attempt(&self, execution: &StepExecutionId) -> Result<()> {
        let sql = "INSERT INTO chunkline_task_attempts VALUES ($1, $2)";
        let mut transaction = self.begin_fenced_transaction(execution).await?;
        transaction.execute(sql, &arguments![&execution.run, execution.step]).await?;
        transaction.commit().await
    }

    /// Deletes the attempts of all steps of the run, if `execution` is still current.
    pub async fn delete_task_attempts(&self, execution: &StepExecutionId) -> Result<()> {
        let sql = "DELETE FROM chunkline_task_attempts WHERE run = $1";
        let mut transaction = self.begin_fenced_transaction(execution).await?;
        transaction.execute(sql, &arguments![&execution.run]).await?;
        transaction.commit().await
    }
}

impl Commit<'_> {
    pub async fn delete_task_attempt(&mut self) -> Result<()> {
        let sql = "DELETE FROM chunkline_task_attempts WHERE run = $1 AND step = $2";
        let arguments = arguments![&self.execution.run, self.execution.step];
        self.transaction.execute(sql, &arguments).await.map(drop)
    }
}
