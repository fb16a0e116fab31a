//! Repeating the command finishes an interrupted run, and each row is written exactly once.

use std::assert_matches;

use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind, on_each};
use nix::sys::signal::Signal;

use crate::fixtures::*;

on_each!([rabbit = Postgres + Rabbit, memory = Postgres + Memory, mysql = Mysql + Rabbit]:
    killing_every_process_loses_and_repeats_nothing,
    a_source_that_changed_during_the_crash_is_still_read_once,
    a_chunk_that_exceeded_the_message_limit_during_the_crash_is_split,
    a_signal_pauses_the_run,
    a_second_producer_follows_and_takes_over,
    a_cancelled_run_writes_nothing_more,
);

on_each!([rabbit = Postgres + Rabbit, memory = Postgres + Memory, mysql = Mysql + Rabbit, sqlite_rabbit = Sqlite + Rabbit, sqlite = Sqlite + Memory]:
    a_completed_run_is_not_repeated,
    producers_that_start_together_share_one_run,
    an_empty_source_completes,
);

/// Starts a run of 5,000 rows, and kills every process once at least 5 chunks are planned and the copy is blocked.
async fn crash_during_copy(env: &TestEnvironment, step_settings: &str) {
    create_copy_tables(env, 5000).await;
    block_inserts_above(env, 20_000).await;
    env.write_job(&build_copy_job(step_settings));
    let consumers = env.start_consumers(2).await;
    let producer = env.start_run(&[]);
    wait_for_blocked_statement(env).await;
    // Planning is concurrent with the commits, so the third chunk can block before the fourth is planned.
    env.wait_for_row_count(5, "chunkline_chunks").await;
    producer.kill();
    consumers.into_iter().for_each(|consumer| consumer.kill());
    assert!(env.count_rows("dst").await <= 2000);
    release_barrier(env).await;
}

async fn killing_every_process_loses_and_repeats_nothing(env: TestEnvironment) {
    crash_during_copy(&env, "chunk_size = 100").await;
    let _consumers = env.start_consumers(2).await;
    env.run_job(&[]).await.assert_exit_code(0).assert_output_contains("resuming run");
    assert_copied_exactly_once(&env).await;
    env.run_job(&[]).await.assert_exit_code(5);
}

async fn a_source_that_changed_during_the_crash_is_still_read_once(env: TestEnvironment) {
    // Chunks this small reach the in-flight limit, so the crash leaves some of the source unplanned.
    crash_during_copy(&env, "chunk_size = 1").await;
    // If chunks were bounded by row offsets instead of keys, these deletes and inserts would shift the later chunks.
    env.execute_sql(
        "DELETE FROM src WHERE id <= 1000 OR id BETWEEN 30000 AND 31000;
             INSERT INTO src SELECT id + 5, 'new' FROM src WHERE id % 70 = 0",
    )
    .await;
    // Queued messages may hold the deleted rows, depending on how far the producer had read.
    env.delete_queue().await;
    let _consumers = env.start_consumers(2).await;
    let read_count =
        env.run_job(&[]).await.assert_exit_code(0).json()["steps"][0]["items_read"].as_i64();

    let unchanged_condition = "id > 1000 AND id % 10 = 0";
    let [actual_query, expected_query] = ["dst", "src"]
        .map(|table| format!("SELECT id || name FROM {table} WHERE {unchanged_condition}"));
    env.assert_same_rows(&actual_query, &expected_query).await;
    assert_eq!(
        env.count_rows("(SELECT id FROM dst GROUP BY id HAVING count(*) > 1) AS repeated").await,
        0
    );
    assert_eq!(read_count, Some(env.count_rows("dst").await));
}

async fn a_chunk_that_exceeded_the_message_limit_during_the_crash_is_split(env: TestEnvironment) {
    crash_during_copy(&env, "chunk_size = 1000").await;
    if env.database_kind == DatabaseKind::Mysql {
        env.execute_sql(
            "ALTER TABLE src MODIFY name LONGTEXT; ALTER TABLE dst MODIFY name LONGTEXT",
        )
        .await;
    }
    env.execute_sql("UPDATE src SET name = repeat('x', 1000000) WHERE id BETWEEN 30010 AND 30200")
        .await;
    // Otherwise the queued messages would write the rows' old values.
    env.delete_queue().await;
    env.write_job(&build_copy_job("chunk_size = 1000").replace("upper(name)", "'-'"));
    let _consumers = env.start_consumers(1).await;
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([5000, 0, 0]);
    env.assert_same_rows("SELECT id || md5(name) FROM dst", "SELECT id || md5(name) FROM src")
        .await;
    assert_eq!(env.count_rows("chunkline_chunks").await, 5 + 2);
}

async fn a_signal_pauses_the_run(env: TestEnvironment) {
    create_copy_tables(&env, 3000).await;
    block_inserts_above(&env, 0).await;
    env.write_job(&build_copy_job("chunk_size = 100"));
    let _consumers = env.start_consumers(1).await;
    let mut producer = env.start_run(&[]);
    wait_for_blocked_statement(&env).await;
    producer.send_signal(Signal::SIGTERM);
    producer.wait_for_log("stopping").await;
    release_barrier(&env).await;
    let paused_output = producer.wait_for_exit().await.assert_exit_code(4);
    assert_eq!(paused_output.json()["status"], "paused");

    // Resumes by run id, with the job text that the ledger stores.
    std::fs::remove_file(env.directory().join("job.toml")).unwrap();
    env.run_command(&["resume", &paused_output.run_id(), "--json"]).await.assert_exit_code(0);
    assert_copied_exactly_once(&env).await;
}

async fn a_second_producer_follows_and_takes_over(env: TestEnvironment) {
    create_copy_tables(&env, 3000).await;
    block_inserts_above(&env, 10_000).await;
    env.write_job(&build_copy_job("chunk_size = 100"));
    let _consumers = env.start_consumers(1).await;
    let first_producer = env.start_run(&[]);
    wait_for_blocked_statement(&env).await;
    let second_producer = env.start_run(&[]);
    second_producer.wait_for_log("following run").await;
    first_producer.kill();
    release_barrier(&env).await;
    second_producer
        .wait_for_exit()
        .await
        .assert_exit_code(0)
        .assert_output_contains("resuming run");
    assert_copied_exactly_once(&env).await;
}

async fn a_cancelled_run_writes_nothing_more(env: TestEnvironment) {
    create_copy_tables(&env, 50_000).await;
    block_inserts_above(&env, 0).await;
    env.write_job(&build_copy_job(""));
    let _consumers = env.start_consumers(1).await;
    let producer = env.start_run(&[]);
    wait_for_blocked_statement(&env).await;
    let cancel_process = env.start_command(&["cancel", &get_only_run_id(&env).await]);
    let blocked_sessions = match env.database_kind {
        DatabaseKind::Mysql => {
            "information_schema.processlist WHERE db = database() AND state = 'User lock' AND info NOT LIKE '%RELEASE_LOCK%'"
        }
        _ => {
            "pg_stat_activity WHERE datname = current_database() AND query LIKE '%advisory_xact_lock(%' AND wait_event = 'advisory'"
        }
    };
    env.wait_for_row_count(1, blocked_sessions).await;
    release_barrier(&env).await;
    cancel_process.wait_for_exit().await.assert_exit_code(0);
    let written_count = env.count_rows("dst").await;

    assert_eq!(producer.wait_for_exit().await.assert_exit_code(1).json()["status"], "cancelled");
    env.run_job(&[]).await.assert_exit_code(2).assert_output_contains("--again");
    assert!(written_count <= 40_000 && env.count_rows("dst").await == written_count);
    env.execute_sql("DELETE FROM dst").await;
    let new_run_output = env.run_job(&["--again"]).await.assert_exit_code(0);
    build_copy_oracle().check_run(&env, &new_run_output.run_id()).await;
}

async fn a_completed_run_is_not_repeated(env: TestEnvironment) {
    create_copy_tables(&env, 45_000).await;
    env.write_job(&build_copy_job(""));
    let _consumers = env.start_consumers(2).await;
    let first_output =
        env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([45_000, 0, 0]);
    assert_eq!(first_output.json()["steps"][0]["chunks_completed"], 3);
    assert_eq!(env.run_job(&[]).await.assert_exit_code(5).json(), first_output.json());
    assert_eq!(
        env.run_command(&["status", &first_output.run_id(), "--json"])
            .await
            .assert_exit_code(0)
            .json(),
        first_output.json()
    );
    assert_copied_exactly_once(&env).await;

    let second_output = env.run_job(&["--again"]).await.assert_exit_code(0);
    assert_eq!(env.count_rows("dst").await, 90_000);
    env.run_command(&["runs"])
        .await
        .assert_exit_code(0)
        .assert_output_contains(&first_output.run_id())
        .assert_output_contains(&second_output.run_id());
}

async fn producers_that_start_together_share_one_run(env: TestEnvironment) {
    create_copy_tables(&env, 2000).await;
    env.execute_sql("DROP TABLE dst").await;
    env.write_job(&build_copy_job("chunk_size = 10"));
    // The producers also race to create the ledger and the sink.
    let producers: Vec<_> = (0..6).map(|_| env.start_run(&[])).collect();
    let _consumers = env.start_consumers(2).await;
    for producer in producers {
        let output = producer.wait_for_exit().await;
        assert_matches!(output.code, Some(0 | 5), "{output:?}");
    }
    assert_eq!(env.count_rows("chunkline_runs").await, 1);
    assert_copied_exactly_once(&env).await;
}

async fn an_empty_source_completes(env: TestEnvironment) {
    create_copy_tables(&env, 1).await;
    env.execute_sql("DELETE FROM src").await;
    env.write_job(&build_copy_job(""));
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([0, 0, 0]);
}

#[tokio::test]
async fn a_run_reports_that_it_waits_for_a_consumer_and_survives_queue_deletion() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    create_copy_tables(&env, 1000).await;
    env.write_job(&build_copy_job("chunk_size = 100"));
    let producer = env.start_run(&[]);
    producer.wait_for_log(&format!("no consumer is on the queue {}", env.queue_name())).await;
    env.run_command(&["status", &get_only_run_id(&env).await])
        .await
        .assert_output_contains("waiting for a consumer");

    env.delete_queue().await;
    let _consumers = env.start_consumers(1).await;
    producer.wait_for_exit().await.assert_exit_code(0);
    assert_copied_exactly_once(&env).await;
}

#[tokio::test]
async fn producer_and_consumers_reconnect_to_the_database() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    create_copy_tables(&env, 3000).await;
    block_inserts_above(&env, 10_000).await;
    env.write_job(&build_copy_job("chunk_size = 100"));
    let _consumers = env.start_consumers(2).await;
    let producer = env.start_run(&[]);
    wait_for_blocked_statement(&env).await;
    env.execute_sql(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
             WHERE datname = current_database() AND application_name LIKE 'chunkline%'",
    )
    .await;
    release_barrier(&env).await;
    producer.wait_for_exit().await.assert_exit_code(0);
    assert_copied_exactly_once(&env).await;
}
