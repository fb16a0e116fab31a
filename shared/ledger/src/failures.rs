//! Failed items. A record is immutable: it is superseded by the completion of the chunk that retries it.

use chunkline_core::bounds::Bounds;
use chunkline_core::error::Result;
use chunkline_core::execution::{StepExecutionId, StepId};
use chunkline_core::item::Key;
use chunkline_database::{Argument, Record, ResultRow, Transaction, arguments};
use serde::{Deserialize, Serialize};

use crate::{Commit, Completion, Ledger, decode_msgpack, encode_msgpack, sanitize_message};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub key: Key,
    pub cause: String,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct FailureRecord {
    pub chunk: i64,
    #[serde(skip)]
    position: i64,
    /// The item's key or line number, as text.
    pub item: String,
    pub cause: String,
}

impl Record for FailureRecord {
    fn decode(row: &ResultRow<'_>) -> Result<Self> {
        Ok(Self {
            chunk: row.get("chunk")?,
            position: row.get("position")?,
            item: row.get("item")?,
            cause: row.get("cause")?,
        })
    }
}

impl Ledger {
    /// Returns up to `limit` items whose latest attempt failed, starting after the record `after`.
    pub async fn list_failed_items(
        &self,
        step: impl Into<StepId>,
        after: Option<&FailureRecord>,
        limit: i64,
    ) -> Result<Vec<FailureRecord>> {
        let step = &step.into();
        let start_after = after.map_or((0, 0), |last| (last.chunk, last.position));
        self.list_failed_items_after(step, start_after, limit).await
    }

    /// Like [`Self::list_failed_items`], but starts at the first failure in `chunk` or a later chunk.
    pub async fn list_failed_items_from(
        &self,
        step: impl Into<StepId>,
        chunk: i64,
        limit: i64,
    ) -> Result<Vec<FailureRecord>> {
        let step = &step.into();
        self.list_failed_items_after(step, (chunk, 0), limit).await
    }

    async fn list_failed_items_after(
        &self,
        step: &StepId,
        (chunk, position): (i64, i64),
        limit: i64,
    ) -> Result<Vec<FailureRecord>> {
        // MySQL uses the index for `chunk >=` but not for a row comparison. PostgreSQL would plan NOT EXISTS as a join,
        // and read every retry before the first failure.
        self.database.fetch(
                "SELECT chunk, position, item, cause FROM chunkline_failures failure
                 WHERE run = $1 AND step = $2 AND chunk >= $3 AND (chunk, position) > ($3, $4) AND (
                     SELECT max((SELECT digest FROM chunkline_completions WHERE run = $1 AND step = $2 AND chunk = retry.chunk))
                     FROM chunkline_chunks retry WHERE run = $1 AND step = $2 AND retries = failure.chunk) IS NULL
                 ORDER BY chunk, position LIMIT $5",
                &arguments![&step.run, step.step, chunk, position, limit],
            )
            .await
    }

    /// Returns the chunks that have failed items and no retry chunk.
    pub async fn list_chunks_to_retry(&self, execution: &StepExecutionId) -> Result<Vec<i64>> {
        let sql = "SELECT chunk FROM chunkline_completions completion
                   WHERE run = $1 AND step = $2 AND items_failed > 0 AND NOT EXISTS (
                       SELECT 1 FROM chunkline_chunks WHERE run = $1 AND step = $2 AND retries = completion.chunk)
                   ORDER BY chunk";
        let chunks = self.database.fetch(sql, &arguments![&execution.run, execution.step]).await?;
        Ok(chunks.into_iter().map(|(chunk,)| chunk).collect())
    }

    /// Returns the keys of the items that failed in `chunk`, in source order.
    pub async fn list_failed_keys(&self, step: impl Into<StepId>, chunk: i64) -> Result<Vec<Key>> {
        let step = &step.into();
        let sql = "SELECT item_key FROM chunkline_failures WHERE run = $1 AND step = $2 AND chunk = $3 ORDER BY position";
        let keys = self
            .database
            .fetch::<(Vec<u8>,)>(sql, &arguments![&step.run, step.step, chunk])
            .await?;
        keys.iter().map(|(key,)| decode_msgpack(key)).collect()
    }
}

impl Commit<'_> {
    /// Returns the keys that the retry chunk `chunk` was planned with, including those that the source no longer has.
    pub async fn list_retried_keys(&mut self, chunk: i64) -> Result<Vec<Key>> {
        let sql = "SELECT bounds FROM chunkline_chunks WHERE run = $1 AND step = $2 AND chunk = $3";
        let arguments = arguments![&self.execution.run, self.execution.step, chunk];
        let record = self.fetch_from_ledger(sql, &arguments).await?.pop();
        Ok(match record.map(|(bounds,): (Vec<u8>,)| decode_msgpack(&bounds)).transpose()? {
            Some(Bounds::Keys(keys)) => keys,
            _ => Vec::new(),
        })
    }

    /// Returns `text` redacted, truncated and escaped, as it would be stored in a failure record.
    pub fn to_stored_message(&self, text: &str) -> String {
        self.transaction.to_storable_text(&sanitize_message(text))
    }
}

pub(crate) async fn insert_failures(
    transaction: &mut Transaction,
    execution: &StepExecutionId,
    completions: &[Completion],
) -> Result<()> {
    let mut rows = Vec::new();
    for Completion { chunk, failures, .. } in completions {
        rows.extend(build_failure_rows(transaction, execution, (*chunk, 1), failures));
    }
    transaction.insert("INSERT INTO chunkline_failures VALUES {rows}", rows).await
}

/// Adds `failures` to the complete `chunk`. They are stored under its latest retry, if it has one, because a retry
/// supersedes all records of its chunk.
pub(crate) async fn append_failures(
    transaction: &mut Transaction,
    execution: &StepExecutionId,
    mut chunk: i64,
    failures: &[Failure],
) -> Result<()> {
    let StepExecutionId { run, step, .. } = execution;
    let sql = "SELECT chunk FROM chunkline_chunks WHERE run = $1 AND step = $2 AND retries = $3";
    while let Some((retry,)) = transaction.fetch(sql, &arguments![run, *step, chunk]).await?.pop() {
        chunk = retry;
    }
    let sql = "SELECT coalesce(max(position), 0) + 1 FROM chunkline_failures WHERE run = $1 AND step = $2 AND chunk = $3";
    let record = transaction.fetch(sql, &arguments![run, *step, chunk]).await?.pop();
    let rows = build_failure_rows(
        transaction,
        execution,
        (chunk, record.map_or(1, |(next,)| next)),
        failures,
    );
    transaction.insert("INSERT INTO chunkline_failures VALUES {rows}", rows).await
}

fn build_failure_rows(
    transaction: &Transaction,
    execution: &StepExecutionId,
    (chunk, first_position): (i64, i64),
    failures: &[Failure],
) -> Vec<[Argument; 7]> {
    let build_row = |(Failure { key, cause }, position): (&Failure, i64)| {
        arguments![
            &execution.run,
            execution.step,
            chunk,
            position,
            encode_msgpack(key),
            transaction.to_storable_text(&sanitize_message(&key.to_string())),
            transaction.to_storable_text(&sanitize_message(cause))
        ]
    };
    failures.iter().zip(first_position..).map(build_row).collect()
}
