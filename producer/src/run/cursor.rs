//! Assigns a window to a step whose source is incremental by time or by version.

use chunkline_connector::source::{Incremental, Windowed};
use chunkline_core::error::Result;
use chunkline_core::execution::StepExecutionId;
use chunkline_core::window::Window;
use chunkline_ledger::{
    ChunkStepDefinition, CursorState, Ledger, Status, StepDefinition, StepRecord,
};

use super::{PreparedChunkStep, PreparedJob, Producer, time_window, version_window};
use crate::status::RunReport;

/// The context for assigning a window to an incremental step that has not started.
pub(super) struct Cursor<'a> {
    pub producer: &'a Producer,
    pub ledger: &'a Ledger,
    pub job: &'a PreparedJob,
    pub step_index: usize,
    pub chunk_step: &'a PreparedChunkStep,
    pub source: &'a dyn Windowed,
    pub execution: &'a StepExecutionId,
}

/// Assigns a window if the step needs one and has not started. Returns the step's record, which includes any window.
pub(super) async fn assign_window(
    producer: &Producer,
    job: &PreparedJob,
    chunk_step: &PreparedChunkStep,
    execution: &StepExecutionId,
) -> Result<StepRecord> {
    let ledger = &producer.ledger;
    let record = ledger.get_step(execution).await?;
    let Some(source) = chunk_step.source.as_windowed().filter(|_| record.definition.is_none())
    else {
        return Ok(record);
    };
    let cursor = Cursor {
        producer,
        ledger,
        job,
        step_index: record.number as usize - 1,
        chunk_step,
        source,
        execution,
    };
    match chunk_step.source.incremental() {
        Some(Incremental::Time { field, lag, look_back }) => {
            time_window::assign_time_window(&cursor, field, *lag, *look_back).await?
        }
        Some(Incremental::Version { field, overlap, look_back }) => {
            version_window::assign_version_window(&cursor, field, *overlap, *look_back).await?
        }
        _ => return Ok(record),
    }
    ledger.get_step(execution).await
}

/// Whether the run completed a time window that it continued from a cancelled run. If so, items newer than that window
/// have not been read yet.
pub(super) fn has_completed_continuation_window(report: &RunReport) -> bool {
    let is_continuation = |record: &StepRecord| {
        matches!(record.cursor_state, Some(CursorState::Time { is_continuation: true }))
    };
    report.status == Status::Completed
        && report.steps.iter().any(|step| is_continuation(&step.record))
}

impl Cursor<'_> {
    pub fn build_definition(&self, window: Option<Window>) -> StepDefinition {
        StepDefinition::ChunkStep(
            ChunkStepDefinition { window, ..self.chunk_step.definition.clone() }.into(),
        )
    }

    pub async fn start_window(&self, window: Window, state: &CursorState) -> Result<()> {
        self.ledger
            .start_window(
                self.execution,
                &self.job.definition,
                &self.build_definition(Some(window)),
                state,
            )
            .await
    }
}
