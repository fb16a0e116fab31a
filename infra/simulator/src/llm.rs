//! A language model behind OpenAI's and Anthropic's request formats. It counts one token for every four bytes.
//!
//! If the request has no JSON schema, the output is the prompt in upper case. Otherwise the output is derived from the
//! prompt's length: an integer field equals the length, and an `enum` field takes the value at that index, modulo the
//! number of values. A marker in the prompt selects a faulty output: `[refuse]`, `[truncate]`, `[invalid]`, or
//! `[invalid once]`, which affects only the first call.

use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use axum::routing::post;
use serde_json::{Value, json};

use crate::counts::TokenCounts;
use crate::gateway::{Call, Gateway};
use crate::json_api::{build_call, build_error, build_rejection, build_success};

const BYTES_PER_TOKEN: usize = 4;

/// The input tokens that the chat template adds.
const TEMPLATE_TOKEN_COUNT: u64 = 8;

pub fn build_routes() -> Router<Gateway> {
    Router::new()
        .route("/v1/chat/completions", post(post_chat_completion))
        .route("/v1/messages", post(post_message))
}

#[derive(Clone, Copy, PartialEq)]
enum FinishReason {
    Complete,
    Truncated,
    Refused,
}

struct Completion {
    text: String,
    finish_reason: FinishReason,
    tokens: TokenCounts,
}

async fn post_chat_completion(
    State(gateway): State<Gateway>,
    headers: HeaderMap,
    body: String,
) -> Response {
    let request: Value = serde_json::from_str(&body).unwrap_or_default();
    let schema = &request["response_format"]["json_schema"]["schema"];
    let max_tokens = request["max_completion_tokens"].as_u64().or(request["max_tokens"].as_u64());
    let Some(Completion { text, finish_reason, tokens }) =
        complete_prompt(&gateway, &body, &request, schema, max_tokens)
    else {
        return build_error(StatusCode::BAD_REQUEST, "expected messages and a token limit");
    };
    let message = match finish_reason {
        FinishReason::Refused => json!({ "role": "assistant", "content": null, "refusal": text }),
        _ => json!({ "role": "assistant", "content": text, "refusal": null }),
    };
    let reason = if finish_reason == FinishReason::Truncated { "length" } else { "stop" };
    let TokenCounts { input, output } = tokens;
    let response = json!({
        "object": "chat.completion",
        "model": request["model"],
        "choices": [{ "index": 0, "message": message, "finish_reason": reason }],
        "usage": { "prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output },
    });
    let call = build_call(body, &headers);
    gateway.serve_metered_call(call, tokens, build_rejection, || build_success(response)).await
}

async fn post_message(
    State(gateway): State<Gateway>,
    headers: HeaderMap,
    body: String,
) -> Response {
    let request: Value = serde_json::from_str(&body).unwrap_or_default();
    let schema = &request["output_config"]["format"]["schema"];
    let completion =
        complete_prompt(&gateway, &body, &request, schema, request["max_tokens"].as_u64());
    let Some(Completion { text, finish_reason, tokens }) =
        completion.filter(|_| headers.contains_key("anthropic-version"))
    else {
        return build_error(StatusCode::BAD_REQUEST, "expected a version, messages and max_tokens");
    };
    let reason = match finish_reason {
        FinishReason::Complete => "end_turn",
        FinishReason::Truncated => "max_tokens",
        FinishReason::Refused => "refusal",
    };
    let response = json!({
        "type": "message",
        "role": "assistant",
        "model": request["model"],
        "content": [{ "type": "text", "text": text }],
        "stop_reason": reason,
        "usage": { "input_tokens": tokens.input, "output_tokens": tokens.output },
    });
    let key = headers.get("x-api-key").and_then(|key| key.to_str().ok());
    let call = Call { key: Some(key.unwrap_or_default()), ..build_call(body, &headers) };
    gateway.serve_metered_call(call, tokens, build_rejection, || build_success(response)).await
}

/// Returns `None` if `request`, whose text is `body`, has no prompt or no token limit.
fn complete_prompt(
    gateway: &Gateway,
    body: &str,
    request: &Value,
    schema: &Value,
    max_tokens: Option<u64>,
) -> Option<Completion> {
    let messages = request["messages"].as_array()?;
    let prompt = messages.last()?["content"].as_str()?;
    let max_bytes = max_tokens? as usize * BYTES_PER_TOKEN;
    let is_first_call =
        gateway.lock().stats.requests.get(body).is_none_or(|history| history.accepted == 0);
    let mut text = if prompt.contains("[refuse]") {
        "I cannot help with that.".to_owned()
    } else if prompt.contains("[invalid]") || prompt.contains("[invalid once]") && is_first_call {
        "{}".to_owned()
    } else if schema.is_null() {
        prompt.to_uppercase()
    } else {
        generate_value(schema, prompt.len()).to_string()
    };
    // The padding leaves the output valid, so only its finish reason shows that it is incomplete.
    if prompt.contains("[truncate]") {
        text += &" ".repeat(max_bytes);
    }
    let finish_reason = match text.len() > max_bytes {
        _ if prompt.contains("[refuse]") => FinishReason::Refused,
        true => FinishReason::Truncated,
        false => FinishReason::Complete,
    };
    text.truncate(text.floor_char_boundary(max_bytes));

    let texts = messages.iter().map(|message| &message["content"]).chain([&request["system"]]);
    let prompt_bytes: usize = texts.filter_map(Value::as_str).map(str::len).sum();
    let schema_bytes = if schema.is_null() { 0 } else { schema.to_string().len() };
    let count_tokens = |byte_count: usize| byte_count.div_ceil(BYTES_PER_TOKEN) as u64;
    let input = TEMPLATE_TOKEN_COUNT + count_tokens(prompt_bytes + schema_bytes);
    let tokens = TokenCounts { input, output: count_tokens(text.len()) };
    Some(Completion { text, finish_reason, tokens })
}

/// Returns a value that matches `schema`. A nullable value is null if `length` is even.
fn generate_value(schema: &Value, length: usize) -> Value {
    if let Some(choices) = schema["anyOf"].as_array() {
        return generate_value(&choices[(length + 1) % choices.len()], length);
    }
    if let Some(values) = schema["enum"].as_array() {
        return values[length % values.len()].clone();
    }
    match (schema["type"].as_str(), schema["format"].as_str()) {
        (_, Some("date")) => "2027-01-02".into(),
        (_, Some("date-time")) => "2027-01-02T03:04:05Z".into(),
        (Some("string"), _) => r#"a "b", \c"#.into(),
        (Some("integer"), _) => length.into(),
        (Some("number"), _) => (length as f64 / 4.0).into(),
        (Some("boolean"), _) => length.is_multiple_of(2).into(),
        (Some("array"), _) => {
            (length..length + 2).map(|length| generate_value(&schema["items"], length)).collect()
        }
        (Some("object"), _) => {
            let properties = schema["properties"].as_object().into_iter().flatten();
            properties
                .map(|(name, schema)| (name.clone(), generate_value(schema, length)))
                .collect()
        }
        _ => Value::Null,
    }
}
