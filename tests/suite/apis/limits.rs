//! Consumers respect an API's configured and discovered limits, and wait for the end of an outage.

use std::time::{Duration, Instant};

use chunkline_simulator::{Behaviour, KEY, choose_quota_time_zone};
use chunkline_tests::scoring::{
    SECRET_VARIABLE, assert_scored_exactly_once, build_latency_behaviour, build_scoring_job,
    start_simulator, wait_for_successful_calls,
};
use chunkline_tests::{TestEnvironment, on_each};
use nix::sys::signal::Signal;

on_each!([rabbit = Postgres + Rabbit, sqlite = Sqlite + Memory]:
    a_wrong_key_fails_the_run_within_a_few_calls,
);

on_each!([rabbit = Postgres + Rabbit]:
    the_rate_limit_is_shared_by_all_consumers,
    the_quota_counts_retries_persists_across_restarts_and_repeats_no_successful_call,
    consumers_adapt_to_the_capacity_and_survive_an_outage,
);

async fn a_wrong_key_fails_the_run_within_a_few_calls(mut env: TestEnvironment) {
    let simulator = start_simulator(&mut env, 100, Behaviour::default()).await;
    env.write_job(&build_scoring_job(&simulator.url(), "rate = '30/s'", ""));
    env.set_variable(SECRET_VARIABLE, "a wrong key");
    let mut consumers = env.start_consumers(3).await;
    env.run_job(&[])
        .await
        .assert_exit_code(1)
        .assert_output_contains("HTTP 401")
        .assert_output_contains("check the key")
        .assert_item_counts([0, 0, 0]);
    assert!(simulator.counts().calls <= 10, "{:?}", simulator.counts());

    consumers.clear();
    env.set_variable(SECRET_VARIABLE, KEY);
    let _consumers = env.start_consumers(1).await;
    assert_scored_exactly_once(&env, env.run_job(&[]).await).await;
}

async fn the_rate_limit_is_shared_by_all_consumers(mut env: TestEnvironment) {
    let simulator = start_simulator(&mut env, 25, Behaviour::default()).await;
    env.write_job(&build_scoring_job(&simulator.url(), "rate = '10/s'", "chunk_size = 1"));
    let mut consumers = Vec::new();
    for added_consumer_count in [1, 3, 4] {
        consumers.extend(env.start_consumers(added_consumer_count).await);
        env.execute_sql("DELETE FROM scores").await;
        let (earlier_call_count, start_time) = (simulator.counts().calls, Instant::now());
        let producer = env.start_run(&["--again"]);
        // Load can delay calls and deliver them in a burst, but cannot make one early. So the test asserts a minimum
        // arrival time for each call. The benchmark measures the peak rate.
        for call_index in 0..25 {
            wait_for_successful_calls(&simulator, earlier_call_count + call_index + 1).await;
            let min_elapsed = Duration::from_millis(100 * call_index);
            assert!(start_time.elapsed() >= min_elapsed, "{:?}", simulator.arrivals());
        }
        assert_scored_exactly_once(&env, producer.wait_for_exit().await).await;
    }
    assert_eq!(simulator.counts().calls, 3 * 25);
}

async fn the_quota_counts_retries_persists_across_restarts_and_repeats_no_successful_call(
    mut env: TestEnvironment,
) {
    let flaky_behaviour = Behaviour { error_share: 0.05, ..Behaviour::default() };
    let simulator = start_simulator(&mut env, 150, flaky_behaviour).await;
    let time_zone = choose_quota_time_zone();
    let write_job_with_quota = |daily_call_limit| {
        let limits = format!(
            "rate = '40/s'\nquota.per_day = {daily_call_limit}\nquota.time_zone = '{time_zone}'"
        );
        env.write_job(&build_scoring_job(&simulator.url(), &limits, ""));
    };
    write_job_with_quota(100);
    let mut consumers = env.start_consumers(3).await;
    let producer = env.start_run(&[]);
    wait_for_successful_calls(&simulator, 20).await;
    consumers.iter_mut().for_each(|consumer| consumer.send_signal(Signal::SIGTERM));
    for consumer in consumers {
        consumer.wait_for_exit().await.assert_exit_code(0);
    }
    let _consumers = env.start_consumers(3).await;
    let paused_run = producer.wait_for_exit().await.assert_exit_code(4);
    paused_run
        .assert_error_code("api_quota_exhausted")
        .assert_output_contains(&format!("00:00 {time_zone}"));
    env.run_job(&[])
        .await
        .assert_exit_code(4)
        .assert_output_contains("quota of 100 calls a day is used up");
    let counts = simulator.counts();
    assert!(counts.calls == 100 && counts.rejected.error > 0, "{counts:?}");

    write_job_with_quota(1000);
    assert_scored_exactly_once(&env, env.run_job(&[]).await).await;
    assert_eq!(simulator.counts().succeeded, 150);
}

async fn consumers_adapt_to_the_capacity_and_survive_an_outage(mut env: TestEnvironment) {
    let simulator = start_simulator(
        &mut env,
        200,
        Behaviour { capacity: Some(5), ..build_latency_behaviour(200) },
    )
    .await;
    env.write_job(&build_scoring_job(&simulator.url(), "rate = '100/s'", ""));
    let _consumers = env.start_consumers(3).await;
    let producer = env.start_run(&[]);
    wait_for_successful_calls(&simulator, 50).await;
    let earlier_rejection_count = simulator.counts().rejected.capacity;
    wait_for_successful_calls(&simulator, 130).await;
    // At the configured `rate`, three calls would be rejected for each successful one.
    assert!(
        simulator.counts().rejected.capacity - earlier_rejection_count <= 80,
        "{:?}",
        simulator.counts()
    );

    simulator.update_behaviour(|api| api.outage = true);
    producer.wait_for_log("the API scoring is down (HTTP 503").await;
    let (earlier_call_count, start_time) = (simulator.counts().calls, Instant::now());
    tokio::time::sleep(Duration::from_secs(3)).await;
    let probe_count = simulator.counts().calls - earlier_call_count;
    assert!(probe_count <= 4 * start_time.elapsed().as_secs(), "{probe_count} calls");

    simulator.update_behaviour(|api| (api.outage, api.capacity) = (false, None));
    assert_scored_exactly_once(&env, producer.wait_for_exit().await).await;
    assert_eq!(simulator.counts().succeeded, 200);
}
