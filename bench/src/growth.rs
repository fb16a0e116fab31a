//! With ten times the input, time should grow at most tenfold and memory should stay constant.

use crate::checksum::compute_checksum;
use crate::orders::{TYPES_SETTING, create_orders_environment, create_orders_table};
use crate::timing::{REDUCED_ROUND_COUNT, compute_medians, measure_run};
use crate::{Figure, Scale};

const TABLE_ROW_COUNT: u64 = 1_000_000;

/// This many lines make a file of 100 MB.
const CSV_LINE_COUNT: u64 = 2_000_000;

pub async fn run(scale: Scale) -> Vec<Figure> {
    let file = format!("type = 'file', path = 'orders.csv', {TYPES_SETTING}");
    let sources =
        [("table", "type = 'sql', table = 'src'", TABLE_ROW_COUNT), ("CSV", &file, CSV_LINE_COUNT)];
    let mut figures = Vec::new();
    for (name, source, row_count) in
        sources.into_iter().filter(|(name, ..)| crate::is_case_selected(name))
    {
        let mut times = Vec::new();
        for row_count in [scale.apply_to(row_count), 10 * scale.apply_to(row_count)] {
            let [seconds, producer_megabytes, consumer_megabytes, file_megabytes] =
                measure_copy(source, row_count).await;
            figures.extend([
                Figure::new(
                    format!("{name}, {row_count} rows ({file_megabytes:.0} MB as CSV): seconds"),
                    seconds,
                ),
                Figure::new("  peak MB of the producer", producer_megabytes).at_most(100.0),
                Figure::new("  peak MB of the larger consumer", consumer_megabytes).at_most(100.0),
            ]);
            times.push(seconds);
        }
        figures.push(
            Figure::new("  time ratio to a tenth of the input", times[1] / times[0]).at_most(11.0),
        );
    }
    figures
}

/// Returns the median seconds, the peak megabytes of the producer and of the larger consumer, and the CSV file's size
/// in megabytes.
async fn measure_copy(source: &str, row_count: u64) -> [f64; 4] {
    let env = create_orders_environment(row_count).await;
    let csv_path = env.directory().join("orders.csv");
    let expected = compute_checksum(&env, "src").await;
    env.write_job(&format!(
        "[[steps]]\nname = 'copy'\nsource = {{ {source} }}\nsink = {{ type = 'sql', table = 'dst' }}"
    ));
    let consumers = env.start_consumers(2).await;

    let mut rounds = Vec::new();
    for _ in 0..REDUCED_ROUND_COUNT {
        create_orders_table(&env, "dst").await;
        let usage = measure_run(&env);
        assert_eq!(compute_checksum(&env, "dst").await, expected);
        rounds.push([usage.seconds, usage.peak_megabytes]);
    }
    let producer_megabytes = rounds.iter().map(|[_, peak]| *peak).fold(0.0, f64::max);
    let consumer_megabytes =
        consumers.iter().map(|consumer| consumer.peak_megabytes()).fold(0.0, f64::max);
    [
        compute_medians(&rounds)[0],
        producer_megabytes,
        consumer_megabytes,
        csv_path.metadata().unwrap().len() as f64 / 1e6,
    ]
}
