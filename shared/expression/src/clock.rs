//! The functions that read the clock, which only a `compute` parameter may call.

use std::fmt::Display;

use chrono::{DateTime, SubsecRound, TimeDelta, Timelike, Utc};
use chunkline_core::error::Error;
use chunkline_core::item::Value;

use crate::zone::Zone;

type ClockFn = fn(DateTime<Utc>, Zone) -> Value;

pub const FUNCTIONS: &[(&str, ClockFn)] = &[
    ("now", |now, _| truncate_to_micros(now)),
    ("current_timestamp", |now, _| truncate_to_micros(now)),
    ("current_date", |now, zone| zone.to_local(now.naive_utc()).date().into()),
    ("kma_latest_issue", |now, _| get_kma_latest_issue(now)),
];

pub fn clock_not_allowed_error(call: impl Display) -> Error {
    Error::fatal(format!(
        "`{call}` reads the clock, but a chunk that is delivered again must give the same rows; \
         add `NAME = {{ compute = \"{call}\" }}` to [params] and write `:NAME` here"
    ))
}

/// Truncates `now` to microseconds, the precision of database timestamps.
fn truncate_to_micros(now: DateTime<Utc>) -> Value {
    now.trunc_subsecs(6).into()
}

/// The UTC offset of Korea Standard Time, which has no daylight saving time.
const KST_OFFSET: TimeDelta = TimeDelta::hours(9);
/// The Korea Meteorological Administration (KMA) issues a short-term forecast every three hours from 02:00 KST, and
/// publishes it ten minutes later.
const HOURS_BETWEEN_ISSUES: u32 = 3;
const FIRST_ISSUE_HOUR: u32 = 2;
const PUBLICATION_DELAY: TimeDelta = TimeDelta::minutes(10);

fn get_kma_latest_issue(now: DateTime<Utc>) -> Value {
    let cutoff = now.naive_utc() + KST_OFFSET - PUBLICATION_DELAY;
    let hours_ago = (cutoff.hour() + 24 - FIRST_ISSUE_HOUR) % HOURS_BETWEEN_ISSUES;
    (cutoff - TimeDelta::hours(hours_ago.into())).format("%Y%m%d%H00").to_string().into()
}
