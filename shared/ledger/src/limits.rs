//! The rate limiter state that consumers share, in one row per API.

use chrono::{DateTime, Utc};
use chunkline_core::error::Result;
use chunkline_database::{Lock, arguments};

use crate::{
    Ledger, UsageByStep, corrupt_ledger_error, decode_msgpack, decode_timestamp, encode_msgpack,
};

impl Ledger {
    /// Returns each API's name and limiter state, with the database's current time.
    pub async fn list_limiter_states(&self) -> Result<Vec<(String, Vec<u8>, DateTime<Utc>)>> {
        let sql = "SELECT api, state, {now} FROM chunkline_limits ORDER BY api";
        let decode_row = |(api, state, now)| (api, state, decode_timestamp(now));
        Ok(self.database.fetch(sql, &[]).await?.into_iter().map(decode_row).collect())
    }

    /// Replaces the limiter state of `api` and updates the usage of `run` under an exclusive lock. `update` receives
    /// the stored state, the usage and the database's current time. Unless `is_durable` is set, a crash of the
    /// database may lose the update.
    pub async fn update_limiter_state<T>(
        &self,
        api: &str,
        run: &str,
        is_durable: bool,
        update: impl FnOnce(Option<&[u8]>, &mut UsageByStep, DateTime<Utc>) -> Result<(Vec<u8>, T)>,
    ) -> Result<T> {
        type LimiterRow = (Option<Vec<u8>>, Option<Vec<u8>>, i64);
        let mut transaction = self.database.begin(Lock::Exclusive(&format!("api {api}"))).await?;
        let sql = "SELECT (SELECT state FROM chunkline_limits WHERE api = $1),
                          (SELECT content FROM chunkline_api_usage WHERE run = $2 AND api = $1), {now}";
        let row = transaction.fetch::<LimiterRow>(sql, &arguments![api, run]).await?.pop();
        let (state, stored_usage, now) = row.ok_or_else(|| {
            corrupt_ledger_error("the query for the current time returned no row")
        })?;
        let mut usage =
            stored_usage.as_deref().map(decode_msgpack).transpose()?.unwrap_or_default();
        let (state, outcome) = update(state.as_deref(), &mut usage, decode_timestamp(now))?;
        let upsert = transaction.dialect().format_upsert_clause(&["api"], &["state"]);
        let sql = &format!("INSERT INTO chunkline_limits VALUES ($1, $2) {upsert}");
        transaction.execute(sql, &arguments![api, state]).await?;
        let usage = Some(encode_msgpack(&usage));
        if usage != stored_usage {
            let upsert = transaction.dialect().format_upsert_clause(&["run", "api"], &["content"]);
            let sql = &format!("INSERT INTO chunkline_api_usage VALUES ($1, $2, $3) {upsert}");
            transaction.execute(sql, &arguments![run, api, usage]).await?;
        }
        transaction.commit_with_durability(is_durable).await?;
        Ok(outcome)
    }
}
