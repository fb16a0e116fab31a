//! Truncates a step's plan after the user has removed trailing lines of the source file that never reached the sink.

use chunkline_core::bounds::Bounds;
use chunkline_core::error::Result;
use chunkline_core::execution::StepExecutionId;
use chunkline_core::item::{Key, Value};
use chunkline_database::arguments;

use crate::{Ledger, decode_msgpack, encode_msgpack};

impl Ledger {
    /// Removes the lines after `last_key` from the step's plan, so that lines which are appended later get new chunks.
    /// Every chunk must be complete, and every failed line after `last_key` must have been retried.
    pub async fn truncate_plan(&self, execution: &StepExecutionId, last_key: &Key) -> Result<()> {
        let is_past_end = |key: &Key| match (&key.0[..], &last_key.0[..]) {
            ([Value::Integer(line)], [Value::Integer(last_line)]) => line > last_line,
            _ => false,
        };
        if !self.get_step(execution).await?.plan.last_key.as_ref().is_some_and(is_past_end) {
            return Ok(());
        }
        let mut transaction = self.begin_fenced_transaction(execution).await?;
        let sql = "SELECT chunk, bounds FROM chunkline_chunks WHERE run = $1 AND step = $2";
        let chunks: Vec<(i64, Vec<u8>)> =
            transaction.fetch(sql, &arguments![&execution.run, execution.step]).await?;
        for (chunk, planned_bounds) in chunks {
            let planned_bounds: Bounds = decode_msgpack(&planned_bounds)?;
            let mut bounds = planned_bounds.clone();
            match &mut bounds {
                Bounds::Keys(keys) => keys.retain(|key| !is_past_end(key)),
                Bounds::Range { after, through, .. } => {
                    let keys = [after, through].into_iter().flatten();
                    keys.filter(|key| is_past_end(key)).for_each(|key| key.clone_from(last_key));
                }
            }
            if bounds != planned_bounds {
                let sql = "UPDATE chunkline_chunks SET bounds = $4 WHERE run = $1 AND step = $2 AND chunk = $3";
                transaction
                    .execute(
                        sql,
                        &arguments![&execution.run, execution.step, chunk, encode_msgpack(&bounds)],
                    )
                    .await?;
            }
        }
        let sql = "UPDATE chunkline_steps SET planned_through = $3 WHERE run = $1 AND step = $2";
        transaction
            .execute(sql, &arguments![&execution.run, execution.step, encode_msgpack(last_key)])
            .await?;
        transaction.commit().await
    }
}
