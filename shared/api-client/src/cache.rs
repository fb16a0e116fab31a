//! Calls to an API with a `cache_ttl`. Identical requests share one call (single-flight): within a consumer through a
//! lock for each request, and across all consumers through a claim in the ledger.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use chunkline_core::error::{Class, Error, Result};
use chunkline_ledger::{CacheEntry, CacheQuery, CacheWrite};
use tokio::sync::Mutex;
use tokio::time::sleep;

use crate::call::{Call, CallResult};
use crate::responses::{self, StoredResponse};
use crate::{Answer, Calls, Transport};

/// The initial interval for polling the cache while another consumer holds the claim. The interval doubles after each
/// poll, since that consumer's call may be queued for a long time.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The result that the first caller of a request shares with the callers that wait for it.
enum SharedResult {
    Response(Answer),
    Failure { error: Error, can_split: bool },
}

type Flight = Mutex<Option<SharedResult>>;

/// The requests that this consumer is looking up or sending, by cache key.
#[derive(Default)]
pub struct Flights(parking_lot::Mutex<HashMap<u128, Weak<Flight>>>);

impl Flights {
    fn get_or_insert(&self, key: u128) -> Arc<Flight> {
        let mut flights = self.0.lock();
        if flights.len() == flights.capacity() {
            flights.retain(|_, flight| flight.strong_count() > 0);
            let live_count = flights.len();
            flights.reserve(live_count);
        }
        let flight = flights.get(&key).and_then(Weak::upgrade).unwrap_or_default();
        flights.insert(key, Arc::downgrade(&flight));
        flight
    }
}

impl Calls {
    pub(crate) async fn request_through_cache<T>(
        &self,
        call: &Call<'_, T>,
        transport: Option<&dyn Transport>,
        ttl: Duration,
    ) -> Result<CallResult<T>> {
        let query = CacheQuery {
            key: call.request.compute_cache_key(call.api),
            holder: self.lease_holder,
            ttl,
        };
        let flight = self.client.0.flights.get_or_insert(query.key);
        let mut shared_result = self.cancellation.run_until_cancelled(flight.lock()).await?;
        if shared_result.is_none() {
            *shared_result = self
                .cancellation
                .run_until_cancelled(self.look_up_or_claim(query))
                .await??
                .map(SharedResult::Response);
        }
        match &*shared_result {
            // The job's `rules` may differ from those under which the response was cached.
            Some(SharedResult::Response(response))
                if let Ok(result) = call.to_result(call.classify(response), response) =>
            {
                self.items.record_cache_hit(&call.api.name);
                return Ok(result);
            }
            Some(SharedResult::Failure { error, can_split }) => {
                return Ok(CallResult::new(Err(error.clone()), *can_split));
            }
            _ => {}
        }

        let (result, response) = self
            .send(call, transport, None)
            .await
            .unwrap_or_else(|error| (CallResult::new(Err(error), false), None));
        *shared_result = match (response, &result.value) {
            (Some(response), _) => Some(SharedResult::Response(response)),
            (None, value) => {
                let error =
                    value.as_ref().err().filter(|error| error.class() == Class::Item).cloned();
                error.map(|error| SharedResult::Failure { error, can_split: result.can_split })
            }
        };
        // Only an item error releases the claim here. After any other error, the claim expires with the chunk's lease.
        if matches!(*shared_result, Some(SharedResult::Failure { .. })) {
            let release = CacheWrite::Release { key: query.key, holder: query.holder };
            self.wait_for_ledger(self.client.0.store.cache_writes.submit(release)).await?;
        }
        Ok(result)
    }

    /// Returns the cached response, or `None` once this chunk has claimed the call.
    async fn look_up_or_claim(&self, query: CacheQuery) -> Result<Option<Answer>> {
        let mut interval = MIN_POLL_INTERVAL;
        loop {
            match self.client.0.store.cache_reads.submit(query).await? {
                CacheEntry::Response(content) => {
                    return Ok(responses::decompress(&content)
                        .as_ref()
                        .and_then(StoredResponse::restore));
                }
                CacheEntry::Claimed => return Ok(None),
                CacheEntry::InFlight => sleep(interval).await,
            }
            interval = (interval * 2).min(MAX_POLL_INTERVAL);
        }
    }
}
