//! Repeated timeouts pause the run, because an API may bill for calls that exceed `timeout`.

use std::time::Duration;

use chunkline_tests::scoring::{
    assert_scored_exactly_once, build_latency_behaviour, build_scoring_job, start_simulator,
};
use chunkline_tests::{TestEnvironment, on_each};

on_each!([rabbit = Postgres + Rabbit, sqlite = Sqlite + Memory]:
    timeouts_are_reported_and_pause_the_run_after_three_probes,
);

async fn timeouts_are_reported_and_pause_the_run_after_three_probes(mut env: TestEnvironment) {
    let simulator = start_simulator(&mut env, 5, build_latency_behaviour(600_000)).await;
    env.write_job(&build_scoring_job(&simulator.url(), "timeout = '2s'", "skip_limit = 5"));
    let _consumers = env.start_consumers(3).await;
    let producer = env.start_run(&[]);
    producer.wait_for_log("waiting: a call to the API scoring timed out").await;
    let run = producer.wait_for_exit().await.assert_exit_code(4);
    run.assert_output_contains("`timeout` of 2s")
        .assert_error_code("api_calls_timed_out")
        .assert_item_counts([0, 0, 0]);
    assert!(simulator.counts().calls <= 5 + 3, "{:?}", simulator.counts());

    simulator.update_behaviour(|api| api.latency = Duration::ZERO);
    assert_scored_exactly_once(&env, env.run_job(&[]).await).await;
}
