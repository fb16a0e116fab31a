use anyhow::ensure;
use chunkline_ledger::Status;
use chunkline_runtime::settings::ProcessSettings;
use clap::Args;

use super::{Exit, output};
use super::{open_existing_ledger, purge_run_queue};

#[derive(Args)]
pub struct Pause {
    /// The run's id, as `runs` lists it
    run: String,
}

impl Pause {
    pub async fn execute(self, settings: &ProcessSettings) -> anyhow::Result<Exit> {
        let (id, ledger) = (&self.run, open_existing_ledger(settings).await?);
        if !ledger.pause_run(id, "by `chunkline pause`").await? {
            let status = ledger.get_run(id).await?.status;
            ensure!(status == Status::Paused, "run {id} is {status}, so there is nothing to pause");
        }
        purge_run_queue(settings, &ledger, id).await;
        output::print_result(&format!("run {id} is paused; `chunkline resume {id}` resumes it"));
        Ok(Exit::Success)
    }
}
