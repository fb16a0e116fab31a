//! Validates a job and prepares its steps, before anything is written.

use std::sync::{Arc, OnceLock};

use chunkline_connector::sink::{ExternalSink, TableSink};
use chunkline_connector::source::{self, Incremental, InputHashes, Listing, PinnedSchema, Source};
use chunkline_consumer::{BuildContext, Pipeline, Registry};
use chunkline_core::error::{Class, Error, Result};
use chunkline_core::secret::Secrets;
use chunkline_core::window::Window;
use chunkline_database::{Access, Constraints, Database, Task, WriteMode};
use chunkline_job::{Action, ChunkStep, Job};
use chunkline_ledger::{ChunkStepDefinition, CleanupMode, ReadMode, RemoteDatabase};

use super::takeover::VerifiedChunks;
use crate::export::{Export, Target};

pub struct PreparedJob {
    pub definition: Job,
    /// Each step, prepared against the state of the databases before the run. An error is relevant only if its step is
    /// still pending.
    pub steps: Vec<Result<PreparedStep>>,
    pub(super) verified_chunks: VerifiedChunks,
    database: Database,
    registry: Registry,
    producer_secrets: Secrets,
    consumer_secrets: Secrets,
    has_broker: bool,
}

pub enum PreparedStep {
    Chunk(Arc<PreparedChunkStep>),
    Task(Task),
    Export(Box<Export>),
}

pub struct PreparedChunkStep {
    pub settings: ChunkStep,
    pub source: Arc<dyn Source>,
    pub pipeline: Pipeline,
    pub definition: ChunkStepDefinition,
    /// Whether every sink's table exists.
    pub sink_exists: bool,
    /// Set if the sink is in a database other than the ledger's.
    pub remote_database: Option<RemoteDatabase>,
    /// The database of `remote_database`, or else the ledger's.
    pub sink_database: Database,
    /// Whether the sink's table is missing, and cannot be created before the source's listing has inferred its types.
    pub(super) needs_type_inference: bool,
    creates_reject_table: bool,
    /// The constraints of the source that a created table keeps.
    source_constraints: Constraints,
    /// The hashes of the input records. Set if the step needs them and the planner has read the whole source.
    pub(super) input_hashes: Arc<OnceLock<InputHashes>>,
}

impl PreparedJob {
    /// If `has_broker` is set, the consumers resolve the processors' secrets, and this process uses placeholders.
    pub async fn new(
        job: Job,
        database: &Database,
        secrets: &Secrets,
        registry: &Registry,
        has_broker: bool,
    ) -> Result<Self> {
        let consumer_secrets = if has_broker { Secrets::Placeholder } else { secrets.clone() };
        let database = database.with_time_zone(job.time_zone);
        let mut prepared_job = Self {
            definition: job,
            steps: Vec::new(),
            verified_chunks: VerifiedChunks::default(),
            database,
            has_broker,
            registry: registry.clone(),
            producer_secrets: secrets.clone(),
            consumer_secrets,
        };
        prepared_job.refresh_steps().await?;
        Ok(prepared_job)
    }

    /// Prepares the steps again, since another producer may have changed the databases.
    pub async fn refresh_steps(&mut self) -> Result<()> {
        let mut steps = Vec::new();
        for (index, step) in self.definition.steps.iter().enumerate() {
            steps.push(match &step.action {
                Action::Sql(sql) => {
                    let task = Task::parse(
                        sql.get_ref(),
                        &self.definition.params,
                        self.database.dialect(),
                    );
                    let task =
                        task.map_err(|error| self.definition.file.error(sql.span(), error))?;
                    match self
                        .database
                        .acquire_connection(Access::Read)
                        .await?
                        .check_task(&task)
                        .await
                    {
                        Err(error) if error.class() == Class::Transient => return Err(error),
                        check_result => check_result
                            .map(|()| PreparedStep::Task(task))
                            .map_err(|error| self.definition.file.error(sql.span(), error)),
                    }
                }
                Action::Export(export, settings) => {
                    Target::new(export, settings, &self.definition)?;
                    match Export::open(export, settings, &self.definition, &self.database).await {
                        Err(error) if error.class() == Class::Transient => return Err(error),
                        open_result => {
                            open_result.map(|export| PreparedStep::Export(export.into()))
                        }
                    }
                }
                Action::ChunkStep(chunk_step) => {
                    Pipeline::check_types(chunk_step, &self.registry)?;
                    match self.prepare_chunk_step(index, chunk_step, None).await {
                        Err(error) if error.class() == Class::Transient => return Err(error),
                        prepare_result => prepare_result.map(PreparedStep::Chunk),
                    }
                }
            });
        }
        self.steps = steps;
        Ok(())
    }

    /// Whether a step with an index in `indexes` is a SQL task, which may change any table.
    pub(super) fn has_task_among(&self, indexes: std::ops::Range<usize>) -> bool {
        self.definition.steps[indexes].iter().any(|step| matches!(step.action, Action::Sql(_)))
    }

    pub fn get_chunk_step(&self, index: usize) -> Option<&Arc<PreparedChunkStep>> {
        match self.steps.get(index)? {
            Ok(PreparedStep::Chunk(chunk_step)) => Some(chunk_step),
            _ => None,
        }
    }

    pub fn get_fingerprint(&self, index: usize) -> Option<u64> {
        self.get_chunk_step(index)?.source.fingerprint()
    }

    /// Fails if a step in `pending_indexes` is invalid. The steps after one that may create or alter a table are
    /// validated only when they start.
    pub async fn validate_steps(&self, pending_indexes: &[usize]) -> Result<()> {
        for index in pending_indexes {
            let changes_schema = match self.steps[*index].as_ref().map_err(Error::clone)? {
                PreparedStep::Task(task) => task.may_change_schema(),
                PreparedStep::Chunk(chunk_step) => {
                    !chunk_step.sink_exists || chunk_step.creates_reject_table
                }
                PreparedStep::Export(_) => false,
            };
            if changes_schema {
                break;
            }
        }
        match pending_indexes.first().and_then(|first_index| self.get_chunk_step(*first_index)) {
            Some(chunk_step) => chunk_step.source.check().await,
            None => Ok(()),
        }
    }

    pub async fn open_source(
        &self,
        chunk_step: &ChunkStep,
        window: Option<Window>,
    ) -> Result<Arc<dyn Source>> {
        source::open(
            self.registry.sources(),
            &self.definition,
            chunk_step,
            &self.database,
            &self.producer_secrets,
            PinnedSchema { window, columns: None },
        )
        .await
    }

    /// Prepares a step against the current state. A file source is reused, since the run was selected by its
    /// fingerprint.
    pub async fn prepare_chunk_step(
        &self,
        index: usize,
        chunk_step: &ChunkStep,
        window: Option<Window>,
    ) -> Result<Arc<PreparedChunkStep>> {
        let source = match self
            .get_chunk_step(index)
            .filter(|chunk_step| chunk_step.source.fingerprint().is_some())
        {
            Some(file_step) => file_step.source.clone(),
            None => self.open_source(chunk_step, window).await?,
        };
        self.prepare_with_source(chunk_step, source, window).await
    }

    pub(super) async fn prepare_with_source(
        &self,
        chunk_step: &ChunkStep,
        source: Arc<dyn Source>,
        window: Option<Window>,
    ) -> Result<Arc<PreparedChunkStep>> {
        let build_context = BuildContext {
            job: &self.definition,
            database: &self.database,
            secrets: &self.consumer_secrets,
            registry: &self.registry,
        };
        let pipeline = Pipeline::new(chunk_step, source.columns(), build_context).await?;
        let remote_database =
            pipeline.connect_remote_database(&self.definition, &self.producer_secrets).await;
        let remote_database =
            remote_database.map_err(|error| chunk_step.sinks[0].attach_table_span(error))?;
        let sink_database =
            remote_database.as_ref().map_or(&self.database, |remote| &remote.database).clone();
        let (mut sink_exists, mut needs_type_inference) = (true, false);
        if let Some(external) = pipeline.sink.as_external() {
            sink_exists = external.connect_and_validate(&self.producer_secrets).await?;
        }
        for table in pipeline.sink.list_tables() {
            let validation = table.validate_table(&sink_database).await;
            let lacks_types = source.as_listing().is_some_and(Listing::has_untyped_columns)
                && validation
                    .as_ref()
                    .is_err_and(|error| error.code() == Some("sink_column_type_unknown"));
            needs_type_inference |= lacks_types;
            sink_exists &= !lacks_types && validation?;
            if let Some(relation) = source.relation() {
                table.reject_insert_into_source(&sink_database, relation).await?;
            }
        }
        if let Some(publisher) = pipeline.sink.as_publisher() {
            publisher.validate_source(&*source)?;
        }
        let creates_reject_table = match &pipeline.rejects {
            Some(table) => !table.validate_table(&sink_database).await?,
            None => false,
        };
        let cleanup_mode = match get_cleanup_mode(&*source)? {
            Some(CleanupMode::InTransaction)
                if remote_database.is_some() && self.database.url().is_file() =>
            {
                let message = "a source that deletes or marks rows in the ledger's SQLite file cannot have a sink with a \
                               `url`, because its clean-up and the ledger would need the file's write lock at once; keep the \
                               ledger in another database";
                return Err(chunk_step
                    .create_sink_error(message)
                    .with_code("sink_url_not_supported"));
            }
            Some(_) if remote_database.is_some() => Some(CleanupMode::Deferred),
            cleanup_mode => cleanup_mode,
        };
        let is_partitioned =
            source.as_partitioned().is_some_and(|source| source.partition().is_some());
        let read_mode = match check_step_pushdown(&*source, &pipeline) {
            Some(Ok(())) => ReadMode::Pushdown,
            // A consumer must be able to re-read the items that change before its commit.
            _ if is_partitioned || cleanup_mode == Some(CleanupMode::InTransaction) => {
                ReadMode::Partitioned
            }
            _ => ReadMode::Producer,
        };
        let incremental = source.incremental();
        if incremental.is_some() && !chunk_step.is_incremental() {
            let message = "this source is incremental, so its table needs the setting incremental = { by = … }";
            return Err(chunk_step
                .source
                .table_error(message)
                .with_code("source_incremental_setting_missing"));
        }
        if matches!(incremental, Some(Incremental::Version { .. }))
            && !are_all_sinks(chunk_step, &pipeline, overwrites_by_key)
        {
            return Err(chunk_step.create_sink_error("a source that is incremental by version reads a row again after each change, so each sink needs mode = \"upsert\"").with_code("version_source_needs_upsert"));
        }
        let sink_identity =
            pipeline.sink.identity().map_or_else(|| chunk_step.describe_sink(), Ok)?;
        let definition = ChunkStepDefinition {
            source: source.identity(),
            sink: sink_identity.clone(),
            window,
            key_name: source.key_name(),
            columns: source.columns().clone(),
            read_mode,
            cleanup_mode,
            source_marker: None,
            identity: Some(chunk_step.get_identity(
                &source.key_name(),
                &source.identity(),
                &sink_identity,
            )?),
            sink_storage_ids: Vec::new(),
            verifies_sink: false,
            consumes_filtered: incremental.is_some_and(Incremental::consumes_filtered),
            is_hosted: !self.has_broker,
            is_listing: source.as_listing().is_some(),
            samples_chunks: pipeline.sink.list_tables().iter().any(|table| {
                match table.policy().mode {
                    WriteMode::Insert | WriteMode::Accumulate => cleanup_mode.is_none(),
                    WriteMode::Upsert | WriteMode::Update => false,
                }
            }),
        };
        Ok(Arc::new(PreparedChunkStep {
            settings: chunk_step.clone(),
            source_constraints: self.get_source_constraints(chunk_step, &*source),
            source,
            pipeline,
            definition,
            sink_exists,
            remote_database,
            sink_database,
            needs_type_inference,
            creates_reject_table,
            input_hashes: Arc::default(),
        }))
    }

    /// Returns the constraints of the source's table that also hold in the tables of `chunk_step`.
    fn get_source_constraints(&self, chunk_step: &ChunkStep, source: &dyn Source) -> Constraints {
        let Some((_, relation)) =
            source.relation().filter(|_| self.definition.has_single_source(chunk_step))
        else {
            return Constraints::default();
        };
        let mut constraints = relation.constraints.clone();
        // A primary key that the database does not enforce is verified only if the source is read by it.
        let key_names = constraints.key.iter().map(|column| &*relation.columns[*column].name);
        let is_key_valid =
            constraints.key == relation.enforced_key || key_names.eq(source.key_name().split(", "));
        if !is_key_valid || !self.definition.keeps_keys_unique(chunk_step) {
            constraints.key.clear();
        }
        constraints
    }
}

fn get_cleanup_mode(source: &dyn Source) -> Result<Option<CleanupMode>> {
    if !source.incremental().is_some_and(Incremental::consumes) {
        return Ok(None);
    }
    Ok(Some(match source.require_consumable()?.is_in_ledger_database() {
        true => CleanupMode::InTransaction,
        false => CleanupMode::Deferred,
    }))
}

/// Whether `table` overwrites rows by key, so that writing an item again in a later run adds no row.
fn overwrites_by_key(table: &dyn TableSink) -> bool {
    matches!(table.policy().mode, WriteMode::Upsert | WriteMode::Update)
}

/// Whether a commit that writes an item's rows to `table` a second time leaves it unchanged.
pub(super) fn is_idempotent_table(table: &dyn TableSink) -> bool {
    overwrites_by_key(table) || table.policy().ignores_conflicts()
}

/// Whether every sink of `step` is a table that satisfies `predicate`, or is external and overwrites by key.
fn are_all_sinks(
    step: &ChunkStep,
    pipeline: &Pipeline,
    predicate: fn(&dyn TableSink) -> bool,
) -> bool {
    let tables = pipeline.sink.list_tables();
    pipeline.sink.as_external().is_some_and(ExternalSink::overwrites_by_key)
        || tables.len() == step.sinks.len() && tables.into_iter().all(predicate)
}

/// Returns `None` if the step does not aggregate, `Ok` if the source's database can run the aggregation, and otherwise
/// the reason why it cannot.
pub fn check_step_pushdown(source: &dyn Source, pipeline: &Pipeline) -> Option<Result<(), String>> {
    let aggregation = pipeline.aggregation()?;
    Some(match source.as_partitioned().and(source.as_pushdown()) {
        None => Err("the source is not a database".to_owned()),
        Some(_) if !pipeline.processors().is_empty() => {
            Err("other processors come before it".to_owned())
        }
        Some(_) if pipeline.rejects.is_some() => Err("`rejects` needs each item's key".to_owned()),
        Some(source) => source.check_pushdown(aggregation).map_or(Ok(()), Err),
    })
}

impl PreparedChunkStep {
    /// Returns the table of each sink, in order. Empty if the step's sink is not a table.
    pub(crate) fn list_sink_tables(&self) -> Vec<&dyn TableSink> {
        self.pipeline.sink.list_tables()
    }

    pub(crate) async fn create_sink_if_missing(&self) -> Result<()> {
        if let Some(remote) = &self.remote_database {
            remote.prepare_tables().await?;
        }
        if let Some(external) = self.pipeline.sink.as_external().filter(|_| !self.sink_exists) {
            external.create_if_missing().await?;
        }
        if !self.sink_exists && !self.needs_type_inference {
            for table in self.list_sink_tables() {
                table.create_if_missing(&self.sink_database, &self.source_constraints).await?;
            }
        }
        match self.pipeline.rejects.as_ref().filter(|_| self.creates_reject_table) {
            Some(table) => table.create_if_missing(&self.sink_database).await,
            None => Ok(()),
        }
    }

    /// Whether writing an item's rows a second time leaves every sink unchanged.
    pub fn has_idempotent_sink(&self) -> bool {
        are_all_sinks(&self.settings, &self.pipeline, is_idempotent_table) || self.has_staged_sink()
    }

    /// Whether the sink is unchanged until the step ends, and is then overwritten.
    pub(super) fn has_staged_sink(&self) -> bool {
        self.pipeline.sink.as_publisher().is_some_and(|publisher| publisher.is_staged())
    }

    /// Whether applying an item a second time has no further effect.
    pub fn is_idempotent(&self) -> bool {
        self.has_idempotent_sink() && self.has_idempotent_processors()
    }

    pub fn has_idempotent_processors(&self) -> bool {
        self.pipeline.is_idempotent()
    }

    pub(super) fn needs_file_hashes(&self) -> bool {
        self.source.fingerprint().is_some() && !self.is_idempotent()
    }

    pub fn chunk_size(&self) -> u32 {
        self.pipeline.compute_chunk_size(self.definition.read_mode)
    }
}
