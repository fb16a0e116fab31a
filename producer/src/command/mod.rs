//! The subcommands, one per module.

mod cancel;
mod check;
mod completions;
mod cost_estimate;
#[cfg(feature = "demo")]
mod demo;
mod exit;
mod failures;
mod output;
mod pause;
mod progress;
mod prune;
mod report;
mod resume;
mod run;
mod run_options;
mod runs;
mod schema;
mod status;
mod ui;

use std::path::PathBuf;
use std::sync::Arc;

use chunkline_consumer::{Registry, ReplicaOptions};
use chunkline_core::error::{Class, Error, Result, format_error_chain};
use chunkline_core::secret::Secrets;
use chunkline_database::{Access, Database};
use chunkline_job::Job;
use chunkline_ledger::Ledger;
use chunkline_runtime::settings::{ProcessSettings, parse_arguments};
use chunkline_runtime::signal::create_stop_token;
use chunkline_runtime::telemetry::{LogFormat, NoticeLevel, Telemetry, emit_notice};
use chunkline_transport::Transport;
use clap::{Args, Parser, Subcommand};
use tokio_util::sync::CancellationToken;

use crate::run::{Producer, purge_stale_messages};
use crate::runner::load_job;
use exit::Exit;
use progress::Progress;

/// Runs batch jobs across a fleet: exactly once, resumable, and within every API's limits.
#[derive(Parser)]
#[command(name = "chunkline", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,

    #[command(flatten)]
    settings: ProcessSettings,
}

/// Parses the arguments of the process and executes their subcommand.
pub async fn execute_command_line(registry: Registry) -> Exit {
    let Arguments { command, settings } = parse_arguments();
    let _telemetry = Telemetry::start(settings.log, settings.log_format, output::print_above_bars);
    if settings.log_format == LogFormat::Json {
        output::PROGRESS_BARS.set_draw_target(indicatif::ProgressDrawTarget::hidden());
    }
    command.execute(&settings, registry).await.map_err(add_outage_code).unwrap_or_else(|error| {
        emit_notice(NoticeLevel::Error, &format_error_chain(&*error));
        Exit::Rejected
    })
}

/// Sets the code `server_unavailable` on a transient `error` that has no code, so that a caller can distinguish an
/// outage from an invalid command.
fn add_outage_code(mut error: anyhow::Error) -> anyhow::Error {
    if let Some(cause) = error.downcast_mut::<Error>()
        && cause.class() == Class::Transient
        && cause.code().is_none()
    {
        *cause = cause.clone().with_code("server_unavailable");
    }
    error
}

#[derive(Subcommand)]
enum Command {
    /// Run the forecast job against a built-in simulator, with no key and no server
    #[cfg(feature = "demo")]
    Demo(demo::Demo),
    /// Start or resume a job's run, and wait for it to finish
    Run(run::Run),
    /// Check a job and preview its first items; writes nothing and calls no API
    Check(check::Check),
    /// Finish a run, and retry its failed items
    Resume(resume::Resume),
    /// List the latest runs
    Runs(runs::Runs),
    /// Show a run's status and progress
    Status(status::ShowStatus),
    /// List a run's failed items and their causes
    Failures(failures::Failures),
    /// Pause a run on all consumers
    Pause(pause::Pause),
    /// Cancel a run permanently; rows that it has written are kept
    Cancel(cancel::Cancel),
    /// Delete the details of finished runs; their status and totals are kept
    Prune(prune::Prune),
    /// Serve a read-only dashboard of the runs
    Ui(ui::Ui),
    /// Run one consumer replica, like chunkline-consumer, until stopped
    Consumer(ReplicaOptions),
    /// Print the JSON Schema of a job file, for editors
    Schema,
    /// Print a shell's completion script
    Completions(completions::Completions),
}

impl Command {
    async fn execute(self, settings: &ProcessSettings, registry: Registry) -> anyhow::Result<Exit> {
        let registry = registry.with_commands(settings.commands()?);
        // A stdout write error fails only the commands that have no side effects. For any other command, the exit code
        // reports the outcome of the operation itself.
        let is_output_only = matches!(
            self,
            Self::Check(_)
                | Self::Runs(_)
                | Self::Status(_)
                | Self::Failures(_)
                | Self::Schema
                | Self::Completions(_)
        );
        let exit = match self {
            #[cfg(feature = "demo")]
            Self::Demo(command) => command.execute(settings, registry).await,
            Self::Run(command) => command.execute(settings, registry).await,
            Self::Check(command) => command.execute(settings, registry).await,
            Self::Resume(command) => command.execute(settings, registry).await,
            Self::Consumer(replica) => {
                replica.serve(settings, registry).await.map(|()| Exit::Success)
            }
            Self::Schema => schema::print_schema(&registry),
            Self::Completions(command) => command.execute(),
            Self::Ui(command) => command.execute(settings).await,
            Self::Runs(command) => command.execute(settings).await,
            Self::Status(command) => command.execute(&open_existing_ledger(settings).await?).await,
            Self::Failures(command) => {
                command.execute(&open_existing_ledger(settings).await?).await
            }
            Self::Pause(command) => command.execute(settings).await,
            Self::Prune(command) => command.execute(&open_existing_ledger(settings).await?).await,
            Self::Cancel(command) => command.execute(settings).await,
        }?;
        if is_output_only {
            output::check_stdout()?;
        }
        Ok(exit)
    }
}

#[derive(Args)]
struct JobArguments {
    /// The job file
    #[arg(value_name = "JOB.toml")]
    path: PathBuf,

    /// A value for one of the job's parameters
    #[arg(long = "param", value_name = "NAME=VALUE", value_parser = parse_param)]
    params: Vec<(String, String)>,
}

impl JobArguments {
    fn load_job(&self) -> Result<Job> {
        load_job(&self.path, &self.params)
    }
}

fn parse_param(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .ok_or("expected NAME=VALUE")
}

/// Opens the ledger without creating it, for commands that operate on existing runs.
async fn open_existing_ledger(settings: &ProcessSettings) -> Result<Ledger> {
    let database = open_existing_database(settings).await?;
    // `Ledger::open` migrates an older ledger, and reports any error that `Ledger::find` returned.
    if let Ok(None) = Ledger::find(&database).await {
        return Err(no_runs_error(&format!("there is no ledger in {database}")));
    }
    Ledger::open(&database).await
}

async fn open_existing_database(settings: &ProcessSettings) -> Result<Database> {
    let url = settings.database_url()?;
    if url.is_missing_file() {
        return Err(no_runs_error(&format!("there is no database {url}")));
    }
    Database::connect(&url, Access::Write).await
}

fn no_runs_error(reason: &str) -> Error {
    Error::fatal(format!(
        "{reason}, so no runs; name the database that the job ran on with --database or CHUNKLINE_DATABASE_URL"
    ))
}

/// Purges the job's queue after `run` is paused or cancelled, since the run may have no producer to do that.
async fn purge_run_queue(settings: &ProcessSettings, ledger: &Ledger, run: &str) {
    if let (Ok(Some(broker)), Ok(run)) = (settings.broker(), ledger.get_run(run).await) {
        purge_stale_messages(ledger, &broker, &run.job).await;
        broker.close().await;
    }
}

fn listen_for_stop_signal() -> std::io::Result<CancellationToken> {
    create_stop_token(Exit::Paused as u8)
}

fn build_producer(
    settings: &ProcessSettings,
    registry: Registry,
    ledger: Ledger,
    broker: Option<Arc<dyn Transport>>,
    secrets: Secrets,
    stop: CancellationToken,
) -> Producer {
    Producer {
        broker,
        drain_timeout: settings.drain_timeout,
        create_observer: Arc::new(|name| Box::new(Progress::new(name))),
        ..Producer::new(ledger, registry, secrets, stop)
    }
}
