//! An open session of any backend.

use std::any::Any;
use std::sync::Arc;

use async_trait::async_trait;
use chunkline_core::error::Result;

use crate::Argument;
use crate::record::ResultSet;
use crate::time_zone::SessionZone;

/// A driver's connection. Placeholders have the form `$1`, `$2` and so on.
#[async_trait]
pub(crate) trait Driver: Any + Send + Sync {
    /// Returns the number of rows that `sql` changed.
    async fn execute_statement(&mut self, sql: String, arguments: &[Argument]) -> Result<u64>;

    async fn fetch_result_set(
        &mut self,
        sql: String,
        arguments: &[Argument],
    ) -> Result<Box<dyn ResultSet>>;

    /// Runs several statements unchanged, and returns the number of rows that they selected.
    async fn run_script(&mut self, sql: &str) -> Result<usize>;

    /// Closes the connection. Errors are ignored, because the server ends the session when the socket closes.
    async fn disconnect(self: Box<Self>);
}

pub(crate) struct Session {
    pub driver: Box<dyn Driver>,
    /// The name by which other sessions find this one on the server, even through a connection pooler.
    pub name: Arc<str>,
    /// `None` for the server's time zone.
    pub time_zone: Option<SessionZone>,
}

impl Session {
    /// Returns the driver as the type that its backend created.
    pub fn downcast<D: Driver>(&mut self) -> &mut D {
        let driver: &mut dyn Any = &mut *self.driver;
        driver.downcast_mut().expect("a backend receives only its own sessions")
    }
}
