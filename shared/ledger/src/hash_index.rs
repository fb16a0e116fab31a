//! A set of hashes with bounded memory use. It spills to disk.

use std::collections::HashSet;

use chunkline_core::error::{Error, Result};
use itertools::Itertools;
use rusqlite::Connection;

/// The most entries that a hash table of 2^18 slots holds without growing, which is about 4 MiB.
const MAX_BUFFERED_HASHES: usize = (1 << 18) / 8 * 7;

/// 4 MiB. The false positive rate is about 0.1% at a million hashes, and a false positive costs one lookup.
const BLOOM_FILTER_WORDS: usize = 1 << 19;

/// Recent hashes are in a hash table, and older ones in a temporary SQLite database. A Bloom filter avoids most lookups
/// in that database.
#[derive(Default)]
pub struct HashIndex {
    buffer: HashSet<u128>,
    spilled: Option<SpilledHashes>,
}

struct SpilledHashes {
    bloom_filter: Vec<u64>,
    connection: Connection,
}

impl HashIndex {
    /// Adds `hash`, and returns whether it is new.
    pub fn insert(&mut self, hash: u128) -> Result<bool> {
        self.try_insert(hash).map_err(|error| {
            Error::fatal(format!("cannot use the temporary index of a listing's keys: {error}"))
                .with_source(error)
        })
    }

    fn try_insert(&mut self, hash: u128) -> rusqlite::Result<bool> {
        if let Some(spilled) = &self.spilled
            && spilled.contains(hash)?
        {
            return Ok(false);
        }
        let is_new = self.buffer.insert(hash);
        if self.buffer.len() == MAX_BUFFERED_HASHES {
            let spilled = match &mut self.spilled {
                Some(spilled) => spilled,
                None => self.spilled.insert(SpilledHashes::open()?),
            };
            spilled.add_hashes(self.buffer.drain().sorted_unstable())?;
        }
        Ok(is_new)
    }
}

impl SpilledHashes {
    fn open() -> rusqlite::Result<Self> {
        let connection = Connection::open("")?;
        connection.execute_batch(
            "PRAGMA journal_mode = OFF; CREATE TABLE hashes (hash BLOB PRIMARY KEY) WITHOUT ROWID",
        )?;
        Ok(Self { bloom_filter: vec![0; BLOOM_FILTER_WORDS], connection })
    }

    fn contains(&self, hash: u128) -> rusqlite::Result<bool> {
        let (index, mask) = locate_in_filter(hash);
        Ok(self.bloom_filter[index] & mask == mask
            && self
                .connection
                .prepare_cached("SELECT 1 FROM hashes WHERE hash = ?1")?
                .exists([hash.to_be_bytes()])?)
    }

    fn add_hashes(&mut self, hashes: impl Iterator<Item = u128>) -> rusqlite::Result<()> {
        let transaction = self.connection.transaction()?;
        let mut insert = transaction.prepare("INSERT INTO hashes VALUES (?1)")?;
        for hash in hashes {
            let (index, mask) = locate_in_filter(hash);
            self.bloom_filter[index] |= mask;
            insert.execute([hash.to_be_bytes()])?;
        }
        drop(insert);
        transaction.commit()
    }
}

/// Returns the index of a word of the Bloom filter, and the bits of `hash` in that word.
fn locate_in_filter(hash: u128) -> (usize, u64) {
    let mask = (0..4).fold(0, |mask, index| mask | 1 << (hash >> (6 * index) & 63));
    ((hash >> 64) as usize % BLOOM_FILTER_WORDS, mask)
}

#[cfg(test)]
mod tests {
    use xxhash_rust::xxh3::xxh3_128;

    use super::*;

    #[test]
    fn a_duplicate_hash_is_detected_after_a_spill_to_disk() {
        let hashes = (0..MAX_BUFFERED_HASHES + 5000).map(|index| xxh3_128(&index.to_le_bytes()));
        let mut index = HashIndex::default();
        assert!(hashes.clone().all(|hash| index.insert(hash).unwrap()));
        assert_eq!(index.buffer.len(), 5000);
        assert!(hashes.step_by(97).all(|hash| !index.insert(hash).unwrap()));
    }
}
