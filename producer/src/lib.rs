//! The `chunkline` command, and the library behind it.
//!
//! [`main`] runs the command with custom connectors. [`Runner`] starts a run from a program.

mod command;
mod export;
mod format;
pub mod prelude;
mod run;
mod runner;
mod status;
mod ui;

pub use chunkline_consumer::Registry;
pub use chunkline_core::secret::Secrets;
pub use chunkline_ledger::{ItemCounts, Status};
pub use tokio_util::sync::CancellationToken;

pub use run::{ProgressObserver, RunOutcome};
pub use runner::Runner;
pub use status::{RunReport, StepReport};

/// The full source interface, for sources that [`prelude::PagedSource`] cannot express.
pub use chunkline_connector::source;

/// The full sink interface. [`prelude`] re-exports its most commonly used items.
pub use chunkline_connector::sink;

/// Runs the `chunkline` command with the sources and processors in `registry`, which its `consumer` subcommand also
/// uses. Starts its own Tokio runtime and exits the process.
pub fn main(registry: Registry) -> ! {
    let runtime = tokio::runtime::Runtime::new().expect("cannot start the Tokio runtime");
    // Dropping the runtime would block on any file read that is still in progress.
    std::process::exit(runtime.block_on(command::execute_command_line(registry)) as i32)
}
