//! A read that waits for a lock sees every row that is in the table when the lock is released.

use chunkline_core::params::Params;
use chunkline_database::{Access, Database, Relation};
use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind};

use super::wait_for_blocked_sessions;
use crate::fixtures::{DATABASE_URL, create_copy_tables};

/// Runs `lock_sql` in another session, starts reading `query`, and runs `unlock_sql` once the read is blocked. Returns
/// the number of rows that were read.
async fn count_rows_after_lock_wait(
    env: &TestEnvironment,
    query: &str,
    lock_sql: &str,
    unlock_sql: &str,
) -> usize {
    let database = Database::open(env.get_variable(DATABASE_URL)).await.unwrap();
    let params = Params::from([("least".to_owned(), "0".to_owned())]);
    let mut lock_connection = database.acquire_connection(Access::Write).await.unwrap();
    let relation = Relation::from_query(&mut lock_connection, query, &params).await.unwrap();
    lock_connection.execute_script(lock_sql).await.unwrap();
    let release_lock = async {
        wait_for_blocked_sessions(env, 1).await;
        lock_connection.execute_script(unlock_sql).await.unwrap();
    };
    let select = relation.select_all();
    let (rows, ()) = tokio::join!(database.fetch_rows(&select), release_lock);
    rows.unwrap().len()
}

#[tokio::test]
async fn a_rewritten_postgresql_table_keeps_its_rows() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    create_copy_tables(&env, 50).await;
    env.execute_sql(&format!(
        "ALTER DATABASE {} SET default_transaction_isolation = 'repeatable read';
             CREATE VIEW src_view AS TABLE src;
             CREATE TABLE parent (LIKE src) PARTITION BY RANGE (id);
             CREATE TABLE child PARTITION OF parent DEFAULT; INSERT INTO parent TABLE src",
        env.name
    ))
    .await;
    let build_reload_sql =
        |table| format!("TRUNCATE {table}; INSERT INTO {table} SELECT generate_series(1, 50)");
    for (query, rewrite_sql) in [
        ("SELECT id FROM src", "ALTER TABLE src ADD noise float DEFAULT random()".to_owned()),
        ("SELECT id FROM src_view WHERE id > :least", build_reload_sql("src")),
        ("SELECT id FROM parent WHERE id > :least", build_reload_sql("child")),
    ] {
        let lock_sql = format!("BEGIN; {rewrite_sql}");
        assert_eq!(
            count_rows_after_lock_wait(&env, query, &lock_sql, "COMMIT").await,
            50,
            "{query}"
        );
    }
}

#[tokio::test]
async fn a_rewritten_mysql_table_keeps_its_rows() {
    let env = TestEnvironment::new(DatabaseKind::Mysql, TransportKind::Memory).await;
    create_copy_tables(&env, 50).await;
    for rewrite_sql in [
        "ALTER TABLE src FORCE, ALGORITHM = COPY",
        "TRUNCATE src; INSERT INTO src SELECT id, name FROM dst",
    ] {
        env.execute_sql("DELETE FROM dst; INSERT INTO dst (id, name) SELECT id, name FROM src")
            .await;
        let (lock_sql, unlock_sql) =
            ("LOCK TABLES src WRITE, dst READ", format!("{rewrite_sql}; UNLOCK TABLES"));
        assert_eq!(
            count_rows_after_lock_wait(&env, "SELECT id FROM src", lock_sql, &unlock_sql).await,
            50
        );
    }
}
