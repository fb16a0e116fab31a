//! Requests that create objects take effect exactly once. The tests count the objects in the simulator.

use std::collections::BTreeSet;
use std::time::Duration;

use chunkline_simulator::{Behaviour, Simulator};
use chunkline_tests::scoring::build_latency_behaviour;
use chunkline_tests::{TestEnvironment, on_each, wait_until};
use rand::prelude::*;

use crate::fixtures::expire_heartbeats;

on_each!([postgres = Postgres + Rabbit, sqlite = Sqlite + Memory]:
    a_partly_created_batch_is_not_split_or_repeated,
    a_batch_whose_2xx_counts_as_an_error_is_only_resent_unchanged,
    items_of_runs_with_different_parameters_have_separate_idempotency_keys,
    a_corrected_item_gets_a_new_idempotency_key,
    a_conflict_with_the_first_attempt_is_retried,
    an_unconsumed_item_keeps_its_idempotency_key_and_a_reused_source_key_gets_a_new_one,
    a_row_that_is_read_again_by_version_is_sent_again_only_if_it_has_changed,
);

on_each!([postgres = Postgres + Rabbit, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    seeded_faults_create_each_single_object_once,
    seeded_faults_create_each_batched_object_once,
);

const DELETE_SETTING: &str = ", incremental = { by = 'delete' }";

#[derive(Clone, Copy)]
struct JobConfig {
    /// Additional settings of the source.
    incremental: &'static str,
    batch_size: Option<u32>,
    chunk_size: u32,
    api_settings: &'static str,
}

const UNBATCHED_CONFIG: JobConfig =
    JobConfig { incremental: "", batch_size: None, chunk_size: 50, api_settings: "" };

/// Creates the source and the sink. The sink rejects an item whose `note` is null, after the API has created its
/// object.
async fn create_tables(env: &TestEnvironment) {
    env.execute_sql(
        "CREATE TABLE outbox (id BIGINT PRIMARY KEY, name TEXT, note TEXT);
              CREATE TABLE created (id BIGINT, name TEXT, note TEXT NOT NULL, object_id BIGINT)",
    )
    .await;
}

async fn insert_items(env: &TestEnvironment, items: impl IntoIterator<Item = (u32, String)>) {
    let rows: Vec<_> =
        items.into_iter().map(|(id, name)| format!("({id}, '{name}', 'ok')")).collect();
    env.execute_sql(&format!("INSERT INTO outbox VALUES {}", rows.join(", "))).await;
}

fn write_job(
    env: &TestEnvironment,
    simulator: &Simulator,
    JobConfig { incremental, batch_size, chunk_size, api_settings }: JobConfig,
) {
    let request = match batch_size {
        Some(size) => format!(
            "body.names = ['${{item.name}}']\nbatch = {{ size = {size}, results = '$.results', index = '$.index' }}"
        ),
        None => "body.name = '${item.name}'".to_owned(),
    };
    env.write_job(&format!(
        r#"[apis.crm]
           base_url = "{}"
           {api_settings}

           [[steps]]
           name = "create"
           chunk_size = {chunk_size}
           skip_limit = "100%"
           source = {{ type = "sql", table = "outbox"{incremental} }}
           sink = {{ type = "sql", table = "created" }}

           [[steps.processors]]
           type = "http"
           api = "crm"
           path = "/v1/objects"
           set = {{ object_id = "$.id" }}
           {request}"#,
        simulator.url()
    ));
}

/// Asserts that the API has one object for each of `expected_names`, and that the sink has the id of each.
async fn assert_created_once(
    env: &TestEnvironment,
    simulator: &Simulator,
    expected_names: impl IntoIterator<Item = String>,
) {
    let sort_texts = |mut texts: Vec<String>| {
        texts.sort();
        texts
    };
    let objects = simulator.list_objects();
    assert_eq!(sort_texts(objects.clone()), sort_texts(expected_names.into_iter().collect()));
    let expected_rows =
        objects.iter().enumerate().map(|(id, name)| format!("{name}:{id}")).collect();
    assert_eq!(
        env.fetch_texts("SELECT name || ':' || object_id FROM created").await,
        sort_texts(expected_rows)
    );
}

fn format_name(number: u32) -> String {
    format!("contact {number}")
}

async fn a_partly_created_batch_is_not_split_or_repeated(env: TestEnvironment) {
    create_tables(&env).await;
    insert_items(&env, (1..=64).map(|id| (id, format_name(id)))).await;
    env.execute_sql("UPDATE outbox SET name = 'invalid' WHERE id = 30").await;
    let simulator = Simulator::start(Behaviour::default()).await.unwrap();
    write_job(
        &env,
        &simulator,
        JobConfig { batch_size: Some(64), chunk_size: 64, ..UNBATCHED_CONFIG },
    );
    let job = std::fs::read_to_string(env.directory().join("job.toml")).unwrap();
    let _consumers = env.start_consumers(1).await;

    // Without `index`, no result can be matched to its item.
    env.write_job(&job.replace(", index = '$.index'", ""));
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([0, 0, 64]);
    env.write_job(&job);
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([63, 0, 1]);
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([63, 0, 1]);
    assert_eq!((simulator.counts().calls, simulator.list_objects().len()), (1, 63));

    env.execute_sql("UPDATE outbox SET name = 'contact 30' WHERE id = 30").await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_created_once(&env, &simulator, (1..=64).map(format_name)).await;
}

async fn a_batch_whose_2xx_counts_as_an_error_is_only_resent_unchanged(env: TestEnvironment) {
    create_tables(&env).await;
    insert_items(&env, [(1, format_name(1)), (2, "invalid".to_owned())]).await;
    let simulator = Simulator::start(Behaviour::default()).await.unwrap();
    let config = JobConfig { batch_size: Some(2), ..UNBATCHED_CONFIG };
    let api_settings = "rules = [{ when = 'status = 207', action = 'fail_item' }]";
    write_job(&env, &simulator, JobConfig { api_settings, ..config });
    let _consumers = env.start_consumers(1).await;
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([0, 0, 2]);
    env.execute_sql("UPDATE outbox SET name = 'contact 2' WHERE id = 2").await;
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([1, 0, 1]);
    write_job(&env, &simulator, config);
    env.run_job(&[]).await.assert_exit_code(0);
    assert_created_once(&env, &simulator, [1, 2].map(format_name)).await;
}

async fn items_of_runs_with_different_parameters_have_separate_idempotency_keys(
    env: TestEnvironment,
) {
    create_tables(&env).await;
    insert_items(&env, [(1, format_name(1))]).await;
    env.execute_sql(
        "CREATE TABLE other_outbox (id BIGINT PRIMARY KEY, name TEXT, note TEXT);
              INSERT INTO other_outbox SELECT * FROM outbox; UPDATE outbox SET note = NULL",
    )
    .await;
    let simulator = Simulator::start(Behaviour::default()).await.unwrap();
    write_job(
        &env,
        &simulator,
        JobConfig {
            incremental: DELETE_SETTING,
            api_settings: "[params]\ntable = {}",
            ..UNBATCHED_CONFIG
        },
    );
    let job = std::fs::read_to_string(env.directory().join("job.toml")).unwrap();
    env.write_job(&job.replace(r#""outbox""#, r#""${params.table}""#));
    let _consumers = env.start_consumers(1).await;
    env.run_job(&["--param", "table=outbox"]).await.assert_exit_code(3);
    env.run_job(&["--param", "table=other_outbox"]).await.assert_exit_code(0);
    env.run_command(&["prune", "--older-than", "0s", "--with-failed-items"])
        .await
        .assert_output_contains("pruned 1 run");
    env.execute_sql("UPDATE outbox SET note = 'ok'").await;
    env.run_job(&["--param", "table=outbox"]).await.assert_exit_code(0);
    assert_created_once(&env, &simulator, [1, 1].map(format_name)).await;
}

async fn a_corrected_item_gets_a_new_idempotency_key(env: TestEnvironment) {
    create_tables(&env).await;
    insert_items(&env, [(1, "invalid".to_owned())]).await;
    let simulator = Simulator::start(Behaviour::default()).await.unwrap();
    write_job(&env, &simulator, UNBATCHED_CONFIG);
    let _consumers = env.start_consumers(1).await;
    env.run_job(&[]).await.assert_exit_code(3);
    env.run_job(&[]).await.assert_exit_code(3);
    env.execute_sql("UPDATE outbox SET name = 'contact 1'").await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_created_once(&env, &simulator, [format_name(1)]).await;
    let keys: Vec<_> =
        simulator.requests().into_values().flat_map(|history| history.idempotency_keys).collect();
    assert_eq!((keys.len(), BTreeSet::from_iter(keys).len(), simulator.counts().calls), (2, 2, 3));
}

async fn a_conflict_with_the_first_attempt_is_retried(env: TestEnvironment) {
    create_tables(&env).await;
    insert_items(&env, [(1, format_name(1))]).await;
    let simulator = Simulator::start(build_latency_behaviour(5000)).await.unwrap();
    write_job(
        &env,
        &simulator,
        JobConfig { api_settings: "timeout = '2s'\nattempts = 3", ..UNBATCHED_CONFIG },
    );
    let _consumers = env.start_consumers(1).await;
    let producer = env.start_run(&[]);
    wait_until("the first attempt has arrived", async || simulator.counts().calls > 0).await;
    simulator.update_behaviour(|api| api.latency = Duration::ZERO);
    producer.wait_for_exit().await.assert_exit_code(0);
    assert_created_once(&env, &simulator, [format_name(1)]).await;
}

async fn an_unconsumed_item_keeps_its_idempotency_key_and_a_reused_source_key_gets_a_new_one(
    env: TestEnvironment,
) {
    create_tables(&env).await;
    insert_items(&env, [(1, format_name(1)), (2, format_name(2))]).await;
    env.execute_sql("UPDATE outbox SET note = NULL WHERE id = 2").await;
    let simulator = Simulator::start(Behaviour::default()).await.unwrap();
    write_job(&env, &simulator, JobConfig { incremental: DELETE_SETTING, ..UNBATCHED_CONFIG });
    let _consumers = env.start_consumers(1).await;
    let first_run = env.run_job(&[]).await.assert_exit_code(3);
    env.run_command(&["prune", "--older-than", "0s", "--with-failed-items"])
        .await
        .assert_output_contains("pruned 0 runs");
    assert_ne!(env.run_job(&[]).await.assert_exit_code(3).run_id(), first_run.run_id());
    env.run_command(&["prune", "--older-than", "0s", "--with-failed-items"])
        .await
        .assert_output_contains("pruned 1 run");

    env.execute_sql("UPDATE outbox SET note = 'ok'").await;
    insert_items(&env, [(1, format_name(1))]).await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_created_once(&env, &simulator, [1, 1, 2].map(format_name)).await;
    assert_eq!((simulator.counts().calls, env.count_rows("chunkline_answers").await), (3, 0));
}

async fn a_row_that_is_read_again_by_version_is_sent_again_only_if_it_has_changed(
    env: TestEnvironment,
) {
    env
        .execute_sql("CREATE TABLE outbox (id BIGINT PRIMARY KEY, name TEXT, note TEXT, version BIGINT);
              CREATE TABLE created (id BIGINT PRIMARY KEY, name TEXT, note TEXT NOT NULL, version BIGINT, object_id BIGINT);
              INSERT INTO outbox VALUES (1, 'a', 'ok', 1), (2, 'b', NULL, 2)")
        .await;
    let simulator = Simulator::start(Behaviour::default()).await.unwrap();
    let incremental = ", incremental = { by = 'version', field = 'version', overlap = 100 }";
    write_job(&env, &simulator, JobConfig { incremental, ..UNBATCHED_CONFIG });
    let job = std::fs::read_to_string(env.directory().join("job.toml")).unwrap();
    env.write_job(&job.replace(r#""created" }"#, r#""created", mode = "upsert", key = ["id"] }"#));
    let _consumers = env.start_consumers(1).await;
    env.run_job(&[]).await.assert_exit_code(3);
    env.run_job(&[]).await.assert_exit_code(3);
    env.execute_sql("UPDATE outbox SET note = 'ok', version = 3 WHERE id = 2").await;
    env.run_job(&[]).await.assert_exit_code(0);
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(simulator.counts().calls, 2);

    for (name, version) in [("c", 4), ("a", 5)] {
        env.execute_sql(&format!(
            "UPDATE outbox SET name = '{name}', version = {version} WHERE id = 1"
        ))
        .await;
        env.run_job(&[]).await.assert_exit_code(0);
    }
    assert_eq!(simulator.list_objects()[2..], ["c", "a"]);
    assert_eq!(simulator.counts().calls, 4);

    // A backdated row extends the window, which is safe only while the responses are kept.
    env.execute_sql("INSERT INTO outbox VALUES (3, 'd', 'ok', -200)").await;
    env.run_job(&[]).await.assert_exit_code(0);
    env.run_job(&[]).await.assert_exit_code(0);
    env.run_command(&["prune", "--older-than", "0s"]).await.assert_exit_code(0);
    env.execute_sql("INSERT INTO outbox VALUES (4, 'e', 'ok', -300)").await;
    env.run_job(&[]).await.assert_exit_code(1).assert_error_code("late_items");
    env.execute_sql("UPDATE outbox SET version = 6 WHERE id = 4").await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(simulator.list_objects()[4..], ["d", "e"]);
}

async fn seeded_faults_create_each_single_object_once(env: TestEnvironment) {
    run_seeded_histories(env, false).await;
}

async fn seeded_faults_create_each_batched_object_once(env: TestEnvironment) {
    run_seeded_histories(env, true).await;
}

/// The seed determines the faults, but not their timing relative to the calls. `CHUNKLINE_TEST_SEED` overrides it.
async fn run_seeded_histories(env: TestEnvironment, is_batched: bool) {
    create_tables(&env).await;
    let first_seed = std::env::var("CHUNKLINE_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    for (seed, incremental) in (first_seed..).zip(["", DELETE_SETTING]) {
        println!("CHUNKLINE_TEST_SEED={seed}");
        env.execute_sql("DELETE FROM outbox; DELETE FROM created").await;
        run_history(&env, incremental, is_batched, seed).await;
    }
}

async fn run_history(
    env: &TestEnvironment,
    incremental: &'static str,
    is_batched: bool,
    seed: u64,
) {
    const ITEM_COUNT: u32 = 240;
    const CRASH_COUNT: u32 = 5;
    let rng = &mut StdRng::seed_from_u64(seed);
    insert_items(env, (1..=ITEM_COUNT).map(|id| (id, format_name(id)))).await;
    env.execute_sql("UPDATE outbox SET name = 'invalid' WHERE id % 11 = 0; UPDATE outbox SET note = NULL WHERE id % 7 = 0").await;
    let simulator =
        Simulator::start(Behaviour { error_share: 0.05, seed, ..build_latency_behaviour(60) })
            .await
            .unwrap();
    let correct_items = async |condition: &str| {
        env.execute_sql(&format!(
            "UPDATE outbox SET name = 'contact ' || id, note = 'ok' WHERE {condition}"
        ))
        .await;
    };
    let run_key = seed.to_string();
    let arguments: &[&str] = if incremental.is_empty() { &["--run-key", &run_key] } else { &[] };

    for _ in 0..CRASH_COUNT {
        let (batch_size, chunk_size) =
            (is_batched.then(|| rng.random_range(2..9)), rng.random_range(10..60));
        write_job(
            env,
            &simulator,
            JobConfig { incremental, batch_size, chunk_size, api_settings: "max_concurrency = 6" },
        );
        let consumers = env.start_consumers(2).await;
        let mut producer = env.start_run(arguments);
        let kill_at_call_count =
            simulator.counts().calls + rng.random_range(1..if is_batched { 20 } else { 90 });
        wait_until(
            "the API has received `kill_at_call_count` calls or the producer exits",
            async || simulator.counts().calls >= kill_at_call_count || !producer.is_running(),
        )
        .await;
        consumers.into_iter().chain([producer]).for_each(drop);
        expire_heartbeats(env).await;
        env.execute_sql("DELETE FROM chunkline_leases; DELETE FROM chunkline_limits").await;

        correct_items(&format!("id % 5 = {}", rng.random_range(0..5))).await;
        if !incremental.is_empty() && rng.random_bool(0.5) {
            for run_id in
                env.fetch_texts("SELECT run FROM chunkline_runs WHERE status = 'running'").await
            {
                env.run_command(&["cancel", &run_id]).await.assert_exit_code(0);
            }
        }
    }
    correct_items("1 = 1").await;
    simulator.update_behaviour(|api| *api = Behaviour::default());
    let _consumers = env.start_consumers(2).await;
    // Items that failed before their correction need one more retry.
    if env.run_job(arguments).await.code != Some(0) {
        env.run_job(arguments).await.assert_exit_code(0);
    }
    assert_created_once(env, &simulator, (1..=ITEM_COUNT).map(format_name)).await;
}
