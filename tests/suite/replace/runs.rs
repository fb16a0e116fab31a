//! `mode = "replace"` when a run is paused, repeated or cancelled.

use std::time::Duration;

use super::*;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    an_older_run_does_not_overwrite_a_newer_one,
);
on_each!([sqlite = Sqlite + Memory]:
    an_empty_source_does_not_empty_the_table,
    a_stale_step_runs_again,
    old_rows_that_a_trigger_keeps_fail_the_run,
    a_repeated_step_repeats_no_call,
    a_corrected_file_restarts_an_unfinished_step,
);

async fn an_older_run_does_not_overwrite_a_newer_one(env: TestEnvironment) {
    create_copy_tables(&env, 30).await;
    env.execute_sql(INSERT_OLD_ROW).await;
    env.write_job(&format!("{REFRESH_JOB}\nchunk_size = 10"));
    env.run_job(&["--run-key=older", "--limit=10"]).await.assert_exit_code(4);
    let output = env.run_job(&["--run-key=cancelled", "--limit=10"]).await;
    env.run_command(&["cancel", &output.run_id()]).await.assert_exit_code(0);
    assert_eq!(fetch_joined_values(&env, "name", "dst").await, "old");

    env.execute_sql("UPDATE src SET name = 'new'; DELETE FROM src WHERE id = 10").await;
    let newer_run = env.run_job(&["--run-key=newer"]).await.assert_exit_code(0).run_id();
    env.run_job(&["--run-key=older"]).await.assert_exit_code(0);
    assert_copied(&env, "true").await;

    env.execute_sql("UPDATE src SET name = 'newest'").await;
    env.run_command(&["resume", &newer_run, "--from-step=refresh"]).await.assert_exit_code(0);
    assert_copied(&env, "true").await;
    assert_nothing_staged(&env).await;
}

async fn an_empty_source_does_not_empty_the_table(env: TestEnvironment) {
    create_copy_tables(&env, 1).await;
    env.execute_sql(&format!("{INSERT_OLD_ROW}; DELETE FROM src")).await;
    env.write_job(REFRESH_JOB);
    env.run_job(&[]).await.assert_exit_code(1).assert_error_code("sink_would_be_emptied");
    assert_eq!(fetch_joined_values(&env, "name", "dst").await, "old");
    env.execute_sql("INSERT INTO src VALUES (5, 'late')").await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_copied(&env, "true").await;

    env.execute_sql("DELETE FROM src").await;
    env.run_job(&["--again"]).await.assert_exit_code(1);
    env.write_job(&REFRESH_JOB.replace("\"replace\"", "\"replace\", allow_empty = true"));
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(env.count_rows("dst").await, 0);
}

/// The retry changes a value in `totals` but not its number of rows, and the last step must still run again.
async fn a_stale_step_runs_again(env: TestEnvironment) {
    create_copy_tables(&env, 60).await;
    let later_steps = r#"
        [[steps]]
        name = "total"
        source = { type = "sql", query = "SELECT 1 AS id, count(*) AS row_count FROM dst", key = "id" }
        sink = { type = "sql", table = "totals", mode = "replace" }
        [[steps]]
        name = "report"
        source = { type = "sql", table = "totals", key = "id" }
        sink = { type = "sql", table = "report", mode = "replace" }"#;
    env.execute_sql("CREATE TABLE totals (id INTEGER, row_count INTEGER)").await;
    env.write_job(&(build_failing_copy_job("skip_limit = 1") + later_steps));
    env.run_job(&[]).await.assert_exit_code(3);
    assert_eq!(fetch_joined_values(&env, "row_count", "report").await, "59");
    env.write_job(&(build_copy_job("skip_limit = 1") + later_steps));
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(fetch_joined_values(&env, "row_count", "report").await, "60");
}

async fn a_repeated_step_repeats_no_call(mut env: TestEnvironment) {
    create_copy_tables(&env, 20).await;
    env.execute_sql("CREATE TRIGGER reject BEFORE INSERT ON dst WHEN NEW.id = 50 BEGIN SELECT RAISE(ABORT, 'no'); END").await;
    let api = prepare_hanging_api_job(&mut env, "skip_limit = 1").await;
    api.update_behaviour(|behaviour| behaviour.latency = Duration::ZERO);
    let job = std::fs::read_to_string(env.directory().join("job.toml")).unwrap();
    env.write_job(&job.replace("\"dst\"", "\"dst\", mode = \"replace\""));
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([19, 0, 1]);
    env.execute_sql("DROP TRIGGER reject").await;
    build_score_oracle()
        .check_run(&env, &env.run_job(&[]).await.assert_exit_code(0).run_id())
        .await;
    assert_eq!(api.counts().calls, 20);
    env.run_command(&["prune", "--older-than=0s"]).await.assert_exit_code(0);
    assert_eq!(env.count_rows("chunkline_answers").await, 0);
}

async fn a_corrected_file_restarts_an_unfinished_step(env: TestEnvironment) {
    write_file_job(&env, "", "mode = 'replace', key = 'id'");
    write_input(&env, "id,name 1,a 2,b 3,c 4,d");
    env.run_job(&["--limit=2"]).await.assert_exit_code(4);
    write_input(&env, "id,name 0,z 2,y 4,d");
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([3, 0, 0]);
    assert_eq!(fetch_joined_values(&env, "id || name", "dst").await, "0z 2y 4d");
}

async fn old_rows_that_a_trigger_keeps_fail_the_run(env: TestEnvironment) {
    create_copy_tables(&env, 2).await;
    env.execute_sql(INSERT_OLD_ROW).await;
    env.execute_sql("CREATE TRIGGER keep BEFORE DELETE ON dst BEGIN SELECT RAISE(IGNORE); END")
        .await;
    env.write_job(REFRESH_JOB);
    env.run_job(&[]).await.assert_exit_code(1).assert_error_code("sink_delete_failed");
    assert_eq!(fetch_joined_values(&env, "name", "dst").await, "old");
}
