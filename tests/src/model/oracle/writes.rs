//! Computes the expected sink writes for each kind of source.

use super::Oracle;
use super::run::Run;
use super::sink::ExpectedWrite;
use super::source_log::{RowVersion, Tick};
use crate::model::scenario::SourceKind;

impl Oracle<'_> {
    pub(super) fn list_writes(&self) -> Vec<ExpectedWrite> {
        let rows = self.source.group_by_row();
        let runs = self.runs.iter().enumerate();
        // Truncating the sink removes the writes of the runs that had ended.
        let runs =
            runs.filter(|(_, run)| run.active_until > self.sink_cleared_at && !run.is_superseded);
        let versions = self.source.versions.iter();
        match self.scenario.source {
            SourceKind::File => {
                runs.flat_map(|(index, run)| self.list_file_writes(index, run)).collect()
            }
            SourceKind::Table => runs
                .flat_map(|(index, run)| {
                    rows.iter().filter_map(move |row| get_table_write(index, run, row))
                })
                .collect(),
            SourceKind::Delete | SourceKind::Mark => {
                versions.filter_map(|version| self.get_consumption_write(version)).collect()
            }
            SourceKind::Time => {
                (rows.iter().filter(|row| !self.is_unaccepted_duplicate(row[0], &rows)))
                    .filter_map(|row| self.get_window_write(row))
                    .collect()
            }
            SourceKind::Version => {
                versions.filter_map(|version| self.get_window_write(&[version])).collect()
            }
        }
    }

    fn list_file_writes(&self, run_index: usize, run: &Run) -> Vec<ExpectedWrite> {
        let mut writes = Vec::new();
        for (index, line) in run.lines.iter().enumerate() {
            let is_inherited = index < run.inherited_line_count;
            // Writing the earlier lines again is harmless in an idempotent sink.
            if line.day_index != run.day_index
                || line.is_excluded
                || (is_inherited && !self.scenario.sink.is_idempotent() && !run.may_repeat_lines)
            {
                continue;
            }
            let is_optional = !run.is_completed()
                || run.was_cleared_after_steps
                || (line.can_fail() && (is_inherited || !run.has_succeeded))
                || (is_inherited && self.sink_cleared_at > 0);
            writes.push(ExpectedWrite {
                rows: vec![*line],
                run_indexes: vec![run_index],
                is_optional,
            });
        }
        writes
    }

    fn get_consumption_write(&self, version: &RowVersion) -> Option<ExpectedWrite> {
        if !version.consumed_by.is_empty() || !self.scenario.has_deferred_cleanup() {
            return self.create_write(&[version], version.consumed_by.clone(), false);
        }
        // The commit precedes the clean-up, so a version that is not consumed may have been written.
        let run_indexes = version.list_possible_readers(&self.runs);
        let has_successor =
            self.source.versions.iter().any(|other| other.valid_from == version.valid_until);
        let may_have_been_written = if version.is_live() {
            run_indexes.iter().any(|index| !self.runs[*index].is_completed())
        } else {
            // A non-idempotent sink receives two versions of one row only if the user has accepted the conflicts.
            !has_successor
                || self.scenario.sink.is_idempotent()
                || self.conflicts_accepted_at > version.valid_until
        };
        self.create_write(&[version], run_indexes, true).filter(|_| may_have_been_written)
    }

    /// Returns the indexes of the completed runs that started after `version` was written.
    fn list_later_runs(&self, version: &RowVersion) -> impl Iterator<Item = usize> {
        (0..self.runs.len()).filter(|index| {
            let run = &self.runs[*index];
            run.day_index == version.row.day_index
                && run.completed_at.is_some()
                && run.read_horizon > version.valid_from
        })
    }

    /// Returns the index of the covering run: the first one that cannot complete until `version` has been read or
    /// reported as late.
    pub(super) fn find_covering_run(&self, version: &RowVersion) -> Option<usize> {
        self.list_later_runs(version).find(|index| !self.runs[*index].has_incomplete_predecessor)
    }

    /// Whether `version` changed the timestamp of an already written row, and the user has not accepted late items
    /// since.
    fn is_unaccepted_duplicate(&self, version: &RowVersion, rows: &[Vec<&RowVersion>]) -> bool {
        let is_written_predecessor = |row: &Vec<&RowVersion>| {
            row[0].row.id == version.row.id
                && row[0].valid_from < version.valid_from
                && self.get_window_write(row).is_some_and(|write| !write.is_optional)
        };
        version.row.has_updated_timestamp
            && self.late_items_accepted_at < version.valid_from
            && rows.iter().any(is_written_predecessor)
    }

    /// Returns the expected write of one item of a time or version source. `versions` has every version of one row for
    /// a time source, and a single version for a version source.
    fn get_window_write(&self, versions: &[&RowVersion]) -> Option<ExpectedWrite> {
        let (first, last) = (versions[0], versions[versions.len() - 1]);
        // After a run continues a cancelled window, a row with a changed timestamp can fail the next run before it
        // reads anything. The last possible reader is then the covering run, not the first later run.
        let has_moved_row =
            self.source.versions.iter().any(|version| version.row.has_updated_timestamp);
        let last_reader_index = if first.row.is_late || has_moved_row {
            self.find_covering_run(first)
        } else {
            self.list_later_runs(first).next()
        };
        let is_version_source = self.scenario.source == SourceKind::Version;
        let may_have_read = |(index, run): &(usize, &Run)| {
            // The overlap of a version source lets a later run read a row again.
            let is_in_range =
                is_version_source || last_reader_index.is_none_or(|last| *index <= last);
            run.day_index == first.row.day_index
                && run.active_until > first.valid_from
                && is_in_range
        };
        let run_indexes: Vec<_> =
            self.runs.iter().enumerate().filter(may_have_read).map(|(index, _)| index).collect();

        let is_accepted_as_late =
            first.row.is_late && self.late_items_accepted_at > first.valid_from;
        let is_required = self.find_covering_run(first).is_some_and(|covering_index| {
            // A command that was already running when the row was written may have read it and reported its failure.
            let was_running = |index: &usize| self.runs[*index].started_at < first.valid_from;
            let mut reader_indexes = (self.list_later_runs(first))
                .chain(run_indexes.iter().copied().filter(was_running))
                .filter(|index| *index <= covering_index);
            let may_have_failed = versions.iter().any(|version| version.row.can_fail())
                && reader_indexes.any(|index| !self.runs[index].has_succeeded);
            let run = &self.runs[covering_index];
            last.valid_until > run.active_until && !may_have_failed && !is_accepted_as_late
        });
        let mut write = self.create_write(versions, run_indexes, !is_required)?;
        if is_version_source {
            // The versions of a row apply in the order of their revisions, whichever runs read them.
            write.run_indexes = vec![first.row.revision as usize];
        }
        Some(write)
    }

    fn create_write(
        &self,
        versions: &[&RowVersion],
        run_indexes: Vec<usize>,
        is_optional: bool,
    ) -> Option<ExpectedWrite> {
        let iter_runs = || run_indexes.iter().map(|index| &self.runs[*index]);
        let cleared_at = self.sink_cleared_at;
        if versions[0].row.is_excluded || iter_runs().all(|run| run.active_until < cleared_at) {
            return None;
        }
        // A run that completes after the sink was cleared must still have all of its rows in the sink.
        let may_have_been_cleared = iter_runs().any(|run| {
            run.started_at < cleared_at
                && (run.was_cleared_after_steps
                    || run.completed_at.is_none_or(|completed_at| completed_at < cleared_at))
        });
        let rows = versions.iter().map(|version| version.row).collect();
        Some(ExpectedWrite { rows, is_optional: is_optional || may_have_been_cleared, run_indexes })
    }
}

/// Returns the expected write of one table row by `run`. A table is not read from a snapshot, so the run may read any
/// of `versions` that was current before it completed.
fn get_table_write(run_index: usize, run: &Run, versions: &[&RowVersion]) -> Option<ExpectedWrite> {
    let list_versions_until = |end_time: Tick| -> Vec<_> {
        let is_visible = |version: &&&RowVersion| {
            version.valid_until > run.started_at && version.valid_from < end_time
        };
        versions
            .iter()
            .filter(is_visible)
            .filter(|version| version.is_selected(run.day_index))
            .collect()
    };
    let first_completed_at = run.completed_at.unwrap_or(run.active_until);
    let can_fail =
        list_versions_until(first_completed_at).iter().any(|version| version.row.can_fail());
    let end_time = if can_fail { run.active_until } else { first_completed_at };
    let visible_versions = list_versions_until(end_time);
    let existed_throughout = visible_versions.first()?.valid_from < run.started_at
        && visible_versions.last()?.valid_until > end_time;
    Some(ExpectedWrite {
        rows: visible_versions.iter().map(|version| version.row).collect(),
        run_indexes: vec![run_index],
        is_optional: run.completed_at.is_none()
            || run.was_cleared_after_steps
            || !existed_throughout
            || (can_fail && !run.has_succeeded),
    })
}
