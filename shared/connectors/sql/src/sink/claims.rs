//! Ranks the rows of a write set against each other and against the write-order entries of other commits.
//!
//! A claim is a row's request to set values for its key. Each row has one claim for all replaced fields (those that it
//! overwrites even with null), and one for each of its non-null `keep_existing` fields. Claims with the same entry hash
//! compete. The hash for the replaced fields includes the value of `newer`, since the database ranks different versions
//! itself.

use std::cmp::Ordering;
use std::ops::RangeInclusive;

use chunkline_core::error::Result;
use chunkline_core::item::{Row, Value, encode_hash_key};
use chunkline_database::{Transaction, WritePlan};
use chunkline_ledger::{OrderEntry, PREEXISTING_VALUE_POSITION, Position, compare_versions};
use foldhash::{HashMap, HashMapExt};
use itertools::Itertools;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128, xxh3_128_with_seed};

use super::write_set::{Superseded, WriteSet};

pub(super) struct Claims {
    /// In source order.
    claims: Vec<Claim>,
    /// Maps an entry hash to the index of its highest-ranked claim. A hash is removed if another commit's entry
    /// outranks that claim.
    winners: HashMap<u128, usize>,
    /// Maps an entry hash to the version of the [`StoredValue`], unless another commit has an entry with that hash.
    stored_versions: HashMap<u128, Value>,
    /// The minimum and maximum of [`get_key_prefix`] over the pending rows.
    pub key_range: RangeInclusive<i64>,
}

struct Claim {
    entry: OrderEntry,
    row: usize,
    /// A `keep_existing` field, or `None` for the replaced fields.
    field: Option<usize>,
}

/// A non-null value that a `keep_existing` column had before this commit, with the `version` of its row.
pub(super) struct StoredValue {
    /// The index of a row of the write set with the same key.
    pub row: usize,
    pub field: usize,
    pub version: Value,
}

impl Claims {
    /// Returns `None` if `write_set` has no pending items.
    pub async fn new(
        write_plan: &WritePlan,
        transaction: &mut Transaction,
        write_set: &WriteSet<'_>,
        positions: Option<&[Vec<Position>]>,
        stored_values: &[StoredValue],
    ) -> Result<Option<Self>> {
        let (policy, row_indexes, rows) = (
            &write_plan.policy,
            write_set.list_rows(&write_set.list_pending_items()),
            write_set.get_pending_rows(),
        );
        let mut columns = Vec::new();
        for field in policy.key.iter().chain(&policy.newer) {
            columns.push(transaction.normalize_values(write_plan, *field, &rows).await?);
        }
        let Some((min_key, max_key)) =
            columns[0].iter().map(|value| get_key_prefix(value)).minmax().into_option()
        else {
            return Ok(None);
        };
        let encode_values = |index: usize, column_count: usize| {
            encode_hash_key(columns[..column_count].iter().map(|values| &*values[index]))
        };
        let hash_field = |index: usize, field: usize| {
            xxh3_128_with_seed(
                &encode_values(index, policy.key.len()),
                xxh3_64(write_plan.column(field).name.as_bytes()),
            )
        };

        let has_replaced_fields =
            (0..write_plan.targets.len()).any(|field| policy.is_replaced(field));
        let mut claims = Vec::with_capacity(rows.len());
        for (index, (item, row)) in row_indexes.iter().copied().enumerate() {
            let (item, values) = (&write_set.items[item], rows[index]);
            let position =
                positions.map_or_default(|positions| positions[item.chunk_index][item.index]);
            if has_replaced_fields {
                let hash = xxh3_128(&encode_values(index, columns.len()));
                claims.push(Claim {
                    entry: OrderEntry { hash, position, version: Value::Null },
                    row,
                    field: None,
                });
            }
            for field in
                policy.keep_existing.iter().copied().filter(|field| !values[*field].is_null())
            {
                let version = policy.newer.map_or_default(|newer| values[newer].clone());
                let entry = OrderEntry { hash: hash_field(index, field), position, version };
                claims.push(Claim { entry, row, field: Some(field) });
            }
        }

        let mut winners = HashMap::with_capacity(claims.len());
        for (index, Claim { entry, .. }) in claims.iter().enumerate() {
            let winner = winners.entry(entry.hash).or_insert(index);
            if compare_versions(&entry.version, &claims[*winner].entry.version).is_ge() {
                *winner = index;
            }
        }
        let stored_versions =
            stored_values.iter().filter_map(|StoredValue { row, field, version }| {
                let index = row_indexes.binary_search_by_key(row, |(_, row)| *row).ok()?;
                Some((hash_field(index, *field), version.clone()))
            });
        Ok(Some(Self {
            stored_versions: stored_versions.collect(),
            claims,
            winners,
            key_range: min_key..=max_key,
        }))
    }

    pub fn get_first_position(&self) -> Position {
        self.claims.first().map_or_default(|claim| claim.entry.position)
    }

    /// Returns the hashes of the entries that can affect these claims.
    pub fn list_hashes(&self) -> Vec<u128> {
        self.winners.keys().chain(self.stored_versions.keys()).copied().collect()
    }

    /// Removes the winners that `entries` outrank. `run_order` compares the run of `entries` with this one.
    pub fn remove_outranked(&mut self, entries: &[OrderEntry], run_order: Ordering) {
        for entry in entries {
            self.stored_versions.remove(&entry.hash);
            let Some(winner) = self.winners.get(&entry.hash) else { continue };
            let winner_entry = &self.claims[*winner].entry;
            let run_order = if entry.position == PREEXISTING_VALUE_POSITION {
                Ordering::Less
            } else {
                run_order
            };
            let order = compare_versions(&entry.version, &winner_entry.version)
                .then(run_order)
                .then(entry.position.cmp(&winner_entry.position));
            if order.is_gt() {
                self.winners.remove(&entry.hash);
            }
        }
    }

    /// Returns the values that are outranked and must not be written. First call [`Self::remove_outranked`] with the
    /// entries of every other commit.
    pub fn find_superseded(
        &mut self,
        write_plan: &WritePlan,
        write_set: &WriteSet<'_>,
    ) -> Superseded {
        for (hash, version) in &self.stored_versions {
            let is_older = |winner: &usize| {
                compare_versions(&self.claims[*winner].entry.version, version).is_lt()
            };
            if self.winners.get(hash).is_some_and(is_older) {
                self.winners.remove(hash);
            }
        }
        let mut superseded = Superseded::default();
        for Claim { entry, row, field } in &self.claims {
            let winning_row = self.winners.get(&entry.hash).map(|winner| self.claims[*winner].row);
            if winning_row.is_some_and(|winner| {
                winner == *row
                    || winner > *row
                        && keeps_row_order(write_plan, write_set.rows[*row], write_set.rows[winner])
            }) {
                continue;
            }
            match field {
                Some(field) => superseded.fields.entry(*row).or_default().insert(*field),
                None => superseded.rows.insert(*row),
            };
        }
        superseded
    }

    /// Returns the entries of the winners, and of the `stored_versions` whose hash has no winner.
    pub fn build_entries(&self) -> Vec<OrderEntry> {
        let winners = self
            .claims
            .iter()
            .enumerate()
            .filter(|(index, claim)| self.winners.get(&claim.entry.hash) == Some(index));
        let stored_entries =
            self.stored_versions.iter().filter(|(hash, _)| !self.winners.contains_key(*hash));
        let stored_entries = stored_entries.map(|(hash, version)| OrderEntry {
            hash: *hash,
            position: PREEXISTING_VALUE_POSITION,
            version: version.clone(),
        });
        winners.map(|(_, claim)| claim.entry.clone()).chain(stored_entries).collect()
    }
}

/// Whether a write applies two rows with equal keys in the order given. It may reorder rows by the encoding of their
/// keys, or to put parents first.
fn keeps_row_order(write_plan: &WritePlan, first: &Row, second: &Row) -> bool {
    let is_identical = |field: &usize| match (&first[*field], &second[*field]) {
        (first @ (Value::Decimal(_) | Value::Float(_)), second) => {
            encode_hash_key([first]) == encode_hash_key([second])
        }
        (first, second) => first == second,
    };
    write_plan.get_self_references().is_empty() && write_plan.policy.key.iter().all(is_identical)
}

/// Returns a number that is equal for equal keys and tends to follow their order, so that a commit can skip the records
/// of other key ranges.
pub(super) fn get_key_prefix(value: &Value) -> i64 {
    let encode_prefix = |bytes: &[u8]| {
        let prefix = std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0));
        i64::from_be_bytes(prefix) ^ i64::MIN
    };
    match value {
        Value::Integer(number) => *number,
        Value::Text(text) => encode_prefix(text.as_bytes()),
        Value::Uuid(uuid) => encode_prefix(uuid.as_bytes()),
        Value::Date(date) => date.to_epoch_days().into(),
        Value::Timestamp(timestamp) => timestamp.and_utc().timestamp_micros(),
        Value::Instant(instant) => instant.timestamp_micros(),
        _ => 0,
    }
}
