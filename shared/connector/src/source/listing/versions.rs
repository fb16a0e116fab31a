//! The incremental cursor of a listing.
//!
//! A record may change after its page was read, and a later page may then hold a greater version. The cursor therefore
//! advances only to a version that is known to precede the start of the listing.

use std::cmp::Ordering;
use std::time::Duration;

use chrono::{DateTime, Days, TimeDelta, Utc};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Type, Value};
use chunkline_ledger::ListingCursor;
use serde::{Deserialize, Serialize};

use super::Listing;
use super::types::{convert_value, detect_type};
use crate::source::{VersionDistance, to_wall_clock};

/// The default `overlap` for a time. It covers changes that become visible in the API some time after their timestamp.
const DEFAULT_TIME_OVERLAP: Duration = Duration::from_secs(300);

/// The default `overlap` for an integer. It is not 0, because the API's filter may be exclusive, and several records
/// may share a version.
const DEFAULT_INTEGER_OVERLAP: u32 = 1;

/// No time zone is further behind UTC.
const MIN_UTC_OFFSET: TimeDelta = TimeDelta::hours(-12);

/// The greatest versions observed so far in one listing, and its start time.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct ObservedVersions {
    /// A time before the first page was read, by the API's clock.
    pub started_at: Option<DateTime<Utc>>,
    pub first_page_max: Option<Value>,
    pub max: Option<Value>,
}

impl Listing {
    /// Returns the cursor of a new step. If the step that stored `previous_cursor` left unwritten items, the same
    /// version range is listed again.
    pub fn continue_cursor(
        &self,
        previous_cursor: ListingCursor,
        has_unwritten_items: bool,
    ) -> Result<ListingCursor> {
        if has_unwritten_items {
            return Ok(previous_cursor);
        }
        let since =
            previous_cursor.settled_version.as_ref().map(|version| self.subtract_overlap(version));
        Ok(ListingCursor { since: since.transpose()?, ..previous_cursor })
    }

    /// Adds the version in a record's `values` to `versions`.
    pub(super) fn observe_version(
        &self,
        versions: &mut ObservedVersions,
        values: &[Result<Value>],
    ) -> Result<()> {
        let Some(index) = self.version_index else { return Ok(()) };
        let value = match &values[index] {
            Ok(Value::Text(text)) if text.is_empty() => return Ok(()),
            Ok(Value::Null) | Err(_) => return Ok(()),
            Ok(value) => value,
        };
        let kind = match (&versions.max, self.source.columns()[index].kind) {
            (Some(max), _) => max.kind(),
            (None, Type::Any | Type::Text) => match detect_type(value) {
                Type::Text => Type::Integer,
                kind => kind,
            },
            (None, kind) => kind,
        };
        let version = match convert_value(value.clone(), kind) {
            Ok(version) if version.kind() == kind => version,
            // Once the type is known, an invalid version is ignored: it does not advance the cursor.
            _ if versions.max.is_some() || self.source.columns()[index].kind == kind => {
                return Ok(());
            }
            _ => value.clone(),
        };
        if versions.max.is_none() {
            self.subtract_overlap(&version)?;
        }
        versions.max = select_greater(versions.max.take(), Some(version));
        Ok(())
    }

    /// Returns `cursor` after a complete listing that contained `versions`.
    pub(super) fn advance_cursor(
        &self,
        cursor: &ListingCursor,
        versions: &ObservedVersions,
    ) -> ListingCursor {
        let max_version = select_greater(cursor.max_version.clone(), versions.max.clone());
        let started_at = versions.started_at.unwrap_or_default();
        let local_start_time = match self.time_zone {
            Some(zone) => to_wall_clock(started_at, zone),
            None => started_at + MIN_UTC_OFFSET,
        };
        let settled_version = match max_version {
            Some(Value::Instant(max)) => Some(max.min(started_at).into()),
            Some(Value::Timestamp(max)) => Some(max.min(local_start_time.naive_utc()).into()),
            Some(Value::Date(max)) => Some(max.min(local_start_time.date_naive()).into()),
            // An integer version cannot be compared with the start time. The versions of an earlier listing and of the
            // first page are known to precede any later change.
            _ => select_greater(cursor.max_version.clone(), versions.first_page_max.clone()),
        };
        ListingCursor {
            since: cursor.since.clone(),
            settled_version: select_greater(cursor.settled_version.clone(), settled_version),
            max_version,
        }
    }

    fn subtract_overlap(&self, version: &Value) -> Result<Value> {
        let default_overlap = match version {
            Value::Integer(_) => VersionDistance::Count(DEFAULT_INTEGER_OVERLAP),
            _ => VersionDistance::Duration(DEFAULT_TIME_OVERLAP),
        };
        let to_delta = |duration| TimeDelta::from_std(duration).ok();
        let since = match (version, self.overlap.unwrap_or(default_overlap)) {
            (Value::Integer(version), VersionDistance::Count(count)) => {
                Some(version.saturating_sub(count.into()).into())
            }
            (Value::Instant(time), VersionDistance::Duration(duration)) => {
                to_delta(duration).and_then(|delta| time.checked_sub_signed(delta)).map(Value::from)
            }
            (Value::Timestamp(time), VersionDistance::Duration(duration)) => {
                to_delta(duration).and_then(|delta| time.checked_sub_signed(delta)).map(Value::from)
            }
            (Value::Date(date), VersionDistance::Duration(duration)) => date
                .checked_sub_days(Days::new(duration.as_secs().div_ceil(86_400)))
                .map(Value::from),
            _ => None,
        };
        since.ok_or_else(|| {
            Error::fatal(format!(
                "cannot subtract `overlap` from the version {}; expected an ISO 8601 time with a duration \
                 such as \"5min\", or an integer with a number",
                version.excerpt()
            ))
            .with_code("listing_version_invalid")
        })
    }
}

/// Returns the greater version, or `newer` if their types differ.
fn select_greater(older: Option<Value>, newer: Option<Value>) -> Option<Value> {
    match (older, newer) {
        (Some(older), Some(newer)) if older.order(&newer) == Some(Ordering::Greater) => Some(older),
        (older, newer) => newer.or(older),
    }
}
