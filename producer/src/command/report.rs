//! Prints run reports.

use chunkline_ledger::Status;
use chunkline_runtime::telemetry::{NoticeLevel, emit_notice};
use serde::Serialize;

use super::{Exit, output};
use crate::run::{RunOutcome, RunSelector};
use crate::status::{RunReport, format_params};

#[derive(Serialize)]
struct Summary<'a> {
    #[serde(flatten)]
    last: &'a RunReport,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    earlier_runs: &'a [&'a RunReport],
}

pub fn print_report(report: &RunReport, json: bool) {
    if json {
        return output::print_json(report);
    }
    let elapsed = report
        .ended_at
        .map(|ended_at| format!(" after {:.1} s", (ended_at - report.started_at).as_seconds_f64()));
    output::print_result(&format!(
        "run {}: {}{}",
        report.run,
        report.format_state(),
        elapsed.unwrap_or_default()
    ));
    if !report.params.is_empty() {
        output::print_result(&format!("  parameters: {}", format_params(&report.params)));
    }
    report.steps.iter().for_each(|step| {
        output::print_result(&format!("  {}: {}", step.name, step.format_summary()))
    });
}

/// Prints `outcomes`, and returns the most severe exit code.
pub fn print_outcomes(outcomes: &[RunOutcome], selector: &RunSelector, json: bool) -> Exit {
    let reports: Vec<_> = outcomes.iter().filter_map(RunOutcome::report).collect();
    if let (true, Some((last, earlier_runs))) = (json, reports.split_last()) {
        output::print_json(&Summary { last, earlier_runs });
    }
    for report in reports {
        if !json {
            print_report(report, false);
        }
        let level = match report.status {
            Status::Failed | Status::Cancelled => NoticeLevel::Error,
            _ => NoticeLevel::Warning,
        };
        if let Some(hint) = report.format_status_hint() {
            emit_notice(level, &format!("run {}: {hint}", report.run));
        }
    }
    let exit = Exit::from_outcomes(outcomes, selector);
    if exit == Exit::AlreadyCompleted {
        emit_notice(
            NoticeLevel::Info,
            "this run is already completed, so nothing was done; `run --again` starts a new one",
        );
    }
    exit
}
