//! A grid that shows the state of a step's chunks. Each cell covers one chunk, or several if the chunk count exceeds
//! `MAX_CELLS`.

use askama::Template;
use chunkline_core::error::Result;
use chunkline_ledger::{CHUNKS_PER_ROLLUP, ChunkRangeCounts, Ledger};
use indicatif::HumanCount;

use crate::format::format_count;
use crate::status::StepReport;

const MAX_CELLS: u64 = 600;

/// Above this value, `chunks_per_cell` must be a multiple of `CHUNKS_PER_ROLLUP`, so that counts can be read from
/// rollups. Loading a map thus reads at most 30,000 completions.
const MAX_CHUNKS_WITHOUT_ROLLUP: u64 = 50;

#[derive(Default, Template)]
#[template(path = "map.html")]
pub struct ChunkMap {
    /// The number of chunks that one cell covers.
    chunks_per_cell: u64,
    pub cells: Vec<Cell>,
}

pub struct Cell {
    pub first_chunk: i64,
    pub failed_item_count: u64,
    planned_count: u64,
    completed_count: u64,
    is_leased: bool,
}

impl ChunkMap {
    pub async fn load(ledger: &Ledger, step: &StepReport) -> Result<Self> {
        if step.is_task || step.chunks == 0 {
            return Ok(Self::default());
        }
        let (step_id, chunk_count) = (step.record.step_id(), estimate_chunk_count(step));
        let chunks_per_cell = choose_chunks_per_cell(chunk_count);
        let range_counts = ledger.get_range_counts(&step_id, chunks_per_cell.cast_signed()).await?;
        let leased_chunks = ledger.list_leased_chunks(&step_id).await?;
        let build_cell = |chunk_offset: u64| {
            let first_chunk = chunk_offset.cast_signed() + 1;
            let ChunkRangeCounts { completed_count, unresolved_failure_count } =
                range_counts.get(&first_chunk).copied().unwrap_or_default();
            let chunk_numbers = first_chunk..first_chunk + chunks_per_cell.cast_signed();
            Cell {
                first_chunk,
                failed_item_count: unresolved_failure_count,
                // More chunks may have been planned and completed since `step` was read.
                planned_count: step
                    .chunks
                    .saturating_sub(chunk_offset)
                    .min(chunks_per_cell)
                    .max(completed_count),
                completed_count,
                is_leased: leased_chunks.iter().any(|chunk| chunk_numbers.contains(chunk)),
            }
        };
        Ok(Self {
            chunks_per_cell,
            cells: (0..chunk_count).step_by(chunks_per_cell as usize).map(build_cell).collect(),
        })
    }

    /// Returns the CSS class that sizes the cells.
    fn get_density_class(&self) -> &'static str {
        match self.cells.len() {
            ..=40 => "few",
            41..=200 => "some",
            _ => "many",
        }
    }
}

/// Estimates the step's final chunk count. Planning is only slightly ahead of processing, so the count is extrapolated
/// from the completed chunks.
fn estimate_chunk_count(step: &StepReport) -> u64 {
    match step.items_expected {
        Some(item_count) if !step.record.plan.is_closed && step.items_read > 0 => {
            let estimated_count =
                step.chunks_completed as f64 * item_count as f64 / step.items_read as f64;
            step.chunks.max(estimated_count.ceil() as u64)
        }
        _ => step.chunks,
    }
}

/// Returns the smallest of 1, 2, 5, 10, 20 and so on that satisfies `MAX_CELLS` and `MAX_CHUNKS_WITHOUT_ROLLUP`.
fn choose_chunks_per_cell(chunk_count: u64) -> u64 {
    (0..19)
        .flat_map(|power| [1, 2, 5].map(|digit| digit * 10_u64.pow(power)))
        .filter(|chunks_per_cell| {
            *chunks_per_cell <= MAX_CHUNKS_WITHOUT_ROLLUP
                || chunks_per_cell.is_multiple_of(CHUNKS_PER_ROLLUP as u64)
        })
        .find(|chunks_per_cell| chunk_count.div_ceil(*chunks_per_cell) <= MAX_CELLS)
        .expect("the largest width covers any u64 chunk count")
}

impl Cell {
    fn get_state_class(&self) -> &'static str {
        match self {
            Self { failed_item_count: 1.., .. } => "failed",
            Self { planned_count: 0, .. } => "unplanned",
            _ if self.completed_count == self.planned_count => "complete",
            Self { completed_count: 0, is_leased: false, .. } => "waiting",
            _ => "working",
        }
    }

    fn format_description(&self) -> String {
        let first_chunk = self.first_chunk.cast_unsigned();
        let chunk_description = match self.planned_count {
            0 => return "not planned yet".to_owned(),
            1 if self.completed_count == 1 => {
                format!("chunk {}: complete", HumanCount(first_chunk))
            }
            1 => format!("chunk {}: incomplete", HumanCount(first_chunk)),
            planned_count => {
                let [first_chunk, last_chunk, completed_count] =
                    [first_chunk, first_chunk + planned_count - 1, self.completed_count]
                        .map(HumanCount);
                format!("chunks {first_chunk} to {last_chunk}: {completed_count} complete")
            }
        };
        match self.failed_item_count {
            0 => chunk_description,
            failed_count => {
                format!("{chunk_description}, {}", format_count(failed_count, "failed item"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_per_cell_grows_to_limit_cell_count_and_query_size() {
        let chunk_counts = [1, 600, 601, 30_000, 30_001, 1_000_000, u64::MAX];
        assert_eq!(
            chunk_counts.map(choose_chunks_per_cell),
            [1, 1, 2, 50, 1000, 2000, 5 * 10_u64.pow(16)]
        );
    }
}
