//! A consumer's main loop, which polls for runs, updates subscriptions and records heartbeats.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use chunkline_core::error::Result;
use chunkline_core::execution::StepExecutionId;
use chunkline_core::process::get_process_name;
use chunkline_ledger::ConsumerHeartbeat;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::Consumer;
use crate::discovery::{ExecutionState, RunWatcher};
use crate::subscriptions::Subscriptions;

/// Bounds the delay before a consumer detects a new, paused or cancelled run. Each poll is one indexed query.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

impl Consumer {
    /// Serves runs until `stop` is cancelled. Then starts no more calls, and waits up to `drain_timeout` for in-flight
    /// calls and commits to finish.
    pub async fn serve(self, stop: CancellationToken, drain_timeout: Duration) -> Result<()> {
        let watcher = Arc::new(RunWatcher::new(self, stop.clone())?);
        let chunk_tasks = TaskTracker::new();
        stop.run_until_cancelled(watch_runs(&watcher, &chunk_tasks)).await;

        chunk_tasks.close();
        if tokio::time::timeout(drain_timeout, chunk_tasks.wait()).await.is_err() {
            tracing::warn!(
                "{} chunks are unfinished after {drain_timeout:?}; they will be redelivered",
                chunk_tasks.len()
            );
        } else {
            watcher.api_client.close().await;
        }
        Ok(())
    }
}

async fn watch_runs(watcher: &Arc<RunWatcher>, chunk_tasks: &TaskTracker) {
    let mut subscriptions = Subscriptions::default();
    let mut last_heartbeats = HashMap::new();
    loop {
        if let Err(error) = watcher.refresh_executions().await {
            tracing::error!("cannot read the ledger: {error}");
            tokio::time::sleep(ConsumerHeartbeat::RENEWAL_INTERVAL).await;
        }
        subscriptions.update(watcher, chunk_tasks);
        record_heartbeats(watcher, &mut last_heartbeats).await;
        tokio::select! {
            () = tokio::time::sleep(POLL_INTERVAL) => {}
            () = watcher.run_prepared.notified() => {}
            () = watcher.consumer.transport.wait_until_declared() => {}
        }
    }
}

/// Records this consumer's heartbeat for each run, with the reason why the consumer is blocked or cannot serve the run,
/// if any. The producer reads the heartbeats.
async fn record_heartbeats(
    watcher: &RunWatcher,
    last_heartbeats: &mut HashMap<StepExecutionId, Instant>,
) {
    let database = watcher.consumer.ledger.database();
    last_heartbeats
        .retain(|_, recorded_at| recorded_at.elapsed() < ConsumerHeartbeat::RENEWAL_INTERVAL);
    for (execution, state) in watcher.list_executions() {
        if last_heartbeats.contains_key(&execution) {
            continue;
        }
        let (is_serving, status_message) = match state {
            ExecutionState::Active(context) => (
                true,
                context
                    .writer
                    .ledger
                    .database()
                    .get_wait_reason()
                    .or(watcher.api_client.get_blocked_reason(&execution)),
            ),
            ExecutionState::Preparing(_) => match database.get_wait_reason() {
                None => continue,
                wait_reason => (true, wait_reason),
            },
            ExecutionState::Unsupported(run) => {
                (false, run.reason.lines().next().map(str::to_owned))
            }
        };
        let heartbeat = ConsumerHeartbeat {
            consumer: get_process_name().to_owned(),
            is_serving,
            status_message,
        };
        if let Err(error) =
            watcher.consumer.ledger.record_consumer_heartbeat(&execution.run, &heartbeat).await
        {
            tracing::debug!("cannot record the consumer heartbeat: {error}");
        }
        last_heartbeats.insert(execution, Instant::now());
    }
}
