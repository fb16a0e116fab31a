//! `export` steps: the content of the files, and their atomic replacement.

use std::fs;

use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind, on_each, wait_until};
use nix::sys::signal::Signal;

use crate::fixtures::*;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    a_query_is_exported_in_its_order_with_its_parameters,
    a_crash_leaves_the_old_file_or_the_new_one,
);
on_each!([sqlite = Sqlite + Memory]:
    an_invalid_export_is_rejected_before_the_run,
    exceeding_an_xlsx_limit_fails_the_run_and_leaves_no_file,
    failed_items_are_listed_as_csv,
);

fn build_export_step(settings: &str) -> String {
    format!("\n[[steps]]\nname = 'export'\nexport = {{ {settings} }}\n")
}

fn read_file(env: &TestEnvironment, name: &str) -> String {
    fs::read_to_string(env.directory().join(name)).unwrap()
}

/// Returns the file names in the directory `out`.
fn list_output_files(env: &TestEnvironment) -> Vec<String> {
    let entries = fs::read_dir(env.directory().join("out")).into_iter().flatten();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

async fn a_query_is_exported_in_its_order_with_its_parameters(env: TestEnvironment) {
    env.execute_sql(
        "CREATE TABLE t (id BIGINT PRIMARY KEY, amount DECIMAL(12,2), day DATE, note TEXT);
             INSERT INTO t VALUES (1, 1, NULL, 'left out'), (2, -1.25, '2026-03-25', '=1+1'),
                                  (3, NULL, NULL, ''), (9007199254740993, 0.75, NULL, NULL)",
    )
    .await;
    let export =
        "query = 'SELECT * FROM t WHERE id > :least ORDER BY id DESC', path = 'out/${params.name}'";
    env.write_job(&format!(
        "params = {{ least = {{ default = 1 }}, name = {{}} }}{}",
        build_export_step(export)
    ));
    let check_output = env.run_command(&["check", "job.toml", "--param", "name=t.csv"]).await;
    check_output
        .assert_exit_code(0)
        .assert_output_contains(": 3 rows")
        .assert_output_contains("out/t.csv")
        .assert_output_contains("-1.25");
    assert!(!env.directory().join("out").exists());

    let csv = "\u{feff}id,amount,day,\"note\"\r\n9007199254740993,0.75,,\r\n3,,,\"\"\r\n2,-1.25,2026-03-25,\"'=1+1\"\r\n";
    let jsonl = r#"{"id":9007199254740993,"amount":0.75,"day":null,"note":null}
{"id":3,"amount":null,"day":null,"note":""}
{"id":2,"amount":-1.25,"day":"2026-03-25","note":"=1+1"}
"#;
    for (name, expected) in [("t.csv", csv), ("t.TSV", &csv.replace(',', "\t")), ("t.jsonl", jsonl)]
    {
        let run = env.run_job(&["--param", &format!("name={name}")]).await.assert_exit_code(0);
        assert_eq!(read_file(&env, &format!("out/{name}")), expected);
        env.run_command(&["status", &run.run_id()])
            .await
            .assert_output_contains("export: 3 rows exported");
    }
}

async fn a_crash_leaves_the_old_file_or_the_new_one(env: TestEnvironment) {
    create_copy_tables(&env, 5000).await;
    env.write_job(&build_export_step("table = 'src', path = 'out/src.csv'"));
    let lines: String = (1..=5000).map(|n| format!("{n}0,name {n}\r\n")).collect();
    let new_content = format!("\u{feff}id,\"name\"\r\n{lines}");
    for (crash_point, expected) in [
        ("before-rename", "old"),
        ("after-rename", &new_content),
        ("before-rename", "old"),
        ("after-commit", &new_content),
        // The step has completed, so it is not repeated.
        ("after-step-end", "old"),
    ] {
        env.write_file("out/src.csv", "old");
        env.start_run_with_crash_point(crash_point, &[])
            .wait_for_exit()
            .await
            .assert_crashed_at(crash_point);
        assert!(read_file(&env, "out/src.csv") == expected, "at {crash_point}");
        expire_heartbeats(&env).await;
    }
    assert_eq!(env.run_job(&[]).await.assert_exit_code(0).json()["steps"][0]["rows_written"], 5000);

    // A later run also removes the temporary file of a crashed run.
    env.start_run_with_crash_point("before-rename", &["--run-key", "a"]).wait_for_exit().await;
    assert_eq!(list_output_files(&env).len(), 2);
    env.run_job(&["--run-key", "b"]).await.assert_exit_code(0);
    assert_eq!(list_output_files(&env), ["src.csv"]);
}

#[tokio::test]
async fn a_stopped_or_replaced_producer_leaves_no_temporary_file() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    env.execute_sql("CREATE TABLE t AS SELECT 'old' AS age, 600 AS seconds").await;
    env.write_job(&build_export_step(
        "query = 'SELECT age FROM t, pg_sleep(seconds)', path = 'out/t.jsonl'",
    ));
    let sleeping_sessions =
        "pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";

    let mut stopped_producer = env.start_run(&[]);
    env.wait_for_row_count(1, sleeping_sessions).await;
    stopped_producer.send_signal(Signal::SIGTERM);
    stopped_producer.wait_for_exit().await.assert_exit_code(4);
    assert_eq!(list_output_files(&env), [""; 0]);
    wait_until("the query is ended", async || env.count_rows(sleeping_sessions).await == 0).await;

    let mut replaced_producer = env.start_run(&[]);
    env.wait_for_row_count(1, sleeping_sessions).await;
    replaced_producer.send_signal(Signal::SIGSTOP);
    env.execute_sql("UPDATE t SET age = 'new', seconds = 0").await;
    env.run_job(&[]).await.assert_exit_code(0);
    replaced_producer.send_signal(Signal::SIGCONT);
    replaced_producer.wait_for_exit().await.assert_exit_code(0);
    assert_eq!(list_output_files(&env), ["t.jsonl"]);
    assert_eq!(read_file(&env, "out/t.jsonl"), "{\"age\":\"new\"}\n");
}

async fn an_invalid_export_is_rejected_before_the_run(env: TestEnvironment) {
    create_copy_tables(&env, 1).await;
    env.write_file("folder.csv/file", "");
    for (settings, expected_message) in [
        ("table = 'src', path = 'a.xls'", "[export_unknown_extension]"),
        ("table = 'src', path = 'a.xlsx.gz'", "[export_unknown_extension]"),
        ("table = 'src', paht = 'a.csv'", "did you mean `path`?"),
        ("table = 'src', path = '${item.id}.csv'", "[export_path_placeholder]"),
        ("table = 'src', path = 'folder.csv'", "is not a regular file"),
        ("table = 'src', path = 'job.toml/a.csv'", "cannot write"),
        ("table = 'gone', path = 'a.csv'", "there is no table `gone`"),
        ("query = 'SELECT :x', path = 'a.csv'", "unknown parameter `:x`"),
        ("path = 'a.csv'", "[table_or_query_required]"),
    ] {
        env.write_job(&(build_copy_job("") + &build_export_step(settings)));
        env.run_job(&[]).await.assert_exit_code(2).assert_output_contains(expected_message);
    }
    assert_eq!(env.count_rows("dst").await, 0);
}

async fn exceeding_an_xlsx_limit_fails_the_run_and_leaves_no_file(env: TestEnvironment) {
    let build_xlsx_step =
        |query: &str| build_export_step(&format!("query = '{query}', path = 'out/a.xlsx'"));
    env.write_job(&build_xlsx_step("SELECT hex(zeroblob(16384)) AS long"));
    env.run_job(&[])
        .await
        .assert_exit_code(1)
        .assert_output_contains("row 1, column `long`: a cell holds at most 32,767");
    assert_eq!(list_output_files(&env), [""; 0]);

    env.write_job(&build_xlsx_step(
        "WITH RECURSIVE t (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM t LIMIT 1048576) SELECT n FROM t",
    ));
    env.run_command(&["check", "job.toml"])
        .await
        .assert_exit_code(2)
        .assert_output_contains("at most 1,048,575 rows");
}

async fn failed_items_are_listed_as_csv(env: TestEnvironment) {
    env.execute_sql("CREATE TABLE src (name TEXT PRIMARY KEY); INSERT INTO src VALUES ('=A1')")
        .await;
    env.write_job(
        &build_copy_job("skip_limit = 1").replace("upper(name)", "CAST(name AS integer)"),
    );
    let run_id = env.run_job(&[]).await.assert_exit_code(3).run_id();
    let csv_output =
        env.run_command(&["failures", &run_id, "--csv"]).await.assert_exit_code(0).stdout;
    let expected_prefix = "\u{feff}step,chunk,key,item,\"cause\"\r\ncopy,1,name,\"'=A1\",\"";
    assert!(
        csv_output.starts_with(expected_prefix) && csv_output.contains("\"\"=A1\"\" is not"),
        "{csv_output}"
    );
}

/// Returns a PostgreSQL statement that blocks until some session has a lock on `src` that meets `condition`.
fn build_lock_wait_statement(condition: &str) -> String {
    format!(
        "DO $$ BEGIN WHILE NOT EXISTS (SELECT FROM pg_locks JOIN pg_database ON database = oid \
         WHERE datname = current_database() AND relation = 'src'::regclass AND {condition}) \
         LOOP PERFORM pg_sleep(0.02); END LOOP; END $$"
    )
}

#[tokio::test]
async fn a_table_that_is_rewritten_while_an_export_waits_for_its_lock_is_exported_whole() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    env.execute_sql("CREATE TABLE src AS SELECT id, 1 AS v FROM generate_series(1, 200) id").await;
    let wait_statement = build_lock_wait_statement("mode = 'AccessExclusiveLock'");
    let export = build_export_step("table = 'src', path = 'out/src.jsonl'");
    env.write_job(&format!("[[steps]]\nname = 'wait'\nsql = {wait_statement:?}{export}"));
    let sleeping_sessions =
        "pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";

    for rewrite_sql in [
        "ALTER TABLE src ALTER v TYPE int USING v + 1",
        "TRUNCATE src; INSERT INTO src SELECT generate_series(1, 200), 3",
    ] {
        let producer = env.start_run(&["--again"]);
        env.wait_for_row_count(1, sleeping_sessions).await;
        // Both statements run in one transaction, which commits once the export is waiting for its lock.
        env.execute_sql(&format!("{rewrite_sql}; {}", build_lock_wait_statement("NOT granted")))
            .await;
        producer.wait_for_exit().await.assert_exit_code(0);
        assert_eq!(read_file(&env, "out/src.jsonl").lines().count(), 200, "{rewrite_sql}");
    }
}
