//! Classifies the result codes and gateway messages common to all APIs of data.go.kr, Korea's public data portal.

use serde_json::Value;

use crate::Trouble;

/// A `Trouble` variant's constructor, and a hint for the user.
pub type Diagnosis = (fn(String) -> Trouble, &'static str);

const CHECK_KEY_HINT: &str = "check the key, and that its application for this API is approved";
const CHECK_URL_HINT: &str = "check base_url, the path and the required parameters";
const DAILY_QUOTA_HINT: &str = "the key's calls for today are used up until midnight KST";
const LOWER_RATE_HINT: &str = "if this keeps happening, lower the API's `rate`";
const RETRY_LATER_HINT: &str = "this is a server-side error, so retry later";

/// Returns the result code in a service or gateway envelope, or `None` if it is absent or indicates success.
pub(super) fn find_error_code(body: &Value) -> Option<String> {
    let pointers =
        ["/response/header/resultCode", "/OpenAPI_ServiceResponse/cmmMsgHeader/returnReasonCode"];
    let code = match pointers.iter().find_map(|pointer| body.pointer(pointer))? {
        Value::String(code) => code.trim().to_ascii_lowercase(),
        Value::Number(code) => code.to_string(),
        _ => return None,
    };
    // A few services use a nonstandard success code.
    let is_success =
        matches!(code.trim_start_matches('0'), "" | "200" | "info-000" | "ok" | "success");
    (!is_success).then_some(code)
}

pub fn diagnose_code(code: u16) -> Diagnosis {
    match code {
        3 => (Trouble::Item, "if no data is a valid result, add a rule with action = \"empty\""),
        10 => (Trouble::Item, "check the request's parameters"),
        11 | 12 => (Trouble::Fatal, CHECK_URL_HINT),
        20 | 30 | 33 => (Trouble::Fatal, CHECK_KEY_HINT),
        21 => (Trouble::Quota, "the key is suspended; see its page on the portal"),
        22 => (Trouble::Quota, DAILY_QUOTA_HINT),
        23 => (Trouble::Rate, LOWER_RATE_HINT),
        29 | 32 => (Trouble::Fatal, "call from an address that the portal allows"),
        31 => (Trouble::Fatal, "the key has expired; renew it on the portal"),
        _ => (Trouble::Passing, RETRY_LATER_HINT),
    }
}

/// Classifies a `body` that is exactly one of the gateway's plain-text messages, which can have any HTTP status.
pub fn diagnose_text(body: &[u8]) -> Option<Diagnosis> {
    Some(match body.trim_ascii() {
        b"API token quota exceeded" => (Trouble::Quota, DAILY_QUOTA_HINT),
        b"API rate limit exceeded" => (Trouble::Rate, LOWER_RATE_HINT),
        b"API not found" => (Trouble::Fatal, CHECK_URL_HINT),
        b"Unauthorized" | b"Forbidden" => (Trouble::Denied, super::failure::CHECK_KEY_HINT),
        b"Error forwarding request to backend server"
        | b"Error receiving response from backend server"
        | b"Unexpected error" => (Trouble::Passing, RETRY_LATER_HINT),
        _ => return None,
    })
}
