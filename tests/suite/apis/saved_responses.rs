//! An API response is saved until its item is written, so that a retry does not repeat the call.

use chunkline_simulator::Behaviour;
use chunkline_tests::scoring::{
    assert_scored_exactly_once, build_latency_behaviour, build_scoring_job, start_simulator,
};
use chunkline_tests::{TestEnvironment, forecast, on_each};

on_each!([postgres = Postgres + Rabbit, mysql = Mysql + Rabbit, sqlite = Sqlite + Memory]:
    items_that_the_sink_rejects_are_not_requested_again,
    items_of_a_batch_that_the_sink_rejects_are_not_requested_again,
    skip_limit_stops_the_calls_and_a_corrected_path_reads_the_saved_responses,
);

on_each!([postgres = Postgres + Rabbit, sqlite = Sqlite + Memory]:
    skip_limit_counts_the_failures_of_all_consumers,
    rows_that_share_a_forecast_are_retried_without_a_call,
);

pub async fn recreate_scores_table(env: &TestEnvironment, score_column_type: &str) {
    env
        .execute_sql(&format!(
            "CREATE TABLE copied (id BIGINT, name TEXT, score {score_column_type}); INSERT INTO copied SELECT * FROM scores;
             DROP TABLE scores; ALTER TABLE copied RENAME TO scores"
        ))
        .await;
}

async fn items_that_the_sink_rejects_are_not_requested_again(mut env: TestEnvironment) {
    let simulator = start_simulator(&mut env, 60, Behaviour::default()).await;
    recreate_scores_table(&env, "BIGINT CHECK (score < 500)").await;
    env.write_job(&build_scoring_job(&simulator.url(), "", "chunk_size = 25\nskip_limit = '100%'"));
    let _consumers = env.start_consumers(2).await;
    env.run_job(&[]).await.assert_exit_code(3);
    env.run_job(&[]).await.assert_exit_code(3);
    assert_eq!(env.count_rows("chunkline_answers").await, 60 - env.count_rows("scores").await);

    recreate_scores_table(&env, "BIGINT").await;
    assert_scored_exactly_once(&env, env.run_job(&[]).await).await;
    assert_eq!((simulator.counts().calls, env.count_rows("chunkline_answers").await), (60, 0));
}

async fn items_of_a_batch_that_the_sink_rejects_are_not_requested_again(mut env: TestEnvironment) {
    let simulator = start_simulator(&mut env, 60, Behaviour::default()).await;
    recreate_scores_table(&env, "BIGINT CHECK (score < 5)").await;
    let write_job = |batch_size: u32| {
        env.write_job(&format!(
            r#"apis.model.base_url = "{}"
               [[steps]]
               name = "embed"
               skip_limit = "100%"
               source = {{ type = "sql", table = "customers" }}
               sink = {{ type = "sql", table = "scores" }}
               [[steps.processors]]
               type = "http"
               api = "model"
               path = "/v1/embeddings"
               headers = {{ Authorization = "Bearer ${{secrets.scoring_key}}" }}
               body = {{ model = "small", input = ["${{item.name}}"] }}
               idempotent = true
               batch = {{ size = {batch_size}, results = "$.data" }}
               set = {{ score = "$.index" }}"#,
            simulator.url()
        ))
    };
    write_job(10);
    let _consumers = env.start_consumers(2).await;
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([30, 0, 30]);

    recreate_scores_table(&env, "BIGINT").await;
    write_job(7);
    env.run_job(&[]).await.assert_exit_code(0);
    env.assert_same_rows(
        "SELECT id || ':' || score FROM scores",
        "SELECT id || ':' || ((id - 1) % 10) FROM customers",
    )
    .await;
    assert_eq!((simulator.counts().calls, env.count_rows("chunkline_answers").await), (6, 0));
}

async fn skip_limit_stops_the_calls_and_a_corrected_path_reads_the_saved_responses(
    mut env: TestEnvironment,
) {
    let simulator = start_simulator(&mut env, 600, build_latency_behaviour(100)).await;
    let correct_job =
        build_scoring_job(&simulator.url(), "max_concurrency = 4", "chunk_size = 200");
    env.write_job(&correct_job.replace("$.score", "$.scroe"));
    let _consumers = env.start_consumers(3).await;
    let failed_run = env
        .run_job(&[])
        .await
        .assert_exit_code(1)
        .assert_output_contains("skip_limit is 0")
        .assert_output_contains("`$.scroe` is not in");
    env.run_command(&["failures", &failed_run.run_id()])
        .await
        .assert_output_contains("`$.scroe` is not in");
    // Each consumer stops at its own first failure, if not before.
    assert!(simulator.counts().calls <= 24, "{:?}", simulator.counts());

    simulator.update_behaviour(|api| *api = Behaviour::default());
    env.write_job(&correct_job.replace("max_concurrency = 4", ""));
    assert_scored_exactly_once(&env, env.run_job(&[]).await).await;
    assert_eq!(simulator.counts().calls, 600);
}

async fn skip_limit_counts_the_failures_of_all_consumers(mut env: TestEnvironment) {
    let behaviour = Behaviour { missing_ids: (1..=900).collect(), ..build_latency_behaviour(100) };
    let simulator = start_simulator(&mut env, 900, behaviour).await;
    env.write_job(&build_scoring_job(
        &simulator.url(),
        "max_concurrency = 3",
        "chunk_size = 300\nskip_limit = 30",
    ));
    let _consumers = env.start_consumers(3).await;
    env.run_job(&[]).await.assert_exit_code(1).assert_output_contains("skip_limit is 30");
    assert!((31..60).contains(&simulator.counts().calls), "{:?}", simulator.counts());
}

async fn rows_that_share_a_forecast_are_retried_without_a_call(mut env: TestEnvironment) {
    let simulator = forecast::start_simulator(&mut env, 0, Behaviour::default()).await;
    env.execute_sql("CREATE TABLE cells (id BIGINT PRIMARY KEY, nx BIGINT, ny BIGINT); INSERT INTO cells VALUES (1, 60, 127), (2, 60, 127), (3, 60, 127)").await;
    env.write_job(&format!(
        r#"apis.kma.base_url = "{}"
           [[steps]]
           name = "fetch"
           skip_limit = "100%"
           source = {{ type = "sql", table = "cells" }}
           processors = [
             {{ type = "kma_forecast", api = "kma", key = "${{secrets.kma_key}}", issue = "202610010500" }},
           ]
           sink = {{ type = "sql", table = "hours" }}"#,
        simulator.kma_url()
    ));
    let _consumers = env.start_consumers(1).await;
    // This run creates the sink table. The unique index then makes it reject the rows of two of the three items.
    env.run_job(&["--run-key", "create"]).await.assert_exit_code(0);
    env.execute_sql("DELETE FROM hours; CREATE UNIQUE INDEX hours_by_time ON hours (forecast_at)")
        .await;
    env.run_job(&["--run-key", "retry"]).await.assert_exit_code(3).assert_item_counts([1, 0, 2]);
    env.execute_sql("DROP INDEX hours_by_time").await;
    env.run_job(&["--run-key", "retry"]).await.assert_exit_code(0).assert_item_counts([3, 0, 0]);
    assert_eq!((simulator.counts().calls, env.count_rows("chunkline_answers").await), (2, 0));
}
