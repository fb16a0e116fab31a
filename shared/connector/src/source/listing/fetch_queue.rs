//! The page requests in flight, in the order of their pages.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Context;

use chunkline_api_client::Calls;
use chunkline_core::error::Result;
use chunkline_core::item::Value;
use futures::FutureExt;
use futures::future::{BoxFuture, MaybeDone, maybe_done};
use tokio_util::sync::CancellationToken;

use super::store::PageStore;
use super::{ListingSource, PageRequest, PageResponse};

/// The maximum number of pages that are requested but not yet stored. It bounds the requests repeated after a crash.
pub const MAX_CONCURRENT_PAGES: usize = 8;

pub(super) struct FetchQueue<'a> {
    source: &'a dyn ListingSource,
    store: &'a PageStore,
    since: Option<&'a Value>,
    capacity: usize,
    fetches: VecDeque<Fetch<'a>>,
}

struct Fetch<'a> {
    cursor: Option<String>,
    /// A one-shot signal: the request is not sent until this token is cancelled.
    send_signal: CancellationToken,
    response: MaybeDone<BoxFuture<'a, Result<PageResponse>>>,
}

impl<'a> FetchQueue<'a> {
    pub fn new(
        source: &'a dyn ListingSource,
        store: &'a PageStore,
        since: Option<&'a Value>,
        is_sequential: bool,
    ) -> Self {
        let max_concurrency = source.api().and_then(|api| api.max_concurrency);
        let capacity = match max_concurrency {
            _ if is_sequential => 1,
            Some(limit) => MAX_CONCURRENT_PAGES.min(limit.0 as usize),
            None => MAX_CONCURRENT_PAGES,
        };
        Self { source, store, since, capacity, fetches: VecDeque::new() }
    }

    /// Makes the queue hold the fetches of `cursor` and `predicted_cursors`, and cancels any others. A new fetch
    /// acquires its permit immediately, but sends nothing before [`Self::allow_sending`].
    pub fn schedule_fetches(&mut self, cursor: Option<String>, predicted_cursors: Vec<String>) {
        let cursors = [cursor].into_iter().chain(predicted_cursors.into_iter().map(Some));
        for (index, cursor) in cursors.take(self.capacity).enumerate() {
            if self.fetches.get(index).is_none_or(|fetch| fetch.cursor != cursor) {
                self.fetches.truncate(index);
                self.fetches.push_back(self.create_fetch(cursor));
            }
        }
    }

    pub fn allow_sending(&self) {
        self.fetches.iter().for_each(|fetch| fetch.send_signal.cancel());
    }

    /// Removes the first fetch and returns its response. The queue must not be empty.
    pub async fn receive_response(&mut self) -> Result<PageResponse> {
        let response = poll_fn(|context| {
            self.poll_fetches(context);
            let response = Pin::new(&mut self.fetches[0].response).take_output();
            response.map_or(std::task::Poll::Pending, std::task::Poll::Ready)
        })
        .await;
        self.fetches.pop_front();
        response
    }

    /// Awaits `future` while the fetches make progress.
    pub async fn poll_during<T>(&mut self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        poll_fn(|context| {
            self.poll_fetches(context);
            future.as_mut().poll(context)
        })
        .await
    }

    fn poll_fetches(&mut self, context: &mut Context<'_>) {
        for fetch in &mut self.fetches {
            _ = fetch.response.poll_unpin(context);
        }
    }

    fn create_fetch(&self, cursor: Option<String>) -> Fetch<'a> {
        let Self { source, store, since, .. } = *self;
        let send_signal = CancellationToken::new();
        let (signal, request_cursor) = (send_signal.clone(), cursor.clone());
        let response = async move {
            // The API client awaits `signal` internally. A source without an API must wait for it here.
            if source.api().is_none() {
                signal.cancelled().await;
            }
            let calls = &Calls::for_page(&store.client, &store.execution, signal);
            source.fetch_page(PageRequest { cursor: request_cursor.as_deref(), since, calls }).await
        };
        Fetch { cursor, send_signal, response: maybe_done(response.boxed()) }
    }
}
