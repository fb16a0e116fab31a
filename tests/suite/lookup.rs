//! The `lookup` processor.

use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind, on_each};

use crate::fixtures::*;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    only_items_without_exactly_one_match_fail,
    every_item_of_a_large_chunk_matches_the_correct_row,
    an_invalid_lookup_is_rejected_before_the_run,
);

const FILE_SOURCE: &str = "type = 'file', path = 'in.csv', header = true";

fn build_job(source: &str, lookup: &str) -> String {
    format!(
        "[[steps]]\nname = 'enrich'\nskip_limit = 9\nsource = {{ {source} }}
         processors = [{{ type = 'lookup', table = 'known', {lookup} }}]
         sink = {{ type = 'sql', table = 'enriched' }}"
    )
}

async fn only_items_without_exactly_one_match_fail(env: TestEnvironment) {
    create_copy_tables(&env, 20_000).await;
    env.execute_sql(
        "CREATE TABLE known (n SMALLINT, day DATE);
             INSERT INTO known VALUES (1, '2026-03-25'), (2, NULL), (NULL, '2000-01-01');
             INSERT INTO known SELECT 3, '2026-01-01' FROM src",
    )
    .await;
    env.write_file("in.csv", "line,n\na,1\nb,2\nc,3\nd,40000\ne,\nf,1.4\ng,1.0\n");
    let source = format!("{FILE_SOURCE}, types = {{ n = 'decimal' }}");
    env.write_job(&build_job(&source, "on = { n = 'n' }, take = { since = 'day' }"));
    let run_id = env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([3, 0, 4]).run_id();
    let rows = env.fetch_texts("SELECT line || coalesce(since || '', '-') FROM enriched").await;
    assert_eq!(rows, ["a2026-03-25", "b-", "g2026-03-25"]);
    env.run_command(&["failures", &run_id])
        .await
        .assert_output_contains(
            "line 4: looking up n = \"3\" in `known`: more than one row matches",
        )
        .assert_output_contains("line 5: looking up n = \"40000\" in `known`: no row matches")
        .assert_output_contains("line 6: looking up n = null in `known`")
        .assert_output_contains("line 7: looking up n = \"1.4\" in `known`: 1.4 would be rounded");
}

async fn every_item_of_a_large_chunk_matches_the_correct_row(env: TestEnvironment) {
    create_copy_tables(&env, 16_000).await;
    env
        .execute_sql(
            r#"UPDATE src SET name = CASE id % 30 WHEN 0 THEN 'NULL' WHEN 10 THEN '"\,}'' ' ELSE '날' END;
               CREATE TABLE known (number BIGINT, word TEXT, label TEXT);
               INSERT INTO known SELECT id, name, 'label ' || id FROM src"#,
        )
        .await;
    let lookup = "on = { number = 'id', word = 'name' }, take = { name = 'label' }";
    env.write_job(&(build_job("type = 'sql', table = 'src'", lookup) + "\nchunk_size = 16000"));
    env.run_job(&[]).await.assert_exit_code(0);
    env.assert_same_rows("SELECT id || name FROM enriched", "SELECT number || label FROM known")
        .await;
}

async fn an_invalid_lookup_is_rejected_before_the_run(env: TestEnvironment) {
    create_copy_tables(&env, 1).await;
    let assert_rejected = async |lookup: &str, reason: &str| {
        env.write_job(&build_job("type = 'sql', table = 'src'", lookup));
        env.run_job(&[]).await.assert_exit_code(2).assert_output_contains(reason);
    };
    assert_rejected("on = { n = 'id' }, take = { x = 'day' }", "there is no table `known`").await;
    env.execute_sql("CREATE TABLE known (n BIGINT, day DATE)").await;
    assert_rejected("on = { n = 'id' }, take = { x = 'days' }", "did you mean `day`?").await;
    assert_rejected("on = { n = 'ids' }, take = { x = 'day' }", "did you mean `id`?").await;
    assert_rejected("on = { day = 'id' }, take = { x = 'n' }", "its column of type date").await;
    assert_rejected("on = {}, take = { x = 'n' }", "[lookup_settings_empty]").await;
}

#[tokio::test]
async fn values_match_as_the_database_compares_them_and_are_never_truncated() {
    for (column_type, stored_value, equal_value, unequal_value) in [
        ("citext", "Seoul", "SEOUL", "Busan"),
        ("char(4)", "ab", "ab ", "ab  c"),
        ("code", "abc", "abc", "abcd"),
        ("numeric(6,2)", "1.01", "1.010", "1.005"),
        ("real", "0.1", "0.1", "1e300"),
        ("inet", "10.0.0.1", "10.0.0.1/32", "nowhere"),
        ("text", "a", "a", "a\0"),
    ] {
        let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
        env
            .execute_sql(&format!(
                "CREATE EXTENSION citext; CREATE DOMAIN code AS varchar(3);
                 CREATE TABLE known (k {column_type}, price numeric(6,2)); INSERT INTO known VALUES ('{stored_value}', 1.5)"
            ))
            .await;
        env.write_file("in.csv", format!("line,k\na,\"{unequal_value}\"\nb,\"{equal_value}\"\n"));
        env.write_job(&build_job(FILE_SOURCE, "on = { k = 'k' }, take = { price = 'price' }"));
        env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([1, 0, 1]);
        let rows = env.fetch_texts("SELECT line || price || pg_typeof(price) FROM enriched").await;
        assert_eq!(rows, ["b1.50numeric"], "by {column_type}");
    }
}

#[tokio::test]
async fn mysql_matches_by_the_collation_of_the_column() {
    for (column_type, stored_value, equal_value, unequal_value) in [
        ("VARCHAR(3) CHARACTER SET latin1", "a?", "A?", "a날"),
        ("VARCHAR(3) COLLATE utf8mb4_bin", "abc", "abc", "ABC"),
        ("DECIMAL(6,2)", "1.01", "1.010", "1.005"),
        ("BIGINT", "9007199254740993", "9007199254740993", "9007199254740992"),
        ("DATETIME", "2026-03-25 10:00:00", "2026-03-25T10:00", "2026-03-25 10:00:00.1"),
        ("VARBINARY(2)", "ab", "\\x6162", "AB"),
    ] {
        let env = TestEnvironment::new(DatabaseKind::Mysql, TransportKind::Memory).await;
        env.execute_sql(&format!("CREATE TABLE known (k {column_type} PRIMARY KEY, n INT); INSERT INTO known VALUES ('{stored_value}', 7)")).await;
        env.write_file("in.csv", format!("line,k\na,{unequal_value}\nb,{equal_value}\n"));
        env.write_job(&build_job(FILE_SOURCE, "on = { k = 'k' }, take = { n = 'n' }"));
        env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([1, 0, 1]);
        assert_eq!(
            env.fetch_texts("SELECT line || n FROM enriched").await,
            ["b7"],
            "by {column_type}"
        );
    }
}

#[tokio::test]
async fn a_lost_connection_fails_no_item() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    // A STABLE function keeps its snapshot, so it never sees `gate` emptied and waits until its session is terminated.
    env
        .execute_sql(
            "CREATE TABLE gate AS SELECT 'closed';
             CREATE FUNCTION held() RETURNS text LANGUAGE plpgsql AS
                 'BEGIN WHILE EXISTS (TABLE gate) LOOP PERFORM pg_sleep(0.02); END LOOP; RETURN ''found''; END' STABLE;
             CREATE TABLE plain AS SELECT 'a'::text AS k;
             CREATE VIEW known AS SELECT k, held() AS label FROM plain",
        )
        .await;
    env.write_file("in.csv", "k\na\n");
    env.write_job(&build_job(FILE_SOURCE, "on = { k = 'k' }, take = { label = 'label' }"));
    let run = env.start_run(&[]);
    wait_for_blocked_statement(&env).await;
    release_barrier(&env).await;
    env.execute_sql(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
             WHERE datname = current_database() AND state = 'active' AND query LIKE 'COPY%'",
    )
    .await;
    run.wait_for_exit()
        .await
        .assert_exit_code(0)
        .assert_output_contains("cannot look up rows yet")
        .assert_item_counts([1, 0, 0]);
}

#[tokio::test]
async fn the_rows_of_a_chunk_cannot_grow_past_the_memory_limit() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    env.execute_sql("CREATE TABLE known AS SELECT 'a'::text AS k, repeat('x', 1 << 20) AS label")
        .await;
    env.write_file("in.csv", format!("k\n{}", "a\n".repeat(300)));
    env.write_job(
        "[[steps]]\nname = 'enrich'\nskip_limit = 99\nsource = { type = 'file', path = 'in.csv', header = true }
         processors = [
             { type = 'lookup', table = 'known', on = { k = 'k' }, take = { label = 'label' } },
             { type = 'map', drop = ['label'] },
         ]
         sink = { type = 'sql', table = 'dst' }",
    );
    let run_id =
        env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([256, 0, 44]).run_id();
    env.run_command(&["failures", &run_id]).await.assert_output_contains("limit of 256 MiB");
}
