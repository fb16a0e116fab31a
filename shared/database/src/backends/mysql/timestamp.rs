//! Reading, comparing and writing TIMESTAMP columns exactly in any session time zone.
//!
//! The server converts such a column to and from the session's local time, which is ambiguous in the hour that
//! repeats when daylight saving time ends.

use std::collections::HashMap;

use chrono::{DateTime, TimeDelta, Utc};
use chunkline_core::error::Result;
use chunkline_core::item::{Row, Value};
use itertools::Itertools;
use sqlx::{AssertSqlSafe, Executor, MySqlConnection};

use super::error::convert_error;
use super::time_zone::{fetch_offsets, format_offset};
use super::types::get_base_type;
use crate::TableColumn;

/// An upper bound, in seconds, on a single backward change of a zone's offset.
const MAX_SHIFT_SECONDS: i64 = 3 * 3600;
const SECONDS_PER_DAY: i64 = 24 * 3600;

/// Returns whether `column` is a TIMESTAMP. A DATETIME that is marked as `timestamptz` holds UTC, so it needs no
/// conversion and the result is `false`.
pub fn is_timestamp(column: &TableColumn) -> bool {
    get_base_type(&column.storage) == "timestamp"
}

/// Returns SQL for the TIMESTAMP `column` as a DATETIME in UTC. A zero value stays zero.
pub fn convert_to_utc(column: &str) -> String {
    let is_ambiguous = format!(
        "UNIX_TIMESTAMP({column} + INTERVAL {MAX_SHIFT_SECONDS} SECOND) - \
         UNIX_TIMESTAMP({column} - INTERVAL {MAX_SHIFT_SECONDS} SECOND) > 2 * {MAX_SHIFT_SECONDS}"
    );
    // MySQL passes a view's or a subquery's column through local time, unless it is copied to a temporary table.
    // MariaDB needs no copy, and skips these comments.
    let seconds = format!(
        "/*!80014 IF({is_ambiguous}, (SELECT UNIX_TIMESTAMP(copy) FROM (SELECT {column} AS copy) AS copies), */ \
         UNIX_TIMESTAMP({column}) /*!80014 ) */"
    );
    format!(
        "COALESCE(TIMESTAMP '1970-01-01 00:00:00' + INTERVAL NULLIF({seconds}, 0) SECOND, {column})"
    )
}

/// Returns SQL for `utc`, an expression in UTC, in the session's time zone.
pub fn convert_to_local(utc: &str) -> String {
    format!("CONVERT_TZ({utc}, '+00:00', @@time_zone)")
}

/// Returns the condition that the TIMESTAMP `column` is `=`, `>`, `>=`, `<` or `<=` the expression `utc`. The condition
/// includes bounds in local time, so that the server can use an index. Near a change of the zone's offset, the bounds
/// are widened by `MAX_SHIFT_SECONDS`.
pub fn compare_timestamp(column: &str, operator: &str, utc: &str) -> String {
    let format_shifted =
        |sql: &str, sign: char| format!("{sql} {sign} INTERVAL {MAX_SHIFT_SECONDS} SECOND");
    let local = convert_to_local(utc);
    let [earlier, later] = ['-', '+'].map(|sign| convert_to_local(&format_shifted(utc, sign)));
    let is_stable = format!("{} = {}", format_shifted(&earlier, '+'), format_shifted(&later, '-'));
    let [lower, upper] =
        [earlier, later].map(|widened_bound| format!("IF({is_stable}, {local}, {widened_bound})"));
    let bounds = match &operator[..1] {
        ">" => format!(">= {lower}"),
        "<" => format!("<= {upper}"),
        _ => format!("BETWEEN {lower} AND {upper}"),
    };
    format!("({column} {bounds} AND {} {operator} {utc})", convert_to_utc(column))
}

/// Calls `operation` with `rows`, whose values belong to `columns`, after converting each instant for a TIMESTAMP
/// column to the session's local time. If any instant is near a change of the zone's UTC offset, the session's time
/// zone is fixed to its current offset while `operation` runs.
pub async fn with_local_times<T>(
    session: &mut MySqlConnection,
    columns: &[&TableColumn],
    rows: &[&Row],
    operation: impl AsyncFnOnce(&mut MySqlConnection, &[&Row]) -> Result<T>,
) -> Result<T> {
    let timestamp_indexes = columns.iter().copied().positions(is_timestamp).collect_vec();
    if timestamp_indexes.is_empty() || is_session_in_utc(session).await? {
        return operation(session, rows).await;
    }
    let mut unix_times = Vec::new();
    for (row, index) in rows.iter().cartesian_product(&timestamp_indexes) {
        if let Value::Instant(instant) = row[*index] {
            unix_times.push(instant.timestamp());
        }
    }
    if let Some(offsets) = fetch_stable_offsets(session, &unix_times).await? {
        let rows = shift_rows(rows, &timestamp_indexes, |instant| offsets[&instant.timestamp()]);
        return operation(session, &Vec::from_iter(&rows)).await;
    }
    let now = Utc::now().timestamp();
    let offset = fetch_offsets(session, "@@time_zone", vec![now]).await?[&now];
    let set_offset_sql = format!(
        "SET @chunkline_named_zone = @@time_zone; SET time_zone = '{}'",
        format_offset(offset)
    );
    session.execute(AssertSqlSafe(set_offset_sql)).await.map_err(convert_error)?;
    let rows = shift_rows(rows, &timestamp_indexes, |_| offset);
    let outcome = operation(session, &Vec::from_iter(&rows)).await;
    session.execute("SET time_zone = @chunkline_named_zone").await.map_err(convert_error)?;
    outcome
}

pub(super) async fn is_session_in_utc(session: &mut MySqlConnection) -> Result<bool> {
    let sql =
        "SELECT IF(@@time_zone = 'SYSTEM', @@system_time_zone, @@time_zone) IN ('UTC', '+00:00')";
    sqlx::query_scalar(sql).fetch_one(session).await.map_err(convert_error)
}

/// Returns the session zone's offset at each of the Unix times `seconds`, or `None` if any of them is near a change of
/// offset. Offsets are first compared at the day boundaries around each time. Only if those differ are they compared
/// `MAX_SHIFT_SECONDS` before and after it.
async fn fetch_stable_offsets(
    session: &mut MySqlConnection,
    seconds: &[i64],
) -> Result<Option<HashMap<i64, i64>>> {
    // Outside this range CONVERT_TZ may return its argument.
    if seconds.iter().any(|second| {
        !(2 * SECONDS_PER_DAY..i64::from(i32::MAX) - 2 * SECONDS_PER_DAY).contains(second)
    }) {
        return Ok(None);
    }
    let range_functions: [fn(i64) -> [i64; 2]; 2] = [
        |second| {
            [
                (second / SECONDS_PER_DAY - 1) * SECONDS_PER_DAY,
                (second / SECONDS_PER_DAY + 2) * SECONDS_PER_DAY,
            ]
        },
        |second| [second - MAX_SHIFT_SECONDS, second + MAX_SHIFT_SECONDS],
    ];
    let (mut pending_seconds, mut stable_offsets) = (seconds.to_vec(), HashMap::new());
    for get_range in range_functions {
        let range_bounds = pending_seconds.iter().copied().flat_map(get_range).unique().collect();
        let offsets = fetch_offsets(session, "@@time_zone", range_bounds).await?;
        pending_seconds.retain(|second| {
            let [before, after] = get_range(*second).map(|end| offsets[&end]);
            stable_offsets.insert(*second, before);
            before != after
        });
        if pending_seconds.is_empty() {
            return Ok(Some(stable_offsets));
        }
    }
    Ok(None)
}

fn shift_rows(
    rows: &[&Row],
    indexes: &[usize],
    get_offset: impl Fn(DateTime<Utc>) -> i64,
) -> Vec<Row> {
    let mut rows = rows.iter().copied().cloned().collect_vec();
    for row in &mut rows {
        for index in indexes {
            if let Value::Instant(instant) = row[*index] {
                let local = instant.checked_add_signed(TimeDelta::seconds(get_offset(instant)));
                row[*index] = local.unwrap_or(instant).naive_utc().into();
            }
        }
    }
    rows
}
