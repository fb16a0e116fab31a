//! Replacing rows in MySQL.

use async_trait::async_trait;
use chunkline_core::error::Result;

use super::MysqlBackend;
use super::literal::format_literal;
use super::rollback::lacks_global_select;
use crate::backend::ReplaceBackend;
use crate::replace::group_referenced_columns;
use crate::{Connection, IncomingReferences, Table, TemporaryIndex, WritePlan, arguments};

#[async_trait]
impl ReplaceBackend for MysqlBackend {
    fn format_parameter(&self, text: &str) -> String {
        format_literal(&text.into())
    }

    async fn list_incoming_references(
        &self,
        connection: &mut Connection,
        table: &Table,
    ) -> Result<IncomingReferences> {
        let sql = "SELECT CAST(concat_ws('.', table_schema, table_name, constraint_name) AS CHAR),
                          CAST(referenced_column_name AS CHAR)
                   FROM information_schema.key_column_usage
                   WHERE referenced_table_schema = $1 AND referenced_table_name = $2 ORDER BY 1, ordinal_position";
        let name = &table.name;
        let records = connection.fetch(sql, &arguments![name.schema.as_ref(), &name.name]).await?;
        // A foreign key can reference only indexed columns.
        let sql = "SELECT count(*) FROM information_schema.statistics WHERE table_schema = $1 AND table_name = $2";
        let index_column_counts: Vec<(i64,)> =
            connection.fetch(sql, &arguments![name.schema.as_ref(), &name.name]).await?;
        Ok(IncomingReferences {
            keys: group_referenced_columns(&records),
            may_be_incomplete: index_column_counts != [(0,)]
                && lacks_global_select(connection).await?,
        })
    }

    /// DDL on a temporary table causes no implicit commit.
    async fn create_temporary_table(
        &self,
        connection: &mut Connection,
        name: &str,
        write: &WritePlan,
        index: TemporaryIndex,
    ) -> Result<String> {
        let columns = write.format_all_columns();
        let index = match index {
            TemporaryIndex::None => String::new(),
            TemporaryIndex::NonUnique => format!("(KEY ({columns}))"),
            TemporaryIndex::Unique => format!("(UNIQUE KEY ({columns}))"),
        };
        let script = format!(
            "{}; CREATE TEMPORARY TABLE {name} {index} ENGINE = InnoDB SELECT {columns} FROM {} LIMIT 0",
            self.format_drop_temporary(name),
            write.table.sql
        );
        connection.execute_script(&script).await.map(|()| name.to_owned())
    }

    fn format_clear_temporary(&self, table: &str) -> String {
        format!("DELETE FROM {table}")
    }

    fn format_drop_temporary(&self, table: &str) -> String {
        format!("DROP TEMPORARY TABLE IF EXISTS {table}")
    }

    /// Disabling the checks prevents a cascade into a database whose foreign keys the account cannot see. If the DELETE
    /// fails, the transaction is dropped and its session is closed.
    fn format_unreferenced_delete(&self, from_clause: &str) -> String {
        format!("SET foreign_key_checks = 0; DELETE {from_clause}; SET foreign_key_checks = 1")
    }
}
