//! A database on a MySQL or MariaDB server.

use std::fmt;

use async_trait::async_trait;
use chrono_tz::Tz;
use chunkline_core::error::Result;
use sqlx::MySqlConnection;
use sqlx::mysql::MySqlConnectOptions;

use super::dialect::Mysql;
use super::url::parse_url;
use super::{driver, time_zone};
use crate::backend::{Backend, LedgerBackend, Location, WriteBackend};
use crate::server_settings::ServerSettings;
use crate::session::Driver;
use crate::{Access, Connection, Dialect};

pub struct MysqlBackend {
    pub(super) options: MySqlConnectOptions,
}

impl MysqlBackend {
    pub fn parse(url: &str) -> Result<Self> {
        Ok(Self { options: parse_url(url)? })
    }
}

#[async_trait]
impl Backend for MysqlBackend {
    fn dialect(&self) -> &'static dyn Dialect {
        &Mysql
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
        _: &ServerSettings,
    ) -> Result<Option<Box<dyn Driver>>> {
        let session = driver::connect(&self.options, session_name).await?;
        Ok(session.map(|session| Box::new(session) as _))
    }

    async fn set_time_zone(
        &self,
        connection: &mut Connection,
        time_zone: Option<Tz>,
    ) -> Result<bool> {
        connection
            .run_watched(async |session: &mut MySqlConnection| {
                time_zone::set_time_zone(session, time_zone).await
            })
            .await
    }

    async fn get_default_time_zone(&self, connection: &mut Connection) -> Result<Option<Tz>> {
        // A zone with daylight saving time differs from UTC in January or in July.
        let sql = "SELECT CAST(@@time_zone AS CHAR),
                          CAST(UNIX_TIMESTAMP('2026-01-01') = 1767225600 AND UNIX_TIMESTAMP('2026-07-01') = 1782864000 AS SIGNED)";
        let record = connection.fetch::<(String, i64)>(sql, &[]).await?.pop();
        Ok(record
            .and_then(|(name, is_utc)| if is_utc == 1 { Some(Tz::UTC) } else { name.parse().ok() }))
    }
}

impl fmt::Display for MysqlBackend {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.options.get_database().unwrap_or_default();
        write!(out, "{}:{}/{name}", self.options.get_host(), self.options.get_port())
    }
}
