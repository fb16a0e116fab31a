//! The `->` and `->>` operators. The selected value keeps its original text, so numbers lose no digits.

use std::collections::BTreeMap;

use chunkline_core::error::{Error, Result};
use chunkline_core::item::Value;
use serde_json::value::RawValue;

pub fn get_member<'a>(json: &'a str, key: &str) -> Result<Option<&'a str>> {
    if !json.trim_start().starts_with('{') {
        return Ok(None);
    }
    let members: BTreeMap<String, &RawValue> = serde_json::from_str(json).map_err(Error::item)?;
    Ok(members.get(key).map(|member| member.get()))
}

/// Returns the array element at `index`, which is zero-based. A negative index counts from the end, so -1 is the last
/// element.
pub fn get_element(json: &str, index: i64) -> Result<Option<&str>> {
    if !json.trim_start().starts_with('[') {
        return Ok(None);
    }
    let elements: Vec<&RawValue> = serde_json::from_str(json).map_err(Error::item)?;
    let index = usize::try_from(if index < 0 { index + elements.len() as i64 } else { index });
    Ok(index.ok().and_then(|index| elements.get(index)).map(|element| element.get()))
}

pub fn to_json_value(selected: Option<&str>) -> Value {
    selected.map_or(Value::Null, |json| Value::Json(json.to_owned()))
}

pub fn to_text_value(selected: Option<&str>) -> Result<Value> {
    match selected {
        Some(json) if json.starts_with(['"', 'n']) => Value::from_json(json),
        other => Ok(other.into()),
    }
}
