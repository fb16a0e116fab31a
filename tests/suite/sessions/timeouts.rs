//! Server settings that would make a statement fail at every retry.

use chunkline_core::error::Class;
use chunkline_database::Access;
use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind};

use super::format_copy_step;

#[tokio::test]
async fn the_servers_timeouts_do_not_end_a_task_or_a_read() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    for setting in ["statement_timeout", "transaction_timeout"] {
        env.execute_sql(&format!("ALTER DATABASE {} SET {setting} = '2s'", env.name)).await;
    }
    let query = "query = 'SELECT 1 AS id FROM pg_sleep(2.1)', key = 'id'";
    let copy_step = format_copy_step("copy", query, "table = 'dst'");
    env.write_job(&format!("[[steps]]\nname = 'task'\nsql = 'SELECT pg_sleep(2.1)'\n{copy_step}"));
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(env.count_rows("dst").await, 1);
}

#[tokio::test]
async fn a_timeout_set_by_a_task_fails_the_run_and_is_reported() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    env.write_job(
        "[[steps]]\nname = 'task'\nsql = 'SET LOCAL statement_timeout = 50; SELECT pg_sleep(60)'",
    );
    env.run_job(&[]).await.assert_exit_code(1).assert_output_contains("raise statement_timeout");
}

#[tokio::test]
async fn a_lost_prepared_statement_names_the_pooler_setting() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    let mut connection = env.database.acquire_connection(Access::Read).await.unwrap();
    // These scripts cause the errors that a client gets when a connection pooler switches its server session.
    for script in ["EXECUTE missing", "PREPARE twice AS SELECT 1; PREPARE twice AS SELECT 1"] {
        let error = connection.execute_script(script).await.unwrap_err();
        assert_eq!(error.class(), Class::Fatal);
        assert!(error.to_string().contains("max_prepared_statements"), "{error}");
    }
}
