//! Every version of every source row, with the logical times between which it was current.

use super::run::Run;
use crate::model::row::Row;

/// A logical timestamp, unique to each write, command and observation.
pub type Tick = u64;

pub(super) struct RowVersion {
    pub row: Row,
    /// When the first version of this row was written. A row that reuses a deleted row's key is a new row.
    pub inserted_at: Tick,
    pub valid_from: Tick,
    /// `Tick::MAX` for the current version.
    pub valid_until: Tick,
    /// If the row was deleted or marked in this version, the indexes of the runs that may have done so.
    pub consumed_by: Vec<usize>,
}

impl RowVersion {
    pub fn is_live(&self) -> bool {
        self.valid_until == Tick::MAX
    }

    /// Returns the indexes of the runs that select this version and were active while it was current.
    pub fn list_possible_readers(&self, runs: &[Run]) -> Vec<usize> {
        let may_have_read = |run: &Run| {
            self.is_selected(run.day_index)
                && run.started_at < self.valid_until
                && run.active_until > self.valid_from
        };
        (0..runs.len()).filter(|index| may_have_read(&runs[*index])).collect()
    }

    pub fn is_selected(&self, day_index: usize) -> bool {
        self.row.day_index == day_index && !self.row.is_excluded
    }
}

#[derive(Default)]
pub struct SourceLog {
    clock: Tick,
    pub(super) versions: Vec<RowVersion>,
}

impl SourceLog {
    pub(super) fn advance_clock(&mut self) -> Tick {
        self.clock += 1;
        self.clock
    }

    /// Records an insert, or an update if a live row has this id.
    pub fn record_write(&mut self, row: Row) {
        let now = self.advance_clock();
        let inserted_at = self.end_live_version(row.id, now).unwrap_or(now);
        let consumed_by = Vec::new();
        self.versions.push(RowVersion {
            row,
            inserted_at,
            valid_from: now,
            valid_until: Tick::MAX,
            consumed_by,
        });
    }

    pub fn record_deletion(&mut self, id: i64) {
        let now = self.advance_clock();
        self.end_live_version(id, now);
    }

    /// Ends the current version of row `id` at `now`. Returns the row's `inserted_at`, or `None` if it is not live.
    fn end_live_version(&mut self, id: i64, now: Tick) -> Option<Tick> {
        let version = self
            .versions
            .iter_mut()
            .find(|candidate| candidate.row.id == id && candidate.is_live())?;
        version.valid_until = now;
        Some(version.inserted_at)
    }

    /// Returns the current version of each live row, sorted by id.
    pub fn list_live_rows(&self) -> Vec<Row> {
        let mut rows: Vec<_> = self
            .versions
            .iter()
            .filter(|version| version.is_live())
            .map(|version| version.row)
            .collect();
        rows.sort_by_key(|row| row.id);
        rows
    }

    /// Returns the rows that a run deleted or marked, except those whose id a live row reuses.
    pub fn list_consumed_rows(&self) -> Vec<Row> {
        let live_rows = self.list_live_rows();
        let consumed_rows = self
            .versions
            .iter()
            .filter(|version| !version.consumed_by.is_empty())
            .map(|version| version.row);
        consumed_rows.filter(|row| live_rows.iter().all(|live_row| live_row.id != row.id)).collect()
    }

    /// Returns the versions of each row, oldest first.
    pub(super) fn group_by_row(&self) -> Vec<Vec<&RowVersion>> {
        let first_versions =
            self.versions.iter().filter(|version| version.valid_from == version.inserted_at);
        let list_versions = |first: &RowVersion| {
            self.versions
                .iter()
                .filter(|version| version.inserted_at == first.inserted_at)
                .collect()
        };
        first_versions.map(list_versions).collect()
    }

    pub fn contains_id(&self, id: i64) -> bool {
        self.versions.iter().any(|version| version.row.id == id)
    }

    pub fn get_max_id(&self) -> i64 {
        self.versions.iter().map(|version| version.row.id).max().unwrap_or(0)
    }

    pub fn get_next_revision(&self) -> i64 {
        self.versions.len() as i64 + 1
    }
}
