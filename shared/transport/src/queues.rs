//! RabbitMQ's queues: a durable quorum queue for each job, and a temporary one for each producer's notifications.

use std::time::{Duration, Instant};

use lapin::options::{
    ExchangeDeclareOptions, QueueBindOptions, QueueDeclareOptions, QueueDeleteOptions,
};
use lapin::types::{FieldTable, ShortString};
use lapin::{Channel, ExchangeKind, Queue};
use parking_lot::Mutex;

use crate::properties::to_long_string;

/// These two names start with `chunkline-` and a job's queue name with `chunkline.`, so they cannot collide.
const DEAD_LETTER_QUEUE: &str = "chunkline-dead-letters";
pub const NOTIFICATION_EXCHANGE: &str = "chunkline-acknowledgements";

/// After this many deliveries a message is dead-lettered. Restarts and consumer timeouts also redeliver valid chunks,
/// so RabbitMQ's default of 20 is too low. Poison chunks are detected through the ledger instead.
const DELIVERY_LIMIT: i32 = 1000;

/// Much longer than a leader election takes.
const LEADERLESS_TIMEOUT: Duration = Duration::from_secs(20);

pub fn format_queue_name(job: &str) -> String {
    format!("chunkline.{job}")
}

/// Measures how long a job's queue has appeared to have no leader.
///
/// If RabbitMQ crashes just after creating a quorum queue, the queue is permanently leaderless and must be recreated.
/// The broker reports a leaderless queue as having no messages and no consumers. It reports the same for a non-empty
/// queue during an election, so the queue is recreated only after `LEADERLESS_TIMEOUT`.
#[derive(Default)]
pub struct LeaderlessQueueTimer(Mutex<Option<Instant>>);

impl LeaderlessQueueTimer {
    pub fn reset(&self) {
        *self.0.lock() = None;
    }

    fn has_expired(&self) -> bool {
        self.0.lock().get_or_insert_with(Instant::now).elapsed() >= LEADERLESS_TIMEOUT
    }
}

pub async fn declare_job_queue(
    channel: &Channel,
    job: &str,
    leaderless_timer: &LeaderlessQueueTimer,
) -> lapin::Result<()> {
    let queue = create_queues_if_missing(channel, job).await?;
    if queue.message_count() > 0 || queue.consumer_count() > 0 {
        leaderless_timer.reset();
    } else if leaderless_timer.has_expired() {
        channel.queue_delete(format_queue_name(job).into(), QueueDeleteOptions::default()).await?;
        create_queues_if_missing(channel, job).await?;
        leaderless_timer.reset();
    }
    Ok(())
}

async fn create_queues_if_missing(channel: &Channel, job: &str) -> lapin::Result<Queue> {
    let (durable, mut arguments) =
        (QueueDeclareOptions::durable(), build_queue_arguments("quorum"));
    channel.queue_declare(DEAD_LETTER_QUEUE.into(), durable, arguments.clone()).await?;

    arguments.insert("x-delivery-limit".into(), DELIVERY_LIMIT.into());
    arguments.insert("x-dead-letter-exchange".into(), to_long_string(""));
    arguments.insert("x-dead-letter-routing-key".into(), to_long_string(DEAD_LETTER_QUEUE));
    let queue = channel.queue_declare(format_queue_name(job).into(), durable, arguments).await?;

    let (name, kind) = (NOTIFICATION_EXCHANGE.into(), ExchangeKind::Direct);
    let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
    channel.exchange_declare(name, kind, durable, FieldTable::default()).await?;
    Ok(queue)
}

/// Declares an exclusive, auto-delete queue for the notifications of `run`, and returns its name.
pub async fn declare_notification_queue(
    channel: &Channel,
    run: &str,
) -> lapin::Result<ShortString> {
    // The suffix is random because the broker may still hold the previous queue after a lost connection.
    let name =
        ShortString::from(format!("{NOTIFICATION_EXCHANGE}.{run}.{:04x}", rand::random::<u16>()));
    let queue_options = QueueDeclareOptions::exclusive().auto_delete();
    channel.queue_declare(name.clone(), queue_options, build_queue_arguments("classic")).await?;
    let (exchange, options) = (NOTIFICATION_EXCHANGE.into(), QueueBindOptions::default());
    channel.queue_bind(name.clone(), exchange, run.into(), options, FieldTable::default()).await?;
    Ok(name)
}

fn build_queue_arguments(queue_type: &str) -> FieldTable {
    let mut arguments = FieldTable::default();
    arguments.insert("x-queue-type".into(), to_long_string(queue_type));
    arguments
}
