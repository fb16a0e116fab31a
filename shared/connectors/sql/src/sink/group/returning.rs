//! `returning`: reads the stored values of the rows that a sink has written.

use std::sync::OnceLock;

use chunkline_connector::sink::Setup;
use chunkline_core::error::{Error, Result, format_name_suggestion};
use chunkline_core::item::{Column, Row, Type, Value, encode_hash_key, find_name};
use chunkline_database::{
    Access, Database, GeneratedKey, Lookup, LookupResult, Transaction, WritePlan,
};
use chunkline_job::{Ordered, Spanned};
use foldhash::{HashMap, HashMapExt};
use itertools::Itertools;

use crate::sink::SqlSink;
use crate::sink::write_set::select_fields;

#[derive(Default)]
pub(super) struct Returning {
    /// Each new field, and the name of the column that it is read from.
    entries: Vec<(Column, Spanned<String>)>,
    /// Set by `open`, unless `entries` is empty.
    reader: OnceLock<RowReader>,
}

/// Finds each written row by a key: the sink's `key`, a primary key that is written, or a generated key.
pub(super) struct RowReader {
    /// Empty if `generated_key` is set.
    key_fields: Vec<usize>,
    pub generated_key: Option<GeneratedKey>,
    /// `None` if only the generated key is returned, and no trigger can change it.
    lookup: Option<Lookup>,
    field_count: usize,
}

impl Returning {
    /// If the table is missing, a returned column that `sink` does not write becomes its generated key.
    pub async fn new(
        Ordered(entries): Ordered<Spanned<String>>,
        sink: &mut SqlSink,
        setup: &Setup<'_>,
    ) -> Result<Self> {
        let mut returning = Self::default();
        if entries.is_empty() {
            return Ok(returning);
        }
        let table =
            sink.find_table(&mut setup.database.acquire_connection(Access::Read).await?).await?;
        for (field, name) in entries {
            let names =
                setup.input.names().chain(returning.entries.iter().map(|(field, _)| &*field.name));
            if find_name(field.get_ref(), names)?.is_some() {
                let message = format!(
                    "there is already a field `{field}`; give the returned value another name"
                );
                return Err(setup
                    .settings
                    .error(&field, message)
                    .with_code("returning_field_duplicate"));
            }
            let column = match &table {
                Some(table) => {
                    let plan = &table.write_plan;
                    plan.table.columns[find_column(sink, plan, &name)?].column.clone()
                }
                None => find_or_add_created_column(sink, &name)?,
            };
            returning.entries.push((Column { name: field.into_inner(), ..column }, name));
        }
        if let Some(table) = &table {
            returning.create_reader(sink, &table.write_plan, setup.database).await?;
        }
        Ok(returning)
    }

    pub fn iter_fields(&self) -> impl ExactSizeIterator<Item = &Column> {
        self.entries.iter().map(|(field, _)| field)
    }

    /// Returns `None` if the sink returns no field.
    pub fn get_reader(&self) -> Option<&RowReader> {
        self.reader.get()
    }

    /// `sink` must be open.
    pub async fn open(&self, sink: &SqlSink, database: &Database) -> Result<()> {
        if !self.entries.is_empty() {
            let plan = &sink.get_writer()?.1.write_plan;
            _ = self.reader.set(self.create_reader(sink, plan, database).await?);
        }
        Ok(())
    }

    async fn create_reader(
        &self,
        sink: &SqlSink,
        plan: &WritePlan,
        database: &Database,
    ) -> Result<RowReader> {
        let attach_span =
            |error: Error| sink.settings.attach_span_unless_transient(&self.entries[0].1, error);
        let find_field = |column: &usize| plan.targets.iter().position(|target| target == column);
        let key_fields: Vec<usize> = match plan.policy.key.is_empty() {
            true => plan
                .table
                .primary_key
                .iter()
                .map(find_field)
                .collect::<Option<_>>()
                .unwrap_or_default(),
            false => plan.policy.key.clone(),
        };
        let (mut key_columns, mut generated_key) =
            (key_fields.iter().map(|field| plan.targets[*field]).collect_vec(), None);
        if key_fields.is_empty() {
            let mut connection = database.acquire_connection(Access::Read).await?;
            let Some(key) = connection.find_generated_key(plan).await.map_err(attach_span)? else {
                return Err(attach_span(Error::fatal(
                    "`returning` cannot identify the inserted rows; write the table's primary key, give the table an \
                     identity or auto-increment key, or use mode = \"upsert\" with a `key`",
                ))
                .with_code("returning_key_missing"));
            };
            key_columns.push(key.column);
            generated_key = Some(key);
        }

        let columns: Vec<usize> =
            self.entries.iter().map(|(_, name)| find_column(sink, plan, name)).try_collect()?;
        let field_count = columns.len();
        let needs_lookup = generated_key.is_none()
            || plan.can_discard_rows()
            || columns.iter().any(|column| *column != key_columns[0]);
        let lookup = match needs_lookup {
            true => Some(
                Lookup::new(database, &plan.table, key_columns, columns)
                    .await
                    .map_err(attach_span)?,
            ),
            false => None,
        };
        Ok(RowReader { key_fields, generated_key, lookup, field_count })
    }
}

fn find_column(sink: &SqlSink, plan: &WritePlan, name: &Spanned<String>) -> Result<usize> {
    let names = plan.table.columns.iter().map(|target| &*target.column.name);
    find_name(name.get_ref(), names.clone())?.ok_or_else(|| {
        let hint = format_name_suggestion(name.get_ref(), names);
        create_missing_column_error(sink, name, &hint)
    })
}

/// Returns the column `name` of the table that `sink` will create.
fn find_or_add_created_column(sink: &mut SqlSink, name: &Spanned<String>) -> Result<Column> {
    if let Some(index) = find_name(name.get_ref(), sink.columns.names())? {
        return Ok(sink.columns[index].clone());
    }
    if sink.generated_key.get_or_insert_with(|| name.get_ref().clone()).as_str() != name.get_ref() {
        let hint = "the table is missing, and a created one has only one generated column";
        return Err(create_missing_column_error(sink, name, hint));
    }
    Ok(Column::new(name.get_ref(), Type::Integer))
}

fn create_missing_column_error(sink: &SqlSink, name: &Spanned<String>, hint: &str) -> Error {
    let message = format!("`{}` has no column `{name}`; {hint}", sink.table_name);
    sink.settings.error(name, message).with_code("returning_column_missing")
}

impl RowReader {
    /// Returns the key that identifies `row`, whose generated key is `generated_key` if the table has one.
    pub fn get_key(&self, row: &Row, generated_key: Option<&Value>) -> Row {
        match generated_key {
            Some(key) => vec![key.clone()],
            None => select_fields(row, &self.key_fields),
        }
    }

    /// Returns the values of the returned fields for each of `keys`, or an item error.
    pub async fn read_rows(
        &self,
        transaction: &mut Transaction,
        keys: Vec<Row>,
    ) -> Result<Vec<Result<Row>>> {
        let Some(lookup) = &self.lookup else {
            let repeat_key = |mut key: Row| {
                key.resize(self.field_count, key[0].clone());
                Ok(key)
            };
            return Ok(keys.into_iter().map(repeat_key).collect());
        };
        let (mut unique_keys, mut indexes_by_key) = (Vec::new(), HashMap::new());
        let intern_key = |key: Row| {
            *indexes_by_key.entry(encode_hash_key(&key)).or_insert_with(|| {
                unique_keys.push(key);
                unique_keys.len() - 1
            })
        };
        let key_indexes = keys.into_iter().map(intern_key).collect_vec();
        let mut results = Vec::with_capacity(unique_keys.len());
        for keys in unique_keys.chunks(lookup.capacity()) {
            let lookup_result = lookup.find_in_transaction(transaction, keys).await;
            results.extend(lookup_result.map_err(Error::escalate_to_fatal)?);
        }
        let get_row = |index: usize| match &results[index] {
            LookupResult::One(row) => Ok(row.clone()),
            LookupResult::NoMatch => Err(Error::item(
                "`returning` finds no row with the written key; a trigger may have changed it",
            )),
            LookupResult::Multiple => {
                Err(Error::item("`returning` finds more than one row with the written key"))
            }
        };
        Ok(key_indexes.into_iter().map(get_row).collect())
    }
}
