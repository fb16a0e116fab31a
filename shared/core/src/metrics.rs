//! The definitions of all Prometheus metrics.
//!
//! Label values are names from job files, never ids or data, so their cardinality is low. A step looks its series up
//! once, and each update is then an atomic addition, whether or not the metrics are scraped.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

type Labels = Vec<(&'static str, String)>;
type MetricFamily<M> = Family<Labels, M>;

const OUTCOMES: [&str; 3] = ["done", "filtered", "failed"];

/// The numbers of items that are done, filtered and failed.
pub type CountsByOutcome = [u64; OUTCOMES.len()];

/// Declares `Metrics` and the global `METRICS`. Each entry is `name: type = constructor, "help text";`.
macro_rules! metrics {
    ($($name:ident: $kind:ty = $new:expr, $help:literal;)*) => {
        struct Metrics {
            registry: Registry,
            $($name: $kind,)*
        }

        static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
            let mut registry = Registry::with_prefix("chunkline");
            Metrics { $($name: register_metric(&mut registry, stringify!($name), $help, $new),)* registry }
        });
    };
}

metrics! {
    chunks_completed: MetricFamily<Counter> = Family::default(), "Chunks that this consumer has committed";
    items: MetricFamily<Counter> = Family::default(), "Items of the committed chunks, by outcome";
    rows_written: MetricFamily<Counter> = Family::default(), "Rows written by the committed chunks";
    chunks_in_hand: MetricFamily<Gauge> = Family::default(), "Chunks that this consumer is processing";
    commit_seconds: MetricFamily<Histogram> = create_duration_histograms(), "Duration of each commit attempt";
    dead_letters: Counter = Counter::default(), "Messages that this consumer has sent to the dead-letter queue";
    api_calls: MetricFamily<Counter> = Family::default(), "Calls that were sent, by outcome";
    api_calls_in_flight: MetricFamily<Gauge> = Family::default(), "Calls that this consumer has in flight";
    api_answer_seconds: MetricFamily<Histogram> = create_duration_histograms(), "Response time of the API";
    api_rate_limit: MetricFamily<Gauge<f64, AtomicU64>> = Family::default(), "Limit on calls per second, across all consumers";
    api_concurrency_limit: MetricFamily<Gauge<f64, AtomicU64>> = Family::default(), "Limit on calls in flight, across all consumers";
    chunks_published: MetricFamily<Counter> = Family::default(), "Chunks that this producer has published, including republished ones";
    step_chunks: MetricFamily<Gauge> = Family::default(), "The step's chunks in the ledger, by state";
    step_items: MetricFamily<Gauge> = Family::default(), "Items of the step's completed chunks, by outcome";
    step_source_items: MetricFamily<Gauge> = Family::default(), "Items in the step's source, once they are counted";
    transient_errors: Counter = Counter::default(), "Transient database or broker errors that were retried";
}

fn register_metric<M: Metric + Clone>(
    registry: &mut Registry,
    name: &str,
    help: &str,
    metric: M,
) -> M {
    registry.register(name, help, metric.clone());
    metric
}

/// Duration histograms, with buckets from a commit on a local disk (1 ms) to a call's default timeout (30 s).
fn create_duration_histograms() -> MetricFamily<Histogram> {
    Family::new_with_constructor(|| {
        Histogram::new([0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0])
    })
}

/// Encodes all metrics as OpenMetrics text.
pub fn encode_metrics() -> String {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &METRICS.registry)
        .expect("writing to memory cannot fail");
    text
}

pub fn count_dead_letter() {
    METRICS.dead_letters.inc();
}

pub fn count_transient_error() {
    METRICS.transient_errors.inc();
}

fn build_step_labels(job: &str, step: &str) -> Labels {
    vec![("job_name", job.to_owned()), ("step", step.to_owned())]
}

fn add_label(labels: &Labels, name: &'static str, value: &str) -> Labels {
    labels.iter().cloned().chain([(name, value.to_owned())]).collect()
}

/// Calls its closure when it is dropped, which includes cancellation.
struct DropGuard<F: FnMut()>(F);

impl<F: FnMut()> Drop for DropGuard<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// A consumer's metrics for one step.
pub struct ConsumerMetrics {
    completed_chunks: Counter,
    items_by_outcome: [Counter; 3],
    written_rows: Counter,
    chunks_in_progress: Gauge,
    commit_durations: Histogram,
}

impl ConsumerMetrics {
    pub fn new(job: &str, step: &str) -> Self {
        let labels = build_step_labels(job, step);
        let get_item_counter =
            |outcome| METRICS.items.get_or_create_owned(&add_label(&labels, "outcome", outcome));
        Self {
            completed_chunks: METRICS.chunks_completed.get_or_create_owned(&labels),
            items_by_outcome: OUTCOMES.map(get_item_counter),
            written_rows: METRICS.rows_written.get_or_create_owned(&labels),
            chunks_in_progress: METRICS.chunks_in_hand.get_or_create_owned(&labels),
            commit_durations: METRICS.commit_seconds.get_or_create_owned(&labels),
        }
    }

    /// Counts a chunk as in progress until the returned guard is dropped.
    pub fn track_chunk(&self) -> impl Sized {
        self.chunks_in_progress.inc();
        DropGuard(|| _ = self.chunks_in_progress.dec())
    }

    /// Times a commit until the returned guard is dropped.
    pub fn time_commit(&self) -> impl Sized {
        let started_at = Instant::now();
        DropGuard(move || self.commit_durations.observe(started_at.elapsed().as_secs_f64()))
    }

    pub fn record_commit(&self, item_counts: CountsByOutcome, row_count: u64) {
        self.completed_chunks.inc();
        self.written_rows.inc_by(row_count);
        for (counter, increment) in self.items_by_outcome.iter().zip(item_counts) {
            counter.inc_by(increment);
        }
    }
}

/// A consumer's metrics for one API.
pub struct ApiMetrics(Labels);

impl ApiMetrics {
    pub fn new(api: &str) -> Self {
        Self(vec![("api", api.to_owned())])
    }

    pub fn record_call_start(&self) {
        METRICS.api_calls_in_flight.get_or_create(&self.0).inc();
    }

    pub fn record_call_end(&self, outcome: &str) {
        METRICS.api_calls_in_flight.get_or_create(&self.0).dec();
        METRICS.api_calls.get_or_create(&add_label(&self.0, "outcome", outcome)).inc();
    }

    pub fn record_response_time(&self, seconds: f64) {
        METRICS.api_answer_seconds.get_or_create(&self.0).observe(seconds);
    }

    /// Sets the gauges of the `rate` and `concurrency` limits. The series of a limit that is `None` is removed.
    pub fn set_limits(&self, rate: Option<f64>, concurrency: Option<f64>) {
        let Metrics { api_rate_limit, api_concurrency_limit, .. } = &*METRICS;
        for (family, limit) in [(api_rate_limit, rate), (api_concurrency_limit, concurrency)] {
            match limit {
                Some(limit) => _ = family.get_or_create(&self.0).set(limit),
                None => _ = family.remove(&self.0),
            }
        }
    }
}

/// A producer's metrics for one step. They cover all consumers, and the work done under earlier producers.
pub struct ProducerMetrics {
    labels: Labels,
    published_chunks: Counter,
    chunks_by_state: [Gauge; 2],
    items_by_outcome: [Gauge; 3],
}

impl ProducerMetrics {
    pub fn new(job: &str, step: &str) -> Self {
        let labels = build_step_labels(job, step);
        let get_chunk_gauge =
            |state| METRICS.step_chunks.get_or_create_owned(&add_label(&labels, "state", state));
        let get_item_gauge = |outcome| {
            METRICS.step_items.get_or_create_owned(&add_label(&labels, "outcome", outcome))
        };
        Self {
            published_chunks: METRICS.chunks_published.get_or_create_owned(&labels),
            chunks_by_state: ["completed", "unfinished"].map(get_chunk_gauge),
            items_by_outcome: OUTCOMES.map(get_item_gauge),
            labels,
        }
    }

    pub fn record_publish(&self) {
        self.published_chunks.inc();
    }

    pub fn set_progress(
        &self,
        completed_chunk_count: u64,
        unfinished_chunk_count: usize,
        item_counts: CountsByOutcome,
        source_item_count: Option<u64>,
    ) {
        let chunk_counts = [completed_chunk_count, unfinished_chunk_count as u64];
        for (gauge, count) in self
            .chunks_by_state
            .iter()
            .zip(chunk_counts)
            .chain(self.items_by_outcome.iter().zip(item_counts))
        {
            gauge.set(count.cast_signed());
        }
        if let Some(total) = source_item_count {
            METRICS.step_source_items.get_or_create(&self.labels).set(total.cast_signed());
        }
    }
}
