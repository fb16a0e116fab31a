//! Order records, which implement last-write-wins for sink keys.
//!
//! A commit stores one record of the keys that it wrote. A commit that comes later in time, but earlier in source order
//! or from an older run, reads that record and skips those keys.

use std::cmp::Ordering;
use std::ops::RangeInclusive;

use chunkline_core::error::{Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_core::item::Value;
use chunkline_database::{Record, ResultRow, arguments};
use serde::{Deserialize, Serialize};

use crate::remote::REMOTE_ORDER_TABLE;
use crate::{
    Commit, Ledger, Position, compute_hash, corrupt_ledger_error, decode_msgpack, encode_msgpack,
};

/// The tables whose rows, selected by `run` and `step`, must be deleted when that step is reset.
pub const ORDER_TABLES: &[&str] = &["chunkline_order_records", "chunkline_positions"];

/// Selects the start time (or the inherited `order_rank`) of the oldest run of the job `$1` that can still write: one
/// that is unfinished, has failed items or an open fence, or was cancelled with a time window that another run will
/// complete.
const SELECT_OLDEST_WRITER_START: &str = "
    SELECT min(coalesce((SELECT min(order_rank) FROM chunkline_steps WHERE run = candidate.run), started_at))
    FROM chunkline_runs candidate
    WHERE job = $1 AND pruned = 0 AND CASE
        WHEN (SELECT 1 FROM chunkline_remote_sinks WHERE run = candidate.run AND is_closed = 0 LIMIT 1) IS NOT NULL THEN true
        WHEN status = 'cancelled' THEN (
            SELECT min(order_rank) FROM chunkline_steps WHERE run = candidate.run AND completed_at IS NULL) IS NOT NULL
        WHEN status <> 'completed' THEN true
        WHEN (SELECT 1 FROM chunkline_failures WHERE run = candidate.run LIMIT 1) IS NULL THEN false
        ELSE (SELECT sum(items_failed - items_retried) FROM chunkline_completions WHERE run = candidate.run) > 0 END";

/// The scope of last-write-wins ordering: one step's writes to one sink table and key, across all runs of the job.
#[derive(Debug, Clone)]
pub struct OrderScope {
    id: String,
    job: String,
    /// The table that stores the order records. It is in the sink's database, since a record must commit with its rows.
    table: &'static str,
    /// In microseconds, like `oldest_writer_started_at`. It orders the runs of a job.
    pub run_started_at: i64,
    pub oldest_writer_started_at: i64,
}

/// Records that an item wrote a key, or one `keep_existing` field of a key.
#[derive(Debug, Clone, PartialEq)]
pub struct OrderEntry {
    pub hash: u128,
    pub position: Position,
    /// For a `keep_existing` field, the item's value of `newer`. Otherwise null.
    pub version: Value,
}

/// The position of a value that the table held before any recorded commit. It is less than every other position.
pub const PREEXISTING_VALUE_POSITION: Position = Position { major: i64::MIN, minor: i64::MIN };

/// Compares two values of the `newer` field. Null is less than any other version.
pub fn compare_versions(first: &Value, second: &Value) -> Ordering {
    first.order(second).unwrap_or_else(|| second.is_null().cmp(&first.is_null()))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct OrderRecordId {
    pub run_started_at: i64,
    pub(crate) last_position: i64,
    pub(crate) id: i64,
}

impl Record for OrderRecordId {
    fn decode(row: &ResultRow<'_>) -> Result<Self> {
        Ok(Self {
            run_started_at: row.get("run_started_at")?,
            last_position: row.get("last_position")?,
            id: row.get("id")?,
        })
    }
}

/// Entries in columnar layout, at about 19 bytes per entry.
#[derive(Serialize, Deserialize)]
struct EncodedEntries {
    #[serde(with = "serde_bytes")]
    hashes: Vec<u8>,
    /// Delta-encoded, like `minors`.
    majors: Vec<i64>,
    minors: Vec<i64>,
    /// Empty if every entry's version is null.
    versions: Vec<Value>,
}

impl Ledger {
    /// Returns the cutoff time for `job`: order records with an earlier `run_started_at` are obsolete.
    pub(crate) async fn get_order_cutoff(&self, job: &str) -> Result<Option<i64>> {
        let sql = format!(
            "SELECT ({SELECT_OLDEST_WRITER_START}), (SELECT max(started_at) + 1 FROM chunkline_runs WHERE job = $1)"
        );
        let rows =
            self.database.fetch::<(Option<i64>, Option<i64>)>(&sql, &arguments![job]).await?;
        Ok(rows.into_iter().flat_map(<[_; 2]>::from).flatten().min())
    }

    /// Deletes the records of `job` that no run can need any more. It is called after a run ends or is pruned.
    pub async fn delete_obsolete_order_records(&self, job: &str) -> Result<()> {
        let Some(started_before) = self.get_order_cutoff(job).await? else { return Ok(()) };
        for sql in [
            "DELETE FROM chunkline_order_records WHERE job = $1 AND run_started_at < $2",
            "DELETE FROM chunkline_positions WHERE run IN (SELECT run FROM chunkline_runs WHERE job = $1 AND started_at < $2)",
        ] {
            self.database.execute(sql, &arguments![job, started_before]).await?;
        }
        Ok(())
    }

    /// Returns the `run_started_at` of the [`OrderScope`] of `execution`.
    pub(crate) async fn get_run_rank(&self, execution: &StepExecutionId) -> Result<i64> {
        let sql =
            format!("SELECT {} FROM chunkline_runs WHERE run = $1", format_run_rank("$1", "$2"));
        let row =
            self.database.fetch(&sql, &arguments![&execution.run, execution.step]).await?.pop();
        row.map(|(rank,)| rank).ok_or_else(|| missing_run_error(execution))
    }
}

/// Formats the expression, over a row of `chunkline_runs`, that ranks the writes of `step` among the job's runs.
pub(crate) fn format_run_rank(run: &str, step: &str) -> String {
    format!(
        "coalesce((SELECT order_rank FROM chunkline_steps WHERE run = {run} AND step = {step}), started_at)"
    )
}

pub(crate) fn missing_run_error(execution: &StepExecutionId) -> Error {
    corrupt_ledger_error(format!("run `{}` is missing", execution.run))
}

impl Commit<'_> {
    /// Returns the order scope of this commit. `target` identifies the step, and the sink's table and key, in every run
    /// of `job`.
    pub async fn read_order_scope(&mut self, job: &str, target: &[String]) -> Result<OrderScope> {
        let sql = format!(
            "SELECT {}, coalesce(({SELECT_OLDEST_WRITER_START}), started_at) FROM chunkline_runs WHERE run = $2",
            format_run_rank("$2", "$3")
        );
        let arguments = arguments![job, &self.execution.run, self.execution.step];
        let row = self.fetch_from_ledger(&sql, &arguments).await?.pop();
        let (run_started_at, oldest_writer_started_at) =
            row.ok_or_else(|| missing_run_error(self.execution))?;
        let (job, table) = match &self.remote {
            None => (job.to_owned(), "chunkline_order_records"),
            Some(remote) => (remote.ledger.qualify_name(job), REMOTE_ORDER_TABLE),
        };
        Ok(OrderScope {
            id: compute_hash(&(&job, target)),
            job,
            table,
            run_started_at,
            oldest_writer_started_at,
        })
    }

    /// Whether a run that started after this one has stored a record.
    pub async fn has_newer_order_records(&mut self, scope: &OrderScope) -> Result<bool> {
        let sql = format!(
            "SELECT id FROM {} WHERE scope = $1 AND run_started_at > $2 LIMIT 1",
            scope.table
        );
        let arguments = arguments![&scope.id, scope.run_started_at];
        Ok(!self.transaction.fetch::<(i64,)>(&sql, &arguments).await?.is_empty())
    }

    /// Lists the records that overlap `key_range`: all records of runs that started after `run_started_at`, and the
    /// records of that run whose `last_position` is at least `min_position`.
    pub async fn list_order_records(
        &mut self,
        scope: &OrderScope,
        (run_started_at, min_position): (i64, i64),
        key_range: &RangeInclusive<i64>,
    ) -> Result<Vec<OrderRecordId>> {
        let select = format!(
            "SELECT run_started_at, last_position, id FROM {} WHERE scope = $1 AND max_key >= $4 AND min_key <= $5",
            scope.table
        );
        let sql = format!(
            "{select} AND run_started_at = $2 AND last_position >= $3 UNION ALL {select} AND run_started_at > $2"
        );
        let arguments = arguments![
            &scope.id,
            run_started_at,
            min_position,
            *key_range.start(),
            *key_range.end()
        ];
        self.transaction.fetch(&sql, &arguments).await
    }

    pub async fn read_order_entries(
        &mut self,
        scope: &OrderScope,
        record: OrderRecordId,
    ) -> Result<Vec<OrderEntry>> {
        let sql = format!(
            "SELECT entries FROM {} WHERE scope = $1 AND run_started_at = $2 AND last_position = $3 AND id = $4",
            scope.table
        );
        let arguments =
            arguments![&scope.id, record.run_started_at, record.last_position, record.id];
        let row = self.transaction.fetch::<(Vec<u8>,)>(&sql, &arguments).await?.pop();
        row.map_or(Ok(Vec::new()), |(bytes,)| decode_entries(&bytes))
    }

    pub async fn store_order_record(
        &mut self,
        scope: &OrderScope,
        key_range: &RangeInclusive<i64>,
        entries: &[OrderEntry],
    ) -> Result<()> {
        let Some(last_position) = entries.iter().map(|entry| entry.position.major).max() else {
            return Ok(());
        };
        let row = arguments![
            &self.execution.run,
            self.execution.step,
            &scope.id,
            scope.run_started_at,
            last_position,
            rand::random::<i64>(),
            &scope.job,
            *key_range.start(),
            *key_range.end(),
            encode_entries(entries)
        ];
        self.transaction
            .insert(&format!("INSERT INTO {} VALUES {{rows}}", scope.table), vec![row])
            .await
    }
}

fn encode_entries(entries: &[OrderEntry]) -> Vec<u8> {
    let encode_deltas = |get_component: fn(&Position) -> i64| {
        let parts = entries.iter().map(|entry| get_component(&entry.position));
        parts
            .scan(0, |previous, part| Some(part.wrapping_sub(std::mem::replace(previous, part))))
            .collect()
    };
    let has_versions = entries.iter().any(|entry| !entry.version.is_null());
    encode_msgpack(&EncodedEntries {
        hashes: entries.iter().flat_map(|entry| entry.hash.to_le_bytes()).collect(),
        majors: encode_deltas(|position| position.major),
        minors: encode_deltas(|position| position.minor),
        versions: entries
            .iter()
            .filter(|_| has_versions)
            .map(|entry| entry.version.clone())
            .collect(),
    })
}

fn decode_entries(bytes: &[u8]) -> Result<Vec<OrderEntry>> {
    let EncodedEntries { hashes, majors, minors, versions } = decode_msgpack(bytes)?;
    let (mut position, mut versions) = (Position::default(), versions.into_iter());
    let decode_entry = |(hash, major, minor): (&[u8; 16], i64, i64)| {
        position = Position {
            major: position.major.wrapping_add(major),
            minor: position.minor.wrapping_add(minor),
        };
        OrderEntry {
            hash: u128::from_le_bytes(*hash),
            position,
            version: versions.next().unwrap_or_default(),
        }
    };
    Ok(itertools::izip!(hashes.as_chunks().0, majors, minors).map(decode_entry).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_round_trip_with_extreme_positions() {
        let entries =
            [(i64::MIN, 0, Value::Null), (i64::MAX, i64::MAX, 7.into()), (-1, 3, "v2".into())].map(
                |(major, minor, version)| OrderEntry {
                    hash: u128::MAX - minor as u128,
                    position: Position { major, minor },
                    version,
                },
            );
        assert_eq!(decode_entries(&encode_entries(&entries)).unwrap(), entries);
    }
}
