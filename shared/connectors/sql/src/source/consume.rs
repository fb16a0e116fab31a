//! Compare-and-set: deletes or marks a row only if it is unchanged since it was read.

use chunkline_core::error::Result;
use chunkline_core::item::{
    ItemVersion, Key, Row, Value, compute_digest, encode_hash_key, format_without_scale,
};
use chunkline_database::{Access, Database, Lock, Relation, Transaction};
use chunkline_ledger::Attempt;
use foldhash::HashMap;
use futures::future::BoxFuture;
use itertools::Itertools;

use super::{SqlSource, extract_key};

/// How a row compares with the version that was read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RowState {
    Unchanged,
    Changed,
    /// The row is deleted or marked, or no longer meets `where`.
    Missing,
}

/// Returns the key and the digest of `row`. `row` must hold the raw database values, before `Relation::restore_types`.
pub(super) fn compute_version(row: &Row, key: &[usize]) -> ItemVersion {
    let mut content = Vec::new();
    // Trailing nulls are omitted, so that adding a nullable column changes no digest.
    let length =
        row.iter().rposition(|value| !matches!(value, Value::Null)).map_or(0, |last| last + 1);
    for value in &row[..length] {
        match value {
            // The scale is omitted, so that widening a column's scale changes no digest.
            Value::Decimal(decimal) => {
                Value::from(format_without_scale(decimal)).encode(&mut content)
            }
            value => value.encode(&mut content),
        }
    }
    ItemVersion { key: extract_key(row, key), digest: compute_digest(&content) }
}

impl SqlSource {
    /// Locks the rows of `items` until `transaction` ends, and returns the state of each in `relation`.
    pub(super) async fn lock_and_compare(
        &self,
        transaction: &mut Transaction,
        relation: &Relation,
        items: &[ItemVersion],
    ) -> Result<Vec<RowState>> {
        if items.is_empty() {
            return Ok(Vec::new());
        }
        let keys = items.iter().map(|item| &item.key).collect_vec();
        let mut digests = HashMap::default();
        let record_digest = |row: Row| {
            let ItemVersion { key, digest } = compute_version(&row, &self.key_column_indexes);
            digests.insert(encode_hash_key(&key.0), digest);
        };
        transaction.lock_and_read(self.get_cleanup()?.0, relation, &keys, record_digest).await?;
        let get_row_state = |item: &ItemVersion| match digests.get(&encode_hash_key(&item.key.0)) {
            Some(digest) if item.matches_digest(*digest) => RowState::Unchanged,
            Some(_) => RowState::Changed,
            None => RowState::Missing,
        };
        Ok(items.iter().map(get_row_state).collect())
    }

    /// Implements [`chunkline_connector::source::Consumable::consume`] in one transaction of the source's database.
    pub(super) async fn consume_unchanged(
        &self,
        items: &[ItemVersion],
        record_attempt: BoxFuture<'_, Result<Attempt>>,
    ) -> Result<Vec<Key>> {
        let (cleanup, writable_database) = self.get_cleanup()?;
        let connect = || Database::connect(self.database.url(), Access::Write);
        let database = writable_database.get_or_try_init(connect).await?;
        let database = database.with_time_zone(self.database.get_time_zone());
        let mut transaction = database.begin(Lock::Shared("clean up")).await?;
        // Ignore `where`: the clean-up may belong to an earlier run, which used other parameter values in it.
        let states =
            self.lock_and_compare(&mut transaction, &self.unfiltered_relation, items).await?;

        // The attempt is recorded while the row locks are held, which serializes the attempts of concurrent producers.
        let is_repeated =
            items.iter().any(ItemVersion::has_digest) && record_attempt.await? == Attempt::Repeated;
        // An attempt is atomic, so one missing row is taken to mean that an earlier attempt committed. Any row that
        // still exists, even an identical one, is then a new row that reuses the key.
        let has_committed = is_repeated && states.contains(&RowState::Missing);
        let (mut unchanged_keys, mut conflicts) = (Vec::new(), Vec::new());
        for (item, state) in items.iter().zip(states) {
            match state {
                RowState::Unchanged if !has_committed => unchanged_keys.push(&item.key),
                RowState::Missing if has_committed || !item.has_digest() => {}
                _ => conflicts.push(item.key.clone()),
            }
        }
        transaction.clean_up(cleanup, &unchanged_keys).await?;
        transaction.commit().await.map(|()| conflicts)
    }
}
