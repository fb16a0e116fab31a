//! The reconcile loop: polls the ledger for completions, and detects chunks that the queue has lost.

use std::time::{Duration, Instant};

use chunkline_core::error::{Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_core::message::CompletionNotification;
use chunkline_job::SkipLimit;
use chunkline_ledger::Ledger;
use chunkline_transport::{QueueStats, format_queue_name};
use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::time::{MissedTickBehavior, interval_at};

use super::PreparedChunkStep;
use super::coordinator::StepCoordinator;
use super::in_flight::InFlightChunks;

/// Bounds the time to detect a lost notification, a purged queue or a missing consumer.
const RECONCILE_INTERVAL: Duration = Duration::from_millis(500);

/// The time within which a running consumer discovers the run.
const CONSUMER_DISCOVERY_TIMEOUT: Duration = Duration::from_millis(900);

/// Buffered notifications are batched into one ledger query.
const NOTIFICATIONS_PER_QUERY: usize = 256;

pub(super) async fn run_reconcile_loop(
    coordinator: &StepCoordinator<'_>,
    notifications: BoxStream<'static, CompletionNotification>,
) -> Result<!> {
    let started_at = Instant::now();
    let mut notifications = notifications.ready_chunks(NOTIFICATIONS_PER_QUERY);
    let mut ticks = interval_at((started_at + RECONCILE_INTERVAL).into(), RECONCILE_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    // The limit on in-flight bytes is proportional to the consumer count.
    let queue_stats = coordinator.transport.get_queue_stats(coordinator.job).await?;
    coordinator.in_flight.lock().consumer_count = queue_stats.consumers;
    loop {
        let InFlightChunks { counts, uncommitted_count, .. } = *coordinator.in_flight.lock();
        let total = coordinator.source_item_count.get().map(|total| counts.items_read.max(*total));
        coordinator.progress.lock().update(&counts, uncommitted_count, total);
        coordinator.metrics.set_progress(
            counts.chunk_count,
            coordinator.in_flight.lock().len(),
            counts.get_latest_outcomes(),
            total,
        );
        check_skip_limit(coordinator, total).await?;

        tokio::select! {
            notification_batch = notifications.next() => {
                handle_notifications(coordinator, notification_batch.ok_or_else(|| Error::transient("the connection to the broker was lost"))?).await?;
            }
            _ = ticks.tick() => {
                let queue_stats = reconcile_queue(coordinator).await?;
                if started_at.elapsed() >= CONSUMER_DISCOVERY_TIMEOUT {
                    let reason = get_blocked_reason(coordinator, queue_stats).await?;
                    coordinator.progress.lock().set_blocked_reason(reason);
                }
            }
        }
        coordinator.in_flight_changed.notify_one();
    }
}

async fn handle_notifications(
    coordinator: &StepCoordinator<'_>,
    notifications: Vec<CompletionNotification>,
) -> Result<()> {
    let is_run_notification =
        notifications.iter().any(|notification| notification.chunks.is_empty());
    if is_run_notification
        && !coordinator.ledger.record_heartbeat_if_current(coordinator.execution).await?
    {
        return Err(Error::stopped());
    }
    let oversized_chunks =
        notifications.iter().filter_map(|notification| notification.oversized_chunk);
    oversized_chunks.for_each(|chunk| coordinator.in_flight.lock().mark_oversized(chunk));
    let chunks: Vec<_> =
        notifications.into_iter().flat_map(|notification| notification.chunks).collect();
    remove_completed_chunks(coordinator, &chunks).await
}

/// Removes from the in-flight set those `chunks` that the ledger records as complete.
async fn remove_completed_chunks(coordinator: &StepCoordinator<'_>, chunks: &[i64]) -> Result<()> {
    let completed_chunks =
        coordinator.ledger.find_completed_chunks(coordinator.execution, chunks).await?;
    let mut in_flight = coordinator.in_flight.lock();
    completed_chunks
        .into_iter()
        .for_each(|(chunk, counts)| in_flight.mark_completed(chunk, counts));
    Ok(())
}

/// Updates the in-flight chunks from the ledger, and schedules lost ones for republishing. While the queue is not
/// empty, any chunk may be in it. Once it is empty, a chunk that stays incomplete and unleased is lost.
async fn reconcile_queue(coordinator: &StepCoordinator<'_>) -> Result<QueueStats> {
    let queue_stats = coordinator.transport.get_queue_stats(coordinator.job).await?;
    let may_be_queued = queue_stats.ready > 0 || queue_stats.blocked;
    let leased_chunks = match coordinator.chunk_step.pipeline.calls_out() && !may_be_queued {
        true => coordinator.ledger.list_leased_chunks(coordinator.execution).await?,
        false => Vec::new(),
    };
    if coordinator.chunk_step.pipeline.calls_out() {
        let finished_counts =
            coordinator.ledger.list_finished_counts(coordinator.execution).await?;
        coordinator.in_flight.lock().update_progress(finished_counts);
    }
    let in_flight_chunks = coordinator.in_flight.lock().list_chunk_numbers();
    remove_completed_chunks(coordinator, &in_flight_chunks).await?;

    let mut in_flight = coordinator.in_flight.lock();
    in_flight.consumer_count = queue_stats.consumers;
    in_flight.schedule_lost_chunks(|chunk| may_be_queued || leased_chunks.contains(&chunk));
    Ok(queue_stats)
}

/// Returns why the run is blocked, or `None` if it is making progress.
async fn get_blocked_reason(
    coordinator: &StepCoordinator<'_>,
    queue_stats: QueueStats,
) -> Result<Option<String>> {
    if queue_stats.blocked {
        return Ok(Some(
            "the broker takes no messages until its memory or disk alarm clears".to_owned(),
        ));
    }
    let listing = coordinator.chunk_step.source.as_listing();
    if let reason @ Some(_) = listing.and_then(|listing| listing.get_blocked_reason()) {
        return Ok(reason);
    }
    let (serving_consumers, non_serving_consumers): (Vec<_>, Vec<_>) = coordinator
        .ledger
        .list_consumers(&coordinator.execution.run)
        .await?
        .into_iter()
        .partition(|consumer| consumer.is_serving);
    let queue = format_queue_name(coordinator.job);
    Ok(
        match non_serving_consumers
            .into_iter()
            .find_map(|heartbeat| Some((heartbeat.status_message?, heartbeat.consumer)))
        {
            // A consumer that is blocked while it prepares the step has not subscribed yet.
            _ if serving_consumers
                .iter()
                .any(|consumer| queue_stats.consumers > 0 || consumer.status_message.is_some()) =>
            {
                match serving_consumers.into_iter().find_map(|consumer| consumer.status_message) {
                    None if queue_stats.ready > 0 => get_queue_wait_reason(coordinator).await?,
                    status_message => status_message,
                }
            }
            Some((reason, consumer)) => {
                Some(format!("no consumer can serve this run; {consumer} says: {reason}"))
            }
            None => Some(format!(
                "no consumer is on the queue {queue}; start `chunkline-consumer` with the same database and broker"
            )),
        },
    )
}

/// Returns a blocked reason if this step has completed no chunk and another run of the job is running. The runs of a
/// job share one queue, so the other run's chunks may be ahead.
async fn get_queue_wait_reason(coordinator: &StepCoordinator<'_>) -> Result<Option<String>> {
    if coordinator.chunk_step.definition.is_hosted
        || coordinator.in_flight.lock().counts.chunk_count > 0
    {
        return Ok(None);
    }
    let running_runs = coordinator.ledger.list_running_runs().await?;
    let other_run = running_runs
        .iter()
        .find(|run| run.job == coordinator.job && run.id != coordinator.execution.run);
    Ok(other_run.map(|run| {
        format!(
            "the chunks of run {} are ahead in the queue {}",
            run.id,
            format_queue_name(coordinator.job)
        )
    }))
}

/// Fails if the item failures of this execution exceed `skip_limit`. `total` is the step's item count, if known.
pub(super) async fn check_skip_limit(
    coordinator: &StepCoordinator<'_>,
    total: Option<u64>,
) -> Result<()> {
    let failure_count = coordinator
        .in_flight
        .lock()
        .counts
        .items_failed
        .saturating_sub(coordinator.earlier_failure_count);
    let limit = &coordinator.chunk_step.settings.skip_limit;
    let is_limit_unknown = matches!(limit, SkipLimit::Percent(_)) && total.is_none();
    if is_limit_unknown || failure_count <= limit.get_max_failures(total.unwrap_or_default()) {
        return Ok(());
    }
    Err(build_skip_limit_error(coordinator.ledger, coordinator.chunk_step, coordinator.execution)
        .await?)
}

pub(super) async fn build_skip_limit_error(
    ledger: &Ledger,
    chunk_step: &PreparedChunkStep,
    execution: &StepExecutionId,
) -> Result<Error> {
    let limit = &chunk_step.settings.skip_limit;
    let first_failure = ledger.list_failed_items(execution, None, 1).await?.pop();
    let first_failure = first_failure.map(|first_failure| {
        format!(
            "{} {}: {}\n",
            chunk_step.definition.key_name, first_failure.item, first_failure.cause
        )
    });
    // In-flight chunks may fail more items, so only the run's summary reports a count.
    Ok(Error::fatal(format!(
        "more items failed than allowed: skip_limit is {limit}\n{}`chunkline failures {}` lists every failed item",
        first_failure.unwrap_or_default(),
        execution.run,
    )).with_code("skip_limit_exceeded"))
}
