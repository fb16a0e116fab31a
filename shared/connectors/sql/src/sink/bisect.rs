//! Writes a write set, and isolates rejected items by bisection so that the others are still written.

use std::collections::BTreeMap;

use chunkline_core::error::{Class, Error, Result};
use chunkline_core::item::{Row, Value};
use chunkline_database::{AssignedFields, Transaction, WritePlan, WriteResult};
use itertools::Itertools;

use super::merge::KeyMerger;
use super::parents::sort_parents_first;
use super::{ItemOutcome, SinkTable, WriteSet};

/// The staging table is truncated once it has more dead rows than this. Scanning this many costs less than one
/// statement's round trip, and truncating costs about twenty round trips.
const MAX_DEAD_STAGED_ROWS: usize = 1000;

impl SinkTable {
    /// Writes the pending items of `write_set`, and records an outcome for each that is not written. An item's rows are
    /// written atomically. Items that the database rejects or discards are found by bisection.
    pub(crate) async fn write_items(
        &self,
        transaction: &mut Transaction,
        write_set: &mut WriteSet<'_>,
    ) -> Result<()> {
        self.write_items_with(transaction, write_set, None).await
    }

    /// Like [`Self::write_items`]. If `merger` is set, it writes the rows and the table's write plan is not used
    /// directly.
    pub(super) async fn write_items_with(
        &self,
        transaction: &mut Transaction,
        write_set: &mut WriteSet<'_>,
        merger: Option<&KeyMerger<'_>>,
    ) -> Result<()> {
        let mut items = write_set.list_pending_items();
        if !self.write_plan.policy.has_combined_fields() && !write_set.superseded.rows.is_empty() {
            items.retain(|item| {
                !write_set.items[*item]
                    .rows
                    .clone()
                    .all(|row| write_set.superseded.rows.contains(&row))
            });
        }
        if items.is_empty() {
            return Ok(());
        }
        transaction.execute_script("SAVEPOINT written").await?;
        if !self.write_plan.get_self_references().is_empty() {
            items = sort_parents_first(self, transaction, write_set, items).await?;
        }

        let masked_rows = write_set.build_masked_rows();
        let (mut pending_batches, mut dead_row_count, mut savepoint_includes_staging_table) =
            (vec![items], 0, false);
        while let Some(mut items) = pending_batches.pop() {
            if items.is_empty() {
                continue;
            }
            let rows = write_set.list_rows(&items);
            dead_row_count += rows.len();
            let error =
                match self.write_rows(transaction, write_set, &rows, &masked_rows, merger).await {
                    Ok(WriteResult::Unmatched(unmatched_indexes)) => {
                        for (item, row) in unmatched_indexes.into_iter().map(|index| rows[index]) {
                            write_set.item_outcomes.insert(
                                item,
                                ItemOutcome::Failed(self.build_no_match_error(write_set.rows[row])),
                            );
                        }
                        items.retain(|item| !write_set.item_outcomes.contains_key(item));
                        pending_batches.push(items);
                        continue;
                    }
                    Ok(WriteResult::PartlyDiscarded) if items.len() > 1 => None,
                    Ok(result) => {
                        if result == WriteResult::Discarded {
                            write_set.item_outcomes.extend(
                                items.into_iter().map(|item| (item, ItemOutcome::Discarded)),
                            );
                        }
                        if !pending_batches.is_empty() {
                            transaction
                                .execute_script("RELEASE SAVEPOINT written; SAVEPOINT written")
                                .await?;
                        }
                        continue;
                    }
                    Err(error) if error.class() == Class::Item => Some(error),
                    Err(error) => return Err(error.at(format!("cannot write to `{}`", self.name))),
                };

            transaction.execute_script("ROLLBACK TO written").await?;
            // The first rollback always enters this branch, so that the staging table exists before the new savepoint
            // and later rollbacks do not drop it.
            if dead_row_count > MAX_DEAD_STAGED_ROWS || !savepoint_includes_staging_table {
                transaction.truncate_staging_table(&self.write_plan).await?;
                transaction.execute_script("RELEASE SAVEPOINT written; SAVEPOINT written").await?;
                (dead_row_count, savepoint_includes_staging_table) = (0, true);
            }
            pending_batches.extend(split_items(write_set, items, error));
        }
        Ok(())
    }

    /// Writes `rows`, which are pairs of an item index and a row index in `write_set`, without their superseded values.
    /// The indexes in `WriteResult::Unmatched` refer to `rows`.
    async fn write_rows(
        &self,
        transaction: &mut Transaction,
        write_set: &mut WriteSet<'_>,
        rows: &[(usize, usize)],
        masked_rows: &BTreeMap<usize, Row>,
        merger: Option<&KeyMerger<'_>>,
    ) -> Result<WriteResult> {
        let is_superseded = |(_, row): &(usize, usize)| write_set.superseded.rows.contains(row);
        let values = rows
            .iter()
            .map(|(_, row)| masked_rows.get(row).unwrap_or(write_set.rows[*row]))
            .collect_vec();
        if let Some(scope_check) = write_set.scope_check {
            let unmasked_values = rows.iter().map(|(_, row)| write_set.rows[*row]).collect_vec();
            scope_check.check_rows(transaction, &unmasked_values).await?;
        }
        if let Some(merger) = merger {
            return merger.write_rows(transaction, rows, &values).await;
        }
        if let Some(key) = write_set.generated_key {
            let (result, keys) =
                transaction.insert_returning_keys(&self.write_plan, key, &values).await?;
            write_set.generated_keys.resize(write_set.rows.len(), Value::Null);
            rows.iter().zip(keys).for_each(|((_, row), key)| write_set.generated_keys[*row] = key);
            return Ok(result);
        }
        if write_set.superseded.rows.is_empty() || !rows.iter().any(is_superseded) {
            return transaction.write(&self.write_plan, &values).await;
        }

        let build_write_plan = |assigned_fields| {
            let mut write_plan: WritePlan = self.write_plan.clone();
            write_plan.assigned = assigned_fields;
            write_plan
        };
        // Superseded rows still add to totals and fill `keep_existing` columns. This statement has every key, so
        // the locks are still taken in key order.
        let has_combined_fields = self.write_plan.policy.has_combined_fields();
        if has_combined_fields {
            let result =
                transaction.write(&build_write_plan(AssignedFields::Combined), &values).await?;
            if result != WriteResult::Complete {
                return Ok(result);
            }
        }
        let current_indexes = rows.iter().positions(|row| !is_superseded(row)).collect_vec();
        let current_rows = current_indexes.iter().map(|index| values[*index]).collect_vec();
        if current_rows.is_empty() {
            return Ok(WriteResult::Complete);
        }
        Ok(
            match transaction
                .write(&build_write_plan(AssignedFields::Replaced), &current_rows)
                .await?
            {
                WriteResult::Unmatched(unmatched_indexes) => WriteResult::Unmatched(
                    unmatched_indexes.into_iter().map(|index| current_indexes[index]).collect(),
                ),
                WriteResult::Discarded if has_combined_fields => WriteResult::PartlyDiscarded,
                result => result,
            },
        )
    }

    fn build_no_match_error(&self, row: &Row) -> Error {
        let key = self.describe_key(
            &self.write_plan.policy.key,
            self.write_plan.policy.key.iter().map(|field| &row[*field]),
        );
        Error::item(format!("`{}` has no row with {key} to update", self.name))
    }
}

/// Fails, defers or halves `items` after their write was rolled back. `error` is `None` if the write was partly
/// discarded. Returns the lists of items to try next, in reverse order, for pushing onto a stack.
fn split_items(
    write_set: &mut WriteSet<'_>,
    mut items: Vec<usize>,
    error: Option<Error>,
) -> Vec<Vec<usize>> {
    match (&items[..], error) {
        ([item], Some(error)) => {
            write_set.item_outcomes.insert(*item, ItemOutcome::Failed(error));
            write_set.failure_budget = write_set.failure_budget.saturating_sub(1);
            Vec::new()
        }
        (_, Some(_))
            if write_set.failure_budget == 0
                && items.iter().any(|item| write_set.can_defer(*item)) =>
        {
            let deferred_items =
                items.extract_if(.., |item| write_set.can_defer(*item)).collect_vec();
            write_set
                .item_outcomes
                .extend(deferred_items.into_iter().map(|item| (item, ItemOutcome::Deferred)));
            vec![items]
        }
        _ => vec![items.split_off(items.len() / 2), items],
    }
}
