//! Decides when the fences of sinks in other databases are closed and deleted.

use chunkline_core::error::{Class, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_core::secret::Secrets;
use chunkline_ledger::{Fence, Ledger, RemoteDatabase, Run, Status};

use super::{PreparedJob, Producer};

/// Copies the receipts of the job's interrupted runs, so that the pre-run checks include those runs' writes.
pub(super) async fn copy_pending_receipts(ledger: &Ledger, job: &PreparedJob) -> Result<()> {
    for Fence { execution, job: job_name, url, is_closed, .. } in
        ledger.list_fences(&job.definition.name).await?
    {
        if let Some(remote) = find_database(job, &url).filter(|_| !is_closed)
            && !ledger.get_run(&execution.run).await?.has_producer()
            && let Err(error) = ledger.copy_pending_receipts(remote, &execution, &job_name).await
            // A permanent error recurs when the fence is closed, where `--accept-missing-rows` applies.
            && error.class() == Class::Transient
        {
            return Err(error);
        }
    }
    Ok(())
}

/// Closes the fences that must not be open while `execution` runs: those of its run's earlier epochs, and those of the
/// job's cancelled or superseded executions. Another run's database is skipped if this run cannot depend on it, so that
/// an outage of one tenant's database blocks no other tenant.
pub(super) async fn close_stale_fences(
    producer: &Producer,
    job: &PreparedJob,
    execution: &StepExecutionId,
) -> Result<()> {
    let ledger = &producer.ledger;
    for fence in
        ledger.list_fences(&job.definition.name).await?.iter().filter(|fence| !fence.is_closed)
    {
        let run = ledger.get_run(&fence.execution.run).await?;
        let is_stale = run.status == Status::Cancelled || fence.execution.epoch < run.epoch;
        let is_in_use = run.id == execution.run || find_database(job, &fence.url).is_some();
        if is_stale && (is_in_use || job.definition.is_incremental()) {
            close_or_abandon(producer, fence, is_in_use).await?;
        }
    }
    Ok(())
}

/// Closes the fence of a step whose chunks are all complete.
pub(super) async fn close_step_fence(
    producer: &Producer,
    job: &str,
    execution: &StepExecutionId,
) -> Result<()> {
    let fences = producer.ledger.list_fences(job).await?;
    match fences.iter().find(|fence| fence.execution == *execution && !fence.is_closed) {
        Some(fence) => close_or_abandon(producer, fence, true).await,
        None => Ok(()),
    }
}

/// Closes the fences of `run` before its steps are reset. The run is paused first, since a suspended producer process
/// would otherwise wait indefinitely for commits once it continues.
pub(super) async fn close_before_reset(producer: &Producer, run: &Run) -> Result<()> {
    if run.has_producer() {
        return Ok(());
    }
    for fence in producer.ledger.list_fences(&run.job).await? {
        if fence.execution.run == run.id && fence.execution.epoch <= run.epoch && !fence.is_closed {
            let cause = Some("its steps are being repeated");
            producer.ledger.end_run_if_current(&run.execution_id(), Status::Paused, cause).await?;
            close_or_abandon(producer, &fence, true).await?;
        }
    }
    Ok(())
}

/// With `--accept-missing-rows`, abandons a fence whose database has lost it or its receipts. If the job no longer
/// writes to that database (`is_in_use` is `false`), any error is accepted.
async fn close_or_abandon(producer: &Producer, fence: &Fence, is_in_use: bool) -> Result<()> {
    let ledger = &producer.ledger;
    match close_fence(ledger, fence, &producer.secrets).await {
        Err(error)
            if producer.overrides.accept_missing_rows
                && (!is_in_use
                    || matches!(
                        error.code(),
                        Some("sink_database_mismatch" | "sink_commits_lost")
                    )) =>
        {
            ledger.abandon_fence(&fence.execution).await
        }
        result => result,
    }
}

async fn close_fence(ledger: &Ledger, fence: &Fence, secrets: &Secrets) -> Result<()> {
    ledger.close_fence(&ledger.connect_to_fence(fence, secrets).await?, fence).await
}

/// Closes and deletes the fences of the cancelled run `run_id`. Until then, a consumer may still write its rows.
pub async fn close_cancelled_fences(
    ledger: &Ledger,
    run_id: &str,
    secrets: &Secrets,
) -> Result<()> {
    let mut fences = ledger.list_fences(&ledger.get_run(run_id).await?.job).await?;
    fences.retain(|fence| fence.execution.run == run_id);
    for fence in fences.iter().filter(|fence| !fence.is_closed) {
        close_fence(ledger, fence, secrets).await?;
    }
    for fence in &fences {
        ledger.delete_fence(&ledger.connect_to_fence(fence, secrets).await?, fence).await?;
    }
    Ok(())
}

/// Deletes the closed fences of the run `run_id`, and those that the job's other runs left in its databases.
pub(super) async fn delete_closed_fences(
    producer: &Producer,
    job: &PreparedJob,
    run_id: &str,
) -> Result<()> {
    let ledger = &producer.ledger;
    for fence in
        ledger.list_fences(&job.definition.name).await?.iter().filter(|fence| fence.is_closed)
    {
        if fence.execution.run == run_id || find_database(job, &fence.url).is_some() {
            ledger
                .delete_fence(&ledger.connect_to_fence(fence, &producer.secrets).await?, fence)
                .await?;
        }
    }
    Ok(())
}

/// Returns the database of a sink of `job` whose `url` setting is `url`.
fn find_database<'a>(job: &'a PreparedJob, url: &str) -> Option<&'a RemoteDatabase> {
    (0..job.steps.len())
        .filter_map(|index| job.get_chunk_step(index)?.remote_database.as_ref())
        .find(|remote| remote.url == url)
}
