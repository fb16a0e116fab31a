//! The local permit queue of one run and one API. A background task sends its reports to the shared limiter state in
//! the ledger, and receives grants.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use chunkline_core::error::{Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_core::metrics::ApiMetrics;
use chunkline_core::retry::retry_transient;
use chunkline_job::{Api, Cost};
use chunkline_ledger::{ApiUsage, Ledger};
use parking_lot::Mutex;
use reqwest::header::HeaderMap;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::TaskTracker;

use crate::attempts::Attempts;
use crate::budget::Balance;
use crate::limiter::{
    ApiHealth, Charge, CostEvidence, Event, FailureKind, LimiterState, Overrun, Seconds,
    to_unix_seconds,
};
use crate::queue::{Permit, PermitQueue};

/// The number of database clock samples to keep. At least one of them is expected to have no network delay.
const CLOCK_SAMPLE_COUNT: usize = 16;

struct Caller {
    sender: oneshot::Sender<Result<PermitGuard>>,
    max_charge: Charge,
}

pub struct LocalLimiter {
    pub api: Api,
    execution: StepExecutionId,
    ledger: Ledger,
    tasks: TaskTracker,
    state: Mutex<State>,
    /// Held while a usage change is being written to the ledger.
    usage_write_lock: tokio::sync::Mutex<()>,
    queue_changed: Notify,
    metrics: ApiMetrics,
}

struct State {
    queue: PermitQueue<Caller>,
    clock: Clock,
    /// Refunds, settled costs and cache hits that the ledger does not have yet.
    usage_change: ApiUsage,
    /// The cost statistics of responses that are not yet merged into the shared limiter state.
    cost_evidence: CostEvidence,
    /// The sum of the maximum costs of all live `PermitGuard`s.
    reserved_cost: Cost,
    /// Whether the sync task is running. It runs only while there are waiting calls, permits or events to report.
    is_syncing: bool,
    /// Whether a grant must survive a database crash. If it is lost, other members do not count its permits against
    /// `max_concurrency`, and its calls are missing from the usage although their refunds are applied.
    is_durable: bool,
}

/// A local estimate of the database clock. It may lag but never leads, so no call starts before its scheduled time.
struct Clock {
    origin: Instant,
    offsets: VecDeque<Seconds>,
}

impl Clock {
    fn record_sample(&mut self, database_time: Seconds) {
        self.offsets.truncate(CLOCK_SAMPLE_COUNT - 1);
        self.offsets.push_front(database_time - self.origin.elapsed().as_secs_f64());
    }

    fn now(&self) -> Seconds {
        self.origin.elapsed().as_secs_f64() + self.offsets.iter().copied().fold(0.0, f64::max)
    }

    fn duration_until(&self, time: Seconds) -> Duration {
        Duration::try_from_secs_f64(time - self.now()).unwrap_or_default()
    }
}

impl LocalLimiter {
    pub fn new(ledger: Ledger, tasks: TaskTracker, api: &Api, execution: &StepExecutionId) -> Self {
        let state = State {
            queue: PermitQueue::new(rand::random(), &api.name, &execution.run, api.into()),
            clock: Clock { origin: Instant::now(), offsets: VecDeque::new() },
            usage_change: ApiUsage::default(),
            cost_evidence: CostEvidence::default(),
            reserved_cost: Cost::default(),
            is_syncing: false,
            is_durable: api.needs_durable_usage() || api.max_concurrency.is_some(),
        };
        Self {
            api: api.clone(),
            execution: execution.clone(),
            usage_write_lock: Default::default(),
            ledger,
            tasks,
            state: Mutex::new(state),
            queue_changed: Notify::new(),
            metrics: ApiMetrics::new(&api.name),
        }
    }

    /// Waits for a permit, whose scheduled start time may be slightly in the future. After a call with `is_page` false,
    /// all later grants are committed durably.
    pub async fn acquire_permit(
        self: &Arc<Self>,
        max_charge: Charge,
        attempts: &Attempts,
        is_page: bool,
    ) -> Result<PermitGuard> {
        let (sender, receiver) = oneshot::channel();
        self.update_queue(|state| {
            state.is_durable |= !is_page;
            state.queue.enqueue(Caller { sender, max_charge }, max_charge.rate_cost, attempts)
        });
        receiver.await.unwrap_or(Err(Error::stopped()))
    }

    pub fn now(&self) -> Seconds {
        self.state.lock().clock.now()
    }

    pub fn get_blocked_reason(&self) -> Option<String> {
        self.state.lock().queue.blocked_reason().map(str::to_owned)
    }

    fn update_queue(self: &Arc<Self>, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let was_idle = !std::mem::replace(&mut state.is_syncing, true);
        drop(state);
        if was_idle {
            self.tasks.spawn(self.clone().run_sync_loop());
        }
        self.queue_changed.notify_one();
    }

    async fn run_sync_loop(self: Arc<Self>) {
        while let Some(delay) = self.get_sync_delay() {
            if !delay.is_zero() && timeout(delay, self.queue_changed.notified()).await.is_ok() {
                continue;
            }
            let operation = format!("sync the limiter state of the API {}", self.api.name);
            let dequeued_callers = retry_transient(&operation, || self.sync_with_ledger())
                .await
                .unwrap_or_else(|error| {
                    let State { queue, clock, .. } = &mut *self.state.lock();
                    queue.abort_calls(&error, clock.now())
                });
            for (Caller { sender, max_charge }, permit) in dequeued_callers {
                let permit_guard = permit.map(|permit| {
                    let state = &mut *self.state.lock();
                    state.reserved_cost = state.reserved_cost + max_charge.cost;
                    PermitGuard {
                        local_limiter: self.clone(),
                        permit,
                        end_event: Event::Unused,
                        max_charge,
                        actual_charge: max_charge,
                    }
                });
                // If the caller was cancelled, its guard is dropped, which releases the permit.
                sender.send(permit_guard).ok();
            }
        }
    }

    fn get_sync_delay(&self) -> Option<Duration> {
        let mut state = self.state.lock();
        let delay =
            state.queue.get_next_report_time().map(|due_time| state.clock.duration_until(due_time));
        state.is_syncing = delay.is_some();
        delay
    }

    /// Sends a report and applies the grant. Returns each dequeued caller with its permit or error.
    async fn sync_with_ledger(&self) -> Result<Vec<(Caller, Result<Permit>)>> {
        let _usage_write_guard = self.usage_write_lock.lock().await;
        let (mut report, max_costs, pending_usage, new_evidence, reserved_cost) = {
            let State { queue, usage_change, cost_evidence, reserved_cost, .. } =
                &mut *self.state.lock();
            let report = queue.build_report(|caller| !caller.sender.is_closed());
            let callers = queue.list_waiting_callers().take(report.requested_costs.len());
            let max_costs: Vec<_> = callers.map(|caller| caller.max_charge.cost).collect();
            (
                report,
                max_costs,
                std::mem::take(usage_change),
                std::mem::take(cost_evidence),
                *reserved_cost,
            )
        };
        let is_durable = self.state.lock().is_durable;
        let StepExecutionId { run, step, .. } = &self.execution;
        let update = self.ledger.update_limiter_state(
            &self.api.name,
            run,
            is_durable,
            |stored_state, usage, now| {
                let now = to_unix_seconds(now);
                self.state.lock().clock.record_sample(now);
                let stored_state =
                    stored_state.map(|state| LimiterState::decode(&self.api.name, state));
                let mut limiter_state = stored_state.transpose()?.unwrap_or_default();

                *usage.entry(*step).or_default() += pending_usage;
                let mut evidence = limiter_state.get_cost_evidence(&self.execution);
                evidence += new_evidence;
                let in_flight = limiter_state.sum_in_flight(&report, reserved_cost);
                let balance = Balance::new(&self.api, usage, evidence, in_flight);
                let admitted_count = balance.count_admitted_calls(&max_costs);
                report.requested_costs.truncate(admitted_count);
                let mut grant = limiter_state.grant_permits(&report, now);
                grant.is_saturated |= admitted_count < max_costs.len();
                if admitted_count == 0 && !max_costs.is_empty() {
                    grant.pause = balance.get_termination_error().or(grant.pause);
                }
                let granted_costs = &max_costs[..grant.slots.len()];
                let cost = granted_costs.iter().fold(Cost::default(), |sum, cost| sum + *cost);
                limiter_state.store_costs(&report, &self.execution, evidence, reserved_cost + cost);
                *usage.entry(*step).or_default() +=
                    ApiUsage { calls: granted_costs.len() as i64, cost, cache_hits: 0 };
                self.metrics.set_limits(
                    limiter_state.get_rate_limit(),
                    limiter_state.get_concurrency_limit().map(f64::from),
                );
                Ok((rmp_serde::to_vec_named(&limiter_state).map_err(Error::fatal)?, (grant, now)))
            },
        );
        let result = update.await;
        let State { queue, clock, usage_change, cost_evidence, .. } = &mut *self.state.lock();
        match result {
            Ok((grant, granted_at)) => Ok(queue.apply_grant(grant, granted_at, clock.now())),
            Err(error) => {
                queue.restore_events(report);
                *usage_change += drop_refunds(pending_usage);
                *cost_evidence += new_evidence;
                Err(error)
            }
        }
    }

    /// Writes `cache_hits` and the final cost of each finished call to the ledger, and waits for the write.
    pub async fn flush_usage(&self, cache_hits: i64) -> Result<()> {
        // Added before `usage_write_lock` is locked, so that chunks that wait for the lock together share one write.
        self.state.lock().usage_change.cache_hits += cache_hits;
        let _usage_write_guard = self.usage_write_lock.lock().await;
        let mut change = std::mem::take(&mut self.state.lock().usage_change);
        if change == ApiUsage::default() {
            return Ok(());
        }
        let StepExecutionId { run, step, .. } = &self.execution;
        let write = || {
            let retried_change = drop_refunds(change);
            let change = std::mem::replace(&mut change, retried_change);
            self.ledger.update_limiter_state(
                &self.api.name,
                run,
                true,
                move |stored_state, usage, _| {
                    *usage.entry(*step).or_default() += change;
                    let state = stored_state.map_or_else(
                        || rmp_serde::to_vec_named(&LimiterState::default()),
                        |state| Ok(state.to_vec()),
                    );
                    Ok((state.map_err(Error::fatal)?, ()))
                },
            )
        };
        retry_transient("record the usage of an API", write).await
    }
}

/// Removes the refunds from `change` before a retry. The failed write may have committed, and a refund that is applied
/// twice could let the run exceed its budget.
fn drop_refunds(change: ApiUsage) -> ApiUsage {
    ApiUsage { calls: 0, cost: change.cost.max(Cost::default()), ..change }
}

/// An RAII guard for a permit. Dropping it reports `end_event` and releases the permit.
pub struct PermitGuard {
    local_limiter: Arc<LocalLimiter>,
    permit: Permit,
    end_event: Event,
    max_charge: Charge,
    /// What the call is charged if it is sent. It stays at `max_charge` unless a response reports otherwise, since the
    /// API may charge for a call whose response is lost.
    pub actual_charge: Charge,
}

impl PermitGuard {
    pub fn health(&self) -> &ApiHealth {
        &self.permit.health
    }

    pub async fn wait_for_slot(&self) {
        let delay = self.local_limiter.state.lock().clock.duration_until(self.permit.slot);
        if !delay.is_zero() {
            sleep(delay).await;
        }
    }

    /// Returns the current time if the call may start, or `None` if the permit has expired or was revoked.
    pub fn start_call(&mut self) -> Option<Seconds> {
        let State { queue, clock, .. } = &mut *self.local_limiter.state.lock();
        let now = clock.now();
        queue.start_call(&self.permit, now).then(|| {
            self.end_event = Event::Abandoned;
            self.local_limiter.metrics.record_call_start();
            now
        })
    }

    /// Reports the rate-limit `headers` of the response to the call that started at `sent_at`.
    pub fn observe_headers(&self, headers: &HeaderMap, sent_at: Seconds) {
        let State { queue, clock, .. } = &mut *self.local_limiter.state.lock();
        queue.observe_headers(headers, sent_at, clock.now());
    }

    /// Returns the maximum and actual cost if the API has a `budget.cost` and the actual cost exceeds the maximum.
    pub fn find_overrun(&self) -> Option<Overrun> {
        let (max_cost, actual_cost) = (self.max_charge.cost, self.actual_charge.cost);
        (self.local_limiter.api.budget.cost.is_some() && actual_cost > max_cost)
            .then_some(Overrun { max_cost, actual_cost })
    }

    pub fn release(mut self, event: Event) {
        self.end_event = event;
    }
}

impl Drop for PermitGuard {
    fn drop(&mut self) {
        let event = std::mem::replace(&mut self.end_event, Event::Abandoned);
        event.record_metrics(&self.local_limiter.metrics);
        let (calls, Charge { cost, rate_cost }) = match &event {
            Event::Unused => (-1, Charge::default()),
            Event::Failed(failure) if failure.kind == FailureKind::Unreachable => {
                (0, Charge::default())
            }
            _ => (0, self.actual_charge),
        };
        let (is_response, is_free) =
            (matches!(event, Event::Responded { .. }), cost == Cost::default());
        let evidence = CostEvidence {
            paid_count: (is_response && !is_free).into(),
            free_count: (is_response && is_free).into(),
            overrun: self.find_overrun(),
        };
        self.local_limiter.update_queue(|state| {
            state.usage_change +=
                ApiUsage { calls, cache_hits: 0, cost: cost - self.max_charge.cost };
            state.reserved_cost = state.reserved_cost - self.max_charge.cost;
            state.cost_evidence += evidence;
            state.queue.settle_cost(&self.permit, self.max_charge.rate_cost, rate_cost);
            state.queue.release_permit(&self.permit, event);
        });
    }
}
