//! The `sql` source reads each row exactly once, for every type of key.

use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind, on_each};

use crate::fixtures::*;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    a_composite_text_key_is_paged_and_retried,
    parameters_are_bound_and_take_the_type_of_their_context,
    a_duplicate_or_null_key_is_rejected,
);

fn build_job(source: &str, step_settings: &str) -> String {
    format!(
        "[[steps]]\nname = 'copy'\nsource = {{ type = 'sql', {source} }}\nsink = {{ type = 'sql', table = 'copied' }}\n{step_settings}"
    )
}

async fn a_composite_text_key_is_paged_and_retried(env: TestEnvironment) {
    create_copy_tables(&env, 45_000).await;
    env.execute_sql(
        "CREATE TABLE \"Odd Name\" (n BIGINT, \"it's\" VARCHAR(20), PRIMARY KEY (\"it's\", n));
             INSERT INTO \"Odd Name\" SELECT -id, 'O''Hara \\ 날 ' || (id % 7) FROM src;
             CREATE TABLE copied (n BIGINT, \"it's\" VARCHAR(20));
             CREATE UNIQUE INDEX once ON copied (n);
             INSERT INTO copied SELECT n, 'in the way' FROM \"Odd Name\" WHERE n % 1000 = 0",
    )
    .await;
    env.write_job(&build_job("table = 'Odd Name'", "skip_limit = '1%'"));
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([44_550, 0, 450]);
    env.execute_sql("DELETE FROM copied WHERE \"it's\" = 'in the way'").await;
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([45_000, 0, 0]);
    env.assert_same_rows(
        "SELECT n || \"it's\" FROM copied",
        "SELECT n || \"it's\" FROM \"Odd Name\"",
    )
    .await;
}

async fn parameters_are_bound_and_take_the_type_of_their_context(env: TestEnvironment) {
    create_copy_tables(&env, 20).await;
    let source = r#"query = "SELECT id, name FROM src WHERE id + 0 > :least AND name <> :other; -- ':x'", key = "id""#;
    env.write_job(&format!("params = {{ least = {{}}, other = {{}} }}\n{}", build_job(source, "")));
    let other_param = "other=x' OR 1=1); DROP TABLE src; --";
    env.run_job(&["--param", "least=90", "--param", other_param]).await.assert_exit_code(0);
    env.assert_same_rows(
        "SELECT id || name FROM copied",
        "SELECT id || name FROM src WHERE id > 90",
    )
    .await;
}

async fn a_duplicate_or_null_key_is_rejected(env: TestEnvironment) {
    env.execute_sql("CREATE TABLE loose (id BIGINT); INSERT INTO loose VALUES (1), (2), (2)").await;
    env.write_job(&build_job("table = 'loose', partition = 'range'", ""));
    env.run_job(&[]).await.assert_exit_code(2).assert_error_code("source_key_missing");
    env.write_job(&build_job("table = 'loose', key = 'id'", ""));
    env.run_job(&[]).await.assert_exit_code(2).assert_output_contains("`id` is 2 more than once");
    env.execute_sql("DELETE FROM loose; INSERT INTO loose VALUES (1), (NULL)").await;
    env.run_job(&[]).await.assert_exit_code(2).assert_output_contains("`id` is null");
    assert_eq!(env.count_rows("chunkline_runs").await, 0);
}

#[tokio::test]
async fn failed_items_are_retried_by_a_key_of_any_type() {
    for (column_type, value) in [
        ("uuid", "md5(n::text)::uuid"),
        ("timestamptz", "now() + n * interval '1 microsecond'"),
        ("numeric(9,3)", "n / 7.0"),
        ("real", "n / 7.0"),
        ("char(6)", "n"),
        ("bytea", "int4send(n)"),
        ("inet", "'10.0.0.0'::inet + n"),
        ("date", "CASE n WHEN 12 THEN 'infinity' ELSE date '0001-01-06' - n END"),
    ] {
        let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
        env.execute_sql(&format!(
            "CREATE TABLE keyed (k {column_type} PRIMARY KEY, n int);
                 INSERT INTO keyed SELECT {value}, n FROM generate_series(1, 12) n;
                 CREATE TABLE copied (k {column_type}, n int CONSTRAINT odd CHECK (n % 2 = 1))"
        ))
        .await;
        env.write_job(&build_job("table = 'keyed'", "skip_limit = 6\nchunk_size = 5"));
        env.run_job(&[]).await.assert_exit_code(3);
        env.execute_sql("ALTER TABLE copied DROP CONSTRAINT odd").await;
        env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([12, 0, 0]);
        env.assert_same_rows("SELECT copied::text FROM copied", "SELECT keyed::text FROM keyed")
            .await;
    }
}

#[tokio::test]
async fn a_query_cannot_write() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    env.execute_sql("CREATE SEQUENCE ids").await;
    env.write_job(&build_job("query = \"SELECT nextval('ids') AS id\", key = 'id'", ""));
    env.run_job(&[]).await.assert_exit_code(2).assert_output_contains("read-only");
}
