//! The `lookup` processor: finds the unique table row that matches an item's `on` fields, and copies its `take` columns
//! into the item.

use async_trait::async_trait;
use chunkline_connector::processor::{Context, FieldOrigin, Outcome, Processor, Setup};
use chunkline_core::bisection::Bisection;
use chunkline_core::error::{Class, Error, Result, format_name_suggestion};
use chunkline_core::item::{Column, Columns, Row, Value, encode_hash_key, find_name};
use chunkline_core::retry::retry_transient;
use chunkline_database::{self as database, Access, Database, LookupResult, TableName};
use chunkline_job::{Ordered, Spanned};
use foldhash::{HashMap, HashMapExt};
use itertools::Itertools;
use schemars::JsonSchema;
use serde::Deserialize;

/// Sets fields from the one row of a table that other fields match.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Options {
    /// A table in the ledger's database: `name` or `schema.name`.
    table: Spanned<TableName>,
    /// `column = "field"`: all must be equal.
    on: Ordered<Spanned<String>>,
    /// `field = "column"`: the field is added or replaced.
    take: Ordered<Spanned<String>>,
    /// `field = value`: what an item takes if no row matches. The other fields of `take` are then null. Without this
    /// setting, such an item fails.
    #[schemars(with = "Option<Ordered<DefaultSchema>>")]
    default: Option<Ordered<toml::Value>>,
}

#[derive(JsonSchema)]
#[schemars(untagged)]
#[expect(dead_code, reason = "only its schema is used")]
enum DefaultSchema {
    Text(String),
    Number(f64),
    Bool(bool),
}

struct Lookup {
    name: TableName,
    table: database::Lookup,
    /// Each column to match, and the index of the field that it must equal.
    on: Vec<(Column, usize)>,
    /// The index of the output field for each column in `take`.
    target_indexes: Vec<usize>,
    /// The value of each field in `take` for an item that matches no row.
    default_row: Option<Row>,
    columns: Columns,
}

pub(crate) async fn build_processor(
    setup: &Setup<'_>,
    database: &Database,
) -> Result<Box<dyn Processor>> {
    let Setup { settings, input, .. } = *setup;
    let Options { table: name, on: Ordered(on_entries), take: Ordered(take_entries), default } =
        settings.parse()?;
    if on_entries.is_empty() || take_entries.is_empty() {
        return Err(settings
            .table_error("a lookup needs a column in `on` and a field in `take`")
            .with_code("lookup_settings_empty"));
    }
    let table =
        database.acquire_connection(Access::Read).await?.describe_table(name.get_ref()).await?;
    let table = table.ok_or_else(|| {
        settings
            .error(&name, format!("there is no table `{name}` in {database}"))
            .with_code("lookup_table_not_found")
    })?;
    let find_column = |column: &Spanned<String>| {
        let iter_column_names =
            || table.columns.iter().map(|table_column| table_column.column.name.as_str());
        let column_index = find_name(column.get_ref(), iter_column_names())
            .map_err(|error| settings.error(column, error))?;
        column_index.map(|index| (index, table.columns[index].column.clone())).ok_or_else(|| {
            let hint = format_name_suggestion(column.get_ref(), iter_column_names());
            settings.error(column, format!("`{name}` has no column `{column}`; {hint}"))
        })
    };

    let (mut key_columns, mut on) = (Vec::new(), Vec::new());
    for (column, field) in &on_entries {
        let (column_index, column) = find_column(column)?;
        let field_index =
            input.position(field.get_ref()).map_err(|error| settings.error(field, error))?;
        input[field_index]
            .check_converts_to(column.kind)
            .map_err(|error| settings.error(field, error))?;
        key_columns.push(column_index);
        on.push((column, field_index));
    }

    let (mut take_columns, mut fields) = (Vec::new(), Vec::new());
    for (field, column) in &take_entries {
        let (column_index, column) = find_column(column)?;
        take_columns.push(column_index);
        fields.push((field, Column { name: field.get_ref().clone(), ..column }));
    }
    let taken_fields = fields.iter().map(|(_, field)| field.clone()).collect();
    let default_row =
        default.map(|default| build_default_row(setup, default, &taken_fields)).transpose()?;
    let (columns, target_indexes) = setup.extend_columns(fields)?;

    let table = database::Lookup::new(database, &table, key_columns, take_columns).await;
    let table = table.map_err(|error| {
        settings.attach_span_unless_transient(&name, error.at("cannot look up rows"))
    })?;
    Ok(Box::new(Lookup {
        name: name.into_inner(),
        table,
        on,
        target_indexes,
        default_row,
        columns,
    }))
}

/// Converts the entries of `default` to a row of `taken_fields`.
fn build_default_row(
    setup: &Setup<'_>,
    default: Ordered<toml::Value>,
    taken_fields: &Columns,
) -> Result<Row> {
    let mut row = vec![Value::Null; taken_fields.len()];
    for (field, value) in default.0 {
        let create_error = |error: Error| {
            setup.settings.error(&field, error.at("`default`")).with_code("lookup_default_invalid")
        };
        let index = taken_fields.position(field.get_ref()).map_err(create_error)?;
        let value = match value {
            toml::Value::String(text) => Value::from(text),
            toml::Value::Integer(number) => number.into(),
            toml::Value::Float(number) => number.into(),
            toml::Value::Boolean(is_true) => Value::Bool(is_true),
            toml::Value::Datetime(datetime) => datetime.to_string().into(),
            _ => return Err(create_error(Error::fatal("expected a single value"))),
        };
        row[index] = value.convert_exactly(taken_fields[index].kind).map_err(create_error)?;
    }
    Ok(row)
}

impl Lookup {
    /// Returns the lookup key of `row`, converted to the types of the `on` columns.
    fn build_key(&self, row: &Row) -> Result<Row> {
        let convert_field = |(column, field): &(Column, usize)| match &row[*field] {
            Value::Null if self.default_row.is_none() => Err(Error::item("null matches nothing")),
            value => value.clone().convert_exactly(column.kind),
        };
        self.on.iter().map(convert_field).collect()
    }

    /// Returns the unique matching row for each of `keys`. A key that the database cannot convert to its column's type
    /// is isolated by bisection.
    async fn find_matches(&self, keys: &[Row]) -> Result<Vec<Result<Row>>> {
        let mut bisection = Bisection::new(keys, self.table.capacity());
        let mut matches = Vec::with_capacity(keys.len());
        while let Some(key_batch) = bisection.pop_batch() {
            match retry_transient("look up rows", || self.table.find(key_batch)).await {
                Ok(results) => matches.extend(results.into_iter().map(|result| match result {
                    LookupResult::One(row) => Ok(row),
                    LookupResult::NoMatch => {
                        self.default_row.clone().ok_or_else(|| Error::item("no row matches"))
                    }
                    LookupResult::Multiple => Err(Error::item("more than one row matches")),
                })),
                Err(error) if error.class() != Class::Item => {
                    return Err(error.at(format!("cannot look up rows of `{}`", self.name)));
                }
                Err(error) => {
                    if !bisection.split_batch(key_batch) {
                        matches.push(Err(error));
                    }
                }
            }
        }
        Ok(matches)
    }

    fn build_outcome(&self, mut row: Row, match_result: Result<Row>) -> Outcome {
        match match_result {
            Ok(matched_row) => {
                row.resize(self.columns.len(), Value::Null);
                self.target_indexes
                    .iter()
                    .zip(matched_row)
                    .for_each(|(target, value)| row[*target] = value);
                Outcome::Keep(row)
            }
            Err(error) => {
                let values = self.on.iter().map(|(column, field)| match &row[*field] {
                    Value::Null => format!("{} = null", column.name),
                    value => format!("{} = {}", column.name, value.excerpt()),
                });
                Outcome::Reject(format!(
                    "looking up {} in `{}`: {error}",
                    values.format(" and "),
                    self.name
                ))
            }
        }
    }
}

#[async_trait]
impl Processor for Lookup {
    fn columns(&self) -> &Columns {
        &self.columns
    }

    fn get_field_origin(&self, field: usize) -> Option<FieldOrigin> {
        Some(if self.target_indexes.contains(&field) {
            FieldOrigin::Copied
        } else {
            FieldOrigin::Input(field)
        })
    }

    fn list_field_inputs(&self, _field: usize) -> Option<Vec<usize>> {
        Some(self.on.iter().map(|(_, input)| *input).collect())
    }

    async fn process(&self, rows: Vec<Row>, _: Context<'_>) -> Result<Vec<Outcome>> {
        let (mut keys, mut key_indexes) = (Vec::new(), HashMap::new());
        let mut intern_key = |values: Row| {
            *key_indexes.entry(encode_hash_key(&values)).or_insert_with(|| {
                keys.push(values);
                keys.len() - 1
            })
        };
        let row_key_indexes =
            rows.iter().map(|row| self.build_key(row).map(&mut intern_key)).collect_vec();
        let matches = self.find_matches(&keys).await?;
        let match_results =
            row_key_indexes.into_iter().map(|key_index| matches[key_index?].clone());
        Ok(Outcome::within_limit(
            rows.into_iter()
                .zip(match_results)
                .map(|(row, result)| self.build_outcome(row, result)),
        ))
    }
}
