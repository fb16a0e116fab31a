//! The liveness probe succeeds while a process runs, and the readiness probe while its database and broker respond.

use chunkline_tests::Proxy;
use nix::sys::signal::Signal;

use super::*;

#[tokio::test]
async fn a_consumer_stays_alive_without_its_servers_and_reports_which_is_unreachable() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    let database_proxy = Proxy::start_for_variable(&mut env, DATABASE_URL).await;
    let broker_proxy = Proxy::start_for_variable(&mut env, BROKER_URL).await;
    database_proxy.set_unreachable(true);
    let consumer = env.start_consumer(&LISTEN_ARGUMENTS);
    let endpoints = Endpoints::discover(&consumer).await;
    endpoints.wait_for_readiness(503, "starting: cannot open the database").await;
    assert_eq!(endpoints.get("/healthz").await.0, 200);
    database_proxy.set_unreachable(false);

    for (proxy, name) in
        [(&broker_proxy, "the broker 127.0.0.1"), (&database_proxy, "the database")]
    {
        endpoints.wait_for_readiness(200, "ready").await;
        proxy.set_unreachable(true);
        endpoints.wait_for_readiness(503, name).await;
        assert_eq!(endpoints.get("/healthz").await.0, 200);
        proxy.set_unreachable(false);
    }
    endpoints.wait_for_readiness(200, "ready").await;
    assert!(endpoints.get_metric("transient_errors_total", "").await > 0.0);
}

#[tokio::test]
async fn a_draining_consumer_is_live_but_not_ready() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    create_copy_tables(&env, 1).await;
    let api = prepare_hanging_api_job(&mut env, "").await;
    let (mut consumer, _producer) = (env.start_consumer(&LISTEN_ARGUMENTS), env.start_run(&[]));
    let endpoints = Endpoints::discover(&consumer).await;
    wait_for_in_flight_calls(&api, 1).await;
    consumer.send_signal(Signal::SIGTERM);
    endpoints.wait_for_readiness(503, "stopping").await;
    assert_eq!(endpoints.get("/healthz").await.0, 200);
}

#[tokio::test]
async fn an_address_in_use_fails_only_the_commands_that_would_listen() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    prepare_chunked_copy(&env, 1).await;
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    env.set_variable("CHUNKLINE_LISTEN", &listener.local_addr().unwrap().to_string());
    env.start_consumer(&[])
        .wait_for_exit()
        .await
        .assert_exit_code(2)
        .assert_error_code("listen_failed");
    env.run_job(&[]).await.assert_exit_code(2).assert_error_code("listen_failed");
    env.run_command(&["ui", "--listen", env.get_variable("CHUNKLINE_LISTEN")])
        .await
        .assert_exit_code(2)
        .assert_error_code("listen_failed");
    env.run_command(&["runs"]).await.assert_exit_code(0);
}
