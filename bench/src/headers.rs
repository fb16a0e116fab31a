//! Throughput of a job with no `rate` setting, for each rate-limiting algorithm that an API reports in its headers.

use std::time::Duration;

use chunkline_simulator::{Behaviour, HeaderStyle, LimiterKind};
use chunkline_tests::scoring::{build_latency_behaviour, build_scoring_job};

use crate::api::{self, CALLS_PER_SECOND, CONSUMER_COUNT};
use crate::{Figure, Scale};

const WINDOW_SECONDS: u64 = 5;

const REQUEST_LIMIT: u64 = CALLS_PER_SECOND * WINDOW_SECONDS;

pub async fn run(scale: Scale) -> Vec<Figure> {
    let mut figures = Vec::new();
    for (case, limiter, limit_headers) in [
        ("fixed window", LimiterKind::FixedWindow, HeaderStyle::Github),
        ("sliding window", LimiterKind::SlidingWindow, HeaderStyle::Structured),
        ("token bucket", LimiterKind::TokenBucket, HeaderStyle::Openai),
    ] {
        let behaviour = Behaviour {
            limiter,
            limit_headers,
            request_limit: Some(REQUEST_LIMIT),
            limit_window: Duration::from_secs(WINDOW_SECONDS),
            ..build_latency_behaviour(200)
        };
        figures.extend(measure_case(case, behaviour, scale.apply_to(10)).await);
    }
    figures
}

async fn measure_case(case: &str, behaviour: Behaviour, window_count: u64) -> [Figure; 2] {
    // The first window's calls are available at once, so they do not count towards the utilization.
    let item_count = REQUEST_LIMIT * (window_count + 1);
    let (env, simulator) =
        api::create_scoring_environment(item_count, CALLS_PER_SECOND, behaviour).await;
    env.write_job(&build_scoring_job(&simulator.url(), "", ""));
    let _consumers = env.start_consumers(CONSUMER_COUNT).await;
    api::time_checked_run(&env).await;

    let utilization =
        (window_count * WINDOW_SECONDS) as f64 / api::get_call_span_seconds(&simulator);
    let counts = simulator.counts();
    let rejected_fraction = counts.rejected.total() as f64 / counts.calls as f64;
    [
        Figure::new(format!("{case}: % of the limit, first call to last"), 100.0 * utilization)
            .at_least(90.0),
        Figure::new(format!("{case}: % of calls rejected"), 100.0 * rejected_fraction).at_most(1.0),
    ]
}
