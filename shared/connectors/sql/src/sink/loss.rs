//! Detects, during a commit, that the sink was truncated or replaced.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use chunkline_core::error::{Error, Result};
use chunkline_core::item::Row;
use chunkline_database::{Database, Relation, WriteMode, WritePlan};
use chunkline_ledger::{ChunkStepDefinition, Commit, SinkSample};

pub struct SinkLossDetector {
    sink_index: usize,
    description: String,
    storage_id: Option<String>,
    /// The step's sample, once it is known to be committed.
    sample: OnceLock<SinkSample>,
    /// Set to `false` when the sampled rows are missing but the storage ID is unchanged, which means that another
    /// application has deleted them and the table was not truncated or replaced.
    is_enabled: AtomicBool,
    samples_chunks: bool,
}

impl SinkLossDetector {
    pub fn new(definition: &ChunkStepDefinition, sink_index: usize, description: String) -> Self {
        Self {
            sink_index,
            description,
            storage_id: definition.sink_storage_ids.get(sink_index).cloned().flatten(),
            sample: OnceLock::new(),
            is_enabled: definition.verifies_sink.into(),
            samples_chunks: definition.samples_chunks,
        }
    }

    /// Fails if the sampled rows no longer exist. The producer also checks this, but by then a later item may have
    /// rewritten their keys.
    pub async fn check_before_write(
        &self,
        commit: &mut Commit<'_>,
        write_plan: &WritePlan,
        database: &Database,
    ) -> Result<()> {
        if self.sample.get().is_none()
            && let Some(sample) = commit.get_sink_sample(self.sink_index).await?
        {
            _ = self.sample.set(sample);
        }
        let Some(sample) = self
            .sample
            .get()
            .filter(|_| can_rewrite_keys(write_plan) && self.is_enabled.load(Relaxed))
        else {
            return Ok(());
        };
        if is_sample_missing(commit, write_plan, sample).await? {
            // Deleting upserted rows has the same result during the step as after it. Deleting totals does not, since
            // later chunks would store partial totals under their keys.
            if write_plan.policy.mode == WriteMode::Accumulate
                || self.storage_id.is_none()
                || self.storage_id != database.get_storage_id(&write_plan.table).await?
            {
                return Err(Error::fatal(SinkSample::describe_loss(&self.description))
                    .with_code("sink_rows_missing"));
            }
            self.is_enabled.store(false, Relaxed);
        }
        Ok(())
    }

    /// Records the step's first sample, and if `samples_chunks` is set, one sample per chunk, using the first sample's
    /// columns.
    pub async fn record_samples(
        &self,
        commit: &mut Commit<'_>,
        write_plan: &WritePlan,
        chunks: &[(i64, &[Row])],
    ) -> Result<()> {
        let Some((_, first_rows)) = chunks.iter().find(|(_, rows)| !rows.is_empty()) else {
            return Ok(());
        };
        self.record_first_sample(commit, write_plan, first_rows).await?;
        if !self.samples_chunks {
            return Ok(());
        }
        let columns = match self.sample.get() {
            Some(sample) => sample.columns.clone(),
            None => commit.get_sink_sample(self.sink_index).await?.unwrap_or_default().columns,
        };
        commit.record_chunk_samples(self.sink_index, write_plan, &columns, chunks).await
    }

    /// Records a sample of `written_rows`, unless the step already has one.
    async fn record_first_sample(
        &self,
        commit: &mut Commit<'_>,
        write_plan: &WritePlan,
        written_rows: &[Row],
    ) -> Result<()> {
        if self.sample.get().is_some() {
            return Ok(());
        }
        let mut sample = SinkSample::new(write_plan, written_rows);
        // The stored keys may differ from `written_rows`, for example after rounding or a trigger. The sample would
        // then always appear to be missing, so an empty one is recorded.
        if !write_plan.policy.key.is_empty()
            && is_sample_missing(commit, write_plan, &sample).await?
        {
            sample = SinkSample::default();
        }
        commit.record_sink_sample(self.sink_index, &sample).await
    }
}

fn can_rewrite_keys(write_plan: &WritePlan) -> bool {
    matches!(write_plan.policy.mode, WriteMode::Upsert | WriteMode::Accumulate)
}

async fn is_sample_missing(
    commit: &mut Commit<'_>,
    write_plan: &WritePlan,
    sample: &SinkSample,
) -> Result<bool> {
    match sample.build_select(&Relation::from_table(&write_plan.table)) {
        Some(select) => Ok(commit.transaction.fetch_rows(&select).await?.is_empty()),
        None => Ok(false),
    }
}
