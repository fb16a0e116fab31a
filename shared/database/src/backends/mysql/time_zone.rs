//! Setting a session's time zone, including on a server that has no time zone tables.

use std::collections::HashMap;

use chrono::{DateTime, Utc};
use chrono_tz::Tz;
use chunkline_core::error::Result;
use itertools::Itertools;
use sqlx::{AssertSqlSafe, Executor, MySqlConnection};

use super::error::{convert_error, has_error_number};
use crate::time_zone::get_offset;

/// A user variable with the zone that the session started in: the URL's, or else the server's.
pub(super) const DEFAULT_ZONE_VARIABLE: &str = "@chunkline_default_zone";

/// The Unix time of 2000-01-01. A fallback zone is equivalent to the requested zone if their UTC offsets match in
/// weekly samples from this time until a year from now.
const FIRST_SAMPLE_UNIX_TIME: i64 = 946_684_800;
const SECONDS_PER_WEEK: usize = 7 * 24 * 3600;

/// Sets the session's time zone to `time_zone`, or restores the initial zone if it is `None`. Returns `false` if it had
/// to approximate a zone that has a variable UTC offset by the current offset.
pub async fn set_time_zone(session: &mut MySqlConnection, time_zone: Option<Tz>) -> Result<bool> {
    const UNKNOWN_TIME_ZONE: u16 = 1298;
    let build_statement = |zone: &str| AssertSqlSafe(format!("SET time_zone = {zone}"));
    let Some(time_zone) = time_zone else {
        session.execute(build_statement(DEFAULT_ZONE_VARIABLE)).await.map_err(convert_error)?;
        return Ok(true);
    };
    match session.execute(build_statement(&format!("'{time_zone}'"))).await {
        Err(error) if has_error_number(&error, &[UNKNOWN_TIME_ZONE]) => {}
        outcome => return outcome.map(|_| true).map_err(convert_error),
    }
    let now = Utc::now();
    let expected_offsets: HashMap<i64, i64> = (FIRST_SAMPLE_UNIX_TIME
        ..now.timestamp() + 53 * SECONDS_PER_WEEK as i64)
        .step_by(SECONDS_PER_WEEK)
        .filter_map(DateTime::from_timestamp_secs)
        .map(|instant| (instant.timestamp(), get_offset(time_zone, instant)))
        .collect();
    let has_fixed_offset = expected_offsets.values().all_equal();
    let samples = expected_offsets.keys().copied().collect();
    let matches_system_zone =
        !has_fixed_offset && fetch_offsets(session, "'SYSTEM'", samples).await? == expected_offsets;
    let fallback_zone = if matches_system_zone {
        "SYSTEM".to_owned()
    } else {
        format_offset(get_offset(time_zone, now))
    };
    session.execute(build_statement(&format!("'{fallback_zone}'"))).await.map_err(convert_error)?;
    Ok(has_fixed_offset || matches_system_zone)
}

/// Returns the UTC offset of `zone`, an SQL expression, in seconds at each of `unix_times`.
pub(super) async fn fetch_offsets(
    session: &mut MySqlConnection,
    zone: &str,
    unix_times: Vec<i64>,
) -> Result<HashMap<i64, i64>> {
    let utc = "TIMESTAMP '1970-01-01 00:00:00' + INTERVAL unix_time SECOND";
    let sql = format!(
        "SELECT unix_time, TIMESTAMPDIFF(SECOND, {utc}, CONVERT_TZ({utc}, '+00:00', {zone}))
         FROM JSON_TABLE('{unix_times:?}', '$[*]' COLUMNS (unix_time BIGINT PATH '$')) AS samples"
    );
    let query = sqlx::query_as::<_, (i64, i64)>(AssertSqlSafe(sql)).persistent(false);
    Ok(query.fetch_all(session).await.map_err(convert_error)?.into_iter().collect())
}

/// Formats an offset in seconds as `+09:00`.
pub(super) fn format_offset(offset: i64) -> String {
    let (sign, minutes) = (if offset < 0 { '-' } else { '+' }, offset.abs() / 60);
    format!("{sign}{:02}:{:02}", minutes / 60, minutes % 60)
}
