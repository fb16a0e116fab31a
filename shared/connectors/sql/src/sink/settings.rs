//! The settings of the `sql` sink, and the rules for combining them.

use std::collections::BTreeMap;

use chunkline_core::error::Result;
use chunkline_core::item::Type;
use chunkline_database::{ConflictPolicy, TableName, WriteMode};
use chunkline_job::{ConfigTable, OneOrMany, Ordered, Spanned, Template};
use itertools::Itertools;
use schemars::JsonSchema;
use serde::Deserialize;

/// A SQL table. A missing one is created.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SinkSettings {
    /// `name` or `schema.name`.
    pub(super) table: Spanned<TableName>,
    /// A database other than the ledger's. A password comes from `${secrets.NAME}`.
    pub(super) url: Option<Template>,
    /// How rows are written. The default is insert.
    #[serde(default)]
    pub(super) mode: SinkMode,
    /// The field or fields that identify a row. Required for upsert, update, accumulate and `on_conflict`.
    pub(super) key: Option<FieldNames>,
    /// For upsert and update: a version field. A row is never overwritten by one with a lower value.
    pub(super) newer: Option<Spanned<String>>,
    /// The fields that never overwrite a column with null. Allowed in every mode except insert.
    pub(super) keep_existing: Option<FieldNames>,
    /// For accumulate: the fields to sum.
    pub(super) add: Option<FieldNames>,
    /// For accumulate: the fields whose minimum is kept.
    pub(super) min: Option<FieldNames>,
    /// For accumulate: the fields whose maximum is kept.
    pub(super) max: Option<FieldNames>,
    /// For insert: what to do with a row whose `key` the table already has. By default its item fails.
    pub(super) on_conflict: Option<OnConflict>,
    /// For upsert: when the step ends, delete the rows whose keys are not in its output.
    #[serde(default)]
    pub(super) delete_missing: bool,
    /// For replace and `delete_missing`: a SQL condition, with `:name` parameters, on the rows that the step owns.
    #[serde(rename = "where")]
    pub(super) condition: Option<Spanned<String>>,
    /// For replace and `delete_missing`: let a step with no output delete all of those rows.
    #[serde(default)]
    pub(super) allow_empty: bool,
    /// `field = "type"`, for a table that is created.
    #[serde(default)]
    pub(super) columns: Ordered<Type>,
    /// The fields to write: a list, or `column = "field"` entries. The default is all of them.
    pub(super) fields: Option<Spanned<FieldSelection>>,
    /// An SQL condition. Only the rows for which it is true are written.
    pub(super) when: Option<Spanned<String>>,
    /// Whether equal rows of one item are written once.
    #[serde(default)]
    pub(super) distinct: bool,
    /// `field = "column"`: the column's stored value, such as a generated key, becomes a field for the later sinks.
    #[serde(default)]
    pub(super) returning: Ordered<Spanned<String>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(transform = chunkline_core::params::or_parameter)]
pub(super) enum SinkMode {
    #[default]
    Insert,
    Update,
    Upsert,
    Accumulate,
    Replace,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum OnConflict {
    Ignore,
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "expected a list of fields, or a table of column = \"field\" entries"
)]
pub(crate) enum FieldSelection {
    Fields(Vec<String>),
    FieldsByColumn(BTreeMap<String, String>),
}

impl SinkSettings {
    /// Returns how each row is written. Fails if `key` and `on_conflict` do not suit `mode`.
    pub(super) fn get_write_mode(&self, settings: &ConfigTable) -> Result<WriteMode> {
        let has_key = self.key.as_ref().is_some_and(|names| !names.get_ref().0.is_empty());
        let (code, message) = match (self.mode, self.on_conflict) {
            (SinkMode::Insert, None) if has_key && self.keep_existing.is_none() => (
                "sink_key_not_allowed",
                "`key` requires `on_conflict`, or a mode other than insert",
            ),
            (SinkMode::Insert, Some(OnConflict::Ignore)) if !has_key => {
                ("sink_key_missing", "`on_conflict` needs a `key`")
            }
            (SinkMode::Insert, _) | (SinkMode::Replace, None) => return Ok(WriteMode::Insert),
            (_, Some(_)) => {
                ("sink_on_conflict_not_allowed", "`on_conflict` requires mode = \"insert\"")
            }
            (SinkMode::Update, None) => return Ok(WriteMode::Update),
            (SinkMode::Upsert, None) => return Ok(WriteMode::Upsert),
            (SinkMode::Accumulate, None) => return Ok(WriteMode::Accumulate),
        };
        Err(settings.table_error(message).with_code(code))
    }
}

pub(super) type FieldNames = Spanned<OneOrMany<String>>;

/// Returns an error code and message if a setting that `mode` requires is missing, or a setting is invalid for it.
pub(super) fn find_policy_error(
    ConflictPolicy { mode, key, newer, merges, keep_existing }: &ConflictPolicy,
) -> Option<(&'static str, &'static str)> {
    let has_merges = merges.iter().any(Option::is_some);
    let has_other_role =
        |field: &usize| key.contains(field) || *newer == Some(*field) || merges[*field].is_some();
    Some(match mode {
        WriteMode::Insert if !keep_existing.is_empty() => (
            "sink_keep_existing_not_allowed",
            "`keep_existing` requires mode = \"upsert\", \"update\" or \"accumulate\"",
        ),
        WriteMode::Insert | WriteMode::Accumulate if newer.is_some() => {
            ("sink_newer_not_allowed", "`newer` requires mode = \"upsert\" or \"update\"")
        }
        WriteMode::Insert | WriteMode::Update | WriteMode::Upsert if has_merges => {
            ("sink_merge_not_allowed", "`add`, `min` and `max` require mode = \"accumulate\"")
        }
        WriteMode::Update | WriteMode::Upsert | WriteMode::Accumulate if key.is_empty() => {
            ("sink_key_missing", "this mode needs a `key`")
        }
        WriteMode::Accumulate if !has_merges => {
            ("sink_merge_missing", "name the fields to accumulate in `add`, `min` or `max`")
        }
        WriteMode::Update if key.len() == merges.len() => {
            ("sink_update_fields_missing", "every field is in `key`, so none is left to update")
        }
        _ if keep_existing.iter().any(has_other_role) => (
            "sink_keep_existing_conflict",
            "`keep_existing` cannot name a field that is in `key`, `newer`, `add`, `min` or `max`",
        ),
        _ if !key.iter().all_unique() => ("sink_key_duplicate", "`key` names a field twice"),
        _ => return None,
    })
}
