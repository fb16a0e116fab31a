//! The RabbitMQ (AMQP) implementation of `Transport`.

use std::sync::Arc;
use std::task::Poll;

use async_trait::async_trait;
use chunkline_core::error::{Error, Result};
use chunkline_core::message::CompletionNotification;
use chunkline_core::process::get_process_name;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, future};
use lapin::options::{
    BasicConsumeOptions, BasicPublishOptions, BasicQosOptions, QueueDeclareOptions,
    QueuePurgeOptions,
};
use lapin::types::{FieldTable, ShortString};
use lapin::{BasicProperties, Channel, Confirmation};
use tokio::sync::mpsc;

use crate::acks::AckBatcher;
use crate::connection::{ReconnectingConnection, parse_urls};
use crate::queues::{self, LeaderlessQueueTimer, NOTIFICATION_EXCHANGE, format_queue_name};
use crate::{Acker, ChunkMetadata, Confirm, Delivery, QueueStats, Transport, properties, traces};

/// For a message up to this size, `publish` returns before the socket write, so that writes are batched. For a larger
/// one it waits for the write, to bound memory use.
const MAX_SMALL_MESSAGE_BYTES: usize = 16 << 10;

/// The RabbitMQ transport. It uses two connections, because during a memory alarm the broker stops reading from a
/// connection that publishes. If acks shared that connection, the queues could never drain.
pub struct Amqp {
    publisher_connection: Arc<ReconnectingConnection>,
    consumer_connection: ReconnectingConnection,
    /// A single timer suffices, because a producer runs one job.
    leaderless_timer: Arc<LeaderlessQueueTimer>,
    notification_sender: mpsc::Sender<(String, CompletionNotification)>,
}

impl Amqp {
    /// Parses `urls`. Each connection is opened on first use.
    pub fn new(urls: &str) -> Result<Self> {
        let nodes = parse_urls(urls)?;
        let publishing = Arc::new(ReconnectingConnection::new(&nodes, "publishing"));
        let (outbox, receiver) = mpsc::channel(1024);
        tokio::spawn(send_notifications(publishing.clone(), receiver));
        Ok(Self {
            publisher_connection: publishing,
            consumer_connection: ReconnectingConnection::new(&nodes, "consuming"),
            leaderless_timer: Arc::default(),
            notification_sender: outbox,
        })
    }
}

/// Returns a stream of the deliveries from `queue`, which ends at the first error. Each delivery is paired with a clone
/// of `channel`, so the channel stays open until the stream and all of those clones are dropped.
async fn consume_queue(
    channel: Channel,
    queue: ShortString,
    options: BasicConsumeOptions,
) -> lapin::Result<BoxStream<'static, (lapin::message::Delivery, Channel)>> {
    let consumer_tag = ShortString::try_new(get_process_name()).unwrap_or_default();
    let deliveries =
        channel.basic_consume(queue, consumer_tag, options, FieldTable::default()).await?;
    Ok(deliveries
        .scan(channel, |channel, delivery| future::ready(delivery.ok().zip(Some(channel.clone()))))
        .boxed())
}

/// Polls `operation` once, and returns a future that completes it.
async fn start_eagerly<T>(operation: impl Future<Output = T>) -> impl Future<Output = T> {
    let mut operation = Box::pin(operation);
    match futures::poll!(&mut operation) {
        Poll::Ready(outcome) => future::ready(outcome).left_future(),
        Poll::Pending => operation.right_future(),
    }
}

/// The broker acks even an unroutable message, and lapin may attach the `basic.return` to another message's confirm. So
/// after any `basic.return`, every unconfirmed message may be lost.
fn check_confirmation(confirmation: Confirmation) -> Result<()> {
    match confirmation {
        Confirmation::Ack(None) => Ok(()),
        Confirmation::Ack(Some(_)) => {
            Err(Error::transient("the job's queue no longer exists").with_code("queue_not_found"))
        }
        _ => Err(Error::transient("the broker did not confirm a published chunk")),
    }
}

#[async_trait]
impl Transport for Amqp {
    async fn check(&self) -> Result<()> {
        self.consumer_connection.get_or_connect().await.map(drop)
    }

    async fn declare(&self, job: &str) -> Result<()> {
        let declare = |channel| async move {
            queues::declare_job_queue(&channel, job, &self.leaderless_timer).await
        };
        self.consumer_connection.with_new_channel(declare).await
    }

    async fn publish(&self, metadata: &ChunkMetadata<'_>, message: Vec<u8>) -> Result<Confirm> {
        let (span, traceparent) = traces::start_publish_span(metadata);
        let (queue, properties) = (
            format_queue_name(metadata.job).into(),
            properties::build_chunk_properties(metadata, traceparent),
        );
        let (connection, open_connection) =
            (self.publisher_connection.clone(), self.publisher_connection.get_or_connect().await?);
        let is_small = message.len() <= MAX_SMALL_MESSAGE_BYTES;
        let send = {
            let (connection, open_connection) = (connection.clone(), open_connection.clone());
            let mandatory = BasicPublishOptions { mandatory: true, ..Default::default() };
            async move {
                let send = open_connection.channel.basic_publish(
                    "".into(),
                    queue,
                    mandatory,
                    &message,
                    properties,
                );
                connection.await_with_timeout(&open_connection, send).await
            }
        };
        let send_future = match is_small {
            true => start_eagerly(send).await.left_future(),
            false => future::ready(send.await).right_future(),
        };
        let leaderless_timer = self.leaderless_timer.clone();
        Ok(Box::pin(async move {
            let _span_guard = span;
            check_confirmation(
                connection.await_with_timeout(&open_connection, send_future.await?).await?,
            )
            .inspect(|()| leaderless_timer.reset())
        }))
    }

    async fn get_queue_stats(&self, job: &str) -> Result<QueueStats> {
        let inspect_queue = |channel: Channel| async move {
            let passive = QueueDeclareOptions::default().passive();
            channel
                .queue_declare(format_queue_name(job).into(), passive, FieldTable::default())
                .await
        };
        let queue = self.consumer_connection.with_new_channel(inspect_queue).await?;
        Ok(QueueStats {
            ready: queue.message_count(),
            consumers: queue.consumer_count(),
            blocked: self.publisher_connection.is_blocked(),
        })
    }

    async fn purge(&self, job: &str) -> Result<()> {
        let purge = |channel: Channel| async move {
            channel.queue_purge(format_queue_name(job).into(), QueuePurgeOptions::default()).await
        };
        self.consumer_connection.with_new_channel(purge).await.map(drop)
    }

    async fn subscribe(&self, job: &str, prefetch: u16) -> Result<BoxStream<'static, Delivery>> {
        let subscribe = |channel: Channel| async move {
            channel.basic_qos(prefetch, BasicQosOptions::default()).await?;
            consume_queue(channel, format_queue_name(job).into(), BasicConsumeOptions::default())
                .await
        };
        let acks = Arc::new(AckBatcher::default());
        let deliveries = self.consumer_connection.with_new_channel(subscribe).await?.map(
            move |(delivery, channel)| {
                let (acks, tag, acker) = (acks.clone(), delivery.delivery_tag, delivery.acker);
                acks.register_delivery(tag);
                let delivery_acker = Acker::new(async move |disposition| {
                    acks.settle(tag, acker, disposition).await;
                    drop(channel);
                });
                let (redelivery_count, traceparent) = (
                    properties::count_redeliveries(&delivery.properties, delivery.redelivered),
                    properties::get_traceparent(&delivery.properties),
                );
                Delivery {
                    message: delivery.data,
                    redelivery_count,
                    traceparent,
                    acker: delivery_acker,
                }
            },
        );
        Ok(deliveries.boxed())
    }

    fn notify_producer(&self, run: &str, notification: CompletionNotification) {
        let _ = self.notification_sender.try_send((run.to_owned(), notification));
    }

    async fn subscribe_to_notifications(
        &self,
        run: &str,
    ) -> Result<BoxStream<'static, CompletionNotification>> {
        let subscribe = |channel: Channel| async move {
            let name = queues::declare_notification_queue(&channel, run).await?;
            consume_queue(channel, name, BasicConsumeOptions { no_ack: true, ..Default::default() })
                .await
        };
        let deliveries = self.consumer_connection.with_new_channel(subscribe).await?;
        Ok(deliveries.map(|(delivery, _)| CompletionNotification::decode(&delivery.data)).boxed())
    }

    async fn close(&self) {
        tokio::join!(self.consumer_connection.close(), self.publisher_connection.close());
    }
}

async fn send_notifications(
    connection: Arc<ReconnectingConnection>,
    mut receiver: mpsc::Receiver<(String, CompletionNotification)>,
) {
    while let Some((run, notification)) = receiver.recv().await {
        let send = async {
            let (options, properties) =
                (BasicPublishOptions::default(), BasicProperties::default());
            let (open_connection, message) =
                (connection.get_or_connect().await?, notification.encode());
            let send = open_connection.channel.basic_publish(
                NOTIFICATION_EXCHANGE.into(),
                run.into(),
                options,
                &message,
                properties,
            );
            // Await the publisher confirm, because lapin keeps unawaited confirms in memory.
            connection.await_with_timeout(&open_connection, async { send.await?.await }).await
        };
        if let Err(error) = send.await {
            tracing::debug!(
                "cannot send completion notifications; producers will poll the ledger instead: {error}"
            );
            while receiver.try_recv().is_ok() {}
        }
    }
}
