//! Executes a run's steps sequentially.

use std::sync::Arc;

use chunkline_core::error::Result;
use chunkline_core::execution::StepExecutionId;
use chunkline_core::retry::retry_transient;
use chunkline_job::{Action, ChunkStep};
use chunkline_ledger::{ChunkStepDefinition, Ledger, StepDefinition, StepRecord};
use chunkline_transport::Transport;
use tracing::{Instrument, info_span};

use super::item_limit::ItemLimit;
use super::prepare::PreparedStep;
use super::sink_check::{self, CheckPhase};
use super::stale::{self, StepOutput};
use super::{
    PreparedChunkStep, PreparedJob, Producer, cleanup, coordinator, cursor, listing, publication,
    remote_sinks, repetition, sink_clearing, takeover, task,
};
use crate::export::Export;

/// Executes the steps of one run for one producer.
struct StepExecutor<'a> {
    producer: &'a Producer,
    /// Uses the job's time zone.
    ledger: Ledger,
    transport: &'a dyn Transport,
    job: &'a PreparedJob,
    records: Vec<StepRecord>,
    /// The outputs of the steps before the current one.
    outputs: Vec<Option<StepOutput>>,
}

pub(super) async fn execute_steps(
    producer: &Producer,
    transport: &dyn Transport,
    job: &PreparedJob,
    execution: &StepExecutionId,
) -> Result<()> {
    let ledger = producer.ledger.with_time_zone(job.definition.time_zone);
    let (records, pending_indexes) = retry_transient("begin the run", || async {
        remote_sinks::close_stale_fences(producer, job, execution).await?;
        cleanup::apply_earlier_cleanups(&ledger, job, producer.overrides.accept_conflicts).await?;
        if producer.overrides.accept_partial_writes {
            ledger.delete_task_attempts(execution).await?;
        }
        record_missing_upstream(&ledger, job, execution).await?;
        let records = ledger.list_steps(&execution.run).await?;
        let pending_indexes = takeover::list_pending_steps(&ledger, job, &records).await?;
        Ok((records, pending_indexes))
    })
    .await?;

    let mut executor =
        StepExecutor { producer, ledger, transport, job, records, outputs: Vec::new() };
    for (index, step) in job.definition.steps.iter().enumerate() {
        let execution = execution.with_step(executor.records[index].number);
        let was_reset =
            retry_transient("start the step", || executor.update_upstream(index, &execution))
                .await?;
        if was_reset {
            executor.records =
                retry_transient("read the ledger", || executor.ledger.list_steps(&execution.run))
                    .await?;
        }
        if was_reset || pending_indexes.contains(&index) {
            let step_future =
                executor.complete_step(index, Some(&index) == pending_indexes.first(), &execution);
            step_future.instrument(info_span!("step", step = step.name)).await.map_err(
                |error| {
                    if job.steps.len() > 1 {
                        error.at(format!("step {}", step.name))
                    } else {
                        error
                    }
                },
            )?;
            retry_transient("end the step", || executor.ledger.complete_step(&execution)).await?;
            if let Some(limit) = producer.item_limit
                && step.as_chunk_step().is_some()
                && index + 1 < job.steps.len()
            {
                return Err(ItemLimit::new(limit).to_pause_error());
            }
        }
        if index + 1 < job.steps.len() {
            let read_output = || StepOutput::read(&executor.ledger, job, &executor.records[index]);
            let output = retry_transient("read the ledger", read_output).await?;
            executor.outputs.push(output);
        }
    }
    Ok(())
}

/// Records the upstream steps of each started step that has none recorded, as in ledger version 1. Call this before
/// any retry, since a retry can change the row counts of the upstream steps.
async fn record_missing_upstream(
    ledger: &Ledger,
    job: &PreparedJob,
    execution: &StepExecutionId,
) -> Result<()> {
    let records = ledger.list_steps(&execution.run).await?;
    let is_missing = |record: &StepRecord| {
        record.number > 1 && record.definition.is_some() && record.upstream.is_none()
    };
    let mut outputs = Vec::new();
    for (index, record) in records
        .iter()
        .enumerate()
        .take(records.iter().rposition(is_missing).map_or(0, |last_index| last_index + 1))
    {
        if is_missing(record) {
            let upstream = stale::find_upstream(ledger, job, index, &outputs).await?;
            ledger.record_upstream(&execution.with_step(record.number), &upstream).await?;
        }
        outputs.push(StepOutput::read(ledger, job, record).await?);
    }
    Ok(())
}

impl StepExecutor<'_> {
    /// Returns whether the progress of the step at `index` is both outdated and safe to discard.
    async fn must_reset(&self, index: usize, execution: &StepExecutionId) -> Result<bool> {
        let (ledger, record) = (&self.ledger, &self.records[index]);
        let get_row_count = |step: i64| {
            self.outputs[step as usize - 1].as_ref().map_or(0, |output| output.row_count)
        };
        let chunk_step = self.job.get_chunk_step(index);
        if let Some(chunk_step) = chunk_step
            && publication::must_restart(ledger, chunk_step, record).await?
        {
            return Ok(true);
        }
        if record.is_stale(get_row_count) {
            return Ok(record.definition == Some(StepDefinition::Export)
                || chunk_step.is_some_and(|chunk_step| chunk_step.has_staged_sink())
                || ledger.get_counts(execution, &[]).await?.chunk_count == 0);
        }
        // If the source file was replaced, the old plan may extend past the end of the new file and cover lines that
        // are appended later. The step is then reset, unless it has written or filtered an item.
        let is_file_replaced = self
            .job
            .get_fingerprint(index)
            .zip(record.fingerprint)
            .is_some_and(|(current, recorded)| current != recorded);
        if !is_file_replaced || record.completed {
            return Ok(false);
        }
        let counts = ledger.get_counts(execution, &[]).await?;
        Ok(counts.items_done + counts.items_filtered == 0)
    }

    /// Records what a step depends on before it starts, and returns whether the step was reset.
    async fn update_upstream(&self, index: usize, execution: &StepExecutionId) -> Result<bool> {
        let (ledger, record) = (&self.ledger, &self.records[index]);
        let is_reset = self.must_reset(index, execution).await?;
        if is_reset {
            // The step may publish different rows even if its row count is unchanged.
            if self
                .job
                .get_chunk_step(index)
                .is_some_and(|chunk_step| chunk_step.pipeline.sink.as_publisher().is_some())
            {
                ledger.invalidate_dependent_steps(execution).await?;
            }
            ledger.reset_step(execution).await?;
        }
        if index > 0 && (is_reset || record.definition.is_none()) {
            ledger
                .record_upstream(
                    execution,
                    &stale::find_upstream(ledger, self.job, index, &self.outputs).await?,
                )
                .await?;
        }
        Ok(is_reset)
    }

    async fn complete_step(
        &self,
        index: usize,
        is_first_pending: bool,
        execution: &StepExecutionId,
    ) -> Result<()> {
        let Self { ledger, transport, job, .. } = self;
        let step = &job.definition.steps[index];
        let Some(settings) = step.as_chunk_step() else {
            return retry_transient("run the task", || self.run_task(index, execution)).await;
        };
        // Consumers subscribe as soon as the step is entered.
        retry_transient("declare the queue", || transport.declare(&job.definition.name)).await?;
        let chunk_step = retry_transient("start the step", || {
            self.enter_chunk_step(index, settings, is_first_pending, execution)
        })
        .await?;
        coordinator::complete_chunks(
            self.producer,
            ledger,
            *transport,
            &job.definition.name,
            &step.name,
            &chunk_step,
            execution,
        )
        .await?;
        retry_transient("verify the step", || self.verify_chunk_step(&chunk_step, execution))
            .await?;
        let Some(publisher) = chunk_step.pipeline.sink.as_publisher() else { return Ok(()) };
        let publish = || publication::publish_step(ledger, job, &chunk_step, publisher, execution);
        retry_transient("publish the step's output", publish).await
    }

    /// Prepares the step against the state that earlier steps left, and records it as the run's current step. The first
    /// pending step (`is_first_pending`) reuses its preparation in `job`.
    async fn enter_chunk_step(
        &self,
        index: usize,
        settings: &ChunkStep,
        is_first_pending: bool,
        execution: &StepExecutionId,
    ) -> Result<Arc<PreparedChunkStep>> {
        let Self { producer, ledger, job, .. } = self;
        let mut chunk_step = match job.get_chunk_step(index) {
            Some(chunk_step) if is_first_pending => chunk_step.clone(),
            _ => job.prepare_chunk_step(index, settings, None).await?,
        };
        if !is_first_pending {
            chunk_step.source.check().await?;
        }
        listing::assign_cursor(ledger, job, &chunk_step, execution).await?;
        let record = cursor::assign_window(producer, job, &chunk_step, execution).await?;
        if let window @ Some(_) = record.as_chunk_step().and_then(|definition| definition.window) {
            chunk_step = job.prepare_chunk_step(index, settings, window).await?;
        }
        let records = [std::slice::from_ref(&record), &self.records[index + 1..]].concat();
        if let Some(change) =
            takeover::find_breaking_change(producer, job, &chunk_step, &records).await?
        {
            return Err(change);
        }
        if record.plan.chunk_count == 0 {
            sink_clearing::check_sink_cleared(ledger, job, index, &chunk_step, execution).await?;
        }
        let chunk_step =
            listing::bind_listing_to_step(ledger, job, chunk_step, &record, execution).await?;
        chunk_step.create_sink_if_missing().await?;
        let source_marker = match record
            .as_chunk_step()
            .filter(|_| record.plan.chunk_count > 0)
            .and_then(|recorded_definition| recorded_definition.source_marker.clone())
        {
            Some(marker) => Some(marker),
            None => chunk_step.source.create_marker().await?,
        };
        // The sink is not verified if a later step has started, since that step may have removed the rows
        // intentionally. Otherwise, `find_breaking_change` above has checked the rows written so far.
        let verifies_sink = !producer.overrides.accept_missing_rows
            && records[1..].iter().all(|later_record| later_record.definition.is_none());
        let sink_storage_ids = sink_check::list_storage_ids(&chunk_step).await?;
        if chunk_step.source.fingerprint().is_none() && record.plan.chunk_count == 0 {
            repetition::record_input(ledger, &chunk_step, execution).await?;
        }
        let definition = ChunkStepDefinition {
            source_marker,
            sink_storage_ids,
            verifies_sink,
            ..chunk_step.definition.clone()
        };
        if let Some(remote) = &chunk_step.remote_database {
            ledger.open_fence(remote, execution, &job.definition.name).await?;
        }
        ledger
            .enter_step(
                execution,
                &StepDefinition::ChunkStep(definition.into()),
                chunk_step.source.fingerprint(),
            )
            .await?;
        Ok(chunk_step)
    }

    /// Checks that the source was not replaced during the step, and that the step's rows are still in the sink.
    async fn verify_chunk_step(
        &self,
        chunk_step: &PreparedChunkStep,
        execution: &StepExecutionId,
    ) -> Result<()> {
        if chunk_step.remote_database.is_some() {
            remote_sinks::close_step_fence(self.producer, &self.job.definition.name, execution)
                .await?;
        }
        let (ledger, record) = (&self.ledger, self.ledger.get_step(execution).await?);
        if let Some(marker) =
            record.as_chunk_step().and_then(|definition| definition.source_marker.as_ref())
        {
            chunk_step.source.verify_marker(marker).await?;
        }
        if chunk_step.definition.samples_chunks {
            for sink_index in 0..chunk_step.list_sink_tables().len() {
                ledger.merge_chunk_samples(execution, sink_index).await?;
            }
        }
        if record.as_chunk_step().is_some_and(|definition| definition.verifies_sink) {
            for sink_index in 0..chunk_step.settings.sinks.len() {
                if let Some(loss_error) = sink_check::find_loss(
                    ledger,
                    chunk_step,
                    sink_index,
                    &record,
                    CheckPhase::StepEnd,
                )
                .await?
                {
                    return Err(loss_error);
                }
            }
        }
        if chunk_step.source.as_listing().is_some() {
            listing::delete_unneeded_pages(ledger, execution).await?;
        }
        if chunk_step.source.fingerprint().is_some() || chunk_step.input_hashes.get().is_some() {
            repetition::record_input(ledger, chunk_step, execution).await?;
        }
        Ok(())
    }

    async fn run_task(&self, index: usize, execution: &StepExecutionId) -> Result<()> {
        let Self { ledger, job, .. } = self;
        match (&job.definition.steps[index].action, &job.steps[index]) {
            // Reopen the export, since earlier steps may have changed its source.
            (Action::Export(export, settings), _) => {
                let export =
                    Export::open(export, settings, &job.definition, ledger.database()).await?;
                task::run_export(ledger, &export, execution).await
            }
            (_, Ok(PreparedStep::Task(task))) => {
                let sinks = sink_check::list_affected_sinks(ledger, job, task, execution).await?;
                task::run_sql_task(ledger, task, execution, &sinks).await
            }
            (_, Err(error)) => Err(error.clone()),
            _ => unreachable!("a step that is neither a chunk step nor an export is a SQL task"),
        }
    }
}
