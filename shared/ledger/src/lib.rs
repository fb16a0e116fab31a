//! The ledger: Chunkline's own tables, in the same database as the results. It is the source of truth for run state.
//!
//! Each run has a lock named after its id. Plan writes and commits hold it in shared mode, and changes of the run's
//! status or epoch hold it exclusively, so neither acts on a stale read of the other.

mod attempts;
mod cache;
mod chunk_results;
mod chunk_samples;
mod chunks;
mod cleanups;
mod completions;
mod consumers;
mod cursors;
mod deferrals;
mod failures;
mod hash_index;
mod input_hashes;
mod key_pages;
mod leases;
mod limits;
mod order;
mod order_index;
mod pages;
mod positions;
mod progress;
mod prune;
mod publications;
mod remote;
mod remote_commit;
mod remote_fence;
mod remote_receipts;
mod responses;
mod restart;
mod rollups;
mod rows_to_remove;
mod runs;
mod samples;
mod schema;
mod sink_counts;
pub mod source_marker;
mod steps;
mod task_attempts;
mod throughput;
mod transitions;
mod truncation;
mod usage;
mod write_rank;

use std::sync::Arc;

use chrono::{DateTime, Utc};
use chrono_tz::Tz;
use chunkline_core::error::{Error, Result};
use chunkline_database::Database;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use cache::{CacheEntry, CacheQuery, CacheWrite};
pub use chunk_results::ChunkResult;
pub use chunks::{Plan, PlannedChunk};
pub use cleanups::*;
pub use completions::{Commit, Completion, ItemCounts};
pub use consumers::ConsumerHeartbeat;
pub use cursors::CursorState;
pub use deferrals::Deferral;
pub use failures::{Failure, FailureRecord};
pub use hash_index::HashIndex;
pub use key_pages::{KeyPage, WindowSummary};
pub use leases::Lease;
pub use order::*;
pub use order_index::OrderIndex;
pub use pages::{ChunkOutcome, ListingCursor, StoredPage};
pub use positions::{Position, PositionRange, PositionSubject};
pub use progress::ChunkProgress;
pub use publications::{NewerRuns, SOURCE_KEYS_CHUNK, ScopeEvent, StagedPart, UnpublishedItem};
pub use remote::RemoteDatabase;
pub use remote_fence::Fence;
pub use responses::{MAX_IDENTITY_KEY, RecordWrite, SavedRecord};
pub use rollups::{CHUNKS_PER_ROLLUP, ChunkRangeCounts};
pub use rows_to_remove::{SinkRows, WrittenRows};
pub use runs::{Run, Status};
pub use samples::{SinkBaseline, SinkSample};
pub use steps::{ChunkStepDefinition, CleanupMode, ReadMode, StepDefinition, StepRecord};
pub use throughput::Throughput;
pub use usage::{ApiUsage, UsageByStep};
pub use write_rank::WriteRank;

#[derive(Clone)]
pub struct Ledger {
    database: Database,
    id: Arc<str>,
}

impl Ledger {
    /// Creates or migrates the tables. Multiple processes may call it concurrently.
    pub async fn open(database: &Database) -> Result<Self> {
        let id = schema::migrate(database).await;
        let id = id.map_err(|error| error.at(format!("cannot open the ledger in {database}")))?;
        Ok(Self { database: database.clone(), id: id.into() })
    }

    /// Returns the ledger in `database`, or `None` if there is none. Unlike [`Self::open`], this writes nothing.
    pub async fn find(database: &Database) -> Result<Option<Self>> {
        let id = schema::find_ledger_id(database).await;
        let id = id.map_err(|error| error.at(format!("cannot read the ledger in {database}")))?;
        Ok(id.map(|id| Self { database: database.clone(), id: id.into() }))
    }

    pub fn database(&self) -> &Database {
        &self.database
    }

    /// Returns a handle whose transactions, and so the user's SQL in them, run in `time_zone`. The handle has a new
    /// wait scope, so it reports only its own lock waits.
    pub fn with_time_zone(&self, time_zone: Option<Tz>) -> Self {
        Self {
            database: self.database.with_time_zone(time_zone).with_new_wait_scope(),
            id: self.id.clone(),
        }
    }

    /// Returns the id that distinguishes this ledger's messages from those of other ledgers on the same broker.
    pub fn id(&self) -> &str {
        &self.id
    }
}

fn encode_msgpack<T: Serialize>(value: &T) -> Vec<u8> {
    rmp_serde::to_vec_named(value).expect("writing to memory cannot fail")
}

fn decode_msgpack<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    rmp_serde::from_slice(bytes).map_err(corrupt_ledger_error)
}

fn decode_timestamp(micros: i64) -> DateTime<Utc> {
    DateTime::from_timestamp_micros(micros).unwrap_or_default()
}

fn corrupt_ledger_error<E: std::fmt::Display>(error: E) -> Error {
    Error::fatal(format!("the ledger contains invalid data: {error}"))
}

/// Limits how much text an invalid item can write to the ledger, while leaving room for any error message.
const MAX_STORED_MESSAGE_BYTES: usize = 2000;

/// Prepares `text` for storage: redacts secrets, escapes NUL and truncates it to `MAX_STORED_MESSAGE_BYTES`.
fn sanitize_message(text: &str) -> String {
    let text = chunkline_core::secret::redact(text).replace('\0', "\\0");
    text[..text.floor_char_boundary(MAX_STORED_MESSAGE_BYTES)].to_owned()
}

/// Returns a 128-bit hex hash of `value`, for keys that may be too long for an index.
fn compute_hash(value: &impl Serialize) -> String {
    format!("{:032x}", xxhash_rust::xxh3::xxh3_128(&encode_msgpack(value)))
}

/// Formats `numbers` as the contents of an SQL `IN` list.
fn format_in_list(numbers: impl IntoIterator<Item = i64>) -> String {
    itertools::join(numbers, ",")
}
