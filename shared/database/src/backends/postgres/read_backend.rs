//! Reading from PostgreSQL.

use async_trait::async_trait;
use chunkline_core::error::Result;
use chunkline_core::item::{Column, Row};
use futures::stream::BoxStream;
use sqlx::{AssertSqlSafe, Executor, PgConnection};

use super::error::{INSUFFICIENT_PRIVILEGE, convert_error, has_code};
use super::{PostgresBackend, catalog, instance, read};
use crate::backend::ReadBackend;
use crate::query::Query;
use crate::session::Session;
use crate::{
    Access, Connection, Database, Instance, Relation, Select, Table, TableName, arguments,
};

#[async_trait]
impl ReadBackend for PostgresBackend {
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
        let sql =
            "SELECT pg_get_viewdef(oid) FROM pg_class WHERE oid = $1::regclass AND relkind = 'v'";
        Ok(connection.fetch(sql, &arguments![&table.sql]).await?.pop().and_then(|(value,)| value))
    }

    async fn is_plain_table(&self, connection: &mut Connection, table: &Table) -> Result<bool> {
        let sql = "SELECT count(*) FROM pg_class c
                   WHERE oid = to_regclass($1) AND relkind = 'r' AND NOT relhasrules AND NOT relrowsecurity
                     AND NOT EXISTS (SELECT FROM pg_inherits WHERE c.oid IN (inhrelid, inhparent))
                     AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal)";
        Ok(connection
            .fetch::<(i64,)>(sql, &arguments![&table.sql])
            .await?
            .iter()
            .any(|(count,)| *count > 0))
    }

    async fn get_conversion(
        &self,
        connection: &mut Connection,
        _: &Table,
        column: &Column,
    ) -> Result<String> {
        catalog::get_unbounded_type(connection, column).await
    }

    async fn is_denied(&self, connection: &mut Connection, query: &str) -> Result<bool> {
        let sql = AssertSqlSafe(query.to_owned());
        let execute_query = async move |session: &mut PgConnection| match session.execute(sql).await
        {
            Err(error) if has_code(&error, INSUFFICIENT_PRIVILEGE) => Ok(true),
            result => result.map(|_| false).map_err(convert_error),
        };
        connection.run_watched(execute_query).await
    }

    async fn get_storage_id(&self, database: &Database, table: &Table) -> Result<Option<String>> {
        let sql = "SELECT string_agg(concat(relid::oid, '/', pg_relation_filenode(relid)), ',' ORDER BY relid)
                   FROM (SELECT relid FROM pg_partition_tree(to_regclass($1)) UNION SELECT to_regclass($1)) AS tree
                   WHERE pg_relation_filenode(relid) IS NOT NULL";
        // The query may wait for a table lock, so it does not use the statement sub-pool, which heartbeats need.
        let mut connection = database.acquire_connection(Access::Read).await?;
        Ok(connection.fetch(sql, &arguments![&table.sql]).await?.pop().and_then(|(value,)| value))
    }

    async fn get_instance(&self, database: &Database, table: Option<&Table>) -> Result<Instance> {
        instance::get_instance(database, table).await
    }

    async fn begin_read(&self, connection: &mut Connection) -> Result<()> {
        connection.execute_script(&read::format_begin_read()).await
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
