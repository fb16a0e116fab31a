//! One run of a soak test, from creating its tables to checking them.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::time::Duration;

use chrono::{DateTime, Utc};
use chunkline_core::error::Result;
use chunkline_database::arguments;
use chunkline_ledger::Status;
use tokio::time::sleep;

use super::cluster::SoakCluster;
use super::job::Job;
use crate::WAIT_TIMEOUT;

/// The error codes of a producer that cannot start because of an injected fault.
const OUTAGE_CODES: [&str; 4] = [
    "database_connect_timeout",
    "database_connection_limit",
    "database_session_lost",
    "server_unavailable",
];

/// The interval between polls of the producer and the ledger, and so the resolution of the measured recovery times.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub struct SoakRun<'a> {
    pub cluster: &'a SoakCluster,
    pub job: Job,
    /// How many restarts of the producer exited with code 2 because a server was unreachable.
    pub failed_start_count: Cell<u32>,
    run_key: String,
    completion_count: Cell<i64>,
    /// The times at which the run started and at which its completion count increased.
    progress_times: RefCell<Vec<DateTime<Utc>>>,
    /// From the run's start to its completion, according to the ledger.
    active_period: RefCell<Option<Range<DateTime<Utc>>>>,
}

impl<'a> SoakRun<'a> {
    pub async fn new(cluster: &'a SoakCluster, job: Job) -> Self {
        cluster.execute_sql(&job.setup_sql).await;
        cluster.env.write_job(&job.text);
        Self {
            cluster,
            job,
            failed_start_count: Cell::new(0),
            run_key: rand::random::<u64>().to_string(),
            completion_count: Cell::new(0),
            progress_times: RefCell::default(),
            active_period: RefCell::default(),
        }
    }

    /// Executes the run to completion concurrently with `faults`, and checks it.
    pub async fn run_with_faults<T>(&self, faults: impl Future<Output = T>) -> T {
        let (run_id, (), injections) =
            tokio::join!(self.supervise_producer(), self.monitor_progress(), faults);
        // Discard the connections that a fault has left stale, since `check_run` would fail on one.
        self.cluster.execute_sql("SELECT").await;
        self.job.oracle.check_run(&self.cluster.env, &run_id).await;
        injections
    }

    /// Repeats the same command, as a scheduler would, with no other intervention. Returns the run's id.
    async fn supervise_producer(&self) -> String {
        let producer = &self.cluster.producer;
        let started_at = Utc::now();
        loop {
            producer
                .replace(Some((self.cluster.env.start_run(&["--run-key", &self.run_key]), false)));
            while producer.borrow_mut().as_mut().is_some_and(|(process, _)| process.is_running()) {
                sleep(POLL_INTERVAL).await;
                self.cluster.assert_consumers_running();
                let last_progress_at =
                    self.progress_times.borrow().last().copied().unwrap_or(started_at);
                assert!(
                    get_elapsed_since(last_progress_at) < WAIT_TIMEOUT,
                    "{} has stalled",
                    self.job.description
                );
            }
            let (process, was_terminated) = producer.take().unwrap();
            let output = process.wait_for_exit().await;
            match output.code {
                Some(0 | 3) => return output.run_id(),
                None | Some(4) if was_terminated => {}
                Some(2) if OUTAGE_CODES.iter().any(|code| output.has_error_code(code)) => {
                    self.failed_start_count.update(|count| count + 1);
                    assert!(self.failed_start_count.get() < 200, "{}", output.stderr);
                    sleep(Duration::from_secs(1)).await;
                }
                _ => panic!("the producer exited unexpectedly: {output:?}"),
            }
        }
    }

    async fn monitor_progress(&self) {
        while !self.is_completed() {
            sleep(POLL_INTERVAL).await;
            // The database may be unreachable.
            let _ = self.poll_ledger().await;
        }
    }

    async fn poll_ledger(&self) -> Result<()> {
        let SoakCluster { ledger, env, .. } = self.cluster;
        let Some(run) = ledger.find_run_by_key(&env.name, &self.run_key).await? else {
            return Ok(());
        };
        let sql = "SELECT count(*) FROM chunkline_completions WHERE run = $1";
        let (completion_count,) = env.database.fetch(sql, &arguments![&run.id]).await?[0];
        let mut progress_times = self.progress_times.borrow_mut();
        let is_completed = run.status == Status::Completed;
        if self.completion_count.replace(completion_count) < completion_count
            || progress_times.is_empty()
            || is_completed
        {
            progress_times.push(Utc::now());
        }
        self.active_period
            .replace(run.ended_at.filter(|_| is_completed).map(|end| run.started_at..end));
        Ok(())
    }

    pub fn is_completed(&self) -> bool {
        self.active_period.borrow().is_some()
    }

    pub fn was_unfinished_at(&self, time: DateTime<Utc>) -> bool {
        self.active_period.borrow().as_ref().is_some_and(|period| period.contains(&time))
    }

    pub fn has_completions(&self) -> bool {
        self.completion_count.get() > 0
    }

    pub fn has_recent_progress(&self, max_age: Duration) -> bool {
        self.progress_times
            .borrow()
            .last()
            .is_some_and(|progress_time| get_elapsed_since(*progress_time) < max_age)
    }

    /// Returns the longest interval without progress from `time` to the run's end. Measuring only the time to the first
    /// completion would miss a chunk that stalls while others complete.
    pub fn find_longest_stall_after(&self, time: DateTime<Utc>) -> Duration {
        let mut times = vec![time];
        times.extend(
            self.progress_times.borrow().iter().filter(|progress_time| **progress_time > time),
        );
        let stalls = times.windows(2).filter_map(|pair| (pair[1] - pair[0]).to_std().ok());
        stalls.max().unwrap_or_default()
    }
}

fn get_elapsed_since(time: DateTime<Utc>) -> Duration {
    (Utc::now() - time).to_std().unwrap_or_default()
}
