//! The API calls that are repeated when every process is stopped in the middle of a run.

use chunkline_tests::scoring::{
    assert_scored_exactly_once, build_latency_behaviour, wait_for_successful_calls,
};
use nix::sys::signal::Signal;

use crate::api::{self, CALLS_PER_SECOND, CONSUMER_COUNT};
use crate::{Figure, Scale};

pub async fn run(scale: Scale) -> Vec<Figure> {
    let item_count = scale.apply_to(300);
    let ((sigkill_repeats, peak_in_flight), (sigterm_repeats, _)) = tokio::join!(
        measure_interruption(Signal::SIGKILL, item_count),
        measure_interruption(Signal::SIGTERM, item_count)
    );
    vec![
        Figure::new("kill -9: calls repeated (limit: peak calls in flight)", sigkill_repeats)
            .at_most(peak_in_flight),
        Figure::new("SIGTERM: calls repeated; each consumer exits 0", sigterm_repeats).at_most(0.0),
    ]
}

/// Returns the number of repeated calls, and the peak number in flight before `signal`.
async fn measure_interruption(signal: Signal, item_count: u64) -> (f64, f64) {
    let (env, simulator) =
        api::create_scoring_environment(item_count, CALLS_PER_SECOND, build_latency_behaviour(500))
            .await;
    let mut consumers = env.start_consumers(CONSUMER_COUNT).await;
    let mut producer = env.start_run(&[]);
    wait_for_successful_calls(&simulator, item_count / 2).await;
    consumers.iter_mut().chain([&mut producer]).for_each(|process| process.send_signal(signal));
    for consumer in consumers {
        assert_eq!(consumer.wait_for_exit().await.code, (signal == Signal::SIGTERM).then_some(0));
    }
    producer.wait_for_exit().await;
    let peak_in_flight = simulator.counts().peak_in_flight;

    let _consumers = env.start_consumers(CONSUMER_COUNT).await;
    assert_scored_exactly_once(&env, env.run_job(&[]).await).await;
    ((simulator.counts().calls - item_count) as f64, peak_in_flight as f64)
}
