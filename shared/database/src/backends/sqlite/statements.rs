//! Clean-up, lookup and task statements for SQLite.

use chunkline_core::error::Result;
use chunkline_core::item::Key;
use itertools::Itertools;

use super::arguments::parse_parameter;
use super::error::convert_error;
use super::worker::Worker;
use super::write::{VALUES_PER_STATEMENT, format_numbered_rows};
use crate::backend::ValueQuery;
use crate::cleanup::CleanupStatement;
use crate::query::Query;
use crate::{Cleanup, Connection, Select};

pub async fn query_values(
    session: &Worker,
    query: &ValueQuery<'_>,
) -> Result<Vec<(i64, Option<String>)>> {
    let sql = query.build_sql(
        "given.column1",
        &format_numbered_rows(query.rows.len(), query.conversions.len()),
    );
    let arguments = query.rows.iter().flatten().collect();
    session.fetch(sql, arguments, |row| row.try_into().map_err(convert_error)).await
}

/// Returns the condition that a row has one of `key_count` keys, whose values are arguments.
fn build_key_condition(cleanup: &Cleanup, key_count: usize) -> String {
    let key_column_count = cleanup.key.len();
    let columns = (2..key_column_count + 2).map(|number| format!("column{number}")).join(", ");
    cleanup.format_key_membership(&format!(
        "SELECT {columns} FROM ({})",
        format_numbered_rows(key_count, key_column_count)
    ))
}

/// Returns the maximum number of keys per statement.
pub fn get_batch_size(cleanup: &Cleanup) -> usize {
    (VALUES_PER_STATEMENT / cleanup.key.len()).max(1)
}

/// Adds `keys` to the arguments of `select`, and returns the condition that a row has one of them.
pub fn bind_keys(select: &mut Select<'_>, cleanup: &Cleanup, keys: &[&Key]) -> String {
    select.arguments.extend(keys.iter().flat_map(|key| &key.0).cloned());
    build_key_condition(cleanup, keys.len())
}

fn build_cleanup_sql(cleanup: &Cleanup, statement: CleanupStatement, key_count: usize) -> String {
    // A table's own ON CONFLICT REPLACE would delete other rows.
    cleanup.build_sql(statement, "UPDATE OR ABORT", &build_key_condition(cleanup, key_count))
}

pub fn build_cleanup_explain(cleanup: &Cleanup) -> String {
    format!("EXPLAIN {}", build_cleanup_sql(cleanup, CleanupStatement::Modify, 1))
}

pub async fn run_cleanup(
    session: &Worker,
    cleanup: &Cleanup,
    statement: CleanupStatement,
    keys: &[&Key],
) -> Result<u64> {
    let mut row_count = 0;
    for keys in keys.chunks(get_batch_size(cleanup)) {
        let sql = build_cleanup_sql(cleanup, statement, keys.len());
        let keys = keys.iter().flat_map(|key| &key.0).collect();
        row_count += match statement {
            CleanupStatement::Modify => session.execute(sql, keys).await?,
            CleanupStatement::Select => session.fetch(sql, keys, |_| Ok(())).await?.len() as u64,
            CleanupStatement::Lock => return Ok(0),
        };
    }
    Ok(row_count)
}

pub async fn run_statement(connection: &mut Connection, query: &Query) -> Result<u64> {
    let values = query.values.iter().map(|value| parse_parameter(value)).collect_vec();
    let sql = query.substitute_parameters(|number| format!("${number}"));
    let execute_statement =
        async |session: &mut Worker| session.execute(sql, values.iter().collect()).await;
    connection.run_watched(execute_statement).await
}
