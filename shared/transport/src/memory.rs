//! The in-memory transport, for a producer with an in-process consumer. It has one queue, as a producer runs one job.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use chunkline_core::error::Result;
use chunkline_core::message::CompletionNotification;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, future};
use tokio::sync::{Mutex, Notify, Semaphore, broadcast, mpsc};

use crate::{Acker, ChunkMetadata, Confirm, Delivery, Disposition, QueueStats, Transport, traces};

pub struct Memory {
    queue: Arc<Queue>,
    notifications: broadcast::Sender<CompletionNotification>,
    declared: Notify,
}

/// A message and its `traceparent`.
type QueuedMessage = (Vec<u8>, Option<String>);

/// The channel is unbounded, but the producer's limit on chunks in flight bounds its length.
struct Queue {
    sender: mpsc::UnboundedSender<QueuedMessage>,
    receiver: Mutex<mpsc::UnboundedReceiver<QueuedMessage>>,
    ready_count: AtomicU32,
}

impl Queue {
    fn push(&self, message: QueuedMessage) {
        self.ready_count.fetch_add(1, Relaxed);
        self.sender.send(message).expect("the queue owns both ends");
    }

    async fn pop(&self) -> Option<QueuedMessage> {
        let message = self.receiver.lock().await.recv().await;
        self.ready_count.fetch_sub(1, Relaxed);
        message
    }
}

impl Default for Memory {
    fn default() -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        let queue =
            Queue { sender, receiver: Mutex::new(receiver), ready_count: AtomicU32::new(0) };
        Self {
            queue: Arc::new(queue),
            notifications: broadcast::Sender::new(1024),
            declared: Notify::new(),
        }
    }
}

#[async_trait]
impl Transport for Memory {
    async fn declare(&self, _job: &str) -> Result<()> {
        self.declared.notify_one();
        Ok(())
    }

    async fn wait_until_declared(&self) {
        self.declared.notified().await;
    }

    async fn publish(&self, metadata: &ChunkMetadata<'_>, message: Vec<u8>) -> Result<Confirm> {
        let (_span, traceparent) = traces::start_publish_span(metadata);
        self.queue.push((message, traceparent));
        Ok(Box::pin(future::ok(())))
    }

    async fn get_queue_stats(&self, _job: &str) -> Result<QueueStats> {
        Ok(QueueStats { ready: self.queue.ready_count.load(Relaxed), consumers: 1, blocked: false })
    }

    async fn subscribe(&self, _job: &str, prefetch: u16) -> Result<BoxStream<'static, Delivery>> {
        let state = (self.queue.clone(), Arc::new(Semaphore::new(prefetch.into())));
        let deliveries = stream::unfold(state, async |(queue, semaphore)| {
            let permit = semaphore.clone().acquire_owned().await.ok()?;
            let (message, traceparent) = queue.pop().await?;
            // A requeued chunk is dropped: the producer republishes it.
            let acker = Acker::new(async move |_: Disposition| drop(permit));
            Some((
                Delivery { message, redelivery_count: 0, traceparent, acker },
                (queue, semaphore),
            ))
        });
        Ok(deliveries.boxed())
    }

    fn notify_producer(&self, _run: &str, notification: CompletionNotification) {
        let _ = self.notifications.send(notification);
    }

    async fn subscribe_to_notifications(
        &self,
        _run: &str,
    ) -> Result<BoxStream<'static, CompletionNotification>> {
        let notifications = stream::unfold(self.notifications.subscribe(), async |mut receiver| {
            match receiver.recv().await {
                Err(broadcast::error::RecvError::Closed) => None,
                received => Some((received.unwrap_or_default(), receiver)),
            }
        });
        Ok(notifications.boxed())
    }
}
