//! The result of executing one run.

use chunkline_core::error::Error;

use crate::status::RunReport;

/// How the execution of one run ended.
pub enum RunOutcome {
    /// The run is completed, paused, failed or cancelled, as the report's `status` says.
    Finished(RunReport),
    /// The run was completed before this call, so nothing was done.
    AlreadyCompleted(RunReport),
    /// The producer was stopped before it read the run's final status.
    Stopped,
    /// An error ended the producer's work before it read the run's final status.
    Aborted(Error),
}

impl RunOutcome {
    /// The run's report, if its final status was read.
    pub fn report(&self) -> Option<&RunReport> {
        match self {
            Self::Finished(report) | Self::AlreadyCompleted(report) => Some(report),
            Self::Stopped | Self::Aborted(_) => None,
        }
    }
}
