//! The trait and types for sources that are incremental by time or by version.

use std::time::Duration;

use async_trait::async_trait;
use chrono::{DateTime, TimeDelta, Utc};
use chrono_tz::Tz;
use chunkline_core::error::Result;
use chunkline_core::item::{Key, Value};
use chunkline_core::window::{KeyChecksum, Version};
use chunkline_job::duration;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};

/// A duration such as "5min" for a version that is a time, or a number for one that is an integer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, JsonSchema)]
#[schemars(with = "serde_json::Value", extend("type" = ["string", "integer"]))]
pub enum VersionDistance {
    Duration(Duration),
    Count(u32),
}

impl<'de> Deserialize<'de> for VersionDistance {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let value = toml::Value::deserialize(input)?;
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        match text.parse() {
            Ok(count) => Ok(Self::Count(count)),
            Err(_) => duration(value).map(Self::Duration).map_err(de::Error::custom),
        }
    }
}

impl VersionDistance {
    /// Returns the `min_version` of a window that starts this far below `version`.
    pub fn subtract_from(self, version: Version) -> i64 {
        version.to_bound().saturating_sub(match self {
            Self::Duration(duration) => duration.as_millis().try_into().unwrap_or(i64::MAX),
            Self::Count(count) => count.into(),
        })
    }
}

/// An item's key and the value of its version field.
pub struct VersionedKey {
    pub key: Key,
    pub value: Value,
    /// `None` if `value` is null or is not a valid version, such as an infinite time.
    pub version: Option<Version>,
}

/// The queries with which a producer chooses the next window, and detects items that arrived late in an earlier one.
#[async_trait]
pub trait Windowed: Send + Sync {
    /// The time on the database's clock.
    async fn now(&self) -> Result<DateTime<Utc>>;

    /// Returns the checksum of the keys in the window.
    async fn compute_key_checksum(&self) -> Result<KeyChecksum>;

    /// Counts the items whose time is null, which no window includes.
    async fn count_null_times(&self) -> Result<u64>;

    /// Returns the first `limit` keys in the window that are greater than `after` and at most `through`.
    async fn list_keys(
        &self,
        after: Option<&Key>,
        through: Option<&Key>,
        limit: usize,
    ) -> Result<Vec<Key>>;

    /// Like [`Self::list_keys`], with the version of each key.
    async fn list_versions(
        &self,
        after: Option<&Key>,
        through: Option<&Key>,
        limit: usize,
    ) -> Result<Vec<VersionedKey>>;
}

/// Converts `instant` to the time that a zoneless column in `zone` holds, expressed as if it were UTC. An instant whose
/// local time occurs twice maps to the last minute before the repeated interval, so the result never decreases and a
/// window never ends inside that interval.
pub fn to_wall_clock(mut instant: DateTime<Utc>, zone: Tz) -> DateTime<Utc> {
    let to_local = |instant: DateTime<Utc>| instant.with_timezone(&zone).naive_local();
    let is_repeated = |instant| to_local(instant).and_local_timezone(zone).single().is_none();
    if is_repeated(instant) {
        instant -= TimeDelta::milliseconds(instant.timestamp_millis().rem_euclid(60_000) + 1);
        while is_repeated(instant) {
            instant -= TimeDelta::minutes(1);
        }
    }
    to_local(instant).and_utc()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_never_ends_inside_a_repeated_hour() {
        let format_wall_clock = |instant: &str| {
            to_wall_clock(instant.parse().unwrap(), Tz::America__New_York).naive_utc().to_string()
        };
        assert_eq!(format_wall_clock("2026-11-01T04:59:30Z"), "2026-11-01 00:59:30");
        assert_eq!(format_wall_clock("2026-11-01T05:30:10Z"), "2026-11-01 00:59:59.999");
        assert_eq!(format_wall_clock("2026-11-01T06:59:59Z"), "2026-11-01 00:59:59.999");
        assert_eq!(format_wall_clock("2026-11-01T07:00:00Z"), "2026-11-01 02:00:00");
    }
}
