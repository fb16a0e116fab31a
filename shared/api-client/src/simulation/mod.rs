//! A discrete-event simulation of consumers, a ledger and a server, with the real `LimiterState`, `PermitQueue` and
//! `Attempts`.

mod concurrency;
mod cost_rate;
mod denials;
mod header_limits;
mod outages;
mod tests;
mod timeouts;

use std::collections::BTreeMap;

use chunkline_core::error::Error;
use chunkline_job::Api;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use reqwest::header::HeaderMap;

use crate::attempts::Attempts;
use crate::limiter::{Event, FailureKind, Grant, LimiterState, Limits, Seconds};
use crate::queue::{Permit, PermitQueue};

/// Noon UTC on a day in 2027.
const START_TIME: Seconds = 1_798_891_200.0;

/// The maximum simulated time of a test.
const MAX_DURATION: Seconds = 4.0 * 3600.0;

/// The number of items that a consumer processes concurrently.
const PREFETCH: usize = 300;

/// A call that arrives at the simulated server.
struct Arrival<'a> {
    /// Seconds since the start of the simulation.
    time: Seconds,
    item: usize,
    in_flight: u32,
    /// The arrival time of each earlier call that succeeded.
    success_times: &'a [Seconds],
    rng: &'a mut StdRng,
    /// The response headers, which the server sets.
    headers: &'a mut HeaderMap,
}

/// The server's latency, and its failure if there is one.
#[derive(Clone, Copy)]
struct Response {
    latency: Seconds,
    failure_kind: Option<FailureKind>,
    retry_after: Option<Seconds>,
}

#[derive(Clone)]
struct Consumer {
    run: &'static str,
    limits: Limits,
    /// The time range in which the consumer is suspended.
    suspended_range: (Seconds, Seconds),
}

#[derive(Default)]
struct Outcome {
    /// The arrival time and the item index of each call.
    calls: Vec<(Seconds, usize)>,
    success_times: Vec<Seconds>,
    success_count_by_replica: BTreeMap<usize, usize>,
    max_in_flight: u32,
    failed_items: Vec<usize>,
    pause: Option<Error>,
    /// The time and the text of the first blocked reason in a grant.
    first_blocked_reason: Option<(Seconds, String)>,
    sync_count: usize,
    duration: Seconds,
}

enum SimulationEvent {
    Wake,
    Granted(Box<Grant>, Seconds),
    Enqueue(usize),
    Slot(usize, Permit),
    Returned(usize, Permit, Seconds, Response, HeaderMap),
}

struct Replica {
    queue: PermitQueue<usize>,
    suspended_range: (Seconds, Seconds),
    is_syncing: bool,
    wake_at: Seconds,
}

struct Simulation<S> {
    server: S,
    api: Api,
    /// The cost that an item's call reserves.
    reserved_cost: fn(usize) -> u64,
    /// The cost that the response reports, if it reports one.
    actual_cost: Option<fn(usize) -> u64>,
    rng: StdRng,
    now: Seconds,
    event_queue: BTreeMap<(u64, u64), (usize, SimulationEvent)>,
    scheduled_count: u64,
    limiter_state: LimiterState,
    /// The time until which the API's limiter state row in the ledger is locked.
    locked_until: Seconds,
    replicas: Vec<Replica>,
    item_attempts: Vec<Attempts>,
    started_count: usize,
    in_flight: u32,
    outcome: Outcome,
}

impl<S: FnMut(Arrival) -> Response> Simulation<S> {
    fn new(seed: u64, consumers: &[Consumer], item_count: usize, server: S) -> Self {
        let build_replica = |(replica_index, consumer): (u64, &Consumer)| Replica {
            queue: PermitQueue::new(
                seed * 100 + replica_index,
                "api",
                consumer.run,
                consumer.limits.clone(),
            ),
            suspended_range: consumer.suspended_range,
            is_syncing: false,
            wake_at: 0.0,
        };
        Self {
            server,
            api: toml::from_str("base_url = 'http://localhost'").unwrap(),
            reserved_cost: |_| 1,
            actual_cost: None,
            rng: StdRng::seed_from_u64(seed),
            now: START_TIME,
            event_queue: BTreeMap::new(),
            scheduled_count: 0,
            limiter_state: LimiterState::default(),
            locked_until: 0.0,
            replicas: (0..).zip(consumers).map(build_replica).collect(),
            item_attempts: (0..item_count).map(|_| Attempts::default()).collect(),
            started_count: 0,
            in_flight: 0,
            outcome: Outcome::default(),
        }
    }

    /// Runs until every item is done or failed, or the run pauses.
    fn run(&mut self) -> Outcome {
        let replica_count = self.replicas.len();
        (0..PREFETCH * replica_count).for_each(|index| self.start_next_item(index % replica_count));
        while let Some(((time, _), (replica_index, event))) = self.event_queue.pop_first() {
            self.now = f64::from_bits(time);
            let (suspended_at, resumed_at) = self.replicas[replica_index].suspended_range;
            if self.now > START_TIME + MAX_DURATION || self.outcome.pause.is_some() {
                break;
            } else if (suspended_at..resumed_at).contains(&(self.now - START_TIME)) {
                self.schedule_event(START_TIME + resumed_at + 1e-3, replica_index, event);
            } else {
                self.handle_event(replica_index, event);
                self.sync_if_due(replica_index);
            }
        }
        std::mem::take(&mut self.outcome)
    }

    fn schedule_event(&mut self, time: Seconds, replica_index: usize, event: SimulationEvent) {
        self.scheduled_count += 1;
        self.event_queue
            .insert((time.max(self.now).to_bits(), self.scheduled_count), (replica_index, event));
    }

    fn start_next_item(&mut self, replica_index: usize) {
        self.outcome.duration = self.now - START_TIME;
        if self.started_count < self.item_attempts.len() {
            self.schedule_event(
                self.now,
                replica_index,
                SimulationEvent::Enqueue(self.started_count),
            );
            self.started_count += 1;
        }
    }

    fn sync_if_due(&mut self, replica_index: usize) {
        let replica = &mut self.replicas[replica_index];
        let Some(due_time) = replica.queue.get_next_report_time().filter(|_| !replica.is_syncing)
        else {
            return;
        };
        if due_time > self.now {
            if std::mem::replace(&mut replica.wake_at, due_time) != due_time {
                self.schedule_event(due_time, replica_index, SimulationEvent::Wake);
            }
            return;
        }
        replica.is_syncing = true;
        let granted_at = self.locked_until.max(self.now + 0.0005);
        self.locked_until = granted_at + self.rng.random_range(0.001..0.003);
        self.outcome.sync_count += 1;
        let grant =
            self.limiter_state.grant_permits(&replica.queue.build_report(|_| true), granted_at);
        self.schedule_event(
            self.locked_until,
            replica_index,
            SimulationEvent::Granted(Box::new(grant), granted_at),
        );
    }

    fn handle_event(&mut self, replica_index: usize, event: SimulationEvent) {
        let (replica, now) = (&mut self.replicas[replica_index], self.now);
        match event {
            SimulationEvent::Wake => {}
            SimulationEvent::Enqueue(item) => {
                replica.queue.enqueue(item, (self.reserved_cost)(item), &self.item_attempts[item])
            }
            SimulationEvent::Granted(grant, granted_at) => {
                replica.is_syncing = false;
                if let Some(reason) = &grant.blocked_reason {
                    self.outcome
                        .first_blocked_reason
                        .get_or_insert_with(|| (now - START_TIME, reason.clone()));
                }
                for (item, permit) in replica.queue.apply_grant(*grant, granted_at, now) {
                    match permit {
                        Ok(permit) => self.handle_permit(replica_index, item, permit),
                        Err(pause) => {
                            (self.outcome.pause, self.outcome.duration) =
                                (Some(pause), now - START_TIME)
                        }
                    }
                }
            }
            SimulationEvent::Slot(item, permit) if replica.queue.start_call(&permit, now) => {
                self.send_call(replica_index, item, permit)
            }
            SimulationEvent::Slot(item, permit) => {
                replica.queue.settle_cost(&permit, (self.reserved_cost)(item), 0);
                replica.queue.release_permit(&permit, Event::Unused);
                self.handle_event(replica_index, SimulationEvent::Enqueue(item));
            }
            SimulationEvent::Returned(item, permit, sent_at, response, headers) => {
                let Response { latency, failure_kind, retry_after } = response;
                replica.queue.observe_headers(&headers, sent_at, now);
                if let Some(get_actual_cost) = self.actual_cost {
                    let actual_cost = failure_kind.map_or(get_actual_cost(item), |_| 0);
                    replica.queue.settle_cost(&permit, (self.reserved_cost)(item), actual_cost);
                }
                self.in_flight -= 1;
                let Some(failure_kind) = failure_kind else {
                    replica.queue.release_permit(
                        &permit,
                        Event::Responded { sent_at, latency, has_data: true },
                    );
                    *self.outcome.success_count_by_replica.entry(replica_index).or_default() += 1;
                    return self.start_next_item(replica_index);
                };
                let attempts = &mut self.item_attempts[item];
                replica.queue.release_permit(
                    &permit,
                    attempts.record_failure(
                        failure_kind,
                        "simulated failure".into(),
                        sent_at,
                        retry_after,
                    ),
                );
                let backoff =
                    attempts.compute_backoff(self.api.attempts.0) * self.rng.random_range(0.5..1.0);
                self.schedule_event(now + backoff, replica_index, SimulationEvent::Enqueue(item));
            }
        }
    }

    fn handle_permit(&mut self, replica_index: usize, item: usize, permit: Permit) {
        if self.item_attempts[item].charge_retry_budget(&permit.health, &self.api).is_err() {
            self.replicas[replica_index].queue.release_permit(&permit, Event::Unused);
            self.outcome.failed_items.push(item);
            return self.start_next_item(replica_index);
        }
        let start_delay = self.rng.random_range(0.0..0.002);
        self.schedule_event(
            permit.slot + start_delay,
            replica_index,
            SimulationEvent::Slot(item, permit),
        );
    }

    fn send_call(&mut self, replica_index: usize, item: usize, permit: Permit) {
        let (time, Outcome { calls, success_times: served, max_in_flight, .. }) =
            (self.now - START_TIME, &mut self.outcome);
        let in_flight = self.in_flight;
        let (rng, mut headers) = (&mut self.rng, HeaderMap::new());
        let response = (self.server)(Arrival {
            time,
            item,
            in_flight,
            success_times: served,
            rng,
            headers: &mut headers,
        });
        calls.push((time, item));
        served.extend(response.failure_kind.is_none().then_some(time));
        self.in_flight += 1;
        *max_in_flight = self.in_flight.max(*max_in_flight);
        self.schedule_event(
            self.now + response.latency,
            replica_index,
            SimulationEvent::Returned(item, permit, self.now, response, headers),
        );
    }
}
