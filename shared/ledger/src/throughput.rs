//! The throughput of a run's current step, as measured by its producer. It is used only for display.

use std::collections::VecDeque;
use std::time::Duration;

use chunkline_core::error::Result;
use chunkline_core::execution::{StepExecutionId, StepId};
use chunkline_database::arguments;
use serde::{Deserialize, Serialize};

use crate::{Ledger, decode_msgpack, encode_msgpack};

/// Two minutes at one sample per second.
const MAX_SAMPLES: usize = 121;

/// Chunks complete in bursts. A moving average over this many samples is stable but still tracks changes.
const SAMPLES_PER_RATE: usize = 30;

/// The shorter averaging window of each history point, so that the history shows changes.
const SAMPLES_PER_HISTORY_POINT: usize = 10;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Throughput {
    /// The number of items in the source, or `None` until they are counted.
    pub total: Option<u64>,
    /// The number of items that were committed or had finished their API calls at the latest sample.
    #[serde(default)]
    pub processed_count: u64,
    /// Seconds since the step execution started, and the number of items processed by then.
    samples: VecDeque<(f64, u64)>,
}

impl Throughput {
    pub const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

    pub fn add_sample(&mut self, elapsed: Duration, item_count: u64) {
        if self.samples.len() == MAX_SAMPLES {
            self.samples.pop_front();
        }
        self.samples.push_back((elapsed.as_secs_f64(), item_count));
    }

    /// Returns the items per second over the last `SAMPLES_PER_RATE` samples.
    pub fn compute_rate(&self) -> Option<f64> {
        self.compute_rate_at(self.samples.len().checked_sub(1)?, SAMPLES_PER_RATE)
    }

    /// Returns the items per second at each sample, oldest first.
    pub fn compute_rate_history(&self) -> Vec<f64> {
        (0..self.samples.len())
            .filter_map(|index| self.compute_rate_at(index, SAMPLES_PER_HISTORY_POINT))
            .collect()
    }

    fn compute_rate_at(&self, index: usize, window_size: usize) -> Option<f64> {
        let (start_seconds, start_count) = self.samples[index.saturating_sub(window_size)];
        let (end_seconds, end_count) = self.samples[index];
        (end_seconds > start_seconds)
            .then(|| end_count.saturating_sub(start_count) as f64 / (end_seconds - start_seconds))
    }
}

impl Ledger {
    /// Stores `throughput`. Does nothing if `execution` is no longer current.
    pub async fn record_throughput(
        &self,
        execution: &StepExecutionId,
        throughput: &Throughput,
    ) -> Result<()> {
        let sql =
            "UPDATE chunkline_runs SET throughput = $4 WHERE run = $1 AND step = $2 AND epoch = $3";
        let arguments =
            arguments![&execution.run, execution.step, execution.epoch, encode_msgpack(throughput)];
        self.database.execute(sql, &arguments).await.map(drop)
    }

    /// Returns the default value unless `step` is the run's current step.
    pub async fn get_throughput(&self, step: impl Into<StepId>) -> Result<Throughput> {
        let step = &step.into();
        let sql = "SELECT throughput FROM chunkline_runs WHERE run = $1 AND step = $2 AND throughput IS NOT NULL";
        let row = self.database.fetch(sql, &arguments![&step.run, step.step]).await?.pop();
        row.map_or_else(|| Ok(Throughput::default()), |(bytes,): (Vec<u8>,)| decode_msgpack(&bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rate_tracks_changes_and_old_samples_are_evicted() {
        let mut throughput = Throughput::default();
        throughput.add_sample(Duration::ZERO, 5000);
        assert_eq!((throughput.compute_rate(), throughput.compute_rate_history()), (None, vec![]));

        let mut item_count = 5000;
        for second in 1..=300 {
            item_count += if second <= 250 { 100 } else { 10 };
            throughput.add_sample(Duration::from_secs(second), item_count);
        }
        let history = throughput.compute_rate_history();
        assert_eq!(throughput.compute_rate(), Some(10.0));
        assert_eq!((history.len(), history[0], history[119]), (120, 100.0, 10.0));
    }
}
