//! Formatting and parsing of values, in PostgreSQL's text formats.

use std::fmt::{self, NumBuffer};

use bigdecimal::{BigDecimal, ToPrimitive};
use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime, NaiveTime, Timelike};

use super::{Type, Value};
use crate::error::{Error, Result};

impl fmt::Display for Value {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => out.write_str("null"),
            Self::Bool(value) => write!(out, "{value}"),
            Self::Integer(value) => out.write_str(value.format_into(&mut NumBuffer::new())),
            Self::Float(value) => write_float(*value, out),
            Self::Decimal(value) => write_decimal(value, out),
            Self::Text(text) | Self::Json(text) | Self::Other(text) => out.write_str(text),
            Self::Bytes(bytes) => write!(out, "\\x{}", hex::encode(bytes)),
            Self::Date(date) => write_date(*date, None, "", out),
            Self::Time(time) => write_time(*time, out),
            Self::Timestamp(timestamp) => {
                write_date(timestamp.date(), Some(timestamp.time()), "", out)
            }
            Self::Instant(timestamp) => {
                write_date(timestamp.date_naive(), Some(timestamp.time()), "+00", out)
            }
            Self::Uuid(id) => write!(out, "{id}"),
        }
    }
}

fn write_float(value: f64, out: &mut fmt::Formatter<'_>) -> fmt::Result {
    if value.is_infinite() {
        return out.write_str(if value < 0.0 { "-Infinity" } else { "Infinity" });
    }
    if value == 0.0 || value.is_nan() || (1e-4..1e15).contains(&value.abs()) {
        return write!(out, "{value}");
    }
    let scientific_text = format!("{value:e}");
    let (digits, exponent) = scientific_text.split_once('e').ok_or(fmt::Error)?;
    write!(out, "{digits}e{:+03}", exponent.parse::<i32>().map_err(|_| fmt::Error)?)
}

/// Writes `number`, zero-padded to at least `width` digits. `write!` takes several times as long to pad a number.
fn write_zero_padded(number: u64, width: usize, out: &mut fmt::Formatter<'_>) -> fmt::Result {
    let mut buffer = NumBuffer::new();
    let digits = number.format_into(&mut buffer);
    (digits.len()..width).try_for_each(|_| out.write_str("0"))?;
    out.write_str(digits)
}

/// Formats `decimal` without trailing fractional zeros, so equal numbers give the same text regardless of scale.
pub fn format_without_scale(decimal: &BigDecimal) -> String {
    let mut text = fmt::from_fn(|out| write_decimal(decimal, out)).to_string();
    if text.contains('.') {
        text.truncate(text.trim_end_matches('0').trim_end_matches('.').len());
    }
    text
}

fn write_decimal(value: &BigDecimal, out: &mut fmt::Formatter<'_>) -> fmt::Result {
    let (unscaled, scale) = value.as_bigint_and_scale();
    let (Some(unscaled), 0..=18) = (unscaled.to_i64(), scale) else {
        return value.write_plain_string(out);
    };
    let (magnitude, divisor) = (unscaled.unsigned_abs(), 10u64.pow(scale as u32));
    out.write_str(if unscaled < 0 { "-" } else { "" })?;
    write_zero_padded(magnitude / divisor, 1, out)?;
    if scale == 0 {
        return Ok(());
    }
    out.write_str(".")?;
    write_zero_padded(magnitude % divisor, scale as usize, out)
}

/// Writes three numbers joined by `separator`: the first zero-padded to `first_width` digits, the others to two.
fn write_three_components(
    [first, rest @ ..]: [u32; 3],
    first_width: usize,
    separator: &str,
    out: &mut fmt::Formatter<'_>,
) -> fmt::Result {
    write_zero_padded(first.into(), first_width, out)?;
    rest.into_iter().try_for_each(|part| {
        out.write_str(separator).and_then(|()| write_zero_padded(part.into(), 2, out))
    })
}

fn write_date(
    date: NaiveDate,
    time: Option<NaiveTime>,
    zone: &str,
    out: &mut fmt::Formatter<'_>,
) -> fmt::Result {
    let (is_common_era, year) = date.year_ce();
    write_three_components([year, date.month(), date.day()], 4, "-", out)?;
    if let Some(time) = time {
        out.write_str(" ")?;
        write_time(time, out)?;
        out.write_str(zone)?;
    }
    if is_common_era { Ok(()) } else { out.write_str(" BC") }
}

fn write_time(time: NaiveTime, out: &mut fmt::Formatter<'_>) -> fmt::Result {
    write_three_components([time.hour(), time.minute(), time.second()], 2, ":", out)?;
    let (mut fraction, mut digit_count) = (time.nanosecond(), 9);
    if fraction == 0 {
        return Ok(());
    }
    while fraction.is_multiple_of(10) {
        (fraction, digit_count) = (fraction / 10, digit_count - 1);
    }
    out.write_str(".")?;
    write_zero_padded(fraction.into(), digit_count, out)
}

impl Value {
    /// Parses `text` as a value of type `kind`. Only unambiguous formats are accepted: dates are year first.
    pub fn parse(text: &str, kind: Type) -> Result<Self> {
        let trimmed = text.trim();
        let (value, expected) = match kind {
            Type::Text | Type::Any => return Ok(text.into()),
            Type::Other => return Ok(Self::Other(text.to_owned())),
            Type::Bytes => (parse_bytes(text).map(Self::Bytes), "bytes, such as \\x00ff"),
            Type::Bool => (parse_bool(trimmed).map(Self::Bool), "true or false"),
            Type::Integer => (trimmed.parse().ok().map(Self::Integer), "a 64-bit integer"),
            Type::Float => (parse_float(trimmed).map(Self::Float), "a number"),
            Type::Decimal => (parse_decimal(trimmed).map(Self::Decimal), "a number"),
            Type::Date => (parse_date(trimmed).map(Self::Date), "a date, such as 2026-03-25"),
            Type::Time => (parse_time(trimmed).map(Self::Time), "a time, such as 14:30:00"),
            Type::Timestamp => (
                parse_timestamp(trimmed).map(Self::Timestamp),
                "a timestamp with no zone, such as 2026-03-25 14:30:00",
            ),
            Type::Instant => (
                parse_instant(trimmed),
                "a timestamp with its zone, such as 2026-03-25 14:30:00+09:00",
            ),
            Type::Uuid => (trimmed.parse().ok().map(Self::Uuid), "a UUID"),
            Type::Json => {
                let is_valid = serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok();
                (is_valid.then(|| Self::Json(text.to_owned())), "JSON")
            }
        };
        value.ok_or_else(|| Error::item(format!("{} is not {expected}", format_excerpt(text))))
    }

    pub fn excerpt(&self) -> String {
        format_excerpt(&self.to_string())
    }
}

/// Quotes the first 60 characters of `text`, for a message. Secrets are redacted first, since a truncated or escaped
/// secret would no longer match.
fn format_excerpt(text: &str) -> String {
    let text = crate::secret::redact(text);
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}

fn parse_bytes(text: &str) -> Option<Vec<u8>> {
    text.strip_prefix("\\x").map_or_else(|| Some(text.into()), |digits| hex::decode(digits).ok())
}

fn parse_bool(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "on" | "1" => Some(true),
        "false" | "f" | "no" | "n" | "off" | "0" => Some(false),
        _ => None,
    }
}

fn parse_float(text: &str) -> Option<f64> {
    let value: f64 = text.parse().ok()?;
    let digits = text.split(['e', 'E']).next()?;
    let is_nonzero = || digits.contains(|digit| ('1'..='9').contains(&digit));
    let is_out_of_range = (value.is_infinite() || value == 0.0) && is_nonzero();
    (!is_out_of_range).then_some(value)
}

/// PostgreSQL's limits. They also prevent `1e999999999` from being expanded to its digits.
pub const MAX_INTEGER_DIGITS: i64 = 131_072;
pub const MAX_FRACTION_DIGITS: i64 = 16_383;

/// Fast path with no allocation, for the common case of at most 18 digits and an optional decimal point.
fn parse_short_decimal(text: &str) -> Option<BigDecimal> {
    let digits = Some(text.trim_prefix('-')).filter(|digits| digits.len() <= 18)?;
    let (mut unscaled, mut scale) = (0i64, None);
    for (index, byte) in digits.bytes().enumerate() {
        match byte {
            b'0'..=b'9' => unscaled = unscaled * 10 + i64::from(byte - b'0'),
            b'.' if index > 0 && scale.is_none() => scale = Some(digits.len() - index - 1),
            _ => return None,
        }
    }
    let unscaled = if digits.len() < text.len() { -unscaled } else { unscaled };
    (!digits.is_empty()).then(|| BigDecimal::new(unscaled.into(), scale.unwrap_or(0) as i64))
}

fn parse_decimal(text: &str) -> Option<BigDecimal> {
    if let Some(number) = parse_short_decimal(text) {
        return Some(number);
    }
    // `BigDecimal`'s parser would also accept `1_0` and `1.-5`.
    let digits = text.trim_prefix(['+', '-']).split(['e', 'E']).next()?;
    let has_only_digits_and_points =
        digits.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    if !has_only_digits_and_points || digits.len() as i64 > MAX_INTEGER_DIGITS {
        return None;
    }
    let number: BigDecimal = text.parse().ok()?;
    match number.fractional_digit_count() {
        0..=MAX_FRACTION_DIGITS => Some(number),
        scale if (digits.len() as i64 - MAX_INTEGER_DIGITS..0).contains(&scale) => {
            Some(number.with_scale(0))
        }
        _ => None,
    }
}

fn parse_date(text: &str) -> Option<NaiveDate> {
    // The year must have four digits; a shorter one could be mistaken for the day.
    let (year, rest) = text.split_at_checked(4).filter(|_| !text.starts_with('-'))?;
    let rest = rest.strip_prefix('-')?;
    let (month, day) = rest.split_at(rest.bytes().position(|byte| byte == b'-')?);
    NaiveDate::from_ymd_opt(year.parse().ok()?, month.parse().ok()?, day[1..].parse().ok()?)
}

fn parse_time(text: &str) -> Option<NaiveTime> {
    // Database time types cannot represent a leap second.
    text.parse().ok().filter(|time: &NaiveTime| time.nanosecond() < 1_000_000_000)
}

fn parse_timestamp(text: &str) -> Option<NaiveDateTime> {
    let (date, time) = text.split_once([' ', 'T']).unwrap_or((text, "00:00"));
    Some(parse_date(date)?.and_time(parse_time(time)?))
}

fn parse_instant(text: &str) -> Option<Value> {
    let colon_offset = text.find(':')?;
    let (local_text, zone) =
        text.split_at(colon_offset + text[colon_offset..].find(['+', '-', 'Z', 'z', 'U'])?);
    let zone = if zone == "UTC" { "Z" } else { zone };
    let offset = *DateTime::parse_from_str(&format!("0 {zone}"), "%s %#z").ok()?.offset();
    let instant = parse_timestamp(local_text.trim_end())?.and_local_timezone(offset).single()?;
    Some(instant.to_utc().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parsed_text_is_formatted_canonically() {
        for (kind, input, formatted) in [
            (Type::Decimal, " 0.00 ", "0.00"),
            (Type::Decimal, "-007.50", "-7.50"),
            (Type::Decimal, "999999999999999999", "999999999999999999"),
            (Type::Decimal, "9999999999999999999", "9999999999999999999"),
            (Type::Date, "2026-3-5", "2026-03-05"),
            (Type::Decimal, "-1.5e3", "-1500"),
            (
                Type::Decimal,
                "123456789012345678901234567890.10",
                "123456789012345678901234567890.10",
            ),
            (Type::Decimal, "-0.05", "-0.05"),
            (Type::Decimal, "0", "0"),
            (Type::Decimal, "-9.223372036854775808", "-9.223372036854775808"),
            (Type::Decimal, "0.0000000000000000001", "0.0000000000000000001"),
            (Type::Date, "0033-01-02", "0033-01-02"),
            (Type::Time, "00:00:00.00001", "00:00:00.00001"),
            (Type::Float, "1e21", "1e+21"),
            (Type::Float, "0.00001", "1e-05"),
            (Type::Float, "-inf", "-Infinity"),
            (Type::Bool, "Yes", "true"),
            (Type::Bytes, "\\x00FF", "\\x00ff"),
            (Type::Time, "09:05", "09:05:00"),
            (Type::Timestamp, "2026-03-25T14:30:00.250", "2026-03-25 14:30:00.25"),
            (Type::Timestamp, "2026-03-25", "2026-03-25 00:00:00"),
            (Type::Instant, "2026-03-25 08:30:00+09", "2026-03-24 23:30:00+00"),
            (Type::Instant, "2026-03-25T08:30-03:30", "2026-03-25 12:00:00+00"),
            (Type::Instant, "2026-03-25T08:30:00Z", "2026-03-25 08:30:00+00"),
        ] {
            assert_eq!(Value::parse(input, kind).unwrap().to_string(), formatted);
        }
    }

    #[test]
    fn ambiguous_or_invalid_text_is_rejected() {
        for (kind, input) in [
            (Type::Date, "03/04/2026"),
            (Type::Date, "03-04-26"),
            (Type::Date, "2026-02-30"),
            (Type::Instant, "2026-03-25 14:30:00"),
            (Type::Timestamp, "2026-03-25 14:30:00+09"),
            (Type::Integer, "1.5"),
            (Type::Integer, "9223372036854775808"),
            (Type::Decimal, "1,234"),
            (Type::Decimal, "1.2.3"),
            (Type::Decimal, "-"),
            (Type::Decimal, "1_0"),
            (Type::Decimal, "1.-5"),
            (Type::Decimal, "1e999999999"),
            (Type::Float, "1e999"),
            (Type::Json, "{"),
        ] {
            assert!(Value::parse(input, kind).is_err(), "{input} was parsed as {kind}");
        }
    }
}
