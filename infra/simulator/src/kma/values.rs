//! Weather values in KMA's format.

use std::fmt::{self, Display, Formatter};

use chrono::NaiveDateTime;

use super::issue::{Category, Issue, Notation};
use crate::random::hash_to_unit_interval;
use crate::weather::{Location, Weather, round_to_tenths};

const MISSING_VALUE: f64 = -999.0;

/// The probability that a forecast time has missing values. It is low enough to keep the demo's output readable,
/// and still affects about one response in six.
const MISSING_PROBABILITY: f64 = 0.002;

#[derive(Clone, Copy, Hash)]
pub struct Cell {
    pub nx: u16,
    pub ny: u16,
}

/// One issue's forecast for one cell at one time.
pub struct Forecast {
    weather: Weather,
    notation: Notation,
    has_missing_values: bool,
    has_waves: bool,
}

impl Forecast {
    pub fn new(cell: Cell, issue: Issue, time: NaiveDateTime, notation: Notation) -> Self {
        // Row 136 lies at 38°N, and there are about 21.6 rows to a degree.
        let latitude = 38.0 + (f64::from(cell.ny) - 136.0) / 21.6;
        let location = Location { latitude, seed: i64::from(cell.nx) << 16 | i64::from(cell.ny) };
        let mut weather = location.generate_weather(time);
        // Each issue adds an offset within ±0.5 °C, so that issues differ.
        weather.temperature_c += hash_to_unit_interval((cell, issue)) - 0.5;
        let has_missing_values = hash_to_unit_interval((cell, issue, time)) < MISSING_PROBABILITY;
        // For inland cells, the real service reports the wave height as either 0 or missing, depending on the cell.
        Self { weather, notation, has_missing_values, has_waves: hash_to_unit_interval(cell) < 0.5 }
    }

    pub fn get_value(&self, category: Category) -> Value {
        use Category::*;
        let weather = &self.weather;
        let round_to_step = |step: f64, number: f64| Value::Number((number / step).round() * step);
        let classify = |number: f64, thresholds: &[f64]| {
            Value::Number(thresholds.partition_point(|&threshold| threshold <= number) as f64)
        };
        let precipitation_mm = weather.precipitation_mm;
        // A millimetre of water makes a centimetre of snow.
        let snow_cm = if weather.is_snowing() { precipitation_mm } else { 0.0 };
        let wind_radians = weather.wind_degrees.to_radians();

        match (category, self.notation) {
            (Temperature | Humidity, _) if self.has_missing_values => Value::Number(MISSING_VALUE),
            (Temperature, _) => round_to_step(1.0, weather.temperature_c),
            (MinTemperature | MaxTemperature, _) => {
                Value::Decimal(weather.temperature_c.round(), "")
            }
            (Humidity, _) => round_to_step(5.0, weather.humidity_pct),
            (EastwardWind, _) => Value::Number(-weather.wind_ms * wind_radians.sin()),
            (NorthwardWind, _) => Value::Number(-weather.wind_ms * wind_radians.cos()),
            (WindDirection, _) => round_to_step(1.0, weather.wind_degrees),
            (WindSpeed, Notation::Class) => classify(weather.wind_ms, &[0.0, 4.0, 9.0]),
            (WindSpeed, _) => Value::Number(weather.wind_ms),
            // The sky codes are 1, 3 and 4. The repeated threshold skips 2.
            (Sky, _) => classify(weather.cloud_pct, &[0.0, 50.0, 50.0, 70.0]),
            (PrecipitationType, _) if weather.is_snowing() => Value::Number(3.0),
            (PrecipitationType, _) => classify(precipitation_mm, &[0.1]),
            (PrecipitationChance, _) => round_to_step(10.0, weather.precipitation_pct),
            (Waves, _) => Value::Number(if self.has_waves { 0.0 } else { MISSING_VALUE }),
            (Precipitation, Notation::Class) => classify(precipitation_mm, &[0.1, 3.0, 15.0]),
            (Precipitation, Notation::BareAmount) => Value::Number(precipitation_mm),
            (Precipitation, Notation::Text) => match precipitation_mm {
                ..0.1 => Value::Text("강수없음"),
                ..1.0 => Value::Text("1mm 미만"),
                ..30.0 => Value::Decimal(precipitation_mm, "mm"),
                ..50.0 => Value::Text("30.0~50.0mm"),
                _ => Value::Text("50.0mm 이상"),
            },
            (Snow, Notation::Class) => classify(snow_cm, &[0.1, 1.0]),
            (Snow, Notation::BareAmount) => Value::Number(snow_cm),
            (Snow, Notation::Text) => match snow_cm {
                ..0.1 => Value::Text("적설없음"),
                ..0.5 => Value::Text("0.5cm 미만"),
                ..5.0 => Value::Decimal(snow_cm, "cm"),
                _ => Value::Text("5.0cm 이상"),
            },
        }
    }
}

pub enum Value {
    /// Formatted with one decimal place, or none for a whole number.
    Number(f64),
    /// Formatted with exactly one decimal place, followed by the unit.
    Decimal(f64, &'static str),
    Text(&'static str),
}

impl Display for Value {
    fn fmt(&self, output: &mut Formatter) -> fmt::Result {
        match *self {
            Self::Number(number) => write!(output, "{}", round_to_tenths(number)),
            Self::Decimal(number, unit) => write!(output, "{:.1}{unit}", round_to_tenths(number)),
            Self::Text(text) => output.write_str(text),
        }
    }
}
