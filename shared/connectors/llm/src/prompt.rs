//! A compiled prompt template, in which each `${item.NAME}` placeholder is resolved to a column index.

use chunkline_connector::processor::Setup;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Row, Value};
use chunkline_job::{Spanned, Template, TemplateSegment};

pub struct Prompt(Vec<Segment>);

enum Segment {
    Text(String),
    Field { name: String, index: usize },
}

impl Prompt {
    pub fn new(setting: &Spanned<Template>, setup: &Setup<'_>) -> Result<Self> {
        let compile_segment = |segment: &TemplateSegment| match segment {
            TemplateSegment::Text(text) => Ok(Segment::Text(text.clone())),
            TemplateSegment::Item(name) => {
                Ok(Segment::Field { name: name.clone(), index: setup.input.position(name)? })
            }
            TemplateSegment::Secret(name) => Err(Error::fatal(format!(
                "${{secrets.{name}}} cannot be sent to a model; put a key in the API's `auth`"
            ))),
        };
        let segments = setting.get_ref().0.iter().map(compile_segment).collect::<Result<_>>();
        segments.map(Self).map_err(|error| setup.settings.error(setting, error))
    }

    pub fn render(&self, row: &Row) -> Result<String> {
        let render_segment = |segment: &Segment| match segment {
            Segment::Text(text) => Ok(text.clone()),
            Segment::Field { name, index } => match &row[*index] {
                Value::Null => Err(Error::item(format!(
                    "${{item.{name}}} is null; filter the item out, or give it a value"
                ))),
                value => Ok(value.to_string()),
            },
        };
        self.0.iter().map(render_segment).collect()
    }

    /// Like [`Self::render`], but returns an item error if the text is only whitespace, which avoids a billed request.
    pub fn render_non_empty(&self, row: &Row) -> Result<String> {
        let text = self.render(row)?;
        match text.trim().is_empty() {
            true => Err(Error::item("the text for the model is empty; filter the item out")),
            false => Ok(text),
        }
    }
}
