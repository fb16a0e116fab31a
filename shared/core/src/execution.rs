//! The identifiers of steps and chunks, and the fencing token of a step execution.

use serde::{Deserialize, Serialize};

/// The fencing token of one producer's execution of a step. Each takeover increments `epoch`, and plan writes and
/// commits with an earlier epoch are rejected.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StepExecutionId {
    pub run: String,
    pub step: i64,
    pub epoch: i64,
}

impl StepExecutionId {
    pub fn with_step(&self, step: i64) -> Self {
        Self { step, ..self.clone() }
    }

    pub fn chunk_id(&self, chunk: i64) -> ChunkId {
        ChunkId { run: self.run.clone(), step: self.step, chunk }
    }
}

/// Identifies a step of a run in any epoch. Unlike a [`StepExecutionId`], it is not a fencing token and permits no plan
/// write or commit.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct StepId {
    pub run: String,
    pub step: i64,
}

impl StepId {
    pub fn chunk_id(&self, chunk: i64) -> ChunkId {
        ChunkId { run: self.run.clone(), step: self.step, chunk }
    }
}

impl From<&StepExecutionId> for StepId {
    fn from(execution: &StepExecutionId) -> Self {
        Self { run: execution.run.clone(), step: execution.step }
    }
}

impl From<&StepId> for StepId {
    fn from(step: &StepId) -> Self {
        step.clone()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ChunkId {
    pub run: String,
    pub step: i64,
    pub chunk: i64,
}
