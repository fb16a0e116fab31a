//! The latency of a minimal job, from command start to exit, with the workers already running.

use super::chunkline_copy;
use super::cluster::PeerClusters;
use super::mode::{REMOTE_CHUNKING, ROWS_IN_MESSAGES};
use super::tables::Tables;
use crate::Figure;
use crate::timing::{ROUND_COUNT, compute_medians};

pub async fn run() -> Vec<Figure> {
    let tables = Tables::new(10).await;
    let mut clusters = PeerClusters::start_warmed_up(&tables).await;
    let mut time_mode = async |mode| {
        let ([seconds, ..], startup_seconds) =
            tables.run_and_check(clusters.get_for_mode(mode).time_command(mode)).await;
        (seconds, startup_seconds)
    };
    let consumers = chunkline_copy::Consumers::start(&tables.env).await;
    let mut rounds = Vec::new();
    for _ in 0..ROUND_COUNT {
        let [chunkline_seconds, ..] = tables
            .run_and_check(consumers.time_job(&chunkline_copy::build_rows_in_messages_job()))
            .await;
        let (spring_seconds, celery_seconds) =
            (time_mode(REMOTE_CHUNKING).await, time_mode(ROWS_IN_MESSAGES).await);
        rounds.push([
            chunkline_seconds,
            spring_seconds.0,
            spring_seconds.1,
            celery_seconds.0,
            celery_seconds.1,
        ]);
    }
    let [
        chunkline_seconds,
        spring_seconds,
        jvm_startup_seconds,
        celery_seconds,
        python_startup_seconds,
    ] = compute_medians(&rounds);
    vec![
        Figure::new("Chunkline: seconds", chunkline_seconds),
        Figure::new("  ratio to Spring Batch", chunkline_seconds / spring_seconds).at_most(0.1),
        Figure::new(format!("{}: seconds", REMOTE_CHUNKING.format_label()), spring_seconds),
        Figure::new("  of which start-up and exit", jvm_startup_seconds),
        Figure::new(format!("{}: seconds", ROWS_IN_MESSAGES.format_label()), celery_seconds),
        Figure::new("  of which start-up and exit", python_startup_seconds),
    ]
}
