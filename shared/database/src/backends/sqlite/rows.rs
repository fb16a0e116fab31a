//! Formatting literals for SQLite and decoding its rows. SQLite has only integers, floats, text and bytes.

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Row, Type, Value, estimate_size, new_row};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use rusqlite::types::ValueRef;
use tokio::sync::mpsc;

use super::arguments::write_stored_text;
use super::error::convert_error;
use super::worker::{Worker, for_each_row};
use crate::Select;

/// The worker thread sends rows in batches of about this size.
const BATCH_BYTES: usize = 64 << 10;
const PREFETCH_BATCH_COUNT: usize = 4;

pub fn format_literal(value: &Value) -> String {
    match value {
        Value::Null | Value::Bool(_) | Value::Integer(_) | Value::Float(_) => value.to_string(),
        Value::Bytes(bytes) => format!("x'{}'", hex::encode(bytes)),
        _ => {
            let mut text = String::new();
            write_stored_text(value, &mut text);
            format!("'{}'", text.replace('\'', "''"))
        }
    }
}

pub fn stream_rows(session: &Worker, select: &Select<'_>) -> BoxStream<'static, Result<Row>> {
    let (sql, arguments) = (select.sql.clone(), select.arguments.iter().collect());
    let (batch_sender, mut batches) = mpsc::channel(PREFETCH_BATCH_COUNT);
    let last_batch = session.start_operation(move |connection| {
        let (mut batch, mut batch_bytes) = (Vec::new(), 0);
        for_each_row(connection, &sql, &arguments, |row| {
            let row = decode_row(row)?;
            batch_bytes += estimate_size(&row);
            batch.push(row);
            if batch_bytes >= BATCH_BYTES {
                batch_bytes = 0;
                batch_sender
                    .blocking_send(Ok(std::mem::take(&mut batch)))
                    .map_err(|_| Error::stopped())?;
            }
            Ok(())
        })?;
        Ok(batch)
    });
    let batches =
        stream::poll_fn(move |context| batches.poll_recv(context)).chain(stream::once(last_batch));
    batches.map_ok(|batch| stream::iter(batch).map(Ok)).try_flatten().boxed()
}

pub(super) fn decode_row(sqlite_row: &rusqlite::Row<'_>) -> Result<Row> {
    let column_count = sqlite_row.as_ref().column_count();
    let mut row = new_row(column_count);
    for index in 0..column_count {
        row.push(match sqlite_row.get_ref(index).map_err(convert_error)? {
            ValueRef::Null => Value::Null,
            ValueRef::Integer(number) => number.into(),
            ValueRef::Real(number) => number.into(),
            ValueRef::Blob(bytes) => bytes.to_vec().into(),
            ValueRef::Text(bytes) => str::from_utf8(bytes)
                .map_err(|_| Error::fatal("a text column holds bytes that are not text"))?
                .into(),
        });
    }
    Ok(row)
}

/// Converts `value` to its declared type `kind`. Any column may hold any value, so an invalid one is left unchanged.
pub fn restore_type(value: &mut Value, kind: Type) {
    let restored = match (&*value, kind) {
        (Value::Text(_), Type::Text | Type::Any | Type::Bytes) => return,
        // SQLite's own date functions also convert text with an offset to UTC.
        (Value::Text(text), Type::Timestamp) => {
            Value::parse(text, kind).or_else(|_| Value::parse(text, Type::Instant)?.convert(kind))
        }
        (Value::Text(text), _) => Value::parse(text, kind),
        (Value::Integer(_), Type::Bool | Type::Decimal) | (Value::Float(_), Type::Decimal) => {
            value.clone().convert(kind)
        }
        _ => return,
    };
    if let Ok(restored) = restored {
        *value = restored;
    }
}
