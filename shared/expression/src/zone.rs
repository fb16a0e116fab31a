//! Time zones: the argument of `AT TIME ZONE`, and the job's `time_zone`.

use std::str::FromStr;

use chrono::{Datelike, FixedOffset, NaiveDateTime, Offset, TimeDelta, TimeZone};
use chrono_tz::{TZ_VARIANTS, Tz};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::Value;

/// A `timestamptz` argument, with the zone in which its calendar fields are read.
#[derive(Clone, Copy)]
pub struct ZonedInstant {
    pub utc: NaiveDateTime,
    pub zone: Zone,
}

impl ZonedInstant {
    pub fn to_local(self) -> NaiveDateTime {
        self.zone.to_local(self.utc)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Zone(pub Tz);

/// chrono-tz lists offset transitions up to this year.
const LAST_TRANSITION_YEAR: i32 = 2099;

impl FromStr for Zone {
    type Err = Error;

    /// PostgreSQL reads an abbreviation such as `CET` without daylight saving time, and `+09` as west of Greenwich, so
    /// only full names are accepted.
    fn from_str(name: &str) -> Result<Self> {
        let has_full_name =
            |zone: &Tz| zone.name().contains('/') || matches!(zone, Tz::UTC | Tz::GMT);
        let mut zones =
            name.parse().into_iter().chain(TZ_VARIANTS.iter().copied()).filter(has_full_name);
        zones.find(|zone| zone.name().eq_ignore_ascii_case(name)).map(Self).ok_or_else(|| {
            Error::item(format!("unknown time zone {name:?}; give a name such as 'Asia/Seoul'"))
        })
    }
}

impl Zone {
    pub const UTC: Self = Self(Tz::UTC);

    pub fn to_local(self, utc: NaiveDateTime) -> NaiveDateTime {
        utc + self.offset_at(shift_to_supported_year(utc))
    }

    /// An ambiguous `local` time uses the offset after the transition, and a nonexistent one the offset before it.
    pub fn to_utc(self, local: NaiveDateTime) -> NaiveDateTime {
        let equivalent_local = shift_to_supported_year(local);
        let offset = self.0.offset_from_local_datetime(&equivalent_local).latest();
        local
            - offset.map_or_else(
                || self.offset_at(equivalent_local - TimeDelta::days(1)),
                |offset| offset.fix(),
            )
    }

    /// The text of the instant `utc` in this zone, such as `2026-03-25 08:30:00+09`.
    pub fn format_instant(self, utc: NaiveDateTime) -> String {
        let offset = self.offset_at(shift_to_supported_year(utc));
        let local = Value::from(utc + offset).to_string();
        let (local, era) = local.split_at(local.trim_suffix(" BC").len());
        format!("{local}{}{era}", offset.to_string().trim_suffix(":00"))
    }

    fn offset_at(self, utc: NaiveDateTime) -> FixedOffset {
        self.0.offset_from_utc_datetime(&utc).fix()
    }
}

/// Moves a `timestamp` after `LAST_TRANSITION_YEAR` to the latest year, up to that one, in which its date has the same
/// weekday. Daylight saving rules recur indefinitely, so the UTC offset is the same.
fn shift_to_supported_year(timestamp: NaiveDateTime) -> NaiveDateTime {
    let mut candidates = (1..=timestamp.year().min(LAST_TRANSITION_YEAR))
        .rev()
        .filter_map(|year| timestamp.with_year(year));
    candidates.find(|candidate| candidate.weekday() == timestamp.weekday()).unwrap_or(timestamp)
}
