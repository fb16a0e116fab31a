//! The capability of a sink that acts once when its step ends.

use async_trait::async_trait;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::Key;
use chunkline_ledger::{ChunkStepDefinition, Commit, StagedPart, UnpublishedItem};

use crate::source::Source;

/// A sink whose `write` stores parts with [`Commit::stage_part`], and which publishes them when every chunk is
/// complete. The `row_count` of a chunk's parts must add up to at least its written rows. The engine deletes the parts
/// when they are published, and when the step is reset or the run is cancelled or pruned.
#[async_trait]
pub trait Publisher: Send + Sync {
    /// Whether `write` leaves the destination unchanged, and `publish` overwrites it. The engine then repeats the whole
    /// step if its input changes, or to retry failed items after a publication. It keeps the saved API responses, so
    /// that the repeated step can reuse them.
    fn is_staged(&self) -> bool;

    /// Whether `publish` needs all keys of a source that is incremental by version. The engine then stages them under
    /// [`super::SOURCE_KEYS_CHUNK`].
    fn needs_source_keys(&self) -> bool {
        false
    }

    /// Fails if a publication of items from `source` could not be exact. The producer calls it before the run.
    fn validate_source(&self, source: &dyn Source) -> Result<()>;

    /// Publishes `context.parts`. The producer calls it, without [`super::Sink::open`], inside `commit`, the fenced
    /// transaction that completes the step. An effect outside that transaction must be atomic and idempotent, because
    /// this is called again if the transaction does not commit. After an `Err`, the parts are kept for another attempt.
    async fn publish(
        &self,
        commit: &mut Commit<'_>,
        context: &PublishContext<'_>,
    ) -> Result<Publication>;
}

/// The state of a step whose chunks are all complete.
pub struct PublishContext<'a> {
    pub definition: &'a ChunkStepDefinition,
    /// Ordered by chunk and number.
    pub parts: &'a [StagedPart],
    /// The source keys of the items whose latest attempt failed.
    pub failed_keys: &'a [Key],
    /// How many more items `skip_limit` allows to fail. If more items fail, `publish` must leave the destination
    /// unchanged.
    pub max_failures: u64,
}

#[derive(Default)]
pub struct Publication {
    /// The items that the destination rejected or discarded. Allowed only if [`Publisher::is_staged`].
    pub unpublished_items: Vec<UnpublishedItem>,
    /// Set if the sink has changed nothing, and the run must fail once `unpublished_items` are recorded.
    pub error: Option<Error>,
    /// Messages for the user, which are reported after the commit.
    pub summary: Option<String>,
    pub warning: Option<String>,
}

impl Publication {
    pub fn count_failures(&self) -> u64 {
        self.unpublished_items.iter().filter(|item| item.cause.is_some()).count() as u64
    }
}
