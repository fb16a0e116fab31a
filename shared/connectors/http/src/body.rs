//! The request body template. It is written as TOML in the job file, and rendered as JSON or as a URL-encoded form.

use chunkline_connector::processor::Setup;
use chunkline_core::error::Result;
use chunkline_core::item::Value;
use chunkline_job::Spanned;

use crate::RowWithId;
use crate::options::Options;
use crate::target::UrlEncodedPairs;
use crate::text::{StringSegment, StringTemplate};

pub enum Body {
    /// JSON that is the same for every item.
    Fixed(String),
    Text(StringTemplate),
    List(Vec<Body>),
    /// A JSON object. Each key is already a quoted JSON string.
    Table(Vec<(String, Body)>),
    /// A list with an element for each item of the batch.
    Repeated(Box<Body>),
    Form(UrlEncodedPairs),
}

impl Body {
    pub fn from_options(options: &Options, setup: &Setup<'_>) -> Result<Option<Self>> {
        let is_batched = options.batch.is_some();
        Ok(match (&options.body, &options.form) {
            (Some(body), Some(_)) => {
                return Err(setup.settings.error(body, "set `body` or `form`, not both"));
            }
            (Some(body), None) => Some(Self::new(body, is_batched, setup)?),
            (None, Some(form)) => Some(Self::Form(UrlEncodedPairs::new(form, is_batched, setup)?)),
            (None, None) => None,
        })
    }

    fn new(setting: &Spanned<toml::Value>, is_batched: bool, setup: &Setup<'_>) -> Result<Self> {
        let raw_value: toml::Table = setup.settings.as_written().parse()?;
        let mut body = Self::compile(setting.get_ref(), &raw_value["body"], setting, setup)?;
        if !matches!(body, Self::List(_) | Self::Table(_)) && body.get_sole_field_index().is_none()
        {
            let message = "`body` must be a table or a list, such as { text = \"${item.text}\" }";
            return Err(setup.settings.error(setting, message));
        }
        if is_batched && !body.repeat_fields() {
            let message = "in a batch, an item's fields go in a list of one element, \
                        such as [\"${item.text}\"], which is repeated for each item";
            return Err(setup.settings.error(setting, message));
        }
        Ok(body)
    }

    /// `raw_value` is `value` before parameter substitution.
    fn compile<T>(
        value: &toml::Value,
        raw_value: &toml::Value,
        setting: &Spanned<T>,
        setup: &Setup<'_>,
    ) -> Result<Self> {
        let compile_child = |value, raw_value| Self::compile(value, raw_value, setting, setup);
        Ok(match value {
            toml::Value::String(text) => {
                match setup.job.format_param_as_json(raw_value.as_str().unwrap_or_default())? {
                    Some(json) => Self::Fixed(json),
                    None => Self::Text(StringTemplate::new(text, setting, setup)?),
                }
            }
            toml::Value::Array(list) => {
                let elements = list
                    .iter()
                    .enumerate()
                    .map(|(index, value)| compile_child(value, &raw_value[index]));
                Self::List(elements.collect::<Result<_>>()?)
            }
            toml::Value::Table(table) => {
                let entries = table.iter().map(|(key, value)| {
                    Ok((quote_json_string(key), compile_child(value, &raw_value[key])?))
                });
                Self::Table(entries.collect::<Result<_>>()?)
            }
            toml::Value::Datetime(time) => Self::Fixed(quote_json_string(&time.to_string())),
            toml::Value::Float(number) if !number.is_finite() => {
                return Err(setup
                    .settings
                    .error(setting, format!("JSON cannot represent `{value}`")));
            }
            scalar => Self::Fixed(scalar.to_string()),
        })
    }

    /// Converts the outermost one-element lists that contain an item field to `Repeated`. Returns false if an item
    /// field is outside such a list.
    fn repeat_fields(&mut self) -> bool {
        match self {
            Self::List(list) if list.len() == 1 && list[0].has_field() => {
                *self = Self::Repeated(Box::new(list.remove(0)));
                true
            }
            Self::List(list) => list.iter_mut().all(Self::repeat_fields),
            Self::Table(table) => table.iter_mut().all(|(_, value)| value.repeat_fields()),
            _ => !self.has_field(),
        }
    }

    pub fn has_field(&self) -> bool {
        match self {
            Self::Fixed(_) => false,
            Self::Text(text) => text.has_field(),
            Self::List(list) => list.iter().any(Self::has_field),
            Self::Table(table) => table.iter().any(|(_, value)| value.has_field()),
            Self::Repeated(_) => true,
            Self::Form(pairs) => pairs.has_field(),
        }
    }

    /// If `self` is a string that is exactly one `${item.…}` placeholder, returns the index of that field. Such a field
    /// is rendered with its own JSON type instead of being converted to a string.
    fn get_sole_field_index(&self) -> Option<usize> {
        let Self::Text(StringTemplate(parts)) = self else { return None };
        let [StringSegment::Field(field)] = &parts[..] else { return None };
        Some(field.column_index)
    }

    pub fn render(&self, batch: &[RowWithId<'_>]) -> Result<String> {
        let row = batch[0].0;
        match self {
            Self::Fixed(json) => Ok(json.clone()),
            Self::Form(pairs) => pairs.render(batch),
            Self::Text(text) => match self.get_sole_field_index() {
                Some(field_index) => Ok(row[field_index].to_json()),
                None => Ok(quote_json_string(&text.render(row)?)),
            },
            Self::List(list) => {
                join_delimited('[', list.iter().map(|element| element.render(batch)), ']')
            }
            Self::Repeated(element) => join_delimited(
                '[',
                batch.chunks(1).map(|single_row| element.render(single_row)),
                ']',
            ),
            Self::Table(table) => {
                let render_entry =
                    |(key, value): &(_, Self)| Ok(format!("{key}:{}", value.render(batch)?));
                join_delimited('{', table.iter().map(render_entry), '}')
            }
        }
    }
}

fn quote_json_string(text: &str) -> String {
    Value::from(text).to_json()
}

fn join_delimited(
    open: char,
    parts: impl Iterator<Item = Result<String>>,
    close: char,
) -> Result<String> {
    Ok(format!("{open}{}{close}", parts.collect::<Result<Vec<_>>>()?.join(",")))
}
