//! A `command` processor with `api` uses fleet-wide limits, retries and saved responses. The tests count the calls in
//! the simulator or in the command's program.

use std::collections::HashSet;
use std::time::Duration;

use chunkline_simulator::{Behaviour, KEY, Simulator};
use chunkline_tests::scoring::{
    assert_scored_exactly_once, build_latency_behaviour, build_tables_sql, start_simulator,
    wait_for_successful_calls,
};
use chunkline_tests::{TestEnvironment, on_each};

use super::budgets::get_usage;
use super::commands::{allow_scoring_command, count_calls};
use super::saved_responses::recreate_scores_table;
use crate::manual::read_repository_file;

on_each!([fleet = Postgres + Rabbit]:
    the_limits_hold_across_consumers_and_a_crash_repeats_only_the_calls_in_flight,
    an_outage_pauses_the_run_and_fails_no_item,
);

on_each!([postgres = Postgres + Rabbit, sqlite = Sqlite + Memory]:
    each_distinct_item_is_called_once_with_a_budget_the_cache_and_saved_responses,
    a_retry_a_throttle_and_a_timeout_repeat_the_item_with_its_idempotency_key,
    an_http_processor_needs_a_base_url,
);

/// Starts the simulator, and adds the example program that calls it to the command allowlist.
async fn prepare_example(
    env: &mut TestEnvironment,
    item_count: u64,
    behaviour: Behaviour,
) -> Simulator {
    let simulator = start_simulator(env, item_count, behaviour).await;
    env.allow_command("SCORE", &read_repository_file("examples/python/scores.py"));
    env.set_variable("SCORING_KEY", KEY);
    env.set_variable("SCORING_URL", &simulator.url());
    env.set_variable("CHUNKLINE_PASS_ENV", "SCORING_KEY,SCORING_URL");
    simulator
}

fn write_job(env: &TestEnvironment, api_settings: &str, step_settings: &str) {
    env.write_job(&format!(
        "[apis.scoring]
         {api_settings}
         [[steps]]
         name = 'score'
         {step_settings}
         source = {{ type = 'sql', table = 'customers' }}
         processors = [{{ type = 'command', name = 'score', api = 'scoring', processes = 2, set = {{ score = 'integer' }} }}]
         sink = {{ type = 'sql', table = 'scores' }}"
    ));
}

async fn the_limits_hold_across_consumers_and_a_crash_repeats_only_the_calls_in_flight(
    mut env: TestEnvironment,
) {
    let simulator = prepare_example(&mut env, 120, build_latency_behaviour(200)).await;
    env.write_job(&read_repository_file("examples/python/scores.toml"));
    let mut consumers = env.start_consumers(3).await;
    let producer = env.start_run(&[]);
    wait_for_successful_calls(&simulator, 30).await;
    consumers.drain(..2).for_each(|consumer| consumer.kill());
    let run = producer.wait_for_exit().await;
    let charged_call_count = get_usage(&run)[0] as u64;
    assert_scored_exactly_once(&env, run).await;
    let counts = simulator.counts();
    assert!(counts.calls <= charged_call_count.min(120 + 6), "{charged_call_count} {counts:?}");
    assert!((2..=6).contains(&counts.peak_in_flight), "{counts:?}");
    // The program's own delay before each call varies, so a window may also hold the calls that were in flight.
    assert!(simulator.get_peak_calls(Duration::from_secs(2)) <= 2 * 20 + 6);
}

async fn an_outage_pauses_the_run_and_fails_no_item(mut env: TestEnvironment) {
    let simulator =
        prepare_example(&mut env, 100, Behaviour { error_share: 1.0, ..Behaviour::default() })
            .await;
    write_job(&env, "max_wait = '1s'", "");
    let _consumers = env.start_consumers(2).await;
    env.run_job(&[])
        .await
        .assert_exit_code(4)
        .assert_error_code("api_unavailable")
        .assert_item_counts([0, 0, 0]);
    assert!(simulator.counts().calls < 50, "{:?}", simulator.counts());

    simulator.update_behaviour(|api| api.error_share = 0.0);
    write_job(&env, "", "");
    assert_scored_exactly_once(&env, env.run_job(&[]).await).await;
    assert_eq!(simulator.counts().succeeded, 100);
}

async fn each_distinct_item_is_called_once_with_a_budget_the_cache_and_saved_responses(
    mut env: TestEnvironment,
) {
    allow_scoring_command(&mut env, "");
    env.execute_sql(&build_tables_sql(20)).await;
    recreate_scores_table(&env, "BIGINT CHECK (score < 500)").await;
    let step_settings = "chunk_size = 7\nskip_limit = '100%'";
    write_job(&env, "cache_ttl = '1h'\nbudget.calls = 9", step_settings);
    let _consumers = env.start_consumers(2).await;
    env.run_job(&[]).await.assert_exit_code(4).assert_error_code("api_budget_exhausted");
    assert_eq!(count_calls(&env), 9);

    write_job(&env, "cache_ttl = '1h'", step_settings);
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([13, 0, 7]);
    recreate_scores_table(&env, "BIGINT").await;
    write_job(&env, "", step_settings);
    let resumed_run = env.run_job(&[]).await;
    assert_eq!((get_usage(&resumed_run)[0], count_calls(&env)), (20.0, 20));
    assert_scored_exactly_once(&env, resumed_run).await;
    assert_eq!(env.count_rows("chunkline_answers").await, 0);

    write_job(&env, "cache_ttl = '1h'", step_settings);
    let cached_run = env.run_job(&["--again"]).await.assert_exit_code(0);
    assert_eq!((get_usage(&cached_run), count_calls(&env)), ([0.0, 20.0, 0.0], 20));
    allow_scoring_command(&mut env, "# changed");
    let changed_program_run = env.run_job(&["--again"]).await.assert_exit_code(0);
    assert_eq!((get_usage(&changed_program_run), count_calls(&env)), ([20.0, 0.0, 20.0], 40));
}

async fn a_retry_a_throttle_and_a_timeout_repeat_the_item_with_its_idempotency_key(
    mut env: TestEnvironment,
) {
    let statement = "with open('keys', 'a') as keys: keys.write(request['idempotency_key'] + '\\n')
    if not os.path.exists(f'tried-{number}'):
        open(f'tried-{number}', 'w').close()
        if number == 1: response = dict(retry='busy')
        if number == 2: response = dict(throttle='too many calls', delay=0.2)
        if number == 3: time.sleep(600)
    if number == 5 and os.path.exists('blocked'): response = dict(throttle=True, delay='7200')";
    allow_scoring_command(&mut env, statement);
    env.execute_sql(&build_tables_sql(4)).await;
    write_job(&env, "timeout = '3s'", "");
    let _consumers = env.start_consumers(1).await;
    let run = env.run_job(&[]).await;
    assert_eq!((get_usage(&run)[0], count_calls(&env)), (7.0, 7));
    assert_scored_exactly_once(&env, run).await;
    let keys = std::fs::read_to_string(env.directory().join("keys")).unwrap();
    assert_eq!(keys.lines().collect::<HashSet<_>>().len(), 4);

    env.write_file("blocked", "");
    env.execute_sql("INSERT INTO customers VALUES (5, 'blocked')").await;
    env.run_job(&["--again"])
        .await
        .assert_exit_code(4)
        .assert_error_code("api_retry_after_too_long");
}

async fn an_http_processor_needs_a_base_url(env: TestEnvironment) {
    env.execute_sql(&build_tables_sql(1)).await;
    env.write_job(
        "apis.scoring.rate = '1/s'
         [[steps]]
         name = 'score'
         source = { type = 'sql', table = 'customers' }
         processors = [{ type = 'http', api = 'scoring' }]
         sink = { type = 'sql', table = 'scores' }",
    );
    env.run_job(&[]).await.assert_exit_code(2).assert_error_code("api_base_url_missing");
}
