//! Transports carry chunks to consumers. Chunks may be lost, duplicated or reordered: the ledger is authoritative.

mod acks;
mod amqp;
mod connection;
mod memory;
mod properties;
mod queues;
pub mod traces;

use async_trait::async_trait;
use chunkline_core::error::Result;
use chunkline_core::message::CompletionNotification;
use futures::future::BoxFuture;
use futures::stream::BoxStream;

pub use amqp::Amqp;
pub use memory::Memory;
pub use queues::format_queue_name;

/// After a call fails because the connection was lost, the next call reconnects.
#[async_trait]
pub trait Transport: Send + Sync {
    /// Fails if the broker is unreachable or denies access.
    async fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Creates the queue of `job`, if it is missing. Only a producer calls this method, so a consumer needs no
    /// permission to create queues.
    async fn declare(&self, job: &str) -> Result<()>;

    /// Waits until a producer in this process declares a queue, which signals that a step is starting.
    async fn wait_until_declared(&self) {
        std::future::pending().await
    }

    /// Sends a chunk. It is safely queued only once the returned confirm resolves.
    async fn publish(&self, metadata: &ChunkMetadata<'_>, message: Vec<u8>) -> Result<Confirm>;

    /// Returns the statistics of the queue of `job`. Fails if the queue does not exist.
    async fn get_queue_stats(&self, job: &str) -> Result<QueueStats>;

    /// Deletes the job's undelivered messages, if the transport keeps them after this process exits.
    async fn purge(&self, _job: &str) -> Result<()> {
        Ok(())
    }

    /// Subscribes to the chunks of `job`, with at most `prefetch` unsettled deliveries. The stream ends when the
    /// subscription is lost.
    async fn subscribe(&self, job: &str, prefetch: u16) -> Result<BoxStream<'static, Delivery>>;

    /// Sends a best-effort notification to the producer of `run`, without blocking.
    fn notify_producer(&self, run: &str, notification: CompletionNotification);

    /// Subscribes to the notifications for `run`. The stream ends when the subscription is lost.
    async fn subscribe_to_notifications(
        &self,
        run: &str,
    ) -> Result<BoxStream<'static, CompletionNotification>>;

    /// Requeues every unsettled delivery.
    async fn close(&self) {}
}

/// Identifies a chunk in RabbitMQ's UI, in logs and in traces.
#[derive(Debug, Clone, Copy)]
pub struct ChunkMetadata<'a> {
    pub job: &'a str,
    pub run: &'a str,
    pub step: &'a str,
    pub chunk: i64,
}

pub type Confirm = BoxFuture<'static, Result<()>>;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct QueueStats {
    /// The number of messages that are waiting for delivery.
    pub ready: u32,
    pub consumers: u32,
    /// Whether the broker has stopped reading from publishers, for lack of memory or disk.
    pub blocked: bool,
}

pub struct Delivery {
    pub message: Vec<u8>,
    /// How many times the message was delivered without being settled. At least 1 for any redelivery by a broker.
    pub redelivery_count: u32,
    /// The W3C `traceparent` of the span that published the message, if the producer exports traces.
    pub traceparent: Option<String>,
    pub acker: Acker,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Disposition {
    Ack,
    /// Returns the message to the queue, for another consumer.
    Requeue,
    DeadLetter,
}

/// Settles (acks, requeues or dead-letters) one delivery. If that fails, the chunk is redelivered, which is safe.
pub struct Acker(Box<dyn FnOnce(Disposition) -> BoxFuture<'static, ()> + Send>);

impl Acker {
    pub fn new<F>(settle: impl FnOnce(Disposition) -> F + Send + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        Self(Box::new(|disposition| Box::pin(settle(disposition))))
    }

    pub async fn settle(self, disposition: Disposition) {
        self.0(disposition).await;
    }
}
