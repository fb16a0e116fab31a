//! Parses a response body, and formats excerpts of it for error messages.

use std::borrow::Cow;

use chunkline_core::secret::redact;
use itertools::Itertools;
use reqwest::header::CONTENT_TYPE;
use serde::de::DeserializeOwned;

use super::xml::{self, XmlError};
use crate::{Answer, Trouble};

/// Parses a JSON or XML body, and also returns it as JSON text. An XML element whose name is in `array_names` is an
/// array even if it occurs once.
///
/// The error is `Trouble::Passing` only for a truncated body, since any other parse error would recur on a retry.
pub fn parse_body<'a, T: DeserializeOwned>(
    response: &'a Answer,
    array_names: &[String],
) -> Result<(T, Cow<'a, str>), Trouble> {
    let to_failure = |is_truncated: bool, description: &str| {
        let cause = format!(
            "the response {description}: {}",
            format_excerpt(&String::from_utf8_lossy(&response.body))
        );
        if is_truncated { Trouble::Passing(cause) } else { Trouble::Item(cause) }
    };
    let text = str::from_utf8(&response.body).map_err(|error| {
        to_failure(error.error_len().is_none(), "is not text in its charset, or in UTF-8")
    })?;
    let trimmed_text = text.trim_start();
    let json = match trimmed_text.starts_with('<') {
        true if is_html(response, trimmed_text) => {
            return Err(to_failure(false, "is HTML, not JSON or XML"));
        }
        true => {
            Cow::Owned(xml::convert_to_json(trimmed_text, array_names).map_err(
                |error| match error {
                    XmlError::Truncated => to_failure(true, "is truncated XML"),
                    XmlError::Invalid(cause) => {
                        to_failure(false, &format!("is not valid XML ({cause})"))
                    }
                },
            )?)
        }
        false => Cow::Borrowed(text),
    };
    match serde_json::from_str(&json) {
        Ok(parsed) => Ok((parsed, json)),
        Err(error) if error.is_data() => {
            Err(to_failure(false, &format!("is not as expected ({error})")))
        }
        Err(error) => Err(to_failure(
            error.is_eof() && trimmed_text.starts_with(['{', '[', '"']),
            &format!("is not JSON ({error})"),
        )),
    }
}

fn is_html(response: &Answer, text: &str) -> bool {
    let prefix = text[..text.floor_char_boundary(512)].to_ascii_lowercase();
    let content_type = response.headers.get(CONTENT_TYPE);
    let has_html_type =
        content_type.is_some_and(|value| value.as_bytes().starts_with(b"text/html"));
    prefix.starts_with("<html")
        || prefix.contains("<!doctype html")
        || (has_html_type && !prefix.starts_with("<?xml"))
}

/// Returns the status and an excerpt of the body.
pub(super) fn describe_response(response: &Answer) -> String {
    format!(
        "HTTP {}: {}",
        response.status.as_u16(),
        format_excerpt(&String::from_utf8_lossy(&response.body))
    )
}

/// The maximum excerpt length: enough for an API's error message, without storing a whole HTML page for each failure.
pub(super) const MAX_EXCERPT_CHARS: usize = 240;

/// Returns the start of `text`, on one line. Secrets are redacted first, since redaction would not match a truncated
/// secret.
pub fn format_excerpt(text: &str) -> String {
    let text = redact(text);
    let is_separator = |character: char| character.is_whitespace() || character.is_control();
    let line =
        text.split(is_separator).filter(|word| !word.is_empty()).take(MAX_EXCERPT_CHARS).join(" ");
    match line.char_indices().nth(MAX_EXCERPT_CHARS) {
        Some((end, _)) => format!("{}…", &line[..end]),
        None if line.is_empty() => "(no text)".to_owned(),
        None => line,
    }
}
