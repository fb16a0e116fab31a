//! A subprocess and its pipes.

use std::collections::VecDeque;
use std::process::Stdio;
use std::time::Duration;
use std::{fmt, io};

use chunkline_api_client::classifier::format_excerpt;
use chunkline_connector::commands::Program;
use chunkline_core::error::Error;
use itertools::Itertools;
use rustix::io::ioctl_fionread;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{self, ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

/// The limit on a line of standard output. It equals the maximum message size.
const MAX_LINE_MIB: u64 = 16;

/// The maximum length of a standard error line. The remainder is discarded, since it may begin inside a secret. The
/// limit is much larger than the logged excerpt, so a secret that starts in the excerpt is read completely and masked.
const MAX_STDERR_LINE_BYTES: u64 = 64 << 10;

/// After this many lines, standard error is logged only at the level `debug`.
const MAX_INFO_LOG_LINES: usize = 1000;

/// The number of standard error lines that a failure's message includes: enough for the end of a traceback.
const STDERR_TAIL_LINES: usize = 3;

/// How long to wait for the exit of a subprocess that has closed its standard output, and for each cleanup step.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// The bounds of the exponential backoff for polling a subprocess's input pipe. A program that is already reading
/// empties the pipe within `MIN_POLL_INTERVAL`.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(1);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Shell arguments for the watchdog, the leader of the subprocess's process group. It kills the group when its standard
/// input closes: when the [`Child`] is dropped or this process dies, even by SIGKILL. A separate group also keeps
/// Ctrl-C from reaching the subprocess.
const WATCHDOG_ARGUMENTS: [&str; 2] = ["-c", "trap '' HUP INT TERM; read line; kill -s KILL 0"];

/// Dropping a `Child` kills the subprocess and its process group.
pub struct Child {
    watchdog: process::Child,
    program: process::Child,
    stdin: ChildStdin,
    stdout: BufReader<ChildStdout>,
    stderr_tail: AbortOnDropHandle<VecDeque<String>>,
}

/// A failure after which the subprocess cannot be reused.
pub enum SubprocessError {
    Exited,
    NotReading(Duration),
    TimedOut(Duration),
    LineTooLong,
    InvalidResponse(String),
}

impl Child {
    pub fn spawn(name: &str, program: &Program) -> io::Result<Self> {
        let watchdog = Command::new("/bin/sh")
            .args(WATCHDOG_ARGUMENTS)
            .env_clear()
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .map_err(|error| io::Error::other(format!("its watchdog needs /bin/sh: {error}")))?;
        let mut program = Command::new(&program.path)
            .args(&program.arguments)
            .env_clear()
            // Python would otherwise buffer its responses, and might not use UTF-8.
            .envs([("PYTHONUNBUFFERED", "1"), ("PYTHONIOENCODING", "utf-8")])
            .envs(program.environment.iter().cloned())
            .process_group(watchdog.id().expect("the watchdog has not been reaped").cast_signed())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .map_err(|error| io::Error::other(format!("{}: {error}", program.path)))?;
        let stderr = program.stderr.take().expect("piped");
        Ok(Self {
            stdin: program.stdin.take().expect("piped"),
            stdout: BufReader::new(program.stdout.take().expect("piped")),
            stderr_tail: AbortOnDropHandle::new(tokio::spawn(log_stderr(name.to_owned(), stderr))),
            watchdog,
            program,
        })
    }

    /// Waits until the program reads standard input, which shows that it has finished its startup or its previous item.
    /// The probe is a space, which becomes leading whitespace of the next request.
    pub async fn wait_until_reading(
        &mut self,
        read_timeout: Duration,
    ) -> Result<(), SubprocessError> {
        self.stdin.write_all(b" ").await.map_err(|_| SubprocessError::Exited)?;
        let wait_for_empty_pipe = async {
            let mut interval = MIN_POLL_INTERVAL;
            loop {
                sleep(interval).await;
                if !ioctl_fionread(&self.stdin).is_ok_and(|byte_count| byte_count > 0) {
                    break;
                }
                interval = (interval * 2).min(MAX_POLL_INTERVAL);
            }
        };
        tokio::select! {
            biased;
            output = self.stdout.fill_buf() => Err(match output {
                Ok([]) | Err(_) => SubprocessError::Exited,
                Ok(output) => SubprocessError::from_line("responds to no request", output),
            }),
            result = timeout(read_timeout, wait_for_empty_pipe) => {
                result.map_err(|_| SubprocessError::NotReading(read_timeout))
            }
        }
    }

    /// Writes `requests` to standard input while passing each line of standard output to `on_line`, until `on_line`
    /// returns true. `line_timeout` applies to each line.
    pub async fn exchange_lines(
        &mut self,
        requests: &[u8],
        line_timeout: Duration,
        mut on_line: impl FnMut(&[u8]) -> Result<bool, SubprocessError>,
    ) -> Result<(), SubprocessError> {
        let write_requests = async {
            // Write errors are ignored: the read side detects a subprocess that has stopped reading.
            let _ = self.stdin.write_all(requests).await;
            std::future::pending().await
        };
        let read_responses = async {
            let mut line = Vec::new();
            loop {
                let read_future = read_line(&mut self.stdout, MAX_LINE_MIB << 20, &mut line);
                match timeout(line_timeout, read_future).await {
                    Err(_) => return Err(SubprocessError::TimedOut(line_timeout)),
                    Ok(false) => return Err(SubprocessError::Exited),
                    Ok(true) if line.len() as u64 > MAX_LINE_MIB << 20 => {
                        return Err(SubprocessError::LineTooLong);
                    }
                    Ok(true) if on_line(&line)? => return Ok(()),
                    Ok(true) => {}
                }
            }
        };
        tokio::select! {
            never = write_requests => never,
            result = read_responses => result,
        }
    }

    /// Kills the subprocess, and returns a description of `failure` with the exit status and the tail of standard
    /// error.
    pub async fn terminate(mut self, failure: &SubprocessError) -> String {
        let mut description = failure.to_string();
        if matches!(failure, SubprocessError::Exited)
            && let Ok(Ok(status)) = timeout(EXIT_TIMEOUT, self.program.wait()).await
        {
            description += &format!(" ({status})");
        }
        // `wait` closes the watchdog's standard input, which makes it kill the process group.
        let _ = timeout(EXIT_TIMEOUT, self.watchdog.wait()).await;
        match timeout(EXIT_TIMEOUT, self.stderr_tail).await {
            Ok(Ok(tail_lines)) if !tail_lines.is_empty() => {
                format!("{description}; last lines of stderr: {}", tail_lines.iter().format(" | "))
            }
            _ => description,
        }
    }
}

impl SubprocessError {
    pub fn from_line(reason: &str, line: &[u8]) -> Self {
        Self::InvalidResponse(format!(
            "wrote a line that {reason}: {}",
            format_excerpt(&String::from_utf8_lossy(line))
        ))
    }
}

impl fmt::Display for SubprocessError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited => write!(formatter, "exited"),
            Self::NotReading(duration) => write!(
                formatter,
                "did not read standard input within the `timeout` of {}",
                humantime::format_duration(*duration)
            ),
            Self::TimedOut(duration) => write!(
                formatter,
                "timed out after {} without a response; it must write and flush one line for every item",
                humantime::format_duration(*duration)
            ),
            Self::LineTooLong => write!(formatter, "wrote a line of over {MAX_LINE_MIB} MiB"),
            Self::InvalidResponse(message) => write!(formatter, "{message}"),
        }
    }
}

pub fn format_message(command_name: &str, message: &str) -> String {
    format!("the command `{command_name}` {message}")
}

pub fn build_startup_error(command_name: &str, reason: impl fmt::Display) -> Error {
    Error::fatal(format_message(command_name, &format!("cannot start: {reason}")))
        .with_code("command_start_failed")
}

/// Reads a line of at most `max_bytes + 1` bytes into `line`. Returns false at the end of `input`.
async fn read_line(input: impl AsyncBufRead + Unpin, max_bytes: u64, line: &mut Vec<u8>) -> bool {
    line.clear();
    input.take(max_bytes + 1).read_until(b'\n', line).await.is_ok_and(|byte_count| byte_count > 0)
}

/// Logs the lines of `stderr`, and returns the last `STDERR_TAIL_LINES` of them.
async fn log_stderr(name: String, stderr: ChildStderr) -> VecDeque<String> {
    let (mut stderr, mut line) = (BufReader::new(stderr), Vec::new());
    let (mut tail_lines, mut line_count) = (VecDeque::new(), 0);
    let mut is_at_line_start = true;
    while read_line(&mut stderr, MAX_STDERR_LINE_BYTES, &mut line).await {
        let is_line_start = std::mem::replace(&mut is_at_line_start, line.ends_with(b"\n"));
        if !is_line_start || line.trim_ascii().is_empty() {
            continue;
        }
        let message = format_excerpt(&String::from_utf8_lossy(&line));
        line_count += 1;
        match line_count {
            ..=MAX_INFO_LOG_LINES => {
                tracing::info!("the command `{name}` wrote to stderr: {message}")
            }
            _ => tracing::debug!("the command `{name}` wrote to stderr: {message}"),
        }
        tail_lines.push_back(message);
        tail_lines.drain(..tail_lines.len().saturating_sub(STDERR_TAIL_LINES));
    }
    tail_lines
}
