//! The token request of each OAuth2 grant.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use axum::{Json, Router};
use chunkline_tests::scoring::{SECRET_VARIABLE, build_tables_sql};
use chunkline_tests::{TestEnvironment, on_each};
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use serde_json::{Value, json};

use super::{build_job, format_oauth2, read_file, run_openssl, start_server};

on_each!([sqlite = Sqlite + Memory]:
    client_credentials_are_sent_in_the_header_or_the_form,
    a_jwt_grant_sends_a_signed_assertion,
    a_response_without_a_token_fails_the_run_and_is_not_quoted,
);

const TOKEN: &str = "issued-token";

/// Starts an API that accepts [`TOKEN`], and whose token endpoint responds with `token_response`. Returns its URL, and
/// the form fields and `authorization` header of each token request.
async fn start_api(token_response: Value) -> (String, Arc<Mutex<Vec<Value>>>) {
    let token_requests = Arc::new(Mutex::new(Vec::new()));
    let recorded_requests = token_requests.clone();
    let issue_token = async move |headers: HeaderMap, body: String| {
        assert_eq!(headers["content-type"], "application/x-www-form-urlencoded");
        let mut fields: BTreeMap<_, _> = url::form_urlencoded::parse(body.as_bytes()).collect();
        let header = headers.get("authorization").map(|value| value.to_str().unwrap());
        fields.extend(header.map(|value| ("authorization".into(), value.into())));
        recorded_requests.lock().unwrap().push(json!(fields));
        Json(token_response)
    };
    let get_score = async |headers: HeaderMap| {
        let is_valid = headers["authorization"] == format!("Bearer {TOKEN}");
        let status = if is_valid { StatusCode::OK } else { StatusCode::UNAUTHORIZED };
        (status, Json(json!({ "name": "n", "score": 1 })))
    };
    let router =
        Router::new().route("/oauth/token", post(issue_token)).route("/score/{id}", get(get_score));
    (start_server(router).await, token_requests)
}

async fn client_credentials_are_sent_in_the_header_or_the_form(mut env: TestEnvironment) {
    env.execute_sql(&build_tables_sql(3)).await;
    env.set_variable(SECRET_VARIABLE, "a+b:c");
    let (url, token_requests) = start_api(json!({ "access_token": TOKEN })).await;
    for settings in [
        "scopes = ['read', 'write'], parameters = { audience = 'https://crm.example/api' }",
        "client_authentication = 'client_secret_post'",
    ] {
        env.write_job(&build_job(&url, &format_oauth2(&url, settings)));
        env.execute_sql("DELETE FROM scores").await;
        env.run_job(&["--again"]).await.assert_exit_code(0).assert_item_counts([3, 0, 0]);
    }
    let expected = [
        json!({
            "grant_type": "client_credentials",
            "scope": "read write",
            "audience": "https://crm.example/api",
            // `chunkline:a%2Bb%3Ac`
            "authorization": "Basic Y2h1bmtsaW5lOmElMkJiJTNBYw==",
        }),
        json!({ "grant_type": "client_credentials", "client_id": "chunkline", "client_secret": "a+b:c" }),
    ];
    assert_eq!(*token_requests.lock().unwrap(), expected);
}

async fn a_jwt_grant_sends_a_signed_assertion(mut env: TestEnvironment) {
    env.execute_sql(&build_tables_sql(3)).await;
    let (url, token_requests) = start_api(json!({ "access_token": TOKEN })).await;
    let write_job = |env: &TestEnvironment, settings: &str| {
        let auth = format!(
            "auth = {{ type = 'jwt_bearer', token_url = '{url}/oauth/token', issuer = 'app', subject = 'alice', \
             scopes = ['read', 'write'], private_key = '${{secrets.scoring_key}}', {settings} }}"
        );
        env.write_job(&build_job(&url, &auth));
    };
    env.set_variable(&format!("{SECRET_VARIABLE}_FILE"), "secret");
    env.write_file("secret", "not a key");
    write_job(&env, "");
    env.run_job(&[]).await.assert_exit_code(2).assert_error_code("api_auth_invalid");

    for (algorithm, key_options, settings, audience) in [
        (Algorithm::RS256, "RSA", "key_id = 'k1'", format!("{url}/oauth/token")),
        (
            Algorithm::ES256,
            "EC -pkeyopt group:P-256",
            "key_id = 'k1', algorithm = 'ES256', audience = 'login'",
            "login".to_owned(),
        ),
    ] {
        run_openssl(&env, &format!("genpkey -out private.pem -algorithm {key_options}"));
        run_openssl(&env, "pkey -in private.pem -pubout -out public.pem");
        let [private_key, public_key] =
            ["private.pem", "public.pem"].map(|name| read_file(&env, name));
        let (secret, decoding_key) = match algorithm {
            // The format of a Google service account's key file.
            Algorithm::RS256 => (
                json!({ "type": "service_account", "private_key": private_key }).to_string(),
                DecodingKey::from_rsa_pem(public_key.as_bytes()),
            ),
            _ => (private_key, DecodingKey::from_ec_pem(public_key.as_bytes())),
        };
        env.write_file("secret", secret);
        write_job(&env, settings);
        env.execute_sql("DELETE FROM scores").await;
        env.run_job(&["--again"]).await.assert_exit_code(0).assert_item_counts([3, 0, 0]);

        let requests = std::mem::take(&mut *token_requests.lock().unwrap());
        assert_eq!(requests.len(), 1);
        assert_eq!(requests[0]["grant_type"], "urn:ietf:params:oauth:grant-type:jwt-bearer");
        let mut validation = Validation::new(algorithm);
        validation.set_audience(&[&audience]);
        let assertion = requests[0]["assertion"].as_str().unwrap();
        let jwt =
            jsonwebtoken::decode::<Value>(assertion, &decoding_key.unwrap(), &validation).unwrap();
        assert_eq!(jwt.header.kid.as_deref(), Some("k1"));
        assert_eq!(
            ["iss", "sub", "aud", "scope"].map(|name| jwt.claims[name].as_str().unwrap()),
            ["app", "alice", &audience, "read write"]
        );
    }
}

async fn a_response_without_a_token_fails_the_run_and_is_not_quoted(mut env: TestEnvironment) {
    env.execute_sql(&build_tables_sql(3)).await;
    env.set_variable(SECRET_VARIABLE, "client-secret");
    let (url, _) = start_api(json!({ "id_token": TOKEN })).await;
    env.write_job(&build_job(&url, &format_oauth2(&url, "")));
    let output = env.run_job(&[]).await.assert_exit_code(1);
    assert!(!format!("{output:?}").contains(TOKEN), "{output:?}");
    output.assert_error_code("api_token_response_invalid");
}
