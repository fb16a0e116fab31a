//! Errors and slow responses that do not depend on load must not reduce throughput.

use std::time::{Duration, Instant};

use chunkline_simulator::Behaviour;
use chunkline_tests::scoring::{
    assert_scored_exactly_once, build_latency_behaviour, wait_for_successful_calls,
};

use crate::api::{self, CALLS_PER_SECOND, CONSUMER_COUNT};
use crate::{Figure, Scale};

pub async fn run(scale: Scale) -> Vec<Figure> {
    let faulty_behaviour = Behaviour {
        rate: Some(CALLS_PER_SECOND as usize),
        error_share: 0.05,
        slow_share: 0.01,
        slow_latency: Duration::from_secs(13),
        ..build_latency_behaviour(500)
    };
    // Enough items that one slow call at the end does not dominate the measurement.
    let item_count = scale.apply_to(2700);
    let (env, simulator) =
        api::create_scoring_environment(item_count, CALLS_PER_SECOND, faulty_behaviour).await;
    let _consumers = env.start_consumers(CONSUMER_COUNT).await;
    let (started_at, producer) = (Instant::now(), env.start_run(&[]));
    // Wait in two halves: each wait is limited to `WAIT_TIMEOUT`, and the whole run takes nearly that long.
    wait_for_successful_calls(&simulator, item_count / 2).await;
    let run = producer.wait_for_exit().await;
    let elapsed_seconds = started_at.elapsed().as_secs_f64();
    assert_scored_exactly_once(&env, run).await;
    let call_span_seconds = api::get_call_span_seconds(&simulator);

    let (counts, min_seconds) = (simulator.counts(), item_count as f64 / CALLS_PER_SECOND as f64);
    vec![
        Figure::new(
            format!("calls for {item_count} items, 5% failing, 1% taking 13 s"),
            counts.calls as f64,
        ),
        Figure::new("peak calls per second", counts.peak_per_second as f64)
            .at_most(CALLS_PER_SECOND as f64),
        Figure::new("seconds from the first call to the last", call_span_seconds),
        Figure::new("seconds for the whole command", elapsed_seconds),
        Figure::new(
            format!("ratio to the lower bound of {min_seconds:.1} s"),
            elapsed_seconds / min_seconds,
        )
        .at_most(1.25),
    ]
}
