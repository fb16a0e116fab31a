//! Deterministic pseudorandom numbers.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

/// Returns a pseudorandom number in `0.0..1.0` that depends only on `seed`.
pub fn hash_to_unit_interval(seed: impl Hash) -> f64 {
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(seed);
    f64::from(hash as u32) / (f64::from(u32::MAX) + 1.0)
}
