//! `/healthz`, `/readyz` and `/metrics`. Each responds from memory, with no request to the database or the broker.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use chunkline_core::error::{Error, Result};
use chunkline_core::metrics;
use chunkline_core::secret::redact;
use chunkline_ledger::Ledger;
use chunkline_transport::Transport;
use clap::Args;
use itertools::Itertools;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

const OPEN_METRICS_CONTENT_TYPE: &str =
    "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Short enough that several health checks run between two readiness probes of a container orchestrator.
const HEALTH_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// After this timeout, a server with a pending health check is reported as not ready. The value is long enough for a
/// busy server, and much shorter than the check's own timeout.
const HEALTH_CHECK_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Args)]
pub struct Listen {
    /// Serve /healthz, /readyz and /metrics at an address such as 127.0.0.1:9464
    #[arg(long, env = "CHUNKLINE_LISTEN", value_name = "ADDR")]
    listen: Option<String>,
}

impl Listen {
    /// If `--listen` is set, serves the endpoints on a background task until the process ends. `/readyz` responds with
    /// 503 once `stop` is cancelled.
    pub async fn serve_endpoints(&self, stop: &CancellationToken) -> Result<Readiness> {
        let errors = Arc::new(Mutex::new([(Component::Start, "starting".to_owned())].into()));
        let readiness =
            Readiness { errors, stop: stop.clone(), has_http_server: self.listen.is_some() };
        let Some(address) = &self.listen else { return Ok(readiness) };

        let build_listen_error = |error| {
            Error::fatal(format!(
                "cannot listen on `{address}` ({error}); --listen takes a free HOST:PORT"
            ))
            .with_code("listen_failed")
        };
        let listener = TcpListener::bind(address).await.map_err(build_listen_error)?;
        let address = listener.local_addr().map_err(build_listen_error)?;
        let served_readiness = readiness.clone();
        let routes = Router::new()
            .route("/healthz", get(async || "alive\n"))
            .route("/readyz", get(async move || served_readiness.build_response()))
            .route(
                "/metrics",
                get(async || {
                    ([(header::CONTENT_TYPE, OPEN_METRICS_CONTENT_TYPE)], metrics::encode_metrics())
                }),
            );
        tokio::spawn(axum::serve(listener, routes).into_future());
        tracing::info!("serving /healthz, /readyz and /metrics at http://{address}");
        Ok(readiness)
    }
}

/// The reasons, if any, why the process is not ready.
#[derive(Clone)]
pub struct Readiness {
    errors: Arc<Mutex<BTreeMap<Component, String>>>,
    stop: CancellationToken,
    has_http_server: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Component {
    Start,
    Database,
    Broker,
}

impl Readiness {
    pub fn record_startup_error(&self, error: &Error) {
        self.errors.lock().insert(Component::Start, format!("starting: {error}"));
    }

    /// Ends the startup phase, and starts health checks of `ledger` and `broker`. The process is ready while they pass.
    pub fn start_health_checks(&self, ledger: &Ledger, broker: Option<Arc<dyn Transport>>) {
        self.errors.lock().remove(&Component::Start);
        let ledger = ledger.clone();
        self.spawn_health_check(Component::Database, "the database", move || {
            let ledger = ledger.clone();
            async move { ledger.list_running_runs().await.map(drop) }
        });
        if let Some(broker) = broker {
            self.spawn_health_check(Component::Broker, "the broker", move || {
                let broker = broker.clone();
                async move { broker.check().await }
            });
        }
    }

    fn spawn_health_check<F>(
        &self,
        component: Component,
        server_name: &'static str,
        check: impl Fn() -> F + Send + 'static,
    ) where
        F: Future<Output = Result<()>> + Send,
    {
        let readiness = self.clone();
        let check_loop = async move {
            loop {
                let mut pending_check = pin!(check());
                let result = match timeout(HEALTH_CHECK_TIMEOUT, &mut pending_check).await {
                    Ok(result) => result,
                    Err(_) => {
                        readiness.errors.lock().insert(
                            component,
                            format!(
                                "{server_name} did not respond within {HEALTH_CHECK_TIMEOUT:?}"
                            ),
                        );
                        pending_check.await
                    }
                };
                match result {
                    Ok(()) => readiness.errors.lock().remove(&component),
                    Err(error) => readiness.errors.lock().insert(component, error.to_string()),
                };
                sleep(HEALTH_CHECK_INTERVAL).await;
            }
        };
        if self.has_http_server {
            tokio::spawn(self.stop.clone().run_until_cancelled_owned(check_loop));
        }
    }

    fn build_response(&self) -> (StatusCode, String) {
        let errors = match self.stop.is_cancelled() {
            true => "stopping".to_owned(),
            false => self.errors.lock().values().join("\n"),
        };
        match errors.is_empty() {
            true => (StatusCode::OK, "ready\n".to_owned()),
            false => (StatusCode::SERVICE_UNAVAILABLE, redact(&errors) + "\n"),
        }
    }
}
