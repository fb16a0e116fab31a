//! An API that advertises 30 calls per second, but rejects a tenth concurrent call.

use std::time::Instant;

use chunkline_simulator::{Behaviour, Simulator};
use chunkline_tests::scoring::{
    assert_scored_exactly_once, build_latency_behaviour, wait_for_successful_calls,
};

use crate::api::{self, CALLS_PER_SECOND, CONSUMER_COUNT};
use crate::{Figure, Scale};

/// The maximum number of concurrent calls. At a latency of one second, it is also the throughput in calls per second.
const MAX_CONCURRENT_CALLS: u64 = 9;

pub async fn run(scale: Scale) -> Vec<Figure> {
    let (steady_figures, doubled_figures) =
        tokio::join!(measure_steady_capacity(scale), measure_doubled_capacity(scale));
    steady_figures.into_iter().chain(doubled_figures).collect()
}

fn build_limited_behaviour() -> Behaviour {
    Behaviour {
        rate: Some(CALLS_PER_SECOND as usize),
        capacity: Some(MAX_CONCURRENT_CALLS),
        ..build_latency_behaviour(1000)
    }
}

fn build_rejection_figure(case: &str, simulator: &Simulator) -> Figure {
    let counts = simulator.counts();
    let rejected_percent = 100.0 * counts.rejected.total() as f64 / counts.calls as f64;
    Figure::new(format!("{case}: % of calls rejected"), rejected_percent).at_most(5.0)
}

async fn measure_steady_capacity(scale: Scale) -> [Figure; 2] {
    let item_count = scale.apply_to(500);
    let (env, simulator) =
        api::create_scoring_environment(item_count, CALLS_PER_SECOND, build_limited_behaviour())
            .await;
    let _consumers = env.start_consumers(CONSUMER_COUNT).await;
    let utilization_percent =
        100.0 * item_count as f64 / api::time_checked_run(&env).await / MAX_CONCURRENT_CALLS as f64;
    [
        Figure::new("steady: % of the capacity used, whole command", utilization_percent)
            .at_least(85.0),
        build_rejection_figure("steady", &simulator),
    ]
}

async fn measure_doubled_capacity(scale: Scale) -> [Figure; 2] {
    let [calls_before_doubling, start_call_count, end_call_count, item_count] =
        [150, 650, 900, 950].map(|item_count| scale.apply_to(item_count));
    let (env, simulator) =
        api::create_scoring_environment(item_count, CALLS_PER_SECOND, build_limited_behaviour())
            .await;
    let _consumers = env.start_consumers(CONSUMER_COUNT).await;
    let producer = env.start_run(&[]);
    wait_for_successful_calls(&simulator, calls_before_doubling).await;
    simulator.update_behaviour(|api| api.capacity = Some(2 * MAX_CONCURRENT_CALLS));
    let doubled_at = Instant::now();
    wait_for_successful_calls(&simulator, start_call_count).await;
    let (delay_seconds, started_at) = (doubled_at.elapsed().as_secs(), Instant::now());
    wait_for_successful_calls(&simulator, end_call_count).await;
    let utilization_percent = 100.0 * (end_call_count - start_call_count) as f64
        / started_at.elapsed().as_secs_f64()
        / (2 * MAX_CONCURRENT_CALLS) as f64;
    assert_scored_exactly_once(&env, producer.wait_for_exit().await).await;
    let label = format!("doubled: % of the new capacity used, after {delay_seconds} s");
    [
        Figure::new(label, utilization_percent).at_least(85.0),
        build_rejection_figure("doubled", &simulator),
    ]
}
