//! Queries about a table that read the minimum number of rows.

use chunkline_core::error::{Class, Result};

use crate::{Access, Database, Relation, Table};

/// Returns a relation that is valid only for counting the first `max_row_count` rows of `table`.
fn limit_rows(table: &Table, max_row_count: u64) -> Relation {
    let sql = format!("(SELECT 1 AS one FROM {} LIMIT {max_row_count})", table.sql);
    Relation { sql, ..Relation::from_table(table) }
}

impl crate::Transaction {
    pub async fn count_rows_up_to(&mut self, table: &Table, max_row_count: u64) -> Result<u64> {
        let relation = limit_rows(table, max_row_count);
        crate::select::parse_count(&self.fetch_rows(&relation.select_count()).await?)
    }
}

impl Database {
    /// Whether `table` has at least `min_row_count` rows.
    pub async fn has_rows(&self, table: &Table, min_row_count: u64) -> Result<bool> {
        Ok(self.count_rows(&limit_rows(table, min_row_count)).await? >= min_row_count)
    }

    /// Whether the account lacks the privilege to select the columns of `table`.
    pub async fn is_select_denied(&self, table: &Table) -> Result<bool> {
        let query = format!("SELECT * FROM {} LIMIT 0", table.sql);
        self.url()
            .backend()
            .is_denied(&mut self.acquire_connection(Access::Read).await?, &query)
            .await
    }

    /// Returns a value that changes when `table` is replaced, truncated or rewritten, or `None` if the database does
    /// not reliably report that. A changed value does not prove that rows were lost, since `VACUUM FULL` also changes
    /// it.
    pub async fn get_storage_id(&self, table: &Table) -> Result<Option<String>> {
        Ok(ignore_permanent_error(self.url().backend().get_storage_id(self, table).await)?
            .flatten())
    }
}

/// Returns `None` after a permanent error, which means that the server lacks a feature or the account lacks a
/// privilege.
pub(crate) fn ignore_permanent_error<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.class() == Class::Transient => Err(error),
        result => Ok(result.ok()),
    }
}
