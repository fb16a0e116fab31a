//! Aggregates give the same totals wherever they are computed, and whatever the chunk size.

use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind, on_each};

on_each!([postgres = Postgres + Rabbit, mysql = Mysql + Rabbit, sqlite = Sqlite + Memory]:
    totals_are_the_same_pushed_down_or_per_chunk,
    a_failed_group_fails_exactly_its_items,
    a_job_that_depends_on_the_chunk_size_is_rejected,
);

/// Creates 600 sales for shops 0 to 5. Every `amount` of shop 5 is null.
async fn create_sales_table(env: &TestEnvironment) {
    env
        .execute_sql(
            "CREATE TABLE sales (id BIGINT PRIMARY KEY, shop BIGINT, amount BIGINT, paid BOOLEAN);
             INSERT INTO sales
             WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 600)
             SELECT n, n % 6, CASE WHEN n % 6 < 5 AND n % 7 > 0 THEN n * 37 % 101 - 20 END, n % 5 = 0 FROM numbers",
        )
        .await;
}

const AGGREGATE_PROCESSOR: &str = r#"{ type = "aggregate", group_by = "shop", count = "n", sum = { total = "amount", paid = "paid" }, min = { low = "amount" }, max = { high = "amount" } }"#;
const ACCUMULATE_SETTINGS: &str =
    r#"mode = "accumulate", key = "shop", add = ["n", "total", "paid"], min = "low", max = "high""#;

fn build_job(processors: &[&str], sink_settings: &str, step_settings: &str) -> String {
    format!(
        r#"[[steps]]
           name = "total"
           source = {{ type = "sql", table = "sales" }}
           processors = [{}]
           sink = {{ type = "sql", table = "totals", {sink_settings} }}
           {step_settings}"#,
        processors.join(", ")
    )
}

async fn assert_totals(env: &TestEnvironment, condition: &str) {
    let select_prefix = "SELECT shop || ' ' || n || ' ' || paid || ' ' || coalesce(total || ' ' || low || ' ' || high, 'none') FROM";
    let expected = format!(
        "{select_prefix} (SELECT shop, count(*) AS n, sum(amount) AS total, count(CASE WHEN paid THEN 1 END) AS paid,
                        min(amount) AS low, max(amount) AS high FROM sales WHERE {condition} GROUP BY shop) AS expected"
    );
    env.assert_same_rows(&format!("{select_prefix} totals"), &expected).await;
}

async fn totals_are_the_same_pushed_down_or_per_chunk(env: TestEnvironment) {
    create_sales_table(&env).await;
    let _consumers = env.start_consumers(2).await;
    let (keep_all_filter, exclude_shop_filter) =
        (r#"{ type = "filter", keep = "true" }"#, r#"{ type = "filter", keep = "shop <> 2" }"#);
    for (processors, expected_location) in [
        (&[AGGREGATE_PROCESSOR, exclude_shop_filter][..], "inside the source's database"),
        (
            &[keep_all_filter, AGGREGATE_PROCESSOR, exclude_shop_filter],
            "each chunk in a consumer: other processors come before it",
        ),
    ] {
        for settings in ["", "chunk_size = 7"] {
            env.write_job(&build_job(processors, ACCUMULATE_SETTINGS, settings));
            env.run_command(&["check", "job.toml"])
                .await
                .assert_exit_code(0)
                .assert_output_contains(expected_location);
            env.run_job(&["--again"]).await.assert_exit_code(0).assert_item_counts([500, 100, 0]);
            assert_totals(&env, "shop <> 2").await;
            env.execute_sql("DELETE FROM totals").await;
        }
    }
}

async fn a_failed_group_fails_exactly_its_items(env: TestEnvironment) {
    create_sales_table(&env).await;
    // The lookup has no row for shop 1, and the sink rejects shop 3.
    env
        .execute_sql(
            "CREATE TABLE shops (id BIGINT PRIMARY KEY, name TEXT);
             INSERT INTO shops VALUES (0, 'a'), (2, 'c'), (3, NULL), (4, 'e'), (5, 'f');
             CREATE TABLE totals (shop BIGINT PRIMARY KEY, name TEXT NOT NULL, n BIGINT, total BIGINT, paid BIGINT, low BIGINT, high BIGINT)",
        )
        .await;
    let lookup =
        r#"{ type = "lookup", table = "shops", on = { id = "shop" }, take = { name = "name" } }"#;
    env.write_job(&build_job(
        &[AGGREGATE_PROCESSOR, lookup],
        ACCUMULATE_SETTINGS,
        "chunk_size = 250\nskip_limit = 200",
    ));
    let _consumers = env.start_consumers(2).await;
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([400, 0, 200]);
    assert_totals(&env, "shop NOT IN (1, 3)").await;
    env.assert_same_rows(
        "SELECT item FROM chunkline_failures",
        "SELECT id || '' FROM sales WHERE shop IN (1, 3)",
    )
    .await;

    env.execute_sql("INSERT INTO shops VALUES (1, 'b')").await;
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([500, 0, 100]);
    env.execute_sql("UPDATE shops SET name = 'd' WHERE id = 3").await;
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([600, 0, 0]);
    assert_totals(&env, "true").await;
}

async fn a_job_that_depends_on_the_chunk_size_is_rejected(env: TestEnvironment) {
    create_sales_table(&env).await;
    for (later_processor, sink, expected_message) in [
        (
            r#"{ type = "filter", keep = "total > 100" }"#,
            ACCUMULATE_SETTINGS,
            "[aggregate_measure_read]",
        ),
        (
            r#"{ type = "map", set = { fee = "round(total * 0.03)" } }"#,
            ACCUMULATE_SETTINGS,
            "[aggregate_measure_read]",
        ),
        (r#"{ type = "map", set = { total = "1" } }"#, ACCUMULATE_SETTINGS, "sets `total`"),
        (r#"{ type = "filter", keep = "shpo > 1" }"#, ACCUMULATE_SETTINGS, "did you mean `shop`?"),
        (AGGREGATE_PROCESSOR, ACCUMULATE_SETTINGS, "[aggregate_duplicate]"),
        ("", r#"mode = "upsert", key = "shop""#, "[aggregate_needs_accumulate]"),
        ("", &ACCUMULATE_SETTINGS.replace(", \"paid\"", ""), "`paid` is a part of a count or sum"),
        (
            "",
            &ACCUMULATE_SETTINGS.replace("min =", "max =").replace(", max = \"high\"", ""),
            "belongs in `min`",
        ),
        (
            r#"{ type = "map", set = { one = "1" } }"#,
            &ACCUMULATE_SETTINGS.replace("\"n\"", "\"n\", \"one\""),
            "once for each chunk",
        ),
    ] {
        env.write_job(&build_job(&[AGGREGATE_PROCESSOR, later_processor], sink, ""));
        env.run_job(&[]).await.assert_exit_code(2).assert_output_contains(expected_message);
    }
    assert_eq!(env.count_rows("chunkline_runs").await, 0);
}

#[tokio::test]
async fn a_file_is_aggregated_with_exact_decimals() {
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    env.write_file(
        "in.csv",
        "shop,amount\na,0.10\nb,1234567890123456.78\na,0.20\nb,0.01\na,x\nc,\n",
    );
    env.write_job(
        r#"[[steps]]
           name = "total"
           chunk_size = 2
           skip_limit = 1
           source = { type = "file", path = "in.csv", types = { amount = "decimal" } }
           processors = [{ type = "aggregate", group_by = "shop", sum = { amount = "amount" } }]
           sink = { type = "sql", table = "totals", mode = "accumulate", key = "shop", add = "amount" }"#,
    );
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([5, 0, 1]);
    let totals = "SELECT shop || ' ' || coalesce(amount, 'none') FROM totals";
    assert_eq!(env.fetch_texts(totals).await, ["a 0.30", "b 1234567890123456.79", "c none"]);
}
