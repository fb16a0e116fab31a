//! The path and query of a request. Item values are percent-encoded, so they cannot change the URL's structure.

use chunkline_api_client::encoding::{self, has_dot_segment, percent_encode};
use chunkline_connector::processor::Setup;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::Row;
use chunkline_job::{Api, Ordered, Spanned};
use itertools::Itertools;
use reqwest::Url;

use crate::RowWithId;
use crate::options::Options;
use crate::text::{StringSegment, StringTemplate};

pub struct UrlTemplate {
    path: StringTemplate,
    query: UrlEncodedPairs,
}

/// The URL-encoded pairs of a query or a form.
pub struct UrlEncodedPairs {
    /// The percent-encoded name and the value template of each pair.
    pairs: Vec<(String, StringTemplate)>,
    is_batched: bool,
}

impl UrlEncodedPairs {
    pub fn new(
        table: &Ordered<Spanned<toml::Value>>,
        is_batched: bool,
        setup: &Setup<'_>,
    ) -> Result<Self> {
        let mut pairs = Vec::new();
        for (name, setting) in &table.0 {
            let single_value = std::slice::from_ref(setting.get_ref());
            for value in setting.get_ref().as_array().map_or(single_value, Vec::as_slice) {
                let text = match value {
                    toml::Value::Array(_) | toml::Value::Table(_) => {
                        let message = "expected a single value, or a list of them; \
                                    write a nested name in quotes, such as \"metadata[order]\"";
                        return Err(setup.settings.error(setting, message));
                    }
                    toml::Value::String(text) => StringTemplate::new(text, setting, setup)?,
                    scalar => StringTemplate(vec![StringSegment::Literal(scalar.to_string())]),
                };
                pairs.push((percent_encode(name.get_ref()), text));
            }
        }
        Ok(Self { pairs, is_batched })
    }

    pub fn has_field(&self) -> bool {
        self.pairs.iter().any(|(_, template)| template.has_field())
    }

    pub fn render(&self, batch: &[RowWithId<'_>]) -> Result<String> {
        let render_pair = |(name, template): &(String, StringTemplate)| {
            let rows = if template.has_field() { batch } else { &batch[..1] };
            let values = rows.iter().map(|(row, _)| self.encode_value(template, row));
            Ok(format!("{name}={}", values.collect::<Result<Vec<_>>>()?.join(",")))
        };
        Ok(self.pairs.iter().map(render_pair).collect::<Result<Vec<_>>>()?.join("&"))
    }

    fn encode_value(&self, template: &StringTemplate, row: &Row) -> Result<String> {
        for segment in template.0.iter().filter(|_| self.is_batched) {
            // Servers decode before they split on commas, so percent-encoding would not escape the comma.
            if let StringSegment::Field(field) = segment
                && field.format_value(row)?.contains(',')
            {
                return Err(
                    field.build_error("contains a comma, which separates the items of a batch")
                );
            }
        }
        Ok(percent_encode(&template.render(row)?))
    }
}

impl UrlTemplate {
    pub fn new(options: &Options, setup: &Setup<'_>) -> Result<Self> {
        let is_batched = options.batch.is_some();
        let path = match &options.path {
            Some(path) => compile_path(path, is_batched, setup)?,
            None => StringTemplate(Vec::new()),
        };
        Ok(Self { path, query: UrlEncodedPairs::new(&options.query, is_batched, setup)? })
    }

    pub fn query_has_field(&self) -> bool {
        self.query.has_field()
    }

    pub fn build_url(&self, api: &Api, batch: &[RowWithId<'_>]) -> Result<Url> {
        let query = self.query.render(batch)?;
        Ok(encoding::build_url(api, &self.render_path(batch[0].0)?, &query))
    }

    fn render_path(&self, row: &Row) -> Result<String> {
        let render_segment = |segment: &StringSegment| match segment {
            StringSegment::Literal(text) => Ok(text.clone()),
            StringSegment::Secret(secret) => Ok(percent_encode(secret)),
            StringSegment::Field(field) => match field.format_value(row)? {
                value if value.is_empty() => {
                    Err(field.build_error("is empty, which is not allowed in `path`"))
                }
                value => Ok(percent_encode(&value)),
            },
        };
        let path: String = self.path.0.iter().map(render_segment).try_collect()?;
        if has_dot_segment(&path) {
            return Err(Error::item("`.` and `..` cannot be sent as a segment of a path"));
        }
        Ok(path)
    }
}

fn compile_path(
    setting: &Spanned<String>,
    is_batched: bool,
    setup: &Setup<'_>,
) -> Result<StringTemplate> {
    let source_text = setting.get_ref();
    let text = StringTemplate::new(source_text, setting, setup)?;
    let has_query_or_fragment = |segment: &StringSegment| matches!(segment, StringSegment::Literal(text) if text.contains(['?', '#']));
    let message = if text.0.iter().any(has_query_or_fragment) {
        "`path` cannot contain `?` or `#`; put parameters in `query`"
    } else if source_text.starts_with("http://") || source_text.starts_with("https://") {
        "`path` must be relative to the API's base_url, which specifies the host"
    } else if has_dot_segment(source_text) {
        "`path` cannot contain a `.` or `..` segment; shorten base_url instead"
    } else if is_batched && text.has_field() {
        "a batch's items share one path; put their fields in `query` or `body`"
    } else {
        return Ok(text);
    };
    Err(setup.settings.error(setting, message))
}
