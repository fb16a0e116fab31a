//! Receipts: the rows that make each chunk take effect once in a remote database.

use std::collections::{BTreeMap, HashSet};

use chunkline_core::crash::crash_point;
use chunkline_core::error::{Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_database::{Access, Connection, Lock, Transaction};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::remote::{EXECUTION_FILTER, RemoteDatabase};
use crate::remote_commit::BufferedWrites;
use crate::remote_fence::is_fence_recorded_open;
use crate::{ChunkResult, Commit, Ledger, decode_msgpack, format_in_list};

/// Limits the memory used to copy one batch of receipts, since a receipt may hold the key of each item of its chunk.
const RECEIPTS_PER_COPY: usize = 50;

/// Everything that the ledger records for one chunk.
#[derive(Serialize, Deserialize)]
pub(crate) struct Receipt {
    pub result: ChunkResult,
    pub writes: BufferedWrites,
}

impl Ledger {
    /// Returns the receipts of `chunks` by chunk number. `None` is the tombstone of a chunk that is split.
    pub(crate) async fn read_receipts(
        &self,
        connection: &mut Connection,
        execution: &StepExecutionId,
        chunks: &[i64],
    ) -> Result<BTreeMap<i64, Option<Receipt>>> {
        if chunks.is_empty() {
            return Ok(BTreeMap::new());
        }
        let sql = format!(
            "SELECT chunk, content FROM chunkline_receipts WHERE {EXECUTION_FILTER} AND chunk IN ({})",
            format_in_list(chunks.iter().copied())
        );
        let rows: Vec<(i64, Option<Vec<u8>>)> =
            connection.fetch(&sql, &self.build_remote_key(execution)).await?;
        rows.into_iter()
            .map(|(chunk, content)| {
                Ok((chunk, content.as_deref().map(decode_msgpack).transpose()?))
            })
            .collect()
    }

    /// Inserts each chunk's content, and returns whether none of the chunks had a receipt. If another transaction is
    /// inserting one of them, this blocks until it commits or rolls back.
    pub(crate) async fn insert_receipts(
        &self,
        transaction: &mut Transaction,
        execution: &StepExecutionId,
        contents: Vec<(i64, Option<Vec<u8>>)>,
    ) -> Result<bool> {
        let build_row = |(chunk, content): (i64, Option<Vec<u8>>)| {
            let [run, step, epoch] = self.build_remote_key(execution);
            [run, step, epoch, chunk.into(), content.into()]
        };
        let rows = contents.into_iter().map(build_row).collect_vec();
        let row_count = rows.len();
        let inserted =
            transaction.insert_if_absent("chunkline_receipts", rows, ("chunk", 3)).await?;
        Ok(inserted.len() == row_count)
    }

    /// Records each of `receipts` whose chunk has no completion. This is valid in any epoch and after a cancellation,
    /// since the rows are already written. Fails with `Stopped` if the fence is recorded as closed, after which the step
    /// may have been reset.
    pub(crate) async fn copy_receipts(
        &self,
        execution: &StepExecutionId,
        job: &str,
        mut receipts: Vec<Receipt>,
    ) -> Result<()> {
        if receipts.is_empty() {
            return Ok(());
        }
        let mut transaction = self.database.begin(Lock::Shared(&execution.run)).await?;
        if !is_fence_recorded_open(&mut transaction, execution).await? {
            transaction.rollback().await?;
            return Err(Error::stopped());
        }
        let mut commit = Commit { transaction, execution, remote: None };
        let completions =
            receipts.iter().map(|receipt| receipt.result.completion.clone()).collect_vec();
        let claimed_chunks = commit.claim_chunks(&completions).await?;
        receipts.retain(|receipt| claimed_chunks.contains(&receipt.result.completion.chunk));
        let mut results = Vec::new();
        for Receipt { result, writes } in receipts {
            writes.apply_to(&mut commit).await?;
            results.push(result);
        }
        commit.record_results(job, results).await
    }

    /// Completes each incomplete chunk of `execution` that has a receipt in `remote`.
    pub async fn copy_pending_receipts(
        &self,
        remote: &RemoteDatabase,
        execution: &StepExecutionId,
        job: &str,
    ) -> Result<()> {
        let chunks = self.list_incomplete_chunk_numbers(execution).await?;
        for chunks in chunks.chunks(RECEIPTS_PER_COPY) {
            let mut connection = remote.database.acquire_connection(Access::Read).await?;
            let receipts = self.read_receipts(&mut connection, execution, chunks).await?;
            drop(connection);
            match self
                .copy_receipts(execution, job, receipts.into_values().flatten().collect())
                .await
            {
                // Another process has copied every receipt and closed the fence.
                Err(error) if error == Error::stopped() => break,
                result => result?,
            }
        }
        Ok(())
    }

    /// Inserts a tombstone that prevents `chunk` from committing in `remote`, so that it can be split. Returns `false`,
    /// and completes the chunk, if it has already committed.
    pub async fn insert_tombstone_if_unwritten(
        &self,
        remote: &RemoteDatabase,
        execution: &StepExecutionId,
        job: &str,
        chunk: i64,
    ) -> Result<bool> {
        let mut transaction = self.begin_fenced_remote_transaction(remote, execution).await?;
        self.insert_receipts(&mut transaction, execution, vec![(chunk, None)]).await?;
        let receipts = self.read_receipts(&mut transaction, execution, &[chunk]).await?;
        transaction.commit().await?;
        crash_point("after-tombstone");
        let receipts = receipts.into_values().flatten().collect_vec();
        let is_unwritten = receipts.is_empty();
        self.copy_receipts(execution, job, receipts).await.map(|()| is_unwritten)
    }

    /// Deletes the tombstones of splits that an error interrupted, so that their chunks can commit. Only the producer of
    /// `execution` may call it. The exclusive locks wait for any transaction whose response that producer lost.
    pub async fn delete_unused_tombstones(
        &self,
        remote: &RemoteDatabase,
        execution: &StepExecutionId,
    ) -> Result<()> {
        self.database.begin(Lock::Exclusive(&execution.run)).await?.rollback().await?;
        let incomplete_chunks: HashSet<_> =
            self.list_incomplete_chunk_numbers(execution).await?.into_iter().collect();
        let (lock_name, key) =
            (self.qualify_name(&execution.run), self.build_remote_key(execution));
        let mut transaction = remote.database.begin(Lock::Exclusive(&lock_name)).await?;
        let from_clause =
            format!("FROM chunkline_receipts WHERE {EXECUTION_FILTER} AND content IS NULL");
        let tombstones =
            transaction.fetch::<(i64,)>(&format!("SELECT chunk {from_clause}"), &key).await?;
        for (chunk,) in tombstones.into_iter().filter(|(chunk,)| incomplete_chunks.contains(chunk))
        {
            transaction.execute(&format!("DELETE {from_clause} AND chunk = {chunk}"), &key).await?;
        }
        transaction.commit().await
    }

    async fn list_incomplete_chunk_numbers(&self, execution: &StepExecutionId) -> Result<Vec<i64>> {
        Ok(self.list_incomplete_chunks(execution).await?.iter().map(|chunk| chunk.number).collect())
    }
}
