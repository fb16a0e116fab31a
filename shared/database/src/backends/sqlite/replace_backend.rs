//! Replacing rows in SQLite.

use async_trait::async_trait;
use chunkline_core::error::Result;

use super::SqliteBackend;
use super::arguments::parse_parameter;
use super::dialect::Sqlite;
use super::write_catalog::get_comparison;
use crate::backend::ReplaceBackend;
use crate::replace::group_referenced_columns;
use crate::write_catalog::Normalization;
use crate::{Connection, Dialect, IncomingReferences, Table, TemporaryIndex, WritePlan, arguments};

#[async_trait]
impl ReplaceBackend for SqliteBackend {
    /// Parenthesizes the literal, because a negative number after a minus sign would form `--`, a SQL comment.
    fn format_parameter(&self, text: &str) -> String {
        format!("({})", Sqlite.format_literal(&parse_parameter(text)))
    }

    async fn list_incoming_references(
        &self,
        connection: &mut Connection,
        table: &Table,
    ) -> Result<IncomingReferences> {
        let schema = table.name.schema.as_deref().unwrap_or("main");
        // `to` is null if the foreign key refers to the primary key without naming its columns.
        let sql = format!(
            "SELECT child.name || '.' || reference.id,
                    coalesce(reference.\"to\", (SELECT name FROM pragma_table_info($1, $2) WHERE pk = reference.seq + 1), '')
             FROM {}.sqlite_schema AS child, pragma_foreign_key_list(child.name, $2) AS reference
             WHERE child.type = 'table' AND reference.\"table\" = $1 COLLATE NOCASE ORDER BY 1, reference.seq",
            Sqlite.quote(schema)
        );
        let records = connection.fetch(&sql, &arguments![&table.name.name, schema]).await?;
        Ok(IncomingReferences {
            keys: group_referenced_columns(&records),
            may_be_incomplete: false,
        })
    }

    /// Declares each column, because CREATE TABLE AS does not copy collations.
    async fn create_temporary_table(
        &self,
        connection: &mut Connection,
        name: &str,
        write: &WritePlan,
        index: TemporaryIndex,
    ) -> Result<String> {
        let mut definitions = Vec::new();
        for target in write.columns() {
            let collation =
                match get_comparison(connection, &write.table, target).await?.normalization {
                    Normalization::AsciiLowercase => "NOCASE",
                    Normalization::TrimTrailingSpaces => "RTRIM",
                    _ => "BINARY",
                };
            let column = Sqlite.quote(&target.column.name);
            definitions.push(format!("{column} {} COLLATE {collation}", target.storage));
        }
        let (table, columns) = (format!("temp.{name}"), write.format_all_columns());
        let format_index = |kind| format!("; CREATE {kind} {table}_index ON {name} ({columns})");
        let create_index = match index {
            TemporaryIndex::None => String::new(),
            TemporaryIndex::NonUnique => format_index("INDEX"),
            TemporaryIndex::Unique => format_index("UNIQUE INDEX"),
        };
        let script = format!(
            "{}; CREATE TABLE {table} ({}){create_index}",
            self.format_drop_temporary(&table),
            definitions.join(", ")
        );
        connection.execute_script(&script).await.map(|()| table)
    }

    fn format_clear_temporary(&self, table: &str) -> String {
        format!("DELETE FROM {table}")
    }

    fn format_drop_temporary(&self, table: &str) -> String {
        format!("DROP TABLE IF EXISTS {table}")
    }

    fn format_unreferenced_delete(&self, from_clause: &str) -> String {
        format!("DELETE {from_clause}")
    }
}
