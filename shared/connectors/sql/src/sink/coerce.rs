//! Maps fields to a table's columns, and coerces values to the column types.

use chunkline_core::error::{Error, Result, format_name_suggestion};
use chunkline_core::item::{Column, Merge, Row, Type, Value, find_name};
use chunkline_database::{ConflictPolicy, Table, TableColumn, WriteMode, WritePlan};
use chunkline_expression::Zone;
use itertools::Itertools;

/// Returns the index of the target column in `table` for each of `fields`.
pub fn match_columns(
    fields: &[Column],
    table: &Table,
    policy: &ConflictPolicy,
) -> Result<Vec<usize>> {
    let iter_column_names = || table.columns.iter().map(|target| target.column.name.as_str());
    let mut target_indexes = Vec::new();
    for field @ Column { name, .. } in fields {
        let Some(index) = find_name(name, iter_column_names())? else {
            let hint = format_name_suggestion(name, iter_column_names());
            return Err(Error::fatal(format!(
                "the field `{name}` has no column; add one, or `drop` the field in a map; {hint}"
            ))
            .with_code("sink_column_missing"));
        };
        let target = &table.columns[index];
        let is_written =
            policy.mode != WriteMode::Update || !policy.key.contains(&target_indexes.len());
        let reject_field =
            |reason| Err(Error::fatal(format!("the field `{name}` maps to {reason}")));
        if target.generated && is_written {
            return reject_field("a generated column; `drop` it in a map");
        }
        if target_indexes.contains(&index) {
            return reject_field("the same column as another field");
        }
        field.check_converts_to(target.column.kind)?;
        target_indexes.push(index);
    }

    check_merges(target_indexes.iter().map(|target| &table.columns[*target].column), policy)?;

    let missing_columns = table
        .columns
        .iter()
        .enumerate()
        .filter(|(index, target)| target.required && !target_indexes.contains(index));
    match missing_columns.map(|(_, target)| &target.column.name).join("`, `") {
        names if names.is_empty() || policy.mode == WriteMode::Update => Ok(target_indexes),
        names => Err(Error::fatal(format!(
            "the table needs a value for `{names}`; `set` it in a map, or give it a default"
        ))
        .with_code("sink_required_column_unset")),
    }
}

/// Returns the name of the setting for `merge`. The name is part of `Sink::identity`, which ledgers store.
pub fn get_setting_name(merge: Merge) -> &'static str {
    match merge {
        Merge::Add => "add",
        Merge::Min => "min",
        Merge::Max => "max",
    }
}

/// Checks that each of `columns`, given in field order, has a type that its field's merge supports.
pub fn check_merges<'a>(
    columns: impl Iterator<Item = &'a Column>,
    policy: &ConflictPolicy,
) -> Result<()> {
    for (Column { name, kind, .. }, merge) in columns.zip(&policy.merges) {
        let Some(merge) = *merge else { continue };
        let expected_type = match (merge, kind) {
            (_, Type::Integer | Type::Decimal | Type::Float) => continue,
            (Merge::Add, _) => "a number",
            (_, Type::Date | Type::Time | Type::Timestamp | Type::Instant) => continue,
            _ => "a number, date or time",
        };
        let setting = get_setting_name(merge);
        return Err(Error::fatal(format!(
            "the column `{name}` is of type {kind}, and `{setting}` needs {expected_type}"
        ))
        .with_code("sink_merge_type_invalid"));
    }
    Ok(())
}

/// The inputs of a coercion other than the value and its target column.
#[derive(Clone)]
pub struct CoercionContext {
    /// For each field, whether it is copied and not computed.
    pub is_copied: Vec<bool>,
    /// For each field, whether its values are dynamically typed, as those from a JSON response are.
    pub is_untyped: Vec<bool>,
    pub has_file_source: bool,
    /// The zone in which an instant and a zoneless time convert to each other.
    pub zone: Zone,
}

/// Whether converting a value of type `from` to `to` depends on a time zone.
pub fn needs_zone(from: Type, to: Type) -> bool {
    matches!(
        (from, to),
        (Type::Instant, Type::Timestamp | Type::Date | Type::Time)
            | (Type::Timestamp | Type::Date, Type::Instant)
    )
}

/// Converts an instant to a zoneless time in `zone`, or the reverse.
fn apply_zone(value: Value, zone: Zone) -> Value {
    match value {
        Value::Instant(instant) => Value::Timestamp(zone.to_local(instant.naive_utc())),
        Value::Timestamp(local) => zone.to_utc(local).and_utc().into(),
        Value::Date(date) => zone.to_utc(date.into()).and_utc().into(),
        value => value,
    }
}

/// Coerces each value of `row` to its column's type. A computed number is rounded to the column's scale, and a copied
/// exact number that would be rounded is an error.
pub fn coerce_row(write_plan: &WritePlan, context: &CoercionContext, row: &mut Row) -> Result<()> {
    let ConflictPolicy { mode, key, merges, .. } = &write_plan.policy;
    for (index, (value, target)) in row.iter_mut().zip(write_plan.columns()).enumerate() {
        let Column { name, kind, .. } = &target.column;
        let is_copied = context.is_copied[index];
        if needs_zone(value.kind(), *kind) {
            *value = apply_zone(std::mem::take(value), context.zone);
        }
        let coerced_value = match merges[index] {
            Some(merge) => coerce_merge_operand(std::mem::take(value), merge, target, is_copied),
            // A rounded key would match a different row.
            None if *mode == WriteMode::Update && key.contains(&index) => {
                convert_lossless(std::mem::take(value), target)
            }
            None if value.kind() == *kind && !target.exceeds_scale(value) => continue,
            None if *kind == Type::Json && context.is_untyped[index] && is_plain_string(value) => {
                Ok(Value::Json(value.to_json()))
            }
            None if value.kind() == Type::Text && context.has_file_source => {
                let parsed_value = std::mem::take(value).convert(*kind);
                let parsed_value = parsed_value.map_err(|error| add_file_hint(error, *kind));
                parsed_value.and_then(|parsed_value| convert_value(parsed_value, target, is_copied))
            }
            None => convert_value(std::mem::take(value), target, is_copied),
        };
        *value = coerced_value.map_err(|error| error.at(format!("column `{name}`")))?;
    }
    match key.iter().find(|index| row[**index].is_null()) {
        Some(null_index) => {
            Err(Error::item(format!("the key `{}` is null", write_plan.column(*null_index).name)))
        }
        None => Ok(()),
    }
}

/// Whether `value` is text to store as a JSON string: it is not valid JSON, and does not start with `{` or `[`. Text
/// that starts with one of those must parse as JSON.
fn is_plain_string(value: &Value) -> bool {
    matches!(value, Value::Text(text) if !text.trim_start().starts_with(['{', '[']) && Value::parse(text, Type::Json).is_err())
}

/// Adds a hint to `error`: only the file source parses file-specific formats, and only for fields in `types`.
fn add_file_hint(error: Error, kind: Type) -> Error {
    match kind {
        Type::Instant => {
            Error::item(format!("{error}; a file needs `types` and `time_zone` for it"))
        }
        Type::Integer | Type::Float | Type::Decimal | Type::Date | Type::Timestamp => Error::item(
            format!("{error}; to parse other formats, list the field in the file source's `types`"),
        ),
        _ => error,
    }
}

fn convert_value(value: Value, target: &TableColumn, is_copied: bool) -> Result<Value> {
    let kind = target.column.kind;
    match value {
        Value::Integer(_) | Value::Decimal(_) if is_copied && kind == Type::Float => {
            convert_to_float_exactly(value, target)
        }
        _ if is_copied && kind.is_number() && value.kind() != Type::Float => {
            convert_lossless(value, target)
        }
        Value::Json(_) if kind == Type::Other => target.convert_json_array(value)?.convert(kind),
        _ => Ok(target.round_to_scale(value.convert(kind)?)),
    }
}

/// Converts `number` to a float. Fails unless `number` equals the float's shortest decimal representation, as 19.99
/// does.
fn convert_to_float_exactly(number: Value, target: &TableColumn) -> Result<Value> {
    let float_value = number.clone().convert(Type::Float)?;
    let stored_value = match float_value {
        Value::Float(float) if target.is_single_precision() => (float as f32).to_string(),
        _ => float_value.to_string(),
    };
    let exact_value = number.convert(Type::Decimal)?;
    if Value::parse(&stored_value, Type::Decimal)
        .is_ok_and(|stored_value| stored_value == exact_value && !target.would_round(&exact_value))
    {
        return Ok(float_value);
    }
    Err(Error::item(format!("{exact_value} would be rounded to fit a float column")))
}

fn coerce_merge_operand(
    value: Value,
    merge: Merge,
    target: &TableColumn,
    is_copied: bool,
) -> Result<Value> {
    let value = match (merge, value) {
        // Zero and null both leave the sum unchanged, but the database checks NOT NULL before it adds.
        (Merge::Add, Value::Null) if !target.nullable => {
            Value::Integer(0).convert(target.column.kind)?
        }
        // A total of rounded partial sums would depend on the chunk size.
        (Merge::Add, value) => convert_lossless(value, target)?,
        (_, value) => convert_value(value, target, is_copied)?,
    };
    match value {
        Value::Float(number) if number.is_finite() => Ok(value),
        Value::Float(_) | Value::Other(_) => {
            Err(Error::item(format!("{value} cannot be accumulated")))
        }
        _ => Ok(value),
    }
}

fn convert_lossless(value: Value, target: &TableColumn) -> Result<Value> {
    let value = value.convert_exactly(target.column.kind)?;
    match target.scale.filter(|_| target.would_round(&value)) {
        Some(scale) => Err(Error::item(format!("{value} would be rounded to {scale} places"))),
        None => Ok(value),
    }
}
