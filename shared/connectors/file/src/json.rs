//! Parses JSON Lines into records, with a column for each key in the file.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use chunkline_core::error::Result;
use chunkline_core::item::Type;
use foldhash::{HashMap, HashMapExt, HashSet};
use itertools::Itertools;
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::header::{FileDialect, Header};
use crate::input::Input;
use crate::lines::LineReader;
use crate::options::Options;
use crate::record::{
    FieldKind, MAX_FIELDS, MAX_RECORD_BYTES, Record, RecordReader, format_field_count_error,
    format_record_size_error, is_blank, normalize_name, normalize_whitespace,
};

const FORMAT_HINT: &str = "write one whole object on each line";

/// Maps each key, exactly as written, to its column index.
pub(crate) struct KeyIndex {
    column_indexes: HashMap<String, usize>,
    column_count: usize,
}

impl KeyIndex {
    /// Builds the key index and the header. Reads the whole file, since a key may first appear on its last line.
    pub fn scan_file(input: &Input, options: &Options) -> Result<(Arc<Self>, Header)> {
        let (mut lines, mut line) = (LineReader::new(input)?, String::new());
        let (mut inference, mut first_error) = (SchemaInference::default(), None);
        while read_next_line(&mut lines, &mut line)? {
            match Object::parse(&line) {
                Ok(object) => inference.add_object(&object, lines.line_count),
                Err(error) => {
                    first_error
                        .get_or_insert_with(|| input.create_line_error(lines.line_count, error));
                }
            }
            // Reject a JSON array or an indented document at its start, because a later line may parse as a record.
            let starts_document = || matches!(line.trim().as_bytes(), [b'[', ..] | b"{");
            if inference.variants.is_empty() && starts_document() {
                return Err(input.create_line_error(
                    lines.line_count,
                    format!("this is not JSON Lines; {FORMAT_HINT}"),
                ));
            }
            if inference.variants.len() > MAX_FIELDS {
                return Err(input.create_line_error(lines.line_count, format_field_count_error()));
            }
        }
        let (indexes, mut names, kinds) = inference.into_columns();
        if names.is_empty() {
            first_error.map_or(Ok(()), Err)?;
            // A file without records is treated as having every expected column.
            names = options
                .list_expected_headers()
                .into_iter()
                .map(normalize_whitespace)
                .unique()
                .collect();
        }
        let keys = Arc::new(Self { column_indexes: indexes, column_count: names.len() });
        Ok((
            keys,
            Header {
                line: 0,
                names,
                column_types: kinds,
                file_dialect: FileDialect::default(),
                sample: Vec::new(),
            },
        ))
    }

    fn parse_record(&self, record: &mut Record, line: &str) -> Result<(), String> {
        let mut values = vec![None; self.column_count];
        for (key, value) in Object::parse(line)?.0 {
            let index = self
                .column_indexes
                .get(&*key.0)
                .ok_or("the line changed after the file was scanned")?;
            if values[*index].replace(value.get()).is_some() {
                return Err(format!("the key `{}` occurs twice; remove one", key.0));
            }
        }
        for json in values.into_iter().map(|json| json.unwrap_or("null")) {
            match json.as_bytes()[0] {
                b'n' => record.push("", FieldKind::Bare),
                b'-' | b'0'..=b'9' => record.push(json, FieldKind::Number),
                b'"' if !json.contains('\\') => {
                    record.push(&json[1..json.len() - 1], FieldKind::String)
                }
                b'"' => match serde_json::from_str(json) {
                    Ok(Text(text)) => record.push(&text, FieldKind::String),
                    Err(_) => {
                        record.push("the string has half of a surrogate pair", FieldKind::Error)
                    }
                },
                _ => record.push(json, FieldKind::Bare),
            }
        }
        Ok(())
    }
}

pub(crate) struct JsonLinesReader {
    lines: LineReader,
    line: String,
    keys: Arc<KeyIndex>,
}

impl JsonLinesReader {
    pub fn new(input: &Input, keys: Arc<KeyIndex>) -> Result<Self> {
        Ok(Self { lines: LineReader::new(input)?, line: String::new(), keys })
    }
}

impl RecordReader for JsonLinesReader {
    fn read_record(&mut self, record: &mut Record) -> Result<bool> {
        if !read_next_line(&mut self.lines, &mut self.line)? {
            return Ok(false);
        }
        record.reset(self.lines.line_count);
        record.error = self.keys.parse_record(record, &self.line).err();
        Ok(true)
    }
}

/// Replaces `line` with the next one that is not blank. Returns false at the end of the file.
fn read_next_line(lines: &mut LineReader, line: &mut String) -> Result<bool> {
    loop {
        line.clear();
        if !lines.append_line(line, MAX_RECORD_BYTES)? {
            return Ok(false);
        }
        if line.len() > MAX_RECORD_BYTES {
            return Err(lines.input.create_line_error(
                lines.line_count,
                format!("{}; {FORMAT_HINT}", format_record_size_error()),
            ));
        }
        if !is_blank(line) {
            return Ok(true);
        }
    }
}

/// Infers columns from the keys of a file and the types of their values.
#[derive(Default)]
struct SchemaInference {
    variant_indexes: HashMap<String, usize>,
    /// In order of first appearance.
    variants: Vec<KeyVariant>,
    /// Maps each normalized name to its index. Keys that differ only in case or whitespace have the same name.
    name_indexes: HashMap<String, usize>,
    /// For each name, the line on which it last occurred and the index of that variant.
    last_seen: Vec<(i64, usize)>,
    /// The names that have two variants on one line. Each of their variants is a separate column.
    conflicting_name_indexes: HashSet<usize>,
}

/// One exact spelling of a key. For example, `id` and `ID` are two variants of the same normalized name.
struct KeyVariant {
    key: String,
    name_index: usize,
    kind: Type,
}

impl SchemaInference {
    fn add_object(&mut self, object: &Object, line: i64) {
        for (Text(key), value) in &object.0 {
            let index =
                self.variant_indexes.get(&**key).copied().unwrap_or_else(|| self.add_key(key));
            let variant = &mut self.variants[index];
            variant.kind = find_common_type(variant.kind, infer_type(value.get()));
            let previous_occurrence =
                std::mem::replace(&mut self.last_seen[variant.name_index], (line, index));
            if previous_occurrence.0 == line && previous_occurrence.1 != index {
                self.conflicting_name_indexes.insert(variant.name_index);
            }
        }
    }

    fn add_key(&mut self, key: &str) -> usize {
        let name_index =
            *self.name_indexes.entry(normalize_name(key)).or_insert(self.last_seen.len());
        self.last_seen.resize(self.name_indexes.len(), (0, 0));
        self.variant_indexes.insert(key.to_owned(), self.variants.len());
        self.variants.push(KeyVariant { key: key.to_owned(), name_index, kind: Type::Any });
        self.variants.len() - 1
    }

    /// Returns the column index of each key variant, and the columns' names and types.
    fn into_columns(self) -> (HashMap<String, usize>, Vec<String>, Vec<Type>) {
        let (mut indexes, mut names, mut kinds) = (HashMap::new(), Vec::new(), Vec::new());
        let mut shared_columns = HashMap::new();
        for KeyVariant { key, name_index, kind } in self.variants {
            let index = match self.conflicting_name_indexes.contains(&name_index) {
                true => names.len(),
                false => *shared_columns.entry(name_index).or_insert(names.len()),
            };
            if index == names.len() {
                names.push(normalize_whitespace(&key));
                kinds.push(kind);
            }
            kinds[index] = find_common_type(kinds[index], kind);
            indexes.insert(key, index);
        }
        let default_to_text = |kind| if kind == Type::Any { Type::Text } else { kind };
        (indexes, names, kinds.into_iter().map(default_to_text).collect())
    }
}

fn infer_type(json: &str) -> Type {
    match json.as_bytes()[0] {
        b'n' => Type::Any,
        b't' | b'f' => Type::Bool,
        b'"' => Type::Text,
        b'[' | b'{' => Type::Json,
        _ if json.parse::<i64>().is_ok() => Type::Integer,
        _ => Type::Decimal,
    }
}

/// Returns the narrowest type that can represent the values of both `left` and `right`.
fn find_common_type(left: Type, right: Type) -> Type {
    match (left, right) {
        _ if left == right => left,
        (Type::Any, kind) | (kind, Type::Any) => kind,
        (Type::Json, _) | (_, Type::Json) => Type::Json,
        (Type::Integer | Type::Decimal, Type::Integer | Type::Decimal) => Type::Decimal,
        _ => Type::Text,
    }
}

/// An object's members in order, including duplicate keys, with unparsed values.
struct Object<'a>(Vec<(Text<'a>, &'a RawValue)>);

/// A string that is copied only if it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Object<'a> {
    fn parse(line: &'a str) -> Result<Self, String> {
        let mut parser = serde_json::Deserializer::from_str(line);
        let object = parser.deserialize_map(Self(Vec::with_capacity(16)));
        object.and_then(|object| parser.end().map(|()| object)).map_err(|error| {
            if error.is_data() {
                return format!("the line is not a JSON object; {FORMAT_HINT}");
            }
            let cause = error.to_string().replace(" at line 1 column ", " at byte ");
            format!("the line is not valid JSON ({cause}); {FORMAT_HINT}")
        })
    }
}

impl<'a> Visitor<'a> for Object<'a> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut members: M) -> Result<Self, M::Error> {
        while let Some(member) = members.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}
