//! The sessions that a process keeps open with one database.
//!
//! sqlx's own pool is not used, because it pings a session on every release, with no timeout, and hides the cause of
//! connection errors.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use chunkline_core::error::{Error, Result};
use chunkline_core::process::get_process_name;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

use crate::abandoned::AbandonedSessions;
use crate::server_settings::ServerSettings;
use crate::session::Session;
use crate::{Access, Database, DatabaseUrl, registry};

/// Allows for TLS and authentication over a high-latency link, and still detects a server's recovery quickly.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);

/// How long a caller waits for a free session before it gets a transient error.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(30);

/// An idle session is closed after these timeouts, to free a server connection. A read-only pool belongs to a source,
/// and is idle while other steps run.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const READ_IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// After the server refuses a session, the pool waits this long before it opens another, unless it has none in use.
const LIMIT_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// How long the cached [`ServerSettings`] are used for new sessions.
const SETTINGS_TTL: Duration = Duration::from_secs(60);

/// How many sessions may wait for locks outside the sub-pools, as a multiple of the pool's size. A job has at most
/// four such sessions, and usually two.
const BLOCKED_SESSIONS_PER_POOL_SLOT: usize = 4;

/// Identifies Chunkline's sessions. See `create_session_name` for the format of a session name.
pub(crate) const SESSION_NAME_MARKER: &str = " (chunkline:";

pub(crate) struct Pool {
    pub url: DatabaseUrl,
    access: Access,
    pub abandoned_sessions: AbandonedSessions,
    /// Heartbeats and leases have a sub-pool of their own, so that slow commits cannot cause a heartbeat timeout.
    pub statement_pool: SubPool,
    pub transaction_pool: SubPool,
    /// Permits for the sessions that have left their sub-pool while they wait for a lock.
    blocked_permits: Arc<Semaphore>,
    /// A stack: the most recently used session is last.
    idle_sessions: Mutex<Vec<(Session, Instant)>>,
    /// The number of [`Lease`]s.
    leased_count: AtomicUsize,
    lease_ended: Notify,
    /// When the server last refused a session because of a connection limit.
    refused_at: Mutex<Option<Instant>>,
    settings: Mutex<Option<(ServerSettings, Instant)>>,
    /// How many callers of [`Database::connect`] have not closed the pool.
    owner_count: Mutex<usize>,
}

pub(crate) struct SubPool {
    size: u32,
    permits: Arc<Semaphore>,
}

/// A permit to use one session.
pub(crate) struct Lease {
    pool: Arc<Pool>,
    /// The permit, and whether it is from [`Pool::blocked_permits`].
    permit: Mutex<(OwnedSemaphorePermit, bool)>,
}

impl Pool {
    /// Creates an empty pool. Sessions are opened on demand.
    pub fn new(url: &DatabaseUrl, access: Access, size: u32) -> Arc<Self> {
        // A file database allows one writer at a time, and a semaphore queues them more fairly than SQLite's busy
        // handler.
        let (statement_size, transaction_size) =
            if url.is_file() { (10, 1) } else { (size * 2 / 5, size - size * 2 / 5) };
        let pool = Arc::new(Self {
            url: url.clone(),
            access,
            abandoned_sessions: AbandonedSessions::default(),
            statement_pool: SubPool::new(statement_size),
            transaction_pool: SubPool::new(transaction_size),
            blocked_permits: Arc::new(Semaphore::new(
                BLOCKED_SESSIONS_PER_POOL_SLOT * size as usize,
            )),
            idle_sessions: Mutex::default(),
            leased_count: AtomicUsize::new(0),
            lease_ended: Notify::new(),
            refused_at: Mutex::default(),
            settings: Mutex::default(),
            owner_count: Mutex::new(1),
        });
        if !url.is_file() {
            tokio::spawn(expire_idle_sessions(Arc::downgrade(&pool)));
        }
        pool
    }

    /// Increments the owner count, which [`Self::close`] decrements. Returns `false` if the pool is closed.
    pub fn add_owner(&self) -> bool {
        let mut owner_count = self.owner_count.lock();
        *owner_count += usize::from(*owner_count > 0);
        *owner_count > 0
    }

    pub async fn acquire(self: &Arc<Self>, sub_pool: &SubPool) -> Result<(Session, Lease)> {
        let permit = timeout(ACQUIRE_TIMEOUT, sub_pool.permits.clone().acquire_owned()).await;
        let permit = permit
            .map_err(|_| Error::transient("all of this process's connections are busy"))?
            .map_err(|_| Error::stopped())?;
        let idle = self.lock_idle_sessions().pop();
        let session = match idle {
            Some((session, _)) => session,
            None => Box::pin(self.open_or_wait_for_session()).await?,
        };
        self.leased_count.fetch_add(1, Ordering::Relaxed);
        Ok((session, Lease { pool: self.clone(), permit: Mutex::new((permit, false)) }))
    }

    /// Opens a session. If the server is at its connection limit, waits for one of this pool's sessions to be released.
    async fn open_or_wait_for_session(&self) -> Result<Session> {
        /// How long to retry while this pool has no sessions. It is longer than a server takes to end a closed session.
        const NO_SESSION_TIMEOUT: Duration = Duration::from_millis(500);
        let (started_at, mut last_leased_at) = (Instant::now(), Instant::now());
        while started_at.elapsed() < ACQUIRE_TIMEOUT {
            let has_no_leases = self.leased_count.load(Ordering::Relaxed) == 0;
            let is_retry_due = self
                .refused_at
                .lock()
                .is_none_or(|refused_at| refused_at.elapsed() >= LIMIT_RETRY_INTERVAL);
            if has_no_leases || is_retry_due {
                if let Some(session) = self.open_with_settings().await? {
                    return Ok(session);
                }
                *self.refused_at.lock() = Some(Instant::now());
            }
            if self.leased_count.load(Ordering::Relaxed) > 0 {
                last_leased_at = Instant::now();
            } else if self.lock_idle_sessions().is_empty() {
                if last_leased_at.elapsed() >= NO_SESSION_TIMEOUT {
                    break;
                }
                registry::close_idle_sessions();
            }
            if self.lock_idle_sessions().is_empty() {
                let _ = timeout(NO_SESSION_TIMEOUT / 2, self.lease_ended.notified()).await;
            }
            if let Some((session, _)) = self.lock_idle_sessions().pop() {
                return Ok(session);
            }
        }
        Err(create_limit_error())
    }

    /// Opens a session in the server's time zone. Returns `None` if the server is at its connection limit.
    async fn open_with_settings(&self) -> Result<Option<Session>> {
        let are_settings_fresh = self
            .settings
            .lock()
            .as_ref()
            .is_some_and(|(_, fetched_at)| fetched_at.elapsed() < SETTINGS_TTL);
        if let Some(server) = self.url.server()
            && !are_settings_fresh
        {
            let name = create_session_name(&self.url);
            let Some(settings) = with_connect_timeout(server.fetch_settings(&name)).await? else {
                return Ok(None);
            };
            *self.settings.lock() = Some((settings, Instant::now()));
        }
        self.open_unless_at_limit().await
    }

    pub fn get_server_settings(&self) -> ServerSettings {
        self.settings.lock().as_ref().map_or_default(|(settings, _)| settings.clone())
    }

    /// Opens a session that belongs to no sub-pool.
    pub async fn open_session(&self) -> Result<Session> {
        self.open_unless_at_limit().await?.ok_or_else(create_limit_error)
    }

    pub async fn open_unless_at_limit(&self) -> Result<Option<Session>> {
        let name = create_session_name(&self.url);
        let settings = self.get_server_settings();
        let connect_future = self.url.backend().connect(&name, self.access, &settings);
        // Opening a file waits for as long as another process holds its lock.
        let driver = if self.url.is_file() {
            connect_future.await?
        } else {
            with_connect_timeout(connect_future).await?
        };
        Ok(driver.map(|driver| Session { driver, name: name.into(), time_zone: None }))
    }

    pub fn release(&self, session: Session) {
        let mut idle = self.lock_idle_sessions();
        // Sessions that wait for locks do not count toward the pool's size, so there may be a surplus to close.
        if idle.len() < (self.statement_pool.size + self.transaction_pool.size) as usize {
            idle.push((session, Instant::now()));
        }
    }

    /// Closes the idle sessions. The cause of one session's failure, such as a failover, has probably broken them too.
    pub fn close_idle_sessions(&self) {
        self.idle_sessions.lock().clear();
    }

    /// Returns the idle sessions, after closing those that have expired.
    fn lock_idle_sessions(&self) -> MutexGuard<'_, Vec<(Session, Instant)>> {
        let is_source = self.access == Access::Read && !self.url.is_file();
        let idle_timeout = if is_source { READ_IDLE_TIMEOUT } else { IDLE_TIMEOUT };
        let mut idle = self.idle_sessions.lock();
        idle.retain(|(_, idle_since)| idle_since.elapsed() < idle_timeout);
        idle
    }

    /// Removes an owner. If it was the last owner, waits until no session is in use, and closes all sessions.
    pub async fn close(&self) {
        {
            let mut owner_count = self.owner_count.lock();
            *owner_count = owner_count.saturating_sub(1);
            if *owner_count > 0 {
                return;
            }
        }
        for sub_pool in [&self.statement_pool, &self.transaction_pool] {
            let _all_permits = sub_pool.permits.acquire_many(sub_pool.size).await;
            sub_pool.permits.close();
        }
        let idle = std::mem::take(&mut *self.lock_idle_sessions());
        for (session, _) in idle {
            session.driver.disconnect().await;
        }
    }
}

impl SubPool {
    fn new(size: u32) -> Self {
        Self { size, permits: Arc::new(Semaphore::new(size as usize)) }
    }
}

impl Lease {
    /// Exchanges the sub-pool's permit for one from [`Pool::blocked_permits`], if one is free, so that a session that
    /// waits for a lock does not block other jobs.
    pub fn leave_sub_pool(&self) {
        let mut permit = self.permit.lock();
        if !permit.1
            && let Ok(blocked_permit) = self.pool.blocked_permits.clone().try_acquire_owned()
        {
            *permit = (blocked_permit, true);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.pool.leased_count.fetch_sub(1, Ordering::Relaxed);
        self.pool.lease_ended.notify_one();
    }
}

/// Periodically closes the expired idle sessions, until `pool` is dropped.
async fn expire_idle_sessions(pool: Weak<Pool>) {
    loop {
        sleep(READ_IDLE_TIMEOUT / 2).await;
        let Some(pool) = pool.upgrade() else { return };
        drop(pool.lock_idle_sessions());
    }
}

fn create_limit_error() -> Error {
    Error::transient(format!(
        "it is at its limit of connections; allow at least {} for each Chunkline process",
        Database::MIN_POOL_SIZE
    ))
    .with_code("database_connection_limit")
}

async fn with_connect_timeout<T>(connect_future: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(CONNECT_TIMEOUT, connect_future).await.map_err(|_| {
        Error::transient(format!("connection timed out after {CONNECT_TIMEOUT:?}"))
            .with_code("database_connect_timeout")
    })?
}

/// Returns a unique name, such as `chunkline-consumer 4121@web-2 (chunkline:09af31c7)`. PostgreSQL truncates a name to
/// 63 ASCII characters.
fn create_session_name(url: &DatabaseUrl) -> String {
    let application_name = url.server().and_then(|server| server.application_name());
    let process =
        application_name.unwrap_or(get_process_name()).replace(|c| !matches!(c, ' '..='~'), "?");
    format!("{process:.42}{SESSION_NAME_MARKER}{:08x})", rand::random::<u32>())
}
