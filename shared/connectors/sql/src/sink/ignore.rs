//! `on_conflict = "ignore"`: existing rows are kept. If several items share a new key, the first in source order wins.
//!
//! Chunks commit in any order, so an item overwrites a row that a later item of its run has inserted. The order records
//! identify those rows. Their positions are inverted, so that the highest-ranked entry of a key is its first item.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::sync::{Mutex, MutexGuard, PoisonError};

use chunkline_core::error::{Class, Result};
use chunkline_core::item::{Row, Value, encode_hash_key};
use chunkline_database::{Transaction, WritePlan};
use chunkline_ledger::{Commit, OrderEntry, OrderIndex, OrderScope, Position};
use itertools::Itertools;
use xxhash_rust::xxh3::xxh3_128;

use super::claims::get_key_prefix;
use super::merge::{KeyMerger, MergeRule};
use super::{ItemOutcome, SinkTable, WriteSet};

/// The items of this run that wrote the keys of a write set.
#[derive(Default)]
pub(super) struct KeyOwners {
    /// The key hash and the inverted position of each row, by its index in the write set.
    ranks: HashMap<usize, (u128, Position)>,
    /// The inverted position of each key's owner in the earlier commits.
    committed_positions: HashMap<u128, Position>,
    /// The inverted position of the owner of each key that this commit has written.
    written_positions: Mutex<HashMap<u128, Position>>,
}

impl KeyOwners {
    /// Returns the indexes of the `rows` to write: the first of each key, if the key is new or a later item owns it.
    pub fn select_rows(
        &self,
        rows: &[(usize, usize)],
        existing_indexes: &HashSet<usize>,
    ) -> Vec<usize> {
        let (written, get_rank) = (self.lock_written(), |index: usize| self.ranks[&rows[index].1]);
        let by_position = (0..rows.len()).sorted_by_key(|index| Reverse(get_rank(*index).1));
        let should_write = |index: &usize| {
            let (hash, position) = get_rank(*index);
            let owner = written.get(&hash).or(self.committed_positions.get(&hash));
            !existing_indexes.contains(index) || owner.is_some_and(|owner| *owner < position)
        };
        by_position.unique_by(|index| get_rank(*index).0).filter(should_write).sorted().collect()
    }

    pub fn record_rows(&self, rows: impl Iterator<Item = usize>) {
        self.lock_written().extend(rows.map(|row| self.ranks[&row]));
    }

    fn lock_written(&self) -> MutexGuard<'_, HashMap<u128, Position>> {
        self.written_positions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads the owners of the keys in `ranks` from this run's records.
    async fn load_committed(
        &mut self,
        commit: &mut Commit<'_>,
        (scope, index): (&OrderScope, &OrderIndex),
        key_range: &RangeInclusive<i64>,
    ) -> Result<()> {
        let hashes: HashSet<_> = self.ranks.values().map(|(hash, _)| *hash).collect();
        let (mut entries, mut needs_index) = (Vec::new(), false);
        let min_rank = (scope.run_started_at, i64::MIN);
        for record in commit.list_order_records(scope, min_rank, key_range).await? {
            if index.contains_record(record) {
                needs_index = true;
            } else if record.run_started_at == scope.run_started_at {
                let record_entries = commit.read_order_entries(scope, record).await?;
                entries.extend(
                    record_entries.iter().filter(|entry| hashes.contains(&entry.hash)).cloned(),
                );
                index.register_read(record, record_entries).await?;
            }
        }
        if needs_index {
            let indexed_entries = index.find_entries(hashes.into_iter().collect()).await?;
            entries.extend(indexed_entries.into_iter().map(|(_, entry)| entry));
        }
        let positions = entries.into_iter().map(|entry| (entry.hash, entry.position));
        self.committed_positions = positions.into_grouping_map().max();
        Ok(())
    }
}

/// Writes the items of `write_set`. `positions` is `None` if no two items of a run share a key.
pub(super) async fn write_first_items(
    table: &SinkTable,
    commit: &mut Commit<'_>,
    (scope, index): (&OrderScope, &OrderIndex),
    write_set: &mut WriteSet<'_>,
    positions: Option<&[Vec<Position>]>,
) -> Result<()> {
    let rows = write_set.list_rows(&write_set.list_pending_items());
    let hashes = hash_keys(&table.write_plan, &mut commit.transaction, write_set, rows).await?;
    let Some((min_key, max_key)) = hashes.iter().map(|key| key.prefix).minmax().into_option()
    else {
        return Ok(());
    };
    let (key_range, mut owners) = (min_key..=max_key, KeyOwners::default());
    for HashedKey { item, row, hash, .. } in hashes {
        let item = &write_set.items[item];
        let Position { major, minor } =
            positions.map_or_default(|positions| positions[item.chunk_index][item.index]);
        owners.ranks.insert(row, (hash, Position { major: !major, minor: !minor }));
    }

    // A key that is not inserted yet has no row to lock, so the commits of a table are serialized.
    commit.serialize_on_scope(&[table.write_plan.table.get_sql_name().to_string()]).await?;
    if positions.is_some() {
        owners.load_committed(commit, (scope, index), &key_range).await?;
    }
    let merger = KeyMerger::new(&table.write_plan, MergeRule::KeepFirst(&owners));
    table.write_items_with(&mut commit.transaction, write_set, Some(&merger)).await?;
    if positions.is_none() {
        return Ok(());
    }
    let build_entry = |(hash, position): (&u128, &Position)| OrderEntry {
        hash: *hash,
        position: *position,
        version: Value::Null,
    };
    let entries = owners.lock_written().iter().map(build_entry).collect_vec();
    commit.store_order_record(scope, &key_range, &entries).await
}

struct HashedKey {
    item: usize,
    row: usize,
    hash: u128,
    prefix: i64,
}

/// Hashes the keys of `rows`, which are pairs of an item index and a row index. An item fails if the database cannot
/// convert its key.
async fn hash_keys(
    write_plan: &WritePlan,
    transaction: &mut Transaction,
    write_set: &mut WriteSet<'_>,
    rows: Vec<(usize, usize)>,
) -> Result<Vec<HashedKey>> {
    let (mut hashes, mut pending_batches) = (Vec::new(), vec![rows]);
    transaction.execute_script("SAVEPOINT unhashed").await?;
    while let Some(mut rows) = pending_batches.pop() {
        let values = rows.iter().map(|(_, row)| write_set.rows[*row]).collect_vec();
        match hash_rows(write_plan, transaction, &rows, &values).await {
            Ok(batch_hashes) => hashes.extend(batch_hashes),
            Err(error) if error.class() == Class::Item => {
                transaction.execute_script("ROLLBACK TO unhashed").await?;
                match rows[..] {
                    [(item, _)] => {
                        _ = write_set.item_outcomes.insert(item, ItemOutcome::Failed(error))
                    }
                    _ => pending_batches.extend([rows.split_off(rows.len() / 2), rows]),
                }
            }
            Err(error) => return Err(error),
        }
    }
    Ok(hashes)
}

async fn hash_rows(
    write_plan: &WritePlan,
    transaction: &mut Transaction,
    rows: &[(usize, usize)],
    values: &[&Row],
) -> Result<Vec<HashedKey>> {
    let mut columns = Vec::new();
    for field in &write_plan.policy.key {
        columns.push(transaction.normalize_values(write_plan, *field, values).await?);
    }
    let hash_row = |(index, &(item, row)): (usize, &(usize, usize))| HashedKey {
        item,
        row,
        hash: xxh3_128(&encode_hash_key(columns.iter().map(|values| &*values[index]))),
        prefix: get_key_prefix(&columns[0][index]),
    };
    Ok(rows.iter().enumerate().map(hash_row).collect())
}
