//! An unreachable database is retried, a stalled connection is detected, and a slow statement is not aborted.

use chunkline_database::{Database, Lock};
use chunkline_ledger::Ledger;
use chunkline_tests::{DatabaseKind, Proxy, Server, TestEnvironment, TransportKind, wait_until};
use sqlx::{Connection, Executor, PgConnection};

use super::*;

const SESSION_LOST_CODE: &str = "[database_session_lost]";
const CONNECT_TIMEOUT_CODE: &str = "[database_connect_timeout]";

#[tokio::test]
async fn a_crash_of_postgres_fails_no_item_and_ends_no_consumer() {
    let postgres = Server::start_postgres().await;
    let mut env = TestEnvironment::with_servers(Some(&postgres), None).await;
    let run = BlockedRun::start(&env).await;
    postgres.crash(0).await;
    let mut new_consumer = env.start_consumer(&[]);
    new_consumer.wait_for_log("cannot start yet").await;
    run.consumer.wait_for_log("cannot commit yet").await;
    tokio::time::sleep(LONG_OUTAGE_DURATION).await;
    postgres.restart(0).await;
    env.database = Database::open(&postgres.url()).await.unwrap();
    run.finish_and_check(&env).await;
    new_consumer.wait_for_log("is ready").await;
    assert!(new_consumer.is_running());
}

#[tokio::test]
async fn a_frozen_postgres_is_reported_and_work_resumes_after_sigcont() {
    let postgres = Server::start_postgres().await;
    let env = TestEnvironment::with_servers(Some(&postgres), None).await;
    let run = BlockedRun::start(&env).await;
    postgres.freeze().await;
    // The error code depends on whether the process had an idle connection or had to open one.
    for process in [&run.producer, &run.consumer] {
        wait_until("the process reports the outage", async || {
            [SESSION_LOST_CODE, CONNECT_TIMEOUT_CODE]
                .iter()
                .any(|code| process.read_log().contains(code))
        })
        .await;
    }
    postgres.thaw().await;
    run.finish_and_check(&env).await;
}

#[tokio::test]
async fn a_temporarily_read_only_database_does_not_fail_the_run() {
    let postgres = Server::start_postgres().await;
    let env = TestEnvironment::with_servers(Some(&postgres), None).await;
    prepare_small_copy_job(&env).await;
    let producer = env.start_run(&[]);
    producer.wait_for_log("no consumer is on the queue").await;
    postgres.set_read_only(true).await;
    let consumer = env.start_consumers(1).await.remove(0);
    consumer.wait_for_log("read-only").await;
    postgres.set_read_only(false).await;
    producer.wait_for_exit().await.assert_exit_code(0);
    assert_copied_exactly_once(&env).await;
}

#[tokio::test]
async fn a_commit_whose_reply_is_lost_takes_effect_once() {
    let ledger_statements = [
        "INTO chunkline_runs",
        "INTO chunkline_chunks",
        "INTO chunkline_completions",
        "chunkline_runs SET status",
    ];
    for statement in ledger_statements {
        let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
        let proxy = Proxy::start_for_variable(&mut env, DATABASE_URL).await;
        prepare_small_copy_job(&env).await;
        let _consumers = env.start_consumers(1).await;
        proxy.close_after_commit_of(statement);
        env.run_job(&["--again"]).await.assert_exit_code(0);
        assert!(proxy.clear_trigger(), "no commit followed {statement}");
        assert_copied_exactly_once(&env).await;
    }
}

#[tokio::test]
async fn a_write_that_stalls_is_aborted_and_its_locks_are_freed() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    let proxy = Proxy::start_for_variable(&mut env, DATABASE_URL).await;
    prepare_small_copy_job(&env).await;
    let consumer = env.start_consumers(1).await.remove(0);
    proxy.stall_after("FROM STDIN");
    env.run_job(&[]).await.assert_exit_code(0);
    consumer.wait_for_log(SESSION_LOST_CODE).await;
    assert_copied_exactly_once(&env).await;
}

#[tokio::test]
async fn a_read_that_stalls_between_two_rows_is_retried() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    let proxy = Proxy::start_for_variable(&mut env, DATABASE_URL).await;
    create_copy_tables(&env, 5000).await;
    env
        .execute_sql(
            "CREATE TABLE gate AS SELECT 'closed';
             CREATE FUNCTION is_closed() RETURNS bool LANGUAGE sql VOLATILE AS 'SELECT EXISTS (TABLE gate)';
             CREATE FUNCTION gated(id bigint, name text) RETURNS text LANGUAGE plpgsql STABLE AS
                 'BEGIN WHILE id > 30000 AND is_closed() LOOP PERFORM pg_sleep(0.02); END LOOP; RETURN name; END';
             ANALYZE src",
        )
        .await;
    let query = r#"query = "SELECT id, gated(id, name) AS name FROM src", key = "id""#;
    env.write_job(&build_copy_job("chunk_size = 100").replace(r#"table = "src""#, query));
    let _consumers = env.start_consumers(1).await;
    let producer = env.start_run(&[]);
    env.wait_for_row_count(1, "dst").await;
    wait_for_blocked_statement(&env).await;
    assert!(proxy.stall_connections());
    release_barrier(&env).await;
    producer.wait_for_exit().await.assert_exit_code(0).assert_output_contains(SESSION_LOST_CODE);
    assert_copied_exactly_once(&env).await;
}

#[tokio::test]
async fn a_database_that_stalls_before_the_run_starts_is_not_attributed_to_the_job() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    let proxy = Proxy::start_for_variable(&mut env, DATABASE_URL).await;
    create_copy_tables(&env, 1).await;
    env.write_job(
        &build_copy_job("").replace(r#"table = "src""#, r#"query = "TABLE src", key = "id""#),
    );
    proxy.stall_after("TABLE src");
    let rejected_run = env
        .run_job(&["--start-timeout", "0s"])
        .await
        .assert_exit_code(2)
        .assert_output_contains(SESSION_LOST_CODE);
    assert!(!rejected_run.stderr.contains("job.toml"), "{rejected_run:?}");
}

#[tokio::test]
async fn a_slow_trigger_is_waited_for_and_not_aborted() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    let run = BlockedRun::start(&env).await;
    run.producer.wait_for_log("still working on a statement").await;
    tokio::time::sleep(LONG_OUTAGE_DURATION / 2).await;
    assert!(!run.finish_and_check(&env).await.contains(SESSION_LOST_CODE));
}

#[tokio::test]
async fn a_user_session_that_holds_a_lock_is_reported_and_awaited_but_not_terminated() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    prepare_small_copy_job(&env).await;
    let producer = env.start_run(&[]);
    producer.wait_for_log("no consumer is on the queue").await;
    let mut user_connection = PgConnection::connect(env.get_variable(DATABASE_URL)).await.unwrap();
    user_connection
        .execute("SET application_name = 'chunkline-report'; BEGIN; LOCK dst IN SHARE MODE")
        .await
        .unwrap();
    let consumer = env.start_consumers(1).await.remove(0);
    consumer.wait_for_log("waits for a lock").await;
    consumer.wait_for_log("`chunkline-report`").await;
    tokio::time::sleep(LONG_OUTAGE_DURATION / 2).await;
    user_connection.execute("COMMIT").await.unwrap();
    producer.wait_for_exit().await.assert_exit_code(0);
    assert!(!consumer.read_log().contains(SESSION_LOST_CODE));
    assert_copied_exactly_once(&env).await;
}

#[tokio::test]
async fn a_lock_on_the_sqlite_file_is_reported_and_awaited() {
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    prepare_small_copy_job(&env).await;
    Ledger::open(&env.database).await.unwrap();
    let lock_transaction = env.database.begin(Lock::Exclusive("the file")).await.unwrap();
    let producer = env.start_run(&[]);
    producer.wait_for_log("another process holds the file's lock").await;
    lock_transaction.rollback().await.unwrap();
    producer.wait_for_exit().await.assert_exit_code(0);
    assert_copied_exactly_once(&env).await;
}
