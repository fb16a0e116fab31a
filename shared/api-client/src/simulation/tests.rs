//! Shared builders, and scenarios for the configured limits: rates, quotas and `max_concurrency`.

use super::*;
use crate::limiter::RateLimit;

fn build_rate_limits(rates: &[(u64, Seconds)]) -> Vec<RateLimit> {
    rates.iter().map(|&(count, period)| RateLimit { count, period }).collect()
}

pub(super) fn build_per_second_limits(count: u64) -> Limits {
    Limits { calls: build_rate_limits(&[(count, 1.0)]), ..Limits::default() }
}

pub(super) fn build_consumers(count: usize, limits: Limits) -> Vec<Consumer> {
    vec![Consumer { run: "run", limits, suspended_range: (0.0, 0.0) }; count]
}

/// Returns a success whose latency is within 20% of `latency`.
pub(super) fn build_success(call: &mut Arrival, latency: Seconds) -> Response {
    Response {
        latency: latency * call.rng.random_range(0.8..1.2),
        failure_kind: None,
        retry_after: None,
    }
}

pub(super) fn build_failure(kind: FailureKind, latency: Seconds) -> Response {
    Response { latency, failure_kind: Some(kind), retry_after: None }
}

pub(super) fn build_healthy_server(latency: Seconds) -> impl FnMut(Arrival) -> Response {
    move |mut call| build_success(&mut call, latency)
}

pub(super) fn build_limited_server(
    capacity: u32,
    latency: Seconds,
    overload_response: Response,
) -> impl FnMut(Arrival) -> Response {
    move |mut call| {
        if call.in_flight >= capacity {
            overload_response
        } else {
            build_success(&mut call, latency)
        }
    }
}

impl Outcome {
    pub(super) fn get_peak_usage(&self, period: Seconds, get_cost: fn(usize) -> u64) -> u64 {
        let sum_window = |first_index: usize| {
            let is_in_window =
                |call: &&(Seconds, usize)| call.0 <= self.calls[first_index].0 + period;
            self.calls[first_index..]
                .iter()
                .take_while(is_in_window)
                .map(|call| get_cost(call.1))
                .sum()
        };
        (0..self.calls.len()).map(sum_window).max().unwrap()
    }

    pub(super) fn count_calls_between(&self, start: Seconds, end: Seconds) -> usize {
        self.calls.iter().filter(|call| (start..end).contains(&call.0)).count()
    }

    pub(super) fn get_success_rate(&self, start: Seconds, end: Seconds) -> f64 {
        self.success_times.iter().filter(|time| (start..end).contains(time)).count() as f64
            / (end - start)
    }

    pub(super) fn get_throughput(&self) -> f64 {
        self.success_times.len() as f64 / self.duration
    }

    pub(super) fn get_failure_ratio(&self) -> f64 {
        1.0 - self.success_times.len() as f64 / self.calls.len() as f64
    }
}

/// Returns a server that responds with `failure` in `start..end`, and succeeds otherwise.
pub(super) fn build_outage_server(
    start: Seconds,
    end: Seconds,
    failure: Response,
) -> impl FnMut(Arrival) -> Response {
    move |mut call| {
        if (start..end).contains(&call.time) { failure } else { build_success(&mut call, 0.3) }
    }
}

pub(super) fn build_failing_item_server(
    is_invalid: fn(usize) -> bool,
    kind: FailureKind,
) -> impl FnMut(Arrival) -> Response {
    move |mut call| {
        if is_invalid(call.item) {
            build_failure(kind, 0.01)
        } else {
            build_success(&mut call, 0.1)
        }
    }
}

/// Runs three consumers at 30 calls per second, the weather API's documented rate.
pub(super) fn run_at_30_per_second(
    seed: u64,
    item_count: usize,
    server: impl FnMut(Arrival) -> Response,
) -> Outcome {
    Simulation::new(seed, &build_consumers(3, build_per_second_limits(30)), item_count, server)
        .run()
}

#[test]
fn the_forecast_job_runs_at_its_rate_from_the_start() {
    let outcome = run_at_30_per_second(0, 1628, build_healthy_server(1.5));
    assert_eq!(outcome.calls.len(), 1628);
    assert_eq!(
        outcome.count_calls_between(0.0, 0.5),
        3,
        "expected 3 calls in the cold start, which bounds the calls with an invalid key"
    );
    assert!(outcome.get_peak_usage(1.0, |_| 1) <= 30);
    assert!(outcome.duration < 55.7 * 1.07, "{}", outcome.duration);
}

#[test]
fn any_number_of_consumers_saturates_a_high_rate_limit_with_few_ledger_syncs() {
    for consumer_count in [1, 4, 8] {
        let outcome = Simulation::new(
            1,
            &build_consumers(consumer_count, build_per_second_limits(2000)),
            8000,
            build_healthy_server(0.02),
        )
        .run();
        assert!(outcome.calls.windows(2001).all(|calls| calls[2000].0 - calls[0].0 > 1.0));
        assert!(
            outcome.get_throughput() > 1800.0,
            "{consumer_count}: {}",
            outcome.get_throughput()
        );
        assert!(outcome.sync_count < 1000, "{consumer_count}: {}", outcome.sync_count);
    }
}

#[test]
fn a_stall_causes_no_burst() {
    for stall_duration in [0.04, 0.1, 0.7, 20.0] {
        let mut consumers = build_consumers(4, build_per_second_limits(30));
        consumers[..3]
            .iter_mut()
            .for_each(|consumer| consumer.suspended_range = (2.0, 2.0 + stall_duration));
        let outcome = Simulation::new(2, &consumers, 500, build_healthy_server(0.1)).run();
        assert_eq!(outcome.calls.len(), 500);
        assert!(outcome.get_peak_usage(1.0, |_| 1) <= 30, "{stall_duration}");
    }
}

#[test]
fn every_window_is_enforced_and_a_short_job_runs_at_the_shortest_windows_rate() {
    let limits = Limits {
        calls: build_rate_limits(&[(20, 1.0), (100, 60.0), (250, 600.0)]),
        ..Limits::default()
    };
    let outcome =
        Simulation::new(3, &build_consumers(2, limits), 300, build_healthy_server(0.1)).run();
    assert_eq!(outcome.count_calls_between(0.0, 6.0), 100);
    assert!(outcome.get_peak_usage(1.0, |_| 1) <= 20);
    assert_eq!(outcome.get_peak_usage(60.0, |_| 1), 100);
    assert_eq!(outcome.get_peak_usage(600.0, |_| 1), 250);
    assert!(outcome.success_times.len() == 300 && outcome.duration < 620.0, "{}", outcome.duration);
}

#[test]
fn a_rate_of_one_call_per_minute_uses_every_slot() {
    let limits = Limits { calls: build_rate_limits(&[(1, 60.0)]), ..Limits::default() };
    let outcome =
        Simulation::new(4, &build_consumers(3, limits), 6, build_healthy_server(0.1)).run();
    assert_eq!(
        (outcome.count_calls_between(0.0, 310.0), outcome.get_peak_usage(60.0, |_| 1)),
        (6, 1)
    );
}

#[test]
fn uneven_costs_stay_within_the_cost_rate() {
    let limits = Limits { costs: build_rate_limits(&[(1000, 10.0)]), ..Limits::default() };
    let cost = |item| (item * 7919 % 150) as u64;
    let outcome = Simulation {
        reserved_cost: cost,
        ..Simulation::new(5, &build_consumers(3, limits), 150, build_healthy_server(0.1))
    }
    .run();
    assert!(outcome.get_peak_usage(10.0, cost) <= 1000);
    assert!(
        (0..150).map(cost).sum::<u64>() as f64 / outcome.duration > 80.0,
        "{}",
        outcome.duration
    );
}

#[test]
fn the_stricter_job_sets_the_limits_while_it_is_active() {
    let strict_limits = Limits { max_concurrency: Some(4), ..build_per_second_limits(10) };
    let stopped_consumer =
        Consumer { run: "strict", limits: strict_limits, suspended_range: (10.0, MAX_DURATION) };
    let consumers =
        [vec![stopped_consumer], build_consumers(2, build_per_second_limits(100))].concat();
    let outcome = Simulation::new(6, &consumers, 1000, |mut call: Arrival| {
        assert!(call.time > 10.0 || call.in_flight < 4);
        build_success(&mut call, 0.3)
    })
    .run();
    assert!((80..=100).contains(&outcome.count_calls_between(0.0, 10.0)));
    assert!(outcome.count_calls_between(16.0, 17.0) > 90);
}

#[test]
fn the_quota_counts_retries_but_not_missed_slots_and_resets_daily() {
    let build_quota_limits = |per_day| Limits {
        quota: Some((per_day, chrono_tz::Asia::Seoul)),
        ..build_per_second_limits(10)
    };
    let mut stalled_consumers = build_consumers(3, build_quota_limits(100));
    stalled_consumers.iter_mut().for_each(|consumer| consumer.suspended_range = (2.0, 3.0));
    let mut first_simulation = Simulation::new(
        7,
        &stalled_consumers,
        150,
        build_failing_item_server(|item| item == 5, FailureKind::ServerError),
    );
    let outcome = first_simulation.run();
    assert_eq!(outcome.calls.len(), 100);
    assert!(
        outcome
            .pause
            .unwrap()
            .to_string()
            .ends_with("resets at 2027-01-03 00:00 Asia/Seoul [api_quota_exhausted]")
    );

    let (mut limiter_state, mut now) = (first_simulation.limiter_state, first_simulation.now);
    for (seed, delay, per_day, expected_call_count) in
        [(8, 0.0, 100, 0), (9, 0.0, 120, 20), (10, 3.0 * 3600.0, 100, 100)]
    {
        let rerun = Simulation::new(
            seed,
            &build_consumers(3, build_quota_limits(per_day)),
            150,
            build_healthy_server(0.1),
        );
        let mut rerun = Simulation { limiter_state, now: now + delay, ..rerun };
        assert_eq!(rerun.run().calls.len(), expected_call_count);
        (limiter_state, now) = (rerun.limiter_state, rerun.now);
    }
}

#[test]
fn permits_expire_for_a_dead_consumer_but_not_for_long_calls() {
    let mut consumers =
        build_consumers(3, Limits { max_concurrency: Some(2), ..build_per_second_limits(30) });
    let outcome = Simulation::new(8, &consumers, 10, build_healthy_server(20.0)).run();
    assert_eq!((outcome.success_times.len(), outcome.max_in_flight), (10, 2));

    consumers[0].suspended_range = (0.5, MAX_DURATION);
    let outcome = Simulation::new(8, &consumers, 30, build_healthy_server(1.0)).run();
    assert_eq!(
        (
            outcome.success_count_by_replica.get(&0),
            outcome.success_count_by_replica[&1] + outcome.success_count_by_replica[&2]
        ),
        (None, 20)
    );
}

#[test]
fn one_permit_rotates_among_all_consumers() {
    let limits = Limits { max_concurrency: Some(1), ..Limits::default() };
    let outcome =
        Simulation::new(9, &build_consumers(8, limits), 400, build_healthy_server(0.1)).run();
    let get_first_call_time = |id| outcome.calls.iter().find(|call| call.1 % 8 == id).unwrap().0;
    assert!((0..8).all(|id| get_first_call_time(id) < 4.0));
    assert!(
        outcome.max_in_flight == 1 && outcome.get_throughput() > 8.5,
        "{}",
        outcome.get_throughput()
    );
}
