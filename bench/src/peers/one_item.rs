//! The overhead per chunk, measured with single-row chunks.

use super::cluster::PeerCluster;
use super::mode::{Mode, ROWS_IN_MESSAGES};
use super::peer::Peer;
use super::tables::Tables;
use super::{WORKER_COUNT, chunkline_copy};
use crate::timing::{REDUCED_ROUND_COUNT, compute_medians};
use crate::{Figure, Scale};

/// Celery needs several publishers, since each waits for one publisher confirm at a time.
const PUBLISHER_COUNT: usize = 4;

/// Celery options that run tasks on the worker's main thread: for tasks this short, dispatching to another thread costs
/// more than it saves.
const CELERY_SOLO_OPTIONS: [&str; 3] =
    ["--pool=solo", "--concurrency=1", "--prefetch-multiplier=64"];

pub async fn run(scale: Scale) -> Vec<Figure> {
    let chunk_count = scale.apply_to(15_000);
    let tables = Tables::new(chunk_count).await;
    let mut celery =
        PeerCluster::start_with(Peer::Celery, &tables.env, WORKER_COUNT, &CELERY_SOLO_OPTIONS)
            .await;
    let job = format!("{}chunk_size = 1", chunkline_copy::build_rows_in_messages_job());
    let request = format!(
        "{} publishers={PUBLISHER_COUNT}",
        Mode { chunk_size: 1, ..ROWS_IN_MESSAGES }.format_request()
    );

    let consumers = chunkline_copy::Consumers::start(&tables.env).await;
    let mut rounds = Vec::new();
    for _ in 0..REDUCED_ROUND_COUNT {
        let [seconds, ..] = tables.run_and_check(consumers.time_job(&job)).await;
        rounds.push([seconds, tables.run_and_check(celery.time_job(&request)).await]);
    }
    assert_eq!(
        tables.env.count_rows("chunkline_completions").await as u64,
        chunk_count * REDUCED_ROUND_COUNT as u64
    );
    let [chunkline_rate, celery_rate] =
        compute_medians(&rounds).map(|seconds| chunk_count as f64 / seconds);
    vec![
        Figure::new("Chunkline: chunks per second, whole command", chunkline_rate.round()),
        Figure::new("Celery: chunks per second, without start-up", celery_rate.round()),
        Figure::new("  ratio of Chunkline's rate to Celery's", chunkline_rate / celery_rate)
            .at_least(10.0),
    ]
}
