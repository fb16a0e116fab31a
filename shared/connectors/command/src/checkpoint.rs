//! A subprocess's responses for a chunk, saved so that its work is not repeated after a crash.

use std::collections::HashMap;
use std::time::Duration;

use chunkline_api_client::{Calls, RecordOwner, RecordUse, compress, decompress};
use chunkline_core::error::Result;
use chunkline_core::hash::compute_stable_hash;
use chunkline_core::secret::RedactedBytes;
use parking_lot::Mutex;
use tokio::time::sleep;

/// Bounds the work that is repeated after a crash. A chunk that finishes within this interval gets no periodic save.
const SAVE_INTERVAL: Duration = Duration::from_secs(1);

/// A chunk's checkpoint is a sequence of records, each with the responses since the previous record.
pub struct Checkpoint<'a> {
    calls: &'a Calls,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    record_count: usize,
    /// The request hash and the response line of each response that was added since `load`.
    lines: Vec<(u128, Vec<u8>)>,
    /// How many of `lines` are saved.
    saved_line_count: usize,
}

impl<'a> Checkpoint<'a> {
    /// Loads the chunk's checkpoint, and returns it with the saved response lines, keyed by request hash.
    pub async fn load(calls: &'a Calls) -> Result<(Self, HashMap<u128, Vec<u8>>)> {
        let (checkpoint, mut lines) = (Self { calls, state: Mutex::default() }, HashMap::new());
        loop {
            let key = checkpoint.compute_next_key();
            let Some(content) = calls.load_records(vec![key]).await?.pop().flatten() else {
                return Ok((checkpoint, lines));
            };
            let saved_lines: Vec<(u128, RedactedBytes)> = decompress(&content).unwrap_or_default();
            lines.extend(
                saved_lines.into_iter().filter_map(|(hash, line)| Some((hash, line.restore()?))),
            );
            checkpoint.state.lock().record_count += 1;
            checkpoint.delete_at_commit(key);
        }
    }

    pub fn add_line(&self, request_hash: u128, line: &[u8]) {
        self.state.lock().lines.push((request_hash, line.to_vec()));
    }

    /// Returns the lines in the order in which they were added.
    pub fn into_lines(self) -> Vec<(u128, Vec<u8>)> {
        self.state.into_inner().lines
    }

    pub async fn save_periodically(&self) -> Result<!> {
        loop {
            sleep(SAVE_INTERVAL).await;
            self.save_new_lines().await?;
        }
    }

    /// Saves the unsaved lines as the next record. If the future is dropped, the next call saves those lines again.
    pub async fn save_new_lines(&self) -> Result<()> {
        let lines: Vec<_> = {
            let state = self.state.lock();
            let unsaved_lines = state.lines[state.saved_line_count..].iter();
            unsaved_lines.map(|(hash, line)| (*hash, RedactedBytes::new(line))).collect()
        };
        if lines.is_empty() {
            return Ok(());
        }
        let key = self.compute_next_key();
        self.delete_at_commit(key);
        self.calls.save_records(vec![(key, compress(&lines))]).await?;
        let mut state = self.state.lock();
        state.saved_line_count += lines.len();
        state.record_count += 1;
        Ok(())
    }

    fn compute_next_key(&self) -> u128 {
        let chunk = self.calls.get_chunk_id();
        compute_stable_hash(&(
            chunk.run,
            chunk.step,
            chunk.chunk,
            self.calls.items.get_processor().index,
            self.state.lock().record_count,
        ))
    }

    pub fn delete_at_commit(&self, key: u128) {
        self.calls.items.add_record_use(RecordUse {
            key,
            owner: RecordOwner::Chunk,
            is_write: false,
        });
    }
}
