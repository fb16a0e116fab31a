//! A test harness that runs a source, a processor or a sink without a server.

mod partitions;
mod write;

use std::collections::BTreeMap;
use std::sync::Arc;

use chunkline_api_client::{ApiClient, Calls};
use chunkline_core::bounds::Bounds;
use chunkline_core::error::{Class, Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_core::item::{Column, Columns, Item, Row, Type};
use chunkline_core::secret::{Secret, Secrets};
use chunkline_database::{Database, Lock};
use chunkline_job::{ChunkStep, Job, JobFile};
use chunkline_ledger::Ledger;
use itertools::Itertools;
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;

use crate::Connectors;
use crate::processor::{Context, Outcome, Setup};
use crate::source::{self, PinnedSchema, SourceStream};

/// Builds a connector from its settings, as a job would, and runs it. API calls go through the real API
/// client, with a temporary SQLite file as the ledger.
pub struct Harness {
    connectors: Connectors,
    secrets: BTreeMap<String, Secret>,
    apis: String,
    setup_script: String,
}

impl Harness {
    pub fn new(connectors: impl Into<Connectors>) -> Self {
        Self {
            connectors: connectors.into(),
            secrets: BTreeMap::new(),
            apis: String::new(),
            setup_script: String::new(),
        }
    }

    pub fn secret(mut self, name: &str, value: &str) -> Self {
        self.secrets.insert(name.to_owned(), Secret::new(value));
        self
    }

    /// Adds `[apis.NAME]` with these settings, such as `base_url = "http://127.0.0.1:8080"`.
    pub fn api(mut self, name: &str, settings: &str) -> Self {
        self.apis += &format!("[apis.{name}]\n{settings}\n");
        self
    }

    /// Adds SQL statements that run in the temporary database before each connector is built.
    pub fn with_sql(mut self, script: &str) -> Self {
        self.setup_script += &format!("{script};\n");
        self
    }

    /// Reads all items of the source with these `settings`, an inline table such as `{ type = "days" }`. Fails if the
    /// items differ when the source is read in two key ranges (as in a resumed run) or by key (as in a retry). For a
    /// partitioned source, it also fails unless the planned ranges cover every item exactly once.
    pub async fn read(&self, settings: &str) -> Result<Vec<Item>> {
        let TestSetup { job, database, secrets, _temp_directory } =
            &self.create_setup(&format!("sink = {{}}\nsource = {settings}")).await?;
        let source_types = self.connectors.sources();
        let source = source::open(
            source_types,
            job,
            get_chunk_step(job),
            database,
            secrets,
            PinnedSchema::default(),
        )
        .await?;
        source.check().await?;
        let (source, _page_directory) = match source.as_listing() {
            Some(listing) => {
                let (listing, directory) = listing.fetch_preview(job, None).await?;
                (Arc::new(listing) as Arc<dyn source::Source>, Some(directory))
            }
            None => (source, None),
        };
        let read_items = |bounds| SourceStream::start(&source, bounds).collect_items();

        let items = read_items(Bounds::range(None, None)).await?;
        partitions::check_coverage(&source, &items).await?;
        let Some(middle_item) = items.get(items.len() / 2) else { return Ok(items) };
        let mut items_by_range =
            read_items(Bounds::range(None, Some(middle_item.key.clone()))).await?;
        items_by_range
            .extend(read_items(Bounds::range(Some(middle_item.key.clone()), None)).await?);
        let sampled_items = items.iter().step_by(2).cloned().collect_vec();
        let items_by_key =
            read_items(Bounds::Keys(sampled_items.iter().map(|item| item.key.clone()).collect()))
                .await?;
        // Compares the `Debug` output, so that NaN equals itself.
        match format!("{:?}", [&items_by_range, &items_by_key])
            == format!("{:?}", [&items, &sampled_items])
        {
            true => Ok(items),
            false => Err(Error::fatal(
                "the source returns different items when it is read by key range or by key than when it is read in full",
            )),
        }
    }

    /// Runs the processor with these `settings`, an inline table, on one chunk of `rows`, and returns the outcomes.
    pub async fn process(
        &self,
        settings: &str,
        columns: &[(&str, Type)],
        rows: Vec<Row>,
    ) -> Result<Vec<Outcome>> {
        let TestSetup { job, database, secrets, _temp_directory } = &self
            .create_setup(&format!("sink = {{}}\nsource = {{}}\nprocessors = [{settings}]"))
            .await?;
        let (processor_type, settings) =
            &get_chunk_step(job).processors[0].select_by_type(self.connectors.processors())?;
        let input: &Columns =
            &columns.iter().map(|(name, data_type)| Column::new(*name, *data_type)).collect();
        let setup = Setup { job, settings, input, secrets, commands: self.connectors.commands() };
        let processor = (processor_type.build)(&setup, database).await?;

        let api_client = ApiClient::with_secrets(
            Ledger::open(database).await?,
            Secrets::Static(self.secrets.clone()),
        )?;
        let execution = StepExecutionId { run: job.name.clone(), step: 1, epoch: 1 };
        let calls = Calls::new(&api_client, &execution, 1, CancellationToken::new());
        let row_ids = &(0..rows.len() as u128).collect_vec();
        // As in a real run, only a processor with side effects gets the API client.
        let calls = processor.calls_out().then_some(&calls);
        let outcomes = processor.process(rows, Context { calls, row_ids }).await?;
        match outcomes.len() == row_ids.len() {
            true => Ok(outcomes),
            false => Err(Error::fatal(format!(
                "the processor returned {} outcomes for {} rows; expected one outcome per row",
                outcomes.len(),
                row_ids.len()
            ))),
        }
    }

    async fn create_setup(&self, step: &str) -> Result<TestSetup> {
        let text = format!("name = 'test'\n{}[[steps]]\nname = 'test'\n{step}", self.apis);
        let path = std::path::absolute("test.toml")
            .map_err(|error| Error::from_source(Class::Fatal, error))?;
        let job = Job::with_params(Arc::new(JobFile { path, text }), BTreeMap::new())?;
        let temp_directory =
            TempDir::new().map_err(|error| Error::from_source(Class::Fatal, error))?;
        let database = Database::open(&format!(
            "sqlite://{}",
            temp_directory.path().join("test.db").display()
        ))
        .await?;
        if !self.setup_script.is_empty() {
            let mut transaction = database.begin(Lock::Exclusive("harness")).await?;
            transaction.execute_script(&self.setup_script).await?;
            transaction.commit().await?;
        }
        Ok(TestSetup {
            job,
            database,
            secrets: Secrets::Static(self.secrets.clone()),
            _temp_directory: temp_directory,
        })
    }
}

struct TestSetup {
    job: Job,
    database: Database,
    secrets: Secrets,
    _temp_directory: TempDir,
}

fn get_chunk_step(job: &Job) -> &ChunkStep {
    job.steps[0].as_chunk_step().expect("the step has a source and a sink")
}
