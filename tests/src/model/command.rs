//! The processes of one command: the producer, and a consumer if the history uses a broker.

use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::report::{Failure, FailureKind};
use crate::{
    Process, ProcessOutput, TestEnvironment, TransportKind, WAIT_TIMEOUT, get_server_variable,
};

/// Short, because a whole command takes only about 100 ms.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The script of the `command` processor. It passes every item through, but blocks on the item with id ID while the
/// file `block-ID` exists.
const BARRIER_SCRIPT: &str = r#"
while read -r line; do
  request=${line#*:} item=${line##*:}
  while [ -e "block-${item%%\}*}" ]; do : > blocked; sleep 0.02; done
  printf '{"id":%s,"rows":[{}]}\n' "${request%%,*}"
done
"#;

pub struct Launcher<'a> {
    pub env: &'a TestEnvironment,
    pub source_url: &'a str,
    pub sink_url: &'a str,
    pub binary_directory: &'a Path,
    pub transport_kind: TransportKind,
    pub job_name: String,
}

impl Launcher<'_> {
    pub fn start_producer(&self, arguments: &[String], crash_at: &str) -> Process {
        self.start_process("chunkline", arguments, crash_at)
    }

    pub fn start_processes(&self, arguments: &[String], crash_at: &str) -> Processes {
        let consumer_arguments = [format!("--jobs={}", self.job_name)];
        let consumer = (self.transport_kind == TransportKind::Rabbit)
            .then(|| self.start_process("chunkline-consumer", &consumer_arguments, crash_at));
        let producer = self.start_producer(arguments, crash_at);
        Processes { producer, consumer, start_time: Instant::now() }
    }

    fn start_process(&self, program: &str, arguments: &[String], crash_at: &str) -> Process {
        let mut command = std::process::Command::new(self.binary_directory.join(program));
        command.args(arguments).current_dir(self.env.directory()).env_clear();
        command.envs(self.env.variables.iter().cloned()).env("CHUNKLINE_CRASH_AT", crash_at);
        command.env("CHUNKLINE_COMMAND_BARRIER", "/bin/sh barrier.sh");
        command.env("CHUNKLINE_SECRET_SOURCE", self.source_url);
        command.env("CHUNKLINE_SECRET_SINK", self.sink_url);
        // Parsing the system's certificate authorities is a third of a short command's CPU time.
        command.env("SSL_CERT_FILE", get_server_variable("CHUNKLINE_TEST_TLS_CA"));
        if self.transport_kind == TransportKind::Rabbit {
            command.env("CHUNKLINE_BROKER_URL", get_server_variable("CHUNKLINE_TEST_BROKER_URL"));
        }
        Process::start(&mut command)
    }
}

/// Blocks the chunk that contains `row_id` between its read and its commit, until the barrier is dropped.
pub struct Barrier<'a> {
    env: &'a TestEnvironment,
    pub row_id: i64,
}

impl<'a> Barrier<'a> {
    pub fn write_script(env: &TestEnvironment) {
        env.write_file("barrier.sh", BARRIER_SCRIPT);
    }

    pub fn new(env: &'a TestEnvironment, row_id: i64) -> Self {
        let _ = std::fs::remove_file(env.directory().join("blocked"));
        env.write_file(&format!("block-{row_id}"), "");
        Self { env, row_id }
    }

    pub fn is_reached(&self) -> bool {
        self.env.directory().join("blocked").exists()
    }
}

impl Drop for Barrier<'_> {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(self.env.directory().join(format!("block-{}", self.row_id)));
    }
}

pub struct Processes {
    producer: Process,
    consumer: Option<Process>,
    start_time: Instant,
}

impl Processes {
    /// Returns `false` if the producer exits before `condition` holds. If the consumer reaches its crash point, the
    /// producer is killed too, to simulate a machine failure.
    pub async fn wait_until(&mut self, condition: impl AsyncFn() -> bool) -> Result<bool, Failure> {
        while self.producer.is_running() {
            if self.consumer.as_mut().is_some_and(|consumer| !consumer.is_running()) {
                self.send_signal(Signal::SIGKILL);
            } else if condition().await {
                return Ok(true);
            } else if self.start_time.elapsed() > WAIT_TIMEOUT {
                let consumer_log =
                    self.consumer.as_ref().map(Process::read_log).unwrap_or_default();
                let message = format!(
                    "no exit within {WAIT_TIMEOUT:?}\n{}{consumer_log}",
                    self.producer.read_log()
                );
                return Err(Failure::new(FailureKind::Timeout, message));
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(false)
    }

    pub fn send_signal(&mut self, signal: Signal) {
        self.producer.signal_if_running(signal);
    }

    /// Waits for the producer to exit, then kills the consumer so that nothing is written between commands.
    pub async fn wait_for_exit(mut self) -> Result<ProcessOutput, Failure> {
        self.wait_until(async || false).await?;
        Ok(self.producer.wait_for_exit().await)
    }
}
