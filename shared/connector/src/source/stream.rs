//! A stream of item batches from a source.

use std::pin::pin;
use std::sync::Arc;

use chunkline_core::bounds::Bounds;
use chunkline_core::error::Result;
use chunkline_core::item::Item;
use futures::FutureExt;
use futures::future::{BoxFuture, Fuse, FusedFuture};
use tokio::sync::mpsc;

use super::Source;

/// The read-ahead buffer size: large enough to keep a source's reader thread busy, and small enough to fit in the CPU
/// cache.
const READ_AHEAD_BATCHES: usize = 2;

/// Polls the source on the caller's task, because items allocated on another thread are much slower to read and free.
pub struct SourceStream {
    batches: mpsc::Receiver<Vec<Item>>,
    pending_read: PendingRead,
}

struct PendingRead {
    future: Fuse<BoxFuture<'static, Result<()>>>,
    outcome: Result<()>,
}

impl SourceStream {
    pub fn start(source: &Arc<dyn Source>, bounds: Bounds) -> Self {
        let (sender, batches) = mpsc::channel(READ_AHEAD_BATCHES);
        let source = source.clone();
        let read_future = async move { source.read(&bounds, sender).await }.boxed().fuse();
        Self { batches, pending_read: PendingRead { future: read_future, outcome: Ok(()) } }
    }

    /// Returns the next batch, or `None` once all items are read, and on every later call. Cancel-safe.
    pub async fn next(&mut self) -> Result<Option<Vec<Item>>> {
        if let Some(items) = self.pending_read.poll_during(self.batches.recv()).await {
            return Ok(Some(items));
        }
        if !self.pending_read.future.is_terminated() {
            self.pending_read.outcome = (&mut self.pending_read.future).await;
        }
        self.pending_read.outcome.clone().map(|()| None)
    }

    /// Collects all the remaining items in memory.
    pub async fn collect_items(mut self) -> Result<Vec<Item>> {
        let mut items = Vec::new();
        while let Some(mut batch) = self.next().await? {
            items.append(&mut batch);
        }
        Ok(items)
    }

    /// Awaits `future` while polling the source, so that the source can release resources that it should hold only
    /// briefly.
    pub async fn poll_during<T>(&mut self, future: impl Future<Output = T>) -> T {
        self.pending_read.poll_during(future).await
    }
}

impl PendingRead {
    async fn poll_during<T>(&mut self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        tokio::select! {
            biased;
            result = &mut future => return result,
            result = &mut self.future => self.outcome = result,
        }
        future.await
    }
}
