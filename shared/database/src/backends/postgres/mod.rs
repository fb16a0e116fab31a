//! The PostgreSQL backend.

mod activity;
mod backend;
mod binary;
mod catalog;
mod dialect;
mod discarded;
mod driver;
mod error;
mod instance;
mod ledger_backend;
mod read;
mod read_backend;
mod replace_backend;
mod sequence;
mod server;
mod startup;
mod statements;
mod url;
mod write;
mod write_backend;
mod write_catalog;

pub(super) use backend::PostgresBackend;
#[cfg(test)]
pub(crate) use dialect::Postgres;
