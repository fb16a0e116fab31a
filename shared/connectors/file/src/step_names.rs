//! The field names that the rest of a step uses. They confirm a header that the file alone leaves ambiguous.

use std::collections::HashSet;
use std::sync::LazyLock;

use chunkline_core::error::{Class, Result};
use chunkline_database::{Access, Database, TableName};
use chunkline_job::{ChunkStep, ConfigTable, Template, TemplateSegment};
use regex::Regex;
use serde::Deserialize;
use toml::{Table, Value};

use crate::record::{Record, normalize_name};

/// Captures a field name in an expression as the group `name` or `quoted`. The other alternatives consume literals,
/// parameters, types, functions and keywords, so that they are not captured.
static EXPRESSION_TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?xi)
        (?:\w+\s*)?'[^']*' | :+\s*\w+ | \bas\s+\w+ | \bextract\s*\(\s*\w+ | \w+\s*\(
        | \b(?:and|or|not|is|null|true|false|unknown|case|when|then|else|end|in|between|i?like|distinct|from|for|at\s+time)\b
        | "(?<quoted>[^"]+)" | (?<name>\w+)"#;
    Regex::new(pattern).expect("valid")
});

/// The sink's settings that list fields.
const SINK_FIELD_SETTINGS: [&str; 7] =
    ["fields", "key", "newer", "keep_existing", "add", "min", "max"];

/// The processors' settings whose keys are new fields.
const OUTPUT_SETTINGS: [&str; 5] = ["set", "take", "sum", "min", "max"];

#[derive(Deserialize)]
struct SinkSettings {
    table: TableName,
}

/// Normalized names. A field that a processor creates is in neither set, because it is not from the file.
#[derive(Default)]
pub(crate) struct StepNames {
    /// The fields that a processor or a setting of the sink reads.
    references: HashSet<String>,
    /// Empty if the sink's table does not exist.
    sink_columns: HashSet<String>,
}

impl StepNames {
    /// Collects the names that `step` uses. Invalid settings are ignored here, since the processor or sink that parses
    /// them reports the error.
    pub async fn collect(step: &ChunkStep, database: &Database) -> Result<Self> {
        let (mut references, mut outputs) = (HashSet::new(), HashSet::new());
        for processor in &step.processors {
            let settings: Table = processor.parse().unwrap_or_default();
            let inputs = list_inputs(&settings).into_iter().map(|name| normalize_name(&name));
            references.extend(inputs.filter(|name| !outputs.contains(name)));
            outputs.extend(
                OUTPUT_SETTINGS
                    .iter()
                    .flat_map(|key| list_keys(&settings, key))
                    .map(normalize_name),
            );
        }
        let mut sink_columns = HashSet::new();
        for settings in &step.sinks {
            let sink: Table = settings.parse().unwrap_or_default();
            // With a table of `fields`, the other settings name columns, which need not be fields.
            let has_renamed_fields = sink.get("fields").is_some_and(Value::is_table);
            let inputs = match has_renamed_fields {
                true => list_strings(&sink, &["fields"]),
                false => [list_strings(&sink, &SINK_FIELD_SETTINGS), list_keys(&sink, "columns")]
                    .concat(),
            };
            references.extend(
                inputs.into_iter().map(normalize_name).filter(|name| !outputs.contains(name)),
            );
            outputs.extend(list_keys(&sink, "returning").into_iter().map(normalize_name));
            match fetch_sink_columns(settings, database).await {
                Err(error) if error.class() == Class::Transient => return Err(error),
                columns => sink_columns.extend(&columns.unwrap_or_default() - &outputs),
            }
        }
        Ok(Self { references, sink_columns })
    }

    /// Whether `record` contains a name in `references`, or two names in `sink_columns` (one, if it has only one name).
    pub fn confirms_header(&self, record: &Record) -> bool {
        let names: HashSet<_> =
            record.fields().map(normalize_name).filter(|name| !name.is_empty()).collect();
        !names.is_disjoint(&self.references)
            || names.intersection(&self.sink_columns).count() >= names.len().clamp(1, 2)
    }
}

async fn fetch_sink_columns(sink: &ConfigTable, database: &Database) -> Result<HashSet<String>> {
    let SinkSettings { table } = sink.parse()?;
    let table = database.acquire_connection(Access::Read).await?.describe_table(&table).await?;
    Ok(table
        .iter()
        .flat_map(|table| &table.columns)
        .map(|table_column| normalize_name(&table_column.column.name))
        .collect())
}

/// Returns the fields that a processor with these `settings` reads.
fn list_inputs(settings: &Table) -> Vec<String> {
    let (expression_keys, field_keys): (&[&str], &[&str]) =
        match settings.get("type").and_then(Value::as_str) {
            Some("map") => (&["set"], &["drop"]),
            Some("filter") => (&["keep"], &[]),
            Some("validate") => (&["rules"], &[]),
            Some("lookup") => (&[], &["on"]),
            Some("aggregate") => (&[], &["group_by", "sum", "min", "max"]),
            _ => (&[], &[]),
        };
    let mut inputs: Vec<_> =
        list_strings(settings, field_keys).into_iter().map(str::to_owned).collect();
    for expression in list_strings(settings, expression_keys) {
        let tokens = EXPRESSION_TOKEN.captures_iter(expression);
        let names = tokens.filter_map(|token| token.name("name").or(token.name("quoted")));
        inputs.extend(names.map(|name| name.as_str().to_owned()));
    }
    let texts = settings.values().flat_map(flatten_strings);
    for template in texts.filter_map(|text| Template::try_from(text.to_owned()).ok()) {
        inputs.extend(template.0.into_iter().filter_map(|segment| match segment {
            TemplateSegment::Item(name) => Some(name),
            _ => None,
        }));
    }
    inputs
}

fn list_keys<'a>(settings: &'a Table, key: &str) -> Vec<&'a str> {
    let table = settings.get(key).and_then(Value::as_table);
    table.into_iter().flat_map(Table::keys).map(String::as_str).collect()
}

fn list_strings<'a>(settings: &'a Table, keys: &[&str]) -> Vec<&'a str> {
    keys.iter().filter_map(|key| settings.get(*key)).flat_map(flatten_strings).collect()
}

fn flatten_strings(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => vec![text],
        Value::Array(values) => values.iter().flat_map(flatten_strings).collect(),
        Value::Table(table) => table.values().flat_map(flatten_strings).collect(),
        _ => Vec::new(),
    }
}
