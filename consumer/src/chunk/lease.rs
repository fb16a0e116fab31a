//! Acquires, renews and releases a chunk's lease around the chunk's calls and commit.

use std::time::Duration;

use chunkline_core::error::{Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_core::retry::retry_transient;
use chunkline_ledger::{Lease, Ledger};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{ChunkWriter, StepContext};

/// How often a duplicate delivery checks whether the chunk has been completed or its lease has become free.
const LEASE_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Acquires `lease` and awaits `future`, which ends with the commit. Skips `future` if `chunk` is already complete.
/// Cancels `stop` if the lease is lost.
pub async fn run_with_lease(
    context: &StepContext,
    lease: &Lease,
    chunk: i64,
    stop: &CancellationToken,
    future: impl Future<Output = Result<()>>,
) -> Result<()> {
    let ChunkWriter { ledger, execution, .. } = &*context.writer;
    let acquire_result =
        stop.run_until_cancelled(acquire_unless_complete(lease, ledger, execution, chunk)).await;
    let outcome = match acquire_result.unwrap_or_else(|| Err(Error::stopped())) {
        Ok(true) => tokio::select! {
            outcome = future => outcome,
            never = keep_lease_alive(lease, stop) => match never {},
        },
        other => other.map(drop),
    };
    // If the release fails, the lease expires after its TTL.
    let _ = lease.release().await;
    outcome
}

/// Waits until `lease` is acquired or `chunk` is complete. Returns `true` if `chunk` still needs processing.
async fn acquire_unless_complete(
    lease: &Lease,
    ledger: &Ledger,
    execution: &StepExecutionId,
    chunk: i64,
) -> Result<bool> {
    let chunks = [chunk];
    loop {
        // Acquire before checking for completion: one commit both releases the lease and completes the chunk, so the
        // reverse order could miss the completion.
        let is_acquired = retry_transient("acquire a lease", || lease.try_acquire()).await?;
        let is_complete = !retry_transient("read the ledger", || {
            ledger.find_completed_chunks(execution, &chunks)
        })
        .await?
        .is_empty();
        if is_acquired || is_complete {
            return Ok(!is_complete);
        }
        sleep(LEASE_POLL_INTERVAL).await;
    }
}

async fn keep_lease_alive(lease: &Lease, stop: &CancellationToken) -> ! {
    loop {
        sleep(Lease::RENEWAL_INTERVAL).await;
        if lease.renew_if_held().await == Ok(false) {
            stop.cancel();
        }
    }
}
