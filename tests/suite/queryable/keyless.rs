//! A table with no key.

use super::*;
use crate::fixtures::expire_heartbeats;
use crate::fixtures::source::try_read_items;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    duplicates_and_nulls_are_copied_once_across_a_crash,
    bounds_are_rejected_once_the_rows_before_them_change,
);

async fn create_log_table(env: &TestEnvironment) {
    create_copy_tables(env, 4000).await;
    env.execute_sql(
        "CREATE TABLE log (source BIGINT, word TEXT);
             INSERT INTO log SELECT nullif(id % 7, 0), CASE WHEN id % 3 > 0 THEN 'x' END FROM src",
    )
    .await;
}

async fn duplicates_and_nulls_are_copied_once_across_a_crash(env: TestEnvironment) {
    create_log_table(&env).await;
    env.write_job(
        "[[steps]]
         name = 'copy'
         chunk_size = 110
         source = { type = 'sql', table = 'log' }
         sink = { type = 'sql', table = 'copied' }",
    );
    for crash_point in ["after-plan-write", "after-commit"] {
        env.start_run_with_crash_point(crash_point, &[])
            .wait_for_exit()
            .await
            .assert_crashed_at(crash_point);
        expire_heartbeats(&env).await;
    }
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([4000, 0, 0]);
    let build_query =
        |table| format!("SELECT coalesce(source, -1) || coalesce(word, '-') FROM {table}");
    env.assert_same_rows(&build_query("copied"), &build_query("log")).await;
}

async fn bounds_are_rejected_once_the_rows_before_them_change(env: TestEnvironment) {
    create_log_table(&env).await;
    let source = open_source(&env, "table = 'log', where = 'source IS NOT NULL'").await;
    let items = read_items(&source, build_full_range()).await;
    assert_eq!(items.len() as i64, env.count_rows("log WHERE source IS NOT NULL").await);
    let get_key = |index: usize| items[index].key.clone();
    let cases = [
        (Bounds::range(Some(get_key(99)), None), items[100..].to_vec()),
        (Bounds::range(Some(get_key(9)), Some(get_key(99))), items[10..100].to_vec()),
        (Bounds::Keys(vec![get_key(3), get_key(99)]), vec![items[3].clone(), items[99].clone()]),
    ];
    for (bounds, expected) in &cases {
        assert_eq!(read_items(&source, bounds.clone()).await, *expected);
    }
    for change in ["UPDATE log SET word = 'y' WHERE source < 4", "DELETE FROM log"] {
        env.execute_sql(change).await;
        for (bounds, _) in &cases {
            let error = try_read_items(&source, bounds.clone()).await.unwrap_err();
            assert!(error.to_string().contains("[keyless_source_changed]"), "{error}");
        }
    }
    assert_rejected(&env, "table = 'log', partition = 'range'", "no primary key").await;
    assert_rejected(&env, "query = 'SELECT * FROM src', where = 'true'", "[where_requires_table]")
        .await;
}
