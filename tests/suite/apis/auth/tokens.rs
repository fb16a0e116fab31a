//! The refresh of OAuth2 access tokens, counted by the simulator.

use std::time::Duration;

use axum::http::{HeaderMap, StatusCode};
use axum::routing::get;
use axum::{Json, Router};
use chunkline_simulator::{ACCESS_TOKEN_PREFIX, Behaviour, KEY, Simulator};
use chunkline_tests::scoring::{
    SECRET_VARIABLE, assert_scored_exactly_once, start_simulator, wait_for_successful_calls,
};
use chunkline_tests::{Process, TestEnvironment, on_each, wait_until};
use serde_json::json;

use super::{build_job, format_oauth2, start_server};

on_each!([rabbit = Postgres + Rabbit]:
    a_fleet_refreshes_short_lived_tokens_and_repeats_no_call,
    an_echoed_token_is_never_stored_or_logged,
);

on_each!([sqlite = Sqlite + Memory]:
    steps_and_chunks_share_one_token,
    a_revoked_token_is_replaced_once_with_a_rotated_client_secret,
    a_wrong_client_secret_fails_the_run,
    a_token_that_the_api_always_denies_fails_the_run,
    a_token_endpoint_outage_pauses_the_run_and_fails_no_item,
    a_call_that_waits_longer_than_the_token_lifetime_gets_a_fresh_token,
    a_crash_and_a_new_token_repeat_no_call,
);

/// Starts a simulator that requires tokens with `lifetime_seconds`, and writes its job with `api_settings`.
async fn start_oauth_simulator(
    env: &mut TestEnvironment,
    customer_count: u64,
    lifetime_seconds: u64,
    api_settings: &str,
) -> Simulator {
    let token_lifetime = Duration::from_secs(lifetime_seconds);
    let behaviour = Behaviour { oauth: true, token_lifetime, ..Behaviour::default() };
    let simulator = start_simulator(env, customer_count, behaviour).await;
    let auth = format_oauth2(&simulator.url(), "");
    env.write_job(&build_job(&simulator.url(), &format!("{auth}\n{api_settings}")));
    simulator
}

async fn a_fleet_refreshes_short_lived_tokens_and_repeats_no_call(mut env: TestEnvironment) {
    let simulator = start_oauth_simulator(&mut env, 150, 2, "rate = '30/s'\nattempts = 1").await;
    let _consumers = env.start_consumers(3).await;
    assert_scored_exactly_once(&env, env.run_job(&[]).await).await;
    let (counts, arrivals) = (simulator.counts(), simulator.arrivals());
    assert_eq!((counts.succeeded, counts.repeats_of_succeeded), (150, 0));
    // A consumer requests at most one token a second.
    let max_token_count = 3 * (arrivals.last().unwrap().as_secs() + 2);
    assert!((3..=max_token_count).contains(&counts.tokens_issued), "{counts:?}");
    // A call is rejected only if its process stalls between reading the token and sending it, so that the token
    // expires.
    assert!(counts.rejected.key <= 15, "{counts:?}");
}

async fn an_echoed_token_is_never_stored_or_logged(mut env: TestEnvironment) {
    let simulator = start_oauth_simulator(&mut env, 40, 1, "").await;
    env.set_variable("CHUNKLINE_LOG", "trace");
    let echo_token = async |headers: HeaderMap| {
        json!({ "name": headers["authorization"].to_str().unwrap(), "score": 1 }).to_string()
    };
    let reject_with_token = async |headers: HeaderMap| {
        (StatusCode::NOT_FOUND, Json(json!({ "error": headers["authorization"].to_str().ok() })))
    };
    let router = Router::new()
        .route("/score/{id}", get(echo_token))
        .route("/score/2", get(reject_with_token));
    let settings =
        format!("{}\ncache_ttl = '1d'\nrate = '20/s'", format_oauth2(&simulator.url(), ""));
    let job = build_job(&start_server(router).await, &settings);
    env.write_job(&job.replace("name = \"score\"", "name = \"score\"\nskip_limit = 1"));

    let consumers = env.start_consumers(2).await;
    let run = env.run_job(&[]).await.assert_exit_code(3);
    assert!(simulator.counts().tokens_issued > 1);
    assert_eq!(env.fetch_texts("SELECT name FROM scores").await, ["Bearer [secret]"; 39]);
    let failures = env.run_command(&["failures", &run.run_id()]).await;
    let mut searched_text =
        format!("{run:?}{:?}", failures.assert_output_contains("Bearer [secret]"));
    searched_text.extend(consumers.iter().map(Process::read_log));
    let tables = "SELECT tablename::text FROM pg_tables WHERE schemaname = 'public'";
    for table in env.fetch_texts(tables).await {
        searched_text
            .extend(env.fetch_texts(&format!("SELECT whole::text FROM {table} AS whole")).await);
    }
    let format_hex =
        |text: &str| text.bytes().map(|byte| format!("{byte:02x}")).collect::<String>();
    assert!(
        searched_text.contains(&format_hex("Bearer [secret]")),
        "no cached response was searched"
    );
    for secret in [ACCESS_TOKEN_PREFIX, KEY] {
        assert!(
            !searched_text.contains(secret) && !searched_text.contains(&format_hex(secret)),
            "{secret} leaked"
        );
    }
}

async fn steps_and_chunks_share_one_token(mut env: TestEnvironment) {
    let simulator = start_oauth_simulator(&mut env, 60, 3600, "").await;
    simulator.update_behaviour(|api| api.omit_expires_in = true);
    let job = build_job(&simulator.url(), &format_oauth2(&simulator.url(), ""))
        .replace("name = \"score\"", "name = \"score\"\nchunk_size = 10");
    let second_step = job[job.find("[[steps]]").unwrap()..].replace("\"score\"", "\"repeat\"");
    env.write_job(&format!("{job}\n{second_step}"));
    env.run_command(&["check", "job.toml"]).await.assert_exit_code(0);
    assert_eq!(simulator.counts().tokens_issued, 0);
    env.run_job(&[]).await.assert_exit_code(0);
    let counts = simulator.counts();
    assert_eq!((counts.tokens_issued, counts.calls, counts.succeeded), (1, 120, 120));
}

async fn a_revoked_token_is_replaced_once_with_a_rotated_client_secret(mut env: TestEnvironment) {
    let simulator =
        start_oauth_simulator(&mut env, 40, 3600, "attempts = 1\nmax_concurrency = 4").await;
    env.set_variable(SECRET_VARIABLE, "");
    env.set_variable(&format!("{SECRET_VARIABLE}_FILE"), "secret");
    env.write_file("secret", KEY);
    // A 429 does not count against `attempts`, and keeps the run from completing before the revocation.
    simulator.update_behaviour(|api| api.rate = Some(0));
    let producer = env.start_run(&[]);
    wait_until("a call has arrived", async || simulator.counts().calls > 0).await;
    env.write_file("secret", "rotated-secret");
    simulator.update_behaviour(|api| api.key = "rotated-secret".into());
    simulator.revoke_tokens();
    simulator.update_behaviour(|api| api.rate = None);
    assert_scored_exactly_once(&env, producer.wait_for_exit().await).await;
    let counts = simulator.counts();
    assert_eq!((counts.tokens_issued, counts.token_requests_refused, counts.succeeded), (2, 0, 40));
    assert!((1..=4).contains(&counts.rejected.key), "{counts:?}");
}

async fn a_wrong_client_secret_fails_the_run(mut env: TestEnvironment) {
    let simulator = start_oauth_simulator(&mut env, 40, 3600, "").await;
    env.set_variable(SECRET_VARIABLE, "wrong-secret");
    let output = env.run_job(&[]).await.assert_exit_code(1);
    output.assert_error_code("api_token_denied").assert_output_contains("invalid_client");
    let counts = simulator.counts();
    assert!(counts.calls == 0 && (1..=3).contains(&counts.token_requests_refused), "{counts:?}");

    env.set_variable(SECRET_VARIABLE, KEY);
    assert_scored_exactly_once(&env, env.run_job(&[]).await).await;
}

async fn a_token_that_the_api_always_denies_fails_the_run(mut env: TestEnvironment) {
    let issuer = start_oauth_simulator(&mut env, 200, 3600, "").await;
    let api = Simulator::start(Behaviour { oauth: true, ..Behaviour::default() }).await.unwrap();
    env.write_job(&build_job(&api.url(), &format_oauth2(&issuer.url(), "")));
    env.run_job(&[]).await.assert_exit_code(1).assert_error_code("api_credentials_denied");
    assert_eq!(issuer.counts().tokens_issued, 2);
    assert!(api.counts().calls < 40, "{:?}", api.counts());
}

async fn a_token_endpoint_outage_pauses_the_run_and_fails_no_item(mut env: TestEnvironment) {
    let simulator = start_oauth_simulator(&mut env, 20, 3600, "max_wait = '1s'").await;
    simulator.update_behaviour(|api| api.token_outage = true);
    env.run_job(&[]).await.assert_exit_code(4).assert_error_code("api_unavailable");

    let settings = "attempts = 1\nbudget = { calls = 20 }";
    let auth = format_oauth2(&simulator.url(), "");
    env.write_job(&build_job(&simulator.url(), &format!("{auth}\n{settings}")));
    let (producer, initial_refused_count) =
        (env.start_run(&[]), simulator.counts().token_requests_refused);
    wait_until("the token request has been retried", async || {
        simulator.counts().token_requests_refused >= initial_refused_count + 2
    })
    .await;
    simulator.update_behaviour(|api| api.token_outage = false);
    assert_scored_exactly_once(&env, producer.wait_for_exit().await).await;
    assert_eq!((simulator.counts().tokens_issued, simulator.counts().calls), (1, 20));
}

async fn a_call_that_waits_longer_than_the_token_lifetime_gets_a_fresh_token(
    mut env: TestEnvironment,
) {
    let simulator = start_oauth_simulator(&mut env, 2, 2, "").await;
    simulator.update_behaviour(|api| api.omit_expires_in = true);
    let auth = format_oauth2(&simulator.url(), "token_lifetime = '1s'");
    env.write_job(&build_job(&simulator.url(), &format!("{auth}\nrate = '1/3s'")));
    assert_scored_exactly_once(&env, env.run_job(&[]).await).await;
    assert_eq!(simulator.counts().calls, 2);
}

async fn a_crash_and_a_new_token_repeat_no_call(mut env: TestEnvironment) {
    let simulator = start_oauth_simulator(&mut env, 30, 3600, "max_concurrency = 1").await;
    simulator.update_behaviour(|api| api.latency = Duration::from_millis(200));
    let producer = env.start_run(&[]);
    wait_for_successful_calls(&simulator, 5).await;
    producer.kill();
    simulator.update_behaviour(|api| api.latency = Duration::ZERO);
    assert_scored_exactly_once(&env, env.run_job(&[]).await).await;
    let counts = simulator.counts();
    assert_eq!(counts.tokens_issued, 2);
    assert!(counts.repeats_of_accepted <= 1, "only the call in flight is repeated: {counts:?}");
}
