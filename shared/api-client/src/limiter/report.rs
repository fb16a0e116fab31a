//! The limiter protocol: the report that a member (one consumer's client for one run and API) sends, and the grant that
//! it receives.

use std::time::Duration;

use chrono::{DateTime, Utc};
use chrono_tz::Tz;
use chunkline_core::error::Error;
use chunkline_core::metrics::ApiMetrics;
use chunkline_job::{Api, Rate};
use serde::{Deserialize, Serialize};

/// A duration, or a Unix time on the database clock.
pub type Seconds = f64;

pub fn to_unix_seconds(time: DateTime<Utc>) -> Seconds {
    time.timestamp_micros() as f64 / 1e6
}

pub fn to_date_time(seconds: Seconds) -> DateTime<Utc> {
    DateTime::from_timestamp_micros((seconds * 1e6) as i64).unwrap_or_default()
}

/// The part of a job's `[apis.NAME]` that applies across all consumers.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    /// Shortest period first.
    pub calls: Vec<RateLimit>,
    /// Shortest period first.
    pub costs: Vec<RateLimit>,
    pub quota: Option<(u32, Tz)>,
    pub max_concurrency: Option<u32>,
    pub max_wait: Option<Seconds>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct RateLimit {
    pub count: u64,
    pub period: Seconds,
}

impl From<&Api> for Limits {
    fn from(api: &Api) -> Self {
        let to_rate_limits = |rates: &[Rate]| {
            let mut rates = rates.to_vec();
            rates.sort_by_key(|rate| (rate.period, rate.count));
            let to_rate_limit =
                |rate: &Rate| RateLimit { count: rate.count, period: rate.period.as_secs_f64() };
            rates.iter().map(to_rate_limit).collect()
        };
        Self {
            calls: to_rate_limits(&api.rate.0),
            costs: to_rate_limits(&api.cost_rate.0),
            quota: api.quota.map(|quota| (quota.per_day.0, quota.time_zone)),
            max_concurrency: api.max_concurrency.map(|limit| limit.0),
            max_wait: api.max_wait.as_ref().map(Duration::as_secs_f64),
        }
    }
}

pub struct Report {
    pub member: u64,
    pub api: String,
    pub run: String,
    pub limits: Limits,
    /// The events since the last report, in order.
    pub events: Vec<Event>,
    /// The permits that the member holds, whether their calls are in flight or wait for their slots.
    pub permit_count: u32,
    /// Whether one of those permits is for a probe.
    pub is_probing: bool,
    /// The `cost_rate` cost of each call that requests a permit, in queue order.
    pub requested_costs: Vec<u64>,
    /// Whether one of the waiting calls has never failed.
    pub has_untried: bool,
    /// Whether the first waiting call was selected as a sample because [`ApiHealth::is_sampling`] is set.
    pub has_sample: bool,
    /// How long a grant takes to reach this member.
    pub grant_latency: Seconds,
}

/// An event in the life cycle of a permit. A permit is either reported as `Unused`, or as `Sent` followed by one
/// terminal event: `Responded`, `Failed` or `Abandoned`.
#[derive(Debug, Clone)]
pub enum Event {
    Unused,
    Sent,
    /// The response headers reported a rate limit. Not a terminal event.
    Observed(LimitReading),
    /// The actual cost of a call, as counted against `cost_rate`, is known. Not a terminal event.
    Settled(Settlement),
    /// The API processed the request. If `has_data` is false, it rejected the item or redirected the request.
    Responded {
        sent_at: Seconds,
        latency: Seconds,
        has_data: bool,
    },
    Failed(Failure),
    /// The call ended in a way that says nothing about the API's health.
    Abandoned,
}

impl Event {
    pub fn record_metrics(&self, metrics: &ApiMetrics) {
        metrics.record_call_end(match self {
            Event::Unused | Event::Sent | Event::Observed(_) | Event::Settled(_) => return,
            Event::Responded { latency, has_data, .. } => {
                metrics.record_response_time(*latency);
                if *has_data { "answered" } else { "declined" }
            }
            Event::Failed(failure) => match failure.kind {
                FailureKind::Unreachable => "unreachable",
                FailureKind::Unavailable => "unavailable",
                FailureKind::ServerError | FailureKind::TimedOut | FailureKind::Denied => "failed",
                FailureKind::RateLimited => "rate_limited",
                FailureKind::NotReady => "not_yet",
            },
            Event::Abandoned => "abandoned",
        });
    }
}

/// The cost that a call reserved in the windows of `cost_rate`, and its actual cost.
#[derive(Debug, Clone, Copy)]
pub struct Settlement {
    pub slot: Seconds,
    pub reserved_cost: u64,
    pub actual_cost: u64,
}

/// The state of one limit, as the headers of a response report it.
#[derive(Debug, Clone)]
pub struct LimitReading {
    /// Identifies the limit among those of its API.
    pub name: String,
    /// Whether a call uses a variable amount of the limit (tokens) instead of 1.
    pub counts_tokens: bool,
    pub size: Option<f64>,
    pub remaining: f64,
    /// When the call was sent.
    pub sent_at: Seconds,
    /// An upper bound of the time at which the limit resets.
    pub reset_time: Seconds,
    /// The time from the call to the reset.
    pub reset_delay: Seconds,
}

/// A failed call that may be retried.
#[derive(Debug, Clone)]
pub struct Failure {
    pub kind: FailureKind,
    pub cause: String,
    pub sent_at: Seconds,
    pub retry_after: Option<Seconds>,
    /// When the first failed attempt of this request was sent, which also identifies the request.
    pub first_sent_at: Seconds,
    /// Whether an earlier failure of the request was charged to the item's retry budget.
    pub was_charged: bool,
    /// The number of consecutive earlier failures of the same request with the same `kind`.
    pub repeat_count: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FailureKind {
    /// No connection could be made, which is never caused by the item.
    Unreachable,
    /// A 502, 503 or 504, or a lost connection: seldom caused by the item.
    Unavailable,
    /// A 500 or a malformed response: as likely caused by the item as by the API.
    ServerError,
    /// No response within `timeout`. The API may have charged for the call.
    TimedOut,
    /// A 401 or 403, caused by either the credentials or the item.
    Denied,
    /// A 429, or another response that reports an exceeded rate limit.
    RateLimited,
    NotReady,
}

#[derive(Debug, Default)]
pub struct Grant {
    /// The start times of the first `slots.len()` calls of `Report::requested_costs`. The others get no permit.
    pub slots: Vec<Seconds>,
    /// How long after its slot a call may still start.
    pub tolerance: Seconds,
    pub health: ApiHealth,
    /// From `Retry-After`: no call may start before this time, even with a permit that was already granted.
    pub blocked_until: Seconds,
    /// When to report again for the calls that got no slot.
    pub next_poll_at: Seconds,
    /// Whether calls are waiting for a permit to be released. If so, the end of a call must be reported immediately.
    pub is_saturated: bool,
    /// Why the calls are blocked. `None` if they are not, or wait only for normal rate limiting.
    pub blocked_reason: Option<String>,
    /// The error that pauses or fails the run, if waiting cannot help.
    pub pause: Option<Error>,
}

/// A snapshot of the API's health, which distinguishes failures caused by an item from those caused by the API.
#[derive(Debug, Clone, Copy, Default)]
pub struct ApiHealth {
    /// When the latest call that got a response was sent.
    pub last_responded_call_at: Seconds,
    /// The latest time of overload or outage. Permits granted before it are revoked.
    pub last_overload_at: Seconds,
    /// When the latest outage ended.
    pub last_outage_at: Seconds,
    /// A 401 or 403 for a call sent before this time is attributed to the item, not to the credentials.
    pub denials_attributed_until: Seconds,
    /// Whether consecutive calls were denied, so that only a sample of the untried calls is admitted.
    pub is_sampling: bool,
    /// Whether only probes are admitted.
    pub is_probing: bool,
    /// Whether any member has a waiting call that has never failed.
    pub has_untried: bool,
    /// Whether the API has returned data to this run.
    pub has_succeeded: bool,
}
