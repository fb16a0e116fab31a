//! Writes rows by key: inserts those with a new key, and updates or skips the others. Unlike an upsert, it matches only
//! by `key` in every database, and never deletes or reinserts a row that a foreign key references.

use std::collections::HashSet;

use chunkline_core::error::{Error, Result};
use chunkline_core::item::Row;
use chunkline_database::{Transaction, WriteMode, WritePlan, WriteResult};
use itertools::Itertools;

use super::ignore::KeyOwners;
use super::write_set::select_fields;

pub(super) struct KeyMerger<'a> {
    insert_plan: WritePlan,
    /// `None` if every field is in the key.
    update_plan: Option<WritePlan>,
    rule: MergeRule<'a>,
}

pub(super) enum MergeRule<'a> {
    /// A row overwrites the stored one. A key that is already in this temporary table is an item error.
    Overwrite { written_keys: &'a WritePlan },
    /// A row overwrites only the row of a later item of its run.
    KeepFirst(&'a KeyOwners),
}

/// Returns the plan that updates the rows of `write_plan` by key, unless every field is in the key.
pub(super) fn plan_update(write_plan: &WritePlan) -> Option<WritePlan> {
    (write_plan.policy.key.len() < write_plan.targets.len())
        .then(|| write_plan.with_mode(WriteMode::Update))
}

impl<'a> KeyMerger<'a> {
    pub fn new(write_plan: &WritePlan, rule: MergeRule<'a>) -> Self {
        let insert_plan = write_plan.with_mode(WriteMode::Insert);
        Self { insert_plan, update_plan: plan_update(write_plan), rule }
    }

    /// Writes `values`. `rows[i]` is the (item index, row index) of `values[i]` in the write set.
    pub async fn write_rows(
        &self,
        transaction: &mut Transaction,
        rows: &[(usize, usize)],
        values: &[&Row],
    ) -> Result<WriteResult> {
        let key = &self.insert_plan.policy.key;
        let keys = values.iter().map(|row| select_fields(row, key)).collect_vec();
        let existing_indexes: HashSet<_> = transaction
            .find_existing_keys(&self.insert_plan, key, &keys)
            .await?
            .into_iter()
            .collect();
        let written_indexes = match self.rule {
            MergeRule::Overwrite { written_keys } => {
                transaction.write(written_keys, &keys.iter().collect_vec()).await?;
                (0..rows.len()).collect()
            }
            MergeRule::KeepFirst(owners) => owners.select_rows(rows, &existing_indexes),
        };
        let select_values = |is_existing: bool| {
            let indexes = written_indexes.iter().copied();
            let indexes = indexes.filter(|index| existing_indexes.contains(index) == is_existing);
            indexes.map(|index| values[index]).collect_vec()
        };
        // An update may free a unique value for a new row, or need a new row as its parent.
        let mut writes = [
            (self.update_plan.as_ref(), select_values(true)),
            (Some(&self.insert_plan), select_values(false)),
        ];
        if !self.insert_plan.get_self_references().is_empty() {
            writes.reverse();
        }

        let (mut is_complete, mut discarded_count) = (true, 0);
        for (plan, values) in writes {
            let Some(plan) = plan.filter(|_| !values.is_empty()) else { continue };
            match transaction.write(plan, &values).await? {
                WriteResult::Complete => continue,
                WriteResult::Discarded => discarded_count += values.len(),
                WriteResult::PartlyDiscarded => {}
                WriteResult::Unmatched(_) => {
                    return Err(Error::transient("another session deleted a row during the write"));
                }
            }
            is_complete = false;
        }
        if let (true, MergeRule::KeepFirst(owners)) = (is_complete, &self.rule) {
            owners.record_rows(written_indexes.iter().map(|index| rows[*index].1));
        }
        Ok(match is_complete {
            true => WriteResult::Complete,
            false if discarded_count == rows.len() => WriteResult::Discarded,
            false => WriteResult::PartlyDiscarded,
        })
    }
}
