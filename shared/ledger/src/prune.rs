//! Pruning: deleting the per-chunk rows of a finished run.
//!
//! The run, its steps and their rollups are kept, which preserves its status, totals and time windows. Its pending
//! clean-ups and input hashes are kept too.

use std::time::Duration;

use chunkline_core::crash::crash_point;
use chunkline_core::error::Result;
use chunkline_database::{Lock, arguments};

use crate::{Ledger, Run};

/// Small enough that a DELETE does not block other runs' commits for long, even on SQLite.
const ROWS_PER_DELETE: i64 = 5000;
const RUNS_PER_PAGE: i64 = 200;

/// In deletion order. `chunkline_chunks` is last, so rows in it for a pruned run indicate that pruning is incomplete.
const PRUNED_TABLES: &[&str] = &[
    "chunkline_staged_parts",
    "chunkline_progress",
    "chunkline_answers",
    "chunkline_deferrals",
    "chunkline_failures",
    "chunkline_completions",
    "chunkline_chunks",
];

impl Ledger {
    /// Returns the next page after `after` of runs that were completed or cancelled at least `age` ago and are not
    /// fully pruned. A run with an open fence is excluded, since its receipts may still have to be copied.
    pub async fn list_prunable_runs(&self, age: Duration, after: Option<&Run>) -> Result<Vec<Run>> {
        let filter = "run > $1 AND status IN ('completed', 'cancelled') AND ended_at <= {now} - $2
                      AND (pruned = 0 OR EXISTS (SELECT 1 FROM chunkline_chunks WHERE run = chunkline_runs.run)
                           OR EXISTS (SELECT 1 FROM chunkline_pages WHERE run = chunkline_runs.run))
                      AND NOT EXISTS (SELECT 1 FROM chunkline_remote_sinks WHERE run = chunkline_runs.run AND is_closed = 0)
                      ORDER BY run LIMIT $3";
        let micros = i64::try_from(age.as_micros()).unwrap_or(i64::MAX);
        let after = after.map_or("", |run| &run.id);
        self.query_runs(filter, &arguments![after, micros, RUNS_PER_PAGE]).await
    }

    /// Whether a run that started later than `run`, with the same job and given parameters, has completed.
    pub async fn has_completed_successor(&self, run: &Run) -> Result<bool> {
        let filter = "job = $1 AND started_at > $2 AND status = 'completed' ORDER BY started_at DESC LIMIT $3";
        let arguments = arguments![&run.job, run.started_at.timestamp_micros(), RUNS_PER_PAGE];
        let is_computed =
            |name: &String| run.computed_params.as_ref().is_some_and(|names| names.contains(name));
        let is_successor = |later_run: &Run| {
            run.params.iter().all(|(name, value)| {
                is_computed(name) || later_run.params.get(name).is_none_or(|other| other == value)
            })
        };
        Ok(self.query_runs(filter, &arguments).await?.iter().any(is_successor))
    }

    /// Prunes the run, unless its epoch differs from `expected_run.epoch`. An interrupted call can be repeated.
    pub async fn prune_if_unchanged(&self, expected_run: &Run) -> Result<bool> {
        if !expected_run.pruned && !self.mark_pruned_if_unchanged(expected_run).await? {
            return Ok(false);
        }
        let steps = self.list_steps(&expected_run.id).await?;
        for step in &steps {
            self.prune_pages(&step.step_id()).await?;
        }
        for table in PRUNED_TABLES {
            for step in &steps {
                self.delete_step_rows(table, &expected_run.id, step.number).await?;
            }
        }
        self.delete_obsolete_order_records(&expected_run.job).await?;
        Ok(true)
    }

    /// Writes the remaining rollups, marks the run as pruned and increments its epoch. The new epoch fences off late
    /// chunks, which would otherwise be committed again once their completions are deleted.
    async fn mark_pruned_if_unchanged(&self, expected_run: &Run) -> Result<bool> {
        let mut rollup_rows = Vec::new();
        for step in self.list_steps(&expected_run.id).await? {
            rollup_rows.extend(self.build_final_rollup_rows(&step.step_id()).await?);
        }
        let mut transaction = self.database.begin(Lock::Exclusive(&expected_run.id)).await?;
        let sql =
            "UPDATE chunkline_runs SET pruned = 1, epoch = epoch + 1 WHERE run = $1 AND epoch = $2";
        let is_marked =
            transaction.execute(sql, &arguments![&expected_run.id, expected_run.epoch]).await? == 1;
        if is_marked {
            transaction.insert_skipping_duplicates("chunkline_tallies", rollup_rows).await?;
        }
        transaction.commit().await.map(|()| is_marked)
    }

    async fn delete_step_rows(&self, table: &str, run: &str, step: i64) -> Result<()> {
        let from_clause = format!("FROM {table} WHERE run = $1 AND step = $2 AND chunk > $3");
        let select_batch_end =
            format!("SELECT chunk {from_clause} ORDER BY chunk LIMIT 1 OFFSET {ROWS_PER_DELETE}");
        let delete = format!("DELETE {from_clause} AND chunk <= $4");
        let mut previous_batch_end = 0;
        while previous_batch_end < i64::MAX {
            let batch_end = self
                .database
                .fetch(&select_batch_end, &arguments![run, step, previous_batch_end])
                .await?
                .pop();
            let batch_end = batch_end.map_or(i64::MAX, |(chunk,)| chunk);
            self.database
                .execute(&delete, &arguments![run, step, previous_batch_end, batch_end])
                .await?;
            crash_point("after-prune-batch");
            previous_batch_end = batch_end;
        }
        Ok(())
    }
}
