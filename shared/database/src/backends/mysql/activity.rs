//! Querying the server for a session's activity, and terminating a session.

use chunkline_core::error::Result;
use sqlx::{AssertSqlSafe, Executor, MySql, MySqlConnection};

use super::error::convert_error;
use crate::watchdog::SessionActivity;

/// Finds the session that holds the named lock `name`. Sessions that block it are not returned, since only an
/// administrator can see them. The server's own timeouts terminate the sessions of a frozen process.
pub async fn find_session(
    monitor_session: &mut MySqlConnection,
    name: &str,
) -> Result<Vec<SessionActivity>> {
    // The server reports no progress, only the number of seconds in the current state.
    let sql = "SELECT CAST(id AS SIGNED), time >= 2 AND (command = 'Sleep' OR coalesce(state, '') IN (
                   'Sending to client', 'Receiving from client', 'Writing to net', 'Reading from net'))
               FROM information_schema.processlist WHERE id = IS_USED_LOCK(?)";
    let rows = sqlx::query_as::<MySql, (i64, bool)>(sql)
        .bind(name)
        .fetch_all(monitor_session)
        .await
        .map_err(convert_error)?;
    let to_activity = |(id, awaits_client)| SessionActivity {
        id,
        name: name.to_owned(),
        awaits_client,
        progress: String::new(),
    };
    Ok(rows.into_iter().map(to_activity).collect())
}

pub async fn end_session(monitor_session: &mut MySqlConnection, name: &str) -> Result<()> {
    for SessionActivity { id, .. } in find_session(monitor_session, name).await? {
        // The error is ignored, because the session may already have ended.
        let _ = monitor_session.execute(AssertSqlSafe(format!("KILL {id}"))).await;
    }
    Ok(())
}
