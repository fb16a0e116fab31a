//! An invoice job: validation, a lookup with a default, two sinks with a generated key, and a reject table.

use chunkline_tests::{TestEnvironment, on_each};

use super::{get_generated_key_type, insert_rows};
use crate::faults::crash_points::list_crash_points;
use crate::fixtures::expire_heartbeats;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    each_order_is_invoiced_once_after_a_crash_at_any_point,
);

on_each!([rabbit = Postgres + Rabbit]: several_consumers_invoice_each_order_once);

const JOB: &str = r#"
    params.day = { type = "date" }

    [[steps]]
    name = "invoice"
    chunk_size = 10
    skip_limit = "5%"
    rejects.table = "rejected_orders"
    source = { type = "sql", table = "orders", where = "ordered_on <= :day", incremental = { by = "mark", field = "status", from = "paid", to = "invoiced" } }
    processors = [
      { type = "validate", rules = { "total is not positive" = "total > 0" } },
      { type = "lookup", table = "fees", on.merchant_id = "merchant_id", take.rate = "rate", default.rate = "0.03" },
      { type = "map", set = { order_id = "id", fee = "round(total * rate, 2)" } },
    ]
    sinks = [
      { type = "sql", table = "invoices", fields = ["order_id", "total"], returning.invoice_id = "id" },
      { type = "sql", table = "invoice_fees", fields = ["invoice_id", "fee"], when = "fee > 0" },
    ]"#;

/// Merchant 0 pays no fee, merchant 1 pays 5%, and merchant 2 has the default rate. Order 7 is invalid, the second sink
/// rejects the fee of order 52, and order 100 has a later date.
async fn create_tables(env: &TestEnvironment) {
    env.execute_sql(&format!(
        "CREATE TABLE orders (id BIGINT PRIMARY KEY, merchant_id BIGINT, total NUMERIC(12,2), ordered_on DATE, status VARCHAR(10));
         CREATE TABLE fees (merchant_id BIGINT PRIMARY KEY, rate NUMERIC(5,4));
         CREATE TABLE invoices (id {}, order_id BIGINT, total NUMERIC(12,2));
         CREATE TABLE invoice_fees (invoice_id BIGINT REFERENCES invoices (id), fee NUMERIC(12,2) CHECK (fee <> 260));
         INSERT INTO fees VALUES (0, 0), (1, 0.05)",
        get_generated_key_type(env)
    ))
    .await;
    insert_rows(env, "orders", 100, "n, n % 3, n * 100, '2026-03-01', 'paid'").await;
    env.execute_sql("UPDATE orders SET total = 0 WHERE id = 7; UPDATE orders SET ordered_on = '2026-03-02' WHERE id = 100")
        .await;
    env.write_job(JOB);
}

async fn assert_invoiced(env: &TestEnvironment) {
    let valid_orders = "FROM orders WHERE id NOT IN (7, 52, 100)";
    env.assert_same_rows(
        "SELECT order_id || ':' || CAST(total AS BIGINT) || ':' || coalesce(CAST(fee AS BIGINT), -1)
         FROM invoices LEFT JOIN invoice_fees ON invoice_id = id",
        &format!(
            "SELECT id || ':' || (id * 100) || ':' || CASE merchant_id WHEN 0 THEN -1 WHEN 1 THEN id * 5 ELSE id * 3 END
             {valid_orders}"
        ),
    )
    .await;
    assert_eq!(env.count_rows("invoice_fees").await, 64);
    assert_eq!(
        env.fetch_texts("SELECT id || '' FROM orders WHERE status = 'paid'").await,
        ["100", "52", "7"]
    );
    assert_eq!(env.fetch_texts("SELECT item FROM rejected_orders").await, ["52", "7"]);
}

async fn each_order_is_invoiced_once_after_a_crash_at_any_point(env: TestEnvironment) {
    create_tables(&env).await;
    let transitions = ["plan-write", "confirm", "plan-close", "step-end", "commit", "reply", "ack"];
    for (point, setting) in list_crash_points(&transitions.map(|transition| (transition, 1))) {
        let arguments = ["--param", "day=2026-03-01", "--run-key", &point];
        env.start_run_with_crash_point(&setting, &arguments)
            .wait_for_exit()
            .await
            .assert_crashed_at(&point);
        expire_heartbeats(&env).await;
        env.run_job(&arguments).await.assert_exit_code(3).assert_item_counts([97, 0, 2]);
        assert_invoiced(&env).await;
        env.execute_sql(
            "DELETE FROM invoice_fees; DELETE FROM invoices; UPDATE orders SET status = 'paid'",
        )
        .await;
    }
}

async fn several_consumers_invoice_each_order_once(env: TestEnvironment) {
    create_tables(&env).await;
    let _consumers = env.start_consumers(2).await;
    env.run_job(&["--param", "day=2026-03-01"])
        .await
        .assert_exit_code(3)
        .assert_item_counts([97, 0, 2]);
    assert_invoiced(&env).await;
}
