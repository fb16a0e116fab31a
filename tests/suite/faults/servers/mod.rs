//! Server failures and suspended processes. Each test injects faults only into its own servers and proxies.

mod broker;
mod database;
mod frozen;

use std::time::Duration;

use chunkline_tests::soak::{StormGoal, run_storm};
use chunkline_tests::{Process, TestEnvironment};

use crate::fixtures::*;

/// The duration of a simulated outage. It exceeds every connection timeout in Chunkline.
const LONG_OUTAGE_DURATION: Duration = Duration::from_secs(14);

/// A copy run whose inserts are blocked by [`block_inserts_above`].
struct BlockedRun {
    consumer: Process,
    producer: Process,
}

impl BlockedRun {
    async fn start(env: &TestEnvironment) -> Self {
        Self::start_with_chunk_size(100, env).await
    }

    /// Uses more chunks than a consumer's prefetch limit, so some are complete, some delivered and some queued.
    async fn start_with_backlog(env: &TestEnvironment) -> Self {
        Self::start_with_chunk_size(1, env).await
    }

    async fn start_with_chunk_size(chunk_size: u32, env: &TestEnvironment) -> Self {
        create_copy_tables(env, 1300).await;
        block_inserts_above(env, 1000).await;
        env.write_job(&build_copy_job(&format!("chunk_size = {chunk_size}")));
        let consumer = env.start_consumers(1).await.remove(0);
        let producer = env.start_run(&[]);
        wait_for_blocked_statement(env).await;
        Self { consumer, producer }
    }

    /// Releases the barrier, asserts that the same two processes finish the run, and returns the consumer's log.
    async fn finish_and_check(mut self, env: &TestEnvironment) -> String {
        release_barrier(env).await;
        self.producer.wait_for_exit().await.assert_exit_code(0);
        assert!(self.consumer.is_running());
        assert_copied_exactly_once(env).await;
        self.consumer.read_log()
    }
}

async fn prepare_small_copy_job(env: &TestEnvironment) {
    create_copy_tables(env, 1000).await;
    env.write_job(&build_copy_job("chunk_size = 100"));
}

#[tokio::test]
async fn every_run_is_exact_under_random_faults() {
    run_storm(StormGoal {
        seed: 1,
        min_fault_count: 40,
        min_item_count: 20_000,
        max_items_per_run: 10_000,
    })
    .await;
}
