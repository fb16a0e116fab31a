//! Computing an accumulating write's totals in process, since SQLite would add decimals and large integers as floats.
//! SQLite allows one writer at a time, so nothing changes between the read and the write.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Column, Row, Type, Value, encode_hash_key};
use itertools::Itertools;

use super::rows::restore_type;
use super::worker::Worker;
use super::write::join_stored_rows;
use crate::WritePlan;

/// Returns the rows to write: the totals for existing keys, and those for new keys.
pub async fn compute_totals(
    session: &Worker,
    write: &WritePlan,
    rows: &[&Row],
) -> Result<(Vec<Row>, Vec<Row>)> {
    let (mut partial_totals, mut indexes_by_key) = (Vec::<Row>::new(), HashMap::new());
    for row in rows {
        match indexes_by_key.entry(encode_key(write, row)) {
            Entry::Occupied(entry) => merge_row(write, &mut partial_totals[*entry.get()], row)?,
            Entry::Vacant(entry) => {
                entry.insert(partial_totals.len());
                partial_totals.push(Row::clone(row));
            }
        }
    }

    let select_list =
        (0..write.targets.len()).map(|index| write.qualify_column("old", index)).join(", ");
    let exists_condition = write.qualify_column("old", write.policy.key[0]) + " IS NOT NULL";
    // Indexed by the stored key, which several distinct input keys may match.
    let mut updated_totals = HashMap::new();
    for (index, stored_row) in
        join_stored_rows(session, write, &partial_totals, &select_list, &exists_condition).await?
    {
        let total = match updated_totals.entry(encode_key(write, &stored_row)) {
            Entry::Occupied(total) => total.into_mut(),
            Entry::Vacant(entry) => entry.insert(restore_merged_types(write, stored_row)?),
        };
        merge_row(write, total, &std::mem::take(&mut partial_totals[index]))?;
    }
    partial_totals.retain(|partial_total| !partial_total.is_empty());
    Ok((updated_totals.into_values().collect(), partial_totals))
}

fn encode_key(write: &WritePlan, row: &Row) -> Vec<u8> {
    encode_hash_key(write.policy.key.iter().map(|index| &row[*index]))
}

fn restore_merged_types(write: &WritePlan, mut stored_row: Row) -> Result<Row> {
    for index in write.policy.merges.iter().positions(Option::is_some) {
        let (value, Column { name, kind, .. }) = (&mut stored_row[index], write.column(index));
        restore_type(value, *kind);
        if !value.is_null() && value.kind() != *kind {
            let excerpt = value.excerpt();
            return Err(Error::item(format!(
                "column `{name}` holds {excerpt}, which is not of type {kind}"
            )));
        }
    }
    Ok(stored_row)
}

fn merge_row(write: &WritePlan, total: &mut Row, row: &Row) -> Result<()> {
    for index in write.get_assigned_fields() {
        let (accumulator, value) = (&mut total[index], &row[index]);
        let Column { name, kind, .. } = write.column(index);
        match write.policy.merges[index] {
            Some(merge) => merge.apply(accumulator, value),
            None if value.is_null() && write.policy.keep_existing.contains(&index) => continue,
            None => {
                accumulator.clone_from(value);
                continue;
            }
        }
        let overflowed = match accumulator {
            Value::Decimal(_) => *kind == Type::Integer,
            Value::Float(sum) => sum.is_infinite(),
            _ => false,
        };
        if overflowed {
            return Err(Error::item(format!(
                "column `{name}`: the sum {accumulator} is out of range"
            )));
        }
    }
    Ok(())
}
