//! Resumes a run, unless the job or its input has changed in a way that would break exactly-once processing.

use std::collections::HashSet;

use chunkline_connector::source::SourceStream;
use chunkline_core::bounds::Bounds;
use chunkline_core::error::{Class, Error, Result};
use chunkline_core::execution::{ChunkId, StepExecutionId, StepId};
use chunkline_core::item::Item;
use chunkline_job::Step;
use chunkline_ledger::{Ledger, Run, Status, StepDefinition, StepRecord};
use chunkline_runtime::telemetry::{NoticeLevel, emit_notice};
use tokio::sync::Mutex;

use super::sink_check::{self, CheckPhase};
use super::{
    PreparedChunkStep, PreparedJob, PreparedStep, Producer, publication, remote_sinks, stale,
};

/// Makes this producer the leader of `run`, in a new epoch. Returns `None` if another producer took over the run first.
/// With `from_step`, the step at that index and the later ones restart.
pub(super) async fn take_over(
    producer: &Producer,
    job: &PreparedJob,
    run: &Run,
    from_step: Option<usize>,
) -> Result<Option<StepExecutionId>> {
    let ledger = &producer.ledger;
    let mut records = ledger.list_steps(&run.id).await?;
    if let Some(index) = from_step {
        remote_sinks::close_before_reset(producer, run).await?;
        stale::check_repeatable(ledger, job, run, &records, index).await?;
        records.truncate(index);
    }
    check_same_steps(ledger, job, run, &records).await?;
    let pending_indexes = list_pending_steps(ledger, job, &records).await?;
    job.validate_steps(&pending_indexes).await?;
    for index in 0..records.len() {
        let Some(chunk_step) = job.get_chunk_step(index) else { continue };
        if publication::must_restart(ledger, chunk_step, &records[index]).await? {
            continue;
        }
        let change = match pending_indexes.contains(&index) {
            true => find_breaking_change(producer, job, chunk_step, &records[index..]).await?,
            false => find_sink_loss(producer, job, chunk_step, &records[index..]).await?,
        };
        if let Some(change) = change {
            return Err(cannot_resume_error(run, &change));
        }
        check_interrupted_input(ledger, run, chunk_step, &records[index]).await?;
    }
    release_failed_runs(ledger, job, Some(&run.id)).await?;
    let execution = ledger
        .take_over_if_unchanged(run, &job.definition, from_step.map(|index| index as i64 + 1))
        .await?;
    Ok(execution.inspect(|_| emit_notice(NoticeLevel::Info, &format!("resuming run {}", run.id))))
}

/// Fails if the input file of the interrupted step `record` has changed and its sink is external. Such a sink may hold
/// the writes of incomplete chunks, which only the same lines overwrite. A run that has stopped with failed items is
/// exempt, since it may be unable to continue until their lines are fixed.
async fn check_interrupted_input(
    ledger: &Ledger,
    run: &Run,
    chunk_step: &PreparedChunkStep,
    record: &StepRecord,
) -> Result<()> {
    if chunk_step.pipeline.sink.as_external().is_none()
        || record.fingerprint == chunk_step.source.fingerprint()
    {
        return Ok(());
    }
    let execution = run.execution_id().with_step(record.number);
    if ledger.list_incomplete_chunks(&execution).await?.is_empty()
        || (run.status != Status::Running
            && ledger.get_counts(&record.step_id(), &[]).await?.count_unresolved_failures() > 0)
    {
        return Ok(());
    }
    let change = Error::fatal(format!(
        "the input of step `{}` has changed, and its sink may already have rows from the incomplete chunks",
        record.name
    ))
    .with_code("input_changed");
    Err(cannot_resume_error(run, &change))
}

/// If the job is incremental, marks its failed runs other than `except_run_id` as inactive, since such a job can have
/// only one active run.
pub(super) async fn release_failed_runs(
    ledger: &Ledger,
    job: &PreparedJob,
    except_run_id: Option<&str>,
) -> Result<()> {
    if job.definition.is_incremental() {
        for run in ledger.list_unfinished_runs(&job.definition.name).await? {
            if run.status == Status::Failed && Some(run.id.as_str()) != except_run_id {
                ledger.release_failed_run(&run.id).await?;
            }
        }
    }
    Ok(())
}

/// Returns the indexes of the steps that are incomplete, have failed items, or whose input has changed.
pub(super) async fn list_pending_steps(
    ledger: &Ledger,
    job: &PreparedJob,
    records: &[StepRecord],
) -> Result<Vec<usize>> {
    let mut pending_indexes = Vec::new();
    for index in 0..job.steps.len() {
        let is_finished = match records.get(index) {
            Some(record)
                if record.completed
                    && job
                        .get_fingerprint(index)
                        .is_none_or(|fingerprint| Some(fingerprint) == record.fingerprint) =>
            {
                ledger.get_counts(&record.step_id(), &[]).await?.count_unresolved_failures() == 0
            }
            _ => false,
        };
        pending_indexes.extend((!is_finished).then_some(index));
    }
    Ok(pending_indexes)
}

/// Fails if a started step in `records` has changed its position, name, type, source or sink in `job`. The position
/// matters because the ledger identifies a step by its number.
pub(super) async fn check_same_steps(
    ledger: &Ledger,
    job: &PreparedJob,
    run: &Run,
    records: &[StepRecord],
) -> Result<()> {
    for (index, record) in
        records.iter().enumerate().filter(|(_, record)| record.definition.is_some())
    {
        let is_same_step = |step: &Step| {
            step.name == record.name
                && step.as_chunk_step().is_some() == record.as_chunk_step().is_some()
        };
        if !job.definition.steps.get(index).is_some_and(is_same_step) {
            return Err(cannot_resume_error(
                run,
                &Error::fatal(format!(
                    "step {} has changed: expected the {} `{}`",
                    record.number,
                    if record.as_chunk_step().is_some() { "chunk step" } else { "task" },
                    record.name
                ))
                .with_code("step_changed"),
            ));
        }
        if let Some(chunk_step) = job.get_chunk_step(index)
            && let Some(change) = find_identity_change(ledger, chunk_step, record).await?
        {
            return Err(cannot_resume_error(run, &change));
        }
    }
    Ok(())
}

async fn find_identity_change(
    ledger: &Ledger,
    chunk_step: &PreparedChunkStep,
    record: &StepRecord,
) -> Result<Option<Error>> {
    let (Some(recorded), Some(recorded_identity), Some(identity)) = (
        record.as_chunk_step(),
        ledger.get_chunk_step_identity(record).await?,
        &chunk_step.definition.identity,
    ) else {
        return Ok(None);
    };
    let build_change_error = |component, code, recorded, current| {
        let message = format!("its {component} was {recorded}, and is now {current}");
        Some(Error::fatal(message).with_code(code))
    };
    Ok(if recorded_identity.source != identity.source {
        build_change_error(
            "source",
            "source_changed",
            &recorded.source,
            &chunk_step.definition.source,
        )
    } else if !recorded_identity.iter_sinks().eq(identity.iter_sinks()) {
        build_change_error("sink", "sink_changed", &recorded.sink, &chunk_step.definition.sink)
    } else {
        None
    })
}

/// Whether `chunk_step` reads the source that the step `record` read.
pub(super) async fn has_same_source(
    ledger: &Ledger,
    record: &StepRecord,
    chunk_step: &PreparedChunkStep,
) -> Result<bool> {
    let recorded = ledger.get_chunk_step_identity(record).await?;
    Ok(recorded
        .zip(chunk_step.definition.identity.as_ref())
        .is_some_and(|(recorded, current)| recorded.source == current.source))
}

fn cannot_resume_error(run: &Run, change: &Error) -> Error {
    let id = &run.id;
    let cancel_hint = if run.status == Status::Completed {
        String::new()
    } else {
        format!("`chunkline cancel {id}` and ")
    };
    Error::fatal(format!(
        "run {id} cannot be resumed: {change}. Revert that change, or start over with {cancel_hint}`run --again`"
    ))
}

/// Returns the change that prevents the started step `records[0]` from resuming as `chunk_step`. The other `records`
/// are the later steps. The result is final only once the earlier epoch is fenced and cannot commit.
pub(super) async fn find_breaking_change(
    producer: &Producer,
    job: &PreparedJob,
    chunk_step: &PreparedChunkStep,
    records: &[StepRecord],
) -> Result<Option<Error>> {
    let (ledger, record) = (&producer.ledger, &records[0]);
    let Some(definition) = record.as_chunk_step() else { return Ok(None) };
    if let Some(change) = find_identity_change(ledger, chunk_step, record).await? {
        return Ok(Some(change));
    }
    if let Some(marker) = definition.source_marker.as_ref().filter(|_| record.plan.chunk_count > 0)
        && let Err(error) = chunk_step.source.verify_marker(marker).await
    {
        return if error.class() == Class::Transient { Err(error) } else { Ok(Some(error)) };
    }
    if let Some(loss_error) = find_sink_loss(producer, job, chunk_step, records).await? {
        return Ok(Some(loss_error));
    }
    if record.fingerprint == chunk_step.source.fingerprint() {
        return Ok(None);
    }
    Ok(find_first_changed_chunk(ledger, &job.verified_chunks, chunk_step, &record.step_id()).await?.map(|bounds| {
        Error::fatal(format!(
            "the input has changed where it is already written ({} {bounds}). A failed line may be fixed or emptied, \
             but adding or removing one shifts all later lines",
            chunk_step.definition.key_name
        )).with_code("input_changed")
    }))
}

/// Returns the first error that [`find_table_loss`] finds among the sinks of `chunk_step`.
async fn find_sink_loss(
    producer: &Producer,
    job: &PreparedJob,
    chunk_step: &PreparedChunkStep,
    records: &[StepRecord],
) -> Result<Option<Error>> {
    for sink_index in 0..chunk_step.settings.sinks.len() {
        if let Some(loss_error) =
            find_table_loss(producer, job, chunk_step, sink_index, records).await?
        {
            return Ok(Some(loss_error));
        }
    }
    Ok(None)
}

/// Returns the error to report if rows that the step `records[0]` wrote are missing from its sink at `sink_index`.
/// The check is skipped if a later step may have removed them without recording a sink baseline.
async fn find_table_loss(
    producer: &Producer,
    job: &PreparedJob,
    chunk_step: &PreparedChunkStep,
    sink_index: usize,
    records: &[StepRecord],
) -> Result<Option<Error>> {
    // A task that completed under ledger version 1 recorded no baseline.
    let has_baseline =
        producer.ledger.get_sink_baseline(&records[0].step_id(), sink_index).await?.is_some();
    if producer.overrides.accept_missing_rows || records[0].as_chunk_step().is_none() {
        return Ok(None);
    }
    let database = producer.ledger.database();
    let sink_table = chunk_step.list_sink_tables().get(sink_index).copied();
    for later_step in &records[1..] {
        let Some(sink_name) = sink_table.map(|table| table.table_name()) else {
            break;
        };
        let index = later_step.number as usize - 1;
        let may_remove_rows = match &later_step.definition {
            Some(StepDefinition::Task)
                if later_step.completed
                    && !has_baseline
                    && chunk_step.remote_database.is_none() =>
            {
                match job.steps.get(index) {
                    Some(Ok(PreparedStep::Task(task))) => task.may_remove_rows(sink_name),
                    _ => true,
                }
            }
            Some(StepDefinition::ChunkStep(definition)) if definition.cleanup_mode.is_some() => {
                match job.definition.steps.get(index).and_then(|step| step.as_chunk_step()) {
                    Some(chunk_step) => {
                        stale::may_consume_table(database, chunk_step, sink_name).await?
                    }
                    None => true,
                }
            }
            Some(StepDefinition::ChunkStep(_)) => job.get_chunk_step(index).is_some_and(|later| {
                later.pipeline.sink.as_publisher().is_some()
                    && chunk_step.remote_database.is_none()
                    && later.list_sink_tables().iter().any(|table| table.table_name() == sink_name)
            }),
            _ => false,
        };
        if may_remove_rows {
            return Ok(None);
        }
    }
    sink_check::find_loss(&producer.ledger, chunk_step, sink_index, &records[0], CheckPhase::Resume)
        .await
}

/// Whether every file of the job still has the lines that `run` has written, at the same positions.
pub(super) async fn is_written_input_unchanged(
    ledger: &Ledger,
    job: &PreparedJob,
    run: &Run,
) -> Result<bool> {
    for (index, record) in ledger.list_steps(&run.id).await?.iter().enumerate() {
        if let Some(chunk_step) = job
            .get_chunk_step(index)
            .filter(|chunk_step| chunk_step.source.fingerprint() != record.fingerprint)
            && find_first_changed_chunk(ledger, &job.verified_chunks, chunk_step, &record.step_id())
                .await?
                .is_some()
        {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The written chunks that have been verified, by input fingerprint and chunk id. A takeover verifies before and after
/// it fences the earlier epoch, and the second pass reads only the chunks that committed in between.
pub(super) type VerifiedChunks = Mutex<HashSet<(Option<u64>, ChunkId)>>;

/// Returns the bounds of the first written chunk whose digest has changed. Keys are positions in the input, so every
/// applied item must keep its position, with none inserted between.
async fn find_first_changed_chunk(
    ledger: &Ledger,
    verified_chunks: &VerifiedChunks,
    chunk_step: &PreparedChunkStep,
    step: &StepId,
) -> Result<Option<Bounds>> {
    let (mut verified_chunks, mut after_chunk) = (verified_chunks.lock().await, 0);
    loop {
        let chunks = ledger.list_written_chunks(step, after_chunk).await?;
        let Some((last_chunk, ..)) = chunks.last() else { return Ok(None) };
        after_chunk = *last_chunk;
        for (chunk, bounds, written_digest) in chunks {
            let cache_key = (chunk_step.source.fingerprint(), step.chunk_id(chunk));
            if verified_chunks.contains(&cache_key) {
                continue;
            }
            let mut unapplied_keys = ledger.list_failed_keys(step, chunk).await?;
            unapplied_keys.extend(ledger.get_deferral(step, chunk).await?.keys);
            let unapplied_keys: HashSet<_> =
                unapplied_keys.iter().map(ToString::to_string).collect();
            let was_applied = |item: &&Item| {
                unapplied_keys.is_empty() || !unapplied_keys.contains(&item.key.to_string())
            };
            let (mut stream, mut digest) =
                (SourceStream::start(&chunk_step.source, bounds.clone()), 0u64);
            while let Some(items) = stream.next().await? {
                digest = items
                    .iter()
                    .filter(was_applied)
                    .fold(digest, |sum, item| sum.wrapping_add(item.digest));
            }
            if digest != written_digest {
                return Ok(Some(bounds));
            }
            verified_chunks.insert(cache_key);
        }
    }
}
