//! Applies the job's `rules` to a response.

use chunkline_core::error::Result;
use chunkline_core::item::Value;
use chunkline_job::{RuleAction, Rules};
use itertools::Itertools;
use reqwest::header::{HeaderMap, HeaderName};
use serde::de::IgnoredAny;

use super::Classification;
use super::body::{describe_response, parse_body};
use crate::{Answer, Trouble};

/// Returns `None` if no rule matches, and an error if a condition cannot be evaluated.
pub(super) fn apply_rules(rules: &Rules, response: &Answer) -> Result<Option<Classification>> {
    if rules.is_empty() {
        return Ok(None);
    }
    let headers = convert_headers(&response.headers);
    let rule = rules.find_match(response.status.as_u16(), headers, || convert_body(response))?;
    Ok(rule.map(|rule| {
        let build_failure = match rule.action {
            RuleAction::Success => return Classification::Success,
            RuleAction::Empty => return Classification::Empty,
            RuleAction::Retry => Trouble::Passing,
            RuleAction::Throttle => Trouble::Rate,
            RuleAction::FailItem => Trouble::Item,
            RuleAction::PauseRun => Trouble::Quota,
            RuleAction::FailRun => Trouble::Fatal,
        };
        let cause = format!("{} (by the rule `{}`)", describe_response(response), rule.when);
        Classification::Failure(build_failure(cause))
    }))
}

/// Converts `headers` to a JSON object with lower-case names. The values of a repeated header are joined with commas.
fn convert_headers(headers: &HeaderMap) -> Value {
    let to_member = |name: &HeaderName| {
        let mut values =
            headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes()));
        (name.to_string(), values.join(", "))
    };
    Value::Json(headers.keys().map(to_member).collect::<serde_json::Value>().to_string())
}

/// Converts the body to JSON. A body that is neither JSON nor XML becomes a JSON string, and an empty body becomes
/// null.
fn convert_body(response: &Answer) -> Value {
    match parse_body::<IgnoredAny>(response, &[]) {
        Ok((_, json)) => Value::Json(json.into_owned()),
        Err(_) if response.body.trim_ascii().is_empty() => Value::Null,
        Err(_) => Value::Json(Value::from(&*String::from_utf8_lossy(&response.body)).to_json()),
    }
}
