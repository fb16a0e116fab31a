//! Values keep their type and full precision from source to sink.

use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind, on_each};

/// Column types that are transferred by binary COPY, and their values.
const BINARY_COPY_COLUMNS: &[(&str, &[&str])] = &[
    ("boolean", &["true", "false"]),
    ("smallint", &["-32768", "32767"]),
    ("integer", &["-2147483648", "0"]),
    ("bigint", &["-9223372036854775808", "9223372036854775807"]),
    ("real", &["0.1", "3.4028235e38", "-0"]),
    ("double precision", &["0.1", "5e-324", "Infinity", "0.30000000000000004"]),
    ("numeric(12,2)", &["0", "-0.01", "9999999999.99", "10000"]),
    (
        "numeric",
        &[
            "0.00",
            "1.50",
            "-0.000000000000000000000012",
            "18446744073709551616.5",
            "100000000",
            "1e22",
        ],
    ),
    ("text", &["", "날씨 🌧", "a\tb\n\"c\",\\N\r\n\\.\n"]),
    ("varchar(5)", &["01234", " a "]),
    ("char(4)", &["ab"]),
    ("bytea", &["", "\\x00ff"]),
    ("date", &["2026-03-25", "0001-01-01", "9999-12-31"]),
    ("time", &["00:00", "23:59:59.999999"]),
    ("timestamp", &["1969-12-31 23:59:59.5", "2026-03-25 14:30"]),
    ("timestamptz", &["2026-03-25 14:30:00.000001+09"]),
    ("uuid", &["00112233-4455-6677-8899-aabbccddeeff"]),
    ("json", &["{\"a\" : 1.0, \"a\": 2}", "null"]),
    ("jsonb", &["{\"n\": 12345678901234567890.12}", "\"text\""]),
];

/// Column types that have no native `Value` variant, and edge-case values.
const EDGE_CASE_COLUMNS: &[(&str, &[&str])] = &[
    (
        "numeric",
        &[
            "NaN",
            "-Infinity",
            "1234567890123456789012345678901234567890123456789.0123456789",
            "1e-300",
        ],
    ),
    ("real", &["NaN", "1e-45", "7.038531e-26"]),
    ("date", &["infinity", "0044-03-15 BC", "12345-01-01"]),
    ("time", &["24:00"]),
    ("timestamptz", &["-infinity", "0044-03-15 12:00+00 BC"]),
    ("timetz", &["12:00+09"]),
    ("interval", &["1 year -2 days 03:04:05.6"]),
    ("integer[]", &["{{1,2},{3,NULL}}", "{}"]),
    ("text[]", &["{\"a,b\",\"\\\"\"}"]),
    ("mood", &["glad"]),
    ("positive", &["7"]),
    ("inet", &["10.0.0.1", "::1/64"]),
    ("bit(3)", &["101"]),
    ("money", &["12.34"]),
    ("point", &["(0.1,2)"]),
    ("int4range", &["[1,3)"]),
    ("tsvector", &["a:1 b:2"]),
];

async fn create_source_table(env: &TestEnvironment, columns: &[(&str, &[&str])]) {
    let column_definitions: Vec<_> = columns
        .iter()
        .enumerate()
        .map(|(column_index, (kind, _))| format!("c{column_index} {kind}"))
        .collect();
    let mut script = format!(
        "CREATE TYPE mood AS ENUM ('glad'); CREATE DOMAIN positive AS smallint CHECK (VALUE > 0);
         CREATE TABLE src (id int PRIMARY KEY, {});",
        column_definitions.join(", ")
    );
    for row_index in 0..7 {
        let format_value = |(_, values): &(&str, &[&str])| {
            values.get(row_index).map_or("NULL".to_owned(), |value| format!("$${value}$$"))
        };
        script += &format!(
            "INSERT INTO src VALUES ({row_index}, {});",
            columns.iter().map(format_value).collect::<Vec<_>>().join(", ")
        );
    }
    env.execute_sql(&script).await;
}

fn build_job(source: &str, sink: &str) -> String {
    format!(
        "[[steps]]\nname = 'copy'\nsource = {{ type = 'sql', {source} }}\nsink = {{ type = 'sql', {sink} }}"
    )
}

#[tokio::test]
async fn every_postgresql_type_is_copied_unchanged() {
    for columns in [BINARY_COPY_COLUMNS.to_vec(), [BINARY_COPY_COLUMNS, EDGE_CASE_COLUMNS].concat()]
    {
        let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
        let _consumers = env.start_consumers(1).await;
        create_source_table(&env, &columns).await;
        for (source, table, mode) in [
            ("table = 'src'", "inserted", ""),
            ("table = 'src'", "upserted", ", mode = 'upsert', key = 'id'"),
            ("query = 'SELECT * FROM src', key = 'id'", "queried", ""),
        ] {
            env.write_job(&build_job(source, &format!("table = '{table}'{mode}")));
            env.run_job(&["--again"]).await.assert_exit_code(0);
            env.assert_same_rows(
                &format!("SELECT {table}::text FROM {table}"),
                "SELECT src::text FROM src",
            )
            .await;
        }
        let [sink_columns_query, source_columns_query] = ["inserted", "src"].map(|table| {
            format!("SELECT attname || format_type(atttypid, atttypmod) FROM pg_attribute WHERE attrelid = '{table}'::regclass")
        });
        env.assert_same_rows(&sink_columns_query, &source_columns_query).await;
    }
}

#[tokio::test]
async fn values_survive_a_round_trip_through_sqlite() {
    let mut postgres = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    let mut sqlite = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    sqlite.set_variable("CHUNKLINE_SECRET_OTHER", postgres.get_variable("CHUNKLINE_DATABASE_URL"));
    postgres.set_variable("CHUNKLINE_SECRET_OTHER", sqlite.get_variable("CHUNKLINE_DATABASE_URL"));
    // SQLite has no NaN, no infinite date and no negative zero.
    let other_types = EDGE_CASE_COLUMNS.iter().filter(|(edge_case_type, _)| {
        BINARY_COPY_COLUMNS.iter().all(|(binary_copy_type, _)| binary_copy_type != edge_case_type)
    });
    let columns: Vec<_> = BINARY_COPY_COLUMNS
        .iter()
        .filter(|(kind, _)| *kind != "real")
        .chain(other_types)
        .copied()
        .collect();
    create_source_table(&postgres, &columns).await;
    postgres.execute_sql("CREATE TABLE back (LIKE src)").await;

    sqlite.write_job(&build_job("table = 'src', url = '${secrets.other}'", "table = 'there'"));
    sqlite.run_job(&[]).await.assert_exit_code(0);
    postgres.write_job(&build_job(
        "table = 'there', key = 'id', url = '${secrets.other}'",
        "table = 'back'",
    ));
    postgres.run_job(&[]).await.assert_exit_code(0);
    postgres.assert_same_rows("SELECT back::text FROM back", "SELECT src::text FROM src").await;
}

#[tokio::test]
async fn random_numerics_keep_their_digits_and_scale() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    env
        .execute_sql(
            "SELECT setseed(0.25);
             CREATE TABLE src AS SELECT id, round((random() - 0.5)::numeric * 10::numeric ^ (id % 41 - 16), id % 23 - 3) AS n
             FROM generate_series(1, 5000) id",
        )
        .await;
    env.write_job(&(build_job("table = 'src', key = 'id'", "table = 'dst'") + "\nchunk_size = 1"));
    env.run_job(&[]).await.assert_exit_code(0);
    env.write_job(&build_job(
        "query = 'SELECT * FROM src WHERE length(n::text) < 30', key = 'id'",
        "table = 'narrow'",
    ));
    env.run_job(&["--again"]).await.assert_exit_code(0);
    env.assert_same_rows("SELECT dst::text FROM dst", "SELECT src::text FROM src").await;
    env.assert_same_rows(
        "SELECT narrow::text FROM narrow",
        "SELECT src::text FROM src WHERE length(n::text) < 30",
    )
    .await;
}

#[tokio::test]
async fn money_converts_to_and_from_numeric() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    env.execute_sql(
        "CREATE TABLE src (price money PRIMARY KEY, amount numeric);
             INSERT INTO src VALUES (1234.56, 0.01), ('-92233720368547758.08', -1000);
             CREATE TABLE dst (price numeric(20,2), amount money)",
    )
    .await;
    env.write_job(
        &(build_job("table = 'src', partition = 'range'", "table = 'dst'") + "\nchunk_size = 1"),
    );
    env.run_job(&[]).await.assert_exit_code(0);
    let rows = env.fetch_texts("SELECT price || ' ' || amount::numeric FROM dst").await;
    assert_eq!(rows, ["-92233720368547758.08 -1000.00", "1234.56 0.01"]);
}

#[tokio::test]
async fn a_sqlite_datetime_with_an_offset_is_read_in_utc() {
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    env
        .execute_sql(
            "CREATE TABLE src (id INTEGER PRIMARY KEY, at DATETIME);
             INSERT INTO src VALUES (1, '2026-03-25T14:30:00.123Z'), (2, '2026-03-25 08:30:00+09:00'), (3, '2026-03-25 14:30')",
        )
        .await;
    env.write_job(&build_job("table = 'src'", "table = 'dst'"));
    env.run_job(&[]).await.assert_exit_code(0);
    let expected = ["2026-03-24 23:30:00", "2026-03-25 14:30:00", "2026-03-25 14:30:00.123"];
    assert_eq!(env.fetch_texts("SELECT at FROM dst").await, expected);
}

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    json_that_is_too_deep_fails_only_its_item,
);

async fn json_that_is_too_deep_fails_only_its_item(env: TestEnvironment) {
    let column_type = match env.database_kind {
        DatabaseKind::Postgres => "jsonb",
        DatabaseKind::Mysql => "JSON",
        DatabaseKind::Sqlite => "JSON TEXT CHECK (json_type(doc) = 'array')",
    };
    env.execute_sql(&format!("CREATE TABLE dst (id INT, doc {column_type})")).await;
    let nested_json = "[".repeat(100_000) + &"]".repeat(100_000);
    env.write_file(
        "in.jsonl",
        format!("{{\"id\":1,\"doc\":[]}}\n{{\"id\":2,\"doc\":{nested_json}}}\n"),
    );
    env.write_job(
        "[[steps]]\nname = 'load'\nskip_limit = 1\nsource = { type = 'file', path = 'in.jsonl' }
         sink = { type = 'sql', table = 'dst' }",
    );
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([1, 0, 1]);
    assert_eq!(env.fetch_texts("SELECT '' || id FROM dst").await, ["1"]);
    assert_eq!(env.fetch_texts("SELECT item FROM chunkline_failures").await, ["2"]);
}

#[tokio::test]
async fn a_failure_is_recorded_in_a_latin1_database() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    let (server, name) = (env.database.clone(), format!("{}_latin1", env.name));
    let create_sql =
        format!("CREATE DATABASE {name} ENCODING LATIN1 LOCALE 'C' TEMPLATE template0");
    server.execute(&create_sql, &[]).await.unwrap();
    env.switch_database(
        DatabaseKind::Postgres,
        &format!("{}_latin1", env.get_variable("CHUNKLINE_DATABASE_URL")),
    )
    .await;
    env.execute_sql("CREATE TABLE dst (amount numeric, name text)").await;
    env.write_file("in.csv", format!("amount,name\n10,é\né €,a\n{},b\n20,€\n", "x".repeat(300)));
    env.write_job(
        "[[steps]]\nname = 'load'\nskip_limit = 3\nsource = { type = 'file', path = 'in.csv' }
         sink = { type = 'sql', table = 'dst' }",
    );
    let run_output = env.run_job(&[]).await;
    let causes = env.fetch_texts("SELECT cause FROM chunkline_failures").await;
    server.execute(&format!("DROP DATABASE {name} WITH (FORCE)"), &[]).await.unwrap();
    run_output.assert_exit_code(3).assert_item_counts([1, 0, 3]);
    assert!(causes.iter().any(|cause| cause.contains("é \\u{20ac}")), "{causes:?}");
}
