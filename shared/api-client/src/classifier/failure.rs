//! Classifies a failed response by its error code, then its headers, then its message, and finally its status.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use regex::Regex;
use reqwest::header::RETRY_AFTER;
use serde_json::Value;

use super::body::{describe_response, parse_body};
use super::portal::{self, Diagnosis};
use crate::limiter::Seconds;
use crate::{Answer, Trouble, rate_headers};

pub(super) const CHECK_KEY_HINT: &str = "check the key, and that it may use this API";

/// Equals the default `max_wait`. A limit that resets within this time is not treated as a daily quota, even if the
/// error message names one.
const MAX_SHORT_WAIT: Seconds = 15.0 * 60.0;

/// A retry delay also applies to later runs, so a `retryDelay` longer than any daily limit is ignored.
const MAX_RETRY_DELAY: Duration = Duration::from_hours(24);

// Space-separated lists of normalized names, for `contains_normalized_name`.
const INVALID_KEY_CODES: &str = "accountinactive apikeyinvalid authenticationerror invalidaccesskey invalidapikey \
    invalidauth keyinvalid notauthed requestdenied tokenexpired tokenrevoked";
const QUOTA_CODES: &str = "billingerror billinghardlimitreached dailylimitexceeded insufficientquota \
    overdailylimit usagelimitreached";
const RATE_LIMIT_CODES: &str = "overquerylimit ratelimited ratelimiterror ratelimitexceeded resourceexhausted \
    throttled throttling throttlingexception toomanyrequests userratelimitexceeded";
const SERVER_ERROR_CODES: &str = "32603 fatalerror internalerror internalservererror overloadederror \
    requesttimeout servererror serviceunavailable unknownerror";
const DENIAL_CODES: &str = "forbidden invalidapikey missingscope unauthenticated unauthorized";
const MESSAGE_MEMBERS: &str = "code description detail error errorcode errordescription errormessage errors \
    faultstring info message msg quotaid reason status text title type";

macro_rules! define_patterns {
    ($($name:ident = $pattern:literal;)*) => {
        $(static $name: LazyLock<Regex> = LazyLock::new(|| Regex::new($pattern).expect("the regex is valid"));)*
    };
}

// These match lower-case text.
define_patterns! {
    RATE_UNIT = r"(\d|requests|calls)/(sec|min|hour|day|month)";
    PATH_OR_URL = r#"[^\s<>"]*/[^\s<>"]*"#;
    RATE_LIMIT = r"rate.?limit|too many requests";
    DAILY_LIMIT = r"(daily|monthly) ([^ ]+ ){0,3}(limit|quota|allowance)|per.?(day|month)";
    SUB_DAILY_LIMIT = r"per.?(sec|min|hour)|minutely|hourly";
    NO_CREDIT = r"your credit balance|credit balance is too low";
    IN_PROGRESS = r"in.progress|outstanding|(being|still) process|idempotency.key.in.use";
}

/// Whether `name` is in the space-separated `list`, whose names are in lower case and have no separators. So
/// `rate_limit_exceeded` and `rateLimitExceeded` match the same entry.
pub(super) fn contains_normalized_name(list: &str, name: &str) -> bool {
    let name = name.replace(['_', '-', '.', ' '], "");
    list.split(' ').any(|listed_name| listed_name.eq_ignore_ascii_case(&name))
}

/// The parsed error details of a failed response.
pub(super) struct ErrorDetails<'a> {
    response: &'a Answer,
    /// Null unless the body is JSON or XML.
    body: Value,
    /// Error codes and messages in lower case, without paths and URLs, which may repeat the request.
    messages: Vec<String>,
    pub retry_after: Option<Seconds>,
}

/// Classifies a response that is known not to be a success.
pub fn classify_failure(response: &Answer) -> Trouble {
    let (failure, hint) = ErrorDetails::parse(response).diagnose();
    let separator = if hint.is_empty() { "" } else { "; " };
    let failure = failure(format!("{}{separator}{hint}", describe_response(response)));
    let should_retry = ["x-should-retry", "stripe-should-retry"]
        .iter()
        .find_map(|name| response.headers.get(*name)?.to_str().ok()?.parse().ok());
    match (failure, should_retry) {
        (Trouble::Item(cause), Some(true)) => Trouble::Passing(cause),
        (Trouble::Passing(cause) | Trouble::Rate(cause), Some(false)) => Trouble::Item(cause),
        (failure, _) => failure,
    }
}

impl<'a> ErrorDetails<'a> {
    pub fn parse(response: &'a Answer) -> Self {
        let body = parse_body::<Value>(response, &[]).map_or_default(|(body, _)| body);
        let mut messages = Vec::new();
        match &body {
            Value::Null => messages.push(String::from_utf8_lossy(&response.body).into_owned()),
            body => collect_messages(body, true, &mut messages),
        }
        for message in &mut messages {
            let lowercase_message = message.to_lowercase();
            let normalized_message = RATE_UNIT.replace_all(&lowercase_message, "$1 per $2");
            *message = PATH_OR_URL.replace_all(&normalized_message, "").into_owned();
        }
        let retry_after = rate_headers::get_retry_after(&response.headers, SystemTime::now())
            .or_else(|| get_retry_delay(&body));
        Self { response, body, messages, retry_after }
    }

    pub fn has_invalid_key_code(&self) -> bool {
        self.has_code(INVALID_KEY_CODES)
    }

    pub fn is_in_progress(&self) -> bool {
        self.response.headers.contains_key(RETRY_AFTER) || self.has_matching_message(&IN_PROGRESS)
    }

    fn diagnose(&self) -> Diagnosis {
        if let Some(code) = portal::find_error_code(&self.body) {
            return code.parse().map_or((Trouble::Item, ""), portal::diagnose_code);
        }
        let is_envelope = self.response.status.is_success();
        let status = self.get_effective_status();
        let is_rate_limit = status == 429
            || self.has_code(RATE_LIMIT_CODES)
            || (status == 403 && self.has_exhausted_limit())
            || ((status == 403 || is_envelope) && self.has_matching_message(&RATE_LIMIT));
        let has_short_wait = self.retry_after.is_some_and(|wait| wait <= MAX_SHORT_WAIT);
        let is_daily_limit = !has_short_wait
            && self.has_matching_message(&DAILY_LIMIT)
            && !self.has_matching_message(&SUB_DAILY_LIMIT);
        let is_too_large =
            self.messages.iter().any(|message| message.starts_with("request too large"));
        if let Some(diagnosis) =
            portal::diagnose_text(&self.response.body).filter(|_| !has_short_wait)
        {
            return diagnosis;
        }
        match status {
            _ if is_too_large => (Trouble::Item, "send less in one call"),
            _ if self.has_invalid_key_code() => (Trouble::Fatal, CHECK_KEY_HINT),
            _ if self.has_code(QUOTA_CODES) || self.has_daily_quota_violation() => {
                (Trouble::Quota, "")
            }
            _ if is_rate_limit && is_daily_limit => (Trouble::Quota, ""),
            _ if is_rate_limit => (Trouble::Rate, ""),
            // Google reports a daily quota as 403 `quotaExceeded`. Amazon's 429 with the same code is a rate limit.
            403 if self.has_code("quotaexceeded") => (Trouble::Quota, ""),
            400 if self.has_matching_message(&NO_CREDIT) => (Trouble::Quota, ""),
            // Stripe returns 402 for a declined card, which affects only that item.
            402 if self.has_code("carderror") => (Trouble::Item, ""),
            402 => (Trouble::Quota, ""),
            401 | 403 => (Trouble::Denied, CHECK_KEY_HINT),
            408 | 425 => (Trouble::Passing, ""),
            409 if super::is_idempotency_conflict(self.response) => (Trouble::Passing, ""),
            400..=499 => (Trouble::Item, ""),
            300..=399 => (Trouble::Fatal, "check base_url"),
            200..=299 if self.has_phrase(SERVER_ERROR_CODES) => (Trouble::Passing, ""),
            200..=299 if self.has_phrase(DENIAL_CODES) => (Trouble::Denied, CHECK_KEY_HINT),
            200..=299 => (Trouble::Item, ""),
            _ => (Trouble::Passing, ""),
        }
    }

    /// Returns the 4xx or 5xx status in the error envelope of a 2xx response if there is one, or else the HTTP status.
    fn get_effective_status(&self) -> u16 {
        let pointers =
            ["/error/code", "/error/status", "/error_code", "/status", "/code", "/result/status"];
        let mut codes = pointers.iter().filter_map(|pointer| self.body.pointer(pointer)?.as_u64());
        let embedded_status = codes
            .find(|code| (400..600).contains(code))
            .filter(|_| self.response.status.is_success());
        embedded_status.map_or(self.response.status.as_u16(), |code| code as u16)
    }

    /// Returns whether one of `messages` is in `known_codes`. A message that contains a space is not treated as a code.
    fn has_code(&self, known_codes: &str) -> bool {
        self.messages
            .iter()
            .any(|message| !message.contains(' ') && contains_normalized_name(known_codes, message))
    }

    /// Like `has_code`, but "Internal server error" counts as `internalservererror`.
    fn has_phrase(&self, known_codes: &str) -> bool {
        self.messages.iter().any(|message| contains_normalized_name(known_codes, message))
    }

    fn has_matching_message(&self, pattern: &Regex) -> bool {
        self.messages.iter().any(|message| pattern.is_match(message))
    }

    fn has_exhausted_limit(&self) -> bool {
        let headers = &self.response.headers;
        self.retry_after.is_some()
            || headers.contains_key(RETRY_AFTER)
            || headers.get("x-ratelimit-remaining").is_some_and(|count| count == "0")
    }

    /// Returns whether a `quotaId` in the error details names a daily quota. `retryDelay` cannot identify one, since
    /// Gemini sends a delay of a few seconds even for a daily quota.
    fn has_daily_quota_violation(&self) -> bool {
        list_details(&self.body)
            .flat_map(|detail| detail["violations"].as_array().into_iter().flatten())
            .any(|violation| violation["quotaId"].as_str().is_some_and(|id| id.contains("PerDay")))
    }
}

/// Collects the scalars that are values of `MESSAGE_MEMBERS`, at any depth.
fn collect_messages(value: &Value, is_message: bool, messages: &mut Vec<String>) {
    match value {
        Value::String(text) if is_message => messages.push(text.clone()),
        Value::Number(code) if is_message => messages.push(code.to_string()),
        Value::Array(elements) => {
            elements.iter().for_each(|element| collect_messages(element, is_message, messages));
        }
        Value::Object(members) => {
            for (name, member) in members {
                collect_messages(member, contains_normalized_name(MESSAGE_MEMBERS, name), messages);
            }
        }
        _ => {}
    }
}

/// Returns the `error.details` of a Google API response. Google's streaming endpoints wrap the envelope in an array.
fn list_details(body: &Value) -> impl Iterator<Item = &Value> {
    body.get(0).unwrap_or(body)["error"]["details"].as_array().into_iter().flatten()
}

fn get_retry_delay(body: &Value) -> Option<Seconds> {
    let text = list_details(body).find_map(|detail| detail["retryDelay"].as_str())?;
    let delay: Seconds = text.strip_suffix('s')?.parse().ok()?;
    (delay > 0.0 && delay <= MAX_RETRY_DELAY.as_secs_f64()).then_some(delay)
}
