//! The `http` source: the records that an API lists.

use std::fmt::Write;

use async_trait::async_trait;
use chrono::SubsecRound;
use chunkline_connector::processor;
use chunkline_connector::source::{
    Incremental, Listing, ListingSource, PageRequest, PageResponse, Setup, VersionDistance,
};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Columns, Row, Type, Value};
use chunkline_job::{Api, OneOrMany, Ordered, Spanned};
use itertools::Itertools;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::Http;
use crate::json::Path;
use crate::options::Options;
use crate::pagination::Pagination;
use crate::parameter::{Location, Parameter};

/// The records that a JSON or XML API lists, in one response or in pages.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SourceOptions {
    /// The name of an [apis.NAME] table.
    api: Spanned<String>,
    /// The HTTP method. The default is POST with a `body` or a `form`, and GET otherwise.
    method: Option<Spanned<String>>,
    /// Appended to the path of `base_url`.
    path: Option<Spanned<String>>,
    /// Query parameters. A list repeats its parameter.
    #[serde(default)]
    #[schemars(with = "Ordered<serde_json::Value>")]
    query: Ordered<Spanned<toml::Value>>,
    /// Request headers. Write an API key as `${secrets.NAME}`.
    #[serde(default)]
    headers: Ordered<Spanned<String>>,
    /// A table or a list, sent as JSON.
    #[schemars(with = "Option<serde_json::Value>")]
    body: Option<Spanned<toml::Value>>,
    /// Fields that are sent as a URL-encoded form, in place of `body`.
    #[schemars(with = "Option<Ordered<serde_json::Value>>")]
    form: Option<Ordered<Spanned<toml::Value>>>,
    /// An SQL expression for the maximum cost of a page, counted against the API's `cost_rate` and `budget`.
    cost: Option<Spanned<String>>,
    /// A JSONPath to the actual cost of a call in its response.
    usage: Option<Path>,
    /// A JSONPath to the records of a response. The default is the response, or its elements if it is a list.
    each: Option<Spanned<Path>>,
    /// `field = "JSONPath"`: sets the field from a record.
    set: Spanned<Ordered<Path>>,
    /// The names in `set`, or "each", whose paths may be absent.
    #[serde(default)]
    optional: Vec<Spanned<String>>,
    /// `field = "type"`. The type of any other field is inferred if the sink's table has to be created.
    #[serde(default)]
    types: Ordered<Type>,
    /// The fields that identify a record. `pagination` and `incremental` need it.
    #[serde(default)]
    key: OneOrMany<String>,
    /// How to request the further pages.
    pagination: Option<Spanned<Pagination>>,
    /// Lists only the records that have changed since the last run.
    incremental: Option<Spanned<IncrementalOptions>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct IncrementalOptions {
    #[serde(rename = "by")]
    _by: IncrementalKind,
    /// A time or an integer that increases whenever its record changes.
    field: String,
    /// The parameter that limits the listing to the records from a version on.
    param: String,
    /// Where `param` is sent. The default is the query.
    #[serde(default)]
    location: Location,
    /// The strftime format of a time in `param`, such as "%Y%m%d". The default is ISO 8601.
    format: Option<String>,
    /// How far below the last run's greatest version a run starts. The default is "5min" for a time, and 1 for an integer.
    overlap: Option<VersionDistance>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum IncrementalKind {
    Version,
}

struct HttpSource {
    http: Http,
    columns: Columns,
    identity: String,
    key_fields: Vec<String>,
    incremental: Option<Incremental>,
    since_parameter: Option<Parameter>,
    since_format: Option<String>,
}

pub async fn open_source(options: SourceOptions, setup: &Setup<'_>) -> Result<Listing> {
    let Setup { job, settings, secrets, .. } = setup;
    let SourceOptions { types, key: OneOrMany(key_fields), incremental, .. } = options;
    if options.set.get_ref().0.is_empty() {
        return Err(settings.error(&options.set, "`set` needs at least one field"));
    }
    if let Some(pagination) = options.pagination.as_ref().filter(|_| key_fields.is_empty()) {
        let message =
            "`pagination` needs a `key`, by which a record that is listed twice is read once";
        return Err(settings.error(pagination, message).with_code("listing_key_missing"));
    }
    let options = Options {
        api: options.api,
        method: options.method,
        path: options.path,
        query: options.query,
        headers: options.headers,
        body: options.body,
        form: options.form,
        idempotency_header: None,
        idempotent: Some(true),
        cost: options.cost,
        usage: options.usage,
        set: options.set.into_inner(),
        optional: options.optional,
        each: options.each,
        batch: None,
        pagination: options.pagination,
    };
    let since_parameter = incremental.as_ref().map(|setting| {
        let IncrementalOptions { param, location, .. } = setting.get_ref();
        Parameter::new(param, *location, &options)
            .map_err(|message| settings.error(setting, message))
    });
    let identity = describe_listing(&options, job.api(&options.api)?, &key_fields);
    let (input, commands) = (&Columns::default(), &Default::default());
    let http =
        Http::from_options(options, &processor::Setup { job, settings, input, secrets, commands })?;
    let mut columns = http.reader.columns.clone();
    for (name, kind) in &types.0 {
        let index =
            columns.position(name.get_ref()).map_err(|error| settings.error(name, error))?;
        columns.0[index].kind = *kind;
    }
    let incremental = incremental.map(Spanned::into_inner);
    let source = HttpSource {
        http,
        columns,
        identity,
        key_fields,
        since_parameter: since_parameter.transpose()?,
        since_format: incremental.as_ref().and_then(|options| options.format.clone()),
        incremental: incremental.map(|IncrementalOptions { field, overlap, .. }| {
            Incremental::Version { field, overlap, look_back: None }
        }),
    };
    Listing::new(source, setup)
}

/// Describes the settings that a stored cursor or key depends on. Secrets appear as their placeholders.
fn describe_listing(options: &Options, api: &Api, key_fields: &[String]) -> String {
    let path = options.path.as_ref().map_or("", |path| path.get_ref());
    let url = [api.base_url.as_str().trim_end_matches('/'), path.trim_start_matches('/')].join("/");
    let pairs = options.query.0.iter().chain(options.form.iter().flat_map(|form| &form.0));
    let parameters = pairs.map(|(name, value)| format!("{name} = {value}")).sorted();
    let body = options.body.iter().map(|body| format!("the body {body}"));
    let pagination = options.pagination.iter().map(|pagination| {
        let Pagination { kind, param, start, .. } = pagination.get_ref();
        let details = param
            .iter()
            .map(|name| format!(" in `{name}`"))
            .chain(start.map(|start| format!(" from {start}")));
        format!("{} pagination{}", format!("{kind:?}").to_lowercase(), details.format(""))
    });
    let is_key = |name: &str| key_fields.iter().any(|field| field.eq_ignore_ascii_case(name));
    let key = options
        .set
        .0
        .iter()
        .filter(|(name, _)| is_key(name.get_ref()))
        .map(|(_, path)| format!("key {path}"));
    [url].into_iter().chain(parameters).chain(body).chain(pagination).chain(key).join(", ")
}

impl HttpSource {
    /// Formats `version` as the value of `since_parameter`. A time is truncated to seconds, which every API accepts.
    fn format_version(&self, version: &Value) -> Result<serde_json::Value> {
        let (time, default_format) = match version {
            Value::Instant(time) => (*time, "%Y-%m-%dT%H:%M:%SZ"),
            Value::Timestamp(time) => (time.and_utc(), "%Y-%m-%dT%H:%M:%S"),
            Value::Date(date) => (date.and_time(Default::default()).and_utc(), "%Y-%m-%d"),
            integer => return serde_json::from_str(&integer.to_json()).map_err(Error::fatal),
        };
        let (format, mut text) =
            (self.since_format.as_deref().unwrap_or(default_format), String::new());
        write!(text, "{}", time.trunc_subsecs(0).format(format))
            .map_err(|_| Error::fatal(format!("`{format}` is not a strftime format")))?;
        Ok(text.into())
    }
}

#[async_trait]
impl ListingSource for HttpSource {
    fn columns(&self) -> &Columns {
        &self.columns
    }

    fn identity(&self) -> String {
        self.identity.clone()
    }

    fn list_key_fields(&self) -> Vec<String> {
        self.key_fields.clone()
    }

    fn api(&self) -> Option<&Api> {
        Some(&self.http.api)
    }

    fn incremental(&self) -> Option<&Incremental> {
        self.incremental.as_ref()
    }

    async fn fetch_page(&self, page: PageRequest<'_>) -> Result<PageResponse> {
        let Http { request_builder, api, .. } = &self.http;
        // The id is random, so that an API does not replay an earlier response for the idempotency key of a POST.
        let mut request = request_builder.build_request(api, &[(&Row::new(), rand::random())])?;
        if let Some((parameter, version)) = self.since_parameter.as_ref().zip(page.since) {
            parameter.set_value(&mut request, self.format_version(version)?)?;
        }
        self.http.fetch_page(request, page.cursor, Vec::new(), true, page.calls).await
    }

    fn parse_record(&self, record: &str) -> Vec<Result<Value>> {
        self.http.reader.extract_values(record)
    }
}
