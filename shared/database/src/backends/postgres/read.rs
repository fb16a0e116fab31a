//! Reading by binary COPY.
//!
//! COPY accepts no bind parameters, so the arguments are stored in transaction-local settings, which the query reads.

use std::task::{Poll, ready};

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Column, Row, Type, Value};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use sqlx::{AssertSqlSafe, Executor, PgConnection};

use super::binary;
use super::catalog::{MONEY, get_type_name};
use super::driver::DISABLE_TIMEOUTS_SQL;
use super::error::{READ_ONLY, convert_error};
use crate::Select;

pub fn format_argument(number: usize, declared: &str) -> String {
    format!("(current_setting('chunkline.argument_{number}')::{declared})")
}

/// Like [`format_argument`], for a value that was read from `column`.
pub fn format_column_argument(number: usize, column: &Column) -> String {
    match column.declared.as_deref() {
        Some(MONEY) => format!("{}::{MONEY}", format_argument(number, "numeric")),
        declared => format_argument(number, declared.unwrap_or("text")),
    }
}

/// Returns `value` as an `E'…'` literal, whose meaning does not depend on `standard_conforming_strings`.
pub fn format_literal(value: &Value) -> String {
    match value {
        Value::Null => "NULL".to_owned(),
        _ => format!("E'{}'", value.to_string().replace('\\', "\\\\").replace('\'', "''")),
    }
}

/// Returns `sql` cast to the binary form that [`binary::decode_row`] expects for the type of `column`.
pub fn cast_for_decoding(sql: String, column: &Column) -> String {
    match column.kind {
        Type::Json => format!("{sql}::text"),
        // Conversion through text keeps a `real` 0.1 as 0.1.
        Type::Float if column.declared.as_deref() != Some("double precision") => {
            format!("{sql}::text::double precision")
        }
        kind => format!("{sql}::{}", get_type_name(kind)),
    }
}

/// Returns the script that begins a read-only transaction. In an isolation level stricter than READ COMMITTED the
/// snapshot would be taken before [`stream_rows`] has its locks.
pub fn format_begin_read() -> String {
    format!("BEGIN ISOLATION LEVEL READ COMMITTED READ ONLY; {DISABLE_TIMEOUTS_SQL}")
}

/// Streams the rows of `select`. `session` must be in a transaction.
pub async fn stream_rows<'a>(
    session: &'a mut PgConnection,
    select: &'a Select<'_>,
) -> Result<BoxStream<'a, Result<Row>>> {
    // Values of other types are transferred as text, whose format must not depend on the session's settings.
    session
        .execute("SET LOCAL extra_float_digits = 3; SET LOCAL intervalstyle = postgres")
        .await
        .map_err(convert_error)?;
    let bind_query = sqlx::query(
        "SELECT set_config('chunkline.argument_' || number, value, true)
         FROM unnest($1::text[]) WITH ORDINALITY AS arguments (value, number)",
    );
    if !select.arguments.is_empty() {
        let arguments: Vec<_> = select.arguments.iter().map(Value::to_string).collect();
        session.execute(bind_query.bind(arguments)).await.map_err(convert_error)?;
    }

    // COPY takes its snapshot before its locks, and a table that is rewritten or truncated in between looks empty.
    // Planning the query locks every table, view and partition that it reads until the transaction ends.
    session
        .execute(AssertSqlSafe(format!("EXPLAIN {}", select.sql)))
        .await
        .map_err(convert_read_error)?;
    let copy_sql = format!("COPY ({}) TO STDOUT (FORMAT binary)", select.sql);
    let mut messages = session.copy_out_raw(&copy_sql).await.map_err(convert_read_error)?;
    let rows = stream::poll_fn(move |context| {
        loop {
            let Some(message) = ready!(messages.poll_next_unpin(context)) else {
                return Poll::Ready(None);
            };
            let row = message
                .map_err(convert_read_error)
                .and_then(|bytes| binary::decode_row(&bytes, &select.kinds));
            if let Some(row) = row.transpose() {
                return Poll::Ready(Some(row));
            }
        }
    });
    Ok(rows.boxed())
}

/// Like [`convert_error`], but `READ_ONLY` is fatal: during a read it is caused by BEGIN READ ONLY, not by a failover.
fn convert_read_error(error: sqlx::Error) -> Error {
    match error.as_database_error().filter(|error| error.code().as_deref() == Some(READ_ONLY)) {
        Some(cause) => Error::fatal(cause.message()).with_source(error),
        None => convert_error(error),
    }
}
