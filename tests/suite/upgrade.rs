//! This release completes the runs in a ledger that the first release wrote, and writes each item exactly once.

use std::path::Path;

use chunkline_database::{Access, Argument, Database, Lock};
use chunkline_tests::{TestEnvironment, on_each};
use chunkline_transport::{Amqp, ChunkMetadata, Transport};
use serde_json::Value;

use crate::fixtures::*;

on_each!([postgres = Postgres + Rabbit, mysql = Mysql + Rabbit, sqlite = Sqlite + Rabbit]:
    every_run_of_a_version_1_ledger_completes_without_duplicates,
);

/// Reads the fixture `name`, and replaces the job name `queued_job` with `env.name`, which names this test's queue.
fn read_fixture(env: &TestEnvironment, name: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("ledger-v1").join(name);
    let text = std::fs::read_to_string(path).unwrap();
    text.replace("queued_job\"", &format!("{}\"", env.name))
        .replace("queued_job\\", &format!("{}\\", env.name))
}

fn decode_hex(text: &str) -> Vec<u8> {
    (0..text.len())
        .step_by(2)
        .map(|index| u8::from_str_radix(&text[index..index + 2], 16).unwrap())
        .collect()
}

async fn restore_ledger(env: &TestEnvironment) {
    env.execute_sql(&read_fixture(env, "tables.sql")).await;
    let mut transaction = env.database.begin(Lock::Exclusive("migrations")).await.unwrap();
    let migrations = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/ledger/src/migrations");
    for name in ["version.sql", "1.sql"] {
        let path = migrations.join(env.database.dialect().name()).join(name);
        transaction.migrate(&std::fs::read_to_string(path).unwrap()).await.unwrap();
    }
    for line in read_fixture(env, "rows.jsonl").lines() {
        let row: Vec<Value> = serde_json::from_str(line).unwrap();
        let (mut placeholders, mut arguments) = (Vec::new(), Vec::<Argument>::new());
        for value in &row[1..] {
            arguments.extend(match value {
                Value::Number(number) => Some(number.as_i64().into()),
                Value::String(text) => {
                    Some(text.replace("/jobs", env.directory().to_str().unwrap()).into())
                }
                Value::Object(bytes) => Some(decode_hex(bytes["hex"].as_str().unwrap()).into()),
                _ => None,
            });
            placeholders.push(if value.is_null() {
                "NULL".to_owned()
            } else {
                format!("${}", arguments.len())
            });
        }
        let sql = format!(
            "INSERT INTO {} VALUES ({})",
            row[0].as_str().unwrap(),
            placeholders.join(", ")
        );
        transaction.execute(&sql, &arguments).await.unwrap();
    }
    transaction.commit().await.unwrap();
    expire_heartbeats(env).await;
}

async fn every_run_of_a_version_1_ledger_completes_without_duplicates(mut env: TestEnvironment) {
    restore_ledger(&env).await;
    for name in ["steps.toml", "window.toml", "cleanup.toml", "queued.toml", "items.csv"] {
        env.write_file(name, read_fixture(&env, name));
    }
    let source_database =
        Database::open(&format!("sqlite://{}", env.directory().join("other.db").display()))
            .await
            .unwrap();
    source_database
        .acquire_connection(Access::Write)
        .await
        .unwrap()
        .execute_script(&read_fixture(&env, "other.sql"))
        .await
        .unwrap();

    // A consumer writes the first release's queued chunks while no producer is running. The resumed run must not write
    // them again.
    let broker = Amqp::new(env.get_variable(BROKER_URL)).unwrap();
    broker.declare(&env.name).await.unwrap();
    for (message, chunk) in read_fixture(&env, "messages.hex").lines().zip(1..) {
        let metadata = ChunkMetadata { job: &env.name, run: "", step: "copy", chunk };
        broker.publish(&metadata, decode_hex(message)).await.unwrap().await.unwrap();
    }
    let consumer = env.start_consumer(&["--jobs", &env.name]);
    env.wait_for_row_count(5, "events_copy").await;
    env.run_command(&["run", "queued.toml"]).await.assert_exit_code(0);
    env.assert_same_rows("SELECT id || name FROM events_copy", "SELECT id || name FROM events")
        .await;
    drop(consumer);
    env.set_variable(BROKER_URL, "");

    env.run_command(&["run", "steps.toml", "--param", "size=3"])
        .await
        .assert_exit_code(3)
        .assert_output_contains("resuming");
    env.assert_same_rows(
        "SELECT id || ':' || amount FROM items_copy",
        "SELECT id || ':' || amount FROM items",
    )
    .await;
    assert_eq!((env.count_rows("marks").await, env.count_rows("items").await), (1, 5));
    env.write_file("items.csv", read_fixture(&env, "items.csv").replace("thirty", "30"));
    env.run_command(&["run", "steps.toml"])
        .await
        .assert_exit_code(3)
        .assert_output_contains("--from-step copy");
    assert_eq!(env.count_rows("items").await, 6);

    // The cursor is no longer keyed by the tuning parameter, and continues from its stored position.
    let insert_sql = "INSERT INTO readings VALUES (3, datetime('now', 'subsec', '-0.01 seconds'))";
    source_database.execute(insert_sql, &[]).await.unwrap();
    env.run_command(&["run", "window.toml"]).await.assert_exit_code(0);
    assert_eq!(env.fetch_texts("SELECT id || '' FROM readings_seen").await, ["1", "2", "3"]);

    env.run_command(&["run", "cleanup.toml"]).await.assert_exit_code(0);
    assert_eq!(source_database.fetch::<(i64,)>("SELECT id FROM inbox", &[]).await.unwrap(), []);
    assert_eq!(env.count_rows("inbox_copy").await, 3);
}
