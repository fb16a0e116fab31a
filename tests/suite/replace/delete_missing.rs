//! `delete_missing`, after a full read and with a source that is incremental by version.

use super::*;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    a_full_read_deletes_only_the_missing_keys,
    the_sync_job_applies_updates_and_deletes,
);
on_each!([postgres = Postgres + Memory]:
    an_older_run_neither_deletes_nor_restores_keys,
    an_item_that_becomes_filtered_is_deleted,
);

const SINK: &str = "mode = 'upsert', key = 'id', delete_missing = true";

async fn a_full_read_deletes_only_the_missing_keys(env: TestEnvironment) {
    env.execute_sql(
        "CREATE TABLE src (id INTEGER PRIMARY KEY, day INTEGER, divisor INTEGER);
         CREATE TABLE dst (id INTEGER PRIMARY KEY, day INTEGER, divisor INTEGER);
         INSERT INTO src VALUES (1, 1, 1), (2, 1, 0), (3, 1, -1), (6, 2, 1), (7, 1, 1);
         INSERT INTO dst VALUES (1, 1, 9), (2, 1, 9), (3, 1, 9), (4, 1, 9), (5, 2, 9)",
    )
    .await;
    let read_rows = async || fetch_joined_values(&env, "id || ':' || divisor", "dst").await;
    env.write_job(&format!(
        "params.day.default = '1'
         [[steps]]
         name = 'load'
         chunk_size = 2
         skip_limit = 2
         source = {{ type = 'sql', table = 'src' }}
         processors = [{{ type = 'filter', keep = '1 / divisor > 0' }}]
         sink = {{ type = 'sql', table = 'dst', {SINK}, where = 'day = :day' }}"
    ));
    // Item 2 fails, 3 is filtered, 4 is missing, and 5 and 6 are outside `where`.
    env.start_run_with_crash_point("before-publication", &[])
        .wait_for_exit()
        .await
        .assert_crashed_at("before-publication");
    assert_eq!(read_rows().await, "1:1 2:9 3:9 4:9 5:9 7:1");
    expire_heartbeats(&env).await;
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([2, 1, 2]);
    assert_eq!(read_rows().await, "1:1 2:9 5:9 7:1");

    env.execute_sql("UPDATE src SET divisor = 1, day = 1 WHERE id IN (2, 6)").await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(read_rows().await, "1:1 2:1 5:9 6:1 7:1");
    assert_nothing_staged(&env).await;

    env.execute_sql("DELETE FROM src").await;
    env.run_job(&["--again"]).await.assert_error_code("sink_would_be_emptied");
    env.execute_sql("INSERT INTO src VALUES (7, 1, 1)").await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(read_rows().await, "5:9 7:1");
}

async fn the_sync_job_applies_updates_and_deletes(mut env: TestEnvironment) {
    let source_url = env.get_variable(DATABASE_URL).to_owned();
    env.set_variable("CHUNKLINE_SECRET_SOURCE_URL", &source_url);
    let time_type = if source_url.starts_with("mysql") { "TIMESTAMP" } else { "TIMESTAMPTZ" };
    let utc_offset = if source_url.starts_with("mysql") { "" } else { "+00:00" };
    let format_time = |day: u32| format!("'2026-03-{day:02} 00:00:00{utc_offset}'");
    let format_product_insert = |id: u32| {
        format!("INSERT INTO products VALUES ({id}, 'item', 100, 'active', {});", format_time(id))
    };
    env.execute_sql(&format!(
        "CREATE TABLE products (id BIGINT PRIMARY KEY, name TEXT, price_cents BIGINT, status TEXT, updated_at {time_type}); {}",
        (1..=6).map(format_product_insert).collect::<String>()
    ))
    .await;
    env.write_job(include_str!("../../jobs/sync.toml"));
    let assert_synced = async || {
        let select = "SELECT id || ':' || price_cents FROM";
        let expected_rows_sql = format!("{select} products WHERE status <> 'discontinued'");
        env.assert_same_rows(&format!("{select} catalog"), &expected_rows_sql).await;
    };
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([6, 0, 0]);

    env.execute_sql(&format!(
        "DELETE FROM products WHERE id = 1; UPDATE products SET status = 'discontinued' WHERE id = 2;
         UPDATE products SET price_cents = 250, updated_at = {} WHERE id = 3",
        format_time(9)
    ))
    .await;
    // The overlap reads item 6 again.
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([2, 0, 0]);
    assert_synced().await;

    // Item 4 is deleted after its run has recorded its version, and then restored with that version.
    env.start_run_with_crash_point("before-publication", &[])
        .wait_for_exit()
        .await
        .assert_crashed_at("before-publication");
    expire_heartbeats(&env).await;
    env.execute_sql("DELETE FROM products WHERE id = 4").await;
    let [run] =
        &env.fetch_texts("SELECT run FROM chunkline_runs WHERE status = 'running'").await[..]
    else {
        panic!("one run is unfinished")
    };
    env.run_command(&["resume", run]).await.assert_exit_code(0);
    assert_synced().await;
    env.execute_sql(&format_product_insert(4)).await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_synced().await;
    assert_nothing_staged(&env).await;

    env.execute_sql("UPDATE products SET status = 'discontinued'").await;
    env.run_job(&[]).await.assert_exit_code(1).assert_error_code("sink_would_be_emptied");
    assert_eq!(env.count_rows("catalog").await, 4);
}

async fn an_older_run_neither_deletes_nor_restores_keys(env: TestEnvironment) {
    create_copy_tables(&env, 4).await;
    env.execute_sql("CREATE UNIQUE INDEX ON dst (id)").await;
    env.write_job(
        &build_copy_job("chunk_size = 1").replace("\"dst\"", &format!("\"dst\", {SINK}")),
    );
    env.run_job(&["--run-key=older", "--limit=2"]).await.assert_exit_code(4);
    env.execute_sql("INSERT INTO src VALUES (5, 'new'); DELETE FROM src WHERE id = 40").await;
    env.run_job(&["--run-key=newer"]).await.assert_exit_code(0);
    env.execute_sql("INSERT INTO src VALUES (40, 'restored')").await;
    env.run_job(&["--run-key=older"]).await.assert_exit_code(0);
    assert_copied(&env, "id <> 40").await;
}

async fn an_item_that_becomes_filtered_is_deleted(env: TestEnvironment) {
    env.execute_sql(
        "CREATE TABLE src (id INTEGER PRIMARY KEY, divisor INTEGER, version INTEGER);
         INSERT INTO src VALUES (1, 1, 1), (2, 1, 2), (3, 1, 3), (4, 1, 4)",
    )
    .await;
    env.write_job(&format!(
        "[[steps]]
         name = 'sync'
         skip_limit = 1
         source = {{ type = 'sql', table = 'src', incremental = {{ by = 'version', field = 'version' }} }}
         processors = [{{ type = 'filter', keep = '1 / divisor > 0' }}]
         sink = {{ type = 'sql', table = 'dst', {SINK} }}"
    ));
    env.run_job(&[]).await.assert_exit_code(0);
    // Item 2 is filtered, and item 3 fails.
    env.execute_sql("UPDATE src SET divisor = id - 3, version = 9 WHERE id IN (2, 3)").await;
    env.run_job(&[]).await.assert_exit_code(3);
    assert_eq!(fetch_joined_values(&env, "id", "dst").await, "1 3 4");
}
