//! Consumer heartbeats for each run. The producer uses them to report why a run is blocked.

use std::time::Duration;

use chunkline_core::error::Result;
use chunkline_database::arguments;

use crate::{Ledger, sanitize_message};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConsumerHeartbeat {
    pub consumer: String,
    pub is_serving: bool,
    /// Why the consumer does not serve the run, or what is blocking it.
    pub status_message: Option<String>,
}

impl ConsumerHeartbeat {
    pub const RENEWAL_INTERVAL: Duration = Duration::from_secs(2);
    const HEARTBEAT_TTL: Duration = Duration::from_secs(6);
}

impl Ledger {
    pub async fn record_consumer_heartbeat(
        &self,
        run: &str,
        heartbeat: &ConsumerHeartbeat,
    ) -> Result<()> {
        let upsert = self
            .database
            .dialect()
            .format_upsert_clause(&["run", "consumer"], &["serves", "note", "seen_at"]);
        let sql = &format!(
            "INSERT INTO chunkline_consumers SELECT run, $2, $3, $4, {{now}} FROM chunkline_runs
             WHERE run = $1 AND status = 'running' {upsert}"
        );
        let arguments = arguments![
            run,
            &heartbeat.consumer,
            i64::from(heartbeat.is_serving),
            heartbeat
                .status_message
                .as_deref()
                .map(|text| self.database.to_storable_text(&sanitize_message(text)))
        ];
        self.database.execute(sql, &arguments).await.map(drop)
    }

    pub async fn list_consumers(&self, run: &str) -> Result<Vec<ConsumerHeartbeat>> {
        let sql = "SELECT consumer, serves, note FROM chunkline_consumers
                   WHERE run = $1 AND seen_at > {now} - $2 ORDER BY consumer";
        let records = self
            .database
            .fetch(sql, &arguments![run, ConsumerHeartbeat::HEARTBEAT_TTL.as_micros() as i64])
            .await?;
        let build_heartbeat = |(consumer, serves, status_message): (_, i64, _)| ConsumerHeartbeat {
            consumer,
            is_serving: serves != 0,
            status_message,
        };
        Ok(records.into_iter().map(build_heartbeat).collect())
    }
}
