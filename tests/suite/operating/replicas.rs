//! A consumer replica's limits and job selection, and rolling restarts.

use chunkline_tests::scoring;
use nix::sys::signal::Signal;
use sqlx::{Connection, Executor, PgConnection};

use super::*;

#[tokio::test]
async fn a_rolling_restart_of_three_replicas_repeats_no_call() {
    const ITEM_COUNT: u64 = 600;
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    let api =
        scoring::start_simulator(&mut env, ITEM_COUNT, scoring::build_latency_behaviour(500)).await;
    env.write_job(&scoring::build_scoring_job(
        &api.url(),
        "max_concurrency = 6\nattempts = 1",
        "chunk_size = 20",
    ));
    // A low concurrency spreads the chunks over all replicas.
    env.set_variable("CHUNKLINE_CONCURRENCY", "2");
    env.set_variable("CHUNKLINE_LISTEN", LISTEN_ARGUMENTS[1]);
    let (old_replicas, mut new_replicas) = (env.start_consumers(3).await, Vec::new());
    let mut producer = env.start_run(&[]);

    for mut replica in old_replicas {
        new_replicas.extend(env.start_consumers(1).await);
        let endpoints = Endpoints::discover(&replica).await;
        let is_calling = async || endpoints.get_metric("api_calls_in_flight", "").await > 0.0;
        wait_until("the replica has a call in flight", is_calling).await;
        replica.send_signal(Signal::SIGTERM);
        replica.wait_for_exit().await.assert_exit_code(0);
    }
    assert!(producer.is_running());
    api.update_behaviour(|api| api.latency = std::time::Duration::ZERO);
    scoring::assert_scored_exactly_once(&env, producer.wait_for_exit().await).await;
    assert_eq!(api.counts().calls, ITEM_COUNT);
}

#[tokio::test]
async fn a_consumer_holds_as_many_chunks_as_its_concurrency() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    create_copy_tables(&env, 12).await;
    let api = prepare_hanging_api_job(&mut env, "chunk_size = 1").await;
    let _consumer = env.start_consumer(&["--concurrency", "2"]);
    let _producer = env.start_run(&[]);
    wait_for_in_flight_calls(&api, 2).await;
    wait_for_queue_depth(&env, 10).await;
    assert_eq!(env.count_rows("chunkline_leases").await, 2);
}

#[tokio::test]
async fn a_consumer_does_not_exceed_its_pool_size() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    create_copy_tables(&env, 2000).await;
    // A partitioned step reads and commits concurrently, so it would use more connections without the limit.
    let job =
        build_copy_job("chunk_size = 20").replace(r#""src""#, r#""src", partition = "range""#);
    env.write_job(&job);
    let mut url = url::Url::parse(env.get_variable(DATABASE_URL)).unwrap();
    url.query_pairs_mut().append_pair("application_name", &env.name);
    let _consumer = env.start_consumer(&["--pool-size", "3", "--database", url.as_str()]);
    env.run_job(&[]).await.assert_exit_code(0);
    assert_copied_exactly_once(&env).await;
    let sessions = format!("pg_stat_activity WHERE application_name LIKE '{}%'", env.name);
    assert!((1..=3).contains(&env.count_rows(&sessions).await));
}

#[tokio::test]
async fn a_consumer_serves_only_its_jobs_and_the_producer_reports_it() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    prepare_chunked_copy(&env, 3).await;
    let _other_consumer = env.start_consumer(&["--jobs", "one,another"]);
    let producer = env.start_run(&[]);
    producer.wait_for_log(&format!("its --jobs leave out `{}`", env.name)).await;
    wait_for_queue_depth(&env, 3).await;

    env.set_variable("CHUNKLINE_JOBS", &format!("one, {}", env.name));
    let _consumers = env.start_consumers(1).await;
    producer.wait_for_exit().await.assert_exit_code(0);
    assert_copied_exactly_once(&env).await;
}

#[tokio::test]
async fn an_empty_environment_variable_is_treated_as_unset() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    prepare_chunked_copy(&env, 1).await;
    for name in ["JOBS", "CONCURRENCY", "POOL_SIZE", "DRAIN_TIMEOUT", "LISTEN", "LOG_FORMAT"] {
        env.set_variable(&format!("CHUNKLINE_{name}"), "");
    }
    env.set_variable("OTEL_EXPORTER_OTLP_ENDPOINT", "");
    let _consumers = env.start_consumers(1).await;
    assert!(!env.run_job(&[]).await.assert_exit_code(0).stderr.contains("/metrics"));
}

#[tokio::test]
async fn a_lock_on_one_jobs_sink_blocks_no_other_job() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    prepare_chunked_copy(&env, 3).await;
    let blocked_producer = env.start_run(&[]);
    wait_for_queue_depth(&env, 3).await;
    let mut user_connection = PgConnection::connect(env.get_variable(DATABASE_URL)).await.unwrap();
    user_connection.execute("BEGIN; LOCK dst").await.unwrap();
    let _consumers = env.start_consumers(1).await;
    blocked_producer.wait_for_log("waits for a lock").await;

    let mut other_env = TestEnvironment::new(DatabaseKind::Sqlite, env.transport_kind).await;
    other_env.set_variable(DATABASE_URL, env.get_variable(DATABASE_URL));
    other_env.write_job(&build_copy_job("").replace("dst", "elsewhere"));
    other_env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([30, 0, 0]);

    user_connection.execute("COMMIT").await.unwrap();
    build_copy_oracle()
        .check_run(&env, &blocked_producer.wait_for_exit().await.assert_exit_code(0).run_id())
        .await;
}
