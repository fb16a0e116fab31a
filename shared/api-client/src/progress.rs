//! Shares the progress of a step execution's calls through the ledger, and cancels the calls once `skip_limit` is
//! exceeded.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use chunkline_core::error::Result;
use chunkline_core::execution::StepExecutionId;
use chunkline_job::SkipLimit;
use chunkline_ledger::{ChunkProgress, Ledger};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

/// The interval at which other consumers' failure counts are read. Local failures are written immediately.
const SYNC_INTERVAL: Duration = Duration::from_millis(200);

/// One consumer's view of one step execution.
pub struct ProgressMonitor {
    pub skip_limit_exceeded: CancellationToken,
    state: Mutex<State>,
    item_failed: Notify,
}

#[derive(Default)]
struct State {
    active_chunks: HashMap<i64, ChunkProgress>,
    /// The progress that has not been written to the ledger yet.
    changes: BTreeMap<i64, ChunkProgress>,
    /// The failed item count by chunk number, so that a redelivered chunk counts once.
    failed_counts: HashMap<i64, u64>,
    /// `None` for a percentage `skip_limit` until the producer has counted the items.
    max_failures: Option<u64>,
}

impl ProgressMonitor {
    /// Spawns a sync task that runs until `stop` is cancelled.
    pub fn spawn(
        ledger: &Ledger,
        execution: &StepExecutionId,
        skip_limit: &SkipLimit,
        stop: &CancellationToken,
    ) -> Arc<Self> {
        let max_failures =
            matches!(skip_limit, SkipLimit::Items(_)).then(|| skip_limit.get_max_failures(0));
        let monitor = Arc::new(Self {
            skip_limit_exceeded: CancellationToken::new(),
            state: Mutex::new(State { max_failures, ..State::default() }),
            item_failed: Notify::new(),
        });
        let (task_monitor, ledger, execution, skip_limit) =
            (monitor.clone(), ledger.clone(), execution.clone(), skip_limit.clone());
        tokio::spawn(stop.clone().run_until_cancelled_owned(async move {
            loop {
                timeout(SYNC_INTERVAL, task_monitor.item_failed.notified()).await.ok();
                if let Err(error) =
                    task_monitor.sync_with_ledger(&ledger, &execution, &skip_limit).await
                {
                    tracing::debug!("cannot share the progress of run {}: {error}", execution.run);
                }
            }
        }));
        monitor
    }

    /// Records the progress of `chunk`. A `progress` of `None` means that this consumer has stopped working on it.
    pub(crate) fn update_chunk(&self, chunk: i64, progress: Option<ChunkProgress>) {
        let mut state = self.state.lock();
        let Some(progress) = progress else {
            if let Some(last_progress) = state.active_chunks.remove(&chunk) {
                state.changes.insert(chunk, ChunkProgress { finished_count: 0, ..last_progress });
            }
            return;
        };
        let previous = state.active_chunks.insert(chunk, progress).unwrap_or_default();
        if progress != previous {
            state.changes.insert(chunk, progress);
        }
        if progress.failed_count > previous.failed_count {
            state.failed_counts.insert(chunk, progress.failed_count);
            self.check_failures(state.failed_counts.values().sum(), state.max_failures);
            self.item_failed.notify_one();
        }
    }

    async fn sync_with_ledger(
        &self,
        ledger: &Ledger,
        execution: &StepExecutionId,
        skip_limit: &SkipLimit,
    ) -> Result<()> {
        let changes = Vec::from_iter(std::mem::take(&mut self.state.lock().changes));
        if !changes.is_empty() {
            ledger.record_progress(execution, &changes).await.inspect_err(|_| {
                let pending_changes = &mut self.state.lock().changes;
                changes.iter().for_each(|(chunk, progress)| {
                    _ = pending_changes.entry(*chunk).or_insert(*progress)
                });
            })?;
        }
        if self.state.lock().active_chunks.is_empty() {
            return Ok(());
        }
        let failed_count = ledger.count_items_failed_in_calls(execution).await?;
        let mut max_failures = self.state.lock().max_failures;
        if failed_count > 0 && max_failures.is_none() {
            max_failures = ledger
                .get_throughput(execution)
                .await?
                .total
                .map(|total| skip_limit.get_max_failures(total));
            self.state.lock().max_failures = max_failures;
        }
        self.check_failures(failed_count, max_failures);
        Ok(())
    }

    fn check_failures(&self, failed_count: u64, max_failures: Option<u64>) {
        if max_failures.is_some_and(|max| failed_count > max) {
            self.skip_limit_exceeded.cancel();
        }
    }
}
