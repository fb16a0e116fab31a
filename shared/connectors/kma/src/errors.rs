//! Classifies KMA's error responses, where the meaning or hint is more specific than for other data.go.kr APIs.

use chunkline_api_client::classifier::portal::{self, Diagnosis};
use chunkline_api_client::classifier::{classify_failure, format_excerpt};
use chunkline_api_client::{Answer, Trouble};
use reqwest::StatusCode;

const CHECK_KEY_HINT: &str = "check the key, that this host issued it, and that its application \
                         for the short-term forecast service is approved";
const CHECK_URL_HINT: &str = "check base_url, which ends with /VilageFcstInfoService_2.0";

/// Classifies a response by its result `code`. The service and the portal use the same codes.
pub fn classify_by_code(code: u16, message: &str) -> Trouble {
    let (make_error, hint): Diagnosis = match code {
        3 => (Trouble::NotYet, "the issue is not published yet, or is no longer retained"),
        // The Korean message means "Only the last N days are served."
        10 if message.contains("최근") => {
            (Trouble::Fatal, "the issue is too old; request today's or yesterday's")
        }
        10 => (Trouble::Item, "check the cell's nx and ny"),
        11 | 12 => (Trouble::Fatal, CHECK_URL_HINT),
        20 | 30 | 33 => (Trouble::Fatal, CHECK_KEY_HINT),
        _ => portal::diagnose_code(code),
    };
    make_error(format!("KMA returned code {code:02}: {}; {hint}", format_excerpt(message)))
}

/// Classifies a response with no result code: the portal's one-line texts, apihub's messages, HTML, or truncated JSON.
/// `status` and `message` come from apihub's envelope, if `response` has one.
pub fn classify_by_text(response: &Answer, status: StatusCode, message: &str) -> Trouble {
    let (make_error, hint): Diagnosis =
        match (message, portal::diagnose_text(message.as_bytes()), status.as_u16()) {
            // apihub returns "this API is not allowed" for an unknown path.
            ("API not found" | "허용되지 않은 API 입니다.", ..) | (_, None, 404) => {
                (Trouble::Fatal, CHECK_URL_HINT)
            }
            // KMA denies access per key, never per cell.
            ("Unauthorized" | "Forbidden", ..) | (_, None, 401 | 403) => {
                (Trouble::Fatal, CHECK_KEY_HINT)
            }
            (_, Some(diagnosis), _) => diagnosis,
            (_, None, 200..=299) => (Trouble::Passing, "the response is not a complete forecast"),
            _ => return classify_failure(response),
        };
    make_error(format!(
        "KMA returned HTTP {}: {}; {hint}",
        status.as_u16(),
        format_excerpt(message)
    ))
}
