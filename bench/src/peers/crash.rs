//! Kills each system's launcher and one worker with SIGKILL, a third of the way through a copy.

use std::time::Duration;

use chunkline_tests::TestEnvironment;
use tokio::time::sleep;

use super::cluster::{PeerCluster, PeerClusters};
use super::mode::{KEY_RANGES, Mode, ROWS_IN_MESSAGES};
use super::peer::Peer;
use super::tables::{EXPECTED_ROWS_QUERY, ROW_COUNT, Tables};
use super::{WORKER_COUNT, chunkline_copy};
use crate::{Figure, Scale};

/// If the sink's row count is constant for this long, the workers have drained their queue.
const IDLE_INTERVAL: Duration = Duration::from_millis(1500);

/// Small enough that the crash interrupts chunks in every stage.
const CHUNK_SIZE: u64 = 5000;

pub async fn run(scale: Scale) -> Vec<Figure> {
    let row_count = scale.apply_to(ROW_COUNT / 2);
    let tables = Tables::new(row_count).await;
    tables.allow_duplicates().await;
    let mut benchmark = CrashBenchmark { tables: &tables, row_count, figures: Vec::new() };

    benchmark
        .measure_chunkline("rows in messages", &chunkline_copy::build_rows_in_messages_job())
        .await;
    benchmark.measure_chunkline("partitioned", chunkline_copy::PARTITIONED_JOB).await;
    let mut clusters = PeerClusters::start(&tables.env).await;
    for mode in Peer::Spring.modes() {
        benchmark.measure_spring(clusters.get_for_mode(mode), mode).await;
    }
    for mode in [ROWS_IN_MESSAGES, KEY_RANGES] {
        benchmark.measure_celery(clusters.get_for_mode(mode), mode).await;
    }
    benchmark.figures
}

struct CrashBenchmark<'a> {
    tables: &'a Tables,
    row_count: u64,
    figures: Vec<Figure>,
}

impl CrashBenchmark<'_> {
    async fn measure_chunkline(&mut self, mode: &str, job: &str) {
        let env = &self.tables.env;
        self.tables.truncate_sink().await;
        env.write_job(&format!("{job}chunk_size = {CHUNK_SIZE}"));
        let mut consumers = env.start_consumers(WORKER_COUNT).await;
        let producer = env.start_run(&["--again"]);
        let written_row_count = self.wait_for_first_third().await;
        producer.kill();
        consumers.remove(0).kill();
        self.record_crash_progress(&format!("Chunkline, {mode}"), written_row_count);

        consumers.extend(env.start_consumers(1).await);
        env.run_job(&[]).await.assert_exit_code(0);
        let row_errors = count_row_errors(env, "the same command").await;
        self.figures.extend(row_errors.map(|figure| figure.at_most(0.0)));
    }

    async fn measure_spring(&mut self, cluster: &mut PeerCluster<'_>, mode: Mode) {
        self.crash_during_copy(cluster, mode).await;
        let format_restart_request = |strategy| format!("mode={} restart={strategy}", mode.name);
        match cluster.run_job(&format_restart_request("recover")).await {
            Ok(_) => self.record_row_errors("recover and restart").await,
            Err(error_message) => {
                assert!(
                    error_message.contains("Timed out waiting for back log"),
                    "{error_message}"
                );
                self.record_row_errors("recover and restart, which times out").await;
                cluster.run_job(&format_restart_request("forget-replies")).await.unwrap();
                self.record_row_errors("an edit of the repository, and a restart").await;
            }
        }
    }

    /// Celery redelivers published tasks. It keeps no job state, so the user must publish the remainder.
    async fn measure_celery(&mut self, cluster: &mut PeerCluster<'_>, mode: Mode) {
        self.crash_during_copy(cluster, mode).await;
        self.record_row_errors("redelivery alone").await;
        let max_id = self.tables.env.fetch_texts("SELECT max(id)::text FROM dst").await;
        cluster.run_job(&format!("{} after={}", mode.format_request(), max_id[0])).await.unwrap();
        self.record_row_errors("a new job from the sink's highest key").await;
    }

    /// Returns when the workers are idle again, which an operator would wait for before a restart.
    async fn crash_during_copy(&mut self, cluster: &mut PeerCluster<'_>, mode: Mode) {
        self.tables.truncate_sink().await;
        cluster.submit_job(&Mode { chunk_size: CHUNK_SIZE, ..mode }.format_request());
        let written_row_count = self.wait_for_first_third().await;
        cluster.crash_and_restart().await;
        self.record_crash_progress(&mode.format_label(), written_row_count);

        let (env, mut previous_row_count) = (&self.tables.env, None);
        while previous_row_count.replace(env.count_rows("dst").await) != previous_row_count {
            sleep(IDLE_INTERVAL).await;
        }
    }

    /// Waits until a third of the rows are written, and returns the sink's row count.
    async fn wait_for_first_third(&self) -> i64 {
        self.tables.env.wait_for_row_count(self.row_count as i64 / 3, "dst").await;
        self.tables.env.count_rows("dst").await
    }

    fn record_crash_progress(&mut self, system: &str, written_row_count: i64) {
        let written_percent = 100 * written_row_count as u64 / self.row_count;
        self.figures
            .push(Figure::new(format!("{system}: % written at the crash"), written_percent as f64));
    }

    async fn record_row_errors(&mut self, recovery_action: &str) {
        self.figures.extend(count_row_errors(&self.tables.env, recovery_action).await);
    }
}

async fn count_row_errors(env: &TestEnvironment, recovery_action: &str) -> [Figure; 2] {
    let lost_row_count =
        env.count_rows(&format!("({EXPECTED_ROWS_QUERY} EXCEPT ALL TABLE dst) AS lost")).await;
    let duplicate_row_count =
        env.count_rows("dst").await - (env.count_rows("src").await - lost_row_count);
    [
        Figure::new(format!("  after {recovery_action}: rows lost"), lost_row_count as f64),
        Figure::new("    rows duplicated", duplicate_row_count as f64),
    ]
}
