//! The handle through which a process uses one database.

use std::fmt;
use std::sync::Arc;

use chrono_tz::Tz;
use chunkline_core::error::Result;

use crate::backend::Location;
use crate::pool::Pool;
use crate::watchdog::WaitScope;
use crate::{Argument, Connection, DatabaseUrl, Dialect, Record, registry};

#[derive(Clone)]
pub struct Database {
    pub(crate) pool: Arc<Pool>,
    pub(crate) time_zone: Option<Tz>,
    pub(crate) wait_scope: WaitScope,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Also creates a SQLite file that is missing.
    Write,
}

impl Database {
    /// The default number of sessions: four for single statements, and six for long-running use (two commits, up to two
    /// source reads, one row count and one write of the chunk plan).
    pub const POOL_SIZE: u32 = 10;

    /// One session for single statements, one for a commit and one for a read.
    pub const MIN_POOL_SIZE: u32 = 3;

    /// Connects to `url`. For a server, callers with the same `url` and `access` share a pool.
    pub async fn connect(url: &DatabaseUrl, access: Access) -> Result<Self> {
        Self::from_pool(registry::get_or_create_pool(url, access)).await
    }

    /// Opens an unshared pool of at most `size` server sessions, not counting sessions that wait for a lock.
    pub async fn with_pool_size(url: &DatabaseUrl, access: Access, size: u32) -> Result<Self> {
        Self::from_pool(Pool::new(url, access, size.max(Self::MIN_POOL_SIZE))).await
    }

    /// Fails unless `pool` has a session or can open one.
    async fn from_pool(pool: Arc<Pool>) -> Result<Self> {
        let acquire_result = pool.acquire(&pool.statement_pool).await;
        let (session, _lease) = acquire_result
            .map_err(|error| error.at(format!("cannot open the database {}", pool.url)))?;
        pool.release(session);
        Ok(Self { pool, time_zone: None, wait_scope: WaitScope::default() })
    }

    /// Returns a handle on the same pool whose connections and transactions run in `time_zone`. With `None` they
    /// run in the time zone that any other client of the server gets.
    pub fn with_time_zone(&self, time_zone: Option<Tz>) -> Self {
        Self { time_zone, ..self.clone() }
    }

    /// Returns the time zone set by [`Self::with_time_zone`].
    pub fn get_time_zone(&self) -> Option<Tz> {
        self.time_zone
    }

    pub fn dialect(&self) -> &'static dyn Dialect {
        self.pool.url.dialect()
    }

    pub fn url(&self) -> &DatabaseUrl {
        &self.pool.url
    }

    /// Acquires a session for long-running use, such as a transaction or a streaming read.
    pub async fn acquire_connection(&self, access: Access) -> Result<Connection> {
        self.acquire(access, false).await
    }

    /// Runs one statement that only reads.
    pub async fn fetch<T: Record>(&self, sql: &str, arguments: &[Argument]) -> Result<Vec<T>> {
        self.acquire(Access::Read, true).await?.fetch(sql, arguments).await
    }

    /// Runs one statement, and returns how many rows it changed.
    pub async fn execute(&self, sql: &str, arguments: &[Argument]) -> Result<u64> {
        self.acquire(Access::Write, true).await?.execute(sql, arguments).await
    }

    pub(crate) async fn acquire(
        &self,
        access: Access,
        for_one_statement: bool,
    ) -> Result<Connection> {
        let uses_statement_pool =
            if self.url().is_file() { access == Access::Read } else { for_one_statement };
        let sub_pool = if uses_statement_pool {
            &self.pool.statement_pool
        } else {
            &self.pool.transaction_pool
        };
        let connection = Connection::acquire(self, sub_pool).await;
        connection.map_err(|error| error.at(format!("the database {self}")))
    }

    /// Returns `text` with characters that the database's encoding may not support escaped, as in `\u{20ac}`.
    pub fn to_storable_text(&self, text: &str) -> String {
        self.pool.get_server_settings().escape_text(text)
    }

    /// If the database is a file, merges its write-ahead log into it, without waiting for other sessions.
    pub async fn checkpoint_file(&self) -> Result<()> {
        let Location::File(file) = self.url().backend().location() else { return Ok(()) };
        let statement = file.get_checkpoint_statement();
        self.acquire_connection(Access::Write).await?.execute_script(statement).await
    }

    /// Closes the sessions, unless the pool has another owner. For SQLite, this merges the write-ahead log into the
    /// database file.
    pub async fn close(&self) {
        self.pool.close().await;
    }
}

/// Shows the location, with no credentials.
impl fmt::Display for Database {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.pool.url.fmt(out)
    }
}
