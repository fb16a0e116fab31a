//! Model-based testing: seeded random sequences of user actions (histories), checked against an independent oracle.
//!
//! `CHUNKLINE_TEST_SEED` runs only the history with that seed. `bench/soak --only model` runs thousands.

use chunkline_tests::get_binary_path;
use chunkline_tests::model::{Options, run_histories};

const HISTORY_COUNT: u64 = 60;

#[tokio::test]
async fn every_successful_command_leaves_the_sink_equal_to_the_oracle() {
    let seed = std::env::var("CHUNKLINE_TEST_SEED").map(|seed| seed.parse().unwrap());
    let options = Options {
        seeds: seed.map_or(0..HISTORY_COUNT, |seed| seed..seed + 1),
        worker_count: 3,
        binary_directory: get_binary_path("chunkline").parent().unwrap().to_owned(),
    };
    let report = run_histories(&options).await;
    assert!(report.count_failures() == 0, "\n{report}");
}
