//! Prevents a new run from applying the items of an earlier run a second time.

use chunkline_connector::sink::TableSink;
use chunkline_connector::source::InputHashes;
use chunkline_core::error::{Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_database::WriteMode;
use chunkline_ledger::{Ledger, Run, StepRecord};

use super::overlap::OverlapFinder;
use super::{PreparedChunkStep, PreparedJob, sink_check, takeover};

/// Records the hashes of the step's input, if a later run may need them. For a file, every chunk must be complete.
pub(super) async fn record_input(
    ledger: &Ledger,
    chunk_step: &PreparedChunkStep,
    execution: &StepExecutionId,
) -> Result<()> {
    let columns = chunk_step.source.columns();
    let hashes = match chunk_step.input_hashes.get() {
        Some(hashes) => hashes,
        None if needs_input_hashes(chunk_step) => {
            &InputHashes::read(&chunk_step.source, (0..columns.len()).map(Some).collect()).await?
        }
        None => return Ok(()),
    };
    if let Some(last_key) = hashes.get_last_key().filter(|_| chunk_step.needs_file_hashes()) {
        ledger.truncate_plan(execution, last_key).await?;
    }
    ledger.record_input_hashes(execution, columns, hashes.as_slice()).await
}

/// Whether the fingerprint of any file that `run` read has changed.
pub(super) async fn has_changed_input(
    ledger: &Ledger,
    job: &PreparedJob,
    run: &Run,
) -> Result<bool> {
    for (record, (index, step)) in
        ledger.list_steps(&run.id).await?.iter().zip(job.steps.iter().enumerate())
    {
        if record.fingerprint.is_some() {
            step.as_ref().map_err(Error::clone)?;
            if job.get_fingerprint(index) != record.fingerprint {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// Whether the changed input of the completed `run` needs a new run. If not, `run` is resumed to process the corrected
/// or appended lines. `run_ids` are the runs with the same parameters, newest first.
pub(super) async fn is_new_input(
    ledger: &Ledger,
    job: &PreparedJob,
    run: &Run,
    has_failed_items: bool,
    run_ids: &[String],
) -> Result<bool> {
    let is_resumable = async || {
        Ok::<_, Error>(!run.pruned && takeover::is_written_input_unchanged(ledger, job, run).await?)
    };
    if has_failed_items && is_resumable().await? {
        return Ok(false);
    }
    for (index, record) in ledger.list_steps(&run.id).await?.into_iter().enumerate() {
        let Some(chunk_step) =
            job.get_chunk_step(index).filter(|chunk_step| chunk_step.needs_file_hashes())
        else {
            continue;
        };
        // An earlier SQL task may clear the sink of an unchanged file, so that step is checked when it starts.
        if chunk_step.source.fingerprint() == record.fingerprint && job.has_task_among(0..index) {
            continue;
        }
        // Ledger version 1 stored no input hashes, so its runs are assumed to overlap with the current input.
        let has_hashes = ledger.get_hashed_columns(&run.id, record.number).await?.is_some();
        let earlier_step =
            match !has_hashes && has_applied_items(ledger, chunk_step, &record).await? {
                true => Some(record),
                false => {
                    find_repeated_step(ledger, job, record.number as usize - 1, chunk_step, run_ids)
                        .await?
                }
            };
        let Some(earlier_step) = earlier_step else { continue };
        if earlier_step.run == run.id && is_resumable().await? {
            return Ok(false);
        }
        return Err(Error::fatal(format!(
            "the input of step {} has changed, and may still hold records that are already written by run {}; a new run \
             would apply them twice. Lines that are only appended are processed alone. To process the whole file \
             anyway, use `run --again`",
            earlier_step.name, earlier_step.run
        )).with_code("input_overlaps_earlier_run"));
    }
    Ok(true)
}

/// Rejects a new run that would add items to accumulated totals which already include them.
pub(super) async fn check_totals(ledger: &Ledger, job: &PreparedJob) -> Result<()> {
    // An earlier step may change a later step's source or totals, so such a step is checked when it starts.
    for index in (0..job.steps.len()).take_while(|index| !job.has_task_among(0..*index)) {
        if let Some(chunk_step) = job.get_chunk_step(index)
            && (index == 0 || chunk_step.source.fingerprint().is_some())
        {
            check_step_totals(ledger, job, index, chunk_step).await?;
        }
    }
    Ok(())
}

/// Fails if `chunk_step`, the step at `index`, may add an item to totals that include it from an earlier run.
pub(super) async fn check_step_totals(
    ledger: &Ledger,
    job: &PreparedJob,
    index: usize,
    chunk_step: &PreparedChunkStep,
) -> Result<()> {
    if !can_double_count(chunk_step) {
        return Ok(());
    }
    let mut finder = OverlapFinder::new(ledger, job, index, chunk_step);
    for run_id in
        ledger.find_runs(&job.definition, |params| job.definition.has_same_period(params)).await?
    {
        let (earlier_step, hint) = match chunk_step.source.as_windowed() {
            Some(_) => (
                finder.find_step_with_overlapping_keys(&run_id).await?,
                ". If these are new rows whose keys are not above that run's, give each load a parameter value of its \
                 own, or make the source incremental",
            ),
            None => (finder.find_overlapping_step(&run_id).await?, ""),
        };
        if let Some(earlier_step) = earlier_step
            && let Some(table) = find_table_with_totals(ledger, chunk_step, &earlier_step).await?
        {
            return Err(Error::fatal(format!(
                "step {} would count its items twice: run {} has already added them to the table {}. Delete those totals \
                 or set them to 0 first, or add an `sql` step before it that does{hint}",
                earlier_step.name,
                earlier_step.run,
                table.table_name()
            )).with_code("totals_already_added"));
        }
    }
    Ok(())
}

/// Returns a sink of `chunk_step` that accumulates, and still holds totals that the step `record` added.
async fn find_table_with_totals<'a>(
    ledger: &Ledger,
    chunk_step: &'a PreparedChunkStep,
    record: &StepRecord,
) -> Result<Option<&'a dyn TableSink>> {
    let Some(mut rows) = sink_check::get_written_rows(ledger, chunk_step, record).await? else {
        return Ok(None);
    };
    let tables = chunk_step.list_sink_tables();
    rows.sinks.retain(|sink| tables[sink.sink_index].policy().mode == WriteMode::Accumulate);
    Ok(sink_check::find_sink_with_rows(ledger, chunk_step, &rows).await?.map(|index| tables[index]))
}

/// Whether the step's input must be hashed to detect an overlap with a later run. A `Windowed` source is compared by
/// its keys instead, since the producer may never read its rows. A listing cannot be read in advance.
pub(super) fn needs_input_hashes(chunk_step: &PreparedChunkStep) -> bool {
    chunk_step.needs_file_hashes()
        || can_double_count(chunk_step)
            && chunk_step.source.as_windowed().is_none()
            && chunk_step.source.as_listing().is_none()
}

pub(super) fn can_double_count(chunk_step: &PreparedChunkStep) -> bool {
    chunk_step.list_sink_tables().iter().any(|table| table.policy().mode == WriteMode::Accumulate)
        && !chunk_step.settings.is_incremental()
}

/// Returns the first step among `run_ids` that has already applied a record of the input of `chunk_step`, the step at
/// `index`.
async fn find_repeated_step(
    ledger: &Ledger,
    job: &PreparedJob,
    index: usize,
    chunk_step: &PreparedChunkStep,
    run_ids: &[String],
) -> Result<Option<StepRecord>> {
    let mut finder = OverlapFinder::new(ledger, job, index, chunk_step);
    for run_id in run_ids {
        if let Some(earlier_step) = finder.find_overlapping_step(run_id).await?
            && has_applied_items(ledger, chunk_step, &earlier_step).await?
        {
            return Ok(Some(earlier_step));
        }
    }
    Ok(None)
}

/// Whether the step `record` has applied items, through a processor's side effects or rows that are still in the sink.
async fn has_applied_items(
    ledger: &Ledger,
    chunk_step: &PreparedChunkStep,
    record: &StepRecord,
) -> Result<bool> {
    Ok(ledger.get_counts(&record.step_id(), &[]).await?.items_done > 0
        && (!chunk_step.has_idempotent_processors()
            || sink_check::contains_step_rows(ledger, chunk_step, record).await?))
}
