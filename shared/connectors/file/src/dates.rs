//! Parses dates and times in spreadsheet and regional formats.

use chrono::{Month, NaiveDate, NaiveTime};
use chrono_tz::Tz;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Type, Value};
use itertools::Itertools;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::cell_numbers;

/// The separators between date components, including the Korean, Chinese and Japanese suffixes.
const SEPARATORS: [char; 11] = ['-', '.', '/', ' ', ',', '년', '월', '일', '年', '月', '日'];

/// The order of day and month in a date that ends with its year.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(transform = chunkline_core::params::or_parameter)]
pub(crate) enum DateOrder {
    Dmy,
    Mdy,
}

/// The epoch of a spreadsheet's serial dates.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "i64")]
pub(crate) struct DateSystem {
    pub is_1904: bool,
}

impl TryFrom<i64> for DateSystem {
    type Error = &'static str;

    fn try_from(year: i64) -> Result<Self, Self::Error> {
        let system = Self { is_1904: year == 1904 };
        matches!(year, 1900 | 1904).then_some(system).ok_or("expected 1900 or 1904")
    }
}

/// The serial dates, from 1927 to 2173, that cannot be confused with a year or with a month such as `202603`.
const SERIAL_DATE_RANGE: std::ops::Range<f64> = 10_000.0..100_000.0;

pub(crate) struct DateParser {
    pub system: Option<DateSystem>,
    pub order: Option<DateOrder>,
    pub zone: Option<Tz>,
}

impl DateParser {
    pub fn parse(&self, text: &str, kind: Type) -> Result<Value> {
        Value::parse(text, kind)
            .or_else(|error| self.parse_lenient(text.trim(), kind)?.ok_or(error))
    }

    fn parse_lenient(&self, text: &str, kind: Type) -> Result<Option<Value>> {
        if kind == Type::Time {
            return Ok(Value::parse(&convert_to_24_hour(text), kind).ok());
        }
        if let Some(date_text) = self.parse_serial_date(text)? {
            return self.parse(&date_text, kind).map(Some);
        }
        let (date, time_text) = split_date_and_time(text);
        let Some(date) = self.parse_date(date)? else { return Ok(None) };
        let normalized_text = format!("{date} {}", convert_to_24_hour(time_text));
        let Ok(Value::Timestamp(local_time)) = Value::parse(&normalized_text, Type::Timestamp)
        else {
            return Ok(Value::parse(&normalized_text, kind).ok());
        };
        match (kind, self.zone) {
            (Type::Date, _) => Ok((local_time.time() == NaiveTime::MIN).then(|| date.into())),
            (Type::Instant, Some(zone)) => match local_time.and_local_timezone(zone).single() {
                Some(instant) => Ok(Some(instant.to_utc().into())),
                None => Err(Error::item(format!(
                    "clocks in {zone} skip or repeat {text:?}; add its offset, such as +01:00"
                ))),
            },
            (Type::Instant, None) => Err(Error::item(format!(
                "{text:?} has no zone; set one, such as `time_zone = \"Asia/Seoul\"`"
            ))),
            _ => Ok(Some(local_time.into())),
        }
    }

    /// Formats `text` as a date if it is a spreadsheet's serial date, such as `46106`.
    fn parse_serial_date(&self, text: &str) -> Result<Option<String>> {
        let days =
            text.replace(',', ".").parse().ok().filter(|days| SERIAL_DATE_RANGE.contains(days));
        let format_date =
            |is_1904| days.and_then(|days| cell_numbers::format_serial_date(days, is_1904));
        match (self.system, format_date(false).zip(format_date(true))) {
            (Some(system), _) => Ok(format_date(system.is_1904)),
            (None, None) => Ok(None),
            (None, Some((from_1900, from_1904))) => Err(Error::item(format!(
                "{text:?} may be a spreadsheet's serial date; set `date_system = 1900` if it is \
                 {from_1900}, or `date_system = 1904` if it is {from_1904}"
            ))),
        }
    }

    fn parse_date(&self, text: &str) -> Result<Option<NaiveDate>> {
        let parts = text.split(SEPARATORS).filter(|part| !part.is_empty()).take(4).collect_vec();
        let is_name = |part: &str| part.starts_with(char::is_alphabetic);
        Ok(match parts[..] {
            [digits] if digits.len() == 8 && digits.is_ascii() => {
                parse_date_parts(&digits[..4], &digits[4..6], &digits[6..])
            }
            [year, month, day] if year.len() == 4 && !is_name(year) => {
                parse_date_parts(year, month, day)
            }
            [day, month, year] if is_name(month) => parse_date_parts(year, month, day),
            [month, day, year] if is_name(month) => parse_date_parts(year, month, day),
            [first, second, year] => {
                match (
                    self.order,
                    parse_date_parts(year, second, first),
                    parse_date_parts(year, first, second),
                ) {
                    (Some(DateOrder::Dmy), date, _) | (Some(DateOrder::Mdy), _, date) => date,
                    (None, Some(dmy), Some(mdy)) if dmy != mdy => {
                        return Err(Error::item(format!(
                            "{text:?} is ambiguous; set `date_order = \"dmy\"` if it is {dmy}, or \
                             `date_order = \"mdy\"` if it is {mdy}"
                        )));
                    }
                    (None, dmy, mdy) => dmy.or(mdy),
                }
            }
            _ => None,
        })
    }
}

/// Returns `None` if the date is invalid. `year` must have four digits, since the century would otherwise be ambiguous.
fn parse_date_parts(year: &str, month: &str, day: &str) -> Option<NaiveDate> {
    let year = Some(year).filter(|year| year.len() == 4)?.parse().ok()?;
    let parse_month_name = || month.parse().ok().map(|month: Month| month.number_from_month());
    NaiveDate::from_ymd_opt(year, month.parse().ok().or_else(parse_month_name)?, day.parse().ok()?)
}

/// Splits `text` into (date, time of day). The time includes any time zone suffix, and defaults to midnight.
fn split_date_and_time(text: &str) -> (&str, &str) {
    let Some(colon_index) = text.find(':') else { return (text, "00:00") };
    let date = text[..colon_index].trim_end_matches(|character: char| character.is_ascii_digit());
    (date.trim_end_matches([' ', 'T']), &text[date.len()..])
}

/// Converts a 12-hour `time_text` such as `2:30 PM` to 24-hour format. Returns any other text unchanged.
fn convert_to_24_hour(time_text: &str) -> String {
    let parse_time = |format| NaiveTime::parse_from_str(time_text, format).ok();
    let time = ["%I:%M %p", "%I:%M:%S%.f %p"].into_iter().find_map(parse_time);
    time.map_or_else(|| time_text.to_owned(), |time| time.to_string())
}
