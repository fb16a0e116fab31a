//! The exit codes, and how the outcomes of runs map to them.

use chunkline_ledger::Status;

use crate::run::{RunOutcome, RunSelector};
use crate::status::RunReport;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Success = 0,
    Failed = 1,
    /// The command was rejected before it wrote anything.
    Rejected = 2,
    CompletedWithFailures = 3,
    Paused = 4,
    AlreadyCompleted = 5,
}

impl Exit {
    /// Returns the most severe exit code of `outcomes`.
    pub fn from_outcomes(outcomes: &[RunOutcome], selector: &RunSelector) -> Self {
        [Self::Failed, Self::Paused, Self::CompletedWithFailures, Self::Success]
            .into_iter()
            .find(|exit| {
                outcomes.iter().any(|outcome| Self::from_outcome(outcome, selector) == *exit)
            })
            .unwrap_or(Self::AlreadyCompleted)
    }

    fn from_outcome(outcome: &RunOutcome, selector: &RunSelector) -> Self {
        match outcome {
            RunOutcome::AlreadyCompleted(report)
                if !matches!(selector, RunSelector::Keyed(_)) && !report.has_stale_steps() =>
            {
                Self::AlreadyCompleted
            }
            RunOutcome::Finished(report) | RunOutcome::AlreadyCompleted(report) => {
                Self::from_report(report)
            }
            RunOutcome::Stopped => Self::Paused,
            RunOutcome::Aborted(_) => Self::Failed,
        }
    }

    fn from_report(report: &RunReport) -> Self {
        match report.status {
            Status::Completed if report.has_failed_items() || report.has_stale_steps() => {
                Self::CompletedWithFailures
            }
            Status::Completed => Self::Success,
            Status::Paused | Status::Running => Self::Paused,
            Status::Failed | Status::Cancelled => Self::Failed,
        }
    }
}
