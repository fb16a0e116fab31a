//! Tasks: single-chunk steps that the producer executes itself.

use chunkline_core::bounds::Bounds;
use chunkline_core::crash::crash_point;
use chunkline_core::error::{Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_core::retry::retry_transient;
use chunkline_database::{Access, Task, WRITE_NOT_ROLLED_BACK_CODE};
use chunkline_ledger::{
    Commit, Completion, ItemCounts, Ledger, Plan, PlannedChunk, StepDefinition,
};
use chunkline_runtime::telemetry::{NoticeLevel, emit_notice};

use super::sink_check::AffectedSink;
use crate::export::Export;
use crate::format::format_count;

/// The chunk number of a task's only chunk.
const TASK_CHUNK_NUMBER: i64 = 1;

/// Runs `task`. Its statements, its completion and the baselines of `sinks` commit in one transaction.
pub(super) async fn run_sql_task(
    ledger: &Ledger,
    task: &Task,
    execution: &StepExecutionId,
    sinks: &[AffectedSink],
) -> Result<()> {
    plan_task(ledger, execution, &StepDefinition::Task).await?;
    let is_attempt_recorded = begin_attempt(ledger, execution).await?;
    let mut commit = ledger.begin_commit(execution).await?;
    if claim_task(&mut commit, 0).await? {
        let row_count = match commit.transaction.run_task(task).await {
            Ok(row_count) => row_count,
            Err(error) => {
                end_failed_attempt(ledger, task, commit, execution, &error, is_attempt_recorded)
                    .await?;
                return Err(error);
            }
        };
        crash_point("before-task-commit");
        for sink in sinks {
            sink.record_baseline(&mut commit).await?;
        }
        commit.update_completion(&build_completion(row_count)).await?;
    }
    if is_attempt_recorded {
        commit.delete_task_attempt().await?;
    }
    commit.finish(&[]).await
}

/// Records the attempt in the ledger if a rollback might not undo its writes, and returns whether it was recorded.
/// Fails if an earlier attempt is still recorded, since repeating the task could then apply a write twice.
async fn begin_attempt(ledger: &Ledger, execution: &StepExecutionId) -> Result<bool> {
    if ledger.has_task_attempt(execution).await? {
        return Err(Error::fatal(
            "an earlier attempt of this task did not complete, and may have written to a table without transactions, \
             such as a MyISAM table. Undo any such write, then repeat the task with `--accept-partial-writes`",
        )
        .with_code("task_partially_applied"));
    }
    let mut connection = ledger.database().acquire_connection(Access::Read).await?;
    let needs_record = connection.may_have_non_transactional_tables().await?;
    drop(connection);
    if needs_record {
        ledger.record_task_attempt(execution).await?;
    }
    Ok(needs_record)
}

/// Rolls back the attempt that failed with `error`. Its record is deleted only if the rollback is known to be complete.
async fn end_failed_attempt(
    ledger: &Ledger,
    task: &Task,
    commit: Commit<'_>,
    execution: &StepExecutionId,
    error: &Error,
    is_attempt_recorded: bool,
) -> Result<()> {
    let is_rolled_back = commit.transaction.rollback().await.is_ok();
    let has_permanent_write = error.code() == Some(WRITE_NOT_ROLLED_BACK_CODE);
    // Once a temporary table exists, the server might omit its warning that a write cannot be rolled back.
    let is_undone = is_rolled_back && !has_permanent_write && !task.uses_temporary_tables();
    if is_attempt_recorded && is_undone {
        let mut commit = ledger.begin_commit(execution).await?;
        commit.delete_task_attempt().await?;
        commit.transaction.commit().await?;
    } else if !is_attempt_recorded && has_permanent_write {
        retry_transient("record the attempt", || ledger.record_task_attempt(execution)).await?;
    }
    Ok(())
}

/// Writes the file of `export`. The file is renamed to its final path while the transaction holds the run's lock, so
/// the rename cannot follow a cancellation or a takeover. If the commit then fails, the next attempt rewrites the file.
pub(super) async fn run_export(
    ledger: &Ledger,
    export: &Export,
    execution: &StepExecutionId,
) -> Result<()> {
    plan_task(ledger, execution, &StepDefinition::Export).await?;
    if !ledger.find_completed_chunks(execution, &[TASK_CHUNK_NUMBER]).await?.is_empty() {
        return Ok(());
    }
    let (file, row_count) = export.write_temp_file(execution).await?;
    let mut commit = ledger.begin_commit(execution).await?;
    if claim_task(&mut commit, row_count).await? {
        file.persist()?;
        emit_notice(
            NoticeLevel::Info,
            &format!(
                "wrote {} to {}",
                format_count(row_count, "row"),
                export.target.path.display()
            ),
        );
    }
    commit.finish(&[]).await
}

async fn plan_task(
    ledger: &Ledger,
    execution: &StepExecutionId,
    definition: &StepDefinition,
) -> Result<()> {
    ledger.enter_step(execution, definition, None).await?;
    if ledger.get_step(execution).await?.plan.is_closed {
        return Ok(());
    }
    let chunk = PlannedChunk {
        number: TASK_CHUNK_NUMBER,
        bounds: Bounds::Keys(Vec::new()),
        item_count: 0,
        retry_of_chunk: None,
    };
    ledger
        .extend_plan(execution, &[chunk], &Plan { chunk_count: 1, last_key: None, is_closed: true })
        .await
}

/// Claims the task's chunk. Returns `false` if it is already complete.
async fn claim_task(commit: &mut Commit<'_>, row_count: u64) -> Result<bool> {
    Ok(!commit.claim_chunks(&[build_completion(row_count)]).await?.is_empty())
}

fn build_completion(row_count: u64) -> Completion {
    let counts = ItemCounts { rows_written: row_count, ..ItemCounts::default() };
    Completion { chunk: TASK_CHUNK_NUMBER, counts, digest: 0, failures: Vec::new() }
}
