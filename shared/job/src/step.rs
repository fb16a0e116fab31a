//! A step is either a chunk step (a source, processors and sinks) or a task (SQL or an export).

use std::fmt;

use bigdecimal::{BigDecimal, ToPrimitive};
use chunkline_core::error::Result;
use chunkline_core::item::{Type, Value};
use chunkline_database::TableName;
use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

use crate::forms::Scalar;
use crate::{ConfigTable, Count, Spanned, Template};

#[derive(Debug, Clone)]
pub struct Step {
    pub name: String,
    pub action: Action,
}

#[derive(Debug, Clone)]
pub enum Action {
    ChunkStep(ChunkStep),
    /// Statements that commit together with the step's completion.
    Sql(Spanned<String>),
    Export(ExportSettings, ConfigTable),
}

/// The rows of a table or a query, to a file.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExportSettings {
    /// A table or view: `name` or `schema.name`. Give this or `query`.
    pub table: Option<Spanned<TableName>>,
    /// One SELECT, with `:name` parameters.
    pub query: Option<Spanned<String>>,
    /// The file, relative to the job file. Its extension chooses the format.
    pub path: Spanned<Template>,
}

/// The table that lists a step's failed items.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RejectSettings {
    /// `name` or `schema.name`, in the database of an `sql` sink, or else the ledger's. A missing table is created.
    pub table: Spanned<TableName>,
}

/// A step that reads items from a source, applies processors to them and writes the results to sinks.
#[derive(Debug, Clone)]
pub struct ChunkStep {
    pub chunk_size: Option<Count>,
    pub skip_limit: SkipLimit,
    pub source: ConfigTable,
    pub processors: Vec<ConfigTable>,
    /// In the order in which they are written. Empty if the step runs only for the effects of its processors.
    pub sinks: Vec<ConfigTable>,
    pub rejects: Option<RejectSettings>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("oneOf" = [{ "required": ["source"] }, { "required": ["sql"] }, { "required": ["export"] }]))]
pub(crate) struct RawStep {
    /// Letters, digits, `-`, `_` and `.`.
    name: Spanned<String>,
    /// The maximum number of items in a chunk. The default depends on the step.
    #[serde(default, deserialize_with = "parse_chunk_size")]
    #[schemars(with = "Option<Count>")]
    chunk_size: Option<Count>,
    /// How many items may fail before the run does: a count, or a percentage such as "1%". The default is 0.
    skip_limit: Option<SkipLimit>,
    /// Where the items come from.
    #[schemars(default, schema_with = "crate::schema::build_source_schema")]
    source: Option<IgnoredAny>,
    /// What is done to each item, in order.
    #[schemars(default, schema_with = "crate::schema::build_processors_schema")]
    processors: Option<IgnoredAny>,
    /// Where the rows are written.
    #[schemars(default, schema_with = "crate::schema::build_sink_schema")]
    sink: Option<IgnoredAny>,
    /// In place of `sink`: several `sql` sinks, which are written in this order, in one transaction.
    #[schemars(default, schema_with = "crate::schema::build_sinks_schema")]
    sinks: Option<IgnoredAny>,
    /// Where failed items are written with their cause.
    rejects: Option<RejectSettings>,
    /// A task: statements with `:name` parameters, which commit together with the step's completion.
    sql: Option<Spanned<String>>,
    /// A task: writes the rows of a table or a query to a file.
    export: Option<ExportSettings>,
}

/// Only aggregate pushdown reaches this limit; any other chunk reaches its byte limit first.
const MAX_ITEMS_PER_CHUNK: u32 = 10_000_000;

fn parse_chunk_size<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Count>, D::Error> {
    Count::up_to::<MAX_ITEMS_PER_CHUNK, _>(input).map(Some)
}

impl Step {
    pub(crate) fn new(settings: &ConfigTable, earlier_steps: &[Self]) -> Result<Self> {
        let raw_step: RawStep = settings.parse()?;
        let name = settings.validate_name(&raw_step.name)?;
        if earlier_steps.iter().any(|step| step.name == name) {
            return Err(settings
                .error(&raw_step.name, format!("duplicate step name `{name}`"))
                .with_code("step_name_duplicate"));
        }
        let RawStep {
            chunk_size,
            skip_limit,
            source,
            processors,
            sink,
            sinks,
            rejects,
            sql,
            export,
            ..
        } = raw_step;
        let is_chunk_step = source.is_some() && sink.and(sinks).is_none();
        let is_task = source.or(processors).or(sink).or(sinks).is_none()
            && chunk_size.is_none()
            && skip_limit.is_none()
            && rejects.is_none();
        let action = match (sql, export) {
            (None, None) if is_chunk_step => Action::ChunkStep(ChunkStep {
                chunk_size,
                skip_limit: skip_limit.unwrap_or_default(),
                source: settings.child("source"),
                processors: settings.children("processors")?,
                sinks: match sink {
                    Some(_) => vec![settings.child("sink")],
                    None => list_sinks(settings)?,
                },
                rejects,
            }),
            (Some(sql), None) if is_task => {
                settings.validate_sql(&sql)?;
                Action::Sql(sql)
            }
            (None, Some(export)) if is_task => Action::Export(export, settings.child("export")),
            _ => {
                return Err(settings.error(
                    &raw_step.name,
                    "a step has either a `source` and at most one of `sink` and `sinks`, or only `sql`, or only `export`",
                ).with_code("step_definition_invalid"));
            }
        };
        Ok(Self { name, action })
    }

    pub fn as_chunk_step(&self) -> Option<&ChunkStep> {
        match &self.action {
            Action::ChunkStep(chunk_step) => Some(chunk_step),
            Action::Sql(_) | Action::Export(..) => None,
        }
    }
}

/// Returns the entries of the `sinks` of `step`.
fn list_sinks(step: &ConfigTable) -> Result<Vec<ConfigTable>> {
    let sinks = step.children("sinks")?;
    match sinks.iter().find(|sink| sinks.len() > 1 && !sink.has_type("sql")) {
        None => Ok(sinks),
        Some(sink) => Err(sink
            .table_error(
                "each of several sinks needs type = \"sql\", because only a shared transaction can commit or fail all \
                 rows of an item together; write to this sink in a step of its own",
            )
            .with_code("sinks_not_atomic")),
    }
}

/// How many of a step's items may fail before its run does.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "Scalar")]
#[schemars(with = "Scalar", extend("type" = ["integer", "string"], "minimum" = 0, "pattern" = r"^\d+$|%$|\$\{params\."))]
pub enum SkipLimit {
    Items(u64),
    Percent(BigDecimal),
}

impl Default for SkipLimit {
    fn default() -> Self {
        Self::Items(0)
    }
}

impl SkipLimit {
    /// Returns the maximum number of failed items out of `item_count`.
    pub fn get_max_failures(&self, item_count: u64) -> u64 {
        match self {
            Self::Items(limit) => *limit,
            Self::Percent(percent) => (percent * BigDecimal::from(item_count))
                .to_u64()
                .map_or(item_count, |percentage| percentage / 100),
        }
    }
}

impl TryFrom<Scalar> for SkipLimit {
    type Error = &'static str;

    fn try_from(Scalar(text): Scalar) -> Result<Self, Self::Error> {
        let limit = match text
            .strip_suffix('%')
            .map(|percentage| Value::parse(percentage, Type::Decimal))
        {
            None => text.parse().ok().map(Self::Items),
            Some(Ok(Value::Decimal(percentage)))
                if (BigDecimal::from(0)..=100.into()).contains(&percentage) =>
            {
                Some(Self::Percent(percentage))
            }
            Some(_) => None,
        };
        limit.ok_or("expected a number of items, or a percentage such as \"1%\"")
    }
}

impl fmt::Display for SkipLimit {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Items(limit) => write!(out, "{limit}"),
            Self::Percent(percent) => write!(out, "{percent}%"),
        }
    }
}
