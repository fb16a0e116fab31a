//! A step's chunk plan. A chunk's bounds are recorded before the chunk is published, and do not change while the chunk
//! is incomplete.

use chunkline_core::bounds::Bounds;
use chunkline_core::crash::crash_point;
use chunkline_core::error::{Error, Result};
use chunkline_core::execution::{StepExecutionId, StepId};
use chunkline_core::item::Key;
use chunkline_database::{Record, ResultRow, Transaction, arguments};

use crate::positions::store_subchunk_positions;
use crate::{Ledger, decode_msgpack, encode_msgpack};

/// The planning progress of a step. Chunks are numbered consecutively from 1.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Plan {
    pub chunk_count: i64,
    /// The last key that a chunk covers.
    pub last_key: Option<Key>,
    /// Whether the source was read to its end.
    pub is_closed: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct PlannedChunk {
    pub number: i64,
    pub bounds: Bounds,
    pub item_count: u64,
    /// The number of the earlier chunk whose failed items this chunk retries.
    pub retry_of_chunk: Option<i64>,
}

impl Record for PlannedChunk {
    fn decode(row: &ResultRow<'_>) -> Result<Self> {
        Ok(Self {
            number: row.get("chunk")?,
            bounds: decode_msgpack(&row.get::<Vec<u8>>("bounds")?)?,
            item_count: row.get("items")?,
            retry_of_chunk: row.get("retries")?,
        })
    }
}

impl Ledger {
    /// Records `chunks` and updates the step's plan to `plan`. Fails with `Stopped` if `execution` is stale.
    pub async fn extend_plan(
        &self,
        execution: &StepExecutionId,
        chunks: &[PlannedChunk],
        plan: &Plan,
    ) -> Result<()> {
        let mut transaction = self.begin_fenced_transaction(execution).await?;
        append_chunks(&mut transaction, execution, chunks, plan).await?;
        let crash_point_suffix = if plan.is_closed { "plan-close" } else { "plan-write" };
        crash_point(format_args!("before-{crash_point_suffix}"));
        transaction.commit().await?;
        crash_point(format_args!("after-{crash_point_suffix}"));
        Ok(())
    }

    /// Replaces the oversized `chunk` with `subchunks` that cover its bounds, unless it is complete. `chunk` gets an
    /// empty completion, so a copy of it that is still in flight writes nothing.
    pub async fn split_if_incomplete(
        &self,
        execution: &StepExecutionId,
        chunk: i64,
        subchunks: &[PlannedChunk],
        plan: &Plan,
    ) -> Result<bool> {
        let mut transaction = self.begin_fenced_transaction(execution).await?;
        let sql = "INSERT INTO chunkline_completions VALUES ($1, $2, $3, 0, 0, 0, 0, 0, 0, NULL)";
        let is_incomplete = transaction
            .insert_unless_duplicate(sql, &arguments![&execution.run, execution.step, chunk])
            .await?;
        if is_incomplete {
            append_chunks(&mut transaction, execution, subchunks, plan).await?;
            store_subchunk_positions(&mut transaction, execution, chunk, subchunks).await?;
        }
        transaction.commit().await?;
        Ok(is_incomplete)
    }

    pub async fn list_incomplete_chunks(
        &self,
        execution: &StepExecutionId,
    ) -> Result<Vec<PlannedChunk>> {
        // Avoids a join and EXISTS: PostgreSQL estimates one row for a new run, and would use a quadratic nested loop.
        let sql = "SELECT chunk, bounds, items, retries FROM chunkline_chunks planned
                   WHERE run = $1 AND step = $2 AND (
                       SELECT 1 FROM chunkline_completions WHERE run = $1 AND step = $2 AND chunk = planned.chunk) IS NULL
                   ORDER BY chunk";
        self.database.fetch(sql, &arguments![&execution.run, execution.step]).await
    }

    /// Returns the number, bounds and digest of up to 1,000 committed chunks whose number is greater than `after`.
    pub async fn list_written_chunks(
        &self,
        step: impl Into<StepId>,
        after: i64,
    ) -> Result<Vec<(i64, Bounds, u64)>> {
        let step = &step.into();
        let sql = "SELECT chunk, (SELECT bounds FROM chunkline_chunks WHERE run = $1 AND step = $2 AND chunk = written.chunk),
                          digest
                   FROM chunkline_completions written
                   WHERE run = $1 AND step = $2 AND chunk > $3 AND digest IS NOT NULL ORDER BY chunk LIMIT 1000";
        let records = self.database.fetch(sql, &arguments![&step.run, step.step, after]).await?;
        let decode_chunk = |(number, bounds, digest): (i64, Vec<u8>, i64)| {
            Ok((number, decode_msgpack(&bounds)?, digest.cast_unsigned()))
        };
        records.into_iter().map(decode_chunk).collect()
    }
}

pub(crate) async fn append_chunks(
    transaction: &mut Transaction,
    execution: &StepExecutionId,
    chunks: &[PlannedChunk],
    plan: &Plan,
) -> Result<()> {
    let expected_count = plan.chunk_count - chunks.len() as i64;
    let updated_count = transaction
        .execute(
            "UPDATE chunkline_steps SET chunks = $4, planned_through = $5, plan_closed = $6
             WHERE run = $1 AND step = $2 AND chunks = $3",
            &arguments![
                &execution.run,
                execution.step,
                expected_count,
                plan.chunk_count,
                plan.last_key.as_ref().map(encode_msgpack),
                i64::from(plan.is_closed),
            ],
        )
        .await?;
    if updated_count == 0 {
        return Err(Error::transient(format!(
            "cannot extend the plan of run {}, step {}: expected chunk count {expected_count}; a previous write \
             has committed, reloading the plan",
            execution.run, execution.step
        )));
    }
    let build_row = |chunk: &PlannedChunk| {
        arguments![
            &execution.run,
            execution.step,
            chunk.number,
            encode_msgpack(&chunk.bounds),
            chunk.item_count,
            chunk.retry_of_chunk
        ]
    };
    let rows = chunks.iter().map(build_row).collect();
    transaction.insert("INSERT INTO chunkline_chunks VALUES {rows}", rows).await
}
