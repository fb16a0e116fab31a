//! Reading backdated rows, whose version is less than the stored cursor.

use super::*;
use crate::fixtures::create_copy_tables;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    a_backdated_version_is_read,
    look_back_limits_the_versions_that_are_checked,
);

const CREATE_EVENTS_SQL: &str =
    "CREATE TABLE events (id BIGINT PRIMARY KEY, version BIGINT, name TEXT);
    INSERT INTO events VALUES (1, 10, 'a'), (2, 20, 'b'), (3, 30, 'c')";

async fn assert_read_count(env: &TestEnvironment, expected: u64) {
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([expected, 0, 0]);
}

async fn a_backdated_version_is_read(env: TestEnvironment) {
    create_tables(&env).await;
    // Honolulu is always ten hours behind UTC.
    env.write_job(&build_version_job("at").replace("UTC", "Pacific/Honolulu"));
    for (id, minutes_ago) in [(1, 9000), (2, 3000), (3, 1000)] {
        add_event(&env, id, "old", minutes_ago).await;
    }
    assert_read_count(&env, 3).await;
    add_event(&env, 4, "backdated", 5000).await;
    assert_read_count(&env, 3).await;
    assert_read_count(&env, 1).await;
    env.execute_sql("UPDATE events SET name = 'restored', at = '2001-02-03 04:05:06' WHERE id = 2")
        .await;
    assert_read_count(&env, 4).await;
    env.assert_same_rows("SELECT id || name FROM copy_by_at", "SELECT id || name FROM events")
        .await;
    assert_eq!(env.count_rows("chunkline_window_keys").await, 1);
}

async fn look_back_limits_the_versions_that_are_checked(env: TestEnvironment) {
    env.execute_sql(CREATE_EVENTS_SQL).await;
    let job = build_version_job("version");
    env.write_job(&job.replace("field =", "look_back = 15, field ="));
    assert_read_count(&env, 3).await;
    env.execute_sql("INSERT INTO events VALUES (4, 25, 'd'), (5, 5, 'e')").await;
    assert_read_count(&env, 2).await;
    env.write_job(&job);
    assert_read_count(&env, 5).await;
}

#[tokio::test]
async fn a_backdated_version_is_read_after_its_run_is_cancelled() {
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    env.execute_sql(CREATE_EVENTS_SQL).await;
    env.execute_sql(
        "CREATE TABLE copy_by_version (id BIGINT PRIMARY KEY, version BIGINT, name TEXT NOT NULL)",
    )
    .await;
    env.write_job(&build_version_job("version"));
    assert_read_count(&env, 3).await;
    env.execute_sql("INSERT INTO events VALUES (4, 5, NULL)").await;
    let run_id = env.run_job(&[]).await.assert_exit_code(1).run_id();
    env.run_command(&["cancel", &run_id]).await.assert_exit_code(0);
    env.execute_sql("UPDATE events SET name = 'd' WHERE id = 4").await;
    assert_read_count(&env, 4).await;
}

#[tokio::test]
async fn a_backdated_version_is_found_in_any_page() {
    const ROW_COUNT: u64 = 50_010;
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    create_copy_tables(&env, ROW_COUNT as _).await;
    env.execute_sql(
        "CREATE TABLE events (id BIGINT PRIMARY KEY, version BIGINT); INSERT INTO events SELECT id, id FROM src",
    )
    .await;
    env.write_job(&build_version_job("version"));
    assert_read_count(&env, ROW_COUNT).await;
    env.execute_sql("INSERT INTO events VALUES (5, 500095), (15, 500095), (500005, 500085)").await;
    assert_read_count(&env, 5).await;
    assert_read_count(&env, 1).await;
    assert_eq!(env.count_rows("chunkline_window_keys").await, 2);
}
