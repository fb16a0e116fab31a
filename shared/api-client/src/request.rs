//! The request, response and error types that processors use.

use chunkline_job::Cost;
use reqwest::header::HeaderMap;
use reqwest::{Method, StatusCode, Url};

#[derive(Clone)]
pub struct Request {
    /// The id of the row, or batch of rows, that the request is for. Equal requests with different ids are different
    /// calls.
    pub id: u128,
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Option<String>,
    /// The amount that is charged to the API's `cost_rate` and `budget`.
    pub cost: Cost,
}

/// A response. Its `body` is decompressed, and converted to UTF-8 if it declares another charset.
pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

/// Why a processor rejects a response. Each variant holds the API's message and, if there is one, a hint.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Trouble {
    /// The API will never accept this request: the item fails without a retry.
    Item(String),
    /// A transient error, which is retried: a 5xx, an overloaded gateway or a truncated response.
    Passing(String),
    /// A rate limit or a concurrency limit was exceeded.
    Rate(String),
    /// The daily quota is exhausted, or the key is suspended: the run pauses.
    Quota(String),
    /// The data is not published yet: the call is retried until `max_wait` has elapsed.
    NotYet(String),
    /// A 401 or 403. The run fails if other requests are denied too; otherwise only the item fails.
    Denied(String),
    /// No request can succeed, as with an invalid key: the run fails.
    Fatal(String),
}
