//! Run status transitions and producer takeover.
//!
//! ```text
//! start ─► running ─► completed, failed or paused ─► running again, in a new epoch, on takeover
//!             └─────► cancelled, also from failed or paused, and permanently
//! ```

use chunkline_core::error::{Class, Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_database::{Lock, Transaction, arguments};
use chunkline_job::Job;

use crate::{Ledger, Run, Status, responses, restart, sanitize_message, steps};

impl Ledger {
    /// Starts run number `ordinal` of `job`. Returns `None` if another producer has already started that run or, for an
    /// incremental job, any other run. Each entry of `rows_to_remove` is a step number and the rows to store for that
    /// step, as in [`Self::put_rows_to_remove`].
    pub async fn start_run_if_first(
        &self,
        job: &Job,
        run_key: Option<&str>,
        ordinal: i64,
        rows_to_remove: &[(i64, crate::WrittenRows)],
    ) -> Result<Option<StepExecutionId>> {
        let run = format!("{}-{:08x}", job.name, rand::random::<u32>());
        let mut transaction = self.database.begin(Lock::Exclusive(&run)).await?;
        let is_started = transaction.insert_unless_duplicate(
                "INSERT INTO chunkline_runs (run, job, params, computed_params, ordinal, run_key, job_path, job_text,
                                             sole_run_of, params_hash, status, epoch, step, started_at, heartbeat_at)
                 VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, '', 'running', 1, 0, {now}, {now})",
                &arguments![
                    &run,
                    &job.name,
                    serde_json::to_string(&job.params).expect("a map of strings"),
                    serde_json::to_string(job.computed_params()).expect("a set of strings"),
                    ordinal,
                    run_key,
                    job.file.path.display().to_string(),
                    &job.file.text,
                    job.is_incremental().then_some(&job.name),
                ],
            )
            .await?;
        for (step, rows) in rows_to_remove.iter().filter(|_| is_started) {
            crate::rows_to_remove::insert_rows_to_remove(&mut transaction, &run, *step, rows)
                .await?;
        }
        begin_epoch_if(is_started, transaction, job, StepExecutionId { run, step: 0, epoch: 1 })
            .await
    }

    /// Starts the run's next epoch with `job`. Returns `None` if its epoch or status differs from `expected_run`. With
    /// `from_step`, that step and all later steps are reset.
    pub async fn take_over_if_unchanged(
        &self,
        expected_run: &Run,
        job: &Job,
        from_step: Option<i64>,
    ) -> Result<Option<StepExecutionId>> {
        let mut transaction = self.database.begin(Lock::Exclusive(&expected_run.id)).await?;
        let updated_count = transaction
            .execute(
                "UPDATE chunkline_runs
                 SET epoch = epoch + 1, step = 0, status = 'running', cause = NULL, ended_at = NULL,
                     heartbeat_at = {now}, job_path = $4, job_text = $5, sole_run_of = $6, params = $7
                 WHERE run = $1 AND epoch = $2 AND status = $3",
                &arguments![
                    &expected_run.id,
                    expected_run.epoch,
                    expected_run.status.to_string(),
                    job.file.path.display().to_string(),
                    &job.file.text,
                    job.is_incremental().then_some(&job.name),
                    serde_json::to_string(&job.params).expect("a map of strings"),
                ],
            )
            .await;
        // The only constraint that this statement can violate is the uniqueness of `sole_run_of`.
        let updated_count = updated_count.map_err(|error| match error.class() {
            Class::Item => Error::fatal(
                "an incremental job has one run at a time; let its other run end, or cancel it",
            ),
            _ => error,
        })?;
        if let Some(first_step) = from_step.filter(|_| updated_count == 1) {
            restart::reset_steps(&mut transaction, &expected_run.id, first_step..=i64::MAX).await?;
            responses::delete_version_responses(&mut transaction, &expected_run.id, first_step)
                .await?;
        }
        let execution = StepExecutionId {
            run: expected_run.id.clone(),
            step: 0,
            epoch: expected_run.epoch + 1,
        };
        begin_epoch_if(updated_count == 1, transaction, job, execution).await
    }

    /// Allows another run of an incremental job to start while run `id` is failed. Incrementing the epoch prevents
    /// chunks that are still in flight from committing.
    pub async fn release_failed_run(&self, id: &str) -> Result<()> {
        let mut transaction = self.database.begin(Lock::Exclusive(id)).await?;
        let sql = "UPDATE chunkline_runs SET sole_run_of = NULL, epoch = epoch + 1
                   WHERE run = $1 AND status = 'failed' AND sole_run_of IS NOT NULL";
        transaction.execute(sql, &arguments![id]).await?;
        transaction.commit().await
    }

    /// Updates the producer's heartbeat. Returns whether the run is still running in `execution.epoch`.
    pub async fn record_heartbeat_if_current(&self, execution: &StepExecutionId) -> Result<bool> {
        let sql = "UPDATE chunkline_runs SET heartbeat_at = {now} WHERE run = $1 AND epoch = $2 AND status = 'running'";
        Ok(self.database.execute(sql, &arguments![&execution.run, execution.epoch]).await? == 1)
    }

    /// Sets the run's final `status`. Returns `false` if the run is not running in `execution.epoch`.
    pub async fn end_run_if_current(
        &self,
        execution: &StepExecutionId,
        status: Status,
        cause: Option<&str>,
    ) -> Result<bool> {
        let condition = format!("status = 'running' AND epoch = {}", execution.epoch);
        self.end_run_if(&execution.run, &condition, status, cause).await
    }

    /// Pauses `run` if its status is `running`, and returns whether it was paused.
    pub async fn pause_run(&self, run: &str, cause: &str) -> Result<bool> {
        self.end_run_if(run, "status = 'running'", Status::Paused, Some(cause)).await
    }

    /// Returns whether the run was unfinished. After cancellation, all writes for the run are rejected.
    pub async fn cancel_run(&self, run: &str) -> Result<bool> {
        self.end_run_if(run, "status IN ('running', 'paused', 'failed')", Status::Cancelled, None)
            .await
    }

    async fn end_run_if(
        &self,
        run: &str,
        condition: &str,
        status: Status,
        cause: Option<&str>,
    ) -> Result<bool> {
        let mut transaction = self.database.begin(Lock::Exclusive(run)).await?;
        let sql = format!(
            "UPDATE chunkline_runs SET status = $2, cause = $3, ended_at = {{now}} WHERE run = $1 AND {condition}"
        );
        let has_ended = transaction
            .execute(
                &sql,
                &arguments![
                    run,
                    status.to_string(),
                    cause.map(|cause| self.database.to_storable_text(&sanitize_message(cause)))
                ],
            )
            .await?
            == 1;
        if has_ended {
            let sql = "DELETE FROM chunkline_attempts WHERE run = $1";
            transaction.execute(sql, &arguments![run]).await?;
        }
        if has_ended && status == Status::Cancelled {
            crate::cursors::reopen_failed_window(&mut transaction, run).await?;
            let sql = "DELETE FROM chunkline_staged_parts WHERE run = $1";
            transaction.execute(sql, &arguments![run]).await?;
            transaction
                .execute("DELETE FROM chunkline_pages WHERE run = $1", &arguments![run])
                .await?;
        }
        if has_ended && matches!(status, Status::Completed | Status::Cancelled) {
            transaction
                .execute(
                    "UPDATE chunkline_runs SET sole_run_of = NULL WHERE run = $1",
                    &arguments![run],
                )
                .await?;
            for table in ["chunkline_progress", "chunkline_leases", "chunkline_consumers"] {
                transaction
                    .execute(&format!("DELETE FROM {table} WHERE run = $1"), &arguments![run])
                    .await?;
            }
        }
        transaction.commit().await?;
        Ok(has_ended)
    }

    /// Begins a transaction during which `execution.epoch` stays current. Fails with `Stopped` if the epoch has changed
    /// or the run is cancelled. A paused or failed run still accepts the commits of in-flight chunks.
    pub(crate) async fn begin_fenced_transaction(
        &self,
        execution: &StepExecutionId,
    ) -> Result<Transaction> {
        let mut transaction = self.database.begin(Lock::Shared(&execution.run)).await?;
        let sql = "SELECT epoch FROM chunkline_runs WHERE run = $1 AND status <> 'cancelled'";
        if transaction.fetch::<(i64,)>(sql, &arguments![&execution.run]).await?
            != [(execution.epoch,)]
        {
            transaction.rollback().await?;
            return Err(Error::stopped());
        }
        Ok(transaction)
    }
}

async fn begin_epoch_if(
    is_acquired: bool,
    mut transaction: Transaction,
    job: &Job,
    execution: StepExecutionId,
) -> Result<Option<StepExecutionId>> {
    if !is_acquired {
        return transaction.rollback().await.map(|()| None);
    }
    steps::sync_unstarted_steps(&mut transaction, &execution.run, job).await?;
    transaction.commit().await?;
    Ok(Some(execution))
}
