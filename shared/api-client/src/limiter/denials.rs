//! Decides whether a run's 401 and 403 responses are caused by single items or by its credentials.
//!
//! A denied call waits until a later call succeeds. While calls are denied consecutively, only samples of the
//! untried calls are sent, one at a time, because denied items are often adjacent in the input.

use serde::{Deserialize, Serialize};

use super::{Failure, Seconds};

/// The delay before a sample is chosen or the run is assumed to have no untried calls, so that its other chunks can
/// reach their consumers.
const IDLE_DELAY: Seconds = 1.0;

/// The upper bound on both `sent_times.len()` and `failed_item_count`, which limits the size of the stored state.
const MAX_DENIAL_COUNT: usize = 256;

struct Thresholds {
    /// The number of consecutive denials at which sampling starts.
    consecutive_denials: u32,
    /// The minimum number of denied samples before the run fails, if untried calls remain.
    sample_count: u32,
    /// The number of denied requests at which the run fails, if untried calls remain.
    denial_count: usize,
    /// The number of denied requests at which the run fails, if no untried call remains.
    final_denial_count: usize,
}

/// The thresholds until a call has succeeded. `denial_count` is the three calls of a cold start plus two samples.
const THRESHOLDS_BEFORE_SUCCESS: Thresholds =
    Thresholds { consecutive_denials: 1, sample_count: 2, denial_count: 5, final_denial_count: 2 };

/// The thresholds after a successful call. They are higher, since credentials that have worked are seldom the cause.
const THRESHOLDS_AFTER_SUCCESS: Thresholds = Thresholds {
    consecutive_denials: 8,
    sample_count: 8,
    denial_count: 16,
    final_denial_count: 16,
};

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Denials {
    /// The send time of each request that was first denied after `last_success`.
    sent_times: Vec<Seconds>,
    /// When the latest successful call was sent.
    last_success: Seconds,
    last_denial: Seconds,
    /// The number of requests denied for the first time since the latest response that was not a denial.
    #[serde(rename = "streak")]
    consecutive_denials: u32,
    /// When the first of `consecutive_denials` was reported.
    #[serde(rename = "streak_start")]
    first_denied_at: Seconds,
    /// When the latest sample's permit was granted, or `None` after a denial or a response. The permit may be released
    /// unused, so a sample counts only once it is denied.
    sample_time: Option<Seconds>,
    /// The number of denied samples.
    sample_count: u32,
    /// When the run last had a permit or an untried call.
    last_active: Seconds,
    /// The number of items that failed because their calls were denied. A retry of the run is expected to repeat their
    /// denials.
    failed_item_count: usize,
    /// The denial of a call that was sent before this time is attributed to its item.
    pub attributed_until: Seconds,
    pub cause: String,
}

/// The state of a run's calls across all consumers.
#[derive(Clone, Copy)]
pub struct Activity {
    pub has_succeeded: bool,
    pub has_untried: bool,
    pub permit_count: u32,
    /// When the reporting member joined.
    pub joined_at: Seconds,
}

impl Denials {
    pub fn record_denial(&mut self, failure: &Failure, now: Seconds) {
        if failure.repeat_count > 0 {
            self.failed_item_count = (self.failed_item_count + 1).min(MAX_DENIAL_COUNT);
        } else if failure.sent_at > self.last_success {
            self.sent_times.push(failure.sent_at);
            self.sent_times.drain(..self.sent_times.len().saturating_sub(MAX_DENIAL_COUNT));
            if self.consecutive_denials == 0 {
                self.first_denied_at = now;
            }
            self.sample_count += u32::from(self.sample_time.take().is_some());
            (self.consecutive_denials, self.last_denial) =
                (self.consecutive_denials.saturating_add(1), now);
            failure.cause.clone_into(&mut self.cause);
        }
    }

    pub fn record_response(&mut self, sent_at: Seconds, is_success: bool) {
        (self.consecutive_denials, self.sample_count, self.sample_time) = (0, 0, None);
        if is_success {
            self.last_success = self.last_success.max(sent_at);
            self.attributed_until = self.attributed_until.max(sent_at);
            self.sent_times.retain(|denied_sent_at| *denied_sent_at > sent_at);
        }
    }

    pub fn record_sample(&mut self, now: Seconds) {
        self.sample_time = Some(now);
    }

    /// Resets the denial history and counters, since the credentials may have been replaced.
    pub fn clear_evidence(&mut self) {
        (self.sent_times, self.consecutive_denials, self.sample_count, self.sample_time) =
            Default::default();
    }

    pub fn is_sampling(&self, activity: Activity) -> bool {
        activity.has_untried
            && self.consecutive_denials >= get_thresholds(activity).consecutive_denials
    }

    pub fn is_sample_due(&self, activity: Activity, now: Seconds) -> bool {
        self.is_sampling(activity)
            && (activity.has_succeeded || now >= self.first_denied_at + IDLE_DELAY)
    }

    /// Returns the number of denied requests if it is high enough to fail the run. Otherwise, if no untried call is
    /// left to compare with, attributes the denials to their items.
    pub fn evaluate_evidence(&mut self, activity: Activity, now: Seconds) -> Option<usize> {
        if activity.permit_count > 0 || activity.has_untried {
            self.last_active = now;
        }
        if activity.permit_count > 0 {
            return None;
        }
        let thresholds = get_thresholds(activity);
        let is_retry = activity.has_succeeded && activity.joined_at > self.last_success;
        let expected_count = if is_retry { self.failed_item_count } else { 0 };
        let denial_count = self.sent_times.len();
        let reaches_threshold =
            |count: usize| denial_count >= (count + expected_count).min(MAX_DENIAL_COUNT);
        if activity.has_untried {
            let is_sampled = self.sample_count >= thresholds.sample_count;
            return (is_sampled && reaches_threshold(thresholds.denial_count))
                .then_some(denial_count);
        }
        if now < self.last_denial + IDLE_DELAY {
            return None;
        }
        if reaches_threshold(thresholds.final_denial_count) {
            return (now >= self.last_active + IDLE_DELAY).then_some(denial_count);
        }
        self.attributed_until = now;
        None
    }
}

fn get_thresholds(activity: Activity) -> Thresholds {
    if activity.has_succeeded { THRESHOLDS_AFTER_SUCCESS } else { THRESHOLDS_BEFORE_SUCCESS }
}
