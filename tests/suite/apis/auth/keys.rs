//! Bearer tokens, basic credentials and API keys.

use std::sync::{Arc, Mutex};

use axum::extract::Path;
use axum::http::header::LOCATION;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::routing::get;
use axum::{Json, Router};
use chunkline_simulator::{Behaviour, KEY};
use chunkline_tests::scoring::{SECRET_VARIABLE, build_tables_sql, start_simulator};
use chunkline_tests::{TestEnvironment, on_each};
use serde_json::json;

use super::{build_job, start_server};

on_each!([sqlite = Sqlite + Memory]:
    each_credential_kind_is_sent_and_masked_in_responses,
    a_rotated_secret_file_is_read_again,
    a_redirect_keeps_credentials_within_the_origin,
    the_cache_survives_a_rotation_and_is_not_shared_by_accounts,
    a_literal_or_unset_secret_is_rejected_before_a_run_is_stored,
);

const BEARER_AUTH: &str = "auth = { type = 'bearer', token = '${secrets.scoring_key}' }";
const QUERY_KEY_AUTH: &str =
    "auth = { type = 'api_key', query = 'key', value = '${secrets.scoring_key}' }";

/// Formats every credential of a request: its two authentication headers and its `key` parameters.
fn format_credentials(uri: &Uri, headers: &HeaderMap) -> String {
    let values = ["authorization", "x-api-key"].into_iter().filter_map(|name| headers.get(name));
    let pairs = uri.query().unwrap_or_default().split('&').filter(|pair| pair.starts_with("key="));
    values.map(|value| value.to_str().unwrap()).chain(pairs).collect::<Vec<_>>().join(" ")
}

/// Starts an API that echoes a request's credentials as `name`, with the status that `get_status` returns for the
/// credentials of all requests so far.
/// Returns its URL and the credentials of each request.
async fn start_api(
    get_status: impl Fn(&[String]) -> StatusCode + Clone + Send + Sync + 'static,
) -> (String, Arc<Mutex<Vec<String>>>) {
    let received_credentials = Arc::new(Mutex::new(Vec::new()));
    let credential_history = received_credentials.clone();
    let respond = async move |uri: Uri, headers: HeaderMap| {
        let (mut credential_history, credentials) =
            (credential_history.lock().unwrap(), format_credentials(&uri, &headers));
        credential_history.push(credentials.clone());
        (get_status(&credential_history), Json(json!({ "name": credentials, "score": 1 })))
    };
    let redirect = async |Path(id): Path<i64>, uri: Uri| {
        let location = format!("/score/{id}?{}", uri.query().unwrap());
        (StatusCode::TEMPORARY_REDIRECT, [(LOCATION, location)])
    };
    let router =
        Router::new().route("/score/{id}", get(respond)).route("/old/score/{id}", get(redirect));
    (start_server(router).await, received_credentials)
}

async fn each_credential_kind_is_sent_and_masked_in_responses(mut env: TestEnvironment) {
    env.execute_sql(&build_tables_sql(2)).await;
    env.set_variable(SECRET_VARIABLE, "open+sesame");
    let (url, received_credentials) = start_api(|_| StatusCode::OK).await;
    for (auth, expected_sent, expected_echo) in [
        (BEARER_AUTH, "Bearer open+sesame", "Bearer [secret]"),
        (
            "auth = { type = 'basic', username = 'Aladdin', password = '${secrets.scoring_key}' }",
            "Basic QWxhZGRpbjpvcGVuK3Nlc2FtZQ==",
            "Basic [secret]",
        ),
        (
            "auth = { type = 'api_key', header = 'X-Api-Key', value = 'Key ${secrets.scoring_key}' }",
            "Key open+sesame",
            "Key [secret]",
        ),
        (QUERY_KEY_AUTH, "key=open%2Bsesame", "key=[secret]"),
    ] {
        env.write_job(&build_job(&url, auth));
        env.execute_sql("DELETE FROM scores").await;
        env.run_job(&["--again"]).await.assert_exit_code(0);
        assert_eq!(std::mem::take(&mut *received_credentials.lock().unwrap()), [expected_sent; 2]);
        assert_eq!(env.fetch_texts("SELECT name FROM scores").await, [expected_echo; 2]);
    }
}

async fn a_rotated_secret_file_is_read_again(mut env: TestEnvironment) {
    env.execute_sql(&build_tables_sql(12)).await;
    let path = env.write_file("token", "first-token\n");
    env.set_variable(&format!("{SECRET_VARIABLE}_FILE"), "token");
    // The token rotates as the fifth request arrives, and the old one is revoked at once.
    let (url, received_credentials) = start_api(move |credential_history| {
        if credential_history.len() == 5 {
            std::fs::write(&path, "second-token\n").unwrap();
        }
        let is_valid = credential_history.len() < 5
            || credential_history.last().unwrap() == "Bearer second-token";
        if is_valid { StatusCode::OK } else { StatusCode::UNAUTHORIZED }
    })
    .await;
    let settings = "max_concurrency = 1\nrules = [{ when = 'status = 401', action = 'fail_item' }]";
    env.write_job(&build_job(&url, &format!("{BEARER_AUTH}\n{settings}")));
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([12, 0, 0]);
    let expected = [&["Bearer first-token"; 5][..], &["Bearer second-token"; 8]].concat();
    assert_eq!(*received_credentials.lock().unwrap(), expected);
    assert_eq!(env.fetch_texts("SELECT name FROM scores").await, ["Bearer [secret]"; 12]);
}

async fn a_redirect_keeps_credentials_within_the_origin(mut env: TestEnvironment) {
    env.execute_sql(&build_tables_sql(2)).await;
    env.set_variable(SECRET_VARIABLE, "open+sesame");
    let (url, received_credentials) = start_api(|_| StatusCode::OK).await;
    env.write_job(&build_job(&format!("{url}/old"), QUERY_KEY_AUTH));
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(*received_credentials.lock().unwrap(), ["key=open%2Bsesame"; 2]);

    let redirect = async move || (StatusCode::FOUND, [(LOCATION, format!("{url}/score/1"))]);
    let other_url = start_server(Router::new().fallback(redirect)).await;
    env.write_job(&build_job(&other_url, BEARER_AUTH));
    env.execute_sql("DELETE FROM scores").await;
    env.run_job(&["--again"]).await.assert_exit_code(1);
    assert_eq!(received_credentials.lock().unwrap().len(), 2);
}

async fn the_cache_survives_a_rotation_and_is_not_shared_by_accounts(mut env: TestEnvironment) {
    env.execute_sql(&build_tables_sql(2)).await;
    let (url, received_credentials) = start_api(|_| StatusCode::OK).await;
    for (username, password, expected_count) in [
        ("alice", "first-password", 2),
        ("alice", "second-password", 2),
        ("bob", "second-password", 4),
    ] {
        env.set_variable(SECRET_VARIABLE, password);
        let settings = format!(
            "cache_ttl = '1d'
             auth = {{ type = 'basic', username = '{username}', password = '${{secrets.scoring_key}}' }}"
        );
        env.write_job(&build_job(&url, &settings));
        env.execute_sql("DELETE FROM scores").await;
        env.run_job(&["--again"]).await.assert_exit_code(0).assert_item_counts([2, 0, 0]);
        assert_eq!(received_credentials.lock().unwrap().len(), expected_count);
    }
}

async fn a_literal_or_unset_secret_is_rejected_before_a_run_is_stored(mut env: TestEnvironment) {
    let simulator = start_simulator(&mut env, 2, Behaviour::default()).await;
    for (token, code) in [("sesame", "literal_credential"), ("${secrets.unset}", "secret_not_set")]
    {
        env.write_job(&build_job(
            &simulator.url(),
            &BEARER_AUTH.replace("${secrets.scoring_key}", token),
        ));
        let output = env.run_job(&[]).await.assert_exit_code(2).assert_error_code(code);
        assert!(!format!("{output:?}").contains("sesame"), "{output:?}");
    }
    assert_eq!(env.count_rows("chunkline_runs").await, 0);

    env.write_job(&build_job(&simulator.url(), BEARER_AUTH));
    let output = env.run_command(&["check", "job.toml"]).await.assert_exit_code(0);
    assert!(!format!("{output:?}").contains(KEY), "{output:?}");
    assert_eq!(simulator.counts().calls, 0);
}
