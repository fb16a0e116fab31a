//! `budget`: the limits on one run's use of an API.

use std::fmt;
use std::ops::{Add, Sub};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::forms::Scalar;

/// The most that one run may use. The run pauses before it would exceed either limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { calls = 1000, cost = 25 }")]
pub struct Budget {
    /// How many calls, retries included.
    #[serde(default, deserialize_with = "parse_calls")]
    #[schemars(with = "Option<Scalar>")]
    pub calls: Option<i64>,
    /// The sum of the calls' costs, in the unit of the processor's `cost` and `usage`.
    #[serde(default, deserialize_with = "parse_cost")]
    #[schemars(with = "Option<Scalar>")]
    pub cost: Option<Cost>,
}

fn parse_calls<'de, D: Deserializer<'de>>(input: D) -> Result<Option<i64>, D::Error> {
    let calls = Scalar::deserialize(input)?.0.parse().ok().filter(|calls| *calls >= 0);
    calls.map(Some).ok_or_else(|| de::Error::custom("expected a whole number from 0 up"))
}

fn parse_cost<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Cost>, D::Error> {
    let cost = Scalar::deserialize(input)?.0.parse().ok().and_then(Cost::from_f64);
    cost.map(Some).ok_or_else(|| de::Error::custom("expected a number from 0 up"))
}

/// An amount of money, tokens or the like. It is a fixed-point number, so that sums do not drift.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cost(i128);

impl Cost {
    /// The fixed-point scale: nine decimal places, enough for the price of a single token.
    const SCALE: i128 = 1_000_000_000;

    const MAX_AMOUNT: f64 = 1e18;

    pub const ONE: Self = Self(Self::SCALE);

    /// Returns `None` for a negative number, and for one so large that sums could overflow.
    pub fn from_f64(amount: f64) -> Option<Self> {
        (0.0..=Self::MAX_AMOUNT).contains(&amount).then(|| {
            Self(
                amount as i128 * Self::SCALE
                    + (amount.fract() * Self::SCALE as f64).round() as i128,
            )
        })
    }

    pub fn to_f64(self) -> f64 {
        self.0 as f64 / Self::SCALE as f64
    }

    /// Multiplies by a non-negative `factor`, and saturates at the largest amount that [`Self::from_f64`] accepts.
    pub fn scale(self, factor: f64) -> Self {
        Self(((self.0 as f64 * factor).round() as i128).min(Self::MAX_AMOUNT as i128 * Self::SCALE))
    }

    pub fn round_up(self) -> u64 {
        self.0.cast_unsigned().div_ceil(Self::SCALE.cast_unsigned()).try_into().unwrap_or(u64::MAX)
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

impl Sub for Cost {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 - other.0)
    }
}

impl fmt::Display for Cost {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_f64().fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sum_of_fractions_is_exact() {
        let tenth = Cost::from_f64(0.1).unwrap();
        let sum = (0..100).fold(Cost::default(), |sum, _| sum + tenth);
        assert_eq!(
            (Some(sum), sum.round_up(), (sum + tenth).round_up()),
            (Cost::from_f64(10.0), 10, 11)
        );
        assert_eq!([-1.0, f64::NAN, 1e30].map(Cost::from_f64), [None; 3]);
    }
}
