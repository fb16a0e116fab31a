//! Deferred clean-up, for a source in a different database from the ledger: deletes or marks exactly the source items
//! that completed chunks recorded as consumed.

use std::time::Duration;

use chunkline_core::crash::crash_point;
use chunkline_core::error::{Error, Result};
use chunkline_core::execution::{ChunkId, StepExecutionId, StepId};
use chunkline_ledger::{CleanupMode, Conflicts, Ledger};
use chunkline_runtime::telemetry::{NoticeLevel, emit_notice};
use tokio::sync::Mutex;

use super::takeover::has_same_source;
use super::{PreparedChunkStep, PreparedJob};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The maximum number of keys in a message about conflicts.
const MAX_LISTED_KEYS: usize = 20;

/// Applies the clean-ups that earlier runs and epochs left pending, so that their items are not read again.
pub(super) async fn apply_earlier_cleanups(
    ledger: &Ledger,
    job: &PreparedJob,
    accepts_conflicts: bool,
) -> Result<()> {
    // Accept only previously recorded conflicts: the user has not seen any that the loop below may detect.
    if accepts_conflicts
        && let Some(conflicts) = find_conflicts(ledger, &job.definition.name).await?
    {
        emit_notice(NoticeLevel::Info, &format!("accepting {}", describe_conflicts(&conflicts)));
        ledger.delete_conflicts(&job.definition.name).await?;
    }
    for chunk in ledger.list_pending_cleanups(&job.definition.name).await? {
        let step = ledger.get_step(StepId { run: chunk.run.clone(), step: chunk.step }).await?;
        let mut matching_step = None;
        for chunk_step in (0..job.steps.len()).filter_map(|index| job.get_chunk_step(index)) {
            if matching_step.is_none() && has_same_source(ledger, &step, chunk_step).await? {
                matching_step = Some(chunk_step);
            }
        }
        let chunk_step = matching_step.ok_or_else(|| {
            let source = step.as_chunk_step().map_or("", |chunk_step| &chunk_step.source);
            Error::fatal(format!(
                "run {} counted items that are still in its source, and no step reads that source now. Run the job \
                 once more with it as it was: {source}",
                chunk.run
            )).with_code("cleanup_source_missing")
        })?;
        apply_cleanup(ledger, &job.definition.name, chunk_step, &chunk).await?;
    }
    fail_on_conflicts(ledger, &job.definition.name).await
}

/// Applies the step's pending clean-ups, and fails if any item of the job is in conflict.
pub(super) async fn apply_pending_cleanups(
    ledger: &Ledger,
    job_name: &str,
    chunk_step: &PreparedChunkStep,
    execution: &StepExecutionId,
) -> Result<()> {
    if chunk_step.definition.cleanup_mode != Some(CleanupMode::Deferred) {
        return Ok(());
    }
    apply_step_cleanups(ledger, job_name, chunk_step, execution).await?;
    fail_on_conflicts(ledger, job_name).await
}

/// Applies pending clean-ups every `POLL_INTERVAL`. A conflict does not stop the step's other chunks:
/// [`apply_pending_cleanups`] reports it after all chunks have completed.
pub(super) async fn run_cleanup_loop(
    ledger: &Ledger,
    job_name: &str,
    chunk_step: &PreparedChunkStep,
    execution: &StepExecutionId,
) -> Result<!> {
    if chunk_step.definition.cleanup_mode != Some(CleanupMode::Deferred) {
        return std::future::pending().await;
    }
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        apply_step_cleanups(ledger, job_name, chunk_step, execution).await?;
    }
}

async fn apply_step_cleanups(
    ledger: &Ledger,
    job_name: &str,
    chunk_step: &PreparedChunkStep,
    execution: &StepExecutionId,
) -> Result<()> {
    let pending_chunks = ledger.list_pending_cleanups(job_name).await?;
    // A superseded producer may see the clean-ups of a later step or run.
    for chunk in pending_chunks.iter().filter(|chunk| **chunk == execution.chunk_id(chunk.chunk)) {
        apply_cleanup(ledger, job_name, chunk_step, chunk).await?;
    }
    Ok(())
}

/// Applies the clean-up of `chunk` on a separate task, so that dropping [`run_cleanup_loop`] does not interrupt it.
/// After an interruption, a retry could not distinguish the items that the first attempt deleted or marked from those
/// that another writer deleted or marked.
async fn apply_cleanup(
    ledger: &Ledger,
    job_name: &str,
    chunk_step: &PreparedChunkStep,
    chunk: &ChunkId,
) -> Result<()> {
    static IN_PROGRESS: Mutex<()> = Mutex::const_new(());
    let guard = IN_PROGRESS.lock().await;
    let (ledger, job_name, source, chunk) =
        (ledger.clone(), job_name.to_owned(), chunk_step.source.clone(), chunk.clone());
    let is_idempotent = chunk_step.has_idempotent_sink();
    let task = tokio::spawn(async move {
        let _guard = guard;
        let items = ledger.get_cleanup_items(&job_name, &chunk).await?;
        if items.is_empty() {
            return Ok(());
        }
        crash_point("before-cleanup");
        let record_attempt = Box::pin(ledger.record_cleanup_attempt(&job_name, &chunk));
        let mut conflict_keys =
            source.require_consumable()?.consume(&items, record_attempt).await?;
        crash_point("after-cleanup");
        // With an idempotent sink, a conflict is only a warning: the next run overwrites the item's rows, so nothing is
        // counted twice.
        if is_idempotent && !conflict_keys.is_empty() {
            let first_keys =
                conflict_keys.iter().take(MAX_LISTED_KEYS).map(ToString::to_string).collect();
            let conflicts = Conflicts { count: conflict_keys.len() as u64, first_keys };
            emit_notice(
                NoticeLevel::Warning,
                &format!(
                    "{}. The next run reads those that are still in the source",
                    describe_conflicts(&conflicts)
                ),
            );
            conflict_keys.clear();
        }
        ledger.complete_cleanup(&job_name, &chunk, &conflict_keys).await
    });
    task.await.map_err(Error::fatal)?
}

async fn find_conflicts(ledger: &Ledger, job_name: &str) -> Result<Option<Conflicts>> {
    ledger.find_conflicts(job_name, MAX_LISTED_KEYS as i64).await
}

async fn fail_on_conflicts(ledger: &Ledger, job_name: &str) -> Result<()> {
    let Some(conflicts) = find_conflicts(ledger, job_name).await? else { return Ok(()) };
    Err(Error::fatal(format!(
        "{}. The sink has the result of the version that was read, and a row that is still in the source would be \
         counted again. Correct the sink or the source, then use `run --accept-conflicts`. The table \
         chunkline_conflicts lists every key",
        describe_conflicts(&conflicts)
    )).with_code("cleanup_conflicts"))
}

fn describe_conflicts(Conflicts { count, first_keys }: &Conflicts) -> String {
    let noun = if *count == 1 { "conflict" } else { "conflicts" };
    let ellipsis = if *count > first_keys.len() as u64 { "; …" } else { "" };
    format!(
        "{count} {noun}: after they were read, something else changed, deleted or marked the source items with \
         these keys: {}{ellipsis}",
        first_keys.join("; ")
    )
}
