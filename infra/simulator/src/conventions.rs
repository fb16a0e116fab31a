//! The ways in which well-known APIs report errors and encode their responses. No route needs a key.
//!
//! | Route | Returns |
//! |---|---|
//! | `/conventions/{name}/{id}` | `{id, score}`, or for an id in `broken_ids`, the error or encoding called `name` |
//! | The same with `?once=true` | Likewise, but a repeated request always gets `{id, score}` |
//! | `POST /conventions/echo` | The request's `content_type` and `body` |
//! | `POST /conventions/batch` | An `{index, score}` result per id not in `broken_ids`; 207 if any is omitted |

use std::io::Write;

use axum::extract::{Path, Query, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, post};
use axum::{Json, Router};
use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::compute_score;
use crate::gateway::{Call, Gateway, Rejection, Reply};
use crate::json_api::{build_success, describe_rejection};

pub fn build_routes() -> Router<Gateway> {
    Router::new()
        .route("/conventions/{name}/{id}", any(get_convention))
        .route("/conventions/echo", post(echo_request))
        .route("/conventions/batch", post(create_batch))
}

#[derive(Deserialize)]
struct Options {
    #[serde(default)]
    once: bool,
}

async fn get_convention(
    State(gateway): State<Gateway>,
    Path((name, id)): Path<(String, i64)>,
    Query(Options { once }): Query<Options>,
    uri: Uri,
    headers: HeaderMap,
) -> Response {
    let request = uri.to_string();
    let build_reply = || {
        let state = gateway.lock();
        let is_repeat = once && state.stats.requests[&request].accepted > 1;
        if is_repeat || !state.behaviour.broken_ids.contains(&id) {
            return build_success(json!({ "id": id, "score": compute_score(id) }));
        }
        match encode_success(&name, id) {
            Some(response) => Reply::Successful(response),
            None => Reply::Unsuccessful(build_failure(&name)),
        }
    };
    gateway
        .serve_call(
            Call { request: request.clone(), key: None, headers: &headers },
            build_rejection,
            build_reply,
        )
        .await
}

async fn echo_request(
    State(gateway): State<Gateway>,
    uri: Uri,
    headers: HeaderMap,
    body: String,
) -> Response {
    let content_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let build_reply = || build_success(json!({ "content_type": content_type, "body": body }));
    gateway
        .serve_call(
            Call { request: format!("{uri} {body}"), key: None, headers: &headers },
            build_rejection,
            build_reply,
        )
        .await
}

async fn create_batch(
    State(gateway): State<Gateway>,
    uri: Uri,
    headers: HeaderMap,
    Json(ids): Json<Vec<i64>>,
) -> Response {
    let build_reply = || {
        let broken_ids = &gateway.lock().behaviour.broken_ids;
        let created_entries = ids.iter().enumerate().filter(|(_, id)| !broken_ids.contains(id));
        let results: Vec<Value> = created_entries
            .map(|(index, id)| json!({ "index": index, "score": compute_score(*id) }))
            .collect();
        let status =
            if results.len() < ids.len() { StatusCode::MULTI_STATUS } else { StatusCode::CREATED };
        Reply::Successful((status, Json(json!({ "results": results }))).into_response())
    };
    gateway
        .serve_call(
            Call { request: format!("{uri} {ids:?}"), key: None, headers: &headers },
            build_rejection,
            build_reply,
        )
        .await
}

fn build_rejection(rejection: Rejection) -> Response {
    describe_rejection(rejection).into_response()
}

/// Returns the successful response for `id` in the format `name`, or `None` if `name` denotes an error response.
fn encode_success(name: &str, id: i64) -> Option<Response> {
    let json = json!({ "id": id, "score": compute_score(id), "city": "Seoul" }).to_string();
    let xml =
        format!("<?xml version='1.0'?><row id='{id}'><score>{}</score></row>", compute_score(id));
    let build_response = |name, value, body: Vec<u8>| ([(name, value)], body).into_response();
    Some(match name {
        "gzip" => build_response("content-encoding", "gzip", compress_gzip(json.as_bytes())),
        "gzip-oversized" => {
            build_response("content-encoding", "gzip", compress_gzip(&vec![b' '; 17 << 20]))
        }
        "gzip-corrupt" => build_response("content-encoding", "gzip", json.into()),
        "deflate" => {
            let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
            encoder.write_all(json.as_bytes()).ok()?;
            build_response("content-encoding", "deflate", encoder.finish().ok()?)
        }
        // Brotli and Zstandard can both store a short input as one uncompressed block, so no encoder is needed.
        "brotli" => {
            let block_header = ((json.len() as u32 - 1) << 4 | 1 << 20).to_le_bytes();
            build_response(
                "content-encoding",
                "br",
                [&block_header[..3], json.as_bytes(), &[3]].concat(),
            )
        }
        "zstd" => {
            let frame_header = [0x28, 0xb5, 0x2f, 0xfd, 0x20, json.len() as u8];
            let block_header = ((json.len() as u32) << 3 | 1).to_le_bytes();
            build_response(
                "content-encoding",
                "zstd",
                [&frame_header, &block_header[..3], json.as_bytes()].concat(),
            )
        }
        "bom" => format!("\u{feff}{json}").into_response(),
        "euc-kr" => {
            let (before, after) = json.split_once("Seoul")?;
            let body = [before.as_bytes(), b"\xbc\xad\xbf\xef", after.as_bytes()].concat();
            build_response("content-type", "application/json; charset=euc-kr", body)
        }
        "xml" => build_response("content-type", "application/xml", xml.into()),
        "html" => build_response("content-type", "text/html", "<html><p>Welcome</html>".into()),
        "truncated" => {
            build_response("content-type", "application/json", json.as_bytes()[..10].into())
        }
        "no-content" => StatusCode::NO_CONTENT.into_response(),
        "maps-zero-results" => {
            Json(json!({ "results": [], "status": "ZERO_RESULTS" })).into_response()
        }
        _ => return None,
    })
}

fn compress_gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).expect("writing to memory cannot fail")
}

fn build_failure(name: &str) -> Response {
    let build_maps_body = |status| json!({ "results": [], "status": status });
    let build_openai_body =
        |code, message| json!({ "error": { "code": code, "message": message } });
    let (status, body) = match name {
        "maps-rate-limit" => (200, build_maps_body("OVER_QUERY_LIMIT")),
        "maps-invalid-key" => (200, build_maps_body("REQUEST_DENIED")),
        "slack-error" => (200, json!({ "ok": false, "error": "channel_not_found" })),
        "graphql-error" => {
            (200, json!({ "data": null, "errors": [{ "message": "No such node" }] }))
        }
        "busy" => (200, json!({ "outcome": "busy" })),
        "github-rate-limit" => (403, json!({ "message": "Slow down" })),
        "google-rate-limit" => {
            (403, json!({ "error": { "errors": [{ "reason": "userRateLimitExceeded" }] } }))
        }
        "gemini-rate-limit" => {
            let details = [json!({ "retryDelay": "0.2s" })];
            (
                429,
                json!({ "error": { "message": "Over quota", "status": "RESOURCE_EXHAUSTED", "details": details } }),
            )
        }
        "amazon-rate-limit" => (429, json!({ "errors": [{ "code": "QuotaExceeded" }] })),
        "daily-limit" => (429, json!({ "error": true, "reason": "Daily request limit reached" })),
        "openai-no-credit" => {
            (429, build_openai_body("insufficient_quota", "Add a payment method"))
        }
        "openai-too-large" => {
            (429, build_openai_body("rate_limit_exceeded", "Request too large for the model"))
        }
        "anthropic-no-credit" => {
            (400, json!({ "error": { "message": "Your credit balance is 0" } }))
        }
        "anthropic-overloaded" => (529, json!({ "error": { "type": "overloaded_error" } })),
        _ => (404, json!({ "message": "Not found" })),
    };
    let retry_after = (name == "github-rate-limit").then_some([("retry-after", "1")]);
    (StatusCode::from_u16(status).expect("a valid status"), retry_after, Json(body)).into_response()
}
