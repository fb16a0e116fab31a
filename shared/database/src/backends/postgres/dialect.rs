//! PostgreSQL's SQL dialect.

use chunkline_core::error::Result;
use chunkline_core::item::{Key, Row, Type, Value};
use sqlparser::dialect::PostgreSqlDialect;

use super::{read, statements};
use crate::dialect::{DynamicTyping, LocalTime, format_on_conflict, quote_with};
use crate::summary::is_grouped_as_text;
use crate::{Dialect, Relation, Select, TableColumn};

#[derive(Debug)]
pub struct Postgres;

impl Dialect for Postgres {
    fn name(&self) -> &'static str {
        "postgres"
    }

    fn grammar(&self) -> &'static dyn sqlparser::dialect::Dialect {
        &PostgreSqlDialect {}
    }

    fn quote(&self, name: &str) -> String {
        quote_with("\"", name)
    }

    fn format_literal(&self, value: &Value) -> String {
        read::format_literal(value)
    }

    fn clock(&self) -> &'static str {
        "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint"
    }

    fn get_async_commit_statement(&self) -> Option<&'static str> {
        Some("SET LOCAL synchronous_commit = off")
    }

    fn cast_to_integer(&self, expression: &str) -> String {
        format!("CAST({expression} AS BIGINT)")
    }

    fn cast_to_text(&self, expression: &str, kind: Type) -> (String, Type) {
        (format!("CAST({expression} AS TEXT)"), kind)
    }

    fn format_upsert_clause(&self, key: &[&str], columns: &[&str]) -> String {
        format_on_conflict(key, columns)
    }

    fn format_selected_column(&self, relation: &Relation, index: usize) -> String {
        read::cast_for_decoding(relation.column(index), &relation.columns[index])
    }

    fn format_grouped_column(&self, relation: &Relation, index: usize) -> String {
        let collation =
            if is_grouped_as_text(relation.columns[index].kind) { " COLLATE \"C\"" } else { "" };
        self.format_selected_column(relation, index) + collation
    }

    fn format_measured_column(&self, relation: &Relation, index: usize) -> String {
        let cast = if relation.columns[index].kind == Type::Bool { "::int::bigint" } else { "" };
        self.format_selected_column(relation, index) + cast
    }

    fn format_hash_sum(&self, columns: &[String]) -> Option<String> {
        Some(format!(
            "CAST(mod(sum(hashtextextended(CAST(ROW({}) AS text), 0)) + count(*) * 18446744073709551616, \
             18446744073709551616) AS text)",
            columns.join(", ")
        ))
    }

    /// Does nothing, because PostgreSQL preserves a subquery's order.
    fn preserve_order(&self, _: &mut Select<'_>, _: &str) {}

    /// A scan's order is not repeatable: it may start at any block, or run in parallel.
    fn scan_order(&self) -> Option<&'static str> {
        Some("ORDER BY ROW(source.*)::text COLLATE \"C\"")
    }

    fn bind_value(&self, select: &mut Select<'_>, value: &Value, index: usize) -> String {
        select.arguments.push(value.clone());
        read::format_column_argument(select.arguments.len(), &select.relation.columns[index])
    }

    fn compare_key(
        &self,
        select: &mut Select<'_>,
        key: &[usize],
        operator: &str,
        bound: &Key,
    ) -> String {
        select.compare_row_values(key, operator, bound)
    }

    fn match_keys(&self, select: &mut Select<'_>, key: &[usize], keys: &[Key]) -> String {
        select.match_row_values(key, keys)
    }

    fn build_value_list(&self, rows: &[Row], conversions: &[String]) -> (String, Vec<Value>) {
        statements::build_value_list(rows, conversions)
    }

    fn is_pageable(&self, _: &TableColumn) -> bool {
        true
    }

    fn max_sort_length(&self) -> Option<usize> {
        None
    }

    fn max_decimal_digits(&self) -> Option<u64> {
        None
    }

    fn check_task_statement(&self, _: &[&str], _: &str) -> Result<()> {
        Ok(())
    }

    fn local_time(&self) -> Option<&'static dyn LocalTime> {
        None
    }

    fn dynamic_typing(&self) -> Option<&'static dyn DynamicTyping> {
        None
    }
}
