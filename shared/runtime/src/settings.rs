//! The flags and environment variables that the producer and the consumer share.

use std::sync::LazyLock;
use std::time::Duration;

use chunkline_connector::commands::{CommandFlags, Commands};
use chunkline_core::error::{Error, Result};
use chunkline_core::process::print_to_stderr;
use chunkline_core::secret::redact;
use chunkline_database::DatabaseUrl;
use chunkline_transport::Amqp;
use clap::{Arg, Args, Command, Parser};
use regex::Regex;
use tracing::level_filters::LevelFilter;

use crate::telemetry::LogFormat;

const DEFAULT_DATABASE: &str = "sqlite://chunkline.db";

/// Like [`Parser::parse`], but treats an empty environment variable as unset, as deployment templates expect.
pub fn parse_arguments<T: Parser>() -> T {
    let mut command = ignore_empty_variables(T::command());
    let matches = command.try_get_matches_from_mut(std::env::args_os());
    matches
        .and_then(|matches| {
            T::from_arg_matches(&matches).map_err(|error| error.format(&mut command))
        })
        .unwrap_or_else(|error| exit_with_usage_error(&error))
}

/// Prints `error` with credentials masked, and exits. clap quotes the argument that it rejects, which may be a URL with
/// a password.
fn exit_with_usage_error(error: &clap::Error) -> ! {
    /// Matches from an opening quote to the line's last `@`. The text after the first `:` is masked, which covers the
    /// password even in a malformed URL.
    static USER_INFO: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?<start>'[^'\n:]*:).*@").expect("valid"));
    let message = error.to_string();
    let masked_message = redact(&USER_INFO.replace_all(&message, "${start}[secret]@"));
    if !error.use_stderr() || masked_message == message {
        error.exit();
    }
    print_to_stderr(masked_message.trim_end());
    std::process::exit(error.exit_code())
}

fn ignore_empty_variables(command: Command) -> Command {
    let is_empty =
        |arg: &Arg| arg.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty());
    command
        .mut_args(|arg| if is_empty(&arg) { arg.env(None) } else { arg })
        .mut_subcommands(ignore_empty_variables)
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Settings")]
pub struct ProcessSettings {
    /// Where the results and the ledger are: postgres://…, mysql://… or sqlite://… [default: sqlite://chunkline.db]
    #[arg(
        long,
        global = true,
        env = "CHUNKLINE_DATABASE_URL",
        hide_env_values = true,
        value_name = "URL"
    )]
    database: Option<String>,

    /// RabbitMQ: amqp://… or amqps://…, or several with commas between. With none, the producer does the consumers' work itself
    #[arg(
        long,
        global = true,
        env = "CHUNKLINE_BROKER_URL",
        hide_env_values = true,
        value_name = "URL"
    )]
    broker: Option<String>,

    // The default covers a call at an API's default timeout, plus the time to cache its response.
    /// How long calls in flight and commits get to end after SIGTERM
    #[arg(long, global = true, env = "CHUNKLINE_DRAIN_TIMEOUT", default_value = "60s", value_parser = humantime::parse_duration, value_name = "TIME")]
    pub drain_timeout: Duration,

    #[command(flatten)]
    command_flags: CommandFlags,

    /// How much to log: off, error, warn, info, debug or trace
    #[arg(
        long,
        global = true,
        env = "CHUNKLINE_LOG",
        default_value = "info",
        value_name = "LEVEL"
    )]
    pub log: LevelFilter,

    /// How to write the log
    #[arg(
        long,
        global = true,
        env = "CHUNKLINE_LOG_FORMAT",
        default_value = "text",
        value_name = "FORMAT"
    )]
    pub log_format: LogFormat,
}

impl ProcessSettings {
    pub fn database_url(&self) -> Result<DatabaseUrl> {
        match (trim_non_empty(&self.database), trim_non_empty(&self.broker)) {
            (None, Some(_)) => Err(Error::fatal(
                "a broker needs a database that every consumer can reach; set --database or CHUNKLINE_DATABASE_URL",
            )),
            (url, _) => url.unwrap_or(DEFAULT_DATABASE).parse(),
        }
    }

    pub fn commands(&self) -> Result<Commands> {
        self.command_flags.commands()
    }

    pub fn broker(&self) -> Result<Option<Amqp>> {
        trim_non_empty(&self.broker).map(Amqp::new).transpose()
    }
}

/// Returns `url` trimmed, or `None` if it is empty. A URL that was read from a file often ends in a newline.
fn trim_non_empty(url: &Option<String>) -> Option<&str> {
    url.as_deref().map(str::trim).filter(|url| !url.is_empty())
}
