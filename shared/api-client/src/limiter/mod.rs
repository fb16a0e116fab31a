//! The limiter state of one API, shared by all consumers. It is stored in the ledger, and changes only through
//! [`LimiterState::grant_permits`], which reads no clock and does no I/O.
//!
//! Fields are stored by name, and a missing one is read as its default. Renaming a field without `#[serde(rename)]`
//! therefore resets it, which for `quotas` loses the day's call count.

mod call_log;
mod circuit_breaker;
mod concurrency;
mod costs;
mod denials;
mod grant;
mod header_limits;
mod meter;
mod quota;
mod rate_limiter;
mod report;
mod run;
mod timeouts;
mod token_cost;
mod usage;

use std::collections::BTreeMap;

use chunkline_job::Cost;
use serde::{Deserialize, Serialize};

pub use costs::{Charge, CostEvidence, InFlight, Overrun};
pub use grant::{OUTAGE_TIMEOUT, POLL_INTERVAL};
pub use report::*;
pub use usage::{Allowance, AllowanceKind, Usage};

use circuit_breaker::{CircuitBreaker, FAILURE_THRESHOLD};
use concurrency::{AdaptiveConcurrency, Load};
use denials::Activity;
use header_limits::HeaderLimits;
use meter::Meter;
use quota::Quotas;
use rate_limiter::RateLimiter;
use run::RunState;

/// A member with permits or waiting calls reports at least this often.
pub const HEARTBEAT_INTERVAL: Seconds = 1.0;

/// A member that has not reported for this long is removed, with its permits and its limits.
pub const MEMBER_TTL: Seconds = 5.0;

/// After this long with no calls, the estimate of the API's capacity is discarded.
const CAPACITY_ESTIMATE_TTL: Seconds = 60.0;

/// Above this number of runs, the oldest state is evicted. It is high enough that a run's state usually still exists
/// when its failed items are retried.
const MAX_TRACKED_RUNS: usize = 32;

/// How long a run with no response is limited to `MAX_COLD_START_PERMITS`: long enough for an invalid key to be denied,
/// and short enough that a slow response does not delay the start.
const COLD_START_DURATION: Seconds = 0.5;

/// The maximum probe interval in an outage, which bounds the run's recovery time.
const MAX_OUTAGE_PROBE_INTERVAL: Seconds = 2.0;

/// The maximum probe interval while data is unpublished. It is long because that state lasts many minutes, and each
/// probe consumes quota.
const MAX_UNPUBLISHED_PROBE_INTERVAL: Seconds = 30.0;

/// The number of probes that must fail, each with no other call in flight, to indicate an outage rather than overload.
const ISOLATED_FAILURE_THRESHOLD: u32 = 2;

/// After a `Retry-After`, the next trial of a higher limit is postponed by this multiple of its delay.
const TRIAL_DELAY_FACTOR: f64 = 15.0;

/// Once a request's `repeat_count` reaches this value, its rate-limit responses are attributed to its item and not to
/// overload.
const MAX_RATE_LIMITED_REPEATS: u32 = 2;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LimiterState {
    members: BTreeMap<u64, Member>,
    runs: BTreeMap<String, RunState>,
    #[serde(rename = "pace")]
    rate_limiter: RateLimiter,
    header_limits: HeaderLimits,
    quotas: Quotas,
    meter: Meter,
    concurrency: AdaptiveConcurrency,
    outage: CircuitBreaker,
    #[serde(rename = "lone_failures")]
    isolated_failures: u32,
    /// From `Retry-After`.
    #[serde(rename = "held_until")]
    blocked_until: Seconds,
    #[serde(rename = "last_answered")]
    last_responded_call_at: Seconds,
    #[serde(rename = "last_outage")]
    last_outage_at: Seconds,
    #[serde(rename = "last_setback")]
    last_overload_at: Seconds,
}

/// A participant in the shared limiter: one consumer that makes calls for one run.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Member {
    run: String,
    limits: Limits,
    #[serde(rename = "joined")]
    joined_at: Seconds,
    #[serde(rename = "seen")]
    last_seen_at: Seconds,
    #[serde(rename = "permits")]
    permit_count: u32,
    /// The sum of the maximum costs of the calls that hold this member's permits.
    reserved_cost: Cost,
    #[serde(rename = "probing")]
    is_probing: bool,
    #[serde(rename = "untried")]
    has_untried: bool,
    /// The time since which the member has requested permits and received none.
    unserved_since: Option<Seconds>,
    #[serde(rename = "ask_again")]
    next_poll_at: Seconds,
}

impl LimiterState {
    pub fn grant_permits(&mut self, report: &Report, now: Seconds) -> Grant {
        self.remove_expired(now);
        let mut run = self.runs.remove(&report.run).unwrap_or_default();
        if now - run.last_seen_at > MEMBER_TTL {
            (run.cold_start_until, run.response_count) = (now + COLD_START_DURATION, 0);
            run.clear_evidence();
        }
        run.last_seen_at = now;

        let member = self.members.entry(report.member).or_insert_with(|| Member {
            run: report.run.clone(),
            limits: report.limits.clone(),
            joined_at: now,
            ..Member::default()
        });
        member.last_seen_at = now;
        (member.permit_count, member.is_probing) = (report.permit_count, report.is_probing);
        member.has_untried = report.has_untried;

        let interval = self.get_min_interval();
        let in_flight = self
            .count_permits()
            .saturating_sub(self.rate_limiter.count_future_slots(interval, now));
        for event in &report.events {
            self.apply_event(event, &mut run, Load { in_flight, now });
        }
        self.concurrency.detect_stall(in_flight, now);
        let activity = self.get_activity(report, &run);
        if run.get_termination_error(activity.joined_at).is_none() {
            run.evaluate_denials(&report.api, activity, now);
            if run.evaluate_timeouts(&report.api, activity, now) {
                // The timeouts turned out not to indicate overload or an outage, so reset the state derived from them.
                (self.concurrency, self.outage, self.isolated_failures) = Default::default();
            }
        }
        let grant = self.build_grant(report, &mut run, activity, now);
        self.runs.insert(report.run.clone(), run);
        grant
    }

    fn get_activity(&self, report: &Report, run: &RunState) -> Activity {
        let iter_run_members = || self.members.values().filter(|member| member.run == report.run);
        Activity {
            has_succeeded: run.has_succeeded,
            has_untried: iter_run_members().any(|member| member.has_untried),
            permit_count: iter_run_members().map(|member| member.permit_count).sum(),
            joined_at: self.members[&report.member].joined_at,
        }
    }

    fn remove_expired(&mut self, now: Seconds) {
        self.members.retain(|_, member| now - member.last_seen_at <= MEMBER_TTL);
        self.rate_limiter.remove_expired(now);
        self.header_limits.remove_expired(now);
        if self.runs.values().all(|run| now - run.last_seen_at > CAPACITY_ESTIMATE_TTL) {
            (self.concurrency, self.outage) = Default::default();
        }
        if self.runs.len() > MAX_TRACKED_RUNS {
            let oldest_seen_at =
                self.runs.values().map(|run| run.last_seen_at).fold(now - MEMBER_TTL, f64::min);
            self.runs.retain(|_, run| run.last_seen_at > oldest_seen_at);
        }
    }

    fn apply_event(&mut self, event: &Event, run: &mut RunState, load: Load) {
        match *event {
            Event::Unused => {
                self.quotas.refund_call(load.now);
                self.meter.refund_call();
            }
            Event::Sent => self.concurrency.record_call(load.now),
            Event::Observed(ref reading) => {
                self.header_limits.record_reading(reading, self.count_permits(), load.now);
            }
            Event::Settled(settlement) => self.rate_limiter.settle_call(settlement),
            Event::Responded { sent_at, latency, has_data } => {
                run.denials.record_response(sent_at, has_data);
                run.timeouts.record_response();
                self.record_api_available(load.now);
                self.concurrency.record_response(sent_at, latency, load);
                self.last_responded_call_at = self.last_responded_call_at.max(sent_at);
                run.response_count = run.response_count.saturating_add(1);
                run.has_succeeded |= has_data;
                if has_data && run.unpublished.record_response() {
                    run.last_overload_at = load.now;
                }
            }
            Event::Failed(ref failure) => self.apply_failure(failure, run, load),
            Event::Abandoned => {}
        }
    }

    fn apply_failure(&mut self, failure: &Failure, run: &mut RunState, load: Load) {
        let (Failure { kind, cause, .. }, now) = (failure, load.now);
        let is_first_failure = failure.first_sent_at == failure.sent_at;
        if let Some(wait) = failure.retry_after {
            self.blocked_until = self.blocked_until.max(now + wait);
            self.concurrency
                .postpone_trial(now + (wait * TRIAL_DELAY_FACTOR).min(CAPACITY_ESTIMATE_TTL));
        }
        if *kind == FailureKind::Denied {
            self.record_api_available(now);
            run.timeouts.record_response();
            return run.denials.record_denial(failure, now);
        }
        if *kind == FailureKind::NotReady {
            run.timeouts.record_response();
            self.record_api_available(now);
            let (counts_toward_threshold, threshold, max_probe_interval) = match run.has_succeeded {
                true => (is_first_failure, FAILURE_THRESHOLD, MAX_OUTAGE_PROBE_INTERVAL),
                false => (true, 1, MAX_UNPUBLISHED_PROBE_INTERVAL),
            };
            run.unpublished.record_failure(
                cause,
                counts_toward_threshold,
                threshold,
                max_probe_interval,
                now,
            );
            if run.unpublished.open_since.is_some() {
                run.last_overload_at = now;
            }
            return;
        }
        let is_rate_limited = *kind == FailureKind::RateLimited;
        self.isolated_failures +=
            u32::from(self.outage.open_since.is_some() && load.in_flight == 0 && !is_rate_limited);
        // Repeated failures of one item are evidence about the item, not about the API.
        let is_server_side = is_rate_limited || *kind == FailureKind::Unreachable;
        let counts_toward_threshold = match kind {
            // Count a request's first failure since the latest response, not only its first failure overall. A late
            // response to an earlier call resets the failure count, possibly after every waiting call has failed once.
            FailureKind::Unavailable if !failure.was_charged => {
                self.outage.register_failed_request(failure.first_sent_at)
            }
            // After a success, only the rate-limit responses of different requests show an outage.
            FailureKind::RateLimited if run.has_succeeded => {
                !failure.was_charged && self.outage.register_failed_request(failure.first_sent_at)
            }
            _ => is_server_side || is_first_failure,
        };
        // The threshold is at least `load.in_flight`: a few fast errors do not indicate an outage while more calls are
        // still in flight.
        self.outage.record_failure(
            cause,
            counts_toward_threshold,
            FAILURE_THRESHOLD.max(load.in_flight),
            MAX_OUTAGE_PROBE_INTERVAL,
            now,
        );
        let is_down = self.outage.open_since.is_some();
        let is_load_evidence = match is_rate_limited {
            true => failure.repeat_count < MAX_RATE_LIMITED_REPEATS,
            false => is_server_side || !failure.was_charged,
        };
        if is_down
            || is_load_evidence
                && self.concurrency.record_failure(failure.sent_at, is_rate_limited, load)
        {
            self.last_overload_at = now;
        }
        if is_rate_limited {
            self.header_limits.record_rate_limited(failure, now);
        } else if *kind == FailureKind::TimedOut {
            let has_no_response = !run.has_succeeded && run.response_count == 0;
            run.timeouts.record_timeout(failure, is_down || has_no_response, now);
        }
    }

    fn record_api_available(&mut self, now: Seconds) {
        // Failures from the end of an outage may be reported after the breaker has closed.
        if self.outage.record_response() {
            (self.last_overload_at, self.last_outage_at) = (now, now);
        }
        if std::mem::take(&mut self.isolated_failures) >= ISOLATED_FAILURE_THRESHOLD {
            self.concurrency.restore_stable_limit(now);
        }
    }

    /// Returns the minimum interval between calls: the larger of the configured rates' interval and the adaptive one.
    fn get_min_interval(&self) -> Seconds {
        self.rate_limiter
            .compute_min_interval(&list_limits(&self.members))
            .max(self.concurrency.min_interval())
    }

    fn count_permits(&self) -> u32 {
        self.members.values().map(|member| member.permit_count).sum()
    }
}

fn list_limits(members: &BTreeMap<u64, Member>) -> Vec<&Limits> {
    members.values().map(|member| &member.limits).collect()
}
