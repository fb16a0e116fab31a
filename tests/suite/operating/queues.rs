//! The queues, messages and connections that RabbitMQ shows during and after a run.

use chunkline_tests::Server;
use lapin::options::BasicGetOptions;
use lapin::types::AMQPValue;
use nix::sys::signal::Signal;

use super::*;

#[tokio::test]
async fn a_message_names_its_run_step_and_chunk() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    prepare_chunked_copy(&env, 1).await;
    let _producer = env.start_run(&[]);
    wait_for_queue_depth(&env, 1).await;
    let (_connection, channel) = env.open_channel().await;
    let queued_message =
        channel.basic_get(env.queue_name().into(), BasicGetOptions::default()).await.unwrap();
    let (properties, run_id) =
        (queued_message.unwrap().delivery.properties, get_only_run_id(&env).await);

    assert_eq!(properties.message_id().as_ref().unwrap().as_str(), format!("{run_id}/copy/1"));
    let headers = properties.headers().as_ref().unwrap().inner();
    assert_eq!(headers["run"], AMQPValue::LongString(run_id.into()));
    assert_eq!(headers["step"], AMQPValue::LongString("copy".into()));
    assert_eq!(headers["chunk"], AMQPValue::LongLongInt(1));
    assert!(!headers.contains_key("traceparent"));
}

#[tokio::test]
async fn broker_resources_are_named_and_a_finished_run_deletes_its_notification_queue() {
    const LIST_QUEUES_EXPRESSION: &str =
        "lists:sort([element(4, Name) || Name <- rabbit_amqqueue:list_names()])";
    const LIST_CONSUMERS_EXPRESSION: &str = r#"[proplists:get_value(consumer_tag, Consumer) || Consumer <- rabbit_amqqueue:consumers_all(<<"/">>)]"#;
    const LIST_CONNECTIONS_EXPRESSION: &str = r#"[rabbit_misc:table_lookup(Properties, <<"connection_name">>) || [{_, Properties}] <- rabbit_networking:connection_info_all([client_properties])]"#;
    let rabbit = Server::start_rabbitmq(1).await;
    let env = TestEnvironment::with_servers(None, Some(&rabbit)).await;
    prepare_chunked_copy(&env, 3).await;
    block_inserts_above(&env, 0).await;
    let (_consumers, producer) = (env.start_consumers(1).await, env.start_run(&[]));
    wait_for_blocked_statement(&env).await;

    let notification_queue = format!("chunkline-acknowledgements.{}", get_only_run_id(&env).await);
    for (expression, expected_names) in [
        (
            LIST_QUEUES_EXPRESSION,
            &[&*env.queue_name(), "chunkline-dead-letters", &notification_queue][..],
        ),
        (LIST_CONSUMERS_EXPRESSION, &["chunkline-consumer ", "chunkline ", "@"]),
        (
            LIST_CONNECTIONS_EXPRESSION,
            &["chunkline-consumer ", "chunkline ", "(consuming)", "(publishing)"],
        ),
    ] {
        let listing = rabbit.evaluate_erlang(expression).await;
        assert!(expected_names.iter().all(|name| listing.contains(name)), "{listing}");
    }

    release_barrier(&env).await;
    producer.wait_for_exit().await.assert_exit_code(0);
    let is_cleaned_up =
        async || rabbit.evaluate_erlang(LIST_QUEUES_EXPRESSION).await.matches("<<").count() == 2;
    wait_until("only the job's queue and the dead letters are left", is_cleaned_up).await;
    assert!(!rabbit.evaluate_erlang(LIST_QUEUES_EXPRESSION).await.contains(&notification_queue));
}

#[tokio::test]
async fn a_run_that_ends_early_leaves_no_message_even_with_no_consumer() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    prepare_chunked_copy(&env, 20).await;
    let mut producer = env.start_run(&[]);
    wait_for_queue_depth(&env, 20).await;
    producer.send_signal(Signal::SIGTERM);
    let run_id = producer.wait_for_exit().await.assert_exit_code(4).run_id();
    wait_for_queue_depth(&env, 0).await;

    for command in ["pause", "cancel"] {
        let producer = env.start_run(&[]);
        wait_for_queue_depth(&env, 20).await;
        producer.kill();
        env.run_command(&[command, &run_id]).await.assert_exit_code(0);
        wait_for_queue_depth(&env, 0).await;
    }
}

#[tokio::test]
async fn cancelling_a_run_keeps_the_messages_of_the_jobs_other_runs() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    prepare_chunked_copy(&env, 5).await;
    let first_producer = env.start_run(&["--run-key", "first"]);
    wait_for_queue_depth(&env, 5).await;
    let run_id = get_only_run_id(&env).await;
    // The second producer is killed, so nothing would republish its messages if they were purged.
    let second_producer = env.start_run(&["--run-key", "second"]);
    wait_for_queue_depth(&env, 10).await;
    second_producer.kill();
    env.run_command(&["cancel", &run_id]).await.assert_exit_code(0);
    first_producer.wait_for_exit().await.assert_exit_code(1);
    wait_for_queue_depth(&env, 10).await;
}

#[tokio::test]
async fn a_consumer_warns_once_of_a_deleted_queue_and_stops_trying_when_the_run_ends() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    prepare_chunked_copy(&env, 2).await;
    let producer = env.start_run(&[]);
    wait_for_queue_depth(&env, 2).await;
    producer.kill();
    env.delete_queue().await;

    env.set_variable("CHUNKLINE_LOG", "debug");
    let consumer = env.start_consumers(1).await.remove(0);
    let has_retried = async || consumer.read_log().matches("still cannot subscribe").count() >= 3;
    wait_until("the consumer has retried", has_retried).await;
    env.run_command(&["cancel", &get_only_run_id(&env).await]).await.assert_exit_code(0);
    consumer.wait_for_log("no longer subscribing").await;
    assert_eq!(consumer.read_log().matches(" WARN ").count(), 1);

    let next_run_id = env.run_job(&["--run-key", "next"]).await.assert_exit_code(0).run_id();
    build_copy_oracle().check_run(&env, &next_run_id).await;
}

#[tokio::test]
async fn a_consumer_ignores_a_run_that_has_no_broker() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    prepare_chunked_copy(&env, 2).await;
    block_inserts_above(&env, 0).await;
    let embedded_producer = env.start_run(&["--broker", ""]);
    wait_for_blocked_statement(&env).await;

    // Once the consumer has served the later run below, its polls of the ledger have also seen the blocked run.
    let consumer = env.start_consumers(1).await.remove(0);
    let embedded_run_id = get_only_run_id(&env).await;
    env.write_job(&build_copy_job("").replace("\"dst\"", "\"other\""));
    let other_run_id = env.run_job(&["--run-key", "other"]).await.assert_exit_code(0).run_id();
    release_barrier(&env).await;
    embedded_producer.wait_for_exit().await.assert_exit_code(0);

    build_copy_oracle().check_run(&env, &embedded_run_id).await;
    let log = consumer.read_log();
    assert!(
        log.contains(&other_run_id) && !log.contains(&embedded_run_id) && !log.contains("WARN"),
        "{log}"
    );
}
