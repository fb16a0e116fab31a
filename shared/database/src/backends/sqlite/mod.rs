//! The SQLite backend.

mod accumulate;
mod arguments;
mod backend;
mod catalog;
mod dialect;
mod driver;
mod error;
mod ledger_backend;
mod read_backend;
mod replace_backend;
mod rows;
mod statements;
mod worker;
mod write;
mod write_backend;
mod write_catalog;

pub(super) use backend::SqliteBackend;
#[cfg(test)]
pub(crate) use dialect::Sqlite;
