//! The time or version range that one run reads from an incremental source.

use std::fmt;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Window {
    Time(TimeWindow),
    /// The items whose version is null or at least `min_version`; all items if that is `None`.
    /// A version that is a time is in milliseconds since 1970.
    Version {
        min_version: Option<i64>,
    },
}

/// The version of an item.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Version {
    Integer(i64),
    Time(DateTime<Utc>),
}

impl Version {
    /// Converts the version to the unit of `min_version` in [`Window::Version`], rounding down.
    pub fn to_bound(self) -> i64 {
        match self {
            Self::Integer(version) => version,
            Self::Time(time) => time.timestamp_millis(),
        }
    }
}

/// The times greater than `after` and at most `through`. Both bounds are whole milliseconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimeWindow {
    pub after: Option<DateTime<Utc>>,
    pub through: DateTime<Utc>,
}

impl fmt::Display for TimeWindow {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.after.iter().try_for_each(|after| write!(out, "after {after} and "))?;
        write!(out, "up to {}", self.through)
    }
}

/// An order-independent checksum of a set of keys. The checksums of disjoint sets add up to that of their union.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyChecksum {
    pub key_count: u64,
    /// The sum of the keys' hashes, modulo 2^64. The hash function depends on the database.
    pub hash_sum: u64,
}

impl std::ops::Add for KeyChecksum {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            key_count: self.key_count + other.key_count,
            hash_sum: self.hash_sum.wrapping_add(other.hash_sum),
        }
    }
}
