//! Decides which of a call's failures are charged to its item's retry budget.
//!
//! A failure is evaluated only when the call's next permit is granted. By then the limiter state shows whether the API
//! was responding to other calls, or was down or overloaded.

use chunkline_core::error::{Error, Result};
use chunkline_job::Api;

use crate::limiter::{ApiHealth, Event, Failure, FailureKind, Seconds};

/// How long a 503 is attributed to an API outage rather than to the item, when no other call shows that the API is up.
const OUTAGE_GRACE_PERIOD: Seconds = 90.0;

/// The delay after a first failure. It doubles with each failure, so the default six attempts span about six seconds.
const INITIAL_BACKOFF: Seconds = 0.25;

/// The circuit breaker handles longer delays. A longer backoff could let a limiter member with a single call exceed
/// `MEMBER_TTL` and expire.
const MAX_BACKOFF: Seconds = 4.0;

/// The number of consecutive denials at which an item fails. The second denial confirms that the first was not
/// transient.
const MAX_CONSECUTIVE_DENIALS: u32 = 2;

/// An item fails only after it has been rate-limited for this long, which exceeds the period of a per-minute limit.
const MIN_RATE_LIMITED_DURATION: Seconds = 65.0;

#[derive(Debug, Default)]
pub struct Attempts {
    charged_count: u32,
    failure_count: u32,
    first_failed_at: Option<Seconds>,
    pending_failure: Option<Failure>,
    /// The `kind` and the `repeat_count` of the latest failure.
    last_failure_kind: Option<(FailureKind, u32)>,
    rate_limited_sequence: RateLimitedSequence,
}

/// The latest sequence of consecutive rate-limit responses.
#[derive(Debug, Default)]
struct RateLimitedSequence {
    first_sent_at: Seconds,
    /// Whether another call that was sent after `first_sent_at` got a response that was not rate-limited.
    is_item_specific: bool,
}

impl Attempts {
    /// Returns the latest failure, until `charge_retry_budget` evaluates it.
    pub fn pending_failure(&self) -> Option<&Failure> {
        self.pending_failure.as_ref()
    }

    pub fn has_failures(&self) -> bool {
        self.failure_count > 0
    }

    /// Records that the call was denied because its credentials were outdated. This is not charged to the retry budget,
    /// and gives the call the queue priority of a retry.
    pub fn record_credential_renewal(&mut self) {
        self.failure_count += 1;
    }

    /// Records a failure, and returns the event to report to the limiter.
    pub fn record_failure(
        &mut self,
        kind: FailureKind,
        cause: String,
        sent_at: Seconds,
        retry_after: Option<Seconds>,
    ) -> Event {
        let first_sent_at = *self.first_failed_at.get_or_insert(sent_at);
        self.failure_count += 1;
        let same_kind_failure = self.last_failure_kind.filter(|(last_kind, _)| *last_kind == kind);
        let repeat_count = same_kind_failure.map_or(0, |(_, count)| count + 1);
        self.last_failure_kind = Some((kind, repeat_count));
        if repeat_count == 0 {
            self.rate_limited_sequence =
                RateLimitedSequence { first_sent_at: sent_at, is_item_specific: false };
        }
        let was_charged = self.charged_count > 0 || self.rate_limited_sequence.is_item_specific;
        let failure =
            Failure { kind, cause, sent_at, retry_after, first_sent_at, was_charged, repeat_count };
        Event::Failed(self.pending_failure.insert(failure).clone())
    }

    /// Returns the exponential backoff delay, before jitter, until the next permit is requested.
    pub fn compute_backoff(&self, max_attempts: u32) -> Seconds {
        let is_ambiguous = self.pending_failure().is_some_and(|failure| {
            matches!(failure.kind, FailureKind::ServerError | FailureKind::TimedOut)
        });
        // Before the last attempt the delay is minimal, since the next permit will most likely only confirm that the
        // retry budget is exhausted.
        let is_last_attempt = is_ambiguous && self.charged_count + 1 >= max_attempts;
        let doubling_count =
            if is_last_attempt { 0 } else { self.failure_count.saturating_sub(1).min(8) };
        (INITIAL_BACKOFF * f64::from(1 << doubling_count)).min(MAX_BACKOFF)
    }

    /// Evaluates the pending failure. Returns an error if the request must not be sent again.
    pub fn charge_retry_budget(&mut self, health: &ApiHealth, api: &Api) -> Result<()> {
        let Some(failure) = self.pending_failure.take() else { return Ok(()) };
        let (name, max_attempts) = (&api.name, api.attempts.0);
        self.charged_count += u32::from(self.is_caused_by_item(&failure, health));
        let call_count = failure.repeat_count + 1;
        let detail = match failure.kind {
            FailureKind::Denied if call_count >= MAX_CONSECUTIVE_DENIALS => {
                format!("denied {call_count} times by the API {name}")
            }
            FailureKind::RateLimited if self.evaluate_rate_limiting(&failure, health, api) => {
                format!("rate-limited {call_count} consecutive times by the API {name}")
            }
            _ if self.charged_count >= max_attempts => {
                format!("attempt {max_attempts} of {max_attempts} at the API {name}")
            }
            _ => return Ok(()),
        };
        Err(Error::item(format!("{} ({detail})", failure.cause)))
    }

    /// Returns whether the consecutive rate-limit responses that end with `failure` are specific to the item.
    fn evaluate_rate_limiting(&mut self, failure: &Failure, health: &ApiHealth, api: &Api) -> bool {
        let RateLimitedSequence { first_sent_at, is_item_specific } =
            &mut self.rate_limited_sequence;
        *is_item_specific |= health.last_responded_call_at > *first_sent_at;
        let duration = failure.sent_at - first_sent_at.max(health.last_outage_at);
        let max_wait = api.max_wait.map_or(f64::INFINITY, |wait| wait.as_secs_f64());
        failure.repeat_count + 1 >= api.attempts.0
            && duration >= MIN_RATE_LIMITED_DURATION.min(max_wait)
            && health.has_succeeded
            && !health.is_probing
            && (*is_item_specific || !health.has_untried)
    }

    fn is_caused_by_item(&self, failure: &Failure, health: &ApiHealth) -> bool {
        let is_api_healthy = health.last_overload_at < failure.sent_at;
        // While probing, charge only if every waiting item has already failed: no untried call then remains to
        // distinguish invalid items from an outage.
        let is_chargeable = if health.is_probing { !health.has_untried } else { is_api_healthy };
        match failure.kind {
            FailureKind::Unreachable | FailureKind::RateLimited | FailureKind::Denied => false,
            FailureKind::ServerError | FailureKind::TimedOut => is_chargeable,
            FailureKind::NotReady => is_chargeable && health.has_succeeded,
            FailureKind::Unavailable => {
                let failure_duration = failure.sent_at - failure.first_sent_at;
                let is_item_specific =
                    self.charged_count > 0 || health.last_responded_call_at > failure.sent_at;
                is_api_healthy
                    && !health.is_probing
                    && (is_item_specific || failure_duration > OUTAGE_GRACE_PERIOD)
            }
        }
    }
}
