//! Input that exceeds a documented limit is rejected with a message that names the limit.

use chunkline_tests::{DatabaseKind, Oracle, TestEnvironment, TransportKind, on_each};

use crate::fixtures::*;

on_each!([rabbit = Postgres + Rabbit, sqlite = Sqlite + Memory]: only_the_item_over_the_size_limit_fails);

async fn only_the_item_over_the_size_limit_fails(env: TestEnvironment) {
    create_copy_tables(&env, 4).await;
    for (id, byte_count) in [(20, 16 << 20), (30, (15 << 20) - 100)] {
        let text = match env.database_kind {
            DatabaseKind::Sqlite => format!("hex(zeroblob({byte_count} / 2))"),
            _ => format!("repeat('0', {byte_count})"),
        };
        env.execute_sql(&format!("UPDATE src SET name = {text} WHERE id = {id}")).await;
    }
    env.write_job(&build_copy_job("skip_limit = 1").replace("upper(name)", "'-'"));
    let _consumers = env.start_consumers(1).await;
    let run_id = env.run_job(&[]).await.assert_exit_code(3).run_id();
    let [actual_query, expected_query] = ["dst", "src"].map(|table| {
        format!("SELECT id || '' AS item, id || ' ' || length(name) AS line FROM {table}")
    });
    Oracle::new(&actual_query, &expected_query)
        .with_failed_items([20])
        .check_run(&env, &run_id)
        .await;
    env.run_command(&["failures", &run_id])
        .await
        .assert_output_contains("id 20: the item is over the limit of 15 MiB");
}

#[tokio::test]
async fn a_key_over_the_limit_fails_the_run() {
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    create_copy_tables(&env, 2).await;
    env.execute_sql("UPDATE src SET name = hex(zeroblob(40000)) WHERE id = 10").await;
    env.write_job(&build_copy_job("").replace("\"src\"", "\"src\", key = \"name\""));
    env.run_job(&[])
        .await
        .assert_exit_code(1)
        .assert_output_contains("the key `name` is over the limit of 64 KiB");
}

#[tokio::test]
async fn items_that_would_exceed_the_chunk_memory_limit_fail_and_fit_when_retried() {
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    create_copy_tables(&env, 30).await;
    // Each name expands to 10 MB, so 27 of them exceed the limit.
    env.execute_sql("UPDATE src SET name = hex(zeroblob(1581))").await;
    let expansion =
        "\"replace(name, '0', name)\" } }, { type = \"map\", set = { name_upper = \"upper(name)\"";
    env.write_job(&build_copy_job("skip_limit = 3").replace("\"upper(name)\"", expansion));
    let run_id = env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([27, 0, 3]).run_id();
    env.run_command(&["failures", &run_id]).await.assert_output_contains("256 MiB");
    env.run_job(&[]).await.assert_exit_code(0);
    assert_copied_exactly_once(&env).await;
}

#[tokio::test]
async fn a_job_or_an_argument_over_its_limit_is_rejected() {
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    create_copy_tables(&env, 1).await;
    for (path, expected_message) in [("/dev/zero", "over the limit of 256 KiB"), (".", "directory")]
    {
        env.run_command(&["run", path])
            .await
            .assert_exit_code(2)
            .assert_output_contains("the job file")
            .assert_output_contains(expected_message);
    }
    let (long_text, nested_brackets) = ("x".repeat(65 << 10), "[".repeat(100_000));
    for (job, expected_message) in [
        (build_copy_job(&format!("# {}", long_text.repeat(4))), "over the limit of 256 KiB"),
        (build_copy_job("chunk_size = 10000001"), "from 1 to 10000000"),
        (build_copy_job(&format!("skip_limit = {nested_brackets}")), "job.toml, line 7"),
        (build_copy_job("[params]\nbig = { compute = \"lpad('', 70000)\" }"), "limit of 64 KiB"),
    ] {
        env.write_job(&job);
        env.run_job(&[]).await.assert_exit_code(2).assert_output_contains(expected_message);
    }
    env.write_job(&build_copy_job("[params]\nbig = { default = '' }"));
    env.run_job(&["--param", &format!("big={long_text}")])
        .await
        .assert_exit_code(2)
        .assert_output_contains("limit of 64 KiB");
    env.run_job(&["--run-key", &long_text[..256]])
        .await
        .assert_exit_code(2)
        .assert_output_contains("1 to 255 bytes");
    assert_eq!(env.count_rows("chunkline_runs").await, 0);

    env.write_job(&build_copy_job(&format!("chunk_size = 10000000\n# {}", long_text.repeat(3))));
    env.run_job(&["--run-key", &long_text[..255]]).await.assert_exit_code(0);
}
