//! One API call: returns its saved response if there is one, else a cached one, else sends a request.

use std::sync::Arc;
use std::time::Duration;

use chunkline_core::error::{Class, Error, Result};
use chunkline_core::execution::{ChunkId, StepExecutionId};
use chunkline_core::secret::{EchoMask, redact};
use chunkline_job::{Api, Cost};
use chunkline_ledger::RecordWrite;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::classifier::{self, Verdict};
use crate::items::ItemTracker;
use crate::limiter::{FailureKind, Seconds};
use crate::local_limiter::LocalLimiter;
use crate::responses::{self, Incomplete, StoredResponse};
use crate::{
    Answer, ApiClient, ExecutionContext, ProgressMonitor, Request, TokenUsage, Transport, Trouble,
};

/// How long a cancelled call still waits for an unresponsive ledger.
const LEDGER_GRACE_PERIOD: Duration = Duration::from_secs(3);

pub const UNTRIED_CAUSE: &str =
    "it was not tried, as more items had failed than `skip_limit` allows";

/// The API client, scoped to one chunk.
pub struct Calls {
    pub(crate) client: ApiClient,
    pub(crate) execution: StepExecutionId,
    chunk_number: i64,
    /// The holder id of the chunk's lease, which keeps its claims in the response cache valid.
    pub(crate) lease_holder: i64,
    pub(crate) cancellation: Cancellation,
    pub items: ItemTracker,
    /// Whether no earlier chunk or delivery can have saved a command's output for these items.
    pub is_first_attempt: bool,
    /// Set only when fetching a listing page. Cancelling this token is the signal to send the request.
    pub(crate) page_send_signal: Option<CancellationToken>,
}

/// The cancellation signals for a waiting call.
#[derive(Clone)]
pub(crate) struct Cancellation {
    pub execution_context: Arc<ExecutionContext>,
    stop: CancellationToken,
    skip_limit_exceeded: CancellationToken,
}

pub type ResponseParser<'a, T> = dyn Fn(&Answer) -> Result<T, Trouble> + Send + Sync + 'a;

/// A request, with its processor's metadata and response parser.
pub struct Call<'a, T> {
    pub api: &'a Api,
    pub request: Request,
    /// From [`Request::compute_key`].
    pub key: u128,
    /// The ids of the rows that the call is for. The response is kept until all of their items are written.
    pub row_ids: Vec<u128>,
    /// The id and the request key of each other row that shares the call. Each gets a copy of the response, since it
    /// may be retried alone.
    pub sharing_rows: Vec<(u128, u128)>,
    pub is_idempotent: bool,
    pub echo_mask: &'a EchoMask,
    pub read: &'a ResponseParser<'a, T>,
    /// Returns whether a value from `read` contains a failure for any item.
    pub has_failure: fn(&T) -> bool,
    /// Returns the call's actual cost, if the response reports one.
    pub read_usage: &'a (dyn Fn(&Answer) -> Option<Cost> + Send + Sync),
    /// If set, `cost_rate` counts these tokens, and `request.cost` applies only to the budget.
    pub tokens: Option<TokenUsage<'a>>,
    /// How many successful responses `read` may reject before the item fails. Only the last one is saved.
    pub max_parse_attempts: u32,
    /// Records that are saved before the request is sent, and deleted if the request turns out to have had no effect.
    pub write_ahead_records: Vec<(u128, Vec<u8>)>,
    /// Whether an earlier delivery is known to have sent this request.
    pub is_repeat: bool,
    /// Whether the request is sent even if the API's `cache_ttl` would allow a cached response.
    pub bypasses_cache: bool,
}

/// The result of a call for its items.
pub struct CallResult<T> {
    pub value: Result<T>,
    /// Whether the items of a failed batch may be sent again in smaller batches.
    pub can_split: bool,
    /// Whether `value` comes from a response that an earlier step execution saved.
    pub is_inherited: bool,
}

impl<T> CallResult<T> {
    pub(crate) fn new(value: Result<T>, can_split: bool) -> Self {
        Self { value, can_split, is_inherited: false }
    }
}

impl<T> Call<'_, T> {
    /// Like [`classifier::classify`], except that if a non-idempotent request has succeeded, a transient error from
    /// `read` becomes an item error, so that the request is not repeated.
    pub(crate) fn classify(&self, response: &Answer) -> Verdict<T> {
        match classifier::classify(self.api, response, &self.read) {
            Verdict::Accepted(Err(Trouble::Passing(cause))) if !self.is_idempotent => {
                Verdict::Accepted(Err(Trouble::Item(describe_non_idempotent_failure(&cause))))
            }
            verdict => verdict,
        }
    }

    pub(crate) fn to_result(
        &self,
        verdict: Verdict<T>,
        response: &Answer,
    ) -> Result<CallResult<T>, Unresolved> {
        match verdict {
            Verdict::Accepted(Ok(value)) => Ok(CallResult::new(Ok(value), false)),
            Verdict::Accepted(Err(Trouble::Item(cause))) => {
                Ok(CallResult::new(Err(Error::item(cause)), self.is_idempotent))
            }
            Verdict::Accepted(Err(read_failure)) => {
                self.to_result(classifier::to_verdict(self.api, response, read_failure), response)
            }
            Verdict::Rejected(error) => {
                Ok(CallResult::new(Err(error), self.is_idempotent || !response.status.is_success()))
            }
            Verdict::Retry { kind, cause, retry_after } => {
                Err(Unresolved::Retry { kind, cause, retry_after })
            }
            Verdict::EndRun(error) => Err(Unresolved::EndRun(error)),
        }
    }

    /// Returns the keys under which the response is saved.
    pub(crate) fn list_keys(&self) -> impl Iterator<Item = u128> {
        std::iter::once(self.key).chain(self.sharing_rows.iter().map(|(_, key)| *key))
    }

    /// Keeps each saved copy of the response until its items are written.
    pub(crate) fn track_records(&self, items: &ItemTracker) {
        items.add_record(self.key, &self.row_ids, !self.is_idempotent);
        for (row_id, key) in &self.sharing_rows {
            items.add_record(*key, &[*row_id], !self.is_idempotent);
        }
    }
}

/// The action to take when a response yields no result for its items.
pub(crate) enum Unresolved {
    Retry { kind: FailureKind, cause: String, retry_after: Option<Seconds> },
    EndRun(Error),
}

pub(crate) fn describe_non_idempotent_failure(cause: &str) -> String {
    format!(
        "{cause}; the request has taken effect, so it is not sent again unless its processor is `idempotent`"
    )
}

impl Calls {
    /// Once `stop` is cancelled, waiting calls return immediately, and calls in flight finish and are saved.
    pub fn new(
        client: &ApiClient,
        execution: &StepExecutionId,
        chunk_number: i64,
        stop: CancellationToken,
    ) -> Self {
        Self {
            client: client.clone(),
            execution: execution.clone(),
            chunk_number,
            lease_holder: rand::random(),
            cancellation: Cancellation {
                execution_context: client.get_execution_context(execution),
                stop,
                skip_limit_exceeded: CancellationToken::new(),
            },
            items: ItemTracker::default(),
            is_first_attempt: false,
            page_send_signal: None,
        }
    }

    /// Returns the client for one page of a listing. Its requests count as idempotent. Their responses are neither
    /// saved nor cached, because the listing stores the pages. A request acquires its permit, and then waits until
    /// `send_signal` is cancelled.
    pub fn for_page(
        client: &ApiClient,
        execution: &StepExecutionId,
        send_signal: CancellationToken,
    ) -> Self {
        let calls = Self::new(client, execution, 0, CancellationToken::new());
        let processor = crate::CallingProcessor { index: 0, count: 1, is_idempotent: true };
        calls.items.begin_processor(processor, 0, Default::default());
        Self { page_send_signal: Some(send_signal), ..calls }
    }

    pub fn with_lease_holder(self, lease_holder: i64) -> Self {
        Self { lease_holder, ..self }
    }

    /// Reports the chunk's progress to `monitor`. If `can_defer` is true, exceeding `skip_limit` cancels waiting calls.
    pub fn with_monitor(mut self, monitor: &Arc<ProgressMonitor>, can_defer: bool) -> Self {
        self.items = ItemTracker::with_monitor(monitor.clone(), self.chunk_number);
        if can_defer {
            self.cancellation.skip_limit_exceeded = monitor.skip_limit_exceeded.clone();
        }
        self
    }

    /// Sends `request` within the API's limits until `read` accepts a response or the attempts are exhausted. A
    /// response that `read` accepts is saved until its item is written, so the call is not repeated. `read` receives
    /// `[secret]` instead of any secret of `request` that the API echoes. An error of class `Item` fails only the row;
    /// any other applies to the run.
    pub async fn call<T: Send>(
        &self,
        api: &Api,
        request: Request,
        read: impl Fn(&Answer) -> Result<T, Trouble> + Send + Sync,
    ) -> Result<T> {
        self.call_for_rows(api, request, &[], read).await
    }

    /// Like [`Self::call`], for a `request` whose response also serves the rows of `other_row_ids`.
    pub async fn call_for_rows<T: Send>(
        &self,
        api: &Api,
        request: Request,
        other_row_ids: &[u128],
        read: impl Fn(&Answer) -> Result<T, Trouble> + Send + Sync,
    ) -> Result<T> {
        let pair_with_key = |&id: &u128| (id, Request { id, ..request.clone() }.compute_key());
        let call = Call {
            api,
            key: request.compute_key(),
            sharing_rows: other_row_ids.iter().map(pair_with_key).collect(),
            row_ids: vec![request.id],
            is_idempotent: request.method.is_idempotent()
                || self.items.get_processor().is_idempotent
                || api.cache_ttl.is_some(),
            echo_mask: &request.build_echo_mask(),
            request,
            read: &read,
            has_failure: |_| false,
            read_usage: &|_| None,
            tokens: None,
            max_parse_attempts: 1,
            write_ahead_records: Vec::new(),
            is_repeat: false,
            bypasses_cache: false,
        };
        self.execute(&call).await.value
    }

    pub async fn execute<T>(&self, call: &Call<'_, T>) -> CallResult<T> {
        self.execute_with_transport(call, None).await
    }

    /// Like [`Self::execute`]. If `transport` is set, it sends the request instead of the HTTP client.
    pub async fn execute_with_transport<T>(
        &self,
        call: &Call<'_, T>,
        transport: Option<&dyn Transport>,
    ) -> CallResult<T> {
        let result = self.replay_or_request(call, transport).await;
        let mut result = result.unwrap_or_else(|error| CallResult::new(Err(error), false));
        result.value = result.value.map_err(|error| match error.class() {
            Class::Stopped if self.cancellation.skip_limit_exceeded.is_cancelled() => {
                self.items.mark_untried(&call.row_ids);
                call.sharing_rows
                    .iter()
                    .for_each(|(row_id, _)| self.items.mark_untried(&[*row_id]));
                Error::item(UNTRIED_CAUSE)
            }
            class => {
                let error = error.map_message(redact);
                if matches!(class, Class::Fatal | Class::Exhausted) {
                    self.cancellation.execution_context.terminate_calls(&error);
                }
                error
            }
        });
        result
    }

    async fn replay_or_request<T>(
        &self,
        call: &Call<'_, T>,
        transport: Option<&dyn Transport>,
    ) -> Result<CallResult<T>> {
        if self.page_send_signal.is_some() {
            return Box::pin(self.send(call, None, None)).await.map(|(result, _)| result);
        }
        // If a response saved by an earlier step execution would fail the item, an idempotent request is resent, since
        // the API's data may have been incomplete at the time.
        let is_outdated = |saved_result: &CallResult<T>| {
            saved_result.is_inherited
                && call.is_idempotent
                && saved_result.value.as_ref().map_or(true, call.has_failure)
        };
        let stored_response = self.load_response(call).await?;
        let saved_result = stored_response
            .as_ref()
            .and_then(|stored_response| self.parse_stored_response(call, stored_response));
        let cache_ttl = call.api.cache_ttl.filter(|_| !call.bypasses_cache);
        match (saved_result.filter(|saved_result| !is_outdated(saved_result)), cache_ttl) {
            (Some(saved_result), _) => Ok(saved_result),
            (None, Some(ttl)) => Box::pin(self.request_through_cache(call, transport, ttl)).await,
            (None, None) => {
                let location =
                    stored_response.as_ref().and_then(StoredResponse::restore_result_location);
                self.send(call, transport, location).await.map(|(result, _)| result)
            }
        }
    }

    /// Returns the result of the call's saved response, and sends nothing.
    pub async fn replay<T>(&self, call: &Call<'_, T>) -> Result<Option<CallResult<T>>> {
        Ok(self
            .load_response(call)
            .await?
            .and_then(|stored_response| self.parse_stored_response(call, &stored_response)))
    }

    async fn load_response<T>(&self, call: &Call<'_, T>) -> Result<Option<StoredResponse>> {
        let contents = self.load_records(call.list_keys().collect()).await?;
        let Some(content) = contents.iter().flatten().next() else { return Ok(None) };
        call.track_records(&self.items);
        let unsaved_keys =
            call.list_keys().zip(&contents).filter(|(_, saved_content)| saved_content.is_none());
        let copies = unsaved_keys.map(|(key, _)| (key, content.clone())).collect();
        self.save_records(copies).await?;
        Ok(responses::decompress(content))
    }

    /// Converts `stored_response` to a result, or returns `None` if a request must be sent. A rejection from an earlier
    /// step execution is ignored, since its cause may have been fixed before the run was resumed.
    fn parse_stored_response<T>(
        &self,
        call: &Call<'_, T>,
        stored_response: &StoredResponse,
    ) -> Option<CallResult<T>> {
        match &stored_response.incomplete {
            Some(Incomplete::Truncated { cause }) if !call.is_idempotent => {
                return Some(CallResult::new(Err(Error::item(cause)), false));
            }
            Some(_) => return None,
            None => {}
        }
        let response = responses::mask_echoes(stored_response.restore()?, call.echo_mask);
        let is_inherited = stored_response.execution.as_ref() != Some(&self.execution);
        match call.classify(&response) {
            Verdict::Rejected(_) if is_inherited => None,
            verdict => call
                .to_result(verdict, &response)
                .ok()
                .map(|result| CallResult { is_inherited, ..result }),
        }
    }

    /// Returns the content of the record under each of `keys`. Records of other runs are reassigned to this run, so
    /// that pruning an earlier run does not delete them.
    pub async fn load_records(&self, keys: Vec<u128>) -> Result<Vec<Option<Vec<u8>>>> {
        let records =
            self.wait_for_ledger(self.client.0.store.record_reads.submit(keys.clone())).await?;
        let inherited_records = keys.into_iter().zip(&records).filter_map(|(key, record)| {
            record
                .as_ref()
                .filter(|record| record.run != self.execution.run)
                .map(|record| (key, record.content.clone()))
        });
        self.save_records(inherited_records.collect()).await?;
        Ok(records.into_iter().map(|record| Some(record?.content)).collect())
    }

    /// Saves each content under its key, in one transaction.
    pub async fn save_records(&self, records: Vec<(u128, Vec<u8>)>) -> Result<()> {
        let to_write =
            |(key, content)| RecordWrite::Save { chunk: self.get_chunk_id(), key, content };
        self.write_records(records.into_iter().map(to_write).collect()).await
    }

    pub(crate) async fn write_records(&self, writes: Vec<RecordWrite>) -> Result<()> {
        if writes.is_empty() {
            return Ok(());
        }
        self.wait_for_ledger(self.client.0.store.record_writes.submit(writes)).await
    }

    /// Awaits `operation`. Unlike other waits, it continues for [`LEDGER_GRACE_PERIOD`] after `stop` is cancelled.
    pub(crate) async fn wait_for_ledger<T>(
        &self,
        operation: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let grace_period = async {
            self.cancellation.stop.cancelled().await;
            sleep(LEDGER_GRACE_PERIOD).await;
        };
        tokio::select! {
            output = operation => output,
            () = grace_period => Err(Error::stopped()),
        }
    }

    /// Awaits `future`, or drops it and returns an error if the run ends or the process stops first.
    pub async fn unless_stopped<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        self.cancellation.unless_stopped(future).await
    }

    /// Whether no further call may start: the run has ended, the process stops or `skip_limit` is exceeded.
    pub fn is_cancelled(&self) -> bool {
        let Cancellation { execution_context: run, stop, skip_limit_exceeded } = &self.cancellation;
        run.terminal_error.initialized()
            || stop.is_cancelled()
            || skip_limit_exceeded.is_cancelled()
    }

    /// Writes the chunk's call count, cache hits and cost for `api` to the ledger, so that the run's summary includes
    /// them.
    pub async fn flush_usage(&self, api: &Api) -> Result<()> {
        let (local_limiter, cache_hits) =
            (self.get_local_limiter(api), self.items.take_cache_hits(&api.name));
        self.wait_for_ledger(local_limiter.flush_usage(cache_hits)).await
    }

    pub fn get_chunk_id(&self) -> ChunkId {
        self.execution.chunk_id(self.chunk_number)
    }

    pub(crate) fn get_local_limiter(&self, api: &Api) -> Arc<LocalLimiter> {
        self.cancellation.execution_context.get_local_limiter(&self.client.0, api, &self.execution)
    }
}

impl Cancellation {
    /// Like [`Self::unless_stopped`], and also ends once `skip_limit` is exceeded.
    pub async fn run_until_cancelled<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        let output =
            self.unless_stopped(self.skip_limit_exceeded.run_until_cancelled(future)).await?;
        output.ok_or_else(Error::stopped)
    }

    async fn unless_stopped<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            error = self.execution_context.wait_for_termination() => Err(error),
            () = self.stop.cancelled() => Err(Error::stopped()),
            output = future => Ok(output),
        }
    }
}
