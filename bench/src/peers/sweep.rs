//! A parameter sweep: times each peer mode with several chunk sizes and writers, to select the settings for `copy`.

use super::cluster::PeerClusters;
use super::mode::{MODES, Mode};
use super::peer::Peer;
use super::tables::{ROW_COUNT, Tables};
use crate::timing::{REDUCED_ROUND_COUNT, compute_median};
use crate::{Figure, Scale};

const COPY_CHUNK_SIZES: [u64; 5] = [1000, 5000, 10_000, 25_000, 50_000];
const INSERT_CHUNK_SIZES: [u64; 3] = [1000, 10_000, 50_000];

pub async fn run(scale: Scale) -> Vec<Figure> {
    let row_count = scale.apply_to(ROW_COUNT / 2);
    let tables = Tables::new(row_count).await;
    let mut clusters = PeerClusters::start_warmed_up(&tables).await;
    let mut settings: Vec<_> =
        MODES.into_iter().flat_map(list_variants).map(|mode| (mode, vec![])).collect();
    for _ in 0..REDUCED_ROUND_COUNT {
        for (mode, times) in &mut settings {
            times.push(
                tables
                    .run_and_check(clusters.get_for_mode(*mode).time_job(&mode.format_request()))
                    .await,
            );
        }
    }
    let build_figure = |(mode, times): (Mode, Vec<_>)| {
        let label =
            format!("{}, {} of {}: seconds", mode.format_label(), mode.writer, mode.chunk_size);
        Figure::new(label, compute_median(times))
    };
    [Figure::new("rows", row_count as f64)]
        .into_iter()
        .chain(settings.into_iter().map(build_figure))
        .collect()
}

fn list_variants(mode: Mode) -> impl Iterator<Item = Mode> {
    let copy_variants =
        COPY_CHUNK_SIZES.map(|size| Mode { chunk_size: size, writer: "COPY", ..mode });
    let insert_variants =
        INSERT_CHUNK_SIZES.map(|size| Mode { chunk_size: size, writer: "INSERT", ..mode });
    copy_variants
        .into_iter()
        .chain(insert_variants.into_iter().filter(|mode| mode.peer == Peer::Spring))
}
