//! Formats counts, rates and durations for messages, reports and the dashboard.

use std::time::Duration;

use indicatif::HumanCount;
use itertools::Itertools;

/// Formats `count` with `noun`, such as "1 item" or "1,628 items".
pub fn format_count(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(count), if count == 1 { "" } else { "s" })
}

/// Formats `rate` as, for example, "0.25", "28.5" or "41,000".
pub fn format_rate(rate: f64) -> String {
    match rate {
        ..10.0 => ((rate * 100.0).round() / 100.0).to_string(),
        ..100.0 => ((rate * 10.0).round() / 10.0).to_string(),
        _ => HumanCount(rate as u64).to_string(),
    }
}

/// Formats `seconds` in its two largest units, such as "1m 34s" or "2h 5m".
pub fn format_seconds(seconds: u64) -> String {
    let formatted = humantime::format_duration(Duration::from_secs(seconds)).to_string();
    formatted.split(' ').take(2).join(" ")
}
