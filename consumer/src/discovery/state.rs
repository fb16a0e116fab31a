//! A consumer's state for one step execution, and the construction of its `StepContext`.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use chunkline_api_client::ProgressMonitor;
use chunkline_core::error::{Class, Error, Result};
use chunkline_core::hash::compute_stable_hash;
use chunkline_core::metrics::ConsumerMetrics;
use chunkline_core::retry::retry_transient;
use chunkline_core::window::Window;
use chunkline_job::Job;
use chunkline_ledger::{ReadMode, Run, Status};
use futures::FutureExt;
use tokio_util::sync::CancellationToken;

use super::RunWatcher;
use crate::Consumer;
use crate::chunk::{
    ChunkWriter, Committer, FirstRuns, LazySource, PoisonDetector, SingleFlight, StepContext,
};
use crate::pipeline::{BuildContext, Pipeline, RejectScope};

#[derive(Clone)]
pub(crate) enum ExecutionState {
    /// The token is cancelled when the preparation finishes, or to abort it.
    Preparing(CancellationToken),
    Active(Arc<StepContext>),
    Unsupported(Arc<UnsupportedRun>),
}

impl ExecutionState {
    fn unsupported(run: &Run, reason: impl ToString) -> Self {
        Self::Unsupported(Arc::new(UnsupportedRun {
            job: run.job.clone(),
            reason: reason.to_string(),
        }))
    }
}

/// A run that this consumer cannot serve: `--jobs` excludes its job, or the consumer lacks its source, processors,
/// sink or secrets.
pub(crate) struct UnsupportedRun {
    pub job: String,
    pub reason: String,
}

impl RunWatcher {
    pub(super) async fn prepare_or_fail(&self, run: &Run) -> Option<ExecutionState> {
        let operation = format!("prepare run {}", run.id);
        let preparation =
            AssertUnwindSafe(retry_transient(&operation, || self.prepare_execution(run)));
        let message = match preparation.catch_unwind().await {
            Ok(Ok(state)) => return state,
            Ok(Err(error)) => error.to_string(),
            Err(_) => "a consumer panicked while preparing the run; see its log".to_owned(),
        };
        let (ledger, execution) = (&self.consumer.ledger, run.execution_id());
        let fail_run = || ledger.end_run_if_current(&execution, Status::Failed, Some(&message));
        let error = retry_transient("end the run", fail_run).await.err()?;
        tracing::error!("cannot record that run {} has failed ({message}): {error}", run.id);
        Some(ExecutionState::unsupported(run, message))
    }

    /// Returns `None` if the current step of `run` is executed by its producer alone.
    async fn prepare_execution(&self, run: &Run) -> Result<Option<ExecutionState>> {
        let Consumer { ledger, transport, secrets, registry, only_run, subscription_options } =
            &self.consumer;
        if !subscription_options.includes_job(&run.job) {
            return Ok(Some(ExecutionState::unsupported(
                run,
                format!("its --jobs leave out `{}`", run.job),
            )));
        }
        let execution = run.execution_id();
        let step = ledger.get_step(&execution).await?;
        let Some(definition) = step.as_chunk_step().cloned() else { return Ok(None) };
        if definition.is_hosted && only_run.is_none() {
            return Ok(None);
        }
        let file = Arc::new(ledger.get_job_file(run).await?);
        let build_future = async {
            let job = Arc::new(Job::with_params(file, run.params.clone())?);
            let ledger = ledger.with_time_zone(job.time_zone);
            let database = ledger.database();
            let chunk_step = job
                .steps
                .iter()
                .find(|job_step| job_step.name == step.name)
                .and_then(|step| step.as_chunk_step());
            let chunk_step = chunk_step.ok_or_else(|| {
                Error::transient(format!(
                    "the job file was replaced concurrently and has no chunk step `{}`",
                    step.name
                ))
            })?;
            let reads_source = definition.read_mode != ReadMode::Producer;
            let source = reads_source
                .then(|| {
                    LazySource::new(&job, chunk_step, &definition, database, secrets, registry)
                })
                .transpose()?;
            let pipeline = Pipeline::new(
                chunk_step,
                &definition.columns,
                BuildContext { job: &job, database, secrets, registry },
            )
            .await?;
            let remote_database = pipeline.connect_remote_database(&job, secrets).await?;
            let source_identity = match definition.window {
                Some(_) => job.get_cursor_identity(step.number as usize - 1),
                None => chunk_step.get_consumed_table(),
            };
            let reject_scope = RejectScope::new(&job, chunk_step, &definition, &execution);
            let first_runs =
                (definition.is_incremental() && pipeline.calls_out()).then(|| FirstRuns {
                    namespace: compute_stable_hash(&(&run.job, &step.name, source_identity)),
                    has_writes: !pipeline.is_idempotent(),
                    is_listing: definition.is_listing,
                    rereads_items: matches!(definition.window, Some(Window::Version { .. })),
                });
            Ok::<_, Error>((
                source,
                pipeline,
                chunk_step.skip_limit.clone(),
                first_runs,
                reject_scope,
                ledger,
                remote_database,
            ))
        };
        let (source, pipeline, skip_limit, first_runs, reject_scope, ledger, remote_database) =
            match build_future.await {
                Ok(components) => components,
                Err(error) if error.class() == Class::Transient => return Err(error),
                // The producer has validated the job, so the error is specific to this consumer.
                Err(error) => {
                    tracing::warn!(
                        job = run.job,
                        run = run.id,
                        "leaving run {} to other consumers: {error}",
                        run.id
                    );
                    return Ok(Some(ExecutionState::unsupported(run, error)));
                }
            };
        // Open the sink with the consumer's database handle. The step has no `StepContext` yet, so `record_heartbeats`
        // reads the reason for a lock wait from that handle.
        let database = match &remote_database {
            None => {
                self.consumer.ledger.database().with_time_zone(ledger.database().get_time_zone())
            }
            Some(remote) => {
                ledger.verify_remote_database(remote, &execution).await?;
                remote.database.clone()
            }
        };
        pipeline.open_sink(&database, &step.name, &definition).await?;
        let rejects = match &pipeline.rejects {
            Some(table) => Some(table.open_writer(&database, reject_scope).await?),
            None => None,
        };
        let poison_detector = PoisonDetector::new(
            &execution,
            only_run.is_some(),
            step.plan.chunk_count,
            self.dry_run_lock.clone(),
        );
        let writer = Arc::new(ChunkWriter {
            ledger: ledger.clone(),
            transport: transport.clone(),
            job: run.job.clone(),
            step: step.name.clone(),
            metrics: ConsumerMetrics::new(&run.job, &step.name),
            execution,
            sink: pipeline.sink.clone(),
            remote_database,
            rejects,
            skip_limit,
            calls_out: pipeline.calls_out(),
            first_runs,
            cleanup_mode: definition.cleanup_mode,
            consumes_filtered: definition.consumes_filtered,
            source,
        });
        if only_run.is_none() {
            tracing::info!(
                job = run.job,
                run = run.id,
                step = step.name,
                "serving run {}, step {}",
                run.id,
                step.name
            );
        }
        let (committer, stop) = (Committer::start(writer.clone()), self.stop.child_token());
        let progress_monitor = writer
            .calls_out
            .then(|| ProgressMonitor::spawn(&ledger, &writer.execution, &writer.skip_limit, &stop));
        Ok(Some(ExecutionState::Active(Arc::new(StepContext {
            definition,
            pipeline,
            writer,
            committer,
            poison_detector,
            single_flight: SingleFlight::default(),
            progress_monitor,
            stop,
            shutdown: self.stop.clone(),
            api_client: self.api_client.clone(),
        }))))
    }
}
