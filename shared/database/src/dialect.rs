//! The SQL text that differs between databases.

use std::fmt::Debug;

use chunkline_core::error::Result;
use chunkline_core::item::{Column, Key, Row, Type, Value};
use itertools::Itertools;

use crate::{Relation, Select, TableColumn};

/// Builds SQL text, and does no I/O. No method has a default, so a new dialect must implement all of them.
pub trait Dialect: Debug + Send + Sync {
    /// Identifies the dialect, and names the directory of its ledger migrations.
    fn name(&self) -> &'static str;

    fn grammar(&self) -> &'static dyn sqlparser::dialect::Dialect;

    /// Returns `name` as a quoted identifier.
    fn quote(&self, name: &str) -> String;

    /// Returns `value` as a literal, which takes the type of the column that it is compared with. Unlike a bound
    /// argument, it lets the database use a partial index.
    fn format_literal(&self, value: &Value) -> String;

    /// An expression for the database's clock, in microseconds since 1970.
    fn clock(&self) -> &'static str;

    /// The statement that lets the current transaction commit without waiting for the disk, if there is one. A crash of
    /// the server may lose such a commit, unless a later transaction has committed normally.
    fn get_async_commit_statement(&self) -> Option<&'static str>;

    /// Returns `expression` as a 64-bit integer.
    fn cast_to_integer(&self, expression: &str) -> String;

    /// Returns SQL that casts `expression`, which has the type `kind`, to text, and the type to parse that text as.
    fn cast_to_text(&self, expression: &str, kind: Type) -> (String, Type);

    /// Returns the clause that makes an INSERT overwrite the `columns` of a row with the same `key`. The table must
    /// have no other unique index.
    fn format_upsert_clause(&self, key: &[&str], columns: &[&str]) -> String;

    /// Returns the column at `index` as an item of a select list, in the form that the backend decodes.
    fn format_selected_column(&self, relation: &Relation, index: usize) -> String;

    /// Like [`Self::format_selected_column`], for a GROUP BY that compares text byte by byte.
    fn format_grouped_column(&self, relation: &Relation, index: usize) -> String;

    /// Like [`Self::format_selected_column`], for the argument of `sum`, `min` or `max`.
    fn format_measured_column(&self, relation: &Relation, index: usize) -> String;

    /// Returns an aggregate of type text: the sum, modulo 2^64, of a hash of each row's `columns`. Returns `None` if the
    /// database has no hash function.
    fn format_hash_sum(&self, columns: &[String]) -> Option<String>;

    /// Makes `select`, which selects every column of the subquery `query`, return the rows in that query's order.
    fn preserve_order(&self, select: &mut Select<'_>, query: &str);

    /// An ORDER BY clause that gives the rows of `source` a repeatable order, or `None` if the order of a scan is
    /// already repeatable.
    fn scan_order(&self) -> Option<&'static str>;

    /// Adds `value`, which was read from the column at `index`, to `select`, and returns it as SQL.
    fn bind_value(&self, select: &mut Select<'_>, value: &Value, index: usize) -> String;

    /// See [`Select::compare_key`].
    fn compare_key(
        &self,
        select: &mut Select<'_>,
        key: &[usize],
        operator: &str,
        bound: &Key,
    ) -> String;

    /// See [`Select::match_keys`].
    fn match_keys(&self, select: &mut Select<'_>, key: &[usize], keys: &[Key]) -> String;

    /// Returns a query of `rows`, and its arguments. `column1` is a row's index, and its values follow, each converted
    /// by the corresponding element of `conversions`.
    fn build_value_list(&self, rows: &[Row], conversions: &[String]) -> (String, Vec<Value>);

    /// Whether ORDER BY agrees with `>` on the values that are read from `column`, as paging requires.
    fn is_pageable(&self, column: &TableColumn) -> bool;

    /// The number of bytes of a value that a sort compares, if it is limited.
    fn max_sort_length(&self) -> Option<usize>;

    /// The number of digits at which a decimal sum saturates, if it does.
    fn max_decimal_digits(&self) -> Option<u64>;

    /// Fails if a task's statement could commit by itself. `words` are its unquoted words in upper case.
    fn check_task_statement(&self, words: &[&str], verb: &str) -> Result<()>;

    /// `None` if no column presents instants in the session's local time.
    fn local_time(&self) -> Option<&'static dyn LocalTime>;

    /// `None` if every value has its column's declared type.
    fn dynamic_typing(&self) -> Option<&'static dyn DynamicTyping>;
}

/// SQL for columns that store instants, and present them in the session's time zone without an offset.
pub trait LocalTime: Sync {
    fn applies_to(&self, column: &TableColumn) -> bool;

    fn convert_to_utc(&self, column: &str) -> String;

    fn convert_to_local(&self, utc: &str) -> String;

    /// Returns the condition that `column` is `=`, `>`, `>=`, `<` or `<=` the expression `utc`.
    fn compare_with_utc(&self, column: &str, operator: &str, utc: &str) -> String;
}

/// Support for a database that stores only integers, floats, text and bytes, in any column.
pub trait DynamicTyping: Sync {
    /// Returns the time in `column` as seconds since 1970, or null if it holds no time.
    fn format_unix_time(&self, column: &str) -> String;

    /// Returns the condition that `column` holds an instant, as opposed to a time with no zone.
    fn format_has_zone(&self, column: &str) -> String;

    /// Converts `values` to their declared types, leaving unchanged any value that is invalid for its type.
    fn restore_types(&self, values: &mut [Value], columns: &[Column]);
}

impl dyn Dialect {
    /// Returns the conversions for `column`, if it presents instants in local time.
    pub(crate) fn get_local_time(&self, column: &TableColumn) -> Option<&'static dyn LocalTime> {
        self.local_time().filter(|local_time| local_time.applies_to(column))
    }
}

impl PartialEq for dyn Dialect {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

/// Returns `name` enclosed in `quote_character`, with each occurrence of that character in it doubled.
pub(crate) fn quote_with(quote_character: &str, name: &str) -> String {
    format!(
        "{quote_character}{}{quote_character}",
        name.replace(quote_character, &quote_character.repeat(2))
    )
}

/// Implements [`Dialect::format_upsert_clause`] with ON CONFLICT.
pub(crate) fn format_on_conflict(key: &[&str], columns: &[&str]) -> String {
    let assignments = columns.iter().map(|column| format!("{column} = excluded.{column}"));
    format!("ON CONFLICT ({}) DO UPDATE SET {}", key.join(", "), assignments.format(", "))
}
