//! [`Value`] and [`Type`]: the data model that preserves value types from source to sink.

use std::cmp::Ordering;
use std::fmt;

use bigdecimal::BigDecimal;
use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

#[derive(Debug, Clone, PartialEq, Default)]
pub enum Value {
    #[default]
    Null,
    Bool(bool),
    Integer(i64),
    Float(f64),
    /// An arbitrary-precision number that keeps its scale: 1.50 stays 1.50.
    Decimal(BigDecimal),
    Text(String),
    Bytes(Vec<u8>),
    Date(NaiveDate),
    Time(NaiveTime),
    /// A local date and time, with no time zone.
    Timestamp(NaiveDateTime),
    /// A timestamp with a time zone, stored in UTC.
    Instant(DateTime<Utc>),
    Uuid(Uuid),
    /// A JSON document, as it was written.
    Json(String),
    /// Any other value, in its database's text format: an array, an enum, an interval, an infinite date.
    Other(String),
}

/// The type of a column. Any column may also hold [`Value::Null`] and [`Value::Other`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(description = "The type of a field.", transform = with_alias, transform = crate::params::or_parameter)]
pub enum Type {
    #[serde(rename = "boolean", alias = "bool")]
    Bool,
    Integer,
    Float,
    Decimal,
    Text,
    Bytes,
    Date,
    Time,
    Timestamp,
    #[serde(rename = "timestamptz")]
    Instant,
    Uuid,
    Json,
    /// A database's own type, which passes through as [`Value::Other`].
    #[schemars(description = "A database's own type, in its text form.")]
    Other,
    /// Not known in advance: each value has its own type, as in an API response.
    Any,
}

impl Type {
    #[inline]
    pub fn is_number(self) -> bool {
        matches!(self, Self::Integer | Self::Float | Self::Decimal)
    }
}

/// Adds the alias `bool` to `schema`, because schemars omits serde's aliases.
fn with_alias(schema: &mut schemars::Schema) {
    if let Some(serde_json::Value::Array(names)) = schema.pointer_mut("/oneOf/0/enum") {
        names.push("bool".into());
    }
}

impl Value {
    #[inline]
    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    /// The value's type, which is [`Type::Any`] for null.
    #[inline]
    pub fn kind(&self) -> Type {
        match self {
            Self::Null => Type::Any,
            Self::Bool(_) => Type::Bool,
            Self::Integer(_) => Type::Integer,
            Self::Float(_) => Type::Float,
            Self::Decimal(_) => Type::Decimal,
            Self::Text(_) => Type::Text,
            Self::Bytes(_) => Type::Bytes,
            Self::Date(_) => Type::Date,
            Self::Time(_) => Type::Time,
            Self::Timestamp(_) => Type::Timestamp,
            Self::Instant(_) => Type::Instant,
            Self::Uuid(_) => Type::Uuid,
            Self::Json(_) => Type::Json,
            Self::Other(_) => Type::Other,
        }
    }

    /// Compares with `other`. Returns `None` if the types differ or have no ordering. As in PostgreSQL, NaN equals
    /// itself and is greater than every number.
    #[inline]
    pub fn order(&self, other: &Self) -> Option<Ordering> {
        Some(match (self, other) {
            (Self::Bool(a), Self::Bool(b)) => a.cmp(b),
            (Self::Integer(a), Self::Integer(b)) => a.cmp(b),
            (Self::Float(a), Self::Float(b)) => {
                a.partial_cmp(b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
            }
            (Self::Decimal(a), Self::Decimal(b)) => a.cmp(b),
            (Self::Text(a), Self::Text(b)) => a.cmp(b),
            (Self::Bytes(a), Self::Bytes(b)) => a.cmp(b),
            (Self::Date(a), Self::Date(b)) => a.cmp(b),
            (Self::Time(a), Self::Time(b)) => a.cmp(b),
            (Self::Timestamp(a), Self::Timestamp(b)) => a.cmp(b),
            (Self::Instant(a), Self::Instant(b)) => a.cmp(b),
            (Self::Uuid(a), Self::Uuid(b)) => a.cmp(b),
            _ => return None,
        })
    }

    /// An upper bound on the value's encoded size in bytes. A null or a boolean encodes to one byte, but counts as its
    /// size in memory: a wide row of them would otherwise exceed the memory limits by a factor of 40.
    #[inline]
    pub fn size(&self) -> usize {
        const MAX_FIXED_BYTES: usize = 23;
        match self {
            Self::Text(text) | Self::Json(text) | Self::Other(text) => text.len() + 8,
            Self::Bytes(bytes) => bytes.len() + 8,
            Self::Decimal(number) => {
                number.as_bigint_and_scale().0.bits() as usize / 8 + MAX_FIXED_BYTES
            }
            Self::Null | Self::Bool(_) => size_of::<Self>(),
            Self::Integer(_) | Self::Float(_) => 9,
            _ => MAX_FIXED_BYTES,
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(out)
    }
}

macro_rules! value_from {
    ($($variant:ident($from:ty)),*) => {$(
        impl From<$from> for Value {
            #[inline]
            fn from(value: $from) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

value_from! {
    Bool(bool), Integer(i64), Float(f64), Decimal(BigDecimal), Text(String), Text(&str), Bytes(Vec<u8>),
    Date(NaiveDate), Time(NaiveTime), Timestamp(NaiveDateTime), Instant(DateTime<Utc>), Uuid(Uuid)
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_of_a_row_of_nulls_or_booleans_equals_its_size_in_memory() {
        for value in [Value::Null, Value::Bool(true)] {
            let row = vec![value; 1000];
            assert_eq!(row.iter().map(Value::size).sum::<usize>(), size_of_val(&row[..]));
        }
    }
}
