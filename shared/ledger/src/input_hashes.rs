//! Hashes of the records that a step read. Pruning keeps them, since the records stay in the sink.

use chunkline_core::error::Result;
use chunkline_core::execution::StepExecutionId;
use chunkline_core::item::Columns;
use chunkline_database::arguments;

use crate::{Ledger, decode_msgpack, encode_msgpack};

/// The page that holds the names of the hashed columns. Hashes are in the pages from 1 on.
const COLUMNS_PAGE: i64 = 0;

/// A full page is 512 KiB, which fits MySQL's `max_allowed_packet` even when it is hex-encoded.
const HASHES_PER_PAGE: usize = 1 << 16;

impl Ledger {
    /// Replaces the hashes of `execution.step` with `hashes`, which cover `columns`.
    pub async fn record_input_hashes(
        &self,
        execution: &StepExecutionId,
        columns: &Columns,
        hashes: &[u64],
    ) -> Result<()> {
        let mut transaction = self.begin_fenced_transaction(execution).await?;
        let sql = "DELETE FROM chunkline_input_hashes WHERE run = $1 AND step = $2";
        transaction.execute(sql, &arguments![&execution.run, execution.step]).await?;
        let sql = "INSERT INTO chunkline_input_hashes VALUES ($1, $2, $3, $4)";
        let names = encode_msgpack(&Vec::from_iter(columns.names()));
        transaction
            .execute(sql, &arguments![&execution.run, execution.step, COLUMNS_PAGE, names])
            .await?;
        for (hashes, page) in hashes.chunks(HASHES_PER_PAGE).zip(COLUMNS_PAGE + 1..) {
            let content: Vec<u8> = hashes.iter().flat_map(|hash| hash.to_le_bytes()).collect();
            transaction
                .execute(sql, &arguments![&execution.run, execution.step, page, content])
                .await?;
        }
        transaction.commit().await
    }

    /// Returns the names of the columns that the step's hashes cover, or `None` if it has recorded no hashes.
    pub async fn get_hashed_columns(&self, run: &str, step: i64) -> Result<Option<Vec<String>>> {
        self.get_hash_page(run, step, COLUMNS_PAGE)
            .await?
            .as_deref()
            .map(decode_msgpack)
            .transpose()
    }

    /// Whether the step has recorded any of `hashes`, which are in ascending order. One page is in memory at a time.
    pub async fn has_any_input_hash(&self, run: &str, step: i64, hashes: &[u64]) -> Result<bool> {
        let mut page = COLUMNS_PAGE + 1;
        while let Some(content) = self.get_hash_page(run, step, page).await? {
            let mut recorded_hashes = content.as_chunks().0.iter().copied().map(u64::from_le_bytes);
            if recorded_hashes.any(|hash| hashes.binary_search(&hash).is_ok()) {
                return Ok(true);
            }
            page += 1;
        }
        Ok(false)
    }

    async fn get_hash_page(&self, run: &str, step: i64, page: i64) -> Result<Option<Vec<u8>>> {
        let sql =
            "SELECT content FROM chunkline_input_hashes WHERE run = $1 AND step = $2 AND page = $3";
        let record = self.database.fetch(sql, &arguments![run, step, page]).await?.pop();
        Ok(record.map(|(content,)| content))
    }
}
