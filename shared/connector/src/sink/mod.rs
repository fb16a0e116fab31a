//! Sinks, which store a step's output rows.

mod batch;
mod external;
mod positions;
mod publisher;
mod source_kind;
mod table;

use std::sync::Arc;

use async_trait::async_trait;
use chunkline_core::error::Result;
use chunkline_core::item::{Columns, Row};
use chunkline_core::secret::Secrets;
use chunkline_database::Database;
use chunkline_job::{ChunkStep, ConfigTable, Job, SchemaFn, Template};
use chunkline_ledger::ChunkStepDefinition;
use futures::future::BoxFuture;
use schemars::JsonSchema;

pub use batch::{ItemIndex, ItemOutcome, RowIds, SinkBatch, SinkChunk, SinkItem, UnwrittenItems};
pub use chunkline_ledger::{Commit, SOURCE_KEYS_CHUNK, StagedPart, UnpublishedItem};
pub use external::ExternalSink;
pub use positions::PositionScheme;
pub use publisher::{Publication, PublishContext, Publisher};
pub use source_kind::SourceKind;
pub use table::TableSink;

use crate::processor::FieldOrigin;

/// Stores rows. A consumer builds one instance for each step that it serves, and that step's chunks share it.
#[async_trait]
pub trait Sink: Send + Sync {
    /// Writes the rows of `batch`, and returns the items that it did not write.
    ///
    /// It is called inside `commit`, the fenced transaction that completes the batch's chunks, and that transaction
    /// commits only after it returns. Calls may be concurrent, and `batch` may have no rows. An implementation must
    /// meet these obligations:
    ///
    /// - Rows that are written through `commit.transaction` take effect exactly once. Any other write must be durable
    ///   before this returns, and idempotent by [`SinkItem::row_ids`]: if the transaction does not commit, the same
    ///   items are written again, possibly by another process and in other batches.
    /// - No row of a returned item may remain written.
    /// - An `Err` applies to the whole batch. A transient error is retried, and a fatal one fails the run.
    async fn write(&self, batch: &SinkBatch<'_>, commit: &mut Commit<'_>)
    -> Result<UnwrittenItems>;

    /// Describes the destination, such as "the directory /data/out". It is stored, and a run cannot be resumed if it
    /// has changed. With `None`, all of the sink's settings in the job file are its identity.
    fn identity(&self) -> Option<String> {
        None
    }

    /// Prepares the destination. Each consumer calls it before its first write, and the producer never does. An error
    /// that is not transient fails the run.
    async fn open(&self, _context: &OpenContext<'_>) -> Result<()> {
        Ok(())
    }

    /// Converts `row` to the types of the destination, before the transaction begins. An error fails the row's item.
    /// The `check` command calls it too, without [`Self::open`], so it must have no side effects.
    fn coerce_row(&self, _row: &mut Row) -> Result<()> {
        Ok(())
    }

    /// Returns `Some(self)` if the sink is one SQL table. With `None`, the engine assumes that
    /// written rows are still stored and that a new run would duplicate them, and it rejects an aggregate or a source
    /// that is incremental by version.
    fn as_table(&self) -> Option<&dyn TableSink> {
        None
    }

    /// Returns the SQL tables that the sink writes to, in the order of the step's `sinks`.
    fn list_tables(&self) -> Vec<&dyn TableSink> {
        self.as_table().into_iter().collect()
    }

    /// Returns `Some(self)` if the sink must act once when every chunk of its step is complete.
    fn as_publisher(&self) -> Option<&dyn Publisher> {
        None
    }

    /// Returns the URL of the sink's SQL database, or `None` if the sink uses the ledger's database. The engine
    /// connects to it, passes it as each `database` argument, and begins `commit.transaction` in it. Receipts make
    /// those writes exactly-once.
    fn database_url(&self) -> Option<&Template> {
        None
    }

    /// Returns `Some(self)` if the producer should validate and create a destination that is not a SQL table.
    fn as_external(&self) -> Option<&dyn ExternalSink> {
        None
    }
}

/// The inputs for building a sink. Building must write nothing.
pub struct Setup<'a> {
    pub job: &'a Job,
    /// The step that the sink belongs to.
    pub step: &'a ChunkStep,
    pub settings: &'a ConfigTable,
    /// The columns of the input rows.
    pub input: &'a Columns,
    /// The origin of each column of `input`. The index in `FieldOrigin::Input` refers to a field of the source.
    pub origins: &'a [FieldOrigin],
    pub secrets: &'a Secrets,
    /// The ledger's database.
    pub database: &'a Database,
}

/// The started step for which a consumer opens a sink.
pub struct OpenContext<'a> {
    /// The database of [`Sink::database_url`], or else the ledger's.
    pub database: &'a Database,
    pub step_name: &'a str,
    pub definition: &'a ChunkStepDefinition,
    /// Whether each item is one group of an aggregate.
    pub is_aggregated: bool,
    /// Whether two groups can have the same sink key and differ in a field that the sink replaces.
    pub can_groups_share_key: bool,
}

type BuildFuture<'a> = BoxFuture<'a, Result<Arc<dyn Sink>>>;

/// A registered value of a sink's `type` setting.
#[derive(Clone)]
pub struct SinkType {
    pub build: Arc<dyn for<'a> Fn(&'a Setup<'a>) -> BuildFuture<'a> + Send + Sync>,
    pub schema_fn: SchemaFn,
}

impl SinkType {
    /// `Options` is the type into which `build` deserializes the sink's table.
    pub fn new<Options: JsonSchema>(
        build: impl for<'a> Fn(&'a Setup<'a>) -> BuildFuture<'a> + Send + Sync + 'static,
    ) -> Self {
        Self { build: Arc::new(build), schema_fn: Options::json_schema }
    }
}
