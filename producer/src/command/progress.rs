//! Progress reporting: a progress bar on a terminal, and periodic log lines otherwise.

use std::time::{Duration, Instant};

use chunkline_ledger::ItemCounts;
use chunkline_runtime::telemetry::{NoticeLevel, emit_notice};
use indicatif::{HumanCount, ProgressBar, ProgressStyle};

use super::output::PROGRESS_BARS;
use crate::format;
use crate::run::ProgressObserver;
use crate::status::estimate_seconds_left;

const LOG_INTERVAL: Duration = Duration::from_secs(5);

pub struct Progress {
    bar: ProgressBar,
    /// The time and the item count at the first update, from which the rate is computed.
    baseline: Option<(Instant, u64)>,
    logged_at: Instant,
    blocked_reason: Option<String>,
}

impl Progress {
    pub fn new(step: &str) -> Self {
        let style =
            ProgressStyle::with_template("{prefix} {bar:24} {wide_msg}").expect("a valid template");
        let bar =
            PROGRESS_BARS.add(ProgressBar::new(1).with_style(style).with_prefix(step.to_owned()));
        Self { bar, baseline: None, logged_at: Instant::now(), blocked_reason: None }
    }
}

impl ProgressObserver for Progress {
    fn update(&mut self, counts: &ItemCounts, uncommitted_count: u64, total: Option<u64>) {
        let counts = &ItemCounts { items_read: counts.items_read + uncommitted_count, ..*counts };
        let (started_at, initial_item_count) =
            *self.baseline.get_or_insert((Instant::now(), counts.items_read));
        let items_per_second = counts.items_read.saturating_sub(initial_item_count) as f64
            / started_at.elapsed().as_secs_f64();
        let line = format_progress(counts, total, items_per_second);

        self.bar.set_length(total.unwrap_or(u64::MAX));
        self.bar.set_position(counts.items_read);
        self.bar.set_message(line.clone());
        if PROGRESS_BARS.is_hidden() && self.logged_at.elapsed() >= LOG_INTERVAL {
            self.logged_at = Instant::now();
            let waiting_suffix = self.blocked_reason.as_ref().map_or_default(|_| ", waiting");
            emit_notice(
                NoticeLevel::Info,
                &format!("{}: {line}{waiting_suffix}", self.bar.prefix()),
            );
        }
    }

    /// Sets why the run is blocked, and prints `reason` if it has changed.
    fn set_blocked_reason(&mut self, reason: Option<String>) {
        if let Some(reason) = reason.as_ref().filter(|_| reason != self.blocked_reason) {
            emit_notice(NoticeLevel::Info, &format!("waiting: {reason}"));
        }
        self.blocked_reason = reason;
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

fn format_progress(counts: &ItemCounts, total: Option<u64>, items_per_second: f64) -> String {
    let mut parts = vec![match total {
        Some(total) => format!("{} of {} items", HumanCount(counts.items_read), HumanCount(total)),
        None => format!("{} items", HumanCount(counts.items_read)),
    }];
    if counts.count_unresolved_failures() > 0 {
        parts.push(format!("{} failed", HumanCount(counts.count_unresolved_failures())));
    }
    if items_per_second > 0.0 {
        parts.push(format!("{}/s", format::format_rate(items_per_second)));
        let remaining_seconds = total
            .and_then(|total| estimate_seconds_left(counts.items_read, total, items_per_second));
        parts.extend(remaining_seconds.map(|remaining_seconds| {
            format!("{} left", format::format_seconds(remaining_seconds))
        }));
    }
    parts.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_shows_rate_and_remaining_time() {
        let counts = ItemCounts {
            items_read: 1200,
            items_failed: 3,
            items_retried: 1,
            ..ItemCounts::default()
        };
        assert_eq!(
            format_progress(&counts, Some(4000), 30.0),
            "1,200 of 4,000 items, 2 failed, 30/s, 1m 34s left"
        );
        assert_eq!(format_progress(&ItemCounts::default(), None, 0.0), "0 items");
    }
}
