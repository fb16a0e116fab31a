//! Enforces the request and token rate limits, and reports them in headers. The caller supplies the current time.

use std::collections::VecDeque;

use axum::http::HeaderMap;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::Behaviour;
use crate::limit_headers::RateLimitStatus;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LimiterKind {
    /// Windows are aligned to Unix time, and the reset is the end of the current one
    FixedWindow,
    /// The reset is when the oldest call leaves the window
    SlidingWindow,
    /// The reset is when the newest call leaves the window
    SlidingWindowFullReset,
    /// The reset is when the bucket is full
    TokenBucket,
    /// The reset is when the bucket holds enough for another such call
    TokenBucketNextToken,
}

#[derive(Default)]
pub struct Limiter {
    requests: Counter,
    tokens: Counter,
}

#[derive(Default)]
struct Counter {
    used: f64,
    update_time: f64,
    /// The time and the amount of each call in a sliding window.
    calls: VecDeque<(f64, f64)>,
}

#[derive(Clone, Copy)]
struct Policy {
    kind: LimiterKind,
    limit: f64,
    window: f64,
}

impl Limiter {
    /// Returns whether a call at the Unix time `now` is within the limits. Writes rate-limit headers to `headers`.
    pub fn admit_call(
        &mut self,
        behaviour: &Behaviour,
        token_count: u64,
        now: f64,
        headers: &mut HeaderMap,
    ) -> bool {
        let (kind, window) = (behaviour.limiter, behaviour.limit_window.as_secs_f64());
        let counters = [
            ("requests", &mut self.requests, behaviour.request_limit, 1.0),
            ("tokens", &mut self.tokens, behaviour.token_limit, token_count as f64),
        ];
        let mut is_admitted = true;
        let mut active_limits = Vec::new();
        for (unit, counter, limit, amount) in counters {
            let Some(limit) = limit else { continue };
            let policy = Policy { kind, limit: limit as f64, window };
            counter.advance_time(policy, now);
            is_admitted &= counter.used + amount <= policy.limit;
            active_limits.push((unit, counter, policy, amount));
        }
        for (unit, counter, policy, amount) in active_limits {
            if is_admitted {
                counter.add_call(policy, amount);
            }
            let status = RateLimitStatus {
                unit,
                limit: policy.limit as u64,
                remaining: (policy.limit - counter.used) as u64,
                reset_delay: counter.get_reset_delay(policy, amount),
                now: counter.update_time,
            };
            behaviour.limit_headers.write_headers(&status, headers);
        }
        is_admitted
    }
}

impl Counter {
    fn advance_time(&mut self, Policy { kind, limit, window }: Policy, now: f64) {
        let now = now.max(self.update_time);
        match kind {
            LimiterKind::FixedWindow => {
                if (now / window).floor() > (self.update_time / window).floor() {
                    self.used = 0.0;
                }
            }
            LimiterKind::SlidingWindow | LimiterKind::SlidingWindowFullReset => {
                while let Some((_, amount)) = self.calls.pop_front_if(|call| call.0 + window <= now)
                {
                    self.used -= amount;
                }
            }
            LimiterKind::TokenBucket | LimiterKind::TokenBucketNextToken => {
                self.used = (self.used - (now - self.update_time) * limit / window).max(0.0);
            }
        }
        self.update_time = now;
    }

    fn add_call(&mut self, policy: Policy, amount: f64) {
        self.used += amount;
        if matches!(policy.kind, LimiterKind::SlidingWindow | LimiterKind::SlidingWindowFullReset) {
            self.calls.push_back((self.update_time, amount));
        }
    }

    fn get_reset_delay(&self, Policy { kind, limit, window }: Policy, amount: f64) -> f64 {
        let now = self.update_time;
        let get_expiry_delay = |call: &(f64, f64)| call.0 - now + window;
        match kind {
            LimiterKind::FixedWindow => window - now % window,
            LimiterKind::SlidingWindow => self.calls.front().map_or(0.0, get_expiry_delay),
            LimiterKind::SlidingWindowFullReset => self.calls.back().map_or(0.0, get_expiry_delay),
            LimiterKind::TokenBucket => self.used * window / limit,
            LimiterKind::TokenBucketNextToken => {
                (amount - (limit - self.used) % amount) * window / limit
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn each_limiter_admits_and_reports_by_its_own_algorithm() {
        for (limiter, expected) in [
            (LimiterKind::FixedWindow, ["+1 4", "+0 2", "-0 1", "+1 8"]),
            (LimiterKind::SlidingWindow, ["+1 10", "+0 8", "-0 7", "-0 4"]),
            (LimiterKind::SlidingWindowFullReset, ["+1 10", "+0 10", "-0 9", "-0 6"]),
            (LimiterKind::TokenBucket, ["+1 5", "+0 8", "-0 7", "+0 9"]),
            (LimiterKind::TokenBucketNextToken, ["+1 5", "+0 3", "-0 2", "+0 4"]),
        ] {
            let (request_limit, limit_window) = (Some(2), Duration::from_secs(10));
            let behaviour =
                Behaviour { limiter, request_limit, limit_window, ..Behaviour::default() };
            let (mut state, mut headers) = (Limiter::default(), HeaderMap::new());
            let actual = [6.0, 8.0, 9.0, 12.0].map(|now| {
                let sign =
                    if state.admit_call(&behaviour, 1, now, &mut headers) { '+' } else { '-' };
                let get_text = |name: &str| headers[name].to_str().unwrap();
                let reset = humantime::parse_duration(get_text("x-ratelimit-reset-requests"));
                let remaining = get_text("x-ratelimit-remaining-requests");
                format!("{sign}{remaining} {}", reset.unwrap().as_secs())
            });
            assert_eq!(actual, expected, "{limiter:?}");
        }
    }
}
