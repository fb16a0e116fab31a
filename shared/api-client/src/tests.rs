//! Tests of the API client with a real ledger and a real HTTP server.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::Router;
use axum::extract::Path;
use axum::http::HeaderMap;
use axum::response::Redirect;
use axum::routing::{get, post};
use chunkline_core::error::Class;
use chunkline_core::secret::{RedactedBytes, Secret, Secrets};
use chunkline_database::Database;
use chunkline_job::Cost;
use chunkline_simulator::{Behaviour, KEY, Simulator, choose_quota_time_zone};
use futures::future::join_all;
use reqwest::Method;
use reqwest::header::AUTHORIZATION;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use super::*;

struct Fixture {
    ledger: Ledger,
    api: Api,
    execution: StepExecutionId,
    stop: CancellationToken,
    _temp_directory: TempDir,
}

impl Fixture {
    async fn new(base_url: &str, settings: &str) -> Self {
        // Reading the secret registers it for redaction, as a consumer does before its first call.
        Secrets::Static([("key".to_owned(), Secret::new(KEY))].into()).get("key").unwrap();
        let temp_directory = TempDir::new().unwrap();
        let url = format!("sqlite://{}", temp_directory.path().join("ledger.db").display());
        let ledger = Ledger::open(&Database::open(&url).await.unwrap()).await.unwrap();
        let api = toml::from_str(&format!("base_url = '{base_url}'\n{settings}")).unwrap();
        let api = Api { name: "scoring".to_owned(), ..api };
        let execution = StepExecutionId { run: "run".to_owned(), step: 0, epoch: 1 };
        Self {
            ledger,
            api,
            execution,
            stop: CancellationToken::new(),
            _temp_directory: temp_directory,
        }
    }

    async fn create_calls(&self, client: &ApiClient, chunk: i64) -> Calls {
        Calls::new(client, &self.execution, chunk, self.stop.clone())
    }

    async fn list_saved_records(&self) -> Vec<Vec<u8>> {
        let rows = self.ledger.database().fetch("SELECT answer FROM chunkline_answers", &[]).await;
        rows.unwrap().into_iter().map(|(content,)| content).collect()
    }

    /// Returns a chunk's `Calls` on a new API client, as in a consumer that has just started.
    async fn create_calls_on_new_client(&self, chunk: i64) -> Calls {
        self.create_calls(&ApiClient::new(self.ledger.clone()).unwrap(), chunk).await
    }

    fn build_request(&self, path: &str) -> Request {
        let headers =
            HeaderMap::from_iter([(AUTHORIZATION, format!("Bearer {KEY}").parse().unwrap())]);
        let url = self.api.base_url.join(path).unwrap();
        Request { id: 0, method: Method::GET, url, headers, body: None, cost: Cost::ONE }
    }

    async fn send_get(&self, calls: &Calls, path: &str) -> Result<String> {
        calls.call(&self.api, self.build_request(path), read_response).await
    }

    async fn fetch_scores(&self, calls: &Calls, ids: std::ops::Range<i64>) -> Vec<Result<String>> {
        join_all(ids.map(|id| async move { self.send_get(calls, &format!("/score/{id}")).await }))
            .await
    }
}

fn read_response(response: &Answer) -> Result<String, Trouble> {
    let text = String::from_utf8_lossy(&response.body).into_owned();
    match response.status.as_u16() {
        200 => Ok(text),
        401 => Err(Trouble::Fatal(text)),
        404 => Err(Trouble::Item(text)),
        429 => Err(Trouble::Rate(text)),
        status => Err(Trouble::Passing(status.to_string())),
    }
}

fn count_outcomes(outcomes: &[Result<String>], class: Option<Class>) -> usize {
    outcomes.iter().filter(|outcome| outcome.as_ref().err().map(Error::class) == class).count()
}

fn format_quota(calls_per_day: u32) -> String {
    format!("quota = {{ per_day = {calls_per_day}, time_zone = '{}' }}", choose_quota_time_zone())
}

async fn start_simulator(configure_behaviour: impl FnOnce(&mut Behaviour)) -> Simulator {
    let simulator = Simulator::start(Behaviour::default()).await.unwrap();
    simulator.update_behaviour(configure_behaviour);
    simulator
}

async fn start_server(routes: Router) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, routes).into_future());
    url
}

async fn wait_until(condition: impl Fn() -> bool) {
    let poll = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), poll).await.unwrap();
}

#[tokio::test]
async fn a_redelivered_chunk_reuses_every_saved_response_including_rejections() {
    let server = start_simulator(|api| api.missing_ids = vec![3]).await;
    let fixture = Fixture::new(&server.url(), "").await;
    let first_outcomes =
        fixture.fetch_scores(&fixture.create_calls_on_new_client(0).await, 0..20).await;
    let redelivered_outcomes =
        fixture.fetch_scores(&fixture.create_calls_on_new_client(0).await, 0..20).await;
    assert_eq!(
        (count_outcomes(&first_outcomes, None), count_outcomes(&first_outcomes, Some(Class::Item))),
        (19, 1)
    );
    assert_eq!((redelivered_outcomes, server.counts().calls), (first_outcomes, 20));
}

#[tokio::test]
async fn a_resumed_run_repeats_only_rejected_requests() {
    let server = start_simulator(|api| api.missing_ids = vec![3]).await;
    let mut fixture = Fixture::new(&server.url(), "").await;
    fixture.fetch_scores(&fixture.create_calls_on_new_client(0).await, 0..20).await;
    server.update_behaviour(|api| api.missing_ids.clear());
    fixture.execution.epoch += 1;
    let resumed_result =
        fixture.fetch_scores(&fixture.create_calls_on_new_client(0).await, 0..20).await;
    assert_eq!((count_outcomes(&resumed_result, None), server.counts().calls), (20, 21));
}

#[tokio::test]
async fn consumers_share_the_concurrency_and_the_quota() {
    let server = start_simulator(|api| api.latency = Duration::from_millis(20)).await;
    let fixture =
        Fixture::new(&server.url(), &format!("max_concurrency = 4\n{}", format_quota(50))).await;
    let run_consumer = async |chunk| {
        fixture.fetch_scores(&fixture.create_calls_on_new_client(chunk).await, 0..25).await
    };
    let outcomes = join_all([0, 1, 2].map(run_consumer)).await.concat();
    assert_eq!(
        (count_outcomes(&outcomes, None), count_outcomes(&outcomes, Some(Class::Exhausted))),
        (50, 25)
    );
    assert!(server.counts().calls == 50 && server.counts().peak_in_flight <= 4);
}

#[tokio::test]
async fn stopping_cancels_waiting_calls_and_saves_the_calls_in_flight() {
    let server = start_simulator(|api| api.latency = Duration::from_secs(1)).await;
    let fixture = Fixture::new(&server.url(), "max_concurrency = 2").await;
    let calls = fixture.create_calls_on_new_client(0).await;
    let (outcomes, ()) = tokio::join!(fixture.fetch_scores(&calls, 0..10), async {
        wait_until(|| server.counts().calls == 2).await;
        fixture.stop.cancel();
    });
    assert_eq!(
        (count_outcomes(&outcomes, None), count_outcomes(&outcomes, Some(Class::Stopped))),
        (2, 8)
    );
    assert_eq!(fixture.list_saved_records().await.len(), 2);
}

#[tokio::test]
async fn an_invalid_key_fails_all_chunks_and_a_resumed_run_has_no_stale_error() {
    let server = start_simulator(|api| api.key = "another".to_owned()).await;
    let mut fixture = Fixture::new(&server.url(), "rate = '30/s'").await;
    let client = ApiClient::new(fixture.ledger.clone()).unwrap();
    let chunks = [fixture.create_calls(&client, 0).await, fixture.create_calls(&client, 1).await];
    let outcomes =
        join_all(chunks.iter().map(|calls| fixture.fetch_scores(calls, 0..50))).await.concat();
    assert_eq!(count_outcomes(&outcomes, Some(Class::Fatal)), 100);
    assert!(server.counts().calls < 10, "{:?}", server.counts());

    server.update_behaviour(|api| api.key = KEY.to_owned());
    fixture.execution.epoch += 1;
    assert_eq!(
        count_outcomes(
            &fixture.fetch_scores(&fixture.create_calls(&client, 0).await, 0..3).await,
            None
        ),
        3
    );
}

#[tokio::test]
async fn an_outage_is_reported_only_for_its_run_and_uses_no_attempt() {
    let server = start_simulator(|api| api.outage = true).await;
    let fixture = Fixture::new(&server.url(), "attempts = 1").await;
    let client = ApiClient::new(fixture.ledger.clone()).unwrap();
    let calls = fixture.create_calls(&client, 0).await;
    let (outcomes, ()) = tokio::join!(fixture.fetch_scores(&calls, 0..30), async {
        let get_reason = || client.get_blocked_reason(&fixture.execution);
        wait_until(|| get_reason().as_deref() == Some("the API scoring is down (503)")).await;
        let other_execution =
            StepExecutionId { run: "other".to_owned(), ..fixture.execution.clone() };
        assert_eq!(client.get_blocked_reason(&other_execution), None);
        server.update_behaviour(|api| api.outage = false);
    });
    assert_eq!(
        (count_outcomes(&outcomes, None), client.get_blocked_reason(&fixture.execution)),
        (30, None)
    );
}

#[tokio::test]
async fn a_single_item_that_always_times_out_fails_without_showing_its_url() {
    let server = start_simulator(|api| api.latency = Duration::from_secs(30)).await;
    let fixture = Fixture::new(&server.url(), "attempts = 2\ntimeout = '2s'").await;
    let error = fixture
        .send_get(&fixture.create_calls_on_new_client(0).await, "/score/1?name=x")
        .await
        .unwrap_err();
    let cause = "no response within the `timeout` of 2s (attempt 2 of 2 at the API scoring)";
    assert_eq!((error, server.counts().calls), (Error::item(cause), 2));
}

#[tokio::test]
async fn redirects_are_charged_and_followed_only_within_the_origin() {
    let other_origin = start_simulator(|_| {}).await;
    let cross_origin_redirect = Redirect::temporary(&format!("{}/score/1", other_origin.url()));
    let redirect_handler = async |Path(remaining_hops): Path<u32>| match remaining_hops {
        0 => Ok("arrived"),
        _ => Err(Redirect::temporary(&(remaining_hops - 1).to_string())),
    };
    let url = start_server(
        Router::new()
            .route("/hop/{left}", get(redirect_handler))
            .route("/away", get(cross_origin_redirect)),
    )
    .await;

    let fixture = Fixture::new(&url, "").await;
    let calls = fixture.create_calls_on_new_client(0).await;
    assert_eq!(fixture.send_get(&calls, "/hop/5").await.unwrap(), "arrived");
    assert_eq!(fixture.send_get(&calls, "/hop/6").await.unwrap_err().class(), Class::Item);
    let error = fixture.send_get(&calls, "/away").await.unwrap_err();
    assert!(
        error.to_string().contains(&other_origin.url()) && other_origin.counts().calls == 0,
        "{error}"
    );

    let fixture = Fixture::new(&url, &format_quota(2)).await;
    let error =
        fixture.send_get(&fixture.create_calls_on_new_client(0).await, "/hop/2").await.unwrap_err();
    assert_eq!(error.class(), Class::Exhausted);
}

#[tokio::test]
async fn a_response_is_read_and_saved_without_the_secrets_of_its_request() {
    let echo_handler = async |headers: HeaderMap| {
        format!("{} ftp://guest:welcome@host", headers[AUTHORIZATION].to_str().unwrap())
    };
    let url = start_server(Router::new().route("/", get(echo_handler))).await;
    // A second call would be over the quota.
    let fixture = Fixture::new(&url, &format_quota(1)).await;
    for _delivery in 0..2 {
        let body =
            fixture.send_get(&fixture.create_calls_on_new_client(0).await, "/").await.unwrap();
        assert_eq!(body, "Bearer [secret] ftp://guest:welcome@host");
    }
    let saved_content = fixture.list_saved_records().await;
    let saved_content = lz4_flex::block::decompress_size_prepended(&saved_content[0]).unwrap();
    let saved_content = String::from_utf8_lossy(&saved_content);
    assert!(saved_content.contains("Bearer") && !saved_content.contains(KEY), "{saved_content}");
}

#[tokio::test]
async fn request_key_changes_with_a_header_but_not_with_a_rotated_secret() {
    let fixture = Fixture::new("http://localhost", "").await;
    let compute_key = |secret: &str, language: &str| {
        Secrets::Static([("token".to_owned(), Secret::new(secret))].into()).get("token").unwrap();
        let mut request = fixture.build_request(&format!("/?token={secret}"));
        request.headers.insert(AUTHORIZATION, secret.parse().unwrap());
        request.headers.insert("accept-language", language.parse().unwrap());
        request.compute_key()
    };
    assert_eq!(compute_key("old-token", "en"), compute_key("new-token", "en"));
    assert_ne!(compute_key("new-token", "en"), compute_key("new-token", "ko"));
}

#[tokio::test]
async fn a_response_saved_in_ledger_version_1_is_reused() {
    let fixture = Fixture::new("http://127.0.0.1:1", "").await;
    let parts = ["GET", "http://127.0.0.1:1/", "", "authorization", &format!("Bearer {KEY}")];
    let key = chunkline_core::hash::compute_stable_hash(&(
        0u128,
        parts.map(|part| RedactedBytes::new(part.as_bytes())).as_slice(),
    ));
    let calls = fixture.create_calls_on_new_client(0).await;
    calls.save_records(vec![(key, compress(&(200, RedactedBytes::new(b"paid"))))]).await.unwrap();
    assert_eq!(fixture.send_get(&calls, "/").await.unwrap(), "paid");
}

#[tokio::test]
async fn a_write_that_got_a_303_is_not_sent_again_after_a_pause() {
    let post_count = Arc::new(AtomicUsize::new(0));
    let counter = post_count.clone();
    let create_handler = move || async move {
        counter.fetch_add(1, Ordering::Relaxed);
        Redirect::to("/result")
    };
    let url = start_server(
        Router::new().route("/", post(create_handler)).route("/result", get(async || "created")),
    )
    .await;
    let mut fixture = Fixture::new(&url, "budget.calls = 1").await;
    let request = Request { method: Method::POST, ..fixture.build_request("/") };
    let paused_result = fixture
        .create_calls_on_new_client(0)
        .await
        .call(&fixture.api, request.clone(), read_response)
        .await;
    assert_eq!(paused_result.unwrap_err().class(), Class::Exhausted);

    (fixture.api.budget.calls, fixture.execution.epoch) = (None, 2);
    let resumed_result = fixture
        .create_calls_on_new_client(0)
        .await
        .call(&fixture.api, request, read_response)
        .await;
    assert_eq!(
        (resumed_result.unwrap().as_str(), post_count.load(Ordering::Relaxed)),
        ("created", 1)
    );
}

#[tokio::test]
async fn a_response_that_cannot_be_read_is_not_cached() {
    let server = start_simulator(|_| {}).await;
    let fixture = Fixture::new(&server.url(), "cache_ttl = '1h'").await;
    let reject_response = |_: &Answer| Err::<(), _>(Trouble::Item("unreadable".to_owned()));
    fixture
        .create_calls_on_new_client(0)
        .await
        .call(&fixture.api, fixture.build_request("/score/1"), reject_response)
        .await
        .unwrap_err();
    let other_row_request = Request { id: 1, ..fixture.build_request("/score/1") };
    fixture
        .create_calls_on_new_client(1)
        .await
        .call(&fixture.api, other_row_request, read_response)
        .await
        .unwrap();
    assert_eq!(server.counts().calls, 2);
}

#[tokio::test]
async fn an_oversized_response_or_cost_fails_its_item() {
    let url =
        start_server(Router::new().route("/", get(async || vec![b'x'; (16 << 20) + 1]))).await;
    let fixture = Fixture::new(&url, "cost_rate = '100/min'").await;
    let calls = fixture.create_calls_on_new_client(0).await;
    let over_cost_limit = calls
        .call(
            &fixture.api,
            Request { cost: Cost::from_f64(101.0).unwrap(), ..fixture.build_request("/") },
            read_response,
        )
        .await;
    for (outcome, expected) in
        [(over_cost_limit, "can never fit"), (fixture.send_get(&calls, "/").await, "than 16 MiB")]
    {
        let error = outcome.unwrap_err();
        assert!(error.class() == Class::Item && error.to_string().contains(expected), "{error}");
    }
}

#[tokio::test]
async fn an_error_keeps_its_code_and_has_its_secrets_masked() {
    let route = axum::routing::get(async || (reqwest::StatusCode::UNAUTHORIZED, KEY));
    let fixture = Fixture::new(&start_server(Router::new().route("/", route)).await, "").await;
    let calls = fixture.create_calls_on_new_client(0).await;
    let read = |_: &Answer| Err::<(), _>(Trouble::Fatal(format!("invalid key {KEY}")));
    let error = calls.call(&fixture.api, fixture.build_request("/"), read).await.unwrap_err();
    assert_eq!(error.code(), Some("api_fatal_response"));
    assert_eq!(error.to_string(), "the API scoring: invalid key [secret] [api_fatal_response]");
    assert_eq!(fixture.send_get(&calls, "/other").await, Err(error));
}
