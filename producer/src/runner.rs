//! Starts a run as a library call.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use chunkline_consumer::Registry;
use chunkline_core::error::Result;
use chunkline_core::secret::Secrets;
use chunkline_database::Database;
use chunkline_job::{Job, JobFile};
use chunkline_ledger::Ledger;
use chunkline_transport::{Amqp, Transport};
use tokio_util::sync::CancellationToken;

use crate::run::{ObserverFactory, Producer, ProgressObserver, RunOutcome, RunSelector};

/// The timeout for in-flight calls and commits to finish after cancellation. Equal to the default of `--drain-timeout`.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);

/// Runs jobs as `chunkline run` does, but prints nothing, handles no signals and does not exit the process.
/// Notices and logs are `tracing` events.
#[derive(Clone)]
#[must_use]
pub struct Runner {
    registry: Registry,
    database_url: String,
    broker_url: Option<String>,
    secrets: Secrets,
    stop_token: CancellationToken,
    again: bool,
    create_observer: ObserverFactory,
}

impl Runner {
    /// `database_url` is the URL of the database that holds the results and the ledger, like `--database`.
    pub fn new(registry: Registry, database_url: impl Into<String>) -> Self {
        Self {
            registry,
            database_url: database_url.into(),
            broker_url: None,
            secrets: Secrets::Environment,
            stop_token: CancellationToken::new(),
            again: false,
            create_observer: Arc::new(|_| Box::new(())),
        }
    }

    /// Publishes the chunks to the RabbitMQ broker at `url`. By default, this process consumes them itself.
    pub fn with_broker(self, url: impl Into<String>) -> Self {
        Self { broker_url: Some(url.into()), ..self }
    }

    /// Resolves secrets from `secrets` instead of the environment.
    pub fn with_secrets(self, secrets: Secrets) -> Self {
        Self { secrets, ..self }
    }

    /// Pauses the run when `token` is cancelled.
    pub fn with_cancellation_token(self, token: CancellationToken) -> Self {
        Self { stop_token: token, ..self }
    }

    /// If `again` is set, starts a new run even if the last one was completed or cancelled, as `--again` does.
    pub fn with_again(self, again: bool) -> Self {
        Self { again, ..self }
    }

    /// Reports progress to the observers that `create_observer` returns. Its argument is the name of the step, or of
    /// the job if another producer leads the run.
    pub fn with_progress<O: ProgressObserver + 'static>(
        self,
        create_observer: impl Fn(&str) -> O + Send + Sync + 'static,
    ) -> Self {
        Self { create_observer: Arc::new(move |name| Box::new(create_observer(name))), ..self }
    }

    /// Starts or resumes the run of the job file at `job_path` with `params`, and waits for it to end. Returns one
    /// outcome for each run, in order, since the job's unfinished runs are resumed first.
    ///
    /// # Errors
    /// If the job is rejected or a server is unreachable at startup. A later failure is returned as a [`RunOutcome`],
    /// not as an error.
    pub async fn run(
        &self,
        job_path: impl AsRef<Path>,
        params: &[(&str, &str)],
    ) -> Result<Vec<RunOutcome>> {
        let params: Vec<_> =
            params.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect();
        let job = load_job(job_path.as_ref(), &params)?;
        let Some(producer) = self.stop_token.run_until_cancelled(self.connect_producer()).await
        else {
            return Ok(vec![RunOutcome::Stopped]);
        };
        producer?.run_and_close(job, &RunSelector::Latest { again: self.again }).await
    }

    async fn connect_producer(&self) -> Result<Producer> {
        let broker = connect_broker(self.broker_url.as_deref().map(Amqp::new).transpose()?).await?;
        let ledger = Ledger::open(&Database::open(&self.database_url).await?).await?;
        Ok(Producer {
            broker,
            drain_timeout: DRAIN_TIMEOUT,
            create_observer: self.create_observer.clone(),
            ..Producer::new(
                ledger,
                self.registry.clone(),
                self.secrets.clone(),
                self.stop_token.clone(),
            )
        })
    }
}

pub fn load_job(path: &Path, params: &[(String, String)]) -> Result<Job> {
    let job = Job::new(JobFile::read(path)?, params)?;
    job.check_credentials().map(|()| job)
}

pub async fn connect_broker(broker: Option<Amqp>) -> Result<Option<Arc<dyn Transport>>> {
    let Some(broker) = broker else { return Ok(None) };
    broker.check().await?;
    Ok(Some(Arc::new(broker)))
}
