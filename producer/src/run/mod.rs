//! Executes a job: starts, resumes or follows its run, and waits for the run to end.

mod chunker;
mod cleanup;
mod coordinator;
mod cursor;
mod deferral;
mod in_flight;
mod item_limit;
mod late_items;
mod leader;
mod listing;
mod listing_plan;
mod observer;
mod outcome;
mod overlap;
mod plan;
mod predecessors;
mod prepare;
mod publication;
mod publish;
mod purge;
mod reconcile;
mod remote_sinks;
mod repetition;
mod selection;
mod sink_check;
mod sink_clearing;
mod stale;
mod statistics;
mod steps;
mod takeover;
mod task;
#[cfg(test)]
mod tests;
mod time_window;
mod totals;
mod version_window;
mod window_keys;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use chunkline_consumer::Registry;
use chunkline_core::error::{Class, Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_core::retry::{retry_transient, retry_transient_with_timeout};
use chunkline_core::secret::Secrets;
use chunkline_job::Job;
use chunkline_ledger::{Ledger, Run, Status};
use chunkline_runtime::telemetry::{NoticeLevel, emit_notice};
use chunkline_transport::Transport;
use itertools::Either;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, field, info_span};

pub use observer::{ObserverFactory, ProgressObserver};
pub use outcome::RunOutcome;
pub use prepare::{PreparedChunkStep, PreparedJob, PreparedStep, check_step_pushdown};
pub use purge::purge_stale_messages;
pub use remote_sinks::close_cancelled_fences;
pub use selection::RunSelector;

use crate::status::RunReport;
use selection::RunAction;

/// How often a follower polls for the end of the run or the expiry of the leader's heartbeat.
const FOLLOW_INTERVAL: Duration = Duration::from_millis(250);

/// The timeout for recording the pause in the ledger after a signal.
const PAUSE_TIMEOUT: Duration = Duration::from_secs(5);

/// The timeout for closing connections. It is short, since a graceful close is optional.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Producer {
    pub ledger: Ledger,
    /// If `None`, the producer runs an in-process consumer.
    pub broker: Option<Arc<dyn Transport>>,
    pub secrets: Secrets,
    pub registry: Registry,
    /// Cancelled to pause the run.
    pub stop: CancellationToken,
    /// The pause message if `--timeout` cancelled `stop`. Unset if a signal did.
    pub stop_cause: Arc<OnceLock<String>>,
    /// How long to wait for a source that is unreachable at startup.
    pub start_timeout: Duration,
    /// How long to wait for the in-process consumer's in-flight calls at shutdown.
    pub drain_timeout: Duration,
    pub overrides: Overrides,
    /// How many items to process before the run is paused.
    pub item_limit: Option<u64>,
    pub create_observer: ObserverFactory,
}

/// Options that let a run continue despite errors that the user has resolved.
#[derive(Debug, Clone, Copy, Default)]
pub struct Overrides {
    /// Continue although items have arrived in a time window that an earlier run has read.
    pub accept_late_items: bool,
    /// Continue although items changed in another database before they were deleted or marked.
    pub accept_conflicts: bool,
    /// Continue although rows that the run has written are no longer in the sink.
    pub accept_missing_rows: bool,
    /// Repeat a task although an earlier attempt may have written to a table without transactions.
    pub accept_partial_writes: bool,
}

impl Producer {
    /// Returns a producer with no broker, no progress observer and no timeouts.
    pub fn new(
        ledger: Ledger,
        registry: Registry,
        secrets: Secrets,
        stop: CancellationToken,
    ) -> Self {
        Self {
            ledger,
            broker: None,
            secrets,
            registry,
            stop,
            stop_cause: Arc::default(),
            start_timeout: Duration::ZERO,
            drain_timeout: Duration::ZERO,
            overrides: Overrides::default(),
            item_limit: None,
            create_observer: Arc::new(|_| Box::new(())),
        }
    }

    pub async fn run_and_close(self, job: Job, selector: &RunSelector) -> Result<Vec<RunOutcome>> {
        let job_name = job.name.clone();
        let span = info_span!("run", job = job_name, run = field::Empty);
        let outcomes = self.run(job, selector).instrument(span).await;
        if let (Ok(_), Some(broker)) = (&outcomes, &self.broker) {
            purge_stale_messages(&self.ledger, &**broker, &job_name).await;
        }
        let close_future = async {
            if let Some(broker) = &self.broker {
                broker.close().await;
            }
            self.ledger.database().close().await;
        };
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, close_future).await;
        outcomes
    }

    /// Executes `job`, and returns one outcome for each run. `Err` means that nothing was written.
    pub async fn run(&self, job: Job, selector: &RunSelector) -> Result<Vec<RunOutcome>> {
        let mut outcomes = Vec::new();
        match self.run_in_order(&job, selector, &mut outcomes).await {
            Ok(()) => {}
            Err(error) if outcomes.is_empty() => return Err(error),
            Err(error) => {
                emit_notice(NoticeLevel::Error, &error.to_string());
                outcomes.push(RunOutcome::Aborted(error));
            }
        }
        Ok(outcomes)
    }

    /// Executes the job's unfinished runs, then the run that `selector` refers to. Appends each result to `outcomes`.
    async fn run_in_order(
        &self,
        job: &Job,
        mut selector: &RunSelector,
        outcomes: &mut Vec<RunOutcome>,
    ) -> Result<()> {
        let mut resumed_run_ids = Vec::new();
        loop {
            let earlier_run = match self.execute_job(job, selector, &resumed_run_ids).await? {
                Either::Left(outcome) => {
                    let has_unread_window = self.item_limit.is_none()
                        && outcome.report().is_some_and(cursor::has_completed_continuation_window)
                        && matches!(
                            (&outcome, selector),
                            (
                                RunOutcome::Finished(_),
                                RunSelector::Latest { .. } | RunSelector::Keyed(_)
                            )
                        );
                    outcomes.push(outcome);
                    if !has_unread_window {
                        return Ok(());
                    }
                    selector = &RunSelector::Latest { again: false };
                    continue;
                }
                Either::Right(earlier_run) => earlier_run,
            };
            emit_notice(
                NoticeLevel::Info,
                &format!("the unfinished run {} comes first", earlier_run.id),
            );
            resumed_run_ids.push(earlier_run.id.clone());
            let (earlier_job, earlier_selector) =
                (job.with_run_params(&earlier_run.params)?, RunSelector::ById(earlier_run.id));
            let report = match self.execute_job(&earlier_job, &earlier_selector, &[]).await {
                Ok(Either::Left(
                    RunOutcome::Finished(report) | RunOutcome::AlreadyCompleted(report),
                )) => report,
                Ok(outcome) => {
                    outcomes.extend(outcome.left());
                    return Ok(());
                }
                // A run of an earlier period (other non-volatile parameter values) that cannot be resumed does not
                // block this run.
                Err(error)
                    if !job.is_incremental() && !job.has_same_period(&earlier_run.params) =>
                {
                    emit_notice(NoticeLevel::Error, &error.to_string());
                    outcomes.push(RunOutcome::Aborted(error));
                    continue;
                }
                Err(error) => return Err(error),
            };
            let should_continue = !self.stop.is_cancelled()
                && self.item_limit.is_none()
                && retry_transient("read the ledger", || {
                    predecessors::should_continue_after_resume(&self.ledger, job, &report)
                })
                .await?;
            outcomes.push(RunOutcome::Finished(report));
            if !should_continue {
                return Ok(());
            }
        }
    }

    /// Returns the run's outcome, or an earlier run that must be resumed first.
    async fn execute_job(
        &self,
        job: &Job,
        selector: &RunSelector,
        resumed_run_ids: &[String],
    ) -> Result<Either<RunOutcome, Run>> {
        let prepare_future = retry_transient_with_timeout("start", self.start_timeout, || {
            PreparedJob::new(
                job.clone(),
                self.ledger.database(),
                &self.secrets,
                &self.registry,
                self.broker.is_some(),
            )
        });
        let Some(mut job) = self.stop.run_until_cancelled(prepare_future).await.transpose()? else {
            return Ok(Either::Left(RunOutcome::Stopped));
        };
        let outcome = loop {
            // If a run is started but the database's response is lost, the retry finds that run and takes it over.
            let select_run = retry_transient("start the run", || {
                selection::select_run(self, &job, selector, resumed_run_ids)
            });
            let (run, execution) =
                match self.stop.run_until_cancelled(select_run).await.transpose()? {
                    None => break RunOutcome::Stopped,
                    Some(RunAction::Lead(execution)) => (execution.run.clone(), Some(execution)),
                    Some(RunAction::Follow(run)) => (run.id, None),
                    Some(RunAction::Skip(run)) => {
                        break RunOutcome::AlreadyCompleted(
                            RunReport::load(&self.ledger, run).await?,
                        );
                    }
                    Some(RunAction::ResumeFirst(run)) => return Ok(Either::Right(run)),
                };
            match self.lead_or_follow_run(&mut job, &run, execution).await {
                Ok(None) => {}
                Ok(Some(report)) => break RunOutcome::Finished(report),
                Err(error) => {
                    emit_notice(NoticeLevel::Error, &format!("run {run} is unfinished: {error}"));
                    break match error.class() {
                        Class::Stopped => RunOutcome::Stopped,
                        _ => RunOutcome::Aborted(error),
                    };
                }
            }
        };
        Ok(Either::Left(outcome))
    }

    /// Leads the run, or follows its leader, until it ends. Returns `None` if another producer completed it from
    /// different input, so that this producer's input is still unprocessed.
    async fn lead_or_follow_run(
        &self,
        job: &mut PreparedJob,
        run_id: &str,
        mut execution: Option<StepExecutionId>,
    ) -> Result<Option<RunReport>> {
        let run = loop {
            if let Some(execution) = &execution {
                leader::run_as_leader(self, job, execution).await?;
            }
            let follow_result = self.stop.run_until_cancelled(self.follow_run(run_id)).await;
            let run = match follow_result {
                Some(run) => run?,
                None => break self.pause_run(run_id).await?,
            };
            if run.status != Status::Running {
                break run;
            }
            execution = match self.refresh_and_take_over(job, &run).await {
                Err(error) if error.class() == Class::Transient => {
                    tracing::warn!("cannot take over the run yet, trying again: {error}");
                    tokio::time::sleep(Run::HEARTBEAT_INTERVAL).await;
                    None
                }
                takeover_result => takeover_result?,
            };
        };
        retry_transient("read the ledger", || async {
            let is_completed = run.status == Status::Completed && !self.stop.is_cancelled();
            match is_completed
                && repetition::has_changed_input(&self.ledger, job, &run).await.unwrap_or(false)
            {
                true => Ok(None),
                false => RunReport::load(&self.ledger, run.clone()).await.map(Some),
            }
        })
        .await
    }

    async fn refresh_and_take_over(
        &self,
        job: &mut PreparedJob,
        run: &Run,
    ) -> Result<Option<StepExecutionId>> {
        job.refresh_steps().await?;
        takeover::take_over(self, job, run, None).await
    }

    /// Polls the run until it has no live producer.
    async fn follow_run(&self, run_id: &str) -> Result<Run> {
        let mut progress = None;
        loop {
            let run = retry_transient("read the ledger", || self.ledger.get_run(run_id)).await?;
            if !run.has_producer() {
                return Ok(run);
            }
            let progress = progress.get_or_insert_with(|| {
                emit_notice(
                    NoticeLevel::Info,
                    &format!("following run {run_id}, to take it over if its producer has died"),
                );
                (self.create_observer)(&run.job)
            });
            if let Ok(counts) = self.ledger.get_counts(&run.execution_id(), &[]).await {
                progress.update(&counts, 0, None);
            }
            tokio::time::sleep(FOLLOW_INTERVAL).await;
        }
    }

    async fn pause_run(&self, run_id: &str) -> Result<Run> {
        let (message, code) = match self.stop_cause.get() {
            Some(message) => (message.as_str(), "run_timeout"),
            None => ("its producer was asked to stop", "producer_stopped"),
        };
        let cause = Error::new(Class::Stopped, message).with_code(code).to_string();
        let pause_future = retry_transient("pause the run", || async {
            // The session of an interrupted task still holds the run's lock.
            if let Err(error) = self.ledger.database().terminate_abandoned_sessions().await {
                tracing::debug!("cannot end the statements that were interrupted: {error}");
            }
            self.ledger.pause_run(run_id, &cause).await?;
            self.ledger.get_run(run_id).await
        });
        let build_timeout_error = |_| {
            Error::new(
                Class::Stopped,
                "the pause could not be recorded; the same command resumes it",
            )
        };
        tokio::time::timeout(PAUSE_TIMEOUT, pause_future).await.map_err(build_timeout_error)?
    }
}
