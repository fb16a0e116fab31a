//! Admission control: counts, rejects or delays each call, for every endpoint.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::HeaderMap;
use axum::http::header::RETRY_AFTER;
use axum::response::Response;
use chrono::{NaiveDate, TimeDelta, Utc};
use parking_lot::{Mutex, MutexGuard};

use crate::counts::{CallOutcome, CallStats, RejectionCounts, TokenCounts};
use crate::oauth::AccessTokens;
use crate::objects::Objects;
use crate::random::hash_to_unit_interval;
use crate::{Behaviour, Limiter};

/// Korea has no daylight saving.
const KOREA_UTC_OFFSET: TimeDelta = TimeDelta::hours(9);

pub struct Call<'a> {
    /// The request's text, without the key. Calls with equal text count as repeats.
    pub request: String,
    /// The key that was sent, empty if none was. `None` for an endpoint that needs no key.
    pub key: Option<&'a str>,
    pub headers: &'a HeaderMap,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rejection {
    Outage,
    Key,
    Quota,
    Rate,
    Capacity,
    Error,
}

impl Rejection {
    fn select_counter(self, rejected: &mut RejectionCounts) -> &mut u64 {
        match self {
            Self::Outage => &mut rejected.outage,
            Self::Key => &mut rejected.key,
            Self::Quota => &mut rejected.quota,
            Self::Rate => &mut rejected.rate,
            Self::Capacity => &mut rejected.capacity,
            Self::Error => &mut rejected.error,
        }
    }
}

/// An endpoint's reply to an accepted call.
pub enum Reply {
    Successful(Response),
    Unsuccessful(Response),
}

#[derive(Clone)]
pub struct Gateway(Arc<Mutex<State>>);

pub struct State {
    pub behaviour: Behaviour,
    pub stats: CallStats,
    pub objects: Objects,
    pub access_tokens: AccessTokens,
    started_at: Instant,
    /// The arrival times of the calls that count against `rate`.
    recent_arrivals: VecDeque<Duration>,
    limiter: Limiter,
    day: NaiveDate,
    daily_call_count: u64,
}

impl Gateway {
    pub fn new(behaviour: Behaviour) -> Self {
        Self(Arc::new(Mutex::new(State {
            behaviour,
            stats: CallStats::default(),
            objects: Objects::default(),
            access_tokens: AccessTokens::default(),
            started_at: Instant::now(),
            recent_arrivals: VecDeque::new(),
            limiter: Limiter::default(),
            day: NaiveDate::MIN,
            daily_call_count: 0,
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    /// Responds to a rejected call immediately with `build_rejection`, and to an accepted call with `build_reply` after
    /// the latency.
    pub async fn serve_call(
        &self,
        call: Call<'_>,
        build_rejection: impl FnOnce(Rejection) -> Response,
        build_reply: impl FnOnce() -> Reply,
    ) -> Response {
        let tokens = TokenCounts { input: call.request.len().div_ceil(4) as u64, output: 0 };
        self.serve_metered_call(call, tokens, build_rejection, build_reply).await
    }

    /// Like [`Self::serve_call`], for a call that uses `tokens`. They are charged even if the client disconnects.
    pub async fn serve_metered_call(
        &self,
        call: Call<'_>,
        tokens: TokenCounts,
        build_rejection: impl FnOnce(Rejection) -> Response,
        build_reply: impl FnOnce() -> Reply,
    ) -> Response {
        let mut limit_headers = HeaderMap::new();
        let admission = self.lock().admit_call(&call, tokens, &mut limit_headers);
        let latency = match admission {
            Ok(latency) => latency,
            Err(rejection) => {
                let mut response = build_rejection(rejection);
                if let (Rejection::Rate, Some(seconds)) =
                    (rejection, self.lock().behaviour.retry_after)
                {
                    response.headers_mut().insert(RETRY_AFTER, seconds.into());
                }
                response.headers_mut().extend(limit_headers);
                return response;
            }
        };

        let mut in_flight_call =
            InFlightCall { gateway: self, request: &call.request, outcome: CallOutcome::Abandoned };
        // Even a sleep of zero would wait for the timer's next millisecond.
        if !latency.is_zero() {
            tokio::time::sleep(latency).await;
        }
        let mut response;
        (in_flight_call.outcome, response) = match build_reply() {
            Reply::Successful(response) => (CallOutcome::Succeeded, response),
            Reply::Unsuccessful(response) => (CallOutcome::Unsuccessful, response),
        };
        response.headers_mut().extend(limit_headers);
        response
    }
}

impl State {
    /// Counts `call`, and returns its latency or the reason for rejecting it.
    fn admit_call(
        &mut self,
        call: &Call,
        tokens: TokenCounts,
        limit_headers: &mut HeaderMap,
    ) -> Result<Duration, Rejection> {
        let now = self.started_at.elapsed();
        let idempotency_key = call.headers.get("idempotency-key").and_then(|key| key.to_str().ok());
        self.stats.record_arrival(now, &call.request, idempotency_key);

        if let Err(rejection) =
            self.check_limits(call, tokens.input + tokens.output, now, limit_headers)
        {
            *rejection.select_counter(&mut self.stats.totals.rejected) += 1;
            return Err(rejection);
        }
        self.stats.record_acceptance(&call.request);
        self.stats.totals.tokens.input += tokens.input;
        self.stats.totals.tokens.output += tokens.output;
        let is_slow = self.sample_event("slow", self.behaviour.slow_share);
        Ok(if is_slow { self.behaviour.slow_latency } else { self.behaviour.latency })
    }

    fn check_limits(
        &mut self,
        call: &Call,
        token_count: u64,
        now: Duration,
        limit_headers: &mut HeaderMap,
    ) -> Result<(), Rejection> {
        self.expire_windows(now);
        let reject_if = |condition, rejection| if condition { Err(rejection) } else { Ok(()) };
        let Behaviour { outage, quota, rate, capacity, error_share, .. } = self.behaviour;

        reject_if(outage, Rejection::Outage)?;
        reject_if(!self.access_tokens.is_authorized(call, &self.behaviour), Rejection::Key)?;
        reject_if(quota.is_some_and(|limit| self.daily_call_count >= limit), Rejection::Quota)?;
        reject_if(rate.is_some_and(|limit| self.recent_arrivals.len() >= limit), Rejection::Rate)?;
        let unix_time = Utc::now().timestamp_micros() as f64 / 1e6;
        let is_admitted =
            self.limiter.admit_call(&self.behaviour, token_count, unix_time, limit_headers);
        reject_if(!is_admitted, Rejection::Rate)?;
        // A call that passes the gateway counts against the limits, even if the service then fails.
        self.daily_call_count += 1;
        self.recent_arrivals.push_back(now);
        let in_flight = self.stats.totals.in_flight;
        reject_if(capacity.is_some_and(|limit| in_flight >= limit), Rejection::Capacity)?;
        reject_if(self.sample_event("error", error_share), Rejection::Error)
    }

    fn expire_windows(&mut self, now: Duration) {
        while self
            .recent_arrivals
            .pop_front_if(|arrival_time| now - *arrival_time >= Duration::from_secs(1))
            .is_some()
        {}
        let today = (Utc::now() + KOREA_UTC_OFFSET).date_naive();
        if today != self.day {
            (self.day, self.daily_call_count) = (today, 0);
        }
    }

    fn sample_event(&self, event: &str, probability: f64) -> bool {
        hash_to_unit_interval((self.behaviour.seed, self.stats.totals.calls, event)) < probability
    }
}

/// An accepted call. Its outcome is recorded on drop, because a client disconnect cancels the handler.
struct InFlightCall<'a> {
    gateway: &'a Gateway,
    request: &'a str,
    outcome: CallOutcome,
}

impl Drop for InFlightCall<'_> {
    fn drop(&mut self) {
        self.gateway.lock().stats.record_outcome(self.request, self.outcome);
    }
}
