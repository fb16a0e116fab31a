//! Scenarios with three consumers and a token `cost_rate`, in which calls reserve more tokens than they use.

use xxhash_rust::xxh3::xxh3_64;

use super::tests::{build_consumers, build_healthy_server};
use super::*;
use crate::limiter::RateLimit;

/// Returns the cost of the item at an index.
type CostFn = fn(usize) -> u64;

const TOKENS_PER_MINUTE: u64 = 100_000;

const ITEM_COUNT: usize = 4000;

/// Returns a deterministic pseudorandom token count in `50..=350`.
fn count_tokens(item_index: usize) -> u64 {
    50 + xxh3_64(&item_index.to_le_bytes()) % 301
}

/// Returns the fraction of the limit that the calls used, after asserting that no window exceeded it.
fn measure_utilization(max_cost: CostFn, actual_cost: CostFn, latency: Seconds) -> f64 {
    let costs = vec![RateLimit { count: TOKENS_PER_MINUTE, period: 60.0 }];
    let consumers = build_consumers(3, Limits { costs, ..Limits::default() });
    let simulation = Simulation::new(1, &consumers, ITEM_COUNT, build_healthy_server(latency));
    let outcome =
        Simulation { reserved_cost: max_cost, actual_cost: Some(actual_cost), ..simulation }.run();
    assert_eq!((outcome.calls.len(), outcome.success_times.len()), (ITEM_COUNT, ITEM_COUNT));
    assert!(outcome.get_peak_usage(60.0, actual_cost) <= TOKENS_PER_MINUTE);
    let token_count: u64 = (0..ITEM_COUNT).map(actual_cost).sum();
    token_count as f64 / outcome.duration * 60.0 / TOKENS_PER_MINUTE as f64
}

#[test]
fn the_limit_is_reached_although_calls_reserve_more_than_they_use() {
    // The reservations are 2, 5 and 10 times the mean cost.
    let cases: [(CostFn, Seconds); 3] = [(|_| 400, 3.0), (|_| 1000, 1.0), (|_| 2000, 0.3)];
    for (max_cost, latency) in cases {
        let utilization = measure_utilization(max_cost, count_tokens, latency);
        println!("reservation {}, latency {latency}: utilization {utilization:.3}", max_cost(0));
        assert!(utilization >= 0.9, "{}, {latency}: {utilization}", max_cost(0));
    }
}

#[test]
fn the_limit_holds_when_calls_suddenly_use_their_whole_reservation() {
    let utilization =
        measure_utilization(|_| 400, |item_index| if item_index < 2000 { 20 } else { 400 }, 2.0);
    assert!(utilization >= 0.85, "{utilization}");
}
