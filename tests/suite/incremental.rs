//! With an incremental source, each item is processed by exactly one run.

use chunkline_tests::{TestEnvironment, TransportKind, on_each};

use crate::fixtures::*;

on_each!([postgres = Postgres + Rabbit, sqlite = Sqlite + Memory]:
    only_written_items_are_deleted,
    a_remote_cleanup_survives_a_crash_and_a_cancel,
    the_settlement_job_settles_each_payment_once,
    time_windows_are_contiguous_and_late_items_fail_the_run,
);

on_each!([postgres = Postgres + Rabbit, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    filtered_rows_are_kept_unless_consume_filtered_is_set,
);

fn build_deleting_job(source_settings: &str, settings: &str) -> String {
    build_copy_job(settings).replace(
        "\"src\"",
        &format!("\"src\", incremental = {{ by = \"delete\" }}{source_settings}"),
    )
}

async fn only_written_items_are_deleted(env: TestEnvironment) {
    create_copy_tables(&env, 100).await;
    env.execute_sql(
        "DROP TABLE dst; CREATE TABLE dst (id BIGINT, name TEXT NOT NULL, name_upper TEXT)",
    )
    .await;
    env.execute_sql("UPDATE src SET name = NULL WHERE id = 500").await;
    env.write_job(&build_deleting_job("", "chunk_size = 30\nskip_limit = 1"));
    let _consumers = env.start_consumers(2).await;
    let first_run_id =
        env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([99, 0, 1]).run_id();
    assert_eq!(env.fetch_texts("SELECT id || '' FROM src").await, ["500"]);

    env.execute_sql("UPDATE src SET name = 'mended'; INSERT INTO src VALUES (5, 'an older key')")
        .await;
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([2, 0, 0]);
    // The later run has consumed the item that failed.
    env.run_command(&["resume", &first_run_id, "--json"])
        .await
        .assert_exit_code(0)
        .assert_item_counts([99, 1, 0]);
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([0, 0, 0]);
    assert_eq!((env.count_rows("src").await, env.count_rows("dst").await), (0, 101));
}

async fn a_remote_cleanup_survives_a_crash_and_a_cancel(mut env: TestEnvironment) {
    let source_env = TestEnvironment::new(env.database_kind, TransportKind::Memory).await;
    create_copy_tables(&source_env, 200).await;
    env.set_variable("CHUNKLINE_SECRET_OTHER", source_env.get_variable("CHUNKLINE_DATABASE_URL"));
    let job = build_deleting_job(", url = \"${secrets.other}\"", "chunk_size = 30");
    env.write_job(&job);
    let _consumers = env.start_consumers(1).await;
    for crash_point in ["before-cleanup", "after-cleanup:2"] {
        env.set_variable("CHUNKLINE_CRASH_AT", crash_point);
        env.run_job(&[]).await.assert_output_contains("crashing at");
    }
    env.set_variable("CHUNKLINE_CRASH_AT", "");
    env.run_command(&["cancel", &get_only_run_id(&env).await]).await.assert_exit_code(0);
    assert!(env.count_rows("chunkline_cleanups").await > 0);

    // A different `key` changes the source's identity, so a new run would process the items with a pending clean-up
    // again.
    env.write_job(&job.replace("incremental", "key = \"name\", incremental"));
    env.run_job(&["--again"]).await.assert_exit_code(1).assert_error_code("cleanup_source_missing");
    env.write_job(&job);
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(
        (source_env.count_rows("src").await, env.count_rows("chunkline_cleanups").await),
        (0, 0)
    );
    assert_eq!(
        (
            env.count_rows("dst").await,
            env.count_rows("(SELECT DISTINCT id FROM dst) AS once").await
        ),
        (200, 200)
    );
}

async fn add_payments(env: &TestEnvironment, first_id: i64, last_id: i64) {
    let sql = format!(
        "WITH RECURSIVE numbers (n) AS (SELECT {first_id} UNION ALL SELECT n + 1 FROM numbers WHERE n < {last_id})
         INSERT INTO payments SELECT n, abs(n) % 3, 0.25 * (abs(n) % 90), CASE WHEN n % 10 = 0 THEN 'refunded' ELSE 'pending' END FROM numbers"
    );
    env.execute_sql(&sql).await;
}

async fn the_settlement_job_settles_each_payment_once(mut env: TestEnvironment) {
    env.execute_sql("CREATE TABLE payments (id BIGINT PRIMARY KEY, merchant_id BIGINT, amount NUMERIC(12,2), status TEXT)").await;
    add_payments(&env, 1, 1000).await;
    env.write_job(
        &include_str!("../jobs/settlement.toml")
            .replace("name = \"settle\"", "name = \"settle\"\nchunk_size = 50"),
    );
    env.set_variable("CHUNKLINE_CRASH_AT", "after-commit:3");
    let mut consumers = env.start_consumers(1).await;
    env.set_variable("CHUNKLINE_CRASH_AT", "after-plan-write:4");
    env.run_job(&["--param", "day=2026-03-24"]).await.assert_output_contains("crashing at");

    // The next two days' runs start concurrently, while the first run is unfinished. Payments are inserted with ids
    // below and above the first run's planned key range.
    env.set_variable("CHUNKLINE_CRASH_AT", "");
    add_payments(&env, -100, 0).await;
    let runs = ["day=2026-03-25", "day=2026-03-26"].map(|day| env.start_run(&["--param", day]));
    consumers.extend(env.start_consumers(2).await);
    add_payments(&env, 1001, 1100).await;
    for run in runs {
        run.wait_for_exit().await.assert_exit_code(0);
    }
    env.run_job(&["--param", "day=2026-03-27"]).await.assert_exit_code(0);

    assert_eq!(env.count_rows("chunkline_runs WHERE status = 'completed'").await, 4);
    assert_eq!(
        env.count_rows("payments WHERE status = 'settled'").await,
        env.count_rows("payments WHERE id % 10 <> 0").await
    );
    let build_totals_query = |count_expression: &str, from_clause: &str| {
        format!(
            "SELECT merchant_id || ' ' || {count_expression} || ' ' || CAST(sum(amount) * 4 AS BIGINT) FROM {from_clause} GROUP BY merchant_id"
        )
    };
    env.assert_same_rows(
        &build_totals_query("sum(payments)", "settlements"),
        &build_totals_query("count(*)", "payments WHERE status = 'settled'"),
    )
    .await;
    assert_eq!(env.count_rows("payouts").await, env.count_rows("settlements").await);
}

async fn time_windows_are_contiguous_and_late_items_fail_the_run(env: TestEnvironment) {
    env.execute_sql("CREATE TABLE events (id BIGINT PRIMARY KEY, at TIMESTAMPTZ)").await;
    let insert_event = async |id: i64, minutes_ago: i64| {
        let event_time = chrono::Utc::now() - chrono::TimeDelta::minutes(minutes_ago);
        env.execute_sql(&format!(
            "INSERT INTO events VALUES ({id}, '{}')",
            event_time.format("%F %T+00:00")
        ))
        .await;
    };
    let run_with_lag = async |lag: &str, extra_arguments: &[&str]| {
        env.write_job(&format!(
            r#"[[steps]]
               name = "copy"
               source = {{ type = "sql", table = "events", partition = "range", incremental = {{ by = "time", field = "at", lag = "{lag}" }} }}
               sink = {{ type = "sql", table = "seen" }}"#
        ));
        env.run_job(extra_arguments).await
    };
    let _consumers = env.start_consumers(1).await;
    for (id, minutes_ago) in [(1, 500), (2, 90), (3, 50), (4, 20), (5, 1)] {
        insert_event(id, minutes_ago).await;
    }
    // A shorter lag simulates the passage of time.
    run_with_lag("1h", &[]).await.assert_exit_code(0).assert_item_counts([2, 0, 0]);
    run_with_lag("30min", &[]).await.assert_exit_code(0).assert_item_counts([1, 0, 0]);
    insert_event(6, 40).await;
    run_with_lag("10min", &[])
        .await
        .assert_exit_code(1)
        .assert_output_contains("1 item with at after")
        .assert_output_contains("--accept-late-items");
    run_with_lag("10min", &["--accept-late-items"]).await.assert_exit_code(0);
    run_with_lag("5h", &[]).await.assert_exit_code(0).assert_item_counts([0, 0, 0]);
    assert_eq!(env.fetch_texts("SELECT id || '' FROM seen").await, ["1", "2", "3", "4"]);
}

async fn filtered_rows_are_kept_unless_consume_filtered_is_set(env: TestEnvironment) {
    create_copy_tables(&env, 10).await;
    let _consumers = env.start_consumers(1).await;
    let job = build_deleting_job("", "")
        .replace("processors = [", "processors = [{ type = 'filter', keep = 'id <= 60' }, ");
    env.write_job(&job);
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([6, 4, 0]);
    assert_eq!(env.count_rows("src").await, 4);

    // The source rows of a filtered group are not deleted either.
    env.write_job(
        r#"[[steps]]
           name = "count"
           source = { type = "sql", table = "src", incremental = { by = "delete" } }
           processors = [{ type = "aggregate", group_by = "id", count = "n" }, { type = "filter", keep = "id = 70" }]
           sink = { type = "sql", table = "totals", mode = "accumulate", key = "id", add = "n" }"#,
    );
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([1, 3, 0]);
    assert_eq!(env.count_rows("src").await, 3);

    env.write_job(&job.replace("\"delete\"", "\"delete\", consume_filtered = true"));
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([0, 3, 0]);
    assert_eq!((env.count_rows("src").await, env.count_rows("dst").await), (0, 6));
}
