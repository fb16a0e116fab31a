//! Writes log events as lines of text or of JSON.
//!
//! Each value is redacted separately, since redacting a serialized JSON line could remove its quotes.

use std::fmt::Debug;

use chrono::{SecondsFormat, Utc};
use chunkline_core::process::{get_process_name, print_to_stderr};
use chunkline_core::secret::redact;
use serde_json::{Map, Value, json};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use super::is_in_library;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

pub(super) const NOTICE_TARGET: &str = "chunkline::notes";

/// The severity of a notice, which sets its log level and its prefix.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NoticeLevel {
    Info,
    Warning,
    Error,
}

/// Emits `text` as a `tracing` event for the user. The subscriber of [`Telemetry`](super::Telemetry) prints it at any
/// `--log` level, and omits the time in the text format.
pub fn emit_notice(level: NoticeLevel, text: &str) {
    match level {
        NoticeLevel::Info => tracing::info!(target: NOTICE_TARGET, "{text}"),
        NoticeLevel::Warning => tracing::warn!(target: NOTICE_TARGET, "warning: {text}"),
        NoticeLevel::Error => tracing::error!(target: NOTICE_TARGET, "error: {text}"),
    }
}

pub(super) struct LogLayer {
    pub format: LogFormat,
    pub print: fn(&str),
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for LogLayer {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        if let (LogFormat::Json, Some(span)) = (self.format, context.span(id)) {
            let mut fields = Fields::default();
            attributes.record(&mut fields);
            span.extensions_mut().insert(fields);
        }
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        if let Some(span) = context.span(id)
            && let Some(fields) = span.extensions_mut().get_mut::<Fields>()
        {
            values.record(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let time = Utc::now().to_rfc3339_opts(SecondsFormat::Micros, true);
        let level = event.metadata().level();
        let mut fields = Fields::default();
        event.record(&mut fields);
        // Chunkline's own messages already contain the values of their fields.
        let is_chunkline_event = is_in_library(event.metadata().target(), "chunkline");
        let field_text = if is_chunkline_event { String::new() } else { fields.format_pairs() };
        for span in context.event_scope(event).into_iter().flatten() {
            fields.0.extend(
                span.extensions()
                    .get::<Fields>()
                    .iter()
                    .flat_map(|span_fields| span_fields.0.clone()),
            );
        }
        let mut line = Map::from_iter([
            ("time".to_owned(), json!(time)),
            ("level".to_owned(), json!(level.as_str().to_lowercase())),
            ("process".to_owned(), json!(get_process_name())),
        ]);
        for (name, value) in fields.0 {
            line.entry(name)
                .or_insert_with(|| value.as_str().map(redact).map_or(value, Value::from));
        }
        let message = line.get("message").and_then(Value::as_str).unwrap_or_default();
        let message = sanitize_for_terminal(&format!("{message}{field_text}"));
        match self.format {
            LogFormat::Json => print_to_stderr(&Value::Object(line).to_string()),
            LogFormat::Text if event.metadata().target() == NOTICE_TARGET => (self.print)(&message),
            LogFormat::Text => (self.print)(&format!("{time} {level:>5} {}", message.trim_end())),
        }
    }
}

/// Redacts secrets in `text` and replaces control characters other than `\n` and `\t` with U+FFFD, to prevent terminal
/// escape injection.
pub fn sanitize_for_terminal(text: &str) -> String {
    redact(text).replace(
        |character: char| character.is_control() && !"\n\t".contains(character),
        "\u{fffd}",
    )
}

#[derive(Default)]
struct Fields(Vec<(&'static str, Value)>);

impl Fields {
    /// Returns ` name=value` for each field except `message`.
    fn format_pairs(&self) -> String {
        let pairs = self.0.iter().filter(|(name, _)| *name != "message");
        pairs
            .map(|(name, value)| match value {
                Value::String(text) => format!(" {name}={text}"),
                value => format!(" {name}={value}"),
            })
            .collect()
    }

    fn set_field(&mut self, field: &Field, value: impl Into<Value>) {
        // Field names with a dot belong to OpenTelemetry.
        if !field.name().contains('.') {
            self.0.retain(|(name, _)| *name != field.name());
            self.0.push((field.name(), value.into()));
        }
    }
}

impl Visit for Fields {
    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set_field(field, value);
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set_field(field, value);
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.set_field(field, format!("{value:?}"));
    }
}
