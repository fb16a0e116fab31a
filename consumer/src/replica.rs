//! Startup and shutdown of a standalone consumer process.

use std::sync::Arc;

use anyhow::Context;
use chunkline_core::process::get_process_name;
use chunkline_core::retry::retry_transient;
use chunkline_core::secret::Secrets;
use chunkline_database::{Access, Database};
use chunkline_ledger::Ledger;
use chunkline_runtime::settings::ProcessSettings;
use chunkline_runtime::signal::create_stop_token;
use chunkline_runtime::telemetry::Listen;
use chunkline_transport::Transport;
use clap::Args;

use crate::{Consumer, Registry, SubscriptionOptions};

// The flags that only a consumer takes.
#[derive(Args)]
pub struct ReplicaOptions {
    #[command(flatten)]
    subscription_options: SubscriptionOptions,

    /// The maximum number of database connections
    #[arg(long, env = "CHUNKLINE_POOL_SIZE", default_value_t = Database::POOL_SIZE, value_name = "N", value_parser = clap::value_parser!(u32).range(i64::from(Database::MIN_POOL_SIZE)..=1000))]
    pool_size: u32,

    #[command(flatten)]
    listen: Listen,
}

impl ReplicaOptions {
    /// Serves runs until the process receives a stop signal.
    pub async fn serve(self, settings: &ProcessSettings, registry: Registry) -> anyhow::Result<()> {
        let registry = registry.with_commands(settings.commands()?);
        let stop = create_stop_token(1)?;
        let broker = settings
            .broker()?
            .context("a consumer needs a broker; set --broker or CHUNKLINE_BROKER_URL")?;
        let url = settings.database_url()?;
        let readiness = self.listen.serve_endpoints(&stop).await?;

        let try_connect = || async {
            broker.check().await?;
            Ledger::open(&Database::with_pool_size(&url, Access::Write, self.pool_size).await?)
                .await
        };
        // Replicas often start before the database and the broker do.
        let connect_future = retry_transient("start", || async {
            try_connect().await.inspect_err(|error| readiness.record_startup_error(error))
        });
        let Some(ledger) = stop.run_until_cancelled(connect_future).await.transpose()? else {
            return Ok(());
        };
        let transport = Arc::new(broker);
        readiness.start_health_checks(&ledger, Some(transport.clone()));
        tracing::info!("{} is ready, with the ledger in {url}", get_process_name());

        let consumer = Consumer {
            ledger,
            transport: transport.clone(),
            secrets: Secrets::Environment,
            registry,
            only_run: None,
            subscription_options: self.subscription_options,
        };
        consumer.serve(stop, settings.drain_timeout).await?;
        transport.close().await;
        Ok(())
    }
}
