//! Plans a step's next chunks from its source.

use std::sync::{Arc, OnceLock};

use chunkline_connector::source::{
    Boundary, InputHasher, InputHashes, Partition, Source, SourceStream,
};
use chunkline_core::bounds::{Bounds, ModuloPartition};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Item, Key};
use chunkline_core::message::Payload;
use chunkline_ledger::ReadMode;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::PreparedChunkStep;
use super::chunker::{Chunker, EncodedChunk, MAX_CHUNK_BYTES};
use super::listing_plan::plan_listing_chunks;

/// Chunks that are added to the ledger's plan in one write.
#[derive(Default)]
pub struct PlanBatch {
    pub chunks: Vec<NewChunk>,
    /// The last key that `chunks` cover.
    pub through: Option<Key>,
    pub is_last: bool,
    /// The error that ends the step once the planned chunks are complete.
    pub error: Option<Error>,
}

impl PlanBatch {
    /// Returns the batch of `encoded_chunks`, which follow the key `after`, and advances `after` past them.
    pub fn from_chunks(encoded_chunks: Vec<EncodedChunk>, after: &mut Option<Key>) -> Self {
        let build_chunk = |EncodedChunk { payload, last_key: through }| NewChunk {
            bounds: Bounds::range(after.replace(through), after.clone()),
            item_count: payload.item_count().into(),
            payload: Some(payload),
        };
        let chunks = encoded_chunks.into_iter().map(build_chunk).collect();
        Self { chunks, through: after.clone(), ..Self::default() }
    }
}

pub struct NewChunk {
    pub bounds: Bounds,
    /// The item count: exact if `payload` is set, otherwise an estimate.
    pub item_count: u64,
    pub payload: Option<Payload>,
}

/// Prefetches plan batches for the publisher on a separate task.
pub struct Planner {
    receiver: mpsc::Receiver<Result<PlanBatch>>,
    _task: AbortOnDropHandle<()>,
}

/// The capacity of the batch channel, which lets the source read ahead while a batch is written to the ledger.
const MAX_PREFETCHED_BATCHES: usize = 3;

impl Planner {
    /// Starts planning the items whose keys are greater than `after`. A listing stops fetching at `item_limit` items.
    pub fn start(
        chunk_step: &PreparedChunkStep,
        after: Option<Key>,
        item_limit: Option<u64>,
    ) -> Self {
        let (source, chunk_size, read_mode) =
            (chunk_step.source.clone(), chunk_step.chunk_size(), chunk_step.definition.read_mode);
        let hashes_cell = (after.is_none() && super::repetition::needs_input_hashes(chunk_step))
            .then(|| chunk_step.input_hashes.clone());
        let (sender, receiver) = mpsc::channel(MAX_PREFETCHED_BATCHES);
        let task = tokio::spawn(async move {
            let outcome = match read_mode {
                _ if let Some(listing) = source.as_listing() => {
                    plan_listing_chunks(listing, after, chunk_size, item_limit, &sender).await
                }
                ReadMode::Producer => {
                    plan_item_chunks(&source, after, chunk_size, hashes_cell, &sender).await
                }
                _ => {
                    RangePlanner { source, after, chunk_size: chunk_size.into() }
                        .plan_ranges(read_mode, &sender)
                        .await
                }
            };
            if let Err(error) = outcome {
                let _ = sender.send(Err(error)).await;
            }
        });
        Self { receiver, _task: AbortOnDropHandle::new(task) }
    }

    /// Returns all buffered batches merged into one. This method is cancel safe.
    pub async fn receive_batch(&mut self) -> Result<PlanBatch> {
        let mut batches = Vec::new();
        if self.receiver.recv_many(&mut batches, MAX_PREFETCHED_BATCHES).await == 0 {
            return Err(Error::fatal("the source panicked"));
        }
        batches.into_iter().try_fold(PlanBatch::default(), |mut merged_batch, batch| {
            let batch = batch?;
            merged_batch.chunks.extend(batch.chunks);
            Ok(PlanBatch { chunks: merged_batch.chunks, ..batch })
        })
    }
}

pub(super) type BatchSender = mpsc::Sender<Result<PlanBatch>>;

/// Plans chunks whose messages contain the items. Sets `hashes_cell` to their hashes after the last item is read.
async fn plan_item_chunks(
    source: &Arc<dyn Source>,
    mut after: Option<Key>,
    chunk_size: u32,
    hashes_cell: Option<Arc<OnceLock<InputHashes>>>,
    sender: &BatchSender,
) -> Result<()> {
    let mut stream = SourceStream::start(source, Bounds::range(after.clone(), None));
    let mut chunker = Chunker::new(chunk_size, MAX_CHUNK_BYTES);
    let mut hash_state = hashes_cell.map(|cell| (InputHasher::new(source.columns().len()), cell));
    loop {
        let items = stream.next().await?;
        if let (Some((hasher, _)), Some(items)) = (&mut hash_state, &items) {
            hasher.add_items(items);
        } else if let Some((hasher, cell)) = hash_state.take() {
            _ = cell.set(hasher.finish());
        }
        let (encoded_chunks, is_last) = match items.map(|items| chunker.add_items(items)) {
            Some(encoded_chunks) if encoded_chunks.is_empty() => continue,
            Some(encoded_chunks) => (encoded_chunks, false),
            None => (chunker.finish_chunk().into_iter().collect(), true),
        };
        let send_future = sender
            .send(Ok(PlanBatch { is_last, ..PlanBatch::from_chunks(encoded_chunks, &mut after) }));
        if stream.poll_during(send_future).await.is_err() || is_last {
            return Ok(());
        }
    }
}

/// Plans key ranges, and reads only the boundary keys.
struct RangePlanner {
    source: Arc<dyn Source>,
    after: Option<Key>,
    chunk_size: u64,
}

impl RangePlanner {
    async fn plan_ranges(mut self, read_mode: ReadMode, sender: &BatchSender) -> Result<()> {
        // With aggregate pushdown the items never leave the database, so their size is irrelevant.
        if read_mode != ReadMode::Pushdown {
            self.limit_chunk_size().await?;
        }
        loop {
            let batch = self.plan_next_batch().await?;
            let is_last = batch.is_last;
            if sender.send(Ok(batch)).await.is_err() || is_last {
                return Ok(());
            }
        }
    }

    async fn plan_next_batch(&mut self) -> Result<PlanBatch> {
        let source = self.source.require_partitioned()?;
        let partitions: Vec<_> = match source.partition() {
            Some(Partition::Modulo(modulo)) => (0..modulo.0)
                .map(|remainder| Some(ModuloPartition { modulo: modulo.0, remainder }))
                .collect(),
            _ => vec![None],
        };
        let boundary = source
            .get_next_boundary(self.after.as_ref(), self.chunk_size * partitions.len() as u64)
            .await?;
        let Some(Boundary { through, is_last }) = boundary else {
            return Ok(PlanBatch {
                through: self.after.clone(),
                is_last: true,
                ..PlanBatch::default()
            });
        };
        let after = self.after.replace(through);
        let build_chunk = |residue| NewChunk {
            bounds: Bounds::Range { after: after.clone(), through: self.after.clone(), residue },
            item_count: self.chunk_size,
            payload: None,
        };
        Ok(PlanBatch {
            chunks: partitions.into_iter().map(build_chunk).collect(),
            through: self.after.clone(),
            is_last,
            error: None,
        })
    }

    /// Reduces `chunk_size` so that a chunk fits in `MAX_CHUNK_BYTES`, given the mean size of the first items. A chunk
    /// that is still oversized is split later, at a higher cost.
    async fn limit_chunk_size(&mut self) -> Result<()> {
        const SAMPLE_ITEM_COUNT: u64 = 100;
        let Some(source) = self.source.as_partitioned() else { return Ok(()) };
        let Some(Boundary { through, .. }) =
            source.get_next_boundary(self.after.as_ref(), SAMPLE_ITEM_COUNT).await?
        else {
            return Ok(());
        };
        let mut stream =
            SourceStream::start(&self.source, Bounds::range(self.after.clone(), Some(through)));
        let (mut item_count, mut byte_count) = (0, 1);
        while let Some(batch) = stream.next().await? {
            (item_count, byte_count) = (
                item_count + batch.len(),
                byte_count + batch.iter().map(Item::size).sum::<usize>(),
            );
        }
        self.chunk_size =
            self.chunk_size.min((MAX_CHUNK_BYTES * item_count.max(1) / byte_count).max(1) as u64);
        Ok(())
    }
}
