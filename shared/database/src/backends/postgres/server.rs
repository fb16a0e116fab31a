//! Monitoring a server's sessions and replicas.

use async_trait::async_trait;
use chunkline_core::error::Result;
use futures::FutureExt;
use xxhash_rust::xxh3::xxh3_128;

use super::{PostgresBackend, activity, instance, startup};
use crate::backend::Server;
use crate::server_settings::ServerSettings;
use crate::session::Session;
use crate::watchdog::SessionActivity;
use crate::{Database, Instance, InstanceMatch};

#[async_trait]
impl Server for PostgresBackend {
    fn hash_options(&self) -> u128 {
        // Only the debug format has every option.
        xxh3_128(format!("{:?}", self.options).as_bytes())
    }

    fn application_name(&self) -> Option<&str> {
        self.options.get_application_name()
    }

    fn reports_blockers(&self) -> bool {
        true
    }

    async fn fetch_settings(&self, session_name: &str) -> Result<Option<ServerSettings>> {
        startup::fetch_server_settings(&self.options, session_name).boxed().await
    }

    async fn list_session_and_blockers(
        &self,
        monitor: &mut Session,
        name: &str,
    ) -> Result<Vec<SessionActivity>> {
        activity::list_session_and_blockers(monitor.downcast(), name).await
    }

    async fn end_session_if_unchanged(
        &self,
        monitor: &mut Session,
        activity: &SessionActivity,
    ) -> Result<()> {
        activity::end_session_if_unchanged(monitor.downcast(), activity).await
    }

    async fn end_session(&self, monitor: &mut Session, name: &str) -> Result<()> {
        activity::end_session(monitor.downcast(), name).await
    }

    async fn match_replica(
        &self,
        database: &Database,
        current: &Instance,
        recorded: &Instance,
    ) -> Result<InstanceMatch> {
        instance::match_replica(database, current, recorded).await
    }
}
