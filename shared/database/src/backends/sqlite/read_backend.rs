//! Reading from SQLite.

use std::os::unix::fs::MetadataExt;

use async_trait::async_trait;
use chrono::{DateTime, Utc};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Column, Row};
use futures::stream::BoxStream;

use super::{SqliteBackend, catalog, rows};
use crate::backend::ReadBackend;
use crate::query::Query;
use crate::session::Session;
use crate::{Connection, Database, Instance, Relation, Select, Table, TableName, arguments};

#[async_trait]
impl ReadBackend for SqliteBackend {
    async fn describe_table(
        &self,
        connection: &mut Connection,
        name: &TableName,
    ) -> Result<Option<Table>> {
        catalog::describe_table(connection, name).await
    }

    async fn describe_query(&self, connection: &mut Connection, query: &Query) -> Result<Relation> {
        catalog::describe_query(connection, query).await
    }

    async fn get_view_definition(
        &self,
        connection: &mut Connection,
        table: &Table,
    ) -> Result<Option<String>> {
        let sql = "SELECT sql FROM sqlite_schema WHERE type = 'view' AND name = $1 COLLATE NOCASE";
        Ok(connection
            .fetch(sql, &arguments![&table.name.name])
            .await?
            .pop()
            .and_then(|(value,)| value))
    }

    async fn is_plain_table(&self, connection: &mut Connection, table: &Table) -> Result<bool> {
        let sql = "SELECT count(*) FROM pragma_table_list($1) WHERE type = 'table' AND NOT EXISTS (
                       SELECT 1 FROM sqlite_schema WHERE type = 'trigger' AND tbl_name = $1 COLLATE NOCASE)";
        Ok(connection
            .fetch::<(i64,)>(sql, &arguments![&table.name.name])
            .await?
            .iter()
            .any(|(count,)| *count > 0))
    }

    /// No conversion is needed: a comparison applies the column's affinity to the value.
    async fn get_conversion(&self, _: &mut Connection, _: &Table, _: &Column) -> Result<String> {
        Ok(String::new())
    }

    async fn is_denied(&self, _: &mut Connection, _: &str) -> Result<bool> {
        Ok(false)
    }

    async fn get_storage_id(&self, _: &Database, _: &Table) -> Result<Option<String>> {
        Ok(None)
    }

    /// Identifies the file by inode and creation time. A path is no identifier: containers may mount one file at
    /// different paths, and two hosts may have different files at the same path.
    async fn get_instance(&self, _: &Database, _: Option<&Table>) -> Result<Instance> {
        let metadata = self.path.metadata().map_err(|error| Error::fatal(error).at(self))?;
        let created_at = metadata.created().ok().map(DateTime::<Utc>::from);
        Ok(Instance {
            database: format!("{}/{created_at:?}", metadata.ino()),
            ..Instance::default()
        })
    }

    async fn begin_read(&self, _: &mut Connection) -> Result<()> {
        Ok(())
    }

    async fn end_read(&self, _: &mut Connection) -> Result<()> {
        Ok(())
    }

    async fn stream_rows<'a>(
        &self,
        session: &'a mut Session,
        select: &'a Select<'_>,
    ) -> Result<BoxStream<'a, Result<Row>>> {
        Ok(rows::stream_rows(session.downcast(), select))
    }
}
