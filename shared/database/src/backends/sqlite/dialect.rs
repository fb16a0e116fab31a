//! SQLite's SQL dialect.

use chunkline_core::error::Result;
use chunkline_core::item::{Column, Key, Row, Type, Value};
use sqlparser::dialect::SQLiteDialect;

use super::{rows, write};
use crate::dialect::{DynamicTyping, LocalTime, format_on_conflict, quote_with};
use crate::{Dialect, Relation, Select, TableColumn};

#[derive(Debug)]
pub struct Sqlite;

impl Dialect for Sqlite {
    fn name(&self) -> &'static str {
        "sqlite"
    }

    fn grammar(&self) -> &'static dyn sqlparser::dialect::Dialect {
        &SQLiteDialect {}
    }

    fn quote(&self, name: &str) -> String {
        quote_with("\"", name)
    }

    fn format_literal(&self, value: &Value) -> String {
        rows::format_literal(value)
    }

    fn clock(&self) -> &'static str {
        "CAST(unixepoch('subsec') * 1000000 AS INTEGER)"
    }

    fn get_async_commit_statement(&self) -> Option<&'static str> {
        None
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
        relation.column(index)
    }

    fn format_grouped_column(&self, relation: &Relation, index: usize) -> String {
        relation.column(index) + " COLLATE BINARY"
    }

    fn format_measured_column(&self, relation: &Relation, index: usize) -> String {
        relation.column(index)
    }

    fn format_hash_sum(&self, _: &[String]) -> Option<String> {
        None
    }

    fn preserve_order(&self, select: &mut Select<'_>, query: &str) {
        query.clone_into(&mut select.sql);
    }

    fn scan_order(&self) -> Option<&'static str> {
        None
    }

    fn bind_value(&self, select: &mut Select<'_>, value: &Value, _: usize) -> String {
        select.arguments.push(value.clone());
        format!("${}", select.arguments.len())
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
        (write::format_numbered_rows(rows.len(), conversions.len()), rows.concat())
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
        Some(&Self)
    }
}

impl DynamicTyping for Sqlite {
    /// `unixepoch` accepts text with any offset, Unix times and Julian days.
    fn format_unix_time(&self, column: &str) -> String {
        format!("unixepoch({column}, 'auto', 'subsec')")
    }

    fn format_has_zone(&self, column: &str) -> String {
        format!("typeof({column}) <> 'text' OR {column} GLOB '*[Zz]' OR {column} GLOB '*[+-]??:??'")
    }

    fn restore_types(&self, values: &mut [Value], columns: &[Column]) {
        values
            .iter_mut()
            .zip(columns)
            .for_each(|(value, column)| rows::restore_type(value, column.kind));
    }
}
