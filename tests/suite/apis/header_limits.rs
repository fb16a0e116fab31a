//! A job with no `rate` derives its rate limit from the API's rate-limit response headers.

use std::time::Duration;

use chunkline_simulator::{Behaviour, HeaderStyle, LimiterKind};
use chunkline_tests::scoring::{
    assert_scored_exactly_once, build_latency_behaviour, build_scoring_job, start_simulator,
};
use chunkline_tests::{TestEnvironment, on_each};

on_each!([rabbit = Postgres + Rabbit, sqlite = Sqlite + Memory]:
    consumers_use_the_remaining_requests_and_pause_before_a_429,
);

on_each!([rabbit = Postgres + Rabbit]:
    consumers_wait_for_each_reset_and_are_not_throttled,
    consumers_stay_within_a_token_limit_without_a_cost,
);

fn build_sliding_window_behaviour(limit_window: Duration, limit_headers: HeaderStyle) -> Behaviour {
    Behaviour {
        limiter: LimiterKind::SlidingWindow,
        limit_window,
        limit_headers,
        ..build_latency_behaviour(20)
    }
}

async fn consumers_use_the_remaining_requests_and_pause_before_a_429(mut env: TestEnvironment) {
    let base_behaviour =
        build_sliding_window_behaviour(Duration::from_hours(1), HeaderStyle::Github);
    let simulator =
        start_simulator(&mut env, 150, Behaviour { request_limit: Some(100), ..base_behaviour })
            .await;
    env.write_job(&build_scoring_job(&simulator.url(), "", ""));
    let _consumers = env.start_consumers(3).await;
    env.run_job(&[]).await.assert_exit_code(4).assert_error_code("api_rate_limit_exhausted");
    let counts = simulator.counts();
    assert_eq!((counts.calls, counts.succeeded), (100, 100));
}

async fn consumers_wait_for_each_reset_and_are_not_throttled(mut env: TestEnvironment) {
    let base_behaviour =
        build_sliding_window_behaviour(Duration::from_secs(3), HeaderStyle::Structured);
    let simulator =
        start_simulator(&mut env, 200, Behaviour { request_limit: Some(70), ..base_behaviour })
            .await;
    env.write_job(&build_scoring_job(&simulator.url(), "", ""));
    let _consumers = env.start_consumers(3).await;
    assert_scored_exactly_once(&env, env.run_job(&[]).await).await;
    // Load can delay a request so that it arrives in a later rate-limit window.
    assert!(simulator.counts().rejected.rate <= 2, "{:?}", simulator.counts());
}

async fn consumers_stay_within_a_token_limit_without_a_cost(mut env: TestEnvironment) {
    let base_behaviour =
        build_sliding_window_behaviour(Duration::from_hours(1), HeaderStyle::Anthropic);
    let simulator =
        start_simulator(&mut env, 300, Behaviour { token_limit: Some(2000), ..base_behaviour })
            .await;
    env.write_job(&build_scoring_job(&simulator.url(), "", ""));
    let _consumers = env.start_consumers(3).await;
    env.run_job(&[]).await.assert_exit_code(4).assert_error_code("api_rate_limit_exhausted");
    let requests = simulator.requests();
    let token_count: usize = requests.keys().map(|request| request.len().div_ceil(4)).sum();
    assert!((1800..=2000).contains(&token_count), "{token_count}");
    assert_eq!(simulator.counts().rejected.rate, 0);
}
