//! A server's identity, and how far a replica has replayed.

use chunkline_core::error::Result;

use crate::{Database, Instance, InstanceMatch, Table, arguments};

const REPLICATION_POSITION_COLUMNS: &str = "pg_snapshot_xmax(pg_current_snapshot()) AS next_xid,
    CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END AS lsn";

pub async fn get_instance(database: &Database, table: Option<&Table>) -> Result<Instance> {
    let sql = format!(
        "SELECT concat(oid, '/', $1::text), extract(epoch FROM pg_postmaster_start_time())::text,
                concat(next_xid, ' ', lsn)
         FROM pg_database, (SELECT {REPLICATION_POSITION_COLUMNS}) AS own WHERE datname = current_database()"
    );
    let (name, server, position) = database
        .fetch(&sql, &arguments![table.map(|table| &table.sql)])
        .await?
        .pop()
        .unwrap_or_default();
    let cluster = database
        .fetch_if_supported("SELECT system_identifier::text FROM pg_control_system()")
        .await?;
    Ok(Instance { database: name, server, cluster, address: database.to_string(), position })
}

pub async fn match_replica(
    database: &Database,
    current: &Instance,
    recorded: &Instance,
) -> Result<InstanceMatch> {
    if current.is_in_cluster_of(recorded) == Some(false) {
        return Ok(InstanceMatch::Other);
    }
    let sql = format!(
        "SELECT (next_xid >= split_part($1, ' ', 1)::xid8 AND lsn >= split_part($1, ' ', 2)::pg_lsn)::int::bigint,
                pg_is_in_recovery()::int::bigint
         FROM (SELECT {REPLICATION_POSITION_COLUMNS}) AS own"
    );
    database.compare_replication_position(&sql, recorded).await
}
