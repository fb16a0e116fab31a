//! Discovers active runs by polling the ledger, and tracks the state of each one's current step execution.

mod state;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use chunkline_api_client::ApiClient;
use chunkline_core::error::Result;
use chunkline_core::execution::StepExecutionId;
use chunkline_core::retry::retry_transient;
use chunkline_ledger::Run;
use parking_lot::RwLock;
use tokio::sync::{Mutex, Notify};
use tokio_util::sync::CancellationToken;

pub(crate) use state::ExecutionState;

use crate::Consumer;

pub(crate) struct RunWatcher {
    pub consumer: Consumer,
    pub api_client: ApiClient,
    /// Cancelled when the process starts to shut down.
    pub stop: CancellationToken,
    /// Write-locked during the dry run of a suspected poison chunk, so that no other chunk starts.
    pub dry_run_lock: Arc<tokio::sync::RwLock<()>>,
    /// Notified when a run has been prepared.
    pub run_prepared: Notify,
    executions: RwLock<HashMap<StepExecutionId, ExecutionState>>,
    /// The start time of the last successful poll of the ledger.
    last_poll_at: Mutex<Instant>,
}

impl RunWatcher {
    pub fn new(consumer: Consumer, stop: CancellationToken) -> Result<Self> {
        let api_client =
            ApiClient::with_secrets(consumer.ledger.clone(), consumer.secrets.clone())?;
        Ok(Self {
            consumer,
            api_client,
            stop,
            dry_run_lock: Arc::default(),
            run_prepared: Notify::new(),
            executions: RwLock::default(),
            last_poll_at: Mutex::new(Instant::now()),
        })
    }

    pub fn list_executions(&self) -> HashMap<StepExecutionId, ExecutionState> {
        self.executions.read().clone()
    }

    pub fn is_serving(&self, job: &str) -> bool {
        let is_active_for_job = |state: &ExecutionState| matches!(state, ExecutionState::Active(context) if context.writer.job == job);
        self.list_executions().values().any(is_active_for_job)
    }

    /// Returns the state of `execution`, or `None` if it has ended. Waits for its preparation to finish, so the result
    /// is `Preparing` only during shutdown.
    pub async fn get_execution_state(
        self: &Arc<Self>,
        execution: &StepExecutionId,
    ) -> Result<Option<ExecutionState>> {
        let get_state = || self.executions.read().get(execution).cloned();
        if get_state().is_none() {
            Box::pin(self.refresh_executions()).await?;
        }
        match get_state() {
            Some(ExecutionState::Preparing(preparation)) => preparation.cancelled().await,
            final_state => return Ok(final_state),
        }
        Ok(get_state())
    }

    /// Updates `executions` from a poll that starts after this call. Concurrent callers share one poll.
    pub async fn refresh_executions(self: &Arc<Self>) -> Result<()> {
        let requested_at = Instant::now();
        let mut last_poll_at = self.last_poll_at.lock().await;
        if *last_poll_at <= requested_at {
            let started_at = Instant::now();
            retry_transient("read the ledger", || self.poll_runs()).await?;
            *last_poll_at = started_at;
        }
        Ok(())
    }

    async fn poll_runs(self: &Arc<Self>) -> Result<()> {
        let Consumer { ledger, only_run, .. } = &self.consumer;
        let mut running_runs = ledger.list_running_runs().await?;
        running_runs
            .retain(|run| run.step > 0 && only_run.as_ref().is_none_or(|run_id| *run_id == run.id));

        let mut executions = self.executions.write();
        executions.retain(|execution, state| {
            let is_running = running_runs.iter().any(|run| run.execution_id() == *execution);
            match (is_running, state) {
                (false, ExecutionState::Preparing(preparation)) => preparation.cancel(),
                (false, ExecutionState::Active(context)) => context.stop.cancel(),
                _ => {}
            }
            is_running
        });
        for run in running_runs {
            executions.entry(run.execution_id()).or_insert_with(|| {
                let preparation = self.stop.child_token();
                tokio::spawn(self.clone().run_preparation(run, preparation.clone()));
                ExecutionState::Preparing(preparation)
            });
        }
        Ok(())
    }

    /// Runs as a separate task, so that other runs are not blocked if an application has locked a table of `run`.
    async fn run_preparation(self: Arc<Self>, run: Run, preparation: CancellationToken) {
        let _cancel_on_return = preparation.clone().drop_guard();
        let Some(state) = preparation.run_until_cancelled(self.prepare_or_fail(&run)).await else {
            return;
        };
        let mut executions = self.executions.write();
        match state {
            _ if preparation.is_cancelled() => {}
            Some(state) => {
                executions.insert(run.execution_id(), state);
                self.run_prepared.notify_one();
            }
            None => _ = executions.remove(&run.execution_id()),
        }
    }
}
