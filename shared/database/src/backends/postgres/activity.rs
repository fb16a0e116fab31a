//! Querying the server for its sessions' activity, and terminating a session.

use chunkline_core::error::Result;
use sqlx::{AssertSqlSafe, PgConnection};

use super::error::convert_error;
use crate::watchdog::SessionActivity;

/// Lists the server's sessions. The activity of another role's session is hidden, so such a session never counts as
/// frozen.
const SESSIONS_QUERY: &str = "
    SELECT pid, coalesce(application_name, '') AS name, wait_event_type IS NOT DISTINCT FROM 'Client' AS awaits_client,
           concat(state_change, ' ', bytes_processed) AS progress
    FROM pg_stat_activity LEFT JOIN pg_stat_progress_copy USING (pid) WHERE leader_pid IS NULL";

pub async fn list_session_and_blockers(
    monitor: &mut PgConnection,
    name: &str,
) -> Result<Vec<SessionActivity>> {
    let sql = format!(
        "WITH RECURSIVE sessions AS ({SESSIONS_QUERY}), chain (pid) AS (
             SELECT pid FROM sessions WHERE name = $1 UNION SELECT unnest(pg_blocking_pids(pid)) FROM chain)
         SELECT pid::bigint, name, awaits_client, progress FROM sessions JOIN chain USING (pid)"
    );
    let to_activity =
        |(id, name, awaits_client, progress)| SessionActivity { id, name, awaits_client, progress };
    let sessions = sqlx::query_as(AssertSqlSafe(sql))
        .bind(name)
        .fetch_all(monitor)
        .await
        .map_err(convert_error)?;
    Ok(sessions.into_iter().map(to_activity).collect())
}

/// Terminates `session` unless it has made progress. The server's idle timeout does not detect a client that froze in
/// the middle of a statement, such as COPY.
pub async fn end_session_if_unchanged(
    monitor: &mut PgConnection,
    session: &SessionActivity,
) -> Result<()> {
    let sql = format!(
        "SELECT pg_terminate_backend(pid) FROM ({SESSIONS_QUERY}) AS sessions
         WHERE pid = $1 AND name = $2 AND awaits_client AND progress = $3"
    );
    let terminate_query = sqlx::query(AssertSqlSafe(sql))
        .bind(session.id)
        .bind(&session.name)
        .bind(&session.progress);
    terminate_query.execute(monitor).await.map(drop).map_err(convert_error)
}

pub async fn end_session(monitor: &mut PgConnection, name: &str) -> Result<()> {
    let sql = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = $1";
    sqlx::query(sql).bind(name).execute(monitor).await.map(drop).map_err(convert_error)
}
