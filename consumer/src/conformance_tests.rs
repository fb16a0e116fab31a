//! Runs the harness on the built-in connectors, and on connectors that violate their contracts.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use async_trait::async_trait;
use chunkline_connector::Harness;
use chunkline_connector::sink::{self, Commit, ItemOutcome, Sink, SinkBatch, UnwrittenItems};
use chunkline_connector::source::{self, Boundary, PagedSource, Partitioned};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Columns, Key, Row, Type};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::Registry;

#[tokio::test]
async fn the_sql_source_conforms() {
    let harness = Harness::new(Registry::default()).with_sql(
        "CREATE TABLE numbers (id INTEGER PRIMARY KEY); INSERT INTO numbers VALUES (-4), (0), (1), (5), (9)",
    );
    for partition in ["'range'", "{ modulo = 3 }"] {
        let settings = format!("{{ type = 'sql', table = 'numbers', partition = {partition} }}");
        assert_eq!(harness.read(&settings).await.unwrap().len(), 5);
    }
}

#[tokio::test]
async fn the_file_source_conforms() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("input.csv");
    std::fs::write(&path, "name,amount\na,1\nb,2\nc,3\n").unwrap();
    let settings = format!("{{ type = 'file', path = '{}', header = true }}", path.display());
    assert_eq!(Harness::new(Registry::default()).read(&settings).await.unwrap().len(), 3);
}

#[tokio::test]
async fn the_sql_sink_conforms() {
    let harness = Harness::new(Registry::default()).with_sql(
        "CREATE TABLE output (id INTEGER PRIMARY KEY, amount INTEGER CHECK (amount > 0))",
    );
    for mode in ["mode = 'insert'", "mode = 'upsert', key = 'id'"] {
        let settings = format!("{{ type = 'sql', table = 'output', {mode} }}");
        let rows = [(1, 5), (2, -5), (3, 7)]
            .map(|(id, amount): (i64, i64)| vec![id.into(), amount.into()]);
        let columns = [("id", Type::Integer), ("amount", Type::Integer)];
        let outcomes = harness.write(&settings, &columns, rows.into()).await.unwrap();
        assert_eq!(Vec::from_iter(outcomes.keys()), [&1]);
        assert!(matches!(outcomes[&1], ItemOutcome::Failed(_)));
    }
}

#[derive(Deserialize, JsonSchema)]
struct NoOptions {}

/// Rejects every item after its first write, as a destination with a unique constraint and no upsert would.
struct WriteOnceSink(AtomicBool);

#[async_trait]
impl Sink for WriteOnceSink {
    async fn write(&self, batch: &SinkBatch<'_>, _: &mut Commit<'_>) -> Result<UnwrittenItems> {
        let is_repeated = self.0.swap(true, Relaxed);
        let rejected_items = batch.list_items().into_iter().filter(|_| is_repeated);
        Ok(rejected_items
            .map(|item| (item.index, ItemOutcome::Failed(Error::item("duplicate"))))
            .collect())
    }
}

#[tokio::test]
async fn a_sink_that_rejects_a_repeated_write_is_detected() {
    async fn build_sink(_: NoOptions, _: &sink::Setup<'_>) -> Result<WriteOnceSink> {
        Ok(WriteOnceSink(false.into()))
    }
    let harness = Harness::new(Registry::default().sink("once", build_sink));
    let result =
        harness.write("{ type = 'once' }", &[("id", Type::Integer)], vec![vec![1.into()]]).await;
    assert_eq!(result.unwrap_err().code(), Some("sink_not_idempotent"));
}

/// Has the keys 1 to 3, but its only range ends at 2.
struct TruncatedSource(Columns);

#[async_trait]
impl PagedSource for TruncatedSource {
    type Key = i64;

    fn columns(&self) -> &Columns {
        &self.0
    }

    fn identity(&self) -> String {
        "three keys".to_owned()
    }

    fn as_partitioned(&self) -> Option<&dyn Partitioned> {
        Some(self)
    }

    async fn page(&self, after: Option<i64>) -> Result<Vec<(i64, Row)>> {
        Ok((after.unwrap_or(0) + 1..=3).map(|key| (key, Row::new())).collect())
    }
}

#[async_trait]
impl Partitioned for TruncatedSource {
    async fn get_next_boundary(&self, _: Option<&Key>, _: u64) -> Result<Option<Boundary>> {
        Ok(Some(Boundary { through: 2.into(), is_last: true }))
    }
}

#[tokio::test]
async fn ranges_that_omit_an_item_are_detected() {
    async fn open_source(_: NoOptions, _: &source::Setup<'_>) -> Result<TruncatedSource> {
        Ok(TruncatedSource(Columns::default()))
    }
    let harness = Harness::new(Registry::default().source("truncated", open_source));
    let error = harness.read("{ type = 'truncated' }").await.unwrap_err();
    assert_eq!(error.code(), Some("source_partitions_invalid"));
}
