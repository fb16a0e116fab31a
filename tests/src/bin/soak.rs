//! The long-running soak test, which `bench/soak` builds and runs.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use chunkline_tests::get_binary_path;
use chunkline_tests::model::{Options, run_histories};
use chunkline_tests::soak::{StormGoal, measure_recovery, run_storm};
use clap::{Parser, ValueEnum};

/// Runs jobs under seeded random faults, on private servers, and checks each run for exactly-once results.
#[derive(Parser)]
struct Arguments {
    /// The random seed for the jobs and the faults [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
    /// The storm continues until this many faults have been injected into unfinished runs
    #[arg(long, default_value_t = 1000)]
    faults: usize,
    /// ... and this many items have been checked. The largest run has a tenth of them
    #[arg(long, default_value_t = 10_000_000)]
    items: u64,
    /// How many histories the model runs. Their seeds count up from --seed
    #[arg(long, default_value_t = 2000)]
    histories: u64,
    /// How many histories run concurrently
    #[arg(long, default_value = "6")]
    workers: NonZeroUsize,
    /// The directory of the debug binaries that the model runs [default: this checkout's]
    #[arg(long, value_name = "DIRECTORY")]
    binaries: Option<PathBuf>,
    #[arg(long)]
    only: Option<Part>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Faults that overlap
    Storm,
    /// Each kind of fault in isolation, to measure the recovery time
    Recovery,
    /// Histories of user behaviour, checked against an oracle
    Model,
}

#[tokio::main]
async fn main() -> ExitCode {
    let Arguments { seed, faults, items, histories, workers, binaries, only } = Arguments::parse();
    let seed = seed.unwrap_or_else(|| rand::random::<u32>().into());
    let is_selected = |part| only.is_none_or(|only| only == part);
    println!("seed {seed}");
    if is_selected(Part::Storm) {
        let goal = StormGoal {
            seed,
            min_fault_count: faults,
            min_item_count: items,
            max_items_per_run: (items / 10).max(1000),
        };
        println!("\n{}", run_storm(goal).await);
    }
    if is_selected(Part::Recovery) {
        println!("\n{}", measure_recovery().await);
    }
    if is_selected(Part::Model) {
        let directory =
            binaries.unwrap_or_else(|| get_binary_path("soak").with_file_name("../debug"));
        let options = Options {
            seeds: seed..seed.saturating_add(histories),
            worker_count: workers.get(),
            binary_directory: directory.canonicalize().expect("--binaries must name a directory"),
        };
        let report = run_histories(&options).await;
        println!("\n{report}");
        if report.count_failures() > 0 {
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
