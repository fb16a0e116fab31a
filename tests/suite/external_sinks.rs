//! Settings and commands that are rejected for a non-SQL sink, tested with the `directory` sink of `examples/rust`.

use chunkline_tests::{DatabaseKind, Process, ProcessOutput, TestEnvironment, TransportKind};

/// Returns an environment whose job writes to the directory `out`. `settings` is appended to its step.
async fn prepare_job(settings: &str) -> TestEnvironment {
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    env.write_job(&format!(
        "[[steps]]\nname = 'archive'\nsink = {{ type = 'directory', path = 'out' }}\n{settings}"
    ));
    env
}

async fn run_archive(env: &TestEnvironment, arguments: &[&str]) -> ProcessOutput {
    Process::start(env.build_command("my-archive").args(arguments)).wait_for_exit().await
}

fn count_output_files(env: &TestEnvironment) -> usize {
    env.directory().join("out").read_dir().map_or(0, Iterator::count)
}

#[tokio::test]
async fn an_aggregate_and_a_versioned_source_are_rejected() {
    for (settings, code) in [
        (
            "source = { type = 'sql', table = 'src' }
             processors = [{ type = 'aggregate', group_by = 'version', count = 'row_count' }]",
            "aggregate_needs_accumulate",
        ),
        (
            "source = { type = 'sql', table = 'src', incremental = { by = 'version', field = 'version' } }",
            "version_source_needs_upsert",
        ),
    ] {
        let env = prepare_job(settings).await;
        env.execute_sql("CREATE TABLE src (id INTEGER PRIMARY KEY, version INTEGER NOT NULL); INSERT INTO src VALUES (1, 1)").await;
        run_archive(&env, &["run", "job.toml"]).await.assert_exit_code(2).assert_error_code(code);
        assert_eq!((env.count_rows("chunkline_runs").await, count_output_files(&env)), (0, 0));
    }
}

#[tokio::test]
async fn rows_are_written_a_second_time_only_with_the_again_flag() {
    let env = prepare_job("source = { type = 'file', path = 'in.csv', header = true }").await;
    env.write_file("in.csv", "name\na\nb\nc\n");
    let run_id =
        run_archive(&env, &["run", "job.toml", "--json"]).await.assert_exit_code(0).run_id();

    run_archive(&env, &["resume", &run_id, "--from-step", "archive"])
        .await
        .assert_exit_code(2)
        .assert_error_code("step_not_repeatable");
    env.write_file("in.csv", "name\na\nedited\nc\n");
    run_archive(&env, &["run", "job.toml"])
        .await
        .assert_exit_code(2)
        .assert_error_code("input_overlaps_earlier_run");
    assert_eq!(count_output_files(&env), 3);

    run_archive(&env, &["run", "job.toml", "--again"]).await.assert_exit_code(0);
    assert_eq!(count_output_files(&env), 6);
}
