//! Value conversion, with the semantics of a database's assignment cast.

use std::io::Write;

use bigdecimal::{BigDecimal, FromPrimitive, RoundingMode, ToPrimitive};
use chrono::NaiveTime;

use super::{Type, Value};
use crate::error::{Error, Result};

impl Type {
    /// Whether [`Value::convert`] supports conversion from this type to `target`.
    pub fn converts_to(self, target: Self) -> bool {
        use Type::*;
        match (self, target) {
            (Text | Other | Any | Json, _) | (_, Text | Other | Any | Json) => true,
            (Integer | Float | Decimal, Integer | Float | Decimal) => true,
            (Bool, Integer) | (Integer, Bool) => true,
            (Date | Timestamp | Instant, Date | Timestamp | Instant) => true,
            (Timestamp | Instant, Time) => true,
            _ => self == target,
        }
    }
}

impl Value {
    /// Converts the value to the type `target`. Numbers round as in PostgreSQL, and zoneless times are treated as UTC.
    #[inline]
    pub fn convert(self, target: Type) -> Result<Self> {
        if self.is_null() || target == Type::Any || self.kind() == target {
            return Ok(self);
        }
        self.convert_to_other_type(target)
    }

    /// Like [`Self::convert`], but fails rather than round a fraction to an integer or truncate a timestamp to a date.
    pub fn convert_exactly(self, target: Type) -> Result<Self> {
        let is_lossy = match (&self, target) {
            (Self::Float(_) | Self::Decimal(_) | Self::Json(_), Type::Integer) => {
                matches!(self.clone().convert(Type::Decimal), Ok(Self::Decimal(number)) if !number.is_integer())
            }
            (Self::Timestamp(timestamp), Type::Date) => timestamp.time() != NaiveTime::MIN,
            (Self::Instant(timestamp), Type::Date) => timestamp.time() != NaiveTime::MIN,
            _ => false,
        };
        if is_lossy {
            return Err(Error::item(format!("{self} would be rounded to fit the type {target}")));
        }
        self.convert(target)
    }

    fn convert_to_other_type(self, target: Type) -> Result<Self> {
        let converted = match (&self, target) {
            (_, Type::Text) => Some(Self::Text(self.to_string())),
            (_, Type::Other) => Some(Self::Other(self.to_string())),
            (Self::Text(text), _) => return Self::parse(text, target),
            // A value that cannot be parsed here, such as an infinite date, is left for the database to validate.
            (Self::Other(text), _) => return Ok(Self::parse(text, target).unwrap_or(self)),
            (Self::Json(json), _) => return Self::from_json(json)?.convert_json_scalar(target),
            (_, Type::Json) => Some(Self::Json(self.to_json())),

            (Self::Bool(value), Type::Integer) => Some(Self::Integer((*value).into())),
            (Self::Integer(value @ (0 | 1)), Type::Bool) => Some(Self::Bool(*value == 1)),
            (Self::Integer(value), Type::Float) => Some(Self::Float(*value as f64)),
            (Self::Integer(value), Type::Decimal) => Some(BigDecimal::from(*value).into()),
            (Self::Float(value), Type::Integer) => {
                i64::from_f64(value.round_ties_even()).map(Self::Integer)
            }
            (Self::Float(value), Type::Decimal) if !value.is_finite() => {
                Some(Self::Other(self.to_string()))
            }
            (Self::Decimal(value), Type::Integer) => {
                value.with_scale_round(0, RoundingMode::HalfUp).to_i64().map(Self::Integer)
            }
            (Self::Float(_), Type::Decimal) | (Self::Decimal(_), Type::Float) => {
                return Self::parse(&self.to_string(), target);
            }

            (Self::Date(date), Type::Timestamp | Type::Instant) => {
                return Self::Timestamp(date.and_time(NaiveTime::MIN)).convert(target);
            }
            (Self::Instant(timestamp), Type::Timestamp | Type::Date | Type::Time) => {
                return Self::Timestamp(timestamp.naive_utc()).convert(target);
            }
            (Self::Timestamp(timestamp), Type::Instant) => Some(timestamp.and_utc().into()),
            (Self::Timestamp(timestamp), Type::Date) => Some(timestamp.date().into()),
            (Self::Timestamp(timestamp), Type::Time) => Some(timestamp.time().into()),
            _ => None,
        };
        converted.ok_or_else(|| self.build_conversion_error(target))
    }

    fn convert_json_scalar(self, target: Type) -> Result<Self> {
        match self {
            Self::Json(_) => Err(self.build_conversion_error(target)),
            scalar => scalar.convert(target),
        }
    }

    fn build_conversion_error(&self, target: Type) -> Error {
        Error::item(format!("the {} {} does not fit {target}", self.kind(), self.excerpt()))
    }

    /// Converts a JSON scalar to the corresponding `Value`, keeping all digits of a number. An array or an object
    /// becomes `Value::Json`.
    pub fn from_json(json: &str) -> Result<Self> {
        let json = json.trim();
        match json.as_bytes().first() {
            Some(b'n') => Ok(Self::Null),
            Some(b't' | b'f') => Self::parse(json, Type::Bool),
            Some(b'"') => serde_json::from_str(json).map(Self::Text).map_err(Error::item),
            Some(b'[' | b'{') => Ok(Self::Json(json.to_owned())),
            _ => json.parse().map(Self::Integer).or_else(|_| Self::parse(json, Type::Decimal)),
        }
    }

    pub fn to_json(&self) -> String {
        let mut json = Vec::new();
        self.write_json(&mut json);
        String::from_utf8(json).expect("JSON is UTF-8")
    }

    /// Appends the value to `out` as single-line JSON. Numbers keep every digit; times are ISO 8601.
    pub fn write_json(&self, out: &mut Vec<u8>) {
        let write_result = match self {
            Self::Text(text) | Self::Other(text) => {
                serde_json::to_writer(out, text).map_err(Into::into)
            }
            // Valid JSON has line breaks only between its tokens.
            Self::Json(json) => out.write_all(json.replace(['\r', '\n'], " ").as_bytes()),
            Self::Float(value) if value.is_finite() => write!(out, "{self}"),
            Self::Null | Self::Bool(_) | Self::Integer(_) | Self::Decimal(_) => {
                write!(out, "{self}")
            }
            Self::Bytes(bytes) => write!(out, r#""\\x{}""#, hex::encode(bytes)),
            Self::Timestamp(_) => write!(out, r#""{}""#, self.to_string().replacen(' ', "T", 1)),
            Self::Instant(timestamp) => write!(out, r#""{}""#, timestamp.to_rfc3339()),
            Self::Float(_) | Self::Date(_) | Self::Time(_) | Self::Uuid(_) => {
                write!(out, r#""{self}""#)
            }
        };
        write_result.expect("writing to memory cannot fail");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn convert(text: &str, from: Type, to: Type) -> Result<String> {
        Ok(Value::parse(text, from)?.convert(to)?.to_string())
    }

    #[test]
    fn conversion_matches_postgresql_assignment_casts() {
        for (text, from, to, expected) in [
            ("2.5", Type::Decimal, Type::Integer, "3"),
            ("-2.5", Type::Decimal, Type::Integer, "-3"),
            ("2.5", Type::Float, Type::Integer, "2"),
            ("0.1", Type::Float, Type::Decimal, "0.1"),
            ("01234", Type::Text, Type::Text, "01234"),
            ("2026-03-25 08:00+09", Type::Instant, Type::Date, "2026-03-24"),
            ("infinity", Type::Other, Type::Date, "infinity"),
            ("12345678901234567890.12", Type::Json, Type::Decimal, "12345678901234567890.12"),
        ] {
            assert_eq!(convert(text, from, to).unwrap(), expected);
        }
    }

    #[test]
    fn a_lossy_conversion_is_rejected() {
        for (text, from, to) in [
            ("1e19", Type::Float, Type::Integer),
            ("NaN", Type::Float, Type::Integer),
            ("1e19", Type::Decimal, Type::Integer),
            ("1e400", Type::Decimal, Type::Float),
            ("2", Type::Integer, Type::Bool),
            ("20260325", Type::Integer, Type::Date),
            ("[1]", Type::Json, Type::Integer),
        ] {
            assert!(convert(text, from, to).is_err(), "{text} was converted to {to}");
        }
    }
}
