//! The argument types of the function table, and how each is extracted from a [`Value`].

use std::borrow::Cow;
use std::str::FromStr;

use bigdecimal::BigDecimal;
use chrono::{NaiveDate, NaiveDateTime, NaiveTime};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Type, Value};

use crate::calendar::check_year_range;
use crate::node::Node;
use crate::types::build_type_mismatch_error;
use crate::zone::{Zone, ZonedInstant};

pub trait Argument: Sized {
    const KIND: Type;
    type Content<'a>
    where
        Self: 'a;

    /// Called once, at compile time, with the `operand` node that produces the argument.
    fn prepare(operand: &Node) -> Result<Self>;

    fn read<'a>(&'a self, value: &'a Value) -> Result<Self::Content<'a>>;
}

macro_rules! plain_arguments {
    ($($kind:ident($inner:ident) -> $content:ty = $read:expr;)*) => {$(
        pub struct $kind;

        impl Argument for $kind {
            const KIND: Type = Type::$kind;
            type Content<'a> = $content;

            fn prepare(_: &Node) -> Result<Self> {
                Ok(Self)
            }

            fn read<'a>(&'a self, value: &'a Value) -> Result<$content> {
                match value {
                    Value::$kind($inner) => Ok($read),
                    other => Err(build_type_mismatch_error(other.kind(), Self::KIND)),
                }
            }
        }
    )*};
}

plain_arguments! {
    Integer(number) -> i64 = *number;
    Float(number) -> f64 = *number;
    Decimal(number) -> &'a BigDecimal = number;
    Text(text) -> &'a str = text;
    Bytes(bytes) -> &'a [u8] = bytes;
    Json(json) -> &'a str = json;
    Time(time) -> NaiveTime = *time;
    Date(date) -> NaiveDate = check_year_range(*date)?;
    Timestamp(timestamp) -> NaiveDateTime = check_year_range(*timestamp)?;
}

pub struct Instant(Zone);

impl Argument for Instant {
    const KIND: Type = Type::Instant;
    type Content<'a> = ZonedInstant;

    fn prepare(operand: &Node) -> Result<Self> {
        Ok(Self(operand.zone))
    }

    fn read(&self, value: &Value) -> Result<ZonedInstant> {
        match value {
            Value::Instant(timestamp) => {
                Ok(ZonedInstant { utc: check_year_range(timestamp.naive_utc())?, zone: self.0 })
            }
            other => Err(build_type_mismatch_error(other.kind(), Self::KIND)),
        }
    }
}

/// A text argument that is parsed into `T`, such as a pattern. A constant is parsed and validated at compile time.
pub struct Parsed<T>(Option<T>);

impl<T: FromStr<Err = Error> + Clone> Argument for Parsed<T> {
    const KIND: Type = Type::Text;
    type Content<'a>
        = Cow<'a, T>
    where
        T: 'a;

    fn prepare(operand: &Node) -> Result<Self> {
        match operand.value() {
            Some(Value::Text(text)) => Ok(Self(Some(text.parse()?))),
            _ => Ok(Self(None)),
        }
    }

    fn read<'a>(&'a self, value: &'a Value) -> Result<Cow<'a, T>> {
        match &self.0 {
            Some(parsed) => Ok(Cow::Borrowed(parsed)),
            None => Text.read(value)?.parse().map(Cow::Owned),
        }
    }
}
