//! The `incremental` setting, and the trait for sources that delete or mark processed items.

use std::time::Duration;

use async_trait::async_trait;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{ItemVersion, Key};
use chunkline_database::Transaction;
use chunkline_job::duration;
use chunkline_ledger::Attempt;
use futures::future::BoxFuture;
use schemars::JsonSchema;
use serde::Deserialize;

use super::VersionDistance;

/// A source that can delete or mark the items that a step has written.
#[async_trait]
pub trait Consumable: Send + Sync {
    /// Durably deletes or marks the `items` that are unchanged since they were read, and returns the keys of the
    /// conflicts: the items that another writer has changed, deleted or marked. An implementation awaits
    /// `record_attempt` before it writes, so that it can detect a repeated attempt and stay idempotent.
    async fn consume(
        &self,
        items: &[ItemVersion],
        record_attempt: BoxFuture<'_, Result<Attempt>>,
    ) -> Result<Vec<Key>>;

    /// Whether the items are in the ledger's database, so that [`Self::consume_in_transaction`] is used instead.
    fn is_in_ledger_database(&self) -> bool {
        false
    }

    /// Locks the items until `transaction` ends, and returns the indexes of those that have changed, or have been
    /// deleted or marked, since they were read. The commit transaction calls this method before writing to the sink.
    async fn lock_and_find_changed(
        &self,
        _transaction: &mut Transaction,
        _items: &[ItemVersion],
    ) -> Result<Vec<usize>> {
        Ok(Vec::new())
    }

    /// Deletes or marks the items with `keys` in `transaction`, and returns the number of rows affected.
    async fn consume_in_transaction(
        &self,
        _transaction: &mut Transaction,
        _keys: &[&Key],
    ) -> Result<u64> {
        Err(Error::fatal("the source is not in the ledger's database"))
    }
}

/// How a run records its progress, so that the next run does not read the same items.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(tag = "by", rename_all = "lowercase", deny_unknown_fields)]
pub enum Incremental {
    Delete {
        /// Also delete the items that are filtered out. By default they stay in the source.
        #[serde(default)]
        consume_filtered: bool,
    },
    Mark {
        /// Also mark the items that are filtered out. By default they stay unmarked.
        #[serde(default)]
        consume_filtered: bool,
        field: String,
        /// The value of `field` in an unread item. The default is null or a missing field.
        #[schemars(with = "Option<serde_json::Value>")]
        from: Option<toml::Value>,
        /// The value of `field` in a processed item.
        #[schemars(with = "serde_json::Value")]
        to: toml::Value,
    },
    Time {
        field: String,
        /// How far behind the source's clock a run stops, such as "5min".
        #[serde(deserialize_with = "duration")]
        #[schemars(with = "String")]
        lag: Duration,
        /// How far before the last window's end a run checks for late items, such as "1d". By default there is no limit.
        #[serde(default, deserialize_with = "deserialize_some_duration")]
        #[schemars(with = "Option<String>")]
        look_back: Option<Duration>,
    },
    /// For a table whose rows are updated, into an `upsert` sink.
    Version {
        /// A time or an integer that increases whenever its row changes.
        field: String,
        /// How far below the last run's greatest version a run starts. The default is "5min" for a time, and 0 for an integer.
        overlap: Option<VersionDistance>,
        /// How far below the last run's greatest version a run checks for changed items. By default there is no limit.
        look_back: Option<VersionDistance>,
    },
}

fn deserialize_some_duration<'de, D: serde::Deserializer<'de>>(
    input: D,
) -> Result<Option<Duration>, D::Error> {
    duration(input).map(Some)
}

impl Incremental {
    /// Whether items are deleted or marked.
    pub fn consumes(&self) -> bool {
        matches!(self, Self::Delete { .. } | Self::Mark { .. })
    }

    pub fn consumes_filtered(&self) -> bool {
        matches!(
            self,
            Self::Delete { consume_filtered: true } | Self::Mark { consume_filtered: true, .. }
        )
    }
}

impl std::fmt::Display for Incremental {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Delete { .. } => formatter.write_str("deleting what it consumes"),
            Self::Mark { field, from: Some(from), to, .. } => {
                write!(formatter, "marking {field} from {from} to {to}")
            }
            Self::Mark { field, from: None, to, .. } => {
                write!(formatter, "marking {field} from null to {to}")
            }
            Self::Time { field, .. } => write!(formatter, "going on by the time in {field}"),
            Self::Version { field, .. } => write!(formatter, "going on by the version in {field}"),
        }
    }
}
