//! The export of spans to an OpenTelemetry collector.

use std::env;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use chunkline_core::process::{get_process_name, get_program_name};
use chunkline_core::secret::redact;
use opentelemetry::trace::{Status, TracerProvider};
use opentelemetry::{Key, KeyValue, Value};
use opentelemetry_otlp::ExporterBuildError;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, SpanData, SpanExporter};
use tracing::Subscriber;
use tracing_opentelemetry::OpenTelemetryLayer;
use tracing_subscriber::registry::LookupSpan;

/// Bounds how long an unreachable collector can delay process exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct TraceExporter(SdkTracerProvider);

impl TraceExporter {
    /// Returns `None` unless the standard `OTEL_*` variables configure a collector.
    pub fn from_environment() -> Result<Option<Self>, ExporterBuildError> {
        let get_variable = |name| env::var(name).unwrap_or_default();
        let endpoints = ["OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"];
        if endpoints.map(get_variable).iter().all(String::is_empty)
            || get_variable("OTEL_SDK_DISABLED").eq_ignore_ascii_case("true")
        {
            return Ok(None);
        }
        let otlp = opentelemetry_otlp::SpanExporter::builder().with_http().build()?;
        let provider = SdkTracerProvider::builder()
            .with_resource(build_resource())
            .with_batch_exporter(RedactingExporter { otlp, is_failing: false.into() });
        Ok(Some(Self(provider.build())))
    }

    pub fn build_layer<S>(&self) -> OpenTelemetryLayer<S, SdkTracer>
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        tracing_opentelemetry::layer()
            .with_tracer(self.0.tracer("chunkline"))
            .with_location(false)
            .with_threads(false)
            .with_target(false)
            .with_tracked_inactivity(false)
    }
}

impl Drop for TraceExporter {
    fn drop(&mut self) {
        if let Err(error) = self.0.shutdown_with_timeout(FLUSH_TIMEOUT) {
            tracing::warn!("the last spans were not sent: {error}");
        }
    }
}

/// Builds the resource from the standard `OTEL_*` variables, with defaults for the `service.*` attributes.
fn build_resource() -> Resource {
    let configured_resource = Resource::builder().build();
    let defaults = [
        ("service.name", get_program_name()),
        ("service.version", env!("CARGO_PKG_VERSION").to_owned()),
        ("service.instance.id", get_process_name().to_owned()),
    ];
    let missing_attributes = defaults.into_iter().filter(|(key, _)| {
        let value = configured_resource.get(&Key::from_static_str(key));
        value.is_none_or(|value| value.as_str().starts_with("unknown_service"))
    });
    Resource::builder()
        .with_attributes(missing_attributes.map(|(key, value)| KeyValue::new(key, value)))
        .build()
}

/// An exporter that redacts secrets in spans. This is needed because span events contain log messages.
#[derive(Debug)]
struct RedactingExporter {
    otlp: opentelemetry_otlp::SpanExporter,
    /// Whether the last export failed, so that a collector outage logs only one warning.
    is_failing: AtomicBool,
}

impl SpanExporter for RedactingExporter {
    async fn export(&self, mut spans: Vec<SpanData>) -> OTelSdkResult {
        spans.iter_mut().for_each(redact_span);
        let result = self.otlp.export(spans).await;
        if let (false, Err(error)) = (self.is_failing.swap(result.is_err(), Relaxed), &result) {
            tracing::warn!(
                "spans are dropped until the collector accepts them (OTLP over HTTP): {error}"
            );
        }
        result
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.otlp.shutdown_with_timeout(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}

fn redact_span(span: &mut SpanData) {
    if let Status::Error { description } = &mut span.status {
        *description = redact(description).into();
    }
    let events = &mut span.events.events;
    events.iter_mut().for_each(|event| event.name = redact(&event.name).into());
    let event_attributes = events.iter_mut().flat_map(|event| &mut event.attributes);
    for KeyValue { value, .. } in span.attributes.iter_mut().chain(event_attributes) {
        if let Value::String(text) = value {
            *text = redact(text.as_str()).into();
        }
    }
}
