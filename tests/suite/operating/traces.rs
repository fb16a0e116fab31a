//! Each chunk has one trace, which extends from publication to commit and contains no secret.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::Bytes;
use axum::routing::post;
use chunkline_simulator::Behaviour;
use chunkline_tests::{on_each, scoring};
use nix::sys::signal::Signal;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, Span};
use prost::Message;
use tokio::net::TcpListener;

use super::*;
use crate::apis::secrets::{SECRET_CANARY, start_echo_api};

on_each!([rabbit = Postgres + Rabbit, sqlite = Sqlite + Memory]:
    each_chunk_is_one_trace_from_its_producer_to_its_commit,
);

const OTLP_ENDPOINT_VARIABLE: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";

/// Receives OTLP over HTTP from the test environment's processes.
struct Collector(Arc<Mutex<Vec<ResourceSpans>>>);

impl Collector {
    async fn start(env: &mut TestEnvironment) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        env.set_variable(
            OTLP_ENDPOINT_VARIABLE,
            &format!("http://{}", listener.local_addr().unwrap()),
        );
        // With this delay, spans arrive only if they are flushed on exit.
        env.set_variable("OTEL_BSP_SCHEDULE_DELAY", "600000");
        let received_spans = Arc::new(Mutex::new(Vec::new()));
        let collector = Self(received_spans.clone());
        let receive_spans = async move |body: Bytes| {
            let request = ExportTraceServiceRequest::decode(body).unwrap();
            received_spans.lock().unwrap().extend(request.resource_spans);
        };
        tokio::spawn(
            axum::serve(listener, Router::new().route("/v1/traces", post(receive_spans)))
                .into_future(),
        );
        collector
    }

    /// Returns the spans called `name`, each with its service name.
    fn find_spans(&self, name: &str) -> Vec<(String, Span)> {
        let mut matching_spans = Vec::new();
        for batch in self.0.lock().unwrap().iter() {
            let service =
                get_attribute(&batch.resource.as_ref().unwrap().attributes, "service.name");
            let spans = batch.scope_spans.iter().flat_map(|scope| &scope.spans);
            matching_spans.extend(
                spans.filter(|span| span.name == name).map(|span| (service.clone(), span.clone())),
            );
        }
        matching_spans
    }

    fn find_children(&self, parent: &Span, name: &str) -> Vec<(String, Span)> {
        let mut spans = self.find_spans(name);
        spans.retain(|(_, span)| {
            span.trace_id == parent.trace_id && span.parent_span_id == parent.span_id
        });
        spans
    }
}

fn get_attribute(attributes: &[KeyValue], key: &str) -> String {
    let entry = attributes.iter().find(|attribute| attribute.key == key);
    match entry.and_then(|entry| entry.value.clone()?.value) {
        Some(Value::StringValue(text)) => text,
        Some(Value::IntValue(number)) => number.to_string(),
        other => panic!("{key} is {other:?} in {attributes:?}"),
    }
}

async fn stop_consumer(mut consumer: Process) -> String {
    consumer.send_signal(Signal::SIGTERM);
    consumer.wait_for_exit().await.assert_exit_code(0).stderr
}

async fn each_chunk_is_one_trace_from_its_producer_to_its_commit(mut env: TestEnvironment) {
    let collector = Collector::start(&mut env).await;
    let api = scoring::start_simulator(&mut env, 6, Behaviour::default()).await;
    env.write_job(&scoring::build_scoring_job(&api.url(), "", "chunk_size = 2"));
    let consumers = env.start_consumers(1).await;
    let run_id = env.run_job(&[]).await.assert_exit_code(0).run_id();
    for consumer in consumers {
        stop_consumer(consumer).await;
    }

    let consumer_service = if env.transport_kind == TransportKind::Rabbit {
        "chunkline-consumer"
    } else {
        "chunkline"
    };
    let mut chunk_ids = Vec::new();
    for (service, publish_span) in collector.find_spans("publish") {
        assert_eq!((&*service, &*publish_span.parent_span_id), ("chunkline", &[][..]));
        let get_chunk_id =
            |span: &Span| ["run", "step", "chunk"].map(|key| get_attribute(&span.attributes, key));
        let [(service, process_span)] =
            collector.find_children(&publish_span, "process").try_into().unwrap();
        assert_eq!(
            (&*service, get_chunk_id(&process_span)),
            (consumer_service, get_chunk_id(&publish_span))
        );

        let [(_, commit_span)] =
            collector.find_children(&process_span, "commit").try_into().unwrap();
        let call_spans: [_; 2] = collector.find_children(&process_span, "call").try_into().unwrap();
        for (_, call_span) in call_spans {
            assert_eq!(get_attribute(&call_span.attributes, "http.response.status_code"), "200");
            assert!(call_span.end_time_unix_nano <= commit_span.start_time_unix_nano);
        }
        chunk_ids.push(get_chunk_id(&publish_span).join("/"));
    }
    chunk_ids.sort();
    assert_eq!(chunk_ids, [1, 2, 3].map(|chunk| format!("{run_id}/score/{chunk}")));
}

#[tokio::test]
async fn an_echoed_secret_appears_in_no_span_metric_or_json_log() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    let collector = Collector::start(&mut env).await;
    scoring::start_simulator(&mut env, 9, Behaviour::default()).await;
    env.set_variable(scoring::SECRET_VARIABLE, &format!("a+b/{SECRET_CANARY}=="));
    env.set_variable("CHUNKLINE_LOG", "trace");
    env.set_variable("CHUNKLINE_LOG_FORMAT", "json");
    env
        .execute_sql(&format!(
            "CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql AS
                 $$ BEGIN RAISE insufficient_privilege USING message = 'no right to a+b/{SECRET_CANARY}=='; END $$;
             CREATE TRIGGER tell BEFORE INSERT ON scores EXECUTE FUNCTION tell()"
        ))
        .await;
    let api = start_echo_api(Arc::new(AtomicU64::new(200))).await;
    let job = scoring::build_scoring_job(&api, "attempts = 1", "skip_limit = 2");
    env.write_job(&job.replace("query = {", "query = { token = '${secrets.scoring_key}',"));
    let consumer = env.start_consumer(&LISTEN_ARGUMENTS);
    let failed_run = env.run_job(&[]).await.assert_exit_code(1);

    let metrics = Endpoints::discover(&consumer).await.get("/metrics").await.1;
    assert!(metrics.contains("api_calls_total") && !metrics.contains(SECRET_CANARY), "{metrics}");
    let log =
        format!("{:?}", logs::parse_lines(&(failed_run.stderr + &stop_consumer(consumer).await)));
    let spans = format!("{:?}", collector.0.lock().unwrap());
    for output in [log, spans] {
        assert!(
            output.contains("Bearer [secret]") && output.contains("no right to [secret]"),
            "{output}"
        );
        assert!(!output.contains(SECRET_CANARY), "{output}");
    }
}

#[tokio::test]
async fn an_unreachable_collector_causes_a_warning() {
    let mut env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    prepare_chunked_copy(&env, 1).await;
    let (_socket, address) = reserve_closed_port();
    env.set_variable(OTLP_ENDPOINT_VARIABLE, &format!("http://{address}"));
    env.run_job(&[]).await.assert_exit_code(0).assert_output_contains("spans");
    assert_copied_exactly_once(&env).await;
}
