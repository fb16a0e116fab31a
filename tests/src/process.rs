//! A running `chunkline` or `chunkline-consumer`.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::{WAIT_TIMEOUT, wait_until};

/// Linux discards a process's peak RSS on exit, so growth during the last interval is not measured.
const RSS_SAMPLE_INTERVAL: Duration = Duration::from_millis(5);

/// Returns the path of the binary `name`. It is in the directory of `CARGO_BIN_EXE_soak` if that is set, as in a test,
/// and otherwise in that of the current executable.
pub fn get_binary_path(name: &str) -> PathBuf {
    let soak_path = std::env::var_os("CARGO_BIN_EXE_soak").map(PathBuf::from);
    let path = soak_path.unwrap_or_else(|| std::env::current_exe().unwrap()).with_file_name(name);
    assert!(path.exists(), "{} is not built; run the tests with infra/test", path.display());
    path
}

/// A child process that is killed on drop. If the test is panicking, the drop also prints its standard error.
pub struct Process {
    child: Child,
    started_at: Instant,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        Self::start_with_stdin(command, Stdio::null())
    }

    pub fn start_with_stdin(command: &mut Command, input: impl Into<Stdio>) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let command =
            command.stdin(input).stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        Self { started_at: Instant::now(), child: command.spawn().unwrap(), stdout, stderr }
    }

    pub fn read_log(&self) -> String {
        String::from_utf8_lossy_owned(std::fs::read(&self.stderr).unwrap())
    }

    pub async fn wait_for_log(&self, text: &str) {
        wait_until(&format!("a process logs {text:?}"), async || self.read_log().contains(text))
            .await;
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn send_signal(&mut self, signal: Signal) {
        assert!(self.signal_if_running(signal), "the process has already exited");
    }

    pub fn signal_if_running(&mut self, signal: Signal) -> bool {
        self.is_running() && kill(self.pid(), signal).is_ok()
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    /// The process's peak resident set size so far.
    pub fn peak_megabytes(&self) -> f64 {
        read_peak_megabytes(self.pid()).expect("the process is running")
    }

    /// Sends SIGKILL.
    pub fn kill(mut self) {
        self.send_signal(Signal::SIGKILL);
    }

    pub async fn wait_for_exit(mut self) -> ProcessOutput {
        wait_until("a process exits", async || !self.is_running()).await;
        self.collect_output()
    }

    /// Like [`Self::wait_for_exit`], but blocks the thread, to measure the exit time precisely.
    pub fn wait_and_measure(mut self) -> (ProcessOutput, ResourceUsage) {
        let (pid, started_at) = (self.pid(), self.started_at);
        let (stop_sender, stop_receiver) = mpsc::channel::<()>();
        let sampler = thread::spawn(move || {
            let mut peak = read_peak_megabytes(pid);
            while stop_receiver.recv_timeout(RSS_SAMPLE_INTERVAL) == Err(RecvTimeoutError::Timeout)
            {
                peak = read_peak_megabytes(pid).or(peak);
                if started_at.elapsed() > WAIT_TIMEOUT {
                    let _ = kill(pid, Signal::SIGKILL);
                }
            }
            peak.unwrap_or_default()
        });
        self.child.wait().unwrap();
        let seconds = started_at.elapsed().as_secs_f64();
        drop(stop_sender);
        (self.collect_output(), ResourceUsage { seconds, peak_megabytes: sampler.join().unwrap() })
    }

    fn collect_output(&mut self) -> ProcessOutput {
        let stdout = std::fs::read_to_string(&self.stdout).unwrap();
        ProcessOutput { code: self.child.wait().unwrap().code(), stdout, stderr: self.read_log() }
    }
}

fn read_peak_megabytes(pid: Pid) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let peak_kilobytes = status.lines().find_map(|line| line.strip_circumfix("VmHWM:", "kB"))?;
    Some(peak_kilobytes.trim().parse::<f64>().unwrap() * 1024.0 / 1e6)
}

/// A command's duration and peak memory, from its start to its exit.
#[derive(Debug, Clone, Copy)]
pub struct ResourceUsage {
    pub seconds: f64,
    pub peak_megabytes: f64,
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            eprintln!("--- stderr of process {}:\n{}", self.child.id(), self.read_log());
        }
    }
}

#[derive(Debug)]
pub struct ProcessOutput {
    /// `None` if a signal terminated the process.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl ProcessOutput {
    #[track_caller]
    pub fn assert_exit_code(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n{}{}", self.stdout, self.stderr);
        self
    }

    /// Asserts that the process crashed at `point`, which `CHUNKLINE_CRASH_AT` named.
    #[track_caller]
    pub fn assert_crashed_at(self, point: &str) -> Self {
        assert_eq!(
            self.code, None,
            "the process did not crash at {point}:\n{}{}",
            self.stdout, self.stderr
        );
        self.assert_output_contains(&format!("crashing at {point}"))
    }

    /// Asserts that standard output or standard error contains `text`.
    #[track_caller]
    pub fn assert_output_contains(self, text: &str) -> Self {
        let output = format!("{}{}", self.stdout, self.stderr);
        assert!(output.contains(text), "{text:?} is not in:\n{output}");
        self
    }

    /// Whether standard error has a message with the stable `code`.
    pub fn has_error_code(&self, code: &str) -> bool {
        self.stderr.contains(&format!("[{code}]"))
    }

    /// Asserts that the process reported an error with this stable code.
    #[track_caller]
    pub fn assert_error_code(self, code: &str) -> Self {
        self.assert_output_contains(&format!("[{code}]"))
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }

    #[track_caller]
    pub fn run_id(&self) -> String {
        self.json()["run"].as_str().unwrap().to_owned()
    }

    /// Asserts that the first step's `[done, filtered, failed]` item counts equal `expected` and sum to `items_read`.
    #[track_caller]
    pub fn assert_item_counts(self, expected: [u64; 3]) -> Self {
        let step = &self.json()["steps"][0];
        let get_count = |name: &str| step[name].as_u64().unwrap();
        assert_eq!(
            ["items_done", "items_filtered", "items_failed"].map(get_count),
            expected,
            "{step}"
        );
        assert_eq!(get_count("items_read"), expected.iter().sum::<u64>(), "{step}");
        self
    }
}
