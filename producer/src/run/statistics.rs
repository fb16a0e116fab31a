//! Maintains the throughput and rollups that `status` and the dashboard read, outside the consumers' transactions.

use std::time::Instant;

use chunkline_core::error::Result;
use chunkline_ledger::{CHUNKS_PER_ROLLUP, Throughput};

use super::coordinator::StepCoordinator;
use super::in_flight::InFlightChunks;

pub(super) async fn run_statistics_loop(coordinator: &StepCoordinator<'_>) -> Result<!> {
    let (started_at, mut throughput, mut rolled_up_count) =
        (Instant::now(), Throughput::default(), 0);
    let mut sample_throughput = || {
        let InFlightChunks { counts, uncommitted_count, .. } = *coordinator.in_flight.lock();
        throughput.total = coordinator.source_item_count.get().copied();
        throughput.processed_count = counts.items_read + uncommitted_count;
        throughput
            .add_sample(started_at.elapsed(), throughput.processed_count + counts.items_retried);
        throughput.clone()
    };
    sample_throughput();
    loop {
        tokio::time::sleep(Throughput::SAMPLE_INTERVAL).await;
        if let Err(error) =
            coordinator.ledger.record_throughput(coordinator.execution, &sample_throughput()).await
        {
            tracing::debug!("cannot record the throughput: {error}");
        }
        rolled_up_count = update_rollups(coordinator, rolled_up_count).await?;
    }
}

/// Writes rollups if the completed chunk count has reached `rolled_up_count + CHUNKS_PER_ROLLUP`. Returns the new
/// `rolled_up_count`, which is the completed chunk count when rollups were last written.
pub(super) async fn update_rollups(
    coordinator: &StepCoordinator<'_>,
    rolled_up_count: u64,
) -> Result<u64> {
    let completed_count = coordinator.in_flight.lock().counts.chunk_count;
    if completed_count < rolled_up_count + CHUNKS_PER_ROLLUP as u64 {
        return Ok(rolled_up_count);
    }
    coordinator.ledger.write_rollups(coordinator.execution).await.map(|()| completed_count)
}
