//! The state that the chunks of one step execution share.

use std::sync::Arc;

use chunkline_api_client::{ApiClient, ProgressMonitor};
use chunkline_ledger::ChunkStepDefinition;
use tokio_util::sync::CancellationToken;

use super::{ChunkWriter, Committer, PoisonDetector, SingleFlight};
use crate::pipeline::Pipeline;

pub(crate) struct StepContext {
    pub definition: ChunkStepDefinition,
    pub pipeline: Pipeline,
    pub writer: Arc<ChunkWriter>,
    pub api_client: ApiClient,
    pub committer: Committer,
    pub poison_detector: PoisonDetector,
    pub single_flight: SingleFlight,
    /// Set if a processor has side effects.
    pub progress_monitor: Option<Arc<ProgressMonitor>>,
    /// Cancelled when the step execution ends or the process is shutting down.
    pub stop: CancellationToken,
    /// Cancelled only when the process is shutting down.
    pub shutdown: CancellationToken,
}
