//! Invalid input is rejected before anything is written, with its location and a hint.

use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind, on_each};

use crate::fixtures::*;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    a_bad_job_is_rejected_with_its_line,
    check_writes_nothing,
);

async fn a_bad_job_is_rejected_with_its_line(env: TestEnvironment) {
    create_copy_tables(&env, 3).await;
    env.execute_sql(
        "CREATE TABLE strict (id BIGINT, name TEXT, name_upper TEXT, more TEXT NOT NULL)",
    )
    .await;
    env.execute_sql("CREATE TABLE dated (id DATE, name TEXT, name_upper TEXT)").await;
    for (from, to, line_number, hint) in [
        ("name = \"copy\"", "name = \"copy", 3, "string"),
        ("name = \"copy\"", "name = \"a b\"", 3, "[name_invalid]"),
        ("source =", "source\u{a0}=", 4, "column 7 holds U+00A0 (no-break space)"),
        ("source =", "sorce =", 4, "did you mean `source`?"),
        ("table = \"src\"", "tabel = \"src\"", 4, "did you mean `table`?"),
        ("\"src\"", "\"nowhere\"", 4, "there is no table `nowhere`"),
        ("\"src\"", "\"${params.table}\"", 4, "unknown parameter `table`"),
        ("\"src\"", "\"src\", key = \"idd\"", 4, "did you mean `id`?"),
        (
            "\"src\"",
            "\"src\", url = \"postgres://me:hunter2@localhost/db\"",
            4,
            "[literal_credential]",
        ),
        ("\"src\"", "\"src\", url = \"${secrets.other}\"", 4, "CHUNKLINE_SECRET_OTHER"),
        (
            "table = \"src\"",
            "query = \"SELECT id FROM src WHERE id > :x\"",
            4,
            "unknown parameter `:x`",
        ),
        (
            "table = \"src\"",
            "query = \"SELECT '${secrets.x}'\"",
            4,
            "[sql_placeholder_not_allowed]",
        ),
        ("table = \"src\"", "query = \"SELECT nope FROM src\"", 4, "nope"),
        ("\"map\"", "\"mapp\"", 5, "did you mean `map`?"),
        ("upper(name)", "upper(nmae)", 5, "did you mean `name`?"),
        ("name_upper =", "name_uper =", 6, "did you mean `name_upper`?"),
        ("\"dst\"", "\"strict\"", 6, "needs a value for `more`"),
        ("\"dst\"", "\"dated\"", 6, "`id` is of type integer, and its column of type date"),
        ("\"dst\"", "\"dst\", mode = \"upsrt\"", 6, "did you mean `upsert`?"),
        ("\"dst\"", "\"dst\", mode = \"upsert\"", 6, "needs a `key`"),
        ("\"dst\"", "\"dst\", mode = \"upsert\", key = \"id\"", 6, "unique index"),
        ("\"dst\" }", "\"dst\" }\nchunk_size = 0", 7, "from 1 up"),
        ("\"dst\" }", "\"dst\" }\nskip_limit = \"101%\"", 7, "a percentage such as"),
    ] {
        env.write_job(&build_copy_job("").replace(from, to));
        let output = env
            .run_job(&[])
            .await
            .assert_exit_code(2)
            .assert_output_contains(&format!("job.toml, line {line_number}: "))
            .assert_output_contains(hint);
        assert!(!output.stderr.contains("hunter2"), "{output:?}");
    }
    assert_eq!((env.count_rows("chunkline_runs").await, env.count_rows("dst").await), (0, 0));
}

async fn check_writes_nothing(env: TestEnvironment) {
    create_copy_tables(&env, 30).await;
    env.execute_sql("DROP TABLE dst").await;
    env.write_job(&build_copy_job(""));
    env.run_command(&["check", "job.toml"])
        .await
        .assert_exit_code(0)
        .assert_output_contains("30 items")
        .assert_output_contains("will be created")
        .assert_output_contains("NAME 5");
    // This would fail if `check` had created either table.
    env.execute_sql("CREATE TABLE dst (id BIGINT); CREATE TABLE chunkline_ledger (id BIGINT)")
        .await;
    env.run_command(&["check", "job.toml"])
        .await
        .assert_exit_code(2)
        .assert_output_contains("`name` has no column");
}

#[tokio::test]
async fn a_server_that_denies_the_login_is_named_without_the_password() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    env.write_job(&build_copy_job(""));
    for (flag, variable) in [("--database", DATABASE_URL), ("--broker", BROKER_URL)] {
        let mut url = url::Url::parse(env.get_variable(variable)).unwrap();
        url.set_username("stranger").and(url.set_password(Some("hunter2"))).unwrap();
        let address = format!("{}:{}", url.host().unwrap(), url.port().unwrap_or_default());
        let producer_output = env.run_job(&[flag, url.as_str(), "--log", "trace"]).await;
        let consumer = env.start_consumer(&[flag, url.as_str()]);
        for output in [producer_output, consumer.wait_for_exit().await] {
            assert!(
                !output
                    .assert_exit_code(2)
                    .assert_output_contains(address.trim_end_matches(":0"))
                    .stderr
                    .contains("hunter2")
            );
        }
    }
}
