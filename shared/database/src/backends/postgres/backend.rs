//! A database on a PostgreSQL server.

use std::fmt;

use async_trait::async_trait;
use chrono_tz::Tz;
use chunkline_core::error::Result;
use sqlx::postgres::PgConnectOptions;

use super::dialect::Postgres;
use super::driver;
use super::url::parse_url;
use crate::backend::{Backend, LedgerBackend, Location, WriteBackend};
use crate::server_settings::ServerSettings;
use crate::session::Driver;
use crate::{Access, Connection, Dialect};

pub struct PostgresBackend {
    pub(super) options: PgConnectOptions,
}

impl PostgresBackend {
    pub fn parse(url: &str) -> Result<Self> {
        Ok(Self { options: parse_url(url)? })
    }
}

#[async_trait]
impl Backend for PostgresBackend {
    fn dialect(&self) -> &'static dyn Dialect {
        &Postgres
    }

    fn location(&self) -> Location<'_> {
        Location::Server(self)
    }

    fn as_writer(&self) -> Option<&dyn WriteBackend> {
        Some(self)
    }

    fn as_ledger(&self) -> Option<&dyn LedgerBackend> {
        Some(self)
    }

    async fn connect(
        &self,
        session_name: &str,
        _: Access,
        settings: &ServerSettings,
    ) -> Result<Option<Box<dyn Driver>>> {
        let session = driver::connect(&self.options, session_name, &settings.time_zone).await?;
        Ok(session.map(|session| Box::new(session) as _))
    }

    async fn set_time_zone(
        &self,
        connection: &mut Connection,
        time_zone: Option<Tz>,
    ) -> Result<bool> {
        let default_zone = connection.get_server_settings().time_zone;
        let statement =
            driver::format_set_time_zone(time_zone.map_or(&default_zone, |zone| zone.name()));
        connection.execute_script(&statement).await.map(|()| true)
    }

    async fn get_default_time_zone(&self, connection: &mut Connection) -> Result<Option<Tz>> {
        Ok(connection.get_server_settings().time_zone.parse().ok())
    }
}

impl fmt::Display for PostgresBackend {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.options.get_database().unwrap_or(self.options.get_username());
        write!(out, "{}:{}/{name}", self.options.get_host(), self.options.get_port())
    }
}
