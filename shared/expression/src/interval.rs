//! Intervals such as `1 month 2 days 03:00`.

use std::str::FromStr;

use bigdecimal::{BigDecimal, ToPrimitive};
use chrono::{DateTime, Months, NaiveDateTime, NaiveTime, TimeDelta, Utc};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Type, Value};

use crate::calendar::{check_year_range, date_out_of_range_error, find_unit};
use crate::zone::ZonedInstant;

/// A calendar interval. Months and days vary in length, so they are stored separately from `micros`.
#[derive(Clone, Copy, Default)]
pub struct Interval {
    months: i64,
    days: i64,
    micros: i64,
}

const MICROS_PER_SECOND: i64 = 1_000_000;
const MICROS_PER_DAY: i64 = 86_400 * MICROS_PER_SECOND;

const fn months(months: i64) -> Interval {
    Interval { months, days: 0, micros: 0 }
}

const fn days(days: i64) -> Interval {
    Interval { months: 0, days, micros: 0 }
}

const fn micros(micros: i64) -> Interval {
    Interval { months: 0, days: 0, micros }
}

const UNITS: &[(&str, Interval)] = &[
    ("year", months(12)),
    ("month", months(1)),
    ("mon", months(1)),
    ("week", days(7)),
    ("day", days(1)),
    ("hour", micros(3600 * MICROS_PER_SECOND)),
    ("minute", micros(60 * MICROS_PER_SECOND)),
    ("min", micros(60 * MICROS_PER_SECOND)),
    ("second", micros(MICROS_PER_SECOND)),
    ("sec", micros(MICROS_PER_SECOND)),
    ("millisecond", micros(1000)),
    ("microsecond", micros(1)),
];

impl FromStr for Interval {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid_interval_error = || {
            let text = Value::from(text).excerpt();
            Error::item(format!("{text} is not an interval such as '1 month 2 days 03:00'"))
        };
        let mut total = None;
        let mut words = text.split_whitespace();
        while let Some(word) = words.next() {
            let term = match (Value::parse(word, Type::Decimal), word.strip_prefix('-')) {
                (Ok(Value::Decimal(count)), _) => {
                    find_unit(words.next().ok_or_else(invalid_interval_error)?, UNITS)?
                        .checked_mul(&count)
                }
                (_, Some(time_text)) => parse_time_micros(time_text).map(|length| micros(-length)),
                (_, None) => parse_time_micros(word.trim_prefix('+')).map(micros),
            };
            let sum = term.and_then(|term| term.checked_add(total.unwrap_or_default()));
            total = Some(sum.ok_or_else(invalid_interval_error)?);
        }
        total.ok_or_else(invalid_interval_error)
    }
}

fn parse_time_micros(time_text: &str) -> Option<i64> {
    (time_text.parse::<NaiveTime>().ok()? - NaiveTime::MIN).num_microseconds()
}

impl Interval {
    /// Returns `None` if the product has a fractional month or microsecond. A fractional day is added to `micros`.
    fn checked_mul(self, count: &BigDecimal) -> Option<Self> {
        let multiply_exactly =
            |component: i64| Some(count * component).filter(BigDecimal::is_integer)?.to_i64();
        let day_micros = multiply_exactly(self.days * MICROS_PER_DAY)?;
        let micros = multiply_exactly(self.micros)? + day_micros % MICROS_PER_DAY;
        Some(Self {
            months: multiply_exactly(self.months)?,
            days: day_micros / MICROS_PER_DAY,
            micros,
        })
    }

    fn checked_add(self, other: Self) -> Option<Self> {
        Some(Self {
            months: self.months.checked_add(other.months)?,
            days: self.days.checked_add(other.days)?,
            micros: self.micros.checked_add(other.micros)?,
        })
    }

    pub fn negate(self) -> Self {
        let [months, days, micros] = [self.months, self.days, self.micros].map(i64::saturating_neg);
        Self { months, days, micros }
    }

    /// Adds the interval to `timestamp`. Months are added first, and the day is clamped to the end of the month.
    pub fn add_to_timestamp(self, timestamp: NaiveDateTime) -> Result<NaiveDateTime> {
        let months = Months::new(
            self.months.unsigned_abs().try_into().map_err(|_| date_out_of_range_error())?,
        );
        let timestamp = match self.months {
            ..0 => timestamp.checked_sub_months(months),
            _ => timestamp.checked_add_months(months),
        };
        timestamp
            .and_then(|timestamp| timestamp.checked_add_signed(TimeDelta::try_days(self.days)?))
            .and_then(|timestamp| {
                timestamp.checked_add_signed(TimeDelta::microseconds(self.micros))
            })
            .ok_or_else(date_out_of_range_error)
    }

    /// Adds the months and then the days in local time, and `micros` as elapsed time.
    pub fn add_to_instant(self, mut instant: ZonedInstant) -> Result<DateTime<Utc>> {
        for component in [months(self.months), days(self.days)] {
            if component.months != 0 || component.days != 0 {
                instant.utc = instant
                    .zone
                    .to_utc(check_year_range(component.add_to_timestamp(instant.to_local())?)?);
            }
        }
        Ok(micros(self.micros).add_to_timestamp(instant.utc)?.and_utc())
    }
}
