//! Scenarios in which calls must wait (`Retry-After`, outages and unpublished data), and scenarios with invalid items,
//! which must not be classified as outages.

use itertools::iproduct;

use super::tests::{
    build_consumers, build_failing_item_server, build_failure, build_limited_server,
    build_outage_server, build_per_second_limits, build_success, run_at_30_per_second,
};
use super::*;

#[test]
fn retry_after_blocks_every_consumer_and_a_long_one_pauses_the_run() {
    let build_retry_after = |delay| Response {
        retry_after: Some(delay),
        ..build_failure(FailureKind::RateLimited, 0.002)
    };
    let outcome =
        run_at_30_per_second(10, 300, build_outage_server(3.0, 3.04, build_retry_after(10.0)));
    assert_eq!((outcome.count_calls_between(3.2, 13.0), outcome.success_times.len()), (0, 300));
    assert!(outcome.get_peak_usage(1.0, |_| 1) <= 30);

    let pause =
        run_at_30_per_second(10, 300, build_outage_server(3.0, 3.04, build_retry_after(3600.0)))
            .pause
            .unwrap()
            .to_string();
    assert!(pause.contains("no calls until 2027-01-02 13:00:04 UTC"), "{pause}");
}

#[test]
fn an_outage_admits_only_probes_fails_no_item_and_is_followed_by_full_throughput() {
    let failures = [FailureKind::Unreachable, FailureKind::Unavailable, FailureKind::ServerError]
        .map(|kind| build_failure(kind, 0.002));
    for (seed, failure) in
        iproduct!(0..2, failures.into_iter().chain([build_failure(FailureKind::ServerError, 3.0)]))
    {
        let outcome = run_at_30_per_second(seed, 900, build_outage_server(5.0, 65.0, failure));
        assert!(
            outcome.count_calls_between(12.0, 65.0) <= 30,
            "{}",
            outcome.count_calls_between(12.0, 65.0)
        );
        assert!(outcome.get_success_rate(71.0, 76.0) > 27.0, "{:?}", failure.failure_kind);
        assert_eq!(outcome.success_times.len(), 900);
    }
}

#[test]
fn an_outage_during_the_last_calls_is_detected_despite_later_responses_to_earlier_calls() {
    let outcome = run_at_30_per_second(17, 100, |mut call: Arrival| match call.time {
        3.0..200.0 => build_failure(FailureKind::Unavailable, 0.002),
        _ => build_success(&mut call, 1.5),
    });
    assert!(
        outcome.count_calls_between(20.0, 200.0) <= 100,
        "{}",
        outcome.count_calls_between(20.0, 200.0)
    );
    assert_eq!(outcome.success_times.len(), 100);
}

#[test]
fn an_outage_preserves_the_capacity_estimate() {
    let outcome = run_at_30_per_second(11, 800, |call: Arrival| match call.time {
        30.0..90.0 => build_failure(FailureKind::Unavailable, 0.002),
        _ => build_limited_server(5, 0.5, build_failure(FailureKind::Unavailable, 0.002))(call),
    });
    let success_rate = outcome.get_success_rate(93.0, 103.0);
    assert!(
        success_rate > 9.0
            && outcome.count_calls_between(93.0, 103.0) as f64 <= success_rate * 10.5,
        "{success_rate}"
    );
    assert_eq!(outcome.success_times.len(), 800);
}

#[test]
fn a_permanent_outage_pauses_the_run_and_fails_no_item() {
    for (item_count, kind) in [
        (1, FailureKind::Unreachable),
        (20, FailureKind::Unavailable),
        (20, FailureKind::RateLimited),
        (300, FailureKind::ServerError),
    ] {
        let outcome = run_at_30_per_second(
            12,
            item_count,
            build_outage_server(0.0, MAX_DURATION, build_failure(kind, 0.002)),
        );
        assert!(
            outcome.pause.unwrap().to_string().contains("is down (simulated failure); resume when")
        );
        assert!(
            (900.0..940.0).contains(&outcome.duration) && outcome.failed_items.is_empty(),
            "{kind:?}"
        );
    }
}

#[test]
fn an_invalid_item_exhausts_its_attempts_without_blocking_other_items() {
    for kind in [FailureKind::ServerError, FailureKind::Unavailable, FailureKind::NotReady] {
        let outcome =
            run_at_30_per_second(13, 100, build_failing_item_server(|item| item == 50, kind));
        assert_eq!(
            (&outcome.failed_items[..], outcome.calls.len()),
            (&[50][..], 99 + 6),
            "{kind:?}"
        );
        assert!(outcome.success_times[98] < 4.0 && outcome.duration < 20.0);
    }
}

#[test]
fn invalid_items_exhaust_their_attempts_without_any_valid_item() {
    for (item_count, kind, max_duration) in [
        (1, FailureKind::ServerError, 10.0),
        (3, FailureKind::ServerError, 20.0),
        (12, FailureKind::ServerError, 150.0),
        (1, FailureKind::Unavailable, 130.0),
    ] {
        let outcome =
            run_at_30_per_second(14, item_count, build_failing_item_server(|_| true, kind));
        assert!(
            outcome.failed_items.len() == item_count && outcome.duration < max_duration,
            "{item_count}: {}",
            outcome.duration
        );
    }
}

#[test]
fn many_invalid_items_are_not_classified_as_an_outage() {
    let outcome = run_at_30_per_second(
        15,
        300,
        build_failing_item_server(|item| item * 7 % 10 < 3, FailureKind::ServerError),
    );
    assert_eq!((outcome.failed_items.len(), outcome.success_times.len()), (90, 210));
    assert!(outcome.duration < 60.0, "{}", outcome.duration);
}

#[test]
fn missing_data_is_waited_for_with_few_calls_up_to_a_deadline() {
    for item_count in [1, 200] {
        let outcome = run_at_30_per_second(
            16,
            item_count,
            build_outage_server(0.0, 600.0, build_failure(FailureKind::NotReady, 0.1)),
        );
        assert!(
            outcome.success_times.len() == item_count
                && outcome.calls.len() < item_count + 45
                && outcome.duration < 640.0
        );
    }
    let outcome = run_at_30_per_second(
        16,
        1,
        build_outage_server(0.0, MAX_DURATION, build_failure(FailureKind::NotReady, 0.1)),
    );
    assert!(
        outcome.pause.unwrap().to_string().contains("[api_data_unpublished]")
            && outcome.duration > 2700.0
    );
}

#[test]
fn one_runs_missing_data_does_not_block_another_run() {
    let mut consumers = build_consumers(2, build_per_second_limits(30));
    consumers[1].run = "early";
    let outcome = Simulation::new(17, &consumers, 200, |mut call: Arrival| match call.item % 2 {
        1 if call.time < 60.0 => build_failure(FailureKind::NotReady, 0.1),
        _ => build_success(&mut call, 0.1),
    })
    .run();
    assert!(outcome.success_times[99] < 5.0 && outcome.success_times.len() == 200);
}
