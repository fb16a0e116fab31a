//! Writing to MySQL.

use async_trait::async_trait;
use chunkline_core::error::Result;
use chunkline_core::item::{Columns, Key, Row, Value};
use sqlx::MySqlConnection;

use super::dialect::Mysql;
use super::{
    MysqlBackend, catalog, cleanup, lock, lookup, rollback, schema, task, timestamp, write,
    write_catalog, written_tables,
};
use crate::backend::{ValueQuery, WriteBackend};
use crate::cleanup::CleanupStatement;
use crate::query::Query;
use crate::write_catalog::{Comparison, WriteCatalog};
use crate::{
    Cleanup, Connection, Constraints, GeneratedKey, Lock, Select, Table, TableColumn, TableName,
    Task, WriteMode, WritePlan, WriteResult, WriteValidation,
};

#[async_trait]
impl WriteBackend for MysqlBackend {
    async fn begin_transaction(&self, connection: &mut Connection, lock: Lock<'_>) -> Result<()> {
        lock::begin_transaction(connection, &self.options, lock).await
    }

    async fn end_transaction(&self, connection: &mut Connection, statement: &str) -> Result<()> {
        let script = lock::format_transaction_end(statement, &connection.session().name);
        connection.execute_script(&script).await
    }

    async fn create_table(
        &self,
        connection: &mut Connection,
        name: &TableName,
        columns: &Columns,
        constraints: &Constraints,
    ) -> Result<()> {
        schema::create_table(connection, name, columns, constraints).await
    }

    /// Drops the table, because CREATE TABLE commits implicitly.
    async fn undo_creation(&self, connection: &mut Connection, name: &TableName) -> Result<()> {
        connection.execute_script(&format!("DROP TABLE {}", name.quoted(&Mysql))).await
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
        catalog::check_sink(connection, write).await?;
        connection.execute_script(&write::build_explain_statement(write)).await?;
        Ok(WriteValidation::Valid)
    }

    async fn write_rows(
        &self,
        connection: &mut Connection,
        write: &WritePlan,
        rows: &[&Row],
    ) -> Result<WriteResult> {
        connection
            .run_watched(async |session: &mut MySqlConnection| {
                write_with_local_times(session, write, rows).await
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

    async fn truncate_staging_table(&self, _: &mut Connection, _: &WritePlan) -> Result<()> {
        Ok(())
    }

    /// Does nothing, because AUTO_INCREMENT advances past inserted values automatically.
    async fn advance_sequences(&self, _: &mut Connection, _: &WritePlan, _: &[&Row]) -> Result<()> {
        Ok(())
    }

    async fn query_values(
        &self,
        connection: &mut Connection,
        query: &ValueQuery<'_>,
    ) -> Result<Vec<(i64, Option<String>)>> {
        connection
            .run_watched(async |session: &mut MySqlConnection| {
                lookup::query_values(session, query).await
            })
            .await
    }

    async fn can_store(
        &self,
        _: &mut Connection,
        column: &TableColumn,
        value: &Value,
    ) -> Result<bool> {
        Ok(cleanup::can_store_losslessly(column, value))
    }

    async fn validate_cleanup(&self, connection: &mut Connection, cleanup: &Cleanup) -> Result<()> {
        catalog::check_engine(connection, &cleanup.table).await?;
        connection.execute_script(&cleanup::build_cleanup_explain(cleanup)).await
    }

    async fn run_cleanup(
        &self,
        connection: &mut Connection,
        cleanup: &Cleanup,
        statement: CleanupStatement,
        keys: &[&Key],
    ) -> Result<u64> {
        connection
            .run_watched(async |session: &mut MySqlConnection| {
                cleanup::run_cleanup(session, cleanup, statement, keys).await
            })
            .await
    }

    fn get_cleanup_batch_size(&self, _: &Cleanup) -> usize {
        cleanup::KEYS_PER_STATEMENT
    }

    fn bind_cleanup_keys(&self, _: &mut Select<'_>, cleanup: &Cleanup, keys: &[&Key]) -> String {
        cleanup::build_key_condition(cleanup, keys)
    }

    async fn check_task_query(&self, connection: &mut Connection, query: &Query) -> Result<()> {
        let sql = query.substitute_parameters(|_| "NULL".to_owned());
        written_tables::check_statement_engines(connection, &sql).await
    }

    async fn may_have_non_transactional_tables(&self, connection: &mut Connection) -> Result<bool> {
        rollback::may_have_non_transactional_tables(connection).await
    }

    async fn run_task_statement(
        &self,
        connection: &mut Connection,
        task: &Task,
        index: usize,
    ) -> Result<u64> {
        task::run_statement(connection, task, index).await
    }

    async fn end_task(&self, _: &mut Connection) -> Result<()> {
        Ok(())
    }
}

async fn write_with_local_times(
    session: &mut MySqlConnection,
    write: &WritePlan,
    rows: &[&Row],
) -> Result<WriteResult> {
    let columns = Vec::from_iter(write.columns());
    timestamp::with_local_times(session, &columns, rows, async |session, rows| {
        let outcome = write::write_rows(session, write, rows).await;
        let has_temporary_table =
            write.policy.mode == WriteMode::Update || write.catalog.has_temporary_table;
        rollback::check_rollback(session, outcome, has_temporary_table).await
    })
    .await
}
