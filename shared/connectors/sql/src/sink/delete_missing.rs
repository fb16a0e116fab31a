//! `delete_missing`: each chunk upserts its rows and stages their keys, and the publication deletes all other keys.
//!
//! If the source is incremental by version, the producer stages the source keys. Each chunk then stages only the keys
//! of its filtered-out items, and the publication also deletes the rows with those keys.

use std::collections::HashSet;

use chunkline_connector::sink::{
    Commit, ItemIndex, ItemOutcome, Publication, PublishContext, SinkBatch, UnwrittenItems,
};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Key, Row};
use chunkline_ledger::{SOURCE_KEYS_CHUNK, ScopeEvent};
use itertools::Itertools;

use super::key_set::KeySet;
use super::publish::PublishingSink;
use super::scope_check::ScopeCheck;
use super::staged_parts::{list_item_rows, read_items, stage_items};
use super::write_set::select_fields;
use super::{TableWriter, WriteSet};

impl PublishingSink<'_> {
    pub(super) async fn upsert_and_stage_keys(
        &self,
        writer: &TableWriter,
        batch: &SinkBatch<'_>,
        commit: &mut Commit<'_>,
    ) -> Result<UnwrittenItems> {
        let mut write_set = WriteSet::new(&batch.chunks, &self.sink.skip_limit);
        let scope_check = ScopeCheck::new(self, &mut commit.transaction, None).await?;
        write_set.scope_check = scope_check.as_ref();
        commit.transaction.execute_script("SAVEPOINT unscoped").await?;
        let mut unwritten_items = writer.write_items(self.table, commit, &mut write_set).await?;

        // The lock is taken after the write, so that commits overlap.
        let scope_names = self.get_scope_names();
        if commit.lock_scope(&scope_names).await?.have_published {
            // A newer run has made the table complete. These rows could restore keys that it has deleted.
            commit.transaction.execute_script("ROLLBACK TO unscoped").await?;
            unwritten_items.clear();
        } else {
            commit.record_scope_event(&scope_names, ScopeEvent::Write).await?;
        }
        ScopeCheck::close(scope_check, &mut commit.transaction).await?;
        self.stage_keys(batch, &unwritten_items, commit).await?;
        Ok(unwritten_items)
    }

    async fn stage_keys(
        &self,
        batch: &SinkBatch<'_>,
        unwritten_items: &UnwrittenItems,
        commit: &mut Commit<'_>,
    ) -> Result<()> {
        for (chunk_index, chunk) in batch.chunks.iter().enumerate() {
            let mut items: Vec<(&Key, Vec<Row>)> = Vec::new();
            if self.settings.is_incremental {
                let unfiltered_items: HashSet<_> =
                    chunk.item_indexes.iter().chain(&chunk.unwritten_items).collect();
                let filtered_items =
                    (0..chunk.items.len()).filter(|item| !unfiltered_items.contains(item));
                items.extend(filtered_items.map(|item| (chunk.get_key(item), Vec::new())));
            } else {
                for (item, rows) in list_item_rows(chunk) {
                    let outcome = unwritten_items.get(&ItemIndex { chunk: chunk_index, item });
                    if matches!(outcome, None | Some(ItemOutcome::Discarded)) {
                        let keys = rows.iter().map(|row| select_fields(row, &self.sink.policy.key));
                        items.push((chunk.get_key(item), keys.collect()));
                    }
                }
            }
            let items = items.iter().map(|(key, rows)| (*key, &rows[..])).collect_vec();
            stage_items(commit, chunk.number, &self.list_key_names(), &items).await?;
        }
        Ok(())
    }

    fn list_key_names(&self) -> Vec<String> {
        self.sink.policy.key.iter().map(|field| self.sink.fields[*field].name.clone()).collect()
    }

    pub(super) async fn delete_missing_rows(
        &self,
        commit: &mut Commit<'_>,
        context: &PublishContext<'_>,
    ) -> Result<Publication> {
        let write_plan = &self.table.write_plan;
        let convert_keys = |source_keys: &[Key]| {
            self.convert_source_keys(&write_plan.policy.key, context.definition, source_keys)
        };
        let Some(failed_keys) = convert_keys(context.failed_keys) else {
            let warning = Some(self.describe_postponed_deletion());
            return Ok(Publication { warning, ..Publication::default() });
        };
        let transaction = &mut commit.transaction;
        let mut kept_keys = KeySet::create(transaction, "chunkline_kept", write_plan).await?;
        let mut removed_keys = KeySet::create(transaction, "chunkline_removed", write_plan).await?;
        kept_keys.add_keys(transaction, &failed_keys).await?;
        for part in context.parts.iter().copied() {
            let (key_set, keys) = if part.chunk == SOURCE_KEYS_CHUNK {
                let source_keys: Vec<Key> = commit.read_staged_part(part).await?;
                (&mut kept_keys, convert_keys(&source_keys))
            } else {
                let items = read_items(commit, part, &self.list_key_names()).await?;
                let (source_keys, rows): (Vec<_>, Vec<_>) = items.into_iter().unzip();
                match self.settings.is_incremental {
                    true => (&mut removed_keys, convert_keys(&source_keys)),
                    false => (&mut kept_keys, Some(rows.into_iter().flatten().collect())),
                }
            };
            let keys = keys.ok_or_else(|| Error::fatal("the sink's key is not the source's"))?;
            key_set.add_keys(&mut commit.transaction, &keys).await?;
        }

        let (transaction, mut publication) = (&mut commit.transaction, Publication::default());
        if kept_keys.is_empty
            && !self.settings.allows_empty
            && transaction.has_rows_in(&self.scope).await?
        {
            publication.error = Some(self.build_empty_error());
        } else {
            let removed_table = (!removed_keys.is_empty).then_some(&removed_keys.table);
            let missing_rows = self.scope.select_missing(&kept_keys.table, removed_table);
            let row_count = self.delete_rows(transaction, &missing_rows).await?;
            publication.summary =
                Some(format!("missing rows deleted from {}: {row_count}", self.table.name));
        }
        transaction.drop_temporary_table(&kept_keys.table).await?;
        transaction.drop_temporary_table(&removed_keys.table).await?;
        Ok(publication)
    }
}
