use std::time::Duration;

use chunkline_connector::source::SourceStream;
use chunkline_consumer::{Preview, Registry};
use chunkline_core::bounds::Bounds;
use chunkline_core::item::{Columns, Row, Value};
use chunkline_core::secret::{Secret, Secrets, redact};
use chunkline_database::{Access, Database};
use chunkline_job::Api;
use chunkline_ledger::ReadMode;
use chunkline_runtime::settings::ProcessSettings;
use clap::Args;

use super::Exit;
use super::JobArguments;
use super::{cost_estimate, output};
use crate::export::Export;
use crate::format::format_count;
use crate::run::{PreparedChunkStep, PreparedJob, PreparedStep, check_step_pushdown};
use crate::runner::connect_broker;

const MAX_PREVIEW_ITEMS: usize = 5;
const MAX_PREVIEW_CHARS: usize = 40;

#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    job: JobArguments,
}

impl Check {
    pub async fn execute(
        self,
        settings: &ProcessSettings,
        registry: Registry,
    ) -> anyhow::Result<Exit> {
        let job = self.job.load_job()?;
        let url = settings.database_url()?;
        // If the database file does not exist yet, check against an empty temporary one.
        let empty_file = tempfile::NamedTempFile::new()?;
        let temp_url = url.map_path(|_| empty_file.path().to_owned());
        let database =
            Database::connect(if url.is_missing_file() { &temp_url } else { &url }, Access::Read)
                .await?;
        let has_broker = connect_broker(settings.broker()?).await?.is_some();
        if has_broker {
            // Previewed requests contain a placeholder for each secret. Creating a `Secret` registers it for redaction.
            Secret::new(Secrets::Placeholder.get("")?.expose());
        }
        let job =
            PreparedJob::new(job, &database, &Secrets::Environment, &registry, has_broker).await?;
        job.validate_steps(&Vec::from_iter(0..job.steps.len())).await?;

        output::print_result(&format!("job {}, in {url}", job.definition.name));
        job.definition.params.iter().for_each(|(name, value)| {
            output::print_result(&format!("  parameter {name} = {value}"))
        });
        for (step, prepared_step) in job.definition.steps.iter().zip(&job.steps) {
            output::print_result(&format!("\nstep {}", step.name));
            match prepared_step {
                Ok(PreparedStep::Task(_)) => output::print_result("  runs SQL, in one transaction"),
                Ok(PreparedStep::Export(export)) => describe_export(export).await?,
                Ok(PreparedStep::Chunk(chunk_step)) => {
                    describe_chunk_step(chunk_step).await?;
                    let listing_preview = job.prepare_listing_preview(chunk_step).await?;
                    let chunk_step = listing_preview.as_ref().map_or(chunk_step, |(step, _)| step);
                    print_preview(chunk_step).await?;
                }
                Err(error) => output::print_result(&format!(
                    "  cannot run before the earlier steps have, and is checked then: {error}"
                )),
            }
        }
        Ok(Exit::Success)
    }
}

async fn describe_chunk_step(chunk_step: &PreparedChunkStep) -> anyhow::Result<()> {
    let item_count = match chunk_step.source.is_countable() {
        true => Some(chunk_step.source.count().await?),
        false => None,
    };
    let size_description = match item_count {
        Some(item_count) => format!(
            "{}, in about {}",
            format_count(item_count, "item"),
            format_count(item_count.div_ceil(chunk_step.chunk_size().into()), "chunk")
        ),
        None => "an unknown number of items, in chunks".to_owned(),
    };
    let reader_suffix = if chunk_step.definition.read_mode == ReadMode::Producer {
        ""
    } else {
        " that consumers read for themselves"
    };
    output::print_result(&format!(
        "  reads {}: {size_description}{reader_suffix}",
        chunk_step.definition.source
    ));
    for (index, processor) in chunk_step.pipeline.processors().iter().enumerate() {
        let Some(api) = processor.api() else { continue };
        let estimate = match item_count {
            Some(item_count) => {
                format_call_estimate(api, item_count.div_ceil(processor.items_per_call() as u64))
            }
            None => "an unknown number of calls".to_owned(),
        };
        output::print_result(&format!("  calls {}: {estimate}", api.name));
        if let Some(quote) = cost_estimate::format_cost_estimate(chunk_step, index).await? {
            output::print_result(&format!("    {quote}"));
        }
    }
    match check_step_pushdown(&*chunk_step.source, &chunk_step.pipeline) {
        Some(Ok(())) => output::print_result("  aggregates inside the source's database"),
        Some(Err(reason)) => {
            output::print_result(&format!("  aggregates each chunk in a consumer: {reason}"))
        }
        None => {}
    }
    let creation_suffix = if chunk_step.sink_exists { "" } else { " (which will be created)" };
    match chunk_step.settings.sinks.len() {
        0 => output::print_result("  has no sink"),
        1 => output::print_result(&format!(
            "  writes {}{creation_suffix}",
            chunk_step.definition.sink
        )),
        _ => {
            let creation_suffix =
                if chunk_step.sink_exists { "" } else { " (missing tables will be created)" };
            output::print_result(&format!(
                "  writes in one transaction{creation_suffix}: {}",
                chunk_step.definition.sink
            ));
        }
    }
    if let Some(rejects) = &chunk_step.settings.rejects {
        output::print_result(&format!("  writes failed items to the table {}", rejects.table));
    }
    Ok(())
}

async fn describe_export(export: &Export) -> anyhow::Result<()> {
    let (rows, path) = (format_count(export.count_rows().await?, "row"), &export.target.path);
    output::print_result(&format!("  reads {}: {rows}", export.source.description));
    let replacement_suffix = if path.exists() { " (which will be replaced)" } else { "" };
    output::print_result(&format!("  writes {}{replacement_suffix}\n", path.display()));
    print_rows(export.columns(), &export.fetch_first_rows(MAX_PREVIEW_ITEMS).await?);
    Ok(())
}

/// Estimates the duration and quota usage of `call_count` calls, assuming that no item is filtered or retried.
fn format_call_estimate(api: &Api, call_count: u64) -> String {
    let min_period = api.rate.0.iter().map(|rate| rate.period).min();
    // Calls are spaced evenly within the shortest period. A longer period delays them only once its limit is reached.
    let seconds = api.rate.0.iter().map(|rate| match Some(rate.period) == min_period {
        true => (call_count as f64 / rate.count as f64 * rate.period.as_secs_f64()).ceil() as u64,
        false => call_count.saturating_sub(1) / rate.count * rate.period.as_secs(),
    });
    let mut estimate = format!("about {}", format_count(call_count, "call"));
    if let Some(seconds) = seconds.max() {
        estimate += &format!(
            ", at least {} at its rate",
            humantime::format_duration(Duration::from_secs(seconds))
        );
    }
    if let Some(quota) = api.quota {
        let per_day = u64::from(quota.per_day.0);
        estimate += &match call_count.div_ceil(per_day) {
            0 | 1 => format!(", {}% of a day's quota", (call_count * 100).div_ceil(per_day)),
            days => format!(", {days} days of quota (the run pauses at the end of each)"),
        };
    }
    estimate
}

async fn print_preview(chunk_step: &PreparedChunkStep) -> anyhow::Result<()> {
    let mut items = SourceStream::start(&chunk_step.source, Bounds::range(None, None))
        .next()
        .await?
        .unwrap_or_default();
    items.truncate(MAX_PREVIEW_ITEMS);
    let heading = format!("\nfrom the first {}", format_count(items.len() as u64, "item"));
    let Preview { columns, rows, failures, stopped_before_calls, request } = chunk_step
        .pipeline
        .preview(
            chunk_step.source.columns(),
            items,
            chunk_step.sink_exists.then_some(&chunk_step.sink_database),
        )
        .await?;

    output::print_result(&format!(
        "{heading}{}:",
        if stopped_before_calls { ", before any call" } else { "" }
    ));
    print_rows(&columns, &rows);
    for failure in failures {
        output::print_result(&format!(
            "{} {} would fail: {}",
            chunk_step.definition.key_name, failure.key, failure.cause
        ));
    }
    match request {
        Some(Ok(request)) => output::print_result(&format!(
            "\nthe first item's request, which is not sent:\n{request}"
        )),
        Some(Err(error)) => {
            output::print_result(&format!("\nthe first item's request cannot be built: {error}"))
        }
        None => {}
    }
    Ok(())
}

fn print_rows(columns: &Columns, rows: &[Row]) {
    let format_cell =
        |value: &Value| redact(&value.to_string()).chars().take(MAX_PREVIEW_CHARS).collect();
    let header = columns.iter().map(|column| format!("{} ({})", column.name, column.kind));
    output::print_table(header, rows.iter().map(|row| row.iter().map(format_cell)));
}
