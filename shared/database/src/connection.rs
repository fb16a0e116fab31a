//! A session that is checked out of the pool, with methods that run ledger and catalog statements.

use std::sync::Arc;

use chunkline_core::error::{Class, Result};
use futures::FutureExt;

use crate::pool::SubPool;
use crate::record::decode_records;
use crate::server_settings::ServerSettings;
use crate::session::{Driver, Session};
use crate::watchdog::SessionWatchdog;
use crate::{Argument, Database, DatabaseUrl, Dialect, Record};

pub struct Connection {
    session: Option<Session>,
    watchdog: SessionWatchdog,
    /// The number of statements and transactions that have started and are not known to have ended. Unless it is 0, the
    /// session is closed instead of being reused, which also rolls back its transaction.
    pub(crate) unfinished_count: u8,
}

/// Counts one statement as unfinished until [`Self::watch`] has seen it end.
struct PendingStatement<'a> {
    watchdog: &'a SessionWatchdog,
    unfinished_count: &'a mut u8,
}

impl PendingStatement<'_> {
    async fn watch<T>(self, operation: impl Future<Output = Result<T>>) -> Result<T> {
        *self.unfinished_count += 1;
        let outcome = self.watchdog.watch(operation).await;
        if !outcome.as_ref().is_err_and(|error| error.class() == Class::Transient) {
            *self.unfinished_count -= 1;
        }
        outcome
    }
}

impl Connection {
    pub(crate) async fn acquire(database: &Database, sub_pool: &SubPool) -> Result<Self> {
        let (session, lease) = database.pool.acquire(sub_pool).await?;
        let watchdog = SessionWatchdog {
            pool: database.pool.clone(),
            session_name: session.name.clone(),
            lease: Arc::new(lease),
            scope: database.wait_scope.clone(),
        };
        let mut connection = Self { session: Some(session), watchdog, unfinished_count: 0 };
        connection.set_time_zone(database.time_zone).boxed().await?;
        Ok(connection)
    }

    /// Like [`Database::to_storable_text`].
    pub fn to_storable_text(&self, text: &str) -> String {
        self.get_server_settings().escape_text(text)
    }

    pub(crate) fn get_server_settings(&self) -> ServerSettings {
        self.watchdog.pool.get_server_settings()
    }

    pub fn dialect(&self) -> &'static dyn Dialect {
        self.watchdog.pool.url.dialect()
    }

    /// Returns an owned handle, so that its backend can borrow this connection.
    pub(crate) fn get_url(&self) -> DatabaseUrl {
        self.watchdog.pool.url.clone()
    }

    pub(crate) fn session(&self) -> &Session {
        self.session.as_ref().expect("only taken on drop")
    }

    /// Returns the session and its watchdog, for an operation whose result borrows the session and so cannot use
    /// [`Self::run_watched`].
    pub(crate) fn borrow_session_and_watchdog(&mut self) -> (&mut Session, &SessionWatchdog) {
        (self.session.as_mut().expect("only taken on drop"), &self.watchdog)
    }

    /// Runs a statement with `$1`-style arguments, in which `{now}` is the database's clock in
    /// microseconds since 1970. Returns how many rows it changed.
    pub async fn execute(&mut self, sql: &str, arguments: &[Argument]) -> Result<u64> {
        let sql = self.substitute_clock(sql);
        let (session, statement) = self.start_statement();
        statement.watch(session.driver.execute_statement(sql, arguments)).await
    }

    /// Like [`Self::execute`], but returns the statement's rows.
    pub async fn fetch<T: Record>(&mut self, sql: &str, arguments: &[Argument]) -> Result<Vec<T>> {
        let sql = self.substitute_clock(sql);
        let (session, statement) = self.start_statement();
        let result_set = statement.watch(session.driver.fetch_result_set(sql, arguments)).await?;
        decode_records(&*result_set)
    }

    /// Runs several statements, which take no arguments, in one round trip.
    pub async fn execute_script(&mut self, sql: &str) -> Result<()> {
        self.count_rows(sql).await.map(drop)
    }

    /// Returns the row count of `sql`, which is sent without `{now}` substitution because it may contain user-supplied
    /// text.
    pub(crate) async fn count_rows(&mut self, sql: &str) -> Result<usize> {
        let (session, statement) = self.start_statement();
        statement.watch(session.driver.run_script(sql)).await
    }

    pub(crate) fn substitute_clock(&self, sql: &str) -> String {
        sql.replace("{now}", self.dialect().clock())
    }

    /// Runs `operation` on the backend's own driver. Fails if the watchdog finds that the session is lost.
    pub(crate) async fn run_watched<D: Driver, T>(
        &mut self,
        operation: impl AsyncFnOnce(&mut D) -> Result<T>,
    ) -> Result<T> {
        let (session, statement) = self.start_statement();
        statement.watch(operation(session.downcast())).await
    }

    fn start_statement(&mut self) -> (&mut Session, PendingStatement<'_>) {
        let Self { session, watchdog, unfinished_count } = self;
        (
            session.as_mut().expect("only taken on drop"),
            PendingStatement { watchdog, unfinished_count },
        )
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        match self.session.take_if(|_| self.unfinished_count == 0) {
            Some(session) => self.watchdog.pool.release(session),
            None => self.watchdog.pool.abandoned_sessions.add(self.watchdog.session_name.clone()),
        }
    }
}
