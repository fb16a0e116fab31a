//! Tracks each item's first run: the run of an incremental step that first attempted the item.
//!
//! An item's row IDs, and therefore its idempotency keys and cached responses, derive from that run. The ledger record
//! that names the run is deleted when the item is written, so that a new item with the same source key gets new
//! idempotency keys.

use std::collections::BTreeMap;

use chunkline_api_client::{Calls, RecordOwner, RecordUse, compress, decompress};
use chunkline_core::error::Result;
use chunkline_core::hash::compute_stable_hash;
use chunkline_ledger::MAX_IDENTITY_KEY;

use crate::pipeline::{FirstRun, RowBatch};

/// How the items of one incremental step are identified across runs.
#[derive(Clone, Copy)]
pub struct FirstRuns {
    /// A hash of the job, the step and its source.
    pub namespace: u128,
    /// Whether the step sends a request that is not idempotent.
    pub has_writes: bool,
    /// Whether later runs read written items again, as with `by = "version"`.
    pub rereads_items: bool,
    /// Whether each key starts with the item's position in a listing, which differs between runs.
    pub is_listing: bool,
}

impl FirstRuns {
    /// Sets `batch.first_runs` from the ledger's first-run records. An item with no record gets the current run.
    pub async fn assign_to_items(&self, batch: &mut RowBatch, calls: &Calls) -> Result<()> {
        batch.ignores_key_position = self.is_listing;
        let header = &batch.header;
        let current_run =
            FirstRun { run: header.run.clone(), step: header.step, poll_counts: BTreeMap::new() };
        let mut first_runs = vec![current_run; batch.item_count()];
        let records = self.list_records(batch);
        let contents =
            calls.load_records(records.iter().map(|(_, record)| record.key).collect()).await?;
        for ((item_index, record), content) in records.iter().zip(&contents) {
            calls.items.add_record_use(*record);
            if let Some(first_run) = content.as_deref().and_then(decompress) {
                first_runs[*item_index] = first_run;
            }
        }
        let missing_records =
            records.iter().zip(&contents).filter(|(_, content)| content.is_none());
        let new_records = missing_records
            .map(|((item_index, record), _)| (record.key, compress(&first_runs[*item_index])))
            .collect();
        batch.first_runs = first_runs;
        calls.save_records(new_records).await
    }

    /// Returns (item index, first-run record) pairs. Each item has one record keyed by its source key.
    ///
    /// If `rereads_items` is set, each item has a second record, keyed by its source key and row content. That record
    /// takes precedence and is kept after the write, so a request is sent again only if the row has changed.
    fn list_records(&self, batch: &RowBatch) -> Vec<(usize, RecordUse)> {
        let key_records = (0..batch.item_count()).map(|item_index| {
            let owner = match self.rereads_items {
                true => RecordOwner::Retry(item_index),
                false => RecordOwner::Item(item_index),
            };
            let key = compute_stable_hash(&(self.namespace, batch.get_stable_key(item_index)))
                & MAX_IDENTITY_KEY;
            (item_index, RecordUse { key, owner, is_write: self.has_writes })
        });
        let rows = batch.item_indexes().iter().zip(batch.rows()).filter(|_| self.rereads_items);
        let content_records = rows.map(|(&item_index, row)| {
            let key = compute_stable_hash(&(self.namespace, batch.get_stable_key(item_index), row))
                & MAX_IDENTITY_KEY;
            (
                item_index,
                RecordUse { key, owner: RecordOwner::Item(item_index), is_write: self.has_writes },
            )
        });
        key_records.chain(content_records).collect()
    }
}
