//! The capability of a sink that writes to a server outside the commit transaction.

use async_trait::async_trait;
use chunkline_core::error::Result;
use chunkline_core::secret::Secrets;

/// Lets the producer validate and create the destination, and detect that it was replaced.
#[async_trait]
pub trait ExternalSink: Send + Sync {
    /// Connects with the producer's `secrets`, validates the destination, and returns whether it exists. It writes
    /// nothing, and is called before the other asynchronous methods.
    async fn connect_and_validate(&self, secrets: &Secrets) -> Result<bool>;

    async fn create_if_missing(&self) -> Result<()>;

    /// Returns a value that changes when the destination is dropped or replaced, or `None` if it does not exist.
    async fn get_storage_id(&self) -> Result<Option<String>>;

    /// Whether writing an item again in a later run adds no row.
    fn overwrites_by_key(&self) -> bool;
}
