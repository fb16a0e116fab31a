//! Adapts the send window: the number of rows that are sent to a subprocess at once. The subprocess finishes all of
//! them before a pause or `skip_limit` stops it, so a window must complete quickly, yet be large enough for a program
//! that processes rows concurrently.

use std::time::Duration;

const MIN_TARGET_DURATION: Duration = Duration::from_millis(250);

/// The target duration of a window, as a multiple of one row's latency.
const LATENCY_FACTOR: u32 = 4;

pub struct SendWindow {
    pub size: usize,
    target_duration: Duration,
}

impl SendWindow {
    pub fn new() -> Self {
        Self { size: 1, target_duration: MIN_TARGET_DURATION }
    }

    /// Records that `row_count` rows took `duration`, and that the first response came after `latency`.
    pub fn resize(&mut self, row_count: usize, latency: Duration, duration: Duration) {
        self.target_duration = self.target_duration.max(latency * LATENCY_FACTOR);
        let size = (row_count as f64 * self.target_duration.div_duration_f64(duration)) as usize;
        // The last window of a chunk may be partial, which must not reduce `size`.
        self.size = size.max(if duration <= self.target_duration { self.size } else { 1 });
    }
}
