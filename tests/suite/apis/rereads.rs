//! When an incremental job reads a row again, it repeats the row's API calls only if the row has changed or was
//! filtered out based on a response.

use chunkline_simulator::{Behaviour, Simulator};
use chunkline_tests::scoring::start_simulator;
use chunkline_tests::{TestEnvironment, on_each};

use super::commands::{COMMAND_PROCESSOR, allow_scoring_command, count_calls};

on_each!([postgres = Postgres + Rabbit, sqlite = Sqlite + Memory]:
    an_unchanged_row_in_the_version_overlap_is_not_requested_again,
    a_row_that_is_filtered_by_a_source_field_is_not_requested_again,
    a_row_that_is_filtered_by_a_response_is_requested_again,
    only_the_responses_that_a_filter_depends_on_are_requested_again,
    each_poll_has_a_new_idempotency_key,
);

on_each!([postgres = Postgres + Rabbit, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    a_repeated_version_step_requests_every_response_again,
);

const HTTP_PROCESSOR: &str = "{ type = 'http', api = 'scoring', path = '/score/${item.id}', \
    headers = { Authorization = 'Bearer ${secrets.scoring_key}' }, set = { api_score = '$.score' } }";

/// Creates four rows and a job with an `http` processor, a `command` processor and a filter on `condition`.
async fn prepare_job(env: &mut TestEnvironment, incremental: &str, condition: &str) -> Simulator {
    let processors = format!(
        "{HTTP_PROCESSOR}, {COMMAND_PROCESSOR}, {{ type = 'filter', keep = '{condition}' }}"
    );
    prepare_job_with_processors(env, incremental, &processors).await
}

async fn prepare_job_with_processors(
    env: &mut TestEnvironment,
    incremental: &str,
    processors: &str,
) -> Simulator {
    let simulator = start_simulator(env, 4, Behaviour::default()).await;
    env.execute_sql(
        "ALTER TABLE customers ADD COLUMN version BIGINT; UPDATE customers SET version = id",
    )
    .await;
    env.execute_sql(
        "CREATE TABLE results
             (id BIGINT PRIMARY KEY, name TEXT, version BIGINT, api_score BIGINT, score BIGINT)",
    )
    .await;
    allow_scoring_command(
        env,
        "if os.path.exists('ready'): response = dict(rows=[dict(score=1000)])",
    );
    env.write_job(&format!(
        "apis.scoring.base_url = '{}'
         [[steps]]
         name = 'score'
         source = {{ type = 'sql', table = 'customers', incremental = {incremental} }}
         processors = [{processors}]
         sink = {{ type = 'sql', table = 'results', mode = 'upsert', key = ['id'] }}",
        simulator.url()
    ));
    simulator
}

async fn an_unchanged_row_in_the_version_overlap_is_not_requested_again(mut env: TestEnvironment) {
    let incremental = "{ by = 'version', field = 'version', overlap = 100 }";
    let simulator = prepare_job(&mut env, incremental, "score > 40").await;
    let _consumers = env.start_consumers(1).await;
    for _ in 0..3 {
        env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([3, 1, 0]);
        env.run_command(&["prune", "--older-than", "0s"]).await.assert_exit_code(0);
    }
    assert_eq!((simulator.counts().calls, count_calls(&env)), (4, 4));
    let record_count = env.count_rows("chunkline_answers").await;

    env.execute_sql("UPDATE customers SET version = 5 WHERE id = 2").await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!((simulator.counts().calls, count_calls(&env)), (5, 5));
    env.run_command(&["prune", "--older-than", "0s"]).await.assert_exit_code(0);
    assert_eq!(
        env.count_rows("chunkline_answers").await,
        record_count,
        "the saved responses of the old row version must be pruned"
    );
}

async fn a_row_that_is_filtered_by_a_source_field_is_not_requested_again(mut env: TestEnvironment) {
    let simulator = prepare_job(&mut env, "{ by = 'delete' }", "version > 2").await;
    let _consumers = env.start_consumers(1).await;
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([2, 2, 0]);
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([0, 2, 0]);
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([0, 2, 0]);
    assert_eq!((simulator.counts().calls, count_calls(&env)), (4, 4));
}

async fn a_row_that_is_filtered_by_a_response_is_requested_again(mut env: TestEnvironment) {
    let simulator = prepare_job(&mut env, "{ by = 'delete' }", "score > 100").await;
    let _consumers = env.start_consumers(1).await;
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([2, 2, 0]);
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([0, 2, 0]);
    env.write_file("ready", "");
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([2, 0, 0]);
    assert_eq!((simulator.counts().calls, count_calls(&env)), (8, 8));
    assert_eq!(env.count_rows("chunkline_answers").await, 0);
}

async fn only_the_responses_that_a_filter_depends_on_are_requested_again(mut env: TestEnvironment) {
    // The first filter drops rows 1 and 2 by the command's response, and the second drops row 3 by the API's response.
    // Only those responses are requested again.
    let processors = format!(
        "{HTTP_PROCESSOR}, {},
         {{ type = 'map', set = {{ score = 'score + 1', api_score = 'CAST(api_score AS integer) + 1' }} }},
         {{ type = 'filter', keep = 'score > 100' }}, {{ type = 'filter', keep = 'api_score <> 112' }}",
        COMMAND_PROCESSOR.replace("set =", "fields = ['id'], set =")
    );
    let simulator = prepare_job_with_processors(&mut env, "{ by = 'delete' }", &processors).await;
    let _consumers = env.start_consumers(1).await;
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([1, 3, 0]);
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([0, 3, 0]);
    assert_eq!((simulator.counts().calls, count_calls(&env)), (4 + 1, 4 + 2));

    env.write_file("ready", "");
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([2, 1, 0]);
    assert_eq!((simulator.counts().calls, count_calls(&env)), (4 + 2, 4 + 4));
    assert_eq!(env.count_rows("results WHERE score = 1001 AND api_score = id * 37 + 1").await, 2);
}

async fn each_poll_has_a_new_idempotency_key(mut env: TestEnvironment) {
    let processors = "{ type = 'http', api = 'scoring', path = '/v1/objects', method = 'POST', \
         headers = { Authorization = 'Bearer ${secrets.scoring_key}' }, body = { name = 'write ${item.id}' } },
         { type = 'http', api = 'scoring', path = '/v1/objects', method = 'POST', idempotent = true, \
         headers = { Authorization = 'Bearer ${secrets.scoring_key}' }, body = { name = 'poll ${item.id}' }, \
         set = { score = '$.id' } },
         { type = 'filter', keep = 'CAST(score AS integer) < 0' }";
    let simulator = prepare_job_with_processors(&mut env, "{ by = 'delete' }", processors).await;
    let _consumers = env.start_consumers(1).await;
    for run_count in 1..=3 {
        env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([0, 4, 0]);
        // The simulator creates one object for each distinct idempotency key.
        let objects = simulator.list_objects();
        let count_objects = |prefix| objects.iter().filter(|name| name.starts_with(prefix)).count();
        assert_eq!((count_objects("write"), count_objects("poll")), (4, 4 * run_count));
        assert_eq!(simulator.counts().calls as usize, objects.len());
    }
}

async fn a_repeated_version_step_requests_every_response_again(mut env: TestEnvironment) {
    let incremental = "{ by = 'version', field = 'version', overlap = 100 }";
    let processors = format!(
        "{}, {COMMAND_PROCESSOR}",
        HTTP_PROCESSOR.replace("set =", "idempotency_header = 'Idempotency-Key', set =")
    );
    let simulator = prepare_job_with_processors(&mut env, incremental, &processors).await;
    let _consumers = env.start_consumers(1).await;
    let first_run_id = env.run_job(&[]).await.assert_exit_code(0).run_id();
    let second_run_id = env.run_job(&[]).await.assert_exit_code(0).run_id();
    env.write_file("ready", "");
    for (run_id, expected_call_count) in [(first_run_id, 8), (second_run_id, 12)] {
        env.run_command(&["resume", &run_id, "--from-step", "score"]).await.assert_exit_code(0);
        assert_eq!(
            (simulator.counts().calls, count_calls(&env)),
            (expected_call_count, expected_call_count)
        );
        assert_eq!(env.count_rows("results WHERE score = 1000").await, 4);
    }
    assert!(simulator.requests().values().all(|request| request.idempotency_keys.len() == 1));

    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([4, 0, 0]);
    assert_eq!((simulator.counts().calls, count_calls(&env)), (12, 12));
}
