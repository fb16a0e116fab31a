//! Opening a session, and implementing [`Driver`] for it.

use async_trait::async_trait;
use chunkline_core::error::Result;
use sqlx::postgres::{PgArguments, PgConnectOptions};
use sqlx::query::Query;
use sqlx::{AssertSqlSafe, ConnectOptions, Connection as _, Executor, PgConnection};
use xxhash_rust::xxh3::xxh3_64;

use super::error::{TLS_OPTIONS, TOO_MANY_CONNECTIONS, convert_error, has_code};
use super::read::format_literal;
use crate::backends::support::SqlxRows;
use crate::record::ResultSet;
use crate::session::Driver;
use crate::{Argument, Lock};

/// Opens a session named `name`. Returns `None` if the server is at its connection limit.
pub async fn connect(
    options: &PgConnectOptions,
    name: &str,
    time_zone: &str,
) -> Result<Option<PgConnection>> {
    // PgBouncer refuses `extra_float_digits`, and since PostgreSQL 12 floats print exactly without it.
    let mut session =
        match options.clone().extra_float_digits(None).application_name(name).connect().await {
            Err(error) if has_code(&error, TOO_MANY_CONNECTIONS) => {
                return Ok(None);
            }
            session => session.map_err(|error| TLS_OPTIONS.classify_error(error))?,
        };
    // sqlx starts every session in UTC.
    if time_zone != "UTC" {
        session
            .execute(AssertSqlSafe(format_set_time_zone(time_zone)))
            .await
            .map_err(convert_error)?;
    }
    Ok(Some(session))
}

/// Returns the SET statement for `time_zone`. PgBouncer tracks this setting for each client, so it is safe to set
/// outside a transaction.
pub fn format_set_time_zone(time_zone: &str) -> String {
    format!("SET timezone = {}", format_literal(&time_zone.into()))
}

/// Disables the timeouts for one transaction: a read or a task may legitimately take hours, and would time out at every
/// retry. `transaction_timeout` is new in PostgreSQL 17.
pub const DISABLE_TIMEOUTS_SQL: &str = "SET LOCAL statement_timeout = 0; \
    SELECT set_config('transaction_timeout', '0', true) WHERE current_setting('transaction_timeout', true) <> '0'";

/// Returns the script that begins a transaction and acquires `lock`. Deferred constraints are checked immediately, so
/// that the violating row can be identified. The idle timeout frees the locks of a process that freezes between two
/// statements. `lock_timeout` is disabled while waiting for `lock`, because a retry would lose its position in the
/// lock's queue. It still applies to all other locks.
pub fn format_begin(lock: Lock<'_>) -> String {
    let (lock_function, name) = match lock {
        Lock::Shared(name) => ("pg_advisory_xact_lock_shared", name),
        Lock::Exclusive(name) => ("pg_advisory_xact_lock", name),
    };
    format!(
        "BEGIN ISOLATION LEVEL READ COMMITTED; {DISABLE_TIMEOUTS_SQL}; SET CONSTRAINTS ALL IMMEDIATE; \
         SET LOCAL idle_in_transaction_session_timeout = '10s'; SET LOCAL lock_timeout = 0; \
         SELECT {lock_function}('{}'::bigint); SET LOCAL lock_timeout TO DEFAULT",
        xxh3_64(format!("chunkline {name}").as_bytes()).cast_signed()
    )
}

#[async_trait]
impl Driver for PgConnection {
    async fn execute_statement(&mut self, sql: String, arguments: &[Argument]) -> Result<u64> {
        Ok(self
            .execute(bind_arguments(sql, arguments))
            .await
            .map_err(convert_error)?
            .rows_affected())
    }

    async fn fetch_result_set(
        &mut self,
        sql: String,
        arguments: &[Argument],
    ) -> Result<Box<dyn ResultSet>> {
        Ok(Box::new(SqlxRows(
            self.fetch_all(bind_arguments(sql, arguments)).await.map_err(convert_error)?,
        )))
    }

    async fn run_script(&mut self, sql: &str) -> Result<usize> {
        Ok(self.fetch_all(AssertSqlSafe(sql)).await.map_err(convert_error)?.len())
    }

    async fn disconnect(self: Box<Self>) {
        let _ = (*self).close().await;
    }
}

fn bind_arguments(sql: String, arguments: &[Argument]) -> Query<'_, sqlx::Postgres, PgArguments> {
    arguments.iter().fold(sqlx::query(AssertSqlSafe(sql)), |query, argument| match argument {
        Argument::Integer(value) => query.bind(value),
        Argument::Text(value) => query.bind(value),
        Argument::Bytes(value) => query.bind(value),
    })
}
