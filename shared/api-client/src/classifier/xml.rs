//! Converts XML to JSON, so that JSONPath, rules and the built-in conventions apply to both formats.
//!
//! The root element is the only member of the result. An element with only text is a string, and an empty one is
//! null. Any other element is an object that holds its `@attributes`, its children and its `#text`. Repeated children
//! are an array.

use std::fmt::Display;

use quick_xml::escape::resolve_predefined_entity;
use quick_xml::events::{BytesStart, Event};
use quick_xml::{Error, Reader, XmlVersion};
use serde_json::map::Entry;
use serde_json::{Map, Value};

/// serde_json parses 128 nesting levels, and each XML level adds at most two: an array and an object.
const MAX_DEPTH: usize = 60;

pub(super) enum XmlError {
    Truncated,
    Invalid(String),
}

fn build_invalid_xml_error(cause: impl Display) -> XmlError {
    XmlError::Invalid(cause.to_string())
}

#[derive(Default)]
struct Element {
    name: String,
    members: Map<String, Value>,
    text: String,
}

pub(super) fn convert_to_json(xml: &str, array_names: &[String]) -> Result<String, XmlError> {
    let mut reader = Reader::from_str(xml);
    reader.config_mut().expand_empty_elements = true;
    let (mut current_element, mut ancestors) = (Element::default(), Vec::new());
    loop {
        let event = reader.read_event().map_err(|error| match error {
            Error::Syntax(_) => XmlError::Truncated,
            error => build_invalid_xml_error(error),
        })?;
        match event {
            Event::Start(_) if ancestors.len() == MAX_DEPTH => {
                return Err(build_invalid_xml_error(format!(
                    "it has more than {MAX_DEPTH} levels"
                )));
            }
            Event::Start(tag) => {
                ancestors.push(std::mem::replace(&mut current_element, Element::new(&tag)?))
            }
            Event::End(_) => {
                let parent = ancestors.pop().expect("the reader rejects an unmatched end tag");
                let child = std::mem::replace(&mut current_element, parent);
                current_element.add_child(child, array_names);
            }
            Event::Text(text) => current_element.text += &text.xml10_content(),
            Event::CData(text) => current_element.text += &text.xml10_content(),
            Event::GeneralRef(name) => {
                match name.resolve_char_ref().map_err(build_invalid_xml_error)? {
                    Some(character) => current_element.text.push(character),
                    None => {
                        current_element.text +=
                            resolve_predefined_entity(&name).ok_or_else(|| {
                                build_invalid_xml_error(format!("unknown entity `{}`", &*name))
                            })?;
                    }
                }
            }
            Event::Eof if !ancestors.is_empty() || current_element.members.is_empty() => {
                return Err(XmlError::Truncated);
            }
            Event::Eof
                if current_element.members.len() > 1 || !current_element.text.trim().is_empty() =>
            {
                return Err(build_invalid_xml_error("it has content outside the root element"));
            }
            Event::Eof => return Ok(Value::Object(current_element.members).to_string()),
            _ => {}
        }
    }
}

impl Element {
    /// Removes the namespace prefix from element and attribute names, since a server may choose any prefix.
    fn new(tag: &BytesStart<'_>) -> Result<Self, XmlError> {
        let mut members = Map::new();
        for attribute in tag.attributes() {
            let attribute = attribute.map_err(build_invalid_xml_error)?;
            let name = attribute.key.local_name().into_inner();
            let is_nil_marker = name == "nil" && attribute.key.prefix().is_some();
            if attribute.key.as_namespace_binding().is_none() && !is_nil_marker {
                let value = attribute
                    .normalized_value(XmlVersion::Implicit1_0)
                    .map_err(build_invalid_xml_error)?;
                members.insert(format!("@{name}"), value.into());
            }
        }
        Ok(Self { name: tag.local_name().into_inner().to_owned(), members, text: String::new() })
    }

    fn add_child(&mut self, child: Self, array_names: &[String]) {
        let Self { name, mut members, text } = child;
        let value = match (members.is_empty(), text.trim().is_empty()) {
            (true, true) => Value::Null,
            (true, false) => text.into(),
            (false, is_blank) => {
                members.extend((!is_blank).then(|| ("#text".to_owned(), text.into())));
                members.into()
            }
        };
        let is_array = array_names.contains(&name);
        match self.members.entry(name) {
            Entry::Vacant(entry) => {
                entry.insert(if is_array { vec![value].into() } else { value });
            }
            Entry::Occupied(entry) => match entry.into_mut() {
                Value::Array(siblings) => siblings.push(value),
                sibling => *sibling = vec![sibling.take(), value].into(),
            },
        }
    }
}
