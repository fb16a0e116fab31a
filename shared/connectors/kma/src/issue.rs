//! A forecast issue: one of the eight forecast releases that KMA publishes each day, identified by its issue time.

use chrono::{DateTime, Days, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta, Timelike, Utc};
use itertools::Itertools;
use serde::Deserialize;

/// (issue hour in KST, row count of a complete response) pairs. The counts include the extended forecast day.
const ROW_COUNTS_BY_HOUR: [(u32, usize); 8] =
    [(2, 944), (5, 907), (8, 871), (11, 835), (14, 798), (17, 1052), (20, 1016), (23, 980)];

/// The time of the first issue with an extended forecast: one additional day, with class codes instead of amounts.
const FIRST_EXTENDED_ISSUE_TIME: NaiveDateTime =
    NaiveDate::from_ymd_opt(2024, 11, 28).expect("a date").and_hms_opt(14, 0, 0).expect("a time");

/// The rows of the additional day: 8 forecast times × 12 categories, plus the minimum and maximum temperatures.
const EXTENDED_DAY_ROW_COUNT: usize = 98;

/// Issues from this hour (KST) on extend one day further than earlier ones.
const FIRST_EVENING_HOUR: u32 = 17;

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct Issue {
    /// The issue time in KST, the time zone of all of the API's times.
    pub issued_at: NaiveDateTime,
    extended_rows: usize,
}

impl TryFrom<String> for Issue {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parse_issue = || {
            let (date, time) = text.split_at_checked(8)?;
            let issued_at =
                parse_date_time(date, time).filter(|date_time| date_time.minute() == 0)?;
            let (_, extended_rows) =
                ROW_COUNTS_BY_HOUR.into_iter().find(|row| row.0 == issued_at.hour())?;
            Some(Self { issued_at, extended_rows })
        };
        parse_issue().ok_or_else(|| {
            let times = ROW_COUNTS_BY_HOUR.iter().map(|(hour, _)| format!("{hour:02}00")).join(", ");
            format!("`{text}` is not a valid issue time; write YYYYMMDDHHMM in KST, ending in one of {times}")
        })
    }
}

impl Issue {
    /// Returns the API's `base_date` and `base_time` parameters.
    pub fn format_base_date_time(self) -> (String, String) {
        (self.issued_at.format("%Y%m%d").to_string(), self.issued_at.format("%H%M").to_string())
    }

    /// Returns the row count of a complete response.
    pub fn expected_row_count(self) -> usize {
        self.extended_rows
            - if self.issued_at < FIRST_EXTENDED_ISSUE_TIME { EXTENDED_DAY_ROW_COUNT } else { 0 }
    }

    /// Whether rain, snow and wind are class codes at `time`. The value alone is ambiguous: `2` may be 2 mm or class 2.
    pub fn has_class_codes_at(self, time: NaiveDateTime) -> bool {
        let day_count = if self.issued_at.hour() < FIRST_EVENING_HOUR { 3 } else { 4 };
        let last_amount_time =
            (self.issued_at.date() + Days::new(day_count)).and_time(NaiveTime::MIN);
        self.issued_at >= FIRST_EXTENDED_ISSUE_TIME && time > last_amount_time
    }
}

/// Parses `date` as `YYYYMMDD` and `time` as `HHMM`.
pub fn parse_date_time(date: &str, time: &str) -> Option<NaiveDateTime> {
    let parse_digits = |text: &str, digit_count| {
        let is_valid = text.len() == digit_count && text.bytes().all(|byte| byte.is_ascii_digit());
        text.parse::<u32>().ok().filter(|_| is_valid)
    };
    let (date, time) = (parse_digits(date, 8)?, parse_digits(time, 4)?);
    let day = NaiveDate::from_ymd_opt((date / 10_000) as i32, date / 100 % 100, date % 100)?;
    day.and_hms_opt(time / 100, time % 100, 0)
}

/// KST is nine hours ahead of UTC all year.
pub fn convert_kst_to_utc(kst: NaiveDateTime) -> DateTime<Utc> {
    (kst - TimeDelta::hours(9)).and_utc()
}
