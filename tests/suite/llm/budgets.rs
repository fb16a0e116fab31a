//! A run's API cost, as measured by the simulator, and the cost estimate that `check` prints.

use std::time::Duration;

use chunkline_simulator::{Behaviour, Simulator, TokenCounts};
use chunkline_tests::scoring::build_latency_behaviour;
use chunkline_tests::tickets::{
    LABEL_OUTPUT, assert_labelled, build_labelling_job, start_llm_simulator,
};
use chunkline_tests::{ProcessOutput, TestEnvironment, on_each, wait_until};

on_each!([postgres = Postgres + Rabbit, sqlite = Sqlite + Memory]:
    a_run_spends_most_of_its_budget_and_continues_with_a_larger_one,
);

on_each!([postgres = Postgres + Rabbit]: a_budget_is_enforced_and_mostly_spent_across_a_crash);

on_each!([sqlite = Sqlite + Memory]:
    a_timeout_keeps_its_reservation,
    check_estimates_a_maximum_cost_and_requires_a_price,
);

const BUDGET_SETTINGS: &str = "cache_ttl = '30d'\nbudget = { cost = '${params.budget}' }";

/// The default budget of 5 covers about 400 tickets, so it is exhausted before this many are processed.
const TICKET_COUNT: u64 = 480;

fn write_priced_job(env: &TestEnvironment, simulator: &Simulator, api_settings: &str) {
    let llm_settings = format!("{LABEL_OUTPUT}\nprice = {{ input = 100, output = 400 }}");
    env.write_job(&build_labelling_job(simulator, "openai", api_settings, &llm_settings));
}

fn get_server_cost(simulator: &Simulator) -> f64 {
    let TokenCounts { input, output } = simulator.counts().tokens;
    (input * 100 + output * 400) as f64 / 1e6
}

fn get_recorded_cost(run_output: &ProcessOutput) -> f64 {
    run_output.json()["steps"][0]["api_cost"].as_f64().unwrap()
}

fn assert_paused_near_budget(run_output: ProcessOutput, simulator: &Simulator) {
    run_output.assert_exit_code(4).assert_error_code("api_budget_exhausted");
    let server_cost = get_server_cost(simulator);
    assert!((4.5..=5.0).contains(&server_cost), "{server_cost}");
}

async fn a_run_spends_most_of_its_budget_and_continues_with_a_larger_one(mut env: TestEnvironment) {
    let simulator = start_llm_simulator(&mut env, TICKET_COUNT, build_latency_behaviour(5)).await;
    write_priced_job(&env, &simulator, BUDGET_SETTINGS);
    let _consumers = env.start_consumers(3).await;
    assert_paused_near_budget(env.run_job(&[]).await, &simulator);

    let run_output = env.run_job(&["--param", "budget=50"]).await.assert_exit_code(0);
    assert_labelled(&env, "true").await;
    assert_eq!(
        (simulator.counts().calls, simulator.counts().repeats_of_accepted),
        (TICKET_COUNT, 0)
    );
    assert!((get_recorded_cost(&run_output) - get_server_cost(&simulator)).abs() < 1e-6);
}

async fn a_budget_is_enforced_and_mostly_spent_across_a_crash(mut env: TestEnvironment) {
    let simulator = start_llm_simulator(&mut env, TICKET_COUNT, build_latency_behaviour(20)).await;
    write_priced_job(&env, &simulator, &format!("{BUDGET_SETTINGS}\ntimeout = '1h'"));
    let consumers = env.start_consumers(3).await;
    let producer = env.start_run(&[]);
    wait_until("the run is under way", async || simulator.counts().calls >= 50).await;
    simulator.update_behaviour(|behaviour| behaviour.latency = Duration::from_secs(3600));
    // 5% of the budget covers the reservations of four calls.
    wait_until("four calls are in flight", async || simulator.counts().in_flight == 4).await;
    consumers.into_iter().for_each(|consumer| consumer.kill());
    simulator.update_behaviour(|behaviour| behaviour.latency = Duration::from_millis(5));
    let _consumers = env.start_consumers(3).await;
    assert_paused_near_budget(producer.wait_for_exit().await, &simulator);

    let run_output = env.run_job(&["--param", "budget=50"]).await.assert_exit_code(0);
    assert_labelled(&env, "true").await;
    let repeated_count = simulator.counts().repeats_of_accepted;
    assert!((1..=4).contains(&repeated_count), "{repeated_count}");
    assert!(get_recorded_cost(&run_output) > get_server_cost(&simulator));
}

async fn a_timeout_keeps_its_reservation(mut env: TestEnvironment) {
    let simulator = start_llm_simulator(&mut env, 5, build_latency_behaviour(3_600_000)).await;
    write_priced_job(&env, &simulator, &format!("{BUDGET_SETTINGS}\ntimeout = '500ms'"));
    // The budget covers two reservations, and the actual cost of ten calls.
    let run_output = env.run_job(&["--param", "budget=0.13"]).await;
    let run_output = run_output.assert_exit_code(4).assert_error_code("api_budget_exhausted");
    assert!(simulator.counts().calls <= 2 && get_recorded_cost(&run_output) > 0.1);
}

async fn check_estimates_a_maximum_cost_and_requires_a_price(mut env: TestEnvironment) {
    let simulator = start_llm_simulator(&mut env, 30, Behaviour::default()).await;
    env.write_job(&build_labelling_job(&simulator, "openai", BUDGET_SETTINGS, LABEL_OUTPUT));
    env.run_job(&[]).await.assert_exit_code(2).assert_error_code("llm_price_missing");

    write_priced_job(&env, &simulator, BUDGET_SETTINGS);
    let output = env.run_command(&["check", "job.toml"]).await.assert_exit_code(0);
    let (_, estimate_text) = output.stdout.split_once("costs at most ").unwrap();
    let max_cost = estimate_text.split_once(',').unwrap().0;
    assert_eq!(simulator.counts().calls, 0);

    // Each call reserves one input token per byte of its prompt, the overhead tokens, and `max_output_tokens`.
    let sql = "SELECT sum(length(body)) FROM tickets";
    let body_bytes = env.fetch_rows::<(i64,)>(sql).await.unwrap()[0].0 as f64;
    let min_estimate = (body_bytes + 30.0 * 64.0) * 1e-4 + 30.0 * 50.0 * 4e-4;
    assert!((min_estimate..min_estimate * 2.0).contains(&max_cost.parse().unwrap()), "{max_cost}");
    env.run_job(&["--param", &format!("budget={max_cost}")]).await.assert_exit_code(0);
}
