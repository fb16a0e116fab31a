//! Retries with exponential backoff, for outages of the database or the broker.

use std::time::{Duration, Instant};

use crate::error::{Class, Result};
use crate::metrics::count_transient_error;

/// Exponential backoff with jitter. `MAX_DELAY` is low enough to detect a server's recovery within seconds.
struct Backoff {
    next_delay: Duration,
}

impl Default for Backoff {
    fn default() -> Self {
        Self { next_delay: Duration::from_millis(50) }
    }
}

impl Backoff {
    const MAX_DELAY: Duration = Duration::from_secs(3);

    async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay.mul_f64(rand::random_range(0.5..1.0))).await;
        self.next_delay = (self.next_delay * 2).min(Self::MAX_DELAY);
    }
}

/// Repeats `attempt` until it succeeds or fails with a non-transient error. `operation` names it in each retry's
/// warning.
pub fn retry_transient<T, F>(
    operation: &str,
    attempt: impl FnMut() -> F,
) -> impl Future<Output = Result<T>>
where
    F: Future<Output = Result<T>>,
{
    retry_with_backoff(operation, None, attempt)
}

/// Like [`retry_transient`], but returns the error once `timeout` has elapsed since the first failure.
pub fn retry_transient_with_timeout<T, F>(
    operation: &str,
    timeout: Duration,
    attempt: impl FnMut() -> F,
) -> impl Future<Output = Result<T>>
where
    F: Future<Output = Result<T>>,
{
    retry_with_backoff(operation, Some(timeout), attempt)
}

async fn retry_with_backoff<T, F>(
    operation: &str,
    timeout: Option<Duration>,
    mut attempt: impl FnMut() -> F,
) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let (mut backoff, mut first_failed_at) = (Backoff::default(), None);
    loop {
        let started_at = Instant::now();
        let error = match attempt().await {
            Err(error) if error.class() == Class::Transient => error,
            outcome => return outcome,
        };
        let elapsed = first_failed_at.get_or_insert_with(Instant::now).elapsed();
        match timeout {
            None => tracing::warn!("cannot {operation} yet, trying again: {error}"),
            Some(timeout) if elapsed >= timeout => return Err(error),
            Some(timeout) => {
                let timeout = humantime::format_duration(timeout);
                tracing::warn!("cannot {operation} yet, trying again for up to {timeout}: {error}");
            }
        }
        count_transient_error();
        // Reset the backoff if the attempt took longer than `MAX_DELAY`: either this is a new outage, or the attempt
        // itself was a sufficient delay.
        if started_at.elapsed() > Backoff::MAX_DELAY {
            backoff = Backoff::default();
        }
        let remaining_time = timeout.map_or(Duration::MAX, |timeout| timeout - elapsed);
        let _ = tokio::time::timeout(remaining_time, backoff.wait()).await;
    }
}
