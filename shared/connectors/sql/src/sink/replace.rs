//! `mode = "replace"`: each chunk stages its rows in the ledger, and the publication writes them to the table.
//!
//! The old rows are deleted and the new ones inserted, unless a foreign key references the table. Its rows are then
//! merged by key, so that only rows whose keys are absent from the output are deleted.

use std::collections::BTreeSet;

use chunkline_connector::sink::{
    Commit, ItemOutcome, Publication, PublishContext, RowIds, SinkBatch, SinkChunk,
};
use chunkline_core::crash::crash_point;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::find_name;
use chunkline_core::message::DeferralState;
use chunkline_database::{
    ConflictPolicy, Connection, TemporaryIndex, WriteMode, WritePlan, WriteValidation,
};
use chunkline_job::SkipLimit;
use chunkline_ledger::{StagedPart, UnpublishedItem};
use itertools::Itertools;

use super::key_set::KeySet;
use super::merge::{KeyMerger, MergeRule, plan_update};
use super::publish::PublishingSink;
use super::scope_check::ScopeCheck;
use super::staged_parts::{list_item_rows, read_items, stage_items};
use super::write_set::select_fields;
use super::{SinkTable, WriteSet};

impl PublishingSink<'_> {
    pub(super) async fn stage_rows(
        &self,
        batch: &SinkBatch<'_>,
        commit: &mut Commit<'_>,
    ) -> Result<()> {
        for chunk in &batch.chunks {
            let items = list_item_rows(chunk).into_iter();
            let items = items.map(|(item, rows)| (chunk.get_key(item), rows)).collect_vec();
            stage_items(commit, chunk.number, &self.list_field_names(), &items).await?;
        }
        Ok(())
    }

    fn list_field_names(&self) -> Vec<String> {
        self.sink.fields.iter().map(|field| field.name.clone()).collect()
    }

    /// Returns the plan with the key by which rows are merged, or `None` if they can be deleted and inserted.
    pub(super) async fn plan_merge(
        &self,
        connection: &mut Connection,
    ) -> Result<Option<WritePlan>> {
        let WritePlan { table, targets, policy, .. } = &self.table.write_plan;
        let references = connection.list_incoming_references(table).await?;
        let find_field = |column: &usize| targets.iter().position(|target| target == column);
        let find_named_field = |name: &String| {
            let names = table.columns.iter().map(|target| target.column.name.as_str());
            find_field(&find_name(name, names).ok()??)
        };
        let primary_key: Option<Vec<_>> = table.primary_key.iter().map(find_field).collect();
        let referenced_keys =
            references.keys.iter().map(|names| names.iter().map(find_named_field).collect());
        let candidates = [Some(policy.key.clone())].into_iter().chain(referenced_keys);
        let key = candidates.chain([primary_key.clone()]).flatten().find(|key| !key.is_empty());

        let may_be_referenced = !references.keys.is_empty() || references.may_be_incomplete;
        if !may_be_referenced && policy.key.is_empty() {
            return Ok(None);
        }
        let Some(key) = key else {
            let reason = match references.keys.is_empty() {
                true => {
                    "the account cannot see whether a foreign key references the table (that needs SELECT on *.*)"
                }
                false => "a foreign key references the table",
            };
            return Err(Error::fatal(format!(
                "{reason}, and the step does not write its primary key, so every referenced row would be deleted; name \
                 unique fields in `key`"
            ))
            .with_code("sink_key_missing"));
        };
        let is_primary_key =
            primary_key.is_some_and(|fields| fields.iter().sorted().eq(key.iter().sorted()));
        let policy = ConflictPolicy { key, ..policy.clone() };
        let plan = connection.plan_write(table.clone(), targets.clone(), policy).await?;
        if !is_primary_key
            && let WriteValidation::MissingUniqueIndex(error) =
                connection.validate_write(&plan.with_mode(WriteMode::Upsert)).await?
        {
            return Err(Error::fatal(format!(
                "the table needs a primary key or unique index on exactly the `key` ({error})"
            ))
            .with_code("sink_unique_index_missing"));
        }
        if may_be_referenced && let Some(update_plan) = plan_update(&plan) {
            connection.validate_write(&update_plan).await?;
        }
        Ok(may_be_referenced.then_some(plan))
    }

    pub(super) async fn replace_rows(
        &self,
        commit: &mut Commit<'_>,
        context: &PublishContext<'_>,
    ) -> Result<Publication> {
        let may_become_empty =
            self.settings.allows_empty || !commit.transaction.has_rows_in(&self.scope).await?;
        let staged_count: u64 = context.parts.iter().map(|part| part.row_count).sum();
        if staged_count == 0 && !may_become_empty {
            return Ok(Publication {
                error: Some(self.build_empty_error()),
                ..Publication::default()
            });
        }

        let merge_plan = self.plan_merge(&mut commit.transaction).await?;
        let scope_check =
            ScopeCheck::new(self, &mut commit.transaction, merge_plan.as_ref()).await?;
        let mut publication = match merge_plan {
            Some(plan) => {
                let table = self.table.with_plan(plan);
                self.merge_rows(commit, context, &table, scope_check.as_ref()).await?
            }
            None => {
                commit.transaction.delete_unreferenced_rows(&self.scope).await?;
                let scope_check = scope_check.as_ref();
                let writer =
                    PartWriter { sink: self, table: self.table, scope_check, merger: None };
                writer.write_parts(commit, context).await?
            }
        };
        ScopeCheck::close(scope_check, &mut commit.transaction).await?;

        let unpublished_rows = publication.unpublished_items.iter().map(|item| item.row_count);
        let row_count = staged_count - unpublished_rows.sum::<u64>();
        publication.error = (row_count == 0 && !may_become_empty).then(|| self.build_empty_error());
        publication.summary = Some(format!("rows published to {}: {row_count}", self.table.name));
        Ok(publication)
    }

    async fn merge_rows(
        &self,
        commit: &mut Commit<'_>,
        context: &PublishContext<'_>,
        table: &SinkTable,
        scope_check: Option<&ScopeCheck>,
    ) -> Result<Publication> {
        let (plan, key) = (&table.write_plan, &table.write_plan.policy.key);
        let mut kept_keys = KeySet::create(&mut commit.transaction, "chunkline_kept", plan).await?;
        for part in context.parts.iter().copied() {
            let items = read_items(commit, part, &self.list_field_names()).await?;
            let rows = items.iter().flat_map(|(_, rows)| rows);
            let keys = rows.map(|row| select_fields(row, key)).collect_vec();
            kept_keys.add_keys(&mut commit.transaction, &keys).await?;
        }
        let transaction = &mut commit.transaction;
        let failed_keys = self.convert_source_keys(key, context.definition, context.failed_keys);
        kept_keys.add_keys(transaction, failed_keys.as_deref().unwrap_or_default()).await?;
        let missing_rows = failed_keys.map(|_| self.scope.select_missing(&kept_keys.table, None));

        // Deleting first frees unique values. A row of the same table may refer to a deleted one until it is updated.
        let deletes_first = plan.get_self_references().is_empty();
        if let Some(missing_rows) = missing_rows.as_ref().filter(|_| deletes_first) {
            self.delete_rows(transaction, missing_rows).await?;
        }
        let written_keys = transaction
            .create_temporary_table("chunkline_unique_keys", plan, key, TemporaryIndex::Unique)
            .await?;
        let merger = KeyMerger::new(plan, MergeRule::Overwrite { written_keys: &written_keys });
        let writer = PartWriter { sink: self, table, scope_check, merger: Some(&merger) };
        let mut publication = writer.write_parts(commit, context).await?;

        let transaction = &mut commit.transaction;
        match &missing_rows {
            None => publication.warning = Some(self.describe_postponed_deletion()),
            Some(_) if deletes_first || publication.count_failures() > context.max_failures => {}
            Some(missing_rows) => _ = self.delete_rows(transaction, missing_rows).await?,
        }
        transaction.drop_temporary_table(&kept_keys.table).await?;
        transaction.drop_temporary_table(&written_keys).await?;
        Ok(publication)
    }
}

/// Writes staged parts to the table.
struct PartWriter<'a> {
    sink: &'a PublishingSink<'a>,
    table: &'a SinkTable,
    scope_check: Option<&'a ScopeCheck>,
    merger: Option<&'a KeyMerger<'a>>,
}

impl PartWriter<'_> {
    /// Stops as soon as more than `context.max_failures` items have failed. An item whose parent is in a later part is
    /// deferred to another pass, for as long as a pass writes anything.
    async fn write_parts(
        &self,
        commit: &mut Commit<'_>,
        context: &PublishContext<'_>,
    ) -> Result<Publication> {
        let mut pending_parts = context.parts.iter().map(|part| (*part, None)).collect_vec();
        let (mut publication, mut failure_count, mut can_defer) = (Publication::default(), 0, true);
        while !pending_parts.is_empty() {
            let mut has_progress = false;
            for (part, indexes) in std::mem::take(&mut pending_parts) {
                let Some(max_failures) = context.max_failures.checked_sub(failure_count) else {
                    return Ok(publication);
                };
                let outcome = self
                    .write_part(commit, part, indexes.as_ref(), can_defer, max_failures)
                    .await?;
                has_progress |= outcome.has_progress;
                let items = outcome.unpublished_items;
                failure_count += items.iter().filter(|item| item.cause.is_some()).count() as u64;
                publication.unpublished_items.extend(items);
                if !outcome.deferred_indexes.is_empty() {
                    pending_parts.push((part, Some(outcome.deferred_indexes)));
                }
                crash_point("after-published-part");
            }
            can_defer = has_progress;
        }
        Ok(publication)
    }

    /// Writes the items of `part`, or only those at `indexes`.
    async fn write_part(
        &self,
        commit: &mut Commit<'_>,
        part: StagedPart,
        indexes: Option<&BTreeSet<usize>>,
        can_defer: bool,
        max_failures: u64,
    ) -> Result<PartOutcome> {
        let (mut items, mut rows, mut item_indexes) = (Vec::new(), Vec::new(), Vec::new());
        let (mut outcome, chunk) = (PartOutcome::default(), part.chunk);
        let staged_items = read_items(commit, part, &self.sink.list_field_names()).await?;
        for (index, (key, mut item_rows)) in staged_items.into_iter().enumerate() {
            items.push((key, 0));
            if indexes.is_some_and(|indexes| !indexes.contains(&index)) {
                continue;
            }
            // The table may have been altered since the rows were staged.
            match item_rows.iter_mut().try_for_each(|row| self.table.coerce_row(row)) {
                Ok(()) => {
                    item_indexes.extend(std::iter::repeat_n(index, item_rows.len()));
                    rows.extend(item_rows);
                }
                Err(error) => outcome.unpublished_items.push(UnpublishedItem {
                    chunk,
                    key: items[index].0.clone(),
                    row_count: item_rows.len() as u64,
                    cause: Some(error.to_string()),
                }),
            }
        }
        let chunks = [SinkChunk {
            number: chunk,
            is_retry: false,
            deferral: DeferralState { round: 0, is_allowed: can_defer },
            items: &items,
            rows: &rows,
            item_indexes: &item_indexes,
            unwritten_items: Vec::new(),
            row_ids: &NoRowIds,
        }];
        let mut write_set = WriteSet::new(&chunks, &SkipLimit::Items(max_failures));
        write_set.scope_check = self.scope_check;

        // PostgreSQL holds a lock for each savepoint until it is released, and the dead rows of a staging table until
        // it is truncated.
        let (transaction, plan) = (&mut commit.transaction, &self.table.write_plan);
        transaction.execute_script("SAVEPOINT part").await?;
        self.table.write_items_with(transaction, &mut write_set, self.merger).await?;
        transaction.advance_sequences(plan, &write_set.get_pending_rows()).await?;
        transaction.execute_script("RELEASE SAVEPOINT part").await?;
        let update_plan = self.merger.and_then(|_| plan_update(plan));
        transaction.truncate_staging_table(update_plan.as_ref().unwrap_or(plan)).await?;

        for (item, item_outcome) in &write_set.item_outcomes {
            let item = &write_set.items[*item];
            let cause = match item_outcome {
                ItemOutcome::Deferred => {
                    outcome.deferred_indexes.insert(item.index);
                    continue;
                }
                ItemOutcome::Failed(error) => Some(error.to_string()),
                ItemOutcome::Discarded => None,
            };
            let (key, row_count) = (items[item.index].0.clone(), item.rows.len() as u64);
            outcome.unpublished_items.push(UnpublishedItem { chunk, key, row_count, cause });
        }
        outcome.has_progress = outcome.deferred_indexes.len() < write_set.items.len();
        Ok(outcome)
    }
}

#[derive(Default)]
struct PartOutcome {
    unpublished_items: Vec<UnpublishedItem>,
    /// Indexes among the items of the part.
    deferred_indexes: BTreeSet<usize>,
    has_progress: bool,
}

/// A write to a table uses no row IDs.
struct NoRowIds;

impl RowIds for NoRowIds {
    fn compute_sink_row_ids(&self) -> Vec<u128> {
        Vec::new()
    }
}
