//! Graceful shutdown on SIGINT and SIGTERM.

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// Returns a token that the first SIGINT or SIGTERM cancels. A second signal exits immediately with `exit_code`, which
/// is safe because runs recover from a crash.
pub fn create_stop_token(exit_code: u8) -> std::io::Result<CancellationToken> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let stop = CancellationToken::new();
    let token = stop.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
            if stop.is_cancelled() {
                std::process::exit(exit_code.into());
            }
            tracing::info!("stopping; a second signal exits immediately");
            stop.cancel();
        }
    });
    Ok(token)
}
