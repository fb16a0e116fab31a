//! Sends one request to an API, with retries, until it gets a final response or its attempts are exhausted.

use std::sync::Arc;
use std::time::Duration;

use chunkline_core::error::{Class, Error, Result};
use chunkline_core::secret::{EchoMask, RedactedBytes, redact};
use chunkline_job::Api;
use chunkline_ledger::{CacheWrite, RecordWrite};
use chunkline_transport::traces;
use futures::FutureExt;
use futures::future::OptionFuture;
use reqwest::StatusCode;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;
use tracing::{Span, field, info_span};

use crate::attempts::Attempts;
use crate::auth::{AuthSession, Authorization};
use crate::call::{Call, CallResult, Unresolved, describe_non_idempotent_failure};
use crate::classifier::{Denial, Verdict};
use crate::http::{self, Reply};
use crate::limiter::{Charge, Event, FailureKind, Seconds};
use crate::local_limiter::{LocalLimiter, PermitGuard};
use crate::responses::{self, Incomplete, StoredResponse};
use crate::{Answer, Calls, Request, Shared, Transport, Trouble, classifier};

/// APIs redirect once or twice, so more redirects than this are treated as a loop.
const MAX_REDIRECTS: u32 = 5;

/// An error message is truncated to this length, since it is stored in the limiter state, which is rewritten many times
/// a second.
const MAX_CAUSE_BYTES: usize = 400;

/// How long to retry after a 409 for a repeated idempotency key, which means that the API is still processing the first
/// request.
const CONFLICT_TIMEOUT: Duration = Duration::from_secs(120);
const MIN_CONFLICT_DELAY: Duration = Duration::from_millis(500);

/// A call's result, and its response if the result is `Ok`.
pub(crate) type ResultAndResponse<T> = (CallResult<T>, Option<Answer>);

struct Sender<'a, T> {
    calls: &'a Calls,
    call: &'a Call<'a, T>,
    /// A custom transport, or `None` to use the HTTP client.
    transport: Option<&'a dyn Transport>,
    local_limiter: Arc<LocalLimiter>,
    /// The request to send next, with the idempotency key set and any redirects applied, but without credentials.
    request: Request,
    auth: Option<AuthSession>,
    attempts: Attempts,
    redirect_count: u32,
    /// The number of successful responses that `call.read` has rejected.
    invalid_response_count: u32,
    first_conflict_at: Option<Instant>,
    /// Whether the API may have processed an attempt.
    may_have_effect: bool,
    /// Whether a non-idempotent request has received a 303. The saved record of the redirect must then be kept until
    /// the result is received.
    is_fetching_result: bool,
    has_written_ahead: bool,
}

struct Attempt {
    permit: PermitGuard,
    sent_at: Seconds,
    latency: Seconds,
    authorization: Option<Authorization>,
}

impl Attempt {
    /// Returns the mask for the credentials that were sent.
    fn get_echo_mask(&self) -> Option<&EchoMask> {
        self.authorization.as_ref()?.get_echo_mask()
    }

    fn record_response(self, has_data: bool) {
        self.permit.release(Event::Responded {
            sent_at: self.sent_at,
            latency: self.latency,
            has_data,
        });
    }
}

impl Calls {
    /// Sends the call's request, with retries. If `result_location` is set, the request has already taken effect, and
    /// only its result is fetched from that URL.
    pub(crate) async fn send<T>(
        &self,
        call: &Call<'_, T>,
        transport: Option<&dyn Transport>,
        result_location: Option<String>,
    ) -> Result<ResultAndResponse<T>> {
        let Shared { secrets, http, .. } = &*self.client.0;
        let auth = AuthSession::open(call.api, &call.request.url, secrets, http);
        let mut sender = Sender {
            calls: self,
            call,
            transport,
            local_limiter: self.get_local_limiter(call.api),
            request: call.request.with_idempotency_key(call.key),
            auth: auth.map_err(|error| error.at(format_args!("the API {}", call.api.name)))?,
            attempts: Attempts::default(),
            redirect_count: 0,
            invalid_response_count: 0,
            first_conflict_at: None,
            may_have_effect: call.is_repeat,
            is_fetching_result: result_location.is_some(),
            has_written_ahead: false,
        };
        if let Some(location) = result_location {
            http::apply_redirect(&mut sender.request, StatusCode::SEE_OTHER, &location)?;
        }
        let received = sender.send_with_retries().await;
        if !matches!(received, Ok((_, Some(_)))) {
            sender.undo_write_ahead().await?;
        }
        received
    }
}

impl<T> Sender<'_, T> {
    async fn send_with_retries(&mut self) -> Result<ResultAndResponse<T>> {
        if let Err(error) =
            check_cost_fits_rate(self.call.api, self.call.get_max_charge().rate_cost)
        {
            let can_split = self.call.is_idempotent || !self.may_have_effect;
            return Ok((CallResult::new(Err(self.add_api_name(error)), can_split), None));
        }
        loop {
            let (mut attempt, reply) = self.send_once().await?;
            let (attempt, kind, cause, retry_after) = match reply {
                Reply::Response(response) => match self.handle_response(attempt, response).await? {
                    NextAction::Done(received) => return Ok(received),
                    NextAction::Repeat(delay) => {
                        self.calls.cancellation.run_until_cancelled(sleep(delay)).await?;
                        continue;
                    }
                    NextAction::Retry { attempt, kind, cause, retry_after } => {
                        (*attempt, kind, cause, retry_after)
                    }
                },
                Reply::Redirect { status, location } => {
                    self.follow_redirect(attempt, status, &location).await?;
                    continue;
                }
                Reply::Truncated { status, cause, .. }
                    if !self.call.is_idempotent && !self.is_fetching_result =>
                {
                    return self.save_truncated(attempt, status, &cause).await;
                }
                Reply::Truncated { cause, is_retryable: false, .. } => {
                    return Err(self.add_api_name(Error::item(cause)));
                }
                Reply::Truncated { cause, .. } => (attempt, FailureKind::ServerError, cause, None),
                Reply::Failed(kind, cause) => (attempt, kind, cause, None),
                // A TLS handshake may have failed because a certificate has rotated.
                Reply::NonRetryable(error)
                    if error.class() == Class::Fatal
                        && self.renew_credentials(&mut attempt, Denial::Forbidden) =>
                {
                    continue;
                }
                Reply::NonRetryable(error) => return Err(self.add_api_name(error)),
            };
            self.back_off(attempt, kind, &cause, retry_after).await?;
        }
    }

    /// Acquires a permit and sends the request. Fails without sending if the retry budget is exhausted.
    async fn send_once(&mut self) -> Result<(Attempt, Reply)> {
        let Calls { cancellation, client, .. } = self.calls;
        loop {
            if let Some(auth) = &mut self.auth {
                let result =
                    cancellation.run_until_cancelled(auth.wait_for_token(self.call.api)).await?;
                result.map_err(|error| self.add_api_name(error))?;
            }
            let preparation = OptionFuture::from(self.transport.map(Transport::prepare_attempt));
            let pending_reply = cancellation.run_until_cancelled(preparation).await?.transpose()?;
            let (charge, is_page) =
                (self.call.get_max_charge(), self.calls.page_send_signal.is_some());
            let acquisition = self.local_limiter.acquire_permit(charge, &self.attempts, is_page);
            let mut permit = cancellation.run_until_cancelled(acquisition).await??;
            self.attempts.charge_retry_budget(permit.health(), self.call.api)?;
            if let Some(signal) = &self.calls.page_send_signal {
                signal.cancelled().await;
            }
            if !std::mem::replace(&mut self.has_written_ahead, true) {
                self.calls.save_records(self.call.write_ahead_records.clone()).await?;
            }
            let (cancellation, local_limiter, chunk_span) =
                (cancellation.clone(), self.local_limiter.clone(), Span::current());
            let authorization = match self.auth.as_ref().map(AuthSession::get_authorization) {
                // The access token expired while the call waited. The permit is released unused.
                Some(None) => continue,
                authorization => authorization.flatten(),
            };
            let authorized_request =
                authorization.as_ref().map(|auth| auth.authorize_request(&self.request));
            let response_future = pending_reply.unwrap_or_else(|| {
                let http = authorization.as_ref().and_then(Authorization::get_transport);
                let request = authorized_request.as_ref().unwrap_or(&self.request);
                http.unwrap_or(&client.0.http)
                    .prepare_request(request, self.call.api.timeout)
                    .boxed()
            });
            // A separate task, so that parsing the chunk's other responses cannot delay the call past its scheduled
            // time.
            let task = AbortOnDropHandle::new(tokio::spawn(async move {
                cancellation.run_until_cancelled(permit.wait_for_slot()).await.ok()?;
                let sent_at = permit.start_call()?;
                let reply = trace_request(&chunk_span, &local_limiter.api, response_future).await;
                let latency = local_limiter.now() - sent_at;
                Some((Attempt { permit, sent_at, latency, authorization }, reply))
            }));
            if let Some(attempt_and_reply) = task.await.map_err(Error::fatal)? {
                return Ok(attempt_and_reply);
            }
        }
    }

    async fn handle_response(
        &mut self,
        mut attempt: Attempt,
        response: Answer,
    ) -> Result<NextAction<T>> {
        let call = self.call;
        let echo_masks = attempt.get_echo_mask().into_iter().chain([call.echo_mask]);
        let response = echo_masks.fold(response, responses::mask_echoes);
        attempt.permit.observe_headers(&response.headers, attempt.sent_at);
        attempt.permit.actual_charge = call.read_charge(&response);
        if let Some(delay) = self.get_conflict_delay(&response) {
            attempt.record_response(false);
            return Ok(NextAction::Repeat(delay));
        }
        let verdict = call.classify(&response);
        if let Some((auth, authorization)) = self.auth.as_mut().zip(attempt.authorization.as_ref())
        {
            match classifier::find_denial(&response, &verdict) {
                None => auth.record_acceptance(authorization),
                Some(denial) => {
                    if self.renew_credentials(&mut attempt, denial) {
                        return Ok(NextAction::Repeat(Duration::ZERO));
                    }
                }
            }
        }
        if matches!(verdict, Verdict::Accepted(Err(Trouble::Item(_)))) {
            self.invalid_response_count += 1;
            if self.invalid_response_count < call.max_parse_attempts {
                attempt.record_response(false);
                return Ok(NextAction::Repeat(Duration::ZERO));
            }
        }
        let is_accepted = matches!(verdict, Verdict::Accepted(_));
        let mut result = match call.to_result(verdict, &response) {
            Ok(result) => result,
            Err(Unresolved::Retry { kind, cause, retry_after }) => {
                return Ok(NextAction::Retry {
                    attempt: Box::new(attempt),
                    kind,
                    cause,
                    retry_after,
                });
            }
            Err(Unresolved::EndRun(error)) => {
                // The API reported a success that the processor cannot use, so the response is saved. It is parsed
                // again after the job is corrected.
                if is_accepted && self.calls.page_send_signal.is_none() {
                    let stored_response = StoredResponse::new(&response, &self.calls.execution);
                    self.save_response(&stored_response, false).await?;
                }
                return Err(error);
            }
        };
        self.may_have_effect |= response.status.is_success();
        let is_success = result.value.is_ok();
        result.can_split &= !self.is_fetching_result;
        if self.calls.page_send_signal.is_none() && (is_success || !self.is_fetching_result) {
            // The permit is held until the response is saved, so a crash loses at most one response per permit.
            self.save_response(&StoredResponse::new(&response, &self.calls.execution), is_success)
                .await?;
        }
        let overrun = attempt.permit.find_overrun();
        attempt.record_response(is_success);
        // The response is saved, so the run does not pay for it again when it is resumed.
        if let Some(overrun) = overrun {
            result = CallResult::new(Err(overrun.to_error(call.api)), false);
        }
        Ok(NextAction::Done((result, is_success.then_some(response))))
    }

    /// Returns whether the denied `attempt` had outdated credentials, so that the request must be sent again. The
    /// attempt then has no cost, and counts as a failure of neither its item nor the API.
    fn renew_credentials(&mut self, attempt: &mut Attempt, denial: Denial) -> bool {
        let is_renewed = (self.auth.as_mut().zip(attempt.authorization.as_ref()))
            .is_some_and(|(auth, authorization)| auth.renew_credentials(authorization, denial));
        if is_renewed {
            attempt.permit.actual_charge = Charge::default();
            self.attempts.record_credential_renewal();
        }
        is_renewed
    }

    /// Returns the delay before the next attempt, if `response` is a 409 because an earlier attempt is still in
    /// progress and `CONFLICT_TIMEOUT` has not elapsed.
    fn get_conflict_delay(&mut self, response: &Answer) -> Option<Duration> {
        let is_conflict = response.status == StatusCode::CONFLICT
            && self.call.request.find_idempotency_header().is_some()
            && (self.may_have_effect || classifier::is_idempotency_conflict(response));
        self.may_have_effect |= is_conflict;
        let elapsed = is_conflict
            .then(|| self.first_conflict_at.get_or_insert_with(Instant::now).elapsed())?;
        (elapsed < CONFLICT_TIMEOUT).then(|| MIN_CONFLICT_DELAY.max(elapsed / 2))
    }

    async fn save_response(&self, response: &StoredResponse, is_cacheable: bool) -> Result<()> {
        let Self { calls, call, .. } = *self;
        let content = responses::compress(response);
        call.track_records(&calls.items);
        // The cache is written first, because after a crash a saved response is replayed without being cached.
        if let Some(ttl) = call.api.cache_ttl.filter(|_| is_cacheable) {
            let write = CacheWrite::Store {
                key: call.request.compute_cache_key(call.api),
                ttl,
                response: content.clone(),
            };
            calls.wait_for_ledger(calls.client.0.store.cache_writes.submit(write)).await?;
        }
        let contents = std::iter::repeat_n(content, 1 + call.sharing_rows.len());
        calls.save_records(call.list_keys().zip(contents).collect()).await
    }

    /// Records that a non-idempotent request got a 2xx status but no usable body, so that no retry sends it again.
    async fn save_truncated(
        &mut self,
        attempt: Attempt,
        status: StatusCode,
        cause: &str,
    ) -> Result<ResultAndResponse<T>> {
        self.may_have_effect = true;
        let cause = describe_non_idempotent_failure(&redact(cause));
        self.save_response(
            &StoredResponse::from_incomplete(
                status,
                Incomplete::Truncated { cause: cause.clone() },
            ),
            false,
        )
        .await?;
        attempt.record_response(false);
        Ok((CallResult::new(Err(Error::item(cause)), false), None))
    }

    async fn follow_redirect(
        &mut self,
        attempt: Attempt,
        status: StatusCode,
        location: &str,
    ) -> Result<()> {
        if status == StatusCode::SEE_OTHER && !self.call.is_idempotent && !self.is_fetching_result {
            (self.may_have_effect, self.is_fetching_result) = (true, true);
            let location =
                self.request.url.join(location).map_or_else(|_| location.to_owned(), String::from);
            let location = location.as_bytes();
            let location =
                attempt.get_echo_mask().map_or(location.into(), |mask| mask.apply(location));
            let incomplete = Incomplete::Redirected { location: RedactedBytes::new(&location) };
            self.save_response(&StoredResponse::from_incomplete(status, incomplete), false).await?;
        }
        http::apply_redirect(&mut self.request, status, location)
            .map_err(|error| self.add_api_name(error))?;
        attempt.record_response(false);
        self.redirect_count += 1;
        match self.redirect_count > MAX_REDIRECTS {
            true => {
                Err(self.add_api_name(Error::item(format!("more than {MAX_REDIRECTS} redirects"))))
            }
            false => Ok(()),
        }
    }

    async fn back_off(
        &mut self,
        attempt: Attempt,
        kind: FailureKind,
        cause: &str,
        retry_after: Option<Seconds>,
    ) -> Result<()> {
        let api = self.call.api;
        let mut cause = redact(cause);
        cause.truncate(cause.floor_char_boundary(MAX_CAUSE_BYTES));
        tracing::debug!("a call to the API {} failed: {cause}", api.name);
        attempt.permit.release(self.attempts.record_failure(
            kind,
            cause,
            attempt.sent_at,
            retry_after,
        ));
        self.may_have_effect |= matches!(
            kind,
            FailureKind::ServerError | FailureKind::Unavailable | FailureKind::TimedOut
        );
        self.undo_write_ahead().await?;
        let delay = self.attempts.compute_backoff(api.attempts.0) * rand::random_range(0.5..1.0);
        self.calls.cancellation.run_until_cancelled(sleep(Duration::from_secs_f64(delay))).await
    }

    /// Deletes the write-ahead records, unless the request is non-idempotent and may have taken effect: a retry in
    /// another step execution then needs them to send the identical request.
    async fn undo_write_ahead(&mut self) -> Result<()> {
        if !self.has_written_ahead || (self.may_have_effect && !self.call.is_idempotent) {
            return Ok(());
        }
        self.has_written_ahead = false;
        let deletes =
            self.call.write_ahead_records.iter().map(|(key, _)| RecordWrite::Delete { key: *key });
        self.calls.write_records(deletes.collect()).await
    }

    fn add_api_name(&self, error: Error) -> Error {
        error.at(format_args!("the API {}", self.call.api.name))
    }
}

/// The next action after a response.
enum NextAction<T> {
    Done(ResultAndResponse<T>),
    /// Sends the request again after this delay, without counting a failure.
    Repeat(Duration),
    Retry {
        attempt: Box<Attempt>,
        kind: FailureKind,
        cause: String,
        retry_after: Option<Seconds>,
    },
}

/// Awaits `response_future` in a tracing span. The span omits the URL, which may contain an item's data.
async fn trace_request(
    chunk_span: &Span,
    api: &Api,
    response_future: impl Future<Output = Reply>,
) -> Reply {
    const STATUS: &str = "http.response.status_code";
    let span = info_span!(
        parent: chunk_span, "call", api = api.name, otel.kind = "client",
        { STATUS } = field::Empty, otel.status_description = field::Empty
    );
    let reply = response_future.await;
    match &reply {
        Reply::Response(Answer { status, .. }) | Reply::Redirect { status, .. } => {
            span.record(STATUS, i64::from(status.as_u16()));
            if status.as_u16() >= 400 {
                traces::mark_failed(&span, status);
            }
        }
        Reply::Truncated { status, cause, .. } => {
            span.record(STATUS, i64::from(status.as_u16()));
            traces::mark_failed(&span, cause);
        }
        Reply::Failed(_, cause) => traces::mark_failed(&span, cause),
        Reply::NonRetryable(error) => traces::mark_failed(&span, error),
    }
    reply
}

fn check_cost_fits_rate(api: &Api, cost: u64) -> Result<()> {
    match api.cost_rate.0.iter().find(|rate| cost > rate.count) {
        None => Ok(()),
        Some(rate) => Err(Error::item(format!(
            "a call that costs {cost} can never fit the cost_rate of {} in {}; send less in one call",
            rate.count,
            humantime::format_duration(rate.period)
        ))),
    }
}
