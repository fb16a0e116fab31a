//! A process suspended by SIGSTOP blocks others only briefly, and corrupts nothing after SIGCONT.

use chunkline_tests::{DatabaseKind, Proxy, TestEnvironment, TransportKind, scoring};
use nix::sys::signal::Signal;

use super::*;

/// Starts a process with `start_process`, and suspends it just after it has sent `text` to the database. The proxy
/// stalls the connection until the signal is delivered.
async fn start_and_suspend_after(
    env: &TestEnvironment,
    text: &'static str,
    start_process: impl FnOnce(&str) -> Process,
) -> (Process, Proxy) {
    let proxy = Proxy::start(env.get_variable(DATABASE_URL)).await;
    proxy.stall_after(text);
    let mut process = start_process(&proxy.url);
    proxy.wait_for_trigger().await;
    process.send_signal(Signal::SIGSTOP);
    (process, proxy)
}

async fn suspend_consumer_after(env: &TestEnvironment, text: &'static str) -> (Process, Proxy) {
    let start_process = |url: &str| env.start_consumer(&["--database", url]);
    start_and_suspend_after(env, text, start_process).await
}

fn resume_process((mut process, proxy): (Process, Proxy)) -> (Process, Proxy) {
    proxy.resume_connections();
    process.send_signal(Signal::SIGCONT);
    (process, proxy)
}

/// Resumes `consumer`, and returns once it has finished its in-flight chunks and exited.
async fn resume_and_drain(consumer: (Process, Proxy)) {
    let (mut consumer, _proxy) = resume_process(consumer);
    consumer.wait_for_log("trying again").await;
    consumer.send_signal(Signal::SIGTERM);
    consumer.wait_for_exit().await.assert_exit_code(0);
}

#[tokio::test]
async fn a_consumer_that_freezes_in_the_middle_of_copy_loses_its_session_and_writes_nothing_later()
{
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    prepare_small_copy_job(&env).await;
    let producer = env.start_run(&[]);
    let suspended_process = suspend_consumer_after(&env, "FROM STDIN").await;
    let other_consumer = env.start_consumers(1).await.remove(0);
    producer.wait_for_exit().await.assert_exit_code(0);
    other_consumer.wait_for_log("ending the session of chunkline-consumer").await;
    resume_and_drain(suspended_process).await;
    assert_copied_exactly_once(&env).await;
}

#[tokio::test]
async fn a_consumer_that_freezes_with_the_lock_on_an_api_does_not_stop_the_others() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    let simulator =
        scoring::start_simulator(&mut env, 100, scoring::build_latency_behaviour(0)).await;
    env.write_job(&scoring::build_scoring_job(
        &simulator.url(),
        r#"rate = "200/s""#,
        "chunk_size = 10",
    ));
    let producer = env.start_run(&[]);
    let suspended_process = suspend_consumer_after(&env, "FROM chunkline_limits").await;
    let _other_consumers = env.start_consumers(1).await;
    let run_id = producer.wait_for_exit().await.assert_exit_code(0).run_id();
    let (mut consumer, _proxy) = resume_process(suspended_process);
    consumer.send_signal(Signal::SIGTERM);
    consumer.wait_for_exit().await.assert_exit_code(0);
    scoring::build_scoring_oracle().check_run(&env, &run_id).await;
}

#[tokio::test]
async fn a_producer_that_freezes_with_the_lock_on_its_run_is_replaced_and_follows_after_sigcont() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    prepare_small_copy_job(&env).await;
    block_inserts_above(&env, 5000).await;
    let _consumers = env.start_consumers(1).await;
    let start_process = |url: &str| env.start_run(&["--database", url]);
    let suspended_process =
        start_and_suspend_after(&env, "INTO chunkline_chunks", start_process).await;
    let second_producer = env.start_run(&[]);
    second_producer.wait_for_log("resuming run").await;
    wait_for_blocked_statement(&env).await;

    let (first_producer, _proxy) = resume_process(suspended_process);
    first_producer.wait_for_log("following run").await;
    release_barrier(&env).await;
    first_producer.wait_for_exit().await.assert_exit_code(0);
    second_producer.wait_for_exit().await.assert_exit_code(0);
    assert_copied_exactly_once(&env).await;
}

#[tokio::test]
async fn a_producer_that_is_resumed_while_still_the_leader_continues() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    let mut run = BlockedRun::start(&env).await;
    run.producer.send_signal(Signal::SIGSTOP);
    release_barrier(&env).await;
    tokio::time::sleep(LONG_OUTAGE_DURATION).await;
    run.producer.send_signal(Signal::SIGCONT);
    run.finish_and_check(&env).await;
}
