//! Shared setup for the benchmarks of the API client.

use std::time::Instant;

use chunkline_simulator::{Behaviour, Simulator};
use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind, scoring};

/// The weather API's documented rate limit, in calls per second.
pub const CALLS_PER_SECOND: u64 = 30;

pub const CONSUMER_COUNT: usize = 3;

/// Sets up the scoring job with `rate` as its only API limit.
pub async fn create_scoring_environment(
    item_count: u64,
    rate: u64,
    behaviour: Behaviour,
) -> (TestEnvironment, Simulator) {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    let simulator = scoring::start_simulator(&mut env, item_count, behaviour).await;
    env.write_job(&scoring::build_scoring_job(&simulator.url(), &format!("rate = '{rate}/s'"), ""));
    (env, simulator)
}

/// Runs the job and checks its rows. Returns the duration of the whole command, in seconds.
pub async fn time_checked_run(env: &TestEnvironment) -> f64 {
    let started_at = Instant::now();
    let run = env.run_job(&[]).await;
    let elapsed_seconds = started_at.elapsed().as_secs_f64();
    scoring::assert_scored_exactly_once(env, run).await;
    elapsed_seconds
}

/// Returns the seconds between the arrivals of the first call and the last.
pub fn get_call_span_seconds(simulator: &Simulator) -> f64 {
    let arrivals = simulator.arrivals();
    (arrivals[arrivals.len() - 1] - arrivals[0]).as_secs_f64()
}
