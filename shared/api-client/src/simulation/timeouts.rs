//! Scenarios in which calls time out after the default 30 s.

use chunkline_core::error::Class;

use super::tests::{
    build_consumers, build_failure, build_outage_server, build_per_second_limits, build_success,
    run_at_30_per_second,
};
use super::*;

const TIMEOUT: Seconds = 30.0;

#[test]
fn an_api_that_is_always_too_slow_is_reported_immediately_and_pauses_the_run() {
    for (limits, item_count, expected_call_count) in [
        (Limits::default(), 1, 1 + 3),
        (Limits::default(), 5, 5 + 3),
        (Limits::default(), 1000, 8 + 3),
        (build_per_second_limits(30), 1000, 64 + 3),
    ] {
        let server =
            build_outage_server(0.0, MAX_DURATION, build_failure(FailureKind::TimedOut, TIMEOUT));
        let outcome = Simulation::new(1, &build_consumers(3, limits), item_count, server).run();
        assert_eq!((outcome.calls.len(), outcome.failed_items.len()), (expected_call_count, 0));
        let (time, reason) = outcome.first_blocked_reason.unwrap();
        assert!(
            time < TIMEOUT + 1.0 && reason.contains("timed out (simulated failure)"),
            "{time}: {reason}"
        );
        let pause = outcome.pause.unwrap();
        assert!(
            pause.class() == Class::Exhausted
                && pause.to_string().contains("[api_calls_timed_out]")
        );
        assert!(outcome.duration < 140.0, "{}", outcome.duration);
    }
}

#[test]
fn a_temporary_hang_fails_no_item() {
    for (start, end) in [(0.0, 60.0), (5.0, 20.0), (5.0, 300.0)] {
        let outcome = run_at_30_per_second(
            2,
            2000,
            build_outage_server(start, end, build_failure(FailureKind::TimedOut, TIMEOUT)),
        );
        assert_eq!((outcome.success_times.len(), outcome.pause), (2000, None), "{start}..{end}");
    }
}

#[test]
fn a_permanent_hang_pauses_the_run_after_ten_probes() {
    let outcome = run_at_30_per_second(
        3,
        2000,
        build_outage_server(5.0, MAX_DURATION, build_failure(FailureKind::TimedOut, TIMEOUT)),
    );
    assert_eq!(
        (
            outcome.count_calls_between(70.0 + TIMEOUT, MAX_DURATION) <= 10,
            outcome.failed_items.len()
        ),
        (true, 0)
    );
    assert!(outcome.pause.unwrap().to_string().contains("[api_calls_timed_out]"));
}

#[test]
fn one_slow_item_is_reported_and_is_the_only_item_that_fails() {
    let outcome = run_at_30_per_second(4, 100, |mut call: Arrival| match call.item {
        0 => build_failure(FailureKind::TimedOut, TIMEOUT),
        _ => build_success(&mut call, 0.1),
    });
    assert_eq!((outcome.failed_items, outcome.calls.len()), (vec![0], 99 + 6));
    assert!(outcome.first_blocked_reason.unwrap().0 < TIMEOUT + 1.0);
}
