//! Plans the chunks of a listing: first from the stored pages that no chunk covers, and then from new pages.

use std::time::Duration;

use chunkline_connector::source::Listing;
use chunkline_core::bounds::Bounds;
use chunkline_core::error::{Class, Error, Result};
use chunkline_core::item::{Item, Key};
use futures::FutureExt;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::chunker::{Chunker, MAX_CHUNK_BYTES};
use super::plan::{BatchSender, PlanBatch};

/// The maximum delay before a partial chunk is sent. Pages from a slow API are thus written as they arrive, while pages
/// from a fast API are batched into one transaction.
const MAX_LINGER: Duration = Duration::from_millis(250);

/// The capacity of the page channel, which lets fetching continue while the pages of a chunk are flushed.
const MAX_BUFFERED_PAGES: usize = 4;

/// Plans the items after the key `after`. With `item_limit`, no page is fetched once that many items are planned.
pub(super) async fn plan_listing_chunks(
    listing: &Listing,
    mut after: Option<Key>,
    chunk_size: u32,
    item_limit: Option<u64>,
    sender: &BatchSender,
) -> Result<()> {
    let (page_sender, pages) = mpsc::channel(MAX_BUFFERED_PAGES);
    let unplanned_bounds = Bounds::range(after.clone(), None);
    let read_pages = async move {
        let stored_count = listing.read_stored_items(&unplanned_bounds, &page_sender).await?;
        let item_limit = item_limit.map(|limit| limit.saturating_sub(stored_count));
        listing.fetch_pages(item_limit, Some(&page_sender)).await
    };
    let (outcome, ()) = tokio::try_join!(
        read_pages.map(Ok),
        send_chunks(listing, pages, &mut after, chunk_size, sender)
    )?;
    let (is_last, error) = match outcome {
        Ok(is_closed) => (is_closed, None),
        Err(error) if matches!(error.class(), Class::Fatal | Class::Exhausted) => {
            (false, Some(error))
        }
        Err(error) => return Err(error),
    };
    _ = sender.send(Ok(PlanBatch { chunks: Vec::new(), through: after, is_last, error })).await;
    // Keep `sender` alive: if the channel closes before a batch with `is_last`, the publisher reports a source panic.
    sender.closed().await;
    Ok(())
}

async fn send_chunks(
    listing: &Listing,
    mut pages: mpsc::Receiver<Vec<Item>>,
    after: &mut Option<Key>,
    chunk_size: u32,
    sender: &BatchSender,
) -> Result<()> {
    let (mut chunker, mut deadline) = (Chunker::new(chunk_size, MAX_CHUNK_BYTES), None);
    loop {
        let page = match deadline {
            Some(deadline) => timeout_at(deadline, pages.recv()).await,
            None => Ok(pages.recv().await),
        };
        let is_last = matches!(page, Ok(None));
        let chunks = match page {
            Ok(Some(items)) => {
                let chunks = chunker.add_items(items);
                deadline =
                    deadline.filter(|_| chunks.is_empty()).or(Some(Instant::now() + MAX_LINGER));
                chunks
            }
            _ => {
                deadline = None;
                chunker.finish_chunk().into_iter().collect()
            }
        };
        if !chunks.is_empty() {
            let batch = PlanBatch::from_chunks(chunks, after);
            listing.flush_pages(after.as_ref()).await?;
            sender.send(Ok(batch)).await.map_err(|_| Error::stopped())?;
        }
        if is_last {
            return Ok(());
        }
    }
}
