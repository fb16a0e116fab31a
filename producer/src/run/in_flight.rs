//! The chunks that are planned but not complete. Limiting them bounds the memory of the producer and the broker.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use chunkline_ledger::{ItemCounts, PlannedChunk};

const MAX_CHUNKS: usize = 2000;

/// The limit on in-flight bytes per consumer: enough for its prefetched chunks, plus the next chunk.
const BYTES_PER_CONSUMER: usize = 16 << 20;

/// An incomplete chunk is republished after it has been neither queued nor leased for this timeout. The timeout doubles
/// with each publish. The initial timeout can be short, since a duplicate message is cheap.
const INITIAL_REPUBLISH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPUBLISH_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct InFlightChunks {
    chunks: BTreeMap<i64, InFlightChunk>,
    /// The numbers of the chunks to publish or republish now.
    chunks_to_publish: BTreeSet<i64>,
    byte_count: usize,
    pub consumer_count: u32,
    /// The summed counts of the step's completed chunks, excluding those that are still in `chunks`.
    pub counts: ItemCounts,
    /// The number of items whose API calls have finished, summed over all in-flight chunks.
    pub uncommitted_count: u64,
}

struct InFlightChunk {
    planned: PlannedChunk,
    byte_count: usize,
    /// When the chunk was last known to be queued or leased.
    seen_at: Instant,
    republish_timeout: Duration,
    /// Whether a consumer has reported that the chunk exceeds the size limit.
    is_oversized: bool,
    /// The number of this chunk's items whose API calls have finished.
    finished_count: u64,
}

impl InFlightChunks {
    /// Adds a chunk that may already be queued. It is republished as soon as the queue is observed to be empty.
    pub fn add_chunk(&mut self, planned: PlannedChunk) {
        let chunk = InFlightChunk {
            planned,
            byte_count: 0,
            seen_at: Instant::now(),
            republish_timeout: Duration::ZERO,
            is_oversized: false,
            finished_count: 0,
        };
        self.chunks.insert(chunk.planned.number, chunk);
    }

    pub fn add_chunk_to_publish(&mut self, planned: PlannedChunk) {
        self.chunks_to_publish.insert(planned.number);
        self.add_chunk(planned);
    }

    /// Returns the next chunk to publish, and whether it must be split first.
    pub fn take_next_to_publish(&mut self) -> Option<(PlannedChunk, bool)> {
        let chunk = self.chunks.get_mut(&self.chunks_to_publish.pop_first()?)?;
        Some((chunk.planned.clone(), std::mem::take(&mut chunk.is_oversized)))
    }

    pub fn mark_oversized(&mut self, chunk_number: i64) {
        if let Some(chunk) = self.chunks.get_mut(&chunk_number) {
            chunk.is_oversized = true;
            self.chunks_to_publish.insert(chunk_number);
        }
    }

    pub fn mark_published(&mut self, chunk_number: i64, byte_count: usize) {
        self.chunks_to_publish.remove(&chunk_number);
        if let Some(chunk) = self.chunks.get_mut(&chunk_number) {
            self.byte_count = self.byte_count - chunk.byte_count + byte_count;
            chunk.byte_count = byte_count;
            chunk.seen_at = Instant::now();
            chunk.republish_timeout = (chunk.republish_timeout * 2)
                .clamp(INITIAL_REPUBLISH_TIMEOUT, MAX_REPUBLISH_TIMEOUT);
        }
    }

    pub fn mark_completed(&mut self, chunk_number: i64, counts: ItemCounts) {
        self.chunks_to_publish.remove(&chunk_number);
        if let Some(chunk) = self.chunks.remove(&chunk_number) {
            self.byte_count -= chunk.byte_count;
            self.counts += counts;
            self.uncommitted_count -= chunk.finished_count;
        }
    }

    /// Schedules for republishing each chunk that has been neither queued nor leased for its `republish_timeout`.
    pub fn schedule_lost_chunks(&mut self, is_queued_or_leased: impl Fn(i64) -> bool) {
        for (chunk_number, chunk) in &mut self.chunks {
            if is_queued_or_leased(*chunk_number) {
                chunk.seen_at = Instant::now();
            } else if chunk.seen_at.elapsed() >= chunk.republish_timeout {
                self.chunks_to_publish.insert(*chunk_number);
            }
        }
    }

    /// `finished_counts` holds pairs of (chunk number, count of items whose API calls have finished).
    pub fn update_progress(&mut self, finished_counts: Vec<(i64, i64)>) {
        for (chunk_number, count) in finished_counts {
            // Skip retry chunks: their items were already counted as failed.
            if let Some(chunk) = self
                .chunks
                .get_mut(&chunk_number)
                .filter(|chunk| chunk.planned.retry_of_chunk.is_none())
            {
                let increase = count.cast_unsigned().saturating_sub(chunk.finished_count);
                chunk.finished_count += increase;
                self.uncommitted_count += increase;
            }
        }
    }

    pub fn list_chunk_numbers(&self) -> Vec<i64> {
        self.chunks.keys().copied().collect()
    }

    pub fn has_capacity(&self) -> bool {
        self.chunks.len() < MAX_CHUNKS
            && self.byte_count < BYTES_PER_CONSUMER * self.consumer_count.max(1) as usize
    }

    pub fn len(&self) -> usize {
        self.chunks.len()
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }
}
