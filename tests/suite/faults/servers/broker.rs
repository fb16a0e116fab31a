//! RabbitMQ failures delay a run, but do not change its result.

use chunkline_tests::{
    DatabaseKind, Proxy, Server, TestEnvironment, TransportKind, scoring, wait_until,
};
use chunkline_transport::{Amqp, ChunkMetadata, Transport};
use lapin::options::QueueDeclareOptions;
use nix::sys::signal::Signal;

use super::*;

/// This log message has no stable code. One test asserts that it is present, so a rewording cannot make the test that
/// asserts its absence pass vacuously.
const SUBSCRIPTION_LOST_MESSAGE: &str = "was lost";

#[tokio::test]
async fn a_run_recovers_from_a_broker_crash_with_or_without_data_loss() {
    let rabbit = Server::start_rabbitmq(1).await;
    for is_data_deleted in [false, true] {
        let env = TestEnvironment::with_servers(None, Some(&rabbit)).await;
        let run = BlockedRun::start_with_backlog(&env).await;
        rabbit.crash(0).await;
        run.producer.wait_for_log("cannot continue the run").await;
        if is_data_deleted {
            rabbit.delete_data().await;
        }
        rabbit.restart(0).await;
        run.finish_and_check(&env).await;
    }
}

#[tokio::test]
async fn a_queue_that_a_crash_left_without_a_leader_is_replaced() {
    let rabbit = Server::start_rabbitmq(1).await;
    let env = TestEnvironment::with_servers(None, Some(&rabbit)).await;
    prepare_small_copy_job(&env).await;
    let producer = env.start_run(&[]);
    env.wait_for_row_count(1, "chunkline_chunks").await;
    rabbit.crash(0).await;
    rabbit.restart(0).await;
    let _consumers = env.start_consumers(1).await;
    producer.wait_for_exit().await.assert_exit_code(0);
    assert_copied_exactly_once(&env).await;
}

/// RabbitMQ reports a queue as empty and unused whenever its leader does not respond immediately.
#[tokio::test]
async fn a_queue_whose_leader_is_slow_keeps_its_chunks() {
    let rabbit = Server::start_rabbitmq(1).await;
    let producer = Amqp::new(&rabbit.url()).unwrap();
    producer.declare("slow").await.unwrap();
    let metadata = ChunkMetadata { job: "slow", run: "run", step: "step", chunk: 1 };
    producer.publish(&metadata, Vec::new()).await.unwrap().await.unwrap();

    assert!(rabbit.evaluate_erlang("sys:suspend('%2F_chunkline.slow')").await.contains("ok"));
    assert_eq!(producer.get_queue_stats("slow").await.unwrap().ready, 0);
    producer.declare("slow").await.unwrap();
    rabbit.evaluate_erlang("sys:resume('%2F_chunkline.slow')").await;
    wait_until("the queue holds 1 message", async || {
        producer.get_queue_stats("slow").await.unwrap().ready == 1
    })
    .await;
}

#[tokio::test]
async fn a_subscription_that_the_queue_has_dropped_is_recreated() {
    let rabbit = Server::start_rabbitmq(1).await;
    let env = TestEnvironment::with_servers(None, Some(&rabbit)).await;
    prepare_small_copy_job(&env).await;
    let consumer = env.start_consumers(1).await.remove(0);
    env.run_job(&[]).await.assert_exit_code(0);
    env.execute_sql("DELETE FROM dst").await;

    let cancel_subscriptions = format!(
        "[ra:process_command({{'%2F_{}', node()}}, rabbit_fifo:make_checkout({{proplists:get_value(consumer_tag, C), \
         proplists:get_value(channel_pid, C)}}, cancel, #{{}})) || C <- rabbit_amqqueue:consumers_all(<<$/>>)]",
        env.queue_name()
    );
    rabbit.evaluate_erlang(&cancel_subscriptions).await;
    env.run_job(&["--again"])
        .await
        .assert_exit_code(0)
        .assert_output_contains("no consumer is on the queue");
    assert_eq!(env.count_rows("dst").await, 1000);
    assert!(!consumer.read_log().contains(SUBSCRIPTION_LOST_MESSAGE), "{}", consumer.read_log());
}

#[tokio::test]
async fn a_frozen_broker_is_reported_and_work_resumes_after_sigcont() {
    let rabbit = Server::start_rabbitmq(1).await;
    let env = TestEnvironment::with_servers(None, Some(&rabbit)).await;
    let run = BlockedRun::start_with_backlog(&env).await;
    rabbit.freeze().await;
    release_barrier(&env).await;
    run.producer.wait_for_log("cannot continue the run").await;
    run.consumer.wait_for_log("cannot subscribe yet").await;
    rabbit.thaw().await;
    run.finish_and_check(&env).await;
}

#[tokio::test]
async fn under_a_memory_alarm_the_producer_warns_stays_bounded_and_handles_sigint() {
    const ALARM_MESSAGE: &str = "until its memory or disk alarm clears";
    let rabbit = Server::start_rabbitmq(1).await;
    let env = TestEnvironment::with_servers(None, Some(&rabbit)).await;
    create_copy_tables(&env, 2100).await;
    env.write_job(&build_copy_job("chunk_size = 1"));
    let _consumers = env.start_consumers(1).await;
    rabbit.set_memory_alarm(true).await;

    let mut producer = env.start_run(&[]);
    producer.wait_for_log(ALARM_MESSAGE).await;
    producer.send_signal(Signal::SIGINT);
    producer.wait_for_exit().await.assert_exit_code(4);

    let producer = env.start_run(&[]);
    producer.wait_for_log(ALARM_MESSAGE).await;
    tokio::time::sleep(LONG_OUTAGE_DURATION).await;
    assert!(env.count_rows("chunkline_chunks").await < 2100);
    rabbit.set_memory_alarm(false).await;
    producer.wait_for_exit().await.assert_exit_code(0);
    assert_copied_exactly_once(&env).await;
}

#[tokio::test]
async fn a_run_continues_without_the_leader_of_a_cluster() {
    let cluster = Server::start_rabbitmq(3).await;
    let env = TestEnvironment::with_servers(None, Some(&cluster)).await;
    cluster.declare_queue_on_first_node(&env.name).await;
    let run = BlockedRun::start_with_backlog(&env).await;
    cluster.crash(0).await;
    run.finish_and_check(&env).await;
}

#[tokio::test]
async fn an_unreachable_node_is_skipped() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    prepare_small_copy_job(&env).await;
    let reachable_url = env.get_variable(BROKER_URL).to_owned();
    let (_socket, address) = reserve_closed_port();
    let unreachable_url = format!("amqp://{address}");
    env.set_variable(BROKER_URL, &unreachable_url);
    env.run_job(&["--start-timeout", "0s"])
        .await
        .assert_exit_code(2)
        .assert_error_code("server_unavailable")
        .assert_output_contains("the broker 127.0.0.1");
    env.set_variable(BROKER_URL, &format!("{reachable_url},"));
    env.run_job(&[]).await.assert_exit_code(2).assert_error_code("broker_url_invalid");

    env.set_variable(
        BROKER_URL,
        &format!("{unreachable_url}, {unreachable_url},{reachable_url},{unreachable_url}"),
    );
    let _consumers = env.start_consumers(2).await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_copied_exactly_once(&env).await;
}

#[tokio::test]
async fn connections_to_the_broker_that_stall_are_replaced() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    let proxy = Proxy::start_for_variable(&mut env, BROKER_URL).await;
    let run = BlockedRun::start_with_backlog(&env).await;
    assert!(proxy.stall_connections());
    run.finish_and_check(&env).await;
}

#[tokio::test]
async fn a_chunk_that_exceeds_the_consumer_timeout_completes_once_and_is_not_dead_lettered() {
    let rabbit = Server::start_rabbitmq(1).await;
    rabbit.set_consumer_timeout(200).await;
    let mut env = TestEnvironment::with_servers(None, Some(&rabbit)).await;
    let simulator =
        scoring::start_simulator(&mut env, 60, scoring::build_latency_behaviour(0)).await;
    env.write_job(&scoring::build_scoring_job(
        &simulator.url(),
        r#"rate = "50/s""#,
        "chunk_size = 20",
    ));
    simulator.update_behaviour(|api| api.outage = true);
    let consumer = env.start_consumers(1).await.remove(0);
    let producer = env.start_run(&[]);
    // 25 timeouts exceed RabbitMQ's default delivery limit.
    wait_until("chunks time out", async || {
        consumer.read_log().matches(SUBSCRIPTION_LOST_MESSAGE).count() > 25
    })
    .await;
    simulator.update_behaviour(|api| api.outage = false);

    let run_id = producer.wait_for_exit().await.assert_exit_code(0).run_id();
    scoring::build_scoring_oracle().check_run(&env, &run_id).await;
    assert_eq!(simulator.counts().succeeded, 60);
    let connection = lapin::Connection::connect(&rabbit.url(), Default::default()).await.unwrap();
    let (channel, passive_options) =
        (connection.create_channel().await.unwrap(), QueueDeclareOptions::default().passive());
    let dead_letters =
        channel.queue_declare("chunkline-dead-letters".into(), passive_options, Default::default());
    assert_eq!(dead_letters.await.unwrap().message_count(), 0);
}
