//! Parses a field's text into a value of its column's type.

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Type, Value};

use crate::dates::DateParser;
use crate::header::FileDialect;
use crate::numbers::NumberFormat;
use crate::record::{FieldKind, is_blank};
use crate::{cell_numbers, csv};

pub(crate) struct ValueParser {
    pub file_dialect: FileDialect,
    pub number_format: NumberFormat,
    pub date_parser: DateParser,
    pub null_values: Vec<String>,
}

/// Whether `text` is a common marker for a missing value.
pub(crate) fn is_common_null_marker(text: &str) -> bool {
    let markers = ["\\N", "null", "none", "NA", "N/A", "#N/A", "NaN", "-", "?"];
    markers.iter().any(|marker| marker.eq_ignore_ascii_case(text))
}

impl ValueParser {
    #[inline]
    pub fn parse_field(&self, text: &str, field_kind: FieldKind, kind: Type) -> Result<Value> {
        match (field_kind, kind) {
            _ if !self.null_values.is_empty() && self.is_null_value(text, field_kind, kind) => {
                Ok(Value::Null)
            }
            (FieldKind::Bare, _) => self.parse_text(text, kind),
            (FieldKind::Error, _) => Err(Error::item(text)),
            (FieldKind::Quoted, Type::Text)
                if text.is_empty() && !self.file_dialect.is_always_quoted =>
            {
                Ok(text.into())
            }
            (FieldKind::Quoted, _) if self.file_dialect.is_exported => {
                self.parse_text(csv::unescape_formula(text), kind)
            }
            (FieldKind::String, Type::Text) => Ok(text.into()),
            (FieldKind::String, Type::Json) => Ok(Value::Json(Value::from(text).to_json())),
            (FieldKind::Double, Type::Float) => Value::parse(text, kind),
            (FieldKind::Double, _) => {
                self.parse_number(&cell_numbers::round_to_display_precision(text)?, kind)
            }
            (FieldKind::Number, _) => self.parse_number(text, kind),
            (FieldKind::Duration, _) if kind.is_number() => self.parse_field(
                &cell_numbers::convert_duration_to_days(text)?.to_string(),
                FieldKind::Double,
                kind,
            ),
            (FieldKind::Code, _) if kind.is_number() => {
                Value::parse(&text.replace(['-', ' '], ""), kind)
            }
            _ => self.parse_text(text, kind),
        }
    }

    /// Whether the field is one of `null_values`. In a text column, a quoted field is literal text, unless
    /// `is_always_quoted` is set.
    fn is_null_value(&self, text: &str, field_kind: FieldKind, kind: Type) -> bool {
        let text = match kind {
            Type::Text
                if field_kind == FieldKind::Quoted && !self.file_dialect.is_always_quoted =>
            {
                return false;
            }
            Type::Text if self.file_dialect.has_space_after_delimiter => text.trim_prefix(' '),
            Type::Text => text,
            _ => text.trim(),
        };
        self.null_values.iter().any(|marker| marker == text)
    }

    /// Parses a special PostgreSQL value that `kind` cannot represent. Returns `None` unless the file is an export,
    /// because in other files `NaN` means a missing number.
    #[cold]
    pub fn parse_special_value(&self, text: &str, kind: Type) -> Option<Value> {
        let text = csv::unescape_formula(text);
        let is_special_value = matches!(
            (kind, text),
            (Type::Decimal, "NaN" | "Infinity" | "-Infinity")
                | (Type::Date | Type::Timestamp | Type::Instant, "infinity" | "-infinity")
                | (Type::Time, "24:00:00")
        );
        (is_special_value && self.file_dialect.is_exported).then(|| Value::Other(text.to_owned()))
    }

    /// Parses untyped `text` with the file's number and date formats.
    #[inline]
    fn parse_text(&self, text: &str, kind: Type) -> Result<Value> {
        match kind {
            _ if text.is_empty() => Ok(Value::Null),
            Type::Text | Type::Any if self.file_dialect.has_space_after_delimiter => {
                strip_delimiter_space(text)
            }
            Type::Text | Type::Any => Ok(text.into()),
            _ if is_blank(text) => Ok(Value::Null),
            _ if kind.is_number() => self.number_format.parse(text, kind),
            Type::Date | Type::Time | Type::Timestamp | Type::Instant => {
                self.date_parser.parse(text, kind)
            }
            _ => Value::parse(text, kind),
        }
    }

    /// Parses `number_text`, in which `.` is the decimal mark regardless of the file's number format.
    fn parse_number(&self, number_text: &str, kind: Type) -> Result<Value> {
        if !kind.is_number() {
            return self.parse_text(number_text, kind);
        }
        Value::parse(number_text, kind)
            .or_else(|_| Value::parse(number_text, Type::Decimal)?.convert_exactly(kind))
    }
}

/// Returns `text` without the space that follows the delimiter, or null if `text` is only that space. Fails if a quote
/// follows the space.
fn strip_delimiter_space(text: &str) -> Result<Value> {
    match text.strip_prefix(' ') {
        Some("") => Ok(Value::Null),
        Some(rest) if rest.starts_with('"') => {
            Err(Error::item("a space comes before the opening quote; remove it"))
        }
        rest => Ok(rest.unwrap_or(text).into()),
    }
}
