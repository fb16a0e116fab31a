//! Hashes of a step's input, which let a later run detect that it would apply the same records again.

use std::fmt::Write;
use std::sync::Arc;

use chunkline_core::bounds::Bounds;
use chunkline_core::error::Result;
use chunkline_core::item::{Item, Key, Row, Value};
use xxhash_rust::xxh3::xxh3_64;

use super::{Source, SourceStream};

/// The indexes of the columns to hash, in hash order. A `None` entry is hashed as null.
pub type Projection = Vec<Option<usize>>;

/// One hash for each distinct record. A hash depends on the record's values as text, and not on the record's position.
#[derive(Debug)]
pub struct InputHashes {
    /// In ascending order.
    hashes: Vec<u64>,
    last_key: Option<Key>,
}

impl InputHashes {
    /// Reads all of `source`, and hashes the columns in `projection`.
    pub async fn read(source: &Arc<dyn Source>, projection: Projection) -> Result<Self> {
        let mut hasher = InputHasher::with_projection(projection);
        let mut stream = SourceStream::start(source, Bounds::range(None, None));
        while let Some(items) = stream.next().await? {
            hasher.add_items(&items);
        }
        Ok(hasher.finish())
    }

    pub fn as_slice(&self) -> &[u64] {
        &self.hashes
    }

    /// The key of the last item that was read.
    pub fn get_last_key(&self) -> Option<&Key> {
        self.last_key.as_ref()
    }
}

/// Builds [`InputHashes`] from batches of items.
pub struct InputHasher {
    projection: Projection,
    hashes: Vec<u64>,
    last_key: Option<Key>,
    buffer: String,
}

impl InputHasher {
    /// Hashes all `column_count` columns, in order.
    pub fn new(column_count: usize) -> Self {
        Self::with_projection((0..column_count).map(Some).collect())
    }

    fn with_projection(projection: Projection) -> Self {
        Self { projection, hashes: Vec::new(), last_key: None, buffer: String::new() }
    }

    pub fn add_items(&mut self, items: &[Item]) {
        for row in items.iter().flat_map(|item| &item.row) {
            let hash = self.hash_row(row);
            self.hashes.push(hash);
        }
        if let Some(item) = items.last() {
            self.last_key = Some(item.key.clone());
        }
    }

    pub fn finish(mut self) -> InputHashes {
        self.hashes.sort_unstable();
        self.hashes.dedup();
        InputHashes { hashes: self.hashes, last_key: self.last_key }
    }

    fn hash_row(&mut self, row: &Row) -> u64 {
        let buffer = &mut self.buffer;
        buffer.clear();
        for index in &self.projection {
            let (start, value) = (buffer.len(), index.map(|index| &row[index]));
            match value {
                None | Some(Value::Null) => {}
                Some(Value::Text(text)) => buffer.push_str(text),
                Some(value) => write!(buffer, "{value}").expect("writing to a string cannot fail"),
            }
            // The hash is independent of a decimal's scale.
            if matches!(value, Some(Value::Decimal(_))) && buffer[start..].contains('.') {
                buffer.truncate(buffer.trim_end_matches('0').trim_end_matches('.').len());
            }
            buffer.push('\0');
        }
        xxh3_64(buffer.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_depends_on_the_value_of_a_decimal_and_not_on_its_scale() {
        let hash_value = |value: Value| InputHasher::new(1).hash_row(&vec![value]);
        let hash_decimal = |text: &str| hash_value(Value::Decimal(text.parse().unwrap()));
        assert_eq!(hash_decimal("499.34"), hash_decimal("499.340"));
        assert_eq!(hash_decimal("100.00"), hash_value(100i64.into()));
        assert_ne!(hash_decimal("100"), hash_decimal("1.00"));
    }
}
