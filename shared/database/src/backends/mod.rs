//! The databases that Chunkline supports. To add one, create its directory and add its URL scheme here.

mod mysql;
mod postgres;
mod sqlite;
mod support;

use std::str::FromStr;

use chunkline_core::error::{Error, Result};
use chunkline_core::server_url::check_server_url;

use crate::url::invalid_url_error;
use crate::{Access, Database, DatabaseUrl};

#[cfg(test)]
pub(super) use {mysql::Mysql, postgres::Postgres, sqlite::Sqlite};

impl FromStr for DatabaseUrl {
    type Err = Error;

    fn from_str(url: &str) -> Result<Self> {
        check_server_url(url)?;
        match url.split_once("://") {
            Some(("postgres" | "postgresql", _)) => {
                postgres::PostgresBackend::parse(url).map(Self::new)
            }
            Some(("mysql" | "mariadb", _)) => mysql::MysqlBackend::parse(url).map(Self::new),
            Some(("sqlite", path)) => sqlite::SqliteBackend::parse(path).map(Self::new),
            _ => Err(invalid_url_error("unknown kind of database")),
        }
    }
}

impl Database {
    /// Opens a pool that no other caller shares.
    pub async fn open(url: &str) -> Result<Self> {
        Self::with_pool_size(&url.parse()?, Access::Write, Self::POOL_SIZE).await
    }
}
