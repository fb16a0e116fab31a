//! Distinguishes an error envelope in a 2xx response from ordinary data that uses the same field names.

use std::sync::LazyLock;

use regex::bytes::Regex;
use serde_json::{Map, Value};

use super::body::{format_excerpt, parse_body};
use super::failure::{classify_failure, contains_normalized_name};
use super::{Classification, portal};
use crate::Answer;

/// A prefilter that matches every JSON or XML body that may be an error or an empty result. Any other body is
/// classified as a success without being parsed.
static ENVELOPE_MARKER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r#"(?x-u)
          (?:ok|success) ["\s:>]+ false
        | "(?:[eE]rrors?|userErrors)" \s*:\s* (?: ["{t] | \[ \s* [^\]\s] )
        | [<:] (?: [eE]rrors? | ErrorResponse | Fault ) [\s>]
        | status ["\s:>]+ (?: [45]\d\d | (?i:error|fail|zero_|over_|request_|invalid_|unknown_) )
        | (?:resultCode|returnReasonCode) ["\s:>]+ 0* [^0"\s:><,}]"#,
    )
    .expect("the regex is valid")
});

/// The names of the members that describe an error or its request. Any other member is data.
const METADATA_NAMES: &str = "apiversion code correlationid description detail details documentationurl error errorcode \
    errordescription errormessage errormsg errors errortype extensions index info instance message meta moreinfo msg ok path \
    reason requestid responsemetadata status statuscode success time timestamp title took traceid type version \
    warning warnings";

pub(super) fn classify_envelope(response: &Answer) -> Classification {
    let to_failure = || Classification::Failure(classify_failure(response));
    if portal::diagnose_text(&response.body).is_some() {
        return to_failure();
    }
    if response.body.starts_with(b"[") || !ENVELOPE_MARKER.is_match(&response.body) {
        return Classification::Success;
    }
    let Ok((body, _)) = parse_body::<Value>(response, &[]) else { return Classification::Success };
    let is_xml = response.body.trim_ascii_start().starts_with(b"<");
    let content = unwrap_root(&body, is_xml);
    let has_error_root = is_xml
        && ["/error", "/errors", "/Error", "/Errors", "/ErrorResponse", "/Envelope/Body/Fault"]
            .iter()
            .any(|pointer| body.pointer(pointer).is_some_and(is_error_value));
    if has_error_root || portal::find_error_code(&body).is_some() || is_error_envelope(content) {
        to_failure()
    } else if let Some(errors) = find_graphql_errors(&body) {
        Classification::PartialFailure(format!(
            "the GraphQL response has errors: {}; to accept it, add a rule with the action `success`",
            format_excerpt(&errors.to_string())
        ))
    } else if content["status"] == "ZERO_RESULTS" {
        Classification::Empty
    } else {
        Classification::Success
    }
}

/// Returns the errors of a GraphQL response that also has data: those that name the `path` of a field that is null
/// because it failed, or the `userErrors` of a mutation.
fn find_graphql_errors(body: &Value) -> Option<&Value> {
    let operations = body["data"].as_object()?;
    let has_field_error = body["errors"]
        .as_array()
        .is_some_and(|errors| errors.iter().any(|error| error["path"].is_array()));
    let mut user_errors = operations.values().map(|operation| &operation["userErrors"]);
    has_field_error
        .then(|| &body["errors"])
        .or_else(|| user_errors.find(|errors| !is_blank(errors)))
}

/// Returns the content of an XML root element, or of a JSON object's only member if it is named `response` or `result`.
/// Otherwise returns `body`.
fn unwrap_root(body: &Value, is_xml: bool) -> &Value {
    match body
        .as_object()
        .filter(|members| members.len() == 1)
        .and_then(|members| members.iter().next())
    {
        Some((name, content)) if is_xml || name == "response" || name == "result" => content,
        _ => body,
    }
}

/// Whether `body` reports that the request failed, as opposed to describing an object that has failed.
pub fn is_error_envelope(body: &Value) -> bool {
    let Some(members) = body.as_object() else { return false };
    let has_error =
        ["error", "errors", "Error", "Errors"].iter().any(|name| is_error_value(&body[name]));
    let is_unsuccessful =
        ["ok", "success"].iter().any(|name| body[name] == false || body[name] == "false");
    // Version 1 of JSON-RPC has no `jsonrpc` member.
    let is_json_rpc = members.contains_key("jsonrpc")
        || (body["error"]["code"].is_i64()
            && members.keys().all(|name| ["id", "result", "error"].contains(&name.as_str())));
    let has_message =
        ["message", "msg", "reason", "detail", "code"].iter().any(|name| !is_blank(&body[name]));
    let has_error_status = match &body["status"] {
        Value::String(status) => match status.as_str() {
            // Google Maps
            "OVER_QUERY_LIMIT" | "OVER_DAILY_LIMIT" | "REQUEST_DENIED" => return true,
            "INVALID_REQUEST" | "UNKNOWN_ERROR" => true,
            status => has_message && ["error", "fail"].contains(&&*status.to_ascii_lowercase()),
        },
        status => has_message && status.as_u64().is_some_and(|code| (400..600).contains(&code)),
    };
    let is_successful = ["ok", "success"].iter().any(|name| body[name] == true);
    // A body with an `id` describes a stored object that has failed, and not a failed request.
    let is_record = !is_blank(&body["id"]);
    (is_unsuccessful && has_message && !is_record)
        || (has_error && (is_unsuccessful || (is_json_rpc && is_blank(&body["result"]))))
        || ((has_error || is_unsuccessful || has_error_status)
            && !is_successful
            && !has_data(members))
}

fn has_data(members: &Map<String, Value>) -> bool {
    members
        .iter()
        .any(|(name, value)| !is_blank(value) && !contains_normalized_name(METADATA_NAMES, name))
}

/// Returns whether the `value` of an error member reports an error. A number does not, since it may be a count or a
/// measurement.
fn is_error_value(value: &Value) -> bool {
    match value {
        Value::Bool(is_error) => *is_error,
        Value::Number(_) => false,
        Value::String(text) => {
            !is_blank(value)
                && !contains_normalized_name("false noerror none null ok success", text)
                && text.parse::<f64>().is_err()
        }
        _ => !is_blank(value) && value["code"] != 0 && value["code"] != "0",
    }
}

/// Returns whether `value` contains only nulls and blank strings at any depth. GraphQL reports a failed operation as a
/// null inside `data`.
fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.trim().is_empty(),
        Value::Array(elements) => elements.iter().all(is_blank),
        Value::Object(members) => members.values().all(is_blank),
        Value::Bool(_) | Value::Number(_) => false,
    }
}
