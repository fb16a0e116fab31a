//! Exit code 0 means that every step's output reflects all of its input.

use chunkline_tests::{DatabaseKind, Process, TestEnvironment, TransportKind, on_each};

use crate::fixtures::*;

on_each!([postgres = Postgres + Rabbit, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    a_retry_makes_later_steps_stale_until_they_are_repeated,
    an_export_is_written_again_after_a_retry,
    a_step_that_reads_other_tables_is_not_stale,
    a_step_is_not_repeated_while_its_sink_has_its_earlier_rows,
    a_sink_that_was_emptied_or_replaced_is_detected_on_resume,
    the_sink_check_uses_the_state_after_a_task_as_its_baseline,
    only_a_task_that_deletes_from_a_sink_may_remove_its_rows,
    only_a_step_that_consumes_a_sink_may_remove_its_rows,
);

on_each!([postgres = Postgres + Memory, sqlite = Sqlite + Memory]:
    a_sink_whose_check_fails_is_not_resumed,
);

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory]:
    a_sink_that_the_account_may_not_read_is_resumed,
);

on_each!([postgres = Postgres + Rabbit, mysql = Mysql + Rabbit, sqlite = Sqlite + Rabbit]:
    totals_that_are_deleted_during_the_run_fail_it,
);

on_each!([postgres = Postgres + Rabbit, mysql = Mysql + Rabbit]:
    totals_that_are_truncated_during_the_run_fail_it,
);

/// Runs the copy job followed by `later_steps`, with one item failing, and returns the run's id. Then rewrites the job
/// file so that a retry succeeds.
async fn run_with_failed_item(env: &TestEnvironment, later_steps: &str) -> String {
    env.write_job(&format!("{}\n{later_steps}", build_failing_copy_job("skip_limit = 1")));
    let run_id = env.run_job(&[]).await.assert_exit_code(3).run_id();
    env.write_job(&format!("{}\n{later_steps}", build_copy_job("")));
    run_id
}

async fn a_retry_makes_later_steps_stale_until_they_are_repeated(env: TestEnvironment) {
    create_copy_tables(&env, 50).await;
    env.execute_sql("CREATE TABLE sums (n BIGINT)").await;
    let _consumers = env.start_consumers(1).await;
    let sum_step = "[[steps]]\nname = 'sum'\nsql = 'DELETE FROM sums; INSERT INTO sums SELECT count(*) FROM dst'";
    let run_id = run_with_failed_item(&env, sum_step).await;
    env.run_command(&["failures", &run_id]).await.assert_output_contains("step copy, id 500: ");

    // Even a crash right after the retry's commit leaves the step stale.
    env.start_run_with_crash_point("before-step-end", &[])
        .wait_for_exit()
        .await
        .assert_crashed_at("before-step-end");
    expire_heartbeats(&env).await;
    for _ in 0..2 {
        assert_eq!(env.run_job(&[]).await.assert_exit_code(3).json()["steps"][1]["stale"], true);
    }
    env.run_command(&["status", &run_id])
        .await
        .assert_output_contains(&format!("resume {run_id} --from-step sum"));
    env.run_command(&["resume", &run_id, "--from-step", "smu"])
        .await
        .assert_exit_code(2)
        .assert_output_contains("`sum`");
    env.run_command(&["resume", &run_id, "--from-step", "sum"]).await.assert_exit_code(0);
    assert_eq!(env.fetch_texts("SELECT n || '' FROM sums").await, ["50"]);
    assert_copied(&env, "true").await;
    env.run_job(&[]).await.assert_exit_code(5);
}

async fn only_a_task_that_deletes_from_a_sink_may_remove_its_rows(env: TestEnvironment) {
    create_copy_tables(&env, 50).await;
    env.execute_sql("CREATE TABLE sums (n BIGINT)").await;
    let _consumers = env.start_consumers(1).await;
    let sum_step = "[[steps]]\nname = 'sum'\nsql = 'DELETE FROM sums; INSERT INTO sums SELECT count(*) FROM dst'";
    let run_id = run_with_failed_item(&env, sum_step).await;
    env.execute_sql("DELETE FROM dst").await;
    env.run_job(&[]).await.assert_exit_code(2).assert_error_code("sink_rows_missing");
    assert_eq!(env.count_rows("dst").await, 0, "run {run_id} has written its retry");

    let drain_step = sum_step.replace("FROM dst", "FROM dst; DELETE FROM dst");
    env.write_job(&format!("{}\n{drain_step}", build_failing_copy_job("skip_limit = 1")));
    env.run_job(&["--run-key", "drained"]).await.assert_exit_code(3);
    env.write_job(&format!("{}\n{drain_step}", build_copy_job("")));
    env.run_job(&["--run-key", "drained"]).await.assert_exit_code(3).assert_item_counts([50, 0, 0]);
}

async fn only_a_step_that_consumes_a_sink_may_remove_its_rows(env: TestEnvironment) {
    create_copy_tables(&env, 50).await;
    env.execute_sql("CREATE TABLE inbox (id BIGINT PRIMARY KEY); INSERT INTO inbox VALUES (1)")
        .await;
    let _consumers = env.start_consumers(1).await;
    let build_drain_step = |source: &str| {
        build_copy_step(source).replace("key = 'id'", "key = 'id', incremental = { by = 'delete' }")
    };
    let run_id = run_with_failed_item(&env, &build_drain_step("inbox")).await;
    env.execute_sql("DELETE FROM dst").await;
    env.run_command(&["resume", &run_id])
        .await
        .assert_exit_code(2)
        .assert_error_code("sink_rows_missing");
    assert_eq!(env.count_rows("dst").await, 0);

    env.run_command(&["cancel", &run_id]).await;
    env.execute_sql("DROP TABLE second").await;
    let drain_step = build_drain_step("dst");
    env.write_job(&format!("{}\n{drain_step}", build_failing_copy_job("skip_limit = 1")));
    let run_id = env.run_job(&["--run-key", "drained"]).await.assert_exit_code(3).run_id();
    assert_eq!((env.count_rows("dst").await, env.count_rows("second").await), (0, 49));
    let resume_output = env.run_command(&["resume", &run_id]).await.assert_exit_code(3);
    assert!(!resume_output.has_error_code("sink_rows_missing"), "{resume_output:?}");
}

async fn the_sink_check_uses_the_state_after_a_task_as_its_baseline(env: TestEnvironment) {
    create_copy_tables(&env, 50).await;
    let _consumers = env.start_consumers(1).await;
    let task = "[[steps]]\nname = 'trim'\nsql = 'SELECT 1; DELETE FROM dst WHERE id < 300'";
    run_with_failed_item(&env, task).await;
    env.execute_sql("CREATE TABLE backup AS SELECT * FROM dst").await;
    let recreate_sql = "DROP TABLE dst; CREATE TABLE dst (id BIGINT, name TEXT, name_upper TEXT)";
    for change in ["DELETE FROM dst", recreate_sql, "INSERT INTO dst VALUES (1, 'other', 'OTHER')"]
    {
        env.execute_sql(change).await;
        env.run_job(&[]).await.assert_exit_code(2).assert_error_code("sink_rows_missing");
    }
    env.execute_sql("DELETE FROM dst; INSERT INTO dst SELECT * FROM backup").await;
    env.run_job(&[]).await.assert_exit_code(3).assert_output_contains("--from-step trim");
    env.assert_same_rows(
        "SELECT id || name FROM dst",
        "SELECT id || name FROM src WHERE id >= 300",
    )
    .await;
}

async fn an_export_is_written_again_after_a_retry(env: TestEnvironment) {
    create_copy_tables(&env, 50).await;
    let _consumers = env.start_consumers(1).await;
    run_with_failed_item(
        &env,
        "[[steps]]\nname = 'out'\nexport = { table = 'dst', path = 'out.jsonl' }",
    )
    .await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(
        std::fs::read_to_string(env.directory().join("out.jsonl")).unwrap().lines().count(),
        50
    );
}

fn build_copy_step(source: &str) -> String {
    format!(
        "[[steps]]\nname = 'second'\nsource = {{ type = 'sql', table = '{source}', key = 'id' }}
         sink = {{ type = 'sql', table = 'second' }}"
    )
}

async fn a_step_that_reads_other_tables_is_not_stale(env: TestEnvironment) {
    create_copy_tables(&env, 50).await;
    let _consumers = env.start_consumers(1).await;
    run_with_failed_item(&env, &build_copy_step("src")).await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!((env.count_rows("dst").await, env.count_rows("second").await), (50, 50));
}

async fn a_step_is_not_repeated_while_its_sink_has_its_earlier_rows(env: TestEnvironment) {
    create_copy_tables(&env, 50).await;
    env.execute_sql("CREATE VIEW copied AS SELECT * FROM dst").await;
    let _consumers = env.start_consumers(1).await;
    let run_id = run_with_failed_item(&env, &build_copy_step("copied")).await;
    env.run_job(&[]).await.assert_exit_code(3).assert_output_contains("--from-step second");
    let repeat_arguments = ["resume", &run_id, "--from-step", "second"];
    env.run_command(&repeat_arguments)
        .await
        .assert_exit_code(2)
        .assert_error_code("step_not_repeatable");
    env.execute_sql("DELETE FROM second").await;
    env.run_command(&repeat_arguments).await.assert_exit_code(0);
    env.assert_same_rows("SELECT id || name FROM second", "SELECT id || name FROM src").await;
}

async fn a_sink_that_was_emptied_or_replaced_is_detected_on_resume(env: TestEnvironment) {
    create_copy_tables(&env, 100).await;
    let _consumers = env.start_consumers(1).await;
    run_with_failed_item(&env, "").await;
    env.execute_sql("CREATE TABLE backup AS SELECT * FROM dst").await;
    let recreate_sql = "DROP TABLE dst; CREATE TABLE dst (id BIGINT, name TEXT, name_upper TEXT)";
    for change in ["DELETE FROM dst", recreate_sql, "INSERT INTO dst VALUES (1, 'other', 'OTHER')"]
    {
        env.execute_sql(change).await;
        env.run_job(&[]).await.assert_exit_code(2).assert_error_code("sink_rows_missing");
    }
    // The run resumes once the sink's rows are restored from a backup.
    env.execute_sql("DELETE FROM dst; INSERT INTO dst SELECT * FROM backup").await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_copied(&env, "true").await;
}

async fn a_sink_whose_check_fails_is_not_resumed(env: TestEnvironment) {
    create_copy_tables(&env, 100).await;
    env
        .execute_sql(
            "ALTER TABLE dst RENAME TO sink_rows; CREATE TABLE operands (n BIGINT); INSERT INTO operands VALUES (1);
             CREATE VIEW dst AS SELECT * FROM sink_rows WHERE (SELECT abs(n) FROM operands) > 0",
        )
        .await;
    if env.database_kind == DatabaseKind::Sqlite {
        let insert_sql = "INSERT INTO sink_rows VALUES (NEW.id, NEW.name, NEW.name_upper)";
        env.execute_sql(&format!(
            "CREATE TRIGGER route INSTEAD OF INSERT ON dst BEGIN {insert_sql}; END"
        ))
        .await;
    }
    run_with_failed_item(&env, "").await;
    // `abs` overflows, so every read of the view fails.
    env.execute_sql(&format!("UPDATE operands SET n = {}", i64::MIN)).await;
    env.run_job(&[]).await.assert_exit_code(2).assert_error_code("sink_check_failed");
    env.execute_sql("UPDATE operands SET n = 1").await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_copied(&env, "true").await;
}

/// A MySQL sink cannot be a view, so this test makes the sink check fail by discarding the tablespace.
#[tokio::test]
async fn a_sink_with_no_tablespace_is_not_resumed() {
    let env = TestEnvironment::new(DatabaseKind::Mysql, TransportKind::Memory).await;
    create_copy_tables(&env, 100).await;
    run_with_failed_item(&env, "").await;
    env.execute_sql("ALTER TABLE dst DISCARD TABLESPACE").await;
    env.run_job(&[]).await.assert_exit_code(2).assert_error_code("sink_check_failed");
}

async fn a_sink_that_the_account_may_not_read_is_resumed(env: TestEnvironment) {
    create_copy_tables(&env, 100).await;
    run_with_failed_item(&env, "").await;
    let account = Account::create(&env, Some("dst")).await;
    env.run_job(&["--database", &account.url]).await.assert_exit_code(0);
    assert_copied(&env, "true").await;
}

#[tokio::test]
async fn a_sink_that_is_truncated_during_the_run_fails_it_and_a_rewrite_does_not() {
    let cases = [
        (DatabaseKind::Postgres, "TRUNCATE dst", 1),
        (DatabaseKind::Postgres, "VACUUM FULL dst", 0),
        (DatabaseKind::Mysql, "TRUNCATE dst", 1),
        (DatabaseKind::Mysql, "ALTER TABLE dst FORCE", 0),
    ];
    for (database_kind, statement, exit_code) in cases {
        let env = TestEnvironment::new(database_kind, TransportKind::Rabbit).await;
        create_copy_tables(&env, 100).await;
        env.write_job(&build_copy_job("chunk_size = 10"));
        let first_consumer = start_consumer_for_one_commit(&env);
        let producer = env.start_run(&[]);
        first_consumer.wait_for_exit().await.assert_crashed_at("after-commit");
        env.execute_sql(statement).await;
        let _consumers = env.start_consumers(1).await;
        producer.wait_for_exit().await.assert_exit_code(exit_code);
        if exit_code == 0 {
            assert_copied(&env, "true").await;
        } else {
            env.run_job(&[]).await.assert_exit_code(2).assert_error_code("sink_rows_missing");
            env.run_job(&["--accept-missing-rows"]).await.assert_exit_code(0);
        }
    }
}

async fn totals_that_are_deleted_during_the_run_fail_it(env: TestEnvironment) {
    assert_emptied_totals_fail_run(env, "DELETE FROM totals").await;
}

async fn totals_that_are_truncated_during_the_run_fail_it(env: TestEnvironment) {
    assert_emptied_totals_fail_run(env, "TRUNCATE totals").await;
}

async fn assert_emptied_totals_fail_run(env: TestEnvironment, statement: &str) {
    create_copy_tables(&env, 4).await;
    env.write_job(
        r#"[[steps]]
           name = "count"
           chunk_size = 1
           source = { type = "sql", table = "src" }
           processors = [{ type = "map", set = { id = "1", n = "1" }, drop = ["name"] }]
           sink = { type = "sql", table = "totals", mode = "accumulate", key = "id", add = "n" }"#,
    );
    let (first_consumer, producer) = (start_consumer_for_one_commit(&env), env.start_run(&[]));
    first_consumer.wait_for_exit().await.assert_crashed_at("after-commit");
    env.execute_sql(statement).await;
    let _consumers = env.start_consumers(1).await;
    producer.wait_for_exit().await.assert_exit_code(1).assert_error_code("sink_rows_missing");
}

/// Starts a consumer that commits one chunk and crashes, so that the run waits while the test changes its sink.
fn start_consumer_for_one_commit(env: &TestEnvironment) -> Process {
    let mut command = env.build_command("chunkline-consumer");
    Process::start(command.args(["--concurrency", "1"]).env("CHUNKLINE_CRASH_AT", "after-commit"))
}

#[tokio::test]
async fn a_failed_run_is_logged_as_an_error() {
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    create_copy_tables(&env, 50).await;
    env.write_job(&build_failing_copy_job(""));
    let log = env.run_job(&["--log-format", "json"]).await.assert_exit_code(1).stderr;
    assert!(
        log.lines().any(|line| line.contains(r#""level":"error""#) && line.contains("id 500")),
        "{log}"
    );
}
