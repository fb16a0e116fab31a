//! The time zone in which a session runs the user's SQL, column defaults and triggers.

use chrono::{DateTime, Offset, Utc};
use chrono_tz::Tz;
use chunkline_core::error::{Error, Result};

use crate::Connection;

/// A job's time zone, as it was set in a session.
#[derive(Clone, Copy)]
pub(crate) struct SessionZone {
    zone: Tz,
    /// The zone's offset when it was set. The zone is set again when that changes.
    offset: i64,
    /// `false` if the session uses the fixed `offset` although the zone's offset varies over time.
    is_exact: bool,
}

/// Returns the seconds by which `zone` is ahead of UTC at `instant`.
pub(crate) fn get_offset(zone: Tz, instant: DateTime<Utc>) -> i64 {
    instant.with_timezone(&zone).offset().fix().local_minus_utc().into()
}

impl Connection {
    /// Sets the session's time zone to `time_zone`, or to the server's default if it is `None`. Does nothing if that
    /// zone is already set.
    pub(crate) async fn set_time_zone(&mut self, time_zone: Option<Tz>) -> Result<()> {
        let requested_zone = time_zone.map(|zone| (zone, get_offset(zone, Utc::now())));
        if requested_zone == self.session().time_zone.map(|current| (current.zone, current.offset))
        {
            return Ok(());
        }
        let is_exact = self.get_url().backend().set_time_zone(self, time_zone).await;
        let is_exact = is_exact.map_err(Error::escalate_to_fatal)?;
        self.borrow_session_and_watchdog().0.time_zone =
            requested_zone.map(|(zone, offset)| SessionZone { zone, offset, is_exact });
        Ok(())
    }

    /// Returns the session's time zone, or `None` if it is not UTC and its name is not known.
    pub async fn get_named_time_zone(&mut self) -> Result<Option<Tz>> {
        match self.session().time_zone {
            Some(SessionZone { zone, .. }) => Ok(Some(zone)),
            None => self.get_url().backend().get_default_time_zone(self).await,
        }
    }

    /// Fails if the session has only the current offset of the job's time zone. Called before the user's SQL runs.
    pub(crate) fn check_time_zone(&self) -> Result<()> {
        match self.session().time_zone {
            Some(SessionZone { zone, is_exact: false, .. }) => Err(Error::fatal(format!(
                "the server does not know the job's time_zone, {zone}; load its time zone tables with \
                 mysql_tzinfo_to_sql"
            ))),
            _ => Ok(()),
        }
    }
}
