//! Stores the hashes of the item keys in each time window, in pages. A later run uses them to detect late-arriving
//! items and items that were already read. For a version window, each hash covers both the key and its version.

use std::collections::HashSet;

use chunkline_core::error::Result;
use chunkline_core::execution::{StepExecutionId, StepId};
use chunkline_core::item::{Key, Value};
use chunkline_core::window::{KeyChecksum, TimeWindow};
use chunkline_database::{Transaction, arguments, record};
use chunkline_job::Job;
use serde::{Deserialize, Serialize};

use crate::cursors::compute_series_id;
use crate::{Ledger, decode_msgpack, encode_msgpack};

/// Limits memory use: if every page is full, one query returns 13 MB.
const PAGES_PER_QUERY: usize = 32;

/// A fixed-size sort key: a length byte and a prefix of a value's text. Its byte order usually matches the value order.
type KeyRank = [u8; 32];

/// A summary of one step's key pages. A run skips reading the pages if the source's keys still match `checksum`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct WindowSummary {
    /// The step's window, extended by the windows that were merged into it.
    pub window: TimeWindow,
    pub key_name: String,
    /// The number of hashes in all pages, including those of deleted items.
    pub hash_count: usize,
    /// The checksum of the window's keys in the source. It is computed before the keys are listed, so it never includes
    /// an item that arrived after the listing.
    pub checksum: KeyChecksum,
}

/// Hashes of consecutive keys of a time window.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KeyPage {
    /// The last key, or `None` if the page covers all remaining keys.
    #[serde(rename = "through")]
    pub last_key: Option<Key>,
    /// The concatenated key hashes, eight bytes each.
    #[serde(with = "serde_bytes")]
    hashes: Vec<u8>,
    /// The least and the greatest rank of the keys, or `None` if there are none.
    rank_bounds: Option<(KeyRank, KeyRank)>,
}

impl KeyPage {
    pub fn new(last_key: Option<Key>, keys: &[Key]) -> Self {
        let mut page = Self { last_key, hashes: Vec::new(), rank_bounds: None };
        keys.iter().for_each(|key| page.add_key(key));
        page
    }

    /// Hashes the text of `key`, so that widening the key's type does not change the hash.
    pub fn hash_key(key: &Key) -> [u8; 8] {
        Self::hash_values(&key.0)
    }

    pub fn hash_values<'a>(values: impl IntoIterator<Item = &'a Value>) -> [u8; 8] {
        xxhash_rust::xxh3::xxh3_64(itertools::join(values, "\0").as_bytes()).to_be_bytes()
    }

    pub fn get_hashes(&self) -> &[[u8; 8]] {
        self.hashes.as_chunks().0
    }

    pub fn add_key(&mut self, key: &Key) {
        let rank = compute_rank(key);
        self.hashes.extend(Self::hash_key(key));
        self.extend_bounds(Some((rank, rank)));
    }

    /// Adds `hash` without updating the rank bounds, so [`Ledger::find_recorded_hashes`] does not find it.
    pub fn add_hash(&mut self, hash: [u8; 8]) {
        self.hashes.extend(hash);
    }

    /// Adds the keys of `earlier`, the only page of the preceding window.
    pub fn merge_page(&mut self, earlier: &Self) {
        self.hashes.extend(&earlier.hashes);
        self.extend_bounds(earlier.rank_bounds);
    }

    fn extend_bounds(&mut self, bounds: Option<(KeyRank, KeyRank)>) {
        let all_bounds = self.rank_bounds.into_iter().chain(bounds);
        self.rank_bounds =
            all_bounds.reduce(|left, right| (left.0.min(right.0), left.1.max(right.1)));
    }

    /// Formats the bounds as digits of a fixed length, which sort the same in every collation.
    fn format_bounds(&self) -> [Option<String>; 2] {
        let format_rank = |rank: KeyRank| rank.iter().map(|byte| format!("{byte:03}")).collect();
        let (min_rank, max_rank) = self.rank_bounds.unzip();
        [min_rank.map(format_rank), max_rank.map(format_rank)]
    }
}

/// Returns the greatest rank among the values of `key`. Correctness requires only that equal keys have equal ranks.
/// Ascending keys have ascending ranks, so that the pages of different windows do not overlap. In a composite key, the
/// ascending part is usually the greatest.
fn compute_rank(key: &Key) -> KeyRank {
    let rank_value = |value: &Value| {
        let text = value.to_string();
        // The length is the first byte, so that a number with more digits ranks higher. Timestamps get a constant,
        // because their length varies with the fraction of a second.
        let length = match value {
            Value::Timestamp(_) | Value::Instant(_) => u8::MAX,
            _ => text.len().try_into().unwrap_or(u8::MAX),
        };
        let mut bytes = std::iter::once(length).chain(text.bytes());
        std::array::from_fn(|_| bytes.next().unwrap_or(0))
    };
    key.0.iter().map(rank_value).max().unwrap_or_default()
}

impl Ledger {
    /// Returns the summary of each started step record in the series of `job.steps[index]`, oldest window first.
    pub async fn list_window_summaries(
        &self,
        job: &Job,
        index: usize,
    ) -> Result<Vec<(StepId, WindowSummary)>> {
        let sql = "SELECT run, step, summary FROM chunkline_window_keys pages
                   WHERE series = $1 AND page = 0 AND summary IS NOT NULL
                     AND (SELECT cursor_ordinal FROM chunkline_steps WHERE run = pages.run AND step = pages.step) IS NOT NULL";
        let records: Vec<(String, i64, Vec<u8>)> =
            self.database.fetch(sql, &arguments![compute_series_id(job, index)]).await?;
        let mut summaries: Vec<(StepId, WindowSummary)> = records
            .into_iter()
            .map(|(run, step, summary)| Ok((StepId { run, step }, decode_msgpack(&summary)?)))
            .collect::<Result<_>>()?;
        summaries.sort_by_key(|(_, summary)| (summary.window.through, summary.window.after));
        Ok(summaries)
    }

    /// Sets the `summary` of the pages of `step`, if `execution` is still current.
    pub async fn put_window_summary(
        &self,
        execution: &StepExecutionId,
        step: &StepId,
        summary: &WindowSummary,
    ) -> Result<()> {
        let mut transaction = self.begin_fenced_transaction(execution).await?;
        transaction
            .execute(UPDATE_SUMMARY, &arguments![&step.run, step.step, encode_msgpack(summary)])
            .await?;
        transaction.commit().await
    }

    pub async fn get_key_page(&self, step: &StepId, page: i64) -> Result<Option<KeyPage>> {
        let sql =
            "SELECT content FROM chunkline_window_keys WHERE run = $1 AND step = $2 AND page = $3";
        let record = self.database.fetch(sql, &arguments![&step.run, step.step, page]).await?.pop();
        record.map(|(content,): (Vec<u8>,)| decode_msgpack(&content)).transpose()
    }

    /// Returns the hashes of `page` that are also in a started window of the series of `job.steps[index]`.
    pub async fn find_recorded_hashes(
        &self,
        job: &Job,
        index: usize,
        page: &KeyPage,
    ) -> Result<HashSet<[u8; 8]>> {
        record! {
            struct PageRow { max_rank: String, run: String, step: i64, page: i64, content: Vec<u8> }
        }
        let mut recorded_hashes = HashSet::new();
        let [Some(min_rank), Some(max_rank)] = page.format_bounds() else {
            return Ok(recorded_hashes);
        };
        let hashes: HashSet<_> = page.get_hashes().iter().collect();
        let sql = format!(
            "SELECT max_rank, run, step, page, content FROM chunkline_window_keys pages
             WHERE series = $1 AND min_rank <= $2 AND max_rank >= $3 AND (max_rank, run, step, page) > ($3, $4, $5, $6)
               AND (SELECT cursor_ordinal FROM chunkline_steps WHERE run = pages.run AND step = pages.step) IS NOT NULL
             ORDER BY max_rank, run, step, page LIMIT {PAGES_PER_QUERY}"
        );
        let (series, mut page_cursor) =
            (compute_series_id(job, index), (min_rank, String::new(), 0, 0));
        loop {
            let arguments = arguments![
                &series,
                &max_rank,
                &page_cursor.0,
                &page_cursor.1,
                page_cursor.2,
                page_cursor.3
            ];
            let records: Vec<PageRow> = self.database.fetch(&sql, &arguments).await?;
            if records.is_empty() {
                return Ok(recorded_hashes);
            }
            for PageRow { max_rank: rank, run, step, page: number, content } in records {
                let earlier_page: KeyPage = decode_msgpack(&content)?;
                recorded_hashes
                    .extend(earlier_page.get_hashes().iter().filter(|hash| hashes.contains(hash)));
                page_cursor = (rank, run, step, number);
            }
        }
    }

    /// Writes the page `number` of `step`, if `execution` is still current. `step` and `execution.step` are in the same
    /// series of `job`.
    pub async fn put_key_page(
        &self,
        execution: &StepExecutionId,
        job: &Job,
        (step, number): (&StepId, i64),
        page: &KeyPage,
    ) -> Result<()> {
        let mut transaction = self.begin_fenced_transaction(execution).await?;
        write_page(&mut transaction, execution, job, (step, number), page).await?;
        transaction.commit().await
    }

    /// Merges two single-page steps: deletes the page of `earlier`, and stores `merged` and `summary` for `later`.
    pub async fn replace_key_pages(
        &self,
        execution: &StepExecutionId,
        job: &Job,
        [earlier, later]: [&StepId; 2],
        merged: &KeyPage,
        summary: &WindowSummary,
    ) -> Result<()> {
        let mut transaction = self.begin_fenced_transaction(execution).await?;
        transaction.execute(DELETE_PAGES, &arguments![&earlier.run, earlier.step]).await?;
        write_page(&mut transaction, execution, job, (later, 0), merged).await?;
        transaction
            .execute(UPDATE_SUMMARY, &arguments![&later.run, later.step, encode_msgpack(summary)])
            .await?;
        transaction.commit().await
    }

    /// Deletes the pages of every other step in the series of `execution.step`, if `execution` is still current.
    pub async fn delete_other_key_pages(
        &self,
        execution: &StepExecutionId,
        job: &Job,
    ) -> Result<()> {
        let sql = "DELETE FROM chunkline_window_keys WHERE series = $1 AND run <> $2";
        let series = compute_series_id(job, execution.step as usize - 1);
        let mut transaction = self.begin_fenced_transaction(execution).await?;
        transaction.execute(sql, &arguments![series, &execution.run]).await?;
        transaction.commit().await
    }

    /// Deletes the pages of `step` from the number `first_page` on.
    pub async fn delete_key_pages(&self, step: &StepId, first_page: i64) -> Result<()> {
        let sql = format!("{DELETE_PAGES} AND page >= $3");
        self.database.execute(&sql, &arguments![&step.run, step.step, first_page]).await.map(drop)
    }
}

const UPDATE_SUMMARY: &str =
    "UPDATE chunkline_window_keys SET summary = $3 WHERE run = $1 AND step = $2 AND page = 0";

pub(crate) const DELETE_PAGES: &str =
    "DELETE FROM chunkline_window_keys WHERE run = $1 AND step = $2";

async fn write_page(
    transaction: &mut Transaction,
    execution: &StepExecutionId,
    job: &Job,
    (step, number): (&StepId, i64),
    page: &KeyPage,
) -> Result<()> {
    let upsert = transaction
        .dialect()
        .format_upsert_clause(&["run", "step", "page"], &["min_rank", "max_rank", "content"]);
    let sql = &format!(
        "INSERT INTO chunkline_window_keys VALUES ($1, $2, $3, $4, NULL, $5, $6, $7) {upsert}"
    );
    let (series, [min_rank, max_rank]) =
        (compute_series_id(job, execution.step as usize - 1), page.format_bounds());
    let arguments = arguments![
        &step.run,
        step.step,
        number,
        series,
        min_rank.as_ref(),
        max_rank.as_ref(),
        encode_msgpack(page)
    ];
    transaction.execute(sql, &arguments).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ascending_keys_have_ascending_ranks() {
        let parse_instant = |text: &str| Value::Instant(text.parse().unwrap());
        let sequences: [Vec<Vec<Value>>; 4] = [
            vec![vec![9.into()], vec![10.into()], vec![i64::MAX.into()]],
            vec![vec!["invoice-2026-999".into()], vec!["invoice-2026-1000".into()]],
            vec![vec![7.into(), 5000.into()], vec![3.into(), 5001.into()]],
            vec![
                vec![70.into(), parse_instant("2026-03-25T10:00:00.123456Z")],
                vec![3.into(), parse_instant("2026-03-25T10:00:01Z")],
            ],
        ];
        for keys in sequences {
            let ranks = keys.iter().map(|values| compute_rank(&Key(values.clone().into())));
            assert!(ranks.is_sorted_by(|first, second| first < second), "{keys:?}");
        }
    }
}
