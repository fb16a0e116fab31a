//! Detecting rows that a trigger or rule discarded, as opposed to routed to another table or left unchanged.

use std::collections::HashMap;

use chunkline_core::error::Result;
use itertools::Itertools;
use sqlx::{AssertSqlSafe, PgConnection};

use super::error::convert_error;
use super::write::{build_condition, build_new_value};
use crate::{WriteMode, WritePlan, WriteResult};

pub struct RowCounts {
    pub input_count: u64,
    /// The affected row count that the statement reported.
    pub written_count: u64,
    /// The result of [`count_routed_rows`] before the statement.
    pub initial_routed_counts: HashMap<i64, i64>,
}

/// Returns the number of rows that this session has written to each table that could receive the sink's rows, by
/// OID. If the sink is a view, every table is a candidate. Otherwise a candidate must have a column for every field.
pub async fn count_routed_rows(
    session: &mut PgConnection,
    write: &WritePlan,
) -> Result<HashMap<i64, i64>> {
    if !write.catalog.can_discard {
        return Ok(HashMap::new());
    }
    let sql = "SELECT oid::bigint, row_count
               FROM pg_class, LATERAL (SELECT pg_stat_get_xact_tuples_inserted(oid)
                                              + pg_stat_get_xact_tuples_updated(oid)) AS counts (row_count)
               WHERE relkind = 'r' AND relpersistence = 'p' AND relnamespace <> 'pg_catalog'::regnamespace
                 AND CASE WHEN row_count > 0
                          THEN $1 <@ ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = pg_class.oid) END";
    let columns =
        write.columns().filter(|_| !write.catalog.is_view).map(|target| &*target.column.name);
    let counts = sqlx::query_as(sql)
        .bind(columns.collect_vec())
        .fetch_all(session)
        .await
        .map_err(convert_error)?;
    Ok(counts.into_iter().collect())
}

/// Determines from `counts` whether rows were discarded. `staged_query` is the query of the staged rows, or `None` if
/// the rows were copied directly into the table.
pub async fn classify_write(
    session: &mut PgConnection,
    write: &WritePlan,
    counts: RowCounts,
    staged_query: Option<String>,
) -> Result<WriteResult> {
    if !write.catalog.can_discard
        || (counts.written_count >= counts.input_count && write.policy.mode != WriteMode::Update)
    {
        return Ok(WriteResult::Complete);
    }
    let (expected_count, unapplied_count) =
        match staged_query.filter(|_| write.policy.mode != WriteMode::Insert) {
            Some(staged_query) => count_unapplied_rows(session, write, &staged_query).await?,
            None => (counts.input_count, counts.input_count),
        };
    if counts.written_count == expected_count || unapplied_count == 0 {
        return Ok(WriteResult::Complete);
    }
    if counts.written_count > 0 {
        return Ok(WriteResult::PartlyDiscarded);
    }
    let routed_counts =
        count_routed_rows(session, write).await?.into_iter().map(|(table_oid, row_count)| {
            (row_count - counts.initial_routed_counts.get(&table_oid).unwrap_or(&0)).cast_unsigned()
        });
    // A view's trigger may write each row to several tables.
    let routed_count =
        if write.catalog.is_view { routed_counts.max().unwrap_or(0) } else { routed_counts.sum() };
    Ok(match routed_count {
        0 if unapplied_count == counts.input_count => WriteResult::Discarded,
        _ if routed_count == expected_count => WriteResult::Complete,
        _ => WriteResult::PartlyDiscarded,
    })
}

/// Returns the number of rows that the statement should affect, and how many of those it would still change.
async fn count_unapplied_rows(
    session: &mut PgConnection,
    write: &WritePlan,
    staged_query: &str,
) -> Result<(u64, u64)> {
    let old_values =
        write.get_assigned_fields().map(|field| write.qualify_column("old", field)).join(", ");
    let new_values =
        write.get_assigned_fields().map(|field| build_new_value(write, "new", field)).join(", ");
    let sql = format!(
        "SELECT coalesce(sum(greatest(match_count, 1)), 0)::bigint, count(*) FILTER (WHERE is_applied IS NOT true)
         FROM ({staged_query}) AS new ({}), LATERAL (
             SELECT count(*), bool_and({} IS NOT true OR ROW({old_values})::text = ROW({new_values})::text)
             FROM {} AS old WHERE ({}) = ({})) AS matches (match_count, is_applied)",
        write.format_all_columns(),
        build_condition(write, "new"),
        write.table.sql,
        write.qualify_key("old"),
        write.qualify_key("new"),
    );
    let (expected_count, unapplied_count): (i64, i64) =
        sqlx::query_as(AssertSqlSafe(sql)).fetch_one(session).await.map_err(convert_error)?;
    Ok((expected_count.cast_unsigned(), unapplied_count.cast_unsigned()))
}
