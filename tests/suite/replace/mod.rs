//! Sinks that replace, delete or keep existing rows: `mode = "replace"`, `delete_missing` and `on_conflict`.

mod delete_missing;
mod ignore;
mod references;
mod runs;

use chunkline::prelude::{Harness, ItemOutcome, Registry, Type};
use chunkline_tests::{TestEnvironment, on_each};

use crate::faults::crash_points::{CONSUMER_TRANSITIONS, PRODUCER_TRANSITIONS, list_crash_points};
use crate::fixtures::*;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    every_crash_leaves_the_old_rows_or_the_new_ones,
    a_rejected_row_fails_only_its_item,
    only_the_rows_that_match_where_are_replaced,
);
on_each!([postgres = Postgres + Rabbit, mysql = Mysql + Rabbit, sqlite = Sqlite + Memory]:
    a_reader_sees_only_the_old_rows_or_the_new_ones,
);
on_each!([sqlite = Sqlite + Memory]: an_invalid_combination_of_settings_is_rejected);

const REFRESH_JOB: &str = r#"
    [[steps]]
    name = "refresh"
    source = { type = "sql", table = "src", partition = "range" }
    processors = [{ type = "map", set = { name_upper = "upper(name)" } }]
    sink = { type = "sql", table = "dst", mode = "replace" }"#;

const INSERT_OLD_ROW: &str = "DELETE FROM dst; INSERT INTO dst VALUES (1, 'old', 'OLD')";

/// Writes a job that loads `input.csv` into `dst` with `sink_settings`, in chunks of two lines.
fn write_file_job(env: &TestEnvironment, step_settings: &str, sink_settings: &str) {
    env.write_job(&format!(
        r#"[params]
           day = {{ default = "1" }}
           [[steps]]
           name = "load"
           chunk_size = 2
           source = {{ type = "file", path = "input.csv", header = true }}
           sink = {{ type = "sql", table = "dst", {sink_settings} }}
           {step_settings}"#
    ));
}

/// Writes `input.csv` from `lines`, which are separated by spaces.
fn write_input(env: &TestEnvironment, lines: &str) {
    env.write_file("input.csv", lines.replace(' ', "\n") + "\n");
}

/// Returns the sorted values of `expression` in `table`, separated by spaces.
async fn fetch_joined_values(env: &TestEnvironment, expression: &str, table: &str) -> String {
    env.fetch_texts(&format!("SELECT {expression} || '' FROM {table}")).await.join(" ")
}

async fn list_failed_items(env: &TestEnvironment, run: &str) -> Vec<String> {
    let failures = env.run_command(&["failures", run, "--json"]).await.json();
    let items = failures.as_array().unwrap().iter();
    let mut items: Vec<_> = items.map(|item| item["item"].as_str().unwrap().to_owned()).collect();
    items.sort();
    items
}

async fn assert_nothing_staged(env: &TestEnvironment) {
    let counts = env.fetch_rows::<(i64,)>("SELECT count(*) FROM chunkline_staged_parts").await;
    assert_eq!(counts.unwrap(), [(0,)]);
}

async fn every_crash_leaves_the_old_rows_or_the_new_ones(env: TestEnvironment) {
    create_copy_tables(&env, 80).await;
    env.write_job(&format!("{REFRESH_JOB}\nchunk_size = 10"));
    let transitions = [&PRODUCER_TRANSITIONS[..], &CONSUMER_TRANSITIONS, &[("publication", 1)]];
    // A partitioned source may write its whole plan at once.
    let mut points = list_crash_points(&transitions.concat());
    points.retain(|(point, _)| !point.ends_with("plan-write"));
    points.push(("after-published-part".to_owned(), "after-published-part:3".to_owned()));
    for (point, setting) in points {
        env.execute_sql(INSERT_OLD_ROW).await;
        let arguments = ["--run-key", &point];
        let producer = env.start_run_with_crash_point(&setting, &arguments);
        producer.wait_for_exit().await.assert_crashed_at(&point);
        if point == "after-publication" || point.ends_with("step-end") {
            assert_copied(&env, "true").await;
        } else {
            assert_eq!(fetch_joined_values(&env, "name", "dst").await, "old", "at {point}");
        }
        expire_heartbeats(&env).await;
        let run = env.run_job(&arguments).await.assert_exit_code(0).run_id();
        build_copy_oracle().check_run(&env, &run).await;
        assert_nothing_staged(&env).await;
    }
}

async fn a_reader_sees_only_the_old_rows_or_the_new_ones(env: TestEnvironment) {
    create_copy_tables(&env, 4000).await;
    env.execute_sql(
        "INSERT INTO dst SELECT id, 'old', 'OLD' FROM src WHERE id <= 30000;
         CREATE VIEW dst_view AS SELECT * FROM dst",
    )
    .await;
    env.write_job(&format!("{REFRESH_JOB}\nchunk_size = 200"));
    let query = "SELECT count(*), count(CASE WHEN name = 'old' THEN 1 END) FROM dst_view";
    let read_counts = async || env.fetch_rows::<(i64, i64)>(query).await.unwrap()[0];
    let (_consumers, mut states) = (env.start_consumers(2).await, vec![read_counts().await]);
    let mut producer = env.start_run(&[]);
    while producer.is_running() {
        states.push(read_counts().await);
    }
    producer.wait_for_exit().await.assert_exit_code(0);
    states.push(read_counts().await);
    states.dedup();
    assert_eq!(states, [(3000, 3000), (4000, 0)]);
    assert_copied(&env, "true").await;
}

async fn a_rejected_row_fails_only_its_item(env: TestEnvironment) {
    env.execute_sql(
        "CREATE TABLE owners (id INTEGER PRIMARY KEY); INSERT INTO owners VALUES (1);
         CREATE TABLE dst (id INTEGER PRIMARY KEY, code VARCHAR(9) UNIQUE, owner INTEGER, CHECK (code <> 'bad'),
                           FOREIGN KEY (owner) REFERENCES owners (id));
         INSERT INTO dst VALUES (1, 'a', 1), (2, 'b', 1), (9, 'z', 1)",
    )
    .await;
    // The first two rows swap a unique value. The next three violate the key, the check and the foreign key.
    write_input(&env, "id,code,owner 1,b,1 2,a,1 1,c,1 3,bad,1 4,d,7 5,e,1");
    write_file_job(&env, "", "mode = 'replace'");
    let run = env.run_job(&[]).await.assert_error_code("skip_limit_exceeded").run_id();
    assert_eq!(fetch_joined_values(&env, "id || code", "dst").await, "1a 2b 9z");

    write_file_job(&env, "skip_limit = 3", "mode = 'replace'");
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([3, 0, 3]);
    assert_eq!(fetch_joined_values(&env, "id || code", "dst").await, "1b 2a 5e");
    assert_eq!(list_failed_items(&env, &run).await, ["4", "5", "6"]);

    env.execute_sql("INSERT INTO owners VALUES (7)").await;
    env.run_command(&["resume", &run]).await.assert_exit_code(3);
    assert_eq!(fetch_joined_values(&env, "id || code", "dst").await, "1b 2a 4d 5e");
    assert_nothing_staged(&env).await;
}

async fn only_the_rows_that_match_where_are_replaced(env: TestEnvironment) {
    env.execute_sql(
        "CREATE TABLE dst (day DATE, name VARCHAR(9));
         INSERT INTO dst VALUES ('2026-03-01', 'a'), ('2026-03-02', 'b'), (NULL, 'c')",
    )
    .await;
    let read_names = async || fetch_joined_values(&env, "name", "dst").await;
    write_file_job(
        &env,
        "skip_limit = 2",
        "mode = 'replace', where = 'dst.day = :day -- a comment'",
    );
    write_input(&env, "day,name 2026-03-02,x 2026-03-01,outside ,undated 2026-03-02,y");
    let output = env.run_job(&["--param=day=2026-03-02"]).await;
    let run = output.assert_exit_code(3).assert_item_counts([2, 0, 2]).run_id();
    assert_eq!(list_failed_items(&env, &run).await, ["3", "4"]);
    assert_eq!(read_names().await, "a c x y");

    write_input(&env, "day,name 2026-03-02,y 2026-03-02,z");
    for arguments in [&["--param=day=2026-03-02"][..], &["--param=day=2026-03-02", "--again"]] {
        env.run_job(arguments).await.assert_exit_code(0).assert_item_counts([2, 0, 0]);
        assert_eq!(read_names().await, "a c y z");
    }
}

async fn an_invalid_combination_of_settings_is_rejected(env: TestEnvironment) {
    env.execute_sql(
        "CREATE TABLE src (id INTEGER PRIMARY KEY, version INTEGER);
         CREATE TABLE dst (id INTEGER PRIMARY KEY, version INTEGER UNIQUE, note TEXT)",
    )
    .await;
    let by_version = "table = 'src', incremental = { by = 'version', field = 'version' }";
    let by_delete = "table = 'src', incremental = { by = 'delete' }";
    let delete_missing = "mode = 'upsert', key = 'id', delete_missing = true";
    for (source, sink, expected) in [
        (by_delete, "mode = 'replace'", "[sink_needs_full_read]"),
        (by_delete, delete_missing, "[sink_needs_full_read]"),
        (by_version, &delete_missing.replace("'id'", "'version'"), "[sink_needs_full_read]"),
        ("table = 'src', where = 'id > :day'", delete_missing, "[sink_where_missing]"),
        ("table = 'dst'", "mode = 'replace'", "[sink_is_source]"),
        ("table = 'src'", "delete_missing = true", "[sink_delete_missing_not_allowed]"),
        ("table = 'src'", "where = 'id > 1'", "[sink_where_not_allowed]"),
        ("table = 'src'", "on_conflict = 'ignore'", "[sink_key_missing]"),
        (
            "table = 'src'",
            "mode = 'replace', on_conflict = 'ignore'",
            "[sink_on_conflict_not_allowed]",
        ),
        (
            "table = 'src'",
            "mode = 'replace', key = ['id', 'version']",
            "[sink_unique_index_missing]",
        ),
        ("table = 'src'", "mode = 'replace', where = 'note IS NULL'", "no such column: note"),
    ] {
        env.write_job(&format!(
            "params.day.default = '1'\n[[steps]]\nname = 'load'\n\
             source = {{ type = 'sql', {source} }}\nsink = {{ type = 'sql', table = 'dst', {sink} }}"
        ));
        env.run_job(&[]).await.assert_exit_code(2).assert_output_contains(expected);
    }
    assert_eq!(env.count_rows("chunkline_runs").await, 0);
}

#[tokio::test]
async fn the_sql_sink_conforms_with_replace_on_conflict_and_delete_missing() {
    let schema = "CREATE TABLE dst (id INTEGER PRIMARY KEY, score INTEGER CHECK (score > 0)); INSERT INTO dst VALUES (9, 9)";
    for (settings, expected) in [
        ("mode = 'replace'", &[1, 2][..]),
        ("key = 'id', on_conflict = 'ignore'", &[1]),
        ("mode = 'upsert', key = 'id', delete_missing = true", &[1]),
    ] {
        let rows = [[1, 5], [2, -1], [1, 6]].map(|row| row.map(i64::into).to_vec());
        let (harness, settings) = (
            Harness::new(Registry::default()).with_sql(schema),
            format!("{{ type = 'sql', table = 'dst', {settings} }}"),
        );
        let columns = [("id", Type::Integer), ("score", Type::Integer)];
        let outcomes = harness.write(&settings, &columns, rows.into()).await.unwrap();
        assert!(outcomes.keys().eq(expected), "{settings}: {outcomes:?}");
        assert!(outcomes.values().all(|outcome| matches!(outcome, ItemOutcome::Failed(_))));
    }
}
