//! The statements of a `sql` step, on real databases.

use chunkline_core::error::{Class, Result};
use chunkline_core::params::Params;
use chunkline_database::{Lock, Task};
use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind, on_each};

use crate::fixtures::{Account, expire_heartbeats};

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    parameters_are_bound_and_changed_rows_are_counted,
    a_failed_statement_rolls_back_the_earlier_ones,
);
on_each!([postgres = Postgres + Memory, sqlite = Sqlite + Memory]: a_trigger_body_may_contain_several_statements);

async fn execute_task(env: &TestEnvironment, sql: &str) -> Result<u64> {
    let params = [("n", "2"), ("day", "2026-03-25"), ("name", "x'); DROP TABLE t; --")];
    let params = Params::from(params.map(|(name, value)| (name.to_owned(), value.to_owned())));
    let task = Task::parse(sql, &params, env.database.dialect())?;
    let mut transaction = env.database.begin(Lock::Shared("test")).await?;
    let changed_row_count = transaction.run_task(&task).await?;
    transaction.commit().await.map(|()| changed_row_count)
}

async fn parameters_are_bound_and_changed_rows_are_counted(env: TestEnvironment) {
    env.execute_sql("CREATE TABLE t (n BIGINT, day DATE, name TEXT)").await;
    let sql = "INSERT INTO t VALUES (1, :day, '{now}; :n'), (:n, :day, ''), (3, NULL, '');
               CREATE TEMPORARY TABLE spare AS SELECT * FROM t;
               SELECT * FROM t;
               UPDATE t SET name = :name WHERE n + 0 >= :n AND day = :day";
    assert_eq!(execute_task(&env, sql).await, Ok(4));
    let rows = env.fetch_texts("SELECT n || name FROM t").await;
    assert_eq!(rows, ["1{now}; :n", "2x'); DROP TABLE t; --", "3"]);
}

async fn a_failed_statement_rolls_back_the_earlier_ones(env: TestEnvironment) {
    env.execute_sql("CREATE TABLE t (n BIGINT NOT NULL)").await;
    let error = execute_task(&env, "INSERT INTO t VALUES (1); INSERT INTO t VALUES (NULL)")
        .await
        .unwrap_err();
    assert_eq!((error.class(), &error.to_string()[..12]), (Class::Fatal, "statement 2:"));
    assert_eq!(env.count_rows("t").await, 0);
}

async fn a_trigger_body_may_contain_several_statements(env: TestEnvironment) {
    env.execute_sql("CREATE TABLE t (n BIGINT); CREATE TABLE log (n BIGINT)").await;
    let body = "BEGIN INSERT INTO log VALUES (new.n); INSERT INTO log VALUES (-new.n);";
    let trigger = "CREATE TRIGGER twice AFTER INSERT ON t FOR EACH ROW";
    let create_sql = match env.database_kind {
        DatabaseKind::Sqlite => format!("{trigger} {body} END"),
        _ => format!(
            "CREATE FUNCTION twice() RETURNS trigger LANGUAGE plpgsql AS $f$ {body} RETURN NULL; END $f$;
             {trigger} EXECUTE FUNCTION twice()"
        ),
    };
    assert_eq!(
        execute_task(&env, &format!("{create_sql}; INSERT INTO t VALUES (:n)")).await,
        Ok(1)
    );
    assert_eq!(env.fetch_texts("SELECT '' || n FROM log").await, ["-2", "2"]);
}

#[tokio::test]
async fn the_session_state_of_a_task_does_not_reach_the_next_step() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    env.write_job(
        "[[steps]]\nname = 'first'\nsql = 'CREATE SCHEMA s; SET search_path = s; CREATE TEMP TABLE t (n int)'
         [[steps]]\nname = 'second'\nsql = 'CREATE TABLE t (n int); INSERT INTO t VALUES (1)'",
    );
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(env.count_rows("public.t").await, 1);
}

#[tokio::test]
async fn a_mysql_task_that_cannot_roll_back_is_rejected_before_any_effect() {
    let env = TestEnvironment::new(DatabaseKind::Mysql, TransportKind::Memory).await;
    env
        .execute_sql(
            "CREATE TABLE history (n INT) ENGINE = MyISAM; INSERT INTO history VALUES (1);
             CREATE TABLE t (n INT); CREATE TABLE audited (n INT); CREATE VIEW history_view AS SELECT n FROM history;
             CREATE PROCEDURE record_value(n INT) INSERT INTO history VALUES (n);
             CREATE TRIGGER audit AFTER INSERT ON audited FOR EACH ROW CALL record_value(NEW.n)",
        )
        .await;
    for sql in [
        "INSERT INTO history VALUES (:n)",
        "INSERT INTO t VALUES (1); DELETE FROM history",
        "UPDATE history_view SET n = 2",
        "UPDATE t RIGHT JOIN history AS h ON true SET h.n = 2",
        "INSERT INTO audited VALUES (2)",
    ] {
        let error = execute_task(&env, sql).await.unwrap_err().to_string();
        assert!(error.contains("the MyISAM table") && error.contains("history"), "{sql}: {error}");
        assert_eq!(env.fetch_texts("SELECT '' || n FROM history").await, ["1"], "{sql}");
    }
    let history_reading_sql =
        "INSERT INTO t SELECT n FROM history; UPDATE t JOIN history USING (n) SET t.n = 2;
                   DELETE FROM audited";
    assert_eq!(execute_task(&env, history_reading_sql).await, Ok(2));

    env.write_job("[[steps]]\nname = 'copy'\nsource = { type = 'sql', table = 't', key = 'n' }\nsink = { type = 'sql', table = 'audited' }");
    env.run_job(&[]).await.assert_exit_code(2).assert_output_contains("the MyISAM table");
}

#[tokio::test]
async fn a_mysql_write_that_a_hidden_trigger_makes_permanent_fails_the_run() {
    for (step, history_row_count) in [
        ("sql = 'INSERT INTO audited VALUES (1); INSERT INTO audited VALUES (2)'", 1),
        ("sql = 'INSERT INTO audited VALUES (1), (1)'", 1),
        (
            "source = { type = 'sql', table = 't', key = 'n' }\nsink = { type = 'sql', table = 'audited' }",
            2,
        ),
    ] {
        let env = TestEnvironment::new(DatabaseKind::Mysql, TransportKind::Memory).await;
        env.execute_sql("CREATE TABLE t (n INT PRIMARY KEY); INSERT INTO t VALUES (1), (2)").await;
        env.write_job("[[steps]]\nname = 'create_ledger'\nsql = 'DO 1'");
        env.run_job(&[]).await.assert_exit_code(0);
        let account = Account::create(&env, None).await;
        let create_tables_sql = format!(
            "CREATE TABLE history (n INT) ENGINE = MyISAM; CREATE TABLE audited (n INT PRIMARY KEY);
             CREATE TRIGGER audit AFTER INSERT ON audited FOR EACH ROW INSERT INTO history VALUES (NEW.n);
             GRANT SELECT, INSERT ON audited TO {}",
            env.name
        );
        env.execute_sql(&create_tables_sql).await;
        env.write_job(&format!("[[steps]]\nname = 'write'\n{step}"));
        env.run_job(&["--again", "--database", &account.url])
            .await
            .assert_exit_code(1)
            .assert_output_contains("that write remains");
        assert_eq!(env.count_rows("history").await, history_row_count, "{step}");
        assert_eq!(env.count_rows("audited").await, 0, "{step}");
    }
}

#[tokio::test]
async fn a_mysql_task_that_may_be_partially_applied_is_not_repeated() {
    let temporary_table = "CREATE TEMPORARY TABLE spare (n INT) ENGINE = MEMORY";
    for (sql, should_crash) in [
        ("INSERT INTO audited VALUES (1)".to_owned(), false),
        (format!("{temporary_table}; INSERT INTO audited VALUES (1), (1)"), false),
        (format!("{temporary_table}; INSERT INTO audited VALUES (1)"), true),
    ] {
        let env = TestEnvironment::new(DatabaseKind::Mysql, TransportKind::Memory).await;
        env.run_command(&["runs"]).await.assert_exit_code(0);
        let account = Account::create(&env, None).await;
        env.execute_sql(&format!(
            "CREATE TABLE history (n INT) ENGINE = MyISAM; CREATE TABLE audited (n INT PRIMARY KEY);
             CREATE TRIGGER audit AFTER INSERT ON audited FOR EACH ROW INSERT INTO history VALUES (NEW.n);
             GRANT SELECT, INSERT ON audited TO {0}; GRANT CREATE TEMPORARY TABLES ON {0}.* TO {0}",
            env.name
        ))
        .await;
        env.write_job(&format!("[[steps]]\nname = 'write'\nsql = '{sql}'"));
        let arguments = ["--database", &account.url];
        if should_crash {
            let producer = env.start_run_with_crash_point("before-task-commit", &arguments);
            producer.wait_for_exit().await.assert_crashed_at("before-task-commit");
            expire_heartbeats(&env).await;
        } else {
            env.run_job(&arguments).await.assert_exit_code(1);
        }
        env.run_job(&arguments)
            .await
            .assert_exit_code(1)
            .assert_error_code("task_partially_applied");
        assert_eq!(env.count_rows("history").await, 1, "{sql}");

        env.execute_sql("DELETE FROM history; ALTER TABLE history ENGINE = InnoDB").await;
        env.write_job("[[steps]]\nname = 'write'\nsql = 'INSERT INTO audited VALUES (1)'");
        env.run_job(&["--accept-partial-writes", "--database", &account.url])
            .await
            .assert_exit_code(0);
        assert_eq!(env.count_rows("history").await, 1, "{sql}");
    }
}

#[tokio::test]
async fn a_mysql_task_that_was_rolled_back_completely_is_repeated() {
    let env = TestEnvironment::new(DatabaseKind::Mysql, TransportKind::Memory).await;
    env.execute_sql("CREATE TABLE items (n INT PRIMARY KEY)").await;
    env.write_job("[[steps]]\nname = 'write'\nsql = 'INSERT INTO items VALUES (1)'");
    let producer = env.start_run_with_crash_point("before-task-commit", &[]);
    producer.wait_for_exit().await.assert_crashed_at("before-task-commit");
    expire_heartbeats(&env).await;
    env.run_job(&[]).await.assert_exit_code(0);

    // After a failed statement, the server confirms the rollback, so a MyISAM table makes no difference.
    env.execute_sql("CREATE TABLE history (n INT) ENGINE = MyISAM").await;
    env.run_job(&["--again"]).await.assert_exit_code(1);
    env.execute_sql("DELETE FROM items").await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(
        (env.count_rows("items").await, env.count_rows("chunkline_task_attempts").await),
        (1, 0)
    );
}

#[tokio::test]
async fn a_mysql_task_may_read_the_row_count_of_its_previous_statement() {
    let env = TestEnvironment::new(DatabaseKind::Mysql, TransportKind::Memory).await;
    env.execute_sql("CREATE TABLE items (n BIGINT); CREATE TABLE audit (n BIGINT)").await;
    let sql = "INSERT INTO items VALUES (1), (2), (3); INSERT INTO audit VALUES (ROW_COUNT())";
    assert_eq!(execute_task(&env, sql).await, Ok(4));
    assert_eq!(env.fetch_rows::<(i64,)>("SELECT n FROM audit").await.unwrap(), [(3,)]);
}

#[tokio::test]
async fn a_mysql_task_may_write_to_temporary_tables_of_any_engine() {
    let env = TestEnvironment::new(DatabaseKind::Mysql, TransportKind::Memory).await;
    let sql = "CREATE TEMPORARY TABLE a (n INT); INSERT INTO a VALUES (1);
               CREATE TEMPORARY TABLE b (n INT) ENGINE = MEMORY; INSERT INTO b VALUES (1)";
    assert_eq!(execute_task(&env, sql).await, Ok(2));
}
