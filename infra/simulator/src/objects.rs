//! An API that creates objects and honours idempotency keys as the IETF draft describes, and a geocoder.

use std::collections::HashMap;

use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::gateway::{Call, Gateway, Rejection, Reply};
use crate::json_api::describe_rejection;

pub fn build_routes() -> Router<Gateway> {
    Router::new().route("/v1/objects", post(create_objects)).route("/geocode", get(geocode_address))
}

#[derive(Default)]
pub struct Objects {
    /// An object's id is its index here.
    pub names: Vec<String>,
    by_idempotency_key: HashMap<String, KeyedRequest>,
}

struct KeyedRequest {
    body: String,
    /// `None` while the first request is in progress.
    result: Option<(StatusCode, Value)>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Creation {
    One { name: String },
    Batch { names: Vec<String> },
}

impl Objects {
    /// If `key` is new, marks it as in progress and returns `None`. Otherwise returns its stored result, or an error
    /// if `body` differs or the first request is still in progress.
    fn check_idempotency_key(&mut self, key: &str, body: &str) -> Option<(StatusCode, Value)> {
        let Some(earlier_request) = self.by_idempotency_key.get(key) else {
            self.by_idempotency_key
                .insert(key.to_owned(), KeyedRequest { body: body.to_owned(), result: None });
            return None;
        };
        Some(match &earlier_request.result {
            _ if earlier_request.body != body => {
                build_error(StatusCode::UNPROCESSABLE_ENTITY, "Idempotency-Key is already used")
            }
            None => build_error(
                StatusCode::CONFLICT,
                "A request is outstanding for this Idempotency-Key",
            ),
            Some(result) => result.clone(),
        })
    }

    /// Creates the objects in `body`, rejecting each name that starts with `invalid`. A batch with a rejected name
    /// returns status 207 and the results of the other names.
    fn create_from_body(&mut self, body: &str) -> (StatusCode, Value) {
        let mut create_one = |name: &String| {
            (!name.starts_with("invalid")).then(|| {
                self.names.push(name.clone());
                self.names.len() - 1
            })
        };
        match serde_json::from_str(body) {
            Ok(Creation::One { name }) if let Some(id) = create_one(&name) => {
                (StatusCode::CREATED, json!({ "id": id }))
            }
            Ok(Creation::Batch { names }) => {
                let to_result =
                    |(index, name)| Some(json!({ "index": index, "id": create_one(name)? }));
                let results: Vec<_> = names.iter().enumerate().filter_map(to_result).collect();
                let status = if results.len() < names.len() {
                    StatusCode::MULTI_STATUS
                } else {
                    StatusCode::CREATED
                };
                (status, json!({ "results": results }))
            }
            _ => build_error(StatusCode::BAD_REQUEST, "The name is invalid"),
        }
    }
}

/// Runs in a separate task, so that a request takes effect even if its client disconnects.
async fn create_objects(
    State(gateway): State<Gateway>,
    headers: HeaderMap,
    body: String,
) -> Response {
    let task = tokio::spawn(async move {
        let key = headers.get("idempotency-key").and_then(|key| key.to_str().ok());
        let known_result =
            key.and_then(|key| gateway.lock().objects.check_idempotency_key(key, &body));
        let new_key = key.filter(|_| known_result.is_none());
        let reject_request = |rejection| {
            new_key.map(|key| gateway.lock().objects.by_idempotency_key.remove(key));
            build_rejection(rejection)
        };
        let build_reply = || {
            let objects = &mut gateway.lock().objects;
            let result = known_result.unwrap_or_else(|| objects.create_from_body(&body));
            if let Some(request) = new_key.and_then(|key| objects.by_idempotency_key.get_mut(key)) {
                request.result = Some(result.clone());
            }
            to_reply(result)
        };
        gateway
            .serve_call(
                Call { request: body.clone(), key: None, headers: &headers },
                reject_request,
                build_reply,
            )
            .await
    });
    task.await.expect("the handler does not panic")
}

#[derive(Deserialize)]
struct GeocodeQuery {
    address: String,
}

/// Responds with the length of `address` in characters, both as `score` and as the call's cost in `usage`.
async fn geocode_address(
    State(gateway): State<Gateway>,
    Query(GeocodeQuery { address }): Query<GeocodeQuery>,
    uri: Uri,
    headers: HeaderMap,
) -> Response {
    let length = address.chars().count();
    let build_reply = || match address.starts_with("unknown") {
        true => to_reply(build_error(StatusCode::NOT_FOUND, "The address is unknown")),
        false => to_reply((StatusCode::OK, json!({ "score": length, "usage": length }))),
    };
    gateway
        .serve_call(
            Call { request: uri.to_string(), key: None, headers: &headers },
            build_rejection,
            build_reply,
        )
        .await
}

fn build_error(status: StatusCode, title: &str) -> (StatusCode, Value) {
    (status, json!({ "title": title }))
}

fn build_rejection(rejection: Rejection) -> Response {
    let (status, title) = describe_rejection(rejection);
    (status, Json(build_error(status, title).1)).into_response()
}

fn to_reply((status, body): (StatusCode, Value)) -> Reply {
    let response = (status, Json(body)).into_response();
    if status.is_success() { Reply::Successful(response) } else { Reply::Unsuccessful(response) }
}
