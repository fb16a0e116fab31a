//! The properties of a table that only a write depends on.

use std::collections::HashMap;

use chunkline_core::error::{Class, Result};
use chunkline_core::item::{Column, Type};
use itertools::Itertools;

use crate::{
    AssignedFields, ConflictPolicy, Connection, Table, TableColumn, TableName, WriteMode, WritePlan,
};

#[derive(Debug, Clone, Default)]
pub struct WriteCatalog {
    /// Whether a trigger or rule can discard a row without an error.
    pub can_discard: bool,
    pub is_view: bool,
    /// Whether the transaction also writes to a temporary table.
    pub has_temporary_table: bool,
    pub self_references: Vec<SelfReference>,
    pub sequences: Vec<Sequence>,
    /// Keyed by field index. It covers the key fields, `newer` and the parent fields of `self_references`.
    pub comparisons: HashMap<usize, Comparison>,
}

/// A sequence that does not advance by itself when a value is written to its column.
#[derive(Debug, Clone)]
pub struct Sequence {
    /// The sequence's name, as SQL.
    pub name: String,
    /// The index of the field whose column takes its default from the sequence.
    pub field: usize,
    pub is_ascending: bool,
    /// Values outside these bounds are never generated, so they cannot collide.
    pub min_value: i64,
    pub max_value: i64,
    pub is_readable: bool,
}

/// A foreign key from a table to itself, as field indexes.
#[derive(Debug, Clone)]
pub struct SelfReference {
    pub child_fields: Vec<usize>,
    pub parent_fields: Vec<usize>,
}

/// How a column compares values.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Comparison {
    /// The dialect's conversion from text to the column's type, for a list of values in a query.
    pub conversion: String,
    /// A nondeterministic PostgreSQL collation, as SQL.
    pub collation: Option<String>,
    pub normalization: Normalization,
}

/// A function that maps two values to the same result if and only if the column treats them as equal.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Normalization {
    /// Numbers are compared by value, and everything else by its bytes.
    #[default]
    Numeric,
    /// The column stores decimals as text, so 1.0 and 1.00 differ.
    Identity,
    AsciiLowercase,
    TrimTrailingSpaces,
    /// An SQL expression of type text, in which `{}` stands for the converted value.
    Sql(String),
}

impl Connection {
    /// Builds a [`WritePlan`] from the catalog. Fails if the table is not crash-safe or its sequences cannot be
    /// advanced.
    pub async fn plan_write(
        &mut self,
        table: Table,
        targets: Vec<usize>,
        policy: ConflictPolicy,
    ) -> Result<WritePlan> {
        let catalog = WriteCatalog::default();
        let mut write =
            WritePlan { table, targets, policy, assigned: AssignedFields::All, catalog };
        write.catalog = self.get_url().writer()?.read_write_catalog(self, &write).await?;
        if !write.get_self_references().is_empty() && !self.can_select_parents(&write).await? {
            write.catalog.self_references.clear();
        }
        let parent_fields = write.get_self_references().iter().flat_map(|key| &key.parent_fields);
        let compared_fields =
            write.policy.key.iter().chain(&write.policy.newer).chain(parent_fields);
        for field in compared_fields.copied().unique().collect_vec() {
            let column = &write.table.columns[write.targets[field]];
            let comparison = self.get_comparison(&write.table, column).await?;
            write.catalog.comparisons.insert(field, comparison);
        }
        Ok(write)
    }

    /// Whether distinct values of the column `source` are also distinct in the column of the key field `field`.
    /// `source_table` is the table that has `source`, if it is in this database.
    pub async fn keeps_values_distinct(
        &mut self,
        write: &WritePlan,
        field: usize,
        source: &Column,
        source_table: Option<&TableName>,
    ) -> Result<bool> {
        let (target, comparison) =
            (&write.table.columns[write.targets[field]], &write.catalog.comparisons[&field]);
        let is_widened = source.kind == Type::Integer
            && matches!(target.column.kind, Type::Decimal | Type::Text);
        if target.is_single_precision() || source.kind != target.column.kind {
            return Ok(is_widened);
        }
        if matches!(comparison.normalization, Normalization::Numeric | Normalization::Identity) {
            return Ok(true);
        }
        let Some(name) = source_table else { return Ok(false) };
        let Some(table) = self.describe_table(name).await? else { return Ok(false) };
        match table.columns.iter().find(|table_column| table_column.column == *source) {
            Some(table_column) => {
                Ok(self.get_comparison(&table, table_column).await? == *comparison)
            }
            None => Ok(false),
        }
    }

    /// Whether the account may select the parent columns. If it may only insert, the write relies on parents preceding
    /// their children in the source.
    async fn can_select_parents(&mut self, write: &WritePlan) -> Result<bool> {
        let fields = write.get_self_references().iter().flat_map(|key| key.parent_fields.clone());
        match self
            .execute_script(&format!(
                "SELECT {} FROM {} LIMIT 0",
                write.format_columns(fields),
                write.table.sql
            ))
            .await
        {
            Err(error) if error.class() == Class::Transient => Err(error),
            result => Ok(result.is_ok()),
        }
    }

    async fn get_comparison(&mut self, table: &Table, column: &TableColumn) -> Result<Comparison> {
        self.get_url().writer()?.get_comparison(self, table, column).await
    }
}

impl WritePlan {
    /// Whether a trigger or rule can discard or change a row before the table's constraints are checked.
    pub fn can_discard_rows(&self) -> bool {
        self.catalog.can_discard
    }
}

/// Returns the foreign keys whose columns are all written. `records` holds a constraint's name, a child column and
/// a parent column, sorted by constraint. `ignores_case` applies to the columns' names.
pub fn find_self_references(
    write: &WritePlan,
    records: &[(String, String, String)],
    ignores_case: bool,
) -> Vec<SelfReference> {
    if write.policy.mode == WriteMode::Update {
        return Vec::new();
    }
    let find_field = |name: &str| {
        let names = || write.columns().map(|target| &target.column.name);
        let find_ignoring_case = || {
            names().position(|column_name| ignores_case && column_name.eq_ignore_ascii_case(name))
        };
        names().position(|column_name| column_name == name).or_else(find_ignoring_case)
    };
    let build_reference = |parts: &[(String, String, String)]| {
        let fields =
            parts.iter().map(|(_, child, parent)| find_field(child).zip(find_field(parent)));
        let (child_fields, parent_fields) = fields.collect::<Option<_>>()?;
        Some(SelfReference { child_fields, parent_fields })
    };
    records.chunk_by(|a, b| a.0 == b.0).filter_map(build_reference).collect()
}
