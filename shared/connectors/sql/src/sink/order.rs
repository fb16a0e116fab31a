//! Last-write-wins by source order for each sink key, regardless of the order in which chunks and runs commit.
//!
//! A commit writes its rows first. Their locks serialize it with every commit that shares a key, so the order records
//! that it then reads are complete. If an entry of those records outranks a row, the commit rolls back to a savepoint
//! and writes again without the superseded values.

use chunkline_connector::sink::{ItemIndex, SinkChunk};
use chunkline_core::error::{Class, Result};

use chunkline_database::WritePlan;
use chunkline_ledger::{Commit, OrderIndex, OrderScope, Position};
use itertools::Itertools;
use tokio::sync::OnceCell;

use super::claims::{Claims, StoredValue};
use super::ignore::write_first_items;
use super::write_set::select_fields;
use super::{ItemOutcome, PositionScheme, SinkTable, WriteSet};

pub struct WriteOrder {
    /// `None` if no two items of a run share a sink key, so that only writes from different runs need to be ordered.
    scheme: Option<PositionScheme>,
    scope: OnceCell<OrderScope>,
    index: OrderIndex,
}

impl WriteOrder {
    pub fn new(scheme: Option<PositionScheme>) -> Self {
        Self { scheme, scope: OnceCell::new(), index: OrderIndex::default() }
    }

    /// Like [`SinkTable::write_items`], but no value overwrites one from a later item or a newer run of `job`.
    pub async fn write_items(
        &self,
        table: &SinkTable,
        commit: &mut Commit<'_>,
        (job, step): (&str, &str),
        write_set: &mut WriteSet<'_>,
    ) -> Result<()> {
        let read_scope = async || {
            let key_names = table
                .write_plan
                .policy
                .key
                .iter()
                .map(|field| table.write_plan.column(*field).name.clone());
            let target = [step.to_owned(), table.name.to_string()]
                .into_iter()
                .chain(key_names)
                .collect_vec();
            commit.read_order_scope(job, &target).await
        };
        let scope = self.scope.get_or_try_init(read_scope).await?;
        let Some(scheme) = self.scheme else {
            return write_until_stable(table, commit, scope, &self.index, write_set, None).await;
        };
        let positions = scheme.read_positions(commit, write_set.chunks).await?;
        write_set.sort_items_by_key(|item| positions[item.chunk_index][item.index]);
        write_until_stable(table, commit, scope, &self.index, write_set, Some(&positions)).await?;
        let rejected_items = write_set
            .item_outcomes
            .iter()
            .filter(|(_, item_outcome)| !matches!(item_outcome, ItemOutcome::Discarded))
            .map(|(item, _)| &write_set.items[*item])
            .map(|item| ItemIndex { chunk: item.chunk_index, item: item.index })
            .collect_vec();
        scheme.store_positions(commit, write_set.chunks, rejected_items, &positions).await
    }

    /// Stores the positions of an aggregate's failed and deferred source `items`. In a retry, the groups of those items
    /// inherit the positions.
    pub async fn store_source_positions(
        &self,
        commit: &mut Commit<'_>,
        items: &SinkChunk<'_>,
    ) -> Result<()> {
        let Some(scheme) = self.scheme else { return Ok(()) };
        scheme.store_source_positions(commit, items).await
    }
}

async fn write_until_stable(
    table: &SinkTable,
    commit: &mut Commit<'_>,
    scope: &OrderScope,
    index: &OrderIndex,
    write_set: &mut WriteSet<'_>,
    positions: Option<&[Vec<Position>]>,
) -> Result<()> {
    if write_set.items.is_empty() {
        return Ok(());
    }
    let policy = &table.write_plan.policy;
    if policy.ignores_conflicts() {
        return write_first_items(table, commit, (scope, index), write_set, positions).await;
    }
    // With both `newer` and `keep_existing`, a column's value may come from an item, in any chunk, whose version is
    // lower than the stored row's. Each such field therefore has its own version.
    let has_field_versions = policy.newer.is_some() && !policy.keep_existing.is_empty();
    let should_record_entries =
        positions.is_some() || scope.oldest_writer_started_at < scope.run_started_at;
    commit.transaction.execute_script("SAVEPOINT unordered").await?;
    let stored_values = match read_stored_values(&table.write_plan, commit, write_set).await {
        // A key is invalid for its column. A trial write identifies and fails its item.
        Err(error) if error.class() == Class::Item => {
            roll_back_writes(commit, write_set).await?;
            table.write_items(&mut commit.transaction, write_set).await?;
            roll_back_writes(commit, write_set).await?;
            read_stored_values(&table.write_plan, commit, write_set).await?
        }
        result => result?,
    };
    loop {
        table.write_items(&mut commit.transaction, write_set).await?;
        if !should_record_entries
            && !has_field_versions
            && !commit.has_newer_order_records(scope).await?
        {
            return Ok(());
        }
        let claims = Claims::new(
            &table.write_plan,
            &mut commit.transaction,
            write_set,
            positions,
            &stored_values,
        )
        .await?;
        let Some(mut claims) = claims else { return Ok(()) };
        let min_rank = match positions {
            _ if has_field_versions => (scope.oldest_writer_started_at, i64::MIN),
            Some(_) => (scope.run_started_at, claims.get_first_position().major),
            None => (scope.run_started_at, i64::MAX),
        };
        let mut needs_index = false;
        for record in commit.list_order_records(scope, min_rank, &claims.key_range).await? {
            if index.contains_record(record) {
                needs_index = true;
                continue;
            }
            let entries = commit.read_order_entries(scope, record).await?;
            claims.remove_outranked(&entries, record.run_started_at.cmp(&scope.run_started_at));
            index.register_read(record, entries).await?;
        }
        if needs_index {
            for (run_started_at, entry) in index.find_entries(claims.list_hashes()).await? {
                claims.remove_outranked(&[entry], run_started_at.cmp(&scope.run_started_at));
            }
        }

        let superseded = claims.find_superseded(&table.write_plan, write_set);
        if superseded == write_set.superseded {
            let entries = if should_record_entries { claims.build_entries() } else { Vec::new() };
            return commit.store_order_record(scope, &claims.key_range, &entries).await;
        }
        // PostgreSQL releases the row locks here, so the records are read again after the next write.
        roll_back_writes(commit, write_set).await?;
        write_set.superseded = superseded;
    }
}

async fn roll_back_writes(commit: &mut Commit<'_>, write_set: &mut WriteSet<'_>) -> Result<()> {
    // Discarded items become pending again, because the rollback undoes any side effects of the trigger that discarded
    // them.
    write_set
        .item_outcomes
        .retain(|_, item_outcome| !matches!(item_outcome, ItemOutcome::Discarded));
    commit.transaction.execute_script("ROLLBACK TO unordered").await
}

/// Reads the row version of each non-null `keep_existing` value that the table has for the pending keys. Takes no lock:
/// a commit that concurrently changes one of these rows stores an order record that takes precedence.
async fn read_stored_values(
    write_plan: &WritePlan,
    commit: &mut Commit<'_>,
    write_set: &WriteSet<'_>,
) -> Result<Vec<StoredValue>> {
    let Some(newer) =
        write_plan.policy.newer.filter(|_| !write_plan.policy.keep_existing.is_empty())
    else {
        return Ok(Vec::new());
    };
    let rows = write_set.list_rows(&write_set.list_pending_items());
    let keys = rows
        .iter()
        .map(|(_, row)| select_fields(write_set.rows[*row], &write_plan.policy.key))
        .collect_vec();
    let mut stored_values = Vec::new();
    for field in write_plan.policy.keep_existing.iter().copied() {
        let versions =
            commit.transaction.read_stored_versions(write_plan, &keys, field, newer).await?;
        stored_values.extend(versions.into_iter().map(|(index, version)| StoredValue {
            row: rows[index].1,
            field,
            version,
        }));
    }
    Ok(stored_values)
}
