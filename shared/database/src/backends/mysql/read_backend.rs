//! Implements [`ReadBackend`] for MySQL and MariaDB.

use async_trait::async_trait;
use chunkline_core::error::Result;
use chunkline_core::item::{Column, Row};
use futures::stream::BoxStream;
use sqlx::{AssertSqlSafe, Executor, MySqlConnection};

use super::error::{convert_error, has_error_number};
use super::{MysqlBackend, catalog, lookup, read};
use crate::backend::ReadBackend;
use crate::query::Query;
use crate::session::Session;
use crate::{Connection, Database, Instance, Relation, Select, Table, TableName, arguments};

/// ER_TABLEACCESS_DENIED_ERROR and ER_COLUMNACCESS_DENIED_ERROR.
const ACCESS_DENIED: [u16; 2] = [1142, 1143];

#[async_trait]
impl ReadBackend for MysqlBackend {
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
        let sql = "SELECT CAST(view_definition AS CHAR) FROM information_schema.views
                   WHERE table_schema = $1 AND table_name = $2";
        Ok(connection
            .fetch(sql, &arguments![table.name.schema.as_ref(), &table.name.name])
            .await?
            .pop()
            .and_then(|(value,)| value))
    }

    async fn is_plain_table(&self, connection: &mut Connection, table: &Table) -> Result<bool> {
        let sql = "SELECT count(*) FROM information_schema.tables
                   WHERE table_schema = $1 AND table_name = $2 AND table_type = 'BASE TABLE'
                     AND create_options NOT LIKE '%partitioned%'
                     AND NOT EXISTS (SELECT 1 FROM information_schema.triggers
                                     WHERE event_object_schema = $1 AND event_object_table = $2)";
        Ok(connection
            .fetch::<(i64,)>(sql, &arguments![table.name.schema.as_ref(), &table.name.name])
            .await?
            .iter()
            .any(|(count,)| *count > 0))
    }

    async fn get_conversion(
        &self,
        connection: &mut Connection,
        table: &Table,
        column: &Column,
    ) -> Result<String> {
        lookup::get_conversion(connection, table, column).await
    }

    async fn is_denied(&self, connection: &mut Connection, query: &str) -> Result<bool> {
        let sql = AssertSqlSafe(query.to_owned());
        let select = async move |session: &mut MySqlConnection| match session.execute(sql).await {
            Err(error) if has_error_number(&error, &ACCESS_DENIED) => Ok(true),
            result => result.map(|_| false).map_err(convert_error),
        };
        connection.run_watched(select).await
    }

    /// Reads `innodb_tables`, which requires the PROCESS privilege and does not exist in MariaDB.
    async fn get_storage_id(&self, database: &Database, table: &Table) -> Result<Option<String>> {
        // A partition's name has the form `schema/table#p#partition`.
        let sql = "SELECT CAST(sum(table_id) AS CHAR) FROM information_schema.innodb_tables
                   WHERE substring_index(name, '#p#', 1) = concat($1, '/', $2)";
        Ok(database
            .fetch(sql, &arguments![table.name.schema.as_ref(), &table.name.name])
            .await?
            .pop()
            .and_then(|(value,)| value))
    }

    async fn get_instance(&self, database: &Database, table: Option<&Table>) -> Result<Instance> {
        let sql = "SELECT CAST(coalesce($1, database(), '') AS CHAR),
                          CAST(concat_ws('/', @@hostname, @@port, @@datadir) AS CHAR)";
        let (name, server) = database
            .fetch(sql, &arguments![table.map(|table| &table.sql)])
            .await?
            .pop()
            .unwrap_or_default();
        // MariaDB has neither `gtid_executed` nor `server_uuid`.
        let position =
            database.fetch_if_supported("SELECT CAST(@@global.gtid_executed AS CHAR)").await?;
        let cluster = database.fetch_if_supported("SELECT CAST(@@server_uuid AS CHAR)").await?;
        Ok(Instance {
            database: name,
            server,
            cluster,
            address: self.to_string(),
            position: position.unwrap_or_default(),
        })
    }

    async fn begin_read(&self, connection: &mut Connection) -> Result<()> {
        connection.execute_script("START TRANSACTION READ ONLY").await
    }

    async fn end_read(&self, connection: &mut Connection) -> Result<()> {
        connection.execute_script("COMMIT").await
    }

    async fn stream_rows<'a>(
        &self,
        session: &'a mut Session,
        select: &'a Select<'_>,
    ) -> Result<BoxStream<'a, Result<Row>>> {
        read::stream_rows(session.downcast(), select).await
    }
}
