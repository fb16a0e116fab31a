//! Writing by COPY, directly into the table or through a temporary staging table.

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Merge, Row, Type, Value};
use itertools::Itertools;
use sqlx::{AssertSqlSafe, Executor, PgConnection};
use xxhash_rust::xxh3::xxh3_64;

use super::binary::{self, BinaryFormat};
use super::catalog::get_transfer_type;
use super::dialect::Postgres;
use super::discarded;
use super::error::convert_error;
use crate::{Dialect, WriteMode, WritePlan, WriteResult};

/// The server processes one COPY buffer while the next is encoded, and both fit in the CPU cache.
const COPY_BUFFER_BYTES: usize = 128 << 10;

pub async fn write_rows(
    session: &mut PgConnection,
    write: &WritePlan,
    rows: &[&Row],
) -> Result<WriteResult> {
    let initial_routed_counts = discarded::count_routed_rows(session, write).await?;
    let (written_count, staged_query) = if uses_staging_table(write) {
        let (staging_table, script) = build_staging_table_script(write, "DELETE FROM");
        session.execute(AssertSqlSafe(script)).await.map_err(convert_error)?;
        copy_rows(session, &staging_table, write, rows).await?;
        if write.policy.mode == WriteMode::Update {
            let unmatched_indexes = lock_matching_rows(session, write, &staging_table).await?;
            if !unmatched_indexes.is_empty() {
                return Ok(WriteResult::Unmatched(unmatched_indexes));
            }
        }
        let staged_query = build_staged_query(write, &staging_table);
        let result = session
            .execute(AssertSqlSafe(build_statement(write, &staged_query)))
            .await
            .map_err(convert_error)?;
        (result.rows_affected(), Some(staged_query))
    } else {
        (copy_rows(session, &write.table.sql, write, rows).await?, None)
    };
    let counts = discarded::RowCounts {
        input_count: rows.len() as u64,
        written_count,
        initial_routed_counts,
    };
    discarded::classify_write(session, write, counts, staged_query).await
}

pub fn uses_staging_table(write: &WritePlan) -> bool {
    write.policy.mode != WriteMode::Insert || write.table.needs_insert
}

/// Returns the staging table's name, and a script that creates it and empties it with `empty_command`.
pub fn build_staging_table_script(write: &WritePlan, empty_command: &str) -> (String, String) {
    let columns = write
        .columns()
        .map(|target| {
            format!("{} {}", Postgres.quote(&target.column.name), get_transfer_type(&target.column))
        })
        .join(", ");
    // One table per column list, kept for the session: one table per transaction would bloat the catalog.
    let staging_table = format!("chunkline_stage_{:x}", xxh3_64(columns.as_bytes()));
    let script = format!(
        "CREATE TEMPORARY TABLE IF NOT EXISTS {staging_table}
             ({columns}, chunkline_order bigint GENERATED ALWAYS AS IDENTITY (CACHE 100000))
             ON COMMIT DELETE ROWS;
         {empty_command} {staging_table}"
    );
    (staging_table, script)
}

/// Returns the key columns of the staged row with the alias `row_alias`, in the collations of the table's columns.
fn build_staged_key(write: &WritePlan, row_alias: &str) -> String {
    let collate_field = |field: &usize| {
        let collation = write.catalog.comparisons[field].collation.as_deref();
        write.qualify_column(row_alias, *field)
            + &collation.map_or_default(|name| format!(" COLLATE {name}"))
    };
    write.policy.key.iter().map(collate_field).join(", ")
}

/// Locks the rows that an update will change, in the order of their keys, and returns the indexes of
/// the staged rows that match none.
async fn lock_matching_rows(
    session: &mut PgConnection,
    write: &WritePlan,
    staging_table: &str,
) -> Result<Vec<usize>> {
    let (table, old, new) = (&write.table.sql, write.qualify_key("old"), write.qualify_key("new"));
    // DISTINCT removes no row. It makes the planner expect few rows, and so use the table's index.
    let unmatched_sql = format!(
        "WITH new AS (SELECT DISTINCT ON (chunkline_order) {new},
                             row_number() OVER (ORDER BY chunkline_order) - 1 AS chunkline_position
                      FROM {staging_table} AS new),
              matched AS (SELECT chunkline_position FROM {table} AS old JOIN new ON ({old}) = ({new})
                          ORDER BY {old} FOR NO KEY UPDATE OF old)
         SELECT chunkline_position FROM new EXCEPT TABLE matched"
    );
    let unmatched_indexes: Vec<i64> = sqlx::query_scalar(AssertSqlSafe(unmatched_sql))
        .fetch_all(session)
        .await
        .map_err(convert_error)?;
    Ok(unmatched_indexes.into_iter().map(|index| index as usize).collect())
}

/// Returns a query of the rows in `staging_table`. An upsert or update may not affect a row twice, so rows with equal
/// keys are merged. Sorting by key gives a consistent lock order, which prevents deadlocks.
fn build_staged_query(write: &WritePlan, staging_table: &str) -> String {
    if write.policy.mode == WriteMode::Insert {
        return format!(
            "SELECT {} FROM {staging_table} ORDER BY chunkline_order",
            write.format_all_columns()
        );
    }
    let key = build_staged_key(write, "staged");
    let values = write.columns().enumerate().map(|(index, target)| {
        let value = write.qualify_column("staged", index);
        let format_window_aggregate = |function| format!("{function}({value}) OVER (PARTITION BY {key})");
        let (combined, lock) = match write.policy.merges[index] {
            // Without the lock, the stored value could overwrite one that is committed meanwhile.
            None if write.policy.keep_existing.contains(&index) => {
                (write.build_last_value("staged", index, &key, "chunkline_order"), " FOR NO KEY UPDATE")
            }
            None => return value,
            Some(Merge::Add) => return format_window_aggregate("sum"),
            Some(Merge::Min) => (format_window_aggregate("min"), ""),
            Some(Merge::Max) => (format_window_aggregate("max"), ""),
        };
        if target.nullable {
            return combined;
        }
        // The server checks NOT NULL before it detects a conflict, so a null is replaced with the stored value.
        let (table, stored_value) = (&write.table.sql, write.qualify_column("kept", index));
        let stored_key = write.qualify_key("kept");
        format!(
            "coalesce({combined}, (SELECT {stored_value} FROM {table} AS kept WHERE ({stored_key}) = ({key}) LIMIT 1{lock}))"
        )
    });
    let version_order =
        write.policy.newer.map(|newer| write.qualify_column("staged", newer) + " DESC NULLS LAST,");
    format!(
        "SELECT DISTINCT ON ({key}) {} FROM {staging_table} AS staged ORDER BY {key}, {} chunkline_order DESC",
        values.format(", "),
        version_order.unwrap_or_default()
    )
}

/// Returns an EXPLAIN that needs the same privileges and indexes as `write`.
pub fn build_explain_statement(write: &WritePlan) -> String {
    let nulls = write
        .columns()
        .map(|target| format!("NULL::{}", get_transfer_type(&target.column)))
        .join(", ");
    format!("EXPLAIN {}", build_statement(write, &format!("SELECT {nulls} WHERE false")))
}

fn build_statement(write: &WritePlan, rows_query: &str) -> String {
    let (table, column_names) = (&write.table.sql, write.format_all_columns());
    let row_alias = if write.policy.mode == WriteMode::Update { "new" } else { "excluded" };
    let condition = build_condition(write, row_alias);
    let assignments = write.build_assignments(|index| build_new_value(write, row_alias, index));
    if write.policy.mode == WriteMode::Update {
        let (old, new) = (write.qualify_key("old"), write.qualify_key("new"));
        return format!(
            "UPDATE {table} AS old SET {assignments} FROM ({rows_query}) AS new ({column_names})
             WHERE ({old}) = ({new}) AND {condition}"
        );
    }
    let on_conflict = write.build_on_conflict(&assignments, &condition);
    format!(
        "INSERT INTO {table} AS old ({column_names}) OVERRIDING SYSTEM VALUE {rows_query} {on_conflict}"
    )
}

pub fn build_condition(write: &WritePlan, row_alias: &str) -> String {
    write.build_update_condition(row_alias, &write.build_replace_condition(row_alias, |_, sql| sql))
}

pub fn build_new_value(write: &WritePlan, row: &str, field: usize) -> String {
    let [old, new] = ["old", row].map(|row| write.qualify_column(row, field));
    match write.policy.merges[field] {
        None => {
            write.build_new_value(row, field, &write.build_replace_condition(row, |_, sql| sql))
        }
        Some(Merge::Add) => format!("coalesce({old} + {new}, {old}, {new})"),
        Some(Merge::Min) => format!("least({old}, {new})"),
        Some(Merge::Max) => format!("greatest({old}, {new})"),
    }
}

/// Copies `rows` into `table` in binary format. From the first row that has no binary form onward, it uses CSV. Returns
/// the inserted row count.
async fn copy_rows(
    session: &mut PgConnection,
    table: &str,
    write: &WritePlan,
    rows: &[&Row],
) -> Result<u64> {
    let format_copy = |format| {
        format!("COPY {table} ({}) FROM STDIN (FORMAT {format})", write.format_all_columns())
    };
    let columns = write
        .columns()
        .map(|target| (target.column.kind, BinaryFormat::from_send_function(&target.storage)))
        .collect_vec();
    let (mut rest, mut row_count) = (rows, 0);
    let mut buffer = binary::HEADER.to_vec();
    let mut fill_buffer = |buffer: &mut Vec<u8>| {
        while let [row, remaining_rows @ ..] = rest
            && buffer.len() < COPY_BUFFER_BYTES
            && binary::encode_row(row, &columns, buffer)
        {
            rest = remaining_rows;
        }
    };
    if columns.iter().all(|(kind, _)| *kind != Type::Other) {
        fill_buffer(&mut buffer);
    }
    if buffer.len() > binary::HEADER.len() {
        let mut copy = session.copy_in_raw(&format_copy("binary")).await.map_err(convert_error)?;
        while buffer.len() >= COPY_BUFFER_BYTES {
            copy.send(&*buffer).await.map_err(convert_error)?;
            buffer.clear();
            fill_buffer(&mut buffer);
        }
        buffer.extend_from_slice(binary::TRAILER);
        copy.send(buffer).await.map_err(convert_error)?;
        row_count += copy.finish().await.map_err(add_column_context)?;
    }
    if !rest.is_empty() {
        let mut copy = session.copy_in_raw(&format_copy("csv")).await.map_err(convert_error)?;
        copy.send(encode_csv(rest).into_bytes()).await.map_err(convert_error)?;
        row_count += copy.finish().await.map_err(add_column_context)?;
    }
    Ok(row_count)
}

/// Quotes every non-null value like an identifier, so that an unquoted empty field means null.
fn encode_csv(rows: &[&Row]) -> String {
    let format_field = |value: &Value| {
        if value.is_null() { String::new() } else { Postgres.quote(&value.to_string()) }
    };
    rows.iter().map(|row| row.iter().map(format_field).join(",") + "\n").collect()
}

/// Converts `error` and adds the name of the invalid value's column, which the server reports only in the error's
/// context field.
fn add_column_context(error: sqlx::Error) -> Error {
    let find_column = || {
        let details: &sqlx::postgres::PgDatabaseError =
            error.as_database_error()?.try_downcast_ref()?;
        let column = details.r#where()?.split_once(", column ")?.1;
        Some(format!("column `{}`", column.split([':', '\n']).next()?))
    };
    match find_column() {
        Some(column) => convert_error(error).at(column),
        None => convert_error(error),
    }
}
