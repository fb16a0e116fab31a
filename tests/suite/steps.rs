//! Multi-step jobs: each step starts exactly once, after the previous step has completed.

use chunkline_tests::{TestEnvironment, on_each};

use crate::fixtures::*;

on_each!([postgres = Postgres + Rabbit, sqlite = Sqlite + Memory]:
    a_step_starts_after_the_previous_one_for_any_item_count,
    a_failed_step_prevents_the_next_from_starting,
    a_task_commits_with_its_completion,
    a_step_may_read_what_an_earlier_one_creates,
    an_invalid_later_step_rejects_the_run,
);

const SUM_STEP: &str = r#"
    [[steps]]
    name = "sum"
    sql = "INSERT INTO sums SELECT count(*), coalesce(sum(id), 0) FROM dst""#;

async fn create_tables(env: &TestEnvironment, row_count: u32) {
    create_copy_tables(env, row_count).await;
    env.execute_sql("CREATE TABLE sums (n BIGINT, total BIGINT)").await;
}

async fn list_sums(env: &TestEnvironment) -> Vec<String> {
    env.fetch_texts("SELECT n || ' ' || total FROM sums").await
}

async fn a_step_starts_after_the_previous_one_for_any_item_count(env: TestEnvironment) {
    create_tables(&env, 100).await;
    env.write_job(&(build_copy_job("chunk_size = 1") + SUM_STEP));
    let _consumers = env.start_consumers(2).await;
    for (last_id, expected) in [(1000, "100 50500"), (10, "1 10"), (0, "0 0")] {
        env.execute_sql(&format!(
            "DELETE FROM src WHERE id > {last_id}; DELETE FROM dst; DELETE FROM sums"
        ))
        .await;
        let run_report = env.run_job(&["--again"]).await.assert_exit_code(0).json();
        assert_eq!(list_sums(&env).await, [expected]);
        assert_eq!(
            (&run_report["steps"][1]["completed"], &run_report["steps"][1]["rows_written"]),
            (&true.into(), &1.into())
        );
    }
}

async fn a_failed_step_prevents_the_next_from_starting(env: TestEnvironment) {
    create_tables(&env, 50).await;
    let _consumers = env.start_consumers(1).await;
    env.write_job(&(build_failing_copy_job("chunk_size = 10") + SUM_STEP));
    assert_eq!(
        env.run_job(&[])
            .await
            .assert_exit_code(1)
            .assert_output_contains("step copy: more items failed than allowed")
            .json()["steps"][1]["started"],
        false
    );
    assert_eq!(env.count_rows("sums").await, 0);

    env.write_job(&(SUM_STEP.to_owned() + "\n" + &build_copy_job("")));
    env.run_job(&[])
        .await
        .assert_exit_code(2)
        .assert_output_contains("step 1 has changed: expected the chunk step `copy`");
    env.write_job(&(build_copy_job("") + SUM_STEP));
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(list_sums(&env).await, ["50 12750"]);
}

async fn a_task_commits_with_its_completion(mut env: TestEnvironment) {
    create_tables(&env, 10).await;
    let _consumers = env.start_consumers(1).await;
    let increment_step = "[[steps]]\nname = 'bump'\nsql = 'UPDATE src SET id = id + :by; INSERT INTO sums VALUES (0, 0)'\n";
    env.write_job(&format!(
        "params = {{ by = {{ default = 1 }} }}\n{increment_step}{}{SUM_STEP}",
        build_copy_job("")
    ));
    for crash_point in ["before-commit", "after-commit", "after-step-end"] {
        env.set_variable("CHUNKLINE_CRASH_AT", crash_point);
        env.run_job(&[]).await.assert_output_contains(&format!("crashing at {crash_point}"));
    }
    env.set_variable("CHUNKLINE_CRASH_AT", "");
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(list_sums(&env).await, ["0 0", "10 560"]);
}

async fn a_step_may_read_what_an_earlier_one_creates(env: TestEnvironment) {
    create_tables(&env, 10).await;
    let _consumers = env.start_consumers(1).await;
    env.write_job(&format!(
        r#"[[steps]]
           name = "stage"
           sql = "CREATE TABLE staged (id BIGINT PRIMARY KEY, name TEXT); INSERT INTO staged SELECT * FROM src"
           {}
           [[steps]]
           name = "cleanup"
           sql = "DROP TABLE staged"
           {}"#,
        build_copy_job("").replace("\"src\"", "\"staged\""),
        SUM_STEP.replace("sums", "later"),
    ));
    env.run_command(&["check", "job.toml"])
        .await
        .assert_exit_code(0)
        .assert_output_contains("is checked then");
    env.run_job(&[]).await.assert_exit_code(1).assert_output_contains("step sum: ");
    // Completed steps are not validated again, although the source table of one has been dropped.
    env.execute_sql("ALTER TABLE sums RENAME TO later").await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_copied(&env, "true").await;
    env.run_job(&[]).await.assert_exit_code(5);
}

async fn an_invalid_later_step_rejects_the_run(env: TestEnvironment) {
    create_tables(&env, 10).await;
    let first_step = "[[steps]]\nname = 'empty'\nsql = 'DELETE FROM src'\n";
    for (later_step, expected_message) in [
        (build_copy_job("").replace("upper(name)", "upper(nmae)"), "did you mean `name`?"),
        (first_step.to_owned(), "[step_name_duplicate]"),
        (build_copy_job("sql = 'SELECT 1'"), "[step_definition_invalid]"),
        ("[[steps]]\nname = 'escape'\nsql = 'COMMIT'".to_owned(), "COMMIT"),
    ] {
        env.write_job(&format!("{first_step}{later_step}"));
        env.run_job(&[]).await.assert_exit_code(2).assert_output_contains(expected_message);
    }
    assert_eq!(env.count_rows("src").await, 10);
}
