//! The logs, trace export and HTTP endpoints of a process.

mod endpoints;
mod export;
mod logs;

use tracing::Metadata;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

pub use endpoints::{Listen, Readiness};
pub use logs::{LogFormat, NoticeLevel, emit_notice, sanitize_for_terminal};

use export::TraceExporter;
use logs::{LogLayer, NOTICE_TARGET};

/// The dependencies that emit `tracing` events. Their events are disabled at every level, because they log URLs,
/// headers and statements; their failures are returned as errors. An entry such as `sqlx` also matches `sqlx_*`.
const SILENCED_LIBRARIES: [&str; 13] = [
    "amq_protocol",
    "axum",
    "h2",
    "hickory",
    "hyper",
    "lapin",
    "mongodb",
    "opentelemetry",
    "quinn",
    "reqwest",
    "sqlx",
    "tracing_opentelemetry",
    "tracing_subscriber",
];

/// Whether `target` is in the crate `library`, or in a crate with that prefix, such as `sqlx_postgres` for `sqlx`.
fn is_in_library(target: &str, library: &str) -> bool {
    target
        .strip_prefix(library)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with([':', '_', '-']))
}

/// Enables Chunkline's events and those of a program that embeds it.
fn is_enabled(metadata: &Metadata<'_>, level: LevelFilter, are_spans_enabled: bool) -> bool {
    match metadata.target() {
        NOTICE_TARGET => true,
        target if SILENCED_LIBRARIES.iter().any(|library| is_in_library(target, library)) => false,
        _ if metadata.is_span() => are_spans_enabled,
        _ => *metadata.level() <= level,
    }
}

/// Flushes the remaining spans when it is dropped.
#[must_use]
pub struct Telemetry {
    _traces: Option<TraceExporter>,
}

impl Telemetry {
    /// Installs the global subscriber. Log lines in text format are written with `print`.
    pub fn start(level: LevelFilter, format: LogFormat, print: fn(&str)) -> Self {
        let (traces, traces_error) = match TraceExporter::from_environment() {
            Ok(traces) => (traces, None),
            Err(error) => (None, Some(error)),
        };
        // Spans are created only if the trace exporter or the JSON log uses them.
        let are_spans_enabled = traces.is_some() || format == LogFormat::Json;
        let event_filter =
            filter_fn(move |metadata| is_enabled(metadata, level, are_spans_enabled));
        let subscriber = tracing_subscriber::registry()
            .with(LogLayer { format, print })
            .with(traces.as_ref().map(TraceExporter::build_layer))
            .with(event_filter.with_max_level_hint(level.max(LevelFilter::INFO)));
        // A program that embeds Chunkline may have installed its own subscriber.
        let _ = tracing::subscriber::set_global_default(subscriber);
        traces_error.inspect(|error| tracing::warn!("continuing without traces: {error}"));
        Self { _traces: traces }
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;

    use super::*;

    #[test]
    fn application_events_are_logged_with_fields_and_library_events_are_dropped() {
        static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());
        let subscriber = tracing_subscriber::registry()
            .with(LogLayer {
                format: LogFormat::Text,
                print: |line| LINES.lock().push(line.to_owned()),
            })
            .with(filter_fn(|metadata| is_enabled(metadata, LevelFilter::INFO, false)));
        chunkline_core::secret::Secret::new("zq7-logged-key");
        tracing::subscriber::with_default(subscriber, || {
            tracing::info!(target: "scores::model", id = 7, key = "zq7-logged-key", "scored");
            tracing::debug!(target: "scores::model", "below the level");
            tracing::warn!(target: "hyperloop", "similar name");
            tracing::warn!(target: "sqlx_postgres::options", "ignoring a parameter");
            tracing::warn!(target: "sqlx::query", "slow statement");
            tracing::info!(run = "copy-1", "own event");
        });
        let lines = LINES.lock();
        let messages: Vec<_> = lines.iter().map(|line| line.split_once("  ").unwrap().1).collect();
        assert_eq!(
            messages,
            ["INFO scored id=7 key=[secret]", "WARN similar name", "INFO own event"]
        );
    }

    #[test]
    fn every_library_that_depends_on_tracing_is_silenced() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../Cargo.lock");
        let lock_file: toml::Table = std::fs::read_to_string(path).unwrap().parse().unwrap();
        let uses_tracing = |package: &&toml::Value| {
            let dependencies = package.get("dependencies").and_then(toml::Value::as_array);
            package.get("source").is_some()
                && dependencies.is_some_and(|names| names.contains(&"tracing".into()))
        };
        for package in lock_file["package"].as_array().unwrap().iter().filter(uses_tracing) {
            let name = package["name"].as_str().unwrap().replace('-', "_");
            assert!(
                SILENCED_LIBRARIES.iter().any(|library| is_in_library(&name, library)),
                "{name}"
            );
        }
    }
}
