//! A table-to-table copy by PostgreSQL alone, by Chunkline, and by each mode of each peer.

use std::fs;
use std::path::PathBuf;

use super::chart::{self, Bar, BarKind};
use super::cluster::PeerClusters;
use super::mode::{MODES, Mode, REMOTE_CHUNKING, ROWS_IN_MESSAGES};
use super::tables::{EXPECTED_ROWS_QUERY, ROW_COUNT, Tables};
use super::{Cost, chunkline_copy};
use crate::timing::{ROUND_COUNT, compute_medians, time_future};
use crate::{Figure, Scale};

const BASELINE_LABEL: &str = "INSERT ... SELECT";
const MESSAGES_LABEL: &str = "Chunkline, rows in messages";
const PARTITIONED_LABEL: &str = "Chunkline, partitioned";

struct Results {
    baseline_seconds: f64,
    rows_in_messages: Cost,
    partitioned: Cost,
    peers: Vec<PeerResult>,
}

struct PeerResult {
    mode: Mode,
    /// The job's duration with every process already warmed up. Chunkline's whole command is compared with this time.
    seconds: f64,
    command: Cost,
    startup_seconds: f64,
}

pub async fn run(scale: Scale, chart: Option<PathBuf>) -> Vec<Figure> {
    let row_count = scale.apply_to(ROW_COUNT);
    let results = measure_systems(&Tables::new(row_count).await).await;
    if let Some(path) = chart {
        fs::write(path, chart::render_chart(row_count, results.build_bars()))
            .expect("the chart can be written");
    }
    results.build_figures(row_count)
}

async fn measure_systems(tables: &Tables) -> Results {
    let env = &tables.env;
    let mut clusters = PeerClusters::start_warmed_up(tables).await;
    let consumers = chunkline_copy::Consumers::start(env).await;
    let (mut baseline_seconds, mut rows_in_messages, mut partitioned, mut warm_rounds) =
        (vec![], vec![], vec![], vec![]);
    for _ in 0..ROUND_COUNT {
        baseline_seconds.push([tables
            .run_and_check(time_future(
                env.execute_sql(&format!("INSERT INTO dst {EXPECTED_ROWS_QUERY}")),
            ))
            .await]);
        rows_in_messages.push(
            tables
                .run_and_check(consumers.time_job(&chunkline_copy::build_rows_in_messages_job()))
                .await,
        );
        partitioned
            .push(tables.run_and_check(consumers.time_job(chunkline_copy::PARTITIONED_JOB)).await);
        let mut round = [0.0; MODES.len()];
        for (seconds, mode) in round.iter_mut().zip(MODES) {
            *seconds = tables
                .run_and_check(clusters.get_for_mode(mode).time_job(&mode.format_request()))
                .await;
        }
        warm_rounds.push(round);
    }

    let mut peers = Vec::new();
    for (seconds, mode) in compute_medians(&warm_rounds).into_iter().zip(MODES) {
        let (command, startup_seconds) =
            tables.run_and_check(clusters.get_for_mode(mode).time_command(mode)).await;
        peers.push(PeerResult { mode, seconds, command, startup_seconds });
    }
    let [baseline_seconds] = compute_medians(&baseline_seconds);
    Results {
        baseline_seconds,
        rows_in_messages: compute_medians(&rows_in_messages),
        partitioned: compute_medians(&partitioned),
        peers,
    }
}

impl Results {
    fn build_figures(&self, row_count: u64) -> Vec<Figure> {
        let (rows_in_messages, partitioned) = (self.rows_in_messages[0], self.partitioned[0]);
        let build_speedup_figure = |mode: Mode| {
            let peer = self.peers.iter().find(|peer| peer.mode.name == mode.name).unwrap();
            Figure::new(
                format!("  speedup over {}", mode.format_label()),
                peer.seconds / rows_in_messages,
            )
        };
        let best_peer_seconds =
            self.peers.iter().map(|peer| peer.seconds).fold(f64::INFINITY, f64::min);

        let mut figures = vec![
            Figure::new(
                format!("{BASELINE_LABEL} of {row_count} rows: seconds"),
                self.baseline_seconds,
            ),
            Figure::new(format!("{MESSAGES_LABEL}: seconds"), rows_in_messages),
            Figure::new(
                format!("  ratio to {BASELINE_LABEL}"),
                rows_in_messages / self.baseline_seconds,
            )
            .at_most(1.25),
            build_speedup_figure(REMOTE_CHUNKING).at_least(3.0),
            build_speedup_figure(ROWS_IN_MESSAGES).at_least(2.0),
        ];
        figures.extend(build_memory_figures(self.rows_in_messages));
        figures.extend([
            Figure::new(format!("{PARTITIONED_LABEL}: seconds"), partitioned),
            Figure::new(
                format!("  ratio to {BASELINE_LABEL}"),
                partitioned / self.baseline_seconds,
            )
            .at_most(1.0),
            Figure::new("  speedup over the peers' best mode", best_peer_seconds / partitioned)
                .at_least(1.0),
        ]);
        figures.extend(build_memory_figures(self.partitioned));
        for peer in &self.peers {
            figures.extend([
                Figure::new(
                    format!("{}: seconds, without start-up", peer.mode.format_label()),
                    peer.seconds,
                ),
                Figure::new("  seconds as a whole command, timed once", peer.command[0]),
                Figure::new("    of which start-up and exit", peer.startup_seconds),
            ]);
            figures.extend(build_memory_figures(peer.command));
        }
        figures
    }

    fn build_bars(&self) -> Vec<Bar> {
        let build_bar = |label: &str, seconds, kind| Bar { label: label.to_owned(), seconds, kind };
        let mut bars = vec![
            build_bar(
                &format!("PostgreSQL alone, {BASELINE_LABEL}"),
                self.baseline_seconds,
                BarKind::Database,
            ),
            build_bar(MESSAGES_LABEL, self.rows_in_messages[0], BarKind::Chunkline),
            build_bar(PARTITIONED_LABEL, self.partitioned[0], BarKind::Chunkline),
        ];
        bars.extend(
            self.peers
                .iter()
                .map(|peer| build_bar(&peer.mode.format_label(), peer.seconds, BarKind::Peer)),
        );
        bars
    }
}

fn build_memory_figures([_, total_megabytes, max_megabytes]: Cost) -> [Figure; 2] {
    [
        Figure::new("  peak MB of all processes", total_megabytes.round()),
        Figure::new("  peak MB of the largest process", max_megabytes.round()),
    ]
}
