//! Monitoring a server's sessions and replicas.

use async_trait::async_trait;
use chunkline_core::error::Result;
use xxhash_rust::xxh3::xxh3_128;

use super::{MysqlBackend, activity};
use crate::backend::Server;
use crate::server_settings::ServerSettings;
use crate::session::Session;
use crate::watchdog::SessionActivity;
use crate::{Database, Instance, InstanceMatch};

#[async_trait]
impl Server for MysqlBackend {
    fn hash_options(&self) -> u128 {
        // Only the `Debug` output includes every connection option.
        xxh3_128(format!("{:?}", self.options).as_bytes())
    }

    fn application_name(&self) -> Option<&str> {
        None
    }

    /// Returns `false`, because only an administrator can see whether a statement waits for a row lock.
    fn reports_blockers(&self) -> bool {
        false
    }

    async fn fetch_settings(&self, _: &str) -> Result<Option<ServerSettings>> {
        Ok(Some(ServerSettings::default()))
    }

    async fn list_session_and_blockers(
        &self,
        monitor_session: &mut Session,
        name: &str,
    ) -> Result<Vec<SessionActivity>> {
        activity::find_session(monitor_session.downcast(), name).await
    }

    /// Does nothing, because the server's timeouts end the sessions of a frozen process.
    async fn end_session_if_unchanged(&self, _: &mut Session, _: &SessionActivity) -> Result<()> {
        Ok(())
    }

    async fn end_session(&self, monitor_session: &mut Session, name: &str) -> Result<()> {
        activity::end_session(monitor_session.downcast(), name).await
    }

    async fn match_replica(
        &self,
        database: &Database,
        current_instance: &Instance,
        recorded_instance: &Instance,
    ) -> Result<InstanceMatch> {
        if recorded_instance.position.is_empty() {
            // Without GTIDs, replication lag cannot be measured. A server with the same `server_uuid` or the same
            // address is treated as the target of a failover.
            let is_failover = current_instance.is_in_cluster_of(recorded_instance) == Some(true)
                || current_instance.address == recorded_instance.address;
            return Ok(if is_failover { InstanceMatch::SameCluster } else { InstanceMatch::Other });
        }
        let sql = "SELECT CAST(gtid_subset($1, @@global.gtid_executed) AS SIGNED),
                          CAST(@@global.read_only AND NOT gtid_subset($1, gtid_subtract($1, @@global.gtid_executed)) AS SIGNED)";
        database.compare_replication_position(sql, recorded_instance).await
    }
}
