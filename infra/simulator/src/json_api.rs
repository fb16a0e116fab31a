//! The score and embedding endpoints. Both use bearer authentication, JSON bodies and HTTP error status codes.

use axum::extract::{Path, Query, State};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::gateway::{Call, Gateway, Rejection, Reply};
use crate::random::hash_to_unit_interval;

/// The length of an embedding: long enough to distinguish texts, and short enough to read in a test failure.
const EMBEDDING_DIMENSION_COUNT: usize = 8;

pub fn build_routes() -> Router<Gateway> {
    Router::new()
        .route("/score/{id}", get(get_score))
        .route("/v1/embeddings", post(post_embeddings))
}

/// The score of an id: `id * 37 % 1000`, which SQL can check.
pub fn compute_score(id: i64) -> i64 {
    id % 1000 * 37 % 1000
}

/// The embedding of `text`. Its components are multiples of 1/64, which every float type holds exactly.
pub fn compute_embedding(text: &str) -> Vec<f64> {
    (0..EMBEDDING_DIMENSION_COUNT)
        .map(|axis| (hash_to_unit_interval((text, axis)) * 128.0).floor() / 64.0 - 1.0)
        .collect()
}

#[derive(Deserialize)]
struct ScoreQuery {
    name: Option<String>,
}

async fn get_score(
    State(gateway): State<Gateway>,
    Path(id): Path<String>,
    Query(ScoreQuery { name }): Query<ScoreQuery>,
    uri: Uri,
    headers: HeaderMap,
) -> Response {
    let build_reply = || {
        let behaviour = &gateway.lock().behaviour;
        match id.parse().ok().filter(|id| !behaviour.missing_ids.contains(id)) {
            None => Reply::Unsuccessful(build_error(StatusCode::NOT_FOUND, "no such id")),
            Some(id) if behaviour.broken_ids.contains(&id) => {
                Reply::Unsuccessful(build_rejection(Rejection::Error))
            }
            Some(id) if behaviour.denied_ids.contains(&id) => {
                Reply::Unsuccessful(build_error(StatusCode::FORBIDDEN, "This customer is private"))
            }
            Some(id) if behaviour.throttled_ids.contains(&id) => {
                Reply::Unsuccessful(build_rejection(Rejection::Rate))
            }
            Some(id) => {
                build_success(json!({ "id": id, "name": name, "score": compute_score(id) }))
            }
        }
    };
    gateway.serve_call(build_call(uri.to_string(), &headers), build_rejection, build_reply).await
}

#[derive(Deserialize)]
struct EmbeddingRequest {
    model: String,
    input: Input,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "input must be a string or a list of strings")]
enum Input {
    One(String),
    Many(Vec<String>),
}

async fn post_embeddings(
    State(gateway): State<Gateway>,
    uri: Uri,
    headers: HeaderMap,
    body: String,
) -> Response {
    let build_reply = || match compute_embeddings(&body) {
        Ok(list) => build_success(list),
        Err(message) => Reply::Unsuccessful(build_error(StatusCode::BAD_REQUEST, &message)),
    };
    gateway
        .serve_call(build_call(format!("{uri} {body}"), &headers), build_rejection, build_reply)
        .await
}

fn compute_embeddings(body: &str) -> Result<Value, String> {
    let EmbeddingRequest { model, input } =
        serde_json::from_str(body).map_err(|error| error.to_string())?;
    let texts = match input {
        Input::One(text) => vec![text],
        Input::Many(texts) => texts,
    };
    if texts.is_empty() || texts.iter().any(String::is_empty) {
        return Err("input cannot be empty or hold an empty string".to_owned());
    }
    let build_entry = |(index, text): (usize, &String)| json!({ "object": "embedding", "index": index, "embedding": compute_embedding(text) });
    let token_count: usize = texts.iter().map(|text| text.split_whitespace().count()).sum();
    Ok(json!({
        "object": "list",
        "data": Value::from_iter(texts.iter().enumerate().map(build_entry)),
        "model": model,
        "usage": { "prompt_tokens": token_count, "total_tokens": token_count },
    }))
}

pub fn build_call(request: String, headers: &HeaderMap) -> Call<'_> {
    let key =
        headers.get(AUTHORIZATION).and_then(|header| header.to_str().ok()?.strip_prefix("Bearer "));
    Call { request, key: Some(key.unwrap_or_default()), headers }
}

pub fn build_success(body: Value) -> Reply {
    Reply::Successful(Json(body).into_response())
}

pub fn build_rejection(rejection: Rejection) -> Response {
    let (status, message) = describe_rejection(rejection);
    build_error(status, message)
}

/// Returns the status and message for `rejection`. Open-Meteo uses the same ones, in its own envelope.
pub fn describe_rejection(rejection: Rejection) -> (StatusCode, &'static str) {
    match rejection {
        Rejection::Outage => (StatusCode::SERVICE_UNAVAILABLE, "The service is overloaded"),
        Rejection::Key => (StatusCode::UNAUTHORIZED, "The API key is invalid"),
        Rejection::Quota => (StatusCode::TOO_MANY_REQUESTS, "Daily API request limit exceeded"),
        Rejection::Rate => (StatusCode::TOO_MANY_REQUESTS, "API request rate exceeded"),
        Rejection::Capacity => (StatusCode::TOO_MANY_REQUESTS, "Too many concurrent requests"),
        Rejection::Error => (StatusCode::INTERNAL_SERVER_ERROR, "Something went wrong"),
    }
}

pub fn build_error(status: StatusCode, message: &str) -> Response {
    (status, Json(json!({ "error": { "message": message } }))).into_response()
}
