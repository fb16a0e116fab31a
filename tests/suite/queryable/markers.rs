//! Source markers detect a table that was replaced or truncated, or that belongs to another database. They accept
//! ordinary changes.

use chunkline_core::error::Class;
use chunkline_database::Access;
use chunkline_ledger::source_marker::SourceMarker;
use chunkline_tests::TransportKind;

use super::*;
use crate::fixtures::source::try_read_items;
use crate::fixtures::{DATABASE_URL, expire_heartbeats};

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    ordinary_changes_and_rewrites_are_accepted,
    a_truncation_is_detected_by_a_read_and_by_a_resume,
    a_truncation_under_a_query_or_a_view_is_detected,
    a_stale_copy_that_holds_the_greatest_keys_is_rejected,
    only_an_ordinary_table_is_plain,
);

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory]:
    a_reload_is_rejected_unless_the_content_is_the_same,
);

on_each!([postgres = Postgres + Rabbit, mysql = Mysql + Rabbit, sqlite = Sqlite + Rabbit]:
    a_consumer_on_a_stale_copy_completes_no_chunk,
);

const TABLE_SETTING: &str = "table = 'src'";
const SOURCE_REPLACED_CODE: &str = "[source_replaced]";

async fn create_marker(source: &Arc<dyn Source>) -> SourceMarker {
    source.create_marker().await.unwrap().unwrap()
}

#[track_caller]
fn assert_fails_with<T: std::fmt::Debug>(result: Result<T>, expected: &str) {
    let error = result.unwrap_err();
    assert!(error.to_string().contains(expected), "{error}");
}

async fn ordinary_changes_and_rewrites_are_accepted(env: TestEnvironment) {
    create_copy_tables(&env, 100).await;
    let marker = create_marker(&open_source(&env, TABLE_SETTING).await).await;
    let rewrites = match env.database_kind {
        DatabaseKind::Postgres => {
            ["VACUUM FULL src", "ALTER TABLE src ADD extra float DEFAULT random()"]
        }
        DatabaseKind::Mysql => {
            ["ALTER TABLE src FORCE", "ALTER TABLE src ADD extra INT, ALGORITHM = COPY"]
        }
        DatabaseKind::Sqlite => ["VACUUM", "ALTER TABLE src ADD extra INT"],
    };
    let writes =
        "DELETE FROM src WHERE id < 500 OR id = 1000; UPDATE src SET name = 'x' WHERE id > 950";
    for change_sql in [writes, rewrites[0], rewrites[1], "UPDATE src SET name = 'y'"] {
        env.execute_sql(change_sql).await;
        assert_eq!(
            open_source(&env, TABLE_SETTING).await.verify_marker(&marker).await,
            Ok(()),
            "{change_sql}"
        );
    }
}

async fn a_truncation_is_detected_by_a_read_and_by_a_resume(env: TestEnvironment) {
    create_copy_tables(&env, 100).await;
    env.write_job(&build_copy_job("chunk_size = 10"));
    env.start_run_with_crash_point("after-commit", &[])
        .wait_for_exit()
        .await
        .assert_crashed_at("after-commit");
    let source = open_source(&env, TABLE_SETTING).await;
    create_marker(&source).await;

    env.execute_sql(if env.database_kind == DatabaseKind::Sqlite {
        "DELETE FROM src"
    } else {
        "TRUNCATE src"
    })
    .await;
    for reload_sql in ["SELECT 1", "INSERT INTO src VALUES (10, 'name 1')"] {
        env.execute_sql(reload_sql).await;
        assert_fails_with(
            try_read_items(&source, Bounds::range(None, Some(100.into()))).await,
            SOURCE_REPLACED_CODE,
        );
        assert_fails_with(
            source.as_partitioned().unwrap().get_next_boundary(None, 10).await,
            SOURCE_REPLACED_CODE,
        );
    }
    expire_heartbeats(&env).await;
    env.run_job(&[]).await.assert_exit_code(2).assert_error_code("source_replaced");
}

async fn a_reload_is_rejected_unless_the_content_is_the_same(env: TestEnvironment) {
    create_copy_tables(&env, 5).await;
    let source = open_source(&env, TABLE_SETTING).await;
    let marker = create_marker(&source).await;
    env.execute_sql("CREATE TABLE saved AS SELECT * FROM src").await;

    // A read may have seen the table before the reload ended, so it fails with a transient error, and its retry
    // succeeds.
    env.execute_sql("TRUNCATE src; INSERT INTO src SELECT * FROM saved").await;
    assert_eq!(
        try_read_items(&source, build_full_range()).await.unwrap_err().class(),
        Class::Transient
    );
    assert_eq!(read_items(&source, build_full_range()).await.len(), 5);

    env.execute_sql("TRUNCATE src; INSERT INTO src SELECT id, 'other' FROM saved").await;
    assert_fails_with(source.verify_marker(&marker).await, SOURCE_REPLACED_CODE);
}

async fn a_stale_copy_that_holds_the_greatest_keys_is_rejected(env: TestEnvironment) {
    let stale_env = TestEnvironment::new(env.database_kind, TransportKind::Memory).await;
    create_copy_tables(&env, 100).await;
    create_copy_tables(&stale_env, 100).await;
    env.execute_sql("UPDATE src SET name = 'changed' WHERE id = 10").await;
    let sources = [
        TABLE_SETTING,
        "query = 'SELECT * FROM src', key = 'id'",
        "table = 'src', incremental = { by = 'delete' }",
    ];
    for settings in sources {
        let settings = format!("url = '${{secrets.other}}', {settings}");
        let open_source_in = async |target: &TestEnvironment| {
            open_source_at(&env, target.get_variable(DATABASE_URL), &settings, None).await.unwrap()
        };
        let marker = create_marker(&open_source_in(&env).await).await;
        assert_fails_with(
            open_source_in(&stale_env).await.verify_marker(&marker).await,
            "another database",
        );
        assert_eq!(open_source_in(&env).await.verify_marker(&marker).await, Ok(()));
    }
}

async fn a_consumer_on_a_stale_copy_completes_no_chunk(mut env: TestEnvironment) {
    let live_env = TestEnvironment::new(env.database_kind, TransportKind::Memory).await;
    let stale_env = TestEnvironment::new(env.database_kind, TransportKind::Memory).await;
    create_copy_tables(&live_env, 100).await;
    create_copy_tables(&stale_env, 100).await;
    live_env.execute_sql("UPDATE src SET name = 'changed' WHERE id = 10").await;
    let source = "\"src\", url = \"${secrets.shop}\", partition = \"range\"";
    env.write_job(&build_copy_job("chunk_size = 10").replace("\"src\"", source));
    env.set_variable("CHUNKLINE_SECRET_SHOP", stale_env.get_variable(DATABASE_URL));
    let _consumers = env.start_consumers(1).await;
    env.set_variable("CHUNKLINE_SECRET_SHOP", live_env.get_variable(DATABASE_URL));
    env.run_job(&[]).await.assert_exit_code(1).assert_error_code("source_database_mismatch");
    assert_eq!(env.count_rows("chunkline_completions").await, 0);
}

async fn a_truncation_under_a_query_or_a_view_is_detected(env: TestEnvironment) {
    create_copy_tables(&env, 100).await;
    env.execute_sql("CREATE VIEW pending AS SELECT * FROM src WHERE name <> 'done'").await;
    let view_source = open_source(&env, "table = 'pending', key = 'id'").await;
    let query_source = open_source(&env, "query = 'SELECT id FROM pending', key = 'id'").await;
    let markers = [create_marker(&view_source).await, create_marker(&query_source).await];

    env.execute_sql("UPDATE src SET name = 'done'").await;
    for (source, marker) in [&view_source, &query_source].into_iter().zip(&markers) {
        assert_eq!(source.verify_marker(marker).await, Ok(()));
    }
    env.execute_sql("DELETE FROM src").await;
    for source in [&view_source, &query_source] {
        assert_fails_with(try_read_items(source, build_full_range()).await, SOURCE_REPLACED_CODE);
    }
}

async fn only_an_ordinary_table_is_plain(env: TestEnvironment) {
    create_copy_tables(&env, 1).await;
    let trigger = match env.database_kind {
        DatabaseKind::Postgres => "EXECUTE FUNCTION suppress_redundant_updates_trigger()",
        DatabaseKind::Mysql => "SET NEW.id = 1",
        DatabaseKind::Sqlite => "BEGIN SELECT 1; END",
    };
    env.execute_sql("CREATE VIEW names AS SELECT name FROM src").await;
    env.execute_sql(&format!("CREATE TRIGGER audit BEFORE UPDATE ON dst FOR EACH ROW {trigger}"))
        .await;
    let mut connection = env.database.acquire_connection(Access::Read).await.unwrap();
    for (name, expected) in [("src", true), ("dst", false), ("names", false)] {
        let table =
            connection.describe_table(&name.to_owned().try_into().unwrap()).await.unwrap().unwrap();
        assert_eq!(connection.is_plain_table(&table).await, Ok(expected), "{name}");
    }
}
