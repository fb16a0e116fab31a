//! Chunkline's implementation of the copy job.

use chunkline_tests::{Process, TestEnvironment};

use super::{Cost, WORKER_COUNT, compute_cost};
use crate::timing::measure_run;

pub const PARTITIONED_JOB: &str = include_str!("../../jobs/copy-partitioned.toml");

pub fn build_rows_in_messages_job() -> String {
    PARTITIONED_JOB.replace(", partition = \"range\"", "")
}

/// Chunkline's consumers. Unlike a peer's workers, they are not suspended between jobs, since a consumer would treat
/// the pause as a lost connection.
pub struct Consumers<'a> {
    env: &'a TestEnvironment,
    processes: Vec<Process>,
}

impl<'a> Consumers<'a> {
    pub async fn start(env: &'a TestEnvironment) -> Self {
        Self { env, processes: env.start_consumers(WORKER_COUNT).await }
    }

    /// Times the whole command. It is `async` so that it starts only when awaited, after the sink is truncated.
    pub async fn time_job(&self, job: &str) -> Cost {
        self.env.write_job(job);
        let producer = measure_run(self.env);
        let peaks = self.processes.iter().map(Process::peak_megabytes);
        compute_cost(producer.seconds, peaks.chain([producer.peak_megabytes]))
    }
}
