//! Paces all consumers by the limits that response headers report.
//!
//! A call may start if the remaining amount covers that call and all outstanding permits. One additional call may start
//! after the reset. This rule is safe for any server-side rate-limiting algorithm, but detects a refill one round trip
//! late. Two predictions avoid that delay. Each applies only while the responses are consistent with it:
//!
//! - Linear refill: the time to the reset is proportional to the used amount, as in a token bucket.
//! - Expiry: a call stops counting against the limit after the longest reported time to reset.

use serde::{Deserialize, Serialize};

use super::call_log::CallLog;
use super::token_cost::TokenCost;
use super::{CAPACITY_ESTIMATE_TTL, Failure, LimitReading, Seconds, rate_limiter};

/// Calls that are sent within this time of each other may reach the API in any order.
const REORDER_WINDOW: Seconds = 0.15;

/// The maximum number of tracked limits, which bounds the stored state. Anthropic reports four limits.
const MAX_LIMIT_COUNT: usize = 8;

/// The buckets per period in the call log, which rounds a call's expiry time up by about 1% of the period.
const BUCKETS_PER_PERIOD: f64 = 120.0;

/// A call's token count is unknown until its response, so it reserves this multiple of the mean.
const TOKEN_RESERVE_FACTOR: f64 = 2.0;

/// The maximum latency decays over about 100 responses.
const LATENCY_DECAY: f64 = 0.99;

/// The bounds of `reset_margin`, an extra delay after a token limit resets, since the reset may free fewer tokens than
/// a call uses. The margin doubles with each rate-limit response.
const MIN_RESET_MARGIN: Seconds = 0.5;
const MAX_RESET_MARGIN: Seconds = 2.0;

/// The maximum time for which a rate-limit response blocks calls until a token limit resets, since the response may
/// have had another cause.
const MAX_BLOCK_DURATION: Seconds = 60.0;

/// The maximum margin that is added to a call's expiry time, in case the call starts late or is delayed in the network.
const MAX_EXPIRY_MARGIN: Seconds = 0.3;

/// Each rate-limit response suspends the predictions for this many calls, so a wrong prediction causes fewer than 1% of
/// calls to be rate-limited.
const SUSPENSION_CALL_COUNT: u64 = 200;

/// For a token window, whose calls vary in size, a burst of this many rate-limit responses does not suspend the
/// predictions. The tolerance recovers by one for every `SUSPENSION_CALL_COUNT` calls.
const TOLERATED_RATE_LIMITED_COUNT: u64 = 5;

/// The minimum `period` for the expiry prediction. A shorter time to the reset is a token bucket's refill interval, and
/// not a window.
const MIN_PERIOD: Seconds = 0.9;

/// The refill is classified as linear once the used amount and the time to reset have doubled together this many times
/// in a row.
const LINEAR_DOUBLING_COUNT: u32 = 2;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct HeaderLimits(Vec<Limit>);

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Limit {
    name: String,
    counts_tokens: bool,
    /// The limit's total amount: as reported, or else inferred from the highest remaining amount.
    size: f64,
    /// The readings from the responses whose calls may have been the last to reach the API.
    snapshots: Vec<Snapshot>,
    calls: CallLog,
    /// The longest `reset_delay`.
    period: Seconds,
    /// The greatest reported `reset_time`. For a token bucket, this is when it will be full, given all finished calls.
    full_time: Seconds,
    reset_margin: Seconds,
    /// No call starts before this time. Set after a rate-limit response, so that smaller calls do not use the tokens
    /// that the rate-limited call needs.
    #[serde(rename = "held_until")]
    blocked_until: Seconds,
    /// The maximum response latency, multiplied by `LATENCY_DECAY` at each response.
    latency: Seconds,
    is_expiry_confirmed: bool,
    /// The used amount and the `reset_delay` that the next doubling is compared with.
    baseline: (f64, Seconds),
    doubling_count: u32,
    /// Predictions are suspended until `calls.total_count` reaches this value.
    suspended_until_count: u64,
    token_cost: TokenCost,
    /// The calls before this time are not part of the used amount.
    last_refill: Seconds,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
struct Snapshot {
    #[serde(rename = "sent")]
    sent_at: Seconds,
    remaining: f64,
    reset_time: Seconds,
    reset_delay: Seconds,
}

impl HeaderLimits {
    pub fn record_reading(&mut self, reading: &LimitReading, permit_count: u32, now: Seconds) {
        let index = self.0.iter().position(|limit| limit.name == reading.name);
        let mut limit = index.map(|index| self.0.remove(index)).unwrap_or_else(|| {
            let mut calls = CallLog::default();
            calls.add_calls(now, u64::from(permit_count) + 1, 0.0);
            let (name, counts_tokens) = (reading.name.clone(), reading.counts_tokens);
            Limit { name, counts_tokens, calls, ..Limit::default() }
        });
        limit.record_reading(reading, permit_count, now);
        self.0.insert(0, limit);
        self.0.truncate(MAX_LIMIT_COUNT);
    }

    pub fn record_rate_limited(&mut self, failure: &Failure, now: Seconds) {
        self.0.iter_mut().for_each(|limit| limit.record_rate_limited(failure, now));
    }

    pub fn record_slot(&mut self, slot: Seconds) {
        for limit in &mut self.0 {
            limit.calls.add_calls(slot, 1, limit.get_retention() / BUCKETS_PER_PERIOD);
        }
    }

    pub fn remove_expired(&mut self, now: Seconds) {
        self.0.retain_mut(|limit| {
            limit.calls.remove_before(now - limit.get_retention());
            now < limit.get_snapshot().reset_time + CAPACITY_ESTIMATE_TTL
        });
    }

    /// Returns when a call may start with `permit_count` outstanding permits, or infinity if a response must arrive
    /// first.
    pub fn get_next_slot(&self, permit_count: u32) -> Seconds {
        let slots =
            self.0.iter().map(|limit| limit.get_next_slot(permit_count).max(limit.blocked_until));
        slots.fold(0.0, f64::max)
    }
}

impl Limit {
    fn record_reading(&mut self, reading: &LimitReading, permit_count: u32, now: Seconds) {
        let LimitReading { sent_at, remaining, reset_time, reset_delay, .. } = *reading;
        self.size = reading.size.unwrap_or(self.size.max(remaining + 1.0));
        self.latency = (now - sent_at).max(self.latency * LATENCY_DECAY);
        self.full_time = self.full_time.max(reset_time);
        self.update_refill_model(self.size - remaining, reset_delay);

        let previous_snapshot = self.get_snapshot();
        self.add_snapshot(Snapshot { sent_at, remaining, reset_time, reset_delay });
        if self.counts_tokens {
            self.update_token_cost(previous_snapshot, permit_count);
        }
        self.is_expiry_confirmed = self.matches_expiry_model();
    }

    fn record_rate_limited(&mut self, failure: &Failure, now: Seconds) {
        // A call that needs many tokens can be rate-limited while enough remain for smaller calls.
        let threshold = if self.counts_tokens { self.size / 2.0 } else { 1.0 };
        let Snapshot { remaining, reset_time, .. } = self.get_snapshot();
        if remaining >= threshold {
            return;
        }
        let tolerated_count = if self.is_token_window() { TOLERATED_RATE_LIMITED_COUNT } else { 0 };
        let start = self.calls.total_count.saturating_sub(tolerated_count * SUSPENSION_CALL_COUNT);
        self.suspended_until_count = self.suspended_until_count.max(start) + SUSPENSION_CALL_COUNT;
        if self.counts_tokens {
            self.token_cost.record_rate_limited();
            self.reset_margin = (self.reset_margin * 2.0).clamp(MIN_RESET_MARGIN, MAX_RESET_MARGIN);
            // The reset may be a whole period away, while enough tokens expire much sooner.
            let predicts_expiry =
                self.is_token_window() && self.is_expiry_confirmed && !self.is_suspended();
            if failure.retry_after.is_none() && !predicts_expiry {
                self.blocked_until = (reset_time + self.reset_margin).min(now + MAX_BLOCK_DURATION);
            }
        }
    }

    fn add_snapshot(&mut self, new_snapshot: Snapshot) {
        // `sent_at` is compared with a tolerance, which bounds the length of `snapshots` while `remaining` rises.
        let supersedes = |left: &Snapshot, right: &Snapshot| {
            left.remaining <= right.remaining && left.sent_at > right.sent_at - REORDER_WINDOW / 8.0
        };
        self.snapshots.retain(|old_snapshot| !supersedes(&new_snapshot, old_snapshot));
        if !self.snapshots.iter().any(|old_snapshot| supersedes(old_snapshot, &new_snapshot)) {
            self.snapshots.push(new_snapshot);
        }
        let last_sent = self.snapshots.iter().map(|snapshot| snapshot.sent_at).fold(0.0, f64::max);
        self.snapshots.retain(|snapshot| snapshot.sent_at > last_sent - REORDER_WINDOW);
    }

    /// Returns the snapshot with the lowest `remaining`, which accounts for every call that has ended.
    fn get_snapshot(&self) -> Snapshot {
        let snapshots = self.snapshots.iter().copied();
        snapshots
            .min_by(|left, right| left.remaining.total_cmp(&right.remaining))
            .unwrap_or_default()
    }

    fn update_refill_model(&mut self, used_amount: f64, reset_delay: Seconds) {
        let (baseline_used, baseline_delay) = self.baseline;
        let has_doubled = used_amount >= baseline_used * 2.0;
        if has_doubled {
            let ratio = (reset_delay / baseline_delay) / (used_amount / baseline_used);
            let is_proportional = (0.8..1.25).contains(&ratio);
            self.doubling_count = if is_proportional { self.doubling_count + 1 } else { 0 };
        }
        if has_doubled || used_amount < baseline_used {
            self.baseline = (used_amount, reset_delay);
        }
        let is_scalable = self.is_linear() && used_amount > self.size / 2.0;
        let scale = if is_scalable { self.size / used_amount } else { 1.0 };
        self.period = self.period.max(reset_delay * scale);
    }

    fn is_linear(&self) -> bool {
        self.doubling_count >= LINEAR_DOUBLING_COUNT
    }

    fn is_token_window(&self) -> bool {
        self.counts_tokens && !self.is_linear()
    }

    fn is_suspended(&self) -> bool {
        self.calls.total_count < self.suspended_until_count
    }

    fn update_token_cost(&mut self, previous_snapshot: Snapshot, permit_count: u32) {
        let Snapshot { sent_at, remaining, reset_delay, .. } = self.get_snapshot();
        let (used_amount, previous_used) =
            (self.size - remaining, self.size - previous_snapshot.remaining);
        if self.is_linear() && reset_delay > 0.0 {
            let refill = used_amount / reset_delay * (sent_at - previous_snapshot.sent_at);
            let token_count = used_amount - (previous_used - refill).max(0.0);
            return self.token_cost.record_call(token_count, self.size);
        }
        if used_amount < previous_used / 2.0 {
            self.last_refill = previous_snapshot.sent_at + REORDER_WINDOW;
        }
        // `period` is rounded, so it is unknown whether the calls at its start have expired.
        let call_counts = [2.0, -1.0].map(|factor| {
            let start = sent_at - self.period + rate_limiter::compute_margin(self.period) * factor;
            self.calls.count_after(self.last_refill.max(start)).saturating_sub(permit_count.into())
        });
        self.token_cost.record_increase(used_amount - previous_used);
        self.token_cost.record_window(used_amount, call_counts, remaining / TOKEN_RESERVE_FACTOR);
    }

    /// Returns whether the responses confirm the expiry prediction: calls with a total cost of at least `size` have
    /// expired, and the unexpired calls account for the used amount.
    fn matches_expiry_model(&self) -> bool {
        let Snapshot { sent_at, remaining, .. } = self.get_snapshot();
        let unexpired_count = self.calls.count_after(sent_at - self.get_expiry_delay());
        let bucket_width = self.get_retention() / BUCKETS_PER_PERIOD;
        let later_count = self.calls.count_after(sent_at + REORDER_WINDOW + bucket_width);
        let cost = self.get_period_cost();
        self.period >= MIN_PERIOD
            && (self.calls.total_count - unexpired_count) as f64 * cost >= self.size
            && (unexpired_count - later_count) as f64 * cost >= self.size - remaining
    }

    /// Returns the amount that a call in flight reserves.
    fn get_reserved_cost(&self) -> f64 {
        if self.counts_tokens { self.token_cost.get_mean() * TOKEN_RESERVE_FACTOR } else { 1.0 }
    }

    /// Returns the estimated cost per call over a period: 1 for a call limit, or the mean token count plus a margin for
    /// its standard error.
    fn get_period_cost(&self) -> f64 {
        let mean = self.token_cost.get_mean();
        if self.counts_tokens { mean * (1.0 + (mean / self.size).sqrt()) } else { 1.0 }
    }

    fn get_expiry_delay(&self) -> Seconds {
        self.period + rate_limiter::compute_margin(self.period).min(MAX_EXPIRY_MARGIN)
    }

    /// Returns how long a call stays in `calls`. This exceeds the expiry delay by two latencies, because a response is
    /// compared with the period before its call was sent.
    fn get_retention(&self) -> Seconds {
        self.get_expiry_delay() + self.latency * 2.0
    }

    /// Returns when `token_count` tokens of the snapshot's used amount will have expired. Counting only the calls that
    /// must expire accumulates less estimation error than counting all calls in the window.
    fn predict_token_expiry(&self, token_count: f64) -> Seconds {
        // `period` is rounded up, so the window starts within one margin of this time.
        let start = self.get_snapshot().sent_at - self.period
            + rate_limiter::compute_margin(self.period) / 2.0;
        let call_count = self.calls.count_after(start.max(self.last_refill));
        let expired_count = (token_count / self.token_cost.get_mean()).ceil() as u64;
        let slot =
            call_count.checked_sub(expired_count).and_then(|count| self.calls.find_slot(count + 1));
        slot.map_or(f64::INFINITY, |slot| slot + self.get_expiry_delay())
    }

    fn get_next_slot(&self, permit_count: u32) -> Seconds {
        let Snapshot { remaining, reset_time, reset_delay, .. } = self.get_snapshot();
        let cost = self.get_reserved_cost();
        let required_amount = cost * f64::from(permit_count + 1);
        if required_amount <= remaining {
            return 0.0;
        }
        let after_reset =
            (cost * f64::from(permit_count) <= remaining).then_some(reset_time + self.reset_margin);
        let after_refill = (self.is_linear() && required_amount <= self.size).then(|| {
            self.full_time - reset_delay * (self.size - required_amount) / (self.size - remaining)
        });
        let after_expiry = self.is_expiry_confirmed.then(|| {
            if self.is_token_window() {
                return self.predict_token_expiry(required_amount - remaining);
            }
            let capacity = self.size / self.get_period_cost();
            self.calls.find_slot(capacity as u64).map_or(0.0, |slot| slot + self.get_expiry_delay())
        });
        let predictions = [after_refill, after_expiry].into_iter().filter(|_| !self.is_suspended());
        predictions.chain([after_reset]).flatten().fold(f64::INFINITY, f64::min)
    }
}
