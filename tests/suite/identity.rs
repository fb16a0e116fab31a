//! Which run a command selects, and which corrections are allowed before the run resumes.

use chunkline_tests::{TestEnvironment, on_each};

use crate::fixtures::*;

on_each!([postgres = Postgres + Rabbit, mysql = Mysql + Rabbit, sqlite = Sqlite + Memory]:
    a_fixed_line_is_accepted_and_a_changed_one_is_rejected,
    a_file_with_new_content_is_a_new_run,
    a_corrected_processor_applies_to_the_remaining_items,
    another_source_or_sink_is_rejected,
    a_run_key_identifies_one_run,
);

const IMPORT_JOB: &str = r#"
    [params]
    file = { default = "in.csv" }
    [[steps]]
    name = "import"
    chunk_size = 2
    skip_limit = 5
    source = { type = "file", path = "${params.file}", types = { id = "integer" } }
    sink = { type = "sql", table = "dst" }"#;

const ROWS_QUERY: &str = "SELECT id || name FROM dst";

async fn a_fixed_line_is_accepted_and_a_changed_one_is_rejected(env: TestEnvironment) {
    env.write_job(IMPORT_JOB);
    let _consumers = env.start_consumers(1).await;
    env.write_file("in.csv", "id,name\n1,a\ntwo,b\n3,c\nfour,d\nfive,e\n");
    let run_id = env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([2, 0, 3]).run_id();
    env.run_command(&["failures", &run_id])
        .await
        .assert_exit_code(0)
        .assert_output_contains("line 3: column `id`: \"two\"");

    for edited_content in ["id,name\n1,a\n2,b\n3,C\n4,d\n5,e\n", "id,name\n1,a\n3,c\n4,d\n5,e\n"] {
        env.write_file("in.csv", edited_content);
        env.run_job(&[]).await.assert_exit_code(2).assert_error_code("input_overlaps_earlier_run");
    }
    assert_eq!(env.fetch_texts(ROWS_QUERY).await, ["1a", "3c"]);

    // Of the three failed lines, one is fixed, one is emptied and one is still invalid. One line is appended.
    env.write_file("in.csv", "id,name\n1,a\n2,b\n3,c\n\nfive,e\n6,f\n");
    assert_eq!(
        env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([4, 1, 1]).run_id(),
        run_id
    );
    env.write_file("in.csv", "id,name\n1,a\n22,b\n3,c\n\n5,e\n6,f\n");
    env.run_job(&[]).await.assert_exit_code(2).assert_error_code("input_overlaps_earlier_run");
    env.write_file("in.csv", "id,name\n1,a\n2,b\n3,c\n\n5,e\n6,f\n");
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([5, 1, 0]);
    assert_eq!(env.fetch_texts(ROWS_QUERY).await, ["1a", "2b", "3c", "5e", "6f"]);
    assert_eq!(env.run_command(&["failures", &run_id, "--json"]).await.stdout, "[]\n");
    env.run_job(&[]).await.assert_exit_code(5);
}

async fn a_file_with_new_content_is_a_new_run(env: TestEnvironment) {
    env.write_job(IMPORT_JOB);
    let _consumers = env.start_consumers(1).await;
    let path = env.write_file("in.csv", "id,name\n1,a\n");
    let first_run_id = env.run_job(&[]).await.assert_exit_code(0).run_id();
    // Neither a different encoding of the same records nor a different path to the file starts a new run.
    env.write_file("in.csv", "\u{feff}id,name\r\n1,a\r\n");
    for name in ["in.csv", "./in.csv", path.to_str().unwrap()] {
        env.run_job(&["--param", &format!("file={name}")]).await.assert_exit_code(5);
    }
    env.write_file("in.csv", "id,name\n2,b\n");
    assert_ne!(env.run_job(&[]).await.assert_exit_code(0).run_id(), first_run_id);
    assert_eq!(env.fetch_texts(ROWS_QUERY).await, ["1a", "2b"]);
}

async fn a_corrected_processor_applies_to_the_remaining_items(env: TestEnvironment) {
    create_copy_tables(&env, 100).await;
    let _consumers = env.start_consumers(1).await;
    env.write_job(&build_failing_copy_job("chunk_size = 10"));
    let run_id = env
        .run_job(&[])
        .await
        .assert_exit_code(1)
        .assert_output_contains("id 500: ")
        .assert_output_contains("division by zero")
        .run_id();
    env.run_command(&["resume", &run_id]).await.assert_exit_code(1);

    env.write_job(&build_copy_job(""));
    env.run_command(&["resume", &run_id, "--job", "job.toml", "--json"])
        .await
        .assert_exit_code(0)
        .assert_item_counts([100, 0, 0]);
    assert_copied(&env, "true").await;
}

async fn another_source_or_sink_is_rejected(env: TestEnvironment) {
    create_copy_tables(&env, 100).await;
    let _consumers = env.start_consumers(1).await;
    env.write_job(&build_failing_copy_job("chunk_size = 10"));
    env.run_job(&[]).await.assert_exit_code(1);

    for (from, to, expected_message) in [
        (r#"table = "src""#, r#"table = "src", key = "name""#, "is now the table src, by name"),
        (r#"table = "src""#, r#"query = "SELECT * FROM src", key = "id""#, "is now the query"),
        (r#"table = "dst""#, r#"table = "other""#, "its sink was the table dst"),
    ] {
        env.write_job(&build_copy_job("").replace(from, to));
        env.run_job(&[])
            .await
            .assert_exit_code(2)
            .assert_output_contains(expected_message)
            .assert_output_contains("chunkline cancel");
    }
    env.write_job(&build_copy_job(""));
    env.execute_sql("DROP TABLE dst").await;
    env.run_job(&[]).await.assert_exit_code(2).assert_output_contains("the table dst is gone");
}

async fn a_run_key_identifies_one_run(env: TestEnvironment) {
    create_copy_tables(&env, 10).await;
    let _consumers = env.start_consumers(1).await;
    env.write_job(&format!(
        "params = {{ at = {{ compute = \"now()\" }}, n = {{ default = 1 }} }}\n{}",
        build_copy_job("")
    ));
    let first_report = env.run_job(&["--run-key", "monday"]).await.assert_exit_code(0).json();
    assert_eq!(
        env.run_job(&["--run-key", "monday"]).await.assert_exit_code(0).json(),
        first_report
    );
    env.run_job(&["--run-key", "monday", "--param", "n=2"])
        .await
        .assert_exit_code(2)
        .assert_output_contains("use a new key");
    assert_copied(&env, "true").await;

    env.run_job(&["--run-key", "tuesday"]).await.assert_exit_code(0);
    assert_eq!(env.count_rows("dst").await, 20);
}
