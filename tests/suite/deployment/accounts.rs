//! Tests that the accounts created by the manual's statements have exactly the required privileges.

use chunkline_database::Database;
use chunkline_simulator::{Behaviour, KEY, Simulator};
use chunkline_tests::dashboard::Dashboard;
use chunkline_tests::{DatabaseKind, Server, TestEnvironment, TransportKind, scoring};
use lapin::options::{BasicPublishOptions, ConfirmSelectOptions, QueueDeleteOptions};
use lapin::{BasicProperties, Connection, ConnectionProperties};
use url::Url;

use super::scaling::get_desired_replicas;
use crate::fixtures::{
    BROKER_URL, DATABASE_URL, assert_copied_exactly_once, build_copy_job, create_copy_tables,
};
use crate::manual::get_example;

const MANUAL_PAGE_PATH: &str = "docs/accounts.md";
const PASSWORD: &str = "for-this-test";

const CREATE_TABLES_SQL: &str = "
    CREATE TABLE orders (id BIGINT PRIMARY KEY, amount BIGINT);
    INSERT INTO orders WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 1000)
        SELECT n, n * 10 FROM numbers;
    CREATE TABLE inbox (id BIGINT PRIMARY KEY, amount BIGINT);
    INSERT INTO inbox VALUES (1, 100), (2, 200);
    CREATE TABLE totals (id BIGINT PRIMARY KEY, amount BIGINT);
    CREATE TABLE balances (id BIGINT PRIMARY KEY, amount BIGINT);
    CREATE TABLE catalog (id BIGINT PRIMARY KEY, amount BIGINT);
    INSERT INTO catalog VALUES (-1, 0);
    INSERT INTO balances SELECT id, 0 FROM orders";

/// Steps to append to the scoring step: one for each other read mode and write mode.
const MORE_STEPS: &str = r#"
    [[steps]]
    name = "partitions"
    source = { type = "sql", table = "orders", partition = "range" }
    sink = { type = "sql", table = "totals", mode = "upsert", key = "id" }

    [[steps]]
    name = "delete"
    source = { type = "sql", table = "inbox", incremental = { by = "delete" } }
    sink = { type = "sql", table = "totals", mode = "accumulate", key = "id", add = "amount" }

    [[steps]]
    name = "delete-remote"
    source = { type = "sql", url = "sqlite://results.db", table = "inbox", incremental = { by = "delete" } }
    sink = { type = "sql", table = "totals", mode = "accumulate", key = "id", add = "amount" }

    [[steps]]
    name = "update"
    chunk_size = 1 # Enough chunks for a tally.
    source = { type = "sql", table = "totals" }
    sink = { type = "sql", table = "balances", mode = "update", key = "id" }

    [[steps]]
    name = "replace"
    source = { type = "sql", table = "orders" }
    sink = { type = "sql", table = "catalog", mode = "replace", where = "id <> 0" }

    [[steps]]
    name = "sync"
    source = { type = "sql", table = "orders" }
    processors = [{ type = "filter", keep = "id <= 2" }]
    sink = { type = "sql", table = "catalog", mode = "upsert", key = "id", delete_missing = true, where = "id <> 0" }"#;

const FORBIDDEN_STATEMENTS: [(&str, &str); 11] = [
    ("producer", "CREATE TABLE another (id BIGINT)"),
    ("producer", "UPDATE chunkline_ledger SET version = 0"),
    ("producer", "DELETE FROM scores"),
    ("consumer", "UPDATE chunkline_runs SET job_text = ''"),
    ("consumer", "DELETE FROM chunkline_chunks"),
    ("consumer", "DELETE FROM chunkline_completions"),
    ("consumer", "SELECT 1 FROM customers"),
    ("dashboard", "UPDATE chunkline_runs SET status = 'paused'"),
    ("dashboard", "SELECT 1 FROM chunkline_answers"),
    ("dashboard", "SELECT 1 FROM customers"),
    ("dashboard", "SELECT 1 FROM scores"),
];

fn build_account_url(url: &str, account: &str) -> String {
    let mut url = Url::parse(url).unwrap();
    url.set_username(&format!("chunkline_{account}")).unwrap();
    url.set_password(Some(PASSWORD)).unwrap();
    url.into()
}

/// Runs the manual's statements in a new database `shop`, and returns its owner's URL.
async fn create_accounts(
    env: &mut TestEnvironment,
    server: &Server,
    database_kind: DatabaseKind,
) -> String {
    env.switch_database(database_kind, &server.url()).await;
    env.execute_sql("CREATE DATABASE shop").await;
    let owner_url = Url::parse(&server.url()).unwrap().join("shop").unwrap().to_string();
    env.switch_database(database_kind, &owner_url).await;
    env.execute_sql(&scoring::build_tables_sql(20)).await;
    env.execute_sql(CREATE_TABLES_SQL).await;

    env.run_command(&["runs"]).await.assert_exit_code(0);
    let (heading, unlock_clause) = match database_kind {
        DatabaseKind::Mysql => ("MySQL", format!("IDENTIFIED BY '{PASSWORD}' ACCOUNT UNLOCK")),
        _ => ("PostgreSQL", format!("PASSWORD '{PASSWORD}'")),
    };
    for heading in [heading, "The ledger's tables", "Your tables"] {
        env.execute_sql(&get_example(MANUAL_PAGE_PATH, heading)).await;
    }
    for account in ["producer", "consumer", "dashboard"] {
        env.execute_sql(&format!("ALTER USER chunkline_{account} {unlock_clause}")).await;
    }
    owner_url
}

async fn check_database_accounts(server: Server, database_kind: DatabaseKind) {
    let mut env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Rabbit).await;
    env.execute_sql(CREATE_TABLES_SQL).await;
    let owner_url = create_accounts(&mut env, &server, database_kind).await;
    let [producer_url, consumer_url, dashboard_url] =
        ["producer", "consumer", "dashboard"].map(|account| build_account_url(&owner_url, account));
    let api = Simulator::start(Behaviour { missing_ids: vec![7], ..Behaviour::default() });
    let api = api.await.unwrap();
    env.write_job(&(scoring::build_scoring_job(&api.url(), "", "skip_limit = 1") + MORE_STEPS));
    let producer_arguments = ["--database", &producer_url];
    env.set_variable(DATABASE_URL, &consumer_url);

    // A consumer fails the run.
    env.set_variable(scoring::SECRET_VARIABLE, "wrong");
    let consumers = env.start_consumers(1).await;
    let run = env
        .run_job(&producer_arguments)
        .await
        .assert_exit_code(1)
        .assert_output_contains("401")
        .run_id();
    drop(consumers);

    // After two crashes, poison detection dry-runs the chunk, which uses one more ledger table.
    env.set_variable(scoring::SECRET_VARIABLE, KEY);
    let resumed_producer =
        env.start_command(&["resume", &run, "--json", "--database", &producer_url]);
    for _ in 0..2 {
        env.start_consumer_with_crash_point("before-commit")
            .wait_for_exit()
            .await
            .assert_crashed_at("before-commit");
    }
    let _consumers = env.start_consumers(1).await;
    resumed_producer.wait_for_exit().await.assert_exit_code(3).assert_item_counts([19, 0, 1]);
    let balances = env.fetch_texts("SELECT id || ' ' || amount FROM balances WHERE id <= 3").await;
    assert_eq!(balances, ["1 210", "2 420", "3 30"]);
    assert_eq!(env.fetch_texts("SELECT id || '' FROM catalog").await, ["1", "2"]);
    assert_eq!(env.count_rows("chunkline_tallies").await, 1);

    env.set_variable(DATABASE_URL, &dashboard_url);
    env.run_command(&["runs"]).await.assert_exit_code(0).assert_output_contains(&run);
    env.run_command(&["status", &run]).await.assert_output_contains("completed");
    env.run_command(&["failures", &run]).await.assert_exit_code(0).assert_output_contains("404");
    let page = Dashboard::start(&env).await.get_page(&format!("?run={run}"), 200).await;
    assert!(page.contains("404"), "{page}");
    if database_kind == DatabaseKind::Postgres {
        let url_without_ledger = build_account_url(&server.url(), "consumer");
        env.run_command(&["runs", "--database", &url_without_ledger])
            .await
            .assert_exit_code(2)
            .assert_error_code("ledger_migration_failed");
        assert_eq!(get_desired_replicas(&Database::open(&dashboard_url).await.unwrap()).await, 0);
    }

    // A producer with no broker retries the failed item.
    env.set_variable(DATABASE_URL, &producer_url);
    env.set_variable(BROKER_URL, "");
    api.update_behaviour(|behaviour| behaviour.missing_ids.clear());
    env.run_command(&["resume", &run]).await.assert_exit_code(0);
    scoring::build_scoring_oracle().check_rows(&env).await;
    env.run_command(&["prune", "--older-than", "0s"]).await.assert_exit_code(0);
    assert_eq!(env.count_rows("chunkline_chunks").await, 0);

    for (account, statement) in FORBIDDEN_STATEMENTS {
        let database = Database::open(&build_account_url(&owner_url, account)).await.unwrap();
        let error = database.execute(statement, &[]).await.expect_err(statement).to_string();
        assert!(error.contains("denied"), "{account}, {statement}: {error}");
    }
}

#[tokio::test]
async fn postgres() {
    check_database_accounts(Server::start_postgres().await, DatabaseKind::Postgres).await;
}

#[tokio::test]
async fn mysql() {
    check_database_accounts(Server::start_mysql().await, DatabaseKind::Mysql).await;
}

#[tokio::test]
async fn rabbitmq() {
    let broker = Server::start_rabbitmq(1).await;
    let commands = get_example(MANUAL_PAGE_PATH, "RabbitMQ").replace('\n', "; ");
    let passwords = format!("PRODUCER_PASSWORD={PASSWORD} CONSUMER_PASSWORD={PASSWORD}");
    broker.run_admin_commands(&format!("{passwords}; {commands}")).await;
    let [producer_url, consumer_url] = ["producer", "consumer"]
        .map(|account| build_account_url(&broker.url(), account).replace("%2f", "chunkline"));
    let mut env = TestEnvironment::with_servers(None, Some(&broker)).await;
    create_copy_tables(&env, 100).await;
    env.write_job(&build_copy_job("chunk_size = 10"));

    env.set_variable(BROKER_URL, &consumer_url);
    let consumers = env.start_consumers(1).await;
    env.run_job(&["--broker", &producer_url]).await.assert_exit_code(0);
    assert_copied_exactly_once(&env).await;
    assert!(!consumers[0].read_log().contains("REFUSED"));

    let connection =
        Connection::connect(&consumer_url, ConnectionProperties::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    channel.confirm_select(ConfirmSelectOptions::default()).await.unwrap();
    let (options, properties) = (BasicPublishOptions::default(), BasicProperties::default());
    let publish_future =
        channel.basic_publish("".into(), env.queue_name().into(), options, b"", properties);
    let publish_error = publish_future.await.unwrap().await.unwrap_err();
    let channel = connection.create_channel().await.unwrap();
    let delete_future =
        channel.queue_delete(env.queue_name().into(), QueueDeleteOptions::default());
    for error in [publish_error, delete_future.await.unwrap_err()] {
        assert!(error.to_string().contains("REFUSED"), "{error}");
    }
}
