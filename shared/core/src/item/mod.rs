//! Items: records of ordered, typed values. Field names are stored once in [`Columns`], not in each item.

mod aggregation;
mod columns;
mod convert;
mod encoding;
mod text;
mod value;
mod version;

use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub use aggregation::{Aggregation, Group, Measure, Merge};
pub use columns::{Column, Columns, find_name};
pub use text::{MAX_FRACTION_DIGITS, MAX_INTEGER_DIGITS, format_without_scale};
pub use value::{Type, Value};
pub use version::ItemVersion;

/// One value for each column of the associated [`Columns`].
pub type Row = Vec<Value>;

/// Returns an empty row with capacity for `column_count` values, plus one because a step often adds a field.
#[inline]
pub fn new_row(column_count: usize) -> Row {
    Vec::with_capacity(column_count + 1)
}

/// Returns the sum of [`Value::size`] over `values`.
#[inline]
pub fn estimate_size<'a>(values: impl IntoIterator<Item = &'a Value>) -> usize {
    values.into_iter().map(Value::size).sum()
}

/// Encodes `values` as a hash map key. Keys are equal only if the values have identical representations.
pub fn encode_hash_key<'a>(values: impl IntoIterator<Item = &'a Value>) -> Vec<u8> {
    let mut bytes = Vec::new();
    values.into_iter().for_each(|value| value.encode(&mut bytes));
    bytes
}

/// Returns the [`Item::digest`] of `content`. The result is never 0, since 0 means that the content is unknown.
pub fn compute_digest(content: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(content).max(1)
}

/// An item's identifier in its source: its key columns, or its line number in a file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Key(pub SmallVec<Value, 1>);

impl From<i64> for Key {
    fn from(number: i64) -> Self {
        Self([Value::Integer(number)].into())
    }
}

impl fmt::Display for Key {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.0.iter().format(", "))
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Item {
    pub key: Key,
    /// The values, or why the source could not read them.
    pub row: Result<Row, String>,
    /// A hash of the key and the content as it was read, or 0 if the source computes none. If keys are positions, such
    /// as line numbers, it detects that the content at a position has changed. If the source deletes or marks processed
    /// items, it is the expected version for that compare-and-set.
    pub digest: u64,
}

impl Item {
    /// Returns the approximate size of the item in bytes, in memory and in a message.
    #[inline]
    pub fn size(&self) -> usize {
        let content_size = match &self.row {
            Ok(row) => estimate_size(row),
            Err(cause) => cause.len(),
        };
        content_size + estimate_size(&self.key.0) + 24
    }
}
