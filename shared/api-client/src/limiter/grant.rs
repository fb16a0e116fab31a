//! Decides which of a member's calls may start, and when.

use std::fmt::Display;
use std::time::Duration;

use chunkline_core::error::Error;

use super::circuit_breaker::CircuitBreaker;
use super::{
    Activity, ApiHealth, Grant, HEARTBEAT_INTERVAL, LimiterState, Member, Report, RunState,
    Seconds, list_limits, quota, rate_limiter, to_date_time,
};

/// How far in advance slots are granted: long enough to span two polls, and short enough for a `Retry-After` to take
/// effect promptly.
const GRANT_HORIZON: Seconds = 0.12;

/// The interval between a member's reports while its calls wait for a permit.
pub const POLL_INTERVAL: Seconds = 0.05;

/// A member that has received no permit for this long gets priority. A shorter timeout would cost throughput, since a
/// permit is briefly unused whenever it moves to another member.
const STARVATION_TIMEOUT: Seconds = 2.0;

/// The maximum number of calls in flight before a run's first response, so that an invalid key is sent only a few
/// times.
const MAX_COLD_START_PERMITS: u32 = 3;

/// The maximum number of calls in flight after the cold start while the run still has no response. It bounds the number
/// of billed calls that are wasted if `timeout` is too short.
const MAX_UNCONFIRMED_PERMITS: u32 = 64;

/// Without a `rate`, concurrency starts at this value and doubles with each round trip (slow start).
const SLOW_START_PERMITS: u32 = 8;

/// The default `max_wait` in an outage: longer than a deployment or a failover of the API takes.
pub const OUTAGE_TIMEOUT: Seconds = 15.0 * 60.0;

/// The default `max_wait` for unpublished data. The Korea Meteorological Administration has published forecasts 40
/// minutes after their nominal time.
const UNPUBLISHED_TIMEOUT: Seconds = 45.0 * 60.0;

/// A longer wait for a slot is reported in `Grant::blocked_reason`.
const MIN_REPORTED_WAIT: Seconds = 5.0;

impl LimiterState {
    pub(super) fn build_grant(
        &mut self,
        report: &Report,
        run: &mut RunState,
        activity: Activity,
        now: Seconds,
    ) -> Grant {
        let is_down = self.outage.open_since.is_some();
        let is_probing = is_down || run.unpublished.open_since.is_some();
        // An outage applies to all runs, but only this run's calls can show whether its data is published.
        let shares_breaker = |member: &&Member| is_down || member.run == report.run;
        let has_untried =
            self.members.values().filter(shares_breaker).any(|member| member.has_untried);
        let mut grant = Grant {
            tolerance: rate_limiter::compute_tolerance(&list_limits(&self.members)),
            health: ApiHealth {
                last_responded_call_at: self.last_responded_call_at,
                last_overload_at: self.last_overload_at.max(run.last_overload_at),
                last_outage_at: self.last_outage_at,
                denials_attributed_until: run.denials.attributed_until,
                is_sampling: run.denials.is_sample_due(activity, now),
                is_probing,
                has_untried,
                has_succeeded: run.has_succeeded,
            },
            blocked_until: self.blocked_until,
            next_poll_at: now + POLL_INTERVAL,
            ..Grant::default()
        };

        self.set_blocked_reason(report, run, now, &mut grant);

        grant.blocked_reason =
            grant.blocked_reason.or_else(|| run.timeouts.format_blocked_reason(&report.api, now));
        grant.pause = run.get_termination_error(activity.joined_at).or(grant.pause);

        let mut available_permits =
            self.count_available_permits(report, run, activity, is_probing, now);
        let mut earliest_slot =
            self.blocked_until.max(now + (report.grant_latency - grant.tolerance / 2.0).max(0.0));
        let mut is_contending = !report.requested_costs.is_empty() && grant.pause.is_none();
        if self.count_permits() == 0 {
            // With no permit outstanding, no response can allow an earlier slot, so polling before it is unnecessary.
            earliest_slot = earliest_slot.max(self.header_limits.get_next_slot(0));
        }
        earliest_slot = earliest_slot.max(run.get_earliest_slot());
        is_contending &= run.get_earliest_slot() <= now + GRANT_HORIZON;
        if run.denials.is_sampling(activity) {
            is_contending &= grant.health.is_sampling && report.has_sample;
        }
        if is_probing {
            let has_probe_in_flight =
                self.members.values().filter(shares_breaker).any(|member| member.is_probing);
            let next_probe = self.outage.next_probe.max(run.unpublished.next_probe);
            earliest_slot = earliest_slot.max(next_probe);
            // Only an item that has not failed yet can distinguish an outage from an invalid item.
            is_contending &= !has_probe_in_flight
                && (report.has_untried || !has_untried)
                && run.unpublished.next_probe <= now + GRANT_HORIZON;
            available_permits = available_permits.min(1);
        }
        if is_contending && !self.is_other_member_starved(report.member, now) {
            self.allocate_slots(report, available_permits, earliest_slot, now, &mut grant);
        }
        grant.next_poll_at =
            grant.next_poll_at.max(earliest_slot - GRANT_HORIZON).min(now + HEARTBEAT_INTERVAL);
        grant.is_saturated |= grant.slots.len() as u32 >= available_permits
            || self.concurrency.is_near_error_threshold();
        if grant.health.is_sampling && !grant.slots.is_empty() {
            run.denials.record_sample(now);
        }

        self.members.entry(report.member).and_modify(|member| {
            member.permit_count += grant.slots.len() as u32;
            member.is_probing |= is_probing && !grant.slots.is_empty();
            member.has_untried &= grant.pause.is_none();
            member.next_poll_at = grant.next_poll_at;
            let is_unserved = is_contending && grant.slots.is_empty();
            member.unserved_since = is_unserved.then(|| member.unserved_since.unwrap_or(now));
        });
        grant
    }

    /// Returns the calls per second that the configured rates allow, or a lower rate if the API rate-limited calls at
    /// the configured rate.
    pub fn get_rate_limit(&self) -> Option<f64> {
        let interval = self.get_min_interval();
        (interval > rate_limiter::MIN_CALL_INTERVAL).then(|| interval.recip())
    }

    /// Returns the lower of the configured limit and the adaptive limit.
    pub fn get_concurrency_limit(&self) -> Option<u32> {
        Some(self.concurrency.max_permits().min(self.get_configured_concurrency()))
            .filter(|limit| *limit < u32::MAX)
    }

    fn get_configured_concurrency(&self) -> u32 {
        let configured_limits =
            self.members.values().filter_map(|member| member.limits.max_concurrency);
        configured_limits.min().unwrap_or(u32::MAX)
    }

    /// Returns how many more permits may be granted.
    fn count_available_permits(
        &self,
        report: &Report,
        run: &RunState,
        activity: Activity,
        is_probing: bool,
        now: Seconds,
    ) -> u32 {
        let adaptive_limit = if is_probing { u32::MAX } else { self.concurrency.max_permits() };
        let shared_permit_count = adaptive_limit
            .min(self.get_configured_concurrency())
            .saturating_sub(self.count_permits());

        let ramp_up_limit = if run.denials.is_sampling(activity) || run.timeouts.is_probing() {
            1
        } else if run.response_count == 0 && now < run.cold_start_until {
            MAX_COLD_START_PERMITS
        } else if report.limits.calls.is_empty() {
            SLOW_START_PERMITS.saturating_add(run.response_count)
        } else if run.response_count == 0 {
            MAX_UNCONFIRMED_PERMITS
        } else {
            u32::MAX
        };
        shared_permit_count.min(ramp_up_limit.saturating_sub(activity.permit_count))
    }

    fn is_other_member_starved(&self, member_id: u64, now: Seconds) -> bool {
        let starvation_cutoff =
            self.members[&member_id].unserved_since.unwrap_or(now).min(now - STARVATION_TIMEOUT);
        // A member whose poll is overdue may have crashed, and is ignored.
        let polling_members =
            self.members.values().filter(|member| now < member.next_poll_at + GRANT_HORIZON);
        polling_members
            .filter_map(|member| member.unserved_since)
            .any(|since| since < starvation_cutoff)
    }

    fn allocate_slots(
        &mut self,
        report: &Report,
        available_permits: u32,
        earliest_slot: Seconds,
        now: Seconds,
        grant: &mut Grant,
    ) {
        let limits = list_limits(&self.members);
        let adaptive_interval =
            if grant.health.is_probing { 0.0 } else { self.concurrency.min_interval() };
        for (permit_count, &cost) in (self.count_permits()..)
            .zip(report.requested_costs.iter().take(available_permits as usize))
        {
            let interval = self.rate_limiter.compute_min_interval(&limits).max(adaptive_interval);
            let slot = self.rate_limiter.find_next_slot(&limits, interval, cost).max(earliest_slot);
            if slot > now + report.grant_latency + GRANT_HORIZON {
                grant.next_poll_at = grant.next_poll_at.max(slot - GRANT_HORIZON);
                if slot > now + MIN_REPORTED_WAIT {
                    let (api, time) = (&report.api, format_utc(slot));
                    grant
                        .blocked_reason
                        .get_or_insert(format!("the API {api} is at its rate limit until {time}"));
                }
                return;
            }
            let slot = slot.max(self.header_limits.get_next_slot(permit_count));
            if slot > now + report.grant_latency + GRANT_HORIZON {
                // The response to a call in flight may allow an earlier slot.
                grant.is_saturated = true;
                return;
            }
            let mut quotas = limits.iter().filter_map(|limits| limits.quota);
            if quotas.any(|quota| self.quotas.is_exhausted(quota, slot)) {
                return;
            }
            self.quotas.record_call(slot);
            self.meter.record_call(slot);
            self.header_limits.record_slot(slot);
            self.rate_limiter.reserve_slot(slot, cost);
            grant.slots.push(slot);
        }
    }

    /// Sets `grant.blocked_reason` if the member's calls are blocked, and `grant.pause` if the run must stop waiting.
    fn set_blocked_reason(
        &mut self,
        report: &Report,
        run: &RunState,
        now: Seconds,
        grant: &mut Grant,
    ) {
        let (api, limits) = (&report.api, &report.limits);
        let mut set_blocked =
            |code: &'static str, reason: String, resume_condition: Option<String>| {
                grant.pause = resume_condition.map(|resume_condition| {
                    Error::exhausted(format!("{reason}; resume {resume_condition}")).with_code(code)
                });
                grant.blocked_reason = Some(reason);
            };
        let header_slot = self.header_limits.get_next_slot(0);
        // The wait is measured from `joined_at` at the earliest, so a resumed run gets the full `max_wait` again.
        let joined_at = self.members[&report.member].joined_at;
        let check_timeout = |breaker: &CircuitBreaker,
                             default_timeout: Seconds,
                             resume_condition: &str| {
            let elapsed_seconds = now - breaker.open_since?.max(joined_at);
            let duration = humantime::format_duration(Duration::from_secs(elapsed_seconds as u64));
            (elapsed_seconds > limits.max_wait.unwrap_or(default_timeout)).then(|| {
                format!("when {resume_condition} (waited {duration}; `max_wait` sets how long)")
            })
        };

        if let Some((per_day, zone)) =
            limits.quota.filter(|daily_quota| self.quotas.is_exhausted(*daily_quota, now))
        {
            // An outstanding permit may be released unused, and its call must not be cancelled.
            let reset = quota::find_next_reset(zone, now).filter(|_| self.count_permits() == 0);
            set_blocked(
                "api_quota_exhausted",
                format!("the API {api}'s quota of {per_day} calls a day is used up"),
                reset.map(|time| format!("when it resets at {} {zone}", time.format("%F %R"))),
            );
        } else if self.blocked_until > now {
            let exceeds_max_wait =
                self.blocked_until - now > limits.max_wait.unwrap_or(OUTAGE_TIMEOUT);
            set_blocked(
                "api_retry_after_too_long",
                format!("the API {api} asks for no calls until {}", format_utc(self.blocked_until)),
                exceeds_max_wait.then(|| "then".to_owned()).or(check_timeout(
                    &self.outage,
                    OUTAGE_TIMEOUT,
                    "it accepts calls",
                )),
            );
        } else if header_slot > now + MIN_REPORTED_WAIT && !report.requested_costs.is_empty() {
            let exceeds_max_wait = header_slot - now > limits.max_wait.unwrap_or(OUTAGE_TIMEOUT);
            set_blocked(
                "api_rate_limit_exhausted",
                format!(
                    "the API {api} reports that its rate limit is used up until {}",
                    format_utc(header_slot)
                ),
                (exceeds_max_wait && self.count_permits() == 0).then(|| "then".to_owned()),
            );
        } else if self.outage.open_since.is_some() {
            set_blocked(
                "api_unavailable",
                format!("the API {api} is down ({})", self.outage.cause),
                check_timeout(&self.outage, OUTAGE_TIMEOUT, "it is back"),
            );
        } else if run.unpublished.open_since.is_some() {
            set_blocked(
                "api_data_unpublished",
                format!("the API {api} has no data yet ({})", run.unpublished.cause),
                check_timeout(&run.unpublished, UNPUBLISHED_TIMEOUT, "it is published"),
            );
        }
    }
}

fn format_utc(time: Seconds) -> impl Display {
    to_date_time(time.ceil()).format("%F %T UTC")
}
