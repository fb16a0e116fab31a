//! Obtains an access token and refreshes it before it expires. One background task sends the token requests, while any
//! call is subscribed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use chunkline_core::error::{Class, Error, Result};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout_at};

use super::credential::{Credential, Field};
use super::grant::{IssuedToken, TokenFailure};
use super::loader::Loader;
use crate::http::HttpTransport;
use crate::limiter::OUTAGE_TIMEOUT;

/// A token is refreshed `min(lifetime / 2, MAX_REFRESH_MARGIN)` before it expires.
const MAX_REFRESH_MARGIN: Duration = Duration::from_mins(1);

/// A token is not sent within `min(lifetime / 5, MAX_EXPIRY_MARGIN)` of its expiry, as it could expire in transit.
const MAX_EXPIRY_MARGIN: Duration = Duration::from_secs(10);

/// A token is valid for at least this long after it arrives, so that calls progress even if the endpoint's latency
/// exceeds the lifetime.
const MIN_VALIDITY: Duration = Duration::from_millis(500);

/// The delay after a failed token request doubles between these bounds.
const INITIAL_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(4);

pub struct Token {
    pub credential: Credential,
    valid_until: Instant,
    /// Whether the previous token was invalidated, as opposed to refreshed on schedule.
    is_replacement: bool,
    was_accepted: AtomicBool,
    /// Whether the latest response to a request with this token was a denial.
    is_denied: AtomicBool,
}

impl Token {
    pub fn record_acceptance(&self) {
        self.was_accepted.store(true, Relaxed);
        self.is_denied.store(false, Relaxed);
    }

    pub fn record_denial(&self) {
        self.is_denied.store(true, Relaxed);
    }

    /// Whether replacing this token could resolve a denial. False if this token already replaced a denied one and was
    /// never accepted, since the API would deny the next token too.
    pub fn is_replaceable(&self) -> bool {
        !self.is_replacement || self.was_accepted.load(Relaxed)
    }
}

struct State {
    token: Option<Arc<Token>>,
    is_invalidated: bool,
    /// The error of the latest token request, and when that request ended.
    failure: Option<(Error, Instant)>,
    next_request_at: Instant,
}

impl State {
    fn get_valid_token(&self) -> Option<&Arc<Token>> {
        let token = self.token.as_ref()?;
        (!self.is_invalidated && Instant::now() < token.valid_until).then_some(token)
    }

    fn is_current(&self, token: &Arc<Token>) -> bool {
        !self.is_invalidated && self.token.as_ref().is_some_and(|other| Arc::ptr_eq(other, token))
    }

    fn store_token(&mut self, issued_token: IssuedToken, requested_at: Instant) {
        let IssuedToken { value, lifetime } = issued_token;
        let (expires_at, now) = (requested_at + lifetime, Instant::now());
        let field =
            Field::from_bearer_token(value.expose()).expect("the grant validates the token");
        let previous = self.token.as_ref().map(|token| &token.credential);
        let token = Token {
            credential: Credential::new(field, vec![value], previous),
            valid_until: (expires_at - MAX_EXPIRY_MARGIN.min(lifetime / 5)).max(now + MIN_VALIDITY),
            is_replacement: self.is_invalidated,
            was_accepted: AtomicBool::new(false),
            is_denied: AtomicBool::new(false),
        };
        let refresh_at = expires_at - MAX_REFRESH_MARGIN.min(lifetime / 2);
        *self = Self {
            token: Some(Arc::new(token)),
            is_invalidated: false,
            failure: None,
            next_request_at: refresh_at.max(now + MIN_VALIDITY / 2),
        };
    }
}

pub struct TokenSource {
    loader: Arc<Loader>,
    /// The transport to use if the API has no `tls` settings.
    default_transport: HttpTransport,
    /// Each receiver is a call that needs a token.
    state: watch::Sender<State>,
    invalidated: Notify,
    /// The timeout of a token request: the `timeout` of the latest subscriber's API.
    timeout: Mutex<Duration>,
    refresh_task: Mutex<Option<JoinHandle<()>>>,
}

impl TokenSource {
    pub fn new(loader: Arc<Loader>, default_transport: HttpTransport) -> Self {
        let next_request_at = Instant::now();
        let state = State { token: None, is_invalidated: false, failure: None, next_request_at };
        let (invalidated, timeout, refresh_task) = Default::default();
        let state = watch::Sender::new(state);
        Self { loader, default_transport, state, invalidated, timeout, refresh_task }
    }

    pub fn subscribe(self: &Arc<Self>, timeout: Duration) -> TokenSubscription {
        let mut refresh_task = self.refresh_task.lock();
        *self.timeout.lock() = timeout;
        // If the previous calls ended with a denial, the client's permissions may have been fixed since.
        if self.state.receiver_count() == 0
            && let Some(token) = self.get_valid_token()
            && token.is_denied.load(Relaxed)
        {
            self.invalidate_if_current(&token);
        }
        let subscription = TokenSubscription(self.state.subscribe());
        if refresh_task.as_ref().is_none_or(JoinHandle::is_finished) {
            *refresh_task = Some(tokio::spawn(self.clone().run_refresh_loop()));
        }
        subscription
    }

    pub fn get_valid_token(&self) -> Option<Arc<Token>> {
        self.state.borrow().get_valid_token().cloned()
    }

    /// Whether `token` has been neither invalidated nor replaced.
    pub fn is_current(&self, token: &Arc<Token>) -> bool {
        self.state.borrow().is_current(token)
    }

    /// Returns whether `token` was current, in which case a new one is requested.
    pub fn invalidate_if_current(&self, token: &Arc<Token>) -> bool {
        self.state.send_if_modified(|state| {
            let is_current = state.is_current(token);
            if is_current {
                (state.is_invalidated, state.next_request_at) = (true, Instant::now());
                self.invalidated.notify_one();
            }
            is_current
        })
    }

    /// Returns the error of the latest token request, if there is no valid token.
    pub fn get_blocking_error(&self) -> Option<Error> {
        let state = self.state.borrow();
        let (error, _) = state.failure.as_ref()?;
        state.get_valid_token().is_none().then(|| error.clone())
    }

    async fn run_refresh_loop(self: Arc<Self>) {
        let mut backoff = INITIAL_BACKOFF;
        loop {
            let next_request_at = self.state.borrow().next_request_at;
            if timeout_at(next_request_at, self.invalidated.notified()).await.is_ok() {
                continue;
            }
            if self.stop_if_unsubscribed() {
                return;
            }
            let (loaded, timeout) = (self.loader.reload(), *self.timeout.lock());
            let grant = loaded.grant.as_ref().expect("only a grant has a token source");
            let transport = loaded.transport.as_ref().unwrap_or(&self.default_transport);
            let requested_at = Instant::now();
            match grant.request_token(transport, timeout).await {
                Ok(issued_token) => {
                    backoff = INITIAL_BACKOFF;
                    self.state.send_modify(|state| state.store_token(issued_token, requested_at));
                }
                // A secret has rotated during the request.
                Err(_) if !Arc::ptr_eq(&loaded, &self.loader.reload()) => {}
                Err(failure) => {
                    self.record_failure(failure, backoff.mul_f64(rand::random_range(0.5..1.0)));
                    backoff = (backoff * 2).min(MAX_BACKOFF);
                }
            }
        }
    }

    /// Returns whether no call is subscribed. The next subscriber then starts a new task.
    fn stop_if_unsubscribed(&self) -> bool {
        self.refresh_task.lock().take_if(|_| self.state.receiver_count() == 0).is_some()
    }

    fn record_failure(&self, TokenFailure { error, retry_after }: TokenFailure, backoff: Duration) {
        let (error, now) = (error.at("the token request failed"), Instant::now());
        tracing::debug!("{error}");
        self.state.send_modify(|state| {
            state.failure = Some((error, now));
            state.next_request_at = now + backoff.max(retry_after.unwrap_or_default());
        });
    }
}

pub struct TokenSubscription(watch::Receiver<State>);

impl TokenSubscription {
    /// Waits until there is a valid token. Fails if a token request fails permanently, or after `max_wait`.
    pub async fn wait_for_token(&mut self, max_wait: Option<Duration>) -> Result<()> {
        let max_wait = max_wait.unwrap_or(Duration::from_secs_f64(OUTAGE_TIMEOUT));
        let (started_at, mut result) = (Instant::now(), Ok(()));
        let has_result = |state: &State| match &state.failure {
            _ if state.get_valid_token().is_some() => true,
            // A failure from before `started_at` is ignored, since its cause may have been fixed.
            Some((error, failed_at))
                if error.class() != Class::Transient && *failed_at >= started_at =>
            {
                result = Err(error.clone());
                true
            }
            _ => false,
        };
        if tokio::time::timeout(max_wait, self.0.wait_for(has_result)).await.is_ok() {
            return result;
        }
        let cause = match &self.0.borrow().failure {
            Some((error, _)) => error.to_string(),
            None => "the token request has no response yet".to_owned(),
        };
        Err(Error::exhausted(format!(
            "{cause}; resume when the token endpoint is available (waited {}; `max_wait` sets how long)",
            humantime::format_duration(max_wait)
        ))
        .with_code("api_unavailable"))
    }
}
