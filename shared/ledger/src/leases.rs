//! Leases prevent two consumers from making the same chunk's paid API calls. Correctness does not depend on them.

use std::time::Duration;

use chunkline_core::error::Result;
use chunkline_core::execution::{ChunkId, StepId};
use chunkline_database::{Argument, arguments};

use crate::Ledger;

pub struct Lease {
    ledger: Ledger,
    /// The run, step, chunk and holder.
    sql_arguments: [Argument; 4],
    pub holder: i64,
    calls_api: bool,
}

const HOLDER_FILTER: &str = "run = $1 AND step = $2 AND chunk = $3 AND holder = $4";

impl Lease {
    pub const RENEWAL_INTERVAL: Duration = Duration::from_millis(1500);

    /// Four times `RENEWAL_INTERVAL`: the delay before a crashed consumer's chunk can be leased again.
    const LEASE_TTL: Duration = Duration::from_secs(6);

    /// Creates a lease on `chunk` without acquiring it.
    pub fn new(ledger: &Ledger, chunk: &ChunkId, calls_api: bool) -> Self {
        let holder: i64 = rand::random();
        let row = arguments![&chunk.run, chunk.step, chunk.chunk, holder];
        Self { ledger: ledger.clone(), sql_arguments: row, holder, calls_api }
    }

    pub async fn try_acquire(&self) -> Result<bool> {
        let expires_at = format!("{{now}} + {}", Self::LEASE_TTL.as_micros());
        let calls_api = i64::from(self.calls_api);
        let insert_sql = format!(
            "INSERT INTO chunkline_leases VALUES ($1, $2, $3, $4, {expires_at}, {calls_api})"
        );
        let update_sql = format!(
            "UPDATE chunkline_leases SET holder = $4, expires_at = {expires_at}
             WHERE run = $1 AND step = $2 AND chunk = $3 AND (holder = $4 OR expires_at < {{now}})"
        );
        Ok(self.ledger.database.insert_unless_duplicate(&insert_sql, &self.sql_arguments).await?
            || self.execute_statement(&update_sql).await?)
    }

    pub async fn renew_if_held(&self) -> Result<bool> {
        let ttl_micros = Self::LEASE_TTL.as_micros();
        self.execute_statement(&format!(
            "UPDATE chunkline_leases SET expires_at = {{now}} + {ttl_micros} WHERE {HOLDER_FILTER}"
        ))
        .await
    }

    pub async fn release(&self) -> Result<()> {
        self.execute_statement(&format!("DELETE FROM chunkline_leases WHERE {HOLDER_FILTER}"))
            .await
            .map(drop)
    }

    async fn execute_statement(&self, sql: &str) -> Result<bool> {
        Ok(self.ledger.database.execute(sql, &self.sql_arguments).await? == 1)
    }
}

impl Ledger {
    /// Returns the chunks of `step` that have an unexpired lease.
    pub async fn list_leased_chunks(&self, step: impl Into<StepId>) -> Result<Vec<i64>> {
        let step = &step.into();
        let sql = "SELECT chunk FROM chunkline_leases WHERE run = $1 AND step = $2 AND expires_at >= {now}";
        let chunks = self.database.fetch(sql, &arguments![&step.run, step.step]).await?;
        Ok(chunks.into_iter().map(|(chunk,)| chunk).collect())
    }
}
