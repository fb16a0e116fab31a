//! The limiter state of one run's calls.

use chunkline_core::error::Error;
use serde::{Deserialize, Serialize};

use super::Seconds;
use super::circuit_breaker::CircuitBreaker;
use super::costs::CostEvidence;
use super::denials::{Activity, Denials};
use super::timeouts::Timeouts;

/// A member that joins this soon after a termination may still belong to the terminated epoch, so it waits.
const TERMINATION_DELAY: Seconds = 1.0;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RunState {
    #[serde(rename = "seen")]
    pub last_seen_at: Seconds,
    #[serde(rename = "cold_until")]
    pub cold_start_until: Seconds,
    /// The number of responses since the run last started.
    #[serde(rename = "answers")]
    pub response_count: u32,
    #[serde(rename = "published")]
    pub has_succeeded: bool,
    /// The circuit breaker for `NotReady` responses. It is per run, since the API may have published one run's data but
    /// not yet another's.
    pub unpublished: CircuitBreaker,
    #[serde(rename = "last_setback")]
    pub last_overload_at: Seconds,
    pub denials: Denials,
    pub timeouts: Timeouts,
    pub cost_evidence: CostEvidence,
    /// The epoch and the step that `cost_evidence` belongs to, since the `cost` setting may differ between them.
    pub evidence_execution: (i64, i64),
    termination: Option<Termination>,
}

/// A pause or failure of the run. It applies only to members that joined at or before `time`, so it does not affect the
/// new members of a resumed run.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Termination {
    time: Seconds,
    is_fatal: bool,
    message: String,
}

impl RunState {
    pub fn clear_evidence(&mut self) {
        self.denials.clear_evidence();
        self.timeouts = Timeouts::default();
    }

    /// Fails the run if the API denies its credentials.
    pub fn evaluate_denials(&mut self, api: &str, activity: Activity, now: Seconds) {
        if let Some(denial_count) = self.denials.evaluate_evidence(activity, now) {
            let message = format!(
                "the API {api} denied {denial_count} requests in a row: {}. If the key is right, a rule \
                 such as {{ when = \"status = 403\", action = \"fail_item\" }} fails only those items",
                self.denials.cause
            );
            self.record_termination(Termination { time: now, is_fatal: true, message });
        }
    }

    /// Pauses the run if its probes have all timed out, and returns whether it did.
    pub fn evaluate_timeouts(&mut self, api: &str, activity: Activity, now: Seconds) -> bool {
        let is_exhausted = self.timeouts.is_exhausted(activity.has_succeeded);
        if is_exhausted {
            let Timeouts { timeout_count, cause, .. } = &self.timeouts;
            let message = format!(
                "{timeout_count} calls in a row to the API {api} timed out ({cause}) and may still \
                 be charged; raise `timeout`, or resume when the API is faster"
            );
            self.record_termination(Termination { time: now, is_fatal: false, message });
        }
        is_exhausted
    }

    fn record_termination(&mut self, termination: Termination) {
        self.clear_evidence();
        (self.termination, self.response_count) = (Some(termination), 0);
        self.cold_start_until = self.get_earliest_slot() + super::COLD_START_DURATION;
    }

    /// Returns the termination error if the member's `joined_at` is not later than the termination.
    pub fn get_termination_error(&self, joined_at: Seconds) -> Option<Error> {
        let Termination { time, is_fatal, message } = self.termination.as_ref()?;
        (joined_at <= *time).then(|| {
            if *is_fatal {
                Error::fatal(message).with_code("api_credentials_denied")
            } else {
                Error::exhausted(message).with_code("api_calls_timed_out")
            }
        })
    }

    pub fn get_earliest_slot(&self) -> Seconds {
        let delay_end = self
            .termination
            .as_ref()
            .map_or(0.0, |termination| termination.time + TERMINATION_DELAY);
        delay_end.max(self.timeouts.next_probe)
    }
}
