//! The rows that one transaction writes, grouped by item.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use chunkline_connector::sink::{ItemOutcome, SinkChunk};
use chunkline_core::item::{Row, Value};
use chunkline_database::GeneratedKey;
use chunkline_job::SkipLimit;
use itertools::Itertools;

use super::scope_check::ScopeCheck;

/// Bisection isolates up to this many rejected items even if `skip_limit` is lower, so that one run reports a few bad
/// rows together.
const MIN_FAILURE_LIMIT: u64 = 10;

pub struct WriteSet<'a> {
    pub chunks: &'a [SinkChunk<'a>],
    /// The rows of all `items`, in the same order.
    pub rows: Vec<&'a Row>,
    /// The items that have at least one row.
    pub items: Vec<WriteSetItem>,
    /// The outcome of each item that is not written, by index in `items`.
    pub item_outcomes: BTreeMap<usize, ItemOutcome>,
    pub(super) superseded: Superseded,
    /// How many more rejected items to search for, before the untried ones are deferred.
    pub(super) failure_budget: u64,
    /// Set if each row must match the sink's `where`.
    pub(super) scope_check: Option<&'a ScopeCheck>,
    /// If set, the insert stores this column's value for each written row in `generated_keys`, indexed like `rows`.
    pub(super) generated_key: Option<&'a GeneratedKey>,
    pub(super) generated_keys: Vec<Value>,
}

pub struct WriteSetItem {
    /// The index of the item's chunk in `WriteSet::chunks`.
    pub chunk_index: usize,
    /// The index of the item in that chunk.
    pub index: usize,
    pub rows: Range<usize>,
}

/// The values that must not be written because a later item has written them, by index in `WriteSet::rows`.
#[derive(Default, PartialEq)]
pub(super) struct Superseded {
    /// The rows whose replaced fields are superseded.
    pub rows: BTreeSet<usize>,
    /// For a row, its superseded `keep_existing` fields.
    pub fields: BTreeMap<usize, BTreeSet<usize>>,
}

impl<'a> WriteSet<'a> {
    pub fn new(chunks: &'a [SinkChunk<'a>], skip_limit: &SkipLimit) -> Self {
        let rows = chunks.iter().flat_map(|chunk| chunk.rows).collect_vec();
        let mut items = Vec::<WriteSetItem>::with_capacity(rows.len());
        for (chunk_index, chunk) in chunks.iter().enumerate() {
            for (index, row_count) in chunk.count_rows_by_item() {
                let start = items.last().map_or(0, |last| last.rows.end);
                items.push(WriteSetItem { chunk_index, index, rows: start..start + row_count });
            }
        }
        // A percentage limit refers to the step's item count, which is unknown here. If the run continues, its limit
        // was not reached, so the budget grows geometrically, which keeps the number of rounds logarithmic.
        let round = chunks.iter().map(|chunk| chunk.deferral.round).max().unwrap_or(0);
        let failure_limit = skip_limit
            .get_max_failures(items.len() as u64)
            .saturating_add(1)
            .max(MIN_FAILURE_LIMIT);
        let failure_budget = failure_limit.saturating_mul(8u64.saturating_pow(round));
        Self {
            chunks,
            rows,
            items,
            item_outcomes: BTreeMap::new(),
            superseded: Superseded::default(),
            failure_budget,
            scope_check: None,
            generated_key: None,
            generated_keys: Vec::new(),
        }
    }

    /// Stably sorts the items. Call this only while `item_outcomes` is empty.
    pub(super) fn sort_items_by_key<K: Ord>(&mut self, get_key: impl Fn(&WriteSetItem) -> K) {
        if self.items.is_sorted_by_key(&get_key) {
            return;
        }
        self.items.sort_by_key(get_key);
        let unsorted_rows = std::mem::take(&mut self.rows);
        for item in &mut self.items {
            let start = self.rows.len();
            self.rows.extend(&unsorted_rows[item.rows.clone()]);
            item.rows = start..self.rows.len();
        }
    }

    pub(super) fn can_defer(&self, item: usize) -> bool {
        self.chunks[self.items[item].chunk_index].deferral.is_allowed
    }

    /// Returns the indexes of the items without an outcome.
    pub(super) fn list_pending_items(&self) -> Vec<usize> {
        (0..self.items.len()).filter(|item| !self.item_outcomes.contains_key(item)).collect()
    }

    /// Returns the item index and row index of each row of `items`.
    pub(super) fn list_rows(&self, items: &[usize]) -> Vec<(usize, usize)> {
        items
            .iter()
            .flat_map(|item| self.items[*item].rows.clone().map(|row| (*item, row)))
            .collect()
    }

    /// Returns the rows of the items without an outcome.
    pub fn get_pending_rows(&self) -> Vec<&'a Row> {
        if self.item_outcomes.is_empty() {
            return self.rows.clone();
        }
        self.list_rows(&self.list_pending_items())
            .into_iter()
            .map(|(_, row)| self.rows[row])
            .collect()
    }

    /// Returns a copy of each row that has superseded fields, with those fields set to null, keyed by row index.
    pub(super) fn build_masked_rows(&self) -> BTreeMap<usize, Row> {
        let mask_row = |(row, fields): (&usize, &BTreeSet<usize>)| {
            let mut masked_row = self.rows[*row].clone();
            fields.iter().for_each(|field| masked_row[*field] = Value::Null);
            (*row, masked_row)
        };
        self.superseded.fields.iter().map(mask_row).collect()
    }
}

pub(super) fn select_fields(row: &Row, fields: &[usize]) -> Row {
    fields.iter().map(|field| row[*field].clone()).collect()
}
