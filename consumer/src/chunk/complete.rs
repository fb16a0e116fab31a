//! Processes and commits a chunk, whether its message contains items or only their bounds.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use chunkline_api_client::{Calls, PendingOutput};
use chunkline_core::bounds::Bounds;
use chunkline_core::crash::crash_point;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::Item;
use chunkline_core::message::{Chunk, CompletionNotification, Header};
use chunkline_ledger::ReadMode;
use tokio::time::sleep;

use super::aggregates::PartialAggregates;
use super::writer::CommitOutcome;
use super::{StepContext, poison};
use crate::pipeline::{AggregateStage, RowBatch};

/// The time allowed for a chunk with failed items to commit after its last call. Only a chunk whose consumer has
/// crashed takes longer.
const FAILURE_COMMIT_TIMEOUT: Duration = Duration::from_secs(15);

pub(super) async fn complete_chunk(
    context: &StepContext,
    Chunk { header, items }: Chunk,
    redelivery_count: u32,
    calls: Option<&Calls>,
) -> Result<()> {
    match &header.bounds {
        None => commit_items(context, &header, items, redelivery_count, calls).await,
        Some(bounds) => {
            Box::pin(read_and_commit(context, &header, bounds, redelivery_count, calls)).await
        }
    }
}

async fn read_and_commit(
    context: &StepContext,
    header: &Header,
    bounds: &Bounds,
    redelivery_count: u32,
    calls: Option<&Calls>,
) -> Result<()> {
    let Some(source) = &context.writer.source else {
        return Err(Error::fatal(format!(
            "chunk {} has only bounds, but this step's consumers do not read the source",
            header.chunk
        )));
    };
    if commit_pushdown(context, header, bounds).await? {
        return Ok(());
    }
    let Some(items) = source.read_items(bounds).await? else {
        let notification =
            CompletionNotification { chunks: Vec::new(), oversized_chunk: Some(header.chunk) };
        context.writer.transport.notify_producer(&header.execution.run, notification);
        return Ok(());
    };
    commit_items(context, header, items, redelivery_count, calls).await
}

async fn commit_items(
    context: &StepContext,
    header: &Header,
    mut items: Vec<Item>,
    redelivery_count: u32,
    calls: Option<&Calls>,
) -> Result<()> {
    poison::reject_poison_items(context, header, &mut items, redelivery_count).await?;
    let process_result = process_items(context, header, items, calls).await;
    let Some(calls) = calls else { return commit_batch(context, process_result?).await };
    let outputs = Arc::new(calls.items.take_outputs());
    let commit_result = Box::pin(async {
        let mut batch = process_result?;
        batch.outputs = outputs.clone();
        finish_calls(context, &mut batch, calls).await?;
        commit_batch(context, batch).await
    })
    .await;
    if commit_result.is_err() {
        Box::pin(save_outputs(&outputs, calls)).await;
    }
    commit_result
}

async fn commit_batch(context: &StepContext, batch: RowBatch) -> Result<()> {
    match &context.pipeline.aggregate_stage {
        Some(aggregate_stage) => Box::pin(commit_groups(context, aggregate_stage, batch)).await,
        None => context.committer.commit(batch).await.map(drop),
    }
}

/// Saves the `outputs` of a chunk that did not commit. A failure is only logged, so that it does not mask the chunk's
/// error.
async fn save_outputs(outputs: &[PendingOutput], calls: &Calls) {
    let records = outputs.iter().map(|pending| pending.output.to_record()).collect();
    if let Err(error) = calls.save_records(records).await {
        tracing::warn!("cannot save a command's responses, so a retry runs it again: {error}");
    }
}

/// Copies the records and untried items of `calls` to `batch` for its commit, and flushes the API usage.
async fn finish_calls(context: &StepContext, batch: &mut RowBatch, calls: &Calls) -> Result<()> {
    batch.records = calls.items.take_records();
    batch.defer_untried_items(calls.items.take_untried_items());
    let iter_apis = || context.pipeline.processors().iter().filter_map(|processor| processor.api());
    if batch.is_fully_deferred() {
        // `skip_limit` is exceeded, so after a commit the next chunk would be fully deferred too. Wait instead: the run
        // fails once other chunks have committed their failed items.
        let call_timeout = iter_apis().map(|api| api.timeout).max().unwrap_or_default();
        calls.unless_stopped(sleep(call_timeout + FAILURE_COMMIT_TIMEOUT)).await?;
        return Err(Error::fatal(format!(
            "more items failed than allowed: skip_limit is {}",
            context.writer.skip_limit
        ))
        .with_code("skip_limit_exceeded"));
    }
    for api in iter_apis() {
        calls.flush_usage(api).await?;
    }
    Ok(())
}

/// Runs `items` through the processors. If the step has no aggregate, also coerces the rows for the sink.
pub(super) async fn process_items(
    context: &StepContext,
    header: &Header,
    items: Vec<Item>,
    calls: Option<&Calls>,
) -> Result<RowBatch> {
    let source_rows = (context.writer.rejects.as_ref())
        .map(|_| Arc::new(items.iter().map(|item| item.row.clone().ok()).collect()));
    let mut batch = RowBatch::new(header.into(), items);
    if let Some(source_rows) = source_rows {
        batch.source_rows = source_rows;
    }
    batch.iter_row_keys().for_each(|key| crash_point(format_args!("item-{key}")));
    if let Some((calls, first_runs)) = calls.zip(context.writer.first_runs) {
        Box::pin(first_runs.assign_to_items(&mut batch, calls)).await?;
    }
    context.pipeline.process(&mut batch, calls).await?;
    Ok(batch)
}

/// Aggregates `batch` and commits its groups. If a group fails, its items fail. Those items may also have rows in other
/// groups, so all groups are then recomputed without them.
async fn commit_groups(
    context: &StepContext,
    aggregate_stage: &AggregateStage,
    mut batch: RowBatch,
) -> Result<()> {
    let aggregation = &aggregate_stage.aggregation;
    loop {
        let (groups, membership) = batch.group_rows(aggregation);
        let groups = aggregate_stage.process(&batch, &groups, &*context.pipeline.sink).await?;
        if groups.has_failures() {
            batch.propagate_group_failures(&membership, &groups);
            continue;
        }
        let mut aggregates = PartialAggregates {
            groups,
            items: Cow::Borrowed(&batch),
            membership: membership.clone(),
            aggregation,
            pushdown_result: None,
        };
        aggregates.drop_filtered_groups();
        match context.committer.commit_aggregates(&aggregates).await? {
            CommitOutcome::Done => return Ok(()),
            CommitOutcome::Rejected(outcome) => batch.apply_group_outcome(&membership, &outcome),
        }
    }
}

/// Aggregates the chunk in the source database, and returns whether the chunk is now committed. A pushdown result does
/// not list the items of a group, so the caller must read the items if any group fails.
async fn commit_pushdown(context: &StepContext, header: &Header, bounds: &Bounds) -> Result<bool> {
    let (ReadMode::Pushdown, Bounds::Range { .. }, Some(aggregate_stage), Some(source)) = (
        context.definition.read_mode,
        bounds,
        &context.pipeline.aggregate_stage,
        &context.writer.source,
    ) else {
        return Ok(false);
    };
    let Some(pushdown_result) =
        source.push_down_aggregate(bounds, &aggregate_stage.aggregation).await?
    else {
        return Ok(false);
    };
    let empty_batch = RowBatch::new(header.into(), Vec::new());
    let groups = aggregate_stage
        .process(&empty_batch, &pushdown_result.groups, &*context.pipeline.sink)
        .await?;
    if groups.has_failures() {
        return Ok(false);
    }
    let aggregates = PartialAggregates {
        groups,
        items: Cow::Owned(empty_batch),
        membership: Vec::new(),
        aggregation: &aggregate_stage.aggregation,
        pushdown_result: Some(&pushdown_result),
    };
    Ok(context.committer.commit_aggregates(&aggregates).await? == CommitOutcome::Done)
}
