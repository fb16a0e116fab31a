//! A failed or stopped run reports its status, and completes once the cause is fixed.

use std::time::Duration;

use chunkline_tests::{DatabaseKind, Oracle, TestEnvironment, TransportKind, on_each};
use lapin::options::QueuePurgeOptions;
use nix::sys::signal::Signal;

use crate::fixtures::*;

on_each!([rabbit = Postgres + Rabbit, memory = Postgres + Memory]:
    a_chunk_that_was_rolled_back_is_written_on_resume,
    a_failure_of_the_very_last_item_fails_the_run_before_the_next_step,
    sigterm_during_a_long_call_stops_each_process_after_the_drain_timeout,
);

async fn create_rejecting_trigger(env: &TestEnvironment, condition: &str, error_condition: &str) {
    env
        .execute_sql(&format!(
            "CREATE FUNCTION reject() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE {error_condition}; END';
             CREATE TRIGGER reject BEFORE INSERT ON dst FOR EACH ROW WHEN ({condition}) EXECUTE FUNCTION reject()"
        ))
        .await;
}

async fn drop_trigger_and_resume(env: &TestEnvironment) {
    env.execute_sql("DROP TRIGGER reject ON dst").await;
    env.run_job(&[]).await.assert_exit_code(0);
}

async fn a_chunk_that_was_rolled_back_is_written_on_resume(env: TestEnvironment) {
    create_copy_tables(&env, 1000).await;
    create_rejecting_trigger(&env, "NEW.id BETWEEN 4010 AND 5000", "insufficient_privilege").await;
    env.write_job(&build_copy_job("chunk_size = 100"));
    let _consumers = env.start_consumers(1).await;
    assert_eq!(env.run_job(&[]).await.assert_exit_code(1).json()["status"], "failed");
    if env.transport_kind == TransportKind::Rabbit {
        let (_connection, channel) = env.open_channel().await;
        channel.queue_purge(env.queue_name().into(), QueuePurgeOptions::default()).await.unwrap();
    }
    drop_trigger_and_resume(&env).await;
    assert_copied_exactly_once(&env).await;
}

async fn a_failure_of_the_very_last_item_fails_the_run_before_the_next_step(env: TestEnvironment) {
    create_copy_tables(&env, 2).await;
    create_rejecting_trigger(&env, "NEW.id = 20", "check_violation").await;
    let next_step = "[[steps]]\nname = 'next'\nsql = 'CREATE TABLE seen AS TABLE dst'";
    env.write_job(&build_copy_job(&format!("chunk_size = 1\n{next_step}")));
    let _consumers = env.start_consumers(1).await;
    assert_eq!(
        env.run_job(&[]).await.assert_exit_code(1).assert_output_contains("id 20").json()["status"],
        "failed"
    );
    assert_eq!(env.count_rows("seen").await, 0);

    drop_trigger_and_resume(&env).await;
    assert_copied(&env, "true").await;
    assert_eq!(env.count_rows("seen").await, 2);
}

/// The calls take longer than `WAIT_TIMEOUT`, so a process that waited for them would fail this test.
async fn sigterm_during_a_long_call_stops_each_process_after_the_drain_timeout(
    mut env: TestEnvironment,
) {
    create_copy_tables(&env, 3).await;
    let simulator = prepare_hanging_api_job(&mut env, "").await;
    env.set_variable("CHUNKLINE_DRAIN_TIMEOUT", "200ms");
    let consumers = env.start_consumers(1).await;
    let mut producer = env.start_run(&[]);
    wait_for_in_flight_calls(&simulator, 3).await;
    for mut consumer in consumers {
        consumer.send_signal(Signal::SIGTERM);
        consumer
            .wait_for_exit()
            .await
            .assert_exit_code(0)
            .assert_output_contains("unfinished after 200ms");
    }
    producer.send_signal(Signal::SIGTERM);
    assert_eq!(
        producer.wait_for_exit().await.assert_exit_code(4).assert_item_counts([0, 0, 0]).json()["status"],
        "paused"
    );

    simulator.update_behaviour(|behaviour| behaviour.latency = Duration::ZERO);
    let _consumers = env.start_consumers(1).await;
    build_score_oracle()
        .check_run(&env, &env.run_job(&[]).await.assert_exit_code(0).run_id())
        .await;
}

#[tokio::test]
async fn an_invalid_line_read_before_a_crash_is_recorded_as_one_failure() {
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    create_copy_tables(&env, 1000).await;
    let format_line = |line_number: u32| {
        if line_number == 10 { "ten\n".to_owned() } else { format!("{}\n", line_number * 10) }
    };
    env.write_file("in.csv", format!("id\n{}", (2..=1000).map(format_line).collect::<String>()));
    env.write_job(
        "[[steps]]\nname = 'import'\nchunk_size = 50\nskip_limit = 1
         source = { type = 'file', path = 'in.csv', types = { id = 'integer' } }
         sink = { type = 'sql', table = 'dst' }",
    );
    env.start_run_with_crash_point("after-ack:10", &[])
        .wait_for_exit()
        .await
        .assert_crashed_at("after-ack");
    expire_heartbeats(&env).await;
    let run_id = env.run_job(&[]).await.assert_exit_code(3).run_id();
    let expected_lines_query =
        "SELECT (id / 10) || '' AS item, id || '' AS line FROM src WHERE id > 10";
    Oracle::new("SELECT id || '' AS line FROM dst", expected_lines_query)
        .with_failed_items([10])
        .check_run(&env, &run_id)
        .await;
}
