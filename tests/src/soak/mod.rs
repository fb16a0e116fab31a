//! The soak test: runs jobs on private servers under seeded random faults, and checks for exactly-once results.
//!
//! A seed determines the jobs and each run's sequence of faults. Their timing is not deterministic.

mod cluster;
mod fault;
mod job;
mod report;
mod run;

use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep_until};

pub use report::SoakReport;

use crate::wait_until;
use cluster::SoakCluster;
use fault::{FAULTS, Fault, Injection};
use job::JOB_BUILDERS;
use run::SoakRun;

/// The maximum interval between two attempts to inject a fault.
const MAX_FAULT_INTERVAL: Duration = Duration::from_millis(400);

/// After this long without progress, no faults are injected until the run recovers by itself.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy)]
pub struct StormGoal {
    pub seed: u64,
    pub min_fault_count: usize,
    pub min_item_count: u64,
    /// The maximum number of input items in one run.
    pub max_items_per_run: u64,
}

/// Injects overlapping faults into consecutive runs, until `goal` is met.
pub async fn run_storm(goal: StormGoal) -> SoakReport {
    let _seed_reporter = SeedReporter(goal.seed);
    let mut report = SoakReport::default();
    let cluster = SoakCluster::new(1).await;
    let mut random = StdRng::seed_from_u64(goal.seed);
    while report.fault_count() < goal.min_fault_count || report.item_count < goal.min_item_count {
        let (_, build_job) =
            JOB_BUILDERS.choose_weighted(&mut random, |(weight, _)| *weight).unwrap();
        let soak_run =
            SoakRun::new(&cluster, build_job(&cluster, goal.max_items_per_run, &mut random)).await;
        let injections =
            soak_run.run_with_faults(inject_overlapping_faults(&soak_run, random.fork())).await;
        report.add_run(&soak_run, &injections);
    }
    report
}

async fn inject_overlapping_faults(soak_run: &SoakRun<'_>, mut random: StdRng) -> Vec<Injection> {
    let (mut active_faults, mut injections) = (FuturesUnordered::new(), Vec::new());
    let mut next_injection_at = Instant::now();
    while !soak_run.is_completed() {
        tokio::select! {
            Some(injection) = active_faults.next() => injections.push(injection),
            () = sleep_until(next_injection_at) => {
                next_injection_at = Instant::now() + MAX_FAULT_INTERVAL / 2;
                if soak_run.has_recent_progress(STALL_TIMEOUT) {
                    let spec = FAULTS.choose_weighted(&mut random, |spec| spec.weight).unwrap();
                    // Cubing makes most faults short.
                    let duration = spec.max_duration.mul_f64(random.random::<f64>().powi(3));
                    active_faults.push(spec.fault.inject(soak_run.cluster, duration, random.random()));
                    next_injection_at = Instant::now() + MAX_FAULT_INTERVAL.mul_f64(random.random());
                }
            }
        }
    }
    injections.extend(active_faults.collect::<Vec<_>>().await);
    injections.into_iter().flatten().collect()
}

/// Injects each kind of fault into a separate run, to measure the longest stall after it.
pub async fn measure_recovery() -> SoakReport {
    let mut report = SoakReport::default();
    for node_count in [1, 3] {
        let cluster = SoakCluster::new(node_count).await;
        for spec in
            FAULTS.iter().filter(|spec| (spec.fault == Fault::LeaderLost) == (node_count > 1))
        {
            let soak_run = SoakRun::new(&cluster, job::build_long_job()).await;
            let single_fault = async {
                wait_until("the run completes a chunk", async || soak_run.has_completions()).await;
                while !soak_run.is_completed() {
                    if let Some(injection) = spec.fault.inject(&cluster, spec.max_duration, 0).await
                    {
                        return vec![injection];
                    }
                    sleep_until(Instant::now() + MAX_FAULT_INTERVAL / 10).await;
                }
                Vec::new()
            };
            let injections = soak_run.run_with_faults(single_fault).await;
            report.add_run(&soak_run, &injections);
            match injections.first() {
                Some(injection) => report.record_stall(&soak_run, injection),
                None => println!("{:?} had no effect, and is not timed", spec.fault),
            }
        }
    }
    report
}

/// Prints the seed on drop if the soak test panics.
struct SeedReporter(u64);

impl Drop for SeedReporter {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the soak failed with seed {}", self.0);
        }
    }
}
