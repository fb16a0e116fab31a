//! Pending clean-ups. A clean-up lists items that are committed to the sink, but have not yet been deleted or marked as
//! processed in their source, which is in another database.
//!
//! A clean-up is deleted only once it is applied, since a run that read its items again would count them twice.

use chunkline_core::error::{Class, Result};
use chunkline_core::execution::ChunkId;
use chunkline_core::item::{ItemVersion, Key};
use chunkline_database::{Argument, Lock, arguments};
use serde::{Deserialize, Serialize};

use crate::{Commit, Ledger, decode_msgpack, encode_msgpack, sanitize_message};

const CHUNK_FILTER: &str = "job = $1 AND run = $2 AND step = $3 AND chunk = $4";

/// The content of `item_keys`. Version 1 of the ledger stored an array of keys instead.
#[derive(Serialize, Deserialize)]
struct StoredVersions<K> {
    versions: Vec<(K, u64)>,
}

/// A job's clean-up conflicts that the user has not yet accepted.
pub struct Conflicts {
    pub count: u64,
    /// The keys of the first conflicts, as text.
    pub first_keys: Vec<String>,
}

fn build_arguments(job: &str, chunk: &ChunkId) -> [Argument; 4] {
    arguments![job, &chunk.run, chunk.step, chunk.chunk]
}

impl Ledger {
    /// Returns the chunks with a pending clean-up, in all runs of `job`.
    pub async fn list_pending_cleanups(&self, job: &str) -> Result<Vec<ChunkId>> {
        let sql = "SELECT run, step, chunk FROM chunkline_cleanups WHERE job = $1 ORDER BY run, step, chunk";
        let chunks = self.database.fetch(sql, &arguments![job]).await?;
        Ok(chunks.into_iter().map(|(run, step, chunk)| ChunkId { run, step, chunk }).collect())
    }

    /// Returns the items of the clean-up of `chunk`, or an empty list if it has already been applied.
    pub async fn get_cleanup_items(&self, job: &str, chunk: &ChunkId) -> Result<Vec<ItemVersion>> {
        let sql = format!("SELECT item_keys FROM chunkline_cleanups WHERE {CHUNK_FILTER}");
        let rows = self.database.fetch::<(Vec<u8>,)>(&sql, &build_arguments(job, chunk)).await?;
        rows.first().map_or(Ok(Vec::new()), |(bytes,)| decode_versions(bytes))
    }

    /// Records that a pending clean-up is about to be written to its source.
    pub async fn record_cleanup_attempt(&self, job: &str, chunk: &ChunkId) -> Result<Attempt> {
        let sql = format!(
            "INSERT INTO chunkline_cleanup_attempts
             SELECT job, run, step, chunk FROM chunkline_cleanups WHERE {CHUNK_FILTER}"
        );
        match self.database.execute(&sql, &build_arguments(job, chunk)).await {
            Ok(1) => Ok(Attempt::First),
            Err(error) if error.class() != Class::Item => Err(error),
            // Another producer has completed the clean-up, or the primary key is violated.
            _ => Ok(Attempt::Repeated),
        }
    }

    /// Removes the clean-up and records its `conflicts`, unless another producer has completed it first.
    pub async fn complete_cleanup(
        &self,
        job: &str,
        chunk: &ChunkId,
        conflicts: &[Key],
    ) -> Result<()> {
        let arguments = build_arguments(job, chunk);
        let delete_from = |table| format!("DELETE FROM {table} WHERE {CHUNK_FILTER}");
        let mut transaction = self.database.begin(Lock::Shared("complete a clean-up")).await?;
        if transaction.execute(&delete_from("chunkline_cleanups"), &arguments).await? == 1 {
            let rows = conflicts.iter().zip(0_i64..).map(|(key, position)| {
                arguments![
                    job,
                    &chunk.run,
                    chunk.step,
                    chunk.chunk,
                    position,
                    self.database.to_storable_text(&sanitize_message(&key.to_string()))
                ]
            });
            transaction
                .insert("INSERT INTO chunkline_conflicts VALUES {rows}", rows.collect())
                .await?;
        }
        transaction.execute(&delete_from("chunkline_cleanup_attempts"), &arguments).await?;
        transaction.commit().await
    }

    /// Returns the conflicts of `job` with at most `limit` of their keys, or `None` if there are none.
    pub async fn find_conflicts(&self, job: &str, limit: i64) -> Result<Option<Conflicts>> {
        let sql = "SELECT item, count(*) OVER () FROM chunkline_conflicts WHERE job = $1
                   ORDER BY run, step, chunk, position LIMIT $2";
        let records = self.database.fetch::<(String, i64)>(sql, &arguments![job, limit]).await?;
        let count = records.first().map(|(_, count)| count.cast_unsigned());
        let first_keys = records.into_iter().map(|(key, _)| key).collect();
        Ok(count.map(|count| Conflicts { count, first_keys }))
    }

    pub async fn delete_conflicts(&self, job: &str) -> Result<()> {
        let sql = "DELETE FROM chunkline_conflicts WHERE job = $1";
        self.database.execute(sql, &arguments![job]).await.map(drop)
    }
}

fn decode_versions(bytes: &[u8]) -> Result<Vec<ItemVersion>> {
    let versions = match decode_msgpack::<Vec<Key>>(bytes) {
        Ok(keys) => keys.into_iter().map(|key| (key, 0)).collect(),
        Err(_) => decode_msgpack::<StoredVersions<Key>>(bytes)?.versions,
    };
    Ok(versions.into_iter().map(|(key, digest)| ItemVersion { key, digest }).collect())
}

impl Commit<'_> {
    pub async fn record_cleanup(
        &mut self,
        job: &str,
        chunk: i64,
        items: &[ItemVersion],
    ) -> Result<()> {
        let versions = items.iter().map(|item| (&item.key, item.digest)).collect();
        let sql = "INSERT INTO chunkline_cleanups VALUES ($1, $2, $3, $4, $5)";
        let row = arguments![
            job,
            &self.execution.run,
            self.execution.step,
            chunk,
            encode_msgpack(&StoredVersions { versions })
        ];
        self.transaction.execute(sql, &row).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_items_are_decoded_with_and_without_versions() {
        let key = Key::from(7);
        let build_expected = |digest| Ok(vec![ItemVersion { key: key.clone(), digest }]);
        assert_eq!(decode_versions(&encode_msgpack(&vec![&key])), build_expected(0));
        let stored = StoredVersions { versions: vec![(&key, u64::MAX)] };
        assert_eq!(decode_versions(&encode_msgpack(&stored)), build_expected(u64::MAX));
    }
}

/// Whether a clean-up may already have taken effect.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Attempt {
    First,
    /// An item that is missing may have been consumed by an earlier attempt, so it is not a conflict.
    Repeated,
}
