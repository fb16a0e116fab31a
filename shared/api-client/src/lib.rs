//! The API client: a rate-limited, retrying HTTP client for all calls to external APIs.
//!
//! [`Calls`] looks up a saved response in `store`, and then in `cache`. On a miss, `send` requests a permit from the
//! run's `local_limiter` for the API, and waits in its `queue`. The local limiter reports to the shared `limiter`
//! state, which is a row of the ledger, charges the `budget`, and receives permits. `auth` adds the API's
//! credentials to each request, and `classifier` classifies each response.

mod attempts;
mod auth;
mod budget;
mod cache;
mod call;
mod charge;
pub mod classifier;
pub mod encoding;
mod http;
mod items;
mod json_request;
mod limiter;
mod local_limiter;
mod output;
mod progress;
mod queue;
mod rate_headers;
mod request;
mod responses;
mod send;
#[cfg(test)]
mod simulation;
mod store;
#[cfg(test)]
mod tests;
mod transport;

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use chunkline_core::error::{Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_core::secret::Secrets;
use chunkline_job::Api;
use chunkline_ledger::Ledger;
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio_util::task::TaskTracker;

pub use auth::check_credentials;
pub use call::Calls;
pub use call::{Call, ResponseParser, UNTRIED_CAUSE};
pub use charge::TokenUsage;
pub use http::Reply;
pub use items::{CallingProcessor, RecordOwner, RecordUse};
pub use limiter::{Allowance, AllowanceKind, FailureKind, Usage};
pub use output::{CommandOutput, PendingOutput};
pub use progress::ProgressMonitor;
pub use request::{Answer, Request, Trouble};
pub use responses::{compress, decompress, format_idempotency_key};
pub use transport::{PendingReply, Transport};

use cache::Flights;
use http::HttpTransport;
use local_limiter::LocalLimiter;
use store::Store;

/// How long `close` waits for the final reports. A local limiter reports at least once a second, so this timeout
/// expires only if the ledger is unreachable.
const FINAL_REPORT_TIMEOUT: Duration = Duration::from_secs(3);

/// The API client, shared by all calls of one consumer.
#[derive(Clone)]
pub struct ApiClient(Arc<Shared>);

struct Shared {
    ledger: Ledger,
    secrets: Secrets,
    http: HttpTransport,
    store: Store,
    flights: Flights,
    sync_tasks: TaskTracker,
    executions: Mutex<HashMap<StepExecutionId, Weak<ExecutionContext>>>,
}

impl ApiClient {
    /// Like [`Self::with_secrets`], with secrets read from environment variables.
    pub fn new(ledger: Ledger) -> Result<Self> {
        Self::with_secrets(ledger, Secrets::Environment)
    }

    /// `secrets` provides the credentials for each API's `auth` and `tls`. Must be called inside a Tokio runtime, since
    /// it spawns tasks.
    pub fn with_secrets(ledger: Ledger, secrets: Secrets) -> Result<Self> {
        let (http, store) = (HttpTransport::new()?, Store::spawn(&ledger));
        let (flights, sync_tasks, executions) = Default::default();
        Ok(Self(Arc::new(Shared { ledger, secrets, http, store, flights, sync_tasks, executions })))
    }

    /// Waits until unused permits and quota are released to the shared limiter state. Call it after all calls end.
    pub async fn close(&self) {
        self.0.sync_tasks.close();
        tokio::time::timeout(FINAL_REPORT_TIMEOUT, self.0.sync_tasks.wait()).await.ok();
    }

    /// Returns why the calls of `execution` are blocked, or `None` if they wait only for normal rate limiting.
    pub fn get_blocked_reason(&self, execution: &StepExecutionId) -> Option<String> {
        let context = self.0.executions.lock().get(execution)?.upgrade()?;
        let local_limiters = context.local_limiters.lock().clone();
        local_limiters.iter().find_map(|local_limiter| {
            auth::get_blocked_reason(&local_limiter.api, &self.0.secrets)
                .or_else(|| local_limiter.get_blocked_reason())
        })
    }

    fn get_execution_context(&self, execution: &StepExecutionId) -> Arc<ExecutionContext> {
        let mut executions = self.0.executions.lock();
        executions.retain(|_, context| context.strong_count() > 0);
        let context = executions.get(execution).and_then(Weak::upgrade).unwrap_or_default();
        executions.insert(execution.clone(), Arc::downgrade(&context));
        context
    }
}

/// State shared by the chunks of one step execution, for as long as this consumer processes any of them. A resumed run
/// gets a new context.
#[derive(Default)]
struct ExecutionContext {
    local_limiters: Mutex<Vec<Arc<LocalLimiter>>>,
    terminal_error: SetOnce<Error>,
}

impl ExecutionContext {
    fn get_local_limiter(
        &self,
        shared: &Shared,
        api: &Api,
        execution: &StepExecutionId,
    ) -> Arc<LocalLimiter> {
        let mut local_limiters = self.local_limiters.lock();
        local_limiters
            .iter()
            .find(|local_limiter| local_limiter.api == *api)
            .cloned()
            .unwrap_or_else(|| {
                let local_limiter = LocalLimiter::new(
                    shared.ledger.clone(),
                    shared.sync_tasks.clone(),
                    api,
                    execution,
                );
                local_limiters.push_mut(Arc::new(local_limiter)).clone()
            })
    }

    /// Cancels every waiting call with `error`, unless an earlier error is already set.
    fn terminate_calls(&self, error: &Error) {
        self.terminal_error.set(error.clone()).ok();
    }

    async fn wait_for_termination(&self) -> Error {
        self.terminal_error.wait().await.clone()
    }
}
