//! The view of one run: its steps, APIs, consumers and failed items.

use askama::Template;
use chrono::Utc;
use chunkline_api_client::Usage;
use chunkline_core::error::Result;
use chunkline_core::secret::redact;
use chunkline_ledger::{ConsumerHeartbeat, FailureRecord, Ledger, Status};
use indicatif::HumanCount;

use super::api::ApiView;
use super::chart::Chart;
use super::map::ChunkMap;
use crate::format::{self, format_count};
use crate::status::{RunReport, StepReport};

/// The maximum number of failed items shown per step. The `failures` command lists them all.
const MAX_FAILURES_SHOWN: u64 = 20;

#[derive(Template)]
#[template(path = "run.html")]
pub struct RunView {
    pub report: RunReport,
    steps: Vec<StepView>,
    apis: Vec<ApiView>,
    consumers: Vec<ConsumerHeartbeat>,
    failures: Vec<FailedItem>,
}

#[derive(Template)]
#[template(path = "step.html")]
struct StepView {
    step: StepReport,
    map: ChunkMap,
}

struct FailedItem {
    step: String,
    key_name: String,
    record: FailureRecord,
}

impl RunView {
    pub async fn load(ledger: &Ledger, report: RunReport) -> Result<Self> {
        let (mut steps, mut failures) = (Vec::new(), Vec::new());
        for step in &report.steps {
            let map = if report.pruned {
                ChunkMap::default()
            } else {
                ChunkMap::load(ledger, step).await?
            };
            failures.extend(load_first_failures(ledger, step, &map).await?);
            steps.push(StepView { step: step.clone(), map });
        }
        let (mut apis, mut consumers) = (Vec::new(), Vec::new());
        if !matches!(report.status, Status::Completed | Status::Cancelled) {
            let usages = Usage::load_all(ledger).await?.into_iter();
            apis.extend(usages.filter(|usage| usage.runs.contains(&report.run)).map(ApiView::new));
            consumers = ledger.list_consumers(&report.run).await?;
        }
        Ok(Self { report, steps, apis, consumers, failures })
    }

    fn format_elapsed(&self) -> String {
        let elapsed = self.report.ended_at.unwrap_or_else(Utc::now) - self.report.started_at;
        match elapsed.as_seconds_f64().max(0.0) {
            seconds @ ..10.0 => format!("{seconds:.1}s"),
            seconds => format::format_seconds(seconds as u64),
        }
    }

    fn count_failed_items(&self) -> u64 {
        self.report.sum_steps(|step| step.items_failed)
    }
}

/// Queries only the cells of `map` that have failed items, to avoid scanning failures that a retry has resolved.
async fn load_first_failures(
    ledger: &Ledger,
    step: &StepReport,
    map: &ChunkMap,
) -> Result<Vec<FailedItem>> {
    let Some(definition) = step.record.as_chunk_step() else { return Ok(Vec::new()) };
    let (mut records, mut remaining_count) = (Vec::new(), MAX_FAILURES_SHOWN);
    for cell in &map.cells {
        let limit = cell.failed_item_count.min(remaining_count);
        if limit > 0 {
            let step_id = step.record.step_id();
            records.extend(
                ledger
                    .list_failed_items_from(&step_id, cell.first_chunk, limit.cast_signed())
                    .await?,
            );
            remaining_count -= limit;
        }
    }
    let build_failed_item = |record| FailedItem {
        step: step.name.clone(),
        key_name: definition.key_name.clone(),
        record,
    };
    Ok(records.into_iter().map(build_failed_item).collect())
}

/// Returns the CSS class that colours a run's state.
pub fn get_status_class(report: &RunReport) -> &'static str {
    match report.status {
        Status::Running if report.has_producer => "busy",
        Status::Completed if !report.has_failed_items() => "good",
        Status::Running | Status::Paused | Status::Completed => "warn",
        Status::Failed => "bad",
        Status::Cancelled => "idle",
    }
}

impl StepView {
    fn get_percent_processed(&self) -> Option<u64> {
        (self.step.items_processed * 100).checked_div(self.step.items_expected?)
    }

    fn build_chart(&self) -> Chart {
        Chart::new(&self.step.history, None)
    }
}
