//! Scenarios in which three consumers with no configured `rate` learn the simulator's rate limits from its response
//! headers.

use std::time::Duration;

use chunkline_simulator::{Behaviour, HeaderStyle, Limiter, LimiterKind};
use itertools::iproduct;
use xxhash_rust::xxh3::xxh3_64;

use super::tests::{build_consumers, build_failure, build_success};
use super::*;
use crate::rate_headers::get_retry_after;

const LIMITER_KINDS: [LimiterKind; 5] = [
    LimiterKind::FixedWindow,
    LimiterKind::SlidingWindow,
    LimiterKind::SlidingWindowFullReset,
    LimiterKind::TokenBucket,
    LimiterKind::TokenBucketNextToken,
];

/// The mean of [`count_tokens`].
const MEAN_TOKEN_COUNT: u64 = 200;

fn count_tokens(item: usize) -> u64 {
    50 + xxh3_64(&item.to_le_bytes()) % 301
}

fn build_behaviour(
    limiter: LimiterKind,
    style: HeaderStyle,
    limit: u64,
    window_seconds: u64,
) -> Behaviour {
    Behaviour {
        limiter,
        limit_headers: style,
        request_limit: Some(limit),
        limit_window: Duration::from_secs(window_seconds),
        ..Behaviour::default()
    }
}

fn run_simulation(
    behaviour: &Behaviour,
    mut limiter: Limiter,
    latency: Seconds,
    item_count: usize,
) -> Outcome {
    let server = |mut call: Arrival| {
        // Calls reach the server out of order.
        let now = START_TIME + call.time + call.rng.random_range(0.0..0.002);
        if limiter.admit_call(behaviour, count_tokens(call.item), now, call.headers) {
            return build_success(&mut call, latency);
        }
        let now = std::time::UNIX_EPOCH + Duration::from_secs_f64(now);
        Response {
            retry_after: get_retry_after(call.headers, now),
            ..build_failure(FailureKind::RateLimited, 0.004)
        }
    };
    let simulation = Simulation::new(1, &build_consumers(3, Limits::default()), item_count, server);
    Simulation { now: START_TIME + 0.37, ..simulation }.run()
}

/// Runs a simulation, and returns a description of its outcome if utilization is below 90%, at least 1% of calls fail,
/// or an item is not served. `capacity` is the number of calls that one window allows.
fn check_utilization_and_failure_ratio(
    behaviour: &Behaviour,
    capacity: u64,
    item_count: u64,
    latency: Seconds,
) -> Option<String> {
    let Behaviour { limiter, limit_headers, limit_window, .. } = behaviour;
    let window_count = item_count as f64 / capacity as f64 - 1.0;
    let item_count = item_count as usize;
    let outcome = run_simulation(behaviour, Limiter::default(), latency, item_count);
    // The first window's calls are available at once, so they do not count towards the utilization.
    let duration = outcome.success_times.last().unwrap() - outcome.success_times[0];
    let utilization = window_count * limit_window.as_secs_f64() / duration;
    let failure_ratio = outcome.get_failure_ratio();
    let description = format!(
        "{limiter:?}, {limit_headers:?}, {capacity} in {limit_window:?}, latency {latency}: \
         utilization {utilization:.3}, failure ratio {failure_ratio:.4}"
    );
    println!("{description}");
    (utilization < 0.9 || failure_ratio >= 0.01 || outcome.success_times.len() != item_count)
        .then_some(description)
}

#[test]
fn request_limits_are_reached_without_429s_in_every_header_style() {
    let styles = [
        HeaderStyle::Openai,
        HeaderStyle::Anthropic,
        HeaderStyle::Github,
        HeaderStyle::Ietf,
        HeaderStyle::Structured,
        HeaderStyle::EpochMilliseconds,
    ];
    let failure_messages = iproduct!(LIMITER_KINDS, styles).filter_map(|(kind, style)| {
        check_utilization_and_failure_ratio(&build_behaviour(kind, style, 60, 60), 60, 240, 0.5)
    });
    assert_eq!(Vec::from_iter(failure_messages), [""; 0]);
}

#[test]
fn request_limits_are_reached_without_429s_for_any_window_and_latency() {
    let cases = [(30, 1, 0.02), (30, 1, 0.3), (100, 10, 1.0), (100, 60, 5.0), (5, 60, 0.2)];
    let failure_messages =
        iproduct!(LIMITER_KINDS, [HeaderStyle::Openai, HeaderStyle::Ietf], cases).filter_map(
            |(kind, style, (limit, window_seconds, latency))| {
                check_utilization_and_failure_ratio(
                    &build_behaviour(kind, style, limit, window_seconds),
                    limit,
                    limit * (60 / window_seconds).max(13),
                    latency,
                )
            },
        );
    assert_eq!(Vec::from_iter(failure_messages), [""; 0]);
}

#[test]
fn token_limits_are_reached_without_429s_when_no_cost_is_configured() {
    let styles = [HeaderStyle::Openai, HeaderStyle::Anthropic];
    let failure_messages =
        iproduct!(LIMITER_KINDS, styles, [0.1, 2.0]).filter_map(|(kind, style, latency)| {
            let token_limit = Some(200 * MEAN_TOKEN_COUNT);
            let behaviour = Behaviour { token_limit, ..build_behaviour(kind, style, 10_000, 60) };
            check_utilization_and_failure_ratio(&behaviour, 200, 5150, latency)
        });
    assert_eq!(Vec::from_iter(failure_messages), [""; 0]);
}

#[test]
fn a_job_that_fits_the_remaining_amount_is_not_delayed() {
    for (kind, used_count) in iproduct!(LIMITER_KINDS, [0, 4900]) {
        let token_limit = Some(5100 * MEAN_TOKEN_COUNT);
        let behaviour =
            Behaviour { token_limit, ..build_behaviour(kind, HeaderStyle::Openai, 5000, 3600) };
        let mut limiter = Limiter::default();
        for _ in 0..used_count {
            limiter.admit_call(&behaviour, MEAN_TOKEN_COUNT, START_TIME, &mut HeaderMap::new());
        }
        let outcome = run_simulation(&behaviour, limiter, 0.1, 100);
        assert_eq!((outcome.calls.len(), outcome.success_times.len()), (100, 100), "{kind:?}");
        assert!(outcome.duration < 3.0, "{kind:?}, {used_count}: {}", outcome.duration);
    }
}

#[test]
fn an_empty_token_bucket_is_used_as_it_refills() {
    let behaviour = build_behaviour(LimiterKind::TokenBucket, HeaderStyle::Openai, 60, 60);
    let outcome = run_simulation(&behaviour, Limiter::default(), 0.1, 70);
    assert!(outcome.calls.len() == 70 && outcome.duration < 13.0, "{}", outcome.duration);
}

#[test]
fn a_reset_beyond_max_wait_pauses_the_run_without_a_429() {
    let behaviour = build_behaviour(LimiterKind::FixedWindow, HeaderStyle::Github, 60, 3600);
    let outcome = run_simulation(&behaviour, Limiter::default(), 0.1, 100);
    assert_eq!((outcome.calls.len(), outcome.success_times.len()), (60, 60));
    let pause = outcome.pause.unwrap().to_string();
    assert!(pause.contains("used up until 2027-01-02 13:00:0"), "{pause}");
}
