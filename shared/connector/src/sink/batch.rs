//! The input and the result of one write to a sink.

use std::collections::BTreeMap;

use chunkline_core::error::Error;
use chunkline_core::item::{Key, Row};
use chunkline_core::message::DeferralState;
use itertools::Itertools;

/// The rows of all chunks that are committed in one transaction. The rows are borrowed, not copied.
pub struct SinkBatch<'a> {
    pub chunks: Vec<SinkChunk<'a>>,
}

impl<'a> SinkBatch<'a> {
    /// Returns the items that have rows, and computes their row IDs. The items of each chunk are in source order.
    pub fn list_items(&self) -> Vec<SinkItem<'a>> {
        let mut items = Vec::new();
        for (chunk_index, chunk) in self.chunks.iter().enumerate() {
            let (row_ids, mut start) = (chunk.row_ids.compute_sink_row_ids(), 0);
            for (item, row_count) in chunk.count_rows_by_item() {
                let range = start..start + row_count;
                start = range.end;
                items.push(SinkItem {
                    index: ItemIndex { chunk: chunk_index, item },
                    key: chunk.get_key(item),
                    rows: &chunk.rows[range.clone()],
                    row_ids: row_ids[range].to_vec(),
                });
            }
        }
        items
    }
}

/// One source item and its output rows, which are written or rejected together.
pub struct SinkItem<'a> {
    pub index: ItemIndex,
    /// The item's key in the source.
    pub key: &'a Key,
    pub rows: &'a [Row],
    /// An ID for each of `rows`. It is stable across deliveries, retries and resumes of the item, and unique across
    /// rows, items, steps and runs.
    pub row_ids: Vec<u128>,
}

/// One chunk of a [`SinkBatch`], for a sink that writes in bulk or tracks source order.
pub struct SinkChunk<'a> {
    pub number: i64,
    /// Whether the chunk retries items that failed in an earlier chunk.
    pub is_retry: bool,
    pub deferral: DeferralState,
    /// The source key and the digest of each item, including those without rows.
    pub items: &'a [(Key, u64)],
    pub rows: &'a [Row],
    /// For each of `rows`, its item's index in `items`. The indexes never decrease.
    pub item_indexes: &'a [usize],
    /// The indexes of the items that were deferred or failed before the write.
    pub unwritten_items: Vec<usize>,
    pub row_ids: &'a dyn RowIds,
}

impl<'a> SinkChunk<'a> {
    #[inline]
    pub fn get_key(&self, item_index: usize) -> &'a Key {
        &self.items[item_index].0
    }

    /// Returns the index and the row count of each item that has rows.
    #[inline]
    pub fn count_rows_by_item(&self) -> impl Iterator<Item = (usize, usize)> {
        self.item_indexes.iter().dedup_with_count().map(|(row_count, item)| (*item, row_count))
    }
}

/// Computes the row IDs of a chunk lazily, because a transactional sink does not need them.
pub trait RowIds: Sync {
    /// Returns an ID for each of [`SinkChunk::rows`].
    fn compute_sink_row_ids(&self) -> Vec<u128>;
}

/// Identifies an item of a [`SinkBatch`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ItemIndex {
    /// An index into [`SinkBatch::chunks`].
    pub chunk: usize,
    /// An index into [`SinkChunk::items`].
    pub item: usize,
}

/// Why a sink did not write an item.
#[derive(Debug, Clone, PartialEq)]
pub enum ItemOutcome {
    /// The item fails with this error, and counts toward `skip_limit`.
    Failed(Error),
    /// A later chunk reads and processes the item again. Valid only if the chunk's `deferral.is_allowed` is true.
    Deferred,
    /// The destination dropped the item without an error, as a trigger can. It counts as filtered.
    Discarded,
}

/// The result of a write. An item that is not in the map was written.
pub type UnwrittenItems = BTreeMap<ItemIndex, ItemOutcome>;
