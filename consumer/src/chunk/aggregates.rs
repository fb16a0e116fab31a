//! The partial aggregates of one chunk, before their commit.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap, HashSet};

use chunkline_connector::sink::Sink;
use chunkline_connector::source::PushdownResult;
use chunkline_core::item::Aggregation;
use chunkline_ledger::ChunkResult;
use itertools::Itertools;

use super::writer::ChunkWriter;
use crate::pipeline::RowBatch;

#[derive(Clone)]
pub struct PartialAggregates<'a> {
    /// A batch with one item per group, whose rows are written to the sink.
    pub groups: RowBatch,
    /// The chunk's items. Empty if the source's database computed the groups.
    pub items: Cow<'a, RowBatch>,
    /// For each row of `items`, the index of its group.
    pub membership: Vec<usize>,
    pub aggregation: &'a Aggregation,
    /// Set if the source database computed the groups.
    pub pushdown_result: Option<&'a PushdownResult>,
}

impl PartialAggregates<'_> {
    /// Removes the input rows of each group that a processor filtered out. An item with no rows left counts as
    /// filtered.
    pub fn drop_filtered_groups(&mut self) {
        let written_groups: HashSet<usize> = self.groups.item_indexes().iter().copied().collect();
        if written_groups.len() < self.groups.item_count() && self.pushdown_result.is_none() {
            self.items
                .to_mut()
                .retain_rows(|row_index, _| written_groups.contains(&self.membership[row_index]));
            self.membership.retain(|group| written_groups.contains(group));
        }
    }

    /// Removes `changed_items` from their groups. No processor runs, so this can be called inside the commit
    /// transaction.
    pub fn exclude_changed_items(&mut self, changed_items: BTreeSet<usize>, sink: &dyn Sink) {
        let members = self.items.item_indexes().iter().zip(&self.membership);
        self.membership = members
            .filter(|(item, _)| !changed_items.contains(item))
            .map(|(_, group)| *group)
            .collect();
        self.items.to_mut().exclude_changed_items(changed_items);

        let (new_groups, new_membership) = self.aggregation.group_rows(self.items.rows());
        let measures: HashMap<_, _> = (self.membership.iter().zip(new_membership))
            .map(|(group, new_group)| (*group, &new_groups[new_group].measures))
            .collect();
        self.groups.retain_rows(|_, group| measures.contains_key(&group));
        self.groups.update_rows(|group, row| {
            let first_measure_index = row.len() - measures[&group].len();
            row[first_measure_index..].clone_from_slice(measures[&group]);
            Ok(())
        });
        self.groups.coerce_rows(sink);
    }

    /// Returns the chunk's result. Its item counts refer to the source items, and `rows_written` to the rows of
    /// `groups`.
    pub fn get_result(&self, writer: &ChunkWriter) -> ChunkResult {
        let mut result = writer.get_result(&self.items);
        let counts = &mut result.completion.counts;
        counts.rows_written = self.groups.rows().len() as u64;
        if let Some(PushdownResult { groups, .. }) = self.pushdown_result {
            counts.items_read = groups.iter().map(|group| group.row_count).sum();
            counts.items_done = self
                .groups
                .item_indexes()
                .iter()
                .dedup()
                .map(|group| groups[*group].row_count)
                .sum();
            counts.items_filtered = counts.items_read - counts.items_done;
        }
        result
    }
}
