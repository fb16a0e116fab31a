//! The spans of a chunk. Each chunk has a separate trace, whose context is propagated from the producer to a consumer
//! in the message.

use std::collections::HashMap;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::{Span, field, info_span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::ChunkMetadata;

/// The header of W3C Trace Context.
pub const TRACEPARENT: &str = "traceparent";

/// Returns the root span of a chunk's trace, and the `traceparent` for its message if tracing is enabled.
pub fn start_publish_span(
    &ChunkMetadata { job, run, step, chunk }: &ChunkMetadata<'_>,
) -> (Span, Option<String>) {
    let span = info_span!(parent: None, "publish", job, run, step, chunk, otel.kind = "producer");
    if span.is_disabled() {
        return (span, None);
    }
    let mut headers = HashMap::new();
    TraceContextPropagator::new().inject_context(&span.context(), &mut headers);
    (span, headers.remove(TRACEPARENT))
}

/// Returns the span in which a consumer processes a chunk.
pub fn start_process_span(
    &ChunkMetadata { job, run, step, chunk }: &ChunkMetadata<'_>,
    traceparent: Option<String>,
) -> Span {
    let span = info_span!(
        parent: None, "process", job, run, step, chunk,
        otel.kind = "consumer", otel.status_description = field::Empty
    );
    if let Some(traceparent) = traceparent {
        let headers = HashMap::from([(TRACEPARENT.to_owned(), traceparent)]);
        // `set_parent` fails only if tracing is disabled.
        let _ = span.set_parent(TraceContextPropagator::new().extract(&headers));
    }
    span
}

/// Marks a span that has the field `otel.status_description` as failed.
pub fn mark_failed(span: &Span, cause: impl std::fmt::Display) {
    span.record("otel.status_description", field::display(cause));
}
