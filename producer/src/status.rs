//! A run's status report, shared by the commands and the dashboard.

use chrono::{DateTime, Utc};
use chunkline_core::error::Result;
use chunkline_core::params::Params;
use chunkline_ledger::{ApiUsage, ItemCounts, Ledger, Run, Status, StepDefinition, StepRecord};
use indicatif::HumanCount;
use itertools::Itertools;
use serde::Serialize;

use crate::format::{self, format_count};

/// A run's status and the counts of its steps.
#[derive(Clone, Serialize)]
pub struct RunReport {
    pub run: String,
    pub job: String,
    pub status: Status,
    /// Whether the run has a live producer. If not, a run with `Status::Running` continues once a producer starts.
    pub has_producer: bool,
    pub pruned: bool,
    pub cause: Option<String>,
    pub params: Params,
    pub run_key: Option<String>,
    pub started_at: DateTime<Utc>,
    pub ended_at: Option<DateTime<Utc>>,
    pub steps: Vec<StepReport>,
}

/// The counts of one step of a run.
#[derive(Clone, Serialize)]
pub struct StepReport {
    pub name: String,
    pub started: bool,
    pub completed: bool,
    /// Whether an earlier step has written more rows since this one started.
    pub stale: bool,
    #[serde(skip)]
    pub is_task: bool,
    #[serde(skip)]
    is_export: bool,
    pub chunks: u64,
    pub chunks_completed: u64,
    pub items_read: u64,
    pub items_done: u64,
    pub items_filtered: u64,
    pub items_failed: u64,
    pub rows_written: u64,
    /// The API call count, including retries. Each call adds its `usage` value to `api_cost`, or else its `cost`, or
    /// else 1.
    pub api_calls: u64,
    pub api_cache_hits: u64,
    pub api_cost: f64,
    /// `items_read`, plus the items whose API calls have finished but that are not committed yet.
    pub items_processed: u64,
    /// The source's item count, if the step is in progress and the count is known.
    pub items_expected: Option<u64>,
    /// The recent rate, while a producer is executing this step.
    pub items_per_second: Option<f64>,
    pub seconds_left: Option<u64>,
    /// Past values of `items_per_second`, oldest first.
    #[serde(skip)]
    pub history: Vec<f64>,
    #[serde(skip)]
    pub record: StepRecord,
}

impl RunReport {
    pub async fn load(ledger: &Ledger, run: Run) -> Result<Self> {
        let (mut steps, usage) = (Vec::new(), ledger.get_api_usage(&run.id).await?);
        for record in ledger.list_steps(&run.id).await? {
            let usage = usage.get(&record.number).copied().unwrap_or_default();
            let step = StepReport::load(ledger, &run, record, usage, &steps).await?;
            steps.push(step);
        }
        let has_producer = run.has_producer();
        let Run { id, job, status, pruned, cause, params, run_key, started_at, ended_at, .. } = run;
        Ok(Self {
            run: id,
            job,
            status,
            has_producer,
            pruned,
            cause,
            params,
            run_key,
            started_at,
            ended_at,
            steps,
        })
    }

    pub fn sum_steps(&self, get_count: impl Fn(&StepReport) -> u64) -> u64 {
        self.steps.iter().map(get_count).sum()
    }

    pub fn has_failed_items(&self) -> bool {
        self.sum_steps(|step| step.items_failed) > 0
    }

    pub fn has_stale_steps(&self) -> bool {
        self.steps.iter().any(|step| step.stale)
    }

    pub fn needs_consumers(&self) -> bool {
        self.status == Status::Running && self.steps.iter().any(StepReport::needs_consumers)
    }

    pub fn format_state(&self) -> String {
        match self.status {
            Status::Running if !self.has_producer => "running, with no producer".to_owned(),
            Status::Completed if self.has_failed_items() => {
                "completed with failed items".to_owned()
            }
            Status::Completed if self.has_stale_steps() => "completed with stale steps".to_owned(),
            status => status.to_string(),
        }
    }

    /// Returns the cause and the next action, or `None` if the run needs no action.
    pub fn format_status_hint(&self) -> Option<String> {
        let cause = self.cause.iter().map(|cause| format!("{}: {cause}", self.status));
        Some(cause.chain([self.format_next_action()?]).join("\n"))
    }

    /// Returns what the user should do next, with commands in backticks.
    pub fn format_next_action(&self) -> Option<String> {
        let run = &self.run;
        Some(match self.status {
            Status::Completed if self.pruned && self.has_failed_items() => {
                "the run was pruned, so its failed items cannot be listed or retried".to_owned()
            }
            Status::Completed if self.has_failed_items() => {
                format!(
                    "`chunkline failures {run}` lists the failed items, and `chunkline resume {run}` retries them"
                )
            }
            Status::Completed
                if let Some(first_stale_step) = self.steps.iter().find(|step| step.stale) =>
            {
                let names =
                    self.steps.iter().filter(|step| step.stale).map(|step| &step.name).join(", ");
                format!(
                    "an earlier step wrote more rows after these had run: {names}; `chunkline resume {run} --from-step {}` repeats them",
                    first_stale_step.name
                )
            }
            Status::Completed => return None,
            Status::Running if self.has_producer => return None,
            Status::Running | Status::Paused => {
                format!("the same command, or `chunkline resume {run}`, resumes it")
            }
            Status::Failed => {
                "fix the cause and run the same command; what is written stays".to_owned()
            }
            Status::Cancelled => "what is written stays; `--again` starts a new run".to_owned(),
        })
    }
}

pub fn format_params(params: &Params) -> String {
    params.iter().map(|(name, value)| format!("{name}={value}")).join(" ")
}

/// Returns `None` if `rate` is 0 or `processed_count` has reached `total`.
pub fn estimate_seconds_left(processed_count: u64, total: u64, rate: f64) -> Option<u64> {
    (rate > 0.0 && total > processed_count)
        .then(|| ((total - processed_count) as f64 / rate).ceil() as u64)
}

impl StepReport {
    async fn load(
        ledger: &Ledger,
        run: &Run,
        record: StepRecord,
        usage: ApiUsage,
        earlier_steps: &[Self],
    ) -> Result<Self> {
        let (started, step_id) = (record.definition.is_some(), record.step_id());
        let counts =
            if started { ledger.get_counts(&step_id, &[]).await? } else { ItemCounts::default() };
        let is_in_progress = run.step == record.number && run.status != Status::Completed;
        let throughput = if is_in_progress {
            ledger.get_throughput(&step_id).await?
        } else {
            Default::default()
        };
        let processed_count =
            counts.items_read.max(if run.has_producer() { throughput.processed_count } else { 0 });
        let expected_count = throughput.total.map(|total| total.max(processed_count));
        let rate = throughput.compute_rate().filter(|_| run.has_producer());
        Ok(Self {
            name: record.name.clone(),
            started,
            completed: record.completed,
            stale: record.is_stale(|step| earlier_steps[step as usize - 1].rows_written),
            is_task: record.as_chunk_step().is_none(),
            is_export: record.definition == Some(StepDefinition::Export),
            // More chunks may have been planned and completed since the plan was read.
            chunks: counts.chunk_count.max(record.plan.chunk_count.cast_unsigned()),
            chunks_completed: counts.chunk_count,
            items_read: counts.items_read,
            items_done: counts.items_done,
            items_filtered: counts.items_filtered,
            items_failed: counts.count_unresolved_failures(),
            rows_written: counts.rows_written,
            api_calls: usage.calls.cast_unsigned(),
            api_cache_hits: usage.cache_hits.cast_unsigned(),
            api_cost: usage.cost.to_f64(),
            items_processed: processed_count,
            items_expected: expected_count,
            items_per_second: rate,
            seconds_left: expected_count
                .zip(rate)
                .and_then(|(total, rate)| estimate_seconds_left(processed_count, total, rate)),
            history: rate.map_or_default(|_| throughput.compute_rate_history()),
            record,
        })
    }

    fn needs_consumers(&self) -> bool {
        !self.is_task && self.chunks_completed < self.chunks
    }

    pub fn format_summary(&self) -> String {
        self.describe_progress() + if self.stale { ", stale" } else { "" }
    }

    fn describe_api_usage(&self) -> String {
        let parts = [
            (
                self.api_calls > 0 || self.api_cache_hits > 0,
                format_count(self.api_calls, "API call"),
            ),
            (self.api_cache_hits > 0, format_count(self.api_cache_hits, "cache hit")),
            (self.api_cost != self.api_calls as f64, format!("cost {}", self.api_cost)),
        ];
        parts
            .into_iter()
            .filter(|(is_shown, _)| *is_shown)
            .map(|(_, part)| format!(", {part}"))
            .collect()
    }

    fn describe_progress(&self) -> String {
        let [done_count, filtered_count, failed_count, completed_chunk_count] =
            [self.items_done, self.items_filtered, self.items_failed, self.chunks_completed]
                .map(HumanCount);
        let rows_text = format_count(self.rows_written, "row");
        let rate = self.items_per_second.map(|rate| format!(", {}/s", format::format_rate(rate)));
        let time_left =
            self.seconds_left.map(|seconds| format!(", {} left", format::format_seconds(seconds)));
        match self {
            Self { started: false, .. } => "not started".to_owned(),
            Self { is_task: true, completed: false, .. } => "started".to_owned(),
            Self { is_export: true, .. } => format!("{rows_text} exported"),
            Self { is_task: true, .. } => format!("{rows_text} changed"),
            _ => format!(
                "{} read ({done_count} done, {filtered_count} filtered, {failed_count} failed), {rows_text} written, {completed_chunk_count} of {}{}{}{}",
                format_count(self.items_read, "item"),
                format_count(self.chunks, "chunk"),
                self.describe_api_usage(),
                rate.unwrap_or_default(),
                time_left.unwrap_or_default(),
            ),
        }
    }
}
