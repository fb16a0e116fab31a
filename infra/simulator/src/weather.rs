//! Synthetic weather that depends on the latitude, the season and the hour, and changes gradually.

use std::f64::consts::TAU;

use chrono::{Datelike, NaiveDateTime, Timelike};

use crate::random::hash_to_unit_interval;

pub struct Location {
    pub latitude: f64,
    /// Distinguishes locations at the same latitude.
    pub seed: i64,
}

pub struct Weather {
    pub temperature_c: f64,
    pub humidity_pct: f64,
    pub cloud_pct: f64,
    pub precipitation_pct: f64,
    /// The amount in one hour: zero, or at least 0.1.
    pub precipitation_mm: f64,
    pub wind_ms: f64,
    /// The direction from which the wind blows.
    pub wind_degrees: f64,
}

impl Location {
    /// The weather at a local time. The numbers are fitted to Korea: at 37.5°N the mean is 13 °C,
    /// 14 °C less in mid-January and 14 °C more in mid-July, and precipitation is heaviest in summer.
    pub fn generate_weather(&self, time: NaiveDateTime) -> Weather {
        let season = -(TAU * (f64::from(time.ordinal()) - 18.0) / 365.0).cos();
        let seasonal_factor = season * self.latitude.signum();
        let diurnal_factor = (TAU * (f64::from(time.hour()) - 15.0) / 24.0).cos();
        let latitude = self.latitude.abs();
        let mean_temperature_c = 28.0 - (latitude / 9.7).powi(2).min(48.0);
        let amplitude = 14.0 * (latitude / 37.5).powi(2).min(1.3);

        let cloud_fraction = self.sample_noise("cloud", time, 12);
        let storm_intensity = ((cloud_fraction - 0.75) * 4.0).max(0.0);
        let max_precipitation_mm = 3.0 + 60.0 * seasonal_factor.max(0.0).powi(2);
        Weather {
            temperature_c: mean_temperature_c + amplitude * seasonal_factor + 4.0 * diurnal_factor
                - 3.0
                + 6.0 * self.sample_noise("warmth", time, 36),
            humidity_pct: 45.0 + 35.0 * cloud_fraction - 12.0 * diurnal_factor
                + 7.0 * seasonal_factor,
            cloud_pct: 100.0 * cloud_fraction,
            precipitation_pct: if storm_intensity > 0.0 {
                60.0 + 30.0 * storm_intensity
            } else {
                40.0 * cloud_fraction
            },
            precipitation_mm: (max_precipitation_mm * storm_intensity.powi(3) * 10.0).ceil() / 10.0,
            wind_ms: 0.5 + 10.0 * self.sample_noise("wind", time, 9).powi(3),
            wind_degrees: 360.0 * self.sample_noise("direction", time, 24),
        }
    }

    /// Value noise in `0.0..1.0`: interpolates linearly between pseudorandom values that are `interval_hours` apart.
    fn sample_noise(&self, channel: &str, time: NaiveDateTime, interval_hours: i64) -> f64 {
        let hour = time.and_utc().timestamp() / 3600;
        let sample_at = |offset: i64| {
            hash_to_unit_interval((self.seed, channel, hour.div_euclid(interval_hours) + offset))
        };
        let progress = hour.rem_euclid(interval_hours) as f64 / interval_hours as f64;
        sample_at(0) * (1.0 - progress) + sample_at(1) * progress
    }
}

impl Weather {
    pub fn is_snowing(&self) -> bool {
        self.precipitation_mm > 0.0 && self.temperature_c < 0.0
    }
}

/// Rounds `number` to one decimal. Never returns negative zero.
pub fn round_to_tenths(number: f64) -> f64 {
    (number * 10.0).round() / 10.0 + 0.0
}
