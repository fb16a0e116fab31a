//! Formatting values as SQL literals. A literal has an exact type, unlike a bound argument: the server would compare a
//! long bound decimal as a float. A statement with only literals also needs just one round trip.

use std::fmt::Write;

use chunkline_core::item::Value;

use crate::Argument;

pub fn format_literal(value: &Value) -> String {
    let mut sql = String::new();
    write_literal(value, &mut sql);
    sql
}

pub(super) fn write_literal(value: &Value, sql: &mut String) {
    let _ = match value {
        Value::Null | Value::Bool(_) | Value::Integer(_) | Value::Decimal(_) => {
            write!(sql, "{value}")
        }
        Value::Float(number) if number.is_finite() => write!(sql, "{number:e}"),
        Value::Text(text) | Value::Json(text) | Value::Other(text) => match text {
            // The meaning of a backslash depends on `sql_mode`, so text that contains one is written in hex.
            _ if text.contains('\\') => write!(sql, "_utf8mb4 x'{}'", hex::encode(text)),
            _ if text.contains('\'') => write!(sql, "'{}'", text.replace('\'', "''")),
            _ => write!(sql, "'{text}'"),
        },
        Value::Bytes(bytes) => write!(sql, "_binary x'{}'", hex::encode(bytes)),
        // Written in UTC with no offset, which is how a DATETIME column stores an instant. A TIMESTAMP column needs the
        // conversions in the `timestamp` module.
        Value::Instant(instant) => write!(sql, "'{}'", Value::from(instant.naive_utc())),
        _ => write!(sql, "'{value}'"),
    };
}

pub(super) fn format_argument(argument: &Argument) -> String {
    format_literal(&argument.into())
}
