//! Writing to SQLite.

use async_trait::async_trait;
use chunkline_core::error::{Class, Error, Result};
use chunkline_core::item::{Columns, Key, Row, Value};

use super::worker::Worker;
use super::{SqliteBackend, catalog, statements, write, write_catalog};
use crate::backend::{ValueQuery, WriteBackend};
use crate::cleanup::CleanupStatement;
use crate::query::Query;
use crate::write_catalog::{Comparison, WriteCatalog};
use crate::{
    Cleanup, Connection, Constraints, GeneratedKey, Lock, Select, Table, TableColumn, TableName,
    Task, WritePlan, WriteResult, WriteValidation,
};

#[async_trait]
impl WriteBackend for SqliteBackend {
    /// Acquires the database's write lock immediately. A deferred transaction that upgrades to it later may fail
    /// without waiting.
    async fn begin_transaction(&self, connection: &mut Connection, _: Lock<'_>) -> Result<()> {
        connection.execute_script("BEGIN IMMEDIATE").await
    }

    async fn end_transaction(&self, connection: &mut Connection, statement: &str) -> Result<()> {
        connection.execute_script(statement).await
    }

    async fn create_table(
        &self,
        connection: &mut Connection,
        name: &TableName,
        columns: &Columns,
        constraints: &Constraints,
    ) -> Result<()> {
        let column_types =
            columns.iter().map(|column| catalog::get_type_name(column.kind)).collect();
        let statement = connection.dialect().format_create_table(
            name,
            columns,
            column_types,
            constraints,
            "INTEGER",
        );
        connection.execute_script(&statement).await
    }

    async fn undo_creation(&self, _: &mut Connection, _: &TableName) -> Result<()> {
        Ok(())
    }

    async fn read_write_catalog(
        &self,
        connection: &mut Connection,
        write: &WritePlan,
    ) -> Result<WriteCatalog> {
        write_catalog::read_write_catalog(connection, write).await
    }

    async fn get_comparison(
        &self,
        connection: &mut Connection,
        table: &Table,
        column: &TableColumn,
    ) -> Result<Comparison> {
        write_catalog::get_comparison(connection, table, column).await
    }

    async fn validate_write(
        &self,
        connection: &mut Connection,
        write: &WritePlan,
    ) -> Result<WriteValidation> {
        let error = match connection.execute_script(&write::build_explain_statement(write)).await {
            Ok(()) => return Ok(WriteValidation::Valid),
            Err(error) => error,
        };
        // SQLite has no result code for a missing unique index. Infer that cause if the statement is valid without its
        // conflict target.
        if error.class() != Class::Transient
            && let Some(sql) = write::build_untargeted_explain(write)
            && connection.execute_script(&sql).await.is_ok()
        {
            return Ok(WriteValidation::MissingUniqueIndex(error));
        }
        Err(error)
    }

    async fn write_rows(
        &self,
        connection: &mut Connection,
        write: &WritePlan,
        rows: &[&Row],
    ) -> Result<WriteResult> {
        connection
            .run_watched(async |session: &mut Worker| write::write_rows(session, write, rows).await)
            .await
    }

    async fn find_generated_key(
        &self,
        connection: &mut Connection,
        write: &WritePlan,
    ) -> Result<Option<GeneratedKey>> {
        write_catalog::find_generated_key(connection, write).await
    }

    async fn truncate_staging_table(&self, _: &mut Connection, _: &WritePlan) -> Result<()> {
        Ok(())
    }

    /// Does nothing, because the rowid advances past inserted values automatically.
    async fn advance_sequences(&self, _: &mut Connection, _: &WritePlan, _: &[&Row]) -> Result<()> {
        Ok(())
    }

    async fn query_values(
        &self,
        connection: &mut Connection,
        query: &ValueQuery<'_>,
    ) -> Result<Vec<(i64, Option<String>)>> {
        connection
            .run_watched(async |session: &mut Worker| {
                statements::query_values(session, query).await
            })
            .await
    }

    async fn can_store(&self, _: &mut Connection, _: &TableColumn, _: &Value) -> Result<bool> {
        Ok(true)
    }

    async fn validate_cleanup(&self, connection: &mut Connection, cleanup: &Cleanup) -> Result<()> {
        if self.path.metadata().is_ok_and(|file| file.permissions().readonly()) {
            return Err(Error::fatal("its file is read-only"));
        }
        connection.execute_script(&statements::build_cleanup_explain(cleanup)).await
    }

    async fn run_cleanup(
        &self,
        connection: &mut Connection,
        cleanup: &Cleanup,
        statement: CleanupStatement,
        keys: &[&Key],
    ) -> Result<u64> {
        connection
            .run_watched(async |session: &mut Worker| {
                statements::run_cleanup(session, cleanup, statement, keys).await
            })
            .await
    }

    fn get_cleanup_batch_size(&self, cleanup: &Cleanup) -> usize {
        statements::get_batch_size(cleanup)
    }

    fn bind_cleanup_keys(
        &self,
        select: &mut Select<'_>,
        cleanup: &Cleanup,
        keys: &[&Key],
    ) -> String {
        statements::bind_keys(select, cleanup, keys)
    }

    async fn check_task_query(&self, _: &mut Connection, _: &Query) -> Result<()> {
        Ok(())
    }

    async fn may_have_non_transactional_tables(&self, _: &mut Connection) -> Result<bool> {
        Ok(false)
    }

    async fn run_task_statement(
        &self,
        connection: &mut Connection,
        task: &Task,
        index: usize,
    ) -> Result<u64> {
        statements::run_statement(connection, &task.0[index].query).await
    }

    async fn end_task(&self, _: &mut Connection) -> Result<()> {
        Ok(())
    }
}
