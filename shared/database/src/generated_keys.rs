//! Inserting rows in bulk, and finding the key that the database generated for each.
//!
//! No database promises that RETURNING lists rows in the order of their insertion, and MySQL does not promise that one
//! statement's keys are consecutive. Neither is assumed here.

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Row, Value};
use itertools::Itertools;

use crate::{Connection, Transaction, WritePlan, WriteResult, arguments};

/// Each batch costs about eight round trips, but a larger batch is more likely to be retried because another session
/// inserts and commits a row within its key range.
const MAX_BATCH_ROWS: usize = 1000;

/// A column that identifies the inserted rows, and whose values the database generates.
#[derive(Debug, Clone)]
pub struct GeneratedKey {
    /// The column's index in the table.
    pub column: usize,
    strategy: KeyStrategy,
}

#[derive(Debug, Clone)]
pub(crate) enum KeyStrategy {
    /// `query` returns `$1` new keys, separated by commas. They are inserted with the rows.
    Preallocated { query: String },
    /// Keys increase in the order of insertion. `last_key_query` returns the key of a single-row INSERT, or null if
    /// none was generated since `reset_statement`.
    Counter { reset_statement: Option<&'static str>, last_key_query: &'static str },
}

impl GeneratedKey {
    /// Returns `None` if `write` supplies the values of the column `name`.
    pub(crate) fn for_column(write: &WritePlan, name: &str, strategy: KeyStrategy) -> Option<Self> {
        let column = write.table.columns.iter().position(|target| target.column.name == name)?;
        (!write.targets.contains(&column)).then_some(Self { column, strategy })
    }
}

impl Connection {
    /// Returns a generated key of the table that `write` does not supply, if there is one.
    pub async fn find_generated_key(&mut self, write: &WritePlan) -> Result<Option<GeneratedKey>> {
        self.get_url().writer()?.find_generated_key(self, write).await
    }
}

impl Transaction {
    /// Like [`Self::write`] for an insert, but also returns the value of `key` for each of `rows`.
    pub async fn insert_returning_keys(
        &mut self,
        write: &WritePlan,
        key: &GeneratedKey,
        rows: &[&Row],
    ) -> Result<(WriteResult, Vec<Value>)> {
        let kind = write.table.columns[key.column].column.kind;
        match &key.strategy {
            KeyStrategy::Preallocated { query } => {
                let records: Vec<(String,)> =
                    self.fetch(query, &arguments![rows.len() as i64]).await?;
                let texts = records.iter().flat_map(|(list,)| list.split(','));
                let keys: Vec<Value> = texts.map(|text| Value::parse(text, kind)).try_collect()?;
                Ok((self.insert_with_keys(write, key.column, rows, &keys).await?, keys))
            }
            KeyStrategy::Counter { reset_statement, last_key_query } => {
                let (reset_statement, column) = (*reset_statement, key.column);
                let counter = CounterInsert { write, column, reset_statement, last_key_query };
                let keys = counter.insert_rows(self, rows).await?;
                let keys = keys.into_iter().map(|key| Value::Integer(key).convert(kind));
                Ok((WriteResult::Complete, keys.try_collect()?))
            }
        }
    }

    async fn insert_with_keys(
        &mut self,
        write: &WritePlan,
        column: usize,
        rows: &[&Row],
        keys: &[Value],
    ) -> Result<WriteResult> {
        let mut write = write.clone();
        write.targets.push(column);
        write.policy.merges.push(None);
        let keyed_rows: Vec<Row> = (rows.iter().zip_eq(keys))
            .map(|(row, key)| row.iter().chain([key]).cloned().collect())
            .collect();
        self.write(&write, &keyed_rows.iter().collect_vec()).await
    }
}

/// An insert with [`KeyStrategy::Counter`].
struct CounterInsert<'a> {
    write: &'a WritePlan,
    column: usize,
    reset_statement: Option<&'static str>,
    last_key_query: &'static str,
}

impl CounterInsert<'_> {
    /// Inserts `rows` in batches. A batch whose keys are ambiguous is rolled back and retried at half the size.
    async fn insert_rows(&self, transaction: &mut Transaction, rows: &[&Row]) -> Result<Vec<i64>> {
        let (mut keys, mut batch_size) = (Vec::with_capacity(rows.len()), MAX_BATCH_ROWS);
        while keys.len() < rows.len() {
            let batch = &rows[keys.len()..rows.len().min(keys.len() + batch_size)];
            transaction.execute_script("SAVEPOINT key_batch").await?;
            let batch_keys = self.insert_batch(transaction, batch).await?;
            if batch_keys.len() == batch.len() {
                keys.extend(batch_keys);
                batch_size = MAX_BATCH_ROWS.min(2 * batch_size);
            } else {
                transaction.execute_script("ROLLBACK TO key_batch").await?;
                batch_size = batch.len() / 2;
            }
            transaction.execute_script("RELEASE SAVEPOINT key_batch").await?;
        }
        Ok(keys)
    }

    /// Inserts `rows`, using single-row statements for the first and last rows to obtain their keys. Returns the
    /// table's keys in that inclusive range, which contains the key of every inserted row. If exactly `rows.len()` keys
    /// are returned, they are the keys of `rows`, in order.
    async fn insert_batch(&self, transaction: &mut Transaction, rows: &[&Row]) -> Result<Vec<i64>> {
        let first_key = self.insert_row(transaction, rows[0]).await?;
        let [_, middle_rows @ .., last_row] = rows else { return Ok(vec![first_key]) };
        if middle_rows.is_empty() {
            return Ok(vec![first_key, self.insert_row(transaction, last_row).await?]);
        }
        transaction.write(self.write, middle_rows).await?;
        let last_key = self.insert_row(transaction, last_row).await?;

        let table = &self.write.table;
        let column = table.dialect.quote(&table.columns[self.column].column.name);
        let sql = format!(
            "SELECT {} FROM {} WHERE {column} BETWEEN {first_key} AND {last_key} ORDER BY {column} LIMIT {}",
            table.dialect.cast_to_integer(&column),
            table.sql,
            rows.len() + 1
        );
        Ok(transaction.fetch::<(i64,)>(&sql, &[]).await?.into_iter().map(|(key,)| key).collect())
    }

    async fn insert_row(&self, transaction: &mut Transaction, row: &Row) -> Result<i64> {
        if let Some(statement) = self.reset_statement {
            transaction.execute_script(statement).await?;
        }
        transaction.write(self.write, &[row]).await?;
        let record = transaction.fetch::<(Option<i64>,)>(self.last_key_query, &[]).await?.pop();
        record.and_then(|(key,)| key).ok_or_else(|| {
            Error::fatal(format!(
                "a trigger sets `{}`, so `returning` cannot identify the inserted rows; use mode = \"upsert\" with a `key`",
                self.write.table.columns[self.column].column.name
            ))
            .with_code("returning_key_missing")
        })
    }
}
