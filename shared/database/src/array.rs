//! Converts a JSON array to the text format of an SQL array.

use chunkline_core::error::{Error, Result};
use chunkline_core::item::Value;
use itertools::Itertools;
use serde_json::value::RawValue;

use crate::TableColumn;

/// PostgreSQL's limit on the dimensions of an array. It also bounds the recursion.
const MAX_DIMENSIONS: usize = 6;

impl TableColumn {
    /// Returns `value` as an SQL array if it is a JSON array and this is an array column, and otherwise unchanged.
    pub fn convert_json_array(&self, value: Value) -> Result<Value> {
        match value {
            Value::Json(json) if self.is_array && json.trim_start().starts_with('[') => {
                format_array(&json, MAX_DIMENSIONS).map(Value::Other)
            }
            value => Ok(value),
        }
    }
}

fn format_array(json: &str, remaining_dimensions: usize) -> Result<String> {
    if remaining_dimensions == 0 {
        return Err(Error::item(format!("an array has at most {MAX_DIMENSIONS} dimensions")));
    }
    let quote_text =
        |text: &str| format!("\"{}\"", text.replace('\\', r"\\").replace('"', r#"\""#));
    let format_element = |element: &RawValue| match element.get().as_bytes()[0] {
        b'[' => format_array(element.get(), remaining_dimensions - 1),
        b'{' => Ok(quote_text(element.get())),
        b'"' => Ok(quote_text(&Value::from_json(element.get())?.to_string())),
        // A number, a boolean or null has the same text in both formats.
        _ => Ok(element.get().to_owned()),
    };
    let elements: Vec<&RawValue> = serde_json::from_str(json).map_err(Error::item)?;
    let elements: Vec<_> = elements.into_iter().map(format_element).try_collect()?;
    Ok(format!("{{{}}}", elements.join(",")))
}
