//! The commit transaction of a remote sink.

use std::collections::BTreeSet;

use chunkline_core::crash::crash_point;
use chunkline_core::error::{Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_core::item::Key;
use chunkline_database::{Argument, Record, Transaction};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::remote::RemoteDatabase;
use crate::remote_receipts::Receipt;
use crate::{
    ChunkResult, Commit, Completion, Ledger, Position, SinkSample, compute_hash, encode_msgpack,
    sanitize_message,
};

/// A sink with a `url` is its step's only sink.
const SINK_INDEX: usize = 0;

/// The state of a [`Commit`] whose transaction is in a remote database.
pub(crate) struct RemoteCommit<'a> {
    pub ledger: &'a Ledger,
    pub writes: BufferedWrites,
}

/// The writes that a sink makes to the ledger during one commit.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct BufferedWrites {
    pub positions: Vec<(Key, Position)>,
    pub sample: Option<SinkSample>,
    pub chunk_samples: Vec<(i64, SinkSample)>,
}

impl BufferedWrites {
    /// Applies the buffered writes to `commit`, whose transaction is in the ledger's database.
    pub(crate) async fn apply_to(self, commit: &mut Commit<'_>) -> Result<()> {
        let positions = self.positions.iter().map(|(key, position)| (key, *position)).collect_vec();
        commit.store_item_positions(&positions).await?;
        if let Some(sample) = &self.sample {
            commit.record_sink_sample(SINK_INDEX, sample).await?;
        }
        commit.insert_chunk_samples(SINK_INDEX, self.chunk_samples).await
    }
}

impl Ledger {
    /// Begins a commit in `remote`, or in the ledger's database if that is `None`. Also returns the chunks of
    /// `completions` that have not taken effect: rows may be written only for those.
    pub async fn begin_commit_and_claim<'a>(
        &'a self,
        execution: &'a StepExecutionId,
        remote: Option<&RemoteDatabase>,
        job: &str,
        completions: &[Completion],
    ) -> Result<(Commit<'a>, BTreeSet<i64>)> {
        let Some(remote) = remote else {
            let mut commit = self.begin_commit(execution).await?;
            let claimed_chunks = commit.claim_chunks(completions).await?;
            return Ok((commit, claimed_chunks));
        };
        let chunks = completions.iter().map(|completion| completion.chunk).collect();
        Box::pin(self.begin_remote_commit(execution, remote, job, chunks)).await
    }

    /// Copies the receipts that `chunks` already have to the ledger, and begins a commit for the other chunks.
    async fn begin_remote_commit<'a>(
        &'a self,
        execution: &'a StepExecutionId,
        remote: &RemoteDatabase,
        job: &str,
        mut chunks: BTreeSet<i64>,
    ) -> Result<(Commit<'a>, BTreeSet<i64>)> {
        loop {
            let mut transaction = self.begin_fenced_remote_transaction(remote, execution).await?;
            let chunk_list = chunks.iter().copied().collect_vec();
            let stored_receipts =
                self.read_receipts(&mut transaction, execution, &chunk_list).await?;
            if stored_receipts.is_empty() {
                let remote = Some(RemoteCommit { ledger: self, writes: BufferedWrites::default() });
                return Ok((Commit { transaction, execution, remote }, chunks));
            }
            transaction.rollback().await?;
            chunks.retain(|chunk| !stored_receipts.contains_key(chunk));
            self.copy_receipts(execution, job, stored_receipts.into_values().flatten().collect())
                .await?;
        }
    }
}

impl RemoteCommit<'_> {
    /// Inserts a receipt for each of `results`, commits `transaction`, and copies the receipts to the ledger.
    pub(crate) async fn finish(
        mut self,
        mut transaction: Transaction,
        execution: &StepExecutionId,
        job: &str,
        mut results: Vec<ChunkResult>,
    ) -> Result<()> {
        results.sort_by_key(|result| result.completion.chunk);
        for failure in results.iter_mut().flat_map(|result| &mut result.completion.failures) {
            failure.cause = sanitize_message(&failure.cause);
        }
        // The first receipt has the buffered writes. They are needed only after every chunk is complete.
        let build_receipt = |result| Receipt { result, writes: std::mem::take(&mut self.writes) };
        let receipts = results.into_iter().map(build_receipt).collect_vec();
        let contents = receipts
            .iter()
            .map(|receipt| (receipt.result.completion.chunk, Some(encode_msgpack(receipt))))
            .collect_vec();
        if !self.ledger.insert_receipts(&mut transaction, execution, contents).await? {
            transaction.rollback().await?;
            return Err(Error::transient("a concurrent transaction has committed the same chunk"));
        }
        crash_point("before-sink-commit");
        transaction.commit().await?;
        crash_point("after-sink-commit");
        self.ledger.copy_receipts(execution, job, receipts).await
    }
}

impl Commit<'_> {
    /// Locks the scope that `names` identify, in the sink's database, until this transaction ends.
    pub async fn serialize_on_scope(&mut self, names: &[String]) -> Result<()> {
        if self.remote.is_none() {
            return self.lock_scope(names).await.map(drop);
        }
        let upsert = self.transaction.dialect().format_upsert_clause(&["scope"], &["scope"]);
        let sql = format!("INSERT INTO chunkline_remote_locks VALUES ($1) {upsert}");
        self.transaction.execute(&sql, &[compute_hash(&names).into()]).await.map(drop)
    }

    /// Runs a query on the ledger's tables. If the sink is remote, the query is not part of the transaction.
    pub(crate) async fn fetch_from_ledger<T: Record>(
        &mut self,
        sql: &str,
        arguments: &[Argument],
    ) -> Result<Vec<T>> {
        match &self.remote {
            None => self.transaction.fetch(sql, arguments).await,
            Some(remote) => remote.ledger.database.fetch(sql, arguments).await,
        }
    }
}
