//! A job that requests each customer's score from the simulator's JSON API.

use std::time::Duration;

use chunkline_simulator::{Behaviour, KEY, Simulator};

use crate::{Oracle, ProcessOutput, TestEnvironment, wait_until};

pub const SECRET_VARIABLE: &str = "CHUNKLINE_SECRET_SCORING_KEY";

/// Starts the simulator, sets its key in `env`, and creates the tables of [`build_tables_sql`].
pub async fn start_simulator(
    env: &mut TestEnvironment,
    customer_count: u64,
    behaviour: Behaviour,
) -> Simulator {
    env.set_variable(SECRET_VARIABLE, KEY);
    env.execute_sql(&build_tables_sql(customer_count)).await;
    Simulator::start(behaviour).await.unwrap()
}

/// Returns SQL that fills `customers` with ids from 1. `scores` has no unique key, so that duplicates are detectable.
pub fn build_tables_sql(customer_count: u64) -> String {
    format!(
        "CREATE TABLE customers (id BIGINT PRIMARY KEY, name TEXT);
         CREATE TABLE scores (id BIGINT, name TEXT, score BIGINT);
         INSERT INTO customers
         WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {customer_count})
         SELECT n, 'Zoë & 김 #' || n || '?a=b+c%20' FROM numbers"
    )
}

/// Returns the job's TOML. `limits` is added to `[apis.scoring]`, and `settings` to `[[steps]]`. The sink's `name` is
/// the value that the API echoes. The processor's table is last, so appended lines configure the processor.
pub fn build_scoring_job(url: &str, limits: &str, settings: &str) -> String {
    format!(
        r#"[apis.scoring]
           base_url = "{url}"
           {limits}

           [[steps]]
           name = "score"
           source = {{ type = "sql", query = "SELECT id, name FROM customers", key = "id" }}
           sink = {{ type = "sql", table = "scores" }}
           {settings}

           [[steps.processors]]
           type = "http"
           api = "scoring"
           path = "/score/${{item.id}}"
           query = {{ name = "${{item.name}}" }}
           headers = {{ Authorization = "Bearer ${{secrets.scoring_key}}" }}
           set = {{ name = "$.name", score = "$.score" }}
        "#
    )
}

pub fn build_scoring_oracle() -> Oracle {
    build_oracle_for_sink("scores")
}

pub fn build_oracle_for_sink(sink: &str) -> Oracle {
    Oracle::new(
        &format!("SELECT id || name || score AS line FROM {sink}"),
        "SELECT id || '' AS item, id || name || (id * 37 % 1000) AS line FROM customers",
    )
}

/// Asserts that the run ended with no failed item, and with each customer's score written once.
pub async fn assert_scored_exactly_once(env: &TestEnvironment, run: ProcessOutput) {
    build_scoring_oracle().check_run(env, &run.assert_exit_code(0).run_id()).await;
}

/// Returns the default behaviour with a latency of `milliseconds`.
pub fn build_latency_behaviour(milliseconds: u64) -> Behaviour {
    Behaviour { latency: Duration::from_millis(milliseconds), ..Behaviour::default() }
}

pub async fn wait_for_successful_calls(simulator: &Simulator, call_count: u64) {
    wait_until("enough API calls have succeeded", async || {
        simulator.counts().succeeded >= call_count
    })
    .await;
}
