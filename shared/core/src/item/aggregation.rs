//! Counts, sums, minima and maxima by group. Aggregate pushdown to a database must produce the same results.

use std::cmp::Ordering;

use bigdecimal::BigDecimal;
use foldhash::{HashMap, HashMapExt};

use super::{Column, Columns, Row, Type, Value};
use crate::error::{Error, Result};

/// The operation that merges two partial results of a measure, such as those of separate chunks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Merge {
    Add,
    Min,
    Max,
}

/// One aggregate column: a count, sum, minimum or maximum that is computed for each group.
#[derive(Debug, Clone, PartialEq)]
pub struct Measure {
    pub column: Column,
    pub merge: Merge,
    /// The index of the input field. `None` counts rows.
    pub field: Option<usize>,
}

/// A GROUP BY specification. Null keys form a separate group. Sums, minima and maxima ignore nulls, and are null if
/// every value is null. In a sum `true` counts as 1.
#[derive(Debug, Clone, PartialEq)]
pub struct Aggregation {
    pub input: Columns,
    /// Indexes into `input`.
    pub group_by: Vec<usize>,
    pub measures: Vec<Measure>,
}

/// One group's key and results. Keys that are equal but represented differently, such as 1.0 and 1.00, may form one
/// group or two, since the sink merges them. Keys that differ in any other way, even in letter case, must form separate
/// groups.
#[derive(Debug, Clone, PartialEq)]
pub struct Group {
    pub key: Row,
    pub measures: Row,
    /// The number of input rows in the group.
    pub row_count: u64,
}

impl Aggregation {
    pub fn key_columns(&self) -> Columns {
        self.group_by.iter().map(|index| self.input[*index].clone()).collect()
    }

    /// Fails if `row` has a value that cannot be aggregated.
    pub fn validate_row(&self, row: &Row) -> Result<()> {
        for Measure { merge, field, .. } in &self.measures {
            let Some(field) = *field else { continue };
            let value = &row[field];
            if !merge.accepts_type(value.kind())
                || matches!(value, Value::Float(number) if !number.is_finite())
            {
                let name = &self.input[field].name;
                return Err(Error::item(format!(
                    "`{name}` is {}, which cannot be aggregated",
                    value.excerpt()
                )));
            }
        }
        Ok(())
    }

    /// Groups `rows`, which must have passed [`Self::validate_row`]. Returns the groups and each row's group index.
    pub fn group_rows(&self, rows: &[Row]) -> (Vec<Group>, Vec<usize>) {
        let (mut groups, mut group_indexes, mut hash_key) =
            (Vec::new(), HashMap::new(), Vec::new());
        let mut add_to_group = |row: &Row| {
            let iter_key_values = || self.group_by.iter().map(|index| &row[*index]);
            hash_key.clear();
            iter_key_values().for_each(|value| value.encode(&mut hash_key));
            // Rows whose min or max inputs are not mutually comparable form separate groups, which the sink merges.
            hash_key.extend(
                self.measures.iter().filter_map(|measure| measure.get_comparison_class(row)),
            );
            let index = group_indexes.get(&hash_key).copied().unwrap_or_else(|| {
                groups.push(Group {
                    key: iter_key_values().cloned().collect(),
                    measures: vec![Value::Null; self.measures.len()],
                    row_count: 0,
                });
                group_indexes.insert(hash_key.clone(), groups.len() - 1);
                groups.len() - 1
            });
            let group = &mut groups[index];
            group.row_count += 1;
            for (accumulator, Measure { merge, field, .. }) in
                group.measures.iter_mut().zip(&self.measures)
            {
                merge.apply(accumulator, field.map_or(&Value::Integer(1), |field| &row[field]));
            }
            index
        };
        let row_group_indexes = rows.iter().map(&mut add_to_group).collect();
        (groups, row_group_indexes)
    }
}

impl Measure {
    pub fn new(name: String, merge: Merge, field: &str, input: &Columns) -> Result<Self> {
        let index = input.position(field)?;
        let kind = match (merge, input[index].kind) {
            (Merge::Add, Type::Bool) => Type::Integer,
            (_, kind) if merge.accepts_type(kind) => kind,
            (Merge::Add, kind) => {
                return Err(Error::fatal(format!("`{field}` is of type {kind}, which has no sum")));
            }
            // The order of text depends on a collation, and so on which database compares it.
            (_, kind) => {
                return Err(Error::fatal(format!(
                    "`{field}` is of type {kind}; min and max take numbers, dates and times"
                )));
            }
        };
        Ok(Self { column: Column::new(name, kind), merge, field: Some(index) })
    }

    /// For a minimum or maximum, returns a tag that is equal for mutually comparable values.
    fn get_comparison_class(&self, row: &Row) -> Option<u8> {
        let value = &row[self.field.filter(|_| self.merge != Merge::Add)?];
        Some(if value.kind().is_number() { Type::Decimal } else { value.kind() } as u8)
    }
}

impl Merge {
    fn accepts_type(self, kind: Type) -> bool {
        let is_supported = match self {
            Self::Add => kind == Type::Bool,
            Self::Min | Self::Max => {
                matches!(kind, Type::Date | Type::Time | Type::Timestamp | Type::Instant)
            }
        };
        is_supported || kind.is_number() || kind == Type::Any
    }

    /// Merges `value` into `accumulator`. A null is ignored, and an integer sum that overflows 64 bits becomes a
    /// decimal.
    pub fn apply(self, accumulator: &mut Value, value: &Value) {
        match (self, &mut *accumulator, value) {
            (_, _, Value::Null) => {}
            (Self::Add, _, Value::Bool(value)) => {
                self.apply(accumulator, &Value::Integer((*value).into()))
            }
            (_, Value::Null, _) => *accumulator = value.clone(),
            (Self::Add, Value::Integer(sum), Value::Integer(addend))
                if sum.checked_add(*addend).is_some() =>
            {
                *sum += addend
            }
            (Self::Add, Value::Float(sum), Value::Float(addend)) => *sum += addend,
            (Self::Add, Value::Decimal(sum), Value::Decimal(addend)) => {
                *sum = add_decimals(sum, addend)
            }
            (Self::Add, ..) => {
                if let Some((sum, addend)) = to_decimal(accumulator).zip(to_decimal(value)) {
                    *accumulator = add_decimals(&sum, &addend).into();
                }
            }
            (Self::Min | Self::Max, ..) => {
                let preferred_ordering =
                    if self == Self::Min { Ordering::Less } else { Ordering::Greater };
                if compare_values(value, accumulator) == Some(preferred_ordering) {
                    *accumulator = value.clone();
                }
            }
        }
    }
}

/// Adds with the larger of the two scales. `BigDecimal`'s own addition drops the scale of a zero.
fn add_decimals(left: &BigDecimal, right: &BigDecimal) -> BigDecimal {
    (left + right).with_scale(left.fractional_digit_count().max(right.fractional_digit_count()))
}

fn to_decimal(number: &Value) -> Option<BigDecimal> {
    match number.clone().convert(Type::Decimal) {
        Ok(Value::Decimal(decimal)) => Some(decimal),
        _ => None,
    }
}

fn compare_values(left: &Value, right: &Value) -> Option<Ordering> {
    left.order(right).or_else(|| Some(to_decimal(left)?.cmp(&to_decimal(right)?)))
}
