//! An OAuth2 token endpoint for the client credentials grant, and the validation of its tokens.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use axum::extract::State;
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use url::form_urlencoded;

use crate::Behaviour;
use crate::gateway::{Call, Gateway};

/// The prefix of every access token, which lets a test search for leaked tokens.
pub const ACCESS_TOKEN_PREFIX: &str = "simulated-access-token";

pub fn build_routes() -> Router<Gateway> {
    Router::new().route("/oauth/token", post(post_token))
}

/// The expiry time of each token that has not been revoked.
#[derive(Default)]
pub struct AccessTokens(HashMap<String, Instant>);

impl AccessTokens {
    /// Whether `call` has a valid access token, or the key that its endpoint needs. With [`Behaviour::oauth`], the
    /// key is not accepted as a bearer token, and no endpoint is anonymous.
    pub fn is_authorized(&self, call: &Call, behaviour: &Behaviour) -> bool {
        let is_valid = |token| self.0.get(token).is_some_and(|expiry| Instant::now() < *expiry);
        match get_authorization(call.headers, "Bearer ") {
            Some(token) if is_valid(token) => true,
            Some(_) if behaviour.oauth => false,
            _ => call.key.map_or(!behaviour.oauth, |key| key == behaviour.key),
        }
    }

    pub fn revoke_all(&mut self) {
        self.0.clear();
    }

    fn issue_token(&mut self, serial_number: u64, lifetime: Duration) -> String {
        let now = Instant::now();
        self.0.retain(|_, expiry| now < *expiry);
        let token = format!("{ACCESS_TOKEN_PREFIX}.{serial_number}/Zm9v==");
        self.0.insert(token.clone(), now + lifetime);
        token
    }
}

async fn post_token(
    State(gateway): State<Gateway>,
    headers: HeaderMap,
    body: String,
) -> (StatusCode, Json<Value>) {
    let state = &mut *gateway.lock();
    let (behaviour, counts) = (&state.behaviour, &mut state.stats.totals);
    if let Err((status, error)) = check_token_request(behaviour, &headers, &body) {
        counts.token_requests_refused += 1;
        return (status, Json(json!({ "error": error })));
    }
    counts.tokens_issued += 1;
    let token = state.access_tokens.issue_token(counts.tokens_issued, behaviour.token_lifetime);
    let mut response = json!({ "access_token": token, "token_type": "Bearer" });
    if !behaviour.omit_expires_in {
        response["expires_in"] = behaviour.token_lifetime.as_secs().into();
    }
    (StatusCode::OK, Json(response))
}

/// Returns the status and the OAuth2 error code if the request is refused.
fn check_token_request(
    behaviour: &Behaviour,
    headers: &HeaderMap,
    body: &str,
) -> Result<(), (StatusCode, &'static str)> {
    // A Basic header holds both values URL-encoded, so it can be parsed as more fields of the form.
    let form = format!("{body}&{}", convert_basic_auth_to_form(headers).unwrap_or_default());
    let has_field = |name: &str, value: &str| {
        form_urlencoded::parse(form.as_bytes()).any(|field| field.0 == name && field.1 == value)
    };
    if behaviour.token_outage {
        Err((StatusCode::SERVICE_UNAVAILABLE, "temporarily_unavailable"))
    } else if !has_field("grant_type", "client_credentials") {
        Err((StatusCode::BAD_REQUEST, "unsupported_grant_type"))
    } else if !has_field("client_id", &behaviour.client_id)
        || !has_field("client_secret", &behaviour.key)
    {
        Err((StatusCode::UNAUTHORIZED, "invalid_client"))
    } else {
        Ok(())
    }
}

fn convert_basic_auth_to_form(headers: &HeaderMap) -> Option<String> {
    let decoded = BASE64_STANDARD.decode(get_authorization(headers, "Basic ")?).ok()?;
    let (client_id, client_secret) = str::from_utf8(&decoded).ok()?.split_once(':')?;
    Some(format!("client_id={client_id}&client_secret={client_secret}"))
}

fn get_authorization<'a>(headers: &'a HeaderMap, prefix: &str) -> Option<&'a str> {
    headers.get(AUTHORIZATION)?.to_str().ok()?.strip_prefix(prefix)
}
