//! One table of the job file. The component that the table configures deserializes it into its own type.

mod document;

use std::fmt;
use std::sync::Arc;

use chunkline_core::error::{Class, Error, Result, format_name_suggestion};
use chunkline_core::item::Columns;
use chunkline_core::params::Params;
use chunkline_core::secret::{EchoMask, Secret, Secrets};
use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeValue, ValueDeserializer};

use crate::{JobFile, Template, TemplateSegment, template};
use document::{Content, Node};

/// A table of the job file, identified by its `path` from the root. All tables of a file share one syntax tree.
#[derive(Debug, Clone)]
pub struct ConfigTable {
    pub(super) file: Arc<JobFile>,
    /// The file's syntax tree, or its syntax error.
    root: Arc<Result<Node>>,
    params: Option<Arc<Params>>,
    path: Vec<PathSegment>,
    /// Set by `select_by_type`. If `true`, `parse` removes the `type` key before it deserializes the table.
    is_type_selected: bool,
}

#[derive(Debug, Clone)]
enum PathSegment {
    Key(String),
    Index(usize),
}

impl ConfigTable {
    /// Returns the root table of `file`. With `params`, each `${params.x}` in its strings is substituted.
    pub(super) fn from_file(file: &Arc<JobFile>, params: Option<&Params>) -> Self {
        let params = params.cloned().map(Arc::new);
        let root = Arc::new(Node::parse_file(file));
        Self { file: file.clone(), root, params, path: Vec::new(), is_type_selected: false }
    }

    /// Deserializes the table. `T` should deny unknown fields, and wrap in [`Spanned`] the fields that errors refer to.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        let mut value = self.get_value()?;
        if let (true, DeValue::Table(table)) = (self.is_type_selected, value.get_mut()) {
            table.remove("type");
        }
        if let Some(params) = &self.params {
            self.substitute_params(&mut value, params)?;
        }
        let span = value.span();
        T::deserialize(ValueDeserializer::from(value))
            .map_err(|error| self.file.toml_error(&error, span))
    }

    /// Returns this table without parameter substitution: each `${params.x}` is left unchanged.
    pub fn as_written(&self) -> Self {
        Self { params: None, ..self.clone() }
    }

    /// Returns the entry of `choices` that this table's `type` key names, and the table without that key.
    pub fn select_by_type<'a, T>(&self, choices: &'a [(&str, T)]) -> Result<(&'a T, Self)> {
        let name: Spanned<String> = self.child("type").parse()?;
        match choices.iter().find(|choice| choice.0 == name.get_ref()) {
            Some((_, choice)) => Ok((choice, Self { is_type_selected: true, ..self.clone() })),
            None => {
                let hint =
                    format_name_suggestion(name.get_ref(), choices.iter().map(|choice| choice.0));
                Err(self.error(&name, format!("unknown type `{name}`; {hint}")))
            }
        }
    }

    /// Returns a fatal error that quotes the line of `setting`.
    pub fn error<T>(&self, setting: &Spanned<T>, message: impl fmt::Display) -> Error {
        self.file.error(setting.span(), message)
    }

    /// Like [`Self::error`], but returns a transient `error` unchanged, because the setting did not cause it.
    pub fn attach_span_unless_transient<T>(&self, setting: &Spanned<T>, error: Error) -> Error {
        if error.class() == Class::Transient { error } else { self.error(setting, error) }
    }

    /// Like [`Self::attach_span_unless_transient`], with the span of this table.
    pub fn attach_table_span(&self, error: Error) -> Error {
        if error.class() == Class::Transient { error } else { self.table_error(error) }
    }

    /// Adds the line of `setting` to `error` and keeps its class, so that a transient error is still retried.
    pub fn attach_span<T>(&self, setting: &Spanned<T>, error: Error) -> Error {
        Error::new(error.class(), self.error(setting, error))
    }

    /// Returns a fatal error that quotes the first line of this table.
    pub fn table_error(&self, message: impl fmt::Display) -> Error {
        self.get_node()
            .map_or_else(|error| error, |node| self.file.error(node.span.clone(), message))
    }

    /// Returns the text of a `setting` that is SQL or an expression. Fails if it has a `${…}` placeholder.
    pub fn validate_sql<'a>(&self, setting: &'a Spanned<String>) -> Result<&'a str> {
        let source_text = self.file.text.get(setting.span()).unwrap_or_default();
        if ["${params.", "${secrets.", "${item."].iter().any(|prefix| source_text.contains(prefix))
        {
            return Err(self
                .error(
                    setting,
                    "placeholders are not substituted in SQL; write a parameter as :name",
                )
                .with_code("sql_placeholder_not_allowed"));
        }
        Ok(setting.get_ref())
    }

    /// Validates the job or step name in `setting`. A job's name becomes part of its queue's name.
    pub(super) fn validate_name(&self, setting: &Spanned<String>) -> Result<String> {
        let name = setting.get_ref();
        let is_allowed = |character: char| character.is_alphanumeric() || "-_.".contains(character);
        if !(1..=100).contains(&name.len()) || !name.chars().all(is_allowed) {
            let rule = "a name is 1 to 100 bytes of letters, digits, `-`, `_` and `.`";
            return Err(self.error(setting, rule).with_code("name_invalid"));
        }
        if name.starts_with('-') {
            return Err(self
                .error(setting, "a command line would parse this name as a flag; remove the `-`"));
        }
        Ok(name.clone())
    }

    pub fn has_key(&self, key: &str) -> bool {
        self.get_node().is_ok_and(|node| node.get_entry(key).is_some())
    }

    /// Fails unless every secret that this table's strings refer to is available in `secrets`.
    pub fn require_secrets(&self, secrets: &Secrets) -> Result<()> {
        let table: toml::Table = self.parse()?;
        let templates =
            table.values().filter_map(|value| Template::try_from(value.as_str()?.to_owned()).ok());
        templates
            .filter(Template::has_secret)
            .try_for_each(|template| template.render(secrets).map(drop))
    }

    /// Builds the mask for the secrets that this table names, at any depth.
    pub fn build_echo_mask(&self, secrets: &Secrets) -> Result<EchoMask> {
        let mut referenced_secrets = Vec::new();
        for segment in self.list_template_segments()? {
            if let TemplateSegment::Secret(name) = segment {
                referenced_secrets.push(secrets.get(&name)?);
            }
        }
        Ok(EchoMask::from_values(referenced_secrets.iter().map(Secret::expose)))
    }

    /// Returns the indexes in `input` of the fields that this table names as `${item.FIELD}`, at any depth.
    pub fn list_item_field_indexes(&self, input: &Columns) -> Result<Vec<usize>> {
        let find_field = |segment| match segment {
            TemplateSegment::Item(name) => input.position(&name).ok(),
            _ => None,
        };
        Ok(self.list_template_segments()?.into_iter().filter_map(find_field).collect())
    }

    fn list_template_segments(&self) -> Result<Vec<TemplateSegment>> {
        let (mut pending_values, mut segments) = (vec![self.parse::<toml::Value>()?], Vec::new());
        while let Some(value) = pending_values.pop() {
            match value {
                toml::Value::Array(values) => pending_values.extend(values),
                toml::Value::Table(table) => {
                    pending_values.extend(table.into_iter().map(|entry| entry.1))
                }
                toml::Value::String(text) => segments
                    .extend(Template::try_from(text).into_iter().flat_map(|template| template.0)),
                _ => {}
            }
        }
        Ok(segments)
    }

    pub(super) fn child(&self, key: &str) -> Self {
        self.join_segment(PathSegment::Key(key.to_owned()))
    }

    /// Returns the entries of the array `key`, or an empty list if `key` is absent.
    pub(super) fn children(&self, key: &str) -> Result<Vec<Self>> {
        let list = self.child(key);
        match self.get_node()?.get_entry(key).map(|node| &node.content) {
            None => Ok(Vec::new()),
            Some(Content::Array(values)) => Ok((0..values.len())
                .map(|index| list.join_segment(PathSegment::Index(index)))
                .collect()),
            Some(_) => Err(list.table_error(format!("`{key}` is a list; use double brackets"))),
        }
    }

    fn join_segment(&self, segment: PathSegment) -> Self {
        let mut settings = self.clone();
        settings.path.push(segment);
        settings
    }

    /// The table as it is written, with the span of each value.
    pub(super) fn get_value(&self) -> Result<Spanned<DeValue<'_>>> {
        self.get_node()?.to_value(&self.file)
    }

    fn get_node(&self) -> Result<&Node> {
        let root = self.root.as_ref().as_ref().map_err(Error::clone)?;
        self.path.iter().try_fold(root, |node, segment| match segment {
            PathSegment::Index(index) => {
                Ok(node.get_element(*index).expect("`children` gave the index"))
            }
            PathSegment::Key(key) => node.get_entry(key).ok_or_else(|| {
                self.file.error(node.span.clone(), format!("expected a table with the key `{key}`"))
            }),
        })
    }

    fn substitute_params(&self, value: &mut Spanned<DeValue<'_>>, params: &Params) -> Result<()> {
        let span = value.span();
        match value.get_mut() {
            DeValue::String(text) => {
                let substituted = template::fill_params(text, params);
                *text = substituted.map_err(|error| self.file.error(span, error))?.into();
                Ok(())
            }
            DeValue::Array(values) => {
                values.iter_mut().try_for_each(|value| self.substitute_params(value, params))
            }
            DeValue::Table(table) => {
                table.iter_mut().try_for_each(|entry| self.substitute_params(entry.1, params))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_document(text: &str) -> ConfigTable {
        ConfigTable::from_file(
            &Arc::new(JobFile { path: "job.toml".into(), text: text.into() }),
            None,
        )
    }

    #[test]
    fn parsed_values_match_the_toml_crate_for_every_syntax() {
        let text = "\u{feff}a.b = 0x1f\nc = [1_000, -1.5e3, inf, true, { d = 'x' }] # note\r\n\
                    e = 2026-12-01 07:32:00Z\nf = \"\"\"\none \\\n two\\u00e9\"\"\"\n\
                    [[g]]\n'h i' = 07:32:00\n[g.j]\nk = ''\n[[g]]\n";
        let expected: toml::Table = text.parse().unwrap();
        assert_eq!(parse_document(text).parse::<toml::Table>().unwrap(), expected);
    }

    #[test]
    fn child_tables_share_one_syntax_tree() {
        let document = parse_document("[[steps]]\nsink = { table = 'dst' }");
        let sink = document.children("steps").unwrap()[0].child("sink");
        assert!(Arc::ptr_eq(&document.root, &sink.as_written().root));
        assert!(sink.has_key("table") && !sink.has_key("key"));
    }

    #[test]
    fn an_error_names_an_invisible_character_on_its_line() {
        for (text, expected) in [
            ("a = 1\nb\u{a0}= 2", "line 2, column 2 holds U+00A0 (no-break space)"),
            ("\u{200b}a = 1", "line 1, column 1 holds U+200B (zero-width space)"),
            ("a =\u{3000}1", "line 1, column 4 holds U+3000 (ideographic space)"),
            ("a = '\u{2060}'", "line 1, column 6 holds U+2060 (invisible character)"),
            ("a = '''\nSELECT\u{a0}1'''", "line 2, column 7 holds U+00A0"),
        ] {
            let error = parse_document(text).child("a").parse::<u8>().unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
        let error = parse_document("\u{feff}a = ").parse::<toml::Table>().unwrap_err().to_string();
        assert!(!error.contains("U+"), "{error}");
    }
}
