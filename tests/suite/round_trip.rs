//! An export that is imported again gives the same values, in every format.

use chunkline_database::{Access, Relation};
use chunkline_tests::{DatabaseKind, TestEnvironment, on_each};
use rand::prelude::*;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    values_of_every_type_round_trip,
);
on_each!([sqlite = Sqlite + Memory]:
    tables_that_could_be_misread_round_trip,
    files_of_other_programs_are_not_mistaken_for_exports,
);

const FORMATS: [&str; 5] = ["csv", "tsv", "jsonl", "xlsx", "csv.gz"];

const TEXT_FRAGMENTS: &[&str] = &[
    "",
    " ",
    "'",
    "''",
    "=1+1",
    "+",
    "-",
    "-5",
    "@a",
    "＝",
    "\t",
    "\r",
    "\n",
    "\r\n",
    "\"",
    ",",
    ";",
    "|",
    "\\",
    "01234",
    "1,234",
    "1e3",
    "null",
    "true",
    "2026-03-25",
    "#N/A",
    "_x000D_",
    "<&>",
    "\u{1}",
    "\u{a0}",
    "\u{feff}",
    "날씨",
    "🌧",
    "a",
];

/// For each Chunkline type: its name in the `types` setting, its column types in PostgreSQL, MySQL and SQLite, and its
/// edge-case values.
const COLUMNS: &[(&str, [&str; 3], &[&str])] = &[
    ("text", ["text"; 3], TEXT_FRAGMENTS),
    ("boolean", ["boolean"; 3], &["0", "1"]),
    (
        "integer",
        ["bigint"; 3],
        &["0", "-999999999999999", "9007199254740993", "-9223372036854775808"],
    ),
    (
        "decimal",
        ["numeric", "decimal(50,20)", "decimal text"],
        &[
            "0.00",
            "-1.50",
            "1.234",
            "0.00000000000000000001",
            "99999999999999.99",
            "0.123456789012345",
            "123456789012345678901234567890.10",
        ],
    ),
    (
        "float",
        ["double precision"; 3],
        &["0.30000000000000004", "-1e-7", "1.7976931348623157e308", "5e-324", "1e15"],
    ),
    ("date", ["date"; 3], &["1000-01-01", "1900-02-28", "1900-03-01", "2024-02-29", "9999-12-31"]),
    ("time", ["time", "time(6)", "time"], &["00:00:00", "23:59:59", "12:00:00.000001"]),
    (
        "timestamp",
        ["timestamp", "datetime(6)", "timestamp"],
        &[
            "1899-12-31 23:59:59",
            "2026-03-25 00:00:00",
            "9999-12-31 23:59:59",
            "2026-03-25 14:30:00.123456",
        ],
    ),
    (
        "timestamptz",
        ["timestamptz", "timestamp(6) null", "timestamptz"],
        &["1970-01-02 00:00:00", "2026-03-25 14:30:00.25"],
    ),
    ("uuid", ["uuid", "char(36)", "uuid text"], &["00000000-0000-4000-8000-0000000000e1"]),
    (
        "json",
        ["jsonb", "json", "json text"],
        &["-1", "\"=a\"", "\"\"", "true", "[]", r#"{"a": [1.10, null, "\n"]}"#],
    ),
    ("bytes", ["bytea", "blob", "blob"], &["", "00ff", "3d41"]),
];

/// Non-finite floats, which are tested only on PostgreSQL.
const POSTGRES_FLOATS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

/// Returns a random SQL literal of type `kind`: NULL, one of `edge_values`, or an arbitrary value.
fn generate_literal(
    kind: &str,
    edge_values: &[&str],
    database_kind: DatabaseKind,
    rng: &mut StdRng,
) -> String {
    let text = match (kind, rng.random_range(0..6)) {
        (_, 0) => return "NULL".to_owned(),
        ("text", 2..) => (0..3).map(|_| *TEXT_FRAGMENTS.choose(rng).unwrap()).collect(),
        ("integer", 3..) => (rng.random::<i64>() >> rng.random_range(0..64)).to_string(),
        ("decimal", 3..) => {
            let integer_part = rng.random::<i64>() >> rng.random_range(0..63);
            format!("{integer_part}.{}", rng.random::<u32>() >> rng.random_range(0..32))
        }
        ("float", 3..) => format!("{:e}", rng.random_range(-1e6..1e6_f64).powi(3)),
        ("float", 2) if database_kind == DatabaseKind::Postgres => {
            POSTGRES_FLOATS.choose(rng).unwrap().to_string()
        }
        _ => edge_values.choose(rng).unwrap().to_string(),
    };
    match (kind, database_kind) {
        ("bytes", DatabaseKind::Postgres) => format!("'\\x{text}'"),
        ("bytes", _) => format!("x'{text}'"),
        ("timestamptz", DatabaseKind::Postgres | DatabaseKind::Sqlite) => format!("'{text}+09:00'"),
        _ => format!("'{}'", text.replace('\'', "''")),
    }
}

async fn values_of_every_type_round_trip(env: TestEnvironment) {
    let mut rng = StdRng::seed_from_u64(7);
    let join_columns = |format_column: &mut dyn FnMut(&str, &str, &[&str]) -> String| {
        let columns = COLUMNS.iter();
        let columns = columns.map(|(kind, sql_type, edge_values)| {
            format_column(kind, sql_type[env.database_kind as usize], edge_values)
        });
        Vec::from_iter(columns).join(", ")
    };
    let mut rows = vec![join_columns(&mut |_, _, _| "NULL".to_owned()); 2];
    rows.extend((0..400).map(|_| {
        join_columns(&mut |kind, _, edge_values| {
            generate_literal(kind, edge_values, env.database_kind, &mut rng)
        })
    }));
    let columns = join_columns(&mut |kind, sql_type, _| format!("a_{kind} {sql_type}"));
    let types = join_columns(&mut |kind, _, _| format!("a_{kind} = '{kind}'"));
    assert_round_trip(&env, &columns, &rows, &types).await;
}

async fn tables_that_could_be_misread_round_trip(env: TestEnvironment) {
    let texts = TEXT_FRAGMENTS.iter().map(|fragment| format!("'{}'", fragment.replace('\'', "''")));
    let single_column_rows =
        Vec::from_iter(["NULL".to_owned()].into_iter().chain(texts).chain(["NULL".to_owned()]));
    assert_round_trip(&env, "only text", &single_column_rows, "").await;
    // Only the export's byte order mark and quoting distinguish this header from a record.
    let rows = ["'Graz', '\"Mur\"'", "'Linz', 'Traun'"].map(str::to_owned);
    assert_round_trip(&env, "Ort text, \"2026\" text", &rows, "").await;
    // Every field is quoted, every line could be a record, and `;` is also a plausible delimiter.
    let rows = ["'', '=a;b'", "'a,b' || char(10) || 'c', ''", "'''-', ' ;'"].map(str::to_owned);
    assert_round_trip(&env, "\"=a;b\" text, \"'@c,d\" text", &rows, "").await;
}

async fn files_of_other_programs_are_not_mistaken_for_exports(env: TestEnvironment) {
    env.write_job(
        "[[steps]]
         name = 'in'
         source = { type = 'file', path = 'in.csv', columns = { a = 'a' } }
         sink = { type = 'sql', table = 'dst' }",
    );
    for file_content in [
        "a,\"b\"\r\n\"'-,\",\r\n,\r\nx,\r\n",
        "\u{feff}a,b\r\n\"'-,\",\r\n,\r\nx,\r\n",
        "\u{feff}a,\"b, c\"\r\n\"'-,\",\r\n,\r\nx,\r\n",
        "\u{feff}\"a\",\"b\"\r\n\"'-,\",\r\n,\r\nx,\r\n",
        "\u{feff}\"a\"\r\n\"'-,\"\r\n\"x\"\r\n\r\n",
    ] {
        env.write_file("in.csv", file_content);
        env.run_job(&["--again"]).await.assert_exit_code(0);
        assert_eq!(env.fetch_texts("SELECT a FROM dst").await, ["'-,", "x"], "{file_content}");
        env.execute_sql("DELETE FROM dst").await;
    }
}

async fn assert_round_trip(env: &TestEnvironment, columns: &str, rows: &[String], types: &str) {
    env
        .execute_sql(&format!(
            "DROP TABLE IF EXISTS src; DROP TABLE IF EXISTS dst;
             CREATE TABLE src ({columns}); CREATE TABLE dst ({columns}); INSERT INTO src VALUES ({})",
            rows.join("), (")
        ))
        .await;
    let expected = read_sorted_rows(env, "src").await;
    assert_eq!(expected.len(), rows.len());
    for format in FORMATS {
        let export = format!("export = {{ table = 'src', path = 'src.{format}' }}");
        let source =
            format!("source = {{ type = 'file', path = 'src.{format}', types = {{ {types} }} }}");
        let sink = "sink = { type = 'sql', table = 'dst' }";
        for step in [export, format!("{source}\n{sink}")] {
            env.write_job(&format!("[[steps]]\nname = 'step'\n{step}"));
            env.run_job(&["--again"]).await.assert_exit_code(0);
        }

        let actual = read_sorted_rows(env, "dst").await;
        let missing_row = expected.iter().find(|row| !actual.contains(row));
        let unexpected_row = actual.iter().find(|row| !expected.contains(row));
        assert!(
            actual == expected,
            "{format}, {} rows:\n{missing_row:?}\n{unexpected_row:?}",
            actual.len()
        );
        env.execute_sql("DELETE FROM dst").await;
    }
}

/// Returns the sorted rows of `table` in `Debug` format, which includes each value's type.
async fn read_sorted_rows(env: &TestEnvironment, table: &str) -> Vec<String> {
    let name = table.to_owned().try_into().unwrap();
    let table =
        env.database.acquire_connection(Access::Read).await.unwrap().describe_table(&name).await;
    let relation = Relation::from_table(&table.unwrap().unwrap());
    let rows = env.database.fetch_rows(&relation.select_all()).await.unwrap();
    let mut rows = Vec::from_iter(rows.into_iter().map(|mut row| {
        relation.restore_types(&mut row);
        format!("{row:?}")
    }));
    rows.sort();
    rows
}
