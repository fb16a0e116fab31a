//! The modes in which the peers can copy a table, each with the best known settings. `sweep` tries others.

use super::WORKER_COUNT;
use super::peer::Peer;

#[derive(Clone, Copy)]
pub struct Mode {
    pub peer: Peer,
    pub title: &'static str,
    /// The value of `mode` in a launcher request.
    pub name: &'static str,
    pub chunk_size: u64,
    pub writer: &'static str,
}

pub const REMOTE_CHUNKING: Mode =
    build_tuned_mode(Peer::Spring, "remote chunking", "chunking", 50_000);
pub const REMOTE_PARTITIONING: Mode =
    build_tuned_mode(Peer::Spring, "remote partitioning", "partitioning", 50_000);
pub const LOCAL_PARTITIONING: Mode =
    build_tuned_mode(Peer::Spring, "local partitioning", "local", 10_000);
pub const ROWS_IN_MESSAGES: Mode =
    build_tuned_mode(Peer::Celery, "rows in messages", "rows", 50_000);
pub const KEY_RANGES: Mode = build_tuned_mode(Peer::Celery, "key ranges", "ranges", 50_000);

pub const MODES: [Mode; 5] =
    [REMOTE_CHUNKING, REMOTE_PARTITIONING, LOCAL_PARTITIONING, ROWS_IN_MESSAGES, KEY_RANGES];

const fn build_tuned_mode(
    peer: Peer,
    title: &'static str,
    name: &'static str,
    chunk_size: u64,
) -> Mode {
    Mode { peer, title, name, chunk_size, writer: "COPY" }
}

impl Mode {
    pub fn format_label(self) -> String {
        format!("{}, {}", self.peer.title(), self.title)
    }

    /// Returns the input line that makes a launcher run this mode.
    pub fn format_request(self) -> String {
        format!(
            "mode={} size={} writer={} workers={WORKER_COUNT}",
            self.name, self.chunk_size, self.writer
        )
    }

    pub fn uses_workers(self) -> bool {
        self.name != LOCAL_PARTITIONING.name
    }
}
