//! The metrics agree with the ledger and with the call count of the API simulator.

use chunkline_simulator::Behaviour;
use chunkline_tests::scoring;

use super::*;

#[tokio::test]
async fn producer_and_consumer_metrics_match_the_ledger() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    create_copy_tables(&env, 100).await;
    env.execute_sql("ALTER TABLE dst ADD CHECK (id > 30)").await;
    let filter = r#"processors = [{ type = "filter", keep = "id <= 930" }, "#;
    let job = build_copy_job("chunk_size = 10\nskip_limit = 3").replace("processors = [", filter);
    // The second step keeps the producer running, so that its metrics can be scraped.
    env.write_job(&format!(
        "{job}\n[[steps]]\nname = 'wait'\nsql = 'DO $$ BEGIN PERFORM pg_sleep(100); END $$'"
    ));
    let producer = env.start_run(&LISTEN_ARGUMENTS);
    let producer_endpoints = Endpoints::discover(&producer).await;
    let step_labels = format!(r#"job_name="{}",step="copy""#, env.name);
    producer_endpoints
        .wait_for_metric("step_chunks", &format!(r#"{step_labels},state="unfinished""#), 10.0)
        .await;
    producer_endpoints.wait_for_metric("step_source_items", &step_labels, 100.0).await;
    producer_endpoints.wait_for_readiness(200, "ready").await;

    let consumer = env.start_consumer(&LISTEN_ARGUMENTS);
    let consumer_endpoints = Endpoints::discover(&consumer).await;
    for (outcome, item_count) in [("done", 90.0), ("filtered", 7.0), ("failed", 3.0)] {
        let labels = format!(r#"{step_labels},outcome="{outcome}""#);
        consumer_endpoints.wait_for_metric("items_total", &labels, item_count).await;
        producer_endpoints.wait_for_metric("step_items", &labels, item_count).await;
    }
    consumer_endpoints.wait_for_metric("chunks_completed_total", &step_labels, 10.0).await;
    consumer_endpoints.wait_for_metric("rows_written_total", &step_labels, 90.0).await;
    consumer_endpoints.wait_for_metric("chunks_in_hand", &step_labels, 0.0).await;
    assert!(consumer_endpoints.get_metric("commit_seconds_count", &step_labels).await >= 1.0);
    producer_endpoints.wait_for_metric("step_chunks", "completed", 10.0).await;
    producer_endpoints.wait_for_metric("step_chunks", "unfinished", 0.0).await;
    assert!(producer_endpoints.get_metric("chunks_published_total", &step_labels).await >= 10.0);
}

#[tokio::test]
async fn api_metrics_report_calls_by_outcome_and_the_current_limits() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    let behaviour = Behaviour { error_share: 0.1, ..Behaviour::default() };
    let api = scoring::start_simulator(&mut env, 100, behaviour).await;
    env.write_job(&scoring::build_scoring_job(
        &api.url(),
        "rate = '100/s'\nmax_concurrency = 7\nattempts = 20",
        "",
    ));
    let consumer = env.start_consumer(&LISTEN_ARGUMENTS);
    env.run_job(&[]).await.assert_exit_code(0);

    let endpoints = Endpoints::discover(&consumer).await;
    let get_api_metric = async |name| endpoints.get_metric(name, r#"api="scoring""#).await;
    assert_eq!(get_api_metric("api_calls_total").await, api.counts().calls as f64);
    assert_eq!(endpoints.get_metric("api_calls_total", r#"outcome="answered""#).await, 100.0);
    assert_eq!(get_api_metric("api_answer_seconds_count").await, 100.0);
    assert_eq!(get_api_metric("api_calls_in_flight").await, 0.0);
    // The errors may have lowered both limits.
    assert!((0.1..=100.0).contains(&get_api_metric("api_rate_limit").await));
    assert!((1.0..=7.0).contains(&get_api_metric("api_concurrency_limit").await));
}
