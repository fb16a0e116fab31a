//! The `sql` source's range boundaries, aggregate pushdown and clean-up.

use async_trait::async_trait;
use chunkline_connector::source::{
    AggregatePushdown, Boundary, Consumable, Incremental, Partition, Partitioned, PushdownResult,
    Source,
};
use chunkline_core::bounds::Bounds;
use chunkline_core::error::{Class, Result};
use chunkline_core::item::{Aggregation, ItemVersion, Key, Value};
use chunkline_database::Transaction;
use chunkline_ledger::Attempt;
use futures::future::BoxFuture;
use itertools::Itertools;

use super::SqlSource;
use super::consume::RowState;

/// A pushdown result commits in one transaction, so its group count is limited to the row count of an ordinary chunk.
const MAX_GROUPS: usize = 10_000;

#[async_trait]
impl Partitioned for SqlSource {
    fn partition(&self) -> Option<Partition> {
        self.partition
    }

    async fn get_next_boundary(
        &self,
        after: Option<&Key>,
        item_count: u64,
    ) -> Result<Option<Boundary>> {
        let offset = item_count.saturating_sub(1).min(i64::MAX.cast_unsigned());
        if let Some(through) = self.fetch_key_at(after, "ASC", offset).await? {
            return Ok(Some(Boundary { through, is_last: false }));
        }
        let last_key = self.fetch_key_at(after, "DESC", 0).await?;
        self.verifier.verify_read(&self.samplers).await?;
        Ok(last_key.map(|through| Boundary { through, is_last: true }))
    }
}

#[async_trait]
impl AggregatePushdown for SqlSource {
    fn check_pushdown(&self, aggregation: &Aggregation) -> Option<String> {
        if self.incremental().is_some_and(Incremental::consumes) {
            return Some(
                "the version of each item that is deleted or marked has to be read".to_owned(),
            );
        }
        self.relation.check_pushdown(aggregation)
    }

    async fn push_down_aggregate(
        &self,
        bounds: &Bounds,
        aggregation: &Aggregation,
    ) -> Result<Option<PushdownResult>> {
        let (Bounds::Range { after, through, residue: modulo_partition }, None) =
            (bounds, self.check_pushdown(aggregation))
        else {
            return Ok(None);
        };
        let mut select = self.relation.select_groups(aggregation);
        self.push_range_condition(&mut select, after.as_ref(), through.as_ref(), *modulo_partition);
        let group_by_ordinals = (1..=aggregation.group_by.len()).join(", ");
        select.push_clause(&format!("GROUP BY {group_by_ordinals} LIMIT {}", MAX_GROUPS + 1));
        let rows = match self.database.fetch_rows(&select).await {
            Ok(rows) if rows.len() > MAX_GROUPS => return Ok(None),
            // An item error means that a sum overflowed, so the range is read without pushdown.
            Err(error) if error.class() == Class::Item => return Ok(None),
            rows => rows.map_err(|error| error.at(format!("cannot aggregate {}", self.origin)))?,
        };
        self.verifier.verify_read(&self.samplers).await?;
        let groups = rows.into_iter().map(|row| self.relation.decode_group(aggregation, row));
        Ok(groups.collect::<Option<_>>().map(|groups| PushdownResult { groups }))
    }
}

#[async_trait]
impl Consumable for SqlSource {
    async fn consume(
        &self,
        items: &[ItemVersion],
        record_attempt: BoxFuture<'_, Result<Attempt>>,
    ) -> Result<Vec<Key>> {
        self.consume_unchanged(items, record_attempt).await
    }

    fn is_in_ledger_database(&self) -> bool {
        self.is_in_ledger_database
    }

    async fn lock_and_find_changed(
        &self,
        transaction: &mut Transaction,
        items: &[ItemVersion],
    ) -> Result<Vec<usize>> {
        let states = self.lock_and_compare(transaction, &self.filtered_relation, items).await?;
        Ok(states.into_iter().positions(|state| state != RowState::Unchanged).collect())
    }

    async fn consume_in_transaction(
        &self,
        transaction: &mut Transaction,
        keys: &[&Key],
    ) -> Result<u64> {
        transaction.clean_up(self.get_cleanup()?.0, keys).await
    }
}

impl SqlSource {
    /// Returns the key at `offset` among the keys greater than `after`, sorted in `direction` (`ASC` or `DESC`).
    pub(super) async fn fetch_key_at(
        &self,
        after: Option<&Key>,
        direction: &str,
        offset: u64,
    ) -> Result<Option<Key>> {
        let mut select = self.relation.select(self.key_column_indexes.iter().copied());
        self.push_range_condition(&mut select, after, None, None);
        let order = self
            .key_column_indexes
            .iter()
            .map(|column_index| format!("{} {direction}", self.relation.column(*column_index)));
        select.push_clause(&format!("ORDER BY {} LIMIT 1 OFFSET {offset}", order.format(", ")));
        let first_row = self.fetch_first_row(&select).await;
        match first_row.map_err(|error| error.at(format!("cannot read {}", self.origin)))? {
            Some(key) if key.iter().any(Value::is_null) => {
                Err(self.build_invalid_key_error(&Key(key.into())))
            }
            key => Ok(key.map(|key| Key(key.into()))),
        }
    }
}
