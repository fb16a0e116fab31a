//! `[apis.NAME]`: an API's base URL, and the limits that all consumers share.

use std::time::Duration;

use chrono_tz::Tz;
use chunkline_core::error::Result;
use chunkline_expression::Environment;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};
use url::Url;

use crate::{Auth, Budget, ConfigTable, Count, OneOrMany, Rules, Tls, duration};

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Api {
    #[serde(skip)]
    pub name: String,
    /// http:// or https://, with no user, query or secret. Required unless only commands use the API.
    #[serde(
        default = "default_base_url",
        skip_serializing_if = "is_default_base_url",
        deserialize_with = "parse_base_url"
    )]
    #[schemars(with = "String")]
    pub base_url: Url,
    /// The credentials that are added to every request to the origin of `base_url`.
    pub auth: Option<Auth>,
    /// A client certificate for mutual TLS, and private certificate authorities.
    pub tls: Option<Tls>,
    /// How responses are classified. The first match decides, before the built-in rules.
    #[serde(default)]
    pub rules: Rules,
    /// Calls per period, such as "30/s" or "100/10s". In a list, every limit applies.
    #[serde(default)]
    pub rate: OneOrMany<Rate>,
    /// Like `rate`, for what the calls cost in tokens or the like.
    #[serde(default)]
    pub cost_rate: OneOrMany<Rate>,
    /// Calls in a calendar day. When they are used up, the run pauses.
    pub quota: Option<Quota>,
    /// The maximum calls and cost of one run. When either is used up, the run pauses.
    #[serde(default)]
    pub budget: Budget,
    /// How long a successful response is reused for identical requests, by any run and for any method.
    #[serde(default, deserialize_with = "parse_optional_duration")]
    #[schemars(with = "Option<String>")]
    pub cache_ttl: Option<Duration>,
    /// The maximum number of calls in flight, across all consumers.
    pub max_concurrency: Option<Count>,
    /// For one attempt, from connecting to the last byte of the response. The default is 30s.
    #[serde(default = "default_timeout", deserialize_with = "duration")]
    #[schemars(with = "String")]
    pub timeout: Duration,
    /// Failed calls before an item fails. The default is 6.
    #[serde(default = "default_attempts")]
    pub attempts: Count,
    /// How long to wait for an outage, throttling or missing data before the run pauses.
    #[serde(default, deserialize_with = "parse_optional_duration")]
    #[schemars(with = "Option<String>")]
    pub max_wait: Option<Duration>,
}

/// The `base_url` of an API that declares none. `Job::api` rejects it, and no job file can set it.
const MISSING_BASE_URL: &str = "about:blank";

fn default_base_url() -> Url {
    MISSING_BASE_URL.parse().expect("the URL is valid")
}

pub(crate) fn is_default_base_url(url: &Url) -> bool {
    url.as_str() == MISSING_BASE_URL
}

/// Twice the 15 s delay that has been observed before the Korea Meteorological Administration's gateway reports errors.
fn default_timeout() -> Duration {
    Duration::from_secs(30)
}

/// If 5% of calls fail independently, one item in 64 million exhausts six attempts.
fn default_attempts() -> Count {
    Count(6)
}

impl Api {
    /// Whether the API has a budget, a quota or a rate period over one second. If so, the recorded usage must survive a
    /// database crash.
    pub fn needs_durable_usage(&self) -> bool {
        let mut rates = self.rate.0.iter().chain(&self.cost_rate.0);
        self.budget != Budget::default()
            || self.quota.is_some()
            || rates.any(|rate| rate.period > Duration::from_secs(1))
    }

    pub(crate) fn new(
        name: String,
        settings: &ConfigTable,
        environment: Environment<'_>,
    ) -> Result<Self> {
        let mut api = Self { name, ..settings.parse()? };
        api.validate_auth(settings)?;
        api.rules.compile(settings, environment)?;
        Ok(api)
    }
}

/// At most `count` calls in any window of length `period`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", description = "")]
pub struct Rate {
    pub count: u64,
    pub period: Duration,
}

impl TryFrom<String> for Rate {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parse_rate = || {
            let (count, period) = text.split_once('/')?;
            let period = period.trim();
            let implicit_count = if period.starts_with(char::is_alphabetic) { "1" } else { "" };
            let period = humantime::parse_duration(&format!("{implicit_count}{period}")).ok()?;
            let count = count.trim().parse().ok()?;
            (count > 0 && !period.is_zero()).then_some(Self { count, period })
        };
        parse_rate()
            .ok_or(format!("`{text}` is not a rate such as \"30/s\", \"600/min\" or \"100/10s\""))
    }
}

/// Calls in a calendar day, which starts at midnight in `time_zone`.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Quota {
    /// How many calls.
    pub per_day: Count,
    /// The time zone in which the day starts, such as "Asia/Seoul". The default is UTC.
    #[serde(default)]
    #[schemars(with = "String", extend("default" = "UTC"))]
    pub time_zone: Tz,
}

fn parse_base_url<'de, D: Deserializer<'de>>(input: D) -> Result<Url, D::Error> {
    let text = String::deserialize(input)?;
    if text.contains("${") {
        return Err(de::Error::custom(
            "base_url takes no secrets or item fields; credentials belong in `auth`",
        ));
    }
    let url = Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url
        .ok_or_else(|| de::Error::custom(format!("`{text}` is not an http:// or https:// URL")))?;
    if url.password().is_some()
        || !url.username().is_empty()
        || url.query().is_some()
        || url.fragment().is_some()
    {
        return Err(de::Error::custom(
            "base_url ends with its path, and holds no user or password",
        ));
    }
    Ok(url)
}

pub(crate) fn parse_optional_duration<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<Duration>, D::Error> {
    duration(input).map(Some)
}
