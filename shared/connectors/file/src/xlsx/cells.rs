//! Formats a cell's value as text. A workbook stores every number and date as a floating-point number.

use std::borrow::Cow;

use calamine::{DataRef, Style};

use super::number_format::is_number_format;
use crate::cell_numbers::{EXACT_INTEGER_LIMIT, format_serial_date};
use crate::record::{FieldKind, is_blank};
use crate::xlsx_formats::{BLANK_TEXT_FORMAT, NULL_ROW_FORMAT};

/// The properties of a cell's style that affect parsing.
pub(super) struct CellStyle {
    padding: Padding,
    is_number: bool,
    pub is_bold: bool,
}

impl CellStyle {
    pub fn new(style: &Style) -> Self {
        let is_bold = style.font.as_ref().is_some_and(|font| font.is_bold());
        Self { padding: Padding::from_style(style), is_number: is_number_format(style), is_bold }
    }
}

/// The zero padding that a number format adds. Formats that remove digits are ignored.
enum Padding {
    Plain,
    /// At least this many digits after the point, as in `#,##0.00`.
    Decimals(usize),
    /// Digits in a pattern such as `00000` or `000-0000`.
    Code(String),
    /// No padding. An export uses this number format to record the `FieldKind` of a blank cell.
    Blank(FieldKind),
}

impl Padding {
    fn from_style(style: &Style) -> Self {
        let format = style.number_format.as_ref().map_or("", |format| &format.format_code[..]);
        match format {
            BLANK_TEXT_FORMAT => return Self::Blank(FieldKind::String),
            NULL_ROW_FORMAT => return Self::Blank(FieldKind::Null),
            _ => {}
        }
        let format = format.split(';').next().unwrap_or_default();
        let pattern = format.replace(['\\', '"'], "");
        if pattern.starts_with("00") && pattern.bytes().all(|byte| b"0- ".contains(&byte)) {
            return Self::Code(pattern);
        }
        match format.split_once("0.") {
            Some((_, rest)) if !rest.contains(['%', '+', ',']) => {
                Self::Decimals(rest.bytes().take_while(|&byte| byte == b'0').count())
            }
            _ => Self::Plain,
        }
    }

    fn format_number(&self, number: f64) -> (String, FieldKind) {
        let mut text = number.to_string();
        match self {
            Self::Code(pattern)
                if number.fract() == 0.0 && (0.0..EXACT_INTEGER_LIMIT).contains(&number) =>
            {
                let mut code = Vec::new();
                for symbol in pattern.chars().rev() {
                    code.push(if symbol == '0' { text.pop().unwrap_or('0') } else { symbol });
                }
                text.extend(code.iter().rev());
                return (text, FieldKind::Code);
            }
            &Self::Decimals(decimal_count) if decimal_count > 0 && number.is_finite() => {
                let fraction_length =
                    text.split_once('.').map_or(0, |(_, fraction)| fraction.len());
                text.extend((fraction_length == 0).then_some('.'));
                text.extend((fraction_length..decimal_count).map(|_| '0'));
            }
            _ => {}
        }
        (text, FieldKind::Double)
    }
}

pub(super) fn format_cell<'a>(
    value: &'a DataRef<'a>,
    style: Option<&CellStyle>,
    is_1904: bool,
) -> (Cow<'a, str>, FieldKind) {
    let padding = style.map(|style| &style.padding);
    let get_text_kind = |text| match padding {
        Some(&Padding::Blank(field_kind)) if is_blank(text) => field_kind,
        _ => FieldKind::Bare,
    };
    let (text, field_kind) = match value {
        DataRef::Empty => return ("".into(), get_text_kind("")),
        DataRef::SharedString(text) => return ((*text).into(), get_text_kind(text)),
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => {
            return (text.into(), get_text_kind(text));
        }
        DataRef::Bool(boolean) => (boolean.to_string(), FieldKind::Bare),
        DataRef::Int(number) => (number.to_string(), FieldKind::Number),
        DataRef::Float(number) => padding.unwrap_or(&Padding::Plain).format_number(*number),
        DataRef::DateTime(datetime)
            if !datetime.is_duration() && style.is_some_and(|style| style.is_number) =>
        {
            padding.unwrap_or(&Padding::Plain).format_number(datetime.as_f64())
        }
        DataRef::DateTime(datetime)
            if datetime.is_duration() || (0.0..1.0).contains(&datetime.as_f64()) =>
        {
            (format_duration(datetime.as_f64()), FieldKind::Duration)
        }
        DataRef::DateTime(datetime) => match format_serial_date(datetime.as_f64(), is_1904) {
            Some(date_text) => (date_text, FieldKind::Bare),
            None => (
                format!("{} is formatted as a date, but is none", datetime.as_f64()),
                FieldKind::Error,
            ),
        },
        DataRef::Error(error) => (format!("the cell holds the error {error}"), FieldKind::Error),
    };
    (text.into(), field_kind)
}

/// Formats `days` as a time of day, or as a duration such as `26:30:00`.
fn format_duration(days: f64) -> String {
    let (sign, millis) = (if days < 0.0 { "-" } else { "" }, (days.abs() * 864e5).round() as u64);
    let seconds = millis / 1000;
    let (hours, minutes) = (seconds / 3600, seconds / 60 % 60);
    let text = format!("{sign}{hours:02}:{minutes:02}:{:02}.{:03}", seconds % 60, millis % 1000);
    text.trim_end_matches('0').trim_end_matches('.').to_owned()
}
