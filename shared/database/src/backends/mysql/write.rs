//! Writing rows with multi-row INSERT statements.

use std::sync::LazyLock;

use bigdecimal::BigDecimal;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Merge, Row, Value, estimate_size};
use itertools::Itertools;
use regex::Regex;
use sqlx::{AssertSqlSafe, Executor, MySqlConnection};

use super::error::convert_error;
use super::literal::{format_literal, write_literal};
use super::statement::{
    MAX_BATCH_BYTES, format_length_error, get_max_statement_length, split_batches,
};
use super::types::get_base_type;
use super::update;
use crate::{ConflictPolicy, WriteMode, WritePlan, WriteResult};

/// The maximum size of a VALUES list. The server makes several passes over a VALUES list, and is much faster if the
/// list fits in the CPU cache.
pub(super) const MAX_VALUES_LIST_BYTES: usize = 16 << 10;

pub async fn write_rows(
    session: &mut MySqlConnection,
    write: &WritePlan,
    rows: &[&Row],
) -> Result<WriteResult> {
    let mut row_order = (0..rows.len()).collect_vec();
    // Foreign keys are checked row by row, so parents must stay before their children.
    if write.policy.mode != WriteMode::Insert && write.get_self_references().is_empty() {
        // A consistent lock order prevents deadlocks. Rows whose keys a collation may treat as equal keep their order.
        row_order.sort_by_cached_key(|row| {
            let key = write.policy.key.iter().map(|index| rows[*row][*index].to_string());
            key.map(|part| part.trim_end().to_lowercase()).collect_vec()
        });
    }
    let rows: Vec<String> =
        row_order.iter().map(|row| format_row(write, rows[*row])).try_collect()?;
    if write.policy.mode == WriteMode::Update {
        let unmatched_indexes = update::update_rows(session, write, &rows).await?;
        return Ok(match unmatched_indexes.is_empty() {
            true => WriteResult::Complete,
            false => WriteResult::Unmatched(
                unmatched_indexes.iter().map(|index| row_order[*index]).collect(),
            ),
        });
    }
    // The query of `build_stored_value_query` does not see the earlier rows of the same statement, so if
    // `keeps_required_column`, each statement has one row.
    let list_bytes = if write.keeps_required_column() { 0 } else { MAX_VALUES_LIST_BYTES };
    execute_batches(session, &rows, list_bytes, |rows| build_insert(write, rows)).await?;
    Ok(WriteResult::Complete)
}

/// Splits `rows` into VALUES lists of at most `list_bytes`, or of one row, and runs `build_statement(list)` for each.
/// Several statements share a round trip.
pub(super) async fn execute_batches(
    session: &mut MySqlConnection,
    rows: &[String],
    list_bytes: usize,
    build_statement: impl Fn(&str) -> String,
) -> Result<()> {
    let available_bytes =
        get_max_statement_length(session).await?.saturating_sub(build_statement("").len());
    if let Some(row) = rows.iter().find(|row| row.len() > available_bytes) {
        return Err(Error::item(format_length_error("the row", row)));
    }
    let statements = split_batches(rows, available_bytes.min(list_bytes))
        .map(|rows| build_statement(&rows.join(",")));
    for statements in split_batches(&statements.collect_vec(), available_bytes.min(MAX_BATCH_BYTES))
    {
        session.execute(AssertSqlSafe(statements.join(";"))).await.map_err(convert_error)?;
    }
    Ok(())
}

/// Returns a script that needs the same privileges as `write`, but writes no rows.
pub fn build_explain_statement(write: &WritePlan) -> String {
    if write.policy.mode == WriteMode::Update {
        return format!(
            "{}; EXPLAIN {}",
            update::build_staging_table_script(write),
            update::build_update_statement(write)
        );
    }
    let nulls = format!("({})", write.columns().map(|_| "NULL").join(","));
    format!("EXPLAIN {}", build_insert(write, &nulls))
}

fn build_insert(write: &WritePlan, rows: &str) -> String {
    let (table, column_names) = (&write.table.sql, write.format_all_columns());
    format!("INSERT INTO {table} ({column_names}) VALUES {rows} {}", build_on_duplicate(write))
}

/// Returns the ON DUPLICATE KEY clause. Rows are applied in order, so among rows with equal keys the one with the
/// greatest `newer` value wins. On a tie, or without a `newer` column, the last row wins.
fn build_on_duplicate(write: &WritePlan) -> String {
    let ConflictPolicy { mode, key, newer, merges, keep_existing } = &write.policy;
    if *mode == WriteMode::Insert {
        return String::new();
    }
    let condition = newer
        .map(|newer| format!("{0} IS NULL OR VALUES({0}) >= {0}", write.format_columns([newer])));
    let format_assignment = |index: usize| {
        let old = write.format_columns([index]);
        let new = format!("VALUES({old})");
        let format_merge = |merged_value: String| format!("coalesce({merged_value}, {old}, {new})");
        let value = match (merges[index], &condition) {
            (Some(Merge::Add), _) => format_merge(format!("{old} + {new}")),
            (Some(Merge::Min), _) => format_merge(format!("least({old}, {new})")),
            (Some(Merge::Max), _) => format_merge(format!("greatest({old}, {new})")),
            _ if keep_existing.contains(&index) => format!("coalesce({new}, {old})"),
            (None, Some(condition)) => format!("IF({condition}, {new}, {old})"),
            (None, None) => new,
        };
        format!("{old} = {value}")
    };
    let assignments = write
        .get_assigned_fields()
        // Each assignment sees the previous ones, so the `newer` column is assigned last.
        .sorted_by_key(|index| Some(*index) == *newer)
        .map(format_assignment)
        .join(", ");
    match assignments.is_empty() {
        true => format!("ON DUPLICATE KEY UPDATE {0} = {0}", write.format_columns([key[0]])),
        false => format!("ON DUPLICATE KEY UPDATE {assignments}"),
    }
}

fn format_row(write: &WritePlan, row: &Row) -> Result<String> {
    let mut sql = String::with_capacity(estimate_size(row));
    for (index, (value, target)) in row.iter().zip(write.columns()).enumerate() {
        if let Some(reason) = find_silent_change(value, &target.storage) {
            let (name, value) = (&target.column.name, value.excerpt());
            return Err(Error::item(format!("column `{name}`: {value} {reason}")));
        }
        sql.push(if sql.is_empty() { '(' } else { ',' });
        // The server checks NOT NULL before it detects a duplicate key, so a null is replaced with the stored value.
        match value.is_null() && !target.nullable && !write.policy.is_replaced(index) {
            true => sql += &build_stored_value_query(write, row, index),
            false => write_literal(value, &mut sql),
        }
    }
    Ok(sql + ")")
}

/// Returns a subquery for the stored value at `index` for the key of `row`. The query is wrapped in a derived table,
/// because MySQL does not let a subquery read the INSERT's target table directly.
fn build_stored_value_query(write: &WritePlan, row: &Row, index: usize) -> String {
    let format_equality = |index: &usize| {
        format!("{} = {}", write.format_columns([*index]), format_literal(&row[*index]))
    };
    let (name, key) =
        (write.format_columns([index]), write.policy.key.iter().map(format_equality).join(" AND "));
    // Without the lock, the stored value could overwrite one that is committed meanwhile.
    let lock = if write.policy.keep_existing.contains(&index) { " FOR UPDATE" } else { "" };
    format!(
        "(SELECT * FROM (SELECT {name} FROM {} WHERE {key} LIMIT 1{lock}) AS kept)",
        write.table.sql
    )
}

/// Returns why even a strict server would silently change `value`, if it would.
fn find_silent_change(value: &Value, storage: &str) -> Option<&'static str> {
    let has_base_type =
        |expected: &str| storage.starts_with(expected) && get_base_type(storage) == expected;
    match value {
        Value::Float(number) if !number.is_finite() => Some("is not a number that MySQL has"),
        Value::Float(number)
            if has_base_type("float") && *number != 0.0 && *number as f32 == 0.0 =>
        {
            Some("is too small for a FLOAT")
        }
        Value::Integer(1..=99) if has_base_type("year") => Some("would be given a century"),
        Value::Integer(..=-1) if has_base_type("bit") => Some("is negative"),
        Value::Text(label)
            if (has_base_type("enum") || has_base_type("set"))
                && label.trim().parse::<u64>().is_ok()
                && !storage.contains(&format!("'{label}'")) =>
        {
            Some("is not one of its labels")
        }
        Value::Json(json) if has_base_type("json") && !are_numbers_lossless(json) => {
            Some("has a number that MySQL's JSON would round; use a LONGTEXT column")
        }
        _ => None,
    }
}

/// Whether every number in `json` is stored exactly. MySQL stores any number but a 64-bit integer as a float.
fn are_numbers_lossless(json: &str) -> bool {
    static STRING_OR_LONG_NUMBER: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#""(?:[^"\\]|\\.)*"|[-+.0-9eE]{16,}"#).expect("a valid pattern")
    });
    STRING_OR_LONG_NUMBER.find_iter(json).map(|token_match| token_match.as_str()).all(|token| {
        let as_float = || token.parse::<f64>().ok()?.to_string().parse::<BigDecimal>().ok();
        token.starts_with('"')
            || token.parse::<i64>().is_ok()
            || token.parse::<u64>().is_ok()
            || as_float() == token.parse().ok()
    })
}
