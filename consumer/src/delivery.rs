//! Handles one delivery, from decoding its message to acknowledging, requeueing or rejecting it.

use std::sync::Arc;
use std::time::Duration;

use chunkline_core::crash::crash_point;
use chunkline_core::message::Chunk;
use chunkline_transport::{Delivery, Disposition};

use crate::chunk::{handle_chunk, reject_message};
use crate::discovery::{ExecutionState, RunWatcher};

/// The delay before requeueing a chunk that this consumer cannot process, which prevents a tight redelivery loop.
const REQUEUE_DELAY: Duration = Duration::from_secs(1);

pub(crate) async fn handle_delivery(
    watcher: Arc<RunWatcher>,
    Delivery { message, redelivery_count, traceparent, acker }: Delivery,
) {
    let disposition = match Chunk::decode(message, watcher.consumer.ledger.id()) {
        Ok(chunk) => dispatch_chunk(&watcher, chunk, redelivery_count, traceparent).await,
        Err(error) => reject_message(&error),
    };
    match disposition {
        // Closing the connection requeues the message, and prevents its redelivery to this consumer.
        Disposition::Requeue if watcher.stop.is_cancelled() => return,
        Disposition::Requeue => tokio::time::sleep(REQUEUE_DELAY).await,
        Disposition::Ack | Disposition::DeadLetter => {}
    }
    crash_point("before-ack");
    acker.settle(disposition).await;
    crash_point("after-ack");
}

/// Passes `chunk` to `handle_chunk` if this consumer serves its step execution.
async fn dispatch_chunk(
    watcher: &Arc<RunWatcher>,
    chunk: Chunk,
    redelivery_count: u32,
    traceparent: Option<String>,
) -> Disposition {
    let context = match watcher.get_execution_state(&chunk.header.execution).await {
        Ok(Some(ExecutionState::Active(context))) => context,
        Ok(Some(ExecutionState::Preparing(_) | ExecutionState::Unsupported(_))) | Err(_) => {
            return Disposition::Requeue;
        }
        // The step execution has ended, so the message is stale. A producer that resumes the run republishes its
        // chunks.
        Ok(None) => return Disposition::Ack,
    };
    handle_chunk(&context, chunk, redelivery_count, traceparent).await
}
