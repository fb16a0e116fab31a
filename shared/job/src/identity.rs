//! The settings of a source and a sink that must stay the same for a whole run.
//!
//! They are read from the job file, so rewording a message never changes a stored identity.

use std::collections::BTreeMap;

use chunkline_core::error::{Error, Result};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use crate::{ChunkStep, ConfigTable};

/// Setting names and their normalized values.
pub type Identity = BTreeMap<String, String>;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChunkStepIdentity {
    pub source: Identity,
    /// The first sink. Empty if the step has none.
    pub sink: Identity,
    #[serde(default)]
    pub later_sinks: Vec<Identity>,
}

impl ChunkStepIdentity {
    pub fn iter_sinks(&self) -> impl Iterator<Item = &Identity> {
        std::iter::once(&self.sink).filter(|sink| !sink.is_empty()).chain(&self.later_sinks)
    }
}

/// The built-in sources that read a database.
const DATABASE_SOURCES: [&str; 2] = ["sql", "mongodb"];

impl ChunkStep {
    /// Returns the identity of this step. The opened source reports `key_name` and `custom_source`, and the sink
    /// reports `custom_sink`. Both `custom_` values are used only for a custom connector, whose settings the core
    /// cannot interpret.
    pub fn get_identity(
        &self,
        key_name: &str,
        custom_source: &str,
        custom_sink: &str,
    ) -> Result<ChunkStepIdentity> {
        let source: Table = self.source.parse()?;
        let mut source_identity = select_settings(&source, &["type"]);
        if self.reads_database() {
            source_identity.extend(select_settings(
                &source,
                &["url", "table", "query", "where", "collection", "filter"],
            ));
            source_identity.insert("key".to_owned(), key_name.to_owned());
            if let Some(Value::Table(incremental)) = source.get("incremental") {
                source_identity
                    .extend(select_settings(incremental, &["by", "field", "from", "to"]));
            }
        } else if !self.reads_file() {
            source_identity.insert("identity".to_owned(), custom_source.to_owned());
        }
        let mut sinks = self.sinks.iter().map(|sink| Self::get_sink_identity(sink, custom_sink));
        Ok(ChunkStepIdentity {
            source: source_identity,
            sink: sinks.next().transpose()?.unwrap_or_default(),
            later_sinks: sinks.collect::<Result<_>>()?,
        })
    }

    fn get_sink_identity(settings: &ConfigTable, custom_sink: &str) -> Result<Identity> {
        let sink: Table = settings.parse()?;
        if !settings.has_type("sql") {
            let mut sink_identity = select_settings(&sink, &["type"]);
            sink_identity.insert("identity".to_owned(), custom_sink.to_owned());
            return Ok(sink_identity);
        }

        let mut sink_identity = Identity::from([("mode".to_owned(), "insert".to_owned())]);
        sink_identity.extend(select_settings(
            &sink,
            &["table", "url", "mode", "where", "on_conflict", "delete_missing"],
        ));
        for name in ["key", "add", "min", "max"] {
            let fields = sink.get(name).map(|fields| match fields {
                Value::Array(fields) => fields.iter().map(normalize_value).collect(),
                field => vec![normalize_value(field)],
            });
            let fields =
                fields.into_iter().flatten().map(|field| field.to_lowercase()).sorted().join(",");
            sink_identity.extend((!fields.is_empty()).then(|| (name.to_owned(), fields)));
        }
        Ok(sink_identity)
    }

    /// Formats all settings of the sink in name order. This is the fallback identity of a sink that does not report
    /// one.
    pub fn describe_sink(&self) -> Result<String> {
        let Some(sink) = self.sinks.first() else { return Ok("no sink".to_owned()) };
        let sink: Table = sink.parse()?;
        let settings = sink.iter().map(|(name, value)| format!("{name} = {value}")).sorted();
        Ok(format!("the sink {{ {} }}", settings.format(", ")))
    }

    /// Returns the identity of the data that this step's incremental cursor refers to. Unlike a run's identity, it is
    /// unaffected by an edit of a query, a filter or a URL.
    pub(crate) fn get_cursor_target(&self) -> Identity {
        let source: Table = self.source.as_written().parse().unwrap_or_default();
        let mut target = select_settings(&source, &["type", "table", "collection", "api", "path"]);
        if let Some(Value::Table(incremental)) = source.get("incremental") {
            target.extend(select_settings(incremental, &["by"]));
            // `field` identifies only a version cursor: versions from different columns are not comparable, but
            // timestamps are.
            if target.get("by").is_some_and(|cursor_kind| cursor_kind == "version") {
                target.extend(select_settings(incremental, &["field"]));
            }
        }
        target
    }

    /// Returns the identity of the table whose rows this step deletes or marks. It includes `url` only if that setting
    /// contains a job parameter.
    pub fn get_consumed_table(&self) -> Identity {
        let [source, unsubstituted_source]: [Table; 2] =
            [self.source.parse(), self.source.as_written().parse()].map(Result::unwrap_or_default);
        let mut table = select_settings(&source, &["type", "table", "collection", "url"]);
        if source.get("url") == unsubstituted_source.get("url") {
            table.remove("url");
        }
        table
    }

    /// Returns a fatal error that quotes the first sink or, if the step has none, the source.
    pub fn create_sink_error(&self, message: impl std::fmt::Display) -> Error {
        self.sinks.first().unwrap_or(&self.source).table_error(message)
    }

    /// Whether the source has an `incremental` setting. For a custom source, that must be a table with `by`.
    pub fn is_incremental(&self) -> bool {
        self.source.has_key("incremental")
            && (self.reads_database() || self.source.child("incremental").has_key("by"))
    }

    fn reads_database(&self) -> bool {
        DATABASE_SOURCES.iter().any(|type_name| self.source.has_type(type_name))
    }

    fn reads_file(&self) -> bool {
        self.source.has_type("file")
    }
}

impl ConfigTable {
    pub fn has_type(&self, type_name: &str) -> bool {
        self.child("type").parse::<String>().is_ok_and(|name| name == type_name)
    }
}

fn select_settings(table: &Table, names: &[&str]) -> Identity {
    let select_setting =
        |name: &&str| Some(((*name).to_owned(), normalize_value(table.get(*name)?)));
    names.iter().filter_map(select_setting).collect()
}

/// Collapses whitespace, so that reformatting a query does not change its identity.
fn normalize_value(value: &Value) -> String {
    match value {
        Value::String(text) => text.split_whitespace().join(" "),
        value => value.to_string(),
    }
}
