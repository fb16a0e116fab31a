use anyhow::ensure;
use chunkline_consumer::Registry;
use chunkline_database::{Access, Database};
use chunkline_ledger::Ledger;
use chunkline_runtime::settings::ProcessSettings;
use clap::Args;

use super::Exit;
use super::JobArguments;
use super::report::print_outcomes;
use super::run_options::RunOptions;
use crate::run::RunSelector;

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    job: JobArguments,

    /// Start a new run although the last one with these parameters was completed or cancelled
    #[arg(long)]
    again: bool,

    /// Name the run for a scheduler that retries: a new key is a new run, a known one resumes its run
    #[arg(long, value_name = "KEY", conflicts_with = "again", value_parser = parse_run_key)]
    run_key: Option<String>,

    /// Print the run's status as one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    options: RunOptions,
}

impl Run {
    pub async fn execute(
        self,
        settings: &ProcessSettings,
        registry: Registry,
    ) -> anyhow::Result<Exit> {
        let mut job = self.job.load_job()?;
        let url = settings.database_url()?;
        let open_ledger =
            || async { Ledger::open(&Database::connect(&url, Access::Write).await?).await };
        let Some(producer) = self.options.connect_producer(settings, registry, open_ledger).await?
        else {
            return Ok(Exit::Paused);
        };

        if let Some(key) = &self.run_key
            && let Some(run) = producer.ledger.find_run_by_key(&job.name, key).await?
        {
            for (name, _) in &self.job.params {
                let recorded_value = run.params.get(name).map_or("nothing", String::as_str);
                ensure!(
                    job.matches_param(name, &run.params),
                    "the run key `{key}` belongs to run {}, in which `{name}` is {recorded_value}; use a new key",
                    run.id
                );
            }
            // A scheduler's retry reuses the parameter values that the first attempt computed.
            job = job.with_run_params(&run.params)?;
        }
        let selector =
            self.run_key.map_or(RunSelector::Latest { again: self.again }, RunSelector::Keyed);
        let outcomes = producer.run_and_close(job, &selector).await?;
        Ok(print_outcomes(&outcomes, &selector, self.json))
    }
}

/// Large enough for any scheduler's id, and within every database's index key limit.
const MAX_RUN_KEY_BYTES: usize = 255;

fn parse_run_key(key: &str) -> Result<String, String> {
    let is_valid_length = (1..=MAX_RUN_KEY_BYTES).contains(&key.len());
    is_valid_length
        .then(|| key.to_owned())
        .ok_or(format!("a run key is 1 to {MAX_RUN_KEY_BYTES} bytes"))
}
