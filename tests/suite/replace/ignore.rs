//! `on_conflict = "ignore"`.

use super::*;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    stored_rows_and_first_items_are_kept,
);

async fn stored_rows_and_first_items_are_kept(env: TestEnvironment) {
    env.execute_sql(
        "CREATE TABLE owners (id INTEGER PRIMARY KEY); INSERT INTO owners VALUES (1);
         CREATE TABLE dst (code VARCHAR(9) PRIMARY KEY, name VARCHAR(9) UNIQUE, owner INTEGER,
                           FOREIGN KEY (owner) REFERENCES owners (id));
         INSERT INTO dst VALUES ('a', 'stored', 1)",
    )
    .await;
    let read_rows = async || fetch_joined_values(&env, "code || name", "dst").await;
    write_input(&env, "code,name,owner a,1,1 b,2,7 c,3,1 c,4,1 b,5,1 c,6,1 a,7,1 b,8,1 d,9,1");
    write_file_job(&env, "skip_limit = 1", "key = 'code', on_conflict = 'ignore'");
    // The first item of `b` fails, and so commits after the later ones.
    env.run_job(&["--limit=2"]).await.assert_exit_code(4);
    env.run_job(&[]).await.assert_exit_code(3);
    assert_eq!(read_rows().await, "astored b5 c3 d9");
    env.execute_sql("INSERT INTO owners VALUES (7)").await;
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([9, 0, 0]);
    assert_eq!(read_rows().await, "astored b2 c3 d9");

    write_input(&env, "code,name,owner c,x,1 e,y,1 d,9,1");
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(read_rows().await, "astored b2 c3 d9 ey");
}
