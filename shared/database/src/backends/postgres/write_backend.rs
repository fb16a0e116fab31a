//! Writing to PostgreSQL.

use async_trait::async_trait;
use chunkline_core::error::Result;
use chunkline_core::item::{Columns, Key, Row, Value};
use sqlx::{AssertSqlSafe, Executor, PgConnection};

use super::error::{INVALID_COLUMN_REFERENCE, convert_error, has_code};
use super::{PostgresBackend, catalog, driver, sequence, statements, write, write_catalog};
use crate::backend::{ValueQuery, WriteBackend};
use crate::cleanup::CleanupStatement;
use crate::query::Query;
use crate::write_catalog::{Comparison, WriteCatalog};
use crate::{
    Cleanup, Connection, Constraints, GeneratedKey, Lock, Select, Table, TableColumn, TableName,
    Task, WritePlan, WriteResult, WriteValidation,
};

#[async_trait]
impl WriteBackend for PostgresBackend {
    async fn begin_transaction(&self, connection: &mut Connection, lock: Lock<'_>) -> Result<()> {
        connection.execute_script(&driver::format_begin(lock)).await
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
        let column_types = catalog::list_column_types(connection, columns).await?;
        let statement = connection.dialect().format_create_table(
            name,
            columns,
            column_types,
            constraints,
            "bigint GENERATED ALWAYS AS IDENTITY",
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
        let sql = AssertSqlSafe(write::build_explain_statement(write));
        let explain = async move |session: &mut PgConnection| match session.execute(sql).await {
            Ok(_) => Ok(WriteValidation::Valid),
            Err(error) if has_code(&error, INVALID_COLUMN_REFERENCE) => {
                Ok(WriteValidation::MissingUniqueIndex(convert_error(error)))
            }
            Err(error) => Err(convert_error(error)),
        };
        connection.run_watched(explain).await
    }

    async fn write_rows(
        &self,
        connection: &mut Connection,
        write: &WritePlan,
        rows: &[&Row],
    ) -> Result<WriteResult> {
        connection
            .run_watched(async |session: &mut PgConnection| {
                write::write_rows(session, write, rows).await
            })
            .await
    }

    async fn find_generated_key(
        &self,
        connection: &mut Connection,
        write: &WritePlan,
    ) -> Result<Option<GeneratedKey>> {
        write_catalog::find_generated_key(connection, write).await
    }

    async fn truncate_staging_table(
        &self,
        connection: &mut Connection,
        write: &WritePlan,
    ) -> Result<()> {
        if write::uses_staging_table(write) {
            connection
                .execute_script(&write::build_staging_table_script(write, "TRUNCATE").1)
                .await?;
        }
        Ok(())
    }

    async fn advance_sequences(
        &self,
        connection: &mut Connection,
        write: &WritePlan,
        rows: &[&Row],
    ) -> Result<()> {
        for sequence in &write.catalog.sequences {
            sequence::advance_sequence(connection, sequence, rows).await?;
        }
        Ok(())
    }

    async fn query_values(
        &self,
        connection: &mut Connection,
        query: &ValueQuery<'_>,
    ) -> Result<Vec<(i64, Option<String>)>> {
        connection
            .run_watched(async |session: &mut PgConnection| {
                statements::query_values(session, query).await
            })
            .await
    }

    async fn can_store(
        &self,
        connection: &mut Connection,
        column: &TableColumn,
        value: &Value,
    ) -> Result<bool> {
        statements::can_store(connection, &column.column, value).await
    }

    async fn validate_cleanup(&self, connection: &mut Connection, cleanup: &Cleanup) -> Result<()> {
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
            .run_watched(async |session: &mut PgConnection| {
                statements::run_cleanup(session, cleanup, statement, keys).await
            })
            .await
    }

    fn get_cleanup_batch_size(&self, _: &Cleanup) -> usize {
        usize::MAX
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

    /// Checks the constraints that the task deferred, and resets the role and `search_path`, which could hide the
    /// ledger from the rest of the commit.
    async fn end_task(&self, connection: &mut Connection) -> Result<()> {
        connection
            .execute_script("SET CONSTRAINTS ALL IMMEDIATE; RESET ROLE; RESET search_path")
            .await
    }
}
