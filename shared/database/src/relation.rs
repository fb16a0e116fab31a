//! A user's table or query as the FROM clause of a SELECT.

use chrono::{DateTime, Utc};
use chunkline_core::error::Result;
use chunkline_core::item::{Columns, Row, Value};
use chunkline_core::params::Params;
use itertools::Itertools;

use crate::dialect::{DynamicTyping, LocalTime};
use crate::query::Query;
use crate::{Connection, Constraints, Dialect, Table};

/// A table or a query.
#[derive(Debug, Clone)]
pub struct Relation {
    pub(crate) dialect: &'static dyn Dialect,
    pub(crate) sql: String,
    pub(crate) arguments: Vec<Value>,
    pub columns: Columns,
    /// Columns that the database itself keeps unique and free of nulls; empty if none are known.
    pub enforced_key: Vec<usize>,
    /// The declared primary key and NOT NULL columns of a table. Empty for a query.
    pub constraints: Constraints,
    /// Columns whose sort order disagrees with their comparison operators, and which therefore cannot be in a key.
    pub unordered_columns: Vec<usize>,
    /// The qualified names (see [`Self::column`]) of the columns that return instants in the session's time zone.
    pub(crate) local_time_columns: Vec<String>,
}

impl Relation {
    pub fn from_table(table: &Table) -> Self {
        let dialect = table.dialect;
        Self {
            dialect,
            sql: table.sql.clone(),
            arguments: Vec::new(),
            columns: table.columns.iter().map(|column| column.column.clone()).collect(),
            enforced_key: if table.key_is_enforced {
                table.primary_key.clone()
            } else {
                Vec::new()
            },
            constraints: Constraints {
                key: table.primary_key.clone(),
                not_null: table.columns.iter().positions(|column| !column.nullable).collect(),
                generated_key: None,
            },
            unordered_columns: (table.columns.iter())
                .positions(|column| !dialect.is_pageable(column))
                .collect(),
            local_time_columns: (table.columns.iter())
                .filter(|column| dialect.get_local_time(column).is_some())
                .map(|column| qualify_column(dialect, &column.column.name))
                .collect(),
        }
    }

    /// Binds the query's `:name` parameters, and asks the database for its columns.
    pub async fn from_query(
        connection: &mut Connection,
        sql: &str,
        params: &Params,
    ) -> Result<Self> {
        connection.check_time_zone()?;
        let query = Query::parse(sql, params, connection.dialect())?;
        connection.get_url().backend().describe_query(connection, &query).await
    }

    /// Returns the rows of `table` that meet the user's `condition`, whose `:name` parameters are bound.
    pub async fn filter_table(
        connection: &mut Connection,
        table: &Table,
        condition: &str,
        params: &Params,
    ) -> Result<Self> {
        // The line break ends a comment at the end of `condition`.
        let query = format!("SELECT * FROM {} WHERE ({condition}\n)", table.sql);
        let Self { sql, arguments, .. } = Self::from_query(connection, &query, params).await?;
        Ok(Self { sql, arguments, ..Self::from_table(table) })
    }

    /// Restricts the relation to the rows that meet `condition`.
    pub fn add_filter(&mut self, condition: &str) {
        self.sql = format!("(SELECT * FROM {} AS source WHERE {condition})", self.sql);
    }

    /// Returns the SQL condition `<column at index> <operator> <instant>`. `operator` is `>` or `<=`, and `instant` has
    /// millisecond precision. A time with no
    /// zone is compared with `wall_clock` instead, if that is given.
    pub fn compare_time(
        &self,
        index: usize,
        operator: &str,
        instant: DateTime<Utc>,
        wall_clock: Option<DateTime<Utc>>,
    ) -> Result<String> {
        let column = self.column(index);
        let Some(typing) = self.dialect.dynamic_typing() else {
            let time =
                Value::from(wall_clock.unwrap_or(instant)).convert(self.columns[index].kind)?;
            return Ok(self.compare_literal(index, operator, &time));
        };
        let format_comparison = |time: DateTime<Utc>| {
            format!(
                "{} {operator} {}",
                format_milliseconds(typing, &column),
                time.timestamp_millis()
            )
        };
        Ok(match wall_clock {
            Some(wall_clock) => format!(
                "CASE WHEN {} THEN {} ELSE {} END",
                typing.format_has_zone(&column),
                format_comparison(instant),
                format_comparison(wall_clock)
            ),
            None => format_comparison(instant),
        })
    }

    /// Returns the SQL condition `<column at index> <operator> <value>`. `operator` is `=`, `>`, `>=`, `<` or `<=`.
    pub(crate) fn compare_literal(&self, index: usize, operator: &str, value: &Value) -> String {
        let literal = self.dialect.format_literal(value);
        match value {
            Value::Instant(_) => self.compare_expression(index, operator, &literal),
            _ => format!("{} {operator} {literal}", self.column(index)),
        }
    }

    /// Like [`Self::compare_literal`], for an SQL expression. An instant must be in UTC.
    pub(crate) fn compare_expression(
        &self,
        index: usize,
        operator: &str,
        expression: &str,
    ) -> String {
        let column = self.column(index);
        if let Some(local_time) = self.get_local_time(&column) {
            return local_time.compare_with_utc(&column, operator, expression);
        }
        format!("{column} {operator} {expression}")
    }

    /// Returns SQL for the column at `index` whose value does not depend on the session's time zone.
    pub(crate) fn format_zone_independent(&self, index: usize) -> String {
        let column = self.column(index);
        match self.get_local_time(&column) {
            Some(local_time) => local_time.convert_to_utc(&column),
            None => column,
        }
    }

    fn get_local_time(&self, column: &String) -> Option<&'static dyn LocalTime> {
        self.dialect.local_time().filter(|_| self.local_time_columns.contains(column))
    }

    /// Returns the condition that the column at `index` is not a valid time, or `None` if types are enforced.
    pub fn format_invalid_time_condition(&self, index: usize) -> Option<String> {
        let (typing, column) = (self.dialect.dynamic_typing()?, self.column(index));
        Some(format!("{column} IS NOT NULL AND {} IS NULL", format_milliseconds(typing, &column)))
    }

    /// Returns the qualified SQL name of the column at `index`, for the clauses of a [`Select`].
    pub fn column(&self, index: usize) -> String {
        qualify_column(self.dialect, &self.columns[index].name)
    }

    /// Returns the condition that `key` exceeds the maximum sort length, or `None` if there is no maximum.
    pub fn format_oversized_key_condition(&self, key: &[usize]) -> Option<String> {
        let max_length = self.dialect.max_sort_length()?;
        Some(
            key.iter()
                .map(|index| format!("length({}) > {max_length}", self.column(*index)))
                .join(" OR "),
        )
    }

    /// Converts the values of `row` to their declared types, if the database is dynamically typed.
    pub fn restore_types(&self, row: &mut Row) {
        if let Some(typing) = self.dialect.dynamic_typing() {
            typing.restore_types(row, &self.columns.0);
        }
    }
}

/// Returns `source.<name>`. In ORDER BY, an unqualified name would refer to the select-list item, which may be the
/// column cast to text.
fn qualify_column(dialect: &dyn Dialect, name: &str) -> String {
    format!("source.{}", dialect.quote(name))
}

fn format_milliseconds(typing: &dyn DynamicTyping, column: &str) -> String {
    format!("round({} * 1000)", typing.format_unix_time(column))
}
