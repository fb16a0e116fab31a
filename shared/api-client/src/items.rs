//! Tracks the saved records, failures and progress of each item of one chunk.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use chunkline_ledger::ChunkProgress;
use parking_lot::Mutex;

use crate::{CommandOutput, PendingOutput, ProgressMonitor};

/// A reference to a saved record. Its `owner` determines how long the record is retained.
#[derive(Debug, Clone, Copy)]
pub struct RecordUse {
    pub key: u128,
    pub owner: RecordOwner,
    /// Whether the record belongs to a request that is not idempotent.
    pub is_write: bool,
}

#[derive(Debug, Clone, Copy)]
pub enum RecordOwner {
    /// The item at this index of the chunk. The record is kept as long as any response of the item may be reused.
    Item(usize),
    /// A call for the item at index `item`, made by the processor whose [`CallingProcessor::index`] is `processor`.
    Call { item: usize, processor: usize },
    /// A retry of the item at this index. Unlike with `Item`, the record is deleted once the item is written, even if
    /// later runs read the item again.
    Retry(usize),
    /// The chunk as a whole. The record is deleted when the chunk commits.
    Chunk,
    /// An item outside this chunk that has not been written yet.
    OtherChunk,
}

/// One of a step's `count` processors that make external calls.
#[derive(Clone, Copy, Default)]
pub struct CallingProcessor {
    pub index: usize,
    pub count: usize,
    pub is_idempotent: bool,
}

#[derive(Default)]
pub struct ItemTracker {
    state: Mutex<State>,
    /// The monitor and the chunk's number.
    monitor: Option<(Arc<ProgressMonitor>, i64)>,
}

#[derive(Default)]
struct State {
    processor: CallingProcessor,
    /// The item index for each row id of the current processor.
    item_indexes: HashMap<u128, usize>,
    records: Vec<RecordUse>,
    outputs: Vec<PendingOutput>,
    failed_items: BTreeSet<usize>,
    untried_items: BTreeSet<usize>,
    cache_hits: HashMap<String, i64>,
    /// The fractional number of finished items in the chunk. Each row of the current processor adds `row_weight`.
    finished_item_count: f64,
    row_weight: f64,
}

impl ItemTracker {
    pub fn with_monitor(monitor: Arc<ProgressMonitor>, chunk_number: i64) -> Self {
        monitor.update_chunk(chunk_number, Some(ChunkProgress::default()));
        Self { state: Mutex::default(), monitor: Some((monitor, chunk_number)) }
    }

    /// `item_indexes` maps each row's id to the index of its item. Each processor that makes external calls accounts
    /// for an equal part of the progress of the chunk's `item_count` items.
    pub fn begin_processor(
        &self,
        processor: CallingProcessor,
        item_count: usize,
        item_indexes: HashMap<u128, usize>,
    ) {
        let (mut state, items_per_processor) =
            (self.state.lock(), item_count as f64 / processor.count as f64);
        (state.finished_item_count, state.row_weight) = (
            items_per_processor * processor.index as f64,
            items_per_processor / item_indexes.len().max(1) as f64,
        );
        (state.processor, state.item_indexes) = (processor, item_indexes);
    }

    pub fn get_processor(&self) -> CallingProcessor {
        self.state.lock().processor
    }

    /// Counts the row as processed by the current processor.
    pub fn finish_row(&self, row_id: u128, has_failed: bool) {
        let mut state = self.state.lock();
        let item_index = state.item_indexes.get(&row_id).copied();
        if let Some(item_index) =
            item_index.filter(|item_index| !state.untried_items.contains(item_index))
        {
            state.failed_items.extend(has_failed.then_some(item_index));
            state.finished_item_count += state.row_weight;
        }
        if let Some((monitor, chunk_number)) = &self.monitor {
            let progress = ChunkProgress {
                finished_count: state.finished_item_count.round() as u64,
                failed_count: state.failed_items.len() as u64,
            };
            monitor.update_chunk(*chunk_number, Some(progress));
        }
    }

    pub fn mark_untried(&self, row_ids: &[u128]) {
        let State { item_indexes, untried_items: untried, failed_items: failed, .. } =
            &mut *self.state.lock();
        untried.extend(
            row_ids
                .iter()
                .filter_map(|id| item_indexes.get(id))
                .filter(|item| !failed.contains(item)),
        );
    }

    /// Keeps the record under `key` until the items of all of `row_ids` are written.
    pub fn add_record(&self, key: u128, row_ids: &[u128], is_write: bool) {
        let State { item_indexes, records, processor, .. } = &mut *self.state.lock();
        let get_owner = |id| match item_indexes.get(id) {
            Some(&item) => RecordOwner::Call { item, processor: processor.index },
            None => RecordOwner::Chunk,
        };
        records.extend(row_ids.iter().map(|id| RecordUse { key, owner: get_owner(id), is_write }));
    }

    pub fn add_record_use(&self, record: RecordUse) {
        self.state.lock().records.push(record);
    }

    /// Adds `new_outputs`, which are pairs of a row id and that row's output.
    pub fn add_outputs(&self, new_outputs: impl Iterator<Item = (u128, CommandOutput)>) {
        let State { item_indexes, outputs, processor, .. } = &mut *self.state.lock();
        outputs.extend(new_outputs.filter_map(|(row_id, output)| {
            Some(PendingOutput {
                item_index: *item_indexes.get(&row_id)?,
                processor_index: processor.index,
                output,
            })
        }));
    }

    pub fn take_outputs(&self) -> Vec<PendingOutput> {
        std::mem::take(&mut self.state.lock().outputs)
    }

    pub fn record_cache_hit(&self, api_name: &str) {
        *self.state.lock().cache_hits.entry(api_name.to_owned()).or_default() += 1;
    }

    pub fn take_cache_hits(&self, api_name: &str) -> i64 {
        self.state.lock().cache_hits.remove(api_name).unwrap_or_default()
    }

    pub fn take_records(&self) -> Vec<RecordUse> {
        std::mem::take(&mut self.state.lock().records)
    }

    /// Returns the indexes of the items whose calls were cancelled because `skip_limit` was exceeded.
    pub fn take_untried_items(&self) -> BTreeSet<usize> {
        std::mem::take(&mut self.state.lock().untried_items)
    }
}

impl Drop for ItemTracker {
    fn drop(&mut self) {
        if let Some((monitor, chunk_number)) = &self.monitor {
            monitor.update_chunk(*chunk_number, None);
        }
    }
}
