//! Chunkline compared with Spring Batch, Celery and dlt, which `bench/peers` sets up.

pub mod api;
pub mod api_crash;
mod chart;
mod chunkline_copy;
mod cluster;
pub mod copy;
pub mod crash;
mod listing;
mod mode;
pub mod one_item;
mod peer;
pub mod sweep;
mod tables;
pub mod ten_rows;
pub mod weather;

/// The number of worker processes of each system, in every job except the weather job.
const WORKER_COUNT: usize = 2;

/// A job's duration in seconds, then the sum and the maximum of its processes' peak memory in megabytes.
type Cost = [f64; 3];

fn compute_cost(seconds: f64, peaks: impl Iterator<Item = f64> + Clone) -> Cost {
    [seconds, peaks.clone().sum(), peaks.fold(0.0, f64::max)]
}
