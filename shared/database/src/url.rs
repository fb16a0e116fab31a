//! Database URLs, which are never displayed in full because they may contain passwords.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use chunkline_core::error::{Error, Result};

use crate::Dialect;
use crate::backend::{Backend, LedgerBackend, Location, Server, WriteBackend};

/// A parsed URL, and the backend that serves it.
#[derive(Clone)]
pub struct DatabaseUrl(Arc<dyn Backend>);

impl DatabaseUrl {
    pub(crate) fn new(backend: impl Backend + 'static) -> Self {
        Self(Arc::new(backend))
    }

    pub fn dialect(&self) -> &'static dyn Dialect {
        self.0.dialect()
    }

    /// Whether the database is a file, which has no accounts and one writer at a time.
    pub fn is_file(&self) -> bool {
        self.path().is_some()
    }

    pub fn is_missing_file(&self) -> bool {
        self.path().is_some_and(|path| !path.exists())
    }

    /// Returns this URL with its file's path, if it has one, replaced by the result of `map`.
    pub fn map_path(&self, map: impl FnOnce(&Path) -> PathBuf) -> Self {
        match self.0.location() {
            Location::File(file) => file.with_path(map(file.path())),
            Location::Server(_) => self.clone(),
        }
    }

    /// Whether both URLs are known to refer to the same database. Host aliases are not resolved.
    pub fn is_same_database(&self, other: &Self) -> bool {
        match self.path().zip(other.path()) {
            Some((path, other)) => {
                path.canonicalize().is_ok_and(|path| Some(path) == other.canonicalize().ok())
            }
            None => self.to_string() == other.to_string(),
        }
    }

    fn path(&self) -> Option<&Path> {
        match self.0.location() {
            Location::File(file) => Some(file.path()),
            Location::Server(_) => None,
        }
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.0
    }

    pub(crate) fn server(&self) -> Option<&dyn Server> {
        match self.0.location() {
            Location::File(_) => None,
            Location::Server(server) => Some(server),
        }
    }

    pub(crate) fn writer(&self) -> Result<&dyn WriteBackend> {
        self.0
            .as_writer()
            .ok_or_else(|| Error::fatal(format!("the database {self} can only be read")))
    }

    pub(crate) fn ledger(&self) -> Result<&dyn LedgerBackend> {
        self.0
            .as_ledger()
            .ok_or_else(|| Error::fatal(format!("the database {self} cannot hold a ledger")))
    }
}

impl fmt::Display for DatabaseUrl {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

/// Returns the value of the URL option that has any of `names`. If it is repeated, the last value wins, as in sqlx.
pub(crate) fn get_option(url: &str, names: &[&str]) -> Option<String> {
    let options = url::form_urlencoded::parse(url.split_once('?')?.1.as_bytes());
    options.filter(|(name, _)| names.contains(&&**name)).last().map(|(_, value)| value.into_owned())
}

pub(crate) fn invalid_url_error(reason: impl fmt::Display) -> Error {
    Error::fatal(format!(
        "the database URL is not valid ({reason}); write sqlite://FILE, or postgres:// or mysql:// and \
         USER@HOST:PORT/NAME, with `:PASSWORD` after the user, and any / ? # or @ in it percent-encoded"
    )).with_code("database_url_invalid")
}
