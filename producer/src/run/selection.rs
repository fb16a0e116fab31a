//! Selects the run that a command refers to, and decides whether to start, resume, follow or skip it.

use chunkline_core::error::{Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_job::OnUnfinished;
use chunkline_ledger::{Ledger, Run, Status, WrittenRows};
use chunkline_runtime::telemetry::{NoticeLevel, emit_notice};
use itertools::Itertools;
use tracing::Span;

use super::predecessors::Predecessors;
use super::{PreparedJob, Producer, remote_sinks, repetition, sink_clearing, takeover};
use crate::status::RunReport;

pub enum RunSelector {
    /// The job's latest run with these parameters. `again` starts a new one if that run is completed or cancelled.
    Latest {
        again: bool,
    },
    Keyed(String),
    ById(String),
    /// The run with this id, in which the step at this index and the later ones are repeated.
    FromStep(String, usize),
}

pub(super) enum RunAction {
    /// This producer has started a new run, or a new epoch of an existing run.
    Lead(StepExecutionId),
    Follow(Run),
    Skip(Run),
    /// An unfinished run of the job that must be resumed first.
    ResumeFirst(Run),
}

/// `resumed_run_ids` holds the ids of the earlier runs that this command has already resumed.
pub(super) async fn select_run(
    producer: &Producer,
    job: &PreparedJob,
    selector: &RunSelector,
    resumed_run_ids: &[String],
) -> Result<RunAction> {
    let ledger = &producer.ledger;
    remote_sinks::copy_pending_receipts(ledger, job).await?;
    // The loop repeats only if another producer has won a race to start or take over the run.
    loop {
        let ordinal = ledger.get_next_ordinal(&job.definition.name).await?;
        let named_run = match selector {
            RunSelector::Latest { .. } => None,
            RunSelector::Keyed(key) => ledger.find_run_by_key(&job.definition.name, key).await?,
            RunSelector::ById(id) | RunSelector::FromStep(id, _) => Some(ledger.get_run(id).await?),
        };
        let predecessors =
            Predecessors::find(ledger, &job.definition, selector, resumed_run_ids).await?;
        let mut rows_to_remove = Vec::new();
        let selected_run = match (named_run, selector, &predecessors.run_to_resume) {
            (Some(run), ..) => Some(run),
            (None, _, Some(run)) => return Ok(RunAction::ResumeFirst(run.clone())),
            (None, RunSelector::Latest { again }, None) => {
                find_latest_run(ledger, job, *again, &mut rows_to_remove).await?
            }
            (None, _, None) => None,
        };
        Span::current().record("run", selected_run.as_ref().map(|run| &run.id));
        let execution = match (selected_run, selector) {
            (None, _) => {
                start_run(ledger, job, selector, ordinal, &predecessors, &rows_to_remove).await?
            }
            (Some(run), _) if run.status == Status::Cancelled => {
                let hint = if matches!(selector, RunSelector::Keyed(_)) {
                    "a new --run-key"
                } else {
                    "`run --again`"
                };
                return Err(Error::fatal(format!(
                    "run {} was cancelled; {hint} starts over",
                    run.id
                ))
                .with_code("run_cancelled"));
            }
            (Some(run), RunSelector::FromStep(_, index)) => {
                takeover::take_over(producer, job, &run, Some(*index)).await?
            }
            (Some(run), _) if can_skip_run(ledger, job, selector, &run).await? => {
                return Ok(RunAction::Skip(run));
            }
            (Some(run), _) if run.has_producer() => {
                takeover::check_same_steps(ledger, job, &run, &ledger.list_steps(&run.id).await?)
                    .await?;
                return Ok(RunAction::Follow(run));
            }
            (Some(run), _) => takeover::take_over(producer, job, &run, None).await?,
        };
        if let Some(execution) = execution {
            return Ok(RunAction::Lead(execution));
        }
    }
}

/// Returns the latest run with the job's parameters, unless a new run must supersede it. An unfinished run is returned
/// even with `--again`, so that repeating an interrupted `run --again` resumes its run. If changed input supersedes the
/// run, sets `rows_to_remove` for the new one.
async fn find_latest_run(
    ledger: &Ledger,
    job: &PreparedJob,
    again: bool,
    rows_to_remove: &mut Vec<(i64, WrittenRows)>,
) -> Result<Option<Run>> {
    if job.definition.is_incremental() || job.definition.has_volatile_params() {
        return Ok(None);
    }
    let run_ids =
        ledger.find_runs(&job.definition, |params| job.definition.identifies_run(params)).await?;
    let Some(id) = run_ids.first() else { return Ok(None) };
    let run = ledger.get_run(id).await?;
    let is_superseded = match run.status {
        Status::Completed | Status::Cancelled if again => true,
        Status::Completed if repetition::has_changed_input(ledger, job, &run).await? => {
            let has_failed_items = RunReport::load(ledger, run.clone()).await?.has_failed_items();
            *rows_to_remove = sink_clearing::list_rows_to_remove(ledger, job, &run).await?;
            repetition::is_new_input(ledger, job, &run, has_failed_items, &run_ids).await?
        }
        _ => false,
    };
    Ok((!is_superseded).then_some(run))
}

async fn can_skip_run(
    ledger: &Ledger,
    job: &PreparedJob,
    selector: &RunSelector,
    run: &Run,
) -> Result<bool> {
    if run.status != Status::Completed || run.pruned {
        return Ok(run.status == Status::Completed);
    }
    let has_changed_input = matches!(selector, RunSelector::Latest { .. })
        && repetition::has_changed_input(ledger, job, run).await?;
    Ok(!has_changed_input && !RunReport::load(ledger, run.clone()).await?.has_failed_items())
}

async fn start_run(
    ledger: &Ledger,
    job: &PreparedJob,
    selector: &RunSelector,
    ordinal: i64,
    predecessors: &Predecessors,
    rows_to_remove: &[(i64, WrittenRows)],
) -> Result<Option<StepExecutionId>> {
    job.validate_steps(&(0..job.steps.len()).collect_vec()).await?;
    repetition::check_totals(ledger, job).await?;
    // If the first step's sink table cannot be created, reject the run before it is recorded.
    if let Some(chunk_step) = job.get_chunk_step(0) {
        chunk_step.create_sink_if_missing().await?;
    }
    for run in &predecessors.runs_to_cancel {
        if ledger.cancel_run(&run.id).await? {
            let reason = if job.definition.on_unfinished == OnUnfinished::Cancel {
                "on_unfinished is \"cancel\""
            } else {
                "a new run processes its remaining items"
            };
            emit_notice(
                NoticeLevel::Info,
                &format!("cancelled the unfinished run {}, since {reason}", run.id),
            );
        }
    }
    takeover::release_failed_runs(ledger, job, None).await?;
    let run_key = if let RunSelector::Keyed(key) = selector { Some(key.as_str()) } else { None };
    let Some(execution) =
        ledger.start_run_if_first(&job.definition, run_key, ordinal, rows_to_remove).await?
    else {
        return Ok(None);
    };
    Span::current().record("run", &execution.run);
    if !predecessors.other_runs.is_empty() {
        let runs = predecessors
            .other_runs
            .iter()
            .map(|run| format!("{} ({})", run.id, run.status))
            .join(", ");
        emit_notice(
            NoticeLevel::Warning,
            &format!(
                "this job has other unfinished runs, which `resume` or `cancel` would end: {runs}"
            ),
        );
    }
    emit_notice(NoticeLevel::Info, &format!("starting run {}", execution.run));
    Ok(Some(execution))
}
