//! A string template in a request, with secrets substituted and item fields resolved to indexes.

use chunkline_connector::processor::Setup;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Row, Value};
use chunkline_job::{Spanned, Template, TemplateSegment};

pub struct StringTemplate(pub Vec<StringSegment>);

pub enum StringSegment {
    Literal(String),
    Secret(String),
    Field(Field),
}

pub struct Field {
    pub name: String,
    pub column_index: usize,
}

impl StringTemplate {
    /// `source_text` is the value of `setting`, or a string nested in it.
    pub fn new<T>(source_text: &str, setting: &Spanned<T>, setup: &Setup<'_>) -> Result<Self> {
        let file = &setup.job.file;
        let compile_segment = |segment| match segment {
            TemplateSegment::Text(text) => Ok(StringSegment::Literal(text)),
            TemplateSegment::Secret(name) => {
                Ok(StringSegment::Secret(setup.secrets.get(&name)?.expose().to_owned()))
            }
            TemplateSegment::Item(name) => match setup.input.position(&name) {
                Ok(column_index) => Ok(StringSegment::Field(Field { name, column_index })),
                Err(error) => {
                    // A body can span many lines, so report the placeholder's own span.
                    let (placeholder, start) = (format!("${{item.{name}}}"), setting.span().start);
                    let placeholder_offset =
                        file.text.get(start..).and_then(|rest| rest.find(&placeholder));
                    let span = placeholder_offset
                        .map(|offset| start + offset..start + offset + placeholder.len());
                    Err(file.error(span.unwrap_or(setting.span()), error))
                }
            },
        };
        let template = Template::try_from(source_text.to_owned())
            .map_err(|error| setup.settings.error(setting, error))?;
        template.0.into_iter().map(compile_segment).collect::<Result<_>>().map(Self)
    }

    pub fn has_field(&self) -> bool {
        self.0.iter().any(|segment| matches!(segment, StringSegment::Field(_)))
    }

    pub fn has_secret(&self) -> bool {
        self.0.iter().any(|segment| matches!(segment, StringSegment::Secret(_)))
    }

    pub fn render(&self, row: &Row) -> Result<String> {
        let render_segment = |segment: &StringSegment| match segment {
            StringSegment::Literal(text) | StringSegment::Secret(text) => Ok(text.clone()),
            StringSegment::Field(field) => field.format_value(row),
        };
        self.0.iter().map(render_segment).collect()
    }
}

impl Field {
    pub fn format_value(&self, row: &Row) -> Result<String> {
        match &row[self.column_index] {
            Value::Null => {
                Err(self.build_error("is null; filter the item out, or give it a value"))
            }
            time @ (Value::Timestamp(_) | Value::Instant(_)) => {
                Ok(time.to_json().trim_matches('"').to_owned())
            }
            value => Ok(value.to_string()),
        }
    }

    pub fn build_error(&self, message: &str) -> Error {
        Error::item(format!("${{item.{}}} {message}", self.name))
    }
}
