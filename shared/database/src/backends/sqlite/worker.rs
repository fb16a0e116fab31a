//! A SQLite connection on a dedicated thread, which runs its tasks in order.

use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use chunkline_core::error::{Error, Result};
use chunkline_core::item::Row;
use rusqlite::fallible_iterator::FallibleIterator;
use rusqlite::{Batch, Connection, OpenFlags};
use tokio::sync::oneshot;

use super::arguments::Arguments;
use super::error::convert_error;
use super::rows::decode_row;
use crate::Access;

/// How long a statement waits for another process's lock before it returns a transient error.
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

/// The capacity of the prepared statement cache, which fits the ledger's statements and those of one step.
const STATEMENT_CACHE_SIZE: usize = 64;

type WorkerTask = Box<dyn FnOnce(&mut Option<Connection>) + Send>;

/// A handle to the connection's thread. When the worker is dropped and its queued tasks have run, the connection
/// closes, which rolls back any open transaction.
pub struct Worker(mpsc::Sender<WorkerTask>);

impl Worker {
    pub async fn open(path: &Path, access: Access) -> Result<Self> {
        let (sender, receiver) = mpsc::channel::<WorkerTask>();
        let run_tasks = move || {
            let mut connection = None;
            receiver.into_iter().for_each(|operation| operation(&mut connection));
        };
        std::thread::Builder::new()
            .name("sqlite".to_owned())
            .spawn(run_tasks)
            .map_err(Error::transient)?;
        let (session, path) = (Self(sender), path.to_owned());
        session
            .send_task(move |connection| {
                open_connection(&path, access)
                    .map(|new_connection| *connection = Some(new_connection))
            })
            .await?;
        Ok(session)
    }

    pub async fn close(self) -> Result<()> {
        self.send_task(|connection| {
            connection.take().map_or(Ok(()), |connection| {
                connection.close().map_err(|(_, error)| convert_error(error))
            })
        })
        .await
    }

    /// Queues `operation` immediately, whether or not the returned future is awaited.
    pub(super) fn start_operation<T: Send + 'static, F>(
        &self,
        operation: F,
    ) -> impl Future<Output = Result<T>> + use<T, F>
    where
        F: FnOnce(&Connection) -> Result<T> + Send + 'static,
    {
        self.send_task(move |connection| {
            operation(connection.as_ref().expect("open until it is dropped"))
        })
    }

    fn send_task<T: Send + 'static, F>(
        &self,
        operation: F,
    ) -> impl Future<Output = Result<T>> + use<T, F>
    where
        F: FnOnce(&mut Option<Connection>) -> Result<T> + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        let _ = self.0.send(Box::new(move |connection| _ = sender.send(operation(connection))));
        async {
            receiver.await.unwrap_or_else(|_| Err(Error::transient("SQLite's thread has ended")))
        }
    }

    /// Runs one statement, and returns how many rows it changed.
    pub fn execute(
        &self,
        sql: String,
        arguments: Arguments,
    ) -> impl Future<Output = Result<u64>> + use<> {
        self.start_operation(move |connection| {
            for_each_row(connection, &sql, &arguments, |_| Ok(())).map(|()| connection.changes())
        })
    }

    /// Runs one statement, and returns its rows, each decoded by `read_row`.
    pub async fn fetch<T: Send + 'static>(
        &self,
        sql: String,
        arguments: Arguments,
        read_row: fn(&rusqlite::Row<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.start_operation(move |connection| {
            let mut rows = Vec::new();
            for_each_row(connection, &sql, &arguments, |row| {
                read_row(row).map(|row| rows.push(row))
            })?;
            Ok(rows)
        })
        .await
    }

    /// Runs one statement, and returns the names of its columns and its rows. If there are no rows, the list of names
    /// is empty.
    pub async fn fetch_with_columns(
        &self,
        sql: String,
        arguments: Arguments,
    ) -> Result<(Vec<String>, Vec<Row>)> {
        self.start_operation(move |connection| {
            let (mut columns, mut rows) = (Vec::new(), Vec::new());
            for_each_row(connection, &sql, &arguments, |row| {
                if rows.is_empty() {
                    columns.extend(row.as_ref().column_names().map(str::to_owned));
                }
                decode_row(row).map(|row| rows.push(row))
            })?;
            Ok((columns, rows))
        })
        .await
    }

    /// Runs several statements, and returns the number of rows that they selected.
    pub async fn execute_script(&self, sql: &str) -> Result<usize> {
        let sql = sql.to_owned();
        self.start_operation(move |connection| run_script(connection, &sql)).await
    }
}

fn open_connection(path: &Path, access: Access) -> Result<Connection> {
    let flags = match access {
        Access::Read => OpenFlags::SQLITE_OPEN_READ_ONLY,
        Access::Write => OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE,
    };
    let connection = Connection::open_with_flags(path, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX)
        .map_err(convert_error)?;
    connection.busy_timeout(BUSY_TIMEOUT).map_err(convert_error)?;
    connection.set_prepared_statement_cache_capacity(STATEMENT_CACHE_SIZE);
    run_script(&connection, "PRAGMA foreign_keys = ON; PRAGMA synchronous = FULL")?;
    if access == Access::Write {
        // In WAL mode, readers never block the writer. Changing the journal mode ignores the busy timeout.
        run_script(&connection, "PRAGMA journal_mode = WAL")?;
    }
    Ok(connection)
}

fn run_script(connection: &Connection, sql: &str) -> Result<usize> {
    let row_counts = Batch::new(connection, sql)
        .map(|mut statement| statement.raw_query().map(|_| Ok(())).count());
    row_counts.fold(0, |sum, row_count| Ok(sum + row_count)).map_err(convert_error)
}

pub(super) fn for_each_row(
    connection: &Connection,
    sql: &str,
    arguments: &Arguments,
    mut visit_row: impl FnMut(&rusqlite::Row<'_>) -> Result<()>,
) -> Result<()> {
    let mut statement = connection.prepare_cached(sql).map_err(convert_error)?;
    arguments.bind(&mut statement)?;
    let mut rows = statement.raw_query();
    while let Some(row) = rows.next().map_err(convert_error)? {
        visit_row(row)?;
    }
    Ok(())
}
