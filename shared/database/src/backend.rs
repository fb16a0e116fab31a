//! The I/O that differs between databases, by capability: every backend reads, and it may also write and hold a
//! ledger. No method has a default, so the compiler lists what a new backend lacks.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use chrono_tz::Tz;
use chunkline_core::error::Result;
use chunkline_core::item::{Column, Columns, Key, Row, Value};
use futures::stream::BoxStream;

use crate::cleanup::CleanupStatement;
use crate::query::Query;
use crate::server_settings::ServerSettings;
use crate::session::{Driver, Session};
use crate::watchdog::SessionActivity;
use crate::write_catalog::{Comparison, WriteCatalog};
use crate::{
    Access, Argument, Cleanup, Connection, Constraints, Database, DatabaseUrl, Dialect,
    GeneratedKey, IncomingReferences, Instance, InstanceMatch, Lock, Relation, Select, Table,
    TableColumn, TableName, Task, TemporaryIndex, WritePlan, WriteResult, WriteValidation,
};

/// The database that one URL refers to. `Display` shows its location, with no credentials.
#[async_trait]
pub(crate) trait Backend: ReadBackend + Display {
    fn dialect(&self) -> &'static dyn Dialect;

    fn location(&self) -> Location<'_>;

    /// Returns `None` if the backend is read-only.
    fn as_writer(&self) -> Option<&dyn WriteBackend>;

    /// Returns `None` if the backend cannot store a ledger.
    fn as_ledger(&self) -> Option<&dyn LedgerBackend>;

    /// Opens a session in the server's time zone. Returns `None` if the server is at its limit of connections.
    async fn connect(
        &self,
        session_name: &str,
        access: Access,
        settings: &ServerSettings,
    ) -> Result<Option<Box<dyn Driver>>>;

    /// Sets the session's time zone, or with `None` resets it. Returns `false` if only the zone's current offset
    /// could be set, and the zone has other offsets at other times.
    async fn set_time_zone(
        &self,
        connection: &mut Connection,
        time_zone: Option<Tz>,
    ) -> Result<bool>;

    /// Returns the time zone that a session starts in, or `None` if it is not UTC and its name is not known.
    async fn get_default_time_zone(&self, connection: &mut Connection) -> Result<Option<Tz>>;
}

pub(crate) enum Location<'a> {
    Server(&'a dyn Server),
    /// A file database. Its statements run in this process, and one transaction writes at a time.
    File(&'a dyn File),
}

pub(crate) trait File: Sync {
    fn path(&self) -> &Path;

    /// Returns the URL of a database of the same kind at `path`.
    fn with_path(&self, path: PathBuf) -> DatabaseUrl;

    /// Returns the statement that merges the write-ahead log into the file.
    fn get_checkpoint_statement(&self) -> &'static str;
}

/// The operations of a database server. `monitor` is always a dedicated session outside the pool.
#[async_trait]
pub(crate) trait Server: Sync {
    /// A hash of every option of the URL, including the password.
    fn hash_options(&self) -> u128;

    /// The URL's `application_name` option, if any.
    fn application_name(&self) -> Option<&str>;

    /// Whether [`Self::list_session_and_blockers`] returns the sessions that a statement waits for.
    fn reports_blockers(&self) -> bool;

    /// Returns `None` if the server is at its limit of connections.
    async fn fetch_settings(&self, session_name: &str) -> Result<Option<ServerSettings>>;

    /// Returns the session called `name`, and every session that it waits for, directly or not.
    async fn list_session_and_blockers(
        &self,
        monitor: &mut Session,
        name: &str,
    ) -> Result<Vec<SessionActivity>>;

    /// Ends the session of `activity`, unless it has made progress since.
    async fn end_session_if_unchanged(
        &self,
        monitor: &mut Session,
        activity: &SessionActivity,
    ) -> Result<()>;

    async fn end_session(&self, monitor: &mut Session, name: &str) -> Result<()>;

    /// Compares two instances that have the same database name and different servers. `current` is the instance of
    /// `database`.
    async fn match_replica(
        &self,
        database: &Database,
        current: &Instance,
        recorded: &Instance,
    ) -> Result<InstanceMatch>;
}

/// The read operations, used by sources, lookups and exports.
#[async_trait]
pub(crate) trait ReadBackend: Send + Sync {
    /// Returns the table or view called `name`, if there is one.
    async fn describe_table(
        &self,
        connection: &mut Connection,
        name: &TableName,
    ) -> Result<Option<Table>>;

    async fn describe_query(&self, connection: &mut Connection, query: &Query) -> Result<Relation>;

    /// Returns `None` if `table` is not a view.
    async fn get_view_definition(
        &self,
        connection: &mut Connection,
        table: &Table,
    ) -> Result<Option<String>>;

    /// See [`Connection::is_plain_table`].
    async fn is_plain_table(&self, connection: &mut Connection, table: &Table) -> Result<bool>;

    /// Returns the conversion with which [`Dialect::build_value_list`] makes a value comparable with `column` without
    /// rounding it.
    async fn get_conversion(
        &self,
        connection: &mut Connection,
        table: &Table,
        column: &Column,
    ) -> Result<String>;

    /// Whether `query` fails because the account lacks a privilege.
    async fn is_denied(&self, connection: &mut Connection, query: &str) -> Result<bool>;

    /// See [`Database::get_storage_id`]. A permanent error counts as `None`.
    async fn get_storage_id(&self, database: &Database, table: &Table) -> Result<Option<String>>;

    /// See [`Database::get_instance`].
    async fn get_instance(&self, database: &Database, table: Option<&Table>) -> Result<Instance>;

    /// Makes the session read-only until [`Self::end_read`].
    async fn begin_read(&self, connection: &mut Connection) -> Result<()>;

    async fn end_read(&self, connection: &mut Connection) -> Result<()>;

    /// Streams the rows of `select` in the session's open transaction.
    async fn stream_rows<'a>(
        &self,
        session: &'a mut Session,
        select: &'a Select<'_>,
    ) -> Result<BoxStream<'a, Result<Row>>>;
}

/// The write operations, used by sinks, tasks and sources that delete or mark their rows.
#[async_trait]
pub(crate) trait WriteBackend: ReplaceBackend {
    /// Begins a transaction that holds `lock`.
    async fn begin_transaction(&self, connection: &mut Connection, lock: Lock<'_>) -> Result<()>;

    /// Runs `statement`, which is COMMIT or ROLLBACK, and releases the lock.
    async fn end_transaction(&self, connection: &mut Connection, statement: &str) -> Result<()>;

    async fn create_table(
        &self,
        connection: &mut Connection,
        name: &TableName,
        columns: &Columns,
        constraints: &Constraints,
    ) -> Result<()>;

    /// Drops the table that the open transaction created. Does nothing if a rollback undoes CREATE TABLE.
    async fn undo_creation(&self, connection: &mut Connection, name: &TableName) -> Result<()>;

    /// Reads the catalog metadata for `write`. Fails if the table is not crash-safe or its sequences cannot be
    /// advanced.
    async fn read_write_catalog(
        &self,
        connection: &mut Connection,
        write: &WritePlan,
    ) -> Result<WriteCatalog>;

    async fn get_comparison(
        &self,
        connection: &mut Connection,
        table: &Table,
        column: &TableColumn,
    ) -> Result<Comparison>;

    /// See [`Connection::validate_write`].
    async fn validate_write(
        &self,
        connection: &mut Connection,
        write: &WritePlan,
    ) -> Result<WriteValidation>;

    /// See [`crate::Transaction::write`].
    async fn write_rows(
        &self,
        connection: &mut Connection,
        write: &WritePlan,
        rows: &[&Row],
    ) -> Result<WriteResult>;

    /// See [`Connection::find_generated_key`].
    async fn find_generated_key(
        &self,
        connection: &mut Connection,
        write: &WritePlan,
    ) -> Result<Option<GeneratedKey>>;

    /// See [`crate::Transaction::truncate_stage`].
    async fn truncate_staging_table(
        &self,
        connection: &mut Connection,
        write: &WritePlan,
    ) -> Result<()>;

    /// See [`crate::Transaction::advance_sequences`].
    async fn advance_sequences(
        &self,
        connection: &mut Connection,
        write: &WritePlan,
        rows: &[&Row],
    ) -> Result<()>;

    /// Returns the row index and the value of the expression for each row of `query`.
    async fn query_values(
        &self,
        connection: &mut Connection,
        query: &ValueQuery<'_>,
    ) -> Result<Vec<(i64, Option<String>)>>;

    /// Whether `column` would store `value` unchanged.
    async fn can_store(
        &self,
        connection: &mut Connection,
        column: &TableColumn,
        value: &Value,
    ) -> Result<bool>;

    /// Fails if `cleanup` lacks a privilege or could not be rolled back. Modifies no rows.
    async fn validate_cleanup(&self, connection: &mut Connection, cleanup: &Cleanup) -> Result<()>;

    /// Runs `statement` on the pending rows among `keys`, and returns how many it changed or selected.
    async fn run_cleanup(
        &self,
        connection: &mut Connection,
        cleanup: &Cleanup,
        statement: CleanupStatement,
        keys: &[&Key],
    ) -> Result<u64>;

    /// The maximum number of keys for [`Self::bind_cleanup_keys`].
    fn get_cleanup_batch_size(&self, cleanup: &Cleanup) -> usize;

    /// Adds `keys` to `select`, and returns the condition that a row has one of them.
    fn bind_cleanup_keys(
        &self,
        select: &mut Select<'_>,
        cleanup: &Cleanup,
        keys: &[&Key],
    ) -> String;

    /// Fails if a task's statement is known to have an effect that cannot be rolled back.
    async fn check_task_query(&self, connection: &mut Connection, query: &Query) -> Result<()>;

    /// See [`Connection::may_have_non_transactional_tables`].
    async fn may_have_non_transactional_tables(&self, connection: &mut Connection) -> Result<bool>;

    /// Runs the statement of `task` at `index`, and returns the row count that the database reports.
    async fn run_task_statement(
        &self,
        connection: &mut Connection,
        task: &Task,
        index: usize,
    ) -> Result<u64>;

    /// Restores the session after a task's last statement, for the rest of the transaction.
    async fn end_task(&self, connection: &mut Connection) -> Result<()>;
}

/// The operations of a sink that replaces or deletes rows.
#[async_trait]
pub(crate) trait ReplaceBackend: Send + Sync {
    /// Returns the value of a `:name` parameter as a literal that compares as the bound value would.
    fn format_parameter(&self, text: &str) -> String;

    async fn list_incoming_references(
        &self,
        connection: &mut Connection,
        table: &Table,
    ) -> Result<IncomingReferences>;

    /// Creates or recreates the temporary table `name` without ending the transaction, and returns its name as SQL. Its
    /// columns have the names, types and collations of the written columns of `write`.
    async fn create_temporary_table(
        &self,
        connection: &mut Connection,
        name: &str,
        write: &WritePlan,
        index: TemporaryIndex,
    ) -> Result<String>;

    fn format_clear_temporary(&self, table: &str) -> String;

    fn format_drop_temporary(&self, table: &str) -> String;

    /// Returns the script for [`crate::Transaction::delete_unreferenced_rows`].
    fn format_unreferenced_delete(&self, from_clause: &str) -> String;
}

/// A query that evaluates `expression`, of type text, for `rows`. `rows` form a derived table with the alias `given`,
/// followed by the `join` clause. `given.column1` is a row's index, and the columns from `column2` on are that row's
/// values, converted by `conversions`.
pub(crate) struct ValueQuery<'a> {
    pub rows: &'a [Row],
    pub conversions: &'a [String],
    pub expression: &'a str,
    pub join: &'a str,
}

impl ValueQuery<'_> {
    /// `row_index` is `given.column1` as a 64-bit integer, and `list` is the query for `given`.
    pub fn build_sql(&self, row_index: &str, list: &str) -> String {
        format!("SELECT {row_index}, {} FROM ({list}) AS given {}", self.expression, self.join)
    }
}

/// The operations that the ledger needs in addition to [`WriteBackend`].
#[async_trait]
pub(crate) trait LedgerBackend: Send + Sync {
    /// Fails if one of the ledger's tables is not transactional.
    async fn check_ledger(&self, database: &Database) -> Result<()>;

    /// Runs one of the dialect's migration files. Running it again after a crash must be safe.
    async fn migrate(&self, connection: &mut Connection, migration: &str) -> Result<()>;

    /// See [`Connection::insert_unless_duplicate`].
    async fn insert_unless_duplicate(
        &self,
        connection: &mut Connection,
        sql: &str,
        arguments: &[Argument],
    ) -> Result<bool>;

    /// Runs `sql`, in which `{rows}` stands for a VALUES list of `rows`.
    async fn insert_rows(
        &self,
        connection: &mut Connection,
        sql: &str,
        rows: ArgumentRows<'_>,
    ) -> Result<()>;

    /// Inserts the `rows` that violate no unique index of `table`. `returned` is the name and the index of an integer
    /// column, whose values in the inserted rows are returned.
    async fn insert_absent_rows(
        &self,
        connection: &mut Connection,
        table: &str,
        rows: ArgumentRows<'_>,
        returned: Option<(&str, usize)>,
    ) -> Result<Vec<i64>>;
}

/// The values of rows that each have `width` columns.
#[derive(Clone, Copy)]
pub(crate) struct ArgumentRows<'a> {
    pub arguments: &'a [Argument],
    pub width: usize,
}
