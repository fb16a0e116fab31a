//! `--limit`, call and cost budgets, and the shared response cache.

use std::time::Duration;

use chunkline_simulator::{Behaviour, RequestHistory, Simulator};
use chunkline_tests::scoring::{
    assert_scored_exactly_once, build_latency_behaviour, build_scoring_job, start_simulator,
};
use chunkline_tests::{ProcessOutput, TestEnvironment, on_each, wait_until};
use serde_json::json;

use crate::fixtures::get_only_run_id;

on_each!([postgres = Postgres + Rabbit, mysql = Mysql + Rabbit, sqlite = Sqlite + Memory]:
    each_distinct_request_is_sent_once_with_a_limit_a_budget_and_the_cache,
    a_cost_budget_is_never_exceeded,
    a_call_above_its_declared_cost_fails_the_run,
    prune_deletes_only_expired_responses,
);

on_each!([postgres = Postgres + Rabbit, sqlite = Sqlite + Memory]:
    a_limit_counts_only_new_items_of_planned_chunks,
    a_limit_pauses_before_a_later_step,
    progress_counts_items_before_their_chunk_commits,
);

/// Starts the API and creates customers 1 to `item_count`, with at most `distinct_count` distinct addresses. Every
/// fiftieth address is unknown.
async fn start_geocoder(env: &TestEnvironment, item_count: u64, distinct_count: u64) -> Simulator {
    env.execute_sql(&chunkline_tests::scoring::build_tables_sql(item_count)).await;
    env
        .execute_sql(&format!(
            "UPDATE customers SET name = CASE WHEN id % 50 = 0 THEN 'unknown ' ELSE 'address ' END || (1000 + id % {distinct_count})"
        ))
        .await;
    Simulator::start(build_latency_behaviour(20)).await.unwrap()
}

fn write_geocode_job(
    env: &TestEnvironment,
    simulator: &Simulator,
    api_settings: &str,
    http_settings: &str,
) {
    env.write_job(&format!(
        r#"[params]
           budget = {{ default = 100000 }}

           [apis.geocoder]
           base_url = "{}"
           rules = [{{ when = "status = 404", action = "empty" }}]
           {api_settings}

           [[steps]]
           name = "geocode"
           chunk_size = 15
           source = {{ type = "sql", table = "customers" }}
           sink = {{ type = "sql", table = "scores" }}

           [[steps.processors]]
           type = "http"
           api = "geocoder"
           path = "/geocode"
           query = {{ address = "${{item.name}}" }}
           set = {{ score = "$.score" }}
           {http_settings}"#,
        simulator.url()
    ));
}

/// Returns `[api_calls, api_cache_hits, api_cost]` of the first step.
pub fn get_usage(run: &ProcessOutput) -> [f64; 3] {
    ["api_calls", "api_cache_hits", "api_cost"]
        .map(|name| run.json()["steps"][0][name].as_f64().unwrap())
}

async fn assert_geocoded(env: &TestEnvironment) {
    let expected = "SELECT id || ':' || CASE WHEN id % 50 = 0 THEN 0 ELSE 12 END FROM customers";
    env.assert_same_rows("SELECT id || ':' || coalesce(score, 0) FROM scores", expected).await;
}

async fn each_distinct_request_is_sent_once_with_a_limit_a_budget_and_the_cache(
    env: TestEnvironment,
) {
    let simulator = start_geocoder(&env, 600, 200).await;
    write_geocode_job(
        &env,
        &simulator,
        "cache_ttl = '1h'\nbudget = { calls = '${params.budget}' }",
        "",
    );
    let _consumers = env.start_consumers(3).await;

    let limited_run = env
        .run_job(&["--limit", "20"])
        .await
        .assert_exit_code(4)
        .assert_output_contains("--limit 20");
    assert_eq!((simulator.counts().calls, env.count_rows("scores").await), (20, 20));
    assert_eq!(get_usage(&limited_run), [20.0, 0.0, 20.0]);

    let paused_run = env
        .run_job(&["--param", "budget=100"])
        .await
        .assert_exit_code(4)
        .assert_output_contains("`budget.calls`");
    assert_eq!((simulator.counts().calls, paused_run.run_id()), (100, limited_run.run_id()));

    let completed_run = env.run_job(&[]).await.assert_exit_code(0);
    assert_geocoded(&env).await;
    assert_eq!((simulator.counts().calls, simulator.counts().repeats_of_accepted), (200, 0));
    assert_eq!(get_usage(&completed_run), [200.0, 400.0, 200.0]);

    env.execute_sql("DELETE FROM scores").await;
    let repeated_run = env.run_job(&["--again", "--param", "budget=0"]).await.assert_exit_code(0);
    assert_geocoded(&env).await;
    assert_eq!((simulator.counts().calls, get_usage(&repeated_run)), (200, [0.0, 600.0, 0.0]));
    assert_eq!(env.count_rows("chunkline_answers").await, 0);
}

async fn a_cost_budget_is_never_exceeded(env: TestEnvironment) {
    let simulator = start_geocoder(&env, 49, 200).await;
    let budget = "budget = { cost = '${params.budget}' }";
    write_geocode_job(&env, &simulator, budget, "usage = '$.usage'");
    env.run_job(&[]).await.assert_exit_code(2).assert_error_code("http_cost_missing");

    // Each call reserves 20 and costs 12. The 24th reservation brings the total to 23 * 12 + 20 = 296, and a 25th would
    // bring it to 308.
    write_geocode_job(&env, &simulator, budget, "usage = '$.usage'\ncost = '20'");
    let _consumers = env.start_consumers(3).await;
    let paused_run = env
        .run_job(&["--param", "budget=300"])
        .await
        .assert_exit_code(4)
        .assert_output_contains("`budget.cost` of 300");
    assert_eq!((simulator.counts().calls, get_usage(&paused_run)), (24, [24.0, 0.0, 288.0]));

    let completed_run = env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!((simulator.counts().calls, get_usage(&completed_run)), (49, [49.0, 0.0, 588.0]));
    assert_geocoded(&env).await;
    env.run_command(&["status", &completed_run.run_id()])
        .await
        .assert_output_contains("49 API calls, cost 588");
}

/// Returns the total cost that the geocoder has charged: the length of the address of each successful call.
fn sum_server_cost(simulator: &Simulator) -> u64 {
    let get_cost = |(request, history): (String, RequestHistory)| {
        let (_, address) = request.split_once("address=").unwrap();
        history.succeeded * address.len() as u64
    };
    simulator.requests().into_iter().map(get_cost).sum()
}

async fn a_call_above_its_declared_cost_fails_the_run(env: TestEnvironment) {
    let simulator = start_geocoder(&env, 120, 200).await;
    // Addresses of 10, 20 and 30 characters.
    env
        .execute_sql(&format!(
            "UPDATE customers SET name = CASE id % 3 WHEN 0 THEN '{0}' WHEN 1 THEN '{0}{1}' ELSE '{0}{1}{1}' END || (1000 + id)",
            "a".repeat(6), "b".repeat(10)
        ))
        .await;
    let write_job = |cost: &str| {
        let http_settings = format!("usage = '$.usage'\ncost = '{cost}'");
        write_geocode_job(&env, &simulator, "budget.cost = '${params.budget}'", &http_settings);
    };
    let _consumers = env.start_consumers(3).await;

    write_job("length(name) / 100.0");
    for expected_call_count in [1, 2] {
        env.run_job(&[]).await.assert_exit_code(1).assert_error_code("api_cost_above_maximum");
        assert_eq!(simulator.counts().calls, expected_call_count);
    }

    // With a correct `cost`, the run uses the whole budget.
    write_job("length(name)");
    for max_cost in [100, 100, 1500] {
        let run = env.run_job(&["--param", &format!("budget={max_cost}")]).await;
        let run = run.assert_exit_code(4).assert_error_code("api_budget_exhausted");
        // A consumer that has not seen the pause yet may still send a cheaper call that fits the budget.
        wait_until("the recorded cost equals the server's", async || {
            let status = env.run_command(&["status", &run.run_id(), "--json"]).await;
            get_usage(&status)[2] == sum_server_cost(&simulator) as f64
        })
        .await;
        let server_cost = sum_server_cost(&simulator);
        assert!((max_cost - 29..=max_cost).contains(&server_cost), "{server_cost} of {max_cost}");
    }
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!((sum_server_cost(&simulator), env.count_rows("scores").await), (2400, 120));
}

async fn prune_deletes_only_expired_responses(env: TestEnvironment) {
    let simulator = start_geocoder(&env, 10, 10).await;
    write_geocode_job(&env, &simulator, "cache_ttl = '1h'", "");
    let _consumers = env.start_consumers(1).await;
    env.run_job(&[]).await.assert_exit_code(0);
    let first_keys_query =
        "SELECT request FROM (SELECT request FROM chunkline_cache LIMIT 3) first_rows";
    env.execute_sql(&format!(
        "UPDATE chunkline_cache SET expires_at = 1 WHERE request IN ({first_keys_query})"
    ))
    .await;
    env.run_command(&["prune", "--older-than", "0s"])
        .await
        .assert_exit_code(0)
        .assert_output_contains("and 3 expired responses");
    assert_eq!(get_usage(&env.run_job(&["--again"]).await.assert_exit_code(0)), [3.0, 7.0, 3.0]);

    // A job with a shorter `cache_ttl` does not use the older responses that another job cached.
    write_geocode_job(&env, &simulator, "cache_ttl = '1ms'", "");
    assert_eq!(get_usage(&env.run_job(&["--again"]).await.assert_exit_code(0)), [10.0, 0.0, 10.0]);
}

async fn a_limit_counts_only_new_items_of_planned_chunks(mut env: TestEnvironment) {
    let simulator = start_simulator(&mut env, 100, Behaviour::default()).await;
    let write_job = |budget: u32| {
        env.write_job(&build_scoring_job(
            &simulator.url(),
            &format!("budget.calls = {budget}"),
            "chunk_size = 8",
        ))
    };
    let _consumers = env.start_consumers(2).await;
    write_job(0);
    env.run_job(&[]).await.assert_exit_code(4);
    write_job(100);
    for (limit, expected) in [("5", 5), ("3", 8), ("30", 38)] {
        env.run_job(&["--limit", limit]).await.assert_exit_code(4);
        assert_eq!(
            (simulator.counts().calls, env.count_rows("scores").await),
            (expected, expected as i64)
        );
    }
    assert_scored_exactly_once(&env, env.run_job(&["--limit", "1000"]).await).await;
    assert_eq!(simulator.counts().calls, 100);
}

async fn a_limit_pauses_before_a_later_step(mut env: TestEnvironment) {
    let simulator = start_simulator(&mut env, 5, Behaviour::default()).await;
    env.write_job(
        &(build_scoring_job(&simulator.url(), "", "")
            + "[[steps]]\nname = 'clear'\nsql = 'DELETE FROM customers'"),
    );
    let _consumers = env.start_consumers(1).await;
    env.run_job(&["--limit", "20"]).await.assert_exit_code(4);
    assert_eq!((env.count_rows("scores").await, env.count_rows("customers").await), (5, 5));
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!((env.count_rows("customers").await, simulator.counts().calls), (0, 5));
}

async fn progress_counts_items_before_their_chunk_commits(mut env: TestEnvironment) {
    let simulator = start_simulator(&mut env, 400, build_latency_behaviour(200)).await;
    env.write_job(&build_scoring_job(&simulator.url(), "max_concurrency = 1", "chunk_size = 400"));
    let _consumers = env.start_consumers(1).await;
    let producer = env.start_run(&[]);
    env.wait_for_row_count(1, "chunkline_progress").await;
    let run_id = get_only_run_id(&env).await;
    wait_until("the status counts items of the incomplete chunk", async || {
        let step = env.run_command(&["status", &run_id, "--json"]).await.json()["steps"][0].take();
        assert_eq!(step["items_read"], json!(0));
        step["items_processed"].as_u64() > Some(0) && step["seconds_left"].is_u64()
    })
    .await;
    producer.wait_for_log("s left").await;
    simulator.update_behaviour(|api| api.latency = Duration::ZERO);
    assert_scored_exactly_once(&env, producer.wait_for_exit().await).await;
}
