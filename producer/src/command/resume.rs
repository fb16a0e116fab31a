use std::path::PathBuf;

use anyhow::{bail, ensure};
use chunkline_consumer::Registry;
use chunkline_core::error::format_name_suggestion;
use chunkline_job::{Job, JobFile};
use chunkline_runtime::settings::ProcessSettings;
use clap::Args;

use super::Exit;
use super::open_existing_ledger;
use super::report::print_outcomes;
use super::run_options::RunOptions;
use crate::run::RunSelector;

#[derive(Args)]
pub struct Resume {
    /// The run's id, as `runs` lists it
    run: String,

    /// A corrected job file to use instead of the one that the run recorded
    #[arg(long, value_name = "JOB.toml")]
    job: Option<PathBuf>,

    /// Repeat this step and the later ones, such as after a retry has made them stale
    #[arg(long, value_name = "NAME")]
    from_step: Option<String>,

    /// Print the run's status as one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    options: RunOptions,
}

impl Resume {
    pub async fn execute(
        self,
        settings: &ProcessSettings,
        registry: Registry,
    ) -> anyhow::Result<Exit> {
        let Some(producer) = self
            .options
            .connect_producer(settings, registry, || open_existing_ledger(settings))
            .await?
        else {
            return Ok(Exit::Paused);
        };
        let ledger = &producer.ledger;
        let run = ledger.get_run(&self.run).await?;
        let file = match &self.job {
            Some(path) => JobFile::read(path)?,
            None => ledger.get_job_file(&run).await?,
        };
        let job = Job::for_run(file, &run.params)?;
        if self.job.is_some() {
            job.check_credentials()?;
        }
        ensure!(
            job.name == run.job,
            "run {} is of the job `{}`, not `{}`",
            run.id,
            run.job,
            job.name
        );
        let iter_step_names = || job.steps.iter().map(|step| step.name.as_str());
        let selector = match &self.from_step {
            None => RunSelector::ById(run.id),
            Some(name) => match iter_step_names().position(|step| step == name) {
                Some(index) => RunSelector::FromStep(run.id, index),
                None => bail!(
                    "the job has no step `{name}`; {}",
                    format_name_suggestion(name, iter_step_names())
                ),
            },
        };
        let outcomes = producer.run_and_close(job, &selector).await?;
        Ok(print_outcomes(&outcomes, &selector, self.json))
    }
}
