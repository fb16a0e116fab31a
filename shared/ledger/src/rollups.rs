//! Rollups: pre-aggregated counts of blocks of completions, so that a progress query need not read every completion.
//!
//! A committed completion is immutable, and so is the sum of a block in which every chunk is complete. The producer
//! writes these sums during the run. A block without a rollup is summed from its completions.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use chunkline_core::error::Result;
use chunkline_core::execution::{StepExecutionId, StepId};
use chunkline_database::{Argument, Dialect, Record, ResultRow, arguments};
use itertools::Itertools;

use crate::{ItemCounts, Ledger, format_in_list};

/// The block size. For a million chunks, a progress query reads 1,000 rollups and about 1,000 completions that no
/// rollup covers, which minimizes the total row count.
pub const CHUNKS_PER_ROLLUP: i64 = 1000;

/// The counts of a range of consecutive chunks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ChunkRangeCounts {
    pub completed_count: u64,
    /// The number of items that failed in these chunks and have not been retried.
    pub unresolved_failure_count: u64,
}

/// The summed counts of a group of completions. Completions are grouped by (`block`, `retried_block`).
struct Rollup {
    /// The number of the block's first chunk.
    block: i64,
    /// The first chunk of the block in which the retried items had failed, or 0 for chunks that are not retries.
    retried_block: i64,
    counts: ItemCounts,
}

impl Ledger {
    /// Returns the sum of the completions of `step`, without `excluded_chunks`, which must have been incomplete when
    /// the step's rollups were last written.
    pub async fn get_counts(
        &self,
        step: impl Into<StepId>,
        excluded_chunks: &[i64],
    ) -> Result<ItemCounts> {
        let step = &step.into();
        let rollups = self.list_rollups(step).await?;
        // No chunk has the number 0, which keeps the `IN` list non-empty.
        let excluded_chunks = format_in_list(excluded_chunks.iter().copied().chain([0]));
        let dialect = self.database.dialect();
        let (zero, sums) = (dialect.cast_to_integer("0"), format_sums(dialect));
        let sql = format!(
            "SELECT {zero} AS block, {zero} AS retried_block, {sums} AND chunk NOT IN ({excluded_chunks})"
        );
        let remaining_sums =
            self.sum_completions(&sql, step, find_uncovered_ranges(&rollups)).await?;
        let mut counts = ItemCounts::default();
        rollups.iter().chain(&remaining_sums).for_each(|rollup| counts += rollup.counts);
        Ok(counts)
    }

    /// Returns the counts of each range of `chunks_per_range` chunks, keyed by its first chunk. Ranges with no
    /// completion are omitted. Unless `chunks_per_range` is a multiple of [`CHUNKS_PER_ROLLUP`], this reads every
    /// completion.
    pub async fn get_range_counts(
        &self,
        step: impl Into<StepId>,
        chunks_per_range: i64,
    ) -> Result<BTreeMap<i64, ChunkRangeCounts>> {
        let step = &step.into();
        let (mut rollups, block) = match chunks_per_range % CHUNKS_PER_ROLLUP {
            0 => (self.list_rollups(step).await?, CHUNKS_PER_ROLLUP),
            _ => (Vec::new(), chunks_per_range),
        };
        rollups.extend(
            self.sum_completions(
                &format_sums_by_block(self.database.dialect(), block),
                step,
                find_uncovered_ranges(&rollups),
            )
            .await?,
        );

        let get_range_start = |chunk: i64| chunk - (chunk - 1) % chunks_per_range;
        let mut range_counts = BTreeMap::<i64, ChunkRangeCounts>::new();
        for Rollup { block, counts, .. } in &rollups {
            let range = range_counts.entry(get_range_start(*block)).or_default();
            range.completed_count += counts.chunk_count;
            range.unresolved_failure_count += counts.items_failed;
        }
        for Rollup { retried_block, counts, .. } in &rollups {
            range_counts.entry(get_range_start(*retried_block)).and_modify(|range| {
                range.unresolved_failure_count =
                    range.unresolved_failure_count.saturating_sub(counts.items_retried);
            });
        }
        Ok(range_counts)
    }

    /// Writes the rollups of the blocks that have become complete.
    pub async fn write_rollups(&self, execution: &StepExecutionId) -> Result<()> {
        let step = &execution.into();
        let missing_rollups = self.compute_missing_rollups(step).await?;
        let is_complete = |block: &Vec<Rollup>| {
            block.iter().map(|rollup| rollup.counts.chunk_count).sum::<u64>()
                == CHUNKS_PER_ROLLUP as u64
        };
        let blocks =
            missing_rollups.into_iter().into_group_map_by(|rollup| rollup.block).into_values();
        let rows =
            blocks.filter(is_complete).flatten().map(|rollup| rollup.build_row(step)).collect_vec();
        if rows.is_empty() {
            return Ok(());
        }
        let mut transaction = self.begin_fenced_transaction(execution).await?;
        transaction.insert_skipping_duplicates("chunkline_tallies", rows).await?;
        transaction.commit().await
    }

    /// Returns the rollup rows of all remaining blocks, complete or not, for a `step` that accepts no more commits.
    pub(crate) async fn build_final_rollup_rows(
        &self,
        step: &StepId,
    ) -> Result<Vec<[Argument; 11]>> {
        Ok(self
            .compute_missing_rollups(step)
            .await?
            .iter()
            .map(|rollup| rollup.build_row(step))
            .collect())
    }

    async fn compute_missing_rollups(&self, step: &StepId) -> Result<Vec<Rollup>> {
        let stored_rollups = self.list_rollups(step).await?;
        self.sum_completions(
            &format_sums_by_block(self.database.dialect(), CHUNKS_PER_ROLLUP),
            step,
            find_uncovered_ranges(&stored_rollups),
        )
        .await
    }

    async fn list_rollups(&self, step: &StepId) -> Result<Vec<Rollup>> {
        let sql = format!(
            "SELECT block, retried_block, chunks, {} FROM chunkline_tallies WHERE run = $1 AND step = $2 ORDER BY block",
            ItemCounts::COLUMNS.join(", ")
        );
        self.database.fetch(&sql, &arguments![&step.run, step.step]).await
    }

    /// Runs `sql`, which contains [`format_sums`], for each of `ranges`.
    async fn sum_completions(
        &self,
        sql: &str,
        step: &StepId,
        ranges: Vec<RangeInclusive<i64>>,
    ) -> Result<Vec<Rollup>> {
        let mut rollups = Vec::new();
        for range in ranges {
            let arguments = arguments![&step.run, step.step, *range.start(), *range.end()];
            rollups.extend(self.database.fetch::<Rollup>(sql, &arguments).await?);
        }
        Ok(rollups)
    }
}

impl Record for Rollup {
    fn decode(row: &ResultRow<'_>) -> Result<Self> {
        Ok(Self {
            block: row.get("block")?,
            retried_block: row.get("retried_block")?,
            counts: ItemCounts::decode(row)?,
        })
    }
}

impl Rollup {
    fn build_row(&self, step: &StepId) -> [Argument; 11] {
        let ItemCounts {
            chunk_count,
            items_read,
            items_retried,
            items_done,
            items_filtered,
            items_failed,
            rows_written,
        } = self.counts;
        arguments![
            &step.run,
            step.step,
            self.block,
            self.retried_block,
            chunk_count,
            items_read,
            items_retried,
            items_done,
            items_filtered,
            items_failed,
            rows_written
        ]
    }
}

/// Returns the tail of a SELECT that sums the completions of the chunks from `$3` to `$4`.
fn format_sums(dialect: &dyn Dialect) -> String {
    let sums = ItemCounts::COLUMNS.map(|column| {
        format!("{} AS {column}", dialect.cast_to_integer(&format!("coalesce(sum({column}), 0)")))
    });
    format!(
        "count(*) AS chunks, {} FROM chunkline_completions completion
         WHERE run = $1 AND step = $2 AND chunk BETWEEN $3 AND $4",
        sums.join(", ")
    )
}

fn format_sums_by_block(dialect: &dyn Dialect, block_size: i64) -> String {
    format!(
        "SELECT chunk - (chunk - 1) % {block_size} AS block,
                coalesce(CASE WHEN items_retried > 0 THEN (
                    SELECT retries - (retries - 1) % {block_size} FROM chunkline_chunks
                    WHERE run = $1 AND step = $2 AND chunk = completion.chunk) END, 0) AS retried_block,
                {} GROUP BY 1, 2", format_sums(dialect)
    )
}

/// Returns the chunk ranges between `rollups`, which are sorted by block, and after the last one.
fn find_uncovered_ranges(rollups: &[Rollup]) -> Vec<RangeInclusive<i64>> {
    let (mut ranges, mut next_chunk) = (Vec::new(), 1);
    for Rollup { block, .. } in rollups {
        ranges.extend((next_chunk < *block).then(|| next_chunk..=block - 1));
        next_chunk = block + CHUNKS_PER_ROLLUP;
    }
    ranges.push(next_chunk..=i64::MAX);
    ranges
}
