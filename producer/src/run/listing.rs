//! Prepares a step whose source is a listing, and deletes its stored pages once their items are written.

use std::sync::Arc;
use std::time::Duration;

use chunkline_connector::source::{Listing, Source, get_position};
use chunkline_core::bounds::Bounds;
use chunkline_core::error::Result;
use chunkline_core::execution::StepExecutionId;
use chunkline_core::window::Window;
use chunkline_ledger::{
    ChunkOutcome, ChunkStepDefinition, CursorState, Ledger, ListingCursor, StepDefinition,
    StepRecord,
};
use tempfile::TempDir;

use super::{PreparedChunkStep, PreparedJob};

/// How often the records of written pages are deleted while a step runs.
const DELETE_INTERVAL: Duration = Duration::from_secs(2);

/// Starts the cursor of an incremental listing whose step has not started.
pub(super) async fn assign_cursor(
    ledger: &Ledger,
    job: &PreparedJob,
    chunk_step: &PreparedChunkStep,
    execution: &StepExecutionId,
) -> Result<()> {
    let listing = chunk_step.source.as_listing().filter(|listing| listing.incremental().is_some());
    let Some(listing) = listing else { return Ok(()) };
    if ledger.get_step(execution).await?.definition.is_some() {
        return Ok(());
    }
    let mut cursor = ListingCursor::default();
    if let Some(last_step) =
        ledger.get_last_window(&job.definition, execution.step as usize - 1).await?
        && let Some(CursorState::Listing(last_cursor)) = last_step.cursor_state.clone()
    {
        let counts = ledger.get_counts(&last_step.step_id(), &[]).await?;
        let has_unwritten_items = !last_step.completed || counts.count_unresolved_failures() > 0;
        cursor = listing.continue_cursor(last_cursor, has_unwritten_items)?;
    }
    // The window only marks the step as incremental. Its lower bound is in the cursor, which keeps the version's type.
    let window = Some(Window::Version { min_version: None });
    let definition = ChunkStepDefinition { window, ..chunk_step.definition.clone() };
    let (definition, state) =
        (StepDefinition::ChunkStep(definition.into()), CursorState::Listing(cursor));
    ledger.start_window(execution, &job.definition, &definition, &state).await
}

/// Returns `chunk_step` with its listing bound to `execution`, and with the column types that its sink needs.
pub(super) async fn bind_listing_to_step(
    ledger: &Ledger,
    job: &PreparedJob,
    chunk_step: Arc<PreparedChunkStep>,
    record: &StepRecord,
    execution: &StepExecutionId,
) -> Result<Arc<PreparedChunkStep>> {
    let Some(listing) = chunk_step.source.as_listing() else { return Ok(chunk_step) };
    let mut listing = listing.bind_to_step(ledger, execution)?;
    match record.as_chunk_step() {
        Some(definition) => listing.restore_types(&definition.columns),
        // The step has no recorded definition, so any page stored for type inference may be from a different listing
        // configuration.
        None => ledger.delete_pages(execution, &[]).await?,
    }
    // Reuse the column types that an earlier run inferred for the sink table, so that in every run an unchanged record
    // converts to the same row and matches the same saved responses.
    if chunk_step.sink_exists
        && listing.has_untyped_columns()
        && let Some(last_step) =
            ledger.find_last_planned_step(&job.definition.name, &record.name).await?
        && let Some(definition) = last_step.as_chunk_step()
        && definition.sink == chunk_step.definition.sink
    {
        listing.restore_types(&definition.columns);
    }
    prepare_with_types(job, &chunk_step, listing).await
}

impl PreparedJob {
    /// If `chunk_step` reads a listing, fetches the first page into a temporary directory, and returns a step that
    /// reads that page, together with the directory.
    pub async fn prepare_listing_preview(
        &self,
        chunk_step: &PreparedChunkStep,
    ) -> Result<Option<(Arc<PreparedChunkStep>, TempDir)>> {
        let Some(listing) = chunk_step.source.as_listing() else { return Ok(None) };
        let (listing, directory) = listing.fetch_preview(&self.definition, Some(1)).await?;
        Ok(Some((prepare_with_types(self, chunk_step, listing).await?, directory)))
    }
}

async fn prepare_with_types(
    job: &PreparedJob,
    chunk_step: &PreparedChunkStep,
    mut listing: Listing,
) -> Result<Arc<PreparedChunkStep>> {
    let (settings, window) = (&chunk_step.settings, chunk_step.definition.window);
    let prepared = job.prepare_with_source(settings, Arc::new(listing.clone()), window).await?;
    if !prepared.needs_type_inference {
        return Ok(prepared);
    }
    listing.infer_types().await?;
    job.prepare_with_source(settings, Arc::new(listing), window).await
}

/// Periodically deletes the records of the pages whose items are all written or filtered out.
pub(super) async fn run_deletion_loop(
    ledger: &Ledger,
    chunk_step: &PreparedChunkStep,
    execution: &StepExecutionId,
) -> Result<!> {
    if chunk_step.source.as_listing().is_none() {
        return std::future::pending().await;
    }
    // The items at positions in (`start`, `end`] are resolved, but their records have not been deleted yet.
    let (mut last_chunk_number, mut start, mut end) = (0, 0, 0);
    loop {
        tokio::time::sleep(DELETE_INTERVAL).await;
        let outcomes = ledger.list_chunk_outcomes(execution, last_chunk_number).await?;
        if outcomes.is_empty() {
            continue;
        }
        for ChunkOutcome { chunk, bounds, is_resolved } in outcomes {
            last_chunk_number = chunk;
            let (Bounds::Range { after, through, .. }, true) = (bounds, is_resolved) else {
                continue;
            };
            let after = get_position(after.as_ref());
            if after != end {
                ledger.delete_page_records(execution, start, end).await?;
                start = after;
            }
            end = get_position(through.as_ref());
        }
        start = ledger.delete_page_records(execution, start, end).await?;
    }
}

/// Deletes the pages of a step whose chunks are all complete, except those that hold a failed item.
pub(super) async fn delete_unneeded_pages(
    ledger: &Ledger,
    execution: &StepExecutionId,
) -> Result<()> {
    let mut failed_positions = Vec::new();
    for chunk in ledger.list_chunks_to_retry(execution).await? {
        let keys = ledger.list_failed_keys(execution, chunk).await?;
        failed_positions.extend(keys.iter().map(|key| get_position(Some(key))));
    }
    failed_positions.sort_unstable();
    ledger.delete_pages(execution, &failed_positions).await
}
