//! Purges the messages that remain in a job's queue when a run ends early. Consumers also discard them, but there may
//! be no consumer, and a non-empty queue is mistaken for pending work.

use std::time::Duration;

use chunkline_core::error::{Error, Result};
use chunkline_ledger::Ledger;
use chunkline_transport::Transport;

/// Stale messages are harmless, so the wait for an unreachable broker is short.
const PURGE_TIMEOUT: Duration = Duration::from_secs(2);

/// Purges the queue of `job_name`, unless one of the job's runs is running. If a run starts during the purge, it
/// republishes any chunks that it loses.
pub async fn purge_stale_messages(ledger: &Ledger, broker: &dyn Transport, job_name: &str) {
    let purge_future = async {
        while broker.get_queue_stats(job_name).await?.ready > 0
            && ledger.list_running_runs().await?.iter().all(|run| run.job != job_name)
        {
            broker.purge(job_name).await?;
        }
        Ok(())
    };
    let result: Result<()> = tokio::time::timeout(PURGE_TIMEOUT, purge_future)
        .await
        .unwrap_or_else(|elapsed| Err(Error::transient(elapsed)));
    if let Err(error) = result {
        tracing::debug!(
            "cannot purge the queue of {job_name}; a consumer will discard its messages: {error}"
        );
    }
}
