//! Per-second call counts for the last `HISTORY_SECONDS` seconds. They are for display only: no limit depends on them.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::Seconds;

pub const HISTORY_SECONDS: usize = 60;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Meter {
    /// The Unix timestamp, in seconds, of the last element of `calls`.
    #[serde(rename = "latest")]
    latest_second: i64,
    calls: VecDeque<u32>,
}

impl Meter {
    pub fn record_call(&mut self, slot: Seconds) {
        let elapsed_seconds = (slot as i64 - self.latest_second).clamp(0, HISTORY_SECONDS as i64);
        self.latest_second = self.latest_second.max(slot as i64);
        self.calls.extend((0..elapsed_seconds).map(|_| 0));
        // Keep `HISTORY_SECONDS` complete seconds plus the current second.
        self.calls.drain(..self.calls.len().saturating_sub(HISTORY_SECONDS + 1));
        if let Some(call_count) = self.calls.back_mut() {
            *call_count += 1;
        }
    }

    /// Reverts the charge for an unused permit.
    pub fn refund_call(&mut self) {
        if let Some(call_count) = self.calls.iter_mut().rfind(|call_count| **call_count > 0) {
            *call_count -= 1;
        }
    }

    /// Returns the call counts of the `HISTORY_SECONDS` complete seconds before `now`, oldest first.
    pub fn get_history(&self, now: Seconds) -> Vec<u32> {
        let get_call_count = |second: i64| {
            let age = usize::try_from(self.latest_second - second).ok()?;
            self.calls.iter().nth_back(age).copied()
        };
        let seconds = now as i64 - HISTORY_SECONDS as i64..now as i64;
        seconds.map(|second| get_call_count(second).unwrap_or(0)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_are_counted_per_second_and_expire() {
        let mut meter = Meter::default();
        [1000.1, 1000.9, 1002.0, 1002.5, 1003.2]
            .into_iter()
            .for_each(|slot| meter.record_call(slot));
        assert_eq!(meter.get_history(1003.5)[56..], [0, 2, 0, 2]);
        (0..2).for_each(|_| meter.refund_call());
        assert_eq!(meter.get_history(1005.0)[55..], [2, 0, 1, 0, 0]);

        meter.record_call(9000.0);
        assert_eq!(meter.get_history(9001.0).iter().sum::<u32>(), 1);
    }
}
