//! The shipped jobs that write several tables, and the fields that `kma_forecast` keeps.

use chunkline_simulator::{Behaviour, KEY, Simulator};
use chunkline_tests::forecast::{JOB, KMA_KEY_VARIABLE, assert_forecast_rows};
use chunkline_tests::{DatabaseKind, TestEnvironment, on_each};

use super::insert_rows;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    the_normalized_forecast_keeps_each_issue_once,
    the_settlement_has_details_and_rejects,
);

on_each!([sqlite = Sqlite + Memory]: a_forecast_keeps_the_input_fields_that_its_table_has);

const ISSUE: &str = "202610010500";

async fn start_simulator(env: &mut TestEnvironment) -> Simulator {
    env.set_variable(KMA_KEY_VARIABLE, KEY);
    env.write_file("cities.csv", "city,nx,ny\nSeoul,60,127\nJongno,60,127\nBusan,98,76\n");
    Simulator::start(Behaviour::default()).await.unwrap()
}

async fn run_forecast(env: &TestEnvironment, simulator: &Simulator, issue: &str) {
    let (api, issue) = (format!("api={}", simulator.kma_url()), format!("issue={issue}"));
    env.run_job(&["--param", &api, "--param", &issue, "--again"]).await.assert_exit_code(0);
}

async fn the_normalized_forecast_keeps_each_issue_once(mut env: TestEnvironment) {
    let simulator = start_simulator(&mut env).await;
    env.write_job(include_str!("../../jobs/forecast-normalized.toml"));
    for issue in [ISSUE, "202610010800", ISSUE] {
        run_forecast(&env, &simulator, issue).await;
    }
    assert_eq!([env.count_rows("locations").await, env.count_rows("issues").await], [3, 6]);

    env.write_job(JOB);
    run_forecast(&env, &simulator, ISSUE).await;
    if env.database_kind != DatabaseKind::Mysql {
        assert_forecast_rows(&env, 2, ISSUE).await;
    }
    let select =
        "SELECT city || nx || ' ' || forecast_at || ' ' || temperature_c || ' ' || humidity_pct";
    env.assert_same_rows(
        &format!(
            "{select} FROM forecasts JOIN issues ON issues.id = issue_id JOIN locations ON locations.id = location_id
             WHERE issued_at = (SELECT min(issued_at) FROM issues)"
        ),
        &format!("{select} FROM forecast JOIN locations USING (nx, ny)"),
    )
    .await;
}

async fn a_forecast_keeps_the_input_fields_that_its_table_has(mut env: TestEnvironment) {
    let simulator = start_simulator(&mut env).await;
    env.write_job(&JOB.replace("columns = { nx = \"nx\", ny = \"ny\" }", ""));
    run_forecast(&env, &simulator, ISSUE).await;
    assert_eq!(env.fetch_texts("SELECT DISTINCT city FROM forecast").await, ["Busan", "Jongno"]);

    env.execute_sql("DELETE FROM forecast; ALTER TABLE forecast DROP COLUMN city").await;
    run_forecast(&env, &simulator, ISSUE).await;
    assert_forecast_rows(&env, 2, ISSUE).await;
}

async fn the_settlement_has_details_and_rejects(env: TestEnvironment) {
    env.execute_sql(
        "CREATE TABLE payments (id BIGINT PRIMARY KEY, merchant_id BIGINT, amount NUMERIC(12,2), status VARCHAR(8));
         CREATE TABLE merchants (id BIGINT PRIMARY KEY, fee_rate NUMERIC(5,4)); INSERT INTO merchants VALUES (0, 0.01)",
    )
    .await;
    insert_rows(&env, "payments", 60, "n, n % 2, (n - 1) * 200, 'pending'").await;
    env.write_job(include_str!("../../jobs/settlement-details.toml"));
    env.run_job(&["--param", "day=2026-03-01"])
        .await
        .assert_exit_code(3)
        .assert_item_counts([59, 0, 1]);
    let rejects = env.fetch_texts("SELECT item || ' ' || cause FROM rejected_payments").await;
    assert_eq!(rejects, ["1 the amount is not positive"]);

    env.execute_sql("UPDATE payments SET amount = 400 WHERE id = 1").await;
    env.run_job(&["--param", "day=2026-03-01"]).await.assert_exit_code(0);
    assert_eq!(
        env.count_rows("rejected_payments").await
            + env.count_rows("payments WHERE status = 'pending'").await,
        0
    );
    let fee = "CAST(amount * CASE merchant_id WHEN 0 THEN 10 ELSE 25 END / 1000 AS BIGINT)";
    env.assert_same_rows(
        "SELECT payment_id || ' ' || merchant_id || ' ' || CAST(details.fee AS BIGINT)
         FROM settlement_details details JOIN merchant_settlements ON id = settlement_id",
        &format!("SELECT id || ' ' || merchant_id || ' ' || {fee} FROM payments"),
    )
    .await;
    env.assert_same_rows(
        "SELECT merchant_id || ' ' || payments || ' ' || CAST(fee AS BIGINT) FROM merchant_settlements",
        &format!("SELECT merchant_id || ' ' || count(*) || ' ' || sum({fee}) FROM payments GROUP BY merchant_id"),
    )
    .await;
}
