//! Single-flight processing: deduplicates redeliveries of a chunk that is still in progress.
//!
//! The broker redelivers a chunk when a connection breaks or its `consumer_timeout` expires. Each duplicate would
//! otherwise use memory until the first delivery finishes, and be treated as a suspected poison message.

use std::collections::HashMap;

use chunkline_transport::Disposition;
use parking_lot::Mutex;
use tokio::sync::watch;

type DispositionReceiver = watch::Receiver<Option<Disposition>>;

#[derive(Default)]
pub struct SingleFlight(Mutex<HashMap<i64, DispositionReceiver>>);

impl SingleFlight {
    /// Awaits `future`. If `is_redelivered` and `chunk` is still in progress, returns the result of that delivery
    /// instead.
    pub async fn run_or_join(
        &self,
        chunk: i64,
        is_redelivered: bool,
        future: impl Future<Output = Disposition>,
    ) -> Disposition {
        let active_receiver = self.0.lock().get(&chunk).cloned();
        if let Some(mut active_receiver) = active_receiver.filter(|_| is_redelivered) {
            drop(future);
            let outcome = active_receiver.wait_for(Option::is_some).await;
            return outcome.ok().and_then(|outcome| *outcome).unwrap_or(Disposition::Requeue);
        }
        let (sender, receiver) = watch::channel(None);
        self.0.lock().insert(chunk, receiver);
        let disposition = future.await;
        self.0.lock().remove(&chunk);
        sender.send_replace(Some(disposition));
        disposition
    }
}
