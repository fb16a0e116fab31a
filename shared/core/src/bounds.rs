//! The keys of the items in a chunk.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::item::Key;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Bounds {
    /// The keys greater than `after` and at most `through`. `None` means unbounded on that side.
    Range { after: Option<Key>, through: Option<Key>, residue: Option<ModuloPartition> },
    /// An explicit list of keys, in source order, for retrying failed items.
    Keys(Vec<Key>),
}

/// Selects the integer keys for which `key.rem_euclid(modulo) == remainder`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModuloPartition {
    pub modulo: u32,
    pub remainder: u32,
}

impl Bounds {
    pub fn range(after: Option<Key>, through: Option<Key>) -> Self {
        Self::Range { after, through, residue: None }
    }

    /// Splits these bounds after each of `last_keys`, and returns the parts in order. The final part has the remaining
    /// keys.
    pub fn split_after(&self, last_keys: &[Key]) -> Vec<Self> {
        match self {
            Self::Range { after, through, residue } => {
                let split_keys = last_keys.iter().cloned().map(Some);
                let endpoints =
                    [after.clone()].into_iter().chain(split_keys).chain([through.clone()]);
                endpoints
                    .tuple_windows()
                    .map(|(after, through)| Self::Range { after, through, residue: *residue })
                    .collect()
            }
            Self::Keys(keys) => keys
                .split_inclusive(|key| last_keys.contains(key))
                .map(|keys| Self::Keys(keys.to_vec()))
                .collect(),
        }
    }
}

impl std::fmt::Display for Bounds {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Range { after, through, .. } => {
                let endpoints = [("after", after), ("up to", through)];
                let endpoints = endpoints
                    .iter()
                    .filter_map(|(label, key)| Some(format!("{label} {}", key.as_ref()?)));
                write!(out, "{}", endpoints.format(", "))
            }
            Self::Keys(keys) => write!(out, "{}", keys.iter().take(10).format("; ")),
        }
    }
}
