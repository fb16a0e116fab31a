//! Storing a ledger in PostgreSQL.

use async_trait::async_trait;
use chunkline_core::error::Result;

use super::PostgresBackend;
use crate::backend::{ArgumentRows, LedgerBackend};
use crate::backends::support;
use crate::{Argument, Connection, Database};

#[async_trait]
impl LedgerBackend for PostgresBackend {
    async fn check_ledger(&self, _: &Database) -> Result<()> {
        Ok(())
    }

    /// Replaces `{bytes}`, the placeholder for BYTEA in the first migration, which is released and cannot be edited.
    async fn migrate(&self, connection: &mut Connection, migration: &str) -> Result<()> {
        connection.execute_script(&migration.replace("{bytes}", "BYTEA")).await
    }

    async fn insert_unless_duplicate(
        &self,
        connection: &mut Connection,
        sql: &str,
        arguments: &[Argument],
    ) -> Result<bool> {
        support::insert_unless_duplicate(connection, sql, arguments).await
    }

    async fn insert_rows(
        &self,
        connection: &mut Connection,
        sql: &str,
        rows: ArgumentRows<'_>,
    ) -> Result<()> {
        support::insert_rows(connection, sql, rows, format_placeholder).await.map(drop)
    }

    async fn insert_absent_rows(
        &self,
        connection: &mut Connection,
        table: &str,
        rows: ArgumentRows<'_>,
        returned: Option<(&str, usize)>,
    ) -> Result<Vec<i64>> {
        support::insert_absent_rows(connection, table, rows, returned, format_placeholder).await
    }
}

fn format_placeholder(number: usize) -> String {
    format!("${number}")
}
