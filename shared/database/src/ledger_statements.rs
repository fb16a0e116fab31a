//! The statements of the ledger whose implementation differs between backends.

use chunkline_core::error::Result;

use crate::backend::ArgumentRows;
use crate::{Access, Argument, Connection, Database, Transaction};

impl Database {
    /// Fails if one of the ledger's tables is not transactional.
    pub async fn check_ledger(&self) -> Result<()> {
        self.url().ledger()?.check_ledger(self).await
    }

    /// Like [`Connection::insert_unless_duplicate`].
    pub async fn insert_unless_duplicate(&self, sql: &str, arguments: &[Argument]) -> Result<bool> {
        self.acquire(Access::Write, true).await?.insert_unless_duplicate(sql, arguments).await
    }
}

impl Connection {
    /// Runs `sql`, an INSERT of one row, like [`Self::execute`]. Returns `false` if the row violates a unique index.
    pub async fn insert_unless_duplicate(
        &mut self,
        sql: &str,
        arguments: &[Argument],
    ) -> Result<bool> {
        self.get_url().ledger()?.insert_unless_duplicate(self, sql, arguments).await
    }
}

impl Transaction {
    /// Runs a migration file that is written for this database's dialect.
    pub async fn migrate(&mut self, migration: &str) -> Result<()> {
        self.get_url().ledger()?.migrate(self, migration).await
    }

    /// Runs a statement in which `{rows}` stands for a VALUES list.
    pub async fn insert<const WIDTH: usize>(
        &mut self,
        sql: &str,
        rows: Vec<[Argument; WIDTH]>,
    ) -> Result<()> {
        self.get_url().ledger()?.insert_rows(self, sql, flatten_rows(&rows)).await
    }

    /// Inserts the rows whose keys are not in `table`.
    pub async fn insert_skipping_duplicates<const WIDTH: usize>(
        &mut self,
        table: &str,
        rows: Vec<[Argument; WIDTH]>,
    ) -> Result<()> {
        self.get_url()
            .ledger()?
            .insert_absent_rows(self, table, flatten_rows(&rows), None)
            .await
            .map(drop)
    }

    /// Like [`Self::insert_skipping_duplicates`], but returns the values of the inserted rows in one integer column.
    /// `returned` is that column's name and index.
    pub async fn insert_if_absent<const WIDTH: usize>(
        &mut self,
        table: &str,
        rows: Vec<[Argument; WIDTH]>,
        returned: (&str, usize),
    ) -> Result<Vec<i64>> {
        self.get_url()
            .ledger()?
            .insert_absent_rows(self, table, flatten_rows(&rows), Some(returned))
            .await
    }
}

fn flatten_rows<const WIDTH: usize>(rows: &[[Argument; WIDTH]]) -> ArgumentRows<'_> {
    ArgumentRows { arguments: rows.as_flattened(), width: WIDTH }
}
