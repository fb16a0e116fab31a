//! A statement's arguments, in a form that can be sent to the worker thread.

use std::fmt::Write;
use std::ops::Range;

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Type, Value};
use rusqlite::Statement;
use rusqlite::types::ValueRef;

use super::error::convert_error;

/// Argument values, converted to SQLite's storage classes: null, integer, float, text and blob.
#[derive(Default)]
pub struct Arguments {
    cells: Vec<Cell>,
    /// One buffer for the text of all cells, which avoids an allocation per cell.
    text: String,
}

enum Cell {
    Null,
    Integer(i64),
    Float(f64),
    Text(Range<usize>),
    Bytes(Vec<u8>),
}

impl<'a> FromIterator<&'a Value> for Arguments {
    fn from_iter<I: IntoIterator<Item = &'a Value>>(values: I) -> Self {
        let mut text = String::new();
        let to_cell = |value: &Value| match value {
            Value::Null => Cell::Null,
            Value::Bool(value) => Cell::Integer((*value).into()),
            Value::Integer(value) => Cell::Integer(*value),
            Value::Float(value) => Cell::Float(*value),
            Value::Bytes(bytes) => Cell::Bytes(bytes.clone()),
            _ => {
                let start = text.len();
                write_stored_text(value, &mut text);
                Cell::Text(start..text.len())
            }
        };
        Self { cells: values.into_iter().map(to_cell).collect(), text }
    }
}

/// Appends to `out` the text that SQLite stores for `value`.
pub(super) fn write_stored_text(value: &Value, out: &mut String) {
    let _ = match value {
        Value::Text(text) => out.write_str(text),
        // SQLite's date functions require the offset's minutes.
        Value::Instant(_) => out.write_str(&value.to_string().replace("+00", "+00:00")),
        _ => write!(out, "{value}"),
    };
}

impl Arguments {
    /// Binds `$n` to the nth argument, and each `?` to the argument at its own index.
    pub(super) fn bind(&self, statement: &mut Statement<'_>) -> Result<()> {
        for index in 1..=statement.parameter_count() {
            let parameter_name = statement.parameter_name(index);
            let number = parameter_name.map_or(Some(index), |name| name[1..].parse().ok());
            let value = match number.and_then(|number| self.cells.get(number.checked_sub(1)?)) {
                None => {
                    return Err(Error::fatal(format!(
                        "`{}` has no value",
                        parameter_name.unwrap_or("?")
                    )));
                }
                Some(Cell::Null) => ValueRef::Null,
                Some(Cell::Integer(value)) => ValueRef::Integer(*value),
                Some(Cell::Float(value)) => ValueRef::Real(*value),
                Some(Cell::Text(range)) => ValueRef::Text(&self.text.as_bytes()[range.clone()]),
                Some(Cell::Bytes(bytes)) => ValueRef::Blob(bytes),
            };
            statement.raw_bind_parameter(index, value).map_err(convert_error)?;
        }
        Ok(())
    }
}

/// Returns a number if `text` is the canonical format of one, and text otherwise. SQLite sorts all text after all
/// numbers, so a numeric parameter that is bound as text would compare incorrectly.
pub(super) fn parse_parameter(text: &str) -> Value {
    let parse_exact =
        |kind| Value::parse(text, kind).ok().filter(|number| number.to_string() == text);
    let parse_fraction = || parse_exact(Type::Float).filter(|_| text.contains('.'));
    parse_exact(Type::Integer).or_else(parse_fraction).unwrap_or_else(|| text.into())
}
