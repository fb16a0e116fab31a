//! Request builders and response parsing for a custom processor that calls a JSON API.

use chunkline_core::error::{Class, Error, Result};
use chunkline_job::{Api, Cost};
use itertools::Itertools;
use reqwest::header::{HeaderMap, HeaderName};
use reqwest::{Method, StatusCode, Url};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::classifier::{classify_failure, parse_body};
use crate::encoding::{build_url, has_dot_segment, parse_header_value, percent_encode};
use crate::{Answer, Request, Trouble, format_idempotency_key};

impl Request {
    /// Builds a GET request for the row `id`, relative to `api.base_url`. Each segment of `path` and each pair of
    /// `query` is percent-encoded, so item values cannot change the URL's structure.
    pub fn get(id: u128, api: &Api, path: &[&str], query: &[(&str, &str)]) -> Result<Self> {
        let encoded_path = path.iter().map(|segment| percent_encode(segment)).join("/");
        if path.contains(&"") || has_dot_segment(&encoded_path) {
            return Err(Error::item("a segment of a path cannot be empty, `.` or `..`"));
        }
        let query = query
            .iter()
            .map(|(name, value)| format!("{}={}", percent_encode(name), percent_encode(value)))
            .join("&");
        Ok(Self::from_url(id, build_url(api, &encoded_path, &query)))
    }

    /// Builds a GET request for `url` with no headers.
    pub fn from_url(id: u128, url: Url) -> Self {
        Self {
            id,
            method: Method::GET,
            url,
            headers: HeaderMap::new(),
            body: None,
            cost: Cost::ONE,
        }
    }

    pub fn header(mut self, name: &str, value: &str) -> Result<Self> {
        let name =
            HeaderName::try_from(name).map_err(|error| Error::from_source(Class::Fatal, error))?;
        let mut value = parse_header_value(&name, value)?;
        value.set_sensitive(true);
        self.headers.insert(name, value);
        Ok(self)
    }

    /// Converts the request to a POST of `body` as JSON, with an `Idempotency-Key` that is stable across retries.
    pub fn post(self, body: &impl Serialize) -> Result<Self> {
        let (body, key) =
            (serde_json::to_string(body).map_err(Error::item)?, format_idempotency_key(self.id));
        Self { method: Method::POST, body: Some(body), ..self }
            .header("content-type", "application/json")?
            .header("idempotency-key", key.to_str().expect("hex digits are ASCII"))
    }
}

impl Answer {
    /// Deserializes the JSON or XML body of a successful response. An empty result, such as a 204, is `None` if `T` is
    /// an `Option`.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Trouble> {
        if !self.status.is_success() {
            return Err(classify_failure(self));
        }
        if self.status == StatusCode::NO_CONTENT
            && let Ok(null_value) = serde_json::from_str("null")
        {
            return Ok(null_value);
        }
        parse_body(self, &[]).map(|(parsed, _)| parsed)
    }
}
