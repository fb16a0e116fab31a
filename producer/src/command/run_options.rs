//! Options shared by `run` and `resume`: timeouts, limits, overrides and the monitoring endpoints.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use chunkline_consumer::Registry;
use chunkline_core::error::{Error, Result};
use chunkline_core::retry::retry_transient_with_timeout;
use chunkline_core::secret::Secrets;
use chunkline_ledger::Ledger;
use chunkline_runtime::settings::ProcessSettings;
use chunkline_runtime::telemetry::Listen;
use clap::Args;
use humantime::{format_duration, parse_duration};
use tokio_util::sync::CancellationToken;

use super::{build_producer, listen_for_stop_signal};
use crate::run::{Overrides, Producer};
use crate::runner::connect_broker;

#[derive(Args)]
pub struct RunOptions {
    /// Pause the run and exit 4 if it has not ended after this long, such as 50m
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    timeout: Option<Duration>,

    /// Process and write this many more items, then pause the run and exit 4
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    limit: Option<u64>,

    /// How long to wait for a server that is unreachable at startup
    #[arg(long, env = "CHUNKLINE_START_TIMEOUT", default_value = "10s", value_parser = parse_duration, value_name = "TIME")]
    start_timeout: Duration,

    /// Continue although items have arrived in a time window that an earlier run has read
    #[arg(long)]
    accept_late_items: bool,

    /// Continue although items changed in another database before they were deleted or marked
    #[arg(long)]
    accept_conflicts: bool,

    /// Continue although rows that the run has written are no longer in the sink
    #[arg(long)]
    accept_missing_rows: bool,

    /// Repeat a task although an earlier attempt may have written to a table without transactions
    #[arg(long)]
    accept_partial_writes: bool,

    #[command(flatten)]
    listen: Listen,
}

impl RunOptions {
    /// Connects to the servers and builds the producer. Returns `None` if it is stopped before it has connected.
    pub async fn connect_producer<F>(
        &self,
        settings: &ProcessSettings,
        registry: Registry,
        open_ledger: impl Fn() -> F,
    ) -> anyhow::Result<Option<Producer>>
    where
        F: Future<Output = Result<Ledger>>,
    {
        // `--timeout` cancels only a child token, so it does not count as a stop signal. Otherwise, one signal after
        // the timeout would count as the second signal, which exits the process immediately.
        let (stop, stop_cause) = (listen_for_stop_signal()?.child_token(), Arc::default());
        if let Some(timeout) = self.timeout {
            tokio::spawn(stop_after(timeout, stop.clone(), Arc::clone(&stop_cause)));
        }
        let readiness = self.listen.serve_endpoints(&stop).await?;
        let connect = || async {
            Ok::<_, Error>((connect_broker(settings.broker()?).await?, open_ledger().await?))
        };
        let connect = retry_transient_with_timeout("start", self.start_timeout, || async {
            connect().await.inspect_err(|error| readiness.record_startup_error(error))
        });
        let Some((broker, ledger)) = stop.run_until_cancelled(connect).await.transpose()? else {
            return Ok(None);
        };
        readiness.start_health_checks(&ledger, broker.clone());
        let producer =
            build_producer(settings, registry, ledger, broker, Secrets::Environment, stop);
        Ok(Some(Producer {
            stop_cause,
            start_timeout: self.start_timeout,
            overrides: Overrides {
                accept_late_items: self.accept_late_items,
                accept_conflicts: self.accept_conflicts,
                accept_missing_rows: self.accept_missing_rows,
                accept_partial_writes: self.accept_partial_writes,
            },
            item_limit: self.limit,
            ..producer
        }))
    }
}

async fn stop_after(timeout: Duration, stop: CancellationToken, cause: Arc<OnceLock<String>>) {
    if stop.run_until_cancelled(tokio::time::sleep(timeout)).await.is_some() {
        let cause = cause
            .get_or_init(|| format!("its --timeout of {} has passed", format_duration(timeout)));
        tracing::info!("pausing the run: {cause}");
        stop.cancel();
    }
}
