//! SQL text functions. Positions are 1-based, and positions and lengths are in characters, not bytes.

use chunkline_core::error::{Error, Result};
use itertools::Itertools;

/// The size limit of a text result: far above any realistic field, and far below a consumer's memory.
const MAX_TEXT_BYTES: usize = 16 << 20;

fn check_size(byte_count: usize) -> Result<()> {
    if byte_count > MAX_TEXT_BYTES {
        return Err(Error::item(format!("the text would be over {} MiB", MAX_TEXT_BYTES >> 20)));
    }
    Ok(())
}

/// Appends `suffix` to `text`, or fails if the result would exceed `MAX_TEXT_BYTES`. Used for results that can be
/// larger than their inputs.
pub fn append_checked(text: &mut String, suffix: &str) -> Result<()> {
    check_size(text.len() + suffix.len())?;
    text.push_str(suffix);
    Ok(())
}

/// Maps each character to exactly one character, so `ß` is unchanged.
pub fn upper(text: &str) -> String {
    if text.is_ascii() {
        return text.to_ascii_uppercase();
    }
    map_chars(text, |character| character.to_uppercase().exactly_one().unwrap_or(character))
}

pub fn lower(text: &str) -> String {
    if text.is_ascii() {
        return text.to_ascii_lowercase();
    }
    map_chars(text, |character| character.to_lowercase().next().unwrap_or(character))
}

fn map_chars(text: &str, map: impl Fn(char) -> char) -> String {
    let mut mapped = String::with_capacity(text.len());
    mapped.extend(text.chars().map(map));
    mapped
}

pub fn length(text: &str) -> i64 {
    text.chars().count() as i64
}

/// Splits `text` after `count` characters. `count` is clamped to the length of `text`.
fn split_at_char(text: &str, count: i64) -> (&str, &str) {
    let offset = text.char_indices().nth(count.max(0) as usize);
    text.split_at(offset.map_or(text.len(), |(offset, _)| offset))
}

/// Returns the first `count` characters or, if `count` is negative, all but the last `-count`.
pub fn left(text: &str, count: i64) -> &str {
    split_at_char(text, if count < 0 { length(text) + count } else { count }).0
}

pub fn right(text: &str, count: i64) -> &str {
    split_at_char(text, if count < 0 { count.saturating_neg() } else { length(text) - count }).1
}

pub fn substring_from(text: &str, from: i64) -> &str {
    split_at_char(text, from.saturating_sub(1)).1
}

pub fn substring(text: &str, from: i64, count: i64) -> Result<&str> {
    if count < 0 {
        return Err(Error::item("the length of a substring cannot be negative"));
    }
    Ok(substring_from(split_at_char(text, from.saturating_add(count).saturating_sub(1)).0, from))
}

pub fn pad_start(text: &str, width: i64, fill: &str) -> Result<String> {
    Ok(build_padding(text, width, fill)? + split_at_char(text, width).0)
}

pub fn pad_end(text: &str, width: i64, fill: &str) -> Result<String> {
    Ok([split_at_char(text, width).0, &build_padding(text, width, fill)?].concat())
}

fn build_padding(text: &str, width: i64, fill: &str) -> Result<String> {
    let padding_length = width.max(0) - length(text);
    if padding_length <= 0 || fill.is_empty() {
        return Ok(String::new());
    }
    let (repeat_count, rest) =
        ((padding_length / length(fill)) as usize, left(fill, padding_length % length(fill)));
    check_size(repeat_count.saturating_mul(fill.len()).saturating_add(rest.len() + text.len()))?;
    Ok(fill.repeat(repeat_count) + rest)
}

pub fn replace(text: &str, from: &str, to: &str) -> Result<String> {
    if from.is_empty() {
        return Ok(text.to_owned());
    }
    if to.len() > from.len() {
        check_size(text.len() + text.matches(from).count() * (to.len() - from.len()))?;
    }
    Ok(text.replace(from, to))
}

/// Returns the 1-based position of `part` in `text`, or 0 if it is not found.
pub fn position(text: &str, part: &str) -> i64 {
    text.find(part).map_or(0, |offset| length(&text[..offset]) + 1)
}

/// Splits `text` at `separator` and returns the part at the 1-based `number`. A negative `number` counts from the end.
pub fn split_part<'a>(text: &'a str, separator: &str, number: i64) -> Result<&'a str> {
    let Some(skip_count) = (number.unsigned_abs() as usize).checked_sub(1) else {
        return Err(Error::item("`split_part` counts from 1, or from -1 at the end"));
    };
    let mut parts = text.split(separator);
    let part = if separator.is_empty() {
        (skip_count == 0).then_some(text)
    } else if number > 0 {
        parts.nth(skip_count)
    } else {
        // `rsplit` would give different parts if matches overlap, as the separator `aa` does in `aaa`.
        parts.clone().count().checked_sub(skip_count + 1).and_then(|index| parts.nth(index))
    };
    Ok(part.unwrap_or_default())
}
