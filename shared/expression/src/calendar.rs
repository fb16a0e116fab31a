//! Dates and their parts.

use std::str::FromStr;

use bigdecimal::{BigDecimal, ToPrimitive};
use chrono::{
    DateTime, Datelike, DurationRound, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta, Timelike,
    Utc, Weekday,
};
use chunkline_core::error::{Error, Result};

use crate::zone::ZonedInstant;

pub fn date_out_of_range_error() -> Error {
    Error::item("the date is out of range")
}

pub fn add_days(date: NaiveDate, day_count: i64) -> Result<NaiveDate> {
    TimeDelta::try_days(day_count)
        .and_then(|delta| date.checked_add_signed(delta))
        .ok_or_else(date_out_of_range_error)
}

/// Rejects unsupported years: chrono and PostgreSQL number the years before 1 differently, and chrono panics near its
/// maximum, 262,142.
pub fn check_year_range<T: Datelike>(date: T) -> Result<T> {
    match date.year() {
        1..=200_000 => Ok(date),
        _ => Err(Error::item("date arithmetic and functions take the years 1 to 200000")),
    }
}

/// The instant that is `seconds` after the Unix epoch, rounded to a microsecond.
pub fn convert_unix_time(seconds: f64) -> Result<DateTime<Utc>> {
    // PostgreSQL rounds relative to its own epoch, 2000-01-01, which can change the last digit.
    const POSTGRES_EPOCH_SECONDS: i64 = 946_684_800;
    let micros = ((seconds - POSTGRES_EPOCH_SECONDS as f64) * 1e6).round_ties_even().to_i64();
    let micros = micros.and_then(|micros| micros.checked_add(POSTGRES_EPOCH_SECONDS * 1_000_000));
    micros
        .and_then(DateTime::from_timestamp_micros)
        .ok_or_else(date_out_of_range_error)
        .and_then(check_year_range)
}

pub fn make_date(year: i64, month: i64, day: i64) -> Result<NaiveDate> {
    let try_build_date = || {
        let year = year.try_into().ok().filter(|year| *year > 0)?;
        NaiveDate::from_ymd_opt(year, month.try_into().ok()?, day.try_into().ok()?)
    };
    try_build_date()
        .ok_or_else(|| Error::item(format!("there is no date {year:04}-{month:02}-{day:02}")))
}

/// Looks up `name` in `units`. The match is case-insensitive and accepts the plural.
pub fn find_unit<T: Copy>(name: &str, units: &[(&str, T)]) -> Result<T> {
    let name = name.to_lowercase();
    let matching_unit = units.iter().find(|unit| unit.0 == name.trim_suffix('s'));
    matching_unit.map(|unit| unit.1).ok_or_else(|| {
        let names = units.iter().map(|unit| unit.0).collect::<Vec<_>>().join("`, `");
        Error::item(format!("the unit `{name}` is not supported here; use one of `{names}`"))
    })
}

/// A date field that `extract` supports.
#[derive(Clone, Copy)]
pub struct DatePart(fn(NaiveDate) -> i64);

const DATE_PARTS: &[(&str, DatePart)] = &[
    ("year", DatePart(|date| date.year().into())),
    ("quarter", DatePart(|date| date.quarter().into())),
    ("month", DatePart(|date| date.month().into())),
    ("week", DatePart(|date| date.iso_week().week().into())),
    ("day", DatePart(|date| date.day().into())),
    ("dow", DatePart(|date| date.weekday().num_days_from_sunday().into())),
    ("doy", DatePart(|date| date.ordinal().into())),
    ("isodow", DatePart(|date| date.weekday().number_from_monday().into())),
    ("isoyear", DatePart(|date| date.iso_week().year().into())),
    ("epoch", DatePart(|date| NaiveDateTime::from(date).and_utc().timestamp())),
];

/// A time field that `extract` supports: a function that returns the unscaled value, and its decimal scale. The
/// function takes a timestamp, so that `epoch` works for both times and timestamps.
#[derive(Clone, Copy)]
pub struct TimePart(fn(NaiveDateTime) -> i64, i64);

const TIME_PARTS: &[(&str, TimePart)] = &[
    ("hour", TimePart(|timestamp| timestamp.hour().into(), 0)),
    ("minute", TimePart(|timestamp| timestamp.minute().into(), 0)),
    ("second", TimePart(get_micros_of_minute, 6)),
    ("millisecond", TimePart(get_micros_of_minute, 3)),
    ("microsecond", TimePart(get_micros_of_minute, 0)),
    ("epoch", EPOCH_PART),
];

const EPOCH_PART: TimePart = TimePart(|timestamp| timestamp.and_utc().timestamp_micros(), 6);

fn get_micros_of_minute(timestamp: NaiveDateTime) -> i64 {
    (timestamp.second() * 1_000_000 + timestamp.nanosecond() / 1000).into()
}

/// A timestamp field that `extract` supports.
#[derive(Clone, Copy)]
pub enum Part {
    Date(DatePart),
    Time(TimePart),
    /// The only part of an instant that does not depend on the time zone.
    Epoch,
}

impl FromStr for DatePart {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        find_unit(name, DATE_PARTS)
    }
}

impl FromStr for TimePart {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        find_unit(name, TIME_PARTS)
    }
}

impl FromStr for Part {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let times = TIME_PARTS.iter().map(|&(name, part)| (name, Self::Time(part)));
        let dates = DATE_PARTS.iter().map(|&(name, part)| (name, Self::Date(part)));
        let local_parts = times.chain(dates).filter(|part| part.0 != "epoch");
        find_unit(name, &local_parts.chain([("epoch", Self::Epoch)]).collect::<Vec<_>>())
    }
}

impl DatePart {
    pub fn extract(self, date: NaiveDate) -> BigDecimal {
        self.0(date).into()
    }
}

impl TimePart {
    pub fn extract(self, time: NaiveTime) -> BigDecimal {
        Part::Time(self).extract(DateTime::UNIX_EPOCH.date_naive().and_time(time))
    }
}

impl Part {
    pub fn extract(self, timestamp: NaiveDateTime) -> BigDecimal {
        match self {
            Self::Date(part) => part.extract(timestamp.date()),
            Self::Time(TimePart(get_unscaled, scale)) => {
                BigDecimal::new(get_unscaled(timestamp).into(), scale)
            }
            Self::Epoch => Self::Time(EPOCH_PART).extract(timestamp),
        }
    }

    pub fn extract_from_instant(self, instant: ZonedInstant) -> BigDecimal {
        self.extract(if matches!(self, Self::Epoch) { instant.utc } else { instant.to_local() })
    }
}

/// The precision to which `date_trunc` truncates a timestamp.
#[derive(Clone, Copy)]
pub enum Unit {
    Months(u32),
    Week,
    Fixed(TimeDelta),
}

const UNITS: &[(&str, Unit)] = &[
    ("year", Unit::Months(12)),
    ("quarter", Unit::Months(3)),
    ("month", Unit::Months(1)),
    ("week", Unit::Week),
    ("day", Unit::Fixed(TimeDelta::days(1))),
    ("hour", Unit::Fixed(TimeDelta::hours(1))),
    ("minute", Unit::Fixed(TimeDelta::minutes(1))),
    ("second", Unit::Fixed(TimeDelta::seconds(1))),
    ("millisecond", Unit::Fixed(TimeDelta::milliseconds(1))),
    ("microsecond", Unit::Fixed(TimeDelta::microseconds(1))),
];

impl FromStr for Unit {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        find_unit(name, UNITS)
    }
}

impl Unit {
    pub fn truncate(self, timestamp: NaiveDateTime) -> Result<NaiveDateTime> {
        let start = match self {
            Self::Months(months) => NaiveDate::from_ymd_opt(
                timestamp.year(),
                timestamp.month0() / months * months + 1,
                1,
            )
            .map(Into::into),
            Self::Week => timestamp.date().week(Weekday::Mon).checked_first_day().map(Into::into),
            // chrono truncates in `i64` nanoseconds since 1970, which overflow after the year 2262, so truncate the
            // time of day on 1970-01-01 and then restore the date.
            Self::Fixed(length) => {
                let time = DateTime::UNIX_EPOCH.date_naive().and_time(timestamp.time());
                time.duration_trunc(length).ok().map(|time| timestamp.date().and_time(time.time()))
            }
        };
        start.ok_or_else(date_out_of_range_error)
    }

    /// Truncates `instant` in its time zone. For a unit shorter than a day, the result keeps the UTC offset of
    /// `instant`, even in the hour that repeats when daylight saving time ends.
    pub fn truncate_instant(self, instant: ZonedInstant) -> Result<DateTime<Utc>> {
        let local = instant.to_local();
        let start = self.truncate(local)?;
        Ok(match self {
            Self::Fixed(length) if length < TimeDelta::days(1) => instant.utc - (local - start),
            _ => instant.zone.to_utc(start),
        }
        .and_utc())
    }
}
