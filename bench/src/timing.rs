//! Timing of whole commands, and medians over repeated rounds.

use std::process::Command;
use std::time::Instant;

use chunkline_tests::{ResourceUsage, TestEnvironment};

/// The number of measurements per case. The compared cases alternate, so that a temporary slowdown of the machine
/// affects them equally.
pub const ROUND_COUNT: usize = 5;

/// Replaces [`ROUND_COUNT`] in the benchmarks that have many cases.
pub const REDUCED_ROUND_COUNT: usize = 3;

/// Returns the seconds from the start of a new run of `job.toml` to its exit.
pub fn time_run(env: &TestEnvironment) -> f64 {
    measure_run(env).seconds
}

pub fn measure_run(env: &TestEnvironment) -> ResourceUsage {
    let (output, usage) = env.start_command(&["run", "job.toml", "--again"]).wait_and_measure();
    output.assert_exit_code(0);
    usage
}

pub fn time_command(command: &mut Command) -> f64 {
    let started_at = Instant::now();
    let output = command.output().unwrap_or_else(|error| panic!("{error} in {command:?}"));
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    started_at.elapsed().as_secs_f64()
}

pub async fn time_future(future: impl Future) -> f64 {
    let started_at = Instant::now();
    future.await;
    started_at.elapsed().as_secs_f64()
}

/// Returns the median of each measurement over `rounds`.
pub fn compute_medians<const N: usize>(rounds: &[[f64; N]]) -> [f64; N] {
    std::array::from_fn(|index| compute_median(rounds.iter().map(|round| round[index]).collect()))
}

pub fn compute_median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}
