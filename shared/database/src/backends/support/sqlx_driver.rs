//! The errors and rows of sqlx, which is the driver for PostgreSQL and MySQL.

use std::io::ErrorKind;

use chunkline_core::error::{Error, Result};
use sqlx::{Column, ColumnIndex, Decode, Row, Type};

use crate::record::ResultSet;

/// Converts an error that has no server error code.
pub fn convert_connection_error(error: sqlx::Error) -> Error {
    match &error {
        // rustls reports an untrusted certificate as `InvalidData`.
        sqlx::Error::Io(cause) if cause.kind() == ErrorKind::InvalidData => {
            Error::fatal(cause).with_source(error)
        }
        sqlx::Error::Io(cause) => {
            Error::transient(cause).at("the database connection failed").with_source(error)
        }
        sqlx::Error::Protocol(_) => Error::transient(&error).with_source(error),
        _ => Error::fatal(&error).with_source(error),
    }
}

pub struct SqlxRows<R>(pub Vec<R>);

impl<R: Row> ResultSet for SqlxRows<R>
where
    usize: ColumnIndex<R>,
    i64: for<'r> Decode<'r, R::Database> + Type<R::Database>,
    f64: for<'r> Decode<'r, R::Database> + Type<R::Database>,
    bool: for<'r> Decode<'r, R::Database> + Type<R::Database>,
    String: for<'r> Decode<'r, R::Database> + Type<R::Database>,
    Vec<u8>: for<'r> Decode<'r, R::Database> + Type<R::Database>,
{
    fn row_count(&self) -> usize {
        self.0.len()
    }

    fn find_column(&self, row_index: usize, name: &str) -> Option<usize> {
        self.0[row_index].columns().iter().position(|column| column.name() == name)
    }

    fn get_integer(&self, row_index: usize, column_index: usize) -> Result<Option<i64>> {
        self.0[row_index].try_get::<Option<i64>, usize>(column_index).map_err(Error::fatal)
    }

    fn get_float(&self, row_index: usize, column_index: usize) -> Result<Option<f64>> {
        self.0[row_index].try_get::<Option<f64>, usize>(column_index).map_err(Error::fatal)
    }

    fn get_bool(&self, row_index: usize, column_index: usize) -> Result<Option<bool>> {
        self.0[row_index].try_get::<Option<bool>, usize>(column_index).map_err(Error::fatal)
    }

    fn get_text(&self, row_index: usize, column_index: usize) -> Result<Option<String>> {
        self.0[row_index].try_get::<Option<String>, usize>(column_index).map_err(Error::fatal)
    }

    fn get_bytes(&self, row_index: usize, column_index: usize) -> Result<Option<Vec<u8>>> {
        self.0[row_index].try_get::<Option<Vec<u8>>, usize>(column_index).map_err(Error::fatal)
    }
}
