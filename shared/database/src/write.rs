//! Writing rows to a user's table, and the SQL for it that the databases share.

use bigdecimal::RoundingMode;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Column, Merge, Row, Value};
use itertools::Itertools;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::write_catalog::WriteCatalog;
use crate::{Connection, SelfReference, Table, TableColumn, Transaction};

/// The target table, column mapping and conflict policy of a write.
#[derive(Debug, Clone)]
pub struct WritePlan {
    pub table: Table,
    /// For each value of a row, its column's index in the table.
    pub targets: Vec<usize>,
    pub policy: ConflictPolicy,
    /// Which fields are assigned to a row that the table already has.
    pub assigned: AssignedFields,
    pub(crate) catalog: WriteCatalog,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AssignedFields {
    All,
    /// Only those in `ConflictPolicy::merges` and `ConflictPolicy::keep_existing`.
    Combined,
    /// Only those for which [`ConflictPolicy::is_replaced`] holds.
    Replaced,
}

/// What the database did with the rows of one [`Transaction::write`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum WriteResult {
    Complete,
    /// The indexes of an update's rows that match no row of the table. Nothing was written.
    Unmatched(Vec<usize>),
    /// A trigger or rule discarded every row.
    Discarded,
    /// A trigger or rule may have discarded some of the rows.
    PartlyDiscarded,
}

/// The result of [`Connection::validate_write`].
#[derive(Debug)]
pub enum WriteValidation {
    Valid,
    /// The table has no unique index on exactly the key. The field is the database's error.
    MissingUniqueIndex(Error),
}

/// How a written row affects a stored row with the same key. All indexes are field indexes.
#[derive(Debug, Clone)]
pub struct ConflictPolicy {
    pub mode: WriteMode,
    pub key: Vec<usize>,
    /// The version field. A stored row is replaced only by a row whose version is greater or equal.
    pub newer: Option<usize>,
    /// For each field, how it is merged with the stored value, or `None` if it is not merged.
    pub merges: Vec<Option<Merge>>,
    /// The fields that never overwrite a column with null.
    pub keep_existing: Vec<usize>,
}

impl ConflictPolicy {
    /// Whether the value at `field` overwrites its column, even if it is null.
    pub fn is_replaced(&self, field: usize) -> bool {
        !self.key.contains(&field)
            && self.merges[field].is_none()
            && !self.keep_existing.contains(&field)
    }

    /// Whether the result depends on the order in which rows with one key are written.
    pub fn depends_on_order(&self) -> bool {
        self.mode != WriteMode::Insert
            && self.merges.iter().positions(Option::is_none).any(|field| !self.key.contains(&field))
    }

    /// Whether a row is inserted only if no stored row has its key.
    pub fn ignores_conflicts(&self) -> bool {
        self.mode == WriteMode::Insert && !self.key.is_empty()
    }

    /// Whether any value is combined with the one that its column holds.
    pub fn has_combined_fields(&self) -> bool {
        !self.keep_existing.is_empty() || self.merges.iter().any(Option::is_some)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(transform = chunkline_core::params::or_parameter)]
pub enum WriteMode {
    #[default]
    Insert,
    Update,
    Upsert,
    Accumulate,
}

impl WritePlan {
    pub fn columns(&self) -> impl Iterator<Item = &TableColumn> + Clone {
        self.targets.iter().map(|target| &self.table.columns[*target])
    }

    pub fn column(&self, index: usize) -> &Column {
        &self.table.columns[self.targets[index]].column
    }

    pub(crate) fn format_columns(&self, indexes: impl IntoIterator<Item = usize>) -> String {
        indexes
            .into_iter()
            .map(|index| self.table.dialect.quote(&self.column(index).name))
            .join(", ")
    }

    pub(crate) fn format_all_columns(&self) -> String {
        self.format_columns(0..self.targets.len())
    }

    pub(crate) fn format_key_columns(&self) -> String {
        self.format_columns(self.policy.key.iter().copied())
    }

    /// Returns the column of the field at `index`, qualified by the table alias `row_alias`.
    pub(crate) fn qualify_column(&self, row_alias: &str, index: usize) -> String {
        format!("{row_alias}.{}", self.format_columns([index]))
    }

    pub(crate) fn qualify_key(&self, row_alias: &str) -> String {
        self.policy.key.iter().map(|index| self.qualify_column(row_alias, *index)).join(", ")
    }

    pub fn get_self_references(&self) -> &[SelfReference] {
        &self.catalog.self_references
    }

    /// The indexes of the values that are assigned to a row that the table already has.
    pub(crate) fn get_assigned_fields(&self) -> impl Iterator<Item = usize> {
        (0..self.targets.len()).filter(|field| match self.assigned {
            _ if self.policy.key.contains(field) => false,
            AssignedFields::All => true,
            AssignedFields::Combined => !self.policy.is_replaced(*field),
            AssignedFields::Replaced => self.policy.is_replaced(*field),
        })
    }

    /// Whether `keep_existing` names a NOT NULL column. A database checks that constraint before it finds the
    /// conflict, so a null must first be replaced with the stored value.
    pub(crate) fn keeps_required_column(&self) -> bool {
        let is_required = |field: &usize| !self.table.columns[self.targets[*field]].nullable;
        self.policy.keep_existing.iter().any(is_required)
    }

    /// Returns the SET list, which assigns `build_value(index)` to each assigned field.
    pub(crate) fn build_assignments(&self, build_value: impl Fn(usize) -> String) -> String {
        self.get_assigned_fields()
            .map(|index| format!("{} = {}", self.format_columns([index]), build_value(index)))
            .join(", ")
    }

    /// Returns the value of `field`, which has no merge, after the row aliased `new` is applied to the row aliased
    /// `old`.
    pub(crate) fn build_new_value(&self, new: &str, field: usize, may_replace: &str) -> String {
        let [old, new] = ["old", new].map(|row| self.qualify_column(row, field));
        if self.policy.keep_existing.contains(&field) {
            format!("coalesce({new}, {old})")
        } else if self.policy.newer.is_some() && !self.policy.keep_existing.is_empty() {
            format!("CASE WHEN {may_replace} THEN {new} ELSE {old} END")
        } else {
            new
        }
    }

    /// Returns the condition that the row aliased `new` changes the row aliased `old`. A `keep_existing` value is
    /// exempt from `newer`, because the caller has already replaced with null each value that must not be written.
    pub(crate) fn build_update_condition(&self, new: &str, may_replace: &str) -> String {
        let has_value =
            |field: &usize| format!(" OR {} IS NOT NULL", self.qualify_column(new, *field));
        format!("({may_replace}{})", self.policy.keep_existing.iter().map(has_value).format(""))
    }

    /// The value of `field` in the row aliased `row`. For a `keep_existing` field, it is the last value in `order` that
    /// is not null, among the rows with the same `key`.
    pub(crate) fn build_last_value(
        &self,
        row: &str,
        field: usize,
        key: &str,
        order: &str,
    ) -> String {
        let value = self.qualify_column(row, field);
        if !self.policy.keep_existing.contains(&field) {
            return value;
        }
        format!(
            "first_value({value}) OVER (PARTITION BY {key} ORDER BY {value} IS NULL, {order} DESC)"
        )
    }

    /// A select list of [`Self::build_last_value`] for every field.
    pub(crate) fn build_last_values(&self, row: &str, key: &str, order: &str) -> String {
        let select_field = |field| {
            format!(
                "{} AS {}",
                self.build_last_value(row, field, key, order),
                self.format_columns([field])
            )
        };
        (0..self.targets.len()).map(select_field).join(", ")
    }

    /// Returns the condition that the row aliased `new` may replace the row aliased `old`. `to_comparable` converts a
    /// column's value to a comparable expression.
    pub(crate) fn build_replace_condition(
        &self,
        new: &str,
        to_comparable: impl Fn(&Column, String) -> String,
    ) -> String {
        let Some(newer) = self.policy.newer else { return "true".to_owned() };
        let [old, new] = ["old", new]
            .map(|row| to_comparable(self.column(newer), self.qualify_column(row, newer)));
        format!("({old} IS NULL OR {new} >= {old})")
    }

    /// The ON CONFLICT clause, if any, for an INSERT whose table has the alias `old`.
    pub(crate) fn build_on_conflict(&self, assignments: &str, condition: &str) -> String {
        let key = self.format_key_columns();
        match self.policy.mode {
            WriteMode::Insert => String::new(),
            _ if assignments.is_empty() => format!("ON CONFLICT ({key}) DO NOTHING"),
            _ => format!("ON CONFLICT ({key}) DO UPDATE SET {assignments} WHERE {condition}"),
        }
    }
}

impl Connection {
    /// Runs EXPLAIN on `write`, which detects a missing privilege or unique index.
    pub async fn validate_write(&mut self, write: &WritePlan) -> Result<WriteValidation> {
        self.get_url().writer()?.validate_write(self, write).await
    }
}

impl Transaction {
    /// Writes `rows`, whose values have their columns' types. Among rows with equal keys, the row with the highest
    /// `newer` version wins, or else the last row. After an error of class `Item`, roll back to a savepoint to
    /// continue.
    pub async fn write(&mut self, write: &WritePlan, rows: &[&Row]) -> Result<WriteResult> {
        self.get_url().writer()?.write_rows(self, write, rows).await
    }

    /// Frees the dead rows that earlier calls of [`Self::write`] left in a staging table, which every
    /// later call would scan. Call it outside the savepoint that is rolled back.
    pub async fn truncate_staging_table(&mut self, write: &WritePlan) -> Result<()> {
        self.get_url().writer()?.truncate_staging_table(self, write).await
    }

    /// Advances the sequences of the written columns past the values in `rows`.
    pub async fn advance_sequences(&mut self, write: &WritePlan, rows: &[&Row]) -> Result<()> {
        self.get_url().writer()?.advance_sequences(self, write, rows).await
    }
}

impl TableColumn {
    /// Whether `value` is a decimal with more digits after the point than the column's scale, even if they are zeros.
    #[inline]
    pub fn exceeds_scale(&self, value: &Value) -> bool {
        matches!((value, self.scale), (Value::Decimal(number), Some(scale)) if number.fractional_digit_count() > scale)
    }

    /// Whether rounding `value` to the column's scale would change it.
    pub fn would_round(&self, value: &Value) -> bool {
        self.exceeds_scale(value) && self.round_to_scale(value.clone()) != *value
    }

    /// Rounds a decimal half away from zero, as the database's assignment would.
    pub fn round_to_scale(&self, value: Value) -> Value {
        match (&value, self.scale) {
            (Value::Decimal(number), Some(scale)) if self.exceeds_scale(&value) => {
                number.with_scale_round(scale, RoundingMode::HalfUp).into()
            }
            _ => value,
        }
    }

    /// Whether the column stores 32-bit floats.
    pub fn is_single_precision(&self) -> bool {
        self.is_single_precision
    }
}
