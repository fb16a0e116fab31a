//! Detects a credential by its name or its format.

use std::sync::LazyLock;

use regex::Regex;

use super::{MIN_MASKED_LENGTH, URL_PASSWORD};

/// A name that ends in one of these always holds a credential. Names are compared in lower case, without punctuation.
const CREDENTIAL_SUFFIXES: &str = "authorization cookie password passwd passphrase pwd secret apikey accesskey \
    accountkey appkey authkey consumerkey licensekey masterkey privatekey secretkey servicekey subscriptionkey \
    apitoken accesstoken authtoken privatetoken refreshtoken";

/// A name that ends in one of these may hold a credential, a column name or an identifier, so its value is checked too.
const AMBIGUOUS_SUFFIXES: &str = "key token auth appid pass sig signature credential credentials";

/// A `key` or `token` that follows one of these is not a credential.
const NON_CREDENTIAL_QUALIFIERS: &str = "cache continuation cursor delta eos foreign idempotency max next object \
    page pagination partition primary public resume routing row run shard skip sort start stop sync";

/// The minimum length of a credential whose name ends in one of `AMBIGUOUS_SUFFIXES`. A shorter value is a word or a
/// symbol, as in `token = "USDC"`.
const MIN_LENGTH_FOR_AMBIGUOUS_NAME: usize = 8;

/// The minimum length of a random sequence that counts as a credential regardless of its name. A shorter sequence may
/// be a model name or a version.
pub(super) const MIN_RANDOM_CREDENTIAL_LENGTH: usize = 16;

/// The key formats of OpenAI, Anthropic, Stripe, Google, GitHub and Slack, a JWT, a PEM private key, and the
/// URL paths that authenticate to Slack, Discord and Telegram.
static KNOWN_FORMAT: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?x-u)
        \b(?: sk[-_](?:live|test|proj|ant)[-_][\w-]{12} | sk-[[:alnum:]]{20} | AIza[\w-]{35}
            | gh[pousr]_\w{36} | xox[abp]-\d[\w-]{10} | eyJ[\w-]{8,}\.eyJ )
        | /(?: services/T[A-Z0-9]+/B[A-Z0-9]+/\w | webhooks/\d+/[\w-]{20} | bot\d+:[\w-] )
        | \bdiscord(?:app)?\.com/api/(?:v\d+/)?webhooks/\d+/[\w-]
        | -----BEGIN[\ A-Z]+PRIVATE\ KEY";
    Regex::new(pattern).expect("valid")
});

/// A password in a libpq or ODBC connection string, or in a statement such as `CREATE USER`. Each alternative captures
/// the password. `password=…` matches only if spaces or semicolons alone separate it from another option. This holds in
/// a connection string, but not in valid SQL.
static SQL_PASSWORD: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?xi)
        \w\ ?=\ ?[^\s,;=]+[\ ;]+(?:password|pwd)\ ?=\ ?(?:'')?([^\s;'"]+)
        | \b(?:password|pwd)\ ?=\ ?(?:'')?([^\s,;'"]+)(?:'')?[\ ;]+\w+\ ?=
        | \b(?:password\s+ | identified\s+(?:with\s+\S+\s+)?by\s+ | set\s+password\s+for\s+\S+\s*=\s*)
            (?: e?'([^\s,'|)\]}][^'\n]*)' | \$\w*\$([^$]+)\$ )
        | \buser\s+\S+\s+identified\s+by\s+"([^"\n]+)""#;
    Regex::new(pattern).expect("valid")
});

static URL_QUERY: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"://[^\s?'"]*\?(?<query>[^\s'"\\]+)"#).expect("valid"));

static AUTHORIZATION_VALUE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?-u:\b)Bearer (?<value>[[:alnum:]+/=_.-]+)").expect("valid"));

static ASSIGNMENT: LazyLock<Regex> = LazyLock::new(|| {
    let pattern =
        r#"(?<name>[[:word:]-]+)["']? *[=:] *["']?(?:Basic |Token )?(?<value>[[:alnum:]+/=_-]+)"#;
    Regex::new(pattern).expect("valid")
});

/// Matches a password placeholder in documentation or a format string, or a port number that ends the URL.
static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| {
    let pattern =
        r#"^(?:\$\{.*\}|\$[A-Z_]+|<.*>|\{.*\}|%[sIL]|PASSWORD|[^\p{L}\p{N}]*|\d+['"?].*)$"#;
    Regex::new(pattern).expect("valid")
});

/// Whether `value` is a credential, given that it is the value of the setting, header or parameter `name`.
pub fn is_credential(name: &str, value: &str) -> bool {
    if is_flag_or_blank(value) {
        return false;
    }
    let name = normalize_name(name);
    if CREDENTIAL_SUFFIXES.split_whitespace().any(|suffix| name.ends_with(suffix)) {
        return true;
    }
    AMBIGUOUS_SUFFIXES.split_whitespace().any(|suffix| {
        name.strip_suffix(suffix).is_some_and(|qualifier| !is_non_credential_qualifier(qualifier))
            && (is_random(value)
                || (suffix == "token" && value.len() >= MIN_LENGTH_FOR_AMBIGUOUS_NAME))
    })
}

/// Whether `value` enables or disables something, or is a short placeholder such as `-`.
pub(super) fn is_flag_or_blank(value: &str) -> bool {
    ["true", "false", "null", "none", "yes", "no", "on", "off", "y", "n", "0", "1"]
        .contains(&value.to_lowercase().as_str())
        || (value.len() < MIN_MASKED_LENGTH && !value.contains(char::is_alphanumeric))
}

/// Returns `name` in lower case, without punctuation.
pub(super) fn normalize_name(name: &str) -> String {
    name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "")
}

/// Whether the normalized `name` denotes a key or token that is not a credential, such as `pagetoken`.
pub(super) fn is_non_credential_key_name(name: &str) -> bool {
    name.strip_suffix("key").or(name.strip_suffix("token")).is_some_and(is_non_credential_qualifier)
}

pub(super) fn is_non_credential_qualifier(qualifier: &str) -> bool {
    NON_CREDENTIAL_QUALIFIERS.split_whitespace().any(|word| qualifier.ends_with(word))
}

/// Whether the environment variable `name` holds a credential, as opposed to a setting such as a region.
pub fn is_credential_variable(name: &str, value: &str) -> bool {
    // In a variable name, `key` never refers to a key column, so `_key` is treated as `_apikey`.
    (value.len() >= MIN_MASKED_LENGTH
        && is_credential(&name.to_lowercase().replace("_key", "_apikey"), value))
        || find_embedded_credential(value).is_some()
        || has_random_sequence(value, MIN_RANDOM_CREDENTIAL_LENGTH)
}

/// Whether `value` looks randomly generated, unlike a word or a column name.
pub fn is_random(value: &str) -> bool {
    has_random_sequence(value, MIN_LENGTH_FOR_AMBIGUOUS_NAME)
}

fn has_random_sequence(value: &str, min_length: usize) -> bool {
    let sequences = value.split(|c: char| !c.is_ascii_alphanumeric());
    sequences.filter(|sequence| sequence.len() >= min_length).any(|sequence| {
        let has_class = |class: fn(&u8) -> bool| sequence.as_bytes().iter().any(class);
        let has_uppercase_run =
            sequence.as_bytes().windows(4).any(|window| window.iter().all(u8::is_ascii_uppercase));
        (has_class(u8::is_ascii_digit) && has_class(u8::is_ascii_alphabetic))
            || (has_uppercase_run && has_class(u8::is_ascii_lowercase))
    })
}

/// Returns the byte offset and a description of a credential in `text`, detected without the name of its setting.
pub fn find_embedded_credential(text: &str) -> Option<(usize, &'static str)> {
    let is_literal = |value: &str| !PLACEHOLDER.is_match(value);
    let find_match =
        |pattern: &Regex, is_match: &dyn Fn(&regex::Captures<'_>) -> bool, description| {
            let captures = pattern.captures_iter(text).find(is_match)?;
            Some((captures.get_match().start(), description))
        };
    let has_credential_option = |captures: &regex::Captures<'_>| {
        url::form_urlencoded::parse(captures["query"].as_bytes())
            .any(|(name, value)| is_literal(&value) && is_credential(&name, &value))
    };
    let has_literal_group = |captures: &regex::Captures<'_>| {
        captures.iter().skip(1).flatten().any(|value| is_literal(value.as_str()))
    };
    URL_PASSWORD
        .iter()
        .find_map(|pattern| {
            find_match(
                pattern,
                &|captures| is_literal(&captures["password"]),
                "a URL with a password",
            )
        })
        .or_else(|| {
            find_match(&URL_QUERY, &has_credential_option, "a URL with a key or a password")
        })
        .or_else(|| find_match(&SQL_PASSWORD, &has_literal_group, "a password"))
        .or_else(|| {
            find_match(
                &AUTHORIZATION_VALUE,
                &|captures| is_random(&captures["value"]),
                "a bearer token",
            )
        })
        .or_else(|| find_match(&KNOWN_FORMAT, &|_| true, "a key"))
}

/// Whether free text, such as a comment, assigns a generated value to a credential's name.
pub fn has_credential_assignment(text: &str) -> bool {
    ASSIGNMENT.captures_iter(text).any(|captures| {
        is_random(&captures["value"]) && is_credential(&captures["name"], &captures["value"])
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variable_is_a_credential_by_its_name_or_its_value() {
        for (name, value, expected) in [
            ("OWN_KEY", "opensesame", true),
            ("PGPASSWORD", "opensesame", true),
            ("DSN", "postgres://app:opensesame@host/db", true),
            ("OPENAI", "9f8e7d6c5b4a39281706f5e4", true),
            ("AWS_REGION", "eu-central-1", false),
            ("MODEL", "small-4-5-20250929", false),
            ("STAGE", "production", false),
        ] {
            assert_eq!(is_credential_variable(name, value), expected, "{name}");
        }
    }
}
