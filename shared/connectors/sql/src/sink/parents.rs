//! Topologically sorts the writes to a table with a self-referencing foreign key, so that source order does not matter.

use std::collections::{HashMap, HashSet};

use chunkline_core::error::{Class, Error, Result};
use chunkline_core::item::{Row, Value, encode_hash_key};
use chunkline_database::{SelfReference, Transaction};
use itertools::Itertools;

use super::write_set::select_fields;
use super::{ItemOutcome, SinkTable, WriteSet};

/// A reference from a row of the item `child` to a key that is not in the table yet.
struct Dependency<'a> {
    child: usize,
    /// The index of the item that has `key`, or `None` if it is not in the write set.
    parent: Option<usize>,
    reference: &'a SelfReference,
    key: Row,
}

/// Defers or fails each of `items` whose parent, or a more distant ancestor, is missing from both the table and
/// `items`. Returns the others, with parents before their children. The savepoint `written` must be set.
pub(super) async fn sort_parents_first(
    table: &SinkTable,
    transaction: &mut Transaction,
    write_set: &mut WriteSet<'_>,
    items: Vec<usize>,
) -> Result<Vec<usize>> {
    let mut dependencies = Vec::new();
    for reference in table.write_plan.get_self_references() {
        dependencies
            .extend(find_dependencies(table, transaction, write_set, &items, reference).await?);
    }
    let dependencies_by_parent =
        dependencies.iter().into_group_map_by(|dependency| dependency.parent);
    let get_dependents =
        |parent| dependencies_by_parent.get(&parent).into_iter().flatten().copied();

    let mut blocked_dependencies = get_dependents(None).collect_vec();
    while let Some(Dependency { child, reference, key, .. }) = blocked_dependencies.pop() {
        let item_outcome = match write_set.can_defer(*child) {
            _ if write_set.item_outcomes.contains_key(child) => continue,
            true => ItemOutcome::Deferred,
            // A trigger may insert the parent, so validation is left to the database.
            false if table.write_plan.can_discard_rows() => continue,
            false => ItemOutcome::Failed(Error::item(format!(
                "it violates a foreign key: `{}` has no row with {}",
                table.name,
                table.describe_key(&reference.parent_fields, key.iter())
            ))),
        };
        write_set.item_outcomes.insert(*child, item_outcome);
        blocked_dependencies.extend(get_dependents(Some(*child)));
    }

    // Kahn's algorithm. Items in a cycle and their descendants go last, and the database validates them.
    let resolved_dependencies =
        dependencies.iter().filter(|dependency| dependency.parent.is_some());
    let mut parent_counts = resolved_dependencies.counts_by(|dependency| dependency.child);
    let (mut sorted_items, mut dependent_items): (Vec<_>, Vec<_>) =
        items.into_iter().partition(|item| !parent_counts.contains_key(item));
    let mut next_index = 0;
    while let Some(parent) = sorted_items.get(next_index).copied() {
        next_index += 1;
        for Dependency { child, .. } in get_dependents(Some(parent)) {
            let parent_count = parent_counts.entry(*child).or_default();
            *parent_count -= 1;
            sorted_items.extend((*parent_count == 0).then_some(*child));
        }
    }
    dependent_items.retain(|item| parent_counts[item] > 0);
    sorted_items.append(&mut dependent_items);
    sorted_items.retain(|item| !write_set.item_outcomes.contains_key(item));
    Ok(sorted_items)
}

async fn find_dependencies<'a>(
    table: &SinkTable,
    transaction: &mut Transaction,
    write_set: &WriteSet<'_>,
    items: &[usize],
    reference: &'a SelfReference,
) -> Result<Vec<Dependency<'a>>> {
    let SelfReference { child_fields, parent_fields } = reference;
    let rows = write_set.list_rows(items);
    let encode_key = |row: usize| {
        encode_hash_key(parent_fields.iter().map(|field| &write_set.rows[row][*field]))
    };
    let item_by_key: HashMap<_, _> =
        rows.iter().rev().map(|(item, row)| (encode_key(*row), *item)).collect();

    let mut dependencies = Vec::new();
    for (child, row) in rows {
        let key = select_fields(write_set.rows[row], child_fields);
        let parent = item_by_key.get(&encode_hash_key(&key)).copied();
        if !key.iter().any(Value::is_null) && parent != Some(child) {
            dependencies.push(Dependency { child, parent, reference, key });
        }
    }

    let keys = dependencies
        .iter()
        .map(|dependency| &dependency.key)
        .unique_by(|key| encode_hash_key(*key));
    let keys = keys.cloned().collect_vec();
    match transaction.find_existing_keys(&table.write_plan, parent_fields, &keys).await {
        Ok(existing_indexes) => {
            let existing_keys: HashSet<_> =
                existing_indexes.into_iter().map(|index| encode_hash_key(&keys[index])).collect();
            dependencies
                .retain(|dependency| !existing_keys.contains(&encode_hash_key(&dependency.key)));
        }
        // A key is invalid for its column. Bisection then finds the rejected items.
        Err(error) if error.class() == Class::Item => {
            transaction.execute_script("ROLLBACK TO written").await?;
            dependencies.retain(|dependency| dependency.parent.is_some());
        }
        Err(error) => return Err(error),
    }
    Ok(dependencies)
}
