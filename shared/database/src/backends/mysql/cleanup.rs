//! Deletes or marks rows in batches, selected by key.

use chunkline_core::error::Result;
use chunkline_core::item::{Key, Value};
use itertools::Itertools;
use sqlx::{AssertSqlSafe, Executor, MySqlConnection};

use super::error::convert_error;
use super::literal::format_literal;
use super::timestamp::is_timestamp;
use super::types::get_base_type;
use crate::cleanup::CleanupStatement;
use crate::{Cleanup, TableColumn};

/// With many more keys, the server may use a full scan and compare each row with each composite key.
pub const KEYS_PER_STATEMENT: usize = 500;

pub fn build_cleanup_explain(cleanup: &Cleanup) -> String {
    format!("EXPLAIN {}", cleanup.build_sql(CleanupStatement::Modify, "UPDATE", "false"))
}

pub fn build_key_condition(cleanup: &Cleanup, keys: &[&Key]) -> String {
    if let [key_index] = cleanup.key[..]
        && !is_timestamp(&cleanup.table.columns[key_index])
    {
        return cleanup
            .format_key_membership(&keys.iter().map(|key| format_literal(&key.0[0])).join(","));
    }
    // Uses OR because, with `(a, b) IN (…)`, MariaDB fails to match text if the column has another character set.
    let mut conditions = keys.iter().map(|key| {
        let pairs = cleanup.key.iter().zip(&key.0);
        pairs.map(|(index, value)| cleanup.table.format_equality(*index, value)).join(" AND ")
    });
    conditions.join(" OR ")
}

pub async fn run_cleanup(
    session: &mut MySqlConnection,
    cleanup: &Cleanup,
    statement: CleanupStatement,
    keys: &[&Key],
) -> Result<u64> {
    let mut row_count = 0;
    for keys in keys.chunks(KEYS_PER_STATEMENT) {
        let sql = cleanup.build_sql(statement, "UPDATE", &build_key_condition(cleanup, keys));
        row_count += match statement {
            CleanupStatement::Modify => {
                session.execute(AssertSqlSafe(sql)).await.map_err(convert_error)?.rows_affected()
            }
            CleanupStatement::Select => {
                session.fetch_all(AssertSqlSafe(sql)).await.map_err(convert_error)?.len() as u64
            }
            CleanupStatement::Lock => session
                .fetch_all(AssertSqlSafe(sql + " FOR UPDATE"))
                .await
                .map_err(convert_error)?
                .len() as u64,
        };
    }
    Ok(row_count)
}

/// Whether the column would store `value` unchanged. This is computed from the column's type, because the server
/// validates a value only when it is written.
pub fn can_store_losslessly(
    TableColumn { storage, scale, .. }: &TableColumn,
    value: &Value,
) -> bool {
    let bit_width = match (value, get_base_type(storage)) {
        (Value::Text(label), "enum") => {
            return storage.contains(&format!("'{}'", label.replace('\'', "''")));
        }
        (Value::Text(text), "char" | "varchar") => {
            let length = storage.split(['(', ')']).nth(1).and_then(|length| length.parse().ok());
            return length.is_none_or(|length| text.chars().count() <= length);
        }
        (Value::Decimal(number), _) => {
            return scale.is_none_or(|scale| number.with_scale(scale) == *number);
        }
        (_, "tinyint") => 8,
        (_, "smallint") => 16,
        (_, "mediumint") => 24,
        (_, "int") => 32,
        _ => return true,
    };
    let min = if storage.contains("unsigned") { 0 } else { -(1 << (bit_width - 1)) };
    !matches!(value, Value::Integer(number) if !(min..min + (1 << bit_width)).contains(number))
}
