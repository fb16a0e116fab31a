//! Resetting a step within its run.

use std::ops::RangeInclusive;

use chunkline_core::error::Result;
use chunkline_core::execution::StepExecutionId;
use chunkline_database::{Transaction, arguments};

use crate::{Ledger, ORDER_TABLES};

/// The tables that hold a step's progress. Each has the columns `run` and `step`.
pub(crate) const PROGRESS_TABLES: &[&str] = &[
    "chunkline_staged_parts",
    "chunkline_pages",
    "chunkline_sink_baselines",
    "chunkline_chunks",
    "chunkline_chunk_samples",
    "chunkline_completions",
    "chunkline_tallies",
    "chunkline_failures",
    "chunkline_deferrals",
    "chunkline_sink_samples",
    "chunkline_sink_counts",
];

impl Ledger {
    /// Discards the progress of `execution.step`. No consumer may be serving that step.
    pub async fn reset_step(&self, execution: &StepExecutionId) -> Result<()> {
        let mut transaction = self.begin_fenced_transaction(execution).await?;
        reset_steps(&mut transaction, &execution.run, execution.step..=execution.step).await?;
        transaction.commit().await
    }
}

/// Deletes the progress of `steps`. A step with a cursor window keeps its definition; any other becomes unstarted.
pub(crate) async fn reset_steps(
    transaction: &mut Transaction,
    run: &str,
    steps: RangeInclusive<i64>,
) -> Result<()> {
    let (filter, arguments) =
        ("run = $1 AND step BETWEEN $2 AND $3", arguments![run, *steps.start(), *steps.end()]);
    for table in PROGRESS_TABLES.iter().chain(ORDER_TABLES) {
        transaction.execute(&format!("DELETE FROM {table} WHERE {filter}"), &arguments).await?;
    }
    let sql = format!(
        "UPDATE chunkline_steps
         SET chunks = 0, planned_through = NULL, plan_closed = 0, completed_at = NULL, fingerprint = NULL, upstream = NULL,
             definition = CASE WHEN cursor_ordinal IS NOT NULL THEN definition END
         WHERE {filter}"
    );
    transaction.execute(&sql, &arguments).await.map(drop)
}
