//! Incremental sources: by deletion, by mark and by time.

use chunkline_database::Lock;
use chunkline_ledger::Attempt;
use chunkline_tests::{DatabaseKind, TransportKind};

use super::*;
use crate::consuming::{consume_items, read_versions};

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    exactly_the_given_keys_are_deleted_with_the_commit,
    only_rows_with_the_from_value_are_read_and_marked,
    cleanup_in_another_database_is_durable_and_idempotent,
    a_row_that_was_not_read_is_never_deleted,
    invalid_mark_settings_are_rejected,
    a_window_excludes_its_start_and_includes_its_end,
);

async fn consume_and_commit(
    env: &TestEnvironment,
    source: &Arc<dyn Source>,
    keys: &[Key],
) -> Result<u64> {
    let mut transaction = env.database.begin(Lock::Shared("test")).await?;
    let consumable = source.as_consumable().unwrap();
    let consumed_count =
        consumable.consume_in_transaction(&mut transaction, &Vec::from_iter(keys)).await?;
    transaction.commit().await.map(|()| consumed_count)
}

async fn exactly_the_given_keys_are_deleted_with_the_commit(env: TestEnvironment) {
    create_copy_tables(&env, 10_000).await;
    env
        .execute_sql(
            r#"CREATE TABLE t (word VARCHAR(20), n BIGINT, PRIMARY KEY (word, n));
               INSERT INTO t SELECT CASE id % 3 WHEN 0 THEN 'NULL' WHEN 1 THEN '{"a\", b} ' ELSE '' END, id FROM src"#,
        )
        .await;
    let source = open_source(&env, "table = 't', incremental = { by = 'delete' }").await;
    assert!(source.as_consumable().unwrap().is_in_ledger_database());
    assert!(source.identity().ends_with("deleting what it consumes"));
    let keys = read_keys(&source, build_full_range()).await;
    env.execute_sql("INSERT INTO t VALUES ('NULL', 15); DELETE FROM t WHERE n = 20").await;
    assert_eq!(consume_and_commit(&env, &source, &keys).await, Ok(9999));
    assert_eq!(env.fetch_texts("SELECT word || n FROM t").await, ["NULL15"]);
}

async fn only_rows_with_the_from_value_are_read_and_marked(env: TestEnvironment) {
    env
        .execute_sql(
            r"CREATE TABLE t (id BIGINT, state TEXT, done BOOLEAN);
              INSERT INTO t VALUES (1, 'void', true), (1, 'it''s \ {now}', NULL), (2, 'it''s \ {now}', NULL),
                                   (3, NULL, false), (4, 'it''s \ {now}', false), (NULL, 'void', true)",
        )
        .await;
    let mark = r#"{ by = 'mark', field = 'state', from = "it's \\ {now}", to = "?'$1" }"#;
    let source = open_source(&env, &format!("table = 't', key = 'id', incremental = {mark}")).await;
    assert_eq!(source.count().await, Ok(3));
    let boundary =
        source.as_partitioned().unwrap().get_next_boundary(None, 3).await.unwrap().unwrap();
    assert_eq!(boundary.through, 4.into());
    assert_eq!(read_keys(&source, Bounds::Keys(vec![3.into(), 4.into()])).await, [4.into()]);

    env.execute_sql("UPDATE t SET state = 'refunded' WHERE id = 2").await;
    assert_eq!(consume_and_commit(&env, &source, &[1.into(), 2.into()]).await, Ok(1));
    assert_eq!(
        env.fetch_texts("SELECT id || state FROM t WHERE id < 3").await,
        ["1?'$1", "1void", "2refunded"]
    );
    assert_eq!(read_keys(&source, build_full_range()).await, [4.into()]);

    let from_null =
        "table = 't', key = 'id', incremental = { by = 'mark', field = 'done', to = true }";
    let source = open_source(&env, from_null).await;
    assert_eq!(
        consume_and_commit(&env, &source, &read_keys(&source, build_full_range()).await).await,
        Ok(2)
    );
    assert_eq!((source.count().await, env.count_rows("t WHERE done").await), (Ok(0), 4));
}

async fn cleanup_in_another_database_is_durable_and_idempotent(source_env: TestEnvironment) {
    create_copy_tables(&source_env, 3).await;
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    let settings = "table = 'src', url = '${secrets.other}', incremental = { by = 'delete' }";
    let source =
        open_source_at(&env, source_env.get_variable("CHUNKLINE_DATABASE_URL"), settings, None)
            .await
            .unwrap();
    assert!(!source.as_consumable().unwrap().is_in_ledger_database());
    let mut versions = read_versions(&source).await;
    versions.remove(1);
    // A clean-up that was stored without versions is applied by key.
    versions[0].digest = 0;
    source_env.execute_sql("UPDATE src SET name = 'changed' WHERE id = 10").await;
    for attempt in [Attempt::First, Attempt::Repeated] {
        assert_eq!(consume_items(&source, &versions, attempt).await, []);
        assert_eq!(source_env.fetch_texts("SELECT name FROM src").await, ["name 2"]);
    }
}

async fn a_row_that_was_not_read_is_never_deleted(env: TestEnvironment) {
    env.execute_sql("CREATE TABLE t (id BIGINT); INSERT INTO t VALUES (1)").await;
    let source =
        open_source(&env, "table = 't', key = 'id', incremental = { by = 'delete' }").await;
    env.execute_sql("INSERT INTO t VALUES (1)").await;
    let error = consume_and_commit(&env, &source, &[1.into()]).await.unwrap_err();
    assert!(error.to_string().contains("more than once"), "{error}");
    assert_eq!(env.count_rows("t").await, 2);
}

async fn invalid_mark_settings_are_rejected(env: TestEnvironment) {
    env.execute_sql(
        "CREATE TABLE t (id BIGINT PRIMARY KEY, state VARCHAR(4), n SMALLINT, day DATE)",
    )
    .await;
    let mut cases = vec![
        ("by = 'mark', field = 'id', to = 1", "part of the key"),
        ("by = 'mark', field = 'stat', to = 1", "did you mean `state`?"),
        ("by = 'mark', field = 'n', from = 1, to = '01'", "are equal"),
        ("by = 'mark', field = 'n', to = 'done'", "not a 64-bit integer"),
        ("by = 'mark', field = 'n', from = 0.5, to = 2", "would be rounded"),
        ("by = 'mark', field = 'state', to = []", "cannot be a mark"),
        ("by = 'time', field = 'day', lag = '1m'", "is of type date"),
    ];
    if env.database_kind != DatabaseKind::Sqlite {
        cases.push(("by = 'mark', field = 'state', to = 'settled'", "does not fit"));
        cases.push(("by = 'mark', field = 'n', to = 40000", "column `n`"));
    }
    for (incremental, reason) in cases {
        assert_rejected(&env, &format!("table = 't', incremental = {{ {incremental} }}"), reason)
            .await;
    }
    let query = "query = 'SELECT * FROM t', key = 'id', incremental = { by = 'delete' }";
    assert_rejected(&env, query, "not in a `query`").await;
}

async fn a_window_excludes_its_start_and_includes_its_end(env: TestEnvironment) {
    let columns = match env.database_kind {
        DatabaseKind::Mysql => "at TIMESTAMP(3) NULL, clock DATETIME(3)",
        _ => "at TIMESTAMPTZ, clock TIMESTAMP",
    };
    let mut script = format!(
            "CREATE TABLE t (id BIGINT PRIMARY KEY, {columns});
             INSERT INTO t VALUES (1, '2026-03-25 19:00:00+09:00', '2026-03-25T10:00:00'),
                                  (2, '2026-03-25T10:00:00.001Z', '2026-03-25 10:00:00.001'),
                                  (3, '2026-03-25 06:00:00-05:00', '2026-03-25T11:00'),
                                  (4, '2026-03-25 08:00:00.001-03:00', '2026-03-25 11:00:00.001'), (5, NULL, NULL)",
    );
    if env.database_kind == DatabaseKind::Mysql {
        // MariaDB does not accept a UTC offset in a time literal.
        for (zoned_time, utc) in [
            ("19:00:00+09:00", "10:00"),
            ("Z'", "'"),
            ("06:00:00-05:00", "11:00"),
            ("08:00:00.001-03:00", "11:00:00.001"),
        ] {
            script = script.replace(zoned_time, utc);
        }
    }
    env.execute_sql(&script).await;
    let [window_start, window_end] =
        ["2026-03-25T10:00:00Z", "2026-03-25T11:00:00Z"].map(|time| time.parse().unwrap());
    for (relation, field) in
        [("table = 't'", "at"), ("query = 'SELECT * FROM t', key = 'id'", "clock")]
    {
        let settings =
            format!("{relation}, incremental = {{ by = 'time', field = '{field}', lag = '1m' }}");
        for (after, expected) in [(None, &[1, 2, 3][..]), (Some(window_start), &[2, 3])] {
            let window = Some(TimeWindow { after, through: window_end });
            let source = open_source_at(&env, "", &settings, window).await.unwrap();
            let expected = Vec::from_iter(expected.iter().map(|id| Key::from(*id)));
            assert_eq!(source.count().await, Ok(expected.len() as u64));
            assert_eq!(read_keys(&source, build_full_range()).await, expected, "by {field}");
        }
    }
    if env.database_kind == DatabaseKind::Sqlite {
        env.execute_sql("INSERT INTO t (id, at) VALUES (6, '25/03/2026')").await;
        let settings = "table = 't', incremental = { by = 'time', field = 'at', lag = '1m' }";
        assert_rejected(&env, settings, "\"25/03/2026\", which is not a time").await;
    }
}

#[tokio::test]
async fn a_missing_privilege_is_rejected_and_a_kept_row_is_reported() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    create_copy_tables(&env, 1).await;
    let read_only_url =
        format!("{}?options[role]=pg_read_all_data", env.get_variable("CHUNKLINE_DATABASE_URL"));
    let settings = "table = 'src', url = '${secrets.other}', incremental = { by = 'delete' }";
    let error =
        open_source_at(&env, &read_only_url, settings, None).await.err().unwrap().to_string();
    assert!(error.contains("cannot delete rows of `src`: permission denied"), "{error}");

    env.execute_sql(
        "CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
             CREATE TRIGGER keep BEFORE DELETE ON src FOR EACH ROW EXECUTE FUNCTION keep()",
    )
    .await;
    let source = open_source(&env, "table = 'src', incremental = { by = 'delete' }").await;
    let error = consume_and_commit(&env, &source, &[10.into()]).await.unwrap_err();
    assert!(error.to_string().contains("look for a trigger"), "{error}");
}

#[tokio::test]
async fn mysql_finds_keys_in_any_character_set_and_needs_transactions() {
    let env = TestEnvironment::new(DatabaseKind::Mysql, TransportKind::Memory).await;
    env.execute_sql(
        "CREATE TABLE t (word VARCHAR(9) CHARACTER SET latin1, n INT, PRIMARY KEY (word, n))",
    )
    .await;
    for key in ["'word'", "['word', 'n']"] {
        env.execute_sql(r"INSERT INTO t VALUES ('é', 1), ('ü\', 2), ('plain', 3)").await;
        let source = open_source(
            &env,
            &format!("table = 't', key = {key}, incremental = {{ by = 'delete' }}"),
        )
        .await;
        assert_eq!(
            consume_and_commit(&env, &source, &read_keys(&source, build_full_range()).await).await,
            Ok(3)
        );
    }
    env.execute_sql("ALTER TABLE t ENGINE = MyISAM").await;
    assert_rejected(&env, "table = 't', incremental = { by = 'delete' }", "cannot roll back").await;
}
