//! Reads rows with prepared statements, which use the binary protocol. The text protocol rounds a FLOAT to six digits.

use bigdecimal::BigDecimal;
use chrono::NaiveDate;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Row, Type, Value, new_row};
use futures::StreamExt;
use futures::stream::BoxStream;
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::Token;
use sqlx::mysql::types::MySqlTime;
use sqlx::mysql::{MySqlRow, MySqlTypeInfo};
use sqlx::{AssertSqlSafe, Column, Executor, MySqlConnection, Row as _, TypeInfo};

use super::dialect::Mysql;
use super::error::convert_error;
use super::timestamp::{convert_to_utc, is_session_in_utc};
use crate::Select;
use crate::query::tokenize;

/// The maximum index key length. A sort compares only a prefix of a much longer value.
pub const MAX_SORT_KEY_BYTES: usize = 3072;

/// Appends a LIMIT to `query` if needed, because the server may ignore a subquery's ORDER BY without one.
pub fn preserve_order(query: &str) -> String {
    let (mut depth, mut needs_limit) = (0, false);
    for token in tokenize(query, &Mysql).map_or_default(|(tokens, _)| tokens) {
        match token.token {
            Token::LParen => depth += 1,
            Token::RParen => depth -= 1,
            Token::Word(word) if depth == 0 => match word.keyword {
                Keyword::ORDER => needs_limit = true,
                Keyword::LIMIT | Keyword::FETCH | Keyword::FOR | Keyword::LOCK => {
                    needs_limit = false
                }
                _ => {}
            },
            _ => {}
        }
    }
    if needs_limit { format!("{query} LIMIT {}", i64::MAX) } else { query.to_owned() }
}

pub async fn stream_rows<'a>(
    session: &'a mut MySqlConnection,
    select: &'a Select<'_>,
) -> Result<BoxStream<'a, Result<Row>>> {
    let (mut sql, timestamps) = (select.sql.clone(), &select.relation.local_time_columns);
    // Remove the per-row conversion to UTC if the session's time zone is already UTC.
    if !timestamps.is_empty() && is_session_in_utc(session).await? {
        for column in timestamps {
            sql = sql.replace(&convert_to_utc(column), column);
        }
    }
    let query = sqlx::query(AssertSqlSafe(sql)).persistent(false);
    let query = select.arguments.iter().fold(query, |query, value| query.bind(value.to_string()));
    let mut formats = Vec::new();
    let rows = session.fetch(query).map(move |wire_row| {
        let (wire_row, mut row) = (wire_row.map_err(convert_error)?, new_row(select.kinds.len()));
        if formats.is_empty() {
            formats = wire_row
                .columns()
                .iter()
                .map(|column| WireFormat::from_type_info(column.type_info()))
                .collect();
        }
        for (index, (wire_format, kind)) in formats.iter().zip(&select.kinds).enumerate() {
            row.push(decode_value(&wire_row, index, *wire_format, *kind)?);
        }
        Ok(row)
    });
    Ok(rows.boxed())
}

/// The encoding of a column's values in the binary protocol.
#[derive(Clone, Copy, PartialEq)]
enum WireFormat {
    Signed,
    Unsigned,
    Float,
    Double,
    Date,
    DateTime,
    Time,
    Bytes,
}

impl WireFormat {
    fn from_type_info(type_info: &MySqlTypeInfo) -> Self {
        // The type name BOOLEAN does not indicate signedness.
        let is_signed = <i64 as sqlx::Type<sqlx::MySql>>::compatible(type_info);
        match type_info.name() {
            "BOOLEAN" | "TINYINT" | "SMALLINT" | "MEDIUMINT" | "INT" | "BIGINT" if is_signed => {
                Self::Signed
            }
            "BOOLEAN" | "YEAR" | "BIT" => Self::Unsigned,
            name if name.ends_with("UNSIGNED") => Self::Unsigned,
            "FLOAT" => Self::Float,
            "DOUBLE" => Self::Double,
            "DATE" => Self::Date,
            "DATETIME" | "TIMESTAMP" => Self::DateTime,
            "TIME" => Self::Time,
            _ => Self::Bytes,
        }
    }
}

fn decode_value(
    row: &MySqlRow,
    index: usize,
    wire_format: WireFormat,
    kind: Type,
) -> Result<Value> {
    // sqlx reports a zero date as null, but only a real null has no bytes.
    let Ok(bytes) = row.try_get_unchecked::<&[u8], _>(index) else { return Ok(Value::Null) };
    let value = match wire_format {
        WireFormat::Date | WireFormat::DateTime => {
            return Ok(decode_date(bytes, wire_format == WireFormat::Date, kind));
        }
        WireFormat::Signed => Value::Integer(row.try_get_unchecked(index).map_err(convert_error)?),
        WireFormat::Unsigned => {
            let number: u64 = row.try_get_unchecked(index).map_err(convert_error)?;
            i64::try_from(number).map_or_else(|_| BigDecimal::from(number).into(), Value::Integer)
        }
        // Conversion through text keeps a FLOAT 0.1 as 0.1.
        WireFormat::Float => {
            Value::Text(row.try_get_unchecked::<f32, _>(index).map_err(convert_error)?.to_string())
        }
        WireFormat::Double => Value::Float(row.try_get_unchecked(index).map_err(convert_error)?),
        WireFormat::Time => {
            let time: MySqlTime = row.try_get_unchecked(index).map_err(convert_error)?;
            let sign = if time.sign().is_negative() { "-" } else { "" };
            let time_text =
                format!("{sign}{:02}:{:02}:{:02}", time.hours(), time.minutes(), time.seconds());
            Value::Text(time_text + &format_fraction(time.microseconds()))
        }
        WireFormat::Bytes if kind == Type::Bytes => Value::Bytes(bytes.to_vec()),
        WireFormat::Bytes => {
            let text = str::from_utf8(bytes)
                .map_err(|_| Error::fatal("a text column holds bytes that are not text"))?;
            return Ok(Value::parse(text, kind).unwrap_or_else(|_| Value::Other(text.to_owned())));
        }
    };
    Ok(convert_or_keep_text(value, kind))
}

/// Converts `value` to `kind`. An unrepresentable value, such as the time 838:59:59, is kept as its text.
fn convert_or_keep_text(value: Value, kind: Type) -> Value {
    if value.kind() == kind {
        return value;
    }
    value.clone().convert(kind).unwrap_or_else(|_| Value::Other(value.to_string()))
}

/// Decodes a binary date: a length byte, then the year, month, day, hour, minute, second and microsecond. Trailing zero
/// fields are omitted.
fn decode_date(bytes: &[u8], is_date_only: bool, kind: Type) -> Value {
    let mut parts = [0; 12];
    parts.iter_mut().zip(bytes).for_each(|(part, byte)| *part = *byte);
    let [_, year_low_byte, year_high_byte, month, day, hour, minute, second, micros @ ..] = parts;
    let (year, micros) =
        (u16::from_le_bytes([year_low_byte, year_high_byte]), u32::from_le_bytes(micros));
    let timestamp = NaiveDate::from_ymd_opt(year.into(), month.into(), day.into())
        .and_then(|date| date.and_hms_micro_opt(hour.into(), minute.into(), second.into(), micros));
    timestamp.and_then(|timestamp| Value::from(timestamp).convert(kind).ok()).unwrap_or_else(|| {
        let time_text = format!(" {hour:02}:{minute:02}:{second:02}{}", format_fraction(micros));
        Value::Other(format!(
            "{year:04}-{month:02}-{day:02}{}",
            if is_date_only { "" } else { &time_text }
        ))
    })
}

fn format_fraction(micros: u32) -> String {
    if micros == 0 { String::new() } else { format!(".{micros:06}") }
}
