//! A source row is deleted or marked only if it is unchanged since it was read.

use std::sync::Arc;

use chunkline_connector::source::Source;
use chunkline_core::item::{ItemVersion, Key};
use chunkline_ledger::Attempt;
use chunkline_tests::{DatabaseKind, Process, TestEnvironment, TransportKind, on_each};

use crate::fixtures::*;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    a_changed_row_is_processed_again,
    a_row_that_stops_matching_where_is_not_consumed,
    a_conflict_blocks_the_job_until_it_is_accepted,
    a_conflict_of_an_upsert_is_resolved_by_the_next_run,
    a_repeated_cleanup_leaves_rows_that_reuse_keys,
    an_added_column_is_a_conflict_only_where_it_has_a_value,
    rows_that_another_job_consumed_are_conflicts,
);

const DELETE_SETTING: &str = "incremental = { by = 'delete' }";
const MARK_SETTING: &str =
    "incremental = { by = 'mark', field = 'status', from = 'new', to = 'done' }";
const REMOTE_URL_SETTING: &str = "url = '${secrets.source}'";
const UPSERT_SETTINGS: &str = ", mode = 'upsert', key = 'id'";

/// Creates the file `read` when it gets its first item, and passes items through once the file `released` exists.
const BARRIER_SCRIPT: &str = r#"
import json, os, sys, time
for line in sys.stdin:
    open("read", "w").close()
    while not os.path.exists("released"):
        time.sleep(0.02)
    print(json.dumps({"id": json.loads(line)["id"], "rows": [{}]}), flush=True)
"#;

/// Starts a run whose step has the processor `barrier`, and waits until it has read its items.
pub async fn start_blocked_run(env: &mut TestEnvironment) -> Process {
    env.allow_command("BARRIER", BARRIER_SCRIPT);
    for name in ["read", "released"] {
        let _ = std::fs::remove_file(env.directory().join(name));
    }
    let producer = env.start_run(&[]);
    let path = env.directory().join("read");
    chunkline_tests::wait_until("the items are read", async || path.exists()).await;
    producer
}

pub fn release_run(env: &TestEnvironment) {
    env.write_file("released", "");
}

pub async fn read_versions(source: &Arc<dyn Source>) -> Vec<ItemVersion> {
    let items = source::read_items(source, source::build_full_range()).await;
    items.into_iter().map(|item| ItemVersion { key: item.key, digest: item.digest }).collect()
}

/// Deletes or marks `items` in `source`, and returns the keys of the conflicts.
pub async fn consume_items(
    source: &Arc<dyn Source>,
    items: &[ItemVersion],
    attempt: Attempt,
) -> Vec<Key> {
    source
        .as_consumable()
        .unwrap()
        .consume(items, Box::pin(async move { Ok(attempt) }))
        .await
        .unwrap()
}

async fn create_source_table(env: &TestEnvironment) {
    env.execute_sql(
        "DROP TABLE IF EXISTS src;
             CREATE TABLE src (id BIGINT PRIMARY KEY, amount BIGINT, status VARCHAR(9));
             INSERT INTO src VALUES (1, 10, 'new'), (2, 20, 'new'), (3, 30, 'new')",
    )
    .await;
}

/// Creates an environment for the ledger and the sink, and sets its secret `source` to the database URL of
/// `source_env`.
async fn create_remote_environment(source_env: &TestEnvironment) -> TestEnvironment {
    create_source_table(source_env).await;
    let mut env = TestEnvironment::new(source_env.database_kind, TransportKind::Memory).await;
    env.set_variable("CHUNKLINE_SECRET_SOURCE", source_env.get_variable(DATABASE_URL));
    env.allow_command("BARRIER", BARRIER_SCRIPT);
    release_run(&env);
    env
}

fn write_job(env: &TestEnvironment, source_settings: &str, sink_settings: &str) {
    env.write_job(&format!(
        "params = {{ max_amount = {{ default = 100 }} }}
         [[steps]]
         name = 'move'
         source = {{ type = 'sql', table = 'src', {source_settings} }}
         processors = [{{ type = 'command', name = 'barrier' }}]
         sink = {{ type = 'sql', table = 'dst'{sink_settings} }}"
    ));
}

async fn list_rows(env: &TestEnvironment, from_clause: &str) -> Vec<String> {
    env.fetch_texts(&format!("SELECT id || ':' || amount FROM {from_clause}")).await
}

async fn a_changed_row_is_processed_again(mut env: TestEnvironment) {
    for incremental in [DELETE_SETTING, MARK_SETTING] {
        create_source_table(&env).await;
        write_job(&env, incremental, "");
        let producer = start_blocked_run(&mut env).await;
        env.execute_sql("UPDATE src SET amount = 999 WHERE id = 2; DELETE FROM src WHERE id = 3")
            .await;
        release_run(&env);
        producer.wait_for_exit().await.assert_exit_code(0);
        assert_eq!(list_rows(&env, "dst").await, ["1:10", "2:999"]);
        assert_eq!(env.count_rows("src WHERE status = 'new'").await, 0);
        env.execute_sql("DELETE FROM dst").await;
    }
}

async fn a_row_that_stops_matching_where_is_not_consumed(mut env: TestEnvironment) {
    create_source_table(&env).await;
    env.execute_sql("CREATE TABLE holds (id BIGINT); INSERT INTO src VALUES (4, 400, 'new')").await;
    let condition =
        "amount < :max_amount AND NOT EXISTS (SELECT 1 FROM holds WHERE holds.id = src.id) -- note";
    write_job(&env, &format!("where = '{condition}', {DELETE_SETTING}"), "");
    let producer = start_blocked_run(&mut env).await;
    env.execute_sql("INSERT INTO holds VALUES (2)").await;
    release_run(&env);
    producer.wait_for_exit().await.assert_exit_code(0);
    assert_eq!(list_rows(&env, "dst").await, ["1:10", "3:30"]);
    assert_eq!(list_rows(&env, "src").await, ["2:20", "4:400"]);
}

async fn a_conflict_blocks_the_job_until_it_is_accepted(source_env: TestEnvironment) {
    for incremental in [DELETE_SETTING, MARK_SETTING] {
        let mut env = create_remote_environment(&source_env).await;
        write_job(&env, &format!("{REMOTE_URL_SETTING}, {incremental}"), "");
        let producer = start_blocked_run(&mut env).await;
        source_env.execute_sql("UPDATE src SET amount = 999 WHERE id = 2").await;
        release_run(&env);
        producer
            .wait_for_exit()
            .await
            .assert_exit_code(1)
            .assert_output_contains("1 conflict")
            .assert_output_contains("keys: 2.");
        assert_eq!(list_rows(&source_env, "src WHERE status = 'new'").await, ["2:999"]);

        env.run_job(&[]).await.assert_exit_code(1).assert_output_contains("--accept-conflicts");
        env.run_command(&["cancel", &get_only_run_id(&env).await]).await.assert_exit_code(0);
        env.run_job(&["--again"])
            .await
            .assert_exit_code(1)
            .assert_output_contains("--accept-conflicts");
        assert_eq!(list_rows(&env, "dst").await, ["1:10", "2:20", "3:30"]);

        env.execute_sql("DELETE FROM dst WHERE id = 2").await;
        env.run_job(&["--accept-conflicts"]).await.assert_exit_code(0);
        env.run_job(&[]).await.assert_exit_code(0);
        assert_eq!(list_rows(&env, "dst").await, ["1:10", "2:999", "3:30"]);
    }
}

async fn a_conflict_of_an_upsert_is_resolved_by_the_next_run(source_env: TestEnvironment) {
    let mut env = create_remote_environment(&source_env).await;
    write_job(&env, &format!("{REMOTE_URL_SETTING}, {DELETE_SETTING}"), UPSERT_SETTINGS);
    let producer = start_blocked_run(&mut env).await;
    source_env.execute_sql("UPDATE src SET amount = 999 WHERE id = 2").await;
    release_run(&env);
    producer.wait_for_exit().await.assert_exit_code(0).assert_output_contains("1 conflict");
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([1, 0, 0]);
    assert_eq!(list_rows(&env, "dst").await, ["1:10", "2:999", "3:30"]);
    assert_eq!(source_env.count_rows("src").await, 0);
}

async fn a_repeated_cleanup_leaves_rows_that_reuse_keys(source_env: TestEnvironment) {
    let env = create_remote_environment(&source_env).await;
    write_job(&env, &format!("{REMOTE_URL_SETTING}, {DELETE_SETTING}"), "");
    env.start_run_with_crash_point("after-cleanup", &[])
        .wait_for_exit()
        .await
        .assert_crashed_at("after-cleanup");
    source_env.execute_sql("INSERT INTO src VALUES (1, 10, 'new'), (2, 999, 'new')").await;
    expire_heartbeats(&env).await;
    env.run_job(&[]).await.assert_exit_code(1).assert_output_contains("keys: 1; 2.");
    assert_eq!(list_rows(&source_env, "src").await, ["1:10", "2:999"]);

    env.run_job(&["--accept-conflicts"]).await.assert_exit_code(0);
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(list_rows(&env, "dst").await, ["1:10", "1:10", "2:20", "2:999", "3:30"]);
}

async fn an_added_column_is_a_conflict_only_where_it_has_a_value(source_env: TestEnvironment) {
    let env = create_remote_environment(&source_env).await;
    write_job(&env, &format!("{REMOTE_URL_SETTING}, {MARK_SETTING}"), "");
    env.start_run_with_crash_point("before-cleanup", &[])
        .wait_for_exit()
        .await
        .assert_crashed_at("before-cleanup");
    env.execute_sql("ALTER TABLE dst ADD COLUMN note BIGINT").await;
    source_env.execute_sql("ALTER TABLE src ADD COLUMN note BIGINT").await;
    source_env.execute_sql("UPDATE src SET note = 7 WHERE id = 2").await;
    expire_heartbeats(&env).await;
    env.run_job(&[]).await.assert_exit_code(1).assert_output_contains("keys: 2.");
    let statuses = source_env.fetch_texts("SELECT id || ':' || status FROM src").await;
    assert_eq!(statuses, ["1:done", "2:new", "3:done"]);
}

async fn rows_that_another_job_consumed_are_conflicts(source_env: TestEnvironment) {
    let other_env = create_remote_environment(&source_env).await;
    let mut env = create_remote_environment(&source_env).await;
    for env in [&env, &other_env] {
        write_job(env, &format!("{REMOTE_URL_SETTING}, {MARK_SETTING}"), "");
    }
    let producer = start_blocked_run(&mut env).await;
    other_env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([3, 0, 0]);
    release_run(&env);
    producer.wait_for_exit().await.assert_exit_code(1).assert_output_contains("3 conflicts");
}

/// The locking read before a delete must decode every type as the first read does, or a row would always appear
/// changed.
#[tokio::test]
async fn rows_of_any_type_are_found_unchanged() {
    let tables = [
        (
            DatabaseKind::Postgres,
            "a real, b numeric(9,2), c interval, d tstzrange, e jsonb, f timestamptz[], g bytea, h point",
            "0.1, 1.50, '1 day 2 hours', '[2026-01-01, 2026-02-01)', '{\"a\": 1}', '{2026-01-01}', '\\x00', '(0.1,0.2)'",
        ),
        (
            DatabaseKind::Mysql,
            "a FLOAT, b DECIMAL(9,2), c TIMESTAMP(3), d DATETIME, e JSON, f BIT(3), g BLOB, h ENUM('x', 'y')",
            "0.1, 1.50, '2026-01-01 10:00:00.5', '2026-01-01', '{\"a\": 1}', 5, x'00', 'y'",
        ),
        (
            DatabaseKind::Sqlite,
            "a REAL, b NUMERIC, c TIMESTAMP, d BOOLEAN, e JSON TEXT, f BLOB",
            "0.1, 1.50, '2026-01-01T10:00', 1, '{\"a\": 1}', x'00'",
        ),
    ];
    for (database_kind, columns, values) in tables {
        let env = TestEnvironment::new(database_kind, TransportKind::Memory).await;
        env
            .execute_sql(&format!(
                "CREATE TABLE src (id BIGINT PRIMARY KEY, {columns}); INSERT INTO src VALUES (1, {values})"
            ))
            .await;
        env.write_job(&format!(
            "time_zone = 'Etc/GMT-9'
             [[steps]]
             name = 'move'
             source = {{ type = 'sql', table = 'src', where = 'id > 0', {DELETE_SETTING} }}
             sink = {{ type = 'sql', table = 'dst' }}"
        ));
        env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([1, 0, 0]);
        assert_eq!((env.count_rows("src").await, env.count_rows("dst").await), (0, 1));
    }
}

#[tokio::test]
async fn mysql_timestamps_are_keys_and_marks_in_any_time_zone() {
    let env = TestEnvironment::new(DatabaseKind::Mysql, TransportKind::Memory).await;
    env
        .execute_sql(
            "CREATE TABLE src (at TIMESTAMP PRIMARY KEY, done TIMESTAMP NULL);
             INSERT INTO src VALUES (FROM_UNIXTIME(1000000), NULL), (FROM_UNIXTIME(1000000 + 9 * 3600), NULL)",
        )
        .await;
    env.write_job(
        "time_zone = 'Etc/GMT-9'
         [[steps]]
         name = 'move'
         source = { type = 'sql', table = 'src', incremental = { by = 'mark', field = 'done', to = 1970-01-02T00:00:00Z } }
         sink = { type = 'sql', table = 'dst' }",
    );
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([2, 0, 0]);
    assert_eq!(env.count_rows("src WHERE UNIX_TIMESTAMP(done) = 86400").await, 2);
}
