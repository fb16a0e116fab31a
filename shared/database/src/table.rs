//! The user's tables: finding and creating them.

use std::fmt;

use chunkline_core::error::Result;
use chunkline_core::item::{Column, Columns, Value};
use itertools::Itertools;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::dialect::LocalTime;
use crate::{Connection, Dialect, Transaction};

/// `table` or `schema.table`, as a job file writes it.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct TableName {
    pub(crate) schema: Option<String>,
    pub(crate) name: String,
}

impl TryFrom<String> for TableName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (schema, name) = text.split_once('.').map_or((None, &*text), |(a, b)| (Some(a), b));
        if name.is_empty() || schema == Some("") || text.contains("${") {
            return Err(format!("`{text}` is not a table's name, or schema.table"));
        }
        Ok(Self { schema: schema.map(str::to_owned), name: name.to_owned() })
    }
}

impl TableName {
    pub(crate) fn quoted(&self, dialect: &dyn Dialect) -> String {
        self.schema.iter().chain([&self.name]).map(|part| dialect.quote(part)).join(".")
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.schema.iter().chain([&self.name]).format("."))
    }
}

/// The constraints of a table to create. The indexes refer to its columns.
#[derive(Debug, Clone, Default)]
pub struct Constraints {
    /// The primary key or, with `generated_key`, a unique key.
    pub key: Vec<usize>,
    pub not_null: Vec<usize>,
    /// The name of an additional first column: an integer primary key that the database generates.
    pub generated_key: Option<String>,
}

impl dyn Dialect {
    /// Returns the CREATE TABLE statement. `column_types` has each column's SQL type, and `generated_type` is the SQL
    /// type of the generated key column.
    pub(crate) fn format_create_table(
        &self,
        name: &TableName,
        columns: &Columns,
        column_types: Vec<impl fmt::Display>,
        Constraints { key, not_null, generated_key }: &Constraints,
        generated_type: &str,
    ) -> String {
        let generated_column = generated_key
            .as_ref()
            .map(|name| format!("{} {generated_type} PRIMARY KEY", self.quote(name)));
        let column_definitions =
            columns.names().zip(column_types).enumerate().map(|(index, (name, column_type))| {
                let constraint = if not_null.contains(&index) { " NOT NULL" } else { "" };
                format!("{} {column_type}{constraint}", self.quote(name))
            });
        let names = key.iter().map(|index| self.quote(&columns[*index].name)).join(", ");
        let key_kind = if generated_key.is_some() { "UNIQUE" } else { "PRIMARY KEY" };
        let key = (!key.is_empty()).then(|| format!("{key_kind} ({names})"));
        let definitions =
            generated_column.into_iter().chain(column_definitions).chain(key).join(", ");
        format!("CREATE TABLE {} ({definitions})", name.quoted(self))
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Table {
    pub(crate) dialect: &'static dyn Dialect,
    pub(crate) name: TableName,
    /// The canonical SQL name, independent of how the job file wrote it.
    pub(crate) sql: String,
    pub columns: Vec<TableColumn>,
    pub primary_key: Vec<usize>,
    /// Whether the primary key is guaranteed to be unique and non-null in all rows that a SELECT returns.
    pub(crate) key_is_enforced: bool,
    /// Whether INSERT is required because the table has rules or row security, which a bulk load would bypass or fail
    /// on.
    pub(crate) needs_insert: bool,
}

impl Table {
    /// Whether two tables of one database are the same.
    pub fn is_same_table(&self, other: &Self) -> bool {
        self.sql == other.sql
    }

    /// Returns `value` as SQL, to be assigned to the column at `index`.
    pub fn format_literal(&self, index: usize, value: &Value) -> String {
        let literal = self.dialect.format_literal(value);
        match self.get_local_time(index, value) {
            Some(local_time) => local_time.convert_to_local(&literal),
            None => literal,
        }
    }

    /// Returns the condition that the column at `index` equals `value`, which is not null.
    pub fn format_equality(&self, index: usize, value: &Value) -> String {
        let column = self.dialect.quote(&self.columns[index].column.name);
        let literal = self.dialect.format_literal(value);
        match self.get_local_time(index, value) {
            Some(local_time) => local_time.compare_with_utc(&column, "=", &literal),
            None => format!("{column} = {literal}"),
        }
    }

    fn get_local_time(&self, index: usize, value: &Value) -> Option<&'static dyn LocalTime> {
        self.dialect
            .get_local_time(&self.columns[index])
            .filter(|_| matches!(value, Value::Instant(_)))
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct TableColumn {
    pub column: Column,
    /// Whether the column is NOT NULL and has no default.
    pub required: bool,
    pub nullable: bool,
    /// The number of fractional digits that the column rounds a decimal to.
    pub scale: Option<i64>,
    /// Whether the database computes the column, so that it cannot be written.
    pub generated: bool,
    /// Whether the column stores 32-bit floats.
    pub(crate) is_single_precision: bool,
    /// Whether the column is an SQL array of scalars.
    pub(crate) is_array: bool,
    /// The storage type, in a form that only its backend reads.
    pub(crate) storage: String,
}

impl Connection {
    /// Returns the table or view called `name`, or `None` if it does not exist.
    pub async fn describe_table(&mut self, name: &TableName) -> Result<Option<Table>> {
        self.get_url().backend().describe_table(self, name).await
    }

    pub async fn create_table(
        &mut self,
        name: &TableName,
        columns: &Columns,
        constraints: &Constraints,
    ) -> Result<()> {
        self.get_url().writer()?.create_table(self, name, columns, constraints).await
    }
}

impl Transaction {
    /// Rolls back a transaction that created the table `name`, and drops the table if the database has implicitly
    /// committed its creation.
    pub async fn undo_creation(mut self, name: &TableName) -> Result<()> {
        self.get_url().writer()?.undo_creation(&mut self, name).await?;
        self.rollback().await
    }
}
