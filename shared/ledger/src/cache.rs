//! The response cache, and the claims that deduplicate identical requests across consumers (single-flight).

use std::collections::HashMap;
use std::time::Duration;

use chunkline_core::error::Result;
use chunkline_database::{Access, Argument, Connection, Lock, Transaction, arguments, record};
use itertools::Itertools;

use crate::responses::{bind_keys, decode_key, encode_key};
use crate::{Ledger, corrupt_ledger_error};

/// The age at which `prune` may delete a stale claim, such as that of a crashed consumer.
const CLAIM_TTL: Duration = Duration::from_hours(24);

/// Small enough that a DELETE does not block commits for long, even on SQLite.
const ROWS_PER_DELETE: i64 = 5000;

#[derive(Debug, Clone, Copy)]
pub struct CacheQuery {
    pub key: u128,
    /// The `Lease::holder` id of the caller's lease.
    pub holder: i64,
    /// The maximum age of a response. An older one is a cache miss.
    pub ttl: Duration,
}

#[derive(Debug, Clone, PartialEq)]
pub enum CacheEntry {
    Response(Vec<u8>),
    /// The caller now holds the claim. It must send the request, and then store the response or release the claim.
    Claimed,
    /// Another lease holder has claimed the key and is sending the request.
    InFlight,
}

/// One change in a call of [`Ledger::write_cache`].
#[derive(Debug, Clone)]
pub enum CacheWrite {
    Store { key: u128, ttl: Duration, response: Vec<u8> },
    Release { key: u128, holder: i64 },
}

impl Ledger {
    /// Returns an entry for each of `queries`, and claims the keys that have neither a response nor a valid claim.
    pub async fn look_up_or_claim(&self, queries: &[CacheQuery]) -> Result<Vec<CacheEntry>> {
        // The first lookup takes no lock; only claiming the missing keys needs one.
        let mut entries =
            find_entries(&mut self.database.acquire_connection(Access::Read).await?, queries)
                .await?;
        let miss_indexes = entries.iter().positions(Option::is_none).collect_vec();
        if !miss_indexes.is_empty() {
            let queries = miss_indexes.iter().map(|index| queries[*index]).collect_vec();
            for (index, entry) in
                miss_indexes.into_iter().zip(self.claim_available_keys(&queries).await?)
            {
                entries[index] = Some(entry);
            }
        }
        Ok(entries.into_iter().flatten().collect())
    }

    async fn claim_available_keys(&self, queries: &[CacheQuery]) -> Result<Vec<CacheEntry>> {
        let mut transaction = self.database.begin(Lock::Exclusive("cache")).await?;
        let (now, existing_entries) = (
            get_database_time(&mut transaction).await?,
            find_entries(&mut transaction, queries).await?,
        );
        let mut claims = HashMap::new();
        let mut claim_key =
            |query: &CacheQuery| match *claims.entry(query.key).or_insert(query.holder)
                == query.holder
            {
                true => CacheEntry::Claimed,
                false => CacheEntry::InFlight,
            };
        let entries = existing_entries
            .into_iter()
            .zip(queries)
            .map(|(entry, query)| entry.unwrap_or_else(|| claim_key(query)))
            .collect();
        let expires_at = now + to_micros(CLAIM_TTL);
        let build_row = |(key, holder): (u128, i64)| {
            arguments![encode_key(key), holder, now, expires_at, None::<Vec<u8>>]
        };
        upsert_entries(&mut transaction, claims.into_iter().sorted().map(build_row).collect())
            .await?;
        transaction.commit().await.map(|()| entries)
    }

    pub async fn write_cache(&self, writes: &[CacheWrite]) -> Result<()> {
        let mut transaction = self.database.begin(Lock::Shared("cache")).await?;
        let (now, mut rows) = (get_database_time(&mut transaction).await?, HashMap::new());
        for write in writes {
            match write {
                CacheWrite::Store { key, ttl, response } => {
                    let expires_at = now.saturating_add(to_micros(*ttl));
                    rows.insert(
                        key,
                        arguments![
                            encode_key(*key),
                            None::<i64>,
                            now,
                            expires_at,
                            response.clone()
                        ],
                    );
                }
                CacheWrite::Release { key, holder } => {
                    let sql = "DELETE FROM chunkline_cache WHERE request = $1 AND holder = $2";
                    transaction.execute(sql, &arguments![encode_key(*key), *holder]).await?;
                }
            }
        }
        upsert_entries(&mut transaction, rows.into_values().collect()).await?;
        transaction.commit().await
    }

    /// Deletes the expired responses and claims, and returns their count.
    pub async fn delete_expired_responses(&self) -> Result<u64> {
        let select_batch_end = format!(
            "SELECT expires_at FROM chunkline_cache WHERE expires_at <= {{now}} ORDER BY expires_at LIMIT 1 OFFSET {ROWS_PER_DELETE}"
        );
        let delete = "DELETE FROM chunkline_cache WHERE expires_at <= $1 AND expires_at <= {now}";
        let mut deleted_count = 0;
        loop {
            let end = self.database.fetch::<(i64,)>(&select_batch_end, &[]).await?.pop();
            deleted_count += self
                .database
                .execute(delete, &arguments![end.map_or(i64::MAX, |(end,)| end)])
                .await?;
            if end.is_none() {
                return Ok(deleted_count);
            }
        }
    }
}

async fn upsert_entries(transaction: &mut Transaction, rows: Vec<[Argument; 5]>) -> Result<()> {
    let upsert = transaction
        .dialect()
        .format_upsert_clause(&["request"], &["holder", "stored_at", "expires_at", "response"]);
    transaction.insert(&format!("INSERT INTO chunkline_cache VALUES {{rows}} {upsert}"), rows).await
}

/// Returns `None` for each query whose key is free to be claimed.
async fn find_entries(
    connection: &mut Connection,
    queries: &[CacheQuery],
) -> Result<Vec<Option<CacheEntry>>> {
    record! {
        struct CacheRow { request: Vec<u8>, response: Option<Vec<u8>>, age: i64, live_holder: Option<i64> }
    }
    let mut rows = HashMap::new();
    for (placeholders, arguments) in bind_keys(&queries.iter().map(|query| query.key).collect_vec())
    {
        let sql = format!(
            "SELECT request, CASE WHEN expires_at > {{now}} THEN response END AS response, {{now}} - stored_at AS age,
                    CASE WHEN holder IS NOT NULL THEN (
                        SELECT max(holder) FROM chunkline_leases lease
                        WHERE lease.holder = cached.holder AND lease.expires_at >= {{now}}) END AS live_holder
             FROM chunkline_cache cached WHERE request IN ({placeholders})"
        );
        for row in connection.fetch::<CacheRow>(&sql, &arguments).await? {
            rows.insert(decode_key(&row.request)?, row);
        }
    }
    let get_entry = |query: &CacheQuery| match rows.get(&query.key)? {
        CacheRow { response: Some(response), age, .. } if *age < to_micros(query.ttl) => {
            Some(CacheEntry::Response(response.clone()))
        }
        CacheRow { live_holder: Some(holder), .. } if *holder != query.holder => {
            Some(CacheEntry::InFlight)
        }
        _ => None,
    };
    Ok(queries.iter().map(get_entry).collect())
}

async fn get_database_time(connection: &mut Connection) -> Result<i64> {
    let row = connection.fetch("SELECT {now}", &[]).await?.pop();
    row.map(|(now,)| now)
        .ok_or_else(|| corrupt_ledger_error("the query for the current time returned no row"))
}

fn to_micros(duration: Duration) -> i64 {
    duration.as_micros().try_into().unwrap_or(i64::MAX)
}
