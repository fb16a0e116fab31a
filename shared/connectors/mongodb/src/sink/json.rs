//! Converts JSON text to nested BSON without rounding its numbers.

use std::fmt;

use bigdecimal::BigDecimal;
use bson::raw::{CString, RawArrayBuf};
use bson::{Bson, RawBson, RawDocumentBuf};
use chunkline_core::error::{Error, Result};
use serde::Deserializer as _;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;

use super::encode::encode_decimal;

/// MongoDB's documented limit for a stored document.
const MAX_DEPTH: usize = 100;

/// The keys by which Extended JSON represents the types that JSON lacks. The source reads nested values in this form.
const EXTENDED_JSON_KEYS: &[&str] = &[
    "$binary",
    "$code",
    "$date",
    "$dbPointer",
    "$maxKey",
    "$minKey",
    "$numberDecimal",
    "$numberDouble",
    "$numberInt",
    "$numberLong",
    "$oid",
    "$regularExpression",
    "$symbol",
    "$timestamp",
    "$undefined",
    "$uuid",
];

pub(super) fn encode_json(text: &str) -> Result<RawBson> {
    encode_nested(text.trim(), 0)
}

fn encode_nested(text: &str, depth: usize) -> Result<RawBson> {
    if depth >= MAX_DEPTH {
        return Err(Error::item(format!("its JSON has more than {MAX_DEPTH} levels")));
    }
    match text.as_bytes().first() {
        Some(b'[') => {
            let mut array = RawArrayBuf::new();
            for element in serde_json::from_str::<Vec<&RawValue>>(text).map_err(Error::item)? {
                array.push(encode_nested(element.get(), depth + 1)?);
            }
            Ok(array.into())
        }
        Some(b'{') => {
            let members = serde_json::Deserializer::from_str(text)
                .deserialize_map(MemberVisitor)
                .map_err(Error::item)?;
            if members.first().is_some_and(|(name, _)| EXTENDED_JSON_KEYS.contains(&name.as_str()))
            {
                return encode_scalar(text);
            }
            let mut document = RawDocumentBuf::new();
            for (name, value) in members {
                document.append(
                    CString::try_from(name).map_err(Error::item)?,
                    encode_nested(value.get(), depth + 1)?,
                );
            }
            Ok(document.into())
        }
        Some(b'-' | b'0'..=b'9') => encode_number(text),
        _ => encode_scalar(text),
    }
}

fn encode_scalar(text: &str) -> Result<RawBson> {
    let json: serde_json::Value = serde_json::from_str(text).map_err(Error::item)?;
    RawBson::try_from(Bson::try_from(json).map_err(Error::item)?).map_err(Error::item)
}

/// Encodes `text` as the first type that represents it: an integer, a double that formats as the same number, or a
/// decimal.
fn encode_number(text: &str) -> Result<RawBson> {
    if let Ok(integer) = text.parse::<i64>() {
        return Ok(i32::try_from(integer).map_or(integer.into(), RawBson::from));
    }
    let exact: BigDecimal = text.parse().map_err(Error::item)?;
    match text.parse::<f64>() {
        Ok(float)
            if format!("{float:e}").parse::<BigDecimal>().is_ok_and(|printed| printed == exact) =>
        {
            Ok(float.into())
        }
        _ => encode_decimal(&exact),
    }
}

/// Collects the members of an object in order, and leaves their values unparsed.
struct MemberVisitor;

impl<'de> Visitor<'de> for MemberVisitor {
    type Value = Vec<(String, &'de RawValue)>;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| members.next_entry().transpose()).collect()
    }
}
