use anyhow::ensure;
use chunkline_core::secret::Secrets;
use chunkline_ledger::Status;
use chunkline_runtime::settings::ProcessSettings;
use clap::Args;

use super::{Exit, output};
use super::{open_existing_ledger, purge_run_queue};
use crate::run::close_cancelled_fences;

#[derive(Args)]
pub struct Cancel {
    /// The run's id, as `runs` lists it
    run: String,
}

impl Cancel {
    pub async fn execute(self, settings: &ProcessSettings) -> anyhow::Result<Exit> {
        let (id, ledger) = (&self.run, open_existing_ledger(settings).await?);
        if !ledger.cancel_run(id).await? {
            let status = ledger.get_run(id).await?.status;
            ensure!(
                status == Status::Cancelled,
                "run {id} is {status}, so there is nothing to cancel"
            );
        }
        purge_run_queue(settings, &ledger, id).await;
        close_cancelled_fences(&ledger, id, &Secrets::Environment).await.map_err(|error| {
            error.at(format!(
                "run {id} is cancelled in the ledger, but not yet in its sink's database; repeat this command"
            ))
        })?;
        output::print_result(&format!(
            "run {id} is cancelled; what it has written stays, and nothing more will be"
        ));
        Ok(Exit::Success)
    }
}
