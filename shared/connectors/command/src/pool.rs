//! The subprocess pool of a command with `api`. Each subprocess handles one request at a time, so the program makes its
//! call within the permit's time slot, and need not be concurrent.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use chunkline_connector::commands::Program;
use chunkline_core::error::{Error, Result};
use chunkline_job::{Api, Count};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::child::{Child, SubprocessError, build_startup_error, format_message};
use crate::protocol::INITIAL_ID_RANGE;

/// The default number of subprocesses. An interpreter with an SDK uses about 100 MB, so a pool of this size fits in a
/// small container.
const DEFAULT_POOL_SIZE: Count = Count(8);

pub struct Pool {
    name: String,
    pub program: Program,
    pub api: Api,
    startup_timeout: Duration,
    /// One permit for each subprocess that may exist.
    capacity: Arc<Semaphore>,
    idle_children: Mutex<Vec<Child>>,
    first_id: u64,
    next_id: AtomicU64,
}

/// A subprocess that is waiting for input. Dropping it returns the subprocess to the pool.
pub struct PooledChild {
    pool: Arc<Pool>,
    /// `None` while a request is in flight, so that dropping the request's future kills the subprocess.
    child: Option<Child>,
    pub request_id: u64,
    _capacity_permit: OwnedSemaphorePermit,
}

impl Pool {
    pub fn new(
        name: String,
        program: Program,
        startup_timeout: Duration,
        api: Api,
        size: Option<Count>,
    ) -> Self {
        let max_concurrency = api.max_concurrency.map_or(u32::MAX, |count| count.0);
        let size = size.unwrap_or(DEFAULT_POOL_SIZE).0.min(max_concurrency);
        let first_id = rand::random_range(INITIAL_ID_RANGE);
        Self {
            name,
            program,
            api,
            startup_timeout,
            capacity: Arc::new(Semaphore::new(size as usize)),
            idle_children: Mutex::default(),
            first_id,
            next_id: first_id.into(),
        }
    }

    pub async fn acquire_child(self: &Arc<Self>) -> Result<PooledChild> {
        let permit =
            self.capacity.clone().acquire_owned().await.expect("the semaphore is never closed");
        Ok(PooledChild {
            pool: self.clone(),
            child: Some(self.take_or_spawn_child().await?),
            request_id: self.next_id.fetch_add(1, Ordering::Relaxed),
            _capacity_permit: permit,
        })
    }

    /// Returns a subprocess that is reading its input. An idle subprocess that has exited or hung since its last
    /// response is replaced.
    async fn take_or_spawn_child(&self) -> Result<Child> {
        let idle_child = self.idle_children.lock().pop();
        if let Some(mut child) = idle_child {
            let Err(failure) = child.wait_until_reading(self.startup_timeout).await else {
                return Ok(child);
            };
            let message = self.format_message(&child.terminate(&failure).await);
            // The output may be a second response to an item that is already committed.
            if matches!(failure, SubprocessError::InvalidResponse(_)) {
                return Err(Error::fatal(message));
            }
            tracing::warn!("{message}");
        }
        let mut child = Child::spawn(&self.name, &self.program)
            .map_err(|error| build_startup_error(&self.name, error))?;
        match child.wait_until_reading(self.startup_timeout).await {
            Ok(()) => Ok(child),
            Err(failure) => Err(build_startup_error(
                &self.name,
                format!("it {}", child.terminate(&failure).await),
            )),
        }
    }

    pub fn is_earlier_request(&self, id: u64) -> bool {
        (self.first_id..self.next_id.load(Ordering::Relaxed)).contains(&id)
    }

    pub fn format_message(&self, message: &str) -> String {
        format_message(&self.name, message)
    }
}

impl PooledChild {
    /// Sends `request`, and passes the response to `on_line`. After a failure, kills the subprocess and returns the
    /// failure with its description.
    pub async fn exchange_line(
        mut self,
        request: &str,
        on_line: impl FnMut(&[u8]) -> Result<bool, SubprocessError>,
    ) -> Result<(), (SubprocessError, String)> {
        let mut child = self.child.take().expect("only this method takes the subprocess");
        let Err(failure) =
            child.exchange_lines(request.as_bytes(), self.pool.api.timeout, on_line).await
        else {
            self.child = Some(child);
            return Ok(());
        };
        let description = self.pool.format_message(&child.terminate(&failure).await);
        Err((failure, description))
    }
}

impl Drop for PooledChild {
    fn drop(&mut self) {
        self.pool.idle_children.lock().extend(self.child.take());
    }
}
