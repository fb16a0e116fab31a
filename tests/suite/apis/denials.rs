//! A 401, 403 or 429 response fails only its item, unless every call receives one.

use chunkline_simulator::{Behaviour, KEY};
use chunkline_tests::scoring::{
    assert_scored_exactly_once, build_scoring_job, build_scoring_oracle, start_simulator,
    wait_for_successful_calls,
};
use chunkline_tests::{TestEnvironment, on_each};

on_each!([rabbit = Postgres + Rabbit, sqlite = Sqlite + Memory]:
    denied_items_are_recorded_as_failures_including_on_retry,
    an_item_that_is_always_throttled_is_recorded_as_a_failure,
    a_revoked_key_fails_the_run_and_no_item,
);

async fn denied_items_are_recorded_as_failures_including_on_retry(mut env: TestEnvironment) {
    // After several denials, the last item is sent early as a probe of the API key. If it were denied too, the outcome
    // would depend on a randomly chosen second item.
    let denied_ids = [1, 2, 3, 4, 5, 6, 30, 45];
    let behaviour = Behaviour { denied_ids: denied_ids.into(), ..Behaviour::default() };
    let simulator = start_simulator(&mut env, 60, behaviour).await;
    env.write_job(&build_scoring_job(&simulator.url(), "rate = '100/s'", "skip_limit = 8"));
    let _consumers = env.start_consumers(3).await;
    let run_id = env.run_job(&[]).await.assert_exit_code(3).run_id();
    build_scoring_oracle().with_failed_items(denied_ids).check_run(&env, &run_id).await;
    assert_eq!(simulator.counts().calls, 60 + 8);

    simulator.update_behaviour(|api| api.denied_ids = vec![30]);
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([59, 0, 1]);
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([59, 0, 1]);
    let failures = env.run_command(&["failures", &run_id, "--json"]).await;
    assert_eq!(failures.assert_output_contains("This customer is private").json()[0]["item"], "30");
    assert_eq!(simulator.counts().calls, 68 + 7 + 2 + 2);
}

async fn an_item_that_is_always_throttled_is_recorded_as_a_failure(mut env: TestEnvironment) {
    let behaviour = Behaviour { throttled_ids: vec![7], ..Behaviour::default() };
    let simulator = start_simulator(&mut env, 20, behaviour).await;
    env.write_job(&build_scoring_job(
        &simulator.url(),
        "max_wait = '2s'\nattempts = 4",
        "skip_limit = 1",
    ));
    let _consumers = env.start_consumers(3).await;
    let run_id = env.run_job(&[]).await.assert_exit_code(3).run_id();
    build_scoring_oracle().with_failed_items([7]).check_run(&env, &run_id).await;
    env.run_command(&["failures", &run_id]).await.assert_output_contains("HTTP 429");
    assert!(simulator.counts().calls <= 19 + 6, "{:?}", simulator.counts());
}

async fn a_revoked_key_fails_the_run_and_no_item(mut env: TestEnvironment) {
    let simulator = start_simulator(&mut env, 200, Behaviour::default()).await;
    env.write_job(&build_scoring_job(&simulator.url(), "rate = '30/s'", "skip_limit = '99%'"));
    let _consumers = env.start_consumers(3).await;
    let producer = env.start_run(&[]);
    wait_for_successful_calls(&simulator, 10).await;
    simulator.update_behaviour(|api| api.key = "another key".to_owned());
    let run = producer
        .wait_for_exit()
        .await
        .assert_exit_code(1)
        .assert_output_contains("HTTP 401")
        .assert_output_contains("check the key");
    let failures = env.run_command(&["failures", &run.run_id(), "--json"]).await;
    assert_eq!(failures.json(), serde_json::json!([]));
    assert!(simulator.counts().rejected.key <= 40, "{:?}", simulator.counts());

    simulator.update_behaviour(|api| api.key = KEY.to_owned());
    assert_scored_exactly_once(&env, env.run_job(&[]).await).await;
}
