//! Aggregating inside the database, with the same results as [`Aggregation::group`].

use std::slice;

use chunkline_core::item::{Aggregation, Column, Group, Merge, Row, Type, Value};
use itertools::Itertools;

use crate::{Relation, Select};

/// The limit on the magnitude of a float that the database aggregates. Smaller values cannot overflow a sum in a table
/// of any size. This matters because overflow handling differs between databases.
const MAX_FLOAT_MAGNITUDE: f64 = 1e290;

impl Relation {
    /// Returns the reason why the database cannot compute `aggregation` exactly, or `None` if it can.
    pub fn check_pushdown(&self, aggregation: &Aggregation) -> Option<String> {
        let measured_fields = aggregation.measures.iter().filter_map(|measure| measure.field);
        let is_inexact = |index: &usize| {
            self.unordered_columns.contains(index) && !is_grouped_as_text(self.columns[*index].kind)
        };
        if let Some(index) = measured_fields.chain(aggregation.group_by.clone()).find(is_inexact) {
            return Some(format!(
                "the database does not compute with `{}` as it is read",
                self.columns[index].name
            ));
        }
        aggregation.measures.iter().find_map(|measure| {
            let Column { name, kind, .. } = &self.columns[measure.field?];
            match (self.dialect.dynamic_typing(), kind) {
                (_, Type::Any) => Some(format!("the type of `{name}` is not known")),
                (_, Type::Bool | Type::Integer | Type::Float) => None,
                (Some(_), _) => Some(format!("SQLite has no {kind} type to compute `{name}` in")),
                _ => None,
            }
        })
    }

    /// Selects each group's key, its row count, and three values for each measure of a field: the minimum, the maximum
    /// and the result. A value that cannot be aggregated, such as NaN or text among numbers, appears as the minimum or
    /// the maximum.
    pub fn select_groups(&self, aggregation: &Aggregation) -> Select<'_> {
        let format_key_column =
            |key: &usize| (self.dialect.format_grouped_column(self, *key), self.columns[*key].kind);
        let mut select_list = aggregation.group_by.iter().map(format_key_column).collect_vec();
        select_list.push(("count(*)".to_owned(), Type::Integer));
        for measure in &aggregation.measures {
            let Some(field) = measure.field else { continue };
            let (value, kind) =
                (self.dialect.format_measured_column(self, field), measure.column.kind);
            let format_aggregate = |function, kind| (format!("{function}({value})"), kind);
            let result = match measure.merge {
                Merge::Add if kind == Type::Integer => format_aggregate("sum", Type::Decimal),
                Merge::Add => format_aggregate("sum", kind),
                Merge::Min => format_aggregate("min", kind),
                Merge::Max => format_aggregate("max", kind),
            };
            select_list.extend([
                format_aggregate("min", kind),
                format_aggregate("max", kind),
                result,
            ]);
        }
        let (select_list, kinds): (Vec<_>, _) = select_list.into_iter().unzip();
        self.select_expressions(&select_list.join(", "), kinds)
    }

    /// Reads a row of [`Self::select_groups`]. Returns `None` if its group has a value that the database cannot
    /// aggregate exactly.
    pub fn decode_group(&self, aggregation: &Aggregation, row: Row) -> Option<Group> {
        let mut values = row.into_iter();
        let mut key = values.by_ref().take(aggregation.group_by.len()).collect_vec();
        if let Some(typing) = self.dialect.dynamic_typing() {
            for (value, index) in key.iter_mut().zip(&aggregation.group_by) {
                typing
                    .restore_types(slice::from_mut(value), slice::from_ref(&self.columns[*index]));
            }
        }
        // The database distinguishes longer values only by their first `max_length` bytes.
        if let Some(max_length) = self.dialect.max_sort_length()
            && key.iter().any(|value| value.size() > max_length)
        {
            return None;
        }
        let Value::Integer(row_count) = values.next()? else { return None };

        let mut measures = Vec::new();
        for measure in &aggregation.measures {
            let Some(field) = measure.field else {
                measures.push(row_count.into());
                continue;
            };
            let (min, max, result) = values.next_tuple()?;
            if ![min, max]
                .iter()
                .all(|extremum| self.is_aggregatable(extremum, self.columns[field].kind))
            {
                return None;
            }
            let kind = measure.column.kind;
            measures.push(match result {
                // A sum that overflows 64 bits stays a decimal.
                Value::Decimal(_) if kind == Type::Integer => {
                    result.clone().convert(kind).unwrap_or(result)
                }
                _ => self.is_aggregatable(&result, kind).then_some(result)?,
            });
        }
        Some(Group { key, measures, row_count: row_count.cast_unsigned() })
    }

    fn is_aggregatable(&self, value: &Value, kind: Type) -> bool {
        match (value, kind) {
            (Value::Null, _) | (Value::Integer(0 | 1), Type::Bool) => true,
            (Value::Float(number), Type::Float) => number.abs() < MAX_FLOAT_MAGNITUDE,
            // A sum that overflows its type saturates at the type's limit.
            (Value::Decimal(number), Type::Decimal) => self
                .dialect
                .max_decimal_digits()
                .is_none_or(|max_digits| number.digits() < max_digits),
            _ => value.kind() == kind,
        }
    }
}

pub(crate) fn is_grouped_as_text(kind: Type) -> bool {
    matches!(kind, Type::Text | Type::Json | Type::Other)
}
