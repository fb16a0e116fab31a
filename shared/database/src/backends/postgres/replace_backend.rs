//! Replacing rows in PostgreSQL.

use async_trait::async_trait;
use chunkline_core::error::Result;

use super::PostgresBackend;
use super::read::format_literal;
use super::write_catalog::RELATION_TREE;
use crate::backend::ReplaceBackend;
use crate::replace::group_referenced_columns;
use crate::{Connection, IncomingReferences, Table, TemporaryIndex, WritePlan, arguments};

#[async_trait]
impl ReplaceBackend for PostgresBackend {
    fn format_parameter(&self, text: &str) -> String {
        format_literal(&text.into())
    }

    async fn list_incoming_references(
        &self,
        connection: &mut Connection,
        table: &Table,
    ) -> Result<IncomingReferences> {
        let sql = format!(
            "{RELATION_TREE}
             SELECT pg_constraint.oid::text, attname::text
             FROM tree JOIN pg_constraint ON contype = 'f' AND confrelid = tree.oid
             JOIN pg_attribute ON attrelid = confrelid AND attnum = ANY (confkey) ORDER BY 1, attnum"
        );
        let records = connection.fetch(&sql, &arguments![&table.sql]).await?;
        Ok(IncomingReferences {
            keys: group_referenced_columns(&records),
            may_be_incomplete: false,
        })
    }

    async fn create_temporary_table(
        &self,
        connection: &mut Connection,
        name: &str,
        write: &WritePlan,
        index: TemporaryIndex,
    ) -> Result<String> {
        let (table, columns) = (format!("pg_temp.{name}"), write.format_all_columns());
        let create_index = match index {
            TemporaryIndex::None => String::new(),
            TemporaryIndex::NonUnique => format!("; CREATE INDEX ON {table} ({columns})"),
            TemporaryIndex::Unique => format!("; CREATE UNIQUE INDEX ON {table} ({columns})"),
        };
        let script = format!(
            "{}; CREATE TEMPORARY TABLE {name} AS SELECT {columns} FROM {} LIMIT 0{create_index}",
            self.format_drop_temporary(&table),
            write.table.sql
        );
        connection.execute_script(&script).await.map(|()| table)
    }

    /// DELETE would leave dead rows, which every later statement of the transaction scans.
    fn format_clear_temporary(&self, table: &str) -> String {
        format!("TRUNCATE {table}")
    }

    fn format_drop_temporary(&self, table: &str) -> String {
        format!("DROP TABLE IF EXISTS {table}")
    }

    /// TRUNCATE would block readers, and show an empty table to those with an older snapshot.
    fn format_unreferenced_delete(&self, from_clause: &str) -> String {
        format!("DELETE {from_clause}")
    }
}
