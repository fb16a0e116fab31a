//! A sliding-window rate limiter: computes when the next call may start, under every rate of every member.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{Limits, RateLimit, Seconds, Settlement};

/// Keeps slots strictly ordered when no rate is configured.
pub const MIN_CALL_INTERVAL: Seconds = 20e-6;

/// A window's calls are summed in this many buckets. The rounding leaves under 2% of the window's limit unused.
const BUCKETS_PER_WINDOW: f64 = 60.0;

/// The factor by which `settled_costs` decays at each settlement, so that it reflects about the last 50 calls.
const SETTLEMENT_DECAY: f64 = 0.98;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RateLimiter {
    last_slot: Seconds,
    last_cost: u64,
    histories: Vec<History>,
    /// The decaying sums of the actual costs and of the reserved costs. Their ratio sets only the spacing of calls:
    /// the windows count each call's whole reservation until it is settled.
    settled_costs: Option<(f64, f64)>,
}

/// The calls granted within the last `period`, aggregated into buckets.
#[derive(Debug, Serialize, Deserialize)]
struct History {
    period: Seconds,
    buckets: VecDeque<Bucket>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Bucket {
    last_slot: Seconds,
    calls: u64,
    cost: u64,
}

/// Returns the margin that is added to `period`: half for a late start, and half for network delay.
pub fn compute_margin(period: Seconds) -> Seconds {
    (period * 0.05).clamp(0.05, 1.0)
}

/// Returns how long after its slot a call may still start.
pub fn compute_tolerance(limits: &[&Limits]) -> Seconds {
    let windows = limits.iter().flat_map(|limits| limits.calls.iter().chain(&limits.costs));
    // A stalled process sends its late calls in a burst, so slots must expire even if no rate is configured.
    windows.map(|window| compute_margin(window.period) / 2.0).fold(0.1, f64::min)
}

impl RateLimiter {
    /// Returns the interval after the latest call that spaces calls evenly over each member's shortest windows.
    pub fn compute_min_interval(&self, limits: &[&Limits]) -> Seconds {
        let cost_ratio = self.settled_costs.map_or(1.0, |(actual, reserved)| actual / reserved);
        let compute_spacing = |windows: &[RateLimit], amount: f64| {
            windows.first().map_or(0.0, |window| {
                amount * (window.period + compute_margin(window.period)) / window.count as f64
            })
        };
        limits
            .iter()
            .map(|limits| {
                compute_spacing(&limits.calls, 1.0)
                    .max(compute_spacing(&limits.costs, self.last_cost as f64 * cost_ratio))
            })
            .fold(MIN_CALL_INTERVAL, f64::max)
    }

    /// Returns how many of the granted slots are after `now`.
    pub fn count_future_slots(&self, interval: Seconds, now: Seconds) -> u32 {
        ((self.last_slot - now) / interval).ceil() as u32
    }

    /// Returns the earliest time, at least `interval` after the latest slot, when a call of `cost` fits every window.
    pub fn find_next_slot(&mut self, limits: &[&Limits], interval: Seconds, cost: u64) -> Seconds {
        let mut slot = self.last_slot + interval;
        for limits in limits {
            // Skip the shortest call-count window: `interval` alone enforces it, since each call counts as 1.
            for window in limits.calls.iter().skip(1) {
                slot = slot.max(self.get_or_insert_history(window).find_available_time(
                    1,
                    window,
                    |bucket| bucket.calls,
                ));
            }
            for window in &limits.costs {
                slot = slot.max(self.get_or_insert_history(window).find_available_time(
                    cost,
                    window,
                    |bucket| bucket.cost,
                ));
            }
        }
        slot
    }

    pub fn reserve_slot(&mut self, slot: Seconds, cost: u64) {
        (self.last_slot, self.last_cost) = (slot, cost);
        self.histories.iter_mut().for_each(|history| history.add_call(slot, cost));
    }

    /// Replaces a call's reserved cost with its actual cost.
    pub fn settle_call(&mut self, settlement: Settlement) {
        self.histories.iter_mut().for_each(|history| history.settle_call(settlement));
        let Settlement { reserved_cost, actual_cost, .. } = settlement;
        // A call that was rejected or not sent costs 0, which predicts nothing about the next one.
        if actual_cost > 0 && reserved_cost > 0 {
            let (actual, reserved) = self.settled_costs.get_or_insert_default();
            *actual = *actual * SETTLEMENT_DECAY + actual_cost as f64;
            *reserved = *reserved * SETTLEMENT_DECAY + reserved_cost as f64;
        }
    }

    /// Returns the call count and the cost of the latest period of `window`, or `None` if it has no history.
    pub fn get_usage(&self, window: &RateLimit, now: Seconds) -> Option<(u64, u64)> {
        let history = self.histories.iter().find(|history| history.period == window.period)?;
        let unexpired_buckets =
            history.buckets.iter().filter(|bucket| bucket.last_slot + window.period > now);
        Some(unexpired_buckets.fold((0, 0), |(calls, cost), bucket| {
            (calls + bucket.calls, bucket.cost.saturating_add(cost))
        }))
    }

    pub fn remove_expired(&mut self, now: Seconds) {
        self.histories.retain_mut(|History { period, buckets }| {
            buckets.retain(|bucket| bucket.last_slot + *period + compute_margin(*period) > now);
            !buckets.is_empty()
        });
        self.settled_costs.take_if(|_| self.histories.is_empty());
    }

    fn get_or_insert_history(&mut self, &RateLimit { period, .. }: &RateLimit) -> &History {
        let existing_index = self.histories.iter().position(|history| history.period == period);
        let index = existing_index.unwrap_or_else(|| {
            self.histories.push(History { period, buckets: VecDeque::new() });
            self.histories.len() - 1
        });
        &self.histories[index]
    }
}

impl History {
    /// Returns when enough usage has expired from the window for `amount` more to fit.
    fn find_available_time(
        &self,
        amount: u64,
        window: &RateLimit,
        get_amount: fn(&Bucket) -> u64,
    ) -> Seconds {
        let mut total = amount;
        let blocking_bucket = self.buckets.iter().rev().find(|bucket| {
            total = total.saturating_add(get_amount(bucket));
            total > window.count
        });
        blocking_bucket
            .map_or(0.0, |bucket| bucket.last_slot + self.period + compute_margin(self.period))
    }

    /// Returns the bucket of `slot`, or `None` if it has expired or has no call yet.
    fn find_bucket(&mut self, slot: Seconds) -> Option<&mut Bucket> {
        let get_bucket_index = |slot: Seconds| (slot * BUCKETS_PER_WINDOW / self.period).floor();
        self.buckets
            .iter_mut()
            .rfind(|bucket| get_bucket_index(bucket.last_slot) == get_bucket_index(slot))
    }

    fn settle_call(&mut self, Settlement { slot, reserved_cost, actual_cost }: Settlement) {
        if let Some(bucket) = self.find_bucket(slot) {
            bucket.cost = bucket.cost.saturating_sub(reserved_cost).saturating_add(actual_cost);
        }
    }

    fn add_call(&mut self, slot: Seconds, cost: u64) {
        match self.find_bucket(slot) {
            Some(bucket) => {
                bucket.last_slot = slot;
                bucket.calls += 1;
                bucket.cost = bucket.cost.saturating_add(cost);
            }
            None => self.buckets.push_back(Bucket { last_slot: slot, calls: 1, cost }),
        }
    }
}
