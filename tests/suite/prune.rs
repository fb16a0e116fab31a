//! `prune` deletes a finished run's chunk records, and keeps everything that a later command needs.

use chunkline_core::error::Class;
use chunkline_ledger::Ledger;
use chunkline_tests::{Process, ProcessOutput, TestEnvironment, TransportKind, on_each};

use crate::fixtures::*;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    a_pruned_run_keeps_its_totals_and_rejects_commits,
    failed_items_stay_until_they_are_explicitly_pruned,
    a_pending_cleanup_survives_pruning_its_run,
    the_next_time_window_follows_a_pruned_one,
);

const PRUNE_ARGUMENTS: [&str; 3] = ["prune", "--older-than", "0s"];

async fn run_prune(env: &TestEnvironment, extra_arguments: &[&str]) -> ProcessOutput {
    env.run_command(&[&PRUNE_ARGUMENTS, extra_arguments].concat()).await.assert_exit_code(0)
}

async fn count_detail_rows(env: &TestEnvironment) -> i64 {
    env.count_rows("chunkline_chunks").await
        + env.count_rows("chunkline_completions").await
        + env.count_rows("chunkline_failures").await
}

async fn get_step_reports(env: &TestEnvironment, run_id: &str) -> serde_json::Value {
    env.run_command(&["status", run_id, "--json"]).await.assert_exit_code(0).json()["steps"].take()
}

async fn a_pruned_run_keeps_its_totals_and_rejects_commits(env: TestEnvironment) {
    create_copy_tables(&env, 6100).await;
    env.write_job(
        &(build_copy_job("chunk_size = 1") + "\n[[steps]]\nname = 'task'\nsql = 'DELETE FROM src'"),
    );
    let run_id = env.run_job(&[]).await.assert_exit_code(0).run_id();
    let ledger = Ledger::open(&env.database).await.unwrap();
    let (initial_reports, snapshot) =
        (get_step_reports(&env, &run_id).await, ledger.get_run(&run_id).await.unwrap());
    env.run_command(&["prune", "--older-than", "30d"])
        .await
        .assert_exit_code(0)
        .assert_output_contains("pruned 0 runs");

    // The command crashes after deleting the first of several batches of completions.
    let mut command = env.build_command("chunkline");
    let command = command.args(PRUNE_ARGUMENTS).env("CHUNKLINE_CRASH_AT", "after-prune-batch:11");
    Process::start(command).wait_for_exit().await.assert_crashed_at("after-prune-batch");
    assert!((2..6000).contains(&env.count_rows("chunkline_completions").await));
    assert_eq!(get_step_reports(&env, &run_id).await, initial_reports);
    run_prune(&env, &[]).await.assert_output_contains("pruned 1 run");
    run_prune(&env, &[]).await.assert_output_contains("pruned 0 runs");
    assert_eq!(
        (count_detail_rows(&env).await, get_step_reports(&env, &run_id).await),
        (0, initial_reports)
    );

    let pruned_execution = snapshot.execution_id().with_step(1);
    let commit_result = ledger.begin_commit(&pruned_execution).await;
    assert_eq!(commit_result.err().map(|error| error.class()), Some(Class::Stopped));
    env.run_job(&[]).await.assert_exit_code(5).assert_item_counts([6100, 0, 0]);
    assert_eq!(env.count_rows("dst").await, 6100);
}

async fn failed_items_stay_until_they_are_explicitly_pruned(env: TestEnvironment) {
    create_copy_tables(&env, 60).await;
    env.write_job(&build_failing_copy_job("chunk_size = 10"));
    let run_id = env.run_job(&[]).await.assert_exit_code(1).run_id();
    run_prune(&env, &["--with-failed-items"]).await.assert_output_contains("pruned 0 runs");

    env.write_job(&build_failing_copy_job("skip_limit = 1"));
    env.run_job(&[]).await.assert_exit_code(3);
    run_prune(&env, &[])
        .await
        .assert_output_contains("pruned 0 runs")
        .assert_output_contains("kept 1 run");
    let ledger = Ledger::open(&env.database).await.unwrap();
    let snapshot = ledger.get_run(&run_id).await.unwrap();
    env.run_job(&[]).await.assert_exit_code(3);
    assert_eq!(ledger.prune_if_unchanged(&snapshot).await, Ok(false));
    env.run_command(&["failures", &run_id])
        .await
        .assert_exit_code(0)
        .assert_output_contains("id 500");

    run_prune(&env, &["--with-failed-items"]).await.assert_output_contains("pruned 1 run");
    env.run_command(&["failures", &run_id])
        .await
        .assert_exit_code(2)
        .assert_output_contains("was pruned");
    env.write_job(&build_copy_job(""));
    env.run_job(&[])
        .await
        .assert_exit_code(5)
        .assert_item_counts([59, 0, 1])
        .assert_output_contains("was pruned");
    assert_eq!((count_detail_rows(&env).await, env.count_rows("dst").await), (0, 59));
}

async fn a_pending_cleanup_survives_pruning_its_run(mut env: TestEnvironment) {
    let source_env = TestEnvironment::new(env.database_kind, TransportKind::Memory).await;
    create_copy_tables(&source_env, 20).await;
    env.set_variable("CHUNKLINE_SECRET_OTHER", source_env.get_variable("CHUNKLINE_DATABASE_URL"));
    let source = r#""src", incremental = { by = "delete" }, url = "${secrets.other}""#;
    env.write_job(&build_copy_job("").replace("\"src\"", source));
    env.start_run_with_crash_point("before-cleanup", &[])
        .wait_for_exit()
        .await
        .assert_crashed_at("before-cleanup");
    env.run_command(&["cancel", &get_only_run_id(&env).await]).await.assert_exit_code(0);
    run_prune(&env, &[]).await.assert_output_contains("pruned 1 run");
    env.run_job(&["--again"]).await.assert_exit_code(0).assert_item_counts([0, 0, 0]);
    assert_eq!((source_env.count_rows("src").await, env.count_rows("dst").await), (0, 20));
}

async fn the_next_time_window_follows_a_pruned_one(env: TestEnvironment) {
    env.execute_sql(
        "CREATE TABLE events (id BIGINT PRIMARY KEY, at TIMESTAMP NULL);
             INSERT INTO events VALUES (1, '2020-01-01 00:00:00')",
    )
    .await;
    env.write_job(
        "time_zone = 'UTC'
         [[steps]]
         name = 'copy'
         source = { type = 'sql', table = 'events', incremental = { by = 'time', field = 'at', lag = '1h' } }
         sink = { type = 'sql', table = 'seen' }",
    );
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([1, 0, 0]);
    run_prune(&env, &[]).await.assert_output_contains("pruned 1 run");
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([0, 0, 0]);
}
