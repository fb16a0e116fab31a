//! Secrets never appear in tables, messages or logs, and masking does not alter other data.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use axum::Router;
use axum::extract::Path;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::routing::get;
use chunkline_simulator::Behaviour;
use chunkline_tests::scoring::{
    SECRET_VARIABLE, assert_scored_exactly_once, build_latency_behaviour, build_scoring_job,
    build_scoring_oracle, start_simulator, wait_for_successful_calls,
};
use chunkline_tests::{Process, TestEnvironment, on_each};
use lapin::options::BasicGetOptions;
use nix::sys::signal::Signal;
use serde_json::json;
use tokio::net::TcpListener;

use crate::fixtures::get_only_run_id;

on_each!([rabbit = Postgres + Rabbit]: a_secret_that_the_api_echoes_is_never_stored_or_logged);

on_each!([rabbit = Postgres + Rabbit, sqlite = Sqlite + Memory]:
    data_that_looks_like_a_secret_is_written_unchanged,
    a_secret_that_the_api_echoes_reaches_no_sink,
    data_that_equals_another_steps_secret_is_not_masked,
);

/// A substring of the key that is the same in every encoding.
pub const SECRET_CANARY: &str = "Xq7telltale";

/// Starts an API that echoes the request in each response and escapes `/` in JSON as PHP does, and returns its URL. Id
/// 2 gets 404, id 3 gets 500, and ids above 8 get the status in `error_status`.
pub async fn start_echo_api(error_status: Arc<AtomicU64>) -> String {
    let handle_request = async move |Path(id): Path<i64>, uri: Uri, headers: HeaderMap| {
        let status = match id {
            2 => 404,
            3 => 500,
            9.. => error_status.load(Relaxed) as u16,
            _ => 200,
        };
        let echo = format!("{uri} {}", headers["authorization"].to_str().unwrap());
        let body = json!({ "name": "n", "score": id * 37, "echo": echo }).to_string();
        (StatusCode::from_u16(status).unwrap(), body.replace('/', r"\/"))
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(
        axum::serve(listener, Router::new().route("/score/{id}", get(handle_request)))
            .into_future(),
    );
    url
}

/// Asserts that no table contains `SECRET_CANARY`, as text or, in a binary column, as hex.
async fn assert_not_stored(env: &TestEnvironment) {
    let hex: String = SECRET_CANARY.bytes().map(|byte| format!("{byte:02x}")).collect();
    let table_names_query = "SELECT tablename::text FROM pg_tables WHERE schemaname = 'public'";
    for table in env.fetch_texts(table_names_query).await {
        let rows =
            env.fetch_texts(&format!("SELECT whole::text FROM {table} AS whole")).await.concat();
        assert!(!rows.contains(SECRET_CANARY) && !rows.contains(&hex), "{table}: {rows}");
    }
}

async fn a_secret_that_the_api_echoes_is_never_stored_or_logged(mut env: TestEnvironment) {
    start_simulator(&mut env, 20, Behaviour::default()).await;
    env.execute_sql("UPDATE customers SET name = 'n'").await;
    env.set_variable(SECRET_VARIABLE, &format!("a+b/{SECRET_CANARY}=="));
    env.set_variable("CHUNKLINE_LOG", "trace");
    let error_status = Arc::new(AtomicU64::new(503));
    let job = build_scoring_job(
        &start_echo_api(error_status.clone()).await,
        "attempts = 3",
        "skip_limit = 2",
    );
    env.write_job(&job.replace("query = {", "query = { token = '${secrets.scoring_key}',"));

    let producer = env.start_run(&[]);
    producer.wait_for_log("no consumer is on the queue").await;
    let (connection, channel) = env.open_channel().await;
    let queued_message =
        channel.basic_get(env.queue_name().into(), BasicGetOptions::default()).await.unwrap();
    let queued_message = queued_message.unwrap().delivery;
    let mut output =
        format!("{:?}{}", queued_message.properties, String::from_utf8_lossy(&queued_message.data));
    connection.close(200, "".into()).await.unwrap();

    let consumers = env.start_consumers(1).await;
    consumers[0].wait_for_log("HTTP 503").await;
    env.wait_for_row_count(5, "chunkline_answers").await;
    assert_not_stored(&env).await;

    error_status.store(401, Relaxed);
    let failed_run = producer
        .wait_for_exit()
        .await
        .assert_exit_code(1)
        .assert_output_contains("Bearer [secret]");
    assert_not_stored(&env).await;

    error_status.store(200, Relaxed);
    let completed_run = env.run_job(&[]).await.assert_exit_code(3);
    let run_id = get_only_run_id(&env).await;
    build_scoring_oracle().with_failed_items([2, 3]).check_run(&env, &run_id).await;
    let failures =
        env.run_command(&["failures", &run_id]).await.assert_output_contains("token=[secret]");
    assert_not_stored(&env).await;

    output += &format!("{failed_run:?}{completed_run:?}{failures:?}");
    output.extend(consumers.iter().map(Process::read_log));
    assert!(
        output.contains("a call to the API scoring failed") && !output.contains(SECRET_CANARY),
        "{output}"
    );
}

async fn a_secret_that_the_api_echoes_reaches_no_sink(mut env: TestEnvironment) {
    start_simulator(&mut env, 5, Behaviour::default()).await;
    env.execute_sql("DELETE FROM customers WHERE id IN (2, 3)").await;
    env.set_variable(SECRET_VARIABLE, &format!("a+b/{SECRET_CANARY}=="));
    let job = build_scoring_job(&start_echo_api(Arc::default()).await, "", "")
        .replace("$.name", "$.echo");
    env.write_job(&job.replace("name = \"${item.name}\"", "token = '${secrets.scoring_key}'"));
    let _consumers = env.start_consumers(1).await;
    env.run_job(&[]).await.assert_exit_code(0);
    let expected = [1, 4, 5].map(|id| format!("/score/{id}?token=[secret] Bearer [secret]"));
    assert_eq!(env.fetch_texts("SELECT name FROM scores").await, expected);
}

async fn data_that_equals_another_steps_secret_is_not_masked(mut env: TestEnvironment) {
    let simulator = start_simulator(&mut env, 3, Behaviour::default()).await;
    env.execute_sql("UPDATE customers SET name = 'production'").await;
    env.set_variable("CHUNKLINE_SECRET_TENANT", "production");
    env.write_job(&format!(
        "{}
         [[steps]]
         name = 'second'
         source = {{ type = 'sql', table = 'customers' }}
         sink = {{ type = 'sql', table = 'names', columns = {{ name = 'text' }} }}
         [[steps.processors]]
         type = 'http'
         api = 'scoring'
         path = '/score/${{item.id}}'
         query = {{ name = '${{item.name}}' }}
         headers = {{ Authorization = 'Bearer ${{secrets.scoring_key}}' }}
         set = {{ name = '$.name' }}",
        build_scoring_job(&simulator.url(), "", "")
            .replace("headers = {", "headers = { X-Tenant = '${secrets.tenant}',")
    ));
    let _consumers = env.start_consumers(1).await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(env.fetch_texts("SELECT name FROM scores").await, ["[secret]"; 3]);
    assert_eq!(env.fetch_texts("SELECT name FROM names").await, ["production"; 3]);
}

async fn data_that_looks_like_a_secret_is_written_unchanged(mut env: TestEnvironment) {
    let simulator = start_simulator(
        &mut env,
        30,
        Behaviour { key: "1234".to_owned(), ..build_latency_behaviour(300) },
    )
    .await;
    env.set_variable(SECRET_VARIABLE, "1234");
    env.execute_sql("UPDATE customers SET name = 'tel 01234' || id || ' ftp://guest:welcome@host'")
        .await;
    env.write_job(&build_scoring_job(&simulator.url(), "max_concurrency = 4", ""));
    let _consumers = env.start_consumers(1).await;
    let mut producer = env.start_run(&[]);
    wait_for_successful_calls(&simulator, 8).await;
    producer.send_signal(Signal::SIGTERM);
    producer.wait_for_exit().await.assert_exit_code(4);

    // Some rows now come from saved responses, and the others directly from the API.
    simulator.update_behaviour(|api| api.latency = std::time::Duration::ZERO);
    assert_scored_exactly_once(&env, env.run_job(&[]).await).await;
    assert_eq!(simulator.counts().calls, 30);
}
