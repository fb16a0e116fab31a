//! A chunk's rows in a large table are found by index lookup. If PostgreSQL scanned the table for each chunk, a job's
//! duration would be quadratic in the table's size.

use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind, wait_until};

const OLD_ROW_COUNT: i64 = 300_000;
const NEW_ROW_COUNT: i64 = 20_000;

/// Creates the table `large`, whose planner statistics cover its old rows but not its new ones. The table `wanted` has
/// the new rows' keys.
async fn create_environment() -> TestEnvironment {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    env
        .execute_sql(&format!(
            "CREATE TABLE large (id bigint PRIMARY KEY, state text) WITH (autovacuum_enabled = off);
             CREATE INDEX ON large (state);
             INSERT INTO large SELECT generate_series(1, {OLD_ROW_COUNT}), 'old';
             ANALYZE large;
             CREATE TABLE wanted AS SELECT generate_series({OLD_ROW_COUNT}::bigint + 1, {OLD_ROW_COUNT} + {NEW_ROW_COUNT}) AS id, 'new' AS state;
             INSERT INTO large TABLE wanted"
        ))
        .await;
    env
}

/// Runs `step` on the new rows, and asserts that it fetched each by key at least `min_fetches_per_row` times, with no
/// table scan.
async fn assert_no_scan(env: &TestEnvironment, step: &str, min_fetches_per_row: i64) {
    env.write_job(&format!("[[steps]]\nname = 'step'\n{step}"));
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([NEW_ROW_COUNT as u64, 0, 0]);
    // A session flushes its read statistics when it ends.
    let sessions = "pg_stat_activity WHERE datname = current_database() AND application_name LIKE 'chunkline %'";
    wait_until("the producer's sessions have ended", async || env.count_rows(sessions).await == 0)
        .await;
    let sql = "SELECT seq_tup_read + tables.idx_tup_fetch, indexes.idx_tup_fetch
               FROM pg_stat_user_tables AS tables JOIN pg_stat_user_indexes AS indexes USING (relid)
               WHERE indexrelname = 'large_pkey'";
    let (read_count, key_fetch_count): (i64, i64) = env.fetch_rows(sql).await.unwrap()[0];
    assert!(
        read_count < OLD_ROW_COUNT && key_fetch_count >= min_fetches_per_row * NEW_ROW_COUNT,
        "{read_count} rows were read, {key_fetch_count} by their keys"
    );
}

const NEW_KEYS_SOURCE: &str = "source = { type = 'sql', table = 'wanted', key = 'id' }";
const INSERT_SINK: &str = "sink = { type = 'sql', table = 'dst' }";

#[tokio::test]
async fn an_update_does_not_scan_the_table() {
    let sink = "sink = { type = 'sql', table = 'large', mode = 'update', key = 'id' }";
    assert_no_scan(&create_environment().await, &format!("{NEW_KEYS_SOURCE}\n{sink}"), 2).await;
}

#[tokio::test]
async fn a_lookup_does_not_scan_the_table() {
    let lookup =
        "{ type = 'lookup', table = 'large', on = { id = 'id' }, take = { was = 'state' } }";
    assert_no_scan(
        &create_environment().await,
        &format!("{NEW_KEYS_SOURCE}\nprocessors = [{lookup}]\n{INSERT_SINK}"),
        1,
    )
    .await;
}

#[tokio::test]
async fn a_mark_does_not_scan_the_table() {
    let (env, mark) =
        (create_environment().await, "{ by = 'mark', field = 'state', from = 'new', to = 'old' }");
    let source = format!("source = {{ type = 'sql', table = 'large', incremental = {mark} }}");
    assert_no_scan(&env, &format!("{source}\n{INSERT_SINK}"), 2).await;
    assert_eq!(env.count_rows("large WHERE state = 'old'").await, OLD_ROW_COUNT + NEW_ROW_COUNT);
}
