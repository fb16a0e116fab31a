//! The [`Driver`] implementation for SQLite.

use async_trait::async_trait;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Row, Value};

use super::arguments::Arguments;
use super::worker::Worker;
use crate::Argument;
use crate::record::ResultSet;
use crate::session::Driver;

#[async_trait]
impl Driver for Worker {
    async fn execute_statement(&mut self, sql: String, arguments: &[Argument]) -> Result<u64> {
        self.execute(sql, convert_arguments(arguments)).await
    }

    async fn fetch_result_set(
        &mut self,
        sql: String,
        arguments: &[Argument],
    ) -> Result<Box<dyn ResultSet>> {
        let (columns, rows) = self.fetch_with_columns(sql, convert_arguments(arguments)).await?;
        Ok(Box::new(BufferedResultSet { columns, rows }))
    }

    async fn run_script(&mut self, sql: &str) -> Result<usize> {
        self.execute_script(sql).await
    }

    async fn disconnect(self: Box<Self>) {
        let _ = self.close().await;
    }
}

fn convert_arguments(arguments: &[Argument]) -> Arguments {
    arguments.iter().map(Value::from).collect::<Vec<_>>().iter().collect()
}

struct BufferedResultSet {
    columns: Vec<String>,
    rows: Vec<Row>,
}

impl BufferedResultSet {
    /// Returns the converted value of a cell, or `None` if it is null. Fails if the column is missing or `convert`
    /// returns `None`, which indicates an unexpected type.
    fn get_value<T>(
        &self,
        row_index: usize,
        column_index: usize,
        convert: impl FnOnce(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let create_error = || {
            Error::fatal(format!(
                "the column at index {column_index} is missing or has an unexpected type"
            ))
        };
        match self.rows[row_index].get(column_index).ok_or_else(create_error)? {
            Value::Null => Ok(None),
            value => convert(value).map(Some).ok_or_else(create_error),
        }
    }
}

impl ResultSet for BufferedResultSet {
    fn row_count(&self) -> usize {
        self.rows.len()
    }

    fn find_column(&self, _: usize, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column == name)
    }

    fn get_integer(&self, row_index: usize, column_index: usize) -> Result<Option<i64>> {
        self.get_value(row_index, column_index, |value| match value {
            Value::Integer(number) => Some(*number),
            _ => None,
        })
    }

    fn get_float(&self, row_index: usize, column_index: usize) -> Result<Option<f64>> {
        self.get_value(row_index, column_index, |value| match value {
            Value::Float(number) => Some(*number),
            Value::Integer(number) => Some(*number as f64),
            _ => None,
        })
    }

    fn get_bool(&self, row_index: usize, column_index: usize) -> Result<Option<bool>> {
        self.get_value(row_index, column_index, |value| match value {
            Value::Integer(number) => Some(*number != 0),
            _ => None,
        })
    }

    fn get_text(&self, row_index: usize, column_index: usize) -> Result<Option<String>> {
        self.get_value(row_index, column_index, |value| match value {
            Value::Text(text) => Some(text.clone()),
            _ => None,
        })
    }

    fn get_bytes(&self, row_index: usize, column_index: usize) -> Result<Option<Vec<u8>>> {
        self.get_value(row_index, column_index, |value| match value {
            Value::Bytes(bytes) => Some(bytes.clone()),
            _ => None,
        })
    }
}
