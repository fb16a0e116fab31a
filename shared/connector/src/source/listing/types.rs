//! Infers the types of a listing's columns, and converts its values to them.

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Column, Columns, Row, Type, Value, new_row};

use super::Listing;

impl Listing {
    /// Gives each untyped column the type that it has in `recorded_columns`, the columns that the step started with.
    pub fn restore_types(&mut self, recorded_columns: &Columns) {
        for column in self.columns.0.iter_mut().filter(|column| column.kind == Type::Any) {
            if let Ok(index) = recorded_columns.position(&column.name) {
                column.kind = recorded_columns[index].kind;
            }
        }
    }

    /// Infers the type of each untyped column from the first page that has records, which it fetches if necessary.
    pub async fn infer_types(&mut self) -> Result<()> {
        if self.find_page(1).await?.is_none() {
            self.fetch_pages(Some(1), None).await?;
        }
        let Some((_, records)) = self.find_page(1).await? else {
            let message = "the listing is empty, so the types of the table to create cannot be inferred; set `types`";
            return Err(Error::fatal(message).with_code("listing_types_unknown"));
        };
        let rows = records.iter().map(|record| self.parse_record(record));
        let rows = rows.collect::<Result<Vec<_>>>()?;
        for (index, column) in self.columns.0.iter_mut().enumerate() {
            if column.kind != Type::Any {
                continue;
            }
            if rows.iter().all(|row| row[index].is_err()) {
                rows[0][index].clone().map_err(Error::escalate_to_fatal)?;
            }
            let values = rows.iter().flat_map(|row| &row[index]).filter(|value| !value.is_null());
            column.kind = values.map(detect_type).reduce(unify_types).unwrap_or(Type::Text);
        }
        Ok(())
    }

    /// Converts `values` to the columns' types. Returns the row, or the error message that fails the item.
    pub(super) fn convert_values(&self, values: Vec<Result<Value>>) -> Result<Row, String> {
        let mut row = new_row(values.len());
        let columns = self.columns.iter().zip(self.source.columns().iter());
        for (value, (Column { name, kind, .. }, declared_column)) in values.into_iter().zip(columns)
        {
            let value = value.map_err(|error| error.to_string())?;
            if declared_column.kind == Type::Any && !fits_inferred_type(&value, *kind) {
                let message = format!(
                    "the field `{name}` has the {} {}, but its type was inferred as {kind}; set it in \
                     `types`, and alter its column",
                    detect_type(&value),
                    value.excerpt()
                );
                return Err(Error::item(message).with_code("listing_type_conflict").to_string());
            }
            row.push(
                convert_value(value, *kind)
                    .map_err(|error| format!("the field `{name}`: {error}"))?,
            );
        }
        Ok(row)
    }
}

pub(super) fn convert_value(value: Value, kind: Type) -> Result<Value> {
    match (&value, kind) {
        (Value::Null, _) | (_, Type::Any) => Ok(value),
        (Value::Text(_), Type::Text) => Ok(value),
        (Value::Text(_), Type::Json) => Ok(Value::Json(value.to_json())),
        // Many APIs send an empty string for a missing number or time.
        (Value::Text(text), _) if text.is_empty() => Ok(Value::Null),
        _ => value.convert_exactly(kind),
    }
}

/// Returns the type of `value`. Text that parses as an ISO 8601 date or timestamp gets that type. Numeric text stays
/// text, since it may be a code with leading zeros.
pub(super) fn detect_type(value: &Value) -> Type {
    let Value::Text(text) = value else { return value.kind() };
    let candidates: &[Type] = match text.len() {
        10 => &[Type::Date],
        16.. => &[Type::Instant, Type::Timestamp],
        _ => &[],
    };
    let is_valid = |kind: &Type| Value::parse(text, *kind).is_ok_and(|time| time.kind() == *kind);
    candidates.iter().copied().find(is_valid).unwrap_or(Type::Text)
}

/// Returns the narrowest type that holds the values of both types unchanged.
fn unify_types(left: Type, right: Type) -> Type {
    use Type::*;
    match (left, right) {
        _ if left == right => left,
        (Integer | Decimal, Integer | Decimal) => Decimal,
        (Text | Date | Timestamp | Instant, Text | Date | Timestamp | Instant) => Text,
        _ => Json,
    }
}

fn fits_inferred_type(value: &Value, kind: Type) -> bool {
    kind == Type::Any
        || value.is_null()
        || value.kind() == kind
        || unify_types(detect_type(value), kind) == kind
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_fits_an_inferred_type_only_if_it_is_stored_unchanged() {
        for (json, kind, expected) in [
            ("1", Type::Decimal, true),
            ("1.5", Type::Integer, false),
            ("\"007\"", Type::Integer, false),
            ("true", Type::Integer, false),
            ("7", Type::Text, false),
            ("\"2026-01-02\"", Type::Text, true),
            ("\"2026-01-02\"", Type::Instant, false),
            ("\"2026-01-02T03:04:05Z\"", Type::Instant, true),
            ("\"2026-01-02T03:04:05Z\"", Type::Timestamp, false),
            ("\"2026-01-02T03:04:05\"", Type::Date, false),
            ("\"a\"", Type::Json, true),
            ("null", Type::Bool, true),
        ] {
            let value = Value::from_json(json).unwrap();
            assert_eq!(fits_inferred_type(&value, kind), expected, "{json} as {kind}");
        }
    }
}
