//! Routes that configure and inspect the simulator from another process. These calls are not counted.

use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Map, Value, json};

use crate::gateway::Gateway;

pub fn build_routes() -> Router<Gateway> {
    Router::new()
        .route("/control/behaviour", post(update_behaviour))
        .route("/control/revoke-tokens", post(revoke_tokens))
        .route("/control/counts", get(get_counts))
        .route("/control/requests", get(get_requests))
        .route("/control/pages", get(get_page_fetch_counts))
        .route("/control/arrivals", get(get_arrivals))
}

/// Responds with the whole updated behaviour. A body with any invalid field changes nothing.
async fn update_behaviour(
    State(gateway): State<Gateway>,
    Json(changes): Json<Map<String, Value>>,
) -> Result<Json<Value>, (StatusCode, String)> {
    let behaviour = &mut gateway.lock().behaviour;
    let mut fields = json!(behaviour);
    for (name, value) in changes {
        fields[name] = value;
    }
    *behaviour = serde_json::from_value(fields)
        .map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))?;
    Ok(Json(json!(behaviour)))
}

async fn revoke_tokens(State(gateway): State<Gateway>) {
    gateway.lock().access_tokens.revoke_all();
}

async fn get_counts(State(gateway): State<Gateway>) -> impl IntoResponse {
    Json(gateway.lock().stats.counts())
}

async fn get_requests(State(gateway): State<Gateway>) -> impl IntoResponse {
    Json(gateway.lock().stats.requests.clone())
}

async fn get_page_fetch_counts(State(gateway): State<Gateway>) -> impl IntoResponse {
    Json(gateway.lock().stats.page_fetch_counts.clone())
}

async fn get_arrivals(State(gateway): State<Gateway>) -> Json<Vec<f64>> {
    Json(gateway.lock().stats.arrivals.iter().map(Duration::as_secs_f64).collect())
}
