use chunkline_ledger::Ledger;
use chunkline_runtime::settings::ProcessSettings;
use clap::Args;
use indicatif::HumanCount;

use super::open_existing_database;
use super::{Exit, output};
use crate::status::{RunReport, format_params};

#[derive(Args)]
pub struct Runs {
    /// How many to list, newest first
    #[arg(long, default_value_t = 20, value_name = "N")]
    limit: u32,

    /// Print a JSON array of their statuses
    #[arg(long)]
    json: bool,
}

impl Runs {
    pub async fn execute(self, settings: &ProcessSettings) -> anyhow::Result<Exit> {
        // `Ledger::open` creates the ledger, so a database's owner can use `runs` to create it for unprivileged
        // accounts.
        let ledger = &Ledger::open(&open_existing_database(settings).await?).await?;
        let mut reports = Vec::new();
        for run in ledger.list_recent_runs(self.limit).await? {
            reports.push(RunReport::load(ledger, run).await?);
        }
        let format_row = |report: &RunReport| {
            [
                report.run.clone(),
                report.format_state(),
                report.started_at.format("%F %T").to_string(),
                HumanCount(report.sum_steps(|step| step.items_read)).to_string(),
                HumanCount(report.sum_steps(|step| step.items_failed)).to_string(),
                format_params(&report.params),
            ]
        };
        match self.json {
            true => output::print_json(&reports),
            false => output::print_table(
                ["RUN", "STATUS", "STARTED (UTC)", "ITEMS", "FAILED", "PARAMETERS"],
                reports.iter().map(format_row),
            ),
        }
        Ok(Exit::Success)
    }
}
