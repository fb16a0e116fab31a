//! The reject table has one row for each item whose latest attempt failed.

use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind, on_each};
use serde_json::{Value, json};

use super::insert_rows;
use crate::fixtures::DATABASE_URL;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    a_reject_row_reflects_the_latest_attempt_at_its_item,
);

on_each!([postgres = Postgres + Memory]: an_item_that_fails_in_replace_mode_has_a_reject_row, the_table_is_in_the_database_of_the_sink);
on_each!([sqlite = Sqlite + Memory]: each_file_has_its_own_rows, a_later_run_of_an_aggregate_deletes_the_row);

const SETTINGS: &str = "[[steps]]\nname = 'load'\nskip_limit = 5\nrejects.table = 'rejects'";
const VALIDATION: &str =
    "{ type = 'validate', rules = { negative = 'amount >= 0', zero = 'amount <> 0' } }";

async fn list_rejects(env: &TestEnvironment) -> Vec<String> {
    env.fetch_texts("SELECT item || ' ' || cause FROM rejects").await
}

async fn create_source_table(env: &TestEnvironment) {
    env.execute_sql("CREATE TABLE src (id BIGINT PRIMARY KEY, amount BIGINT)").await;
    insert_rows(env, "src", 6, "n, n - 4").await;
}

async fn a_reject_row_reflects_the_latest_attempt_at_its_item(env: TestEnvironment) {
    create_source_table(&env).await;
    env.write_job(&format!(
        "{SETTINGS}\nsource = {{ type = 'sql', table = 'src' }}\nprocessors = [{VALIDATION}]\nsink = {{ type = 'sql', table = 'dst' }}"
    ));
    for _ in 0..2 {
        env.run_job(&[]).await.assert_exit_code(3);
        assert_eq!(list_rejects(&env).await, ["1 negative", "2 negative", "3 negative", "4 zero"]);
    }
    let data = env
        .fetch_texts("SELECT data FROM rejects WHERE item = '1' AND failed_at IS NOT NULL")
        .await;
    assert_eq!(data[0].parse::<Value>().unwrap(), json!({ "id": 1, "amount": -3 }));

    env.execute_sql(
        "UPDATE src SET amount = id - 2 WHERE id IN (2, 3); DELETE FROM src WHERE id = 1",
    )
    .await;
    env.run_job(&[]).await.assert_exit_code(3);
    assert_eq!(list_rejects(&env).await, ["2 zero", "4 zero"]);
}

async fn each_file_has_its_own_rows(env: TestEnvironment) {
    env.write_job(&format!(
        "params.path = {{}}\n{SETTINGS}\nsource = {{ type = 'file', path = '${{params.path}}', types.amount = 'integer' }}
         processors = [{VALIDATION}]"
    ));
    for (path, amount, exit_code) in [("a.csv", -1, 3), ("b.csv", 0, 3), ("c.csv", 1, 0)] {
        env.write_file(path, format!("amount\n{amount}\n"));
        env.run_job(&["--param", &format!("path={path}")]).await.assert_exit_code(exit_code);
    }
    assert_eq!(list_rejects(&env).await, ["2 negative", "2 zero"]);
}

async fn a_later_run_of_an_aggregate_deletes_the_row(env: TestEnvironment) {
    create_source_table(&env).await;
    env.write_job(&format!(
        "{SETTINGS}\nsource = {{ type = 'sql', table = 'src', incremental.by = 'delete' }}
         processors = [{VALIDATION}, {{ type = 'aggregate', group_by = 'amount', count = 'items' }}]
         sink = {{ type = 'sql', table = 'dst', mode = 'accumulate', key = 'amount', add = 'items' }}"
    ));
    env.run_job(&["--run-key", "first"]).await.assert_exit_code(3);
    env.execute_sql("UPDATE src SET amount = 1 WHERE id < 4").await;
    env.run_job(&["--run-key", "second"]).await.assert_exit_code(3).assert_item_counts([3, 0, 1]);
    assert_eq!(list_rejects(&env).await, ["4 zero"]);
}

async fn an_item_that_fails_in_replace_mode_has_a_reject_row(env: TestEnvironment) {
    create_source_table(&env).await;
    env.execute_sql("CREATE TABLE dst (id BIGINT, amount BIGINT CHECK (amount <> 0))").await;
    env.write_job(&format!(
        "{SETTINGS}\nsource = {{ type = 'sql', table = 'src' }}\nsink = {{ type = 'sql', table = 'dst', mode = 'replace' }}"
    ));
    env.run_job(&[]).await.assert_exit_code(3);
    assert_eq!(env.fetch_texts("SELECT item FROM rejects").await, ["4"]);
    env.execute_sql("UPDATE src SET amount = 1").await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!([env.count_rows("rejects").await, env.count_rows("dst").await], [0, 6]);
}

async fn the_table_is_in_the_database_of_the_sink(mut env: TestEnvironment) {
    let sink_env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    env.set_variable("CHUNKLINE_SECRET_SINK", sink_env.get_variable(DATABASE_URL));
    create_source_table(&env).await;
    env.write_job(&format!(
        "{SETTINGS}\nsource = {{ type = 'sql', table = 'src' }}\nprocessors = [{VALIDATION}]
         sink = {{ type = 'sql', url = '${{secrets.sink}}', table = 'dst' }}"
    ));
    env.run_job(&[]).await.assert_exit_code(3);
    env.execute_sql("UPDATE src SET amount = 1 WHERE id < 4").await;
    env.run_job(&[]).await.assert_exit_code(3);
    assert_eq!(list_rejects(&sink_env).await, ["4 zero"]);
    assert_eq!(sink_env.count_rows("dst").await, 5);
}
