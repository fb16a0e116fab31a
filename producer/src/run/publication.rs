//! Ends a step whose sink publishes its output, and decides when such a step restarts.

use std::collections::HashSet;

use chunkline_connector::sink::{PublishContext, Publisher};
use chunkline_consumer::RejectScope;
use chunkline_core::error::{Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_core::window::Window;
use chunkline_ledger::{KeyPage, Ledger, SOURCE_KEYS_CHUNK, StagedPart, StepRecord};
use chunkline_runtime::telemetry::{NoticeLevel, emit_notice};
use itertools::Itertools;

use super::window_keys::KEYS_PER_PAGE;
use super::{PreparedChunkStep, PreparedJob, reconcile};

/// Keeps the size of one part below MySQL's default `max_allowed_packet`, even if the keys are long.
const KEYS_PER_PART: usize = 5000;

/// Whether the started step `record` must discard its progress, since continuing would produce incorrect output.
pub(super) async fn must_restart(
    ledger: &Ledger,
    chunk_step: &PreparedChunkStep,
    record: &StepRecord,
) -> Result<bool> {
    let publisher = chunk_step.pipeline.sink.as_publisher();
    if publisher.is_none_or(|publisher| publisher.needs_source_keys())
        || record.definition.is_none()
    {
        return Ok(false);
    }
    let is_staged = chunk_step.has_staged_sink();
    if chunk_step.source.fingerprint() != record.fingerprint {
        return Ok(is_staged || chunk_step.is_idempotent());
    }
    if ledger.has_staged_parts(&record.run, record.number).await? {
        return Ok(false);
    }
    let counts = ledger.get_counts(&record.step_id(), &[]).await?;
    // An empty output was rejected, so the source is read again.
    let is_empty = !record.completed && record.plan.is_closed && counts.rows_written == 0;
    Ok(match is_staged {
        true => is_empty || counts.count_unresolved_failures() > 0,
        false => is_empty && (counts.items_read == 0 || !chunk_step.pipeline.calls_out()),
    })
}

/// Publishes the step's output and completes the step, in one transaction. Every chunk must be complete.
pub(super) async fn publish_step(
    ledger: &Ledger,
    job: &PreparedJob,
    chunk_step: &PreparedChunkStep,
    publisher: &dyn Publisher,
    execution: &StepExecutionId,
) -> Result<()> {
    if publisher.needs_source_keys() {
        stage_source_keys(ledger, job, chunk_step, execution).await?;
    }
    let counts = ledger.get_counts(execution, &[]).await?;
    let mut failed_keys = Vec::new();
    for chunk in ledger.list_chunks_to_retry(execution).await? {
        failed_keys.extend(ledger.list_failed_keys(execution, chunk).await?);
    }

    let scope =
        RejectScope::new(&job.definition, &chunk_step.settings, &chunk_step.definition, execution);
    let rejects = match &chunk_step.pipeline.rejects {
        Some(table) => Some(table.open_writer(ledger.database(), scope).await?),
        None => None,
    };

    let mut commit = ledger.begin_commit(execution).await?;
    let (is_completed, parts) = (commit.lock_step().await?, commit.list_staged_parts().await?);
    if is_completed && parts.is_empty() && !publisher.needs_source_keys() {
        return commit.transaction.rollback().await;
    }
    let staged_count: u64 = parts.iter().map(|part| part.row_count).sum();
    if staged_count < counts.rows_written && !publisher.needs_source_keys() {
        return Err(Error::fatal(format!(
            "the ledger holds {staged_count} of the step's {} staged rows; repeat the step with `resume --from-step`",
            counts.rows_written
        ))
        .with_code("staged_rows_missing"));
    }
    let max_failures = (chunk_step.settings.skip_limit.get_max_failures(counts.items_read))
        .saturating_sub(counts.count_unresolved_failures());
    let context = PublishContext {
        definition: &chunk_step.definition,
        parts: &parts,
        failed_keys: &failed_keys,
        max_failures,
    };
    let publication = publisher.publish(&mut commit, &context).await?;

    commit.record_unpublished_items(&publication.unpublished_items).await?;
    if let Some(rejects) = rejects {
        let items = publication.unpublished_items.iter();
        let failures =
            items.filter_map(|item| Some((&item.key, item.cause.as_deref()?, None))).collect_vec();
        rejects.write_failures(&mut commit, &failures).await?;
    }
    // A retry or an appended line continues a step that is not staged, and its next publication needs these parts.
    let may_continue =
        publication.error.is_some() || !failed_keys.is_empty() || chunk_step.needs_file_hashes();
    let keeps_parts = may_continue && !publisher.is_staged();
    commit.delete_staged_parts(if keeps_parts { SOURCE_KEYS_CHUNK } else { i64::MAX }).await?;
    if publication.count_failures() > max_failures {
        commit.transaction.commit().await?;
        return Err(reconcile::build_skip_limit_error(ledger, chunk_step, execution).await?);
    }
    if let Some(error) = publication.error {
        return commit.transaction.commit().await.and(Err(error));
    }
    commit.finish_publication().await?;
    publication.summary.iter().for_each(|summary| emit_notice(NoticeLevel::Info, summary));
    publication.warning.iter().for_each(|warning| emit_notice(NoticeLevel::Warning, warning));
    Ok(())
}

/// Stages every key of a source that is incremental by version. The step's key pages lose the hashes of rows that have
/// left the source since the step started, so that such a row is read again if it returns with the same version.
async fn stage_source_keys(
    ledger: &Ledger,
    job: &PreparedJob,
    chunk_step: &PreparedChunkStep,
    execution: &StepExecutionId,
) -> Result<()> {
    let mut commit = ledger.begin_commit(execution).await?;
    commit.delete_staged_parts(SOURCE_KEYS_CHUNK).await?;
    commit.transaction.commit().await?;

    let window = Window::Version { min_version: None };
    let source = job.open_source(&chunk_step.settings, Some(window)).await?;
    let (source, step) = (source.require_windowed()?, execution.into());
    let mut part = StagedPart { chunk: SOURCE_KEYS_CHUNK, number: 0, row_count: 0 };
    let mut after_key = None;
    for page_number in 0.. {
        let page = ledger.get_key_page(&step, page_number).await?;
        let page = page.unwrap_or_else(|| KeyPage::new(None, &[]));
        let mut absent_hashes: HashSet<_> = page.get_hashes().iter().copied().collect();
        loop {
            let through_key = page.last_key.as_ref();
            let mut items =
                source.list_versions(after_key.as_ref(), through_key, KEYS_PER_PAGE + 1).await?;
            for item in &items {
                absent_hashes.remove(&KeyPage::hash_values(item.key.0.iter().chain([&item.value])));
            }
            let mut commit = ledger.begin_commit(execution).await?;
            for items in items.chunks(KEYS_PER_PART) {
                commit.stage_part(part, &items.iter().map(|item| &item.key).collect_vec()).await?;
                part.number += 1;
            }
            commit.transaction.commit().await?;
            if items.len() <= KEYS_PER_PAGE {
                break;
            }
            after_key = items.pop().map(|item| item.key);
        }
        if !absent_hashes.is_empty() {
            let mut new_page = KeyPage::new(page.last_key.clone(), &[]);
            let hashes = page.get_hashes().iter().filter(|hash| !absent_hashes.contains(*hash));
            hashes.for_each(|hash| new_page.add_hash(*hash));
            ledger
                .put_key_page(execution, &job.definition, (&step, page_number), &new_page)
                .await?;
        }
        after_key = page.last_key;
        if after_key.is_none() {
            break;
        }
    }
    Ok(())
}
