//! Conversions of a spreadsheet's binary numbers, which represent amounts, dates and durations.

use std::borrow::Cow;

use calamine::{ExcelDateTime, ExcelDateTimeType};
use chrono::NaiveTime;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::Value;

/// At and above this magnitude, an `f64` cannot represent every integer.
pub(crate) const EXACT_INTEGER_LIMIT: f64 = (1u64 << 53) as f64;
/// A number with up to this many decimal places is treated as a monetary amount and is not rounded, even beyond 15
/// significant digits.
const MAX_MONEY_DECIMALS: usize = 4;
/// The serial date of 1 January 10000 in the 1900 date system.
const SERIAL_DATE_LIMIT: f64 = 2_958_466.0;

/// Converts a duration such as `26:30:00` to days, the unit in which its cell stores it.
pub(crate) fn convert_duration_to_days(text: &str) -> Result<f64> {
    let mut parts = text.trim_prefix('-').split(':').map(str::parse::<f64>);
    let seconds = parts.try_fold(0.0, |total, part| part.map(|part| total * 60.0 + part));
    let days = seconds.map_err(Error::item)? / 86_400.0;
    Ok(if text.starts_with('-') { -days } else { days })
}

/// Formats the serial date `days` as a timestamp, or as a date if the time is midnight. Returns `None` if `days` is not
/// a valid serial date.
pub(crate) fn format_serial_date(days: f64, is_1904: bool) -> Option<String> {
    // Excel's serial date 60 is 29 February 1900, which does not exist.
    if !(1.0..SERIAL_DATE_LIMIT).contains(&days) || !is_1904 && days.trunc() == 60.0 {
        return None;
    }
    let timestamp = ExcelDateTime::new(days, ExcelDateTimeType::DateTime, is_1904).as_datetime()?;
    let value: Value =
        if timestamp.time() == NaiveTime::MIN { timestamp.date().into() } else { timestamp.into() };
    Some(value.to_string())
}

/// Rounds a number cell's `text` to the 15 significant digits that Excel displays, to remove floating-point error.
pub(crate) fn round_to_display_precision(text: &str) -> Result<Cow<'_, str>> {
    let number: f64 = text.parse().map_err(Error::item)?;
    if number.abs() >= EXACT_INTEGER_LIMIT {
        return Err(Error::item(format!(
            "{number:e} is too long for a number cell, which has lost its last digits; store it \
             as text, or make the column a `float`"
        )));
    }
    if text.split_once('.').is_none_or(|(_, fraction)| fraction.len() <= MAX_MONEY_DECIMALS) {
        return Ok(text.into());
    }
    let rounded: f64 = format!("{number:.14e}").parse().map_err(Error::item)?;
    Ok(if rounded == number { text.into() } else { rounded.to_string().into() })
}
