//! A commit is blocked in the sink's database while a server crashes, the producer is replaced or the run is cancelled.

use chunkline_database::Database;
use chunkline_tests::{Process, Proxy, Server};
use nix::sys::signal::Signal;

use super::*;

/// Returns the fixture, the consumer and the producer, once the job's only chunk is blocked in the sink's database.
async fn start_blocked_copy(
    env: TestEnvironment,
    sink: TestEnvironment,
) -> (RemoteSinkFixture, Process, Process) {
    let fixture = RemoteSinkFixture::with_environments(env, sink, "").await;
    block_inserts_above(&fixture.sink, 0).await;
    let consumer = fixture.env.start_consumers(1).await.remove(0);
    let producer = fixture.env.start_run(&[]);
    wait_for_blocked_statement(&fixture.sink).await;
    (fixture, consumer, producer)
}

async fn start_on_shared_servers() -> (RemoteSinkFixture, Process, Process) {
    let env = TestEnvironment::new(Postgres, TransportKind::Rabbit).await;
    start_blocked_copy(env, TestEnvironment::new(Postgres, TransportKind::Memory).await).await
}

async fn wait_for_advisory_lock_waiter(env: &TestEnvironment) {
    env.wait_for_row_count(
        1,
        "pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'",
    )
    .await;
}

#[tokio::test]
async fn a_crash_of_the_ledger_between_the_commits_repeats_no_row() {
    let server = Server::start_postgres().await;
    let env = TestEnvironment::with_servers(Some(&server), None).await;
    let sink = TestEnvironment::new(Postgres, TransportKind::Memory).await;
    let (mut fixture, consumer, producer) = start_blocked_copy(env, sink).await;
    server.crash(0).await;
    release_barrier(&fixture.sink).await;
    fixture.sink.wait_for_row_count(100, "dst").await;
    consumer.wait_for_log("cannot commit yet").await;
    server.restart(0).await;
    fixture.env.database = Database::open(&server.url()).await.unwrap();
    producer.wait_for_exit().await.assert_exit_code(0).assert_item_counts([100, 0, 0]);
    fixture.assert_copied("true").await;
}

#[tokio::test]
async fn a_crash_of_the_sink_database_between_the_commits_repeats_no_row() {
    let server = Server::start_postgres().await;
    let mut sink = TestEnvironment::new(Sqlite, TransportKind::Memory).await;
    sink.switch_database(Postgres, &server.url()).await;
    let env = TestEnvironment::new(Postgres, TransportKind::Rabbit).await;
    let mut fixture = RemoteSinkFixture::with_environments(env, sink, "").await;
    let first_consumer = fixture.env.start_consumer_with_crash_point("after-sink-commit");
    let producer = fixture.env.start_run(&[]);
    first_consumer.wait_for_exit().await.assert_crashed_at("after-sink-commit");
    server.crash(0).await;
    let consumer = fixture.env.start_consumer(&[]);
    consumer.wait_for_log("cannot prepare run").await;
    server.restart(0).await;
    fixture.sink.database = Database::open(&server.url()).await.unwrap();
    producer.wait_for_exit().await.assert_exit_code(0).assert_item_counts([100, 0, 0]);
    fixture.assert_copied("true").await;
}

#[tokio::test]
async fn a_commit_whose_response_is_lost_takes_effect_once() {
    for statement in ["INTO chunkline_fences", "INTO chunkline_receipts"] {
        let mut fixture = RemoteSinkFixture::new(Sqlite, Postgres, "").await;
        fixture.env.run_job(&[]).await.assert_exit_code(0);
        fixture.sink.execute_sql("DELETE FROM dst").await;
        let proxy = Proxy::start_for_variable(&mut fixture.env, SINK_SECRET).await;
        // The privilege check inserts with SELECT, so VALUES selects the protocol's own statement.
        proxy.close_after_commit_of(format!("{statement} VALUES").leak());
        fixture.env.run_job(&["--again"]).await.assert_exit_code(0).assert_item_counts([100, 0, 0]);
        proxy.wait_for_trigger().await;
        fixture.assert_copied("true").await;
    }
}

#[tokio::test]
async fn cancel_waits_for_a_commit_in_progress_and_counts_it() {
    let (fixture, _consumer, producer) = start_on_shared_servers().await;
    let mut cancel_process =
        fixture.env.start_command(&["cancel", &get_only_run_id(&fixture.env).await]);
    wait_for_advisory_lock_waiter(&fixture.sink).await;
    assert!(cancel_process.is_running());
    release_barrier(&fixture.sink).await;
    cancel_process.wait_for_exit().await.assert_exit_code(0);
    assert_eq!(fixture.get_rows_written().await, 100);
    fixture.assert_copied("true").await;
    producer.wait_for_exit().await.assert_exit_code(1);
}

#[tokio::test]
async fn a_new_producer_waits_for_the_commit_of_the_replaced_epoch() {
    let (fixture, _consumer, mut old_producer) = start_on_shared_servers().await;
    old_producer.send_signal(Signal::SIGSTOP);
    expire_heartbeats(&fixture.env).await;
    let new_producer = fixture.env.start_run(&[]);
    wait_for_advisory_lock_waiter(&fixture.sink).await;
    release_barrier(&fixture.sink).await;
    new_producer.wait_for_exit().await.assert_exit_code(0).assert_item_counts([100, 0, 0]);
    old_producer.send_signal(Signal::SIGCONT);
    old_producer.wait_for_exit().await.assert_exit_code(0);
    fixture.assert_copied("true").await;
}
