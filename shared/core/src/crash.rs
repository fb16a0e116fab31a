//! Crash points for fault injection in tests. They are disabled in a release build.
//!
//! `CHUNKLINE_CRASH_AT=after-commit:3,before-ack` kills the process with SIGKILL when it reaches `after-commit` for the
//! third time or `before-ack` for the first.

use std::fmt::Display;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nix::sys::signal::{Signal, raise};

pub fn crash_point(name: impl Display) {
    if !cfg!(debug_assertions) {
        return;
    }
    static REMAINING_HITS: LazyLock<Vec<(String, AtomicU64)>> = LazyLock::new(|| {
        let parse_point = |point: &str| {
            let (name, hit_count) = point.split_once(':').unwrap_or((point, "1"));
            let hit_count =
                hit_count.parse().expect("CHUNKLINE_CRASH_AT is a list of NAME:HIT_COUNT");
            (name.to_owned(), AtomicU64::new(hit_count))
        };
        let points = std::env::var("CHUNKLINE_CRASH_AT").unwrap_or_default();
        points.split_terminator(',').map(parse_point).collect()
    });

    for (point, remaining_hits) in REMAINING_HITS.iter() {
        if *point == name.to_string() && remaining_hits.fetch_sub(1, Relaxed) == 1 {
            crate::process::print_to_stderr(&format!("crashing at {point}"));
            raise(Signal::SIGKILL).expect("a process may signal itself");
        }
    }
}
