//! The source for a table with no key. A read is a sequential scan in one statement, so it sees one snapshot.
//!
//! An item's key is its row number and a cumulative checksum of the rows through that row. A later read starts from the
//! first row again and verifies the checksums in its bounds. If they match, the rows before the bounds are exactly
//! those that were already read, so each row is read once. If they do not, the read fails.

use std::mem::take;

use async_trait::async_trait;
use chunkline_connector::source::{BATCH_BYTES, Source};
use chunkline_core::bounds::Bounds;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Columns, Item, Key, Value, encode_hash_key};
use chunkline_database::{Access, Database, Relation};
use futures::TryStreamExt;
use tokio::sync::mpsc;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::paging::MAX_ITEMS_PER_BATCH;

pub(super) struct KeylessSource {
    pub database: Database,
    pub relation: Relation,
    /// Describes the table and its URL as written in the job file.
    pub origin: String,
}

#[async_trait]
impl Source for KeylessSource {
    fn columns(&self) -> &Columns {
        &self.relation.columns
    }

    fn identity(&self) -> String {
        format!("{}, with no key", self.origin)
    }

    fn key_name(&self) -> String {
        "row, checksum".to_owned()
    }

    fn relation(&self) -> Option<(&Database, &Relation)> {
        Some((&self.database, &self.relation))
    }

    async fn count(&self) -> Result<u64> {
        self.database.count_rows(&self.relation).await
    }

    async fn read(&self, bounds: &Bounds, sender: mpsc::Sender<Vec<Item>>) -> Result<()> {
        let result = self.read_rows(bounds, &sender).await;
        result.map_err(|error| error.at(format!("cannot read {}", self.origin)))
    }
}

impl KeylessSource {
    async fn read_rows(&self, bounds: &Bounds, sender: &mpsc::Sender<Vec<Item>>) -> Result<()> {
        let (expected_keys, is_open_ended): (Vec<_>, _) = match bounds {
            Bounds::Range { after, through, .. } => {
                (after.iter().chain(through).collect(), through.is_none())
            }
            Bounds::Keys(keys) => (keys.iter().collect(), false),
        };
        let mut is_in_range = matches!(bounds, Bounds::Range { after: None, .. });
        let mut expected_keys = expected_keys.into_iter().peekable();

        let mut select = self.relation.select(0..self.relation.columns.len());
        select.push_scan_order();
        let mut connection = self.database.acquire_connection(Access::Read).await?;
        let mut rows = connection.select(&select).await?;
        let (mut row_number, mut checksum) = (0_i64, 0);
        let (mut batch, mut batch_bytes) = (Vec::new(), 0);
        while is_open_ended || expected_keys.peek().is_some() {
            let Some(mut row) = rows.try_next().await? else { break };
            row_number += 1;
            checksum = xxh3_64_with_seed(&encode_hash_key(&row), checksum);
            let key =
                Key([row_number, checksum.cast_signed()].map(Value::from).into_iter().collect());
            let expected_key =
                expected_keys.next_if(|expected| expected.0.first() == key.0.first());
            if expected_key.is_some_and(|expected| *expected != key) {
                return Err(build_source_changed_error());
            }
            let is_selected = match bounds {
                Bounds::Range { .. } => is_in_range,
                Bounds::Keys(_) => expected_key.is_some(),
            };
            is_in_range |= expected_key.is_some();
            if !is_selected {
                continue;
            }
            self.relation.restore_types(&mut row);
            let item = Item { key, row: Ok(row), digest: 0 };
            batch_bytes += item.size();
            batch.push(item);
            if batch.len() == MAX_ITEMS_PER_BATCH || batch_bytes >= BATCH_BYTES {
                batch_bytes = 0;
                if sender.send(take(&mut batch)).await.is_err() {
                    return Ok(());
                }
            }
        }
        drop(rows);
        if expected_keys.peek().is_some() {
            return Err(build_source_changed_error());
        }
        if is_open_ended {
            connection.end_select().await?;
        }
        if !batch.is_empty() {
            let _ = sender.send(batch).await;
        }
        Ok(())
    }
}

fn build_source_changed_error() -> Error {
    Error::fatal(
        "its rows have changed since the step started, and without a key the rows that were already read cannot be \
         identified. Undo the change, or cancel the run, remove its rows from the sink and use `run --again`",
    ).with_code("keyless_source_changed")
}
