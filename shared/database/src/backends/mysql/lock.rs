//! Named locks, shared or exclusive, held to the end of a transaction.
//!
//! `GET_LOCK` is exclusive only, so a reader-writer lock is built from one writer lock and `SHARED_LOCK_SLOTS` slot
//! locks. A reader acquires and releases the writer lock, then acquires one slot. A writer keeps the writer lock and
//! acquires every slot. Unlike row locks, named locks need no table, and are not released by the implicit commit of a
//! DDL statement.

use chunkline_core::error::{Error, Result};
use itertools::Itertools;
use sqlx::mysql::MySqlConnectOptions;
use xxhash_rust::xxh3::xxh3_64;

use super::driver::{FROZEN_CLIENT_TIMEOUT_SECONDS, format_session_reset};
use crate::{Connection, Lock};

/// The maximum number of transactions that share a lock: two for each of 32 consumers. Others wait for a free slot.
const SHARED_LOCK_SLOTS: u32 = 64;

/// The `GET_LOCK` timeout in seconds. MariaDB has no infinite timeout. The watchdog reports the wait.
const LOCK_TIMEOUT_SECONDS: u32 = 24 * 3600;

pub async fn begin_transaction(
    connection: &mut Connection,
    options: &MySqlConnectOptions,
    lock: Lock<'_>,
) -> Result<()> {
    let (Lock::Shared(name) | Lock::Exclusive(name)) = lock;
    // Lock names are server-wide, and some servers have case-insensitive database names.
    let database = options.get_database().unwrap_or_default().to_lowercase();
    let lock_id = xxh3_64(format!("{database} {name}").as_bytes());
    let writer_lock = format!("'chunkline {lock_id:x}'");
    let format_get_lock = |slot_index, timeout_seconds| {
        format!("GET_LOCK('chunkline {lock_id:x} {slot_index}', {timeout_seconds})")
    };
    let slot_cases = match lock {
        Lock::Shared(_) => format!(
            "WHEN RELEASE_LOCK({writer_lock}) = 0 THEN 0 {} ELSE {}",
            (0..SHARED_LOCK_SLOTS)
                .map(|slot_index| format!("WHEN {} THEN 1", format_get_lock(slot_index, 0)))
                .join(" "),
            format_get_lock(rand::random_range(0..SHARED_LOCK_SLOTS), LOCK_TIMEOUT_SECONDS)
        ),
        Lock::Exclusive(_) => format!(
            "{} ELSE 1",
            (0..SHARED_LOCK_SLOTS)
                .map(|slot_index| format!(
                    "WHEN {} IS NOT TRUE THEN 0",
                    format_get_lock(slot_index, LOCK_TIMEOUT_SECONDS)
                ))
                .join(" ")
        ),
    };
    let sql = format!(
        "SET wait_timeout = {FROZEN_CLIENT_TIMEOUT_SECONDS}; START TRANSACTION;
         SELECT CASE WHEN GET_LOCK({writer_lock}, {LOCK_TIMEOUT_SECONDS}) IS NOT TRUE THEN 0 {slot_cases} END"
    );
    match connection.fetch::<(Option<i64>,)>(&sql, &[]).await?[..] {
        [(Some(1),)] => Ok(()),
        _ => Err(Error::transient(format!("another process holds the lock `{name}`"))),
    }
}

/// Returns the script that runs `statement`, which is COMMIT or ROLLBACK, and releases the transaction's named locks.
pub fn format_transaction_end(statement: &str, session_name: &str) -> String {
    format!("{statement}; {}", format_session_reset(session_name))
}
