//! The identity of a database and of its server, which another process uses to verify that it reads the same data.

use chunkline_core::error::Result;
use serde::{Deserialize, Serialize};

use crate::table_probes::ignore_permanent_error;
use crate::{Database, Table};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Instance {
    /// Identifies the database. The value is the same on every server of its cluster.
    pub database: String,
    /// Identifies the server. The value differs between a server and its replicas or physical copies.
    pub server: String,
    /// PostgreSQL's system identifier, or MySQL's `server_uuid`. `None` if the server does not report it.
    pub cluster: Option<String>,
    /// The host and port that the server was reached at.
    pub address: String,
    /// The server's replication position: PostgreSQL's next transaction id and WAL position, or MySQL's GTID set.
    pub position: String,
}

/// How a database relates to a recorded [`Instance`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InstanceMatch {
    Same,
    /// A restarted server, a replica or the target of a failover, which is not known to lack any commit.
    SameCluster,
    /// A replica that has not replayed all the commits yet.
    LaggingReplica,
    Other,
}

impl Instance {
    /// Whether both instances are in the same cluster. Returns `None` if either has no cluster identifier.
    pub(crate) fn is_in_cluster_of(&self, other: &Self) -> Option<bool> {
        self.cluster.as_ref().zip(other.cluster.as_ref()).map(|(cluster, other)| cluster == other)
    }
}

impl Database {
    /// Returns the identity of the database that holds `table`, or else of the session's default database.
    pub async fn get_instance(&self, table: Option<&Table>) -> Result<Instance> {
        self.url().backend().get_instance(self, table).await
    }

    /// Compares this database with the `recorded` result of [`Self::get_instance`].
    pub async fn match_instance(
        &self,
        table: Option<&Table>,
        recorded: &Instance,
    ) -> Result<InstanceMatch> {
        let current = self.get_instance(table).await?;
        if current.database != recorded.database {
            return Ok(InstanceMatch::Other);
        }
        if current.server == recorded.server && current.is_in_cluster_of(recorded) != Some(false) {
            return Ok(InstanceMatch::Same);
        }
        match self.url().server() {
            Some(server) => server.match_replica(self, &current, recorded).await,
            None => Ok(InstanceMatch::Other),
        }
    }

    /// Runs `sql` with `recorded.position` as its argument. `sql` must return two flags, each 0 or 1: whether the
    /// server has every recorded commit, and whether it will receive the missing ones.
    pub(crate) async fn compare_replication_position(
        &self,
        sql: &str,
        recorded: &Instance,
    ) -> Result<InstanceMatch> {
        Ok(match self.fetch::<(i64, i64)>(sql, &[(&recorded.position).into()]).await?[..] {
            [(1, _)] => InstanceMatch::SameCluster,
            [(_, 1)] => InstanceMatch::LaggingReplica,
            _ => InstanceMatch::Other,
        })
    }

    /// Returns the one text value of `sql`, or `None` after a permanent error.
    pub(crate) async fn fetch_if_supported(&self, sql: &str) -> Result<Option<String>> {
        let records = ignore_permanent_error(self.fetch::<(String,)>(sql, &[]).await)?;
        Ok(records.unwrap_or_default().pop().map(|(value,)| value))
    }
}
