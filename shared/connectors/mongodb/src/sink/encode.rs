//! Exact conversion of values to BSON.

use bigdecimal::BigDecimal;
use bson::oid::ObjectId;
use bson::raw::CString;
use bson::spec::BinarySubtype;
use bson::{Binary, Decimal128, RawBson, RawDocumentBuf};
use chrono::{DateTime, NaiveDateTime, NaiveTime, TimeZone, Utc};
use chrono_tz::Tz;
use chunkline_connector::processor::FieldOrigin;
use chunkline_connector::sink::Setup;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Row, Value};

use super::json::encode_json;

/// The precision of a `Decimal128`.
const MAX_DECIMAL_DIGITS: u64 = 34;

#[derive(Clone, Copy)]
pub(super) struct ValueOptions {
    /// The time zone that is assumed for a timestamp without one. The default is UTC.
    pub time_zone: Option<Tz>,
    pub truncates_timestamps: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum TextRule {
    String,
    ObjectId,
    /// For the `_id` of a MongoDB source, which reads an ObjectId as 24 hexadecimal digits.
    ObjectIdIfValid,
}

/// Converts one field of the input rows.
pub(super) struct FieldEncoder {
    pub name: CString,
    index: usize,
    text_rule: TextRule,
    /// Whether a decimal may be rounded.
    is_computed: bool,
    options: ValueOptions,
}

impl FieldEncoder {
    pub fn new(
        setup: &Setup<'_>,
        index: usize,
        is_object_id: bool,
        options: ValueOptions,
    ) -> Result<Self> {
        let name = setup.input[index].name.as_str();
        let is_plain_name = !name.starts_with('$') && !name.contains('.');
        let encoded_name =
            CString::try_from(name).ok().filter(|_| is_plain_name).ok_or_else(|| {
                let message = format!(
                    "the field `{name}` starts with `$` or has a dot; rename it in a `map`"
                );
                setup.settings.table_error(message).with_code("mongodb_invalid_field_path")
            })?;
        let text_rule = match name {
            _ if is_object_id => TextRule::ObjectId,
            "_id"
                if setup.step.source.has_type("mongodb")
                    && !setup.settings.has_key("object_ids") =>
            {
                TextRule::ObjectIdIfValid
            }
            _ => TextRule::String,
        };
        let is_computed = setup.origins[index] == FieldOrigin::Computed;
        Ok(Self { name: encoded_name, index, text_rule, is_computed, options })
    }

    pub fn append_field(&self, row: &Row, document: &mut RawDocumentBuf) -> Result<()> {
        match &row[self.index] {
            // The common case avoids a copy.
            Value::Text(text) if self.text_rule == TextRule::String => {
                document.append(&self.name, text.as_str())
            }
            _ => document.append(&self.name, self.encode_field(row)?),
        }
        Ok(())
    }

    /// Returns the field's value, which must be able to identify one document.
    pub fn encode_key(&self, row: &Row) -> Result<RawBson> {
        match self.encode_field(row)? {
            RawBson::Null | RawBson::Array(_) | RawBson::RegularExpression(_) => Err(Error::item(
                format!("the key field `{}` is null, an array or a regular expression", self.name),
            )),
            value => Ok(value),
        }
    }

    fn encode_field(&self, row: &Row) -> Result<RawBson> {
        self.encode_value(&row[self.index])
            .map_err(|error| error.at(format!("the field `{}`", self.name)))
    }

    fn encode_value(&self, value: &Value) -> Result<RawBson> {
        Ok(match value {
            Value::Null => RawBson::Null,
            Value::Bool(value) => (*value).into(),
            Value::Integer(number) => (*number).into(),
            Value::Float(number) => (*number).into(),
            Value::Decimal(number) if self.is_computed && number.digits() > MAX_DECIMAL_DIGITS => {
                encode_decimal(&number.with_prec(MAX_DECIMAL_DIGITS))?
            }
            Value::Decimal(number) => encode_decimal(number)?,
            Value::Text(text) => match (self.text_rule, ObjectId::parse_str(text)) {
                (TextRule::ObjectId | TextRule::ObjectIdIfValid, Ok(id)) => id.into(),
                (TextRule::ObjectId, Err(_)) => {
                    return Err(Error::item(format!(
                        "{} is not 24 hexadecimal digits",
                        value.excerpt()
                    )));
                }
                _ => text.as_str().into(),
            },
            Value::Bytes(bytes) => encode_bytes(bytes.clone()),
            Value::Uuid(id) => {
                Binary { subtype: BinarySubtype::Uuid, bytes: id.as_bytes().to_vec() }.into()
            }
            Value::Date(date) => self.encode_instant(date.and_time(NaiveTime::MIN).and_utc())?,
            Value::Timestamp(timestamp) => {
                self.encode_instant(self.resolve_timestamp(timestamp)?)?
            }
            Value::Instant(instant) => self.encode_instant(*instant)?,
            Value::Json(text) => encode_json(text)?,
            Value::Time(_) | Value::Other(_) => value.to_string().into(),
        })
    }

    fn resolve_timestamp(&self, timestamp: &NaiveDateTime) -> Result<DateTime<Utc>> {
        let zone = self.options.time_zone.unwrap_or(Tz::UTC);
        let instant = zone.from_local_datetime(timestamp).latest();
        instant
            .map(|instant| instant.to_utc())
            .ok_or_else(|| Error::item(format!("{timestamp} does not exist in {zone}")))
    }

    fn encode_instant(&self, instant: DateTime<Utc>) -> Result<RawBson> {
        if !self.options.truncates_timestamps
            && !instant.timestamp_subsec_nanos().is_multiple_of(1_000_000)
        {
            return Err(Error::item(format!(
                "MongoDB stores milliseconds, and {instant} has more digits; set truncate_timestamps = true"
            ))
            .with_code("mongodb_value_inexact"));
        }
        Ok(bson::DateTime::from_millis(instant.timestamp_millis()).into())
    }
}

pub(super) fn encode_bytes(bytes: Vec<u8>) -> RawBson {
    Binary { subtype: BinarySubtype::Generic, bytes }.into()
}

/// Encodes `number` as a `Decimal128` with the same scale. If it exceeds the precision only by trailing zeros, the
/// scale is reduced.
pub(super) fn encode_decimal(number: &BigDecimal) -> Result<RawBson> {
    let encode_exactly = |number: &BigDecimal| {
        let (digits, scale) = number.as_bigint_and_scale();
        let digits = i128::try_from(&*digits).ok()?;
        let biased_exponent = u128::try_from(6176i64.checked_sub(scale)?)
            .ok()
            .filter(|exponent| *exponent <= 12287)?;
        let bits = u128::from(digits < 0) << 127 | biased_exponent << 113 | digits.unsigned_abs();
        (digits.unsigned_abs() < 10u128.pow(MAX_DECIMAL_DIGITS as u32))
            .then(|| Decimal128::from_bytes(bits.to_le_bytes()))
    };
    encode_exactly(number).or_else(|| encode_exactly(&number.normalized())).map(RawBson::from).ok_or_else(|| {
        Error::item("the number does not fit the 34 digits and the range of a Decimal128; round it in a `map`")
            .with_code("mongodb_value_inexact")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decimal_is_encoded_exactly_or_rejected() {
        let encode = |text: &str| encode_decimal(&text.parse().unwrap());
        for text in ["0", "0.00", "-12.50", "1E+3", "-9999999999999999999999999999.999999"] {
            assert_eq!(encode(text).unwrap(), RawBson::Decimal128(text.parse().unwrap()), "{text}");
        }
        assert_eq!(encode(&format!("1.5{}", "0".repeat(40))).unwrap(), encode("1.5").unwrap());
        for text in ["10000000000000000000000000000000001", "1E-7000"] {
            assert_eq!(encode(text).unwrap_err().code(), Some("mongodb_value_inexact"));
        }
    }
}
