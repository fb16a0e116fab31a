//! A consumer's access to saved and cached responses. Concurrent operations are batched into one statement (group
//! commit).

use chunkline_core::error::{Error, Result};
use chunkline_core::retry::retry_transient;
use chunkline_ledger::{CacheEntry, CacheQuery, CacheWrite, Ledger, RecordWrite, SavedRecord};
use futures::future::BoxFuture;
use itertools::Itertools;
use tokio::sync::{mpsc, oneshot};

/// Bounds the size of one transaction, and of one result in memory.
const MAX_GROUP_BYTES: usize = 4 << 20;

/// The assumed size of a lookup's result, which is not known in advance. It counts towards [`MAX_GROUP_BYTES`].
const ESTIMATED_LOOKUP_BYTES: usize = 16 << 10;

pub struct Store {
    pub record_reads: BatchQueue<Vec<u128>, Vec<Option<SavedRecord>>>,
    pub record_writes: BatchQueue<Vec<RecordWrite>, ()>,
    pub cache_reads: BatchQueue<CacheQuery, CacheEntry>,
    pub cache_writes: BatchQueue<CacheWrite, ()>,
}

impl Store {
    pub fn spawn(ledger: &Ledger) -> Self {
        let get_record_size = |write: &RecordWrite| match write {
            RecordWrite::Save { content, .. } => content.len(),
            RecordWrite::Delete { .. } => 0,
        };
        let get_cache_size = |write: &CacheWrite| match write {
            CacheWrite::Store { response, .. } => response.len(),
            CacheWrite::Release { .. } => 0,
        };
        Self {
            record_reads: BatchQueue::spawn(
                ledger,
                "load saved responses",
                |_| ESTIMATED_LOOKUP_BYTES,
                |ledger, lookups: &[Vec<u128>]| {
                    Box::pin(async move {
                        let records = ledger.load_records(&lookups.concat()).await?;
                        Ok(lookups
                            .iter()
                            .map(|keys| keys.iter().map(|key| records.get(key).cloned()).collect())
                            .collect())
                    })
                },
            ),
            record_writes: BatchQueue::spawn(
                ledger,
                "save responses",
                move |writes: &Vec<_>| writes.iter().map(get_record_size).sum(),
                |ledger, writes| {
                    Box::pin(async move {
                        ledger.write_records(&writes.iter().flatten().collect_vec()).await?;
                        Ok(vec![(); writes.len()])
                    })
                },
            ),
            cache_reads: BatchQueue::spawn(
                ledger,
                "read the response cache",
                |_| ESTIMATED_LOOKUP_BYTES,
                |ledger, queries| Box::pin(ledger.look_up_or_claim(queries)),
            ),
            cache_writes: BatchQueue::spawn(
                ledger,
                "write the response cache",
                get_cache_size,
                |ledger, writes| {
                    Box::pin(async move {
                        ledger.write_cache(writes).await.map(|()| vec![(); writes.len()])
                    })
                },
            ),
        }
    }
}

/// The input queue of a background task that executes the pending operations of one kind in batches.
pub struct BatchQueue<Input, Output>(
    mpsc::UnboundedSender<(Input, oneshot::Sender<Result<Output>>)>,
);

type ExecuteBatchFn<Input, Output> =
    for<'a> fn(&'a Ledger, &'a [Input]) -> BoxFuture<'a, Result<Vec<Output>>>;

impl<Input: Send + Sync + 'static, Output: Send + 'static> BatchQueue<Input, Output> {
    /// `execute` returns one output for each input, and is repeated after a transient error.
    fn spawn(
        ledger: &Ledger,
        description: &'static str,
        get_size: impl Fn(&Input) -> usize + Send + 'static,
        execute: ExecuteBatchFn<Input, Output>,
    ) -> Self {
        let (sender, mut queue) = mpsc::unbounded_channel::<(Input, oneshot::Sender<_>)>();
        let ledger = ledger.clone();
        tokio::spawn(async move {
            while let Some(first) = queue.recv().await {
                let (mut size, mut group) = (get_size(&first.0), vec![first]);
                while size < MAX_GROUP_BYTES
                    && let Ok(next) = queue.try_recv()
                {
                    size += get_size(&next.0);
                    group.push(next);
                }
                let (inputs, reply_senders): (Vec<_>, Vec<_>) = group.into_iter().unzip();
                match retry_transient(description, || execute(&ledger, &inputs)).await {
                    Ok(outputs) => reply_senders
                        .into_iter()
                        .zip(outputs)
                        .for_each(|(caller, output)| _ = caller.send(Ok(output))),
                    Err(error) => reply_senders
                        .into_iter()
                        .for_each(|caller| _ = caller.send(Err(error.clone()))),
                }
            }
        });
        Self(sender)
    }

    /// Returns once the operation has committed.
    pub async fn submit(&self, input: Input) -> Result<Output> {
        let (reply_sender, reply_receiver) = oneshot::channel();
        self.0.send((input, reply_sender)).ok();
        reply_receiver.await.unwrap_or(Err(Error::stopped()))
    }
}
