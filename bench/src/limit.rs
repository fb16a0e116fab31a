//! Checks that the calls in any one-second window stay within the rate limit, and that a high limit is fully used.

use std::time::Duration;

use chunkline_simulator::{Behaviour, Simulator};
use chunkline_tests::scoring::{
    assert_scored_exactly_once, build_latency_behaviour, build_oracle_for_sink, build_scoring_job,
    wait_for_successful_calls,
};
use chunkline_tests::wait_until;
use tokio::time::sleep;

use crate::api::{self, CALLS_PER_SECOND, CONSUMER_COUNT};
use crate::{Figure, Scale};

const HIGH_RATE: u64 = 2000;

/// The `Retry-After` value of a rejected call.
const RETRY_AFTER_SECONDS: u64 = 3;

pub async fn run(scale: Scale) -> Vec<Figure> {
    let mut figures = Vec::new();
    for consumers in [1, 4, 8] {
        figures.push(measure_with_consumers(consumers, scale).await);
    }
    figures.push(measure_two_runs(scale).await);
    figures.push(measure_after_idling(scale).await);
    figures.extend(measure_retry_after(scale).await);
    figures.extend(measure_high_rate(scale).await);
    figures
}

fn build_peak_figure(case: &str, simulator: &Simulator, rate: u64) -> Figure {
    let peak = simulator.counts().peak_per_second as f64;
    Figure::new(format!("{case}: peak calls per second"), peak).at_most(rate as f64)
}

async fn measure_with_consumers(consumer_count: usize, scale: Scale) -> Figure {
    // Enough items to give one chunk to each consumer in the largest case, which has eight.
    let (env, simulator) = api::create_scoring_environment(
        scale.apply_to(8 * CALLS_PER_SECOND),
        CALLS_PER_SECOND,
        build_latency_behaviour(100),
    )
    .await;
    let _consumers = env.start_consumers(consumer_count).await;
    api::time_checked_run(&env).await;
    build_peak_figure(&format!("{consumer_count} consumers"), &simulator, CALLS_PER_SECOND)
}

async fn measure_two_runs(scale: Scale) -> Figure {
    let (env, simulator) = api::create_scoring_environment(
        scale.apply_to(120),
        CALLS_PER_SECOND,
        build_latency_behaviour(100),
    )
    .await;
    let job = build_scoring_job(&simulator.url(), &format!("rate = '{CALLS_PER_SECOND}/s'"), "");
    let job = job.replace("\"scores\"", "'${params.table}'");
    env.write_job(&format!("params.table = {{}}\n{job}"));
    env.execute_sql("CREATE TABLE more_scores (LIKE scores)").await;
    let _consumers = env.start_consumers(CONSUMER_COUNT).await;
    let start_run = |table| (table, env.start_run(&["--param", &format!("table={table}")]));
    for (table, producer) in ["scores", "more_scores"].map(start_run) {
        build_oracle_for_sink(table)
            .check_run(&env, &producer.wait_for_exit().await.assert_exit_code(0).run_id())
            .await;
    }
    build_peak_figure("two concurrent runs", &simulator, CALLS_PER_SECOND)
}

async fn measure_after_idling(scale: Scale) -> Figure {
    let (env, simulator) = api::create_scoring_environment(
        scale.apply_to(75),
        CALLS_PER_SECOND,
        build_latency_behaviour(100),
    )
    .await;
    let _consumers = env.start_consumers(CONSUMER_COUNT).await;
    api::time_checked_run(&env).await;
    env.execute_sql("DELETE FROM scores").await;
    sleep(Duration::from_secs(3)).await;
    assert_scored_exactly_once(&env, env.run_job(&["--again"]).await).await;
    build_peak_figure("after idling", &simulator, CALLS_PER_SECOND)
}

async fn measure_retry_after(scale: Scale) -> [Figure; 2] {
    let behaviour =
        Behaviour { retry_after: Some(RETRY_AFTER_SECONDS), ..build_latency_behaviour(100) };
    let (env, simulator) =
        api::create_scoring_environment(scale.apply_to(150), CALLS_PER_SECOND, behaviour).await;
    let _consumers = env.start_consumers(CONSUMER_COUNT).await;
    let producer = env.start_run(&[]);
    wait_for_successful_calls(&simulator, scale.apply_to(45)).await;
    simulator.update_behaviour(|api| api.rate = Some(0));
    wait_until("a call is rejected", async || simulator.counts().rejected.rate > 0).await;
    simulator.update_behaviour(|api| api.rate = None);
    assert_scored_exactly_once(&env, producer.wait_for_exit().await).await;

    let max_gap = simulator.arrivals().windows(2).map(|pair| pair[1] - pair[0]).max().unwrap();
    let label = format!("seconds with no call after Retry-After: {RETRY_AFTER_SECONDS}");
    [
        build_peak_figure("after Retry-After", &simulator, CALLS_PER_SECOND),
        Figure::new(label, max_gap.as_secs_f64()),
    ]
}

async fn measure_high_rate(scale: Scale) -> [Figure; 2] {
    let item_count = scale.apply_to(20 * HIGH_RATE);
    let (env, simulator) =
        api::create_scoring_environment(item_count, HIGH_RATE, build_latency_behaviour(20)).await;
    let _consumers = env.start_consumers(CONSUMER_COUNT).await;
    api::time_checked_run(&env).await;
    let utilization_percent =
        100.0 * item_count as f64 / api::get_call_span_seconds(&simulator) / HIGH_RATE as f64;
    [
        build_peak_figure("2,000/s", &simulator, HIGH_RATE),
        Figure::new("2,000/s: % of the limit, first call to last", utilization_percent)
            .at_least(90.0),
    ]
}
