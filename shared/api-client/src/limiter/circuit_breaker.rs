//! A circuit breaker: admits only probes while every call fails.

use serde::{Deserialize, Serialize};

use super::Seconds;

/// The number of consecutive failures that opens the breaker. Even if a third of all calls fail at random, only one
/// call in 10,000 starts such a sequence.
pub const FAILURE_THRESHOLD: u32 = 8;

/// The first probe is sent early, since most outages are brief.
const MIN_PROBE_INTERVAL: Seconds = 0.25;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CircuitBreaker {
    /// Failures since the latest response.
    #[serde(rename = "streak")]
    consecutive_failures: u32,
    /// The `first_sent_at` of each request that [`Self::register_failed_request`] has added since the latest response.
    requests: Vec<Seconds>,
    pub open_since: Option<Seconds>,
    pub next_probe: Seconds,
    pub cause: String,
}

impl CircuitBreaker {
    /// Opens after `threshold` consecutive failures for which `counts_toward_threshold` is true. The probe interval
    /// grows with the duration of the outage, up to `max_probe_interval`.
    pub fn record_failure(
        &mut self,
        cause: &str,
        counts_toward_threshold: bool,
        threshold: u32,
        max_probe_interval: Seconds,
        now: Seconds,
    ) {
        self.consecutive_failures =
            self.consecutive_failures.saturating_add(counts_toward_threshold.into());
        if counts_toward_threshold && self.consecutive_failures >= threshold {
            self.open_since.get_or_insert(now);
        }
        if let Some(open_since) = self.open_since {
            self.next_probe =
                now + ((now - open_since) / 2.0).clamp(MIN_PROBE_INTERVAL, max_probe_interval);
            cause.clone_into(&mut self.cause);
        }
    }

    /// Returns whether the breaker is closed and this is the request's first failure since the latest response.
    pub fn register_failed_request(&mut self, first_sent_at: Seconds) -> bool {
        let is_new_request = self.open_since.is_none() && !self.requests.contains(&first_sent_at);
        self.requests.extend(is_new_request.then_some(first_sent_at));
        is_new_request
    }

    /// Closes the breaker, and returns whether it was open.
    pub fn record_response(&mut self) -> bool {
        std::mem::take(self).open_since.is_some()
    }
}
