//! Handles one chunk: runs the pipeline on it, commits the result, and classifies its errors.
//!
//! The futures of rare paths are boxed, so that they do not increase the size of every chunk's task.

mod aggregates;
mod commit;
mod complete;
mod context;
mod first_runs;
mod lease;
mod poison;
mod single_flight;
mod source;
mod write;
mod writer;

use std::panic::AssertUnwindSafe;

use chunkline_api_client::Calls;
use chunkline_core::error::{Class, Error, Result};
use chunkline_core::message::{Chunk, CompletionNotification};
use chunkline_core::metrics;
use chunkline_core::retry::retry_transient;
use chunkline_ledger::{Lease, Status};
use chunkline_transport::{ChunkMetadata, Disposition, traces};
use futures::FutureExt;
use tracing::{Instrument, Span};

pub(crate) use commit::Committer;
pub(crate) use context::StepContext;
pub(crate) use first_runs::FirstRuns;
pub(crate) use poison::PoisonDetector;
pub(crate) use single_flight::SingleFlight;
pub(crate) use source::LazySource;
pub(crate) use writer::ChunkWriter;

/// The epoch of a run that has never been resumed.
const FIRST_EPOCH: i64 = 1;

pub(crate) fn reject_message(error: &Error) -> Disposition {
    tracing::warn!("dead-lettering a message: {error}");
    metrics::count_dead_letter();
    Disposition::DeadLetter
}

/// Processes and commits `chunk`, and returns whether to ack, requeue or dead-letter its delivery.
pub(crate) async fn handle_chunk(
    context: &StepContext,
    chunk: Chunk,
    redelivery_count: u32,
    traceparent: Option<String>,
) -> Disposition {
    if chunk
        .items
        .iter()
        .flat_map(|item| &item.row)
        .any(|row| row.len() != context.definition.columns.len())
    {
        return reject_message(
            &Error::fatal(format!(
                "its rows do not match the step's {} columns",
                context.definition.columns.len()
            ))
            .with_code("chunk_columns_mismatch"),
        );
    }
    let chunk_number = chunk.header.chunk;
    let ChunkWriter { job, execution, step, metrics, .. } = &*context.writer;
    let span = traces::start_process_span(
        &ChunkMetadata { job, run: &execution.run, step, chunk: chunk_number },
        traceparent,
    );
    let future = async {
        let _in_progress = metrics.track_chunk();
        let outcome =
            AssertUnwindSafe(process_chunk(context, chunk, redelivery_count)).catch_unwind().await;
        match outcome
            .unwrap_or_else(|_| Err(Error::fatal("a processor panicked; see the consumer's log")))
        {
            Ok(()) => Disposition::Ack,
            Err(error) => Box::pin(handle_chunk_error(context, &error)).await,
        }
    };
    context
        .single_flight
        .run_or_join(chunk_number, redelivery_count > 0, future)
        .instrument(span)
        .await
}

async fn process_chunk(context: &StepContext, chunk: Chunk, redelivery_count: u32) -> Result<()> {
    let Some(monitor) = &context.progress_monitor else {
        return complete::complete_chunk(context, chunk, redelivery_count, None).await;
    };
    let ChunkWriter { ledger, execution, .. } = &*context.writer;
    let (chunk_number, stop) = (chunk.header.chunk, context.stop.child_token());
    let lease = Lease::new(ledger, &execution.chunk_id(chunk_number), context.pipeline.calls_api());
    let completion_future = Box::pin(async {
        let mut calls = Calls::new(&context.api_client, execution, chunk_number, stop.clone())
            .with_lease_holder(lease.holder)
            .with_monitor(monitor, chunk.header.deferral.is_allowed);
        calls.is_first_attempt = execution.epoch == FIRST_EPOCH
            && redelivery_count == 0
            && chunk.header.retried.is_none()
            && chunk.header.deferral.round == 0
            && context.writer.first_runs.is_none();
        complete::complete_chunk(context, chunk, redelivery_count, Some(&calls)).await
    });
    Box::pin(lease::run_with_lease(context, &lease, chunk_number, &stop, completion_future)).await
}

/// Requeues or drops the chunk, or pauses or fails the run, according to the class of `error`.
async fn handle_chunk_error(context: &StepContext, error: &Error) -> Disposition {
    let ChunkWriter { ledger, execution, transport, .. } = &*context.writer;
    traces::mark_failed(&Span::current(), error);
    let status = match error.class() {
        Class::Stopped if context.shutdown.is_cancelled() => return Disposition::Requeue,
        Class::Stopped => return Disposition::Ack,
        Class::Transient => return Disposition::Requeue,
        Class::Exhausted => Status::Paused,
        // A `Class::Item` error that reaches this point is not attributed to any item, so it fails the run.
        Class::Fatal | Class::Item => Status::Failed,
    };
    let message = error.to_string();
    match retry_transient("end the run", || {
        ledger.end_run_if_current(execution, status, Some(&message))
    })
    .await
    {
        Ok(has_ended) => {
            if has_ended {
                tracing::debug!("run {} is {status}: {message}", execution.run);
                transport.notify_producer(&execution.run, CompletionNotification::default());
            }
            context.stop.cancel();
            Disposition::Ack
        }
        Err(error) => {
            tracing::error!(
                "cannot record that run {} is {status} ({message}): {error}",
                execution.run
            );
            Disposition::Requeue
        }
    }
}
