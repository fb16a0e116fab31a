//! The servers, proxies and processes of a soak test.

use std::cell::RefCell;
use std::collections::HashSet;

use chunkline_core::retry::retry_transient;
use chunkline_database::Access;
use chunkline_ledger::Ledger;
use chunkline_simulator::{Behaviour, KEY, Simulator};
use nix::sys::signal::Signal;

use super::job::MISSING_IDS;
use crate::{Process, Proxy, Server, TestEnvironment, scoring};

pub const CONSUMER_COUNT: usize = 3;

/// Each target has at most one active fault.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Target {
    Producer,
    Consumer(usize),
    Postgres,
    Rabbit,
    Network,
}

pub struct SoakCluster {
    /// The process, and whether it was sent SIGKILL or SIGTERM.
    pub producer: RefCell<Option<(Process, bool)>>,
    pub consumers: RefCell<Vec<Process>>,
    pub faulted_targets: RefCell<HashSet<Target>>,
    /// Processes that `env` starts connect through the proxies. `env.database` connects directly.
    pub env: TestEnvironment,
    pub ledger: Ledger,
    pub simulator: Simulator,
    pub postgres_proxy: Proxy,
    pub rabbit_proxies: Vec<Proxy>,
    pub postgres: Server,
    pub rabbit: Server,
}

impl SoakCluster {
    pub async fn new(node_count: usize) -> Self {
        let (postgres, rabbit) =
            tokio::join!(Server::start_postgres(), Server::start_rabbitmq(node_count));
        let mut env = TestEnvironment::with_servers(Some(&postgres), Some(&rabbit)).await;
        rabbit.declare_queue_on_first_node(&env.name).await;

        let postgres_proxy = Proxy::start_for_variable(&mut env, "CHUNKLINE_DATABASE_URL").await;
        env.set_variable("CHUNKLINE_SECRET_SINK", &postgres_proxy.url);
        let rabbit_proxies =
            futures::future::join_all(rabbit.urls.iter().map(|url| Proxy::start(url))).await;
        let urls: Vec<_> = rabbit_proxies.iter().map(|proxy| proxy.url.as_str()).collect();
        env.set_variable("CHUNKLINE_BROKER_URL", &urls.join(","));
        env.set_variable("CHUNKLINE_DRAIN_TIMEOUT", "5s");
        env.set_variable(scoring::SECRET_VARIABLE, KEY);

        let behaviour =
            Behaviour { missing_ids: MISSING_IDS.into(), ..scoring::build_latency_behaviour(20) };
        Self {
            producer: RefCell::default(),
            ledger: Ledger::open(&env.database).await.unwrap(),
            consumers: env.start_consumers(CONSUMER_COUNT).await.into(),
            faulted_targets: RefCell::default(),
            simulator: Simulator::start(behaviour).await.unwrap(),
            env,
            postgres_proxy,
            rabbit_proxies,
            postgres,
            rabbit,
        }
    }

    /// Runs `script`, and retries on a transient error, such as a pooled connection that a fault has closed.
    pub async fn execute_sql(&self, script: &str) {
        let execute_script = async || {
            self.env.database.acquire_connection(Access::Write).await?.execute_script(script).await
        };
        retry_transient("run a script", execute_script)
            .await
            .unwrap_or_else(|error| panic!("{error} in {script}"));
    }

    /// Sends `signal` to `process`, and returns whether the process was running.
    pub fn send_signal(&self, process: Target, signal: Signal) -> bool {
        if let Target::Consumer(consumer_index) = process {
            return self.consumers.borrow_mut()[consumer_index].signal_if_running(signal);
        }
        self.producer.borrow_mut().as_mut().is_some_and(|(producer, was_terminated)| {
            *was_terminated |= matches!(signal, Signal::SIGKILL | Signal::SIGTERM);
            producer.signal_if_running(signal)
        })
    }

    pub fn assert_consumers_running(&self) {
        for (index, consumer) in self.consumers.borrow_mut().iter_mut().enumerate() {
            let is_faulted = self.faulted_targets.borrow().contains(&Target::Consumer(index));
            assert!(is_faulted || consumer.is_running(), "consumer {index} exited unexpectedly");
        }
    }
}
