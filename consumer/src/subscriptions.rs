//! One subscription for each job that this consumer serves.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use chunkline_core::error::Class;
use chunkline_core::metrics::count_transient_error;
use chunkline_transport::Delivery;
use futures::StreamExt;
use futures::stream::BoxStream;
use itertools::Itertools;
use tokio::time::timeout;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::delivery::handle_delivery;
use crate::discovery::{ExecutionState, RunWatcher};

/// How long a subscription is kept after its run ends, to drain stale messages and start the next run without delay.
const SUBSCRIPTION_TTL: Duration = Duration::from_secs(3600);

/// Bounds of the exponential backoff between subscribe attempts. A recovered broker is detected within seconds.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(50);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(3);

/// Only a queue's leader notifies consumers of its deletion, so deleting a leaderless queue leaves them waiting. A
/// subscription that is idle for this long during a run is therefore recreated, which is cheap.
const IDLE_SUBSCRIPTION_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(crate) struct Subscriptions(HashMap<String, Subscription>);

struct Subscription {
    prefetch: u16,
    last_active_at: Instant,
    task: AbortOnDropHandle<()>,
}

impl Subscriptions {
    /// Creates, recreates and drops subscriptions to match the active runs. Chunk tasks are spawned on `chunk_tasks`.
    pub fn update(&mut self, watcher: &Arc<RunWatcher>, chunk_tasks: &TaskTracker) {
        let executions = watcher.list_executions();
        let job_prefetches = executions.values().filter_map(|state| match state {
            ExecutionState::Active(context) => {
                let default_prefetch =
                    || context.pipeline.compute_prefetch(context.definition.read_mode);
                Some((
                    &context.writer.job,
                    watcher
                        .consumer
                        .subscription_options
                        .concurrency
                        .unwrap_or_else(default_prefetch),
                ))
            }
            ExecutionState::Preparing(_) | ExecutionState::Unsupported(_) => None,
        });
        let required_prefetch = job_prefetches.into_grouping_map().max();
        let is_unsupported = |job: &String| {
            executions
                .values()
                .any(|state| matches!(state, ExecutionState::Unsupported(run) if run.job == *job))
        };

        self.0.retain(|job, subscription| {
            let should_keep = match required_prefetch.get(job) {
                Some(prefetch) => *prefetch == subscription.prefetch,
                None => {
                    !is_unsupported(job) && subscription.last_active_at.elapsed() < SUBSCRIPTION_TTL
                }
            };
            should_keep && !subscription.task.is_finished()
        });
        for (job, prefetch) in required_prefetch {
            let start_subscription = || {
                let task = tokio::spawn(receive_deliveries(
                    watcher.clone(),
                    job.clone(),
                    prefetch,
                    chunk_tasks.clone(),
                ));
                Subscription {
                    prefetch,
                    last_active_at: Instant::now(),
                    task: AbortOnDropHandle::new(task),
                }
            };
            self.0.entry(job.clone()).or_insert_with(start_subscription).last_active_at =
                Instant::now();
        }
    }
}

/// Subscribes to `job` and spawns a task for each delivery. Returns when the subscription is lost, or is idle for
/// `IDLE_SUBSCRIPTION_TIMEOUT` while `job` has an active run.
async fn receive_deliveries(
    watcher: Arc<RunWatcher>,
    job: String,
    prefetch: u16,
    chunk_tasks: TaskTracker,
) {
    let Some(mut deliveries) = subscribe_with_backoff(&watcher, &job, prefetch).await else {
        return;
    };
    let delivery_tasks = TaskTracker::new();
    loop {
        match timeout(IDLE_SUBSCRIPTION_TIMEOUT, deliveries.next()).await {
            Ok(Some(delivery)) => {
                let delivery_future = handle_delivery(watcher.clone(), delivery);
                chunk_tasks.spawn(delivery_tasks.track_future(delivery_future));
            }
            Ok(None) => return tracing::warn!("the subscription to {job} was lost"),
            Err(_) if delivery_tasks.is_empty() && watcher.is_serving(&job) => return,
            Err(_) => {}
        }
    }
}

/// Subscribes to `job`, retrying with exponential backoff. Returns `None` once `job` has no active run, since only a
/// producer would declare its queue again. A run whose producer has died stays active, so a repeated failure is logged
/// only at the level `debug`.
async fn subscribe_with_backoff(
    watcher: &RunWatcher,
    job: &str,
    prefetch: u16,
) -> Option<BoxStream<'static, Delivery>> {
    let (mut delay, mut logged_class) = (MIN_RETRY_DELAY, None);
    while watcher.is_serving(job) {
        let error = match watcher.consumer.transport.subscribe(job, prefetch).await {
            Ok(deliveries) => return Some(deliveries),
            Err(error) => error,
        };
        let is_transient = error.class() == Class::Transient;
        if logged_class.replace(error.class()) == Some(error.class()) {
            tracing::debug!("still cannot subscribe to {job}: {error}");
        } else if is_transient {
            tracing::warn!("cannot subscribe yet, trying again while {job} has a run: {error}");
        } else {
            tracing::error!("cannot subscribe to {job}: {error}");
        }
        if is_transient {
            count_transient_error();
        }
        tokio::time::sleep(delay.mul_f64(rand::random_range(0.5..1.0))).await;
        delay = (delay * 2).min(MAX_RETRY_DELAY);
    }
    tracing::debug!("no longer subscribing to {job}, which has no active run");
    None
}
