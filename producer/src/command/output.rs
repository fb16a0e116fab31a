//! Command output. Results go to stdout. Everything else goes to stderr, with the progress bars suspended.

use std::io::{self, IsTerminal, Write};
use std::sync::{LazyLock, OnceLock};

use chunkline_core::process::print_to_stderr;
use chunkline_runtime::telemetry::sanitize_for_terminal;
use comfy_table::{Table, presets};
use indicatif::MultiProgress;
use serde::Serialize;

pub static PROGRESS_BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// The first error from writing to stdout, such as a full disk.
static STDOUT_ERROR: OnceLock<io::Error> = OnceLock::new();

pub fn print_result(text: &str) {
    print_verbatim(sanitize_for_terminal(text));
}

pub fn print_verbatim(line: impl std::fmt::Display) {
    write_stdout(format_args!("{line}\n"));
}

/// Writes `text` to stdout. A broken pipe, as with `| head`, is not an error.
fn write_stdout(text: std::fmt::Arguments<'_>) {
    if let Err(error) = io::stdout().write_fmt(text)
        && error.kind() != io::ErrorKind::BrokenPipe
    {
        let _ = STDOUT_ERROR.set(error);
    }
}

/// Fails if any write to stdout has failed.
pub fn check_stdout() -> anyhow::Result<()> {
    match STDOUT_ERROR.get() {
        Some(error) => anyhow::bail!("cannot write to standard output: {error}"),
        None => Ok(()),
    }
}

/// Prints newline-terminated `lines` of a data format such as CSV. They are sanitized only if stdout is a terminal.
pub fn print_data(lines: &str) {
    match io::stdout().is_terminal() {
        true => print_result(lines.trim_end()),
        false => write_stdout(format_args!("{lines}")),
    }
}

pub fn print_json(value: &impl Serialize) {
    print_verbatim(serde_json::to_string(value).expect("a report is serializable as JSON"));
}

pub fn print_above_bars(line: &str) {
    PROGRESS_BARS.suspend(|| print_to_stderr(line));
}

pub fn print_table<Cells>(
    header: impl IntoIterator<Item = impl ToString>,
    rows: impl IntoIterator<Item = Cells>,
) where
    Cells: IntoIterator<Item = String>,
{
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header.into_iter().map(|name| name.to_string()));
    table.add_rows(rows.into_iter().map(|row| row.into_iter().collect::<Vec<_>>()));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    print_result(&table.trim_fmt());
}
