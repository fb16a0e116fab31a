//! Leadership of a run: executes its steps, sends heartbeats and records its final status.

use std::sync::Arc;

use chunkline_consumer::{Consumer, SubscriptionOptions};
use chunkline_core::error::{Class, Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_core::retry::retry_transient;
use chunkline_ledger::{Ledger, Run, Status};
use chunkline_transport::Memory;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::{PreparedJob, Producer, remote_sinks, steps};

/// Executes the run's steps, with an in-process consumer if there is no broker. Returns when the run ends, when this
/// producer's epoch is superseded, or on a stop signal.
pub(super) async fn run_as_leader(
    producer: &Producer,
    job: &PreparedJob,
    execution: &StepExecutionId,
) -> Result<()> {
    let Producer { ledger, broker, secrets, stop, .. } = producer;
    let transport = broker.clone().unwrap_or_else(|| Arc::new(Memory::default()));
    let shutdown = stop.child_token();

    let consumer_future = async {
        if broker.is_some() {
            return Ok(());
        }
        let only_run = Some(execution.run.clone());
        let consumer = Consumer {
            ledger: ledger.clone(),
            transport: transport.clone(),
            secrets: secrets.clone(),
            registry: producer.registry.clone(),
            only_run,
            subscription_options: SubscriptionOptions::default(),
        };
        consumer
            .serve(shutdown.clone(), producer.drain_timeout)
            .await
            .inspect_err(|_| shutdown.cancel())
    };
    let producer_future = async {
        let _shutdown_guard = shutdown.clone().drop_guard();
        // A separate task, so that blocking work in the producer cannot cause a heartbeat timeout.
        let heartbeat_task = AbortOnDropHandle::new(tokio::spawn(send_heartbeats(
            ledger.clone(),
            execution.clone(),
        )));
        let run_future = async {
            let outcome = steps::execute_steps(producer, &*transport, job, execution).await;
            record_final_status(ledger, execution, outcome).await
        };
        tokio::select! {
            result = run_future => result,
            _ = heartbeat_task => Ok(()),
            () = shutdown.cancelled() => Ok(()),
        }
    };
    let (consumer_result, producer_result) = tokio::join!(consumer_future, producer_future);
    // If this deletion is interrupted, the job's next run repeats it.
    if let Some(Err(error)) =
        stop.run_until_cancelled(ledger.delete_obsolete_order_records(&job.definition.name)).await
    {
        tracing::debug!("cannot delete obsolete order records: {error}");
    }
    let deletion = remote_sinks::delete_closed_fences(producer, job, &execution.run);
    if let Some(Err(error)) = stop.run_until_cancelled(deletion).await {
        tracing::warn!("cannot delete the run's receipts, so the job's next run does: {error}");
    }
    consumer_result.and(producer_result)
}

/// Updates the heartbeat periodically. Returns when the run's epoch is no longer `execution.epoch` or its status is not
/// `running`.
async fn send_heartbeats(ledger: Ledger, execution: StepExecutionId) {
    loop {
        sleep(Run::HEARTBEAT_INTERVAL).await;
        if ledger.record_heartbeat_if_current(&execution).await == Ok(false) {
            return;
        }
    }
}

async fn record_final_status(
    ledger: &Ledger,
    execution: &StepExecutionId,
    outcome: Result<()>,
) -> Result<()> {
    let status = match outcome.as_ref().map_err(Error::class) {
        Ok(()) => Status::Completed,
        Err(Class::Stopped) => return Ok(()),
        Err(Class::Exhausted) => Status::Paused,
        Err(Class::Fatal | Class::Item | Class::Transient) => Status::Failed,
    };
    let cause = outcome.err().map(|error| error.to_string());
    retry_transient("record the run's end", || {
        ledger.end_run_if_current(execution, status, cause.as_deref())
    })
    .await
    .map(drop)
}
