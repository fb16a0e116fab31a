//! Items that fail, and their retries.

use std::collections::BTreeSet;

use chunkline_simulator::Behaviour;
use chunkline_tests::scoring::{
    assert_scored_exactly_once, build_scoring_job, build_scoring_oracle, start_simulator,
};
use chunkline_tests::{TestEnvironment, on_each};

on_each!([rabbit = Postgres + Rabbit, sqlite = Sqlite + Memory]:
    a_rejected_row_is_isolated_with_no_second_call,
    the_run_error_includes_the_key_of_an_item_that_always_fails,
    exceeding_skip_limit_lists_every_failure_and_resume_retries_only_those,
);

on_each!([rabbit = Postgres + Rabbit]:
    a_partly_rejected_item_leaves_no_row,
    a_percentage_skip_limit_tolerates_some_failed_items_but_not_all,
    the_idempotency_key_is_the_same_within_a_run_and_differs_between_runs,
);

fn build_missing_ids_behaviour(ids: impl IntoIterator<Item = i64>) -> Behaviour {
    Behaviour { missing_ids: ids.into_iter().collect(), ..Behaviour::default() }
}

async fn a_rejected_row_is_isolated_with_no_second_call(mut env: TestEnvironment) {
    let simulator = start_simulator(&mut env, 60, Behaviour::default()).await;
    env.execute_sql("DROP TABLE scores").await;
    env.execute_sql(
        "CREATE TABLE scores (id BIGINT CHECK (id % 25 <> 7), name TEXT, score BIGINT)",
    )
    .await;
    env.write_job(&build_scoring_job(&simulator.url(), "", "skip_limit = 3"));
    let _consumers = env.start_consumers(3).await;
    let run = env.run_job(&[]).await.assert_exit_code(3);
    build_scoring_oracle().with_failed_items([7, 32, 57]).check_run(&env, &run.run_id()).await;
    assert_eq!(simulator.counts().calls, 60);
}

async fn a_partly_rejected_item_leaves_no_row(mut env: TestEnvironment) {
    let simulator = start_simulator(&mut env, 4, Behaviour::default()).await;
    // Each item yields a row with its id and then a row with its score, which the sink rejects for ids 2 and 3.
    env.execute_sql("ALTER TABLE scores ADD CHECK (score NOT IN (2 * 37, 3 * 37))").await;
    let job = build_scoring_job(&simulator.url(), "", "skip_limit = 2");
    let (job, _) = job.split_once("set =").unwrap();
    env.write_job(&format!("{job}each = \"$['id', 'score']\"\nset = {{ score = '$' }}"));
    let _consumers = env.start_consumers(1).await;
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([2, 0, 2]);
    let rows = env.fetch_texts("SELECT id || ' ' || score FROM scores").await;
    assert_eq!(rows, ["1 1", "1 37", "4 148", "4 4"]);
    assert_eq!(simulator.counts().calls, 4);
}

async fn the_run_error_includes_the_key_of_an_item_that_always_fails(mut env: TestEnvironment) {
    let behaviour = Behaviour { broken_ids: vec![13], ..Behaviour::default() };
    let simulator = start_simulator(&mut env, 30, behaviour).await;
    env.write_job(&build_scoring_job(&simulator.url(), "attempts = 3", ""));
    let _consumers = env.start_consumers(3).await;
    env.run_job(&[])
        .await
        .assert_exit_code(1)
        .assert_output_contains("id 13: HTTP 500")
        .assert_item_counts([29, 0, 1]);
    assert_eq!(simulator.counts().calls, 29 + 3);
}

async fn exceeding_skip_limit_lists_every_failure_and_resume_retries_only_those(
    mut env: TestEnvironment,
) {
    let simulator = start_simulator(&mut env, 40, build_missing_ids_behaviour([5, 20, 35])).await;
    env.write_job(&build_scoring_job(&simulator.url(), "", "skip_limit = 2"));
    let _consumers = env.start_consumers(3).await;
    let run_id = env
        .run_job(&[])
        .await
        .assert_exit_code(1)
        .assert_output_contains("skip_limit is 2")
        .run_id();
    let failures = env
        .run_command(&["failures", &run_id, "--json"])
        .await
        .assert_output_contains("HTTP 404")
        .json();
    let items: Vec<_> =
        failures.as_array().unwrap().iter().map(|failure| &failure["item"]).collect();
    assert_eq!(items, ["5", "20", "35"]);

    simulator.update_behaviour(|api| api.missing_ids.clear());
    assert_scored_exactly_once(&env, env.run_command(&["resume", &run_id, "--json"]).await).await;
    assert_eq!(simulator.counts().calls, 40 + 3);
}

async fn a_percentage_skip_limit_tolerates_some_failed_items_but_not_all(mut env: TestEnvironment) {
    let simulator = start_simulator(&mut env, 100, build_missing_ids_behaviour(1..=30)).await;
    env.write_job(&build_scoring_job(&simulator.url(), "", "skip_limit = '99%'"));
    let _consumers = env.start_consumers(3).await;
    build_scoring_oracle()
        .with_failed_items(1..=30)
        .check_run(&env, &env.run_job(&[]).await.assert_exit_code(3).run_id())
        .await;
    simulator.update_behaviour(|api| api.missing_ids = (1..=100).collect());
    let run = env.run_job(&["--again"]).await.assert_exit_code(1).assert_item_counts([0, 0, 100]);
    assert_eq!(run.json()["status"], "failed");
}

async fn the_idempotency_key_is_the_same_within_a_run_and_differs_between_runs(
    mut env: TestEnvironment,
) {
    let behaviour = Behaviour { broken_ids: vec![4], ..Behaviour::default() };
    let simulator = start_simulator(&mut env, 10, behaviour).await;
    let job = build_scoring_job(&simulator.url(), "attempts = 2", "skip_limit = 1");
    env.write_job(&format!("{job}idempotency_header = 'Idempotency-Key'"));
    let _consumers = env.start_consumers(3).await;
    let count_calls_and_keys = || {
        let keys = simulator.requests().into_values().flat_map(|request| request.idempotency_keys);
        (simulator.counts().calls, BTreeSet::from_iter(keys).len())
    };
    env.run_job(&[]).await.assert_exit_code(3);
    simulator.update_behaviour(|api| api.broken_ids.clear());
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(count_calls_and_keys(), (12, 10));
    env.run_job(&["--again"]).await.assert_exit_code(0);
    assert_eq!(count_calls_and_keys(), (22, 20));
}
