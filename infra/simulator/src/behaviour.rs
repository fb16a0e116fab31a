//! The simulator's configuration. The library API, the command-line flags and the control routes share this struct.

use std::time::Duration;

use clap::{Parser, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::{HeaderStyle, LimiterKind};

/// The default API key. Like a real one from data.go.kr, it only works when URL-encoded exactly once.
pub const KEY: &str = "simulated+key/Zm9v==";

/// By default every call with the correct key succeeds immediately. Rejections have no latency.
#[derive(Debug, Clone, Parser, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Behaviour {
    /// How long an accepted call takes
    #[arg(long, default_value = "0s", value_parser = humantime::parse_duration)]
    #[serde(with = "duration")]
    pub latency: Duration,
    /// The fraction of accepted calls, from 0 to 1, that take the slow latency instead
    #[arg(long, default_value_t = 0.0, value_parser = share::parse)]
    #[serde(deserialize_with = "share::deserialize")]
    pub slow_share: f64,
    /// How long a slow call takes; the default is the slowest seen at KMA
    #[arg(long, default_value = "13s", value_parser = humantime::parse_duration)]
    #[serde(with = "duration")]
    pub slow_latency: Duration,
    /// The maximum number of calls admitted in any sliding second
    #[arg(long)]
    pub rate: Option<usize>,
    /// The Retry-After value, in seconds, for a call that is rejected for exceeding the rate
    #[arg(long)]
    pub retry_after: Option<u64>,
    /// The maximum number of calls in a limit window; every response reports it in its headers
    #[arg(long)]
    pub request_limit: Option<u64>,
    /// The same for tokens, of which a call uses one for every four bytes of its URL and body
    #[arg(long)]
    pub token_limit: Option<u64>,
    /// The period of the request limit and the token limit
    #[arg(long, default_value = "1m", value_parser = humantime::parse_duration)]
    #[serde(with = "duration")]
    pub limit_window: Duration,
    /// The algorithm that enforces those limits
    #[arg(long, value_enum, default_value_t = LimiterKind::TokenBucket)]
    pub limiter: LimiterKind,
    /// The headers that report those limits
    #[arg(long, value_enum, default_value_t = HeaderStyle::Openai)]
    pub limit_headers: HeaderStyle,
    /// The maximum number of calls in flight
    #[arg(long)]
    pub capacity: Option<u64>,
    /// The maximum number of calls admitted in a day, which starts at midnight in Korea
    #[arg(long)]
    pub quota: Option<u64>,
    /// The fraction of calls, from 0 to 1, that fail regardless of load
    #[arg(long, default_value_t = 0.0, value_parser = share::parse)]
    #[serde(deserialize_with = "share::deserialize")]
    pub error_share: f64,
    /// The random seed that selects the failing calls and the slow calls
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Respond to every call with 503
    #[arg(long)]
    pub outage: bool,
    /// The key that callers must send
    #[arg(long, default_value = KEY)]
    pub key: String,

    /// Require an access token from /oauth/token on every JSON API. The key is then the client secret
    #[arg(long)]
    pub oauth: bool,
    /// The client id that /oauth/token accepts
    #[arg(long, default_value = "chunkline")]
    pub client_id: String,
    /// How long an access token is valid
    #[arg(long, default_value = "1h", value_parser = humantime::parse_duration)]
    #[serde(with = "duration")]
    pub token_lifetime: Duration,
    /// Leave expires_in out of token responses
    #[arg(long)]
    pub omit_expires_in: bool,
    /// Respond to every token request with 503
    #[arg(long)]
    pub token_outage: bool,

    /// The format in which KMA's gateway rejects a call
    #[arg(long, value_enum, default_value_t = KmaGateway::New)]
    pub kma_gateway: KmaGateway,
    /// The maximum number of rows in a KMA page, regardless of numOfRows
    #[arg(long)]
    pub kma_page_cap: Option<usize>,
    /// The number of upcoming KMA calls for which the issue is not yet published (code 03)
    #[arg(long, default_value_t = 0)]
    pub kma_unpublished: u64,
    /// The number of KMA calls after those that get only part of the issue, with code 00
    #[arg(long, default_value_t = 0)]
    pub kma_incomplete: u64,

    #[command(flatten)]
    pub tickets: crate::TicketSettings,

    /// Ids for which /score responds with 404
    #[arg(long, value_delimiter = ',')]
    pub missing_ids: Vec<i64>,
    /// Ids for which /score responds with 500
    #[arg(long, value_delimiter = ',')]
    pub broken_ids: Vec<i64>,
    /// Ids for which /score responds with 403
    #[arg(long, value_delimiter = ',')]
    pub denied_ids: Vec<i64>,
    /// Ids for which /score responds with 429
    #[arg(long, value_delimiter = ',')]
    pub throttled_ids: Vec<i64>,
}

impl Default for Behaviour {
    fn default() -> Self {
        Self::parse_from(["no flags"])
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KmaGateway {
    /// As in 2023: XML with status 200, even when JSON was requested
    Old,
    /// As in 2026: the requested format, with status 403 or 429
    New,
}

mod duration {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(duration: &Duration, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(&humantime::format_duration(*duration))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
        humantime::parse_duration(&String::deserialize(input)?).map_err(de::Error::custom)
    }
}

mod share {
    use serde::{Deserialize, Deserializer, de};

    pub fn parse(text: &str) -> Result<f64, String> {
        let fraction = text.parse().ok().filter(|fraction| (0.0..=1.0).contains(fraction));
        fraction.ok_or(format!("`{text}` is not a fraction from 0 to 1, such as 0.05"))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
        parse(&f64::deserialize(input)?.to_string()).map_err(de::Error::custom)
    }
}
