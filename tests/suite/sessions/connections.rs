//! Sharing connections between jobs and steps, within the server's limits.

use chunkline_database::{Access, Database};
use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind, on_each, wait_until};

use super::{create_user, drop_user, format_copy_step, wait_for_blocked_sessions};
use crate::fixtures::{DATABASE_URL, assert_copied, build_copy_job, create_copy_tables};

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory]:
    a_run_completes_with_two_connections,
    steps_with_one_url_share_connections,
    sessions_that_wait_for_a_lock_do_not_block_the_pool,
);

async fn a_run_completes_with_two_connections(mut env: TestEnvironment) {
    create_copy_tables(&env, 25_000).await;
    let url = create_user(&env, 2).await;
    env.set_variable(DATABASE_URL, &url);
    env.write_job(&build_copy_job("chunk_size = 2000"));
    let run_output = env.run_job(&[]).await;
    drop_user(&env).await;
    run_output.assert_exit_code(0);
    assert_copied(&env, "true").await;
}

async fn steps_with_one_url_share_connections(mut env: TestEnvironment) {
    create_copy_tables(&env, 3).await;
    let url = create_user(&env, 3).await;
    env.set_variable("CHUNKLINE_SECRET_SHOP", &url);
    let source = "table = 'src', url = '${secrets.shop}'";
    let steps = (0..8).map(|index| format_copy_step(&format!("s{index}"), source, "table = 'dst'"));
    env.write_job(&String::from_iter(steps));
    let run_output = env.run_job(&[]).await;
    drop_user(&env).await;
    run_output.assert_exit_code(0);
    assert_eq!(env.count_rows("dst").await, 24);
}

async fn sessions_that_wait_for_a_lock_do_not_block_the_pool(env: TestEnvironment) {
    create_copy_tables(&env, 3).await;
    let (lock_sql, unlock_sql) = match env.database_kind {
        DatabaseKind::Mysql => ("LOCK TABLES dst WRITE", "UNLOCK TABLES"),
        // With Chunkline's `application_name`, this idle session would be terminated as that of a frozen process.
        _ => ("BEGIN; SET LOCAL application_name = 'application'; LOCK dst", "COMMIT"),
    };
    let mut lock_connection = env.database.acquire_connection(Access::Write).await.unwrap();
    lock_connection.execute_script(lock_sql).await.unwrap();
    let url = env.get_variable(DATABASE_URL).parse().unwrap();
    let database = Database::with_pool_size(&url, Access::Write, 3).await.unwrap();
    let (blocked_scope, unblocked_scope) =
        (database.with_new_wait_scope(), database.with_new_wait_scope());
    let insert_row = async || {
        let mut connection = blocked_scope.acquire_connection(Access::Write).await.unwrap();
        connection.execute_script("INSERT INTO dst (id) VALUES (1)").await.unwrap();
    };
    let check_unblocked = async {
        wait_for_blocked_sessions(&env, 4).await;
        let mut connection = unblocked_scope.acquire_connection(Access::Write).await.unwrap();
        connection.execute_script("DELETE FROM src").await.unwrap();
        wait_until("the wait is reported", async || blocked_scope.get_wait_reason().is_some())
            .await;
        assert_eq!(unblocked_scope.get_wait_reason(), None);
        lock_connection.execute_script(unlock_sql).await.unwrap();
    };
    tokio::join!(insert_row(), insert_row(), insert_row(), insert_row(), check_unblocked);
    assert_eq!((env.count_rows("src").await, env.count_rows("dst").await), (0, 4));
}

#[tokio::test]
async fn a_shared_pool_stays_open_for_its_other_owner_and_closes_idle_sessions() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    let url = format!("{}?application_name={}", env.get_variable(DATABASE_URL), env.name);
    let connect_database =
        async || Database::connect(&url.parse().unwrap(), Access::Read).await.unwrap();
    let (first_handle, second_handle) = (connect_database().await, connect_database().await);
    let sql = "SELECT pg_backend_pid()::bigint";
    let process_id = first_handle.fetch::<(i64,)>(sql, &[]).await.unwrap();
    first_handle.close().await;
    assert_eq!(second_handle.fetch::<(i64,)>(sql, &[]).await, Ok(process_id));
    let sessions = format!("pg_stat_activity WHERE application_name LIKE '{}%'", env.name);
    wait_until("the idle session is closed", async || env.count_rows(&sessions).await == 0).await;
}
