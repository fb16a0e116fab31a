//! The position of each item in source order.

use chunkline_core::error::Result;
use chunkline_core::item::{Key, Type, Value};
use chunkline_ledger::{Commit, Position, PositionRange, PositionSubject};
use itertools::Itertools;

use super::{ItemIndex, OpenContext, SinkChunk, SourceKind};

/// How the positions of a step's items are derived.
#[derive(Clone, Copy)]
pub struct PositionScheme {
    /// Whether the source is sorted by one integer: a line number, or a key of one integer column.
    has_integer_key: bool,
    /// Whether the items are groups, each keyed by the index and the key of its last source item.
    is_aggregated: bool,
}

impl PositionScheme {
    pub fn new(source_kind: &SourceKind, context: &OpenContext<'_>) -> Self {
        let OpenContext { definition, is_aggregated, .. } = *context;
        let has_integer_key = match source_kind.find_key_columns(definition).as_deref() {
            Some([column]) => definition.columns[*column].kind == Type::Integer,
            _ => *source_kind == SourceKind::File,
        };
        Self { has_integer_key, is_aggregated }
    }

    /// Returns the position of each item of each of `chunks`.
    pub async fn read_positions(
        self,
        commit: &mut Commit<'_>,
        chunks: &[SinkChunk<'_>],
    ) -> Result<Vec<Vec<Position>>> {
        let (mut positions, mut ranges) = (Vec::new(), None);
        for (chunk_index, chunk) in chunks.iter().enumerate() {
            let items = (0..chunk.items.len()).map(|index| self.get_source_item(chunk, index));
            if let Some(key_positions) =
                items.clone().map(|(_, key)| self.get_key_position(key)).collect()
            {
                positions.push(key_positions);
                continue;
            }

            if ranges.is_none() {
                let subjects =
                    chunks.iter().map(|chunk| PositionSubject::Chunk(chunk.number)).collect_vec();
                ranges = Some(commit.read_positions(&subjects).await?);
            }
            let range = ranges.as_ref().and_then(|ranges| ranges[chunk_index]);
            let range = range.unwrap_or(PositionRange::for_chunk(chunk.number));
            let is_repeated = chunk.is_retry || chunk.deferral.round > 0;
            let keys = items
                .clone()
                .filter(|_| is_repeated)
                .map(|(_, key)| Key(key.iter().cloned().collect()))
                .collect_vec();
            let stored_ranges = commit
                .read_positions(&keys.iter().map(PositionSubject::Item).collect_vec())
                .await?;
            let get_position = |(index, (offset, key)): (usize, (i64, &[Value]))| {
                let stored_position =
                    stored_ranges.get(index).copied().flatten().map(|range| range.start);
                stored_position.or(self.get_key_position(key)).unwrap_or_else(|| {
                    match self.has_integer_key {
                        // SQLite and MongoDB allow other types in an integer field, and sort text after numbers.
                        true => {
                            Position { major: i64::MAX, minor: (range.start.major << 32) + offset }
                        }
                        false => range.get_position(offset),
                    }
                })
            };
            positions.push(items.enumerate().map(get_position).collect());
        }
        Ok(positions)
    }

    /// Stores the positions of the failed and deferred items of `chunks`, except those that can be derived from their
    /// keys. `rejected_items` are those that the sink failed or deferred.
    pub async fn store_positions(
        self,
        commit: &mut Commit<'_>,
        chunks: &[SinkChunk<'_>],
        rejected_items: Vec<ItemIndex>,
        positions: &[Vec<Position>],
    ) -> Result<()> {
        if self.is_aggregated {
            return Ok(());
        }
        let mut unwritten_items = rejected_items;
        for (index, chunk) in chunks.iter().enumerate() {
            unwritten_items.extend(
                chunk.unwritten_items.iter().map(|item| ItemIndex { chunk: index, item: *item }),
            );
        }
        let mut items = unwritten_items
            .into_iter()
            .map(|ItemIndex { chunk, item }| (chunks[chunk].get_key(item), positions[chunk][item]))
            .collect_vec();
        items.retain(|(key, _)| self.get_key_position(&key.0).is_none());
        commit.store_item_positions(&items).await
    }

    /// Like [`Self::store_positions`], for a `chunk` of an aggregate's input items.
    pub async fn store_source_positions(
        self,
        commit: &mut Commit<'_>,
        chunk: &SinkChunk<'_>,
    ) -> Result<()> {
        let mut unwritten_items = chunk.unwritten_items.clone();
        unwritten_items.retain(|index| self.get_key_position(&chunk.get_key(*index).0).is_none());
        if unwritten_items.is_empty() {
            return Ok(());
        }
        let positions = Self { is_aggregated: false, ..self }
            .read_positions(commit, std::slice::from_ref(chunk))
            .await?;
        let items =
            unwritten_items.into_iter().map(|index| (chunk.get_key(index), positions[0][index]));
        commit.store_item_positions(&items.collect_vec()).await
    }

    /// Returns the offset in the chunk and the source key of the item at `index`. For a group, these are the offset and
    /// key of its last source item.
    fn get_source_item<'a>(self, chunk: &SinkChunk<'a>, index: usize) -> (i64, &'a [Value]) {
        match &chunk.get_key(index).0[..] {
            [Value::Integer(offset), key @ ..] if self.is_aggregated => (*offset, key),
            key => (index as i64, key),
        }
    }

    fn get_key_position(self, key: &[Value]) -> Option<Position> {
        match key {
            [Value::Integer(major)] if self.has_integer_key => {
                Some(Position { major: *major, minor: 0 })
            }
            _ => None,
        }
    }
}
