//! Storing a ledger in MySQL.

use async_trait::async_trait;
use chunkline_core::error::Result;
use itertools::Itertools;
use sqlx::{AssertSqlSafe, Executor, MySqlConnection};

use super::error::convert_error;
use super::literal::format_argument;
use super::statement::{MAX_BATCH_BYTES, bind_arguments, check_length, split_batches};
use super::{MysqlBackend, schema};
use crate::backend::{ArgumentRows, LedgerBackend};
use crate::session::Driver;
use crate::{Access, Argument, Connection, Database};

#[async_trait]
impl LedgerBackend for MysqlBackend {
    async fn check_ledger(&self, database: &Database) -> Result<()> {
        schema::check_ledger(&mut database.acquire_connection(Access::Read).await?).await
    }

    async fn migrate(&self, connection: &mut Connection, migration: &str) -> Result<()> {
        schema::migrate(connection, migration).await
    }

    async fn insert_unless_duplicate(
        &self,
        connection: &mut Connection,
        sql: &str,
        arguments: &[Argument],
    ) -> Result<bool> {
        let sql = bind_arguments(&connection.substitute_clock(sql), arguments);
        insert_if_unique(connection, sql).await
    }

    async fn insert_rows(
        &self,
        connection: &mut Connection,
        sql: &str,
        rows: ArgumentRows<'_>,
    ) -> Result<()> {
        let rows = format_rows(rows);
        for batch in split_batches(&rows, MAX_BATCH_BYTES) {
            let sql = sql.replace("{rows}", &batch.join(","));
            let insert = async move |session: &mut MySqlConnection| {
                session.execute_statement(sql, &[]).await
            };
            connection.run_watched(insert).await?;
        }
        Ok(())
    }

    async fn insert_absent_rows(
        &self,
        connection: &mut Connection,
        table: &str,
        rows: ArgumentRows<'_>,
        returned_column: Option<(&str, usize)>,
    ) -> Result<Vec<i64>> {
        let build_sql = |rows: &[String]| format!("INSERT INTO {table} VALUES {}", rows.join(","));
        let (formatted_rows, mut inserted_indexes, mut batch_start_index) =
            (format_rows(rows), Vec::new(), 0);
        for batch in split_batches(&formatted_rows, MAX_BATCH_BYTES) {
            if insert_if_unique(connection, build_sql(batch)).await? {
                inserted_indexes.extend(batch_start_index..batch_start_index + batch.len());
            } else if batch.len() > 1 {
                for (index, row) in (batch_start_index..).zip(batch.chunks(1)) {
                    if insert_if_unique(connection, build_sql(row)).await? {
                        inserted_indexes.push(index);
                    }
                }
            }
            batch_start_index += batch.len();
        }
        let get_returned_value =
            |row: usize| match rows.arguments[row * rows.width + returned_column?.1] {
                Argument::Integer(value) => value,
                _ => None,
            };
        Ok(inserted_indexes.into_iter().filter_map(get_returned_value).collect())
    }
}

fn format_rows(rows: ArgumentRows<'_>) -> Vec<String> {
    let format_row = |row: &[Argument]| format!("({})", row.iter().map(format_argument).join(","));
    rows.arguments.chunks(rows.width).map(format_row).collect()
}

/// Returns `false`, and inserts nothing, if a row violates a unique index.
///
/// The row count of ON DUPLICATE KEY cannot distinguish an insert from a duplicate, and INSERT IGNORE would also hide
/// invalid values. So `sql` is a plain INSERT, whose failure rolls back only that statement.
async fn insert_if_unique(connection: &mut Connection, sql: String) -> Result<bool> {
    let is_duplicate = |error: &sqlx::Error| {
        error.as_database_error().is_some_and(|error| error.is_unique_violation())
    };
    let insert = async move |session: &mut MySqlConnection| {
        check_length(session, &sql).await?;
        match session.execute(AssertSqlSafe(sql)).await {
            Err(error) if is_duplicate(&error) => Ok(false),
            outcome => outcome.map(|_| true).map_err(convert_error),
        }
    };
    connection.run_watched(insert).await
}
