//! Transactions, each of which starts by taking one named lock.

use std::ops::{Deref, DerefMut};

use chunkline_core::error::Result;

use crate::{Access, Connection, Database};

/// A named lock that is held until the transaction ends. Requests are queued, so shared locks cannot starve an
/// exclusive one.
#[derive(Debug, Clone, Copy)]
pub enum Lock<'a> {
    Shared(&'a str),
    Exclusive(&'a str),
}

/// Rolls back unless it is committed. After a failed statement, either drop it or roll back to a savepoint: PostgreSQL
/// returns no error for the COMMIT of a failed transaction.
pub struct Transaction(Connection);

impl Database {
    pub async fn begin(&self, lock: Lock<'_>) -> Result<Transaction> {
        let mut connection = self.acquire_connection(Access::Write).await?;
        connection.unfinished_count += 1;
        self.url().writer()?.begin_transaction(&mut connection, lock).await?;
        Ok(Transaction(connection))
    }
}

impl Transaction {
    pub async fn commit(self) -> Result<()> {
        self.end_transaction("COMMIT").await
    }

    /// Like [`Self::commit`]. If `is_durable` is false and the database supports asynchronous commit, it does not wait
    /// for the flush to disk.
    pub async fn commit_with_durability(mut self, is_durable: bool) -> Result<()> {
        if let Some(statement) = self.dialect().get_async_commit_statement().filter(|_| !is_durable)
        {
            self.execute_script(statement).await?;
        }
        self.commit().await
    }

    /// Rolls back and returns the session to the pool. Dropping the transaction would close the session instead.
    pub async fn rollback(self) -> Result<()> {
        self.end_transaction("ROLLBACK").await
    }

    async fn end_transaction(mut self, statement: &str) -> Result<()> {
        self.get_url().writer()?.end_transaction(&mut self, statement).await?;
        self.0.unfinished_count -= 1;
        Ok(())
    }
}

impl Deref for Transaction {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.0
    }
}

impl DerefMut for Transaction {
    fn deref_mut(&mut self) -> &mut Connection {
        &mut self.0
    }
}
