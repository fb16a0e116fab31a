//! An in-memory model of the valid states of the source, the sink and the runs. It uses no Chunkline code.
//!
//! It is notified of every write of the application and every command. From the database it reads only what a crash
//! makes nondeterministic: which runs exist, their status, and which source rows were deleted or marked.

mod command;
mod run;
mod sink;
mod source_log;
mod writes;

pub use command::{Command, Recovery, Target};
pub use run::LedgerRun;
pub use source_log::SourceLog;

use super::history::SchemaChange;
use super::report::{Failure, FailureKind};
use super::row::SinkRow;
use super::scenario::{Scenario, SinkMode, SourceKind};
use crate::TransportKind;
use command::Expectation;
use run::{FileChange, Run};
use source_log::{RowVersion, Tick};

pub struct Oracle<'a> {
    scenario: &'a Scenario,
    pub source: SourceLog,
    /// Sorted by start time.
    runs: Vec<Run>,
    /// The prediction for the current command, or for the last one if none is running.
    expectation: Expectation,
    successful_run_index: usize,
    sink_cleared_at: Tick,
    /// The time of the last table change that may cause Chunkline to reject an unfinished run.
    table_changed_at: Tick,
    late_items_accepted_at: Tick,
    conflicts_accepted_at: Tick,
}

impl<'a> Oracle<'a> {
    pub fn new(scenario: &'a Scenario) -> Self {
        Self {
            scenario,
            source: SourceLog::default(),
            runs: Vec::new(),
            expectation: Expectation::default(),
            successful_run_index: 0,
            sink_cleared_at: 0,
            table_changed_at: 0,
            late_items_accepted_at: 0,
            conflicts_accepted_at: 0,
        }
    }

    pub fn record_schema_change(&mut self, change: SchemaChange, is_during_command: bool) {
        let now = self.source.advance_clock();
        match change {
            SchemaChange::TruncateSink | SchemaChange::RecreateSink => {
                (self.sink_cleared_at, self.table_changed_at) = (now, now);
                for run in self.runs.iter_mut().filter(|run| run.completed_at.is_none()) {
                    run.was_cleared_after_steps |= run.record.incomplete_step_count == 0;
                }
            }
            SchemaChange::Vacuum(_) => {}
            SchemaChange::AddColumn if !is_during_command => {}
            _ => self.table_changed_at = now,
        }
    }

    pub fn has_new_epoch(&self, records: &[LedgerRun]) -> bool {
        let is_known = |record: &LedgerRun| {
            self.runs
                .iter()
                .any(|run| (&run.record.id, run.record.epoch) == (&record.id, record.epoch))
        };
        !records.iter().all(is_known)
    }

    pub fn observe_runs(&mut self, records: Vec<LedgerRun>) -> Result<(), Failure> {
        let now = self.source.advance_clock();
        for record in records {
            let known_index = self.runs.iter().rposition(|run| run.record.id == record.id);
            let was_executed = known_index.is_none_or(|index| {
                let known_record = &self.runs[index].record;
                // `cancel` also changes the epoch, but does not execute the run.
                known_record.epoch != record.epoch && record.status != "cancelled"
            });
            let index = match known_index {
                // The oracle models appended lines as a new run, even if the ledger reopens the previous run.
                Some(index)
                    if !(was_executed
                        && self.runs[index].has_succeeded
                        && self.expectation.file_change.is_some()) =>
                {
                    index
                }
                _ => self.add_run(record.clone())?,
            };
            let run = &mut self.runs[index];
            // A consumer may commit the queued chunks of a run that has no producer.
            if was_executed || run.is_unfinished() {
                run.active_until = now;
            }
            run.record = record;
            if run.is_completed() {
                run.completed_at.get_or_insert(now);
            }
            if was_executed {
                run.last_executed_at = self.expectation.began_at;
                self.record_file_content(index);
            }
        }
        Ok(())
    }

    /// Returns the new run's index.
    fn add_run(&mut self, record: LedgerRun) -> Result<usize, Failure> {
        let Expectation {
            began_at,
            day,
            run_index,
            file_change,
            may_start_run,
            must_start_run,
            ..
        } = self.expectation;
        if !may_start_run {
            return Err(Failure::new(
                FailureKind::UnexpectedRun,
                format!("the command started run {}", record.id),
            ));
        }
        let mut run = Run::new(record, began_at);
        run.has_incomplete_predecessor = !self.runs.iter().all(Run::is_completed);
        if let Some(index) =
            run_index.filter(|_| !must_start_run && file_change == Some(FileChange::Appended))
        {
            run.lines = self.runs[index].lines.clone();
            run.inherited_line_count = run.lines.len();
            run.may_repeat_lines = self.runs[index].active_until < self.sink_cleared_at;
        }
        let is_repetition = must_start_run && !self.scenario.source.is_incremental();
        if is_repetition && self.scenario.sink == SinkMode::Accumulate {
            let lines = self.source.list_live_rows();
            for earlier_run in
                self.runs.iter_mut().filter(|earlier_run| earlier_run.day_index == day)
            {
                earlier_run.is_superseded |=
                    FileChange::classify(earlier_run, &lines) != FileChange::Replaced;
            }
        }
        self.runs.push(run);
        Ok(self.runs.len() - 1)
    }

    fn record_file_content(&mut self, run_index: usize) {
        if self.scenario.source != SourceKind::File {
            return;
        }
        let (run, lines) = (&mut self.runs[run_index], self.source.list_live_rows());
        let inherited_count = run.inherited_line_count;
        if lines.get(..inherited_count) != run.lines.get(..inherited_count) {
            run.inherited_line_count = 0;
        }
        run.lines = lines;
    }

    /// `rows` are the id and revision of each source row that is neither deleted nor marked.
    pub fn observe_source(&mut self, rows: &[(i64, i64)]) -> Result<(), Failure> {
        let now = self.source.advance_clock();
        let began_at = self.expectation.began_at;
        for version in self.source.versions.iter_mut().filter(|candidate| candidate.is_live()) {
            let row = version.row;
            if rows.contains(&(row.id, row.revision)) {
                continue;
            }
            let mut run_indexes = version.list_possible_readers(&self.runs);
            // In the ledger's database, the commit itself deletes or marks the row.
            if !self.scenario.has_deferred_cleanup() {
                run_indexes.retain(|index| self.runs[*index].active_until > began_at);
            }
            if !self.scenario.source.consumes_rows() || row.is_invalid() || run_indexes.is_empty() {
                return Err(Failure::new(FailureKind::LostSourceRow, format!("{row:?}")));
            }
            (version.valid_until, version.consumed_by) = (now, run_indexes);
        }
        Ok(())
    }

    fn check_consumption(&self, run: &Run) -> Result<(), Failure> {
        // A changed row is processed again immediately, or by the next run if the source is in another database.
        let must_be_consumed = |version: &&RowVersion| {
            let is_deferred = self.scenario.has_deferred_cleanup();
            let written_at = if is_deferred { version.valid_from } else { version.inserted_at };
            version.is_live() && version.is_selected(run.day_index) && written_at < run.read_horizon
        };
        match self
            .source
            .versions
            .iter()
            .find(must_be_consumed)
            .filter(|_| self.scenario.source.consumes_rows())
        {
            Some(version) => {
                Err(Failure::new(FailureKind::UnconsumedSourceRow, format!("{:?}", version.row)))
            }
            None => Ok(()),
        }
    }

    pub fn check_sink(&self, sink: &[SinkRow]) -> Result<(), Failure> {
        match sink::find_mismatch(self.scenario, &self.list_writes(), sink) {
            Some(message) => Err(Failure::new(FailureKind::WrongSink, message)),
            None => Ok(()),
        }
    }

    /// Checks that `summary` has the row count and revision sum of `sink`, unless another run or a truncation may have
    /// changed the sink since the summary step.
    pub fn check_summary(&self, sink: &[SinkRow], summary: &[(i64, i64)]) -> Result<(), Failure> {
        let run = &self.runs[self.successful_run_index];
        let mut other_runs = self.runs.iter().filter(|other| other.record.id != run.record.id);
        let has_executed_summary = run.started_at == self.expectation.began_at
            || matches!(self.expectation.target, Target::FromStep(_));
        let has_other_writer = if has_executed_summary {
            self.scenario.transport_kind == TransportKind::Rabbit
                && other_runs.any(Run::is_unfinished)
        } else {
            self.sink_cleared_at > run.started_at
                || other_runs.any(|other| other.active_until > run.started_at)
        };
        let expected = (sink.len() as i64, sink.iter().filter_map(|row| row.revision).sum());
        if has_other_writer || summary == [expected] {
            return Ok(());
        }
        Err(Failure::new(
            FailureKind::StaleSummary,
            format!("expected {expected:?}, found {summary:?}"),
        ))
    }

    /// Returns the ids of the unfinished runs of `day`, or of any day for an incremental job, which has only one active
    /// run at a time.
    pub fn list_unfinished_runs(&self, day: usize) -> Vec<String> {
        let runs = self
            .runs
            .iter()
            .filter(|run| run.day_index == day || self.scenario.source.is_incremental());
        runs.filter(|run| run.is_unfinished()).map(|run| run.record.id.clone()).collect()
    }

    pub fn list_runs_with_failed_items(&self) -> Vec<String> {
        let runs = self.runs.iter().filter(|run| run.is_completed() && !run.has_succeeded);
        runs.filter(|run| self.has_failing_row(run)).map(|run| run.record.id.clone()).collect()
    }

    /// Returns the latest run of `day`, unless it is cancelled or another run has to finish first.
    fn find_continuable_run(&self, day: usize) -> Option<&Run> {
        let run =
            self.runs.iter().rfind(|run| run.day_index == day).filter(|run| !run.is_cancelled())?;
        self.list_unfinished_runs(day).iter().all(|id| *id == run.record.id).then_some(run)
    }

    pub fn find_run_key(&self, day: usize) -> Option<String> {
        self.find_continuable_run(day)?.record.key.clone()
    }

    pub fn find_resumable_run(&self, day: usize) -> Option<String> {
        self.find_continuable_run(day).map(|run| run.record.id.clone())
    }

    /// Returns the ids of the rows that the next run of `day` is likely to read.
    pub fn list_pending_row_ids(&self, day: usize) -> Vec<i64> {
        let has_cursor = matches!(self.scenario.source, SourceKind::Time | SourceKind::Version);
        let versions = self
            .source
            .versions
            .iter()
            .filter(|version| version.is_live() && version.is_selected(day));
        versions
            .filter(|version| !has_cursor || self.find_covering_run(version).is_none())
            .map(|version| version.row.id)
            .collect()
    }
}
