//! The weather job for the whole grid, at the real API's rate and latency.

use std::time::Instant;
use std::{env, fs, path};

use chunkline_simulator::Behaviour;
use chunkline_tests::scoring::build_latency_behaviour;
use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind, forecast};

use crate::api::{CALLS_PER_SECOND, CONSUMER_COUNT};
use crate::{Figure, Scale};

/// The number of grid cells in KMA's table of inhabited locations.
const CELL_COUNT: u64 = 1628;

pub async fn run(scale: Scale) -> Vec<Figure> {
    let behaviour =
        Behaviour { rate: Some(CALLS_PER_SECOND as usize), ..build_latency_behaviour(1500) };
    let latency = behaviour.latency.as_secs_f64();
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    let simulator =
        forecast::start_simulator(&mut env, scale.apply_to(CELL_COUNT), behaviour).await;
    if let Some(job) = env::var_os("JOB") {
        env.write_job(&fs::read_to_string(job).expect("JOB names a job file"));
    }
    let grid =
        env::var_os("GRID").map_or("cities.csv".into(), |grid| path::absolute(grid).unwrap());
    let (api, grid) = (format!("api={}", simulator.kma_url()), format!("grid={}", grid.display()));
    let _consumers = env.start_consumers(CONSUMER_COUNT).await;

    let started_at = Instant::now();
    let run = env.run_job(&["--param", &api, "--param", &grid]).await;
    let elapsed_seconds = started_at.elapsed().as_secs_f64();
    let run = run.assert_exit_code(0).json();
    let cell_count = run["steps"][0]["items_read"].as_u64().unwrap();
    forecast::assert_forecast_rows(&env, cell_count, run["params"]["issue"].as_str().unwrap())
        .await;

    // The lower bound: the earliest start of the last call that the rate limit allows, plus its latency.
    let min_seconds = (cell_count - 1) as f64 / CALLS_PER_SECOND as f64 + latency;
    let counts = simulator.counts();
    vec![
        Figure::new(format!("calls for {cell_count} cells"), counts.calls as f64)
            .at_most(cell_count as f64),
        Figure::new("peak calls per second", counts.peak_per_second as f64)
            .at_most(CALLS_PER_SECOND as f64),
        Figure::new("rows written", env.count_rows("forecast").await as f64),
        Figure::new("seconds for the whole command", elapsed_seconds),
        Figure::new(
            format!("ratio to the lower bound of {min_seconds:.1} s"),
            elapsed_seconds / min_seconds,
        )
        .at_most(1.1),
    ]
}
