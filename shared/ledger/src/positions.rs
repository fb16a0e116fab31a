//! Positions in source order, for the items whose keys cannot be compared outside the source.

use std::collections::HashMap;

use chunkline_core::error::Result;
use chunkline_core::execution::StepExecutionId;
use chunkline_core::item::Key;
use chunkline_database::{Access, Connection, Transaction, arguments, record};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{Commit, PlannedChunk, compute_hash};

const SUBJECTS_PER_QUERY: usize = 1000;

/// An item's rank in source order: its integer key, or its chunk's number and an offset in that chunk.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub major: i64,
    pub minor: i64,
}

/// `width` consecutive positions, beginning at `start`, that differ only in `minor`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PositionRange {
    pub start: Position,
    pub width: i64,
}

impl PositionRange {
    /// Returns the range of a `chunk` that did not result from a split. Each split divides it.
    pub fn for_chunk(chunk: i64) -> Self {
        Self { start: Position { major: chunk, minor: 0 }, width: i64::MAX }
    }

    pub fn get_position(&self, offset: i64) -> Position {
        Position { minor: self.start.minor + offset, ..self.start }
    }
}

/// The chunk or item that a stored position belongs to.
#[derive(Debug, Clone, Copy, Serialize)]
pub enum PositionSubject<'a> {
    Chunk(i64),
    Item(&'a Key),
    /// The step itself. Its `major` is [`crate::WriteRank::step_started_at`].
    Step,
}

impl Commit<'_> {
    /// Returns the range that is stored for each of `subjects`, if any.
    pub async fn read_positions(
        &mut self,
        subjects: &[PositionSubject<'_>],
    ) -> Result<Vec<Option<PositionRange>>> {
        match self.remote.as_ref().filter(|_| !subjects.is_empty()) {
            None => read_positions(&mut self.transaction, self.execution, subjects).await,
            Some(remote) => {
                let mut connection =
                    remote.ledger.database.acquire_connection(Access::Read).await?;
                read_positions(&mut connection, self.execution, subjects).await
            }
        }
    }

    /// Stores the positions of items that a later chunk may write. An item keeps its first position.
    pub async fn store_item_positions(&mut self, items: &[(&Key, Position)]) -> Result<()> {
        if let Some(remote) = &mut self.remote {
            remote
                .writes
                .positions
                .extend(items.iter().map(|(key, position)| ((*key).clone(), *position)));
            return Ok(());
        }
        let ranges = items.iter().map(|(key, start)| {
            (PositionSubject::Item(key), PositionRange { start: *start, width: 1 })
        });
        insert_positions(&mut self.transaction, self.execution, ranges.collect()).await
    }
}

/// Divides the range of `chunk` among its `subchunks`. Their chunk numbers cannot serve as positions, because they are
/// greater than those of chunks that follow them in the source.
pub(crate) async fn store_subchunk_positions(
    transaction: &mut Transaction,
    execution: &StepExecutionId,
    chunk: i64,
    subchunks: &[PlannedChunk],
) -> Result<()> {
    let stored_ranges =
        read_positions(transaction, execution, &[PositionSubject::Chunk(chunk)]).await?;
    let range = stored_ranges[0].unwrap_or(PositionRange::for_chunk(chunk));
    let width = range.width / subchunks.len().max(1) as i64;
    let ranges = subchunks.iter().zip(0..).map(|(subchunk, index)| {
        (
            PositionSubject::Chunk(subchunk.number),
            PositionRange { start: range.get_position(index * width), width },
        )
    });
    insert_positions(transaction, execution, ranges.collect()).await
}

async fn read_positions(
    connection: &mut Connection,
    execution: &StepExecutionId,
    subjects: &[PositionSubject<'_>],
) -> Result<Vec<Option<PositionRange>>> {
    record! {
        struct PositionRow { subject: String, major: i64, minor: i64, width: i64 }
    }
    let (hashes, mut ranges) = (subjects.iter().map(compute_hash).collect_vec(), HashMap::new());
    for hashes in hashes.chunks(SUBJECTS_PER_QUERY) {
        let sql = format!(
            "SELECT subject, major, minor, width FROM chunkline_positions
             WHERE run = $1 AND step = $2 AND subject IN ('{}')",
            hashes.join("', '")
        );
        let records: Vec<PositionRow> =
            connection.fetch(&sql, &arguments![&execution.run, execution.step]).await?;
        for PositionRow { subject, major, minor, width } in records {
            ranges.insert(subject, PositionRange { start: Position { major, minor }, width });
        }
    }
    Ok(hashes.iter().map(|hash| ranges.get(hash).copied()).collect())
}

pub(crate) async fn insert_positions(
    transaction: &mut Transaction,
    execution: &StepExecutionId,
    ranges: Vec<(PositionSubject<'_>, PositionRange)>,
) -> Result<()> {
    let build_row =
        |(subject, PositionRange { start, width }): &(PositionSubject<'_>, PositionRange)| {
            arguments![
                &execution.run,
                execution.step,
                compute_hash(subject),
                start.major,
                start.minor,
                *width
            ]
        };
    transaction
        .insert_skipping_duplicates("chunkline_positions", ranges.iter().map(build_row).collect())
        .await
}
