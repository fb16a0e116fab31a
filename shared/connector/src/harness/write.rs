//! The conformance check of a sink.

use std::collections::BTreeMap;

use chunkline_core::error::{Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_core::item::{Column, Columns, Key, Row, Type};
use chunkline_core::message::DeferralState;
use chunkline_database::Constraints;
use chunkline_ledger::{
    ChunkStepDefinition, Ledger, ReadMode, RemoteDatabase, StepDefinition, UnpublishedItem,
};
use itertools::Itertools;

use super::{Harness, TestSetup, get_chunk_step};
use crate::processor::FieldOrigin;
use crate::sink::{
    ItemIndex, ItemOutcome, OpenContext, Publication, PublishContext, Publisher, RowIds, Setup,
    SinkBatch, SinkChunk,
};

impl Harness {
    /// Writes `rows`, one for each item, to the sink with these `settings`: an inline table, or an array of them for
    /// several sinks. Returns the outcome of each unwritten item by its index in `rows`. That index is also the item's
    /// row ID.
    ///
    /// The batch is written twice, as after a crash: the first transaction is rolled back, and the second commits.
    /// Fails unless both writes return the same outcomes, and the outcomes are valid for the batch. The caller should
    /// then assert that an external destination has each row once. If the sink has a `Publisher`, `publish` is also
    /// called twice, with a rollback in between.
    pub async fn write(
        &self,
        settings: &str,
        columns: &[(&str, Type)],
        rows: Vec<Row>,
    ) -> Result<BTreeMap<usize, ItemOutcome>> {
        let setting_name = if settings.starts_with('[') { "sinks" } else { "sink" };
        let TestSetup { job, database, secrets, _temp_directory } =
            &self.create_setup(&format!("source = {{}}\n{setting_name} = {settings}")).await?;
        let step = get_chunk_step(job);
        let first_sink =
            step.sinks.first().ok_or_else(|| Error::fatal("`settings` lists no sink"))?;
        let (sink_type, settings) = &first_sink.select_by_type(self.connectors.sinks())?;
        let input: &Columns =
            &columns.iter().map(|(name, data_type)| Column::new(*name, *data_type)).collect();
        let origins = &(0..input.len()).map(FieldOrigin::Input).collect_vec();
        let sink =
            (sink_type.build)(&Setup { job, step, settings, input, origins, secrets, database })
                .await?;
        let ledger = Ledger::open(database).await?;
        let remote = match sink.database_url() {
            Some(url) => Some(RemoteDatabase::connect(url, &job.file, secrets).await?),
            None => None,
        };
        let database = remote.as_ref().map_or(database, |remote| &remote.database);
        for table in sink.list_tables() {
            if !table.validate_table(database).await? {
                table.create_if_missing(database, &Constraints::default()).await?;
            }
        }
        let mut sink_storage_ids = Vec::new();
        if let Some(external) = sink.as_external() {
            if !external.connect_and_validate(secrets).await? {
                external.create_if_missing().await?;
            }
            sink_storage_ids.push(external.get_storage_id().await?);
        }

        let execution = ledger.start_run_if_first(job, None, 1, &[]).await?;
        let execution = execution.expect("a new ledger has no other run").with_step(1);
        if let Some(remote) = &remote {
            remote.prepare_tables().await?;
            ledger.open_fence(remote, &execution, &job.name).await?;
        }
        let definition = &ChunkStepDefinition { sink_storage_ids, ..build_definition(input) };
        ledger
            .enter_step(&execution, &StepDefinition::ChunkStep(definition.clone().into()), None)
            .await?;
        let context = OpenContext {
            database,
            step_name: &job.steps[0].name,
            definition,
            is_aggregated: false,
            can_groups_share_key: false,
        };
        sink.open(&context).await?;

        let items = (0..rows.len() as i64).map(|index| (Key::from(index), 0)).collect_vec();
        let (mut outcomes, mut coerced_rows, mut item_indexes) =
            (BTreeMap::new(), Vec::new(), Vec::new());
        for (item, mut row) in rows.into_iter().enumerate() {
            match sink.coerce_row(&mut row) {
                Ok(()) => {
                    coerced_rows.push(row);
                    item_indexes.push(item);
                }
                Err(error) => _ = outcomes.insert(item, ItemOutcome::Failed(error)),
            }
        }
        let row_ids = IndexRowIds(&item_indexes);
        let chunk = SinkChunk {
            number: 1,
            is_retry: false,
            deferral: DeferralState::default(),
            items: &items,
            rows: &coerced_rows,
            item_indexes: &item_indexes,
            unwritten_items: outcomes.keys().copied().collect(),
            row_ids: &row_ids,
        };
        let batch = SinkBatch { chunks: vec![chunk] };

        let begin_commit =
            || ledger.begin_commit_and_claim(&execution, remote.as_ref(), &job.name, &[]);
        let (mut commit, _) = begin_commit().await?;
        let first_outcomes = sink.write(&batch, &mut commit).await?;
        commit.transaction.rollback().await?;
        let (mut commit, _) = begin_commit().await?;
        let second_outcomes = sink.write(&batch, &mut commit).await?;
        commit.transaction.commit().await?;

        if first_outcomes != second_outcomes {
            return Err(Error::fatal(format!(
                "the sink returned {first_outcomes:?}, and {second_outcomes:?} for the same batch after a rollback"
            )).with_code("sink_not_idempotent"));
        }
        for (index @ ItemIndex { chunk, item }, outcome) in second_outcomes {
            if chunk != 0 || !item_indexes.contains(&item) || outcome == ItemOutcome::Deferred {
                return Err(Error::fatal(format!(
                    "the sink returned {outcome:?} for {index:?}, which the batch does not allow"
                ))
                .with_code("sink_outcome_invalid"));
            }
            outcomes.insert(item, outcome);
        }
        if let Some(publisher) = sink.as_publisher() {
            let failed_keys = outcomes.keys().map(|item| items[*item].0.clone()).collect_vec();
            let publication =
                publish_twice(&ledger, &execution, publisher, definition, &failed_keys).await?;
            for UnpublishedItem { key, cause, .. } in publication.unpublished_items {
                let outcome = cause.map_or(ItemOutcome::Discarded, |cause| {
                    ItemOutcome::Failed(Error::item(cause))
                });
                outcomes.extend(
                    items.iter().position(|item| item.0 == key).map(|item| (item, outcome)),
                );
            }
        }
        Ok(outcomes)
    }
}

/// Publishes twice, as after a crash: the first transaction is rolled back, and the second commits.
async fn publish_twice(
    ledger: &Ledger,
    execution: &StepExecutionId,
    publisher: &dyn Publisher,
    definition: &ChunkStepDefinition,
    failed_keys: &[Key],
) -> Result<Publication> {
    let mut commit = ledger.begin_commit(execution).await?;
    let parts = &commit.list_staged_parts().await?;
    let context = PublishContext { definition, parts, failed_keys, max_failures: u64::MAX };
    let first_publication = publisher.publish(&mut commit, &context).await?;
    commit.transaction.rollback().await?;
    let mut commit = ledger.begin_commit(execution).await?;
    let mut publication = publisher.publish(&mut commit, &context).await?;
    commit.transaction.commit().await?;
    if first_publication.unpublished_items != publication.unpublished_items {
        return Err(Error::fatal(
            "the sink rejected other items when it published again after a rollback",
        )
        .with_code("sink_not_idempotent"));
    }
    publication.error.take().map_or(Ok(publication), Err)
}

/// Uses each row's item index as its ID.
struct IndexRowIds<'a>(&'a [usize]);

impl RowIds for IndexRowIds<'_> {
    fn compute_sink_row_ids(&self) -> Vec<u128> {
        self.0.iter().map(|item| *item as u128).collect()
    }
}

fn build_definition(columns: &Columns) -> ChunkStepDefinition {
    ChunkStepDefinition {
        source: "the test rows".to_owned(),
        sink: "the tested sink".to_owned(),
        identity: None,
        window: None,
        key_name: "index".to_owned(),
        columns: columns.clone(),
        read_mode: ReadMode::Producer,
        cleanup_mode: None,
        source_marker: None,
        sink_storage_ids: Vec::new(),
        verifies_sink: true,
        consumes_filtered: false,
        is_hosted: true,
        is_listing: false,
        samples_chunks: false,
    }
}
