//! The sink of a step that has none, and runs for the effects of its processors.

use std::sync::Arc;

use async_trait::async_trait;
use chunkline_connector::sink::{Commit, Sink, SinkBatch, UnwrittenItems};
use chunkline_core::error::Result;
use chunkline_job::ChunkStep;

struct NullSink;

/// Fails if `step` has no effect without a sink, since an incremental source would then consume items for nothing.
/// `calls_out` is whether one of its processors has side effects.
pub(super) fn build_null_sink(step: &ChunkStep, calls_out: bool) -> Result<Arc<dyn Sink>> {
    if calls_out || step.rejects.is_some() && !step.is_incremental() {
        return Ok(Arc::new(NullSink));
    }
    Err(step
        .create_sink_error(
            "the step has no `sink`, and none of its processors calls an API or a command",
        )
        .with_code("step_sink_missing"))
}

#[async_trait]
impl Sink for NullSink {
    async fn write(&self, _: &SinkBatch<'_>, _: &mut Commit<'_>) -> Result<UnwrittenItems> {
        Ok(UnwrittenItems::new())
    }
}
