//! Detects a randomly generated API key by its format, even if the setting's name does not indicate a credential.

use std::sync::LazyLock;

use itertools::Itertools;
use regex::Regex;

use super::detection::{MIN_RANDOM_CREDENTIAL_LENGTH, is_non_credential_key_name, normalize_name};

/// If a name ends in one of these, a value that is hex digits, a UUID or a ULID is an identifier and not a key.
const IDENTIFIER_SUFFIXES: &str =
    "id ids sha sha1 sha256 md5 hash checksum digest commit revision ref version etag";

/// If a name ends in one of these, a short random value identifies a product or a financial instrument.
const CATALOG_SUFFIXES: &str = "sku asin isin symbol ticker code";

/// Normalized names that end in `id`, like an identifier's name, but hold a session credential.
const SESSION_NAMES: [&str; 3] = ["sid", "sessid", "sessionid"];

/// A name that ends in one of these holds no key, whatever its value looks like.
const EXEMPT_SUFFIXES: &str = "model cursor contenttype accept useragent";

/// A value with more whitespace-separated words than this is treated as prose, which may quote a hash or a UUID.
const MAX_WORDS_PER_KEY: usize = 3;

/// A longer token is encoded data, such as an image.
const MAX_KEY_LENGTH: usize = 512;

/// Hex digits or a UUID, with an optional label as in `key-HEX` or `HEX-us1`, or a ULID.
static IDENTIFIER: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?x-u)
        ^(?:\w+[-_.])?
        (?<digits>[[:xdigit:]]{16,} | [[:xdigit:]]{8}(?:-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12} | [0-7][0-9A-Z]{25})
        (?:-\w{1,8})?$";
    Regex::new(pattern).expect("valid")
});

/// A word that is a URL, a path, a file's name, a data URL, an ISO 8601 duration, an address on a blockchain, or a
/// public object id of OpenAI or Stripe.
static NON_KEY_WORD: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?x)
        :// | ^[.~]{0,2}/[^+=]*$ | \.[a-z][a-z0-9]{1,6}$ | ^data: | ^P[\dYMWDTHS.]+$ | ^0x[[:xdigit:]]{40}$
        | ^(?:org|proj|asst|file|vs|acct|cus|price|prod)[-_][[:alnum:]]+$";
    Regex::new(pattern).expect("valid")
});

/// One word of a camel-case name, or one number.
static SEGMENT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("[A-Z]?[a-z]+|[A-Z]+|[0-9]+").expect("valid"));

/// The minimum length for `is_random_word`. A shorter value is indistinguishable from an abbreviation.
const MIN_SHORT_KEY_LENGTH: usize = 8;

/// Consonant sequences that words and technical names use as one unit.
static CONSONANT_CLUSTER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new("html|https?|json|xlsx?|xml|sql|csv|pdf|t?sch|ght|[cpst]h|[cs]z|ck|ng|s[pt]r?|qu")
        .expect("valid")
});

/// Whether `value` contains a generated key. `names` are the names of the header, query parameter, body field or job
/// parameters that supply it.
pub fn has_generated_key(names: &[&str], value: &str) -> bool {
    let names: Vec<_> = names.iter().map(|name| normalize_name(name)).collect();
    if names
        .iter()
        .any(|name| has_suffix(name, EXEMPT_SUFFIXES) || is_non_credential_key_name(name))
    {
        return false;
    }
    let is_identifier_name = |name: &String| {
        has_suffix(name, IDENTIFIER_SUFFIXES)
            && name != SESSION_NAMES[0]
            && !SESSION_NAMES[1..].iter().any(|suffix| name.ends_with(suffix))
    };
    let allows_identifiers = names.iter().any(is_identifier_name)
        || value.split_whitespace().count() > MAX_WORDS_PER_KEY;
    let is_catalog_name = names.iter().any(|name| has_suffix(name, CATALOG_SUFFIXES));
    if !allows_identifiers && !is_catalog_name && is_random_word(value.trim()) {
        return true;
    }
    let words = value.split_whitespace().filter(|word| !NON_KEY_WORD.is_match(word));
    let tokens = words
        .flat_map(|word| word.split(|c: char| !c.is_ascii_alphanumeric() && !"+/_-.".contains(c)));
    tokens.map(|token| token.trim_end_matches('.')).any(|token| match IDENTIFIER.captures(token) {
        Some(captures) => !allows_identifiers && captures["digits"].contains(char::is_alphabetic),
        // A relative path with a hash or a UUID as one of its segments is not a key.
        None if token.split('/').any(|part| IDENTIFIER.is_match(part)) => false,
        None => is_generated_token(token),
    })
}

/// Whether a segment of the URL path `path` is a generated key. `names` are as for [`has_generated_key`].
///
/// A UUID, a ULID and a SHA-1 hash are identifiers. So are other hex digits after a plural noun, as in `/pages/HEX`.
pub fn has_generated_path_segment(names: &[&str], path: &str) -> bool {
    const KEY_COLLECTIONS: &str = "hooks keys tokens secrets";
    const SHA1_LENGTH: usize = 40;
    let has_identifier_name =
        names.iter().any(|name| has_suffix(&normalize_name(name), IDENTIFIER_SUFFIXES));
    let segments = std::iter::once("").chain(path.split('/'));
    segments.tuple_windows().any(|(previous, segment)| {
        let is_collection = previous.ends_with('s') && !has_suffix(previous, KEY_COLLECTIONS);
        let mut tokens = segment.split(|c: char| !c.is_ascii_alphanumeric() && !"_-.".contains(c));
        tokens.any(|token| match IDENTIFIER.captures(token) {
            Some(captures) => {
                let digits = &captures["digits"];
                !(has_identifier_name || is_collection || digits.len() == SHA1_LENGTH)
                    && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
                    && digits.contains(char::is_alphabetic)
            }
            None => !NON_KEY_WORD.is_match(token) && is_generated_token(token),
        })
    })
}

fn has_suffix(name: &str, suffixes: &str) -> bool {
    suffixes.split(' ').any(|suffix| name.ends_with(suffix))
}

/// Whether `value` is a single random sequence. Unlike a token inside a longer value, it may be short or all letters.
fn is_random_word(value: &str) -> bool {
    if !(MIN_SHORT_KEY_LENGTH..=MAX_KEY_LENGTH).contains(&value.len())
        || !value.bytes().all(|byte| byte.is_ascii_alphanumeric())
        || NON_KEY_WORD.is_match(value)
    {
        return false;
    }
    let segments = SEGMENT.find_iter(value).map(|segment_match| segment_match.as_str());
    let random_segments: Vec<_> = segments.filter(|segment| !is_word_or_number(segment)).collect();
    let is_single_case = value.bytes().all(|byte| byte.is_ascii_lowercase())
        || value.bytes().all(|byte| byte.is_ascii_uppercase());
    (random_segments.len() >= 4 && random_segments.concat().len() * 5 >= value.len() * 3)
        || (is_single_case && is_unpronounceable(value))
}

/// Whether `letters` has at least `max(2, letters.len() / 6)` sequences that are rare in words: four consecutive
/// consonants, or two consonants of which the first is in `jqvxz` or the second is in `jqx`.
fn is_unpronounceable(letters: &str) -> bool {
    let lowercase = letters.to_ascii_lowercase();
    let collapsed_text = CONSONANT_CLUSTER.replace_all(&lowercase, "c");
    let are_consonants = |window: &&[u8]| window.iter().all(|letter| !b"aeiouy".contains(letter));
    let find_consonant_sequences =
        |length| collapsed_text.as_bytes().windows(length).filter(are_consonants);
    let rare_pairs = find_consonant_sequences(2)
        .filter(|pair| b"jqvxz".contains(&pair[0]) || b"jqx".contains(&pair[1]));
    rare_pairs.count() + find_consonant_sequences(4).count() >= (letters.len() / 6).max(2)
}

/// Whether `token` contains a long random alphanumeric sequence, or is random base64 that includes symbols such as `+`.
fn is_generated_token(token: &str) -> bool {
    let sequences: Vec<_> = token.split(|c: char| !c.is_ascii_alphanumeric()).collect();
    let is_split_by_symbols = token.len() >= 20
        && sequences.iter().any(|sequence| sequence.len() >= 10)
        && SEGMENT.find_iter(token).count() >= 2 * sequences.len() + 3;
    let is_long_and_random = |sequence: &&str| {
        sequence.len() >= MIN_RANDOM_CREDENTIAL_LENGTH && is_high_entropy(sequence)
    };
    token.len() <= MAX_KEY_LENGTH
        && (sequences.iter().any(is_long_and_random)
            || (is_split_by_symbols && is_high_entropy(token)))
}

/// Whether `text` has at least 5 random segments (neither words nor numbers) that total at least a third of its length.
/// Random text in a single letter case has longer segments, so it also qualifies with at least 24 characters, 5
/// segments and 3 random segments.
fn is_high_entropy(text: &str) -> bool {
    const MIN_SEGMENT_COUNT: usize = 5;
    let segments: Vec<_> =
        SEGMENT.find_iter(text).map(|segment_match| segment_match.as_str()).collect();
    let random_segments: Vec<_> =
        segments.iter().filter(|segment| !is_word_or_number(segment)).collect();
    let random_length: usize = random_segments.iter().map(|segment| segment.len()).sum();
    let is_single_case = !text.contains(char::is_uppercase) || !text.contains(char::is_lowercase);
    (random_segments.len() >= MIN_SEGMENT_COUNT && random_length * 3 >= text.len())
        || (is_single_case
            && text.len() >= 24
            && segments.len() >= MIN_SEGMENT_COUNT
            && random_segments.len() >= 3)
}

fn is_word_or_number(segment: &str) -> bool {
    if segment.starts_with(|c: char| c.is_ascii_digit()) {
        return segment.len() >= 4;
    }
    let vowel_count = segment.matches(|c| "aeiouyAEIOUY".contains(c)).count();
    segment.len() >= 3 && vowel_count * 4 >= segment.len()
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;

    use super::*;

    #[test]
    fn random_keys_in_the_common_alphabets_are_detected() {
        let (lowercase_letters, digits) = ("abcdefghijklmnopqrstuvwxyz", "0123456789");
        let base62 = format!("{lowercase_letters}{}{digits}", lowercase_letters.to_uppercase());
        let mut generator = StdRng::seed_from_u64(1);
        for (alphabet, length, min_detected) in [
            ("0123456789abcdef".to_owned(), 32, 1000),
            (format!("{lowercase_letters}{digits}"), 32, 970),
            (lowercase_letters.to_owned(), 12, 750),
            (lowercase_letters.to_uppercase(), 32, 930),
            (format!("{lowercase_letters}{digits}"), 12, 550),
            (base62.clone(), 12, 750),
            (base62.clone(), 20, 960),
            (base62.clone(), 32, 990),
            (format!("{base62}-_"), 43, 990),
            (format!("{base62}+/"), 40, 970),
        ] {
            let is_detected = |_: &usize| {
                let characters = alphabet.as_bytes().choose_iter(&mut generator).unwrap();
                let key: String = characters.take(length).map(|&byte| char::from(byte)).collect();
                has_generated_key(&["k"], &key)
            };
            let detected_count = (0..1000).filter(is_detected).count();
            assert!(detected_count >= min_detected, "{alphabet}, {length}: {detected_count}");
        }
    }
}
