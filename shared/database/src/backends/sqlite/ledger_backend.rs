//! Storing a ledger in SQLite.

use async_trait::async_trait;
use chunkline_core::error::Result;

use super::SqliteBackend;
use crate::backend::{ArgumentRows, LedgerBackend};
use crate::backends::support;
use crate::{Argument, Connection, Database};

#[async_trait]
impl LedgerBackend for SqliteBackend {
    async fn check_ledger(&self, _: &Database) -> Result<()> {
        Ok(())
    }

    async fn migrate(&self, connection: &mut Connection, migration: &str) -> Result<()> {
        connection.execute_script(migration).await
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

/// Returns `?`, because SQLite finds a numbered placeholder by scanning all the others.
fn format_placeholder(_: usize) -> String {
    "?".to_owned()
}
