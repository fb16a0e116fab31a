//! The temporary table of the keys that a publication keeps, and the conversion of source keys to sink keys.

use chunkline_connector::processor::FieldOrigin;
use chunkline_core::error::{Class, Result};
use chunkline_core::item::{Columns, Key, Row, Value};
use chunkline_database::{RowScope, TemporaryIndex, Transaction, WritePlan};
use chunkline_ledger::ChunkStepDefinition;
use itertools::Itertools;

use super::SqlSink;
use super::publish::PublishingSink;
use super::write_set::select_fields;

/// A set of sink keys, which the database compares by the types and collations of their columns.
pub(super) struct KeySet {
    pub table: WritePlan,
    pub is_empty: bool,
}

impl KeySet {
    pub async fn create(
        transaction: &mut Transaction,
        name: &str,
        write_plan: &WritePlan,
    ) -> Result<Self> {
        let (key, index) = (&write_plan.policy.key, TemporaryIndex::NonUnique);
        let table = transaction.create_temporary_table(name, write_plan, key, index).await?;
        Ok(Self { table, is_empty: true })
    }

    /// Adds `keys`, skipping any that is invalid for the key columns, since no stored row can have such a key.
    pub async fn add_keys(&mut self, transaction: &mut Transaction, keys: &[Row]) -> Result<()> {
        let keys = keys.iter().collect_vec();
        let mut pending_batches = vec![&keys[..]];
        while let Some(keys) = pending_batches.pop().filter(|keys| !keys.is_empty()) {
            transaction.execute_script("SAVEPOINT unadded").await?;
            match transaction.write(&self.table, keys).await {
                Ok(_) => self.is_empty = false,
                Err(error) if error.class() == Class::Item => {
                    transaction.execute_script("ROLLBACK TO unadded").await?;
                    if keys.len() > 1 {
                        pending_batches.extend(<[_; 2]>::from(keys.split_at(keys.len() / 2)));
                    }
                }
                Err(error) => return Err(error),
            }
            transaction.execute_script("RELEASE SAVEPOINT unadded").await?;
        }
        transaction.truncate_staging_table(&self.table).await
    }
}

impl SqlSink {
    /// Returns, for each field of `key`, the index of the value in a source key that it copies. Returns `None` if a
    /// field is not such a copy. `key_name` and `columns` are the source's.
    pub(super) fn map_source_key(
        &self,
        key: &[usize],
        key_name: &str,
        columns: &Columns,
    ) -> Option<Vec<usize>> {
        let find_index = |field: &usize| match self.origins[*field] {
            FieldOrigin::Input(column) if self.get_publish_settings().has_sql_source => {
                key_name.split(", ").position(|name| name == columns[column].name)
            }
            _ => None,
        };
        key.iter()
            .map(find_index)
            .collect::<Option<Vec<_>>>()
            .filter(|list| list.iter().all_unique())
    }
}

impl PublishingSink<'_> {
    /// Converts `source_keys` to values of the fields in `key`, and omits those that no stored row can have. Returns
    /// `None` if there are source keys and the sink keys cannot be derived from them.
    pub(super) fn convert_source_keys(
        &self,
        key: &[usize],
        definition: &ChunkStepDefinition,
        source_keys: &[Key],
    ) -> Option<Vec<Row>> {
        if source_keys.is_empty() {
            return Some(Vec::new());
        }
        let indexes = self.sink.map_source_key(key, &definition.key_name, &definition.columns)?;
        let convert_key = |source_key: &Key| {
            let mut row = vec![Value::Null; self.sink.fields.len()];
            for (field, index) in key.iter().zip(&indexes) {
                // The key of a SQLite source has its stored type, and the field has the declared type.
                let value = &source_key.0[*index];
                let typed_value = value.clone().convert(self.sink.fields[*field].kind);
                row[*field] = typed_value.unwrap_or_else(|_| value.clone());
            }
            self.table.coerce_row(&mut row).ok().map(|()| select_fields(&row, key))
        };
        Some(source_keys.iter().filter_map(convert_key).collect())
    }

    /// Deletes `missing_rows`, and returns their number.
    pub(super) async fn delete_rows(
        &self,
        transaction: &mut Transaction,
        missing_rows: &RowScope,
    ) -> Result<u64> {
        let result = transaction.delete_rows(missing_rows, &self.table.write_plan).await;
        result.map_err(|error| match error.class() {
            Class::Transient => error,
            _ => error
                .escalate_to_fatal()
                .at(format!("cannot delete the missing rows of `{}`", self.table.name))
                .with_code("sink_delete_failed"),
        })
    }

    pub(super) fn describe_postponed_deletion(&self) -> String {
        format!(
            "no rows are deleted from `{}` until the failed items are retried, since their sink keys are not known",
            self.table.name
        )
    }
}
