//! The user's SQL runs in the server's or the job's time zone, and instants stay exact in any zone.

use chunkline_database::{Access, Database};
use chunkline_tests::{DatabaseKind, Server, TestEnvironment, TransportKind, on_each};

use super::{create_user, drop_user, format_copy_step};
use crate::fixtures::DATABASE_URL;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory]:
    queries_and_defaults_run_in_the_zone_of_the_url_or_the_job,
    handles_of_one_pool_keep_their_own_zones,
);

async fn queries_and_defaults_run_in_the_zone_of_the_url_or_the_job(mut env: TestEnvironment) {
    let (instant_type, local_type, option) = match env.database_kind {
        DatabaseKind::Mysql => ("TIMESTAMP", "DATETIME", "timezone=%2B09:00"),
        _ => ("timestamptz", "timestamp", "options=-ctimezone%3DAsia/Seoul"),
    };
    env
        .execute_sql(&format!(
            "CREATE TABLE src (id INT PRIMARY KEY, paid_at {instant_type});
             INSERT INTO src VALUES (1, '2027-01-07 18:00:00'), (2, '2027-01-08 06:00:00'), (3, '2027-01-08 18:00:00');
             CREATE TABLE dst (id INT, paid_at {instant_type} NULL, created_at {local_type} DEFAULT CURRENT_TIMESTAMP)"
        ))
        .await;
    let query = r#"query = "SELECT * FROM src WHERE date(paid_at) = '2027-01-08'", key = 'id'"#;
    let step = format_copy_step("copy", query, "table = 'dst'");
    let url = env.get_variable(DATABASE_URL).to_owned();
    for (url, setting) in [(format!("{url}?{option}"), ""), (url, "time_zone = 'Asia/Seoul'")] {
        env.execute_sql("DELETE FROM dst").await;
        env.set_variable(DATABASE_URL, &url);
        env.write_job(&format!("{setting}\n{step}"));
        env.run_job(&["--again"]).await.assert_exit_code(0);
        let matching_ids_query = "SELECT '' || id FROM dst JOIN src USING (id, paid_at)
                     WHERE created_at > CURRENT_TIMESTAMP + INTERVAL '8' HOUR";
        assert_eq!(env.fetch_texts(matching_ids_query).await, ["1", "2"], "{setting}");
    }
}

async fn handles_of_one_pool_keep_their_own_zones(env: TestEnvironment) {
    let sql = match env.database_kind {
        DatabaseKind::Mysql => "SELECT CAST(hour(from_unixtime(1800000000)) AS SIGNED)",
        _ => "SELECT extract(hour FROM to_timestamp(1800000000))::bigint",
    };
    for (zone, hour) in [(Some("Asia/Seoul"), 17), (None, 8), (Some("Asia/Shanghai"), 16)] {
        let database = env.database.with_time_zone(zone.map(|name| name.parse().unwrap()));
        let mut connection = database.acquire_connection(Access::Read).await.unwrap();
        assert_eq!(connection.fetch::<(i64,)>(sql, &[]).await, Ok(vec![(hour,)]), "{zone:?}");
    }
}

#[tokio::test]
async fn an_unprivileged_role_gets_the_zone_of_its_database_or_its_own() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    let url = create_user(&env, 9).await;
    let mut zones = Vec::new();
    for (object, zone) in [("DATABASE", "Asia/Seoul"), ("ROLE", "America/New_York")] {
        env.execute_sql(&format!("ALTER {object} {} SET timezone = '{zone}'", env.name)).await;
        let database = Database::open(&url).await.unwrap();
        zones.extend(database.fetch::<(String,)>("SHOW timezone", &[]).await.unwrap());
    }
    drop_user(&env).await;
    assert_eq!(zones, [("Asia/Seoul".to_owned(),), ("America/New_York".to_owned(),)]);
}

#[tokio::test]
async fn a_task_is_rejected_in_a_zone_that_mysql_cannot_provide() {
    let env = TestEnvironment::new(DatabaseKind::Mysql, TransportKind::Memory).await;
    env.execute_sql("CREATE TABLE t (hour INT)").await;
    let task =
        "INSERT INTO t VALUES (hour(from_unixtime(1800000000))), (hour(from_unixtime(1814400000)))";
    env.write_job(&format!(
        "time_zone = 'America/New_York'\n[[steps]]\nname = 'task'\nsql = '{task}'"
    ));
    let run_output = env.run_job(&[]).await;
    if env.count_rows("mysql.time_zone_name").await == 0 {
        run_output.assert_output_contains("mysql_tzinfo_to_sql");
        assert_eq!(env.count_rows("t").await, 0);
    } else {
        assert_eq!(env.fetch_texts("SELECT '' || hour FROM t").await, ["20", "3"]);
    }
}

/// Also covers the server's `max_execution_time`, since that too needs a private server.
#[tokio::test]
async fn mysql_timestamps_are_exact_in_a_repeated_hour() {
    let server = Server::start_mysql().await;
    let mut env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    env.switch_database(DatabaseKind::Mysql, &server.url()).await;
    // Clocks go back at 06:00 UTC on 2026-11-01.
    env
        .execute_sql(
            "INSERT INTO time_zone VALUES (1, 'N'); INSERT INTO time_zone_name VALUES ('America/New_York', 1);
             INSERT INTO time_zone_transition_type VALUES (1, 0, -18000, 0, 'EST'), (1, 1, -14400, 1, 'EDT');
             INSERT INTO time_zone_transition VALUES (1, 1772953200, 1), (1, 1793512800, 0);
             CREATE DATABASE zoned",
        )
        .await;
    env.switch_database(
        DatabaseKind::Mysql,
        &(server.url().trim_suffix("mysql").to_owned() + "zoned"),
    )
    .await;
    // The session that runs this script stays in UTC, because SET GLOBAL affects only new sessions.
    env
        .execute_sql(
            "CREATE TABLE src (at TIMESTAMP(6) PRIMARY KEY, id INT);
             INSERT INTO src WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 40)
             SELECT TIMESTAMP '2026-11-01 00:00:00.000001' + INTERVAL n * 17 MINUTE, n FROM numbers;
             INSERT INTO src VALUES ('2026-07-01 00:00:00', 41), ('2026-12-01 00:00:00', 42), (0, 43);
             CREATE VIEW src_view AS SELECT * FROM src; CREATE TABLE dst LIKE src;
             CREATE TABLE found (id INT, at TIMESTAMP(6) NULL, found_id INT, found_at TIMESTAMP(6) NULL);
             SET GLOBAL time_zone = 'America/New_York', GLOBAL max_execution_time = 60000",
        )
        .await;
    let database = Database::open(env.get_variable(DATABASE_URL)).await.unwrap();
    let settings =
        database.fetch("SELECT concat(@@time_zone, ' ', @@max_execution_time)", &[]).await;
    assert_eq!(settings, Ok(vec![("America/New_York 0".to_owned(),)]));

    let build_query =
        |table: &str| format!("SELECT concat(id, ' ', unix_timestamp(at)) FROM {table}");
    let upsert_sink = "table = 'dst', mode = 'upsert', key = 'at'";
    for (source, sink) in [
        ("table = 'src', partition = 'range'", "table = 'dst'"),
        ("table = 'src_view', key = 'at', partition = 'range'", upsert_sink),
        ("query = 'SELECT * FROM src', key = 'at'", "table = 'dst'"),
        ("query = 'SELECT * FROM src WHERE id IN (1, 41, 42)', key = 'at'", upsert_sink),
    ] {
        env.write_job(&(format_copy_step("copy", source, sink) + "chunk_size = 3"));
        env.run_job(&["--again"]).await.assert_exit_code(0);
        let expected = if source.contains("41") { "src WHERE id IN (1, 41, 42)" } else { "src" };
        env.assert_same_rows(&build_query("dst"), &build_query(expected)).await;
        env.execute_sql("DELETE FROM dst").await;
    }

    let source = "query = 'SELECT * FROM src WHERE id < 43', key = 'id'";
    let lookup = "processors = [{ type = 'lookup', table = 'src', on = { at = 'at' }, take = { found_id = 'id', found_at = 'at' } }]";
    env.write_job(&(format_copy_step("find", source, "table = 'found'") + lookup));
    env.run_job(&["--again"]).await.assert_exit_code(0);
    assert_eq!(
        env.count_rows(
            "found WHERE id = found_id AND unix_timestamp(at) = unix_timestamp(found_at)"
        )
        .await,
        42
    );

    let query = "SELECT at FROM src WHERE id IN (21, 22) ORDER BY id DESC";
    env.write_job(&format!(
        "[[steps]]\nname = 'export'\nexport = {{ query = '{query}', path = 'out.jsonl' }}"
    ));
    env.run_job(&["--again"]).await.assert_exit_code(0);
    assert_eq!(
        std::fs::read_to_string(env.directory().join("out.jsonl")).unwrap(),
        "{\"at\":\"2026-11-01T06:14:00.000001+00:00\"}\n{\"at\":\"2026-11-01T05:57:00.000001+00:00\"}\n"
    );

    env.write_job(&format_copy_step(
        "drain",
        "table = 'src', incremental = { by = 'delete' }",
        "table = 'dst'",
    ));
    env.run_job(&["--again"]).await.assert_exit_code(0);
    assert_eq!((env.count_rows("src").await, env.count_rows("dst").await), (0, 43));
}

#[tokio::test]
async fn a_sink_converts_instants_in_the_zone_of_its_session() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    env.execute_sql(&format!(
        "ALTER DATABASE {} SET timezone = 'Asia/Seoul';
             CREATE TABLE src (id int PRIMARY KEY, a timestamptz, b timestamp);
             INSERT INTO src VALUES (1, '2026-03-24 23:30+00', '2026-03-25 08:30');
             CREATE TABLE dst (id int, a date, b timestamptz)",
        env.name
    ))
    .await;
    env.write_job(&format_copy_step("copy", "table = 'src'", "table = 'dst'"));
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(env.count_rows("dst WHERE a = '2026-03-25' AND b = '2026-03-24 23:30+00'").await, 1);

    let mut env = TestEnvironment::new(DatabaseKind::Mysql, TransportKind::Memory).await;
    env.execute_sql(
        "CREATE TABLE src (id int PRIMARY KEY, a TIMESTAMP NULL);
             INSERT INTO src VALUES (1, from_unixtime(1774395000));
             CREATE TABLE dst (id int, a DATETIME)",
    )
    .await;
    let step = format_copy_step("copy", "table = 'src'", "table = 'dst'");
    env.write_job(&step);
    env.set_variable(
        DATABASE_URL,
        &format!("{}?timezone=%2B09:00", env.get_variable(DATABASE_URL)),
    );
    env.run_job(&[]).await.assert_exit_code(2).assert_error_code("sink_time_zone_unknown");
    env.write_job(&format!("time_zone = 'Asia/Seoul'\n{step}"));
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(env.count_rows("dst WHERE a = '2026-03-25 08:30:00'").await, 1);
}
