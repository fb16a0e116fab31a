//! The `mongodb` sink: its settings, and the validation and creation of its collection.
//!
//! It uses no MongoDB transaction. Each write is idempotent, and durable before its chunk's completion commits.

mod encode;
mod insert;
mod json;
mod statements;
mod update;

use async_trait::async_trait;
use bson::{Document, RawDocumentBuf};
use chunkline_connector::sink::{
    Commit, ExternalSink, OpenContext, PositionScheme, Setup, Sink, SinkBatch, SourceKind,
    UnwrittenItems,
};
use chunkline_core::error::{Error, Result};
use chunkline_core::hash::compute_stable_hash;
use chunkline_core::secret::Secrets;
use chunkline_job::{ConfigTable, OneOrMany, Spanned, Template};
use itertools::Itertools;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::OnceCell;

use crate::server::{self, Collection};
use encode::{FieldEncoder, ValueOptions};
use statements::StatementRunner;

/// The prefix of the field in which a step records which item wrote a document.
const MARKER_PREFIX: &str = "_chunkline_";

type FieldNames = Spanned<OneOrMany<String>>;

/// A MongoDB collection. A missing one is created.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SinkOptions {
    /// mongodb://HOST/DATABASE or mongodb+srv://…. A password comes from `${secrets.NAME}`.
    url: Spanned<Template>,
    /// The collection's name.
    collection: Spanned<String>,
    /// How documents are written. The default is insert.
    #[serde(default)]
    mode: MongoWriteMode,
    /// The field or fields that identify a document. Required for upsert and update.
    key: Option<FieldNames>,
    /// The text fields to store as ObjectIds.
    object_ids: Option<FieldNames>,
    /// Whether a timestamp is truncated to milliseconds. By default, one with more digits fails its item.
    #[serde(default)]
    truncate_timestamps: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum MongoWriteMode {
    #[default]
    Insert,
    Upsert,
    Update,
}

pub(crate) struct MongoSink {
    settings: ConfigTable,
    url: Spanned<Template>,
    collection_name: Spanned<String>,
    mode: MongoWriteMode,
    /// The fields of `key` or, for insert, the field `_id` if the rows have it.
    key_fields: Vec<FieldEncoder>,
    other_fields: Vec<FieldEncoder>,
    /// The name of this step's marker field.
    marker_name: String,
    source_kind: SourceKind,
    secrets: Secrets,
    /// Set by `open` or `connect_and_validate`.
    collection: OnceCell<Collection>,
    /// Set by `open`.
    position_scheme: OnceCell<PositionScheme>,
}

pub(crate) async fn build_sink(options: SinkOptions, setup: &Setup<'_>) -> Result<MongoSink> {
    let Setup { job, step, settings, input, secrets, .. } = *setup;
    settings.require_secrets(secrets)?;
    let find_fields = |names: &Option<FieldNames>| -> Result<Vec<usize>> {
        let Some(names) = names else { return Ok(Vec::new()) };
        let find_field =
            |name: &String| input.position(name).map_err(|error| settings.error(names, error));
        names.get_ref().0.iter().map(find_field).collect()
    };
    let (mut key, object_ids) = (find_fields(&options.key)?, find_fields(&options.object_ids)?);
    if let Some((code, message)) = find_mode_error(&options, setup, &key) {
        return Err(settings.table_error(message).with_code(code));
    }
    if options.mode == MongoWriteMode::Insert {
        key.extend(input.names().position(|name| name == "_id"));
    }

    let value_options = ValueOptions {
        time_zone: job.time_zone,
        truncates_timestamps: options.truncate_timestamps,
    };
    let build_encoder =
        |index: usize| FieldEncoder::new(setup, index, object_ids.contains(&index), value_options);
    // A source collection's markers describe writes to that collection, so they are not copied.
    let other_indexes = (0..input.len())
        .filter(|index| !key.contains(index) && !input[*index].name.starts_with(MARKER_PREFIX));
    let step_name = job
        .steps
        .iter()
        .find(|job_step| {
            job_step.as_chunk_step().is_some_and(|chunk_step| std::ptr::eq(chunk_step, step))
        })
        .map(|job_step| &job_step.name);
    Ok(MongoSink {
        settings: settings.clone(),
        key_fields: key.iter().copied().map(build_encoder).try_collect()?,
        other_fields: other_indexes.map(build_encoder).try_collect()?,
        url: options.url,
        collection_name: options.collection,
        mode: options.mode,
        marker_name: format!(
            "{MARKER_PREFIX}{:08x}",
            compute_stable_hash(&(&job.name, step_name)) as u32
        ),
        source_kind: SourceKind::from_settings(&step.source),
        secrets: secrets.clone(),
        collection: OnceCell::new(),
        position_scheme: OnceCell::new(),
    })
}

/// Returns an error code and message if `options.mode` does not suit the step or `key`, the indexes of the key fields.
fn find_mode_error(
    options: &SinkOptions,
    setup: &Setup<'_>,
    key: &[usize],
) -> Option<(&'static str, &'static str)> {
    #[derive(Deserialize)]
    struct SourceSettings {
        url: Template,
        collection: String,
    }
    let reads_collection =
        setup.step.source.parse().is_ok_and(|SourceSettings { url, collection }| {
            (&url, &collection) == (options.url.get_ref(), options.collection.get_ref())
        });
    Some(match options.mode {
        MongoWriteMode::Insert if !key.is_empty() => {
            ("sink_key_not_allowed", "`key` requires mode = \"upsert\" or \"update\"")
        }
        MongoWriteMode::Insert if reads_collection => (
            "sink_is_source",
            "the step inserts into the collection that it reads, so it might never end; write to another collection",
        ),
        MongoWriteMode::Insert if setup.step.is_incremental() => (
            "mongodb_insert_not_repeatable",
            "after a crash, a later run of an incremental source may read an item that is already inserted; \
             use mode = \"upsert\" with a `key`",
        ),
        MongoWriteMode::Upsert | MongoWriteMode::Update if key.is_empty() => {
            ("sink_key_missing", "this mode needs a `key`")
        }
        MongoWriteMode::Update if key.len() == setup.input.len() => {
            ("sink_update_fields_missing", "every field is in `key`, so none is left to update")
        }
        _ if !key.iter().all_unique() => ("sink_key_duplicate", "`key` names a field twice"),
        _ => return None,
    })
}

impl MongoSink {
    async fn connect(&self, secrets: &Secrets) -> Result<&Collection> {
        let connect = || async {
            let database = server::connect(&self.url.get_ref().render_url(secrets)?).await?;
            Ok(Collection::new(&database, self.collection_name.get_ref()))
        };
        let collection = self.collection.get_or_try_init(connect).await;
        collection.map_err(|error: Error| self.settings.attach_span(&self.url, error))
    }

    fn get_collection(&self) -> Result<&Collection> {
        self.collection.get().ok_or_else(|| Error::fatal("the MongoDB sink is not connected"))
    }

    fn iter_key_names(&self) -> impl Iterator<Item = &str> {
        self.key_fields.iter().map(|field| field.name.as_str())
    }

    /// Whether `index` is unique on exactly the key, for every document, and compares strings as queries do under the
    /// collection's `collation`.
    fn is_key_index(&self, index: &Document, collation: Option<&Document>) -> bool {
        let fields = index.get_document("key").into_iter().flat_map(Document::keys);
        fields.map(String::as_str).sorted().eq(self.iter_key_names().sorted())
            && (index.get_bool("unique").unwrap_or_default()
                || index.get_str("name").is_ok_and(|name| name == "_id_"))
            && !index.contains_key("partialFilterExpression")
            && index.get_document("collation").ok() == collation
    }

    fn collection_error(&self, code: &'static str, message: String) -> Error {
        self.settings.error(&self.collection_name, message).with_code(code)
    }
}

#[async_trait]
impl Sink for MongoSink {
    async fn write(
        &self,
        batch: &SinkBatch<'_>,
        commit: &mut Commit<'_>,
    ) -> Result<UnwrittenItems> {
        let runner = StatementRunner { collection: self.get_collection()?, commit };
        match self.mode {
            MongoWriteMode::Insert => self.insert_items(batch, runner).await,
            MongoWriteMode::Upsert | MongoWriteMode::Update => {
                self.update_items(batch, runner).await
            }
        }
    }

    fn identity(&self) -> Option<String> {
        let destination = format!("the collection {} at {}", self.collection_name, self.url);
        let key = self.iter_key_names().sorted().join(", ");
        Some(match self.mode {
            MongoWriteMode::Insert => destination,
            MongoWriteMode::Upsert => format!("{destination}, upserting by {key}"),
            MongoWriteMode::Update => format!("{destination}, updating by {key}"),
        })
    }

    async fn open(&self, context: &OpenContext<'_>) -> Result<()> {
        let collection = self.connect(&self.secrets).await?;
        if context.definition.sink_storage_ids != [self.get_storage_id().await?] {
            return Err(Error::fatal(format!(
                "{collection} is not the collection that the producer found, so it was replaced, or the sink's `url` \
                 reaches another server in this process"
            ))
            .with_code("sink_database_mismatch"));
        }
        _ = self.position_scheme.set(PositionScheme::new(&self.source_kind, context));
        Ok(())
    }

    fn as_external(&self) -> Option<&dyn ExternalSink> {
        Some(self)
    }
}

#[async_trait]
impl ExternalSink for MongoSink {
    async fn connect_and_validate(&self, secrets: &Secrets) -> Result<bool> {
        let collection = self.connect(secrets).await?;
        let entry = collection.find_catalog_entry().await;
        let Some(entry) = entry.map_err(|error| self.settings.attach_span(&self.url, error))?
        else {
            return match self.mode {
                MongoWriteMode::Update => Err(self.collection_error(
                    "mongodb_collection_not_found",
                    format!("there is no collection {collection} to update"),
                )),
                _ => Ok(false),
            };
        };
        let options = entry.get_document("options").ok();
        if entry.get_str("type").is_ok_and(|kind| kind != "collection")
            || options.is_some_and(|options| options.get_bool("capped").unwrap_or_default())
        {
            return Err(self.collection_error(
                "mongodb_not_a_collection",
                format!("{collection} is a view, a time series or capped, so a repeated write is not detectable"),
            ));
        }
        let collation = options.and_then(|options| options.get_document("collation").ok());
        if self.overwrites_by_key()
            && !collection
                .list_indexes()
                .await?
                .iter()
                .any(|index| self.is_key_index(index, collation))
        {
            return Err(self.collection_error(
                "sink_unique_index_missing",
                format!(
                    "this mode needs a unique index on exactly its `key` ({}), with the collection's collation and no filter",
                    self.iter_key_names().join(", ")
                ),
            ));
        }
        Ok(true)
    }

    async fn create_if_missing(&self) -> Result<()> {
        let key: RawDocumentBuf = match self.mode {
            MongoWriteMode::Insert => bson::rawdoc! { "_id": 1 },
            _ => self.key_fields.iter().map(|field| (&field.name, 1)).collect(),
        };
        let index_name = self.iter_key_names().map(|name| format!("{name}_1")).join("_");
        self.get_collection()?.create_with_index(key, &index_name).await
    }

    async fn get_storage_id(&self) -> Result<Option<String>> {
        Ok(Some(self.get_collection()?.get_uuid().await?).filter(|uuid| !uuid.is_empty()))
    }

    fn overwrites_by_key(&self) -> bool {
        self.mode != MongoWriteMode::Insert
    }
}
