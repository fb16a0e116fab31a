//! A step's default chunk size and prefetch count.

use chunkline_connector::processor::Processor;
use chunkline_job::{Api, Count};
use chunkline_ledger::ReadMode;

use super::Pipeline;

/// At this size, PostgreSQL's per-transaction overhead is negligible.
pub(crate) const ROWS_PER_TRANSACTION: u32 = 20_000;

/// One transaction is prepared while the database executes the other. More would only contend for the same index.
pub(crate) const MAX_CONCURRENT_TRANSACTIONS: u32 = 2;

/// A database aggregates this many items in well under a second, and their keys fit in one result set.
const ITEMS_PER_PUSHDOWN_CHUNK: u32 = 100_000;

/// A chunk makes about as many API calls as the rate limit allows in one second, up to this maximum. That size bounds
/// both the work repeated after a crash and the ledger writes per call.
const MAX_CALLS_PER_CHUNK: u32 = 200;
const DEFAULT_CALLS_PER_CHUNK: u32 = 50;
/// Responses stay in memory until the commit, and those of batched calls can be large.
const MAX_BATCHED_ITEMS_PER_CHUNK: u32 = 500;

/// With one second of calls per chunk, this many chunks saturate an API with a latency of 30 seconds.
const API_PREFETCH: u16 = 32;

/// A command may be slow, so a consumer prefetches only enough to keep it busy while chunks are committed.
const ITEMS_PER_COMMAND_CHUNK: u32 = 1000;
const COMMAND_PREFETCH: u16 = 4;

/// Half the producer's limit on chunks in flight, so that one consumer cannot prefetch all of them.
const MAX_PREFETCH: u16 = 1000;

impl Pipeline {
    /// Returns the maximum number of items in a chunk.
    pub fn compute_chunk_size(&self, read_mode: ReadMode) -> u32 {
        let get_api_chunk_size = |processor: &dyn Processor| {
            let items_per_call = u32::try_from(processor.items_per_call()).unwrap_or(u32::MAX);
            let call_count = compute_calls_per_chunk(processor.api()?)
                .min(MAX_BATCHED_ITEMS_PER_CHUNK / items_per_call);
            Some(call_count.max(1) * items_per_call)
        };
        let default_size =
            self.processors().iter().filter_map(|processor| get_api_chunk_size(&**processor)).max();
        let default_size = default_size.or(self.calls_out().then_some(ITEMS_PER_COMMAND_CHUNK));
        let bulk_size = if read_mode == ReadMode::Pushdown {
            ITEMS_PER_PUSHDOWN_CHUNK
        } else {
            ROWS_PER_TRANSACTION
        };
        self.chunk_size.map(|Count(size)| size).or(default_size).unwrap_or(bulk_size)
    }

    /// Returns the number of chunks that a consumer prefetches. A step without side effects prefetches enough to fill
    /// its transactions. Further chunks would queue in this consumer at the end of the step, while other consumers are
    /// idle.
    pub(crate) fn compute_prefetch(&self, read_mode: ReadMode) -> u16 {
        let chunk_size = self.compute_chunk_size(read_mode);
        match self
            .processors()
            .iter()
            .filter_map(|processor| processor.api())
            .map(compute_calls_per_chunk)
            .max()
        {
            // If the job sets a smaller `chunk_size` than the default, more chunks are needed to saturate the API.
            Some(call_count) => {
                (API_PREFETCH * (call_count / chunk_size).max(1) as u16).min(MAX_PREFETCH)
            }
            None if self.calls_out() => COMMAND_PREFETCH,
            None => (MAX_CONCURRENT_TRANSACTIONS * ROWS_PER_TRANSACTION / chunk_size)
                .clamp(MAX_CONCURRENT_TRANSACTIONS, MAX_PREFETCH.into()) as u16,
        }
    }
}

fn compute_calls_per_chunk(api: &Api) -> u32 {
    let shortest_period_rate = api.rate.0.iter().min_by_key(|rate| rate.period);
    let calls_per_second = shortest_period_rate
        .map(|rate| (rate.count as f64 / rate.period.as_secs_f64()).ceil() as u32);
    calls_per_second.unwrap_or(DEFAULT_CALLS_PER_CHUNK).min(MAX_CALLS_PER_CHUNK)
}
