//! The interface for custom transports. Their calls use the same permits, retries and saved responses as those of the
//! built-in HTTP client.

use chunkline_core::error::Result;
use futures::future::BoxFuture;

use crate::Reply;

/// One attempt at a call. It starts when it is first polled. If its permit expires, it is dropped without being polled.
pub type PendingReply = BoxFuture<'static, Reply>;

/// Sends the request of one call.
pub trait Transport: Sync {
    /// Waits until an attempt can start without delay. It is awaited before the permit is acquired, since a call that
    /// started after its slot could exceed the API's rate.
    fn prepare_attempt(&self) -> BoxFuture<'_, Result<PendingReply>>;
}
