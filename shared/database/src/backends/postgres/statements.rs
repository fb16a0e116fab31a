//! Clean-up, lookup and task statements for PostgreSQL. A list of any length is bound as one array per column.

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Column, Key, Row, Value};
use itertools::Itertools;
use sqlx::{AssertSqlSafe, Executor, PgConnection};

use super::catalog::{MONEY, get_parameter_types, get_transfer_type, prepare_statement};
use super::error::convert_error;
use super::read::{format_argument, format_literal};
use crate::backend::ValueQuery;
use crate::cleanup::CleanupStatement;
use crate::query::Query;
use crate::{Cleanup, Connection, Select};

/// Formats `values` as an array literal.
fn format_array<'a>(values: impl Iterator<Item = &'a Value>) -> String {
    let format_element = |value: &Value| match value {
        Value::Null => "NULL".to_owned(),
        _ => format!("\"{}\"", value.to_string().replace('\\', "\\\\").replace('"', "\\\"")),
    };
    format!("{{{}}}", values.map(format_element).format(","))
}

/// Returns a query that unnests one text array for each of `types`, and casts its elements to that type. `column1` is a
/// row's index.
fn build_unnest_query(
    types: &[impl AsRef<str>],
    format_array_argument: impl Fn(usize) -> String,
) -> String {
    let values = types
        .iter()
        .zip(2..)
        .map(|(name, number)| format!("text{number}::{} AS column{number}", name.as_ref()));
    // A subquery hides an array's length from the planner, which then estimates few rows and uses the table's index.
    // Otherwise it would scan up to millions of rows for every chunk.
    let arrays =
        (1..=types.len()).map(|number| format!("(SELECT {})", format_array_argument(number)));
    format!(
        "SELECT number - 1 AS column1, {} FROM unnest({}) WITH ORDINALITY AS given ({}, number)",
        values.format(", "),
        arrays.format(", "),
        (2..types.len() + 2).map(|number| format!("text{number}")).format(", "),
    )
}

/// Returns a query of `rows`, with each row's index in `column1`, and the query's arguments.
pub fn build_value_list(rows: &[Row], types: &[String]) -> (String, Vec<Value>) {
    let arrays =
        (0..types.len()).map(|index| format_array(rows.iter().map(|row| &row[index])).into());
    (build_unnest_query(types, |number| format_argument(number, "text[]")), arrays.collect())
}

/// Returns the condition that a row's key is in a list of keys. The list is passed as one array per key column, and
/// `format_array_argument(n)` returns the SQL for the nth array.
fn build_key_condition(
    cleanup: &Cleanup,
    format_array_argument: impl Fn(usize) -> String,
) -> String {
    let get_type = |column: &Column| match get_transfer_type(column) {
        name if column.declared.as_deref() == Some(MONEY) => format!("{name}::{MONEY}"),
        name => name.to_owned(),
    };
    let types = cleanup
        .key
        .iter()
        .map(|index| get_type(&cleanup.table.columns[*index].column))
        .collect_vec();
    let columns = (2..types.len() + 2).map(|number| format!("column{number}")).join(", ");
    cleanup.format_key_membership(&format!(
        "SELECT {columns} FROM ({}) AS keys",
        build_unnest_query(&types, format_array_argument)
    ))
}

fn build_key_arrays(cleanup: &Cleanup, keys: &[&Key]) -> Vec<String> {
    (0..cleanup.key.len()).map(|index| format_array(keys.iter().map(|key| &key.0[index]))).collect()
}

/// Adds `keys` to the arguments of `select`, and returns the condition that a row has one of them.
pub fn bind_keys(select: &mut Select<'_>, cleanup: &Cleanup, keys: &[&Key]) -> String {
    let offset = select.arguments.len();
    select.arguments.extend(build_key_arrays(cleanup, keys).into_iter().map(Value::from));
    build_key_condition(cleanup, |number| format_argument(offset + number, "text[]"))
}

fn build_cleanup_sql(
    cleanup: &Cleanup,
    statement: CleanupStatement,
    format_array_argument: impl Fn(usize) -> String,
) -> String {
    cleanup.build_sql(statement, "UPDATE", &build_key_condition(cleanup, format_array_argument))
}

/// Returns a query that locks the pending rows in key order, which prevents deadlocks.
fn build_lock_sql(cleanup: &Cleanup, format_array_argument: impl Fn(usize) -> String) -> String {
    let (select_sql, key) = (
        build_cleanup_sql(cleanup, CleanupStatement::Select, format_array_argument),
        cleanup.format_key_columns(),
    );
    format!("SELECT count(*) FROM ({select_sql} ORDER BY {key} FOR NO KEY UPDATE) AS locked")
}

/// Returns an EXPLAIN that needs the privileges of both the locking and the modifying statement.
pub fn build_cleanup_explain(cleanup: &Cleanup) -> String {
    let format_empty_array = |_| "'{}'::text[]".to_owned();
    let modify_sql = build_cleanup_sql(cleanup, CleanupStatement::Modify, format_empty_array);
    format!("EXPLAIN {modify_sql} AND EXISTS ({})", build_lock_sql(cleanup, format_empty_array))
}

pub async fn run_cleanup(
    session: &mut PgConnection,
    cleanup: &Cleanup,
    statement: CleanupStatement,
    keys: &[&Key],
) -> Result<u64> {
    let format_placeholder = |number| format!("${number}::text[]");
    let sql = match statement {
        CleanupStatement::Lock => build_lock_sql(cleanup, format_placeholder),
        CleanupStatement::Modify | CleanupStatement::Select => {
            build_cleanup_sql(cleanup, statement, format_placeholder)
        }
    };
    execute_uncached(session, sql, build_key_arrays(cleanup, keys)).await
}

/// Whether `column` would store `value` unchanged.
pub async fn can_store(
    connection: &mut Connection,
    column: &Column,
    value: &Value,
) -> Result<bool> {
    let (value, declared) = (format_literal(value), get_transfer_type(column));
    Ok(connection.count_rows(&format!("SELECT 1 WHERE {value}::{declared} = {value}")).await? > 0)
}

/// Executes `query`. Each parameter is bound as text and cast to the type that the server infers for it.
pub async fn run_statement(connection: &mut Connection, query: &Query) -> Result<u64> {
    let mut parameter_types = Vec::new();
    if !query.values.is_empty() {
        let statement = prepare_statement(
            connection,
            query.substitute_parameters(|number| format!("${number}")),
        )
        .await?;
        parameter_types = get_parameter_types(connection, &statement).await?;
    }
    if parameter_types.len() != query.values.len() {
        return Err(Error::fatal("this statement cannot take these parameters"));
    }
    let sql = query.substitute_parameters(|number| {
        format!("(${number}::text::{})", parameter_types[number - 1])
    });
    let execute_statement = async |session: &mut PgConnection| {
        execute_uncached(session, sql, query.values.clone()).await
    };
    connection.run_watched(execute_statement).await
}

/// Runs `sql` without caching the prepared statement, so that it is planned for these `arguments`.
async fn execute_uncached(
    session: &mut PgConnection,
    sql: String,
    arguments: Vec<String>,
) -> Result<u64> {
    let query = sqlx::query(AssertSqlSafe(sql)).persistent(false);
    let query = arguments.into_iter().fold(query, |query, argument| query.bind(argument));
    Ok(session.execute(query).await.map_err(convert_error)?.rows_affected())
}

pub async fn query_values(
    session: &mut PgConnection,
    query: &ValueQuery<'_>,
) -> Result<Vec<(i64, Option<String>)>> {
    let sql = query.build_sql("given.column1", &build_json_list(query.conversions));
    sqlx::query_as(AssertSqlSafe(sql))
        .bind(encode_json(query.rows))
        .fetch_all(session)
        .await
        .map_err(convert_error)
}

/// Returns a query of the rows in the JSON array `$1`. The planner expects 100 rows from `jsonb_array_elements`, and so
/// joins by the table's index.
fn build_json_list(conversions: &[String]) -> String {
    let values = conversions.iter().enumerate().map(|(index, conversion)| {
        format!("(element ->> {index})::{conversion} AS column{}", index + 2)
    });
    format!(
        "SELECT number - 1 AS column1, {}
         FROM jsonb_array_elements($1::text::jsonb) WITH ORDINALITY AS elements (element, number)",
        values.format(", ")
    )
}

fn encode_json(rows: &[Row]) -> String {
    let encode_row = |row: &Row| {
        row.iter().map(|value| (!value.is_null()).then(|| value.to_string())).collect_vec()
    };
    serde_json::Value::from_iter(rows.iter().map(encode_row)).to_string()
}
