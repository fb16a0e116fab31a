//! The trait for sources that consumers read directly, one key range per chunk.

use async_trait::async_trait;
use chunkline_core::error::Result;
use chunkline_core::item::Key;
use chunkline_job::Count;
use schemars::JsonSchema;
use serde::Deserialize;

/// A source that can be divided into key ranges without reading its items. The producer plans the ranges, and each
/// consumer opens the source and reads the ranges of its chunks.
#[async_trait]
pub trait Partitioned: Send + Sync {
    /// Returns the end of the range that starts after `after` and has about `item_count` items, or all remaining items
    /// if there are fewer. Returns `None` if none remain. The end must be greater than `after`. Planning a whole source
    /// this way should take at most one scan of its keys.
    async fn get_next_boundary(
        &self,
        after: Option<&Key>,
        item_count: u64,
    ) -> Result<Option<Boundary>>;

    /// Returns how the items are divided among chunks. With `None`, the producer reads the items, unless pushdown or
    /// clean-up needs key ranges.
    fn partition(&self) -> Option<Partition> {
        Some(Partition::Range)
    }
}

/// The inclusive end of a key range.
#[derive(Debug, Clone, PartialEq)]
pub struct Boundary {
    pub through: Key,
    /// Whether fewer items remained than were requested.
    pub is_last: bool,
}

/// The maximum `modulo`. Each range is planned as `modulo` chunks at once, and that count should not exceed the limit
/// on chunks in flight.
const MAX_MODULO: u32 = 1024;

/// Messages carry bounds, and each consumer reads its own items.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(transform = chunkline_core::params::or_parameter)]
pub enum Partition {
    Range,
    /// The key is one integer, and each range is partitioned by the key's remainder.
    Modulo(
        #[schemars(with = "Count")]
        #[serde(deserialize_with = "Count::up_to::<MAX_MODULO, _>")]
        Count,
    ),
}
