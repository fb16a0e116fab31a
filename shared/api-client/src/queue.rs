//! The client side of the limiter protocol: the waiting calls and unreported events of one member (one consumer's work
//! on one run). Like `LimiterState`, the queue reads no clock and does no I/O.

use chunkline_core::error::Error;
use reqwest::header::HeaderMap;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::attempts::Attempts;
use crate::limiter::{
    ApiHealth, Event, FailureKind, Grant, HEARTBEAT_INTERVAL, Limits, MEMBER_TTL, POLL_INTERVAL,
    Report, Seconds, Settlement,
};
use crate::rate_headers;

/// The maximum number of permits for one member: each call in flight uses a socket, and a process is commonly limited
/// to 1,024 file descriptors.
const MAX_PERMITS: u32 = 800;

/// `T` is the handle through which a waiting call receives its permit.
pub struct PermitQueue<T> {
    member: u64,
    api: String,
    run: String,
    limits: Limits,
    waiting_calls: Vec<WaitingCall<T>>,
    events: Vec<Event>,
    permit_count: u32,
    is_probing: bool,
    /// The latest grant, without its slots.
    grant: Grant,
    granted_at: Seconds,
    grant_latency: Seconds,
    revoked_before: Seconds,
    /// Whether the next report is due immediately.
    is_report_urgent: bool,
    sample_count: u64,
}

struct WaitingCall<T> {
    caller: T,
    cost: u64,
    is_untried: bool,
    /// The send time of the latest attempt if its failure may have been caused by the item, and `None` otherwise.
    suspect_since: Option<Seconds>,
    /// Whether the latest failure was a 401 or 403. The call then requests no permit until the limiter attributes that
    /// denial to the item.
    is_denied: bool,
    is_sample: bool,
}

/// Permission for one call to start between `slot` and `expiry`.
#[derive(Debug, Clone, Copy)]
pub struct Permit {
    pub slot: Seconds,
    pub health: ApiHealth,
    expiry: Seconds,
    granted_at: Seconds,
}

impl<T> PermitQueue<T> {
    pub fn new(member: u64, api: &str, run: &str, limits: Limits) -> Self {
        Self {
            member,
            api: api.to_owned(),
            run: run.to_owned(),
            limits,
            waiting_calls: Vec::new(),
            events: Vec::new(),
            permit_count: 0,
            is_probing: false,
            grant: Grant::default(),
            granted_at: 0.0,
            grant_latency: 0.0,
            revoked_before: 0.0,
            is_report_urgent: false,
            sample_count: 0,
        }
    }

    pub fn enqueue(&mut self, caller: T, cost: u64, attempts: &Attempts) {
        self.is_report_urgent |= self.waiting_calls.is_empty();
        let suspect_failure = (attempts.pending_failure())
            .filter(|failure| failure.kind != FailureKind::RateLimited || failure.repeat_count > 0);
        let suspect_since = suspect_failure.map(|failure| failure.sent_at);
        self.waiting_calls.push(WaitingCall {
            caller,
            cost,
            is_untried: !attempts.has_failures(),
            suspect_since,
            is_denied: suspect_failure.is_some_and(|failure| failure.kind == FailureKind::Denied),
            is_sample: false,
        });
    }

    /// Returns whether the call of `permit` may start at `now`. If so, the caller must report how the call ends; if
    /// not, it must release the permit with `Event::Unused`.
    pub fn start_call(&mut self, permit: &Permit, now: Seconds) -> bool {
        let is_valid = now <= permit.expiry
            && permit.granted_at >= self.revoked_before
            && permit.slot >= self.grant.blocked_until;
        if is_valid {
            self.events.push(Event::Sent);
        }
        is_valid
    }

    /// Records the limits in the response `headers` of a call that started at `sent_at` and has not ended yet.
    pub fn observe_headers(&mut self, headers: &HeaderMap, sent_at: Seconds, now: Seconds) {
        let readings = rate_headers::parse_readings(headers, sent_at, now);
        self.events.extend(readings.into_iter().map(Event::Observed));
    }

    /// Reports that the call of `permit` counts as `actual_cost` against `cost_rate`, replacing `reserved_cost`.
    pub fn settle_cost(&mut self, permit: &Permit, reserved_cost: u64, actual_cost: u64) {
        if !self.limits.costs.is_empty() {
            let settlement = Settlement { slot: permit.slot, reserved_cost, actual_cost };
            self.events.push(Event::Settled(settlement));
        }
    }

    pub fn release_permit(&mut self, permit: &Permit, event: Event) {
        self.permit_count -= 1;
        self.is_probing &= !permit.health.is_probing;
        self.is_report_urgent |= self.grant.is_saturated || matches!(event, Event::Failed(_));
        if matches!(&event, Event::Failed(failure) if failure.retry_after.is_some()) {
            self.revoked_before = self.granted_at.next_up();
        }
        self.events.push(event);
    }

    /// Returns when the next report is due, or `None` if there are no waiting calls, events or permits.
    pub fn get_next_report_time(&self) -> Option<Seconds> {
        let due_times = [
            (self.is_report_urgent, 0.0),
            (!self.waiting_calls.is_empty(), self.grant.next_poll_at),
            (!self.events.is_empty(), self.granted_at + POLL_INTERVAL),
            (self.permit_count > 0, self.granted_at + HEARTBEAT_INTERVAL),
        ];
        due_times.into_iter().filter_map(|(applies, time)| applies.then_some(time)).reduce(f64::min)
    }

    /// Builds the next report. The caller must then call [`Self::apply_grant`] or [`Self::restore_events`].
    pub fn build_report(&mut self, is_waiting: impl Fn(&T) -> bool) -> Report {
        self.waiting_calls.retain(|waiting_call| is_waiting(&waiting_call.caller));
        let ApiHealth {
            is_probing,
            last_responded_call_at,
            denials_attributed_until,
            is_sampling,
            ..
        } = self.grant.health;
        if is_sampling {
            self.choose_sample();
        }
        let is_deferred = |waiting_call: &WaitingCall<T>| {
            waiting_call.is_denied && waiting_call.suspect_since >= Some(denials_attributed_until)
        };
        // Retries go first, except that an untried call is the better probe of an API that may be down.
        let get_priority = |waiting_call: &WaitingCall<T>| match waiting_call.suspect_since {
            _ if waiting_call.is_sample => -1,
            _ if is_deferred(waiting_call) => 3,
            _ if waiting_call.is_untried => 1,
            Some(sent_at) if sent_at >= last_responded_call_at => 2,
            _ if is_probing => 2,
            _ => 0,
        };
        if self
            .waiting_calls
            .iter()
            .any(|waiting_call| waiting_call.is_sample || !waiting_call.is_untried)
        {
            self.waiting_calls.sort_by_key(get_priority);
        }
        self.is_report_urgent = false;
        let requested_calls =
            self.waiting_calls.iter().take(MAX_PERMITS.saturating_sub(self.permit_count) as usize);
        let requested_calls = requested_calls.take_while(|waiting_call| !is_deferred(waiting_call));
        Report {
            member: self.member,
            api: self.api.clone(),
            run: self.run.clone(),
            limits: self.limits.clone(),
            events: std::mem::take(&mut self.events),
            permit_count: self.permit_count,
            is_probing: self.is_probing,
            requested_costs: requested_calls.map(|waiting_call| waiting_call.cost).collect(),
            has_untried: self.waiting_calls.iter().any(|waiting_call| waiting_call.is_untried),
            has_sample: self
                .waiting_calls
                .first()
                .is_some_and(|waiting_call| waiting_call.is_sample),
            grant_latency: self.grant_latency,
        }
    }

    /// Returns the waiting callers in the order of the latest report.
    pub fn list_waiting_callers(&self) -> impl Iterator<Item = &T> {
        self.waiting_calls.iter().map(|waiting_call| &waiting_call.caller)
    }

    /// Marks one untried call as the sample, unless one is marked already. The first sample is the last call in the
    /// queue, which is farthest from the denied calls; later samples are pseudorandom.
    fn choose_sample(&mut self) {
        let mut untried_calls: Vec<_> =
            self.waiting_calls.iter_mut().filter(|call| call.is_untried).collect();
        if untried_calls.is_empty() || untried_calls.iter().any(|call| call.is_sample) {
            return;
        }
        let index = match self.sample_count {
            0 => untried_calls.len() - 1,
            count => {
                xxh3_64_with_seed(&count.to_le_bytes(), self.member) as usize % untried_calls.len()
            }
        };
        untried_calls[index].is_sample = true;
        self.sample_count += 1;
    }

    /// Requeues the events of a `report` that may not have reached the ledger. Refunds are dropped, since they must not
    /// be applied twice.
    pub fn restore_events(&mut self, report: Report) {
        let restored_events = report.events.into_iter().filter(|event| match event {
            Event::Unused => false,
            Event::Settled(settlement) => settlement.actual_cost > settlement.reserved_cost,
            _ => true,
        });
        self.events.splice(..0, restored_events);
    }

    /// Distributes the permits of `grant`, which was made at `granted_at` and is received at `now`.
    pub fn apply_grant(
        &mut self,
        mut grant: Grant,
        granted_at: Seconds,
        now: Seconds,
    ) -> Vec<(T, Result<Permit, Error>)> {
        // A moving average, since one slow commit does not predict the next.
        self.grant_latency += ((now - granted_at).min(MEMBER_TTL) - self.grant_latency) / 4.0;
        self.granted_at = granted_at;
        self.revoked_before =
            self.revoked_before.max(grant.health.last_overload_at).min(granted_at);
        let slots = std::mem::take(&mut grant.slots);
        self.permit_count += slots.len() as u32;
        self.is_probing |= grant.health.is_probing && !slots.is_empty();
        let Grant { health, tolerance, .. } = grant;
        let pause = grant.pause.take();
        self.grant = grant;
        if !health.is_sampling {
            self.sample_count = 0;
        }

        if let Some(pause) = pause {
            return self.fail_waiting_calls(&pause);
        }
        let granted_calls = self.waiting_calls.drain(..slots.len()).zip(slots);
        let build_permit = |slot| Permit { slot, health, expiry: slot + tolerance, granted_at };
        granted_calls
            .map(|(waiting_call, slot)| (waiting_call.caller, Ok(build_permit(slot))))
            .collect()
    }

    /// Fails every waiting call with `error`, which is not transient, and discards the unreported events.
    pub fn abort_calls(&mut self, error: &Error, now: Seconds) -> Vec<(T, Result<Permit, Error>)> {
        self.events.clear();
        self.granted_at = now;
        self.fail_waiting_calls(error)
    }

    fn fail_waiting_calls(&mut self, error: &Error) -> Vec<(T, Result<Permit, Error>)> {
        self.waiting_calls
            .drain(..)
            .map(|waiting_call| (waiting_call.caller, Err(error.clone())))
            .collect()
    }

    pub fn blocked_reason(&self) -> Option<&str> {
        self.grant.blocked_reason.as_deref()
    }
}
