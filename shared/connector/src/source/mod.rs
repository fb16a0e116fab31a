//! Sources, which provide a step's input items.

mod hashes;
mod incremental;
mod listing;
mod listing_adapter;
mod paged;
mod partition;
mod pushdown;
mod stream;
mod window;

use std::sync::Arc;

use async_trait::async_trait;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Columns, Item};
use chunkline_core::secret::Secrets;
use chunkline_database::{Database, Relation};
use chunkline_job::{AggregateSettings, ChunkStep, ConfigTable, Job, SchemaFn};
use futures::future::BoxFuture;
use schemars::JsonSchema;
use tokio::sync::mpsc;

pub use chunkline_core::bounds::{Bounds, ModuloPartition};
pub use chunkline_core::item::ItemVersion;
pub use chunkline_core::window::{KeyChecksum, TimeWindow, Window};
pub use chunkline_ledger::Attempt;
pub use chunkline_ledger::source_marker::SourceMarker;
pub use hashes::{InputHasher, InputHashes, Projection};
pub use incremental::{Consumable, Incremental};
pub use listing::{
    Listing, ListingSource, MAX_CONCURRENT_PAGES, Page, PageRequest, PageResponse, get_position,
};
pub use paged::{PageKey, PagedSource};
pub use partition::{Boundary, Partition, Partitioned};
pub use pushdown::{AggregatePushdown, PushdownResult};
pub use stream::SourceStream;
pub use window::{VersionDistance, VersionedKey, Windowed, to_wall_clock};

/// The arguments for opening a source. Opening validates as much as possible, and writes nothing.
pub struct Setup<'a> {
    pub job: &'a Job,
    /// The step that the source belongs to.
    pub flow: &'a ChunkStep,
    pub settings: ConfigTable,
    /// The ledger's database.
    pub database: &'a Database,
    pub secrets: &'a Secrets,
    /// All the fields that the step reads. Known only if its first processor is an aggregate.
    pub needed_fields: Option<Vec<String>>,
    /// The range of items to read, if the source is incremental by time or by version. With `None`, every item is read.
    pub window: Option<Window>,
    /// The columns that the producer found, when a consumer opens the source.
    pub columns: Option<&'a Columns>,
}

type OpenFuture<'a> = BoxFuture<'a, Result<Box<dyn Source>>>;

/// A kind of source, which the `type` setting of a job file selects.
#[derive(Clone)]
pub struct SourceType {
    open: Arc<dyn for<'a> Fn(&'a Setup<'a>) -> OpenFuture<'a> + Send + Sync>,
    pub schema_fn: SchemaFn,
}

impl SourceType {
    /// `Options` is the type into which `open` deserializes the source's TOML table.
    pub fn new<Options: JsonSchema>(
        open: impl for<'a> Fn(&'a Setup<'a>) -> OpenFuture<'a> + Send + Sync + 'static,
    ) -> Self {
        Self { open: Arc::new(open), schema_fn: Options::json_schema }
    }
}

/// The approximate size limit of a batch of items, which bounds the memory used by read-ahead.
pub const BATCH_BYTES: usize = 1 << 20;

/// The window and columns that a step has recorded for its source. Every later call of [`open`] must pass the same
/// values.
#[derive(Clone, Copy, Default)]
pub struct PinnedSchema<'a> {
    pub window: Option<Window>,
    pub columns: Option<&'a Columns>,
}

pub async fn open(
    types: &[(&str, SourceType)],
    job: &Job,
    step: &ChunkStep,
    database: &Database,
    secrets: &Secrets,
    PinnedSchema { window, columns }: PinnedSchema<'_>,
) -> Result<Arc<dyn Source>> {
    let (SourceType { open, .. }, settings) = step.source.select_by_type(types)?;
    let aggregate = step.processors.first().and_then(|first_processor| {
        first_processor.select_by_type(&[(AggregateSettings::TYPE, ())]).ok()
    });
    let needed_fields =
        aggregate.map(|((), settings)| AggregateSettings::list_fields(&settings)).transpose()?;
    let source = open(&Setup {
        job,
        flow: step,
        settings,
        database,
        secrets,
        needed_fields,
        window,
        columns,
    })
    .await?;
    if columns.is_some_and(|columns| columns != source.columns()) {
        return Err(Error::fatal(
            "the source's columns changed during the run; run the same command to resume it",
        ));
    }
    Ok(source.into())
}

/// A sequence of items in a fixed order, each with a unique key.
///
/// The `as_` methods return optional capabilities. Each capability covers the same items as [`Self::read`]: those that
/// pass the source's filter, are not marked yet, and lie in the [`Window`] that the source was opened with.
#[async_trait]
pub trait Source: Send + Sync {
    fn columns(&self) -> &Columns;

    /// Describes what the keys refer to. It is stored, and a run cannot be resumed if this text has changed.
    fn identity(&self) -> String;

    /// The label of an item's key in messages: `line`, or the names of the key columns.
    fn key_name(&self) -> String;

    /// Returns a hash of the source's whole content if its keys are positions, such as line numbers; otherwise `None`.
    fn fingerprint(&self) -> Option<u64> {
        None
    }

    /// The SQL table or query that the source reads, if any, and its database.
    fn relation(&self) -> Option<(&Database, &Relation)> {
        None
    }

    /// How later runs exclude the items that this run has read. Deleting and marking require [`Self::as_consumable`],
    /// and a time or a version requires [`Self::as_windowed`]. The value must come from the source's `incremental`
    /// setting, because that setting limits the job to one active run.
    fn incremental(&self) -> Option<&Incremental> {
        None
    }

    fn as_partitioned(&self) -> Option<&dyn Partitioned> {
        None
    }

    fn as_pushdown(&self) -> Option<&dyn AggregatePushdown> {
        None
    }

    fn as_consumable(&self) -> Option<&dyn Consumable> {
        None
    }

    fn as_windowed(&self) -> Option<&dyn Windowed> {
        None
    }

    /// Only [`Listing`] overrides this method.
    fn as_listing(&self) -> Option<&Listing> {
        None
    }

    /// Runs the validations that may need a full scan, such as key uniqueness. Only a producer calls it.
    async fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Returns a marker that identifies the source's database and table, for [`Self::verify_marker`]. The producer
    /// calls it once, when the step starts.
    async fn create_marker(&self) -> Result<Option<SourceMarker>> {
        Ok(None)
    }

    /// Fails if the source's database is not the one in which `marker` was created, or if the table has been replaced
    /// or truncated since. A consumer calls it before it reads, and a producer calls it on resume and at the end of the
    /// step.
    async fn verify_marker(&self, _marker: &SourceMarker) -> Result<()> {
        Ok(())
    }

    /// Whether [`Self::count`] may be called. Return `false` if counting is impossible or expensive: progress is then
    /// shown without a total, and a percentage `skip_limit` is checked at the end of the step.
    fn is_countable(&self) -> bool {
        true
    }

    /// Returns the current number of items.
    async fn count(&self) -> Result<u64>;

    /// Sends the items within `bounds` to `sender`, in order and in batches of at most about 1 MiB. Returns `Ok` early
    /// if the receiver is dropped. Calls may be concurrent.
    async fn read(&self, bounds: &Bounds, sender: mpsc::Sender<Vec<Item>>) -> Result<()>;
}

/// Each method returns a capability that the step's plan relies on, or a fatal error if the source lacks it.
impl dyn Source + '_ {
    pub fn require_partitioned(&self) -> Result<&dyn Partitioned> {
        self.as_partitioned().ok_or_else(|| build_capability_error("Partitioned"))
    }

    pub fn require_pushdown(&self) -> Result<&dyn AggregatePushdown> {
        self.as_pushdown().ok_or_else(|| build_capability_error("AggregatePushdown"))
    }

    pub fn require_consumable(&self) -> Result<&dyn Consumable> {
        self.as_consumable().ok_or_else(|| build_capability_error("Consumable"))
    }

    pub fn require_windowed(&self) -> Result<&dyn Windowed> {
        self.as_windowed().ok_or_else(|| build_capability_error("Windowed"))
    }
}

fn build_capability_error(trait_name: &str) -> Error {
    Error::fatal(format!("the source does not implement `{trait_name}`"))
        .with_code("source_capability_missing")
}
