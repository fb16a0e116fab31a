//! Scenarios in which a 401, 403 or 429 is returned either for some items or for every call.

use std::ops::Range;

use chunkline_core::error::Class;
use itertools::{Itertools, iproduct};

use super::tests::{
    build_consumers, build_failing_item_server, build_failure, build_healthy_server,
    build_outage_server, build_per_second_limits, build_success, run_at_30_per_second,
};
use super::*;

fn list_consumer_groups() -> [Vec<Consumer>; 4] {
    [
        build_consumers(1, build_per_second_limits(30)),
        build_consumers(3, build_per_second_limits(30)),
        build_consumers(1, Limits::default()),
        build_consumers(3, Limits::default()),
    ]
}

fn build_failing_range_server(
    items: Range<usize>,
    failure: Response,
) -> impl FnMut(Arrival) -> Response {
    move |mut call| if items.contains(&call.item) { failure } else { build_success(&mut call, 0.3) }
}

/// Returns a simulation of the same run that starts when `first` has ended.
fn resume_run<S, T: FnMut(Arrival) -> Response>(
    first_simulation: Simulation<S>,
    item_count: usize,
    server: T,
) -> Simulation<T> {
    let second_simulation =
        Simulation::new(99, &build_consumers(3, build_per_second_limits(30)), item_count, server);
    Simulation {
        limiter_state: first_simulation.limiter_state,
        now: first_simulation.now + 0.1,
        ..second_simulation
    }
}

#[test]
fn an_invalid_key_fails_the_run_after_five_calls_and_a_corrected_key_resumes_it() {
    for (consumer_group, item_count) in iproduct!(list_consumer_groups(), [2, 4, 1000]) {
        let server =
            build_outage_server(0.0, MAX_DURATION, build_failure(FailureKind::Denied, 0.01));
        let mut first_simulation = Simulation::new(1, &consumer_group, item_count, server);
        let outcome = first_simulation.run();
        assert_eq!((outcome.calls.len(), outcome.failed_items.len()), (item_count.min(5), 0));
        let error = outcome.pause.unwrap();
        assert!(
            error.class() == Class::Fatal
                && error.to_string().contains("in a row: simulated failure")
        );
        assert_eq!(
            resume_run(first_simulation, item_count, build_healthy_server(0.1))
                .run()
                .success_times
                .len(),
            item_count
        );
    }
}

#[test]
fn denied_items_fail_after_two_calls_at_any_index() {
    let ranges = [0..1, 100..101, 199..200, 0..40, 80..140, 190..200];
    for (consumer_group, items) in iproduct!(list_consumer_groups(), ranges) {
        let server =
            build_failing_range_server(items.clone(), build_failure(FailureKind::Denied, 0.01));
        let outcome = Simulation::new(2, &consumer_group, 200, server).run();
        assert_eq!(outcome.pause, None, "{items:?}");
        assert_eq!(outcome.calls.len(), 200 + items.len(), "{items:?}");
        assert!(outcome.duration < 15.0, "{items:?}: {}", outcome.duration);
        assert_eq!(outcome.failed_items.into_iter().sorted().collect_vec(), items.collect_vec());
    }
}

#[test]
fn scattered_denials_do_not_slow_the_run_and_fail_again_on_a_retry() {
    let server = build_failing_item_server(|item| item % 10 >= 7, FailureKind::Denied);
    let mut first_simulation =
        Simulation::new(3, &build_consumers(3, build_per_second_limits(30)), 300, server);
    let outcome = first_simulation.run();
    assert_eq!((outcome.failed_items.len(), outcome.success_times.len()), (90, 210));
    assert!(outcome.duration < 20.0, "{}", outcome.duration);

    let outcome =
        resume_run(first_simulation, 90, build_failing_item_server(|_| true, FailureKind::Denied))
            .run();
    assert_eq!((outcome.failed_items.len(), outcome.pause), (90, None));
}

#[test]
fn retry_of_a_single_rejected_item_fails_the_item_but_not_the_run() {
    for kind in [FailureKind::Denied, FailureKind::RateLimited] {
        let server = build_failing_range_server(5..6, build_failure(kind, 0.01));
        let mut first_simulation =
            Simulation::new(4, &build_consumers(3, build_per_second_limits(30)), 20, server);
        assert_eq!(first_simulation.run().failed_items, [5]);
        let outcome =
            resume_run(first_simulation, 1, build_failing_item_server(|_| true, kind)).run();
        assert_eq!((outcome.failed_items, outcome.pause), (vec![0], None), "{kind:?}");
    }
}

#[test]
fn a_revoked_key_fails_the_run_and_no_item() {
    for (seed, consumer_group) in (0..).zip(list_consumer_groups()) {
        let server =
            build_outage_server(1.5, MAX_DURATION, build_failure(FailureKind::Denied, 0.01));
        let outcome = Simulation::new(seed, &consumer_group, 2000, server).run();
        assert_eq!(outcome.pause.as_ref().map(Error::class), Some(Class::Fatal));
        assert_eq!(outcome.failed_items, [0; 0]);
    }
    let outcome = run_at_30_per_second(
        5,
        2000,
        build_outage_server(5.0, MAX_DURATION, build_failure(FailureKind::Denied, 0.01)),
    );
    assert!(
        outcome.count_calls_between(5.0, MAX_DURATION) < 35,
        "{}",
        outcome.count_calls_between(5.0, MAX_DURATION)
    );
}

#[test]
fn items_that_are_always_rate_limited_fail_in_bounded_calls_and_time() {
    let ranges = [0..1, 100..101, 199..200, 50..62];
    for (consumer_group, items, retry_after) in
        iproduct!(list_consumer_groups(), ranges, [None, Some(1.0)])
    {
        let rate_limited =
            Response { retry_after, ..build_failure(FailureKind::RateLimited, 0.01) };
        let outcome = Simulation::new(
            6,
            &consumer_group,
            200,
            build_failing_range_server(items.clone(), rate_limited),
        )
        .run();
        let case = format!("{items:?}, {retry_after:?}: {} s", outcome.duration);
        assert_eq!(outcome.success_times.len(), 200 - items.len(), "{case}");
        assert_eq!(outcome.failed_items.len(), items.len(), "{case}");
        assert!(outcome.calls.len() < 200 + 35 * items.len() && outcome.duration < 300.0, "{case}");
    }
}

#[test]
fn rate_limiting_of_every_call_fails_no_item_and_pauses_the_run_only_if_it_persists() {
    for retry_after in [None, Some(20.0)] {
        let rate_limited =
            Response { retry_after, ..build_failure(FailureKind::RateLimited, 0.01) };
        for (item_count, end_time) in [(48, 61.0), (300, 300.0)] {
            let outcome = run_at_30_per_second(
                7,
                item_count,
                build_outage_server(2.0, end_time, rate_limited),
            );
            assert_eq!(outcome.success_times.len(), item_count, "{retry_after:?}");
        }
        let outcome =
            run_at_30_per_second(7, 300, build_outage_server(2.0, MAX_DURATION, rate_limited));
        assert_eq!(outcome.failed_items, [0; 0], "{retry_after:?}");
        assert_eq!(outcome.pause.as_ref().map(Error::class), Some(Class::Exhausted));
    }
}
