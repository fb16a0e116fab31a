//! Common code of `llm` and `embedding`: a request's URL, headers and constant body members, and cost accounting.

use chunkline_api_client::encoding::build_url;
use chunkline_api_client::{Answer, Call, Request, ResponseParser, TokenUsage};
use chunkline_connector::processor::Setup;
use chunkline_core::error::Result;
use chunkline_core::item::{Column, Columns};
use chunkline_core::secret::EchoMask;
use chunkline_job::{Api, Cost, Ordered, Spanned, Template};
use reqwest::{Method, Url};
use serde_json::{Map, Value as Json};

use crate::options::Price;
use crate::provider::Provider;
use crate::usage::TokenCounts;

/// The members that `extra_body` may not set: those that a setting controls, and those that would change the format of
/// the response or let a call exceed its reserved cost.
const RESERVED_MEMBERS: [&str; 12] = [
    "model",
    "messages",
    "system",
    "input",
    "temperature",
    "max_tokens",
    "max_completion_tokens",
    "response_format",
    "encoding_format",
    "stream",
    "n",
    "tools",
];

type ResponseReader<T> = Box<dyn Fn(&Answer) -> Option<T> + Send + Sync>;

pub struct EndpointSettings<'a> {
    pub api: &'a Spanned<String>,
    pub provider: Provider,
    /// Relative to the version segment of the API's URL.
    pub path: &'static str,
    pub model: &'a str,
    pub headers: &'a Ordered<Spanned<Template>>,
    pub extra_body: &'a Ordered<Json>,
    pub price: Option<Price>,
    pub read_tokens: fn(&Answer) -> Option<TokenCounts>,
}

pub struct Endpoint {
    pub api: Api,
    pub price: Option<Price>,
    /// A request with the method, the URL and the headers.
    base_request: Request,
    /// `model` and `extra_body`.
    base_body: Map<String, Json>,
    echo_mask: EchoMask,
    read_cost: ResponseReader<Cost>,
    read_token_count: ResponseReader<u64>,
}

impl Endpoint {
    pub fn new(settings: EndpointSettings<'_>, setup: &Setup<'_>) -> Result<Self> {
        let EndpointSettings { price, read_tokens, .. } = settings;
        let api = setup.job.api(settings.api)?.clone();
        if api.budget.cost.is_some() && price.is_none() {
            let message = "this API has a `budget.cost`; add `price`, the cost of a million tokens";
            return Err(setup.settings.error(settings.api, message).with_code("llm_price_missing"));
        }
        Ok(Self {
            base_request: build_base_request(&api, &settings, setup)?,
            base_body: build_base_body(&settings, setup)?,
            echo_mask: setup.settings.build_echo_mask(setup.secrets)?,
            read_cost: Box::new(move |response| Some(read_tokens(response)?.to_cost(price))),
            read_token_count: Box::new(move |response| Some(read_tokens(response)?.total())),
            api,
            price,
        })
    }

    /// Returns a body with `model` and `extra_body`.
    pub fn create_body(&self) -> Json {
        self.base_body.clone().into()
    }

    /// Returns the JSON byte length of the values of `extra_body` and `model`, which a server may add to the prompt.
    pub fn count_base_bytes(&self) -> usize {
        self.base_body.values().map(|value| value.to_string().len()).sum()
    }

    /// The request has no idempotency key, since a server that honours one would return the same invalid output on a
    /// retry.
    pub fn build_request(&self, id: u128, body: String, max_tokens: TokenCounts) -> Request {
        let cost = max_tokens.to_cost(self.price);
        Request { id, body: Some(body), cost, ..self.base_request.clone() }
    }

    pub fn build_call<'a, T>(
        &'a self,
        request: Request,
        max_tokens: TokenCounts,
        row_ids: Vec<u128>,
        read: &'a ResponseParser<'a, T>,
    ) -> Call<'a, T> {
        Call {
            api: &self.api,
            key: request.compute_key(),
            request,
            row_ids,
            sharing_rows: Vec::new(),
            is_idempotent: true,
            echo_mask: &self.echo_mask,
            read,
            has_failure: |_| false,
            read_usage: &self.read_cost,
            tokens: Some(TokenUsage {
                max_count: max_tokens.total(),
                read_count: &self.read_token_count,
            }),
            max_parse_attempts: 1,
            write_ahead_records: Vec::new(),
            is_repeat: false,
            bypasses_cache: false,
        }
    }
}

fn build_base_request(
    api: &Api,
    settings: &EndpointSettings<'_>,
    setup: &Setup<'_>,
) -> Result<Request> {
    let url = build_endpoint_url(api, settings.provider, settings.path);
    let mut request = Request { method: Method::POST, ..Request::from_url(0, url) }
        .header("content-type", "application/json")?;
    for (name, value) in settings.provider.list_headers() {
        request = request.header(name, value)?;
    }
    for (name, value) in &settings.headers.0 {
        request = (value.get_ref().render(setup.secrets))
            .and_then(|text| request.header(name.get_ref(), &text))
            .map_err(|error| setup.settings.error(value, error))?;
    }
    Ok(request)
}

/// Appends `path` to the API's `base_url`, inserting `/v1` unless `base_url` already has a version segment. For an
/// OpenAI-compatible server, any non-empty base path is assumed to contain one.
fn build_endpoint_url(api: &Api, provider: Provider, path: &str) -> Url {
    let base_path = api.base_url.path().trim_end_matches('/');
    let has_version = match provider {
        Provider::Openai => !base_path.is_empty(),
        Provider::Anthropic => base_path.ends_with("/v1"),
    };
    build_url(api, &format!("{}{path}", if has_version { "" } else { "v1/" }), "")
}

fn build_base_body(
    settings: &EndpointSettings<'_>,
    setup: &Setup<'_>,
) -> Result<Map<String, Json>> {
    let mut body = Map::from_iter([("model".to_owned(), settings.model.into())]);
    for (name, value) in &settings.extra_body.0 {
        let text = value.to_string();
        let problem = if RESERVED_MEMBERS.contains(&name.get_ref().as_str()) {
            "cannot be set in `extra_body`"
        } else if text.contains("${item.") || text.contains("${secrets.") {
            "has a placeholder, and `extra_body` takes only ${params.NAME}"
        } else if name.get_ref() == "output_config" && !value.is_object() {
            "must be a table"
        } else {
            body.insert(name.get_ref().clone(), value.clone());
            continue;
        };
        return Err(setup.settings.error(name, format!("`{name}` {problem}")));
    }
    Ok(body)
}

/// Adds `column` to the input columns, replacing any column with the same name. If `field` is set, it overrides the
/// name of `column`. Returns the resulting columns and the index of `column` in them.
pub fn add_column(
    field: Option<&Spanned<String>>,
    column: Column,
    setup: &Setup<'_>,
) -> Result<(Columns, usize)> {
    let name = field.map_or(column.name.clone(), |name| name.get_ref().clone());
    let mut columns = setup.input.clone();
    let index = columns.set(Column { name, ..column });
    Ok((columns, index.map_err(|error| setup.settings.table_error(error))?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_segment_is_added_unless_the_base_url_has_one() {
        for (provider, base_path, expected) in [
            (Provider::Openai, "", "/v1/chat/completions"),
            (Provider::Openai, "/v1/", "/v1/chat/completions"),
            (Provider::Openai, "/v1beta/openai", "/v1beta/openai/chat/completions"),
            (Provider::Anthropic, "", "/v1/messages"),
            (Provider::Anthropic, "/v1", "/v1/messages"),
            (Provider::Anthropic, "/anthropic", "/anthropic/v1/messages"),
        ] {
            let api = toml::from_str(&format!("base_url = 'http://localhost{base_path}'")).unwrap();
            assert_eq!(build_endpoint_url(&api, provider, provider.get_path()).path(), expected);
        }
    }
}
