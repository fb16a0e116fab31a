//! Value types that several settings share.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::time::Duration;

use schemars::JsonSchema;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, IntoDeserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// A setting and its span in the job file, for error messages. Unlike `toml::Spanned`, it has a JSON Schema.
#[derive(Debug, Clone, Deserialize)]
#[serde(transparent)]
pub struct Spanned<T>(toml::Spanned<T>);

impl<T> Spanned<T> {
    pub fn into_inner(self) -> T {
        self.0.into_inner()
    }
}

impl<T> Deref for Spanned<T> {
    type Target = toml::Spanned<T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T: fmt::Display> fmt::Display for Spanned<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// A string, number, boolean or date, as text. It allows `${params.x}` where a number is expected.
#[derive(Debug, Clone, JsonSchema)]
#[schemars(with = "serde_json::Value", extend("type" = ["string", "number", "boolean"]))]
pub(crate) struct Scalar(pub String);

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(input)? {
            toml::Value::String(text) => Ok(Self(text)),
            toml::Value::Array(_) | toml::Value::Table(_) => {
                Err(de::Error::custom("expected a single value"))
            }
            value => Ok(Self(value.to_string())),
        }
    }
}

/// A whole number from 1 up.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, JsonSchema)]
#[schemars(with = "Scalar", extend("type" = ["integer", "string"], "minimum" = 1, "pattern" = r"^\d+$|\$\{params\."))]
pub struct Count(pub u32);

impl Count {
    /// For `deserialize_with`: a count from 1 to `MAX`.
    pub fn up_to<'de, const MAX: u32, D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let count = Some(Self::deserialize(input)?).filter(|count| count.0 <= MAX);
        count.ok_or_else(|| de::Error::custom(format!("expected a number from 1 to {MAX}")))
    }
}

impl<'de> Deserialize<'de> for Count {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let Scalar(text) = Scalar::deserialize(input)?;
        let count = text.parse().ok().filter(|count| *count > 0);
        count.map(Self).ok_or_else(|| de::Error::custom("expected a whole number from 1 up"))
    }
}

/// A number from 0 up.
#[derive(Debug, Clone, Copy, PartialEq, JsonSchema)]
#[schemars(with = "Scalar", extend("type" = ["number", "string"], "minimum" = 0, "pattern" = r"^[\d.]+$|\$\{params\."))]
pub struct Number(pub f64);

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let Scalar(text) = Scalar::deserialize(input)?;
        let number = text.parse().ok().filter(|number| (0.0..f64::INFINITY).contains(number));
        number.map(Self).ok_or_else(|| de::Error::custom("expected a number from 0 up"))
    }
}

/// For `deserialize_with`: a positive duration.
pub fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    let parsed = humantime::parse_duration(&String::deserialize(input)?).ok();
    parsed
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| de::Error::custom("expected a time such as \"500ms\", \"30s\" or \"2min\""))
}

/// One string or a list of them.
#[derive(Debug, Clone, PartialEq)]
pub struct OneOrMany<T>(pub Vec<T>);

impl<T> Default for OneOrMany<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for OneOrMany<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Self::default())
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for OneOrMany<T> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a string or a list of strings")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self, E> {
        T::deserialize(text.into_deserializer()).map(|element| Self(vec![element]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(list)).map(Self)
    }
}

/// A table with user-defined keys. Its entries are in source order.
#[derive(Debug, Clone)]
pub struct Ordered<T>(pub Vec<(Spanned<String>, T)>);

impl<T> Default for Ordered<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Ordered<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(OrderedVisitor(PhantomData))
    }
}

struct OrderedVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for OrderedVisitor<T> {
    type Value = Ordered<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a table")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<Ordered<T>, A::Error> {
        std::iter::from_fn(|| table.next_entry().transpose()).collect::<Result<_, _>>().map(Ordered)
    }
}
