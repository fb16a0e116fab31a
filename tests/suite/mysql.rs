//! Behaviour specific to MySQL and MariaDB.

use chunkline_core::item::Key;
use chunkline_database::{Access, Connection, Database, Lock, Relation};
use chunkline_ledger::Ledger;
use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind};
use futures::StreamExt;
use nix::sys::signal::Signal;

use crate::fixtures::*;

async fn create_environment() -> TestEnvironment {
    TestEnvironment::new(DatabaseKind::Mysql, TransportKind::Memory).await
}

fn build_job(source: &str, sink: &str) -> String {
    format!(
        "[[steps]]\nname = 'copy'\nskip_limit = 99\nsource = {{ {source} }}\nsink = {{ type = 'sql', {sink} }}"
    )
}

const TABLE_SOURCE: &str = "type = 'sql', table = 'src'";
const FILE_SOURCE: &str = "type = 'file', path = 'in.csv'";

/// Each column type, with its test values as SQL literals.
const VALUES_BY_COLUMN_TYPE: &[(&str, &[&str])] = &[
    (
        "DECIMAL(65,30)",
        &["-99999999999999999999999999999999999.999999999999999999999999999999", "1.5"],
    ),
    ("BIGINT UNSIGNED", &["18446744073709551615", "0"]),
    ("INT UNSIGNED", &["4294967295"]),
    ("MEDIUMINT", &["-8388608"]),
    ("TINYINT(1)", &["2", "-128", "true"]),
    ("TINYINT(1) UNSIGNED", &["255"]),
    ("BIT(1)", &["1", "0"]),
    ("BIT(64)", &["18446744073709551615", "5"]),
    ("YEAR", &["2155", "0"]),
    ("FLOAT", &["0.1", "16777215", "1e-30"]),
    ("DOUBLE", &["0.30000000000000004e0", "1.7976931348623157e308"]),
    ("TIME(6)", &["'838:59:59'", "'-00:00:00.5'", "'23:59:59.000001'", "'00:00:00'"]),
    ("DATE", &["'0000-00-00'", "'2026-00-00'", "'9999-12-31'", "'0001-01-01'"]),
    ("DATETIME(6)", &["'0000-00-00 00:00:00'", "'2999-01-01 00:00:00.000001'", "'2026-03-25'"]),
    ("TIMESTAMP(6) NULL", &["'2038-01-19 03:14:07.999999'", "'0000-00-00 00:00:00'"]),
    ("VARCHAR(9) COLLATE utf8mb4_bin", &["'🌧 \\'' '", "''", "char(0)"]),
    ("VARCHAR(9) CHARACTER SET latin1", &["'café'"]),
    ("BINARY(3)", &["x'00ff00'"]),
    ("BLOB", &["x''", "x'c328'"]),
    ("JSON", &["'{\"a\": [1.5, 18446744073709551615, \"🌧\"]}'", "'null'"]),
    ("ENUM('2', 'b', '1')", &["'1'", "'b'"]),
    ("SET('a', 'b')", &["'a,b'", "''"]),
    ("GEOMETRY", &["ST_GeomFromText('POINT(1 2)', 4326)"]),
];

#[tokio::test]
async fn every_mysql_type_is_copied_unchanged() {
    let env = create_environment().await;
    let columns = VALUES_BY_COLUMN_TYPE
        .iter()
        .enumerate()
        .map(|(index, (column_type, _))| format!(", c{index} {column_type}"));
    env.execute_sql(&format!(
        "CREATE TABLE src (id INT AUTO_INCREMENT PRIMARY KEY{})",
        String::from_iter(columns)
    ))
    .await;
    for row_index in 0..5 {
        let values = VALUES_BY_COLUMN_TYPE
            .iter()
            .map(|(_, values)| format!(", {}", values.get(row_index).unwrap_or(&"NULL")));
        env.execute_sql(&format!(
            "INSERT INTO src VALUES ({row_index}{})",
            String::from_iter(values)
        ))
        .await;
    }
    for (source, mode) in [
        (TABLE_SOURCE, "mode = 'insert'"),
        (TABLE_SOURCE, "mode = 'upsert', key = 'id'"),
        ("type = 'sql', query = 'SELECT * FROM src', key = 'id'", "mode = 'insert'"),
    ] {
        env.execute_sql("DROP TABLE IF EXISTS dst; CREATE TABLE dst LIKE src").await;
        env.write_job(&build_job(source, &format!("table = 'dst', {mode}")));
        env.run_job(&["--again"]).await.assert_exit_code(0).assert_item_counts([5, 0, 0]);
        for (index, (column_type, _)) in VALUES_BY_COLUMN_TYPE.iter().enumerate() {
            let identical_rows = format!(
                "src JOIN dst USING (id) WHERE src.c{index} <=> dst.c{index} AND hex(src.c{index}) <=> hex(dst.c{index})"
            );
            assert_eq!(env.count_rows(&identical_rows).await, 5, "{column_type} from {source}");
        }
    }
}

#[tokio::test]
async fn a_created_table_keeps_the_types_that_mysql_lacks() {
    let (mut postgres, mut mysql) = (
        TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await,
        create_environment().await,
    );
    mysql.set_variable("CHUNKLINE_SECRET_OTHER", postgres.get_variable("CHUNKLINE_DATABASE_URL"));
    postgres.set_variable("CHUNKLINE_SECRET_OTHER", mysql.get_variable("CHUNKLINE_DATABASE_URL"));
    postgres
        .execute_sql(
            "CREATE TABLE src AS SELECT k, true AS flag, timestamptz '2999-01-01 09:00+09' AS at, md5(k)::uuid AS id,
                 jsonb '{\"n\": 12345678901234567890.12}' AS doc, 1.5::numeric(12,2) AS money, time '23:59:59.999999' AS clock
             FROM unnest(ARRAY['a', 'A', 'a ', 'á']) AS k",
        )
        .await;
    let remote_source = "type = 'sql', url = '${secrets.other}', key = 'k'";
    mysql.write_job(&build_job(
        &format!("{remote_source}, table = 'src'"),
        "table = 'there', mode = 'upsert', key = 'k'",
    ));
    mysql.run_job(&[]).await.assert_exit_code(0);
    postgres.write_job(&build_job(
        &format!("{remote_source}, query = 'SELECT * FROM there'"),
        "table = 'back'",
    ));
    postgres.run_job(&[]).await.assert_exit_code(0);
    postgres.assert_same_rows("SELECT back::text FROM back", "SELECT src::text FROM src").await;
}

#[tokio::test]
async fn a_value_is_never_truncated_or_corrupted() {
    let env = create_environment().await;
    let invalid_values = [
        ("SMALLINT", "40000"),
        ("INT UNSIGNED", "-1"),
        ("VARCHAR(3)", "abcd"),
        ("TINYTEXT", &"x".repeat(256)),
        ("VARCHAR(3) CHARACTER SET utf8mb3", "🌧"),
        ("VARCHAR(3) CHARACTER SET latin1", "날"),
        ("VARBINARY(1)", "\\x0001"),
        ("DECIMAL(4,2)", "100"),
        ("DECIMAL(4,2)", &"9".repeat(100)),
        ("DECIMAL(65,30)", "1e-31"),
        ("DOUBLE", "NaN"),
        ("FLOAT", "1e39"),
        ("FLOAT", "1e-300"),
        ("TIMESTAMP NULL", "2200-01-01 00:00Z"),
        ("YEAR", "26"),
        ("BIT(2)", "4"),
        ("ENUM('a', 'b')", "c"),
        ("ENUM('a', 'b')", "2"),
        ("SET('a', 'b')", "c"),
        ("JSON", "{"),
        ("POINT", "abc"),
        ("INT CHECK (v > 0)", "0"),
    ];
    for (column_type, value) in invalid_values {
        env.execute_sql(&format!(
            "DROP TABLE IF EXISTS dst; CREATE TABLE dst (id INT, v {column_type})"
        ))
        .await;
        env.write_job(&build_job(FILE_SOURCE, "table = 'dst'"));
        env.write_file("in.csv", format!("id,v\n1,\n2,{value}\n3,\n"));
        let run_output = env.run_job(&["--again"]).await;
        assert_eq!(
            (run_output.code, env.count_rows("dst").await),
            (Some(3), 2),
            "{value} in {column_type}: {run_output:?}"
        );
    }
    env.execute_sql("DROP TABLE dst; CREATE TABLE dst (v DECIMAL(4,2))").await;
    env.write_file("in.csv", "v\n1.010\n");
    env.run_job(&["--again"]).await.assert_exit_code(0);
    assert_eq!(env.fetch_texts("SELECT concat(v) FROM dst").await, ["1.01"]);
}

#[tokio::test]
async fn a_key_of_any_type_supports_retry_or_is_rejected() {
    let env = create_environment().await;
    create_copy_tables(&env, 12).await;
    let prepare_keyed_job = async |column_type: &str, value: &str| {
        let script = format!(
            "DROP TABLE IF EXISTS keyed, dst; CREATE TABLE keyed (k {column_type}, n INT, PRIMARY KEY (k, n));
             INSERT INTO keyed SELECT {value}, n FROM (SELECT id DIV 10 AS n FROM src) AS numbers;
             CREATE TABLE dst (k {column_type}, n INT, CONSTRAINT odd CHECK (n % 2 = 1))"
        );
        env.execute_sql(&script).await;
        env.write_job(
            &(build_job("type = 'sql', table = 'keyed'", "table = 'dst'") + "\nchunk_size = 5"),
        );
    };
    for (column_type, value) in [
        ("DECIMAL(65,30)", "10000000000000000000000000 + n * 0.000000000000000000000000000001"),
        ("BIGINT UNSIGNED", "18446744073709551615 - n"),
        ("DOUBLE", "n / 7e0"),
        ("TIMESTAMP(6)", "TIMESTAMP '2026-03-25 00:00:00' + INTERVAL n MICROSECOND"),
        ("TIME", "sec_to_time((n - 6) * 36000)"),
        ("YEAR", "2000 + n"),
        ("VARCHAR(9) CHARACTER SET latin1", "elt(n % 4 + 1, 'a', 'B', 'é', '\\') || n"),
        ("VARBINARY(9)", "unhex(hex(250 + n))"),
    ] {
        prepare_keyed_job(column_type, value).await;
        env.run_job(&["--again"]).await.assert_exit_code(3).assert_item_counts([6, 0, 6]);
        env.execute_sql("ALTER TABLE dst DROP CONSTRAINT odd").await;
        env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([12, 0, 0]);
        assert_eq!(env.count_rows("keyed JOIN dst USING (k, n)").await, 12, "{column_type}");
    }
    for (column_type, value) in
        [("ENUM('b', 'a')", "'a'"), ("SET('b', 'a')", "'a'"), ("FLOAT", "n / 7")]
    {
        prepare_keyed_job(column_type, value).await;
        env.run_job(&["--again"])
            .await
            .assert_exit_code(2)
            .assert_output_contains("does not sort `k` as it compares");
        env.write_job(&build_job(
            "type = 'sql', query = 'SELECT * FROM keyed', key = ['k', 'n']",
            "table = 'dst'",
        ));
        env.run_job(&["--again"])
            .await
            .assert_exit_code(2)
            .assert_output_contains("does not sort `k` as it compares");
    }
    env.execute_sql("UPDATE src SET name = repeat('x', 20000) || id").await;
    env.write_job(&build_job("type = 'sql', table = 'src', key = 'name'", "table = 'other'"));
    env.run_job(&["--again"])
        .await
        .assert_exit_code(2)
        .assert_error_code("source_key_too_long_to_sort");
}

#[tokio::test]
async fn pages_follow_the_collation_of_their_key() {
    let env = create_environment().await;
    create_copy_tables(&env, 25_000).await;
    env
        .execute_sql(
            "CREATE TABLE keyed (k VARCHAR(9) COLLATE utf8mb4_general_ci, id BIGINT, PRIMARY KEY (k, id));
             INSERT INTO keyed SELECT elt(id DIV 10 % 5 + 1, 'a', 'B', 'b', 'Á', 'b '), id FROM src",
        )
        .await;
    env.write_job(&build_job("type = 'sql', table = 'keyed'", "table = 'copied'"));
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([25_000, 0, 0]);
    env.assert_same_rows("SELECT k || id FROM copied", "SELECT k || id FROM keyed").await;
}

#[tokio::test]
async fn paging_by_a_composite_key_scans_no_earlier_rows() {
    let env = create_environment().await;
    create_copy_tables(&env, 5000).await;
    env.execute_sql(
        "CREATE TABLE keyed (k VARCHAR(9) CHARACTER SET latin1, id BIGINT, PRIMARY KEY (k, id));
             INSERT INTO keyed SELECT 'é\\' || (id DIV 10 % 5), id FROM src",
    )
    .await;
    let mut connection = env.database.acquire_connection(Access::Read).await.unwrap();
    let table =
        connection.describe_table(&"keyed".to_owned().try_into().unwrap()).await.unwrap().unwrap();
    let relation = Relation::from_table(&table);
    let build_key = |id: i64| Key(vec!["é\\4".into(), id.into()].into());
    for is_retry in [false, true] {
        let mut select = relation.select(0..2);
        let condition = match is_retry {
            false => select.compare_key(&[0, 1], ">", &build_key(49_900)),
            true => select.match_keys(&[0, 1], &[build_key(40), build_key(90)]),
        };
        select.push_clause(&format!("WHERE {condition} ORDER BY k, id LIMIT 9"));
        let initial_scan_count = count_scanned_rows(&mut connection).await;
        assert_eq!(connection.select(&select).await.unwrap().count().await, 2);
        assert!(count_scanned_rows(&mut connection).await - initial_scan_count < 9, "{condition}");
    }
}

async fn count_scanned_rows(connection: &mut Connection) -> i64 {
    let status = connection
        .fetch::<(String, String)>("SHOW SESSION STATUS LIKE 'Handler_read_next'", &[])
        .await;
    status.unwrap()[0].1.parse().unwrap()
}

#[tokio::test]
async fn a_query_is_parsed_with_mysql_syntax() {
    let env = create_environment().await;
    create_copy_tables(&env, 2).await;
    let query = r#"SELECT id, "name" AS quoted, 0 || 1 AS either, 'it\'s :x $1' AS `a b` FROM src WHERE id > :least # ?"#;
    let source = format!("type = 'sql', query = '''{query}''', key = 'id'");
    env.write_job(&format!(
        "params = {{ least = {{ default = 10 }} }}\n{}",
        build_job(&source, "table = 'copied'")
    ));
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(
        env.fetch_texts("SELECT id || quoted || either || `a b` FROM copied").await,
        ["20name1it's :x $1"]
    );
}

#[tokio::test]
async fn a_table_with_an_unsupported_engine_index_or_type_is_rejected() {
    let env = create_environment().await;
    create_copy_tables(&env, 3).await;
    let upsert_settings = "table = 'dst', mode = 'upsert', key = 'name'";
    for (table_definition, reason) in [
        ("(id INT, name CHAR(9) UNIQUE) ENGINE = MyISAM", "MyISAM, cannot roll back"),
        ("(id INT, name CHAR(9) UNIQUE) ENGINE = MEMORY", "MEMORY, cannot roll back"),
        ("(id INT, name CHAR(9), UNIQUE (name(2)))", "on exactly the `key`"),
        ("(id INT, name CHAR(9), UNIQUE (name, id))", "on exactly the `key`"),
        (
            "(id INT AUTO_INCREMENT PRIMARY KEY, name CHAR(9) UNIQUE)",
            "`PRIMARY` could have it change",
        ),
    ] {
        env.execute_sql(&format!("DROP TABLE dst; CREATE TABLE dst {table_definition}")).await;
        env.write_job(&build_job(TABLE_SOURCE, upsert_settings));
        env.run_job(&[]).await.assert_exit_code(2).assert_output_contains(reason);
    }
    env.write_job(&build_job(TABLE_SOURCE, "table = 'created', columns = { id = 'date' }"));
    env.run_job(&[]).await.assert_exit_code(2).assert_output_contains("its column of type date");
    let created_table_rows =
        "information_schema.tables WHERE table_schema = database() AND table_name = 'created'";
    assert_eq!(
        (env.count_rows(created_table_rows).await, env.count_rows("chunkline_runs").await),
        (0, 0)
    );

    // An AUTO_INCREMENT id that the server generates cannot conflict with an existing row.
    env.write_job(&build_job(
        "type = 'sql', query = 'SELECT name FROM src', key = 'name'",
        upsert_settings,
    ));
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([3, 0, 0]);
    env.execute_sql("ALTER TABLE chunkline_completions ENGINE = MyISAM, MODIFY run CHAR(99)").await;
    env.run_job(&["--again"])
        .await
        .assert_exit_code(2)
        .assert_output_contains("`chunkline_completions` cannot roll back");
}

#[tokio::test]
async fn an_interrupted_migration_is_finished() {
    let env = create_environment().await;
    Ledger::open(&env.database).await.unwrap();
    env.execute_sql("DELETE FROM chunkline_ledger; DROP TABLE chunkline_completions; DROP INDEX chunkline_runs_by_status ON chunkline_runs").await;
    create_copy_tables(&env, 10).await;
    env.write_job(&build_copy_job(""));
    env.run_job(&[]).await.assert_exit_code(0);
    assert_copied_exactly_once(&env).await;
}

#[tokio::test]
async fn an_exclusive_lock_waits_for_every_shared_lock_and_for_no_other_database() {
    let (env, other_env) = (create_environment().await, create_environment().await);
    let second_database = Database::open(env.get_variable("CHUNKLINE_DATABASE_URL")).await.unwrap();
    let first_reader = env.database.begin(Lock::Shared("x")).await.unwrap();
    let second_reader = env.database.begin(Lock::Shared("x")).await.unwrap();
    other_env.database.begin(Lock::Exclusive("x")).await.unwrap().commit().await.unwrap();

    let exclusive_lock_task =
        tokio::spawn(async move { second_database.begin(Lock::Exclusive("x")).await.map(drop) });
    for reader in [first_reader, second_reader] {
        env.wait_for_row_count(
            1,
            "information_schema.processlist WHERE db = database() AND state = 'User lock'",
        )
        .await;
        assert!(!exclusive_lock_task.is_finished());
        reader.commit().await.unwrap();
    }
    exclusive_lock_task.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_deadlock_retries_the_whole_commit() {
    let env = create_environment().await;
    create_copy_tables(&env, 2).await;
    env.execute_sql("ALTER TABLE dst ADD PRIMARY KEY (id); CREATE TABLE ballast (id INT)").await;
    // The server resolves a deadlock by rolling back the smaller transaction, so `padding_rows` makes this one larger.
    let mut other_transaction = env.database.begin(Lock::Shared("rival")).await.unwrap();
    let padding_rows = "(1),".repeat(1000);
    other_transaction
        .execute_script(&format!(
            "INSERT INTO ballast VALUES {padding_rows} (1); INSERT INTO dst (id) VALUES (20)"
        ))
        .await
        .unwrap();
    env.write_job(&build_copy_job(""));
    let producer = env.start_run(&[]);
    env.wait_for_row_count(1, "information_schema.processlist WHERE db = database() AND time > 1 AND info LIKE 'INSERT INTO %`dst`%'").await;
    other_transaction.execute_script("INSERT INTO dst (id) VALUES (10)").await.unwrap();
    other_transaction.rollback().await.unwrap();
    producer.wait_for_exit().await.assert_exit_code(0).assert_output_contains("Deadlock");
    assert_copied_exactly_once(&env).await;
}

#[tokio::test]
async fn a_frozen_consumer_loses_its_locks_and_writes_nothing_twice() {
    let env = TestEnvironment::new(DatabaseKind::Mysql, TransportKind::Rabbit).await;
    create_copy_tables(&env, 100).await;
    block_inserts_above(&env, 0).await;
    env.write_job(&build_copy_job(""));
    let mut frozen_consumer = env.start_consumers(1).await.remove(0);
    let producer = env.start_run(&[]);
    wait_for_blocked_statement(&env).await;
    frozen_consumer.send_signal(Signal::SIGSTOP);
    release_barrier(&env).await;
    let _consumers = env.start_consumers(1).await;
    producer.wait_for_exit().await.assert_exit_code(0);
    frozen_consumer.send_signal(Signal::SIGCONT);
    frozen_consumer.wait_for_log("cannot commit").await;
    assert_copied_exactly_once(&env).await;
}

#[tokio::test]
async fn a_bit_column_of_a_query_converts_to_a_boolean() {
    let env = create_environment().await;
    env.execute_sql(
        "CREATE TABLE src (id INT, active BIT(1)); INSERT INTO src VALUES (1, 1), (2, 0)",
    )
    .await;
    for query in ["SELECT * FROM src", "SELECT * FROM src UNION SELECT * FROM src"] {
        env.execute_sql("DROP TABLE IF EXISTS dst").await;
        let source = format!("type = 'sql', query = '{query}', key = 'id'");
        env.write_job(&build_job(&source, "table = 'dst', columns = { active = 'boolean' }"));
        env.run_job(&["--again"]).await.assert_exit_code(0);
        assert_eq!(env.fetch_texts("SELECT id || active FROM dst").await, ["11", "20"], "{query}");
    }
}
