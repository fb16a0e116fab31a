//! Rows that must be deleted from a step's sink before the step processes their input again.

use chunkline_core::error::Result;
use chunkline_core::execution::{StepExecutionId, StepId};
use chunkline_database::{Lock, Transaction, arguments};
use serde::{Deserialize, Serialize};

use crate::{Ledger, SinkSample, decode_msgpack, encode_msgpack};

/// Describes the rows that one step wrote to its sinks.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct WrittenRows {
    pub run: String,
    pub sinks: Vec<SinkRows>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SinkRows {
    /// The sink's index in the step that would write the rows again.
    pub sink_index: usize,
    pub row_count: u64,
    pub sample: Option<SinkSample>,
}

const DELETE_ROWS: &str = "DELETE FROM chunkline_rows_to_remove WHERE run = $1 AND step = $2";

impl Ledger {
    /// Records that `step` may not start while its sink holds `rows`. Resetting the step keeps the record. An empty
    /// `rows.sinks` means that a check found none of the step's earlier rows in its sinks.
    pub async fn put_rows_to_remove(&self, step: &StepId, rows: &WrittenRows) -> Result<()> {
        let mut transaction = self.database.begin(Lock::Exclusive(&step.run)).await?;
        transaction.execute(DELETE_ROWS, &arguments![&step.run, step.step]).await?;
        insert_rows_to_remove(&mut transaction, &step.run, step.step, rows).await?;
        transaction.commit().await
    }

    pub async fn get_rows_to_remove(
        &self,
        execution: &StepExecutionId,
    ) -> Result<Option<WrittenRows>> {
        let sql = "SELECT content FROM chunkline_rows_to_remove WHERE run = $1 AND step = $2";
        let record =
            self.database.fetch(sql, &arguments![&execution.run, execution.step]).await?.pop();
        record.map(|(content,): (Vec<u8>,)| decode_msgpack(&content)).transpose()
    }

    /// Deletes the record of `execution.step`, if `execution` is still current.
    pub async fn delete_rows_to_remove(&self, execution: &StepExecutionId) -> Result<()> {
        let mut transaction = self.begin_fenced_transaction(execution).await?;
        transaction.execute(DELETE_ROWS, &arguments![&execution.run, execution.step]).await?;
        transaction.commit().await
    }
}

pub(crate) async fn insert_rows_to_remove(
    transaction: &mut Transaction,
    run: &str,
    step: i64,
    rows: &WrittenRows,
) -> Result<()> {
    let sql = "INSERT INTO chunkline_rows_to_remove VALUES ($1, $2, $3)";
    transaction.execute(sql, &arguments![run, step, encode_msgpack(rows)]).await.map(drop)
}
