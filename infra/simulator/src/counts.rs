//! Statistics of the calls that the simulator received.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// `calls` = `succeeded` + `unsuccessful` + `abandoned` + `in_flight` + `rejected.total()`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub calls: u64,
    /// Accepted calls whose response had the requested data.
    #[serde(rename = "answered")]
    pub succeeded: u64,
    /// Accepted calls whose response was an endpoint-specific error, no data or an incomplete KMA forecast.
    pub unsuccessful: u64,
    /// Accepted calls whose client disconnected before the response.
    pub abandoned: u64,
    pub in_flight: u64,
    #[serde(rename = "refused")]
    pub rejected: RejectionCounts,
    /// The tokens of the accepted calls.
    pub tokens: TokenCounts,
    pub peak_in_flight: u64,
    /// The maximum number of calls, including rejected ones, that arrived in any sliding second.
    pub peak_per_second: usize,
    /// Calls for a request that had already succeeded.
    #[serde(rename = "repeats_of_answered")]
    pub repeats_of_succeeded: u64,
    /// Calls for a request that had already been accepted, regardless of its outcome.
    pub repeats_of_accepted: u64,
    /// The access tokens that `/oauth/token` issued. Its requests are not counted as calls.
    pub tokens_issued: u64,
    pub token_requests_refused: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TokenCounts {
    pub input: u64,
    pub output: u64,
}

/// Rejected calls, by cause.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RejectionCounts {
    pub outage: u64,
    /// A wrong key, or an access token that is missing, expired or revoked.
    pub key: u64,
    pub quota: u64,
    pub rate: u64,
    pub capacity: u64,
    /// Random failures, at the rate `error_share`.
    pub error: u64,
}

impl RejectionCounts {
    pub fn total(&self) -> u64 {
        self.outage + self.key + self.quota + self.rate + self.capacity + self.error
    }
}

/// Statistics of the calls that made an identical request.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestHistory {
    pub calls: u64,
    pub accepted: u64,
    #[serde(rename = "answered")]
    pub succeeded: u64,
    /// The distinct `Idempotency-Key` header values of these calls.
    pub idempotency_keys: BTreeSet<String>,
}

#[derive(Default)]
pub(crate) struct CallStats {
    pub totals: Counts,
    pub arrivals: Vec<Duration>,
    pub requests: BTreeMap<String, RequestHistory>,
    pub page_fetch_counts: BTreeMap<u64, u64>,
}

impl CallStats {
    pub fn counts(&self) -> Counts {
        Counts {
            peak_per_second: compute_peak(&self.arrivals, Duration::from_secs(1)),
            ..self.totals
        }
    }

    pub fn record_arrival(
        &mut self,
        arrival_time: Duration,
        request: &str,
        idempotency_key: Option<&str>,
    ) {
        let history = self.requests.entry(request.to_owned()).or_default();
        history.calls += 1;
        history.idempotency_keys.extend(idempotency_key.map(str::to_owned));
        self.totals.calls += 1;
        self.totals.repeats_of_succeeded += u64::from(history.succeeded > 0);
        self.totals.repeats_of_accepted += u64::from(history.accepted > 0);
        self.arrivals.push(arrival_time);
    }

    pub fn record_acceptance(&mut self, request: &str) {
        self.get_history_mut(request).accepted += 1;
        self.totals.in_flight += 1;
        self.totals.peak_in_flight = self.totals.peak_in_flight.max(self.totals.in_flight);
    }

    pub fn record_outcome(&mut self, request: &str, outcome: CallOutcome) {
        self.totals.in_flight -= 1;
        match outcome {
            CallOutcome::Succeeded => {
                self.totals.succeeded += 1;
                self.get_history_mut(request).succeeded += 1;
            }
            CallOutcome::Unsuccessful => self.totals.unsuccessful += 1,
            CallOutcome::Abandoned => self.totals.abandoned += 1,
        }
    }

    fn get_history_mut(&mut self, request: &str) -> &mut RequestHistory {
        self.requests.get_mut(request).expect("`record_arrival` has created the entry")
    }
}

/// The outcome of an accepted call.
#[derive(Clone, Copy)]
pub(crate) enum CallOutcome {
    Succeeded,
    Unsuccessful,
    Abandoned,
}

/// Returns the maximum number of the sorted `times` in any half-open interval of length `window`.
pub(crate) fn compute_peak(times: &[Duration], window: Duration) -> usize {
    let count_from =
        |first: usize| times[first..].partition_point(|&time| time - times[first] < window);
    (0..times.len()).map(count_from).max().unwrap_or(0)
}
