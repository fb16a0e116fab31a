//! Groups a stream of items into chunks, with limits on the item count and the size in bytes.

use chunkline_core::item::{Item, Key};
use chunkline_core::message::{Payload, reject_if_oversized};

/// Large enough for 20,000 typical rows, and small enough for a consumer to hold several chunks in memory.
pub const MAX_CHUNK_BYTES: usize = 4 << 20;

pub struct EncodedChunk {
    pub payload: Payload,
    /// The last item's key.
    pub last_key: Key,
}

pub struct Chunker {
    max_items: u32,
    max_bytes: usize,
    payload: Payload,
    /// The in-memory size of the items in `payload`, which exceeds their encoded size.
    byte_count: usize,
    last_key: Option<Key>,
}

impl Chunker {
    pub fn new(max_items: u32, max_bytes: usize) -> Self {
        Self { max_items, max_bytes, payload: Payload::default(), byte_count: 0, last_key: None }
    }

    /// Appends `items`, and returns the chunks that became full.
    pub fn add_items(&mut self, items: Vec<Item>) -> Vec<EncodedChunk> {
        let mut full_chunks = Vec::new();
        for mut item in items {
            let size = reject_if_oversized(&mut item);
            if self.byte_count + size > self.max_bytes {
                full_chunks.extend(self.finish_chunk());
            }
            self.payload.push(&item);
            (self.byte_count, self.last_key) = (self.byte_count + size, Some(item.key));
            if self.payload.item_count() == self.max_items {
                full_chunks.extend(self.finish_chunk());
            }
        }
        full_chunks
    }

    /// Returns the current partial chunk, or `None` if it is empty.
    pub fn finish_chunk(&mut self) -> Option<EncodedChunk> {
        let last_key = self.last_key.take()?;
        // Preallocate the size of this chunk, plus an eighth, plus 256 bytes for the header.
        let next_payload = Payload::with_capacity(self.payload.size() / 8 * 9 + 256);
        self.byte_count = 0;
        Some(EncodedChunk { payload: std::mem::replace(&mut self.payload, next_payload), last_key })
    }
}

#[cfg(test)]
mod tests {
    use chunkline_core::bounds::Bounds;
    use chunkline_core::message::MAX_ITEM_BYTES;
    use rand::prelude::*;

    use super::*;

    fn chunk_items(mut chunker: Chunker, sizes: &[usize]) -> Vec<(u32, String)> {
        let build_item = |(size, key): (&usize, i64)| Item {
            key: key.into(),
            row: Ok(vec![vec![0; *size].into()]),
            digest: 0,
        };
        let chunks = chunker
            .add_items(sizes.iter().zip(1..).map(build_item).collect())
            .into_iter()
            .chain(chunker.finish_chunk());
        chunks
            .inspect(|chunk| assert!(chunk.payload.size() <= MAX_ITEM_BYTES))
            .map(|chunk| (chunk.payload.item_count(), chunk.last_key.to_string()))
            .collect()
    }

    #[test]
    fn chunks_respect_item_and_byte_limits() {
        let to_expected = |chunks: &[(u32, &str)]| {
            chunks
                .iter()
                .map(|(item_count, key)| (*item_count, key.to_string()))
                .collect::<Vec<_>>()
        };
        assert_eq!(
            chunk_items(Chunker::new(2, 1000), &[1; 5]),
            to_expected(&[(2, "2"), (2, "4"), (1, "5")])
        );
        assert_eq!(
            chunk_items(Chunker::new(9, 1000), &[400, 400, 400, 5000, 1]),
            to_expected(&[(2, "2"), (1, "3"), (1, "4"), (1, "5")])
        );
        assert_eq!(
            chunk_items(Chunker::new(9, 1000), &[1, MAX_ITEM_BYTES, 1]),
            to_expected(&[(3, "3")])
        );
    }

    #[test]
    fn split_bounds_cover_each_item_once_and_match_chunk_counts() {
        for seed in 0..200 {
            let random = &mut StdRng::seed_from_u64(seed);
            let numbers: Vec<i64> = (-50..50).filter(|_| random.random()).collect();
            let build_item = |number: &i64| Item {
                key: (*number).into(),
                row: Ok(vec![vec![0; random.random_range(0..300)].into()]),
                digest: 0,
            };
            let items: Vec<_> = numbers.iter().map(build_item).collect();
            let mut chunker = Chunker::new(random.random_range(1..9), random.random_range(1..2000));
            let batches = items.chunks(random.random_range(1..30));
            let mut chunks: Vec<_> =
                batches.flat_map(|batch| chunker.add_items(batch.to_vec())).collect();
            chunks.extend(chunker.finish_chunk());
            let split_keys: Vec<_> =
                chunks[..chunks.len() - 1].iter().map(|chunk| chunk.last_key.clone()).collect();

            let parse_key = |key: &Key| key.to_string().parse::<i64>().unwrap();
            let list_numbers_in = |subrange: &Bounds| match subrange {
                Bounds::Keys(keys) => keys.iter().map(parse_key).collect::<Vec<_>>(),
                Bounds::Range { after, through, .. } => {
                    let first = after.as_ref().map_or(i64::MIN, |after| parse_key(after) + 1);
                    let range = first..=through.as_ref().map_or(i64::MAX, parse_key);
                    numbers.iter().copied().filter(|number| range.contains(number)).collect()
                }
            };
            for bounds in [
                Bounds::range(None, None),
                Bounds::range(Some((-51).into()), Some(50.into())),
                Bounds::Keys(items.iter().map(|item| item.key.clone()).collect()),
            ] {
                let subranges: Vec<_> =
                    bounds.split_after(&split_keys).iter().map(list_numbers_in).collect();
                assert_eq!(subranges.concat(), numbers, "seed {seed}");
                let sizes = subranges.iter().map(|subrange| subrange.len() as u32);
                assert!(
                    sizes.eq(chunks.iter().map(|chunk| chunk.payload.item_count())),
                    "seed {seed}"
                );
            }
        }
    }
}
