//! Keyset pagination over the items within given bounds.

use std::time::Duration;

use chunkline_connector::source::{BATCH_BYTES, Source};
use chunkline_core::bounds::ModuloPartition;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Item, ItemVersion, Key, Row, Value, estimate_size};
use chunkline_database::{Access, Select};
use futures::TryStreamExt;
use tokio::sync::mpsc;
use tokio::sync::mpsc::error::SendTimeoutError;

use super::consume::compute_version;
use super::{SqlSource, extract_key};

/// The page size starts at this row count and grows while there is no backpressure. If the key has no index, each page
/// query sorts the table, so larger pages need a few sorts in total instead of one per chunk.
const INITIAL_PAGE_ROWS: usize = 20_001;
const PAGE_GROWTH_FACTOR: usize = 4;

/// A page is abandoned if sending a batch blocks for this long, so that a slow step holds no snapshot open.
const SEND_TIMEOUT: Duration = Duration::from_secs(5);

/// The maximum number of items per batch. It is small enough that a batch is still in the CPU cache when it is
/// received.
pub(super) const MAX_ITEMS_PER_BATCH: usize = 500;
const KEYS_PER_QUERY: usize = 200;

/// The maximum key size, so that even a failed item's key fits in a message. It is far above any index's key size
/// limit.
const MAX_KEY_KIB: usize = 64;

enum PageEnd {
    /// There is nothing more to read. Holds the page's last key, unless the page was empty.
    Last(Option<Key>),
    /// The receiver was dropped.
    Cancelled,
    /// The page reached its row limit. Holds the last key that was sent.
    Full(Key),
    /// The page was abandoned after `SEND_TIMEOUT`. Holds the last key that was sent.
    Stalled(Key),
}

impl SqlSource {
    pub(super) async fn read_range(
        &self,
        mut after: Option<Key>,
        through: Option<&Key>,
        modulo_partition: Option<ModuloPartition>,
        sender: &mpsc::Sender<Vec<Item>>,
    ) -> Result<()> {
        let mut limit = INITIAL_PAGE_ROWS;
        loop {
            let mut select = self.select_items();
            self.push_range_condition(&mut select, after.as_ref(), through, modulo_partition);
            select.push_clause(&format!("ORDER BY {} LIMIT {limit}", self.format_key_columns()));
            (after, limit) = match self.read_page(&select, Some(limit), sender).await? {
                PageEnd::Cancelled => return Ok(()),
                PageEnd::Last(Some(last_key)) if Some(&last_key) == through => return Ok(()),
                PageEnd::Last(_) => return self.verifier.verify_read(&self.samplers).await,
                PageEnd::Full(last_key) => (Some(last_key), limit * PAGE_GROWTH_FACTOR),
                PageEnd::Stalled(last_key) => (Some(last_key), INITIAL_PAGE_ROWS),
            };
        }
    }

    pub(super) async fn read_keys(
        &self,
        keys: &[Key],
        sender: &mpsc::Sender<Vec<Item>>,
    ) -> Result<()> {
        for keys in keys.chunks(KEYS_PER_QUERY) {
            let mut select = self.select_items();
            let condition = select.match_keys(&self.key_column_indexes, keys);
            select
                .push_clause(&format!("WHERE {condition} ORDER BY {}", self.format_key_columns()));
            self.read_page(&select, None, sender).await?;
        }
        Ok(())
    }

    /// Sends the rows of `select` to `sender` in batches. If the page reaches `limit` rows, the last one is not sent:
    /// it is only a lookahead, which detects a duplicate key across two pages.
    async fn read_page(
        &self,
        select: &Select<'_>,
        limit: Option<usize>,
        sender: &mpsc::Sender<Vec<Item>>,
    ) -> Result<PageEnd> {
        let mut connection = self.database.acquire_connection(Access::Read).await?;
        let mut rows = connection.select(select).await?;
        let (mut batch, mut batch_bytes, mut row_count, mut is_full) =
            (Vec::<Item>::new(), 0, 0, false);
        while let Some(row) = rows.try_next().await? {
            let item = self.build_item(row, batch.last())?;
            row_count += 1;
            is_full = Some(row_count) == limit;
            if is_full {
                continue;
            }
            if batch.len() == MAX_ITEMS_PER_BATCH || batch_bytes >= BATCH_BYTES {
                let last_key = batch[batch.len() - 1].key.clone();
                let full_batch =
                    std::mem::replace(&mut batch, Vec::with_capacity(MAX_ITEMS_PER_BATCH));
                batch_bytes = 0;
                match sender
                    .send_timeout(
                        full_batch,
                        if limit.is_some() { SEND_TIMEOUT } else { Duration::MAX },
                    )
                    .await
                {
                    Ok(()) => {}
                    Err(SendTimeoutError::Closed(_)) => return Ok(PageEnd::Cancelled),
                    Err(SendTimeoutError::Timeout(full_batch)) => {
                        drop(rows);
                        drop(connection);
                        return Ok(sender
                            .send(full_batch)
                            .await
                            .map_or(PageEnd::Cancelled, |()| PageEnd::Stalled(last_key)));
                    }
                }
            }
            batch_bytes += item.size();
            batch.push(item);
        }
        drop(rows);
        connection.end_select().await?;

        let Some(last_key) = batch.last().map(|item| item.key.clone()) else {
            return Ok(PageEnd::Last(None));
        };
        Ok(match sender.send(batch).await {
            Ok(()) if is_full => PageEnd::Full(last_key),
            Ok(()) => PageEnd::Last(Some(last_key)),
            Err(_) => PageEnd::Cancelled,
        })
    }

    fn build_item(&self, mut row: Row, previous_item: Option<&Item>) -> Result<Item> {
        let ItemVersion { key, digest } = match self.consumes_items() {
            true => compute_version(&row, &self.key_column_indexes),
            false => ItemVersion { key: extract_key(&row, &self.key_column_indexes), digest: 0 },
        };
        if previous_item.is_some_and(|previous_item| previous_item.key == key)
            || key.0.iter().any(Value::is_null)
        {
            return Err(self.build_invalid_key_error(&key));
        }
        if estimate_size(&key.0) > MAX_KEY_KIB << 10 {
            return Err(Error::fatal(format!(
                "the key `{}` is over the limit of {MAX_KEY_KIB} KiB in one row; name other columns in `key`",
                self.key_name()
            )));
        }
        self.relation.restore_types(&mut row);
        Ok(Item { key, row: Ok(row), digest })
    }

    fn select_items(&self) -> Select<'_> {
        self.relation.select(0..self.columns().len())
    }
}
