//! Detects a credential by its position in a request: in a custom header, or under a name that contains a credential
//! keyword such as `token`. Any value in such a position is a credential, unless it matches a known non-credential
//! format.

use std::sync::LazyLock;

use regex::Regex;

use super::MIN_MASKED_LENGTH;
use super::detection::{is_flag_or_blank, is_non_credential_qualifier, normalize_name};

/// Credential words that also match at the end of a longer word, as in `wskey` and `phpsessid`.
const SUFFIX_KEYWORDS: &str = "key token secret password passwd passwort passphrase passcode pwd auth authorization \
    signature credential credentials appid appcode authcode accesscode session sessionid sessid cookie";

/// Credential words that match only a whole word, because `bypass` and `shipping` are ordinary names.
const WHOLE_WORD_KEYWORDS: &str =
    "pass pw psw pin otp sig hmac cred creds jwt bearer sid sess authentication secrets cookies";

/// The word `code` denotes a credential only as a name's first word or after one of these. `country_code` is not one.
const CODE_QUALIFIERS: &str =
    "access activation api app client invite license security verification";

/// A name whose last word is one of these describes a credential and does not hold one, as in `token_type`.
const ATTRIBUTE_WORDS: &str = "algorithm budget column columns count date duration endpoint expiry field fields file \
    format header length limit method mode name path prefix scheme size timeout ttl type uri url version";

/// The normalized names of request headers that hold no credential, other than those that
/// [`NON_CREDENTIAL_HEADER_SUFFIXES`] covers.
const NON_CREDENTIAL_HEADERS: &str = "accept useragent prefer cachecontrol pragma connection expect from origin range te \
    ifmatch ifnonematch ifmodifiedsince ifunmodifiedsince contentdisposition idempotencykey soapaction \
    xrequestedwith xrequestid xcorrelationid xhttpmethodoverride xamztarget xgoogfieldmask xtitle";

/// A header whose name ends in one of these words, with an optional `id`, holds no credential.
const NON_CREDENTIAL_HEADER_SUFFIXES: &str = "beta charset country currency encoding environment format host language locale \
    model organization project referer region tenant timezone type version workspace";

/// A media type, a date or timestamp, a version, a language tag, a time zone, a boolean, or a URL without a path.
static NON_KEY_VALUE: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?x) ^(?:
        (?:application|audio|image|multipart|text|video)/[\w.+*-]+ (?:[;,].*)?
        | \d{4}-\d\d-\d\d (?:[T\ ][\d:.]+(?:Z|[+-][\d:]+)? | -preview)?
        | v\d{1,3} | v?\d{1,4}(?:\.\d{1,4}){1,3}
        | [a-z]{2,3}[-_](?:[A-Z]{2}|[a-z]{2}|Han[st]|419)
        | (?:Africa|America|Asia|Atlantic|Australia|Europe|Pacific)/[A-Za-z_/]+
        | (?i:true|false|null|none)
        | https?://[\w.:-]+/?
        )$";
    Regex::new(pattern).expect("valid")
});

static SMALL_NUMBER: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^-?\d{1,5}$").expect("valid"));

/// Non-credential values of `key`, `token` and `code`: a column name, a ticker symbol or an issue key.
static IDENTIFIER_VALUE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(?:[a-z]+_(?:id|name|at|date|number)|[A-Z]{4,5}|[A-Z]{2,8}-\d{1,6})$")
        .expect("valid")
});

/// Returns the lowercase words of `name`, in any naming convention: `X-API-Key`, `apiKey`, `APIKey` or `api_key2`.
fn split_words(name: &str) -> Vec<String> {
    static WORD: LazyLock<Regex> =
        LazyLock::new(|| Regex::new("[A-Z]*[a-z]+|[A-Z]+").expect("valid"));
    let words = WORD.find_iter(name).flat_map(|word_match| {
        let text = word_match.as_str();
        // In `APIKey`, the last uppercase letter starts the second word.
        let boundary = text.find(char::is_lowercase).map_or(0, |index| index.saturating_sub(1));
        [&text[..boundary], &text[boundary..]]
    });
    words.filter(|word| !word.is_empty()).map(str::to_lowercase).collect()
}

fn is_listed(word: &str, list: &str) -> bool {
    list.split_whitespace().any(|list_entry| list_entry == word)
}

/// Whether a word of `name` is a credential keyword, and no other word of `name` gives it a non-credential meaning.
fn has_credential_keyword(name: &str) -> bool {
    let words = split_words(name);
    if words.last().is_some_and(|last_word| is_listed(last_word, ATTRIBUTE_WORDS)) {
        return false;
    }
    words.iter().enumerate().any(|(index, word)| {
        let previous_word = index.checked_sub(1).map(|index| words[index].as_str());
        match word.as_str() {
            "code" => {
                previous_word.is_none_or(|previous_word| is_listed(previous_word, CODE_QUALIFIERS))
            }
            "id" => previous_word == Some("app"),
            _ if is_listed(word, WHOLE_WORD_KEYWORDS) => true,
            _ => SUFFIX_KEYWORDS
                .split_whitespace()
                .filter_map(|keyword| word.strip_suffix(keyword))
                .any(|prefix| {
                    let qualifier =
                        if prefix.is_empty() { previous_word.unwrap_or_default() } else { prefix };
                    !is_non_credential_qualifier(qualifier)
                }),
        }
    })
}

fn may_be_key(value: &str) -> bool {
    value.len() >= MIN_MASKED_LENGTH && !NON_KEY_VALUE.is_match(value)
}

/// Whether `value` is shorter than `MIN_MASKED_LENGTH` but still a credential, judged by the last word of `name`. `key
/// = "id"`, `code = "EUR"` and `token = "ETH"` are not credentials.
fn is_short_credential(name: &str, value: &str) -> bool {
    let words = split_words(name);
    value.len() < MIN_MASKED_LENGTH
        && !is_flag_or_blank(value)
        && has_credential_keyword(name)
        && words.last().is_some_and(|last_word| match last_word.as_str() {
            "key" | "token" if value.bytes().all(|byte| byte.is_ascii_uppercase()) => false,
            "key" => value.contains(|c: char| c.is_ascii_digit()),
            "code" => words.len() > 1,
            _ => has_credential_keyword(last_word),
        })
}

/// Whether `value` is a credential, given the `name` of its query parameter, body field, setting or job parameter.
pub fn is_named_credential(name: &str, value: &str) -> bool {
    let value = value.trim();
    let is_ambiguous_name =
        split_words(name).last().is_some_and(|last_word| is_listed(last_word, "key token code"));
    is_short_credential(name, value)
        || (has_credential_keyword(name)
            && may_be_key(value)
            && !(is_ambiguous_name && IDENTIFIER_VALUE.is_match(value)))
}

/// Whether `value`, the whole literal value of the request header `name`, is a credential.
pub fn is_header_credential(name: &str, value: &str) -> bool {
    let value = value.trim();
    let words = split_words(name);
    let last_word = words.iter().rfind(|word| *word != "id");
    let is_non_credential_header = is_listed(&normalize_name(name), NON_CREDENTIAL_HEADERS)
        || last_word.is_some_and(|word| is_listed(word, NON_CREDENTIAL_HEADER_SUFFIXES));
    is_short_credential(name, value)
        || (may_be_key(value)
            && (has_credential_keyword(name)
                || !(is_non_credential_header || SMALL_NUMBER.is_match(value))))
}
