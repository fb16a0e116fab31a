//! The commit transaction, which writes completions, rows and failed items, and consumes source items.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

use chunkline_connector::sink::Sink;
use chunkline_core::error::Result;
use chunkline_core::execution::StepExecutionId;
use chunkline_core::item::Row;
use chunkline_core::metrics::ConsumerMetrics;
use chunkline_job::SkipLimit;
use chunkline_ledger::{ChunkResult, CleanupMode, Commit, Completion, Ledger, RemoteDatabase};
use chunkline_transport::Transport;
use itertools::Itertools;

use super::aggregates::PartialAggregates;
use super::{FirstRuns, LazySource};
use crate::pipeline::{RejectWriter, Reread, RowBatch, WriteOutcome};

/// Commits the chunks of one step execution to the sink and the ledger. Every commit is idempotent, so it can be
/// retried after any failure, including one with an unknown outcome.
pub struct ChunkWriter {
    pub ledger: Ledger,
    pub transport: Arc<dyn Transport>,
    pub job: String,
    pub step: String,
    pub metrics: ConsumerMetrics,
    pub execution: StepExecutionId,
    pub sink: Arc<dyn Sink>,
    /// Set if the sink is in a database other than the ledger's.
    pub remote_database: Option<RemoteDatabase>,
    pub rejects: Option<RejectWriter>,
    pub skip_limit: SkipLimit,
    /// Whether the step has side effects. If so, its chunks have leases and cached responses, which the commit deletes.
    pub calls_out: bool,
    /// Set if the step is incremental and has side effects.
    pub first_runs: Option<FirstRuns>,
    pub cleanup_mode: Option<CleanupMode>,
    pub consumes_filtered: bool,
    pub source: Option<LazySource>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum CommitOutcome {
    /// The chunks were committed by this transaction or by an earlier one.
    Done,
    /// Nothing was written, because the database did not accept these groups of an aggregate.
    Rejected(WriteOutcome),
}

impl ChunkWriter {
    /// Commits `batches` in one transaction. An item that the database rejects fails, and one that has changed in the
    /// source is excluded. Neither affects the other items.
    pub async fn commit(&self, batches: &[&RowBatch]) -> Result<CommitOutcome> {
        let _timer = self.metrics.time_commit();
        let completions = batches.iter().map(|batch| batch.build_completion()).collect_vec();
        let (mut commit, claimed_chunks) = self.begin_commit(&completions).await?;
        let batches = batches.iter().filter(|batch| claimed_chunks.contains(&batch.header.chunk));
        let mut batches = batches.map(|batch| Cow::Borrowed(*batch)).collect_vec();

        let changed_items = self.lock_and_find_changed(&mut commit, &borrow_all(&batches)).await?;
        for (batch, items) in
            batches.iter_mut().zip(changed_items).filter(|(_, items)| !items.is_empty())
        {
            batch.to_mut().exclude_changed_items(items);
        }
        let outcomes = self.write_batches(&mut commit, &borrow_all(&batches)).await?;
        for (batch, outcome) in batches.iter_mut().zip(outcomes) {
            if outcome != WriteOutcome::default() {
                batch.to_mut().apply_write_outcome(outcome);
            }
        }

        let results = batches.iter().map(|batch| self.get_result(batch)).collect_vec();
        for (_, result) in
            batches.iter().zip(&results).filter(|(batch, _)| matches!(batch, Cow::Owned(_)))
        {
            commit.update_completion(&result.completion).await?;
        }
        if let Some(rejects) = &self.rejects {
            Box::pin(rejects.update_rows(&mut commit, &borrow_all(&batches))).await?;
        }
        let rows = batches.iter().map(|batch| (batch.header.chunk, batch.rows())).collect_vec();
        self.finish_commit(commit, results, &rows).await
    }

    /// Commits the groups of one chunk atomically.
    pub async fn commit_aggregates(
        &self,
        aggregates: &PartialAggregates<'_>,
    ) -> Result<CommitOutcome> {
        let _timer = self.metrics.time_commit();
        let mut result = aggregates.get_result(self);
        let (mut commit, claimed_chunks) =
            self.begin_commit(std::slice::from_ref(&result.completion)).await?;
        if claimed_chunks.is_empty() {
            return commit.transaction.rollback().await.map(|()| CommitOutcome::Done);
        }

        let mut aggregates = Cow::Borrowed(aggregates);
        let changed_items =
            self.lock_and_find_changed(&mut commit, &[&aggregates.items]).await?.pop();
        if let Some(items) = changed_items.filter(|items| !items.is_empty()) {
            aggregates.to_mut().exclude_changed_items(items, &*self.sink);
            result = aggregates.get_result(self);
            commit.update_completion(&result.completion).await?;
        }
        let outcome = match aggregates.groups.has_failures() {
            true => WriteOutcome {
                failed: aggregates.groups.errors().clone(),
                ..WriteOutcome::default()
            },
            false => self
                .write_batches(&mut commit, &[&aggregates.groups])
                .await?
                .pop()
                .unwrap_or_default(),
        };
        if outcome != WriteOutcome::default() {
            return commit.transaction.rollback().await.map(|()| CommitOutcome::Rejected(outcome));
        }
        if let Some(table) = self.sink.as_table() {
            table.store_source_positions(&mut commit, &aggregates.items.to_sink_chunk()).await?;
        }
        if let Some(rejects) = &self.rejects {
            Box::pin(rejects.update_rows(&mut commit, &[&aggregates.items])).await?;
        }
        let rows = [(result.completion.chunk, aggregates.groups.rows())];
        self.finish_commit(commit, vec![result], &rows).await
    }

    async fn begin_commit(
        &self,
        completions: &[Completion],
    ) -> Result<(Commit<'_>, BTreeSet<i64>)> {
        let remote = self.remote_database.as_ref();
        self.ledger.begin_commit_and_claim(&self.execution, remote, &self.job, completions).await
    }

    pub(super) fn get_result(&self, batch: &RowBatch) -> ChunkResult {
        let consumed_items =
            self.cleanup_mode.map(|_| batch.list_consumed_items(self.consumes_filtered));
        let rereads_items = self.first_runs.is_some_and(|first_runs| first_runs.rereads_items);
        // A step with a staged sink is repeated as a whole, and must not repeat its calls.
        let is_staged = self.sink.as_publisher().is_some_and(|publisher| publisher.is_staged());
        let reread = match &consumed_items {
            _ if rereads_items || is_staged => Reread::All,
            Some(consumed_items) => Reread::Unconsumed(consumed_items),
            None => Reread::None,
        };
        let (mut obsolete_records, mut new_records) =
            (batch.list_obsolete_records(reread), batch.list_polled_records(reread));
        obsolete_records.extend(new_records.iter().map(|(key, _)| *key));
        new_records.extend(batch.list_output_records(reread));
        ChunkResult {
            completion: batch.build_completion(),
            has_lease: self.calls_out,
            obsolete_records,
            new_records,
            consumed: consumed_items
                .into_iter()
                .flatten()
                .map(|item| batch.get_version(item))
                .collect(),
            deferred: batch.list_deferred_keys(),
        }
    }

    /// Locks the source rows that this commit deletes or marks. Returns, for each of `batches`, the items that have
    /// changed since they were read.
    async fn lock_and_find_changed(
        &self,
        commit: &mut Commit<'_>,
        batches: &[&RowBatch],
    ) -> Result<Vec<BTreeSet<usize>>> {
        let mut changed_items = vec![BTreeSet::new(); batches.len()];
        let (Some(CleanupMode::InTransaction), Some(source)) = (self.cleanup_mode, &self.source)
        else {
            return Ok(changed_items);
        };
        let (mut item_indexes, mut versions) = (Vec::new(), Vec::new());
        for (batch_index, batch) in batches.iter().enumerate() {
            for item in batch.list_consumed_items(self.consumes_filtered) {
                item_indexes.push((batch_index, item));
                versions.push(batch.get_version(item));
            }
        }
        for index in source
            .get_consumable()
            .await?
            .lock_and_find_changed(&mut commit.transaction, &versions)
            .await?
        {
            let (batch_index, item) = item_indexes[index];
            changed_items[batch_index].insert(item);
        }
        Ok(changed_items)
    }

    /// Consumes the source items, records `results` in the ledger and commits. `written_rows` has each chunk's number
    /// and the rows that the sink accepted.
    async fn finish_commit(
        &self,
        mut commit: Commit<'_>,
        mut results: Vec<ChunkResult>,
        written_rows: &[(i64, &[Row])],
    ) -> Result<CommitOutcome> {
        if let (Some(CleanupMode::InTransaction), Some(source)) = (self.cleanup_mode, &self.source)
        {
            let keys = results
                .iter()
                .flat_map(|result| &result.consumed)
                .map(|item| &item.key)
                .collect_vec();
            source
                .get_consumable()
                .await?
                .consume_in_transaction(&mut commit.transaction, &keys)
                .await?;
            results.iter_mut().for_each(|result| result.consumed.clear());
        }
        if let Some(table) = self.sink.as_table() {
            table.record_sample(&mut commit, written_rows).await?;
        }
        let chunk_counts = results.iter().map(|result| result.completion.counts).collect_vec();
        commit.finish_with_results(&self.job, results).await?;
        for counts in chunk_counts {
            self.metrics.record_commit(
                [counts.items_done, counts.items_filtered, counts.items_failed],
                counts.rows_written,
            );
        }
        Ok(CommitOutcome::Done)
    }
}

fn borrow_all<'a>(batches: &'a [Cow<'_, RowBatch>]) -> Vec<&'a RowBatch> {
    batches.iter().map(AsRef::as_ref).collect()
}
