//! Group commit. At most `MAX_CONCURRENT_TRANSACTIONS` transactions run at once, and queued chunks are batched up to
//! `ROWS_PER_TRANSACTION` rows or `BYTES_PER_TRANSACTION` bytes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chunkline_core::crash::crash_point;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::estimate_size;
use chunkline_core::message::CompletionNotification;
use chunkline_core::retry::retry_transient;
use itertools::Itertools;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::timeout;
use tracing::{Instrument, Span, info_span};

use super::aggregates::PartialAggregates;
use super::writer::{ChunkWriter, CommitOutcome};
use crate::pipeline::{MAX_CONCURRENT_TRANSACTIONS, ROWS_PER_TRANSACTION, RowBatch};

/// A transaction waits up to `MAX_ARRIVAL_GAP` for each further chunk, and stops waiting after `MAX_LINGER`.
const MAX_ARRIVAL_GAP: Duration = Duration::from_millis(3);
const MAX_LINGER: Duration = Duration::from_millis(25);

/// No more chunks are added to a transaction once its values reach this size. Chunks are split at 4 MiB including their
/// keys. This limit is lower, so a full-size chunk commits in its own transaction. Batching two such chunks would leave
/// the other transaction slot idle.
const BYTES_PER_TRANSACTION: usize = 3 << 20;

/// Commits the chunks of one step execution.
pub struct Committer {
    queue: mpsc::UnboundedSender<CommitRequest>,
    writer: Arc<ChunkWriter>,
    semaphore: Arc<Semaphore>,
}

struct CommitRequest {
    batch: RowBatch,
    span: Span,
    outcome_sender: oneshot::Sender<Result<CommitOutcome>>,
}

impl Committer {
    pub fn start(writer: Arc<ChunkWriter>) -> Self {
        // The subscription's prefetch count bounds the length of the queue.
        let (queue, receiver) = mpsc::unbounded_channel();
        let semaphore = Arc::new(Semaphore::new(MAX_CONCURRENT_TRANSACTIONS as usize));
        tokio::spawn(run_commit_loop(writer.clone(), semaphore.clone(), receiver));
        Self { queue, writer, semaphore }
    }

    pub async fn commit(&self, batch: RowBatch) -> Result<CommitOutcome> {
        let (outcome_sender, receiver) = oneshot::channel();
        let _ =
            self.queue.send(CommitRequest { batch, span: info_span!("commit"), outcome_sender });
        receiver.await.unwrap_or_else(|_| Err(Error::fatal("a commit panicked")))
    }

    /// Commits `aggregates` in a separate transaction, because one rejected group rolls back the whole transaction.
    pub async fn commit_aggregates(
        &self,
        aggregates: &PartialAggregates<'_>,
    ) -> Result<CommitOutcome> {
        let _permit = self.semaphore.acquire().await;
        let outcome = retry_transient("commit", || self.writer.commit_aggregates(aggregates))
            .instrument(info_span!("commit"))
            .await;
        notify_if_committed(&self.writer, &outcome, vec![aggregates.items.header.chunk]);
        outcome
    }
}

async fn run_commit_loop(
    writer: Arc<ChunkWriter>,
    semaphore: Arc<Semaphore>,
    mut queue: mpsc::UnboundedReceiver<CommitRequest>,
) {
    let mut was_batched = false;
    while let Some(first_request) = queue.recv().await
        && let Ok(permit) = semaphore.clone().acquire_owned().await
    {
        let is_busy =
            was_batched || semaphore.available_permits() + 1 < MAX_CONCURRENT_TRANSACTIONS as usize;
        let requests = collect_commit_batch(first_request, &mut queue, is_busy).await;
        was_batched = requests.len() > 1;
        let writer = writer.clone();
        tokio::spawn(async move {
            let batches = requests
                .iter()
                .map(|request| &request.batch)
                .unique_by(|batch| batch.header.chunk)
                .collect_vec();
            let outcome = retry_transient("commit", || writer.commit(&batches))
                .instrument(requests[0].span.clone())
                .await;
            drop(permit);
            notify_if_committed(
                &writer,
                &outcome,
                batches.iter().map(|batch| batch.header.chunk).collect(),
            );
            requests
                .into_iter()
                .for_each(|request| _ = request.outcome_sender.send(outcome.clone()));
        });
    }
}

/// Collects the chunks for one transaction. Waits for more chunks only if `is_busy`, so a consumer that receives one
/// chunk at a time never waits.
async fn collect_commit_batch(
    first_request: CommitRequest,
    queue: &mut mpsc::UnboundedReceiver<CommitRequest>,
    is_busy: bool,
) -> Vec<CommitRequest> {
    let (started_at, mut size, mut requests) =
        (Instant::now(), BatchSize::default(), vec![first_request]);
    while size.add_and_check_capacity(&requests[requests.len() - 1].batch) {
        let next_request = if queue.is_empty() && is_busy && started_at.elapsed() < MAX_LINGER {
            timeout(MAX_ARRIVAL_GAP, queue.recv()).await.ok().flatten()
        } else {
            queue.try_recv().ok()
        };
        let Some(next_request) = next_request else { break };
        requests.push(next_request);
    }
    requests
}

/// The total size of the chunks collected for a transaction.
#[derive(Default)]
struct BatchSize {
    row_count: usize,
    byte_count: usize,
}

impl BatchSize {
    /// Adds the size of `batch`, and returns whether the transaction is still below its row and byte limits.
    fn add_and_check_capacity(&mut self, batch: &RowBatch) -> bool {
        self.row_count += batch.rows().len();
        self.row_count < ROWS_PER_TRANSACTION as usize && {
            self.byte_count += estimate_size(batch.rows().iter().flatten());
            self.byte_count < BYTES_PER_TRANSACTION
        }
    }
}

fn notify_if_committed(writer: &ChunkWriter, outcome: &Result<CommitOutcome>, chunks: Vec<i64>) {
    if *outcome == Ok(CommitOutcome::Done) {
        crash_point("before-reply");
        writer
            .transport
            .notify_producer(&writer.execution.run, CompletionNotification::from_chunks(chunks));
        crash_point("after-reply");
    }
}
