//! A consumer's local index of the order records (last-write-wins ordering metadata) that it reads repeatedly.
//!
//! If sink keys do not follow source order, every commit of a retried or older run overlaps every later record. Reading
//! them all each time would take quadratic time. Records are immutable, so each is indexed once instead. The index is a
//! temporary SQLite database, which spills to a file once it exceeds its cache size.

use std::collections::HashMap;
use std::sync::Arc;

use chunkline_core::error::{Error, Result};
use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension, params};

use crate::{
    OrderEntry, OrderRecordId, PREEXISTING_VALUE_POSITION, Position, compare_versions,
    decode_msgpack, encode_msgpack,
};

/// Indexing a record costs about as much as this many reads. Out-of-order commits within one run usually read a record
/// fewer times, so they do not trigger indexing.
const READS_BEFORE_INDEXING: u32 = 16;

/// A negative `cache_size` is in KiB.
const SCHEMA: &str = "
    PRAGMA cache_size = -16384;
    CREATE TABLE entries (hash BLOB PRIMARY KEY, run_started_at, major, minor, version) WITHOUT ROWID";

#[derive(Default)]
pub struct OrderIndex {
    records: Mutex<HashMap<OrderRecordId, RecordState>>,
    /// The temporary database, opened on first use. It stores the highest-ranked entry for each hash.
    connection: Arc<Mutex<Option<Connection>>>,
}

#[derive(Default)]
struct RecordState {
    read_count: u32,
    is_indexed: bool,
}

impl OrderIndex {
    /// Whether [`Self::find_entries`] covers the entries of `record`.
    pub fn contains_record(&self, record: OrderRecordId) -> bool {
        self.records.lock().get(&record).is_some_and(|state| state.is_indexed)
    }

    /// Counts a read of `record`, and indexes its `entries` once it has been read often enough.
    pub async fn register_read(
        &self,
        record: OrderRecordId,
        entries: Vec<OrderEntry>,
    ) -> Result<()> {
        {
            let mut records = self.records.lock();
            let state = records.entry(record).or_default();
            state.read_count += 1;
            if state.read_count < READS_BEFORE_INDEXING {
                return Ok(());
            }
        }
        self.run_transaction(move |connection| {
            insert_entries(connection, record.run_started_at, entries)
        })
        .await?;
        self.records.lock().entry(record).or_default().is_indexed = true;
        Ok(())
    }

    /// Returns the highest-ranked entry for each of `hashes` that has one, with its `run_started_at`.
    pub async fn find_entries(&self, mut hashes: Vec<u128>) -> Result<Vec<(i64, OrderEntry)>> {
        self.run_transaction(move |connection| {
            hashes.sort_unstable();
            hashes.into_iter().filter_map(|hash| find_entry(connection, hash).transpose()).collect()
        })
        .await
    }

    async fn run_transaction<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let connection = self.connection.clone();
        let execute_transaction = move || -> Result<T> {
            let mut connection = connection.lock();
            let connection = match &mut *connection {
                Some(connection) => connection,
                empty_slot => {
                    let new_connection = Connection::open("").map_err(Error::fatal)?;
                    new_connection.execute_batch(SCHEMA).map_err(Error::fatal)?;
                    empty_slot.insert(new_connection)
                }
            };
            let transaction = connection.transaction().map_err(Error::fatal)?;
            let result = operation(&transaction)?;
            transaction.commit().map_err(Error::fatal)?;
            Ok(result)
        };
        let result =
            tokio::task::spawn_blocking(execute_transaction).await.map_err(Error::fatal)?;
        result.map_err(|error| error.at("the temporary index of order records"))
    }
}

fn insert_entries(
    connection: &Connection,
    run_started_at: i64,
    mut entries: Vec<OrderEntry>,
) -> Result<()> {
    let get_rank = |run_started_at: i64, entry: &OrderEntry| {
        (entry.position != PREEXISTING_VALUE_POSITION, run_started_at, entry.position)
    };
    let mut insert = connection
        .prepare_cached("REPLACE INTO entries VALUES (?, ?, ?, ?, ?)")
        .map_err(Error::fatal)?;
    entries.sort_unstable_by_key(|entry| entry.hash);
    for entry in entries {
        let is_superseded =
            find_entry(connection, entry.hash)?.is_some_and(|(other_run_started_at, other)| {
                compare_versions(&other.version, &entry.version)
                    .then(
                        get_rank(other_run_started_at, &other)
                            .cmp(&get_rank(run_started_at, &entry)),
                    )
                    .is_ge()
            });
        if !is_superseded {
            let OrderEntry { hash, position: Position { major, minor }, version } = entry;
            insert
                .execute(params![
                    hash.to_be_bytes(),
                    run_started_at,
                    major,
                    minor,
                    encode_msgpack(&version)
                ])
                .map_err(Error::fatal)?;
        }
    }
    Ok(())
}

fn find_entry(connection: &Connection, hash: u128) -> Result<Option<(i64, OrderEntry)>> {
    let sql = "SELECT run_started_at, major, minor, version FROM entries WHERE hash = ?";
    let record: Option<(i64, i64, i64, Vec<u8>)> = connection
        .prepare_cached(sql)
        .map_err(Error::fatal)?
        .query_row([hash.to_be_bytes()], |row| row.try_into())
        .optional()
        .map_err(Error::fatal)?;
    let Some((run_started_at, major, minor, version)) = record else { return Ok(None) };
    let entry = OrderEntry {
        hash,
        position: Position { major, minor },
        version: decode_msgpack(&version)?,
    };
    Ok(Some((run_started_at, entry)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use chunkline_core::item::Value;

    #[tokio::test]
    async fn repeatedly_read_records_are_indexed_by_their_highest_entries() {
        let build_entry = |hash, major, version: i64| OrderEntry {
            hash,
            position: Position { major, minor: 0 },
            version: Value::from(version),
        };
        let stored = OrderEntry { position: PREEXISTING_VALUE_POSITION, ..build_entry(4, 0, 0) };
        let records = [
            (10, vec![build_entry(1, 9, 0), build_entry(2, 1, 7), build_entry(4, 1, 0)]),
            (20, vec![build_entry(1, 1, 0), build_entry(2, 9, 6), build_entry(3, 5, 0), stored]),
            (20, vec![build_entry(3, 4, 0)]),
        ];
        let index = OrderIndex::default();
        for ((run_started_at, entries), id) in records.into_iter().zip(0..) {
            let record = OrderRecordId { run_started_at, last_position: 0, id };
            for _ in 0..READS_BEFORE_INDEXING {
                assert!(!index.contains_record(record));
                index.register_read(record, entries.clone()).await.unwrap();
            }
            assert!(index.contains_record(record));
        }
        assert_eq!(
            index.find_entries(vec![1, 2, 3, 4, 5]).await.unwrap(),
            [
                (20, build_entry(1, 1, 0)),
                (10, build_entry(2, 1, 7)),
                (20, build_entry(3, 5, 0)),
                (10, build_entry(4, 1, 0))
            ]
        );
    }
}
