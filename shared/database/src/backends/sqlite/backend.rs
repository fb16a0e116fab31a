//! The `Backend` implementation for a SQLite database file.

use std::fmt;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use chrono_tz::Tz;
use chunkline_core::error::Result;
use chunkline_core::retry::retry_transient;
use percent_encoding::percent_decode_str;

use super::dialect::Sqlite;
use super::worker::Worker;
use crate::backend::{Backend, File, LedgerBackend, Location, WriteBackend};
use crate::server_settings::ServerSettings;
use crate::session::Driver;
use crate::url::invalid_url_error;
use crate::{Access, Connection, DatabaseUrl, Dialect};

pub struct SqliteBackend {
    pub(super) path: PathBuf,
}

impl SqliteBackend {
    /// `path` is what follows `sqlite://`.
    pub fn parse(path: &str) -> Result<Self> {
        if path.is_empty() || path == ":memory:" || path.contains('?') {
            return Err(invalid_url_error("SQLite takes a file's path, and no options"));
        }
        Ok(Self { path: percent_decode_str(path).decode_utf8_lossy().as_ref().into() })
    }
}

#[async_trait]
impl Backend for SqliteBackend {
    fn dialect(&self) -> &'static dyn Dialect {
        &Sqlite
    }

    fn location(&self) -> Location<'_> {
        Location::File(self)
    }

    fn as_writer(&self) -> Option<&dyn WriteBackend> {
        Some(self)
    }

    fn as_ledger(&self) -> Option<&dyn LedgerBackend> {
        Some(self)
    }

    async fn connect(
        &self,
        _: &str,
        access: Access,
        _: &ServerSettings,
    ) -> Result<Option<Box<dyn Driver>>> {
        let worker =
            retry_transient("open the database", || Worker::open(&self.path, access)).await?;
        Ok(Some(Box::new(worker)))
    }

    /// SQLite has no session time zone.
    async fn set_time_zone(&self, _: &mut Connection, _: Option<Tz>) -> Result<bool> {
        Ok(true)
    }

    async fn get_default_time_zone(&self, _: &mut Connection) -> Result<Option<Tz>> {
        Ok(Some(Tz::UTC))
    }
}

impl File for SqliteBackend {
    fn path(&self) -> &Path {
        &self.path
    }

    fn with_path(&self, path: PathBuf) -> DatabaseUrl {
        DatabaseUrl::new(Self { path })
    }

    fn get_checkpoint_statement(&self) -> &'static str {
        "PRAGMA wal_checkpoint(PASSIVE)"
    }
}

impl fmt::Display for SqliteBackend {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.path.display())
    }
}
