//! The `mongodb` source and sink, on a real server.

mod consuming;
mod markers;
mod pushdown;
mod reading;
mod runs;
mod settings;
mod sharded;
mod sink;
mod statistics;
mod versions;

use std::sync::Arc;

use bson::{Bson, Document};
use chunkline_connector::source::{self, PinnedSchema, Source};
use chunkline_core::bounds::Bounds;
use chunkline_core::error::Result;
use chunkline_core::item::{Item, Key};
use chunkline_core::secret::{Secret, Secrets};
use chunkline_job::{Job, JobFile};
use chunkline_ledger::Attempt;
use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind, block_on_cleanup};
use mongodb::{Client, Collection, Database};

use crate::consuming::{consume_items, read_versions};
use crate::fixtures::source::{build_full_range, read_items};

/// A test environment with its own MongoDB database, which has the collection `test_result`.
struct MongoFixture {
    env: TestEnvironment,
    url: String,
    database: Database,
    source_collection: Collection<Document>,
}

impl MongoFixture {
    async fn new() -> Self {
        Self::with_environment(
            TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await,
        )
        .await
    }

    async fn with_environment(mut env: TestEnvironment) -> Self {
        let url = env.mongodb_url();
        env.set_variable("CHUNKLINE_SECRET_MONGO_URL", &url);
        let database = connect_database(&url).await;
        database.create_collection("test_result").await.unwrap();
        Self { env, url, source_collection: database.collection("test_result"), database }
    }

    async fn insert_documents(&self, documents: impl IntoIterator<Item = Document>) {
        self.source_collection.insert_many(documents).await.unwrap();
    }

    async fn count_documents(&self, filter: Document) -> u64 {
        self.source_collection.count_documents(filter).await.unwrap()
    }

    /// `lines` is appended to the source's TOML table, and may start further tables. `parameter` is the value of `x`.
    fn build_job(&self, lines: &str, parameter: &str) -> Result<Job> {
        let text = format!(
            "name = 'test'\nparams = {{ x = {{}} }}\n{}",
            build_step("sink = { type = 'sql', table = 'out' }", lines)
        );
        let file = JobFile { path: self.env.directory().join("job.toml"), text };
        Job::new(file, &[("x".to_owned(), parameter.to_owned())])
    }

    async fn open_job_source(&self, job: &Job) -> Result<Arc<dyn Source>> {
        let secrets = Secrets::Static([("mongo_url".to_owned(), Secret::new(&self.url))].into());
        let chunk_step = job.steps[0].as_chunk_step().unwrap();
        source::open(
            chunkline_mongodb::register(chunkline_connector::Connectors::default()).sources(),
            job,
            chunk_step,
            &self.env.database,
            &secrets,
            PinnedSchema::default(),
        )
        .await
    }

    async fn open_source(&self, lines: &str) -> Arc<dyn Source> {
        let source = self.open_job_source(&self.build_job(lines, "").unwrap()).await.unwrap();
        source.check().await.unwrap();
        source
    }

    async fn get_validation_error(&self, lines: &str, parameter: &str) -> String {
        let validation =
            async { self.open_job_source(&self.build_job(lines, parameter)?).await?.check().await };
        validation.await.unwrap_err().to_string()
    }
}

impl Drop for MongoFixture {
    fn drop(&mut self) {
        let url = self.env.get_variable("CHUNKLINE_SECRET_MONGO_URL");
        block_on_cleanup(async { connect_database(url).await.drop().await.unwrap() });
    }
}

async fn connect_database(url: &str) -> Database {
    Client::with_uri_str(url).await.unwrap().default_database().unwrap()
}

fn build_step(settings: &str, source: &str) -> String {
    format!(
        "[[steps]]\nname = 'read'\n{settings}\n[steps.source]\ntype = 'mongodb'\n\
         url = '${{secrets.mongo_url}}'\ncollection = 'test_result'\n{source}"
    )
}

async fn crash_run_at(env: &TestEnvironment, point: &str) {
    let producer = env.start_run_with_crash_point(point, &[]);
    producer.wait_for_exit().await.assert_crashed_at(point.split(':').next().unwrap());
}

fn parse_decimal(text: &str) -> Bson {
    Bson::Decimal128(text.parse().unwrap())
}

fn collect_keys(items: &[Item]) -> Vec<Key> {
    items.iter().map(|item| item.key.clone()).collect()
}

/// Returns the key ranges of `size` items that cover `source`.
async fn plan_ranges(source: &Arc<dyn Source>, size: u64) -> Vec<Bounds> {
    let (mut start_exclusive, mut ranges) = (None, Vec::new());
    while let Some(boundary) = source
        .as_partitioned()
        .unwrap()
        .get_next_boundary(start_exclusive.as_ref(), size)
        .await
        .unwrap()
    {
        ranges.push(Bounds::range(
            start_exclusive.replace(boundary.through.clone()),
            Some(boundary.through),
        ));
    }
    ranges
}

#[track_caller]
fn assert_contains(message: &str, text: &str) {
    assert!(message.contains(text), "{text:?} is not in: {message}");
}
