use std::process::ExitCode;

use chunkline_consumer::{Registry, ReplicaOptions};
use chunkline_core::error::format_error_chain;
use chunkline_core::process::print_to_stderr;
use chunkline_runtime::settings::{ProcessSettings, parse_arguments};
use chunkline_runtime::telemetry::{NoticeLevel, Telemetry, emit_notice};
use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// One consumer replica. It serves every job whose commands and secrets it has, until it is stopped.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(flatten)]
    replica: ReplicaOptions,

    #[command(flatten)]
    settings: ProcessSettings,
}

#[tokio::main]
async fn main() -> ExitCode {
    let Arguments { replica, settings } = parse_arguments();
    let _telemetry = Telemetry::start(settings.log, settings.log_format, print_to_stderr);
    match replica.serve(&settings, Registry::default()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            emit_notice(NoticeLevel::Error, &format_error_chain(&*error));
            ExitCode::from(2)
        }
    }
}
