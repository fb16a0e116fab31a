//! Sends a list of lookup values as a JSON document, which the server reads with `JSON_TABLE`.

use chunkline_core::error::Result;
use chunkline_core::item::{Column, Row, Type, Value};
use itertools::Itertools;
use sqlx::{AssertSqlSafe, MySqlConnection};

use super::catalog::get_collation;
use super::error::convert_error;
use super::literal::format_literal;
use super::types::{MAX_DIGITS, MAX_SCALE};
use crate::backend::ValueQuery;
use crate::{Connection, Table};

/// Returns an SQL template that converts its placeholder `{}` from text to the type and collation of `column`, without
/// truncation, so that a comparison can use the column's index.
pub async fn get_conversion(
    connection: &mut Connection,
    table: &Table,
    column: &Column,
) -> Result<String> {
    if let Some((charset, collation)) = get_collation(connection, table, &column.name).await? {
        // A character that the column cannot hold would become a question mark.
        let converted = format!("CONVERT({{}} USING {charset})");
        let is_lossless =
            format!("CAST(CONVERT({converted} USING utf8mb4) AS BINARY) = CAST({{}} AS BINARY)");
        return Ok(format!("IF({is_lossless}, {converted}, NULL) COLLATE {collation}"));
    }
    Ok(match column.kind {
        Type::Bool | Type::Integer => "CAST({} AS SIGNED)".to_owned(),
        Type::Decimal => format!("CAST({{}} AS DECIMAL({MAX_DIGITS},{MAX_SCALE}))"),
        Type::Float => "CAST({} AS DOUBLE)".to_owned(),
        Type::Date => "CAST({} AS DATE)".to_owned(),
        Type::Time => "CAST({} AS TIME(6))".to_owned(),
        Type::Timestamp | Type::Instant => "CAST({} AS DATETIME(6))".to_owned(),
        Type::Bytes => "UNHEX({})".to_owned(),
        Type::Json => "JSON_EXTRACT({}, '$')".to_owned(),
        _ => "{}".to_owned(),
    })
}

/// Returns a SELECT that yields `rows`. `column1` is the row index, and `column2` onwards are the converted values.
pub fn build_value_list(rows: &[Row], conversions: &[String]) -> String {
    let document = serde_json::Value::from_iter(
        rows.iter().map(|row| row.iter().map(format_value).collect_vec()),
    );
    let values = conversions.iter().enumerate().map(|(index, conversion)| {
        format!("{} AS column{}", conversion.replace("{}", &format!("text{index}")), index + 2)
    });
    let text_columns = (0..conversions.len())
        .map(|index| format!("text{index} LONGTEXT CHARACTER SET utf8mb4 PATH '$[{index}]'"));
    format!(
        "SELECT number - 1 AS column1, {} FROM JSON_TABLE({}, '$[*]' COLUMNS (number FOR ORDINALITY, {})) AS given",
        values.format(", "),
        format_literal(&document.to_string().into()),
        text_columns.format(", "),
    )
}

/// Returns `None` for a value that no column can store, because a cast would change it.
fn format_value(value: &Value) -> Option<String> {
    match value {
        Value::Null | Value::Other(_) => None,
        Value::Float(number) if !number.is_finite() => None,
        Value::Decimal(number) if number.normalized().fractional_digit_count() > MAX_SCALE => None,
        Value::Bool(boolean) => Some(u8::from(*boolean).to_string()),
        Value::Bytes(bytes) => Some(hex::encode(bytes)),
        Value::Instant(instant) => format_value(&instant.naive_utc().into()),
        _ => Some(value.to_string()),
    }
}

pub async fn query_values(
    session: &mut MySqlConnection,
    query: &ValueQuery<'_>,
) -> Result<Vec<(i64, Option<String>)>> {
    let list = build_value_list(query.rows, query.conversions);
    let sql = query.build_sql("CAST(given.column1 AS SIGNED)", &list);
    sqlx::query_as(AssertSqlSafe(sql))
        .persistent(false)
        .fetch_all(session)
        .await
        .map_err(convert_error)
}
