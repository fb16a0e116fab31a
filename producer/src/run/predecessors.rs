//! Decides which of a job's unfinished runs to resume or cancel before a new run starts.

use chunkline_core::error::Result;
use chunkline_core::execution::StepExecutionId;
use chunkline_job::{Job, OnUnfinished};
use chunkline_ledger::{Ledger, Run, Status};

use super::RunSelector;
use crate::status::RunReport;

/// An incremental job with this many failed runs starts no new run, since every command retries all of them.
const MAX_FAILED_RUNS: usize = 10;

/// The job's unfinished runs, grouped by how they are handled before a new run starts.
#[derive(Default)]
pub(super) struct Predecessors {
    /// The next run to resume.
    pub run_to_resume: Option<Run>,
    /// The runs that the new run supersedes.
    pub runs_to_cancel: Vec<Run>,
    pub other_runs: Vec<Run>,
}

impl Predecessors {
    pub async fn find(
        ledger: &Ledger,
        job: &Job,
        selector: &RunSelector,
        resumed_run_ids: &[String],
    ) -> Result<Self> {
        let mut predecessors = Self::default();
        if matches!(selector, RunSelector::ById(_) | RunSelector::FromStep(..)) {
            return Ok(predecessors);
        }
        let (is_incremental, is_keyed) =
            (job.is_incremental(), matches!(selector, RunSelector::Keyed(_)));
        let mut runs = ledger.list_unfinished_runs(&job.name).await?;
        // For an incremental job, failed runs sort last, since they cannot resume while another run is active. For any
        // other job, a run of the same period sorts last, since the command ends after resuming it.
        runs.sort_by_key(|run| match is_incremental {
            true => run.status == Status::Failed,
            false => job.has_same_period(&run.params),
        });
        for run in runs {
            let is_same_command =
                job.has_same_given_params(&run.params, run.computed_params.as_ref());
            let is_selected_run = !is_incremental && !is_keyed && job.identifies_run(&run.params);
            if is_same_command && !is_selected_run && job.on_unfinished == OnUnfinished::Cancel {
                predecessors.runs_to_cancel.push(run);
            } else if resumed_run_ids.contains(&run.id)
                && (!is_incremental || run.status == Status::Failed)
            {
                let is_superseded = is_incremental
                    && job.has_same_period(&run.params)
                    && !has_open_time_window(ledger, &run.execution_id()).await?;
                if is_superseded {
                    predecessors.runs_to_cancel.push(run)
                } else {
                    predecessors.other_runs.push(run)
                }
            } else if is_incremental || is_same_command && !is_selected_run && !is_keyed {
                predecessors.run_to_resume.get_or_insert(run);
            } else {
                predecessors.other_runs.push(run);
            }
        }
        Ok(predecessors)
    }
}

async fn has_open_time_window(ledger: &Ledger, execution: &StepExecutionId) -> Result<bool> {
    Ok(ledger.get_step(execution).await?.has_open_time_window())
}

/// Whether the command proceeds to the requested run after resuming an earlier run, which `report` describes.
pub(super) async fn should_continue_after_resume(
    ledger: &Ledger,
    job: &Job,
    report: &RunReport,
) -> Result<bool> {
    if !job.is_incremental() {
        // If the period is the same, only volatile parameters such as `now()` differ. In that case the command counts
        // as a retry of the resumed run, and starts no new run.
        return Ok(!job.has_same_period(&report.params));
    }
    if report.status != Status::Failed {
        return Ok(report.status == Status::Completed);
    }
    // After a failed run, continue only if an incremental step has failed items, which must not block newer items. Any
    // other cause would fail a new run too, and a new run would repeat the work of a step that is not incremental.
    let run = ledger.get_run(&report.run).await?;
    let Some(step_index) = (run.step as usize).checked_sub(1) else { return Ok(false) };
    let is_incremental = job
        .steps
        .get(step_index)
        .and_then(|step| step.as_chunk_step())
        .is_some_and(|chunk_step| chunk_step.is_incremental());
    Ok(is_incremental
        && report.steps[step_index].items_failed > 0
        && ledger.list_unfinished_runs(&job.name).await?.len() < MAX_FAILED_RUNS)
}
