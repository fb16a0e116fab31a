//! Operating and monitoring producers and consumers.

mod health;
mod logs;
mod metrics;
mod queues;
mod replicas;
mod schedulers;
mod traces;

use chunkline_tests::{
    DatabaseKind, Process, TestEnvironment, TransportKind, build_http_client, wait_until,
};
use chunkline_transport::{Amqp, Transport};

use crate::fixtures::*;

const LISTEN_ARGUMENTS: [&str; 2] = ["--listen", "127.0.0.1:0"];

async fn prepare_chunked_copy(env: &TestEnvironment, chunk_count: u32) {
    create_copy_tables(env, chunk_count * 10).await;
    env.write_job(&build_copy_job("chunk_size = 10"));
}

/// The HTTP endpoints of a process that was started with [`LISTEN_ARGUMENTS`].
struct Endpoints(String);

impl Endpoints {
    async fn discover(process: &Process) -> Self {
        const LOG_PREFIX: &str = "/metrics at ";
        process.wait_for_log(LOG_PREFIX).await;
        Self(
            process
                .read_log()
                .split_once(LOG_PREFIX)
                .unwrap()
                .1
                .split(['\n', '"'])
                .next()
                .unwrap()
                .to_owned(),
        )
    }

    async fn get(&self, path: &str) -> (u16, String) {
        let response = build_http_client().get(format!("{}{path}", self.0)).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    }

    async fn wait_for_readiness(&self, status: u16, text: &str) {
        wait_until(&format!("/readyz gives {status} {text}"), async || {
            let response = self.get("/readyz").await;
            response.0 == status && response.1.contains(text)
        })
        .await;
    }

    /// Returns the sum of the series of the metric `name` whose labels contain `label`.
    async fn get_metric(&self, name: &str, label: &str) -> f64 {
        let (text, name) = (self.get("/metrics").await.1, format!("chunkline_{name}"));
        let series = text.lines().filter(|line| line.split(['{', ' ']).next() == Some(&name));
        let parse_value = |line: &str| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap();
        series.filter(|line| line.contains(label)).map(parse_value).sum()
    }

    async fn wait_for_metric(&self, name: &str, label: &str, expected_value: f64) {
        let is_reached = async || self.get_metric(name, label).await == expected_value;
        wait_until(&format!("{name} {label} is {expected_value}"), is_reached).await;
    }
}

/// Waits until `message_count` messages are ready in the job's queue.
async fn wait_for_queue_depth(env: &TestEnvironment, message_count: u32) {
    let broker = Amqp::new(env.get_variable(BROKER_URL)).unwrap();
    let is_reached = async || {
        broker.get_queue_stats(&env.name).await.is_ok_and(|queue| queue.ready == message_count)
    };
    wait_until(&format!("the queue holds {message_count} messages"), is_reached).await;
    broker.close().await;
}
