//! Incremental cursors. Each run of an incremental step reads one window (a range of times or versions) of the source.
//! The step records that share a cursor form a series: one record per run, with consecutive windows.

use std::collections::HashMap;

use chunkline_core::error::Result;
use chunkline_core::execution::{StepExecutionId, StepId};
use chunkline_core::window::Version;
use chunkline_database::{Transaction, arguments, record};
use chunkline_job::{Job, JobFile};
use serde::{Deserialize, Serialize};

use crate::{
    Ledger, StepDefinition, StepRecord, compute_hash, decode_msgpack, encode_msgpack, key_pages,
    restart,
};

/// The cursor state that a step stores with its window.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum CursorState {
    Time {
        /// Whether the window is continued from a cancelled run, and so ends in the past.
        is_continuation: bool,
    },
    Version {
        /// The greatest version in the source when the step started, or `None` if no item has had a version.
        max_version: Option<Version>,
    },
    Listing(crate::ListingCursor),
}

pub(crate) fn compute_series_id(job: &Job, index: usize) -> String {
    compute_hash(&(&job.name, &job.steps[index].name, job.get_cursor_identity(index)))
}

impl Ledger {
    /// Returns the step record with the latest window in the series of `job.steps[index]`.
    pub async fn get_last_window(&self, job: &Job, index: usize) -> Result<Option<StepRecord>> {
        let filter =
            "series = $1 AND cursor_ordinal IS NOT NULL ORDER BY cursor_ordinal DESC LIMIT 1";
        Ok(self.query_steps(filter, &arguments![compute_series_id(job, index)]).await?.pop())
    }

    /// Whether the series of `job.steps[index]` has a step record from a pruned run.
    pub async fn has_pruned_window(&self, job: &Job, index: usize) -> Result<bool> {
        let filter = "series = $1 AND (SELECT pruned FROM chunkline_runs WHERE run = chunkline_steps.run) = 1 LIMIT 1";
        Ok(!self.query_steps(filter, &arguments![compute_series_id(job, index)]).await?.is_empty())
    }

    /// Returns the earliest step record in the series of `job.steps[index]` whose run was cancelled before its window
    /// was complete.
    pub async fn find_cancelled_window(
        &self,
        job: &Job,
        index: usize,
    ) -> Result<Option<StepRecord>> {
        let filter = "series = $1 AND completed_at IS NULL AND cursor_ordinal IS NOT NULL
            AND (SELECT status FROM chunkline_runs WHERE run = chunkline_steps.run) = 'cancelled'
            ORDER BY cursor_ordinal LIMIT 1";
        Ok(self.query_steps(filter, &arguments![compute_series_id(job, index)]).await?.pop())
    }

    /// Starts `execution.step` with the window in `definition`, as the last step of its series.
    pub async fn start_window(
        &self,
        execution: &StepExecutionId,
        job: &Job,
        definition: &StepDefinition,
        state: &CursorState,
    ) -> Result<()> {
        let series = compute_series_id(job, execution.step as usize - 1);
        let mut transaction = self.begin_fenced_transaction(execution).await?;
        let sql =
            "SELECT coalesce(max(cursor_ordinal), 0) + 1 FROM chunkline_steps WHERE series = $1";
        let ordinal = transaction
            .fetch(sql, &arguments![&series])
            .await?
            .pop()
            .map_or(1i64, |(ordinal,)| ordinal);
        let rank = match state {
            CursorState::Time { .. } => {
                Some(get_order_rank(&mut transaction, &execution.into()).await?)
            }
            CursorState::Version { .. } | CursorState::Listing(_) => None,
        };
        set_window(&mut transaction, execution, &series, (ordinal, rank), definition, state)
            .await?;
        transaction.commit().await
    }

    /// Moves the window and progress of the step `cancelled` to `execution.step`. With a `new_definition` the progress
    /// is discarded, so that the whole window is read again.
    pub async fn continue_window(
        &self,
        execution: &StepExecutionId,
        job: &Job,
        cancelled: &StepRecord,
        new_definition: Option<&StepDefinition>,
        state: &CursorState,
    ) -> Result<()> {
        let (Some(definition), Some(ordinal)) =
            (new_definition.or(cancelled.definition.as_ref()), cancelled.cursor_ordinal)
        else {
            return Err(crate::corrupt_ledger_error(format!(
                "step {} of the cancelled run `{}` has no window",
                cancelled.number, cancelled.run
            )));
        };
        let series = compute_series_id(job, execution.step as usize - 1);
        let mut transaction = self.begin_fenced_transaction(execution).await?;
        let (cancelled_step_arguments, current_step_arguments) = (
            arguments![&cancelled.run, cancelled.number],
            arguments![&execution.run, execution.step],
        );
        transaction.execute(key_pages::DELETE_PAGES, &current_step_arguments).await?;
        for table in restart::PROGRESS_TABLES
            .iter()
            .chain(crate::ORDER_TABLES)
            .chain(&["chunkline_window_keys"])
        {
            let sql =
                format!("UPDATE {table} SET run = $3, step = $4 WHERE run = $1 AND step = $2");
            transaction
                .execute(
                    &sql,
                    &[cancelled_step_arguments.clone(), current_step_arguments.clone()].concat(),
                )
                .await?;
        }
        let rank = get_order_rank(&mut transaction, &cancelled.step_id()).await?;
        let plan = &cancelled.plan;
        let sql = "UPDATE chunkline_steps SET chunks = $3, planned_through = $4, plan_closed = $5 WHERE run = $1 AND step = $2";
        let arguments = arguments![
            &execution.run,
            execution.step,
            plan.chunk_count,
            plan.last_key.as_ref().map(encode_msgpack),
            i64::from(plan.is_closed)
        ];
        transaction.execute(sql, &arguments).await?;
        let sql = "UPDATE chunkline_steps SET chunks = 0, cursor_ordinal = NULL, order_rank = NULL WHERE run = $1 AND step = $2";
        transaction.execute(sql, &cancelled_step_arguments).await?;
        set_window(&mut transaction, execution, &series, (ordinal, Some(rank)), definition, state)
            .await?;
        if new_definition.is_some() {
            restart::reset_steps(&mut transaction, &execution.run, execution.step..=execution.step)
                .await?;
        }
        transaction.commit().await
    }

    /// Marks the window of `cancelled` as complete, skipping its remaining items. The next window starts at its end.
    pub async fn abandon_window(&self, cancelled: &StepRecord) -> Result<()> {
        let sql = "UPDATE chunkline_steps SET completed_at = {now} WHERE run = $1 AND step = $2";
        self.database.execute(sql, &arguments![&cancelled.run, cancelled.number]).await.map(drop)
    }
}

/// Marks each time window of the cancelled `run` that has failed items as incomplete, so that the next run retries
/// them. A cancelled run cannot be resumed.
pub(crate) async fn reopen_failed_window(transaction: &mut Transaction, run: &str) -> Result<()> {
    let sql = "UPDATE chunkline_steps SET completed_at = NULL
               WHERE run = $1 AND order_rank IS NOT NULL
                 AND (SELECT sum(items_failed - items_retried) FROM chunkline_completions
                      WHERE run = $1 AND step = chunkline_steps.step) > 0";
    transaction.execute(sql, &arguments![run]).await.map(drop)
}

async fn get_order_rank(transaction: &mut Transaction, step: &StepId) -> Result<i64> {
    let sql = "SELECT coalesce((SELECT order_rank FROM chunkline_steps WHERE run = $1 AND step = $2), started_at)
               FROM chunkline_runs WHERE run = $1";
    let record = transaction.fetch(sql, &arguments![&step.run, step.step]).await?.pop();
    record
        .map(|(rank,)| rank)
        .ok_or_else(|| crate::corrupt_ledger_error(format!("run `{}` is missing", step.run)))
}

async fn set_window(
    transaction: &mut Transaction,
    execution: &StepExecutionId,
    series: &str,
    (ordinal, order_rank): (i64, Option<i64>),
    definition: &StepDefinition,
    state: &CursorState,
) -> Result<()> {
    let sql = "UPDATE chunkline_steps SET series = $3, cursor_ordinal = $4, definition = $5, cursor_state = $6, order_rank = $7 WHERE run = $1 AND step = $2";
    transaction
        .execute(
            sql,
            &arguments![
                &execution.run,
                execution.step,
                series,
                ordinal,
                encode_msgpack(definition),
                encode_msgpack(state),
                order_rank
            ],
        )
        .await
        .map(drop)
}

/// Part of migration 2; idempotent. In version 1 a series was keyed by every given parameter and ordered by completion
/// time, and a cancelled window was read again by the next one.
pub(crate) async fn migrate_series(transaction: &mut Transaction) -> Result<()> {
    const PAGE_SIZE: i64 = 1000;
    record! {
        struct WindowRow {
            run: String,
            step: i64,
            definition: Vec<u8>,
            completed_at: Option<i64>,
            status: String,
            started_at: i64,
            params: String,
            job_path: String,
            job_text: String,
        }
    }
    let sql = "SELECT run, chunkline_steps.step AS step, definition, completed_at, status, started_at, params, job_path, job_text
               FROM chunkline_steps JOIN chunkline_runs USING (run)
               WHERE definition IS NOT NULL AND job_text LIKE '%incremental%' AND (run, chunkline_steps.step) > ($1, $2)
               ORDER BY run, chunkline_steps.step LIMIT $3";
    // Maps each series to (ordinal of its latest step, that step's run and number if it was cancelled).
    let mut latest_by_series = HashMap::<String, (i64, Option<(String, i64)>)>::new();
    let mut page_cursor = (String::new(), 0);
    loop {
        let records: Vec<WindowRow> =
            transaction.fetch(sql, &arguments![&page_cursor.0, page_cursor.1, PAGE_SIZE]).await?;
        if records.is_empty() {
            break;
        }
        for record in records {
            let WindowRow {
                run, step, definition, completed_at, status, started_at, params, ..
            } = record;
            page_cursor = (run.clone(), step);
            if !matches!(decode_msgpack(&definition)?, StepDefinition::ChunkStep(chunk_step) if chunk_step.window.is_some())
            {
                continue;
            }
            let params = serde_json::from_str(&params).map_err(crate::corrupt_ledger_error)?;
            let job = Job::for_run(
                JobFile { path: record.job_path.into(), text: record.job_text },
                &params,
            )?;
            let (series, ordinal) =
                (compute_series_id(&job, step as usize - 1), completed_at.unwrap_or(started_at));
            let is_cancelled = completed_at.is_none() && status == "cancelled";
            let update = "UPDATE chunkline_steps SET series = $3, cursor_ordinal = $4 WHERE run = $1 AND step = $2";
            transaction
                .execute(
                    update,
                    &arguments![&run, step, &series, (!is_cancelled).then_some(ordinal)],
                )
                .await?;
            let entry = latest_by_series.entry(series).or_default();
            if ordinal > entry.0 {
                *entry = (ordinal, is_cancelled.then_some((run, step)));
            }
        }
    }
    for (ordinal, cancelled) in latest_by_series.into_values() {
        let Some((run, step)) = cancelled else { continue };
        let update = "UPDATE chunkline_steps SET cursor_ordinal = $3 WHERE run = $1 AND step = $2";
        transaction.execute(update, &arguments![run, step, ordinal]).await?;
    }
    Ok(())
}
