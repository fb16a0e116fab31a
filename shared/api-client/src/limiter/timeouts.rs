//! Limits the number of consecutive timed-out calls in a run, since the API may charge for each of them.

use serde::{Deserialize, Serialize};

use super::{Failure, Seconds};

/// The number of timed-out probes that pauses a run that has had no successful call.
const PROBE_COUNT_BEFORE_SUCCESS: u32 = 3;

/// The number of timed-out probes that pauses a run after a successful call. The API is then known to be able to
/// respond within `timeout`, so a hang of several minutes is tolerated.
const PROBE_COUNT_AFTER_SUCCESS: u32 = 10;

/// The delay before the first probe. It doubles with each probe.
const FIRST_PROBE_DELAY: Seconds = 1.0;
const MAX_PROBE_DELAY: Seconds = 60.0;

/// How long the blocked reason is still reported after a timeout, even if a response has arrived since, because
/// consumers publish their blocked reasons only periodically.
const BLOCKED_REASON_TTL: Seconds = 10.0;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Timeouts {
    /// Calls that are sent from this time on are probes.
    probing_since: Option<Seconds>,
    probe_count: u32,
    /// The number of timeouts since the latest response.
    pub timeout_count: u32,
    last_timeout: Seconds,
    pub next_probe: Seconds,
    pub cause: String,
}

impl Timeouts {
    /// Records a call that timed out. `starts_probing` is true if there is no recent response to compare it with.
    pub fn record_timeout(&mut self, failure: &Failure, starts_probing: bool, now: Seconds) {
        (self.timeout_count, self.last_timeout) = (self.timeout_count.saturating_add(1), now);
        failure.cause.clone_into(&mut self.cause);
        if starts_probing {
            self.probing_since.get_or_insert(now + FIRST_PROBE_DELAY / 2.0);
        }
        if let Some(since) = self.probing_since {
            self.probe_count += u32::from(failure.sent_at >= since);
            let delay = FIRST_PROBE_DELAY * f64::from(self.probe_count).exp2();
            self.next_probe = now + delay.min(MAX_PROBE_DELAY);
        }
    }

    pub fn record_response(&mut self) {
        (self.probing_since, self.probe_count, self.timeout_count, self.next_probe) =
            Default::default();
    }

    pub fn is_probing(&self) -> bool {
        self.probing_since.is_some()
    }

    pub fn is_exhausted(&self, has_succeeded: bool) -> bool {
        self.probe_count
            >= if has_succeeded { PROBE_COUNT_AFTER_SUCCESS } else { PROBE_COUNT_BEFORE_SUCCESS }
    }

    pub fn format_blocked_reason(&self, api: &str, now: Seconds) -> Option<String> {
        (self.timeout_count > 0 || now < self.last_timeout + BLOCKED_REASON_TTL).then(|| {
            format!(
                "a call to the API {api} timed out ({}) and may still be charged; \
                 raise `timeout` if the API needs longer",
                self.cause
            )
        })
    }
}
