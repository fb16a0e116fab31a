//! Poison items: an item that crashes its consumer is recorded as failed, and no other item is.

use std::time::Duration;

use chunkline_tests::{
    DatabaseKind, ProcessOutput, TestEnvironment, TransportKind, on_each, wait_until,
};

use crate::fixtures::*;

on_each!([rabbit = Postgres + Rabbit, sqlite = Sqlite + Memory]:
    only_the_item_that_kills_its_consumer_fails,
    consumers_that_crash_for_other_reasons_fail_no_item,
);

/// Runs the job, and restarts the process that hosts the consumer after each crash, with the crash point
/// `get_crash_point(crash_count)`. Returns the producer's output and the number of crashes.
async fn run_with_restarts(
    env: &TestEnvironment,
    get_crash_point: impl Fn(u32) -> &'static str,
) -> (ProcessOutput, u32) {
    let mut producer = (env.transport_kind == TransportKind::Rabbit).then(|| env.start_run(&[]));
    for crash_count in 0..30 {
        let Some(producer_process) = &mut producer else {
            let output = env
                .start_run_with_crash_point(get_crash_point(crash_count), &[])
                .wait_for_exit()
                .await;
            if output.code.is_some() {
                return (output, crash_count);
            }
            expire_heartbeats(env).await;
            continue;
        };
        let mut consumer = env.start_consumer_with_crash_point(get_crash_point(crash_count));
        wait_until("the consumer or the producer exits", async || {
            !consumer.is_running() || !producer_process.is_running()
        })
        .await;
        if consumer.is_running() {
            return (producer.unwrap().wait_for_exit().await, crash_count);
        }
    }
    panic!("the run has not finished after 30 crashes");
}

async fn only_the_item_that_kills_its_consumer_fails(env: TestEnvironment) {
    create_copy_tables(&env, 2000).await;
    env.write_job(&build_copy_job("chunk_size = 200\nskip_limit = 1"));
    let (output, crash_count) = run_with_restarts(&env, |_| "item-4560").await;
    let run_id = output.assert_exit_code(3).run_id();
    // Expect 7 crashes: two in normal processing, then dry runs of the whole chunk (one), a subrange (one) and the item
    // (three). A republished chunk, which a slow machine may cause, adds two more.
    assert!((7..=11).contains(&crash_count), "{crash_count}");
    build_copy_oracle().with_failed_items([4560]).check_run(&env, &run_id).await;
    env.run_command(&["failures", &run_id])
        .await
        .assert_output_contains("id 4560: processing this item crashed");

    let _healthy_consumers = env.start_consumers(1).await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_copied_exactly_once(&env).await;
}

async fn consumers_that_crash_for_other_reasons_fail_no_item(env: TestEnvironment) {
    create_copy_tables(&env, 5).await;
    env.write_job(&build_copy_job("chunk_size = 1"));
    let (output, crash_count) =
        run_with_restarts(&env, |crash_count| if crash_count < 12 { "before-commit" } else { "" })
            .await;
    output.assert_exit_code(0);
    assert_eq!(crash_count, 12);
    assert_copied_exactly_once(&env).await;
}

#[tokio::test]
async fn a_chunk_with_many_poison_items_fails_and_the_others_finish() {
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    create_copy_tables(&env, 20).await;
    env.write_job(&build_copy_job("chunk_size = 5\nskip_limit = 6"));
    let (output, _) =
        run_with_restarts(&env, |_| "item-10,item-110,item-120,item-130,item-140").await;
    let failed_ids = [10, 110, 120, 130, 140, 150];
    build_copy_oracle()
        .with_failed_items(failed_ids)
        .check_run(&env, &output.assert_exit_code(3).run_id())
        .await;
}

#[tokio::test]
async fn every_item_fails_if_a_chunk_crashes_its_consumer_but_no_single_item_does() {
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    create_copy_tables(&env, 10).await;
    env.write_job(&build_copy_job("chunk_size = 5\nskip_limit = 5"));
    // From the fourth attempt on, the item succeeds once in isolation before it is processed with the others.
    let get_crash_point = |crash_count| if crash_count < 3 { "item-10" } else { "item-10:2" };
    let run_id = run_with_restarts(&env, get_crash_point).await.0.assert_exit_code(3).run_id();
    build_copy_oracle().with_failed_items([10, 20, 30, 40, 50]).check_run(&env, &run_id).await;
    env.run_command(&["failures", &run_id]).await.assert_output_contains("may need more memory");
}

#[tokio::test]
async fn redelivered_chunks_of_slow_calls_are_not_treated_as_poison() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    // The item count equals the initial concurrency limit of 8, which applies until the API's first response.
    create_copy_tables(&env, 8).await;
    let simulator = prepare_hanging_api_job(&mut env, "chunk_size = 1").await;
    let producer = env.start_run(&[]);
    for _ in 0..7 {
        let consumers = env.start_consumers(1).await;
        wait_for_in_flight_calls(&simulator, 8).await;
        drop(consumers);
        wait_for_in_flight_calls(&simulator, 0).await;
        // Simulates the expiry of the killed consumer's leases and permits.
        env.execute_sql("DELETE FROM chunkline_leases; DELETE FROM chunkline_limits").await;
    }
    simulator.update_behaviour(|behaviour| behaviour.latency = Duration::ZERO);
    let _consumers = env.start_consumers(1).await;
    build_score_oracle()
        .check_run(&env, &producer.wait_for_exit().await.assert_exit_code(0).run_id())
        .await;
}
