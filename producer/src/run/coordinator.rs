//! Coordinates the chunks of one step until all are complete.

use std::collections::HashSet;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use chunkline_core::error::{Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_core::metrics::ProducerMetrics;
use chunkline_core::retry::retry_transient;
use chunkline_ledger::Ledger;
use chunkline_transport::Transport;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::in_flight::InFlightChunks;
use super::item_limit::ItemLimit;
use super::publish::{self, PublishOutcome};
use super::{
    PreparedChunkStep, Producer, ProgressObserver, cleanup, listing, reconcile, statistics,
};

/// The delay before the source's items are counted, so that a short step avoids that query.
const COUNT_DELAY: Duration = Duration::from_secs(2);

/// State shared by the publish and reconcile loops.
pub(super) struct StepCoordinator<'a> {
    pub ledger: &'a Ledger,
    pub transport: &'a dyn Transport,
    pub job: &'a str,
    pub step: &'a str,
    pub chunk_step: &'a PreparedChunkStep,
    pub execution: &'a StepExecutionId,
    /// The chunks that had failed items when this execution began. Each execution retries them once.
    pub failed_chunks: HashSet<i64>,
    /// The number of failures that were recorded before this execution.
    pub earlier_failure_count: u64,
    /// The source's item count, once it is known.
    pub source_item_count: OnceLock<u64>,
    pub in_flight_changed: Notify,
    pub metrics: ProducerMetrics,
    pub in_flight: Mutex<InFlightChunks>,
    pub progress: Mutex<Box<dyn ProgressObserver>>,
    pub item_limit: Option<Mutex<ItemLimit>>,
    /// Whether `run_attempt` has been called. A later attempt declares the queue again, since it follows an error after
    /// which the queue may no longer exist.
    has_attempted: AtomicBool,
    /// Whether an earlier attempt reached the publish loop.
    has_published: AtomicBool,
}

pub(super) async fn complete_chunks(
    producer: &Producer,
    ledger: &Ledger,
    transport: &dyn Transport,
    job: &str,
    step: &str,
    chunk_step: &PreparedChunkStep,
    execution: &StepExecutionId,
) -> Result<()> {
    let load_initial_state = || async {
        Ok((
            ledger.list_chunks_to_retry(execution).await?,
            ledger.get_counts(execution, &[]).await?,
        ))
    };
    let (failed_chunks, earlier_counts) =
        retry_transient("read the ledger", load_initial_state).await?;
    let coordinator = StepCoordinator {
        ledger,
        transport,
        job,
        step,
        chunk_step,
        execution,
        failed_chunks: failed_chunks.into_iter().collect(),
        earlier_failure_count: earlier_counts.items_failed,
        source_item_count: OnceLock::new(),
        in_flight_changed: Notify::new(),
        metrics: ProducerMetrics::new(job, step),
        in_flight: Mutex::default(),
        progress: Mutex::new((producer.create_observer)(step)),
        item_limit: producer.item_limit.map(ItemLimit::new).map(Mutex::new),
        has_attempted: false.into(),
        has_published: false.into(),
    };
    tokio::select! {
        outcome = retry_transient("continue the run", || coordinator.run_attempt()) => outcome?,
        never = coordinator.count_source() => match never {},
    }
    let counts = coordinator.in_flight.lock().counts;
    coordinator.metrics.set_progress(
        counts.chunk_count,
        0,
        counts.get_latest_outcomes(),
        Some(counts.items_read),
    );
    Ok(())
}

impl StepCoordinator<'_> {
    /// Loads the step's state from the ledger and runs until the step is complete. After a transient error of the
    /// broker, the database or the source, the next attempt reloads that state, as a resumed run does.
    async fn run_attempt(&self) -> Result<()> {
        let Self { ledger, transport, job, chunk_step, execution, .. } = *self;
        if self.has_attempted.swap(true, Relaxed) {
            transport.declare(job).await?;
            if let Some(remote) = &chunk_step.remote_database {
                ledger.delete_unused_tombstones(remote, execution).await?;
            }
        }
        let notifications = transport.subscribe_to_notifications(&execution.run).await?;

        let plan = ledger.get_step(execution).await?.plan;
        let mut in_flight = InFlightChunks::default();
        let mut incomplete_chunks = ledger.list_incomplete_chunks(execution).await?;
        let chunk_numbers: Vec<_> = incomplete_chunks.iter().map(|chunk| chunk.number).collect();
        if let Some(limit) = &self.item_limit {
            incomplete_chunks = limit.lock().reload_chunks(incomplete_chunks);
        }
        // The first attempt publishes every incomplete chunk, since messages of an earlier epoch are invalid. After
        // that, a chunk may still be queued, so it is republished only if it is lost.
        let add_chunk = if self.has_published.load(Relaxed) {
            InFlightChunks::add_chunk
        } else {
            InFlightChunks::add_chunk_to_publish
        };
        incomplete_chunks.into_iter().for_each(|chunk| add_chunk(&mut in_flight, chunk));
        in_flight.counts = ledger.get_counts(execution, &chunk_numbers).await?;
        *self.in_flight.lock() = in_flight;

        self.has_published.store(true, Relaxed);
        let publish_outcome = tokio::select! {
            outcome = publish::publish_until_complete(self, plan) => outcome?,
            Err(error) = reconcile::run_reconcile_loop(self, notifications) => return Err(error),
            Err(error) = cleanup::run_cleanup_loop(ledger, job, chunk_step, execution) => return Err(error),
            Err(error) = listing::run_deletion_loop(ledger, chunk_step, execution) => return Err(error),
            Err(error) = statistics::run_statistics_loop(self) => return Err(error),
        };
        if publish_outcome == PublishOutcome::Complete
            && !ledger.list_incomplete_chunks(execution).await?.is_empty()
        {
            return Err(Error::transient("the database has lost a commit that it had confirmed"));
        }
        cleanup::apply_pending_cleanups(ledger, job, chunk_step, execution).await?;
        statistics::update_rollups(self, 0).await?;
        if let (PublishOutcome::LimitReached, Some(limit)) = (publish_outcome, &self.item_limit) {
            reconcile::check_skip_limit(self, self.source_item_count.get().copied()).await?;
            return Err(limit.lock().to_pause_error());
        }
        let item_count = self.in_flight.lock().counts.items_read;
        reconcile::check_skip_limit(self, Some(item_count)).await
    }

    /// Sets `source_item_count`, for the time estimate and for a percentage `skip_limit`. The count is optional, so
    /// errors are ignored.
    async fn count_source(&self) -> ! {
        if self.chunk_step.source.fingerprint().is_none() {
            tokio::time::sleep(COUNT_DELAY).await;
        }
        if self.chunk_step.source.is_countable()
            && let Ok(remaining_count) = self.chunk_step.source.count().await
        {
            let consumed_count = self
                .chunk_step
                .definition
                .cleanup_mode
                .map_or(0, |_| self.in_flight.lock().counts.items_read);
            self.source_item_count.get_or_init(|| remaining_count + consumed_count);
        }
        std::future::pending().await
    }
}
