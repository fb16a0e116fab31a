//! Deferrals: items that a completion neither wrote nor failed. The producer plans a later chunk for them.

use chunkline_core::crash::crash_point;
use chunkline_core::error::Result;
use chunkline_core::execution::{StepExecutionId, StepId};
use chunkline_core::item::Key;
use chunkline_database::arguments;

use crate::{Commit, Ledger, Plan, PlannedChunk, decode_msgpack, encode_msgpack, format_in_list};

/// The items that one chunk deferred.
#[derive(Debug, Clone, PartialEq)]
pub struct Deferral {
    pub chunk: i64,
    /// The chunk in which the items had failed, if `chunk` was a retry.
    pub retry_of_chunk: Option<i64>,
    pub keys: Vec<Key>,
}

impl Commit<'_> {
    pub async fn record_deferral(&mut self, chunk: i64, keys: &[Key]) -> Result<()> {
        let sql = "INSERT INTO chunkline_deferrals VALUES ($1, $2, $3, $4, NULL)";
        let row =
            arguments![&self.execution.run, self.execution.step, chunk, encode_msgpack(&keys)];
        self.transaction.execute(sql, &row).await.map(drop)
    }
}

impl Ledger {
    /// Returns, in order, the chunks whose deferred items no later chunk covers yet.
    pub async fn list_unplanned_deferrals(&self, execution: &StepExecutionId) -> Result<Vec<i64>> {
        let sql = "SELECT chunk FROM chunkline_deferrals WHERE run = $1 AND step = $2 AND planned_as IS NULL ORDER BY chunk";
        let records = self.database.fetch(sql, &arguments![&execution.run, execution.step]).await?;
        Ok(records.into_iter().map(|(chunk,)| chunk).collect())
    }

    /// Returns the deferral of `chunk`. Its `keys` are empty if `chunk` deferred no items.
    pub async fn get_deferral(&self, step: impl Into<StepId>, chunk: i64) -> Result<Deferral> {
        let step = &step.into();
        let sql = "SELECT item_keys, (SELECT retries FROM chunkline_chunks WHERE run = $1 AND step = $2 AND chunk = $3)
                   FROM chunkline_deferrals WHERE run = $1 AND step = $2 AND chunk = $3";
        let record = self
            .database
            .fetch::<(Vec<u8>, Option<i64>)>(sql, &arguments![&step.run, step.step, chunk])
            .await?
            .pop();
        let Some((keys, retry_of_chunk)) = record else {
            return Ok(Deferral { chunk, retry_of_chunk: None, keys: Vec::new() });
        };
        Ok(Deferral { chunk, retry_of_chunk, keys: decode_msgpack(&keys)? })
    }

    /// Records `chunk`, which covers the items that `deferring_chunks` deferred, and updates the plan to `plan`.
    pub async fn plan_deferred_items(
        &self,
        execution: &StepExecutionId,
        deferring_chunks: &[i64],
        chunk: &PlannedChunk,
        plan: &Plan,
    ) -> Result<()> {
        let mut transaction = self.begin_fenced_transaction(execution).await?;
        crate::chunks::append_chunks(
            &mut transaction,
            execution,
            std::slice::from_ref(chunk),
            plan,
        )
        .await?;
        let sql = format!(
            "UPDATE chunkline_deferrals SET planned_as = $3 WHERE run = $1 AND step = $2 AND chunk IN ({})",
            format_in_list(deferring_chunks.iter().copied())
        );
        transaction
            .execute(&sql, &arguments![&execution.run, execution.step, chunk.number])
            .await?;
        crash_point("before-deferral-plan");
        transaction.commit().await?;
        crash_point("after-deferral-plan");
        Ok(())
    }
}
