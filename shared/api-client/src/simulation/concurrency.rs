//! Scenarios in which `limiter::concurrency` must find an API's capacity. Comments in that module refer to these tests
//! by name. In test names, noise means random errors that do not depend on the load.

use itertools::iproduct;

use super::tests::{
    build_consumers, build_failure, build_limited_server, build_per_second_limits, build_success,
    run_at_30_per_second,
};
use super::*;

const RATE_LIMITED_RESPONSE: Response =
    Response { latency: 0.002, failure_kind: Some(FailureKind::RateLimited), retry_after: None };

#[track_caller]
fn assert_duration_and_errors_within(
    outcome: &Outcome,
    max_duration: Seconds,
    max_error_count: usize,
) {
    let error_count = outcome.calls.len() - outcome.success_times.len();
    assert_eq!(outcome.pause, None);
    assert!(
        outcome.duration < max_duration && error_count <= max_error_count,
        "{} s, {error_count} errors",
        outcome.duration
    );
}

/// Rate-limits a call if `call_count` calls were served in the last `period`.
fn limit_rate(
    call: &mut Arrival,
    call_count: usize,
    period: Seconds,
    latency: Seconds,
) -> Response {
    match call.success_times.iter().nth_back(call_count - 1) {
        Some(time) if call.time - time < period => RATE_LIMITED_RESPONSE,
        _ => build_success(call, latency),
    }
}

#[test]
fn retry_after_delays_the_next_trial() {
    let rate_limited = Response { retry_after: Some(3.0), ..RATE_LIMITED_RESPONSE };
    assert_duration_and_errors_within(
        &run_at_30_per_second(1, 600, build_limited_server(9, 0.5, rate_limited)),
        55.0,
        8,
    );
}

#[test]
fn heavy_noise_does_not_keep_the_limit_at_one() {
    let outcome =
        run_at_30_per_second(1, 400, |mut call: Arrival| match call.rng.random::<f64>() {
            ..0.3 => build_failure(FailureKind::Unavailable, 0.002),
            _ => build_success(&mut call, 0.5),
        });
    assert_duration_and_errors_within(&outcome, 35.0, 200);
}

#[test]
fn ended_noise_does_not_hide_later_overload() {
    let outcome = run_at_30_per_second(1, 2500, |call: Arrival| {
        if call.time < 10.0 && call.rng.random::<f64>() < 0.1 {
            return build_failure(FailureKind::Unavailable, 0.002);
        }
        build_limited_server(if call.time < 50.0 { 99 } else { 13 }, 0.5, RATE_LIMITED_RESPONSE)(
            call,
        )
    });
    assert_duration_and_errors_within(&outcome, 110.0, 60);
}

#[test]
fn raised_capacity_is_found_in_growing_steps() {
    let outcome = run_at_30_per_second(1, 800, |call: Arrival| {
        build_limited_server(if call.time < 10.0 { 2 } else { 99 }, 1.0, RATE_LIMITED_RESPONSE)(
            call,
        )
    });
    assert_duration_and_errors_within(&outcome, 105.0, 10);
}

#[test]
fn low_rate_is_not_classified_as_noise() {
    let outcome =
        run_at_30_per_second(1, 100, |mut call: Arrival| limit_rate(&mut call, 2, 1.0, 0.02));
    assert_duration_and_errors_within(&outcome, 65.0, 40);
}

#[test]
fn high_rate_is_tested_for_a_second_before_each_raise() {
    let server = |mut call: Arrival| limit_rate(&mut call, 200, 1.0, 0.02);
    let outcome =
        Simulation::new(1, &build_consumers(3, build_per_second_limits(1000)), 4000, server).run();
    assert_duration_and_errors_within(&outcome, 28.0, 300);
}

#[test]
fn ended_throttling_is_followed_by_a_recovery() {
    let outcome = run_at_30_per_second(1, 200, |mut call: Arrival| match call.time {
        ..60.0 => limit_rate(&mut call, 1, 5.0, 0.1),
        _ => build_success(&mut call, 0.1),
    });
    assert_duration_and_errors_within(&outcome, 450.0, 60);
}

#[test]
fn crashing_server_is_not_overloaded_after_every_restart() {
    let mut restart_time = 0.0;
    let outcome = run_at_30_per_second(1, 600, |mut call: Arrival| {
        if call.in_flight >= 9 {
            restart_time = call.time + 3.0;
        }
        match call.time < restart_time {
            true => build_failure(FailureKind::Unavailable, 0.002),
            false => build_success(&mut call, 0.5),
        }
    });
    assert_duration_and_errors_within(&outcome, 190.0, 250);
}

#[test]
fn the_limiter_finds_the_capacity_for_any_failure_kind() {
    let apis = [(1, 0.05), (2, 0.1), (9, 0.3), (9, 0.33), (9, 0.6), (9, 1.5), (40, 1.5)];
    for (seed, ((capacity, latency), kind)) in
        (0..).zip(iproduct!(apis, [FailureKind::RateLimited, FailureKind::ServerError]))
    {
        let outcome = run_at_30_per_second(
            seed,
            1000,
            build_limited_server(capacity, latency, build_failure(kind, 0.002)),
        );
        let (utilization, failure_ratio) =
            (outcome.get_throughput() * latency / f64::from(capacity), outcome.get_failure_ratio());
        assert!(
            utilization > 0.85 && failure_ratio < 0.03,
            "{capacity} {latency} {kind:?}: {utilization} {failure_ratio}"
        );
        assert_eq!(outcome.success_times.len(), 1000);
    }
}

#[test]
fn the_limiter_finds_the_capacity_with_a_high_rate_limit_or_no_rate_limit() {
    for (seed, limits) in iproduct!(0..2, [build_per_second_limits(1000), Limits::default()]) {
        let server = build_limited_server(9, 0.02, build_failure(FailureKind::RateLimited, 0.001));
        let outcome = Simulation::new(seed, &build_consumers(3, limits), 3000, server).run();
        let (throughput, failure_ratio) = (outcome.get_throughput(), outcome.get_failure_ratio());
        assert!(throughput > 280.0 && failure_ratio < 0.03, "{throughput} {failure_ratio}");
    }
}

#[test]
fn timeouts_that_occupy_the_server_fail_no_item() {
    for (seed, latency) in iproduct!(0..2, [0.3, 1.5]) {
        let outcome = run_at_30_per_second(
            seed,
            1000,
            build_limited_server(
                9,
                latency,
                build_failure(FailureKind::ServerError, latency * 2.0),
            ),
        );
        assert_eq!(outcome.success_times.len(), 1000);
        assert!(
            outcome.get_throughput() * latency > 4.5,
            "{latency}: {}",
            outcome.get_throughput()
        );
    }
}

#[test]
fn the_limiter_follows_the_capacity_up_and_down() {
    for seed in 0..3 {
        let outcome = run_at_30_per_second(seed, 1400, |call: Arrival| {
            let capacity = if (30.0..90.0).contains(&call.time) { 18 } else { 9 };
            build_limited_server(capacity, 1.0, build_failure(FailureKind::RateLimited, 0.002))(
                call,
            )
        });
        assert!(
            outcome.get_success_rate(60.0, 90.0) > 18.0 * 0.85,
            "{}",
            outcome.get_success_rate(60.0, 90.0)
        );
        assert!(outcome.get_failure_ratio() < 0.03);
    }
}

#[test]
fn the_limiter_finds_a_real_rate_below_the_configured_one() {
    for (seed, latency) in iproduct!(0..2, [0.02, 0.1, 0.3, 1.5]) {
        let outcome = run_at_30_per_second(seed, 600, |mut call: Arrival| {
            match call.success_times.iter().nth_back(9) {
                Some(tenth_last) if call.time - tenth_last < 1.0 => {
                    build_failure(FailureKind::RateLimited, 0.002)
                }
                _ => build_success(&mut call, latency),
            }
        });
        let (throughput, failure_ratio) = (outcome.get_throughput(), outcome.get_failure_ratio());
        assert!(
            outcome.success_times.len() == 600 && throughput > 5.0 && failure_ratio < 0.08,
            "{latency}: {throughput} {failure_ratio}"
        );
    }
}

#[test]
fn random_errors_and_a_slow_tail_do_not_slow_the_limiter() {
    let faults = [FailureKind::Unavailable, FailureKind::ServerError, FailureKind::RateLimited];
    for (seed, (latency, kind)) in (0..).zip(iproduct!([0.02, 0.1, 0.6, 1.5], faults)) {
        let outcome =
            run_at_30_per_second(seed, 1628, |mut call: Arrival| match call.rng.random::<f64>() {
                ..0.05 => build_failure(kind, 0.002),
                0.98.. => build_success(&mut call, 13.0),
                _ => build_success(&mut call, latency),
            });
        assert_eq!(outcome.success_times.len(), 1628);
        let tail_start_time = outcome.success_times[1620];
        assert!(tail_start_time < 1620.0 / 30.0 * 1.25, "{latency} {kind:?}: {tail_start_time}");
    }
}
