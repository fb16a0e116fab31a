//! Secrets are read from the environment of the process that needs them, and are redacted from all of its output.

pub mod detection;
mod echo;
pub mod generated;
pub mod position;
mod redacted;
mod transient;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::{env, fmt, fs};

use itertools::Itertools;
use parking_lot::RwLock;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use regex::{Captures, Regex};

use crate::error::{Error, Result};
pub use echo::EchoMask;
pub use redacted::RedactedBytes;
pub use transient::TransientSecret;

/// A sensitive value, accessible only through [`Secret::expose`].
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn new(value: impl Into<String>) -> Self {
        let value = value.into();
        register_for_redaction(&value);
        Self(value)
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(MASK)
    }
}

/// The provider that resolves `${secrets.name}`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Secrets {
    #[default]
    Environment,
    Static(BTreeMap<String, Secret>),
    /// Returns a placeholder for every name, to validate a pipeline that other processes run with their own secrets.
    Placeholder,
}

impl Secrets {
    /// Returns the secret `name`, which is redacted from then on.
    pub fn get(&self, name: &str) -> Result<Secret> {
        let value = self.read_unredacted(name)?;
        if *self == Self::Placeholder {
            return Ok(Secret(value));
        }
        redacted::register_secret(name, &value);
        Ok(Secret::new(value))
    }

    /// Returns the current value of the secret `name`, reading its file again if it has one. The value is not
    /// registered for redaction, so the caller must keep it in a [`TransientSecret`].
    pub fn read_unredacted(&self, name: &str) -> Result<String> {
        let variable = format!("CHUNKLINE_SECRET_{}", name.to_uppercase());
        let value = match self {
            Self::Environment => read_environment_secret(&variable)?,
            Self::Static(secrets) => secrets.get(name).map(|secret| secret.0.clone()),
            Self::Placeholder => Some("stand-in".to_owned()),
        };
        value.filter(|value| !value.is_empty()).ok_or_else(|| {
            Error::fatal(format!(
                "the secret `{name}` is not set; set {variable}, or {variable}_FILE to a file that contains it"
            ))
            .with_code("secret_not_set")
        })
    }
}

fn read_environment_secret(variable: &str) -> Result<Option<String>> {
    if let Some(value) = env::var(variable).ok().filter(|value| !value.is_empty()) {
        return Ok(Some(value));
    }
    let Some(path) = env::var_os(format!("{variable}_FILE")) else { return Ok(None) };
    let text = fs::read_to_string(&path).map_err(|error| {
        Error::fatal(format!("cannot read {}, named by {variable}_FILE: {error}", path.display()))
            .with_source(error)
    })?;
    // Editors may add a byte-order mark and a trailing newline.
    Ok(Some(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned()))
}

/// The characters to percent-encode in a URL component: all except the unreserved characters of RFC 3986.
pub const URL_COMPONENT_ENCODE_SET: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

const MASK: &str = "[secret]";

/// The minimum length of a value that is masked. Masking a shorter one would corrupt ordinary words and numbers.
const MIN_MASKED_LENGTH: usize = 4;

/// Each text that [`redact`] masks, with its reference count. Only a [`TransientSecret`] releases its references.
static REDACTED_VALUES: RwLock<BTreeMap<String, u64>> = RwLock::new(BTreeMap::new());

/// Returns `value` verbatim and in its URL, JSON and XML encodings. Cached responses refer to the encodings by index,
/// so the order must not change.
fn list_encodings(value: &str) -> Vec<String> {
    let decoded = percent_decode_str(value).decode_utf8_lossy();
    let encodings = [&decoded, value].into_iter().flat_map(|text| {
        let json = serde_json::Value::from(text).to_string();
        let json = &json[1..json.len() - 1];
        [
            text.to_owned(),
            utf8_percent_encode(text, URL_COMPONENT_ENCODE_SET).to_string(),
            url::form_urlencoded::byte_serialize(text.as_bytes()).collect(),
            json.to_owned(),
            // PHP, Gson and .NET each escape one additional Base64 symbol.
            json.replace('/', r"\/"),
            json.replace('=', r"\u003d"),
            json.replace('+', r"\u002B"),
        ]
    });
    // Python leaves `/` in a URL unescaped, and .NET writes hexadecimal digits in lower case.
    let encoded = utf8_percent_encode(&decoded, URL_COMPONENT_ENCODE_SET);
    let lowercase_hex_parts = encoded.clone().map(|part| match part.starts_with('%') {
        true => part.to_ascii_lowercase(),
        false => part.to_owned(),
    });
    let xml = [quick_xml::escape::escape(value), quick_xml::escape::partial_escape(value)]
        .map(String::from);
    encodings
        .chain([encoded.to_string().replace("%2F", "/"), lowercase_hex_parts.collect()])
        .chain(xml)
        .collect()
}

fn list_redacted_values(value: &str) -> Vec<String> {
    let encodings =
        list_encodings(value).into_iter().filter(|encoding| encoding.len() >= MIN_MASKED_LENGTH);
    // A command's standard error is masked line by line, and a PEM key has many lines.
    let lines = value.lines().filter(|line| detection::is_random(line)).map(str::to_owned);
    encodings.chain(lines).collect()
}

fn register_for_redaction(value: &str) {
    let texts = list_redacted_values(value);
    let mut reference_counts = REDACTED_VALUES.write();
    for text in texts {
        *reference_counts.entry(text).or_default() += 1;
    }
}

/// Two patterns for a URL's password. The first matches in any scheme, if the password has no `/`. The second allows a
/// `/`, but only in a database or broker URL: in an HTTP URL, `host:80/a@b` is a port and a path.
static URL_PASSWORD: LazyLock<[Regex; 2]> = LazyLock::new(|| {
    [
        r"(?<start>://[^\s:/@\[]*:)(?<password>[^\s/]+)@",
        r#"(?<start>(?:postgres|postgresql|mysql|mariadb|amqps?|mongodb|mongodb\+srv):/+[^\s:/@]*:)(?<password>[^\s'"?@]+)@"#,
    ]
    .map(|pattern| Regex::new(pattern).expect("valid"))
});

static PASSWORD_OPTION: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"(?<start>[?&;](?i:password)=)[^\s&;'"]+"#).expect("valid"));

/// Masks every secret that this process has read, and the password of any URL. Call it before `text` is logged or
/// written to the ledger, and before it is truncated or escaped.
pub fn redact(text: &str) -> String {
    let redacted_values = REDACTED_VALUES.read();
    // Longest first, since one secret may contain another.
    let present_secrets = redacted_values.keys().filter(|secret| text.contains(*secret));
    let present_secrets = present_secrets.sorted_by_key(|secret| Reverse(secret.len()));
    let text = present_secrets.fold(text.to_owned(), |text, secret| text.replace(secret, MASK));
    let text = URL_PASSWORD.iter().fold(text, |text, pattern| {
        let mask_password = |captures: &Captures<'_>| format!("{}{MASK}@", &captures["start"]);
        pattern.replace_all(&text, mask_password).into_owned()
    });
    PASSWORD_OPTION.replace_all(&text, format!("${{start}}{MASK}")).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_masked_in_each_encoding() {
        Secret::new("k+9/zq==");
        let redacted = redact("k+9/zq== and ?key=k%2B9%2Fzq%3D%3D&page=1");
        assert_eq!(redacted, "[secret] and ?key=[secret]&page=1");
    }

    #[test]
    fn a_secret_that_contains_another_is_masked_whole() {
        Secret::new("zq7inner");
        Secret::new("a-zq7inner-outer");
        Secret::new("https://app:pw@host/?key=zq7");
        assert_eq!(redact("a-zq7inner-outer https://app:pw@host/?key=zq7"), "[secret] [secret]");
    }

    #[test]
    fn each_line_of_a_multiline_secret_is_masked() {
        Secret::new("header\nMIIEvQIBADANBg9\nkqhkiG9w0BAQEFA\n");
        assert_eq!(redact("header: kqhkiG9w0BAQEFA"), "header: [secret]");
    }

    #[test]
    fn the_password_of_a_mistyped_url_is_masked() {
        for (text, expected) in [
            ("postgres://app:a/b#c@host/db", "postgres://app:[secret]@host/db"),
            ("mysql:/app:abc@host/db", "mysql:/app:[secret]@host/db"),
            ("role \"app;password=abc\"", "role \"app;password=[secret]\""),
            ("http://host:80/users/a@b.example", "http://host:80/users/a@b.example"),
        ] {
            assert_eq!(redact(text), expected);
        }
    }

    #[test]
    fn a_missing_secret_names_its_variable() {
        let error = Secrets::Static(BTreeMap::new()).get("kma_key").unwrap_err();
        assert!(error.to_string().contains("CHUNKLINE_SECRET_KMA_KEY_FILE"), "{error}");
    }
}
