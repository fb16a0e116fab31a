//! The job-file settings of `http`.

use chunkline_job::{Count, Ordered, Spanned};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::json::Path;
use crate::pagination::Pagination;

/// One call to a JSON API for each item, or for each batch of items.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Options {
    /// The name of an [apis.NAME] table.
    pub api: Spanned<String>,
    /// The HTTP method. The default is POST with a `body` or a `form`, and GET otherwise.
    pub method: Option<Spanned<String>>,
    /// Appended to the path of `base_url`. `${item.FIELD}` is percent-encoded.
    pub path: Option<Spanned<String>>,
    /// Query parameters. A list repeats its parameter.
    #[serde(default)]
    #[schemars(with = "Ordered<serde_json::Value>")]
    pub query: Ordered<Spanned<toml::Value>>,
    /// Request headers. Write an API key as `${secrets.NAME}`.
    #[serde(default)]
    pub headers: Ordered<Spanned<String>>,
    /// A table or a list, sent as JSON, or one `${item.FIELD}`.
    #[schemars(with = "Option<serde_json::Value>")]
    pub body: Option<Spanned<toml::Value>>,
    /// Fields that are sent as a URL-encoded form, in place of `body`. A list repeats its field.
    #[schemars(with = "Option<Ordered<serde_json::Value>>")]
    pub form: Option<Ordered<Spanned<toml::Value>>>,
    /// The name of the header for the idempotency key, which is stable across retries.
    pub idempotency_header: Option<Spanned<String>>,
    /// Whether a request may be sent again after a 2xx. The default is true, except for POST and PATCH.
    pub idempotent: Option<bool>,
    /// An SQL expression for the maximum cost of an item, counted against the API's `cost_rate` and `budget`.
    pub cost: Option<Spanned<String>>,
    /// A JSONPath to the actual cost of a call in its response.
    pub usage: Option<Path>,
    /// `field = "JSONPath"`: sets the field from the response.
    #[serde(default)]
    pub set: Ordered<Path>,
    /// The names in `set`, or "each", whose paths may be absent from a response.
    #[serde(default)]
    pub optional: Vec<Spanned<String>>,
    /// A JSONPath: one row for each match.
    pub each: Option<Spanned<Path>>,
    /// Sends multiple items per call.
    pub batch: Option<Spanned<Batch>>,
    /// How to request the further pages of each item's matches of `each`.
    pub pagination: Option<Spanned<Pagination>>,
}

impl Options {
    pub fn has_body(&self) -> bool {
        self.body.is_some() || self.form.is_some()
    }
}

#[derive(Deserialize, Clone, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { size = 100, results = \"$.data\" }")]
pub struct Batch {
    /// The maximum number of items per call.
    pub size: Count,
    /// A JSONPath to the list with one result for each item.
    pub results: Option<Path>,
    /// A JSONPath, within each result, to the zero-based index of its item in the batch.
    pub index: Option<Path>,
}
