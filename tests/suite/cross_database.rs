//! Copies between every (source, sink) pair of database kinds preserve values.

use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind};

use DatabaseKind::{Mysql, Postgres, Sqlite};

/// Returns SQL that creates `src` in the types of `database_kind`, with two rows of extreme values and one of nulls.
fn build_source_table_sql(database_kind: DatabaseKind) -> String {
    let (types, time_of_day, bytes) = match database_kind {
        Postgres => (
            ["numeric(30,4)", "timestamptz", "numeric(20,0)", "bytea"],
            "09:30:00.000001+09",
            ["'\\x00ff275c'", "''"],
        ),
        Mysql => (
            ["DECIMAL(30,4)", "TIMESTAMP(6) NULL", "BIGINT UNSIGNED", "BLOB"],
            "00:30:00.000001",
            ["x'00ff275c'", "x''"],
        ),
        Sqlite => (
            ["DECIMAL TEXT", "TIMESTAMPTZ", "DECIMAL TEXT", "BLOB"],
            "09:30:00.000001+09:00",
            ["x'00ff275c'", "x''"],
        ),
    };
    let ([decimal_type, instant_type, unsigned_type, blob_type], [nonempty_bytes, empty_bytes]) =
        (types, bytes);
    format!(
        "CREATE TABLE src (id BIGINT PRIMARY KEY, money {decimal_type}, at {instant_type}, big {unsigned_type}, note TEXT, data {blob_type});
         INSERT INTO src VALUES
             (-9223372036854775807 - 1, '-12345678901234567890123456.7891', '2026-03-25 {time_of_day}',
              '18446744073709551615', '날씨 🌧 it''s \\ \"so\" ', {nonempty_bytes}),
             (9223372036854775807, '0.1000', '1999-12-31 {time_of_day}', '0', '', {empty_bytes}),
             (0, NULL, NULL, NULL, NULL, NULL)"
    )
}

async fn copy_table(
    source_env: &TestEnvironment,
    table: &str,
    sink_env: &mut TestEnvironment,
    sink_table: &str,
) {
    sink_env
        .set_variable("CHUNKLINE_SECRET_OTHER", source_env.get_variable("CHUNKLINE_DATABASE_URL"));
    sink_env.write_job(&format!(
        "[[steps]]\nname = 'copy'\nsource = {{ type = 'sql', url = '${{secrets.other}}', table = '{table}', key = 'id' }}
         sink = {{ type = 'sql', table = '{sink_table}' }}"
    ));
    sink_env.run_job(&["--again"]).await.assert_exit_code(0).assert_item_counts([3, 0, 0]);
}

/// The output of each (source, sink) pair is copied to a reference PostgreSQL database and compared there.
#[tokio::test]
async fn every_source_sink_pair_preserves_decimals_timestamps_integers_emoji_and_bytes() {
    let mut reference_env = TestEnvironment::new(Postgres, TransportKind::Memory).await;
    reference_env.execute_sql(&build_source_table_sql(Postgres)).await;
    for source_kind in [Postgres, Mysql, Sqlite] {
        let source_env = TestEnvironment::new(source_kind, TransportKind::Memory).await;
        source_env.execute_sql(&build_source_table_sql(source_kind)).await;
        for sink_kind in [Postgres, Mysql, Sqlite] {
            let mut sink_env = TestEnvironment::new(sink_kind, TransportKind::Memory).await;
            copy_table(&source_env, "src", &mut sink_env, "dst").await;
            let result_table = format!("{source_kind:?}_to_{sink_kind:?}").to_lowercase();
            copy_table(&sink_env, "dst", &mut reference_env, &result_table).await;
            let [actual, expected] = [&result_table, "src"].map(|table| {
                format!("SELECT (id, trim_scale(money), at, trim_scale(big), note, data)::text FROM {table}")
            });
            reference_env.assert_same_rows(&actual, &expected).await;
        }
    }
}
