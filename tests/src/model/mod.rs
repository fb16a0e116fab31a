//! A seeded model test of user behaviour, on the real binaries.
//!
//! A seed determines a [`scenario`] and a [`history`] of commands, interruptions and changes. After
//! every successful command the sink must equal the [`oracle`], and every other exit code must have a
//! cause in the history. The seed does not determine how the threads of a process interleave.

mod application;
mod command;
mod history;
mod oracle;
mod report;
mod row;
mod scenario;
mod schema;
mod session;

use std::cell::RefCell;
use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;

use futures::{FutureExt, StreamExt, stream};
use rand::SeedableRng;
use rand::rngs::StdRng;

pub use report::Report;

use crate::{TestEnvironment, TransportKind};
use report::{Failure, FailureKind};
use scenario::Scenario;
use schema::Databases;
use session::Session;

pub struct Options {
    /// One history for each seed.
    pub seeds: Range<u64>,
    /// How many histories run concurrently.
    pub worker_count: usize,
    /// The directory of the `chunkline` and `chunkline-consumer` binaries. They must be debug builds, which have crash
    /// points.
    pub binary_directory: PathBuf,
}

/// Runs every history, even if an earlier one fails.
pub async fn run_histories(options: &Options) -> Report {
    // Creating a database and its ledger takes longer than a history, so databases are reused.
    let idle_envs = RefCell::new(Vec::new());
    let report = RefCell::new(Report::default());
    stream::iter(options.seeds.clone())
        .for_each_concurrent(options.worker_count, |seed| {
            run_history(seed, options, &idle_envs, &report)
        })
        .await;
    report.into_inner()
}

async fn run_history(
    seed: u64,
    options: &Options,
    idle_envs: &RefCell<Vec<TestEnvironment>>,
    report: &RefCell<Report>,
) {
    let random = &mut StdRng::seed_from_u64(seed);
    let mut scenario = Scenario::generate(random);
    scenario.choose_remote_sink(&mut StdRng::seed_from_u64(seed.rotate_left(32) ^ 1));
    let actions = history::generate_actions(&scenario, random);

    let mut envs = Vec::new();
    for database_kind in
        [Some(scenario.database_kind), scenario.remote_database_kind, scenario.remote_sink_kind]
            .into_iter()
            .flatten()
    {
        let idle_env = idle_envs
            .borrow_mut()
            .extract_if(.., |candidate| candidate.database_kind == database_kind)
            .next();
        envs.push(match idle_env {
            Some(env) => env,
            None => TestEnvironment::new(database_kind, TransportKind::Memory).await,
        });
    }
    let databases = Databases {
        ledger: &envs[0],
        source: &envs[usize::from(scenario.remote_database_kind.is_some())],
        sink: &envs[scenario.remote_sink_kind.map_or(0, |_| envs.len() - 1)],
    };
    let mut session = Session::new(databases, &scenario, seed, &options.binary_directory);
    let result = AssertUnwindSafe(session.run_actions(&actions)).catch_unwind().await;
    let is_reusable = result.is_ok();
    let result = result.unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().cloned().unwrap_or_default();
        Err(Failure::new(FailureKind::HarnessPanic, message))
    });
    let transcript = session.close().await;
    report.borrow_mut().add_history(seed, &scenario, transcript, result);
    if is_reusable {
        idle_envs.borrow_mut().extend(envs);
    }
}
