//! Evaluates paths of names and indexes directly on JSON text, which is several times as fast as building a tree.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::fmt;
use std::sync::LazyLock;

use itertools::Itertools;
use regex::Regex;
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::json::{Node, Path};

static SEGMENT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"^(?:\.(\w+)|\['([^'\\]*)'\]|\["([^"\\]*)"\]|\[(-?\d+)\])"#).expect("valid")
});

/// A JSONPath of names and indexes, which may end with `[*]`.
#[derive(Clone)]
pub struct SimplePath {
    segments: Vec<Segment>,
    has_wildcard: bool,
}

#[derive(Clone)]
enum Segment {
    Name(String),
    Index(isize),
}

impl SimplePath {
    pub fn parse(text: &str) -> Option<Self> {
        let (mut rest, mut segments) = (text.strip_prefix('$')?, Vec::new());
        while let Some(captures) = SEGMENT.captures(rest) {
            let (segment_text, [name_or_index]) = captures.extract();
            segments.push(match captures.get(4) {
                Some(_) => Segment::Index(name_or_index.parse().ok()?),
                None => Segment::Name(name_or_index.to_owned()),
            });
            rest = &rest[segment_text.len()..];
        }
        matches!(rest, "" | "[*]").then(|| Self { segments, has_wildcard: !rest.is_empty() })
    }
}

/// A valid JSON value, stored as text. Its children are parsed lazily.
pub struct RawNode<'a> {
    pub text: &'a str,
    /// The (name, value) pairs of an object or array. For array elements, the name is empty.
    children: OnceCell<Children<'a>>,
}

type Children<'a> = Vec<(Cow<'a, str>, RawNode<'a>)>;

impl<'a> RawNode<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text: text.trim_ascii(), children: OnceCell::new() }
    }

    /// Returns JSON text: the single match if `path` is singular, and an array of all matches otherwise. Returns `None`
    /// if `path` does not exist.
    pub fn select_json(&self, path: &Path) -> Option<Cow<'a, str>> {
        if let Some(SimplePath { segments, has_wildcard: false }) = &path.simple_form {
            return self.resolve_path(segments).ok().map(|node| node.text.into());
        }
        let mut matches = self.select_in_tree(path)?;
        match path.is_singular() {
            true => matches.pop().map(Cow::Owned),
            false => Some(format!("[{}]", matches.join(",")).into()),
        }
    }

    /// Returns the records at `path`. If a simple `path` does not exist, returns an empty list when its deepest
    /// existing ancestor is null or empty, and `None` otherwise. For other paths, see [`Node::select`].
    pub fn select_records(&self, path: &Path) -> Option<Vec<String>> {
        let Some(SimplePath { segments, has_wildcard }) = &path.simple_form else {
            return self.select_in_tree(path);
        };
        match self.resolve_path(segments) {
            Ok(node) => Some(node.list_records(*has_wildcard)),
            Err(ancestor) => ancestor.is_blank().then(Vec::new),
        }
    }

    /// Returns the elements of an array, or no records for a blank value. If `expands_map` is set, returns the values
    /// of an object whose values are all objects. Any other value is returned as a single record, because APIs that
    /// convert XML to JSON omit the array around a single element.
    pub fn list_records(&self, expands_map: bool) -> Vec<String> {
        let is_map = || {
            expands_map
                && self.is_object()
                && self.children().iter().all(|(_, child)| child.is_object())
        };
        match self.is_blank() || self.text.starts_with('[') || is_map() {
            true => self.children().iter().map(|(_, child)| child.text.to_owned()).collect(),
            false => vec![self.text.to_owned()],
        }
    }

    /// Returns the members of this object and of the objects inside it, down to `depth` levels.
    pub fn list_members(&self, depth: usize) -> Vec<(&str, &Self)> {
        let members = self.children().iter().filter(|_| depth > 0 && self.is_object());
        let with_descendants = members.flat_map(|(name, child)| {
            let descendants =
                if child.is_object() { child.list_members(depth - 1) } else { Vec::new() };
            [(&**name, child)].into_iter().chain(descendants)
        });
        with_descendants.collect_vec()
    }

    /// Whether this is null, or an empty string, array or object.
    pub fn is_blank(&self) -> bool {
        matches!(self.text, "null" | "\"\"")
            || (self.text.starts_with(['[', '{']) && self.children().is_empty())
    }

    fn is_object(&self) -> bool {
        self.text.starts_with('{')
    }

    fn select_in_tree(&self, path: &Path) -> Option<Vec<String>> {
        let tree = serde_json::from_str(self.text).ok()?;
        let root = Node::new(&tree, self.text);
        Some(root.select(path)?.iter().map(|node| node.text.to_owned()).collect())
    }

    /// Returns `Ok` with the node at `segments`, or `Err` with its deepest existing ancestor.
    fn resolve_path(&self, segments: &[Segment]) -> Result<&Self, &Self> {
        segments.iter().try_fold(self, |node, segment| node.get_child(segment).ok_or(node))
    }

    fn get_child(&self, segment: &Segment) -> Option<&Self> {
        let children = self.children();
        let child = match (segment, self.is_object()) {
            (Segment::Name(name), true) => children.iter().rfind(|(other, _)| other == name),
            (Segment::Index(index @ 0..), false) => children.get(*index as usize),
            (Segment::Index(index), false) => {
                children.get(children.len().checked_add_signed(*index)?)
            }
            _ => None,
        };
        child.map(|(_, child)| child)
    }

    fn children(&self) -> &Children<'a> {
        self.children.get_or_init(|| {
            let mut deserializer = serde_json::Deserializer::from_str(self.text);
            deserializer.deserialize_any(ChildrenVisitor).unwrap_or_default()
        })
    }
}

struct ChildrenVisitor;

/// An object key. It is borrowed from the input unless it contains an escape sequence.
#[derive(Deserialize)]
struct MemberName<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Visitor<'a> for ChildrenVisitor {
    type Value = Children<'a>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object or an array")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let mut children = Vec::with_capacity(16);
        while let Some((MemberName(name), value)) = members.next_entry::<_, &RawValue>()? {
            children.push((name, RawNode::new(value.get())));
        }
        Ok(children)
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut elements: A) -> Result<Self::Value, A::Error> {
        let mut children = Vec::new();
        while let Some(value) = elements.next_element::<&RawValue>()? {
            children.push((Cow::Borrowed(""), RawNode::new(value.get())));
        }
        Ok(children)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_path(text: &str) -> Path {
        Path::try_from(text.to_owned()).unwrap()
    }

    #[test]
    fn simple_path_results_match_the_jsonpath_library() {
        let root =
            RawNode::new(r#" {"a": {"b c": [1.50, {"d": null}]}, "\u00e9": 2, "x": 1, "x": 3} "#);
        let paths =
            "$|$.a|$.a['b c'][0]|$.a[\"b c\"][-1].d|$.a['b c'][-3]|$.a[0]|$.é|$.x|$.x.y|$.z";
        for path in paths.split('|').map(parse_path) {
            assert!(path.simple_form.is_some(), "{path}");
            let expected = root.select_in_tree(&path).and_then(|mut matches| matches.pop());
            assert_eq!(root.select_json(&path).map(String::from), expected, "{path}");
        }
    }

    #[test]
    fn records_are_selected_from_any_form_of_a_list() {
        for (json, expected) in [
            (r#"{"items": {"item": [{"n":1}, {"n":2}]}}"#, Some(r#"{"n":1} {"n":2}"#)),
            (r#"{"items": {"item": {"n":1}}}"#, Some(r#"{"n":1}"#)),
            (r#"{"items": {"item": {"a": {"n":1}, "b": {"n":2}}}}"#, Some(r#"{"n":1} {"n":2}"#)),
            (r#"{"items": {"item": null}}"#, Some("")),
            (r#"{"items": ""}"#, Some("")),
            (r#"{"items": {"itme": []}}"#, None),
        ] {
            let records = RawNode::new(json).select_records(&parse_path("$.items.item[*]"));
            assert_eq!(records.map(|records| records.join(" ")).as_deref(), expected, "{json}");
        }
    }
}
