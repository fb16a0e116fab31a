//! Tracks abandoned sessions: those that the client closed while a statement was running. A server detects the
//! disconnect only when it sends a response. Until then the statement keeps running and holds its locks.

use std::collections::VecDeque;
use std::sync::Arc;

use chunkline_core::error::Result;
use parking_lot::Mutex;

use crate::Database;

/// The maximum number of session names to store, which exceeds a producer's number of concurrent sessions. The server
/// has already detected the disconnect of older sessions.
const MAX_SESSION_COUNT: usize = 16;

/// The names of the most recently abandoned sessions.
#[derive(Default)]
pub(crate) struct AbandonedSessions(Mutex<VecDeque<Arc<str>>>);

impl AbandonedSessions {
    pub fn add(&self, session: Arc<str>) {
        let mut names = self.0.lock();
        names.truncate(MAX_SESSION_COUNT - 1);
        names.push_front(session);
    }
}

impl Database {
    /// Terminates the abandoned sessions on the server, which rolls back their transactions.
    pub async fn terminate_abandoned_sessions(&self) -> Result<()> {
        let names = std::mem::take(&mut *self.pool.abandoned_sessions.0.lock());
        // A file database has no server sessions: its statements run in this process.
        let Some(server) = self.url().server().filter(|_| !names.is_empty()) else { return Ok(()) };
        let mut monitor_session = self.pool.open_session().await?;
        for name in names {
            server.end_session(&mut monitor_session, &name).await?;
        }
        monitor_session.driver.disconnect().await;
        Ok(())
    }
}
