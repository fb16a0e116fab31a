//! Detects whether a step's input shares a record with the input of an earlier run.

use chunkline_connector::source::{InputHashes, Projection};
use chunkline_core::error::Result;
use chunkline_core::item::Columns;
use chunkline_job::Step;
use chunkline_ledger::{Ledger, StepRecord};

use super::{PreparedChunkStep, PreparedJob};

/// Compares one source with earlier runs. The source's hashes are cached, and are recomputed only for a different
/// column projection.
pub(super) struct OverlapFinder<'a> {
    ledger: &'a Ledger,
    chunk_step: &'a PreparedChunkStep,
    steps: &'a [Step],
    step_index: usize,
    cached_hashes: Option<(Projection, InputHashes)>,
}

impl<'a> OverlapFinder<'a> {
    pub fn new(
        ledger: &'a Ledger,
        job: &'a PreparedJob,
        step_index: usize,
        chunk_step: &'a PreparedChunkStep,
    ) -> Self {
        Self { ledger, chunk_step, steps: &job.definition.steps, step_index, cached_hashes: None }
    }

    /// Returns the chunk step of `run_id` that corresponds to this one. The job may have been edited since, so steps
    /// are matched by name. A step whose name is no longer in the job is matched by its sink, or else by its number.
    pub async fn find_corresponding_step(&self, run_id: &str) -> Result<Option<StepRecord>> {
        let records = self.ledger.list_steps(run_id).await?;
        let chunk_steps = records.iter().filter(|record| record.as_chunk_step().is_some());
        let unmatched_steps = chunk_steps
            .clone()
            .filter(|record| self.steps.iter().all(|step| step.name != record.name));
        let has_same_sink = |record: &&StepRecord| {
            record
                .as_chunk_step()
                .is_some_and(|earlier| earlier.sink == self.chunk_step.definition.sink)
        };
        let by_name =
            chunk_steps.clone().find(|record| record.name == self.steps[self.step_index].name);
        let by_sink = unmatched_steps.clone().find(has_same_sink);
        let by_number =
            unmatched_steps.clone().find(|record| record.number as usize == self.step_index + 1);
        // If several steps have the same sink, the step number is the tie-breaker.
        Ok(by_name.or(by_number.filter(has_same_sink)).or(by_sink).or(by_number).cloned())
    }

    /// Returns the corresponding step of `run_id` if the source has a key less than or equal to that step's
    /// `plan.last_key`.
    pub async fn find_step_with_overlapping_keys(
        &self,
        run_id: &str,
    ) -> Result<Option<StepRecord>> {
        let Some(step) = self.find_corresponding_step(run_id).await? else { return Ok(None) };
        let source = &self.chunk_step.source;
        let Some((definition, last_key)) = step.as_chunk_step().zip(step.plan.last_key.as_ref())
        else {
            return Ok(None);
        };
        // If `key_name` has changed, the keys are not comparable, so any item of the source counts as an overlap.
        let through = (definition.key_name == source.key_name()).then_some(last_key);
        let keys = source.require_windowed()?.list_keys(None, through, 1).await?;
        Ok((!keys.is_empty()).then_some(step))
    }

    /// Returns the step of `run_id` if its input shares a record with the source.
    pub async fn find_overlapping_step(&mut self, run_id: &str) -> Result<Option<StepRecord>> {
        let Some(step) = self.find_corresponding_step(run_id).await? else { return Ok(None) };
        let (ledger, source, step_number) = (self.ledger, &self.chunk_step.source, step.number);
        // A listing cannot be read in advance, so it is assumed to overlap with any step that planned a chunk.
        if source.as_listing().is_some() {
            return Ok(Some(step).filter(|step| step.plan.chunk_count > 0));
        }
        let Some(names) = ledger.get_hashed_columns(run_id, step_number).await? else {
            return Ok(None);
        };
        for projection in list_projections(&names, source.columns()) {
            let hashes = match self
                .cached_hashes
                .take()
                .filter(|(cached_projection, _)| *cached_projection == projection)
            {
                Some((_, hashes)) => hashes,
                None => InputHashes::read(source, projection.clone()).await?,
            };
            let (_, hashes) = self.cached_hashes.insert((projection, hashes));
            if ledger.has_any_input_hash(run_id, step_number, hashes.as_slice()).await? {
                return Ok(Some(step));
            }
        }
        Ok(None)
    }
}

/// Returns the possible mappings from the earlier run's column `names` to indexes in `columns`. Columns match by name,
/// so added and reordered columns make no difference. A name that is missing from `columns` has two interpretations:
/// the column is null (no JSON line has that key), or it was renamed (it maps to the next unmatched column).
fn list_projections(names: &[String], columns: &Columns) -> Vec<Projection> {
    let name_projection: Projection =
        names.iter().map(|name| columns.position(name).ok()).collect();
    let mut unmatched_indexes =
        (0..columns.len()).filter(|index| !name_projection.contains(&Some(*index)));
    let rename_projection =
        name_projection.iter().map(|index| index.or_else(|| unmatched_indexes.next())).collect();
    let mut projections = vec![name_projection, rename_projection];
    projections.dedup();
    projections
}
