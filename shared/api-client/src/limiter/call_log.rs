//! A log of recently granted slots (call start times), aggregated into a bounded number of buckets.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::Seconds;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CallLog {
    /// The last slot and the call count of each bucket, oldest first.
    buckets: VecDeque<(Seconds, u64)>,
    /// The first slot of the newest bucket.
    bucket_start: Seconds,
    /// The number of calls ever added, including those in removed buckets.
    pub total_count: u64,
}

impl CallLog {
    pub fn add_calls(&mut self, slot: Seconds, call_count: u64, bucket_width: Seconds) {
        self.total_count += call_count;
        match self.buckets.back_mut() {
            Some((last_slot, count)) if slot < self.bucket_start + bucket_width => {
                (*last_slot, *count) = (last_slot.max(slot), *count + call_count);
            }
            _ => {
                self.bucket_start = slot;
                self.buckets.push_back((slot, call_count));
            }
        }
    }

    pub fn remove_before(&mut self, time: Seconds) {
        self.buckets.retain(|(last_slot, _)| *last_slot >= time);
    }

    /// Returns an upper bound on the number of calls after `time`.
    pub fn count_after(&self, time: Seconds) -> u64 {
        let buckets = self.buckets.iter().filter(|(last_slot, _)| *last_slot > time);
        buckets.map(|(_, count)| count).sum()
    }

    /// Returns an upper bound on the start time of the `rank`th most recent call. Rank 1 is the most recent call.
    pub fn find_slot(&self, rank: u64) -> Option<Seconds> {
        let mut later_count = 0;
        self.buckets.iter().rev().find_map(|(last_slot, count)| {
            later_count += count;
            (later_count >= rank).then_some(*last_slot)
        })
    }
}
