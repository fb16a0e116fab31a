//! The dependencies and options of one consumer.

use std::sync::Arc;

use chunkline_core::secret::Secrets;
use chunkline_ledger::Ledger;
use chunkline_transport::Transport;

use crate::{Registry, SubscriptionOptions};

pub struct Consumer {
    pub ledger: Ledger,
    pub transport: Arc<dyn Transport>,
    pub secrets: Secrets,
    pub registry: Registry,
    /// If set, only the run with this ID is served. Set for a consumer that runs inside a producer's process.
    pub only_run: Option<String>,
    pub subscription_options: SubscriptionOptions,
}
