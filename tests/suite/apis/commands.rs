//! A command does not run twice for an item. The test program counts its own calls.

use chunkline_tests::scoring::{assert_scored_exactly_once, build_tables_sql};
use chunkline_tests::{TestEnvironment, on_each, wait_until};
use nix::sys::signal::Signal;

use super::saved_responses::recreate_scores_table;

on_each!([postgres = Postgres + Rabbit, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    items_that_the_sink_rejects_do_not_run_the_command_again,
);

on_each!([postgres = Postgres + Rabbit, sqlite = Sqlite + Memory]:
    a_corrected_program_replaces_its_saved_responses,
    a_paused_command_finishes_its_items_and_repeats_none,
    skip_limit_stops_a_command_within_its_chunk,
);

pub const COMMAND_PROCESSOR: &str =
    "{ type = 'command', name = 'score', set = { score = 'integer' } }";

/// Adds the command `score` to the allowlist. It appends one byte to the file `calls` per item. The Python `statement`
/// may change the `response` for the item whose id is `number`.
pub fn allow_scoring_command(env: &mut TestEnvironment, statement: &str) {
    let script = format!(
        "import json, os, sys, time
for line in sys.stdin:
    request = json.loads(line)
    number = request['item']['id']
    with open('calls', 'a') as calls: calls.write('.')
    response = dict(rows=[dict(score=number * 37 % 1000)])
    {statement}
    print(json.dumps(dict(response, id=request['id'])))"
    );
    env.allow_command("SCORE", &script);
}

pub fn count_calls(env: &TestEnvironment) -> u64 {
    std::fs::metadata(env.directory().join("calls")).map_or(0, |metadata| metadata.len())
}

async fn prepare_job(env: &TestEnvironment, item_count: u64, skip_limit: &str) {
    env.execute_sql(&build_tables_sql(item_count)).await;
    write_job(env, COMMAND_PROCESSOR, skip_limit);
}

fn write_job(env: &TestEnvironment, processor: &str, skip_limit: &str) {
    env.write_job(&format!(
        "[[steps]]
         name = 'score'
         skip_limit = {skip_limit}
         source = {{ type = 'sql', table = 'customers' }}
         processors = [{processor}]
         sink = {{ type = 'sql', table = 'scores' }}"
    ));
}

async fn items_that_the_sink_rejects_do_not_run_the_command_again(mut env: TestEnvironment) {
    allow_scoring_command(&mut env, "");
    prepare_job(&env, 20, "'100%'").await;
    recreate_scores_table(&env, "BIGINT CHECK (score < 500)").await;
    let _consumers = env.start_consumers(1).await;
    for _ in 0..4 {
        env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([13, 0, 7]);
    }

    recreate_scores_table(&env, "BIGINT").await;
    env.execute_sql("UPDATE customers SET name = 'corrected' WHERE id = 20").await;
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([20, 0, 0]);
    assert_eq!(env.count_rows("scores WHERE score = id * 37").await, 20);
    assert_eq!(count_calls(&env), 21, "only the corrected item is a new request");
}

async fn a_corrected_program_replaces_its_saved_responses(mut env: TestEnvironment) {
    // Each of the three items has a wrong score for a different reason: the script, its imported module, or a data
    // file.
    let build_statement = |is_script_faulty: &str| {
        format!(
            "import rules
    if [{is_script_faulty}, rules.is_faulty, os.path.exists('fault')][number - 1]: response = dict(rows=[dict(score=-1)])"
        )
    };
    allow_scoring_command(&mut env, &build_statement("True"));
    env.write_file("rules.py", "is_faulty = True");
    let fault_file = env.write_file("fault", "");
    prepare_job(&env, 3, "'100%'").await;
    recreate_scores_table(&env, "BIGINT CHECK (score > 0)").await;
    let _consumers = env.start_consumers(1).await;
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([0, 0, 3]);

    allow_scoring_command(&mut env, &build_statement("False"));
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([1, 0, 2]);
    env.write_file("rules.py", "is_faulty = False");
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([2, 0, 1]);
    assert_eq!(count_calls(&env), 3 + 3 + 2);

    std::fs::remove_file(fault_file).unwrap();
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([2, 0, 1]);
    write_job(&env, &COMMAND_PROCESSOR.replace("set =", "version = '2', set ="), "0");
    assert_scored_exactly_once(&env, env.run_job(&[]).await).await;
    assert_eq!(count_calls(&env), 3 + 3 + 2 + 1);
}

async fn a_paused_command_finishes_its_items_and_repeats_none(mut env: TestEnvironment) {
    allow_scoring_command(&mut env, "if not os.path.exists('fast'): time.sleep(0.2)");
    prepare_job(&env, 150, "0").await;
    let _consumers = env.start_consumers(1).await;
    let mut producer = env.start_run(&[]);
    wait_until("the program has started its third item", async || count_calls(&env) >= 3).await;
    producer.send_signal(Signal::SIGTERM);
    producer.wait_for_exit().await.assert_exit_code(4);
    wait_until("the chunk is released", async || env.count_rows("chunkline_leases").await == 0)
        .await;
    assert!(count_calls(&env) < 150);

    env.write_file("fast", "");
    assert_scored_exactly_once(&env, env.run_job(&[]).await).await;
    assert_eq!((count_calls(&env), env.count_rows("chunkline_answers").await), (150, 0));
}

async fn skip_limit_stops_a_command_within_its_chunk(mut env: TestEnvironment) {
    let statement = "if number > 1 and os.path.exists('fault'): response = dict(error='no credit')";
    allow_scoring_command(&mut env, statement);
    let fault_file = env.write_file("fault", "");
    prepare_job(&env, 200, "0").await;
    let _consumers = env.start_consumers(1).await;
    env.run_job(&[]).await.assert_exit_code(1).assert_output_contains("skip_limit is 0");
    assert_eq!(count_calls(&env), 2);

    std::fs::remove_file(fault_file).unwrap();
    assert_scored_exactly_once(&env, env.run_job(&[]).await).await;
    assert_eq!(count_calls(&env), 201);
}
