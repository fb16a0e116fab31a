//! The response headers that describe an API's rate limits.

#[cfg(test)]
mod tests;

use std::time::SystemTime;

use chrono::DateTime;
use reqwest::header::{DATE, HeaderMap, RETRY_AFTER};

use crate::limiter::{LimitReading, Seconds, to_unix_seconds};

/// A retry delay also applies to later runs, so it is capped: an invalid one must not block the API permanently.
const MAX_RETRY_AFTER: Seconds = 24.0 * 3600.0;

/// A reset value of at least this (September 2001) is a Unix time and not a delay.
const MIN_EPOCH_SECONDS: f64 = 1e9;
const MIN_EPOCH_MILLISECONDS: f64 = 1e12;

/// The resolution of `Date` and of most reset headers.
const RESOLUTION: Seconds = 1.0;

#[derive(Clone, Copy)]
enum Reset {
    Delay(Seconds),
    /// A Unix time on the API's clock.
    Time(Seconds),
}

/// One limit, as the headers state it.
struct LimitFields {
    name: String,
    counts_tokens: bool,
    size: Option<f64>,
    remaining: f64,
    reset: Reset,
}

/// Returns the retry delay, which applies to every caller: `retry-after-ms`, `Retry-After`, or else the latest
/// reset of the limits that are exhausted.
pub fn get_retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Seconds> {
    let now = to_unix_seconds(now.into());
    let milliseconds = get_header_text(headers, "retry-after-ms").and_then(parse_number);
    let explicit_delay = milliseconds.map(|count| count / 1000.0).or_else(|| {
        let reset = parse_reset(get_header_text(headers, RETRY_AFTER.as_str())?)?;
        Some(reset.get_delay(get_server_time(headers, now)))
    });
    let delay = explicit_delay.or_else(|| {
        let exhausted_limits = parse_limits(headers).filter(|limit| limit.remaining < 1.0);
        let delays =
            exhausted_limits.map(|limit| limit.reset.get_delay(get_server_time(headers, now)));
        delays.reduce(f64::max)
    })?;
    (delay > 0.0).then_some(delay.min(MAX_RETRY_AFTER))
}

/// Returns the limits in the response to a call that started at `sent_at` and ended at `now`.
pub fn parse_readings(headers: &HeaderMap, sent_at: Seconds, now: Seconds) -> Vec<LimitReading> {
    let to_reading = |LimitFields { name, counts_tokens, size, remaining, reset }| {
        let delay = reset.get_delay(get_server_time(headers, now)).min(MAX_RETRY_AFTER);
        let reset_delay = match reset {
            Reset::Delay(_) => delay,
            Reset::Time(_) => (delay + now - sent_at).max(0.0),
        };
        // A reset delay of 0 for an exhausted limit was rounded down, so `RESOLUTION` is used instead.
        let delay = if reset_delay == 0.0 && remaining < 1.0 { RESOLUTION } else { delay.max(0.0) };
        // The endpoints of one API may report different limits in the same header.
        let name = format!("{name} {}", size.unwrap_or_default());
        LimitReading {
            name,
            counts_tokens,
            size,
            remaining,
            sent_at,
            reset_time: now + delay,
            reset_delay,
        }
    };
    parse_limits(headers).map(to_reading).collect()
}

impl Reset {
    fn get_delay(self, server_time: Seconds) -> Seconds {
        match self {
            Self::Delay(delay) => delay,
            Self::Time(time) => time - server_time,
        }
    }
}

/// Returns the API's current time: `now`, which is more precise, unless the `Date` header disagrees with it.
fn get_server_time(headers: &HeaderMap, now: Seconds) -> Seconds {
    let date = get_header_text(headers, DATE.as_str()).and_then(parse_time);
    date.filter(|date| !(*date..date + RESOLUTION).contains(&now)).unwrap_or(now)
}

fn parse_limits(headers: &HeaderMap) -> impl Iterator<Item = LimitFields> {
    let separate_limits =
        headers.keys().filter_map(|name| parse_separate_fields(headers, name.as_str()));
    let limits = separate_limits.chain(parse_dictionary(headers)).chain(parse_policies(headers));
    // Some gateways send a limit of 0 where none applies.
    limits.filter(|limit| limit.size != Some(0.0))
}

/// Parses the limit whose remaining amount is in the header `name`, such as `x-ratelimit-remaining-tokens`.
fn parse_separate_fields(headers: &HeaderMap, name: &str) -> Option<LimitFields> {
    let (prefix, suffix) = name.split_once("remaining")?;
    if !prefix.contains("ratelimit") && !prefix.contains("rate-limit") {
        return None;
    }
    let get_field = |field| get_header_text(headers, &format!("{prefix}{field}{suffix}"));
    // Early IETF drafts append the policies, as in `100, 100;w=60`.
    let parse_amount = |field| parse_number(get_field(field)?.split([',', ';']).next()?);
    Some(LimitFields {
        name: name.to_owned(),
        counts_tokens: name.contains("token"),
        size: parse_amount("limit"),
        remaining: parse_amount("remaining")?,
        reset: parse_reset(get_field("reset-after").or_else(|| get_field("reset"))?)?,
    })
}

/// Parses `RateLimit: limit=100, remaining=50, reset=30`.
fn parse_dictionary(headers: &HeaderMap) -> Option<LimitFields> {
    let text = get_header_text(headers, "ratelimit")?;
    Some(LimitFields {
        name: "ratelimit".to_owned(),
        counts_tokens: false,
        size: find_parameter(text, "limit").and_then(parse_number),
        remaining: parse_number(find_parameter(text, "remaining")?)?,
        reset: parse_reset(find_parameter(text, "reset")?)?,
    })
}

/// Parses `RateLimit: "minute";r=50;t=30`, with the size from `RateLimit-Policy: "minute";q=100;w=60`.
fn parse_policies(headers: &HeaderMap) -> impl Iterator<Item = LimitFields> {
    split_items(headers, "ratelimit").filter_map(|(name, parameters)| {
        let policy = split_items(headers, "ratelimit-policy").find(|policy| policy.0 == name);
        let policy = policy.map_or("", |(_, parameters)| parameters);
        Some(LimitFields {
            name: name.to_owned(),
            counts_tokens: find_parameter(policy, "qu") == Some("\"content-bytes\""),
            size: find_parameter(policy, "q").and_then(parse_number),
            remaining: parse_number(find_parameter(parameters, "r")?)?,
            reset: parse_reset(find_parameter(parameters, "t")?)?,
        })
    })
}

/// Returns the name and the parameters of each item of a structured list.
fn split_items<'a>(headers: &'a HeaderMap, name: &str) -> impl Iterator<Item = (&'a str, &'a str)> {
    let lines = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    lines.flat_map(|line| line.split(',')).filter_map(|item| item.trim().split_once(';'))
}

fn find_parameter<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.split([',', ';']).find_map(|pair| pair.trim().strip_prefix(key)?.strip_prefix('='))
}

fn get_header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn parse_number(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0)
}

fn parse_reset(text: &str) -> Option<Reset> {
    match parse_number(text) {
        Some(number @ MIN_EPOCH_MILLISECONDS..) => Some(Reset::Time(number / 1000.0)),
        Some(number @ MIN_EPOCH_SECONDS..) => Some(Reset::Time(number)),
        Some(number) => Some(Reset::Delay(number)),
        None => parse_time(text)
            .map(Reset::Time)
            .or_else(|| Some(Reset::Delay(humantime::parse_duration(text).ok()?.as_secs_f64()))),
    }
}

fn parse_time(text: &str) -> Option<Seconds> {
    let time = DateTime::parse_from_rfc3339(text).map(|time| time.to_utc());
    time.or_else(|_| httpdate::parse_http_date(text).map(Into::into)).ok().map(to_unix_seconds)
}
