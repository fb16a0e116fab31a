//! Usage statistics of an API, for display.

use std::time::Duration;

use chrono::{DateTime, Utc};
use chunkline_core::error::{Error, Result};
use chunkline_ledger::Ledger;
use itertools::Itertools;

use super::meter::HISTORY_SECONDS;
use super::{
    LimiterState, MEMBER_TTL, RateLimit, Seconds, list_limits, to_date_time, to_unix_seconds,
};

/// The current rate is averaged over this many seconds, or over the limit's period if that is longer.
const MIN_RATE_WINDOW: Seconds = 5.0;

/// The usage of one API by all consumers.
#[derive(Debug)]
pub struct Usage {
    pub api: String,
    /// The runs that have called it recently.
    pub runs: Vec<String>,
    /// The call count for each second of the last minute, oldest first.
    pub history: Vec<u32>,
    /// Calls per second.
    pub rate: f64,
    /// The strictest configured rate, in calls per second.
    pub rate_limit: Option<f64>,
    pub allowances: Vec<Allowance>,
    pub in_flight: u32,
    /// The adaptive concurrency limit, if there is one. Below 1, it is the fraction of the time with a call in flight.
    pub adaptive_concurrency: Option<f64>,
    pub max_concurrency: Option<u32>,
    pub latency: Option<Duration>,
    /// Whether the circuit breaker is open, so that only probes are admitted.
    pub is_down: bool,
    /// From `Retry-After`.
    pub blocked_until: Option<DateTime<Utc>>,
}

/// One limit, and how much of it is used.
#[derive(Debug, PartialEq)]
pub struct Allowance {
    pub kind: AllowanceKind,
    pub used: u64,
    pub allowed: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum AllowanceKind {
    Calls(Duration),
    Cost(Duration),
    Quota,
}

impl Usage {
    pub async fn load_all(ledger: &Ledger) -> Result<Vec<Self>> {
        let decode_usage = |(api, state, now): (String, Vec<u8>, _)| {
            Ok(LimiterState::decode(&api, &state)?.get_usage(api, to_unix_seconds(now)))
        };
        ledger.list_limiter_states().await?.into_iter().map(decode_usage).collect()
    }
}

impl LimiterState {
    pub fn decode(api: &str, state: &[u8]) -> Result<Self> {
        rmp_serde::from_slice(state).map_err(|error| {
            Error::fatal(&error)
                .with_source(error)
                .at(format!("cannot read the limiter state of the API {api}"))
        })
    }

    /// Returns the usage at `now`. The limits come from the stored members, even if all of them have expired.
    fn get_usage(&self, api: String, now: Seconds) -> Usage {
        let limits = list_limits(&self.members);
        let to_per_second = |window: &RateLimit| window.count as f64 / window.period;
        let strictest_rate = (limits.iter().filter_map(|limits| limits.calls.first()))
            .min_by(|left, right| to_per_second(left).total_cmp(&to_per_second(right)));

        let history = self.meter.get_history(now);
        let window_seconds = strictest_rate.map_or(0.0, |window| window.period);
        let window_seconds =
            window_seconds.clamp(MIN_RATE_WINDOW, HISTORY_SECONDS as Seconds).floor();
        let rate = f64::from(history.iter().rev().take(window_seconds as usize).sum::<u32>())
            / window_seconds;

        let live_members =
            self.members.values().filter(|member| now - member.last_seen_at <= MEMBER_TTL);
        let permit_count: u32 = live_members.map(|member| member.permit_count).sum();
        Usage {
            api,
            runs: self.runs.keys().cloned().collect(),
            history,
            rate,
            rate_limit: strictest_rate.map(to_per_second),
            allowances: self.list_allowances(rate, now),
            in_flight: permit_count
                .saturating_sub(self.rate_limiter.count_future_slots(self.get_min_interval(), now)),
            adaptive_concurrency: self.concurrency.limit(),
            max_concurrency: limits.iter().filter_map(|limits| limits.max_concurrency).min(),
            latency: self.concurrency.latency().map(Duration::from_secs_f64),
            is_down: self.outage.open_since.is_some(),
            blocked_until: (self.blocked_until > now)
                .then(|| to_date_time(self.blocked_until.ceil())),
        }
    }

    /// Returns the strictest limit of each kind.
    fn list_allowances(&self, rate: f64, now: Seconds) -> Vec<Allowance> {
        let get_period = |window: &RateLimit| Duration::from_secs_f64(window.period);
        let mut allowances = Vec::new();
        for limits in list_limits(&self.members) {
            for window in &limits.calls {
                // A limit that is enforced only by the minimum interval between calls has no stored history, so its
                // usage is estimated from `rate`.
                let estimated_count = (rate * window.period).round() as u64;
                let used = self
                    .rate_limiter
                    .get_usage(window, now)
                    .map_or(estimated_count, |(calls, _)| calls);
                allowances.push((AllowanceKind::Calls(get_period(window)), window.count, used));
            }
            for window in &limits.costs {
                let used = self.rate_limiter.get_usage(window, now).map_or(0, |(_, cost)| cost);
                allowances.push((AllowanceKind::Cost(get_period(window)), window.count, used));
            }
            if let Some((per_day, zone)) = limits.quota {
                allowances.push((
                    AllowanceKind::Quota,
                    per_day.into(),
                    self.quotas.get_call_count(zone, now).into(),
                ));
            }
        }
        let strictest_allowances =
            allowances.into_iter().sorted().dedup_by(|left, right| left.0 == right.0);
        strictest_allowances
            .map(|(kind, allowed, used)| Allowance { kind, used, allowed })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use chrono_tz::Tz;

    use super::*;
    use crate::limiter::{Limits, POLL_INTERVAL, Report};

    #[test]
    fn usage_reports_the_calls_that_were_granted_against_the_strictest_limits() {
        const START: Seconds = 1_800_000_000.0;
        let build_report = |member, per_second, request_count| Report {
            member,
            api: "api".to_owned(),
            run: "run".to_owned(),
            limits: Limits {
                calls: [(per_second, 1.0), (5000, 3600.0)]
                    .map(|(count, period)| RateLimit { count, period })
                    .into(),
                costs: vec![RateLimit { count: 60_000, period: 60.0 }],
                quota: Some((9000, Tz::UTC)),
                ..Limits::default()
            },
            events: Vec::new(),
            permit_count: 0,
            is_probing: false,
            requested_costs: vec![7; request_count],
            has_untried: true,
            has_sample: false,
            grant_latency: 0.0,
        };
        let (mut limiter_state, mut call_count) = (LimiterState::default(), 0);
        for poll in 0..200 {
            let now = START + f64::from(poll) * POLL_INTERVAL;
            limiter_state.grant_permits(&build_report(1, 21, 0), now);
            call_count +=
                limiter_state.grant_permits(&build_report(2, 100, 9), now).slots.len() as u64;
        }

        let usage = limiter_state.get_usage("api".to_owned(), START + 10.0);
        assert_eq!((usage.rate.round(), usage.rate_limit), (20.0, Some(21.0)));
        let allowances = usage.allowances.iter().map(|limit| (limit.used, limit.allowed));
        let expected = [(20, 21), (call_count, 5000), (call_count * 7, 60_000), (call_count, 9000)];
        assert_eq!(allowances.collect_vec(), expected);

        let next_day = limiter_state.get_usage("api".to_owned(), START + 86_400.0);
        assert!(next_day.in_flight == 0 && next_day.allowances.iter().all(|limit| limit.used == 0));
    }
}
