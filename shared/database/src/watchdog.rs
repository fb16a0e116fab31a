//! Distinguishes a slow statement from a lost session by polling the server on another connection.
//!
//! A timeout cannot distinguish them: a trigger, a sort or a wait for a user's lock may take an hour, and would time
//! out at every retry.

use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use chunkline_core::error::{Class, Error, Result};
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use itertools::Itertools;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::Database;
use crate::backend::Server;
use crate::pool::{CONNECT_TIMEOUT, Lease, Pool, SESSION_NAME_MARKER};

/// Nearly every statement ends before the first poll.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// A session is lost when it has shown no activity for this long, in at least two polls: a single such poll may only
/// mean that this process was frozen.
const SESSION_LOST_TIMEOUT: Duration = Duration::from_secs(9);

/// A Chunkline process that holds a lock and sends nothing for this long counts as frozen.
const FROZEN_TIMEOUT: Duration = Duration::from_secs(3);

/// The delay before a wait is first logged, and the interval between later log messages.
const LOG_DELAY: Duration = Duration::from_secs(5);
const LOG_INTERVAL: Duration = Duration::from_secs(60);

/// A session as its server sees it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct SessionActivity {
    pub id: i64,
    pub name: String,
    /// Whether the server is waiting for the client, and not the client for the server.
    pub awaits_client: bool,
    /// Changes whenever the server receives data from the client or sends rows to it.
    pub progress: String,
}

/// Checks that one session is alive while a statement runs.
#[derive(Clone)]
pub(crate) struct SessionWatchdog {
    pub pool: Arc<Pool>,
    pub session_name: Arc<str>,
    pub lease: Arc<Lease>,
    pub scope: WaitScope,
}

/// The reason for a long wait, and when it was last observed. Clones of a [`Database`] share it.
pub(crate) type WaitScope = Arc<Mutex<Option<(String, Instant)>>>;

impl SessionWatchdog {
    /// Returns the result of `operation`, or an error if the session is lost first.
    pub async fn watch<T>(&self, operation: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = tokio::select! {
            biased;
            outcome = operation => outcome,
            error = async { self.clone().wait_until_lost().await } => Err(error),
        };
        if outcome.as_ref().is_err_and(|error| error.class() == Class::Transient) {
            self.pool.close_idle_sessions();
        }
        outcome
    }

    /// Applies [`Self::watch`] to each wait for an item of the stream `rows`.
    pub fn watch_stream<'a, T: 'a>(
        self,
        mut rows: BoxStream<'a, Result<T>>,
    ) -> BoxStream<'a, Result<T>> {
        let mut session_lost = None;
        let watched_rows = stream::poll_fn(move |context| {
            let next = match rows.poll_next_unpin(context) {
                Poll::Pending => {
                    let session_lost =
                        session_lost.get_or_insert_with(|| self.clone().wait_until_lost());
                    Some(Err(std::task::ready!(session_lost.poll_unpin(context))))
                }
                Poll::Ready(next) => next,
            };
            session_lost = None;
            Poll::Ready(next)
        });
        watched_rows.boxed()
    }

    fn wait_until_lost(self) -> BoxFuture<'static, Error> {
        Box::pin(async move {
            // A file database has no connection to lose, and its busy timeout reports a held lock.
            let Some(server) = self.pool.url.server() else { return std::future::pending().await };
            let mut state = WatchdogState::new();
            while state.inactive_poll_count < 2
                || state.last_activity_at.elapsed() < SESSION_LOST_TIMEOUT
            {
                sleep(POLL_INTERVAL).await;
                state.inactive_poll_count += 1;
                match timeout(CONNECT_TIMEOUT, Box::pin(self.poll_server(server, &mut state))).await
                {
                    // The server is up, but does not report its sessions.
                    Ok(Err(error)) if error.class() != Class::Transient => {
                        state.record_activity();
                        self.report_wait(&mut state, format!("no response yet ({error})"));
                    }
                    _ => {}
                }
            }
            self.pool.close_idle_sessions();
            Error::transient(format!("the database {} has stopped responding", self.pool.url))
                .with_code("database_session_lost")
        })
    }

    async fn poll_server(&self, server: &dyn Server, state: &mut WatchdogState) -> Result<()> {
        let monitor = self.pool.open_unless_at_limit().await?;
        let mut monitor =
            monitor.ok_or_else(|| Error::exhausted("no connection is available for monitoring"))?;
        let activities = server.list_session_and_blockers(&mut monitor, &self.session_name).await?;
        let (watched_sessions, blockers): (Vec<_>, Vec<_>) =
            activities.iter().partition(|activity| *activity.name == *self.session_name);

        if watched_sessions.iter().any(|session| !session.awaits_client) {
            state.record_activity();

            if !blockers.is_empty() || !server.reports_blockers() {
                self.lease.leave_sub_pool();
            }
            let blocker_list =
                blockers.iter().map(|blocker| format!("{} `{}`", blocker.id, blocker.name));
            let reason = match blocker_list.sorted().join(", ") {
                blocker_list if blocker_list.is_empty() => {
                    "it is still working on a statement".to_owned()
                }
                blocker_list => {
                    format!("a statement waits for a lock, behind session {blocker_list}")
                }
            };
            self.report_wait(state, reason);
        } else if state.has_polled
            && watched_sessions
                .iter()
                .any(|session| state.get_unchanged_duration(session).is_none())
        {
            state.record_activity();
        }
        let is_frozen = |session: &&SessionActivity| {
            session.awaits_client
                && state
                    .get_unchanged_duration(session)
                    .is_some_and(|duration| duration >= FROZEN_TIMEOUT)
        };
        let chunkline_blockers =
            blockers.into_iter().filter(|blocker| blocker.name.contains(SESSION_NAME_MARKER));
        for frozen_session in chunkline_blockers.filter(is_frozen).collect_vec() {
            // This is logged first: once the blocker is terminated, the watched statement may finish and cancel this
            // poll before the server replies.
            tracing::warn!(
                "ending the session of {}, which has frozen with a lock",
                frozen_session.name
            );
            server.end_session_if_unchanged(&mut monitor, frozen_session).await?;
        }
        state.record_sessions(activities);
        monitor.driver.disconnect().await;
        Ok(())
    }

    fn report_wait(&self, state: &mut WatchdogState, reason: String) {
        if state.started_at.elapsed() < LOG_DELAY {
            return;
        }
        let reason = format!("the database {}: {reason}", self.pool.url);
        if state.logged_at.is_none_or(|timestamp| timestamp.elapsed() >= LOG_INTERVAL) {
            state.logged_at = Some(Instant::now());
            tracing::info!("waiting for {reason}");
        }
        *self.scope.lock() = Some((reason, Instant::now()));
    }
}

/// The results of the polls during one wait.
struct WatchdogState {
    started_at: Instant,
    last_activity_at: Instant,
    inactive_poll_count: u32,
    logged_at: Option<Instant>,
    has_polled: bool,
    /// The sessions of the last poll, each with the time since which it is unchanged.
    last_sessions: Vec<(SessionActivity, Instant)>,
}

impl WatchdogState {
    fn new() -> Self {
        let now = Instant::now();
        Self {
            started_at: now,
            last_activity_at: now,
            inactive_poll_count: 0,
            logged_at: None,
            has_polled: false,
            last_sessions: Vec::new(),
        }
    }

    fn record_activity(&mut self) {
        (self.last_activity_at, self.inactive_poll_count) = (Instant::now(), 0);
    }

    fn get_unchanged_duration(&self, session: &SessionActivity) -> Option<Duration> {
        self.last_sessions
            .iter()
            .find(|(previous_activity, _)| previous_activity == session)
            .map(|(_, since)| since.elapsed())
    }

    fn record_sessions(&mut self, sessions: Vec<SessionActivity>) {
        let add_timestamp = |session: SessionActivity| {
            let since = Instant::now() - self.get_unchanged_duration(&session).unwrap_or_default();
            (session, since)
        };
        self.last_sessions = sessions.into_iter().map(add_timestamp).collect();
        self.has_polled = true;
    }
}

impl Database {
    /// Returns a handle on the same pool with a new wait scope: its [`Self::get_wait_reason`] reports only the waits of
    /// that handle and its clones.
    pub fn with_new_wait_scope(&self) -> Self {
        Self { wait_scope: WaitScope::default(), ..self.clone() }
    }

    /// Returns the reason for a current long wait of this handle or its clones, if any.
    pub fn get_wait_reason(&self) -> Option<String> {
        let reason = self.wait_scope.lock().clone();
        reason
            .filter(|(_, timestamp)| timestamp.elapsed() < 2 * POLL_INTERVAL)
            .map(|(reason, _)| reason)
    }
}
