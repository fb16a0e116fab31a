//! A chunk's rows between processing and commit, with the status of each item.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use chunkline_api_client::{PendingOutput, RecordUse};
use chunkline_connector::processor::Outcome;
use chunkline_connector::sink::{RowIds, Sink, SinkChunk};
use chunkline_core::bounds::Bounds;
use chunkline_core::error::{Error, Result};
use chunkline_core::hash::compute_stable_hash;
use chunkline_core::item::{Aggregation, Group, Item, ItemVersion, Key, Row};
use chunkline_core::message::{DeferralState, Header};
use chunkline_ledger::{Completion, Failure, ItemCounts};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::dependencies::CallerSet;

/// Error messages by item index.
pub type ItemErrors = BTreeMap<usize, String>;

/// The properties of a batch's chunk. The default describes a preview, which belongs to no run.
#[derive(Clone, Default)]
pub struct BatchHeader {
    pub run: String,
    pub step: i64,
    pub chunk: i64,
    /// The number of failed items that the chunk retries.
    pub retried: Option<u64>,
    pub bounds: Option<Bounds>,
    pub deferral: DeferralState,
}

impl From<&Header> for BatchHeader {
    fn from(header: &Header) -> Self {
        Self {
            run: header.execution.run.clone(),
            step: header.execution.step,
            chunk: header.chunk,
            retried: header.retried,
            bounds: header.bounds.clone(),
            deferral: header.deferral,
        }
    }
}

/// The run and step that first tried an item.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FirstRun {
    pub run: String,
    pub step: i64,
    /// The number of responses discarded so that a later run repeats the request, keyed by `CallingProcessor::index`.
    #[serde(default)]
    pub poll_counts: BTreeMap<usize, u64>,
}

/// The indexes of a chunk's items that had rows but were not written.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct WriteOutcome {
    pub failed: ItemErrors,
    /// Items to read and process again in a later chunk. Empty unless `DeferralState::is_allowed`.
    pub deferred: BTreeSet<usize>,
    /// Items that count as filtered, such as those whose rows a trigger discarded without an error.
    pub filtered: BTreeSet<usize>,
}

#[derive(Clone)]
pub struct RowBatch {
    pub header: BatchHeader,
    /// Each item's key and digest.
    items: Vec<(Key, u64)>,
    rows: Vec<Row>,
    /// For each row, the index of its item. Rows stay in item order.
    item_indexes: Vec<usize>,
    errors: ItemErrors,
    /// Items that a later chunk processes. This chunk's counts exclude them.
    deferred_items: BTreeSet<usize>,
    /// Items that count as filtered, and stay in the source even with `consume_filtered`.
    retained_items: BTreeSet<usize>,
    /// Items that have changed in the source since they were read. Each is also deferred or retained.
    pub(super) changed_items: BTreeSet<usize>,
    /// One entry per item if the step is incremental and has side effects. Otherwise it is empty.
    pub first_runs: Vec<FirstRun>,
    /// Whether [`Self::get_stable_key`] omits the first value of a key.
    pub ignores_key_position: bool,
    /// The cached responses and other records of the items' calls.
    pub records: Vec<RecordUse>,
    pub outputs: Arc<Vec<PendingOutput>>,
    /// Each item's row as it was read, unless that failed. Empty if the step has no reject table.
    pub source_rows: Arc<Vec<Option<Row>>>,
    /// For each item with a filtered row, the processors whose responses did not affect the filter's decision. Empty
    /// if `first_runs` is empty.
    pub(super) independent_callers: BTreeMap<usize, CallerSet>,
}

impl RowBatch {
    pub fn new(header: BatchHeader, items: Vec<Item>) -> Self {
        let capacity = items.len();
        let (rows, item_indexes) = (Vec::with_capacity(capacity), Vec::with_capacity(capacity));
        let mut batch = Self {
            header,
            items: Vec::with_capacity(capacity),
            rows,
            item_indexes,
            errors: ItemErrors::new(),
            deferred_items: BTreeSet::new(),
            retained_items: BTreeSet::new(),
            changed_items: BTreeSet::new(),
            first_runs: Vec::new(),
            ignores_key_position: false,
            records: Vec::new(),
            outputs: Arc::default(),
            source_rows: Arc::default(),
            independent_callers: BTreeMap::new(),
        };
        for (item_index, item) in items.into_iter().enumerate() {
            batch.items.push((item.key, item.digest));
            batch.record_outcome(item_index, item.row.map_or_else(Outcome::Reject, Outcome::Keep));
        }
        batch
    }

    pub fn rows(&self) -> &[Row] {
        &self.rows
    }

    /// The source key of the item at `index`.
    pub fn get_key(&self, index: usize) -> &Key {
        &self.items[index].0
    }

    pub fn item_count(&self) -> usize {
        self.items.len()
    }

    /// Removes and returns the rows, to pass to a processor. The processor's outcomes must be passed to
    /// [`Self::apply_processor_outcomes`].
    pub fn take_rows(&mut self) -> Vec<Row> {
        std::mem::take(&mut self.rows)
    }

    /// Records the items whose rows `outcomes` filter out. Call this before [`Self::apply_processor_outcomes`].
    pub fn record_filtered_items(
        &mut self,
        outcomes: &[Outcome],
        find_independent_callers: impl FnOnce() -> CallerSet,
    ) {
        if self.first_runs.is_empty() {
            return;
        }
        let callers = find_independent_callers();
        for (item, _) in
            self.item_indexes.iter().zip(outcomes).filter(|(_, outcome)| outcome.is_filtered())
        {
            let item_callers =
                self.independent_callers.entry(*item).or_insert_with(|| callers.clone());
            item_callers.retain(|caller| callers.contains(caller));
        }
    }

    pub fn apply_processor_outcomes(&mut self, outcomes: Vec<Outcome>) -> Result<()> {
        if outcomes.len() != self.item_indexes.len() {
            return Err(Error::fatal(format!(
                "a processor returned {} outcomes for {} rows; expected one outcome per row",
                outcomes.len(),
                self.item_indexes.len()
            )));
        }
        self.rows.reserve(outcomes.len());
        let item_indexes =
            std::mem::replace(&mut self.item_indexes, Vec::with_capacity(outcomes.len()));
        item_indexes
            .into_iter()
            .zip(outcomes)
            .for_each(|(item_index, outcome)| self.record_outcome(item_index, outcome));
        self.drop_rows_of_failed_items();
        Ok(())
    }

    fn record_outcome(&mut self, item_index: usize, outcome: Outcome) {
        match outcome {
            Outcome::Keep(row) => self.rows.push(row),
            Outcome::Expand(rows) => self.rows.extend(rows),
            Outcome::Skip => {}
            Outcome::Reject(message) => _ = self.errors.entry(item_index).or_insert(message),
        }
        self.item_indexes.resize(self.rows.len(), item_index);
    }

    /// Calls `update(item index, row)` on each row. An error fails the row's item.
    pub fn update_rows(&mut self, update: impl Fn(usize, &mut Row) -> Result<()>) {
        for (row, item_index) in self.rows.iter_mut().zip(&self.item_indexes) {
            if let Err(error) = update(*item_index, row) {
                self.errors.entry(*item_index).or_insert_with(|| error.to_string());
            }
        }
        self.drop_rows_of_failed_items();
    }

    /// Converts the rows to the types of `sink`. A row that does not convert fails its item.
    pub fn coerce_rows(&mut self, sink: &dyn Sink) {
        self.update_rows(|_, row| sink.coerce_row(row));
    }

    pub fn to_sink_chunk(&self) -> SinkChunk<'_> {
        SinkChunk {
            number: self.header.chunk,
            is_retry: self.header.retried.is_some(),
            deferral: self.header.deferral,
            items: &self.items,
            rows: &self.rows,
            item_indexes: &self.item_indexes,
            unwritten_items: self
                .deferred_items
                .iter()
                .chain(self.errors.keys())
                .copied()
                .collect(),
            row_ids: self,
        }
    }

    /// Drops the rows of the items in `outcome`, and records those items as failed, deferred or retained.
    pub fn apply_write_outcome(&mut self, outcome: WriteOutcome) {
        let WriteOutcome { mut failed, mut deferred, mut filtered } = outcome;
        self.retain_rows(|_, item| {
            !(failed.contains_key(&item) || deferred.contains(&item) || filtered.contains(&item))
        });
        self.errors.append(&mut failed);
        self.deferred_items.append(&mut deferred);
        self.deferred_items.retain(|item| !self.errors.contains_key(item));
        // The sink's decision to filter an item may depend on the response of any processor.
        self.independent_callers.retain(|item, _| !filtered.contains(item));
        self.retained_items.append(&mut filtered);
    }

    /// Excludes `items`, which have changed in the source since they were read. They are deferred if this chunk allows
    /// deferral, and otherwise stay in the source for the next run.
    pub fn exclude_changed_items(&mut self, items: BTreeSet<usize>) {
        self.changed_items.extend(&items);
        self.apply_write_outcome(match self.header.deferral.is_allowed {
            true => WriteOutcome { deferred: items, ..WriteOutcome::default() },
            false => WriteOutcome { filtered: items, ..WriteOutcome::default() },
        });
    }

    /// Defers `items` to a later chunk. Their processor rejected them only because their calls were cancelled.
    pub fn defer_untried_items(&mut self, mut items: BTreeSet<usize>) {
        self.errors.retain(|item, _| !items.contains(item));
        self.deferred_items.append(&mut items);
    }

    pub fn is_fully_deferred(&self) -> bool {
        !self.deferred_items.is_empty() && self.deferred_items.len() == self.items.len()
    }

    /// Whether the item at index `item` has failed or is deferred.
    pub fn is_retried(&self, item: usize) -> bool {
        self.errors.contains_key(&item) || self.deferred_items.contains(&item)
    }

    /// Retains the rows for which `predicate(row index, item index)` returns `true`.
    pub fn retain_rows(&mut self, predicate: impl Fn(usize, usize) -> bool) {
        let keep_mask = self
            .item_indexes
            .iter()
            .enumerate()
            .map(|(row, item)| predicate(row, *item))
            .collect_vec();
        let (mut row_mask, mut index_mask) = (keep_mask.iter(), keep_mask.iter());
        self.rows.retain(|_| row_mask.next() == Some(&true));
        self.item_indexes.retain(|_| index_mask.next() == Some(&true));
    }

    /// For each row, the index of its item.
    pub fn item_indexes(&self) -> &[usize] {
        &self.item_indexes
    }

    pub fn errors(&self) -> &ItemErrors {
        &self.errors
    }

    pub fn has_failures(&self) -> bool {
        !self.errors.is_empty()
    }

    fn drop_rows_of_failed_items(&mut self) {
        if !self.errors.is_empty() {
            let mut item_indexes = self.item_indexes.iter();
            self.rows.retain(|_| {
                item_indexes.next().is_some_and(|item_index| !self.errors.contains_key(item_index))
            });
            self.item_indexes.retain(|item_index| !self.errors.contains_key(item_index));
        }
    }

    /// Returns the index and the row count of each item that has rows.
    pub fn count_rows_by_item(&self) -> impl Iterator<Item = (usize, usize)> {
        self.item_indexes.iter().dedup_with_count().map(|(row_count, item)| (*item, row_count))
    }

    /// Returns the indexes of the items to delete or mark: those with rows and, if `consumes_filtered`, those that a
    /// processor filtered out.
    pub fn list_consumed_items(&self, consumes_filtered: bool) -> Vec<usize> {
        if !consumes_filtered {
            return self.item_indexes.iter().copied().dedup().collect();
        }
        let is_retained = |item: &usize| {
            self.errors.contains_key(item)
                || self.deferred_items.contains(item)
                || self.retained_items.contains(item)
        };
        (0..self.items.len()).filter(|item| !is_retained(item)).collect()
    }

    pub fn get_version(&self, index: usize) -> ItemVersion {
        let (key, digest) = self.items[index].clone();
        ItemVersion { key, digest }
    }

    pub fn list_deferred_keys(&self) -> Vec<Key> {
        self.deferred_items.iter().map(|item| self.get_key(*item).clone()).collect()
    }

    /// Returns the groups, and each row's group index. Items with a value that cannot be aggregated are failed first.
    pub fn group_rows(&mut self, aggregation: &Aggregation) -> (Vec<Group>, Vec<usize>) {
        self.update_rows(|_, row| aggregation.validate_row(row));
        aggregation.group_rows(&self.rows)
    }

    /// Fails the items of each failed group. The items of `groups` are the groups of this batch.
    pub fn propagate_group_failures(&mut self, membership: &[usize], groups: &Self) {
        self.apply_group_outcome(
            membership,
            &WriteOutcome { failed: groups.errors.clone(), ..WriteOutcome::default() },
        );
    }

    /// Applies the outcome of each group to its items. `membership` holds each row's group index.
    pub fn apply_group_outcome(&mut self, membership: &[usize], groups: &WriteOutcome) {
        let iter_members = || self.item_indexes.iter().zip(membership);
        let find_members = |groups: &BTreeSet<usize>| {
            iter_members()
                .filter(|(_, group)| groups.contains(group))
                .map(|(item, _)| *item)
                .collect()
        };
        self.apply_write_outcome(WriteOutcome {
            failed: iter_members()
                .filter_map(|(item, group)| Some((*item, groups.failed.get(group)?.clone())))
                .collect(),
            deferred: find_members(&groups.deferred),
            filtered: find_members(&groups.filtered),
        });
    }

    /// Returns the part of the key of the item at `index` that identifies it across runs.
    pub fn get_stable_key(&self, index: usize) -> Cow<'_, Key> {
        let key = self.get_key(index);
        match self.ignores_key_position {
            true => Cow::Owned(Key(key.0.iter().skip(1).cloned().collect())),
            false => Cow::Borrowed(key),
        }
    }

    pub fn iter_row_keys(&self) -> impl Iterator<Item = &Key> {
        self.item_indexes.iter().map(|item_index| &self.items[*item_index].0)
    }

    /// Returns the IDs of the input rows of the step's `processor_number`th processor with side effects. The IDs do not
    /// depend on the chunk or the epoch, so a retried item keeps its IDs. If the processor `is_idempotent`, each poll
    /// has new IDs.
    pub fn compute_row_ids(&self, processor_number: usize, is_idempotent: bool) -> Vec<u128> {
        let header = &self.header;
        let compute_id = |item: usize, row: usize| {
            let first_run = self.first_runs.get(item);
            let (run, step) = first_run
                .map_or((&header.run, header.step), |first_run| (&first_run.run, first_run.step));
            let id =
                compute_stable_hash(&(run, step, processor_number, self.get_stable_key(item), row));
            first_run
                .filter(|_| is_idempotent)
                .and_then(|first_run| first_run.poll_counts.get(&(processor_number - 1)))
                .map_or(id, |poll_count| compute_stable_hash(&(id, poll_count)))
        };
        self.count_rows_by_item()
            .flat_map(|(item, row_count)| (0..row_count).map(move |row| compute_id(item, row)))
            .collect()
    }

    /// Returns the completion, assuming that the database accepts every row.
    pub fn build_completion(&self) -> Completion {
        let done_count = self.count_rows_by_item().count() as u64;
        let (failed_count, deferred_count) =
            (self.errors.len() as u64, self.deferred_items.len() as u64);
        // A retried item that is no longer in the source counts as filtered.
        let (read_count, retried_count) = match self.header.retried {
            None => (self.items.len() as u64 - deferred_count, 0),
            Some(retried_count) => (0, retried_count.saturating_sub(deferred_count)),
        };
        let filtered_count = (read_count + retried_count).saturating_sub(done_count + failed_count);

        let total_digest =
            self.items.iter().fold(0u64, |sum, (_, digest)| sum.wrapping_add(*digest));
        let unwritten_items = self.errors.keys().chain(&self.deferred_items);
        let to_failure = |(item, message): (&usize, &String)| Failure {
            key: self.get_key(*item).clone(),
            cause: message.clone(),
        };
        Completion {
            chunk: self.header.chunk,
            counts: ItemCounts {
                chunk_count: 1,
                items_read: read_count,
                items_retried: retried_count,
                items_done: done_count,
                items_filtered: filtered_count,
                items_failed: failed_count,
                rows_written: self.rows.len() as u64,
            },
            digest: unwritten_items
                .fold(total_digest, |sum, item| sum.wrapping_sub(self.items[*item].1)),
            failures: self.errors.iter().map(to_failure).collect(),
        }
    }
}

impl RowIds for RowBatch {
    fn compute_sink_row_ids(&self) -> Vec<u128> {
        // Processors are numbered from 1, so none of them gets these IDs.
        self.compute_row_ids(0, false)
    }
}
