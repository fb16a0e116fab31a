//! A step's processors, chained from its source's columns to its sink.

mod aggregate;
mod dependencies;
mod null_sink;
mod optional_fields;
mod preview;
mod rejects;
mod retention;
mod row_batch;
mod sizes;

use std::sync::Arc;

use chunkline_api_client::{CallingProcessor, Calls, check_credentials};
use chunkline_connector::processor::{Context, FieldOrigin, Processor, ProcessorType, Setup};
use chunkline_connector::sink::{self, OpenContext, Sink};
use chunkline_core::error::Result;
use chunkline_core::item::{Aggregation, Column, Columns};
use chunkline_core::secret::Secrets;
use chunkline_database::Database;
use chunkline_job::{AggregateSettings, ChunkStep, ConfigTable, Count, Job};
use chunkline_ledger::{ChunkStepDefinition, RemoteDatabase};
use itertools::Itertools;

pub(crate) use aggregate::AggregateStage;
pub use preview::Preview;
pub use rejects::{RejectScope, RejectTable, RejectWriter};
pub(crate) use retention::Reread;
pub(crate) use row_batch::{BatchHeader, FirstRun, RowBatch, WriteOutcome};
pub(crate) use sizes::{MAX_CONCURRENT_TRANSACTIONS, ROWS_PER_TRANSACTION};

use crate::Registry;
use dependencies::ResponseDependencies;

pub struct Pipeline {
    /// The processors that receive items: all of them, or those before the aggregate.
    processors: ProcessorChain,
    pub(crate) aggregate_stage: Option<AggregateStage>,
    /// Writes to all sinks of the step.
    pub sink: Arc<dyn Sink>,
    pub rejects: Option<RejectTable>,
    chunk_size: Option<Count>,
}

/// The dependencies for building processors and a sink.
#[derive(Clone, Copy)]
pub struct BuildContext<'a> {
    pub job: &'a Job,
    pub database: &'a Database,
    pub secrets: &'a Secrets,
    pub registry: &'a Registry,
}

impl Pipeline {
    /// Validates `step` against its source's `columns`. Calls no API and writes nothing.
    pub async fn new(
        step: &ChunkStep,
        columns: &Columns,
        build_context: BuildContext<'_>,
    ) -> Result<Self> {
        let mut stages = Stage::list_for_step(step, build_context.registry)?;
        let aggregate_stages = stages
            .split_off(stages.iter().take_while(|stage| stage.processor_type.is_some()).count());
        let mut processors = ProcessorChain::new(&stages, columns, build_context).await?;
        if aggregate_stages.is_empty() {
            processors.drop_unstored_fields(step, build_context.database).await?;
        }
        let mut aggregate_stage = match aggregate_stages.split_first() {
            Some((aggregate, later_stages)) => Some(
                AggregateStage::new(&aggregate.settings, later_stages, &processors, build_context)
                    .await?,
            ),
            None => None,
        };
        let (input, origins) = match &aggregate_stage {
            Some(aggregate_stage) => (aggregate_stage.columns(), &aggregate_stage.origins),
            None => (&processors.columns, &processors.origins),
        };
        let sink = match step.sinks.first() {
            Some(first_sink) => {
                let BuildContext { job, database, secrets, registry } = build_context;
                let (sink_type, settings) = &first_sink.select_by_type(registry.sinks())?;
                (sink_type.build)(&sink::Setup {
                    job,
                    step,
                    settings,
                    input,
                    origins,
                    secrets,
                    database,
                })
                .await?
            }
            None => null_sink::build_null_sink(step, processors.calls_out())?,
        };
        if let Some(aggregate_stage) = &mut aggregate_stage {
            let policy = aggregate_stage.check_sink_merges(&*sink);
            aggregate_stage
                .configure_order_tracking(policy.map_err(|error| step.create_sink_error(error))?);
        }
        let rejects =
            step.rejects.as_ref().map(|settings| RejectTable::new(settings, build_context.job));
        Ok(Self { processors, aggregate_stage, sink, rejects, chunk_size: step.chunk_size })
    }

    /// Connects to the sink's database, in the time zone of `job`. Returns `None` if that is the ledger's database.
    pub async fn connect_remote_database(
        &self,
        job: &Job,
        secrets: &Secrets,
    ) -> Result<Option<RemoteDatabase>> {
        let Some(url) = self.sink.database_url() else { return Ok(None) };
        let mut remote = RemoteDatabase::connect(url, &job.file, secrets).await?;
        remote.database = remote.database.with_time_zone(job.time_zone);
        Ok(Some(remote))
    }

    /// Opens the sink for the commits of the step that `definition` describes.
    pub(crate) async fn open_sink(
        &self,
        database: &Database,
        step_name: &str,
        definition: &ChunkStepDefinition,
    ) -> Result<()> {
        let aggregate_stage = self.aggregate_stage.as_ref();
        let context = OpenContext {
            database,
            step_name,
            definition,
            is_aggregated: aggregate_stage.is_some(),
            can_groups_share_key: aggregate_stage
                .is_some_and(|stage| stage.shared_sink_key.is_some()),
        };
        self.sink.open(&context).await
    }

    /// Checks that each processor type of `step` is registered. Unlike [`Self::new`], this needs no source columns.
    pub fn check_types(step: &ChunkStep, registry: &Registry) -> Result<()> {
        Stage::list_for_step(step, registry).map(drop)
    }

    pub fn processors(&self) -> &[Box<dyn Processor>] {
        &self.processors.processors
    }

    pub fn aggregation(&self) -> Option<&Aggregation> {
        self.aggregate_stage.as_ref().map(|aggregate_stage| &aggregate_stage.aggregation)
    }

    pub fn calls_out(&self) -> bool {
        self.processors.calls_out()
    }

    /// Whether processing an item again has no further effect outside this process.
    pub fn is_idempotent(&self) -> bool {
        self.processors().iter().all(|processor| processor.is_idempotent())
    }

    pub(crate) fn calls_api(&self) -> bool {
        self.processors().iter().any(|processor| processor.api().is_some())
    }

    /// Runs `batch` through the processors before the aggregate. If there is no aggregate and every processor ran, also
    /// coerces the rows for the sink. Returns the number of processors that ran.
    pub(crate) async fn process(
        &self,
        batch: &mut RowBatch,
        calls: Option<&Calls>,
    ) -> Result<usize> {
        let processed_count = self.processors.process(batch, calls).await?;
        if self.aggregate_stage.is_none() && processed_count == self.processors().len() {
            batch.coerce_rows(&*self.sink);
        }
        Ok(processed_count)
    }
}

/// One entry of a step's `processors`.
struct Stage {
    /// `None` for an aggregate, which groups rows and is not a `Processor`.
    processor_type: Option<ProcessorType>,
    settings: ConfigTable,
}

impl Stage {
    fn list_for_step(step: &ChunkStep, registry: &Registry) -> Result<Vec<Self>> {
        let types = registry
            .processors()
            .iter()
            .map(|(name, processor_type)| (*name, Some(processor_type)))
            .chain([(AggregateSettings::TYPE, None)])
            .collect_vec();
        let build_stage = |settings: &ConfigTable| {
            settings.select_by_type(&types).map(|(processor_type, settings)| Self {
                processor_type: processor_type.cloned(),
                settings,
            })
        };
        step.processors.iter().map(build_stage).collect()
    }
}

struct ProcessorChain {
    processors: Vec<Box<dyn Processor>>,
    /// The columns of the output rows.
    columns: Columns,
    /// The origin of each of `columns`. The index in `FieldOrigin::Input` refers to a field of the chain's input.
    origins: Vec<FieldOrigin>,
    dependencies: ResponseDependencies,
    /// The indexes of the `columns` that the sink need not store. See `Processor::list_optional_fields`.
    optional_fields: Vec<usize>,
}

impl ProcessorChain {
    async fn new(
        stages: &[Stage],
        input: &Columns,
        build_context: BuildContext<'_>,
    ) -> Result<Self> {
        let BuildContext { job, database, secrets, registry } = build_context;
        let commands = registry.commands();
        let origins = (0..input.len()).map(FieldOrigin::Input).collect();
        let dependencies = ResponseDependencies::new(input.len());
        let mut chain = Self {
            processors: Vec::new(),
            columns: input.clone(),
            origins,
            dependencies,
            optional_fields: Vec::new(),
        };
        for Stage { processor_type, settings } in stages {
            let ProcessorType { build, .. } = processor_type.as_ref().ok_or_else(|| {
                settings
                    .table_error("a step can have only one aggregate; use a second step")
                    .with_code("aggregate_duplicate")
            })?;
            let processor =
                build(&Setup { job, settings, input: &chain.columns, secrets, commands }, database)
                    .await?;
            if let Some(api) = processor.api() {
                check_credentials(api, secrets)?;
            }
            chain.push_processor(processor);
        }
        Ok(chain)
    }

    fn push_processor(&mut self, processor: Box<dyn Processor>) {
        self.origins = self.trace_origins(&*processor);
        self.optional_fields = self.trace_optional_fields(&*processor);
        self.dependencies.add_processor(&*processor);
        self.columns = processor.columns().clone();
        self.processors.push(processor);
    }

    /// Returns the origins of the fields of `processor`, which follows this chain.
    fn trace_origins(&self, processor: &dyn Processor) -> Vec<FieldOrigin> {
        let trace_field =
            |(field, column): (usize, &Column)| match processor.get_field_origin(field) {
                Some(origin) => self.trace_origin(origin),
                None => {
                    let input = self
                        .columns
                        .iter()
                        .position(|input| (&input.name, input.kind) == (&column.name, column.kind));
                    match input.map(|input| self.origins[input]) {
                        None | Some(FieldOrigin::Computed) => FieldOrigin::Computed,
                        Some(_) => FieldOrigin::Copied,
                    }
                }
            };
        processor.columns().iter().enumerate().map(trace_field).collect()
    }

    /// Turns an `origin` that is relative to this chain's output into one that is relative to its input.
    fn trace_origin(&self, origin: FieldOrigin) -> FieldOrigin {
        match origin {
            FieldOrigin::Input(field) => {
                self.origins.get(field).copied().unwrap_or(FieldOrigin::Computed)
            }
            other => other,
        }
    }

    fn calls_out(&self) -> bool {
        self.processors.iter().any(|processor| processor.calls_out())
    }

    /// Returns the number of processors that ran. If `calls` is `None`, stops before the first processor that has side
    /// effects.
    async fn process(&self, batch: &mut RowBatch, calls: Option<&Calls>) -> Result<usize> {
        let calling_processor_count =
            self.processors.iter().filter(|processor| processor.calls_out()).count();
        let mut calling_index = 0;
        for (processor_index, processor) in self.processors.iter().enumerate() {
            let row_ids = match (processor.calls_out(), calls) {
                (false, _) => Vec::new(),
                (true, None) => return Ok(processor_index),
                (true, Some(calls)) => {
                    let row_ids =
                        batch.compute_row_ids(calling_index + 1, processor.is_idempotent());
                    let rows =
                        row_ids.iter().copied().zip(batch.item_indexes().iter().copied()).collect();
                    let calling_processor = CallingProcessor {
                        index: calling_index,
                        count: calling_processor_count,
                        is_idempotent: processor.is_idempotent(),
                    };
                    calls.items.begin_processor(calling_processor, batch.item_count(), rows);
                    calling_index += 1;
                    row_ids
                }
            };
            let outcomes =
                processor.process(batch.take_rows(), Context { calls, row_ids: &row_ids }).await?;
            batch.record_filtered_items(&outcomes, || {
                self.dependencies.find_independent_callers(processor_index)
            });
            batch.apply_processor_outcomes(outcomes)?;
        }
        Ok(self.processors.len())
    }
}
