//! Opening a session, and implementing [`Driver`] for it.

use async_trait::async_trait;
use chunkline_core::error::Result;
use itertools::Itertools;
use sqlx::mysql::MySqlConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, Connection as _, Executor, MySqlConnection};

use super::error::{TLS_OPTIONS, convert_error, has_error_number};
use super::literal::format_literal;
use super::read::MAX_SORT_KEY_BYTES;
use super::{statement, time_zone};
use crate::Argument;
use crate::backends::support::SqlxRows;
use crate::record::ResultSet;
use crate::session::Driver;

/// Added to the server's `sql_mode`, so that a value is never truncated and an AUTO_INCREMENT id of 0 stays 0. The
/// server's modes are kept, so that a user's SQL has the same semantics as in any other session.
const ADDED_MODES: [&str; 3] =
    ["STRICT_ALL_TABLES", "NO_AUTO_VALUE_ON_ZERO", "NO_ENGINE_SUBSTITUTION"];

/// Removed from the server's `sql_mode`, because they prevent copying a zero date or an empty string between tables.
const REMOVED_MODES: [&str; 4] =
    ["TRADITIONAL", "NO_ZERO_DATE", "NO_ZERO_IN_DATE", "EMPTY_STRING_IS_NULL"];

/// Seconds until the server ends the session of a process that froze in a transaction.
pub const FROZEN_CLIENT_TIMEOUT_SECONDS: u32 = 10;

/// Seconds until the server closes an idle session. The pool's own idle timeout is much shorter.
const IDLE_TIMEOUT_SECONDS: u32 = 3600;

/// The number of bytes of a value that a sort compares: enough for the collation weights of the longest key.
const MAX_SORT_LENGTH_BYTES: usize = 4 * MAX_SORT_KEY_BYTES;

/// A sort fails unless several whole rows fit in this buffer. The default of 256 KiB is often too small.
const SORT_BUFFER_BYTES: usize = 16 << 20;

/// Returns `None` if the server is at its limit of connections.
pub async fn connect(options: &MySqlConnectOptions, name: &str) -> Result<Option<MySqlConnection>> {
    const TOO_MANY_CONNECTIONS: [u16; 3] = [1040, 1203, 1226];
    // Statement logging is disabled, because statements contain row values as literals.
    let options =
        options.clone().charset("utf8mb4").pipes_as_concat(false).disable_statement_logging();
    let mut session = match options.connect().await {
        Err(error) if has_error_number(&error, &TOO_MANY_CONNECTIONS) => return Ok(None),
        session => session.map_err(|error| TLS_OPTIONS.classify_error(error))?,
    };
    let modes: String = sqlx::query_scalar("SELECT @@sql_mode")
        .fetch_one(&mut session)
        .await
        .map_err(convert_error)?;
    let modes = modes.split(',').filter(|mode| !mode.is_empty() && !REMOVED_MODES.contains(mode));
    // A read or a task may legitimately take hours, so the statement timeout is disabled.
    let settings = format!(
        "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;
         SET sql_mode = '{}', autocommit = 1, completion_type = 0, net_read_timeout = {FROZEN_CLIENT_TIMEOUT_SECONDS},
             max_sort_length = {MAX_SORT_LENGTH_BYTES}, sort_buffer_size = {SORT_BUFFER_BYTES},
             default_tmp_storage_engine = InnoDB, {} = @@time_zone
             /*!80000 , max_execution_time = 0 */ /*M! , max_statement_time = 0 */;
         {}",
        modes.chain(ADDED_MODES).join(","),
        time_zone::DEFAULT_ZONE_VARIABLE,
        format_session_reset(name)
    );
    session.execute(AssertSqlSafe(settings)).await.map_err(convert_error)?;
    Ok(Some(session))
}

/// Returns the script that resets a session between transactions. It restores the idle timeout and releases all named
/// locks, then reacquires the lock `name`, which identifies the session to other sessions.
pub fn format_session_reset(name: &str) -> String {
    format!(
        "DO RELEASE_ALL_LOCKS(); DO GET_LOCK({}, 0); SET wait_timeout = {IDLE_TIMEOUT_SECONDS}",
        format_literal(&name.into())
    )
}

#[async_trait]
impl Driver for MySqlConnection {
    async fn execute_statement(&mut self, sql: String, arguments: &[Argument]) -> Result<u64> {
        let sql = statement::bind_arguments(&sql, arguments);
        statement::check_length(self, &sql).await?;
        Ok(self.execute(AssertSqlSafe(sql)).await.map_err(convert_error)?.rows_affected())
    }

    async fn fetch_result_set(
        &mut self,
        sql: String,
        arguments: &[Argument],
    ) -> Result<Box<dyn ResultSet>> {
        let sql = statement::bind_arguments(&sql, arguments);
        Ok(Box::new(SqlxRows(self.fetch_all(AssertSqlSafe(sql)).await.map_err(convert_error)?)))
    }

    async fn run_script(&mut self, sql: &str) -> Result<usize> {
        Ok(self.fetch_all(AssertSqlSafe(sql)).await.map_err(convert_error)?.len())
    }

    async fn disconnect(self: Box<Self>) {
        let _ = (*self).close().await;
    }
}
