//! Masks the secrets that an API or a command echoes in its output, so that they are never written to a sink.
//!
//! Unlike [`super::redact`], this modifies data, so it masks only the secrets that the API or command received.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::sync::LazyLock;

use itertools::Itertools;
use memchr::{memchr, memmem};
use regex::{Captures, Regex};
use serde::de::IgnoredAny;

use super::{MASK, MIN_MASKED_LENGTH, list_encodings, redacted};

/// A shorter secret can occur in ordinary data by chance, so it is masked only as a whole word in a string.
const MIN_SUBSTRING_MATCH_LENGTH: usize = 8;

static JSON_STRING_OR_NUMBER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|[-0-9][-+.0-9eE]*"#).expect("valid"));

/// The encodings of the secrets to mask, longest first.
#[derive(Clone, Default)]
pub struct EchoMask(Vec<String>);

impl EchoMask {
    pub fn from_values<'a>(values: impl IntoIterator<Item = &'a str>) -> Self {
        Self::from_encodings(values.into_iter().flat_map(list_encodings))
    }

    /// Creates a mask for the secrets that occur in `parts` of a request, including their values before a rotation.
    pub fn from_request(parts: &[&[u8]]) -> Self {
        Self::from_encodings(redacted::find_encodings(parts))
    }

    fn from_encodings(encodings: impl IntoIterator<Item = String>) -> Self {
        let encodings = encodings.into_iter().filter(|text| text.len() >= MIN_MASKED_LENGTH);
        Self(encodings.unique().sorted_by_key(|text| Reverse(text.len())).collect())
    }

    /// Replaces each secret in `body` with `[secret]`. If `body` is JSON it stays valid, and secrets are matched after
    /// string escapes are decoded.
    pub fn apply<'a>(&self, body: &'a [u8]) -> Cow<'a, [u8]> {
        let has_secret = || self.0.iter().any(|text| memmem::find(body, text.as_bytes()).is_some());
        if self.0.is_empty() || (memchr(b'\\', body).is_none() && !has_secret()) {
            return Cow::Borrowed(body);
        }
        match str::from_utf8(body) {
            Ok(json) if serde_json::from_str::<IgnoredAny>(json).is_ok() => {
                let mask_token = |token: &Captures<'_>| self.mask_json_token(&token[0]);
                JSON_STRING_OR_NUMBER.replace_all(json, mask_token).into_owned().into_bytes().into()
            }
            _ => self.mask_bytes(body),
        }
    }

    fn mask_json_token(&self, token: &str) -> String {
        if !token.starts_with('"') {
            let is_secret = token.len() >= MIN_SUBSTRING_MATCH_LENGTH
                && self.0.iter().any(|text| text == token);
            return if is_secret { format!("\"{MASK}\"") } else { token.to_owned() };
        }
        // A string with an unpaired surrogate cannot be decoded.
        let Ok(text) = serde_json::from_str::<String>(token) else {
            return String::from_utf8_lossy(&self.mask_bytes(token.as_bytes())).into_owned();
        };
        match self.mask_bytes(text.as_bytes()) {
            Cow::Borrowed(_) => token.to_owned(),
            Cow::Owned(masked_bytes) => {
                serde_json::Value::from(String::from_utf8_lossy(&masked_bytes)).to_string()
            }
        }
    }

    fn mask_bytes<'a>(&self, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        self.0.iter().fold(Cow::Borrowed(bytes), |bytes, secret| {
            let (mut masked_bytes, mut copied_length) = (Vec::new(), 0);
            for start in memmem::find_iter(&bytes, secret) {
                let end = start + secret.len();
                if secret.len() >= MIN_SUBSTRING_MATCH_LENGTH
                    || is_whole_word(&bytes[..start], &bytes[end..])
                {
                    masked_bytes.extend_from_slice(&bytes[copied_length..start]);
                    masked_bytes.extend_from_slice(MASK.as_bytes());
                    copied_length = end;
                }
            }
            if copied_length == 0 {
                return bytes;
            }
            masked_bytes.extend_from_slice(&bytes[copied_length..]);
            Cow::Owned(masked_bytes)
        })
    }
}

/// Whether the text between `before` and `after` is a whole word. `1234` in `010-1234-5678` is not.
fn is_whole_word(before: &[u8], after: &[u8]) -> bool {
    let continues_before = match before {
        [.., b'%', _, _] => false,
        [.., byte, b'-' | b'_' | b'.'] | [.., byte] => byte.is_ascii_alphanumeric(),
        [] => false,
    };
    let continues_after = match after {
        [b'-' | b'_' | b'.', byte, ..] | [byte, ..] => byte.is_ascii_alphanumeric(),
        [] => false,
    };
    !continues_before && !continues_after
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mask_body(secret: &str, body: &str) -> String {
        String::from_utf8(EchoMask::from_values([secret]).apply(body.as_bytes()).into()).unwrap()
    }

    #[test]
    fn a_secret_is_masked_in_any_encoding_and_json_stays_valid() {
        for (body, expected) in [
            (r#"{"a":"xk+9/zq==y","n":1.50}"#, r#"{"a":"x[secret]y","n":1.50}"#),
            (r#"["\u006b\u002b9\/zq\u003D=", "\u00e9\/"]"#, r#"["[secret]", "\u00e9\/"]"#),
            (r#"{"k+9/zq==":"?a=k%2b9%2fzq%3d%3d"}"#, r#"{"[secret]":"?a=[secret]"}"#),
            (r#""{\"a\":\"k+9\\/zq==\"}""#, r#""{\"a\":\"[secret]\"}""#),
            ("<a>k%2B9/zq%3D%3D</a>", "<a>[secret]</a>"),
        ] {
            assert_eq!(mask_body("k+9/zq==", body), expected);
        }
        assert_eq!(
            mask_body("48291057364", "[48291057364, 482910573641]"),
            r#"["[secret]", 482910573641]"#
        );
    }

    #[test]
    fn a_short_secret_is_masked_only_as_a_whole_word() {
        let data = r#"[1234, "012345", "010-1234-5678", "3.1234"]"#;
        assert_eq!(mask_body("1234", data), data);
        assert_eq!(
            mask_body("1234", r#"["1234", "Bearer 1234.", "Bearer%201234"]"#),
            r#"["[secret]", "Bearer [secret].", "Bearer%20[secret]"]"#
        );
    }
}
