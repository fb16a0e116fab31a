//! The trait for sources that support aggregate pushdown.

use async_trait::async_trait;
use chunkline_core::bounds::Bounds;
use chunkline_core::error::Result;
use chunkline_core::item::{Aggregation, Group};

/// A source whose database can compute partial aggregates. It is used only if the source is also
/// [`super::Partitioned`].
#[async_trait]
pub trait AggregatePushdown: Send + Sync {
    /// Returns the reason why `aggregation` cannot be pushed down to the database, or `None` if it can.
    fn check_pushdown(&self, aggregation: &Aggregation) -> Option<String>;

    /// Aggregates the items within `bounds` in the database. Returns `None` if a value would make the result differ
    /// from [`Aggregation::group`], or if there are too many groups; the caller then reads the items.
    async fn push_down_aggregate(
        &self,
        bounds: &Bounds,
        aggregation: &Aggregation,
    ) -> Result<Option<PushdownResult>>;
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct PushdownResult {
    pub groups: Vec<Group>,
}
