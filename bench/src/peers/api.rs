//! The time and peak memory of pulling a paginated API into PostgreSQL, with Chunkline and with dlt.

use chunkline_tests::{Process, ResourceUsage};

use super::listing::{ACTUAL_ROWS_QUERY, Listing, RECORD_COUNT};
use super::{Cost, WORKER_COUNT, compute_cost};
use crate::checksum::compute_checksum;
use crate::timing::{REDUCED_ROUND_COUNT, compute_medians};
use crate::{Figure, Scale};

pub async fn run(scale: Scale) -> Vec<Figure> {
    let mut figures = Vec::new();
    let mut comparisons = Vec::new();
    for record_count in [scale.apply_to(RECORD_COUNT / 10), scale.apply_to(RECORD_COUNT)] {
        let mut rounds = Vec::new();
        for _ in 0..REDUCED_ROUND_COUNT {
            rounds.push(measure_chunkline(record_count).await);
        }
        let [seconds, total_megabytes, largest_megabytes] = compute_medians(&rounds);
        let listing = Listing::new(record_count).await;
        let dlt_usage = measure_and_verify(&listing, listing.start_dlt()).await;
        figures.extend([
            Figure::new(format!("Chunkline, {record_count} records: seconds"), seconds),
            Figure::new("  peak MB of all processes", total_megabytes),
            Figure::new("  peak MB of the largest", largest_megabytes),
            Figure::new(format!("dlt, {record_count} records: seconds"), dlt_usage.seconds),
            Figure::new("  peak MB", dlt_usage.peak_megabytes),
        ]);
        comparisons.push((dlt_usage.seconds / seconds, total_megabytes));
    }
    let ((_, small_input_megabytes), (speedup, large_input_megabytes)) =
        (comparisons[0], comparisons[1]);
    let memory_ratio = large_input_megabytes / small_input_megabytes;
    figures.extend([
        Figure::new("dlt's time divided by Chunkline's, on the larger input", speedup)
            .at_least(2.0),
        Figure::new("Chunkline's memory ratio to a tenth of the input", memory_ratio).at_most(1.25),
    ]);
    figures
}

async fn measure_chunkline(record_count: u64) -> Cost {
    let listing = Listing::new(record_count).await;
    let consumers = listing.env.start_consumers(WORKER_COUNT).await;
    let producer = measure_and_verify(&listing, listing.start_chunkline()).await;
    let peaks = consumers.iter().map(Process::peak_megabytes);
    compute_cost(producer.seconds, peaks.chain([producer.peak_megabytes]))
}

/// Waits for `process`, and asserts that it fetched each page once and wrote each record once.
async fn measure_and_verify(listing: &Listing, process: Process) -> ResourceUsage {
    let (output, usage) = process.wait_and_measure();
    output.assert_exit_code(0);
    assert_eq!(listing.count_page_fetches(), listing.count_pages());
    let expected_rows_query = listing.build_expected_rows_query();
    assert_eq!(
        compute_checksum(&listing.env, &format!("({ACTUAL_ROWS_QUERY})")).await,
        compute_checksum(&listing.env, &format!("({expected_rows_query})")).await
    );
    usage
}
