//! Which of a batch's saved responses and records are kept after it commits.

use std::collections::HashSet;

use chunkline_api_client::{RecordOwner, RecordUse, compress};
use itertools::Itertools;

use super::dependencies::CallerSet;
use super::row_batch::RowBatch;

/// Which items, besides the failed and deferred ones, later runs read again.
#[derive(Clone, Copy)]
pub enum Reread<'a> {
    None,
    /// All items except the consumed ones, whose indexes this holds in ascending order.
    Unconsumed(&'a [usize]),
    All,
}

impl RowBatch {
    /// Whether a retry or a later run reuses the response of `processor` for `item`, or of any processor if that is
    /// `None`. Read requests whose responses left an item unconsumed must be repeated, so that a job that polls for a
    /// status receives the new status.
    fn reuses_response(
        &self,
        item: usize,
        processor: Option<usize>,
        is_write: bool,
        reread: Reread<'_>,
    ) -> bool {
        let is_independent = |callers: &CallerSet| {
            processor.map_or(!callers.is_empty(), |processor| callers.contains(&processor))
        };
        self.is_retried(item)
            || match reread {
                Reread::None => false,
                Reread::Unconsumed(consumed) => {
                    consumed.binary_search(&item).is_err()
                        && (is_write
                            || self.changed_items.contains(&item)
                            || self.independent_callers.get(&item).is_some_and(is_independent))
                }
                Reread::All => true,
            }
    }

    /// Returns the records to save for the commands' outputs that are needed after this batch has committed.
    pub fn list_output_records(&self, reread: Reread<'_>) -> Vec<(u128, Vec<u8>)> {
        self.outputs
            .iter()
            .filter(|pending| {
                self.reuses_response(
                    pending.item_index,
                    Some(pending.processor_index),
                    false,
                    reread,
                )
            })
            .map(|pending| pending.output.to_record())
            .collect()
    }

    /// Returns the first-run records to replace: those that are kept while one of their item's responses is discarded.
    /// Each has an incremented poll count, since an API would replay its old response to a repeated idempotency key.
    pub fn list_polled_records(&self, reread: Reread<'_>) -> Vec<(u128, Vec<u8>)> {
        let Reread::Unconsumed(_) = reread else { return Vec::new() };
        let polled_calls = self.records.iter().filter_map(|record| match record.owner {
            RecordOwner::Call { item, processor } => {
                (!self.reuses_response(item, Some(processor), record.is_write, reread))
                    .then_some((item, processor))
            }
            _ => None,
        });
        let polled_processors = polled_calls.unique().into_group_map();
        let update_record = |record: &RecordUse| {
            let RecordOwner::Item(item) = record.owner else { return None };
            let processors = polled_processors
                .get(&item)
                .filter(|_| self.reuses_response(item, None, record.is_write, reread))?;
            let mut first_run = self.first_runs[item].clone();
            for processor in processors {
                *first_run.poll_counts.entry(*processor).or_default() += 1;
            }
            Some((record.key, compress(&first_run)))
        };
        self.records.iter().filter_map(update_record).collect()
    }

    /// Returns the keys of the records that are not needed after this batch has committed.
    pub fn list_obsolete_records(&self, reread: Reread<'_>) -> Vec<u128> {
        let is_needed = |record: &&RecordUse| match record.owner {
            RecordOwner::Item(item) => self.reuses_response(item, None, record.is_write, reread),
            RecordOwner::Call { item, processor } => {
                self.reuses_response(item, Some(processor), record.is_write, reread)
            }
            RecordOwner::Retry(item) => self.is_retried(item),
            RecordOwner::Chunk => false,
            RecordOwner::OtherChunk => true,
        };
        let needed_keys: HashSet<_> =
            self.records.iter().filter(is_needed).map(|record| record.key).collect();
        self.records
            .iter()
            .map(|record| record.key)
            .filter(|key| !needed_keys.contains(key))
            .unique()
            .collect()
    }
}
