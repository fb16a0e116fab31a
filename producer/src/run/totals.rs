//! Checks whether the totals that a step accumulated have been reset.

use chunkline_connector::sink::TableSink;
use chunkline_core::error::{Class, Result};
use chunkline_core::item::{Key, Merge};
use chunkline_core::params::Params;
use chunkline_database::{Database, Relation, Select, Table, WriteMode};
use chunkline_ledger::{Ledger, SinkRows};
use itertools::Itertools;

/// Whether `sink` accumulates, and each of its `add` columns is zero or null in every row of `table` that `run` may
/// have written. `rows` describes the rows that `run` wrote. The `min` and `max` columns are ignored, since repeating
/// an item does not change them.
pub(super) async fn are_totals_reset(
    ledger: &Ledger,
    database: &Database,
    sink: &dyn TableSink,
    table: &Table,
    run: &str,
    rows: &SinkRows,
) -> Result<bool> {
    if sink.policy().mode != WriteMode::Accumulate {
        return Ok(false);
    }
    let relation = Relation::from_table(table);
    let add_fields = sink.policy().merges.iter().positions(|merge| *merge == Some(Merge::Add));
    let add_column_indexes: Vec<_> = add_fields
        .filter_map(|field| relation.columns.position(&sink.input_columns()[field].name).ok())
        .collect();
    let Some(first_index) = add_column_indexes.first() else { return Ok(true) };
    // Unlike `<> 0`, this also works for PostgreSQL's `money` and for a decimal that SQLite stores as text.
    let nonzero_condition = add_column_indexes
        .iter()
        .map(|index| format!("{0} * 1 <> {0} * 0", relation.column(*index)))
        .join(" OR ");
    let mut select = relation.select([*first_index]);
    let params = ledger.get_run(run).await?.params;
    let mut conditions = build_key_conditions(&mut select, &relation, rows, &params);
    conditions.push(nonzero_condition);
    select.push_clause(&format!("WHERE ({}) LIMIT 1", conditions.join(") AND (")));
    match database.fetch_rows(&select).await {
        // A sampled value does not convert to its column's current type.
        Err(error) if error.class() == Class::Item => Ok(false),
        nonzero_rows => Ok(nonzero_rows?.is_empty()),
    }
}

/// Returns conditions that match at least all of `rows`. If `rows.sample` is incomplete, a key column gets a condition
/// only if all sampled rows have the same value in it and that value is in `params`, such as the run's date.
fn build_key_conditions(
    select: &mut Select<'_>,
    relation: &Relation,
    rows: &SinkRows,
    params: &Params,
) -> Vec<String> {
    let Some(sample) = rows.sample.as_ref().filter(|sample| !sample.columns.is_empty()) else {
        return Vec::new();
    };
    let indexes = sample.columns.iter().map(|name| relation.columns.position(name));
    let Ok(indexes) = indexes.collect::<Result<Vec<_>>>() else { return Vec::new() };
    if sample.rows.len() as u64 >= rows.row_count {
        return vec![select.match_keys(&indexes, &sample.rows)];
    }
    let build_condition = |(field, index): (usize, &usize)| {
        let value = sample.rows.iter().map(|key| &key.0[field]).all_equal_value().ok()?;
        let key = Key(vec![value.clone()].into());
        params.values().contains(&value.to_string()).then(|| select.match_keys(&[*index], &[key]))
    };
    indexes.iter().enumerate().filter_map(build_condition).collect()
}
