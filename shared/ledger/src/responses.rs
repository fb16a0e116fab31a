//! Saved responses of paid API calls, and their related records. Each is stored by key until its item is written.

use std::collections::HashMap;

use chunkline_core::error::Result;
use chunkline_core::execution::ChunkId;
use chunkline_database::{Argument, Lock, Transaction, arguments};
use itertools::Itertools;

use crate::{Commit, CursorState, Ledger, corrupt_ledger_error, decode_msgpack};

/// Keeps a statement's arguments under every database's limit.
const KEYS_PER_STATEMENT: usize = 256;

/// Keys in `0..=MAX_IDENTITY_KEY` are reserved for the records from which an item's idempotency keys are derived. These
/// records are not deleted when a step is repeated.
pub const MAX_IDENTITY_KEY: u128 = u128::MAX >> 32;

#[derive(Debug, Clone, PartialEq)]
pub struct SavedRecord {
    /// Pruning this run deletes the record.
    pub run: String,
    pub content: Vec<u8>,
}

/// One change in a call of [`Ledger::write_records`].
#[derive(Debug, Clone)]
pub enum RecordWrite {
    /// Replaces any record with this key.
    Save {
        chunk: ChunkId,
        key: u128,
        content: Vec<u8>,
    },
    Delete {
        key: u128,
    },
}

impl Ledger {
    pub async fn load_records(&self, keys: &[u128]) -> Result<HashMap<u128, SavedRecord>> {
        let mut records = HashMap::new();
        for (placeholders, arguments) in bind_keys(keys) {
            let sql = format!(
                "SELECT request, run, answer FROM chunkline_answers WHERE request IN ({placeholders})"
            );
            for (key, run, content) in
                self.database.fetch::<(Vec<u8>, _, _)>(&sql, &arguments).await?
            {
                records.insert(decode_key(&key)?, SavedRecord { run, content });
            }
        }
        Ok(records)
    }

    /// Applies `writes` in one transaction. If several have the same key, the last one wins.
    pub async fn write_records(&self, writes: &[&RecordWrite]) -> Result<()> {
        let get_key = |write: &RecordWrite| match *write {
            RecordWrite::Save { key, .. } | RecordWrite::Delete { key } => key,
        };
        let writes = writes.iter().rev().unique_by(|write| get_key(write)).collect_vec();
        let rows = writes.iter().filter_map(|write| match write {
            RecordWrite::Save { chunk, key, content } => Some(arguments![
                &chunk.run,
                chunk.step,
                chunk.chunk,
                encode_key(*key),
                content.clone()
            ]),
            RecordWrite::Delete { .. } => None,
        });
        let rows = rows.collect();
        let mut transaction = self.database.begin(Lock::Shared("answers")).await?;
        delete_records(&mut transaction, &writes.iter().map(|write| get_key(write)).collect_vec())
            .await?;
        transaction.insert_skipping_duplicates("chunkline_answers", rows).await?;
        transaction.commit().await
    }

    pub async fn has_records(&self, run: &str) -> Result<bool> {
        let sql = "SELECT step FROM chunkline_answers WHERE run = $1 LIMIT 1";
        Ok(!self.database.fetch::<(i64,)>(sql, &arguments![run]).await?.is_empty())
    }
}

impl Commit<'_> {
    pub async fn delete_records(&mut self, keys: &[u128]) -> Result<()> {
        delete_records(&mut self.transaction, keys).await
    }

    /// Inserts `records`, which are (key, content) pairs. The keys must not exist yet.
    pub async fn insert_records(&mut self, chunk: i64, records: &[(u128, Vec<u8>)]) -> Result<()> {
        let rows = records.iter().map(|(key, content)| {
            arguments![
                &self.execution.run,
                self.execution.step,
                chunk,
                encode_key(*key),
                content.clone()
            ]
        });
        self.transaction.insert_skipping_duplicates("chunkline_answers", rows.collect()).await
    }
}

/// Deletes the responses of the `by = "version"` steps of `run` from `first_step` on. Unlike other steps, these keep
/// the responses of written items. The responses of all runs that share the cursor are deleted, because a response is
/// reassigned to the last run that read it.
pub(crate) async fn delete_version_responses(
    transaction: &mut Transaction,
    run: &str,
    first_step: i64,
) -> Result<()> {
    let sql = "SELECT series, cursor_state FROM chunkline_steps
               WHERE run = $1 AND step >= $2 AND series IS NOT NULL AND cursor_state IS NOT NULL";
    let cursors = transaction.fetch::<(String, Vec<u8>)>(sql, &arguments![run, first_step]).await?;
    for (series, state) in cursors {
        if let CursorState::Version { .. } = decode_msgpack(&state)? {
            let sql = "DELETE FROM chunkline_answers
                       WHERE (run, step) IN (SELECT run, step FROM chunkline_steps WHERE series = $1) AND request > $2";
            transaction.execute(sql, &arguments![series, encode_key(MAX_IDENTITY_KEY)]).await?;
        }
    }
    Ok(())
}

async fn delete_records(transaction: &mut Transaction, keys: &[u128]) -> Result<()> {
    for (placeholders, arguments) in bind_keys(keys) {
        let sql = format!("DELETE FROM chunkline_answers WHERE request IN ({placeholders})");
        transaction.execute(&sql, &arguments).await?;
    }
    Ok(())
}

/// Splits `keys` into SQL `IN` lists, and returns the placeholders and the arguments of each. The length of a list is
/// padded to a power of two, so that a session prepares only a few distinct statements.
pub(crate) fn bind_keys(keys: &[u128]) -> Vec<(String, Vec<Argument>)> {
    let bind_batch = |keys: &[u128]| {
        let length = keys.len().next_power_of_two();
        let placeholders = (1..=length).map(|number| format!("${number}")).join(",");
        (
            placeholders,
            keys.iter().cycle().take(length).map(|key| encode_key(*key).into()).collect(),
        )
    };
    keys.chunks(KEYS_PER_STATEMENT).map(bind_batch).collect()
}

pub(crate) fn encode_key(key: u128) -> Vec<u8> {
    key.to_be_bytes().to_vec()
}

pub(crate) fn decode_key(bytes: &[u8]) -> Result<u128> {
    bytes.try_into().map(u128::from_be_bytes).map_err(corrupt_ledger_error)
}
