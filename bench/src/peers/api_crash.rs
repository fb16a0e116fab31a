//! Kills Chunkline's and dlt's commands with SIGKILL, a third of the way through a listing, and reruns them.

use std::time::Duration;

use chunkline_tests::{Process, wait_until};

use super::WORKER_COUNT;
use super::listing::{ACTUAL_ROWS_QUERY, Listing, RECORD_COUNT};
use crate::{Figure, Scale};

/// Longer than the polling interval of `wait_until`, so that both systems are killed at the same page, ±1.
const PAGE_LATENCY: Duration = Duration::from_millis(50);

pub async fn run(scale: Scale) -> Vec<Figure> {
    let record_count = scale.apply_to(RECORD_COUNT / 10);
    let listing = Listing::new(record_count).await;
    let consumers = listing.env.start_consumers(WORKER_COUNT).await;
    let [crash_progress, repeated_pages, lost_rows, duplicate_rows] =
        crash_and_repeat("Chunkline", &listing, Listing::start_chunkline).await;
    drop(consumers);
    let mut figures = vec![
        crash_progress,
        repeated_pages.at_most(1.0),
        lost_rows.at_most(0.0),
        duplicate_rows.at_most(0.0),
    ];

    let listing = Listing::new(record_count).await;
    figures.extend(crash_and_repeat("dlt", &listing, Listing::start_dlt).await);
    figures
}

async fn crash_and_repeat(
    system: &str,
    listing: &Listing,
    start_command: fn(&Listing) -> Process,
) -> [Figure; 4] {
    listing.simulator.update_behaviour(|behaviour| behaviour.latency = PAGE_LATENCY);
    let page_count = listing.count_pages();
    let process = start_command(listing);
    wait_until("a third of the pages are fetched", async || {
        listing.count_page_fetches() >= page_count.div_ceil(3)
    })
    .await;
    process.kill();
    let fetch_count_at_crash = listing.count_page_fetches();
    start_command(listing).wait_for_exit().await.assert_exit_code(0);

    let repeated_page_count = listing.count_page_fetches() - page_count;
    let expected_rows_query = listing.build_expected_rows_query();
    let lost_rows = format!("({expected_rows_query} EXCEPT ALL {ACTUAL_ROWS_QUERY}) AS lost");
    let extra_rows = format!("({ACTUAL_ROWS_QUERY} EXCEPT ALL {expected_rows_query}) AS extra");
    [
        Figure::new(
            format!("{system}: pages fetched at the crash, of {page_count}"),
            fetch_count_at_crash as f64,
        ),
        Figure::new("  pages fetched again", repeated_page_count as f64),
        Figure::new("  rows lost", listing.env.count_rows(&lost_rows).await as f64),
        Figure::new("  rows duplicated", listing.env.count_rows(&extra_rows).await as f64),
    ]
}
