//! Hashes that are identical in every process, for use as ledger keys and as identifiers sent to an API.

use serde::Serialize;
use xxhash_rust::xxh3::xxh3_128;

pub fn compute_stable_hash(value: &impl Serialize) -> u128 {
    xxh3_128(&rmp_serde::to_vec(value).expect("writing to memory cannot fail"))
}
