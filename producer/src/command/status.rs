use chunkline_ledger::{Ledger, Status};
use clap::Args;

use super::report::print_report;
use super::{Exit, output};
use crate::status::RunReport;

#[derive(Args)]
pub struct ShowStatus {
    /// The run's id, as `runs` lists it
    run: String,

    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl ShowStatus {
    pub async fn execute(self, ledger: &Ledger) -> anyhow::Result<Exit> {
        let report = RunReport::load(ledger, ledger.get_run(&self.run).await?).await?;
        print_report(&report, self.json);
        if self.json {
            return Ok(Exit::Success);
        }
        if report.status == Status::Running {
            let consumers = ledger.list_consumers(&report.run).await?;
            if consumers.is_empty() && report.needs_consumers() {
                output::print_result("  waiting for a consumer");
            }
            for consumer in consumers {
                output::print_result(&format!(
                    "  {}: {}",
                    consumer.consumer,
                    consumer.status_message.as_deref().unwrap_or("serving")
                ));
            }
        }
        report.format_status_hint().inspect(|hint| output::print_result(hint));
        Ok(Exit::Success)
    }
}
