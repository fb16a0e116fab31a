//! SQL expressions over an item's fields and the run's `:parameters`, with PostgreSQL's semantics.
//!
//! `syntax` parses the text and `compile` turns it into typed nodes, which are evaluated for each row. Operators and
//! functions that return null for a null argument are entries of the table in `functions`.

mod argument;
mod calendar;
mod call;
mod cast;
mod clock;
mod compare;
mod compile;
mod concat;
mod date_format;
mod decimal;
mod float;
mod functions;
mod interval;
mod json;
mod like;
mod logic;
mod names;
mod node;
mod regexp;
mod syntax;
#[cfg(test)]
mod tests;
mod text;
mod types;
mod zone;

use std::borrow::Cow;

use chrono::{DateTime, Utc};
use chrono_tz::Tz;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Column, Columns, Type, Value};
use chunkline_core::params::Params;
use itertools::Itertools;

pub use zone::Zone;

use compile::Scope;
use node::Node;

/// The job-level context of an expression.
#[derive(Clone, Copy)]
pub struct Environment<'a> {
    pub params: &'a Params,
    /// The equivalent of PostgreSQL's `SET TIME ZONE`. `None` is UTC.
    pub time_zone: Option<Tz>,
}

impl<'a> Environment<'a> {
    /// Compiles an expression over rows of `columns`. It cannot read the clock.
    pub fn compile(self, text: &str, columns: &Columns) -> Result<Expression> {
        Expression::new(text, self.create_scope(columns, None), Type::Any)
    }

    /// Like [`Self::compile`], for an expression that must be boolean.
    pub fn compile_condition(self, text: &str, columns: &Columns) -> Result<Expression> {
        Expression::new(text, self.create_scope(columns, None), Type::Bool)
    }

    /// Compiles the expression of a `compute` parameter, which can read the clock but no fields.
    pub fn compile_parameter(self, text: &str) -> Result<Expression> {
        self.compile_parameter_at(text, Utc::now())
    }

    /// Like [`Self::compile_parameter`], with the clock at `now`.
    pub fn compile_parameter_at(self, text: &str, now: DateTime<Utc>) -> Result<Expression> {
        Expression::new(text, self.create_scope(&Columns::default(), Some(now)), Type::Any)
    }

    fn create_scope(self, columns: &'a Columns, now: Option<DateTime<Utc>>) -> Scope<'a> {
        Scope { columns, params: self.params, now, zone: self.time_zone.map_or(Zone::UTC, Zone) }
    }
}

/// A compiled expression. Compilation errors are fatal; evaluation errors are item errors.
pub struct Expression {
    root: Node,
    declared: Option<String>,
}

impl Expression {
    /// [`Environment::compile`] in UTC.
    pub fn compile(text: &str, columns: &Columns, params: &Params) -> Result<Self> {
        Environment { params, time_zone: None }.compile(text, columns)
    }

    /// [`Environment::compile_condition`] in UTC.
    pub fn compile_condition(text: &str, columns: &Columns, params: &Params) -> Result<Self> {
        Environment { params, time_zone: None }.compile_condition(text, columns)
    }

    /// [`Environment::compile_parameter`] in UTC.
    pub fn compile_parameter(text: &str, params: &Params) -> Result<Self> {
        Environment { params, time_zone: None }.compile_parameter(text)
    }

    fn new(text: &str, scope: Scope<'_>, expected_type: Type) -> Result<Self> {
        let root = syntax::parse(text)
            .and_then(|syntax| scope.compile(&syntax)?.coerce_to(expected_type)?.into_result())
            .map_err(Error::fatal)?;
        let declared = root.column_index().and_then(|index| scope.columns[index].declared.clone());
        Ok(Self { root, declared })
    }

    pub fn kind(&self) -> Type {
        self.root.kind
    }

    /// Returns the indexes of the fields that the expression reads, in ascending order.
    pub fn list_fields(&self) -> Vec<usize> {
        self.root.list_fields().into_iter().sorted_unstable().dedup().collect()
    }

    /// Returns the output column for the expression. If the expression is a plain field reference, the column keeps
    /// that field's declared type.
    pub fn column(&self, name: &str) -> Column {
        Column { declared: self.declared.clone(), ..Column::new(name, self.kind()) }
    }

    #[inline]
    pub fn evaluate(&self, row: &[Value]) -> Result<Value> {
        self.root.evaluate_unchecked(row).map(Cow::into_owned)
    }

    /// Formats `value` as a cast to `text` would, in the expression's time zone.
    pub fn format_value(&self, value: &Value) -> Result<String> {
        cast::format_value(value, self.root.zone)
    }

    /// Whether the condition is true for `row`, rather than false or null.
    #[inline]
    pub fn is_true_for(&self, row: &[Value]) -> Result<bool> {
        Ok(self.root.evaluate_bool(row)? == Some(true))
    }
}
