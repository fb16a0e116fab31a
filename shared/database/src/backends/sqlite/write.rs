//! Writing to SQLite with multi-row statements.

use std::borrow::Borrow;

use bigdecimal::ToPrimitive;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Column, Row, Type, Value};
use futures::future::OptionFuture;
use itertools::Itertools;

use super::accumulate;
use super::arguments::Arguments;
use super::catalog::keeps_text;
use super::rows::decode_row;
use super::worker::{Worker, for_each_row};
use crate::{WriteMode, WritePlan, WriteResult};

/// The number of values to bind per statement. It amortizes the round trip to the worker thread, and is well under
/// SQLite's limit of 32,766.
pub(super) const VALUES_PER_STATEMENT: usize = 4000;

/// The number of significant decimal digits that a 64-bit float always preserves.
const FLOAT_DIGITS: u64 = 15;

pub async fn write_rows(session: &Worker, write: &WritePlan, rows: &[&Row]) -> Result<WriteResult> {
    let discarded_count = match write.policy.mode {
        WriteMode::Insert | WriteMode::Upsert => {
            execute_batches(session, write, rows, build_upsert).await?
        }
        WriteMode::Update => {
            let unmatched_indexes = find_unmatched_rows(session, write, rows).await?;
            if !unmatched_indexes.is_empty() {
                return Ok(WriteResult::Unmatched(unmatched_indexes));
            }
            execute_batches(session, write, rows, build_update).await?
        }
        WriteMode::Accumulate => {
            let (updated_rows, new_rows) = accumulate::compute_totals(session, write, rows).await?;
            let discarded_count =
                execute_batches(session, write, &updated_rows, build_upsert).await?;
            // This INSERT fails if two new keys are equal only under the table's collation. Their rows are then written
            // separately.
            discarded_count + execute_batches(session, write, &new_rows, build_insert).await?
        }
    };
    Ok(match discarded_count {
        0 => WriteResult::Complete,
        _ if discarded_count == rows.len() => WriteResult::Discarded,
        _ => WriteResult::PartlyDiscarded,
    })
}

/// Returns an EXPLAIN that needs the same indexes as `write`.
pub fn build_explain_statement(write: &WritePlan) -> String {
    format!(
        "EXPLAIN {}",
        if write.policy.mode == WriteMode::Update {
            build_update(write, 1)
        } else {
            build_upsert(write, 1)
        }
    )
}

/// Like [`build_explain_statement`], with no conflict target. Returns `None` if that statement has none either.
pub fn build_untargeted_explain(write: &WritePlan) -> Option<String> {
    let (assignments, condition) = build_assignments_and_condition(write, "excluded");
    let action = match write.policy.mode {
        WriteMode::Insert | WriteMode::Update => return None,
        _ if assignments.is_empty() => "NOTHING".to_owned(),
        _ => format!("UPDATE SET {assignments} WHERE {condition}"),
    };
    Some(format!("EXPLAIN {} ON CONFLICT DO {action}", build_insert(write, 1)))
}

fn build_insert(write: &WritePlan, row_count: usize) -> String {
    let values = (0..write.targets.len()).map(|field| build_placeholder(write, field)).join(",");
    let rows = format!(",({values})").repeat(row_count);
    let (table, column_names, rows) = (&write.table.sql, write.format_all_columns(), &rows[1..]);
    // OR ABORT overrides a table's own ON CONFLICT IGNORE or REPLACE, which would lose rows silently.
    format!("INSERT OR ABORT INTO {table} AS old ({column_names}) VALUES {rows}")
}

/// Returns the SQL for the value of `field`. If `keeps_required_column`, a statement has one row and numbered
/// placeholders, so that a null can be replaced with the value stored for that row's key.
fn build_placeholder(write: &WritePlan, field: usize) -> String {
    if !write.keeps_required_column() {
        return "?".to_owned();
    }
    let format_argument = |field: &usize| format!("${}", field + 1);
    if !write.policy.keep_existing.contains(&field) {
        return format_argument(&field);
    }
    format!(
        "coalesce({}, (SELECT {} FROM {} WHERE ({}) = ({})))",
        format_argument(&field),
        write.format_columns([field]),
        write.table.sql,
        write.format_key_columns(),
        write.policy.key.iter().map(format_argument).format(", ")
    )
}

fn build_upsert(write: &WritePlan, row_count: usize) -> String {
    let (assignments, condition) = build_assignments_and_condition(write, "excluded");
    format!(
        "{} {}",
        build_insert(write, row_count),
        write.build_on_conflict(&assignments, &condition)
    )
}

/// Returns the SET list that reads from the row with the alias `row_alias`, and the condition under which it applies.
fn build_assignments_and_condition(write: &WritePlan, row_alias: &str) -> (String, String) {
    let may_replace = write.build_replace_condition(row_alias, cast_for_comparison);
    let assignments =
        write.build_assignments(|field| write.build_new_value(row_alias, field, &may_replace));
    (assignments, write.build_update_condition(row_alias, &may_replace))
}

/// Returns an UPDATE for `row_count` input rows. Input rows that match the same stored row are ranked, because SQLite
/// would otherwise pick an arbitrary one. The rank is filtered in a CTE: if the UPDATE itself tested the rank, the
/// planner would join on it and compare every pair of rows.
fn build_update(write: &WritePlan, row_count: usize) -> String {
    let (table, old, new) = (&write.table.sql, write.qualify_key("old"), write.qualify_key("new"));
    let version_order = write.policy.newer.map(|newer| {
        cast_for_comparison(write.column(newer), write.qualify_column("new", newer))
            + " DESC NULLS LAST,"
    });
    let values = write.build_last_values("new", &old, "chunkline_position");
    let (assignments, condition) = build_assignments_and_condition(write, "new");
    format!(
        "WITH chunkline_rows (chunkline_position, {}) AS ({}),
              chunkline_newest AS MATERIALIZED (SELECT * FROM (
                  SELECT {values}, row_number() OVER (PARTITION BY {old} ORDER BY {} chunkline_position DESC) AS chunkline_rank
                  FROM chunkline_rows AS new JOIN {table} AS old ON ({old}) = ({new})) WHERE chunkline_rank = 1)
         UPDATE OR ABORT {table} AS old SET {assignments} FROM chunkline_newest AS new WHERE ({old}) = ({new}) AND {condition}",
        write.format_all_columns(),
        format_numbered_rows(row_count, write.targets.len()),
        version_order.unwrap_or_default(),
    )
}

fn cast_for_comparison(column: &Column, sql: String) -> String {
    if column.kind == Type::Decimal { format!("CAST({sql} AS NUMERIC)") } else { sql }
}

/// Returns a VALUES list of `row_count` rows, each with its index followed by `column_count` placeholders.
pub(super) fn format_numbered_rows(row_count: usize, column_count: usize) -> String {
    let placeholders = ",?".repeat(column_count);
    format!(
        "VALUES {}",
        (0..row_count).map(|row_index| format!("({row_index}{placeholders})")).format(",")
    )
}

/// Writes `rows` in batches, and returns the number of rows that a trigger discarded.
async fn execute_batches<R: Borrow<Row>>(
    session: &Worker,
    write: &WritePlan,
    rows: &[R],
    build_statement: fn(&WritePlan, usize) -> String,
) -> Result<usize> {
    let columns = write
        .columns()
        .map(|target| (&target.column.name, keeps_text(&target.storage)))
        .collect_vec();
    let prepare_statement = |rows: &[R]| {
        let iterate_values = || rows.iter().flat_map(|row| row.borrow());
        for (value, (name, keeps_text)) in iterate_values().zip(columns.iter().cycle()) {
            check_storable(value, *keeps_text)
                .map_err(|error| error.at(format!("column `{name}`")))?;
        }
        Ok::<_, Error>((build_statement(write, rows.len()), iterate_values().collect()))
    };
    if write.catalog.can_discard || write.keeps_required_column() {
        let mut discarded_count = 0;
        for row in rows {
            let (sql, arguments) = prepare_statement(std::slice::from_ref(row))?;
            let is_written = write_row(session, write, sql, arguments).await?;
            if !is_written && !is_up_to_date(session, write, row.borrow()).await? {
                discarded_count += 1;
            }
        }
        return Ok(discarded_count);
    }
    // Pipelining: the next statement is built while the previous one runs.
    let mut running_statement = None;
    for rows in rows.chunks((VALUES_PER_STATEMENT / columns.len()).max(1)) {
        let next_statement = prepare_statement(rows);
        OptionFuture::from(running_statement.take()).await.transpose()?;
        let (sql, arguments) = next_statement?;
        running_statement = Some(session.execute(sql, arguments));
    }
    OptionFuture::from(running_statement).await.transpose().map(|_| 0)
}

/// Runs a statement of one row, and returns whether it changed the table or, for a view, any table.
async fn write_row(
    session: &Worker,
    write: &WritePlan,
    sql: String,
    arguments: Arguments,
) -> Result<bool> {
    let is_view = write.catalog.is_view;
    let execute = move |connection: &rusqlite::Connection| {
        let changes_before = connection.total_changes();
        for_each_row(connection, &sql, &arguments, |_| Ok(()))?;
        Ok(if is_view {
            connection.total_changes() > changes_before
        } else {
            connection.changes() > 0
        })
    };
    session.start_operation(execute).await
}

/// Whether the table has a row with the key of `row`, and writing `row` would not change it.
async fn is_up_to_date(session: &Worker, write: &WritePlan, row: &Row) -> Result<bool> {
    if write.policy.mode == WriteMode::Insert {
        return Ok(false);
    }
    let may_replace = write.build_replace_condition("new", cast_for_comparison);
    let format_unchanged_condition = |field| {
        format!(
            " AND {} IS {}",
            write.qualify_column("old", field),
            write.build_new_value("new", field, &may_replace)
        )
    };
    let sql = format!(
        "WITH chunkline_rows (chunkline_position, {}) AS ({})
         SELECT 1 FROM chunkline_rows AS new JOIN {} AS old ON ({}) = ({}) WHERE {} IS NOT true OR true{}",
        write.format_all_columns(),
        format_numbered_rows(1, row.len()),
        write.table.sql,
        write.qualify_key("old"),
        write.qualify_key("new"),
        write.build_update_condition("new", &may_replace),
        write.get_assigned_fields().map(format_unchanged_condition).join(""),
    );
    Ok(!session.fetch(sql, row.iter().collect(), |_| Ok(())).await?.is_empty())
}

async fn find_unmatched_rows(
    session: &Worker,
    write: &WritePlan,
    rows: &[&Row],
) -> Result<Vec<usize>> {
    let missing_condition = write.qualify_column("old", write.policy.key[0]) + " IS NULL";
    let unmatched_rows = join_stored_rows(session, write, rows, "NULL", &missing_condition).await?;
    Ok(unmatched_rows.into_iter().map(|(index, _)| index).collect())
}

/// Left-joins `rows` by key to the table, which has the alias `old`. For each joined row that meets `condition`,
/// returns its index in `rows` and the values of `select_list`.
pub(super) async fn join_stored_rows(
    session: &Worker,
    write: &WritePlan,
    rows: &[impl Borrow<Row>],
    select_list: &str,
    condition: &str,
) -> Result<Vec<(usize, Row)>> {
    let (key, mut joined_rows) = (&write.policy.key, Vec::new());
    let batch_size = (VALUES_PER_STATEMENT / key.len()).max(1);
    for (batch_index, rows) in rows.chunks(batch_size).enumerate() {
        let sql = format!(
            "WITH chunkline_keys (chunkline_position, {}) AS ({})
             SELECT {select_list}, chunkline_position
             FROM chunkline_keys AS new LEFT JOIN {} AS old ON ({}) = ({}) WHERE {condition}",
            write.format_key_columns(),
            format_numbered_rows(rows.len(), key.len()),
            write.table.sql,
            write.qualify_key("old"),
            write.qualify_key("new"),
        );
        let keys =
            rows.iter().flat_map(|row| key.iter().map(|field| &row.borrow()[*field])).collect();
        for mut values in session.fetch(sql, keys, decode_row).await? {
            let Some(Value::Integer(index)) = values.pop() else {
                unreachable!("the last column is the row index")
            };
            joined_rows.push((batch_index * batch_size + index as usize, values));
        }
    }
    Ok(joined_rows)
}

fn check_storable(value: &Value, keeps_text: bool) -> Result<()> {
    match value {
        Value::Float(number) if number.is_nan() => {
            Err(Error::item("SQLite would store NaN as null"))
        }
        Value::Decimal(number) if !keeps_text && number.digits() > FLOAT_DIGITS => {
            let is_integer = number.fractional_digit_count() == 0 && number.to_i64().is_some();
            if is_integer || number.normalized().digits() <= FLOAT_DIGITS {
                return Ok(());
            }
            Err(Error::item(format!(
                "SQLite would round {value}; declare the column as DECIMAL TEXT"
            )))
        }
        _ => Ok(()),
    }
}
