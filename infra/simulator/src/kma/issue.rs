//! The forecast times and categories of an issue, which is one publication of KMA's forecast.
//! All times are in Korea Standard Time.

use chrono::{NaiveDate, NaiveDateTime, TimeDelta, Timelike};

#[derive(Clone, Copy, Hash)]
pub struct Issue(pub NaiveDateTime);

#[derive(Clone, Copy)]
pub enum Category {
    Temperature,
    EastwardWind,
    NorthwardWind,
    WindDirection,
    WindSpeed,
    Sky,
    PrecipitationType,
    PrecipitationChance,
    Waves,
    Precipitation,
    Humidity,
    Snow,
    MinTemperature,
    MaxTemperature,
}

const COMMON_CATEGORIES: [(&str, Category); 12] = [
    ("TMP", Category::Temperature),
    ("UUU", Category::EastwardWind),
    ("VVV", Category::NorthwardWind),
    ("VEC", Category::WindDirection),
    ("WSD", Category::WindSpeed),
    ("SKY", Category::Sky),
    ("PTY", Category::PrecipitationType),
    ("POP", Category::PrecipitationChance),
    ("WAV", Category::Waves),
    ("PCP", Category::Precipitation),
    ("REH", Category::Humidity),
    ("SNO", Category::Snow),
];

/// The format of precipitation and snow values, which depends on the forecast's lead time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Notation {
    Text,
    BareAmount,
    /// An intensity class, which also applies to the wind speed.
    Class,
}

impl Issue {
    /// Returns `None` unless `date` is valid and `time` is an issue time: every three hours from 02:00.
    pub fn parse(date: &str, time: &str) -> Option<Self> {
        let hour = (2..24).step_by(3).find(|hour| format!("{hour:02}00") == time)?;
        let day = NaiveDate::parse_from_str(date, "%Y%m%d").ok().filter(|_| date.len() == 8)?;
        day.and_hms_opt(hour, 0, 0).map(Self)
    }

    /// Returns the forecast times: hourly until 72 hours after 00:00 on the issue date (96 if issued at 17:00 or
    /// later), then every 3 hours for 24 more hours.
    pub fn iter_forecast_times(self) -> impl Iterator<Item = (NaiveDateTime, Notation)> {
        let issue_hour = i64::from(self.0.hour());
        let last_hourly = if issue_hour >= 17 { 4 * 24 } else { 3 * 24 };
        let hourly = (issue_hour + 1..=last_hourly)
            .map(|hour| (hour, if hour > 3 * 24 { Notation::BareAmount } else { Notation::Text }));
        let three_hourly = (1..=8).map(move |step| (last_hourly + 3 * step, Notation::Class));
        hourly
            .chain(three_hourly)
            .map(move |(hour, notation)| (self.0 + TimeDelta::hours(hour - issue_hour), notation))
    }

    /// Returns the code and category of each row for the forecast time `time`.
    pub fn iter_categories(
        self,
        time: NaiveDateTime,
    ) -> impl Iterator<Item = (&'static str, Category)> {
        let daily_extreme = match time.hour() {
            // An issue's first hour has no daily minimum or maximum.
            _ if time - self.0 == TimeDelta::hours(1) => None,
            6 => Some(("TMN", Category::MinTemperature)),
            15 => Some(("TMX", Category::MaxTemperature)),
            _ => None,
        };
        COMMON_CATEGORIES.into_iter().chain(daily_extreme)
    }

    pub fn row_count(self) -> usize {
        self.iter_forecast_times().map(|(time, _)| self.iter_categories(time).count()).sum()
    }
}
