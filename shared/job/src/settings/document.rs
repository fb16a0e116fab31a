//! The syntax tree of a job file. The `toml` crate's tree borrows the source text, so one struct cannot own both.

use std::ops::Range;

use chunkline_core::error::Result;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::JobFile;

#[derive(Debug)]
pub(super) struct Node {
    pub span: Range<usize>,
    pub content: Content,
}

#[derive(Debug)]
pub(super) enum Content {
    /// A string, number, boolean or date. The value is parsed on demand from the text in the node's span.
    Scalar,
    Array(Vec<Node>),
    Table(Vec<(Spanned<String>, Node)>),
}

impl Node {
    pub fn parse_file(file: &JobFile) -> Result<Self> {
        let table = DeTable::parse(&file.text).map_err(|error| file.toml_error(&error, 0..0))?;
        Ok(Self::new(Spanned::new(0..0, DeValue::Table(table.into_inner()))))
    }

    fn new(value: Spanned<DeValue<'_>>) -> Self {
        let span = value.span();
        let content = match value.into_inner() {
            DeValue::Array(values) => Content::Array(values.into_iter().map(Self::new).collect()),
            DeValue::Table(table) => {
                let entries = table.into_iter().map(|(key, value)| {
                    (Spanned::new(key.span(), key.into_inner().into_owned()), Self::new(value))
                });
                Content::Table(entries.collect())
            }
            _ => Content::Scalar,
        };
        Self { span, content }
    }

    /// Returns `None` unless this node is a table that has `key`.
    pub fn get_entry(&self, key: &str) -> Option<&Self> {
        let Content::Table(entries) = &self.content else { return None };
        entries.iter().find(|(name, _)| name.get_ref() == key).map(|(_, node)| node)
    }

    /// Returns `None` unless this node is an array that has `index`.
    pub fn get_element(&self, index: usize) -> Option<&Self> {
        let Content::Array(elements) = &self.content else { return None };
        elements.get(index)
    }

    /// Converts this node to a `toml` value, in time proportional to the node's size.
    pub fn to_value<'a>(&'a self, file: &'a JobFile) -> Result<Spanned<DeValue<'a>>> {
        let value = match &self.content {
            Content::Scalar => DeValue::parse(&file.text[self.span.clone()])
                .map_err(|error| file.error(self.span.clone(), error.message()))?
                .into_inner(),
            Content::Array(elements) => DeValue::Array(
                elements.iter().map(|node| node.to_value(file)).collect::<Result<_>>()?,
            ),
            Content::Table(entries) => {
                let entries = entries.iter().map(|(key, node)| {
                    Ok((Spanned::new(key.span(), key.get_ref().into()), node.to_value(file)?))
                });
                DeValue::Table(entries.collect::<Result<_>>()?)
            }
        };
        Ok(Spanned::new(self.span.clone(), value))
    }
}
