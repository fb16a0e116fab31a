//! The weather job on three workers of each system, against an API that rejects calls over its rate limit.

use chunkline_simulator::{Behaviour, KEY, Simulator};
use chunkline_tests::scoring::build_latency_behaviour;
use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind, forecast};

use super::cluster::PeerCluster;
use super::peer::Peer;
use crate::api::{CALLS_PER_SECOND, CONSUMER_COUNT};
use crate::{Figure, Scale};

const FORECAST_ISSUE_TIME: &str = "202610010500";

/// The per-worker rate limits to test: the API's limit, and that limit divided by the worker count.
const WORKER_RATES: [u64; 2] = [CALLS_PER_SECOND, CALLS_PER_SECOND / CONSUMER_COUNT as u64];

/// Celery options with enough threads for one worker to reach the API's whole rate limit.
const CELERY_THREAD_POOL_OPTIONS: [&str; 3] =
    ["--pool=threads", "--concurrency=64", "--prefetch-multiplier=1"];

pub async fn run(scale: Scale) -> Vec<Figure> {
    let cell_count = scale.apply_to(360);
    let mut figures = Vec::from(measure_chunkline(cell_count).await);
    for peer in [Peer::Spring, Peer::Celery] {
        for rate in WORKER_RATES {
            figures.extend(measure_peer(peer, rate, cell_count).await);
        }
    }
    figures
}

async fn create_environment(cell_count: u64) -> (TestEnvironment, Simulator) {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    let behaviour =
        Behaviour { rate: Some(CALLS_PER_SECOND as usize), ..build_latency_behaviour(1500) };
    let simulator = forecast::start_simulator(&mut env, cell_count, behaviour).await;
    (env, simulator)
}

async fn measure_chunkline(cell_count: u64) -> [Figure; 3] {
    let (env, simulator) = create_environment(cell_count).await;
    let _consumers = env.start_consumers(CONSUMER_COUNT).await;
    let (api, issue) =
        (format!("api={}", simulator.kma_url()), format!("issue={FORECAST_ISSUE_TIME}"));
    let (run, usage) = env.start_run(&["--param", &api, "--param", &issue]).wait_and_measure();
    run.assert_exit_code(0);
    forecast::assert_forecast_rows(&env, cell_count, FORECAST_ISSUE_TIME).await;
    let [seconds, rejected_calls, peak] =
        build_figures(&format!("Chunkline, {cell_count} cells"), usage.seconds, &simulator);
    [seconds, rejected_calls.at_most(0.0), peak]
}

async fn measure_peer(peer: Peer, rate: u64, cell_count: u64) -> [Figure; 3] {
    let (mut env, simulator) = create_environment(cell_count).await;
    env
        .execute_sql(&format!(
            "CREATE TABLE cells AS SELECT n::bigint AS id, 50 + n % 50 AS nx, 60 + n / 50 AS ny
                 FROM generate_series(0, {cell_count} - 1) AS n;
             CREATE TABLE forecast (nx bigint, ny bigint, issued_at timestamptz, forecast_at timestamptz,
                 temperature_c float, max_temperature_c float, humidity_pct float, wind_east_ms float,
                 PRIMARY KEY (nx, ny, forecast_at))"
        ))
        .await;
    env.set_variable("PEER_RATE", &rate.to_string());
    let mut cluster =
        PeerCluster::start_with(peer, &env, CONSUMER_COUNT, &CELERY_THREAD_POOL_OPTIONS).await;
    let api = simulator.kma_url();
    let seconds = cluster
        .time_job(&format!(
            "mode=weather workers={CONSUMER_COUNT} api={api} key={KEY} issue={FORECAST_ISSUE_TIME}"
        ))
        .await;
    forecast::assert_forecast_rows(&env, cell_count, FORECAST_ISSUE_TIME).await;
    build_figures(&format!("{}, {rate}/s per worker", peer.title()), seconds, &simulator)
}

fn build_figures(system: &str, seconds: f64, simulator: &Simulator) -> [Figure; 3] {
    let counts = simulator.counts();
    [
        Figure::new(format!("{system}: seconds"), seconds),
        Figure::new("  calls over the limit", counts.rejected.rate as f64),
        Figure::new("  peak calls per second", counts.peak_per_second as f64),
    ]
}
