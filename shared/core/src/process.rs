//! The name of this process, and its standard error stream.

use std::io::{self, Write};
use std::sync::LazyLock;

/// Returns `PROGRAM PID@HOST`, such as `chunkline-consumer 4121@web-2`, which identifies this process in
/// `pg_stat_activity`, RabbitMQ's UI and the ledger.
pub fn get_process_name() -> &'static str {
    static NAME: LazyLock<String> = LazyLock::new(|| {
        format!(
            "{} {}@{}",
            get_program_name(),
            std::process::id(),
            gethostname::gethostname().display()
        )
    });
    &NAME
}

pub fn get_program_name() -> String {
    let path = std::env::current_exe().unwrap_or_else(|_| "chunkline".into());
    path.file_stem().unwrap_or_default().display().to_string()
}

/// Writes `line` to standard error. Write errors, such as a closed pipe, are ignored.
pub fn print_to_stderr(line: &str) {
    // A single write, so that lines from processes that share the stream do not interleave.
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}
