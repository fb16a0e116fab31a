//! `--limit`: how many more items a command may process before it pauses its run.

use std::collections::{HashSet, VecDeque};

use chunkline_core::error::Error;
use chunkline_ledger::PlannedChunk;

/// Admission control for one step's chunks. An admitted chunk counts against `limit` and is published. A postponed
/// chunk is not published yet.
pub(super) struct ItemLimit {
    limit: u64,
    remaining_count: u64,
    admitted_chunks: HashSet<i64>,
    postponed_chunks: VecDeque<PlannedChunk>,
}

impl ItemLimit {
    pub fn new(limit: u64) -> Self {
        Self {
            limit,
            remaining_count: limit,
            admitted_chunks: HashSet::new(),
            postponed_chunks: VecDeque::new(),
        }
    }

    /// Returns those `incomplete_chunks` that were already admitted, and postpones the others.
    pub fn reload_chunks(&mut self, incomplete_chunks: Vec<PlannedChunk>) -> Vec<PlannedChunk> {
        let (admitted_chunks, postponed_chunks): (Vec<_>, Vec<_>) = incomplete_chunks
            .into_iter()
            .partition(|chunk| self.admitted_chunks.contains(&chunk.number));
        self.postponed_chunks = postponed_chunks.into();
        admitted_chunks
    }

    pub fn postpone_chunk(&mut self, chunk: PlannedChunk) {
        self.postponed_chunks.push_back(chunk);
    }

    /// Returns the next chunk to admit, and how many of its items may be processed.
    pub fn take_next_chunk(&mut self) -> Option<(PlannedChunk, u64)> {
        self.postponed_chunks
            .pop_front_if(|_| self.remaining_count > 0)
            .map(|chunk| (chunk, self.remaining_count))
    }

    pub fn admit_chunk(&mut self, chunk_number: i64, item_count: u64) {
        self.admitted_chunks.insert(chunk_number);
        self.remaining_count = self.remaining_count.saturating_sub(item_count);
    }

    pub fn get_remaining_count(&self) -> u64 {
        self.remaining_count
    }

    pub fn is_reached(&self) -> bool {
        self.remaining_count == 0
    }

    pub fn to_pause_error(&self) -> Error {
        Error::exhausted(format!(
            "it has stopped at --limit {}; leave that option out to process the rest",
            self.limit
        ))
    }
}
