//! API responses are persisted, so calls are not repeated after crashes, signals and pauses, except those in flight.

use std::time::Duration;

use chunkline_simulator::Simulator;
use chunkline_tests::scoring::{
    assert_scored_exactly_once, build_latency_behaviour, build_scoring_job, start_simulator,
    wait_for_successful_calls,
};
use chunkline_tests::{Process, TestEnvironment, on_each, wait_until};
use nix::sys::signal::Signal;

use crate::fixtures::get_only_run_id;

on_each!([rabbit = Postgres + Rabbit, sqlite = Sqlite + Memory]:
    killing_every_process_repeats_only_the_calls_in_flight,
    sigterm_to_the_producer_repeats_no_call,
    a_paused_run_makes_no_call_and_uses_no_attempt,
);

on_each!([rabbit = Postgres + Rabbit]: consumers_that_get_sigterm_exit_cleanly_and_repeat_no_call);

const ITEM_COUNT: u64 = 90;
const MAX_IN_FLIGHT: u64 = 6;

/// Starts a run and waits until it has many saved responses and few or no committed chunks. With `attempts = 1`, an
/// item fails if an interruption uses up an attempt.
async fn start_partial_run(env: &mut TestEnvironment) -> (Simulator, Vec<Process>, Process) {
    let simulator = start_simulator(env, ITEM_COUNT, build_latency_behaviour(300)).await;
    let limits = format!("max_concurrency = {MAX_IN_FLIGHT}\nattempts = 1");
    env.write_job(&build_scoring_job(&simulator.url(), &limits, "chunk_size = 30"));
    let consumers = env.start_consumers(3).await;
    let producer = env.start_run(&[]);
    wait_for_successful_calls(&simulator, 20).await;
    // The higher latency keeps the run from finishing before the test interrupts it, even under load.
    simulator.update_behaviour(|api| api.latency = Duration::from_secs(1));
    (simulator, consumers, producer)
}

async fn killing_every_process_repeats_only_the_calls_in_flight(mut env: TestEnvironment) {
    let (simulator, consumers, producer) = start_partial_run(&mut env).await;
    consumers.into_iter().chain([producer]).for_each(Process::kill);
    simulator.update_behaviour(|api| api.latency = Duration::ZERO);
    let _consumers = env.start_consumers(3).await;
    assert_scored_exactly_once(&env, env.run_job(&[]).await.assert_output_contains("resuming run"))
        .await;
    assert!(simulator.counts().calls <= ITEM_COUNT + MAX_IN_FLIGHT, "{:?}", simulator.counts());
}

async fn sigterm_to_the_producer_repeats_no_call(mut env: TestEnvironment) {
    let (simulator, _consumers, mut producer) = start_partial_run(&mut env).await;
    producer.send_signal(Signal::SIGTERM);
    producer.wait_for_exit().await.assert_exit_code(4);
    simulator.update_behaviour(|api| api.latency = Duration::ZERO);
    assert_scored_exactly_once(&env, env.run_job(&[]).await).await;
    assert_eq!(simulator.counts().calls, ITEM_COUNT);
}

async fn consumers_that_get_sigterm_exit_cleanly_and_repeat_no_call(mut env: TestEnvironment) {
    let (simulator, mut consumers, producer) = start_partial_run(&mut env).await;
    consumers.iter_mut().for_each(|consumer| consumer.send_signal(Signal::SIGTERM));
    for consumer in consumers {
        consumer.wait_for_exit().await.assert_exit_code(0);
    }
    assert!(simulator.counts().calls < ITEM_COUNT);
    simulator.update_behaviour(|api| api.latency = Duration::ZERO);
    let _consumers = env.start_consumers(2).await;
    assert_scored_exactly_once(&env, producer.wait_for_exit().await).await;
    assert_eq!(simulator.counts().calls, ITEM_COUNT);
}

async fn a_paused_run_makes_no_call_and_uses_no_attempt(mut env: TestEnvironment) {
    let (simulator, _consumers, producer) = start_partial_run(&mut env).await;
    let run_id = get_only_run_id(&env).await;
    env.run_command(&["pause", &run_id]).await.assert_exit_code(0);
    producer.wait_for_exit().await.assert_exit_code(4);
    wait_until("every lease is released", async || env.count_rows("chunkline_leases").await == 0)
        .await;
    let call_count = simulator.counts().calls;
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert!(
        call_count < ITEM_COUNT && simulator.counts().calls == call_count,
        "{:?}",
        simulator.counts()
    );

    simulator.update_behaviour(|api| api.latency = Duration::ZERO);
    assert_scored_exactly_once(&env, env.run_command(&["resume", &run_id, "--json"]).await).await;
    assert_eq!(simulator.counts().calls, ITEM_COUNT);
}
