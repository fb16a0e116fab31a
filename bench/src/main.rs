//! Each benchmark runs real processes on real servers, checks the rows that they wrote, and compares its
//! measurements with their targets. API calls are counted by the simulator, which runs in this process.

mod api;
mod cache;
mod capacity;
mod checksum;
mod costs;
mod crash;
mod custom_logic;
mod dashboard;
mod export;
mod figure;
mod fleet;
mod forecast;
mod growth;
mod headers;
mod latency_proxy;
mod limit;
mod orders;
mod outage;
mod peers;
mod remote_sinks;
mod scale;
mod shapes;
mod source_sink_matrix;
mod statistics;
mod timing;
mod tokens;
mod transient_faults;
mod wrong_key;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use clap::builder::PossibleValuesParser;
use futures::future::LocalBoxFuture;

use figure::Figure;
use scale::Scale;

type Benchmark = fn(Scale) -> LocalBoxFuture<'static, Vec<Figure>>;

const BENCHMARKS: &[(&str, Benchmark)] = &[
    ("forecast", |scale| Box::pin(forecast::run(scale))),
    ("copy", |scale| Box::pin(peers::copy::run(scale, Arguments::parse().chart))),
    ("sweep", |scale| Box::pin(peers::sweep::run(scale))),
    ("one-item", |scale| Box::pin(peers::one_item::run(scale))),
    ("ten-rows", |_| Box::pin(peers::ten_rows::run())),
    ("peer-crash", |scale| Box::pin(peers::crash::run(scale))),
    ("peer-weather", |scale| Box::pin(peers::weather::run(scale))),
    ("peer-api", |scale| Box::pin(peers::api::run(scale))),
    ("peer-api-crash", |scale| Box::pin(peers::api_crash::run(scale))),
    ("statistics", |scale| Box::pin(statistics::run(scale))),
    ("pairings", |scale| Box::pin(source_sink_matrix::run(scale))),
    ("remote-sinks", |scale| Box::pin(remote_sinks::run(scale))),
    ("shapes", |scale| Box::pin(shapes::run(scale))),
    ("export", |scale| Box::pin(export::run(scale))),
    ("own-logic", |scale| Box::pin(custom_logic::run(scale))),
    ("growth", |scale| Box::pin(growth::run(scale))),
    ("fleet", |scale| Box::pin(fleet::run(scale))),
    ("costs", |scale| Box::pin(costs::run(scale))),
    ("capacity", |scale| Box::pin(capacity::run(scale))),
    ("cache", |scale| Box::pin(cache::run(scale))),
    ("noise", |scale| Box::pin(transient_faults::run(scale))),
    ("limit", |scale| Box::pin(limit::run(scale))),
    ("headers", |scale| Box::pin(headers::run(scale))),
    ("tokens", |scale| Box::pin(tokens::run(scale))),
    ("crash", |scale| Box::pin(crash::run(scale))),
    ("outage", |scale| Box::pin(outage::run(scale))),
    ("dashboard", |scale| Box::pin(dashboard::run(scale))),
    ("wrong-key", |_| Box::pin(wrong_key::run())),
];

/// Runs the benchmarks, and exits 1 if a figure misses its target.
#[derive(Parser)]
#[command(
    name = "bench/run",
    after_help = "For `forecast`, JOB and GRID may name another job file and its grid."
)]
struct Arguments {
    /// The benchmarks to run [default: all]
    #[arg(value_parser = PossibleValuesParser::new(BENCHMARKS.iter().map(|(name, _)| name)))]
    names: Vec<String>,

    /// Runs only the cases of `pairings`, `shapes`, `export` and `growth` whose names contain TEXT
    #[arg(long, default_value = "", value_name = "TEXT")]
    only: String,

    /// Multiplies each input size, for a quick run. The targets assume 1
    #[arg(long, default_value_t = 1.0)]
    scale: f64,

    /// Writes the times of `copy` to this SVG file, as a chart
    #[arg(long, value_name = "PATH")]
    chart: Option<PathBuf>,
}

fn is_case_selected(case: &str) -> bool {
    case.contains(&Arguments::parse().only)
}

#[tokio::main]
async fn main() -> ExitCode {
    let Arguments { names, scale, .. } = Arguments::parse();
    let mut exit_code = ExitCode::SUCCESS;
    for (name, benchmark) in BENCHMARKS {
        if names.is_empty() || names.iter().any(|selected| selected == name) {
            println!("{name}");
            for figure in benchmark(Scale(scale)).await {
                println!("  {figure}");
                if figure.misses_target() {
                    exit_code = ExitCode::FAILURE;
                }
            }
        }
    }
    exit_code
}
