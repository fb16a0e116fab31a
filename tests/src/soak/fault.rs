//! The kinds of fault in a soak test: how each is injected and reverted.

use std::time::Duration;

use Fault::*;
use chrono::{DateTime, Utc};
use chunkline_database::Access;
use futures::StreamExt;
use lapin::{Channel, Connection};
use nix::sys::signal::Signal;
use tokio::time::{sleep, timeout};

use super::cluster::{CONSUMER_COUNT, SoakCluster, Target};
use crate::{Proxy, wait_until};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    ConsumerKilled,
    ConsumerTerminated,
    ConsumerFrozen,
    ProducerKilled,
    ProducerTerminated,
    ProducerFrozen,
    MessagesDuplicated,
    QueuePurged,
    QueueDeleted,
    CommitReplyLost,
    DatabaseConnectionsClosed,
    DatabaseConnectionsStalled,
    CopyStalled,
    BrokerConnectionsClosed,
    BrokerConnectionsStalled,
    PostgresCrashed,
    PostgresFrozen,
    PostgresReadOnly,
    RabbitCrashed,
    RabbitDataDeleted,
    RabbitFrozen,
    MemoryAlarm,
    ConsumerTimeout,
    LeaderLost,
}

pub struct FaultSpec {
    pub fault: Fault,
    /// The relative frequency in `run_storm`. Faults that delay a run by ten seconds have a low weight.
    pub weight: u32,
    /// The maximum time until the fault is reverted. For a freeze, this can exceed the timeout that detects it.
    pub max_duration: Duration,
}

const fn build_spec(fault: Fault, weight: u32, max_duration_seconds: u64) -> FaultSpec {
    FaultSpec { fault, weight, max_duration: Duration::from_secs(max_duration_seconds) }
}

pub const FAULTS: &[FaultSpec] = &[
    build_spec(ConsumerKilled, 150, 0),
    build_spec(ConsumerTerminated, 80, 0),
    build_spec(ConsumerFrozen, 60, 12),
    build_spec(ProducerKilled, 20, 0),
    build_spec(ProducerTerminated, 30, 0),
    build_spec(ProducerFrozen, 30, 5),
    build_spec(MessagesDuplicated, 150, 0),
    build_spec(QueuePurged, 50, 0),
    build_spec(QueueDeleted, 40, 0),
    build_spec(CommitReplyLost, 150, 0),
    build_spec(DatabaseConnectionsClosed, 90, 0),
    build_spec(DatabaseConnectionsStalled, 3, 0),
    build_spec(CopyStalled, 5, 0),
    build_spec(BrokerConnectionsClosed, 70, 0),
    build_spec(BrokerConnectionsStalled, 3, 0),
    build_spec(PostgresCrashed, 6, 3),
    build_spec(PostgresFrozen, 4, 22),
    build_spec(PostgresReadOnly, 10, 3),
    build_spec(RabbitCrashed, 3, 3),
    build_spec(RabbitDataDeleted, 3, 0),
    build_spec(RabbitFrozen, 4, 15),
    build_spec(MemoryAlarm, 6, 5),
    build_spec(ConsumerTimeout, 4, 0),
    // The weight is 0 because this fault needs a three-node cluster, whose replication would slow all of `run_storm`.
    build_spec(LeaderLost, 0, 15),
];

/// The timeout for the commit or message that triggers a fault.
const TRIGGER_TIMEOUT: Duration = Duration::from_millis(500);

/// RabbitMQ's default, in milliseconds.
const DEFAULT_CONSUMER_TIMEOUT_MILLIS: u32 = 1_800_000;

pub struct Injection {
    pub fault: Fault,
    pub injected_at: DateTime<Utc>,
    pub servers_restored_at: DateTime<Utc>,
}

impl Fault {
    /// Injects the fault and reverts it after `duration`. Returns `None` if it had no effect. `consumer_index`
    /// selects a consumer, modulo their count.
    pub async fn inject(
        self,
        cluster: &SoakCluster,
        duration: Duration,
        consumer_index: u8,
    ) -> Option<Injection> {
        let target = self.get_target(usize::from(consumer_index) % CONSUMER_COUNT);
        if !cluster.faulted_targets.borrow_mut().insert(target) {
            return None;
        }
        let mut injection = None;
        if self.apply(cluster, target).await {
            let injected_at = Utc::now();
            sleep(duration).await;
            self.revert(cluster, target).await;
            // For these two faults, the other cluster nodes or consumers stay available, so recovery time counts from
            // the injection.
            let restored_at =
                if matches!(self, LeaderLost | ConsumerFrozen) { injected_at } else { Utc::now() };
            injection =
                Some(Injection { fault: self, injected_at, servers_restored_at: restored_at });
        }
        cluster.faulted_targets.borrow_mut().remove(&target);
        injection
    }

    fn get_target(self, consumer_index: usize) -> Target {
        match self {
            ConsumerKilled | ConsumerTerminated | ConsumerFrozen => {
                Target::Consumer(consumer_index)
            }
            ProducerKilled | ProducerTerminated | ProducerFrozen => Target::Producer,
            PostgresCrashed | PostgresFrozen | PostgresReadOnly => Target::Postgres,
            MessagesDuplicated | QueuePurged | QueueDeleted | RabbitCrashed | RabbitDataDeleted
            | RabbitFrozen | MemoryAlarm | ConsumerTimeout | LeaderLost => Target::Rabbit,
            CommitReplyLost
            | DatabaseConnectionsClosed
            | DatabaseConnectionsStalled
            | CopyStalled
            | BrokerConnectionsClosed
            | BrokerConnectionsStalled => Target::Network,
        }
    }

    /// Returns whether the fault had an effect.
    async fn apply(self, cluster: &SoakCluster, target: Target) -> bool {
        let SoakCluster { postgres, rabbit, postgres_proxy, .. } = cluster;
        match self {
            ConsumerKilled | ProducerKilled => return cluster.send_signal(target, Signal::SIGKILL),
            ConsumerTerminated | ProducerTerminated => {
                return cluster.send_signal(target, Signal::SIGTERM);
            }
            ConsumerFrozen | ProducerFrozen => return cluster.send_signal(target, Signal::SIGSTOP),
            MessagesDuplicated | QueuePurged | QueueDeleted => {
                // Just after another fault, the queue may be missing or without a leader.
                return matches!(
                    timeout(4 * TRIGGER_TIMEOUT, self.apply_queue_fault(cluster)).await,
                    Ok(Ok(true))
                );
            }
            CommitReplyLost => {
                postgres_proxy.close_after_commit_of("");
                return wait_and_clear_trigger(postgres_proxy).await;
            }
            CopyStalled => {
                postgres_proxy.stall_after("FROM STDIN");
                return wait_and_clear_trigger(postgres_proxy).await;
            }
            DatabaseConnectionsClosed => return postgres_proxy.close_connections(),
            DatabaseConnectionsStalled => return postgres_proxy.stall_connections(),
            BrokerConnectionsClosed => return cluster.rabbit_proxies[0].close_connections(),
            BrokerConnectionsStalled => return cluster.rabbit_proxies[0].stall_connections(),
            PostgresCrashed => postgres.crash(0).await,
            PostgresFrozen => postgres.freeze().await,
            PostgresReadOnly => postgres.set_read_only(true).await,
            RabbitCrashed | RabbitDataDeleted | LeaderLost => rabbit.crash(0).await,
            RabbitFrozen => rabbit.freeze().await,
            MemoryAlarm => rabbit.set_memory_alarm(true).await,
            ConsumerTimeout => {
                rabbit.set_consumer_timeout(400).await;
                cluster.rabbit_proxies[0].close_connections();
                if let Ok(mut connection) =
                    cluster.env.database.acquire_connection(Access::Write).await
                {
                    let _ = connection
                        .execute_script(
                            "LOCK chunkline_completions IN SHARE MODE; SELECT pg_sleep(3)",
                        )
                        .await;
                }
            }
        }
        true
    }

    async fn revert(self, cluster: &SoakCluster, target: Target) {
        let SoakCluster { postgres, rabbit, consumers, env, .. } = cluster;
        match (self, target) {
            (ConsumerFrozen | ProducerFrozen, _) => {
                _ = cluster.send_signal(target, Signal::SIGCONT)
            }
            (_, Target::Consumer(index)) => {
                wait_until("a consumer exits", async || {
                    !consumers.borrow_mut()[index].is_running()
                })
                .await;
                consumers.borrow_mut()[index] = env.start_consumer(&[]);
            }
            (PostgresCrashed, _) => postgres.restart(0).await,
            (PostgresFrozen, _) => postgres.thaw().await,
            (PostgresReadOnly, _) => postgres.set_read_only(false).await,
            (RabbitCrashed | LeaderLost, _) => rabbit.restart(0).await,
            (RabbitDataDeleted, _) => {
                rabbit.delete_data().await;
                rabbit.restart(0).await;
            }
            (RabbitFrozen, _) => rabbit.thaw().await,
            (MemoryAlarm, _) => rabbit.set_memory_alarm(false).await,
            (ConsumerTimeout, _) => {
                rabbit.set_consumer_timeout(DEFAULT_CONSUMER_TIMEOUT_MILLIS).await;
                cluster.rabbit_proxies[0].close_connections();
            }
            _ => {}
        }
    }

    async fn apply_queue_fault(self, cluster: &SoakCluster) -> lapin::Result<bool> {
        let connection = Connection::connect(&cluster.rabbit.urls[0], Default::default()).await?;
        let (channel, queue) = (connection.create_channel().await?, cluster.env.queue_name());
        match self {
            QueuePurged => Ok(channel.queue_purge(queue.into(), Default::default()).await? > 0),
            QueueDeleted => {
                channel.queue_delete(queue.into(), Default::default()).await.map(|_| true)
            }
            _ => duplicate_message(&channel, &queue).await,
        }
    }
}

async fn wait_and_clear_trigger(proxy: &Proxy) -> bool {
    let _ = timeout(TRIGGER_TIMEOUT, proxy.wait_for_trigger()).await;
    proxy.clear_trigger()
}

/// Consumes one message, and republishes it twice at the tail of `queue`.
async fn duplicate_message(channel: &Channel, queue: &str) -> lapin::Result<bool> {
    channel.confirm_select(Default::default()).await?;
    channel.basic_qos(1, Default::default()).await?;
    let mut deliveries = channel
        .basic_consume(queue.into(), "".into(), Default::default(), Default::default())
        .await?;
    let Ok(Some(delivery)) = timeout(TRIGGER_TIMEOUT, deliveries.next()).await else {
        return Ok(false);
    };
    let delivery = delivery?;
    channel.basic_cancel(deliveries.tag(), Default::default()).await?;
    for _ in 0..2 {
        let (message, properties) = (&delivery.data, delivery.properties.clone());
        channel
            .basic_publish("".into(), queue.into(), Default::default(), message, properties)
            .await?
            .await?;
    }
    delivery.ack(Default::default()).await
}
