//! Models each sink mode, and compares the actual sink rows with the result of the expected writes.

use std::collections::BTreeSet;

use crate::model::row::{Row, SinkRow};
use crate::model::scenario::{Scenario, SinkMode};
use crate::model::schema::list_initial_sink_rows;

/// The expected write of one item. Exactly one of `rows` is written once, by one of the runs in `run_indexes`.
#[derive(Debug)]
pub(super) struct ExpectedWrite {
    /// The versions that a run may have read. All have the same id and account.
    pub rows: Vec<Row>,
    pub run_indexes: Vec<usize>,
    /// Whether the item may also have had no effect, as in a run that was cancelled.
    pub is_optional: bool,
}

/// Returns a description of the first sink key whose rows cannot result from any allowed combination of `writes`.
pub(super) fn find_mismatch(
    scenario: &Scenario,
    writes: &[ExpectedWrite],
    sink: &[SinkRow],
) -> Option<String> {
    let get_key =
        |row: &SinkRow| if scenario.sink.is_keyed_by_id() { row.id } else { Some(row.account) };
    let get_write_key = |write: &ExpectedWrite| get_key(&SinkRow::from(&write.rows[0]));
    let initial_rows = list_initial_sink_rows(scenario);
    let keys: BTreeSet<_> = sink
        .iter()
        .chain(&initial_rows)
        .map(get_key)
        .chain(writes.iter().map(get_write_key))
        .collect();
    keys.into_iter().find_map(|key| {
        let select_rows =
            |rows: &[SinkRow]| rows.iter().filter(|row| get_key(row) == key).copied().collect();
        let mut actual: Vec<_> = select_rows(sink);
        actual.sort();
        let writes: Vec<_> = writes.iter().filter(|write| get_write_key(write) == key).collect();
        let search =
            WriteSearch { scenario, initial_rows: select_rows(&initial_rows), actual_rows: actual };
        (!search.has_matching_choice(&writes, &mut Vec::new())).then(|| {
            let expected: String = writes.iter().map(|write| format_write(write)).collect();
            format!(
                "key {key:?} has {:?}\nexpected the result of these writes:{expected}",
                search.actual_rows
            )
        })
    })
}

fn format_write(ExpectedWrite { rows, run_indexes, is_optional }: &ExpectedWrite) -> String {
    let revisions: Vec<_> = rows.iter().map(|row| row.revision).collect();
    let suffix = if *is_optional { ", or not at all" } else { "" };
    format!(
        "\n  id {} in one of the revisions {revisions:?} by one of the runs {run_indexes:?}{suffix}",
        rows[0].id
    )
}

/// A depth-first search for a (run, row version) choice per write that reproduces the actual rows of one sink key.
struct WriteSearch<'a> {
    scenario: &'a Scenario,
    initial_rows: Vec<SinkRow>,
    actual_rows: Vec<SinkRow>,
}

impl WriteSearch<'_> {
    fn has_matching_choice(
        &self,
        writes: &[&ExpectedWrite],
        chosen_rows: &mut Vec<(usize, Row)>,
    ) -> bool {
        let Some((write, remaining_writes)) = writes.split_first() else {
            return self.apply_rows(chosen_rows.clone()) == self.actual_rows;
        };
        // The choice of run matters only for an idempotent sink, where it determines which write is last.
        let run_count =
            if self.scenario.sink.is_idempotent() { write.run_indexes.len() } else { 1 };
        for row in write.rows.iter().filter(|row| !row.is_invalid()) {
            for run_index in write.run_indexes.iter().take(run_count) {
                chosen_rows.push((*run_index, *row));
                if self.has_matching_choice(remaining_writes, chosen_rows) {
                    return true;
                }
                chosen_rows.pop();
            }
        }
        write.is_optional && self.has_matching_choice(remaining_writes, chosen_rows)
    }

    /// Applies the items sequentially: by run, and in source order within a run.
    fn apply_rows(&self, mut items: Vec<(usize, Row)>) -> Vec<SinkRow> {
        items.sort_by_key(|(run_index, row)| (*run_index, row.id, row.revision));
        let mut rows = self.initial_rows.clone();
        for run_items in items.chunk_by(|left, right| left.0 == right.0) {
            rows.extend(run_items.iter().map(|(_, row)| self.to_sink_row(row)));
            if self.scenario.has_newer {
                // The sort is stable, so among rows of equal `priority` the last written is still applied last.
                rows.sort_by_key(|row| row.priority);
            }
            if self.scenario.sink != SinkMode::Insert {
                rows =
                    Vec::from_iter(rows.into_iter().reduce(|old, new| self.merge_rows(old, new)));
            }
        }
        rows.sort();
        rows
    }

    fn to_sink_row(&self, row: &Row) -> SinkRow {
        match self.scenario.sink {
            SinkMode::Accumulate => SinkRow { id: None, coupon: None, ..row.into() },
            _ => row.into(),
        }
    }

    fn merge_rows(&self, old: SinkRow, new: SinkRow) -> SinkRow {
        if self.scenario.sink == SinkMode::Accumulate {
            return SinkRow {
                amount: old.amount.zip(new.amount).map(|(sum, term)| sum + term),
                revision: old.revision.zip(new.revision).map(|(sum, term)| sum + term),
                priority: old.priority.max(new.priority),
                ..new
            };
        }
        let existing_coupon = old.coupon.filter(|_| self.scenario.has_keep_existing);
        SinkRow { coupon: new.coupon.or(existing_coupon), ..new }
    }
}
