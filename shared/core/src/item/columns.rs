//! The names and types that the rows of a chunk share.

use std::ops::Deref;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{Type, Value};
use crate::error::{Error, Result, format_name_suggestion};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub kind: Type,
    /// The type in PostgreSQL's syntax, such as `numeric(12,2)`. Set only for a PostgreSQL column or a MySQL decimal
    /// column.
    pub declared: Option<String>,
}

impl Column {
    pub fn new(name: impl Into<String>, kind: Type) -> Self {
        Self { name: name.into(), kind, declared: None }
    }

    /// Checks that this column's values can be converted to `target`, the type of the table column that they are
    /// written to or compared with.
    pub fn check_converts_to(&self, target: Type) -> Result<()> {
        let Self { name, kind, declared } = self;
        let reason = match (kind, target) {
            _ if !kind.converts_to(target) => {
                format!("is of type {kind}, and its column of type {target}")
            }
            // A timestamp column from PostgreSQL has a `declared` type, and converts as in PostgreSQL. For any other
            // timestamp, the time zone is unknown.
            (Type::Timestamp, Type::Instant) if declared.is_none() => format!(
                "has no time zone but its column has one; set it to \"{name} AT TIME ZONE 'Area/City'\" in a map"
            ),
            _ => return Ok(()),
        };
        Err(Error::fatal(format!("the field `{name}` {reason}")))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Columns(pub Vec<Column>);

impl Columns {
    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.iter().map(|column| column.name.as_str())
    }

    /// Returns the index of the field `name`, or an error that suggests the most similar name.
    pub fn position(&self, name: &str) -> Result<usize> {
        find_name(name, self.names())?.ok_or_else(|| {
            Error::fatal(format!(
                "unknown field `{name}`; {}",
                format_name_suggestion(name, self.names())
            ))
        })
    }

    /// Checks that `row` matches these columns in length and types. The error describes the mismatch.
    pub fn check(&self, row: &[Value]) -> Result<(), String> {
        if row.len() != self.len() {
            let names = self.names().join("`, `");
            return Err(format!("a row of {} values for the columns `{names}`", row.len()));
        }
        for (Column { name, kind, .. }, value) in self.iter().zip(row) {
            let actual_type = value.kind();
            if actual_type != *kind
                && *kind != Type::Any
                && !matches!(actual_type, Type::Any | Type::Other)
            {
                return Err(format!(
                    "a value of type {actual_type} for `{name}`, which is of type {kind}"
                ));
            }
        }
        Ok(())
    }

    /// Replaces the column of the same name, or adds one at the end. Returns the column's index.
    pub fn set(&mut self, column: Column) -> Result<usize> {
        let Some(index) = find_name(&column.name, self.names())? else {
            self.0.push(column);
            return Ok(self.len() - 1);
        };
        self.0[index] = column;
        Ok(index)
    }
}

impl Deref for Columns {
    type Target = [Column];

    fn deref(&self) -> &[Column] {
        &self.0
    }
}

impl FromIterator<Column> for Columns {
    fn from_iter<I: IntoIterator<Item = Column>>(columns: I) -> Self {
        Self(columns.into_iter().collect())
    }
}

/// Returns the index of `target_name` in `names`: an exact match, or else a case-insensitive one. Multiple matches are
/// an error.
pub fn find_name<'a>(
    target_name: &str,
    names: impl Iterator<Item = &'a str> + Clone,
) -> Result<Option<usize>> {
    let mut matches = names.clone().positions(|name| name == target_name).collect_vec();
    if matches.is_empty() {
        let lowercase_target = target_name.to_lowercase();
        matches = names.positions(|name| name.to_lowercase() == lowercase_target).collect();
    }
    matches.into_iter().at_most_one().map_err(|_| {
        Error::fatal(format!(
            "`{target_name}` matches more than one column; give each a name of its own"
        ))
    })
}
