//! Samples of the rows that each chunk wrote. They show that a sink still holds some of a step's rows after the rows of
//! its first commit were deleted. Pruning does not delete the samples.

use chunkline_core::error::Result;
use chunkline_core::execution::{StepExecutionId, StepId};
use chunkline_core::item::{Key, Row};
use chunkline_database::{WritePlan, arguments};
use itertools::Itertools;

use crate::{Commit, Ledger, SinkSample, decode_msgpack, encode_msgpack};

/// The number of evenly spaced rows that are sampled from a chunk, besides its first row.
const ROWS_PER_CHUNK: usize = 8;
/// The number of evenly spaced rows in the sample of a commit or a step, besides the trailing ones.
const ROWS_PER_SAMPLE: usize = 128;
/// The number of trailing rows that are always kept, since a retention policy deletes the latest rows last.
const TRAILING_ROWS: usize = 16;

/// The chunk number of a step's merged samples. Chunks are numbered from 1.
const MERGED_CHUNK_NUMBER: i64 = 0;

impl Commit<'_> {
    /// Records the values of `columns` in some rows of each of `chunks`, which are pairs of a chunk number and rows.
    /// All samples are stored in one record, keyed by the greatest chunk number.
    pub async fn record_chunk_samples(
        &mut self,
        sink_index: usize,
        write_plan: &WritePlan,
        columns: &[String],
        chunks: &[(i64, &[Row])],
    ) -> Result<()> {
        let find_field = |name: &String| {
            (0..write_plan.targets.len()).find(|field| write_plan.column(*field).name == *name)
        };
        let fields: Option<Vec<_>> = columns.iter().map(find_field).collect();
        let Some(fields) = fields.filter(|fields| !fields.is_empty()) else { return Ok(()) };
        let is_comparable = |row: &&Row| fields.iter().all(|field| !row[*field].is_null());
        let chunks: Vec<_> = chunks.iter().sorted_by_key(|(number, _)| *number).collect();
        let Some((last_chunk_number, _)) = chunks.last() else { return Ok(()) };
        let rows = chunks.iter().flat_map(|(_, rows)| {
            let ranges = rows.rchunks(rows.len().div_ceil(ROWS_PER_CHUNK).max(1)).rev();
            let last_rows = ranges.filter_map(|range| range.iter().rfind(is_comparable));
            rows.iter().find(is_comparable).into_iter().chain(last_rows)
        });
        let keys = downsample(rows.collect())
            .map(|row| Key(fields.iter().map(|field| row[*field].clone()).collect()));
        let sample = SinkSample { columns: columns.to_vec(), rows: keys.dedup().collect() };
        self.insert_chunk_samples(sink_index, vec![(*last_chunk_number, sample)]).await
    }

    pub(crate) async fn insert_chunk_samples(
        &mut self,
        sink_index: usize,
        samples: Vec<(i64, SinkSample)>,
    ) -> Result<()> {
        if let Some(remote) = &mut self.remote {
            remote.writes.chunk_samples.extend(samples);
            return Ok(());
        }
        let build_row = |(chunk, sample): &(i64, SinkSample)| {
            arguments![
                &self.execution.run,
                self.execution.step,
                sink_index as i64,
                *chunk,
                encode_msgpack(sample)
            ]
        };
        let rows = samples.iter().map(build_row).collect();
        self.transaction.insert_skipping_duplicates("chunkline_chunk_samples", rows).await
    }
}

impl Ledger {
    /// Returns the sample of the first commit of `step`, extended by rows from all of its chunks.
    pub async fn get_step_sample(
        &self,
        step: &StepId,
        sink_index: usize,
    ) -> Result<Option<SinkSample>> {
        let Some(mut sample) = self.get_sink_sample(step, sink_index).await? else {
            return Ok(None);
        };
        for row in self.list_chunk_sample_rows(step, sink_index, &sample.columns).await? {
            // Skip duplicates, because a sample with as many rows as the step wrote is treated as complete.
            if !sample.rows.contains(&row) {
                sample.rows.push(row);
            }
        }
        Ok(Some(sample))
    }

    /// Replaces the chunk samples of one sink of `execution.step` with one merged sample of bounded size. Every chunk
    /// must be
    /// complete.
    pub async fn merge_chunk_samples(
        &self,
        execution: &StepExecutionId,
        sink_index: usize,
    ) -> Result<()> {
        let step = StepId::from(execution);
        let Some(mut sample) = self.get_sink_sample(&step, sink_index).await? else {
            return Ok(());
        };
        sample.rows = self.list_chunk_sample_rows(&step, sink_index, &sample.columns).await?;
        let mut transaction = self.begin_fenced_transaction(execution).await?;
        let sql = "DELETE FROM chunkline_chunk_samples WHERE run = $1 AND step = $2 AND sink = $3";
        transaction.execute(sql, &arguments![&step.run, step.step, sink_index as i64]).await?;
        let sql = "INSERT INTO chunkline_chunk_samples VALUES ($1, $2, $3, $4, $5)";
        let arguments = arguments![
            &step.run,
            step.step,
            sink_index as i64,
            MERGED_CHUNK_NUMBER,
            encode_msgpack(&sample)
        ];
        transaction.execute(sql, &arguments).await?;
        transaction.commit().await
    }

    /// Returns a bounded subset of the rows that were sampled by `columns`, in chunk order.
    async fn list_chunk_sample_rows(
        &self,
        step: &StepId,
        sink_index: usize,
        columns: &[String],
    ) -> Result<Vec<Key>> {
        let sql = "SELECT sample FROM chunkline_chunk_samples WHERE run = $1 AND step = $2 AND sink = $3 ORDER BY chunk";
        let mut rows = Vec::new();
        for (content,) in self
            .database
            .fetch::<(Vec<u8>,)>(sql, &arguments![&step.run, step.step, sink_index as i64])
            .await?
        {
            let sample: SinkSample = decode_msgpack(&content)?;
            if sample.columns == columns {
                rows.extend(sample.rows);
            }
        }
        Ok(downsample(rows).collect())
    }
}

/// Returns at most `ROWS_PER_SAMPLE` evenly spaced elements of `rows`, followed by the last `TRAILING_ROWS`.
fn downsample<T>(mut rows: Vec<T>) -> impl Iterator<Item = T> {
    let trailing_rows = rows.split_off(rows.len().saturating_sub(TRAILING_ROWS));
    let stride = rows.len().div_ceil(ROWS_PER_SAMPLE).max(1);
    rows.into_iter().step_by(stride).chain(trailing_rows)
}
