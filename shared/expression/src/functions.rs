//! The strict operators and functions: those that return null if any argument is null.

use bigdecimal::{BigDecimal, RoundingMode, Signed};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Type, Value};

use crate::argument::*;
use crate::calendar::{self, DatePart, Part, TimePart, Unit};
use crate::date_format::{DateParser, Format};
use crate::interval::Interval;
use crate::like::{self, Like};
use crate::node::{EvaluateFn, Node, owned};
use crate::regexp::{Flags, Regexp};
use crate::zone::Zone;
use crate::{decimal, float, json, text};

pub struct Function {
    pub names: &'static [&'static str],
    pub parameter_types: &'static [Type],
    pub return_type: Type,
    pub prepare: fn(&[Node]) -> Result<Body>,
}

/// Evaluates a function from a row and its operand nodes, which produce values of the declared parameter types.
pub type Body = Box<dyn EvaluateFn>;

fn box_body(run: impl EvaluateFn) -> Body {
    Box::new(run)
}

macro_rules! functions {
    ($($($name:literal)|+ ($($argument:ident: $kind:ty),+) -> $return_type:ident = $body:expr;)*) => {
        &[$(Function {
            names: &[$($name),+],
            parameter_types: &[$(<$kind>::KIND),+],
            return_type: Type::$return_type,
            prepare: |operands| {
                let mut nodes = operands.iter();
                $(let $argument = <$kind>::prepare(nodes.next().expect("checked by `compute_overload_cost`"))?;)+
                Ok(box_body(move |operands, row| {
                    let mut operands = operands.iter();
                    $(let $argument = (&$argument, operands.next().expect("checked by `compute_overload_cost`").evaluate(row)?);)+
                    if $($argument.1.is_null())||+ {
                        return owned(Value::Null);
                    }
                    $(let $argument = $argument.0.read(&$argument.1)?;)+
                    owned($body)
                }))
            },
        }),*]
    };
}

pub static FUNCTIONS: &[Function] = functions! {
    "+"(a: Integer) -> Integer = a;
    "-"(a: Integer) -> Integer = check_overflow(a.checked_neg())?;
    "+"(a: Integer, b: Integer) -> Integer = check_overflow(a.checked_add(b))?;
    "-"(a: Integer, b: Integer) -> Integer = check_overflow(a.checked_sub(b))?;
    "*"(a: Integer, b: Integer) -> Integer = check_overflow(a.checked_mul(b))?;
    "/"(a: Integer, b: Integer) -> Integer = check_overflow(a.checked_div(decimal::check_divisor(b)?))?;
    "%" | "mod"(a: Integer, b: Integer) -> Integer = a.wrapping_rem(decimal::check_divisor(b)?);
    "abs"(a: Integer) -> Integer = check_overflow(a.checked_abs())?;

    "+"(a: Decimal) -> Decimal = a.clone();
    "-"(a: Decimal) -> Decimal = -a;
    "+"(a: Decimal, b: Decimal) -> Decimal = decimal::apply_aligned(a, b, |a, b| a + b)?;
    "-"(a: Decimal, b: Decimal) -> Decimal = decimal::apply_aligned(a, b, |a, b| a - b)?;
    "*"(a: Decimal, b: Decimal) -> Decimal = decimal::multiply(a, b)?;
    "/"(a: Decimal, b: Decimal) -> Decimal = decimal::divide(a, b)?;
    "%" | "mod"(a: Decimal, b: Decimal) -> Decimal = decimal::remainder(a, b)?;
    "abs"(a: Decimal) -> Decimal = a.abs();
    "sign"(a: Decimal) -> Decimal = BigDecimal::from(a.as_bigint_and_scale().0.signum());
    "round"(a: Decimal) -> Decimal = decimal::round(a, 0);
    "round"(a: Decimal, scale: Integer) -> Decimal = decimal::round(a, scale);
    "trunc"(a: Decimal) -> Decimal = decimal::rescale(a, 0, RoundingMode::Down);
    "trunc"(a: Decimal, scale: Integer) -> Decimal =
        decimal::rescale(a, scale, RoundingMode::Down);
    "floor"(a: Decimal) -> Decimal = decimal::rescale(a, 0, RoundingMode::Floor);
    "ceil" | "ceiling"(a: Decimal) -> Decimal = decimal::rescale(a, 0, RoundingMode::Ceiling);
    "sqrt"(a: Decimal) -> Decimal = decimal::sqrt(a)?;
    "power" | "pow"(a: Decimal, b: Decimal) -> Decimal = decimal::power(a, b)?;

    "+"(a: Float) -> Float = a;
    "-"(a: Float) -> Float = -a;
    "+"(a: Float, b: Float) -> Float = float::add(a, b)?;
    "-"(a: Float, b: Float) -> Float = float::add(a, -b)?;
    "*"(a: Float, b: Float) -> Float = float::multiply(a, b)?;
    "/"(a: Float, b: Float) -> Float = float::divide(a, b)?;
    "abs"(a: Float) -> Float = a.abs();
    "sign"(a: Float) -> Float = f64::from(i8::from(a > 0.0) - i8::from(a < 0.0));
    "round"(a: Float) -> Float = a.round_ties_even();
    "trunc"(a: Float) -> Float = a.trunc();
    "floor"(a: Float) -> Float = a.floor();
    "ceil" | "ceiling"(a: Float) -> Float = a.ceil();
    "sqrt"(a: Float) -> Float = float::sqrt(a)?;
    "power" | "pow"(a: Float, b: Float) -> Float = float::power(a, b)?;

    "upper"(s: Text) -> Text = text::upper(s);
    "lower"(s: Text) -> Text = text::lower(s);
    "length" | "char_length"(s: Text) -> Integer = text::length(s);
    "length"(bytes: Bytes) -> Integer = bytes.len() as i64;
    "trim" | "btrim"(s: Text) -> Text = s.trim_matches(' ');
    "trim" | "btrim"(s: Text, set: Text) -> Text = s.trim_matches(|c| set.contains(c));
    "ltrim"(s: Text) -> Text = s.trim_start_matches(' ');
    "ltrim"(s: Text, set: Text) -> Text = s.trim_start_matches(|c| set.contains(c));
    "rtrim"(s: Text) -> Text = s.trim_end_matches(' ');
    "rtrim"(s: Text, set: Text) -> Text = s.trim_end_matches(|c| set.contains(c));
    "substring" | "substr"(s: Text, from: Integer) -> Text = text::substring_from(s, from);
    "substring" | "substr"(s: Text, from: Integer, count: Integer) -> Text =
        text::substring(s, from, count)?;
    "left"(s: Text, count: Integer) -> Text = text::left(s, count);
    "right"(s: Text, count: Integer) -> Text = text::right(s, count);
    "lpad"(s: Text, width: Integer) -> Text = text::pad_start(s, width, " ")?;
    "lpad"(s: Text, width: Integer, fill: Text) -> Text = text::pad_start(s, width, fill)?;
    "rpad"(s: Text, width: Integer) -> Text = text::pad_end(s, width, " ")?;
    "rpad"(s: Text, width: Integer, fill: Text) -> Text = text::pad_end(s, width, fill)?;
    "replace"(s: Text, from: Text, to: Text) -> Text = text::replace(s, from, to)?;
    "strpos"(s: Text, part: Text) -> Integer = text::position(s, part);
    "position"(part: Text, s: Text) -> Integer = text::position(s, part);
    "split_part"(s: Text, separator: Text, n: Integer) -> Text = text::split_part(s, separator, n)?;
    "starts_with"(s: Text, start: Text) -> Bool = s.starts_with(start);

    "LIKE"(s: Text, pattern: Parsed<Like>) -> Bool = pattern.matches(s);
    "ESCAPE"(pattern: Text, escape: Text) -> Text = like::normalize_escape(pattern, escape)?;
    "~"(s: Text, pattern: Parsed<Regexp>) -> Bool = pattern.is_match(s, false);
    "~*"(s: Text, pattern: Parsed<Regexp>) -> Bool = pattern.is_match(s, true);
    "regexp_replace"(s: Text, pattern: Parsed<Regexp>, with: Text) -> Text =
        pattern.replace(s, with, Flags::default())?;
    "regexp_replace"(s: Text, pattern: Parsed<Regexp>, with: Text, flags: Parsed<Flags>) -> Text =
        pattern.replace(s, with, *flags)?;

    "+"(date: Date, days: Integer) -> Date = calendar::add_days(date, days)?;
    "+"(days: Integer, date: Date) -> Date = calendar::add_days(date, days)?;
    "-"(date: Date, days: Integer) -> Date = calendar::add_days(date, days.saturating_neg())?;
    "-"(a: Date, b: Date) -> Integer = (a - b).num_days();
    "+"(date: Date, time: Time) -> Timestamp = date.and_time(time);
    "+ INTERVAL"(date: Date, interval: Parsed<Interval>) -> Timestamp = interval.add_to_timestamp(date.into())?;
    "+ INTERVAL"(timestamp: Timestamp, interval: Parsed<Interval>) -> Timestamp = interval.add_to_timestamp(timestamp)?;
    "+ INTERVAL"(timestamp: Instant, interval: Parsed<Interval>) -> Instant = interval.add_to_instant(timestamp)?;
    "- INTERVAL"(date: Date, interval: Parsed<Interval>) -> Timestamp =
        interval.negate().add_to_timestamp(date.into())?;
    "- INTERVAL"(timestamp: Timestamp, interval: Parsed<Interval>) -> Timestamp = interval.negate().add_to_timestamp(timestamp)?;
    "- INTERVAL"(timestamp: Instant, interval: Parsed<Interval>) -> Instant = interval.negate().add_to_instant(timestamp)?;
    "AT TIME ZONE"(timestamp: Timestamp, zone: Parsed<Zone>) -> Instant = zone.to_utc(timestamp).and_utc();
    "AT TIME ZONE"(timestamp: Instant, zone: Parsed<Zone>) -> Timestamp = zone.to_local(timestamp.utc);
    "extract"(part: Parsed<DatePart>, date: Date) -> Decimal = part.extract(date);
    "extract"(part: Parsed<TimePart>, time: Time) -> Decimal = part.extract(time);
    "extract"(part: Parsed<Part>, timestamp: Timestamp) -> Decimal = part.extract(timestamp);
    "extract"(part: Parsed<Part>, timestamp: Instant) -> Decimal = part.extract_from_instant(timestamp);
    "date_part"(part: Parsed<Part>, date: Date) -> Float = convert_to_float(part.extract(date.into()))?;
    "date_part"(part: Parsed<TimePart>, time: Time) -> Float = convert_to_float(part.extract(time))?;
    "date_part"(part: Parsed<Part>, timestamp: Timestamp) -> Float = convert_to_float(part.extract(timestamp))?;
    "date_part"(part: Parsed<Part>, timestamp: Instant) -> Float =
        convert_to_float(part.extract_from_instant(timestamp))?;
    "date_trunc"(unit: Parsed<Unit>, timestamp: Timestamp) -> Timestamp = unit.truncate(timestamp)?;
    "date_trunc"(unit: Parsed<Unit>, timestamp: Instant) -> Instant = unit.truncate_instant(timestamp)?;
    "to_char"(timestamp: Timestamp, format: Parsed<Format>) -> Text = format.format_timestamp(timestamp);
    "to_char"(timestamp: Instant, format: Parsed<Format>) -> Text = format.format_timestamp(timestamp.to_local());
    "to_date"(s: Text, format: Parsed<DateParser>) -> Date = format.parse_date(s)?;
    "to_timestamp"(seconds: Float) -> Instant = calendar::convert_unix_time(seconds)?;
    "make_date"(year: Integer, month: Integer, day: Integer) -> Date =
        calendar::make_date(year, month, day)?;

    "->"(object: Json, key: Text) -> Json = json::to_json_value(json::get_member(object, key)?);
    "->"(array: Json, index: Integer) -> Json = json::to_json_value(json::get_element(array, index)?);
    "->>"(object: Json, key: Text) -> Text = json::to_text_value(json::get_member(object, key)?)?;
    "->>"(array: Json, index: Integer) -> Text = json::to_text_value(json::get_element(array, index)?)?;
};

fn check_overflow(result: Option<i64>) -> Result<i64> {
    result.ok_or_else(|| Error::item("the result does not fit a 64-bit integer; cast to numeric"))
}

fn convert_to_float(number: BigDecimal) -> Result<Value> {
    Value::Decimal(number).convert(Type::Float)
}
