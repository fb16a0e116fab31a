//! JSONPath queries that return the response's original text, so that numbers keep their full precision.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::fmt;
use std::sync::LazyLock;

use regex::Regex;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value as Tree;
use serde_json::value::RawValue;
use serde_json_path::{JsonPath, PathElement};

use crate::raw_json::SimplePath;

/// Matches a member name that is followed by an index, a slice, a wildcard or a filter.
static INDEXED_NAME: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"(?:\.(\w+)|['"]([^'"]+)['"]\])\[\s*[-\d:*?]"#).expect("valid"));

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct Path {
    source_text: String,
    full_path: JsonPath,
    /// The longest prefix that is a singular path: `$.items` for `$.items[*].id`. It distinguishes an empty list from a
    /// missing one.
    singular_prefix: JsonPath,
    /// `Some` if the path can be evaluated directly on JSON text, without parsing it into a tree.
    pub simple_form: Option<SimplePath>,
}

impl TryFrom<String> for Path {
    type Error = String;

    fn try_from(source_text: String) -> Result<Self, String> {
        let full_path = JsonPath::parse(&source_text).map_err(|error| {
            format!("`{source_text}` is not a JSONPath such as \"$.data[0].name\": {error}")
        })?;
        let ends = source_text.rmatch_indices(['.', '[']).map(|(end, _)| end);
        let prefixes = [source_text.len()].into_iter().chain(ends).map(|end| &source_text[..end]);
        // The grammar allows only singular paths in comparisons, and the library has no other test for them.
        let mut singular_prefixes =
            prefixes.filter(|prefix| JsonPath::parse(&format!("$[?{prefix}==0]")).is_ok());
        let singular_prefix =
            singular_prefixes.find_map(|prefix| JsonPath::parse(prefix).ok()).unwrap_or_default();
        Ok(Self {
            simple_form: SimplePath::parse(&source_text),
            source_text,
            full_path,
            singular_prefix,
        })
    }
}

impl Path {
    /// Whether the path consists only of names and indexes, and so has at most one match.
    pub fn is_singular(&self) -> bool {
        self.full_path == self.singular_prefix
    }

    /// Returns the member names that the path treats as arrays. XML does not distinguish a one-element array from a
    /// single value.
    pub fn list_array_names(&self) -> impl Iterator<Item = String> {
        INDEXED_NAME
            .captures_iter(&self.source_text)
            .map(|captures| captures.extract::<1>().1[0].to_owned())
    }
}

impl fmt::Display for Path {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.source_text)
    }
}

/// A value in a response, both parsed and as original text. The text is split into children lazily, when a match is
/// inside it.
pub struct Node<'a> {
    pub tree: &'a Tree,
    pub text: &'a str,
    elements: OnceCell<Vec<Node<'a>>>,
    members: OnceCell<HashMap<String, Node<'a>>>,
}

impl<'a> Node<'a> {
    /// `tree` must be the result of parsing `text`.
    pub fn new(tree: &'a Tree, text: &'a str) -> Self {
        Self { tree, text, elements: OnceCell::new(), members: OnceCell::new() }
    }

    /// Returns the matches of `path`, or `None` if its singular prefix does not exist.
    pub fn select(&self, path: &Path) -> Option<Vec<&Self>> {
        path.singular_prefix.query(self.tree).first()?;
        let matches = path.full_path.query_located(self.tree);
        matches
            .locations()
            .map(|location| location.iter().try_fold(self, Self::get_child))
            .collect()
    }

    /// Returns the array's elements, or an empty slice if this is not an array.
    pub fn elements(&self) -> &[Self] {
        self.elements.get_or_init(|| {
            let texts: Vec<&RawValue> = serde_json::from_str(self.text).unwrap_or_default();
            texts
                .into_iter()
                .enumerate()
                .map(|(index, text)| Self::new(&self.tree[index], text.get()))
                .collect()
        })
    }

    fn members(&self) -> &HashMap<String, Self> {
        self.members.get_or_init(|| {
            let texts: HashMap<String, &RawValue> =
                serde_json::from_str(self.text).unwrap_or_default();
            let build_member = |(name, text): (String, &'a RawValue)| {
                let node = Self::new(&self.tree[&name], text.get());
                (name, node)
            };
            texts.into_iter().map(build_member).collect()
        })
    }

    fn get_child(&self, element: &PathElement<'_>) -> Option<&Self> {
        match element {
            PathElement::Name(name) => self.members().get(*name),
            PathElement::Index(index) => self.elements().get(*index),
        }
    }
}
