//! The headers of a request.

use chunkline_api_client::encoding;
use chunkline_api_client::format_idempotency_key;
use chunkline_connector::processor::Setup;
use chunkline_core::error::Result;
use chunkline_core::item::Row;
use chunkline_job::Spanned;
use reqwest::Method;
use reqwest::header::{
    ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, HOST, HeaderMap, HeaderName, HeaderValue,
    TRANSFER_ENCODING,
};

use crate::options::Options;
use crate::text::StringTemplate;

const FORM_CONTENT_TYPE: &str = "application/x-www-form-urlencoded";

pub struct Headers {
    fixed_headers: HeaderMap,
    item_headers: Vec<(HeaderName, StringTemplate)>,
    idempotency_header: Option<HeaderName>,
}

impl Headers {
    pub fn new(options: &Options, method: &Method, setup: &Setup<'_>) -> Result<Self> {
        let (mut fixed_headers, mut item_headers) = (HeaderMap::new(), Vec::new());
        let json_media_type = HeaderValue::from_static("application/json");
        if options.body.is_some() {
            fixed_headers.insert(CONTENT_TYPE, json_media_type.clone());
        } else if options.form.is_some() {
            fixed_headers.insert(CONTENT_TYPE, HeaderValue::from_static(FORM_CONTENT_TYPE));
        }
        if !options.set.0.is_empty() {
            fixed_headers.insert(ACCEPT, json_media_type);
        }

        for (name_setting, setting) in &options.headers.0 {
            let name = parse_header_name(name_setting, setup)?;
            let value = setting.get_ref().trim_start().to_ascii_lowercase();
            let is_form_type =
                value.starts_with(FORM_CONTENT_TYPE) || value.starts_with("multipart/form-data");
            if name == CONTENT_TYPE && is_form_type && options.body.is_some() {
                let message = "`body` is sent as JSON; to send a URL-encoded form, use `form` and omit this header";
                return Err(setup
                    .settings
                    .error(setting, message)
                    .with_code("http_form_content_type_with_body"));
            }
            let template = StringTemplate::new(setting.get_ref(), setting, setup)?;
            if !template.has_field() {
                let value = render_header_value(&name, &template, &Row::new());
                fixed_headers
                    .insert(name, value.map_err(|error| setup.settings.error(setting, error))?);
            } else if options.batch.is_some() {
                let message =
                    "a batch's items share its headers; put their fields in `query` or `body`";
                return Err(setup.settings.error(setting, message));
            } else {
                item_headers.push((name, template));
            }
        }

        let idempotency_header = match &options.idempotency_header {
            Some(name) => Some(parse_header_name(name, setup)?),
            None => matches!(*method, Method::POST | Method::PATCH)
                .then(|| HeaderName::from_static("idempotency-key")),
        };
        Ok(Self { fixed_headers, item_headers, idempotency_header })
    }

    pub fn render(&self, row: &Row, id: u128) -> Result<HeaderMap> {
        let mut headers = self.fixed_headers.clone();
        for (name, template) in &self.item_headers {
            headers.insert(name, render_header_value(name, template, row)?);
        }
        if let Some(name) = &self.idempotency_header {
            // The API client replaces this value with a key that also depends on the request.
            headers.entry(name).or_insert(format_idempotency_key(id));
        }
        Ok(headers)
    }
}

fn parse_header_name(setting: &Spanned<String>, setup: &Setup<'_>) -> Result<HeaderName> {
    let message = match HeaderName::try_from(setting.get_ref()) {
        Ok(HOST | CONTENT_LENGTH | TRANSFER_ENCODING) => "is derived from the request; remove it",
        Ok(name) => return Ok(name),
        Err(_) => "is not a valid header name; use letters, digits and `-`",
    };
    Err(setup.settings.error(setting, format!("`{setting}` {message}")))
}

fn render_header_value(
    name: &HeaderName,
    template: &StringTemplate,
    row: &Row,
) -> Result<HeaderValue> {
    let mut value = encoding::parse_header_value(name, &template.render(row)?)?;
    value.set_sensitive(template.has_secret());
    Ok(value)
}
