//! Predicts a command's allowed outcomes from the existing runs, and checks its exit code against them.

use nix::sys::signal::Signal;
use serde_json::{Deserializer, Value};

use super::Oracle;
use super::run::{FileChange, Run};
use super::source_log::{RowVersion, Tick};
use crate::ProcessOutput;
use crate::model::history::Interruption;
use crate::model::report::{Failure, FailureKind};
use crate::model::row::Row;
use crate::model::scenario::{SinkMode, SourceKind};

const ACCEPT_LATE_ITEMS: &str = "--accept-late-items";
const ACCEPT_CONFLICTS: &str = "--accept-conflicts";

/// The codes of the errors that `ACCEPT_LATE_ITEMS` turns into warnings.
const LATE_ITEM_CODES: [&str; 4] =
    ["item_time_moved", "late_items", "window_incomplete", "window_key_changed"];

/// Selects the run that a command targets.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Target {
    #[default]
    Latest,
    Again,
    /// `chunkline run` with this `--accept-*` flag, which acknowledges reported lost or duplicated items.
    Accept(&'static str),
    Key(String),
    Resume(String),
    FromStep(String),
}

pub struct Command<'a> {
    pub day: usize,
    pub target: Target,
    pub interruption: &'a Interruption,
    pub is_sink_empty: bool,
}

/// The recovery action that the simulated user takes after a command.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Recovery {
    /// The command succeeded.
    None,
    Repeat,
    FromStep(String),
    Accept(&'static str),
    /// Cancel the run, empty an `accumulate` sink, and use `--again`.
    StartOver,
}

/// What the oracle predicts before a command starts.
#[derive(Default)]
pub(super) struct Expectation {
    pub began_at: Tick,
    pub day: usize,
    pub target: Target,
    /// The index of the existing run that the command targets.
    pub run_index: Option<usize>,
    pub file_change: Option<FileChange>,
    /// The file content that the targeted run had read before the command.
    pub previous_lines: Vec<Row>,
    pub may_start_run: bool,
    pub must_start_run: bool,
    pub may_be_rejected: bool,
    pub may_be_killed: bool,
    pub may_be_paused: bool,
    pub is_first_command: bool,
}

impl Oracle<'_> {
    pub fn begin_command(&mut self, command: Command<'_>) {
        let Command { day, target, interruption, is_sink_empty } = command;
        let began_at = self.source.advance_clock();
        match target {
            Target::Accept(ACCEPT_LATE_ITEMS) => self.late_items_accepted_at = began_at,
            Target::Accept(ACCEPT_CONFLICTS) => self.conflicts_accepted_at = began_at,
            _ => {}
        }
        let run_index = self.runs.iter().rposition(|run| match &target {
            Target::Key(key) => run.record.key.as_ref() == Some(key),
            Target::Resume(id) | Target::FromStep(id) => run.record.id == *id,
            Target::Latest | Target::Again | Target::Accept(_) => run.day_index == day,
        });
        let run = run_index.map(|index| &self.runs[index]);
        let file_change = run
            .filter(|_| self.scenario.source == SourceKind::File)
            .map(|run| FileChange::classify(run, &self.source.list_live_rows()));

        let is_incremental = self.scenario.source.is_incremental();
        let must_start_run = match (&target, run) {
            (_, None) => true,
            (Target::Key(_) | Target::Resume(_) | Target::FromStep(_), _) => false,
            (_, Some(run)) => is_incremental || (target == Target::Again && !run.is_unfinished()),
        };
        let is_new_input = |run: &Run| match file_change {
            Some(FileChange::Appended) => run.is_completed(),
            Some(FileChange::Edited) => {
                run.is_completed()
                    && (self.scenario.sink.is_idempotent() || !self.has_written_lines(run))
            }
            Some(FileChange::Replaced) => !run.is_unfinished(),
            Some(FileChange::None) | None => false,
        };
        let has_new_input = target == Target::Latest && run.is_some_and(is_new_input);
        let may_be_rejected = match run {
            _ if is_incremental => false,
            _ if must_start_run => {
                self.scenario.sink == SinkMode::Accumulate
                    && !is_sink_empty
                    && self.runs.iter().any(|run| run.day_index == day)
            }
            Some(run) if has_new_input && run.has_succeeded => {
                file_change == Some(FileChange::Edited) && !self.scenario.sink.is_idempotent()
            }
            run => {
                run.is_some_and(Run::is_cancelled)
                    || matches!(file_change, Some(FileChange::Edited | FileChange::Replaced))
            }
        };
        self.expectation = Expectation {
            began_at,
            day,
            target,
            run_index,
            file_change,
            previous_lines: run.map(|run| run.lines.clone()).unwrap_or_default(),
            may_start_run: must_start_run || has_new_input,
            must_start_run,
            may_be_rejected,
            may_be_killed: matches!(
                interruption,
                Interruption::Crash(_)
                    | Interruption::Kill
                    | Interruption::AtBarrier(_, Some(Signal::SIGKILL))
            ),
            may_be_paused: matches!(
                interruption,
                Interruption::AtBarrier(_, Some(Signal::SIGTERM))
            ),
            is_first_command: self.expectation.began_at == 0,
        };
    }

    pub fn check_exit(&mut self, output: &ProcessOutput) -> Result<Recovery, Failure> {
        let expectation = &self.expectation;
        let stale_run = find_stale_run(&output.stdout);
        let reports_late_items = expectation.target != Target::Accept(ACCEPT_LATE_ITEMS)
            && LATE_ITEM_CODES.iter().any(|code| output.has_error_code(code));
        let reports_conflicts = output.has_error_code("cleanup_conflicts");
        let was_cancelled = self
            .list_involved_runs()
            .any(|run| run.is_cancelled() && run.active_until > expectation.began_at);
        let is_file = self.scenario.source == SourceKind::File;
        let has_executed_run =
            self.runs.iter().any(|run| run.last_executed_at == expectation.began_at);

        let recovery = match output.code {
            Some(0) => return self.record_success(),
            Some(5) if !has_executed_run && !expectation.must_start_run => {
                return self.record_success();
            }
            None if expectation.may_be_killed => Recovery::Repeat,
            Some(4) if expectation.may_be_paused => Recovery::Repeat,
            Some(1 | 4) if was_cancelled => Recovery::Repeat,
            Some(1) if reports_late_items && self.can_report_late_items() => {
                Recovery::Accept(ACCEPT_LATE_ITEMS)
            }
            Some(1) if reports_conflicts && self.can_report_conflicts() => {
                Recovery::Accept(ACCEPT_CONFLICTS)
            }
            Some(1 | 2) if self.has_table_changed() => Recovery::StartOver,
            Some(2) if expectation.may_be_rejected => Recovery::StartOver,
            // Until the new producer takes over the run, a consumer may commit a chunk of the file's previous content.
            // The changed input is then rejected after the takeover, with exit code 1.
            Some(1)
                if expectation.may_be_rejected
                    && output.has_error_code("input_changed")
                    && let Some(index) = expectation.run_index =>
            {
                self.runs[index].lines = expectation.previous_lines.clone();
                Recovery::StartOver
            }
            Some(3) if self.can_fail_items() || (is_file && stale_run.is_some()) => {
                stale_run.map_or(Recovery::Repeat, Recovery::FromStep)
            }
            Some(1) if self.can_fail_items() && !reports_late_items && !reports_conflicts => {
                Recovery::Repeat
            }
            code => {
                let is_job_rejected = code == Some(2) && expectation.is_first_command;
                let kind = if is_job_rejected {
                    FailureKind::JobRejected
                } else {
                    FailureKind::UnexpectedExit(code)
                };
                let message = output.stderr.lines().find(|line| line.contains("error"));
                return Err(Failure::new(
                    kind,
                    format!("{}\n{}", message.unwrap_or_default(), output.stdout),
                ));
            }
        };
        Ok(recovery)
    }

    fn record_success(&mut self) -> Result<Recovery, Failure> {
        let Expectation { began_at, day, run_index, must_start_run, .. } = self.expectation;
        let is_incremental = self.scenario.source.is_incremental();
        let last_executed_index = self
            .runs
            .iter()
            .rposition(|run| run.last_executed_at == began_at && run.day_index == day);
        let has_new_run = self.runs.iter().any(|run| run.started_at == began_at);
        // An incremental command may resume a run instead of starting one. `read_horizon` is then advanced below, so
        // that the run must have read the same rows as a new run.
        let is_satisfied =
            !must_start_run || has_new_run || (is_incremental && last_executed_index.is_some());
        let Some(index) = last_executed_index.or(run_index).filter(|_| is_satisfied) else {
            return Err(Failure::new(
                FailureKind::MissingRun,
                "the command succeeded and started no run",
            ));
        };
        if !self.runs[index].is_completed() {
            let message = format!("the run's status is {}", self.runs[index].record.status);
            return Err(Failure::new(FailureKind::UnexpectedExit(Some(0)), message));
        }
        if must_start_run {
            self.runs[index].read_horizon = began_at;
            self.runs[index].has_incomplete_predecessor = false;
        }
        // A successful `run` that executes nothing implies that the sink reflects the file's current content.
        if last_executed_index.is_none() && self.expectation.target == Target::Latest {
            self.record_file_content(index);
        }
        for (other_index, run) in self.runs.iter_mut().enumerate() {
            run.has_succeeded |=
                other_index == index || (run.last_executed_at == began_at && run.is_completed());
        }
        self.successful_run_index = index;
        self.check_consumption(&self.runs[index])?;
        Ok(Recovery::None)
    }

    /// Whether the sink must contain a row from the file content that `run` read.
    fn has_written_lines(&self, run: &Run) -> bool {
        let is_written =
            |line: &Row| line.day_index == run.day_index && !line.is_excluded && !line.can_fail();
        run.active_until > self.sink_cleared_at && run.lines.iter().any(is_written)
    }

    /// The runs that the command targeted or resumed, and those that an incremental job must finish first.
    fn list_involved_runs(&self) -> impl Iterator<Item = &Run> {
        let Expectation { began_at, run_index, must_start_run, .. } = self.expectation;
        let is_incremental = self.scenario.source.is_incremental();
        let is_involved = move |(index, run): &(usize, &Run)| {
            run.last_executed_at == began_at
                || (Some(*index) == run_index && !must_start_run)
                || (is_incremental && run.is_unfinished())
        };
        self.runs.iter().enumerate().filter(is_involved).map(|(_, run)| run)
    }

    fn has_table_changed(&self) -> bool {
        self.list_involved_runs()
            .any(|run| !run.has_succeeded && run.started_at < self.table_changed_at)
    }

    fn can_fail_items(&self) -> bool {
        self.list_involved_runs().any(|run| !run.has_succeeded && self.has_failing_row(run))
    }

    pub(super) fn has_failing_row(&self, run: &Run) -> bool {
        let mut versions = self.source.versions.iter();
        versions.any(|version| {
            version.row.day_index == run.day_index
                && version.row.can_fail()
                && version.valid_until > run.started_at
        })
    }

    /// Whether a clean-up conflict is possible: the application has updated, deleted or replaced a row that a run may
    /// have read.
    fn can_report_conflicts(&self) -> bool {
        let versions = &self.source.versions;
        let is_overwritten = |version: &RowVersion| {
            let is_key_reused = versions.iter().any(|other| {
                other.row.id == version.row.id && other.inserted_at > version.inserted_at
            });
            let is_changed = !version.is_live() && version.consumed_by.is_empty();
            (is_changed || is_key_reused) && !version.list_possible_readers(&self.runs).is_empty()
        };
        self.scenario.has_deferred_cleanup() && versions.iter().any(is_overwritten)
    }

    /// Whether the time source has a late or moved row for which [`Self::find_covering_run`] finds no run yet.
    fn can_report_late_items(&self) -> bool {
        let mut late_versions = self
            .source
            .versions
            .iter()
            .filter(|version| version.row.is_late || version.row.has_updated_timestamp);
        self.scenario.source == SourceKind::Time
            && late_versions.any(|version| self.find_covering_run(version).is_none())
    }
}

/// Returns the run id of the last report in `output` if that report has a stale step. `output` has one JSON report for
/// each run that the command started or resumed.
fn find_stale_run(output: &str) -> Option<String> {
    let is_stale = |report: &Value| {
        report["steps"]
            .as_array()
            .is_some_and(|steps| steps.iter().any(|step| step["stale"] == true))
    };
    let report =
        Deserializer::from_str(output).into_iter().map_while(Result::ok).last().filter(is_stale)?;
    report["run"].as_str().map(str::to_owned)
}
