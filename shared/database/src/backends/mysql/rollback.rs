//! Asking the server whether a transaction has written to a non-transactional table.
//!
//! This finds the writes that `written_tables` cannot, because the catalog hides a trigger, a view or a routine
//! from the account. The server has no way to report such a write before it happens.

use chunkline_core::error::Result;
use sqlx::{AssertSqlSafe, Executor, MySqlConnection, Row};

use super::error::{convert_error, has_error_number};
use super::schema::create_engine_error;
use crate::{Connection, WRITE_NOT_ROLLED_BACK_CODE};

/// ER_WARNING_NOT_COMPLETE_ROLLBACK.
const INCOMPLETE_ROLLBACK_WARNING_CODE: u32 = 1196;

/// Returns `outcome`, the result of the last statement, unless the transaction can no longer be rolled back.
/// The error is then fatal, so that no retry repeats the write.
///
/// MariaDB gives the same warning for any temporary table, so on MariaDB the check is skipped if `has_temporary_table`.
pub async fn check_rollback<T>(
    session: &mut MySqlConnection,
    outcome: Result<T>,
    has_temporary_table: bool,
) -> Result<T> {
    let show_warnings =
        if has_temporary_table { "SHOW WARNINGS /*M! LIMIT 0 */;" } else { "SHOW WARNINGS;" };
    // A deadlock has already rolled the transaction back, and has given the warning itself.
    let sql = format!(
        "{} SAVEPOINT chunkline_probe; ROLLBACK TO chunkline_probe; {show_warnings}",
        if outcome.is_err() { show_warnings } else { "" }
    );
    let warnings = match session.fetch_all(AssertSqlSafe(sql)).await {
        Ok(warnings) => warnings,
        Err(error) => return outcome.and(Err(convert_error(error))),
    };
    for warning in warnings {
        if warning.try_get_unchecked::<u32, _>("Code").map_err(convert_error)?
            == INCOMPLETE_ROLLBACK_WARNING_CODE
        {
            return Err(create_engine_error(
                "a trigger, view or routine that the account cannot see wrote to a table without transactions, \
                 and that write remains: the table",
            ).with_code(WRITE_NOT_ROLLED_BACK_CODE));
        }
    }
    outcome
}

/// The catalog lists every table of the current database only to an account with a privilege on that whole database.
/// A query on a nonexistent table detects that privilege: it fails with `NO_SUCH_TABLE` if the account has it, and with
/// `TABLE_ACCESS_DENIED` otherwise.
pub async fn is_catalog_restricted(connection: &mut Connection) -> Result<bool> {
    is_select_denied(connection, "SELECT 1 FROM chunkline_missing_table LIMIT 0").await
}

/// Whether the account lacks `SELECT` on `*.*`, so that the catalog may omit the tables of other databases.
pub async fn lacks_global_select(connection: &mut Connection) -> Result<bool> {
    is_select_denied(connection, "SELECT 1 FROM missing_chunkline_database.missing_table LIMIT 0")
        .await
}

/// Whether `query`, which reads a table that does not exist, fails the privilege check that precedes name resolution.
async fn is_select_denied(connection: &mut Connection, query: &'static str) -> Result<bool> {
    const NO_SUCH_DATABASE: u16 = 1049;
    const NO_SUCH_TABLE: u16 = 1146;
    const TABLE_ACCESS_DENIED: u16 = 1142;
    let is_denied = async |session: &mut MySqlConnection| match session.execute(query).await {
        Err(error) if has_error_number(&error, &[TABLE_ACCESS_DENIED]) => Ok(true),
        Err(error) if !has_error_number(&error, &[NO_SUCH_DATABASE, NO_SUCH_TABLE]) => {
            Err(convert_error(error))
        }
        _ => Ok(false),
    };
    connection.run_watched(is_denied).await
}

pub async fn may_have_non_transactional_tables(connection: &mut Connection) -> Result<bool> {
    let sql = "SELECT CAST(table_name AS CHAR) FROM information_schema.tables
               WHERE table_schema = database()
                 AND engine IN (SELECT engine FROM information_schema.engines WHERE transactions <> 'YES') LIMIT 1";
    Ok(is_catalog_restricted(connection).await?
        || !connection.fetch::<(String,)>(sql, &[]).await?.is_empty())
}
