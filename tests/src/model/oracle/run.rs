//! The oracle's model of a run.

use super::source_log::Tick;
use crate::model::row::{DAYS, Row};

/// The state of a run in the ledger. It is the only ledger data that the oracle reads.
#[derive(Debug, Clone)]
pub struct LedgerRun {
    pub id: String,
    pub parameters: String,
    pub key: Option<String>,
    pub status: String,
    pub epoch: i64,
    pub incomplete_step_count: i64,
}

#[derive(Clone)]
pub(super) struct Run {
    pub record: LedgerRun,
    pub day_index: usize,
    /// When the command that created the run began.
    pub started_at: Tick,
    /// An incremental run that succeeds must have read every row that was written before this time.
    pub read_horizon: Tick,
    /// When the run was first observed to be completed. A retry may follow.
    pub completed_at: Option<Tick>,
    /// When the last command that started or resumed the run began.
    pub last_executed_at: Tick,
    /// The latest time at which the run may have written to the sink.
    pub active_until: Tick,
    /// Whether a command has exited 0 or 5 for this run, which means that it has no failed item.
    pub has_succeeded: bool,
    /// Whether an earlier run was unfinished or cancelled. If so, this run may skip or continue that run's window.
    pub has_incomplete_predecessor: bool,
    /// Whether the sink was cleared after the run's last step had ended. This counts as clearing it after the run.
    pub was_cleared_after_steps: bool,
    /// Whether a later run repeated this one into an `accumulate` sink, which must then omit this run's totals.
    pub is_superseded: bool,
    /// The content of the input file when the run was last started or resumed.
    pub lines: Vec<Row>,
    /// The number of leading `lines` that an earlier run had processed before the others were appended to the file.
    pub inherited_line_count: usize,
    /// Whether the sink was cleared after the inherited lines were written, so that they may be written again.
    pub may_repeat_lines: bool,
}

impl Run {
    pub fn new(record: LedgerRun, started_at: Tick) -> Self {
        Self {
            day_index: usize::from(record.parameters.contains(DAYS[1])),
            record,
            started_at,
            read_horizon: started_at,
            completed_at: None,
            last_executed_at: started_at,
            active_until: started_at,
            has_succeeded: false,
            has_incomplete_predecessor: false,
            was_cleared_after_steps: false,
            is_superseded: false,
            lines: Vec::new(),
            inherited_line_count: 0,
            may_repeat_lines: false,
        }
    }

    pub fn is_completed(&self) -> bool {
        self.record.status == "completed"
    }

    pub fn is_cancelled(&self) -> bool {
        self.record.status == "cancelled"
    }

    pub fn is_unfinished(&self) -> bool {
        !self.is_completed() && !self.is_cancelled()
    }
}

/// How the input file differs from what a run has read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum FileChange {
    /// The file is unchanged, or differs only in invalid lines that failed.
    None,
    Appended,
    Edited,
    /// The file has no line in common with the content that the run read.
    Replaced,
}

impl FileChange {
    pub fn classify(run: &Run, lines: &[Row]) -> Self {
        let is_preserved = |(old, new): (&Row, &Row)| {
            let has_failed = old.day_index == run.day_index && old.can_fail() && !run.has_succeeded;
            old == new || (old.id == new.id && has_failed && old.is_invalid())
        };
        if run.lines.len() <= lines.len() && run.lines.iter().zip(lines).all(is_preserved) {
            if run.lines.len() == lines.len() { Self::None } else { Self::Appended }
        } else if run.lines.iter().any(|line| lines.contains(line)) {
            Self::Edited
        } else {
            Self::Replaced
        }
    }
}
