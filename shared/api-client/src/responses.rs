//! The keys that identify a request, and the form in which its response is stored.

use std::borrow::Cow;

use chunkline_core::execution::StepExecutionId;
use chunkline_core::hash::compute_stable_hash;
use chunkline_core::secret::{EchoMask, RedactedBytes};
use chunkline_job::Api;
use lz4_flex::block::{compress_prepend_size, decompress_size_prepended};
use reqwest::StatusCode;
use reqwest::header::{HeaderName, HeaderValue, SET_COOKIE};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Answer, Request};

impl Request {
    /// Returns the hash of the request and its row id, which serves both as the key of the saved response and as the
    /// idempotency key.
    /// Secrets are hashed by name, not by value, so the hash does not leak them and rotating a secret does not cause
    /// calls to be repeated.
    pub fn compute_key(&self) -> u128 {
        compute_stable_hash(&(
            self.id,
            self.list_parts(None).map(RedactedBytes::new).collect::<Vec<_>>(),
        ))
    }

    /// Returns the hash of the request without its row id and idempotency header, so that it is equal for all rows.
    /// It includes the account of `api`, since two accounts may get different responses to the same request.
    pub(crate) fn compute_cache_key(&self, api: &Api) -> u128 {
        let account = api.get_account_identity();
        compute_stable_hash(
            &self
                .list_parts(self.find_idempotency_header())
                .chain(account.iter().map(String::as_bytes))
                .map(RedactedBytes::new)
                .collect::<Vec<_>>(),
        )
    }

    /// Returns the name of the idempotency key header, which a processor marks by setting its value to the row's id.
    pub(crate) fn find_idempotency_header(&self) -> Option<&HeaderName> {
        let placeholder = format_idempotency_key(self.id);
        self.headers.iter().find_map(|(name, value)| (*value == placeholder).then_some(name))
    }

    /// Returns the request as it is sent: with `key`, from [`Self::compute_key`], in place of the row's id.
    pub fn with_idempotency_key(&self, key: u128) -> Self {
        let mut request = self.clone();
        if let Some(header) = self.find_idempotency_header() {
            request.headers.insert(header, format_idempotency_key(key));
        }
        request
    }

    /// Builds the mask for the request's secrets, which the API may echo in its response.
    pub(crate) fn build_echo_mask(&self) -> EchoMask {
        EchoMask::from_request(&self.list_parts(None).collect::<Vec<_>>())
    }

    fn list_parts(&self, excluded_header: Option<&HeaderName>) -> impl Iterator<Item = &[u8]> {
        let parts = [self.method.as_str(), self.url.as_str(), self.body.as_deref().unwrap_or("")];
        let headers = self.headers.iter().filter(move |(name, _)| Some(*name) != excluded_header);
        let headers = headers.flat_map(|(name, value)| [name.as_ref(), value.as_bytes()]);
        parts.map(str::as_bytes).into_iter().chain(headers)
    }
}

pub fn format_idempotency_key(key: u128) -> HeaderValue {
    HeaderValue::try_from(format!("{key:032x}")).expect("hex digits are a valid header value")
}

pub fn mask_echoes(mut response: Answer, echo_mask: &EchoMask) -> Answer {
    if let Cow::Owned(masked) = echo_mask.apply(&response.body) {
        response.body = masked;
    }
    for value in response.headers.values_mut() {
        if let Cow::Owned(masked) = echo_mask.apply(value.as_bytes()) {
            *value = HeaderValue::try_from(masked).expect("the mask is a valid header value");
        }
    }
    response
}

/// A response as it is stored in the ledger. Records from ledger version 1 have only `status` and `body`.
#[derive(Serialize, Deserialize)]
pub struct StoredResponse {
    status: u16,
    body: RedactedBytes,
    /// Stored because the job's `rules` may refer to response headers.
    #[serde(default)]
    headers: Vec<(String, RedactedBytes)>,
    /// The step execution that received the response.
    #[serde(default, rename = "tenure")]
    pub execution: Option<StepExecutionId>,
    #[serde(default)]
    pub incomplete: Option<Incomplete>,
}

/// Why no response body is stored for a non-idempotent request that has taken effect.
#[derive(Serialize, Deserialize)]
pub enum Incomplete {
    Truncated {
        cause: String,
    },
    /// A 303 response redirected to `location`, from which the result has not been fetched yet.
    Redirected {
        location: RedactedBytes,
    },
}

impl StoredResponse {
    pub fn new(response: &Answer, execution: &StepExecutionId) -> Self {
        let headers = response.headers.iter().filter(|(name, _)| *name != SET_COOKIE);
        Self {
            status: response.status.as_u16(),
            body: RedactedBytes::new(&response.body),
            headers: headers
                .map(|(name, value)| (name.to_string(), RedactedBytes::new(value.as_bytes())))
                .collect(),
            execution: Some(execution.clone()),
            incomplete: None,
        }
    }

    pub fn from_incomplete(status: StatusCode, incomplete: Incomplete) -> Self {
        Self {
            status: status.as_u16(),
            body: RedactedBytes::new(&[]),
            headers: Vec::new(),
            execution: None,
            incomplete: Some(incomplete),
        }
    }

    pub fn restore_result_location(&self) -> Option<String> {
        let Some(Incomplete::Redirected { location }) = &self.incomplete else { return None };
        String::from_utf8(location.restore()?).ok()
    }

    /// Returns `None` if the body holds a secret that this consumer does not have.
    pub fn restore(&self) -> Option<Answer> {
        let restore_header = |(name, value): &(String, RedactedBytes)| {
            Some((HeaderName::try_from(name).ok()?, HeaderValue::try_from(value.restore()?).ok()?))
        };
        Some(Answer {
            status: StatusCode::from_u16(self.status).ok()?,
            headers: self.headers.iter().filter_map(restore_header).collect(),
            body: self.body.restore()?,
        })
    }
}

pub fn compress(record: &impl Serialize) -> Vec<u8> {
    compress_prepend_size(&rmp_serde::to_vec(record).expect("writing to memory cannot fail"))
}

pub fn decompress<T: DeserializeOwned>(content: &[u8]) -> Option<T> {
    rmp_serde::from_slice(&decompress_size_prepended(content).ok()?).ok()
}
