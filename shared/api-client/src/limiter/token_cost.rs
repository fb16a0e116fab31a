//! Estimates the mean token count of a call from the token usage in rate-limit response headers. An increase is the
//! growth of that usage between two responses.

use serde::{Deserialize, Serialize};

/// A sample of this many calls has the same weight as the earlier mean.
const HALF_WEIGHT_CALL_COUNT: f64 = 50.0;

/// The minimum `call_count`, so that the first increases, which may be 0, do not replace `mean`.
const MIN_CALL_COUNT: f64 = 8.0;

/// `max_increase` decays over about 100 increases.
const INCREASE_DECAY: f64 = 0.99;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TokenCost {
    mean: f64,
    /// The effective sample size of `mean`: a new sample has the weight `1 / call_count`.
    call_count: f64,
    /// The largest increase of the used amount between two responses. It bounds `mean` if the used amount
    /// includes the calls of other clients.
    max_increase: f64,
}

impl TokenCost {
    pub fn get_mean(&self) -> f64 {
        self.mean.max(1.0)
    }

    pub fn record_increase(&mut self, increase: f64) {
        if increase > 0.0 {
            self.max_increase = increase.max(self.max_increase * INCREASE_DECAY);
        }
    }

    /// Adds `token_count`, the usage increase at one response adjusted for the limit's refill, to `mean`. Responses
    /// arrive out of order, so one increase may cover a whole burst. The mean therefore spans twice the number of calls
    /// that fit in `limit`.
    pub fn record_call(&mut self, token_count: f64, limit: f64) {
        let max_count = (limit * 2.0 / self.get_mean()).max(HALF_WEIGHT_CALL_COUNT);
        self.call_count = (self.call_count + 1.0).clamp(MIN_CALL_COUNT, max_count);
        self.mean += (token_count - self.mean) / self.call_count;
    }

    /// Raises `mean` slightly and limits its weight: it may be out of date, and the rate-limited call has lowered it by
    /// using no tokens.
    pub fn record_rate_limited(&mut self) {
        self.call_count = self.call_count.min(HALF_WEIGHT_CALL_COUNT);
        self.mean *= 1.0 + HALF_WEIGHT_CALL_COUNT.recip();
    }

    /// Records that the calls of one window used `used_tokens`, and that their number is within `count_bounds`. Until
    /// an increase is known, the mean is at most `initial_max`, so that a call can be sent to measure one.
    pub fn record_window(&mut self, used_tokens: f64, count_bounds: [u64; 2], initial_max: f64) {
        let [min_count, max_count] = count_bounds.map(|count| count.max(1) as f64);
        if self.max_increase > 0.0 {
            let sample = self.mean.max(used_tokens / max_count).min(used_tokens / min_count);
            self.mean += (sample - self.mean) * min_count / (min_count + HALF_WEIGHT_CALL_COUNT);
            self.mean = self.mean.min(self.max_increase);
        } else {
            self.mean = (used_tokens / min_count).min(initial_max);
        }
    }
}
