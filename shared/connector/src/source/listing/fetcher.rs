//! Fetches a listing's remaining pages, and stores each before the request for the next one is sent.

use chrono::Utc;
use chunkline_api_client::Calls;
use chunkline_core::crash::crash_point;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::Item;
use chunkline_job::Api;
use chunkline_ledger::CursorState;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::fetch_queue::FetchQueue;
use super::progress::{AcceptedPage, ListingProgress};
use super::store::PageStore;
use super::{Listing, PageResponse};

impl Listing {
    /// Fetches and stores the remaining pages, stopping once at least `item_limit` new items are stored. Sends the new
    /// items to `sender`. Returns whether the listing is complete.
    pub async fn fetch_pages(
        &self,
        item_limit: Option<u64>,
        sender: Option<&mpsc::Sender<Vec<Item>>>,
    ) -> Result<bool> {
        let store = self.get_store()?;
        // `calls` keeps the local limiter alive between the pages.
        let calls = Calls::for_page(&store.client, &store.execution, CancellationToken::new());
        let outcome = self.run_fetch_loop(store, item_limit, sender).await;
        if let Some(api) = self.source.api() {
            calls.flush_usage(api).await?;
            store.client.close().await;
        }
        outcome.map_err(Error::escalate_to_fatal)
    }

    async fn run_fetch_loop(
        &self,
        store: &PageStore,
        item_limit: Option<u64>,
        sender: Option<&mpsc::Sender<Vec<Item>>>,
    ) -> Result<bool> {
        let PageStore { ledger, execution, .. } = store;
        let cursor = match ledger.get_step(execution).await?.cursor_state {
            Some(CursorState::Listing(cursor)) => Some(cursor),
            _ => None,
        };
        let mut progress = ListingProgress::load(store).await?;
        let max_item_count = item_limit
            .map_or(i64::MAX, |limit| progress.state.item_count.saturating_add_unsigned(limit));
        let should_fetch_next_page = |progress: &ListingProgress| {
            !progress.state.is_closed && progress.state.item_count < max_item_count
        };
        let since = cursor.as_ref().and_then(|cursor| cursor.since.as_ref());
        let mut queue = FetchQueue::new(&*self.source, store, since, item_limit.is_some());
        let started_at = Utc::now();

        while should_fetch_next_page(&progress) {
            queue.schedule_fetches(progress.state.cursor.clone(), Vec::new());
            queue.allow_sending();
            let mut page = match queue.receive_response().await? {
                PageResponse::Page(page) => page,
                PageResponse::CursorExpired(reason) => {
                    progress.restart_after_expiry(self, &reason)?;
                    continue;
                }
            };
            crash_point("after-page-fetch");
            progress.state.versions.started_at.get_or_insert_with(|| {
                let server_start_time =
                    page.server_time.map(|time| time - (Utc::now() - started_at));
                server_start_time.map_or(started_at, |time| time.min(started_at))
            });
            let predicted_cursors = std::mem::take(&mut page.predicted_cursors);
            let AcceptedPage { stored_page: stored, new_records, error } =
                progress.accept_page(self, page)?;
            let next_cursor = (cursor.as_ref().filter(|_| progress.state.is_closed))
                .map(|cursor| self.advance_cursor(cursor, &progress.state.versions));

            // Pipelining: the permit for the next page is acquired while this page is being stored, and this page's
            // items are built while the next page is being fetched.
            if should_fetch_next_page(&progress) && error.is_none() {
                queue.schedule_fetches(progress.state.cursor.clone(), predicted_cursors);
            }
            let is_durable =
                progress.state.is_closed || self.source.api().is_some_and(Api::needs_durable_usage);
            queue
                .poll_during(ledger.store_page(execution, stored, next_cursor, is_durable))
                .await?;
            queue.allow_sending();
            if let Some(sender) = sender {
                let send_items = async {
                    tokio::task::yield_now().await;
                    let items = new_records.into_iter().map(|record| self.build_item(record));
                    sender.send(items.collect()).await
                };
                queue.poll_during(send_items).await.map_err(|_| Error::stopped())?;
            }
            if let Some(error) = error {
                return Err(error);
            }
        }
        Ok(progress.state.is_closed)
    }
}
