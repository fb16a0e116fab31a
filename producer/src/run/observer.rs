//! The interface through which a run reports its progress.

use std::sync::Arc;

use chunkline_ledger::ItemCounts;

/// Receives the progress of one step, or of a run that another producer leads. The observer is dropped when the step
/// ends, or when this producer stops following the run. Its methods are called from the run loop, so they must not
/// block.
pub trait ProgressObserver: Send {
    /// `uncommitted_count` is the number of items whose API calls have finished but that are not in `counts` yet.
    /// `total` is the source's item count, if it is known.
    fn update(&mut self, counts: &ItemCounts, uncommitted_count: u64, total: Option<u64>);

    /// Receives the reason why the run is blocked, or `None` if it is not.
    fn set_blocked_reason(&mut self, _reason: Option<String>) {}
}

/// Creates an observer from the name of a step, or from the job's name if another producer leads the run.
pub type ObserverFactory = Arc<dyn Fn(&str) -> Box<dyn ProgressObserver> + Send + Sync>;

/// Discards all progress.
impl ProgressObserver for () {
    fn update(&mut self, _counts: &ItemCounts, _uncommitted_count: u64, _total: Option<u64>) {}
}
