//! The SQL dialect of MySQL and MariaDB.

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Key, Row, Type, Value};
use itertools::Itertools;
use sqlparser::dialect::MySqlDialect;

use super::literal::format_literal;
use super::{lookup, read, task, timestamp, types};
use crate::dialect::{DynamicTyping, LocalTime, quote_with};
use crate::summary::is_grouped_as_text;
use crate::{Dialect, Relation, Select, TableColumn};

/// The dialect of MySQL and MariaDB.
#[derive(Debug)]
pub struct Mysql;

impl Dialect for Mysql {
    fn name(&self) -> &'static str {
        "mysql"
    }

    fn grammar(&self) -> &'static dyn sqlparser::dialect::Dialect {
        &MySqlDialect {}
    }

    fn quote(&self, name: &str) -> String {
        quote_with("`", name)
    }

    fn format_literal(&self, value: &Value) -> String {
        format_literal(value)
    }

    fn clock(&self) -> &'static str {
        "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"
    }

    fn get_async_commit_statement(&self) -> Option<&'static str> {
        None
    }

    fn cast_to_integer(&self, expression: &str) -> String {
        format!("CAST({expression} AS SIGNED)")
    }

    /// An instant is formatted in UTC without an offset, so its returned type is `Type::Timestamp`.
    fn cast_to_text(&self, expression: &str, kind: Type) -> (String, Type) {
        (
            format!("CAST({expression} AS CHAR)"),
            if kind == Type::Instant { Type::Timestamp } else { kind },
        )
    }

    fn format_upsert_clause(&self, _: &[&str], columns: &[&str]) -> String {
        let assignments = columns.iter().map(|column| format!("{column} = VALUES({column})"));
        format!("ON DUPLICATE KEY UPDATE {}", assignments.format(", "))
    }

    fn format_selected_column(&self, relation: &Relation, index: usize) -> String {
        relation.format_zone_independent(index)
    }

    fn format_grouped_column(&self, relation: &Relation, index: usize) -> String {
        match is_grouped_as_text(relation.columns[index].kind) {
            true => format!("CAST(CONVERT({} USING utf8mb4) AS BINARY)", relation.column(index)),
            false => relation.format_zone_independent(index),
        }
    }

    fn format_measured_column(&self, relation: &Relation, index: usize) -> String {
        relation.format_zone_independent(index)
    }

    fn format_hash_sum(&self, columns: &[String]) -> Option<String> {
        Some(format!(
            "CAST(mod(sum(CAST(conv(left(sha2(concat_ws(x'00', {}), 256), 16), 16, 10) AS UNSIGNED)), \
             18446744073709551616) AS CHAR)",
            columns.iter().map(|column| format!("CAST({column} AS BINARY)")).format(", ")
        ))
    }

    /// MariaDB ignores the ORDER BY of a subquery, so `query` is wrapped in one only if TIMESTAMP columns must be
    /// converted.
    fn preserve_order(&self, select: &mut Select<'_>, query: &str) {
        select.sql = match select.relation.local_time_columns.is_empty() {
            true => query.to_owned(),
            false => select.sql.replacen(query, &read::preserve_order(query), 1),
        };
    }

    fn scan_order(&self) -> Option<&'static str> {
        None
    }

    fn bind_value(&self, _: &mut Select<'_>, value: &Value, _: usize) -> String {
        format_literal(value)
    }

    /// Expands the comparison column by column, because MySQL uses no index for a row comparison such as
    /// `(a, b) > (1, 2)`.
    fn compare_key(
        &self,
        select: &mut Select<'_>,
        key: &[usize],
        operator: &str,
        bound: &Key,
    ) -> String {
        key.iter().zip(&bound.0).rfold(String::new(), |remaining_condition, (index, value)| {
            let compare = |operator| select.relation.compare_literal(*index, operator, value);
            match &*remaining_condition {
                "" => compare(operator),
                _ => format!(
                    "({} OR {} AND {remaining_condition})",
                    compare(&operator[..1]),
                    compare("=")
                ),
            }
        })
    }

    /// Uses OR because, with `(a, b) IN (…)`, MariaDB fails to match text if the column has another character set.
    fn match_keys(&self, select: &mut Select<'_>, key: &[usize], keys: &[Key]) -> String {
        let mut conditions = keys.iter().map(|values| {
            let pairs = key.iter().zip(&values.0);
            pairs
                .map(|(index, value)| select.relation.compare_literal(*index, "=", value))
                .join(" AND ")
        });
        format!("({})", conditions.join(" OR "))
    }

    fn build_value_list(&self, rows: &[Row], conversions: &[String]) -> (String, Vec<Value>) {
        (lookup::build_value_list(rows, conversions), Vec::new())
    }

    fn is_pageable(&self, column: &TableColumn) -> bool {
        types::is_pageable(&column.storage)
    }

    fn max_sort_length(&self) -> Option<usize> {
        Some(read::MAX_SORT_KEY_BYTES)
    }

    fn max_decimal_digits(&self) -> Option<u64> {
        Some(types::MAX_DIGITS.cast_unsigned())
    }

    fn check_task_statement(&self, words: &[&str], verb: &str) -> Result<()> {
        if task::stays_in_transaction(words) {
            return Ok(());
        }
        Err(Error::fatal(format!(
            "MySQL may commit at this {verb}, apart from the step's completion; a task there can only \
             change rows and use temporary tables, so write DELETE for TRUNCATE, and alter tables outside the job"
        )))
    }

    fn local_time(&self) -> Option<&'static dyn LocalTime> {
        Some(&Self)
    }

    fn dynamic_typing(&self) -> Option<&'static dyn DynamicTyping> {
        None
    }
}

impl LocalTime for Mysql {
    fn applies_to(&self, column: &TableColumn) -> bool {
        timestamp::is_timestamp(column)
    }

    fn convert_to_utc(&self, column: &str) -> String {
        timestamp::convert_to_utc(column)
    }

    fn convert_to_local(&self, utc: &str) -> String {
        timestamp::convert_to_local(utc)
    }

    fn compare_with_utc(&self, column: &str, operator: &str, utc: &str) -> String {
        timestamp::compare_timestamp(column, operator, utc)
    }
}
