use anyhow::ensure;
use chunkline_core::item::Value;
use chunkline_file::csv;
use chunkline_ledger::{FailureRecord, Ledger};
use chunkline_runtime::telemetry::{NoticeLevel, emit_notice};
use clap::Args;
use serde_json::json;

use super::{Exit, output};
use crate::status::RunReport;

/// A run may have millions of failed items, so they are read and printed one page at a time.
const FAILURES_PER_PAGE: i64 = 1000;

#[derive(Args)]
pub struct Failures {
    /// The run's id, as `runs` lists it
    run: String,

    /// Print a JSON array
    #[arg(long)]
    json: bool,

    /// Print CSV, which is safe to open in a spreadsheet
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

impl Failures {
    pub async fn execute(self, ledger: &Ledger) -> anyhow::Result<Exit> {
        let run = ledger.get_run(&self.run).await?;
        ensure!(
            !run.pruned || !RunReport::load(ledger, run.clone()).await?.has_failed_items(),
            "run {} was pruned, so its failed items are only counted",
            run.id
        );
        let steps = ledger.list_steps(&run.id).await?;
        if self.csv {
            output::print_data(&csv::format_header(
                &["step", "chunk", "key", "item", "cause"],
                ',',
            ));
        }
        let mut listed_count = 0;
        for (step, chunk_step) in
            steps.iter().filter_map(|step| Some((step, step.as_chunk_step()?)))
        {
            let (name, key_name) = (step.name.as_str(), chunk_step.key_name.as_str());
            let step_prefix =
                if steps.len() > 1 { format!("step {name}, ") } else { String::new() };
            let mut last_failure = None;
            while let page @ [.., last_in_page] = &ledger
                .list_failed_items(&step.step_id(), last_failure.as_ref(), FAILURES_PER_PAGE)
                .await?[..]
            {
                for FailureRecord { chunk, item, cause, .. } in page {
                    if self.json {
                        let record = json!({ "step": name, "chunk": chunk, "key": key_name, "item": item, "cause": cause });
                        let separator = if listed_count == 0 { "[" } else { "," };
                        output::print_verbatim(format_args!("{separator}{record}"));
                    } else if self.csv {
                        let row =
                            [name, &chunk.to_string(), key_name, item, cause].map(Value::from);
                        let mut line = String::new();
                        csv::append_row(&row, ',', &mut line);
                        output::print_data(&line);
                    } else {
                        output::print_result(&format!("{step_prefix}{key_name} {item}: {cause}"));
                    }
                    listed_count += 1;
                }
                last_failure = Some(last_in_page.clone());
            }
        }
        match (self.json, listed_count) {
            (true, 0) => output::print_verbatim("[]"),
            (true, _) => output::print_verbatim("]"),
            (false, 0) => {
                emit_notice(NoticeLevel::Info, &format!("run {} has no failed items", self.run))
            }
            (false, _) => {}
        }
        Ok(Exit::Success)
    }
}
