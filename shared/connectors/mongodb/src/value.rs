//! Field paths in a raw document, and type-preserving conversion of BSON values.

use std::fmt;

use bigdecimal::BigDecimal;
use bson::spec::BinarySubtype;
use bson::{Bson, Decimal128, RawBsonRef, RawDocument};
use chrono::{DateTime, Datelike};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Type, Value};
use serde::ser::Error as _;
use serde::{Deserialize, Serialize, Serializer};
use uuid::Uuid;

/// A top-level or nested field, such as `address.city`.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Path {
    /// The top-level field.
    pub root: String,
    nested_names: Vec<String>,
}

impl TryFrom<String> for Path {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let is_valid_name =
            |name: &str| !name.is_empty() && !name.starts_with('$') && !name.contains('\0');
        if !text.split('.').all(is_valid_name) {
            return Err(Error::fatal(format!(
                "`{text}` is not a field; join names with dots, and start none with `$`"
            ))
            .with_code("mongodb_invalid_field_path"));
        }
        let mut names = text.split('.').map(str::to_owned);
        Ok(Self { root: names.next().unwrap_or_default(), nested_names: names.collect() })
    }
}

impl fmt::Display for Path {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.root)?;
        self.nested_names.iter().try_for_each(|name| write!(out, ".{name}"))
    }
}

impl Path {
    /// Returns the path of a top-level field, without parsing or validating `name`.
    pub fn top_level(name: &str) -> Self {
        Self { root: name.to_owned(), nested_names: Vec::new() }
    }

    /// Returns the field path expression for an aggregation pipeline.
    pub fn to_expression(&self) -> String {
        format!("${self}")
    }

    /// Returns the value in `document`, or null if it is missing.
    pub fn find_value<'a>(&self, document: &'a RawDocument) -> Result<RawBsonRef<'a>> {
        self.find_in_root(get_field(document, &self.root)?)
    }

    pub fn find_in_root<'a>(&self, root: RawBsonRef<'a>) -> Result<RawBsonRef<'a>> {
        self.nested_names.iter().try_fold(root, |value, name| match value {
            RawBsonRef::Document(document) => get_field(document, name),
            RawBsonRef::Array(_) => {
                Err(Error::item("its path traverses an array; select the array field itself"))
            }
            _ => Ok(RawBsonRef::Null),
        })
    }
}

pub(crate) fn get_field<'a>(document: &'a RawDocument, name: &str) -> Result<RawBsonRef<'a>> {
    Ok(document.get(name).map_err(Error::item)?.unwrap_or(RawBsonRef::Null))
}

pub(crate) fn decode_value(raw: RawBsonRef<'_>) -> Result<Value> {
    Ok(match raw {
        RawBsonRef::Null | RawBsonRef::Undefined => Value::Null,
        RawBsonRef::Boolean(value) => value.into(),
        RawBsonRef::Int32(number) => i64::from(number).into(),
        RawBsonRef::Int64(number) => number.into(),
        RawBsonRef::Double(number) => number.into(),
        RawBsonRef::Decimal128(number) => decode_decimal(number),
        RawBsonRef::String(text) | RawBsonRef::Symbol(text) => text.into(),
        RawBsonRef::ObjectId(id) => hex::encode(id.bytes()).into(),
        RawBsonRef::DateTime(datetime) => {
            let millis = datetime.timestamp_millis();
            let build_range_error =
                || Error::item(format!("the date {millis} ms from 1970 is out of range"));
            DateTime::from_timestamp_millis(millis).ok_or_else(build_range_error)?.into()
        }
        RawBsonRef::Binary(binary) => match Uuid::from_slice(binary.bytes) {
            Ok(id) if binary.subtype == BinarySubtype::Uuid => id.into(),
            _ => binary.bytes.to_vec().into(),
        },
        _ => Value::Json(to_json(raw)?),
    })
}

fn decode_decimal(number: Decimal128) -> Value {
    // Decodes the sign, biased exponent and coefficient directly. Converting through text is ten times slower.
    let bits = u128::from_le_bytes(number.bytes());
    let (scale, coefficient) = (6176 - (bits >> 113 & 0x3fff) as i64, bits & ((1 << 113) - 1));
    if let (0.., Ok(coefficient)) = (scale, i64::try_from(coefficient)) {
        return BigDecimal::new(
            if bits >> 127 == 1 { -coefficient } else { coefficient }.into(),
            scale,
        )
        .into();
    }
    // NaN and the infinities are not valid decimals, so they are kept as text.
    let text = number.to_string();
    Value::parse(&text, Type::Decimal).unwrap_or(Value::Other(text))
}

/// Serializes `raw` as Relaxed Extended JSON, which uses wrappers such as `{"$date": …}` for non-JSON types.
pub(crate) fn to_json(raw: RawBsonRef<'_>) -> Result<String> {
    serde_json::to_string(&RelaxedJson(Ok(raw))).map_err(Error::item)
}

struct RelaxedJson<'a>(bson::error::Result<RawBsonRef<'a>>);

impl Serialize for RelaxedJson<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let raw = *self.0.as_ref().map_err(S::Error::custom)?;
        let convert_scalar = || Bson::try_from(raw).map_err(S::Error::custom);
        match raw {
            RawBsonRef::String(text) => out.serialize_str(text),
            RawBsonRef::Array(array) => out.collect_seq(array.into_iter().map(RelaxedJson)),
            RawBsonRef::Document(document) => {
                out.collect_map(document.iter().map(|field| match field {
                    Ok((name, value)) => (name.as_str(), RelaxedJson(Ok(value))),
                    Err(error) => ("", RelaxedJson(Err(error))),
                }))
            }
            // The `bson` crate would clamp these dates to the last day of 9999.
            RawBsonRef::DateTime(datetime)
                if DateTime::from_timestamp_millis(datetime.timestamp_millis())
                    .is_none_or(|datetime| datetime.year() > 9999) =>
            {
                convert_scalar()?.into_canonical_extjson().serialize(out)
            }
            _ => convert_scalar()?.into_relaxed_extjson().serialize(out),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decimal_keeps_its_digits_and_its_scale() {
        let max_precision = "1234567890123456789012345678.901234";
        for text in
            ["0", "0.00", "-12.50", "9223372036854775807", max_precision, "NaN", "-Infinity"]
        {
            assert_eq!(decode_decimal(text.parse().unwrap()).to_string(), text);
        }
        assert_eq!(decode_decimal("1.5E+3".parse().unwrap()).to_string(), "1500");
    }
}
