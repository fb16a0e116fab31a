//! The page's view model: the list of runs, and the selected run.

use std::cmp::Reverse;

use askama::Template;
use chunkline_core::error::{Error, Result};
use chunkline_core::secret::redact;
use chunkline_database::{Access, Database, DatabaseUrl};
use chunkline_ledger::{Ledger, Status};
use itertools::Itertools;

use super::run::{RunView, get_status_class};
use crate::format::format_count;
use crate::status::{RunReport, format_params};

/// The number of recent runs to list. Runs that are still running are listed too, regardless of age.
const MAX_RECENT_RUNS: u32 = 20;

#[derive(Template)]
#[template(path = "page.html")]
pub struct Page {
    database: String,
    /// Why the ledger cannot be read.
    error: Option<String>,
    runs: Vec<RunReport>,
    /// The requested run ID or, if none was requested, the ID of the run shown by default.
    selected_run_id: Option<String>,
    pub run: Option<RunView>,
}

impl Page {
    /// Opens a new connection for each page. A persistent connection would keep SQLite from checkpointing and removing
    /// its WAL file, and would continue to read a file that has been replaced.
    pub async fn load(url: &DatabaseUrl, selected_run_id: Option<&str>) -> Result<Self> {
        let mut page =
            Self { selected_run_id: selected_run_id.map(str::to_owned), ..Self::empty(url) };
        if url.is_missing_file() {
            return Ok(page);
        }
        let database = Database::connect(url, Access::Read).await?;
        if let Some(ledger) = Ledger::find(&database).await? {
            page.load_runs(&ledger).await?;
        }
        database.close().await;
        Ok(page)
    }

    pub fn from_error(url: &DatabaseUrl, error: &Error) -> Self {
        Self { error: Some(redact(&error.to_string())), ..Self::empty(url) }
    }

    fn empty(url: &DatabaseUrl) -> Self {
        Self {
            database: url.to_string(),
            error: None,
            runs: Vec::new(),
            selected_run_id: None,
            run: None,
        }
    }

    async fn load_runs(&mut self, ledger: &Ledger) -> Result<()> {
        let mut runs = ledger.list_recent_runs(MAX_RECENT_RUNS).await?;
        runs.extend(ledger.list_running_runs().await?);
        // An id that contains NUL is not looked up: PostgreSQL would reject the query, and no run has such an id.
        if let Some(id) = self.selected_run_id.as_ref().filter(|id| !id.contains('\0')) {
            runs.extend(ledger.find_run(id).await?);
        }
        let mut runs = runs.into_iter().unique_by(|run| run.id.clone()).collect_vec();
        runs.sort_by_key(|run| Reverse(run.started_at));
        for run in runs {
            self.runs.push(RunReport::load(ledger, run).await?);
        }

        let selected_report = match &self.selected_run_id {
            Some(id) => self.runs.iter().find(|report| report.run == *id),
            None => self.runs.iter().find(|report| report.has_producer).or(self.runs.first()),
        };
        if let Some(report) = selected_report {
            self.selected_run_id = Some(report.run.clone());
            self.run = Some(RunView::load(ledger, report.clone()).await?);
        }
        Ok(())
    }

    /// Formats only the parameters in which the run differs from its job's other runs, since the run list has little
    /// horizontal space.
    fn format_distinguishing_params(&self, report: &RunReport) -> String {
        let iter_job_runs =
            || self.runs.iter().filter(|other_report| other_report.job == report.job);
        let mut params = report.params.clone();
        params.retain(|name, value| {
            iter_job_runs().any(|other_report| other_report.params.get(name) != Some(value))
        });
        redact(&format_params(&params))
    }

    fn is_selected(&self, report: &RunReport) -> bool {
        self.selected_run_id.as_ref() == Some(&report.run)
    }
}

/// Returns the processed and expected item counts of the current step.
fn get_progress(report: &RunReport) -> Option<(u64, u64)> {
    let mut steps = report.steps.iter().filter(|_| report.status != Status::Cancelled);
    steps.find_map(|step| Some((step.items_processed, step.items_expected?)))
}

fn count_items_read(report: &RunReport) -> u64 {
    report.sum_steps(|step| step.items_read)
}
