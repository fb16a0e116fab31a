//! MySQL and MariaDB.

mod activity;
mod backend;
mod catalog;
mod cleanup;
mod dialect;
mod driver;
mod error;
mod ledger_backend;
mod literal;
mod lock;
mod lookup;
mod read;
mod read_backend;
mod replace_backend;
mod rollback;
mod schema;
mod server;
mod statement;
mod task;
mod time_zone;
mod timestamp;
mod types;
mod update;
mod url;
mod write;
mod write_backend;
mod write_catalog;
mod written_tables;

pub(super) use backend::MysqlBackend;
#[cfg(test)]
pub(crate) use dialect::Mysql;
