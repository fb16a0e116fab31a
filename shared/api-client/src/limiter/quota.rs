//! Daily call counts, one for each time zone in which a quota is configured.

use chrono::{DateTime, NaiveDate, NaiveTime, TimeDelta};
use chrono_tz::Tz;
use serde::{Deserialize, Serialize};

use super::{Seconds, to_date_time};

/// An unused permit is released within this time, unless its consumer is suspended.
const MAX_REFUND_DELAY: Seconds = 10.0;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Quotas(Vec<DailyCount>);

#[derive(Debug, Serialize, Deserialize)]
struct DailyCount {
    zone: Tz,
    date: NaiveDate,
    calls: u32,
}

fn to_local_date(time: Seconds, zone: Tz) -> NaiveDate {
    to_date_time(time).with_timezone(&zone).date_naive()
}

impl Quotas {
    pub fn is_exhausted(&mut self, (calls_per_day, zone): (u32, Tz), time: Seconds) -> bool {
        let date = to_local_date(time, zone);
        self.0.retain(|daily_count| daily_count.zone != zone || daily_count.date >= date);
        let call_count = self
            .0
            .iter()
            .find(|daily_count| daily_count.zone == zone)
            .map(|daily_count| daily_count.calls);
        if call_count.is_none() {
            self.0.push(DailyCount { zone, date, calls: 0 });
        }
        call_count.is_some_and(|calls| calls >= calls_per_day)
    }

    pub fn get_call_count(&self, zone: Tz, now: Seconds) -> u32 {
        let today = self.0.iter().find(|daily_count| {
            daily_count.zone == zone && daily_count.date == to_local_date(now, zone)
        });
        today.map_or(0, |daily_count| daily_count.calls)
    }

    /// Counts a call in every time zone, so that the calls of a job with no quota still count against another job's
    /// quota for the same API.
    pub fn record_call(&mut self, slot: Seconds) {
        for daily_count in &mut self.0 {
            let date = to_local_date(slot, daily_count.zone);
            if date > daily_count.date {
                (daily_count.date, daily_count.calls) = (date, 0);
            }
            daily_count.calls = daily_count.calls.saturating_add(1);
        }
    }

    /// Reverts the charge for an unused permit, unless it may have been charged to the previous day.
    pub fn refund_call(&mut self, now: Seconds) {
        for daily_count in self.0.iter_mut().filter(|daily_count| {
            daily_count.date == to_local_date(now - MAX_REFUND_DELAY, daily_count.zone)
        }) {
            daily_count.calls = daily_count.calls.saturating_sub(1);
        }
    }
}

/// Returns the start of the next day in `zone`, which is after midnight if a DST transition skips that hour.
pub fn find_next_reset(zone: Tz, now: Seconds) -> Option<DateTime<Tz>> {
    let midnight = to_local_date(now, zone).succ_opt()?.and_time(NaiveTime::MIN);
    (0..=1).find_map(|hour| (midnight + TimeDelta::hours(hour)).and_local_timezone(zone).earliest())
}
