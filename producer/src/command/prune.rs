use std::time::Duration;

use chunkline_core::error::Result;
use chunkline_ledger::{ChunkStepDefinition, Ledger, Run, Status, StepRecord};
use chunkline_runtime::telemetry::{NoticeLevel, emit_notice};
use clap::Args;

use super::Exit;
use super::output;
use crate::format::format_count;
use crate::status::RunReport;

#[derive(Args)]
pub struct Prune {
    /// How long ago a run must have been completed or cancelled, such as 30d or 12h
    #[arg(long, value_name = "AGE", value_parser = humantime::parse_duration)]
    older_than: Duration,

    /// Also prune completed runs with failed items, which can then be neither listed nor retried
    #[arg(long)]
    with_failed_items: bool,
}

impl Prune {
    pub async fn execute(self, ledger: &Ledger) -> anyhow::Result<Exit> {
        let (mut pruned_count, mut kept_count, mut last_run) = (0, 0, None);
        while let page @ [.., last_in_page] =
            &ledger.list_prunable_runs(self.older_than, last_run.as_ref()).await?[..]
        {
            for run in page {
                let may_be_resumed = run.status == Status::Completed && !run.pruned;
                if may_be_resumed
                    && !self.with_failed_items
                    && RunReport::load(ledger, run.clone()).await?.has_failed_items()
                {
                    kept_count += 1;
                } else if !run.pruned
                    && ledger
                        .list_steps(&run.id)
                        .await?
                        .iter()
                        .any(StepRecord::has_open_time_window)
                {
                    tracing::info!(
                        "kept run {}, whose time window the job's next run completes",
                        run.id
                    );
                } else if !run.pruned && are_call_records_needed(ledger, run).await? {
                    tracing::info!(
                        "kept run {}, whose responses and idempotency keys the job's next run needs",
                        run.id
                    );
                } else if ledger.prune_if_unchanged(run).await? {
                    tracing::info!("pruned run {}", run.id);
                    pruned_count += 1;
                }
            }
            last_run = Some(last_in_page.clone());
        }
        let expired_suffix = match ledger.delete_expired_responses().await? {
            0 => String::new(),
            count => format!(" and {}", format_count(count, "expired response")),
        };
        output::print_result(&format!(
            "pruned {}{expired_suffix}",
            format_count(pruned_count, "run")
        ));
        if kept_count > 0 {
            emit_notice(
                NoticeLevel::Info,
                &format!(
                    "kept {} with failed items, for `resume` to retry; --with-failed-items prunes those too",
                    format_count(kept_count, "run")
                ),
            );
        }
        Ok(Exit::Success)
    }
}

/// Whether a later run may still need the API call records of `run`. This holds if `run` has an incremental step and
/// stored records, and no later run with the same explicitly given parameters has completed.
async fn are_call_records_needed(ledger: &Ledger, run: &Run) -> Result<bool> {
    let steps = ledger.list_steps(&run.id).await?;
    Ok(steps.iter().filter_map(StepRecord::as_chunk_step).any(ChunkStepDefinition::is_incremental)
        && ledger.has_records(&run.id).await?
        && !ledger.has_completed_successor(run).await?)
}
