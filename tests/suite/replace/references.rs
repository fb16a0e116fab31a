//! `replace` of a table that foreign keys reference.

use chunkline_tests::{DatabaseKind, TransportKind};

use super::*;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    rows_that_reference_a_replaced_key_are_kept,
    a_table_that_references_itself_is_replaced,
);

async fn rows_that_reference_a_replaced_key_are_kept(env: TestEnvironment) {
    env.execute_sql(
        "CREATE TABLE dst (id INTEGER PRIMARY KEY, code VARCHAR(9) UNIQUE, day INTEGER);
         CREATE TABLE orders (item INTEGER, FOREIGN KEY (item) REFERENCES dst (id) ON DELETE CASCADE);
         CREATE TABLE holds (item INTEGER, FOREIGN KEY (item) REFERENCES dst (id));
         INSERT INTO dst VALUES (1, 'a', 1), (2, 'b', 1), (3, 'c', 1), (8, 'h', 2);
         INSERT INTO orders VALUES (1), (2), (3), (8);
         INSERT INTO holds VALUES (3)",
    )
    .await;
    let read_rows = async || fetch_joined_values(&env, "id || code", "dst").await;
    write_file_job(&env, "skip_limit = 2", "mode = 'replace', where = 'day = :day'");
    // Row 4 reuses the code of deleted row 3. The next line duplicates key 1, and the line after it has key 8, which
    // belongs to another day.
    write_input(&env, "id,code,day 1,x,1 4,c,1 1,y,1 8,z,1 2,b,1");
    env.run_job(&[]).await.assert_exit_code(1).assert_error_code("sink_delete_failed");
    assert_eq!(read_rows().await, "1a 2b 3c 8h");

    env.execute_sql("DELETE FROM holds").await;
    let run = env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([3, 0, 2]).run_id();
    assert_eq!(list_failed_items(&env, &run).await, ["4", "5"]);
    assert_eq!(read_rows().await, "1x 2b 4c 8h");
    assert_eq!(fetch_joined_values(&env, "item", "orders").await, "1 2 8");

    // The item with the key 2 fails before it is staged, so its key is not known and nothing is deleted.
    write_input(&env, "id,code,day 1,w,1 2,b,invalid");
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([1, 0, 1]);
    assert_eq!(read_rows().await, "1w 2b 4c 8h");
    write_input(&env, "id,code,day 1,w,1 2,v,1");
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(read_rows().await, "1w 2v 8h");
    assert_eq!(fetch_joined_values(&env, "item", "orders").await, "1 2 8");
}

async fn a_table_that_references_itself_is_replaced(env: TestEnvironment) {
    env.execute_sql(
        "CREATE TABLE dst (id INTEGER PRIMARY KEY, parent INTEGER, FOREIGN KEY (parent) REFERENCES dst (id));
         INSERT INTO dst VALUES (1, NULL), (2, 1), (3, 2)",
    )
    .await;
    // Each parent is in a later chunk than its child, and the old parents are deleted.
    write_input(&env, "id,parent 3,4 7,99 4,5 8,5 5,");
    write_file_job(&env, "skip_limit = 1", "mode = 'replace'");
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([4, 0, 1]);
    assert_eq!(
        fetch_joined_values(&env, "id || ':' || coalesce(parent, 0)", "dst").await,
        "3:4 4:5 5:0 8:5"
    );
}

#[tokio::test]
async fn a_foreign_key_from_a_hidden_mysql_database_is_enforced() {
    let env = TestEnvironment::new(DatabaseKind::Mysql, TransportKind::Memory).await;
    let hidden_env = TestEnvironment::new(DatabaseKind::Mysql, TransportKind::Memory).await;
    let name = &env.name;
    let account = Account::create(&env, None).await;
    env.execute_sql(&format!(
        "CREATE TABLE dst (id INTEGER PRIMARY KEY, code VARCHAR(9));
         INSERT INTO dst VALUES (1, 'a'), (2, 'b');
         GRANT ALL ON {name}.* TO {name}"
    ))
    .await;
    hidden_env
        .execute_sql(&format!(
            "CREATE TABLE orders (item INTEGER, FOREIGN KEY (item) REFERENCES {name}.dst (id) ON DELETE CASCADE);
             INSERT INTO orders VALUES (1), (2)"
        ))
        .await;
    write_file_job(&env, "", "mode = 'replace'");
    write_input(&env, "id,code 1,x 3,c");
    env.run_job(&["--database", &account.url]).await.assert_exit_code(0);
    assert_eq!(fetch_joined_values(&env, "id || code", "dst").await, "1x 3c");
    assert_eq!(fetch_joined_values(&hidden_env, "item", "orders").await, "1");
    hidden_env.execute_sql("DROP TABLE orders").await;

    // A table with no primary key can be referenced through another index, but not if it has none.
    env.execute_sql(
        "DROP TABLE dst; CREATE TABLE dst (id INTEGER, code VARCHAR(9), UNIQUE KEY by_id (id))",
    )
    .await;
    let arguments = ["--database", &account.url, "--again"];
    env.run_job(&arguments).await.assert_exit_code(2).assert_error_code("sink_key_missing");
    env.execute_sql("DROP INDEX by_id ON dst").await;
    env.run_job(&arguments).await.assert_exit_code(0);
    assert_eq!(fetch_joined_values(&env, "id || code", "dst").await, "1x 3c");
}
