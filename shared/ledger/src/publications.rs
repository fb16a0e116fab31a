//! The state of sinks that publish at the end of their step: the parts that chunks stage, and the order of runs.

use chunkline_core::crash::crash_point;
use chunkline_core::error::Result;
use chunkline_core::execution::StepExecutionId;
use chunkline_core::item::Key;
use chunkline_database::arguments;
use itertools::Itertools;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{
    Commit, Failure, Ledger, compute_hash, corrupt_ledger_error, decode_msgpack, encode_msgpack,
    failures,
};

/// The `chunk` of the parts that hold all keys of the source, each as a `Vec<Key>`. No real chunk has this number.
pub const SOURCE_KEYS_CHUNK: i64 = 0;

/// An immutable record that a chunk stores in the transaction of its completion.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StagedPart {
    pub chunk: i64,
    /// Distinguishes the parts of one chunk.
    pub number: i64,
    /// The number of the chunk's written rows that the part accounts for.
    pub row_count: u64,
}

/// An item that its chunk counted as done, and that the publication did not write.
#[derive(Debug, Clone, PartialEq)]
pub struct UnpublishedItem {
    pub chunk: i64,
    pub key: Key,
    pub row_count: u64,
    /// Why the item failed, or `None` if it was discarded and counts as filtered.
    pub cause: Option<String>,
}

/// Whether any run that started after this one has written to, or published, a sink scope.
#[derive(Debug, Clone, Copy)]
pub struct NewerRuns {
    pub have_written: bool,
    pub have_published: bool,
}

#[derive(Debug, Clone, Copy)]
pub enum ScopeEvent {
    Write,
    Publication,
}

impl Ledger {
    pub async fn has_staged_parts(&self, run: &str, step: i64) -> Result<bool> {
        let sql = "SELECT chunk FROM chunkline_staged_parts WHERE run = $1 AND step = $2 LIMIT 1";
        Ok(!self.database.fetch::<(i64,)>(sql, &arguments![run, step]).await?.is_empty())
    }

    /// Marks the steps that depend on `execution.step` as stale, regardless of how many rows that step writes next.
    pub async fn invalidate_dependent_steps(&self, execution: &StepExecutionId) -> Result<()> {
        for record in self.list_steps(&execution.run).await? {
            let mut upstream = record.upstream.unwrap_or_default();
            if let Some((_, row_count)) =
                upstream.iter_mut().find(|(step, _)| *step == execution.step)
            {
                *row_count = u64::MAX;
                self.record_upstream(&execution.with_step(record.number), &upstream).await?;
            }
        }
        Ok(())
    }
}

impl Commit<'_> {
    pub async fn stage_part(
        &mut self,
        part: StagedPart,
        content: &(impl Serialize + Sync),
    ) -> Result<()> {
        let StepExecutionId { run, step, .. } = self.execution;
        let row = arguments![
            run,
            *step,
            part.chunk,
            part.number,
            part.row_count,
            encode_msgpack(content)
        ];
        self.transaction.insert("INSERT INTO chunkline_staged_parts VALUES {rows}", vec![row]).await
    }

    /// Returns the step's parts, ordered by chunk and number.
    pub async fn list_staged_parts(&mut self) -> Result<Vec<StagedPart>> {
        let sql = "SELECT chunk, part, row_count FROM chunkline_staged_parts
                   WHERE run = $1 AND step = $2 ORDER BY chunk, part";
        let arguments = arguments![&self.execution.run, self.execution.step];
        let records = self.transaction.fetch::<(i64, i64, i64)>(sql, &arguments).await?;
        let build_part = |(chunk, number, row_count): (i64, i64, i64)| StagedPart {
            chunk,
            number,
            row_count: row_count.cast_unsigned(),
        };
        Ok(records.into_iter().map(build_part).collect())
    }

    pub async fn read_staged_part<T: DeserializeOwned>(&mut self, part: StagedPart) -> Result<T> {
        let sql = "SELECT content FROM chunkline_staged_parts WHERE run = $1 AND step = $2 AND chunk = $3 AND part = $4";
        let arguments =
            arguments![&self.execution.run, self.execution.step, part.chunk, part.number];
        match self.transaction.fetch::<(Vec<u8>,)>(sql, &arguments).await?.pop() {
            Some((content,)) => decode_msgpack(&content),
            None => Err(corrupt_ledger_error(format!("{part:?} is missing"))),
        }
    }

    /// Deletes the parts of the chunks up to and including `last_chunk`.
    pub async fn delete_staged_parts(&mut self, last_chunk: i64) -> Result<()> {
        let sql = "DELETE FROM chunkline_staged_parts WHERE run = $1 AND step = $2 AND chunk <= $3";
        let arguments = arguments![&self.execution.run, self.execution.step, last_chunk];
        self.transaction.execute(sql, &arguments).await.map(drop)
    }

    /// Locks the scope that `names` identify until this transaction ends.
    pub async fn lock_scope(&mut self, names: &[String]) -> Result<NewerRuns> {
        let upsert = self.transaction.dialect().format_upsert_clause(&["scope"], &["scope"]);
        let arguments = arguments![compute_hash(&names), &self.execution.run];
        let sql = format!("INSERT INTO chunkline_sink_scopes VALUES ($1, 0, 0) {upsert}");
        self.transaction.execute(&sql, &arguments[..1]).await?;
        let sql = "SELECT writer_started_at - started_at, publisher_started_at - started_at
                   FROM chunkline_sink_scopes, chunkline_runs WHERE scope = $1 AND run = $2";
        let records = self.transaction.fetch::<(i64, i64)>(sql, &arguments).await?;
        let (writer_offset, publisher_offset) = records.first().copied().unwrap_or_default();
        Ok(NewerRuns { have_written: writer_offset > 0, have_published: publisher_offset > 0 })
    }

    /// Records an `event` of this run in a locked scope, unless a newer run has recorded one.
    pub async fn record_scope_event(&mut self, names: &[String], event: ScopeEvent) -> Result<()> {
        let column = match event {
            ScopeEvent::Write => "writer_started_at",
            ScopeEvent::Publication => "publisher_started_at",
        };
        let started_at = "(SELECT started_at FROM chunkline_runs WHERE run = $2)";
        let sql = format!(
            "UPDATE chunkline_sink_scopes SET {column} = {started_at} WHERE scope = $1 AND {column} < {started_at}"
        );
        let arguments = arguments![compute_hash(&names), &self.execution.run];
        self.transaction.execute(&sql, &arguments).await.map(drop)
    }

    /// Waits for a publication of this step whose commit is in doubt, and returns whether the step is complete.
    pub async fn lock_step(&mut self) -> Result<bool> {
        let arguments = arguments![&self.execution.run, self.execution.step];
        let sql =
            "UPDATE chunkline_steps SET completed_at = completed_at WHERE run = $1 AND step = $2";
        self.transaction.execute(sql, &arguments).await?;
        let sql = "SELECT step FROM chunkline_steps WHERE run = $1 AND step = $2 AND completed_at IS NOT NULL";
        Ok(!self.transaction.fetch::<(i64,)>(sql, &arguments).await?.is_empty())
    }

    /// Counts `items` as failed or filtered in the completions of their chunks. The step must be reset before its
    /// failed items are retried, because the completions' digests still include these items.
    pub async fn record_unpublished_items(&mut self, items: &[UnpublishedItem]) -> Result<()> {
        let StepExecutionId { run, step, .. } = self.execution;
        for (chunk, items) in items.iter().into_group_map_by(|item| item.chunk) {
            let build_failure = |item: &&UnpublishedItem| {
                Some(Failure { key: item.key.clone(), cause: item.cause.clone()? })
            };
            let failures = items.iter().filter_map(build_failure).collect_vec();
            let (item_count, failed_count) = (items.len() as u64, failures.len() as u64);
            let row_count: u64 = items.iter().map(|item| item.row_count).sum();
            let sql = "UPDATE chunkline_completions
                       SET items_done = items_done - $4, items_failed = items_failed + $5,
                           items_filtered = items_filtered + $4 - $5, rows_written = rows_written - $6
                       WHERE run = $1 AND step = $2 AND chunk = $3";
            let arguments = arguments![run, *step, chunk, item_count, failed_count, row_count];
            self.transaction.execute(sql, &arguments).await?;
            failures::append_failures(&mut self.transaction, self.execution, chunk, &failures)
                .await?;
        }
        if !items.is_empty() {
            let sql = "DELETE FROM chunkline_tallies WHERE run = $1 AND step = $2";
            self.transaction.execute(sql, &arguments![run, *step]).await?;
        }
        Ok(())
    }

    /// Completes the step, and commits its publication.
    pub async fn finish_publication(mut self) -> Result<()> {
        crate::steps::mark_completed(&mut self.transaction, self.execution).await?;
        crash_point("before-publication");
        self.transaction.commit().await?;
        crash_point("after-publication");
        Ok(())
    }
}
