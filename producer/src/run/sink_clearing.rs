//! Verifies, when a step starts, that earlier steps have removed the sink rows that the step would duplicate.

use chunkline_core::error::{Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_ledger::{Ledger, Run, WrittenRows};

use super::overlap::OverlapFinder;
use super::{PreparedChunkStep, PreparedJob, repetition, sink_check};

/// Returns the rows that `run` wrote from files that have not changed, by step number. A task must remove them before
/// a new run loads those files again.
pub(super) async fn list_rows_to_remove(
    ledger: &Ledger,
    job: &PreparedJob,
    run: &Run,
) -> Result<Vec<(i64, WrittenRows)>> {
    let mut rows_to_remove = Vec::new();
    for (index, record) in ledger.list_steps(&run.id).await?.iter().enumerate() {
        if let Some(chunk_step) = job.get_chunk_step(index)
            && chunk_step.needs_file_hashes()
            && chunk_step.source.fingerprint() == record.fingerprint
            && job.has_task_among(0..index)
            && let Some(rows) = sink_check::get_written_rows(ledger, chunk_step, record).await?
        {
            rows_to_remove.push((record.number, rows));
        }
    }
    Ok(rows_to_remove)
}

/// Fails if `chunk_step`, the step at `index`, repeats input whose rows or totals are still in its sink. A sink that is
/// not a table cannot be inspected, and passes.
pub(super) async fn check_sink_cleared(
    ledger: &Ledger,
    job: &PreparedJob,
    index: usize,
    chunk_step: &PreparedChunkStep,
    execution: &StepExecutionId,
) -> Result<()> {
    let tables = chunk_step.list_sink_tables();
    if tables.is_empty() {
        return Ok(());
    }
    if let Some(rows) = ledger.get_rows_to_remove(execution).await? {
        if rows.sinks.is_empty() {
            return Ok(());
        }
        let sink_index = sink_check::find_sink_with_rows(ledger, chunk_step, &rows).await?;
        if let Some(table) = sink_index.and_then(|sink_index| tables.get(sink_index)) {
            return Err(Error::fatal(format!(
                "the step would write its rows a second time: the table {} still holds those of run {}, and no earlier \
                 step has removed them. Delete them and resume, or cancel this run and use `run --again` to keep them",
                table.table_name(),
                rows.run
            ))
            .with_code("step_not_repeatable"));
        }
        ledger.delete_rows_to_remove(execution).await?;
    }
    // The first step is checked before the run starts.
    if index > 0 {
        repetition::check_step_totals(ledger, job, index, chunk_step).await?;
    }
    for later_index in index + 1..job.steps.len() {
        if let Some(later_step) = job.get_chunk_step(later_index)
            && later_step
                .list_sink_tables()
                .iter()
                .any(|later| tables.iter().any(|table| later.table_name() == table.table_name()))
        {
            let later_execution = execution.with_step(later_index as i64 + 1);
            record_if_cleared(ledger, job, later_index, later_step, &later_execution).await?;
        }
    }
    Ok(())
}

/// Records that `chunk_step` has no rows to remove, if its sink no longer contains the rows that it wrote before.
/// Call this before an earlier step writes to the same table, since the new rows could be mistaken for the old ones.
async fn record_if_cleared(
    ledger: &Ledger,
    job: &PreparedJob,
    index: usize,
    chunk_step: &PreparedChunkStep,
    execution: &StepExecutionId,
) -> Result<()> {
    if let Some(rows) = ledger.get_rows_to_remove(execution).await?
        && sink_check::find_sink_with_rows(ledger, chunk_step, &rows).await?.is_some()
    {
        return Ok(());
    }
    if repetition::can_double_count(chunk_step) {
        let finder = OverlapFinder::new(ledger, job, index, chunk_step);
        for run_id in ledger
            .find_runs(&job.definition, |params| job.definition.has_same_period(params))
            .await?
        {
            if let Some(record) = finder.find_corresponding_step(&run_id).await?
                && sink_check::contains_step_rows(ledger, chunk_step, &record).await?
            {
                return Ok(());
            }
        }
    }
    let no_rows = WrittenRows { run: execution.run.clone(), sinks: Vec::new() };
    ledger.put_rows_to_remove(&execution.into(), &no_rows).await
}
