//! The `mongodb` source, which pages through a collection by key, and the `mongodb` sink.

mod consume;
mod fields;
mod filter;
mod incremental;
mod key;
mod marker;
mod paging;
mod pushdown;
mod server;
mod sink;
mod value;
mod window;

use std::sync::atomic::AtomicBool;

use async_trait::async_trait;
use bson::{Document, doc};
use chunkline_connector::Connectors;
use chunkline_connector::sink::SinkType;
use chunkline_connector::source::SourceType;
use chunkline_connector::source::{
    AggregatePushdown, Boundary, Consumable, Incremental, Partition, Partitioned, PushdownResult,
    Setup, Source, Windowed,
};
use chunkline_core::bounds::Bounds;
use chunkline_core::error::{Class, Result};
use chunkline_core::item::{Aggregation, Columns, Item, ItemVersion, Key, Type};
use chunkline_job::{Ordered, Spanned, Template};
use chunkline_ledger::Attempt;
use chunkline_ledger::source_marker::{MarkerVerifier, SourceMarker};
use futures::future::BoxFuture;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::mpsc;

use fields::Fields;
use incremental::IncrementalState;
use key::KeyField;
use server::Collection;
use value::Path;

/// Adds the `mongodb` source and sink.
pub fn register(connectors: Connectors) -> Connectors {
    connectors
        .with_source("mongodb", SourceType::new::<Options>(|setup| Box::pin(open_source(setup))))
        .with_sink("mongodb", SinkType::from_constructor(sink::build_sink))
}

/// The documents of a MongoDB collection.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Options {
    /// mongodb://HOST/DATABASE or mongodb+srv://…. A password comes from `${secrets.NAME}`.
    url: Spanned<Template>,
    /// An existing collection.
    collection: Spanned<String>,
    // Only the span of `filter` is used. The filter is parsed from the setting as written, before parameter substitution.
    /// A query, as a table or as a string of Extended JSON.
    #[schemars(with = "Option<serde_json::Value>")]
    filter: Option<Spanned<toml::Value>>,
    /// A list of fields, or a table of `name = "field"`. A dotted path selects a field of a nested document.
    #[schemars(with = "Option<serde_json::Value>")]
    fields: Option<Spanned<toml::Value>>,
    /// Fields that may be absent from every document.
    #[serde(default)]
    optional: Vec<String>,
    /// `field = "type"`: the type to which the field's values are converted.
    #[serde(default)]
    types: Ordered<Type>,
    /// The field to page by. The default is `_id`.
    #[schemars(with = "Option<String>")]
    key: Option<Spanned<Path>>,
    /// Send only bounds, and have each consumer read its own items.
    partition: Option<Partition>,
    /// How later runs exclude the documents that this run has read.
    incremental: Option<Spanned<Incremental>>,
}

struct MongoSource {
    collection: Collection,
    key: KeyField,
    fields: Fields,
    filter: Document,
    partition: Option<Partition>,
    incremental_state: Option<IncrementalState>,
    /// Whether a sum has included decimals, whose exactness check needs additional accumulators.
    sums_decimals: AtomicBool,
    /// Describes the collection and its URL, without the values of secrets.
    origin: String,
    verifier: MarkerVerifier,
}

async fn open_source(setup: &Setup<'_>) -> Result<Box<dyn Source>> {
    let settings = &setup.settings;
    let options: Options = settings.parse()?;
    let Options { url, collection: name, partition, .. } = &options;
    let filter = match &options.filter {
        Some(filter_setting) => {
            filter::parse_filter(setup).map_err(|error| settings.error(filter_setting, error))?
        }
        None => Document::new(),
    };

    let connect_future = async { server::connect(&url.get_ref().render_url(setup.secrets)?).await };
    let database = connect_future.await.map_err(|error| settings.attach_span(url, error))?;
    let collection = Collection::open(&database, name.get_ref()).await;
    let collection = collection.map_err(|error| match error.class() {
        Class::Transient => settings.attach_span(url, error),
        _ => settings.attach_span(name, error),
    })?;

    let is_modulo_partitioned = matches!(partition, Some(Partition::Modulo(_)));
    let key = match &options.key {
        Some(path) => KeyField::from_path(path.get_ref(), is_modulo_partitioned, &collection)
            .await
            .map_err(|error| settings.attach_span(path, error))?,
        None => KeyField::from_id(is_modulo_partitioned),
    };
    let state = options.incremental.as_ref().map(|incremental| {
        IncrementalState::new(incremental.get_ref(), &key.path, setup.window)
            .map_err(|error| settings.error(incremental, error))
    });
    let state = state.transpose()?;
    let fields = Fields::resolve(setup, &options, &collection, &filter, state.as_ref()).await?;

    Ok(Box::new(MongoSource {
        origin: format!("the collection {collection} at {}", url.get_ref()),
        collection,
        key,
        fields,
        filter,
        partition: *partition,
        incremental_state: state,
        sums_decimals: AtomicBool::new(false),
        verifier: MarkerVerifier::default(),
    }))
}

/// Returns the conjunction of `conditions`.
fn build_conjunction(conditions: impl IntoIterator<Item = Document>) -> Document {
    let conditions: Vec<_> =
        conditions.into_iter().filter(|condition| !condition.is_empty()).collect();
    if conditions.is_empty() {
        Document::new()
    } else {
        doc! { "$and": conditions }
    }
}

impl MongoSource {
    /// Combines `condition` with the source's `filter` and its incremental filter.
    fn build_item_filter(&self, condition: Document) -> Document {
        let unread_filter =
            self.incremental_state.as_ref().map(|state| state.unread_filter.clone());
        build_conjunction([condition, self.filter.clone(), unread_filter.unwrap_or_default()])
    }

    fn consumes_items(&self) -> bool {
        self.incremental().is_some_and(Incremental::consumes)
    }
}

#[async_trait]
impl Source for MongoSource {
    fn columns(&self) -> &Columns {
        &self.fields.columns
    }

    fn identity(&self) -> String {
        let mut identity = self.origin.clone();
        if !self.filter.is_empty() {
            identity += &format!(", where {}", self.filter);
        }
        identity += &format!(", by {}", self.key.path);
        if let Some(incremental) = self.incremental() {
            identity += &format!(", {incremental}");
        }
        identity
    }

    fn key_name(&self) -> String {
        self.key.path.to_string()
    }

    fn incremental(&self) -> Option<&Incremental> {
        self.incremental_state.as_ref().map(|state| &state.incremental)
    }

    fn as_partitioned(&self) -> Option<&dyn Partitioned> {
        Some(self)
    }

    fn as_pushdown(&self) -> Option<&dyn AggregatePushdown> {
        Some(self)
    }

    fn as_consumable(&self) -> Option<&dyn Consumable> {
        Some(self)
    }

    fn as_windowed(&self) -> Option<&dyn Windowed> {
        Some(self)
    }

    async fn check(&self) -> Result<()> {
        self.key.check_key_type(&self.collection).await?;
        self.key.check_unique(&self.collection, self.build_item_filter(Document::new())).await?;
        if let Some(state) = &self.incremental_state {
            state.check_time_field(&self.collection, &self.filter).await?;
        }
        Ok(())
    }

    async fn create_marker(&self) -> Result<Option<SourceMarker>> {
        self.verifier.create_marker(std::slice::from_ref(self)).await
    }

    async fn verify_marker(&self, marker: &SourceMarker) -> Result<()> {
        self.verifier.verify_marker(std::slice::from_ref(self), marker).await
    }

    async fn count(&self) -> Result<u64> {
        self.collection.count_documents(self.build_item_filter(Document::new())).await
    }

    async fn read(&self, bounds: &Bounds, out: mpsc::Sender<Vec<Item>>) -> Result<()> {
        let outcome = self.read_and_verify(bounds, &out).await;
        outcome.map_err(|error| error.at(format!("cannot read {}", self.origin)))
    }
}

#[async_trait]
impl Partitioned for MongoSource {
    fn partition(&self) -> Option<Partition> {
        self.partition
    }

    async fn get_next_boundary(
        &self,
        after: Option<&Key>,
        item_count: u64,
    ) -> Result<Option<Boundary>> {
        let boundary = self.find_boundary(after, item_count).await?;
        if boundary.as_ref().is_none_or(|boundary| boundary.is_last) {
            self.verifier.verify_read(std::slice::from_ref(self)).await?;
        }
        Ok(boundary)
    }
}

#[async_trait]
impl AggregatePushdown for MongoSource {
    fn check_pushdown(&self, _aggregation: &Aggregation) -> Option<String> {
        if self.consumes_items() {
            return Some(
                "the version of each document that is deleted or marked has to be read".to_owned(),
            );
        }
        if self.collection.collation.is_some() {
            return Some("the collection's collation would merge texts that differ".to_owned());
        }
        self.fields.is_sampled.then(|| "the source's `fields` are not named".to_owned())
    }

    async fn push_down_aggregate(
        &self,
        bounds: &Bounds,
        aggregation: &Aggregation,
    ) -> Result<Option<PushdownResult>> {
        if self.consumes_items() {
            return Ok(None);
        }
        let pushdown_result = self.aggregate_on_server(bounds, aggregation).await?;
        self.verifier.verify_read(std::slice::from_ref(self)).await.map(|()| pushdown_result)
    }
}

#[async_trait]
impl Consumable for MongoSource {
    async fn consume(
        &self,
        items: &[ItemVersion],
        record_attempt: BoxFuture<'_, Result<Attempt>>,
    ) -> Result<Vec<Key>> {
        self.consume_unchanged(items, record_attempt.await?).await
    }
}
