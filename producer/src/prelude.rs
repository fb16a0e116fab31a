//! The types and traits for implementing a custom source, processor or sink.

pub use async_trait::async_trait;
pub use chunkline_api_client::{Answer, Calls, Request, Trouble};
pub use chunkline_connector::Harness;
pub use chunkline_connector::processor::{Context, Outcome, Processor, Setup as ProcessorSetup};
pub use chunkline_connector::sink::{
    Commit, ItemOutcome, OpenContext, Setup as SinkSetup, Sink, SinkBatch, UnwrittenItems,
};
pub use chunkline_connector::source::{
    Boundary, Incremental, Listing, ListingSource, Page, PageRequest, PageResponse, PagedSource,
    Partitioned, Setup as SourceSetup,
};
pub use chunkline_consumer::Registry;
pub use chunkline_core::bounds::Bounds;
pub use chunkline_core::error::{Error, Result};
pub use chunkline_core::item::{Column, Columns, Item, Key, Row, Type, Value};
pub use chunkline_core::secret::Secret;
pub use chunkline_job::{Api, Spanned};
pub use schemars::{self, JsonSchema};
pub use serde::{self, Deserialize};
pub use tokio::task::spawn_blocking;
