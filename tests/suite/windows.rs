//! Time windows and version windows neither lose nor duplicate a row.

mod history;
mod versions;

use chrono::{TimeDelta, Utc};
use chunkline_database::{Access, Database};
use chunkline_tests::{DatabaseKind, ProcessOutput, TestEnvironment, TransportKind, on_each};

on_each!([postgres = Postgres + Rabbit, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    a_cursor_ignores_parameters_that_do_not_affect_item_selection,
    a_late_row_is_reported_several_windows_later_despite_a_purge,
    a_cancelled_window_is_continued,
    the_failed_items_of_a_cancelled_run_are_retried_by_the_next,
    failed_items_are_retried_if_the_run_is_cancelled_in_a_later_step,
    a_continued_window_does_not_overwrite_a_newer_one,
    one_bad_row_does_not_block_newer_ones,
    a_timestamp_column_without_a_zone_requires_time_zone,
    rows_with_a_null_time_are_reported,
    updated_rows_are_read_again_by_their_version,
    a_failed_row_is_read_by_every_run_until_it_is_written,
);

/// Creates `events`, whose timestamps have no time zone, and a sink that rejects the name 'bad'.
async fn create_tables(env: &TestEnvironment) {
    let time_type =
        if env.database_kind == DatabaseKind::Postgres { "TIMESTAMP" } else { "DATETIME" };
    env.execute_sql(&format!(
        "CREATE TABLE events (id BIGINT PRIMARY KEY, name TEXT, at {time_type});
             CREATE TABLE seen (id BIGINT, name TEXT CHECK (name <> 'bad'), at {time_type})"
    ))
    .await;
}

async fn add_event(env: &TestEnvironment, id: i64, name: &str, minutes_ago: i64) {
    let event_time = Utc::now() - TimeDelta::minutes(minutes_ago);
    env.execute_sql(&format!(
        "INSERT INTO events VALUES ({id}, '{name}', '{}')",
        event_time.format("%F %T")
    ))
    .await;
}

const JOB: &str = r#"
    time_zone = "UTC"
    params = { lag = {}, size = { default = 1 }, label = { default = "" }, skips = { default = 0 } }
    [[steps]]
    name = "copy"
    chunk_size = "${params.size}"
    skip_limit = "${params.skips}"
    source = { type = "sql", table = "events", incremental = { by = "time", field = "at", lag = "${params.lag}" } }
    processors = [{ type = "map", set = { name = "name || :label" } }]
    sink = { type = "sql", table = "seen" }"#;

/// Runs the job with a lag of `lag_minutes`. A shorter lag simulates the passage of time.
async fn run_with_lag(
    env: &TestEnvironment,
    lag_minutes: u32,
    arguments: &[&str],
) -> ProcessOutput {
    env.run_job(&[&["--param", &format!("lag={lag_minutes}min")], arguments].concat()).await
}

async fn list_sink_ids(env: &TestEnvironment) -> Vec<String> {
    env.fetch_texts("SELECT id || '' FROM seen").await
}

async fn a_cursor_ignores_parameters_that_do_not_affect_item_selection(env: TestEnvironment) {
    create_tables(&env).await;
    env.write_job(JOB);
    let _consumers = env.start_consumers(1).await;
    add_event(&env, 1, "a", 100).await;
    run_with_lag(&env, 60, &[]).await.assert_exit_code(0);
    add_event(&env, 2, "b", 50).await;
    run_with_lag(&env, 30, &["--param", "size=500", "--param", "label=x"])
        .await
        .assert_exit_code(0);
    assert_eq!(list_sink_ids(&env).await, ["1", "2"]);

    // If a filter uses a parameter, each value of that parameter has its own cursor.
    env.write_job(&JOB.replace(
        r#""map", set = { name = "name || :label" }"#,
        r#""filter", keep = "name = :label""#,
    ));
    env.execute_sql("DELETE FROM seen").await;
    for label in ["label=a", "label=b", "label=a"] {
        run_with_lag(&env, 30, &["--param", label]).await.assert_exit_code(0);
    }
    assert_eq!(list_sink_ids(&env).await, ["1", "2"]);
}

async fn a_late_row_is_reported_several_windows_later_despite_a_purge(env: TestEnvironment) {
    create_tables(&env).await;
    env.write_job(JOB);
    let _consumers = env.start_consumers(1).await;
    for id in 1..=3 {
        add_event(&env, id, "a", 100).await;
    }
    for lag in [60, 50, 40] {
        run_with_lag(&env, lag, &[]).await.assert_exit_code(0);
    }
    env.execute_sql("DELETE FROM events WHERE id = 1").await;
    run_with_lag(&env, 30, &[]).await.assert_exit_code(0);

    env.execute_sql("DELETE FROM events WHERE id = 2").await;
    add_event(&env, 9, "late", 90).await;
    run_with_lag(&env, 20, &[])
        .await
        .assert_exit_code(1)
        .assert_output_contains("1 item with at")
        .assert_output_contains("(id 9)");
    run_with_lag(&env, 20, &["--accept-late-items"]).await.assert_exit_code(0);
    run_with_lag(&env, 10, &[]).await.assert_exit_code(0);
    assert_eq!(list_sink_ids(&env).await, ["1", "2", "3"]);
}

async fn a_cancelled_window_is_continued(env: TestEnvironment) {
    create_tables(&env).await;
    env.write_job(JOB);
    let _consumers = env.start_consumers(1).await;
    for (id, name) in [(1, "a"), (2, "bad"), (3, "c")] {
        add_event(&env, id, name, 100).await;
    }
    add_event(&env, 4, "d", 50).await;
    let run_id = run_with_lag(&env, 60, &["--param", "size=3"]).await.assert_exit_code(1).run_id();
    env.run_command(&["cancel", &run_id]).await.assert_exit_code(0);
    env.run_command(&["prune", "--older-than", "0s"])
        .await
        .assert_exit_code(0)
        .assert_output_contains("pruned 0 runs");
    env.execute_sql("UPDATE events SET name = 'b' WHERE id = 2").await;
    run_with_lag(&env, 30, &[])
        .await
        .assert_exit_code(0)
        .assert_output_contains("continuing the time window");
    assert_eq!(list_sink_ids(&env).await, ["1", "2", "3", "4"]);
    run_with_lag(&env, 20, &[]).await.assert_exit_code(0).assert_item_counts([0, 0, 0]);
    env.run_command(&["prune", "--older-than", "0s"])
        .await
        .assert_exit_code(0)
        .assert_output_contains("pruned 4 runs");
}

async fn the_failed_items_of_a_cancelled_run_are_retried_by_the_next(env: TestEnvironment) {
    create_tables(&env).await;
    env.write_job(JOB);
    let _consumers = env.start_consumers(1).await;
    add_event(&env, 1, "a", 100).await;
    add_event(&env, 2, "bad", 100).await;
    let producer =
        env.start_run_with_crash_point("after-step-end", &["--param=lag=1h", "--param=skips=1"]);
    producer.wait_for_exit().await.assert_crashed_at("after-step-end");
    env.run_command(&["cancel", &crate::fixtures::get_only_run_id(&env).await])
        .await
        .assert_exit_code(0);
    env.execute_sql("UPDATE events SET name = 'b' WHERE id = 2").await;
    run_with_lag(&env, 30, &[]).await.assert_exit_code(0);
    assert_eq!(list_sink_ids(&env).await, ["1", "2"]);
}

async fn failed_items_are_retried_if_the_run_is_cancelled_in_a_later_step(env: TestEnvironment) {
    create_tables(&env).await;
    env.execute_sql("CREATE TABLE archive (id BIGINT); CREATE TABLE guard (n BIGINT PRIMARY KEY); INSERT INTO guard VALUES (1)").await;
    env.write_job(&format!(
        "{JOB}\n[[steps]]\nname = 'drain'\nsql = 'INSERT INTO archive SELECT id FROM seen; DELETE FROM seen'
         [[steps]]\nname = 'guard'\nsql = 'INSERT INTO guard VALUES (1); DELETE FROM guard'"
    ));
    let _consumers = env.start_consumers(1).await;
    add_event(&env, 1, "a", 100).await;
    add_event(&env, 2, "bad", 100).await;
    let run_id = run_with_lag(&env, 60, &["--param=skips=1"]).await.assert_exit_code(1).run_id();
    env.run_command(&["cancel", &run_id]).await.assert_exit_code(0);
    env.run_command(&["prune", "--older-than", "0s"])
        .await
        .assert_exit_code(0)
        .assert_output_contains("pruned 0 runs");
    env.execute_sql("UPDATE events SET name = 'b' WHERE id = 2; DELETE FROM guard").await;
    run_with_lag(&env, 30, &[]).await.assert_exit_code(0);
    assert_eq!(env.fetch_texts("SELECT id || '' FROM archive").await, ["1", "2"]);
}

async fn a_continued_window_does_not_overwrite_a_newer_one(env: TestEnvironment) {
    create_tables(&env).await;
    env.execute_sql(
        "CREATE TABLE latest (k BIGINT PRIMARY KEY, id BIGINT, name TEXT CHECK (name <> 'bad'))",
    )
    .await;
    let job = JOB.replace(r#"name = "name || :label" }"#, r#"k = "1" }, drop = ["at"]"#);
    env.write_job(&job.replace(r#""seen""#, r#""latest", mode = "upsert", key = "k""#));
    let _consumers = env.start_consumers(1).await;
    add_event(&env, 1, "bad", 100).await;
    let older_run_id = run_with_lag(&env, 60, &[]).await.assert_exit_code(1).run_id();
    add_event(&env, 2, "b", 50).await;
    run_with_lag(&env, 40, &[]).await.assert_exit_code(1);
    env.run_command(&["cancel", &older_run_id]).await.assert_exit_code(0);
    env.execute_sql("UPDATE events SET name = 'a' WHERE id = 1").await;
    run_with_lag(&env, 30, &[]).await.assert_exit_code(0);
    assert_eq!(env.fetch_texts("SELECT id || name FROM latest").await, ["2b"]);
}

async fn one_bad_row_does_not_block_newer_ones(env: TestEnvironment) {
    create_tables(&env).await;
    env.write_job(JOB);
    let _consumers = env.start_consumers(1).await;
    add_event(&env, 1, "bad", 100).await;
    run_with_lag(&env, 60, &[]).await.assert_exit_code(1);
    add_event(&env, 2, "b", 50).await;
    run_with_lag(&env, 40, &[]).await.assert_exit_code(1);
    assert_eq!(list_sink_ids(&env).await, ["2"]);

    env.execute_sql("UPDATE events SET name = 'a' WHERE id = 1").await;
    add_event(&env, 3, "c", 30).await;
    run_with_lag(&env, 20, &[]).await.assert_exit_code(0);
    assert_eq!(list_sink_ids(&env).await, ["1", "2", "3"]);
}

async fn a_timestamp_column_without_a_zone_requires_time_zone(env: TestEnvironment) {
    create_tables(&env).await;
    let _consumers = env.start_consumers(1).await;
    env.write_job(&JOB.replace(r#"time_zone = "UTC""#, ""));
    run_with_lag(&env, 60, &[]).await.assert_exit_code(2).assert_output_contains("time_zone");

    // Honolulu is always ten hours behind UTC.
    env.write_job(&JOB.replace("UTC", "Pacific/Honolulu"));
    add_event(&env, 1, "a", 600 + 100).await;
    run_with_lag(&env, 60, &[]).await.assert_exit_code(0).assert_item_counts([1, 0, 0]);
    add_event(&env, 2, "b", 600 + 50).await;
    add_event(&env, 3, "c", 600 + 5).await;
    run_with_lag(&env, 30, &[]).await.assert_exit_code(0);
    assert_eq!(list_sink_ids(&env).await, ["1", "2"]);
}

async fn rows_with_a_null_time_are_reported(env: TestEnvironment) {
    create_tables(&env).await;
    env.write_job(JOB);
    let _consumers = env.start_consumers(1).await;
    env.execute_sql("INSERT INTO events VALUES (1, 'a', NULL)").await;
    run_with_lag(&env, 60, &[])
        .await
        .assert_exit_code(0)
        .assert_output_contains("at is null in 1 item");
}

fn build_version_job(field: &str) -> String {
    format!(
        r#"time_zone = "UTC"
           [[steps]]
           name = "sync"
           source = {{ type = "sql", table = "events", incremental = {{ by = "version", field = "{field}" }} }}
           sink = {{ type = "sql", table = "copy_by_{field}", mode = "upsert", key = "id" }}"#
    )
}

async fn updated_rows_are_read_again_by_their_version(env: TestEnvironment) {
    create_tables(&env).await;
    for (id, minutes_ago) in [(1, 300), (2, 200), (3, 100)] {
        add_event(&env, id, "old", minutes_ago).await;
    }
    env.execute_sql("ALTER TABLE events ADD COLUMN version BIGINT; UPDATE events SET version = id")
        .await;
    let _consumers = env.start_consumers(1).await;
    let run_version_job = async |field: &str| {
        env.write_job(&build_version_job(field));
        let read_count =
            env.run_job(&[]).await.assert_exit_code(0).json()["steps"][0]["items_read"].clone();
        let copy_query = format!("SELECT id || name FROM copy_by_{field}");
        env.assert_same_rows(&copy_query, "SELECT id || name FROM events").await;
        read_count
    };
    assert_eq!([run_version_job("at").await, run_version_job("version").await], [3, 3]);

    let now = Utc::now().format("%F %T");
    env.execute_sql(&format!(
        "UPDATE events SET name = 'new', version = 4, at = '{now}' WHERE id = 1"
    ))
    .await;
    env.execute_sql("INSERT INTO events VALUES (4, 'unversioned', NULL, NULL)").await;
    let read_counts = [run_version_job("at").await, run_version_job("version").await];
    assert_eq!(
        read_counts,
        [3, 3],
        "the changed row, the row with no version, and the row at the cursor"
    );

    env.write_job(&build_version_job("at").replace(r#", mode = "upsert", key = "id""#, ""));
    env.run_job(&[]).await.assert_exit_code(2).assert_output_contains("upsert");
}

async fn a_failed_row_is_read_by_every_run_until_it_is_written(env: TestEnvironment) {
    env
        .execute_sql(
            "CREATE TABLE events (id BIGINT PRIMARY KEY, version BIGINT, name TEXT);
             CREATE TABLE copy_by_version (id BIGINT PRIMARY KEY, version BIGINT, name TEXT NOT NULL);
             INSERT INTO events VALUES (1, 1, NULL), (2, 2, 'b')",
        )
        .await;
    env.write_job(&(build_version_job("version") + "\nskip_limit = 1"));
    let _consumers = env.start_consumers(1).await;
    for _ in 0..2 {
        env.run_job(&[]).await.assert_exit_code(3);
    }
    env.execute_sql("UPDATE events SET name = 'a' WHERE id = 1").await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(env.fetch_texts("SELECT name FROM copy_by_version").await, ["a", "b"]);
}

#[tokio::test]
async fn a_version_that_commits_late_is_still_read() {
    for database_kind in [DatabaseKind::Postgres, DatabaseKind::Mysql] {
        let env = TestEnvironment::new(database_kind, TransportKind::Memory).await;
        env.execute_sql("CREATE TABLE events (id BIGINT PRIMARY KEY, version BIGINT); INSERT INTO events VALUES (1, 1)").await;
        env.write_job(&build_version_job("version"));
        env.run_job(&[]).await.assert_exit_code(0);

        let application_database =
            Database::open(env.get_variable("CHUNKLINE_DATABASE_URL")).await.unwrap();
        let mut session = application_database.acquire_connection(Access::Write).await.unwrap();
        session.execute_script("BEGIN; INSERT INTO events VALUES (2, 2)").await.unwrap();
        for version in [3, 4] {
            env.execute_sql(&format!("INSERT INTO events VALUES ({version}, {version})")).await;
            env.run_job(&[]).await.assert_exit_code(0);
        }
        session.execute_script("COMMIT").await.unwrap();
        env.run_job(&[]).await.assert_exit_code(0);
        assert_eq!(env.count_rows("copy_by_version").await, 4);
    }
}
