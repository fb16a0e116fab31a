//! The API is down for a minute in the middle of a run.

use std::time::{Duration, Instant};

use chunkline_tests::scoring::{
    assert_scored_exactly_once, build_latency_behaviour, wait_for_successful_calls,
};
use tokio::time::sleep;

use crate::api::{self, CALLS_PER_SECOND, CONSUMER_COUNT};
use crate::{Figure, Scale};

/// Calls in this initial period are sent before the consumers can detect the outage.
const DETECTION_DELAY: Duration = Duration::from_secs(1);

pub async fn run(scale: Scale) -> Vec<Figure> {
    let (item_count, outage_seconds) = (scale.apply_to(200), scale.apply_to(60));
    let (env, simulator) =
        api::create_scoring_environment(item_count, CALLS_PER_SECOND, build_latency_behaviour(200))
            .await;
    let _consumers = env.start_consumers(CONSUMER_COUNT).await;
    let producer = env.start_run(&[]);
    wait_for_successful_calls(&simulator, item_count / 4).await;

    simulator.update_behaviour(|api| api.outage = true);
    sleep(DETECTION_DELAY).await;
    let initial_call_count = simulator.counts().rejected.outage;
    sleep(Duration::from_secs(outage_seconds) - DETECTION_DELAY).await;
    simulator.update_behaviour(|api| api.outage = false);
    let (counts, ended_at) = (simulator.counts(), Instant::now());
    wait_for_successful_calls(&simulator, counts.succeeded + 1).await;
    let recovery_seconds = ended_at.elapsed().as_secs_f64();
    assert_scored_exactly_once(&env, producer.wait_for_exit().await).await;

    let probe_count = (counts.rejected.outage - initial_call_count) as f64;
    vec![
        Figure::new("calls in the first second of the outage", initial_call_count as f64),
        Figure::new(format!("probes in the rest of the {outage_seconds} s outage"), probe_count)
            .at_most(outage_seconds as f64),
        Figure::new("seconds from the outage's end to a successful call", recovery_seconds),
    ]
}
