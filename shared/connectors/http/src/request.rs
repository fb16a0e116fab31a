//! Builds the request for a batch of rows. Without the `batch` setting, a batch is one row.

use std::ops::Add;

use chunkline_api_client::Request;
use chunkline_connector::processor::{Setup, compute_batch_id};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Row, Type, Value};
use chunkline_expression::Expression;
use chunkline_job::{Api, Cost};
use itertools::Itertools;
use reqwest::{Method, Url};

use crate::RowWithId;
use crate::body::Body;
use crate::headers::Headers;
use crate::options::Options;
use crate::target::UrlTemplate;

const METHODS: [Method; 7] = [
    Method::GET,
    Method::POST,
    Method::PUT,
    Method::PATCH,
    Method::DELETE,
    Method::HEAD,
    Method::OPTIONS,
];

pub struct RequestBuilder {
    method: Method,
    url_template: UrlTemplate,
    headers: Headers,
    body: Option<Body>,
    cost: Option<Expression>,
}

impl RequestBuilder {
    pub fn new(options: &Options, api: &Api, setup: &Setup<'_>) -> Result<Self> {
        let method = parse_method(options, setup)?;
        let url_template = UrlTemplate::new(options, setup)?;
        let body = Body::from_options(options, setup)?;
        if let Some(batch) = &options.batch
            && !url_template.query_has_field()
            && !body.as_ref().is_some_and(Body::has_field)
        {
            let message =
                "a batch sends its items in `query` or `body`; name an ${item.FIELD} there";
            return Err(setup.settings.error(batch, message));
        }
        let headers = Headers::new(options, &method, setup)?;
        Ok(Self { method, url_template, headers, body, cost: compile_cost(options, api, setup)? })
    }

    pub fn is_idempotent(&self) -> bool {
        self.method.is_idempotent()
    }

    pub fn build_request(&self, api: &Api, batch: &[RowWithId<'_>]) -> Result<Request> {
        let id = compute_batch_id(batch);
        let cost = match &self.cost {
            Some(cost) => batch
                .iter()
                .map(|(row, _)| evaluate_cost(row, cost))
                .fold_ok(Cost::default(), Add::add)?,
            None => Cost::ONE,
        };
        let url = self.url_template.build_url(api, batch)?;
        self.assemble_request(
            id,
            url,
            self.body.as_ref().map(|body| body.render(batch)).transpose()?,
            cost,
            batch[0].0,
        )
    }

    /// Adds the method and the headers, whose item fields come from `row`.
    pub fn assemble_request(
        &self,
        id: u128,
        url: Url,
        body: Option<String>,
        cost: Cost,
        row: &Row,
    ) -> Result<Request> {
        Ok(Request {
            id,
            method: self.method.clone(),
            url,
            headers: self.headers.render(row, id)?,
            body,
            cost,
        })
    }
}

fn parse_method(options: &Options, setup: &Setup<'_>) -> Result<Method> {
    let Some(name) = &options.method else {
        return Ok(if options.has_body() { Method::POST } else { Method::GET });
    };
    let matches_name = |method: &Method| method.as_str().eq_ignore_ascii_case(name.get_ref());
    METHODS.into_iter().find(matches_name).ok_or_else(|| {
        setup.settings.error(name, format!("expected one of {}", METHODS.iter().join(", ")))
    })
}

fn compile_cost(options: &Options, api: &Api, setup: &Setup<'_>) -> Result<Option<Expression>> {
    let Some(setting) = &options.cost else {
        if api.cost_rate.0.is_empty() && api.budget.cost.is_none() {
            return Ok(None);
        }
        let message = "this API has a `cost_rate` or a `budget.cost`; add `cost`, an expression for the maximum cost of an item";
        return Err(setup.settings.error(&options.api, message).with_code("http_cost_missing"));
    };
    let cost = setup
        .job
        .get_environment()
        .compile(setup.settings.validate_sql(setting)?, setup.input)
        .map_err(|error| setup.settings.error(setting, error))?;
    match cost.kind() {
        Type::Integer | Type::Float | Type::Decimal | Type::Any => Ok(Some(cost)),
        kind => Err(setup.settings.error(setting, format!("`cost` must be a number, not {kind}"))),
    }
}

fn evaluate_cost(row: &Row, cost: &Expression) -> Result<Cost> {
    let cost = cost.evaluate(row).and_then(|cost| cost.convert(Type::Float));
    match cost.map_err(|error| error.at("cost"))? {
        Value::Float(cost) if let Some(cost) = Cost::from_f64(cost) => Ok(cost),
        other => {
            Err(Error::item(format!("`cost` evaluated to {other}; expected a non-negative number")))
        }
    }
}
