//! The header conventions in which APIs report a rate limit.

use axum::http::{HeaderMap, HeaderName};
use chrono::{DateTime, SecondsFormat};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// Only `Openai` and `Anthropic` report a token limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HeaderStyle {
    /// x-ratelimit-reset-requests, with a duration
    Openai,
    /// anthropic-ratelimit-requests-reset, with an RFC 3339 time
    Anthropic,
    /// x-ratelimit-reset, with Unix time in seconds
    Github,
    /// RateLimit-Reset, with a delay in seconds
    Ietf,
    /// The structured fields RateLimit and RateLimit-Policy
    Structured,
    /// X-Rate-Limit-Reset, with Unix time in milliseconds
    EpochMilliseconds,
}

/// The state of one limit. Times are in seconds.
pub(crate) struct RateLimitStatus {
    pub unit: &'static str,
    pub limit: u64,
    pub remaining: u64,
    pub reset_delay: f64,
    pub now: f64,
}

impl HeaderStyle {
    /// Writes `status` to `headers` in this style. The reset time is rounded up to the style's resolution.
    pub(crate) fn write_headers(self, status: &RateLimitStatus, headers: &mut HeaderMap) {
        let RateLimitStatus { unit, limit, remaining, reset_delay, now } = *status;
        if unit != "requests" && !matches!(self, Self::Openai | Self::Anthropic) {
            return;
        }
        let mut insert_header = |name: &str, value: String| {
            let name = HeaderName::try_from(name).expect("the name is a token");
            headers.insert(name, value.try_into().expect("the value is ASCII"));
        };
        let reset_time = now + reset_delay;
        let (pattern, reset) = match self {
            Self::Openai => {
                let seconds = (reset_delay * 1000.0).ceil() / 1000.0;
                (format!("x-ratelimit-*-{unit}"), format!("{seconds}s"))
            }
            Self::Anthropic => {
                let time =
                    DateTime::from_timestamp(reset_time.ceil() as i64, 0).unwrap_or_default();
                let time = time.to_rfc3339_opts(SecondsFormat::Secs, true);
                (format!("anthropic-ratelimit-{unit}-*"), time)
            }
            Self::Github => ("x-ratelimit-*".to_owned(), reset_time.ceil().to_string()),
            Self::Ietf => ("ratelimit-*".to_owned(), reset_delay.ceil().to_string()),
            Self::EpochMilliseconds => {
                ("x-rate-limit-*".to_owned(), (reset_time * 1000.0).ceil().to_string())
            }
            Self::Structured => {
                let delay = reset_delay.ceil();
                insert_header("ratelimit", format!("\"default\";r={remaining};t={delay}"));
                return insert_header("ratelimit-policy", format!("\"default\";q={limit}"));
            }
        };
        insert_header(&pattern.replace('*', "limit"), limit.to_string());
        insert_header(&pattern.replace('*', "remaining"), remaining.to_string());
        insert_header(&pattern.replace('*', "reset"), reset);
    }
}
