//! A database or broker that is private to one test, which may crash or reconfigure it.

use std::process::{Child, Command, Stdio};

use chunkline_core::retry::retry_transient;
use chunkline_database::Database;
use chunkline_transport::{Amqp, Transport};
use tempfile::NamedTempFile;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{ChildStdin, ChildStdout};
use tokio::sync::Mutex;

const SERVER_SCRIPT_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../infra/private-server");

/// A server that is stopped, and whose data is deleted, when this handle is dropped or the test process exits.
pub struct Server {
    /// The URL of each node.
    pub urls: Vec<String>,
    script_process: Child,
    pipes: Mutex<Option<(ChildStdin, Lines<BufReader<ChildStdout>>)>>,
    log: NamedTempFile,
}

impl Server {
    pub async fn start_postgres() -> Self {
        Self::new("postgres", 1).await
    }

    /// Starts a single RabbitMQ node, or a cluster if `node_count` is greater than 1.
    pub async fn start_rabbitmq(node_count: usize) -> Self {
        Self::new("rabbitmq", node_count).await
    }

    pub async fn start_mysql() -> Self {
        Self::new("mysql", 1).await
    }

    /// Starts a `postgres`, `mysql` or `mongodb` server with TLS. Also returns the path of its CA certificate.
    pub async fn start_with_tls(kind: &str) -> (Self, String) {
        let mut server = Self::new(kind, 0).await;
        let ca_path = server.send_command("certify").await;
        server.urls = vec![server.send_command("start 0").await];
        (server, ca_path)
    }

    async fn new(kind: &str, node_count: usize) -> Self {
        let log = NamedTempFile::new().unwrap();
        let mut command = Command::new(SERVER_SCRIPT_PATH);
        command.arg(kind).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut script = command.stderr(log.reopen().unwrap()).spawn().unwrap();
        let command_pipe = ChildStdin::from_std(script.stdin.take().unwrap()).unwrap();
        let response_pipe = ChildStdout::from_std(script.stdout.take().unwrap()).unwrap();
        let pipes = Mutex::new(Some((command_pipe, BufReader::new(response_pipe).lines())));
        let mut server = Self { urls: Vec::new(), script_process: script, pipes, log };
        for node_index in 0..node_count {
            let url = server.send_command(&format!("start {node_index}")).await;
            server.urls.push(url);
        }
        server
    }

    /// The nodes' URLs, in Chunkline's comma-separated format.
    pub fn url(&self) -> String {
        self.urls.join(",")
    }

    /// Sends SIGKILL to each process of the node at `node_index`.
    pub async fn crash(&self, node_index: usize) {
        self.send_command(&format!("crash {node_index}")).await;
    }

    /// Restarts the crashed node at `node_index`, and returns when it is ready at the same URL.
    pub async fn restart(&self, node_index: usize) {
        self.send_command(&format!("start {node_index}")).await;
    }

    /// Removes the data of a server that has crashed.
    pub async fn delete_data(&self) {
        self.send_command("wipe").await;
    }

    pub async fn freeze(&self) {
        self.send_command("freeze 0").await;
    }

    pub async fn thaw(&self) {
        self.send_command("thaw 0").await;
    }

    /// Simulates the read-only period of a PostgreSQL failover.
    pub async fn set_read_only(&self, read_only: bool) {
        let database = Database::open(&self.url()).await.unwrap();
        let alter_statement =
            format!("ALTER SYSTEM SET default_transaction_read_only = {read_only}");
        for statement in [&alter_statement, "SELECT pg_reload_conf()"] {
            database.execute(statement, &[]).await.unwrap();
        }
    }

    /// Declares the queue of `job` on the first node, which makes that node the queue's leader.
    pub async fn declare_queue_on_first_node(&self, job: &str) {
        let first_node = Amqp::new(&self.urls[0]).unwrap();
        retry_transient("declare the queue", || first_node.declare(job)).await.unwrap();
        first_node.close().await;
    }

    pub async fn set_memory_alarm(&self, is_raised: bool) {
        let watermark = if is_raised { "0.0" } else { "0.6" };
        self.execute_erlang(&format!(
            "vm_memory_monitor:set_vm_memory_high_watermark({watermark})"
        ))
        .await;
    }

    /// Sets `consumer_timeout` for channels opened afterwards, and RabbitMQ's check interval (one minute by default) to
    /// a quarter of `timeout_ms`.
    pub async fn set_consumer_timeout(&self, timeout_ms: u32) {
        let tick_interval = timeout_ms / 4;
        let settings = format!(
            "{{consumer_timeout, {timeout_ms}}}, {{channel_tick_interval, {tick_interval}}}"
        );
        self.execute_erlang(&format!("application:set_env([{{rabbit, [{settings}]}}])")).await;
    }

    /// Evaluates the expression `erlang` in RabbitMQ, and returns its value as Erlang prints it.
    pub async fn evaluate_erlang(&self, erlang: &str) -> String {
        self.send_command(&format!(r#"evaluate lists:flatten(io_lib:format("~0p", [{erlang}]))"#))
            .await
    }

    /// Runs the shell line `commands`, in which `rabbitmqctl` connects to this broker.
    pub async fn run_admin_commands(&self, commands: &str) {
        self.send_command(&format!("administer {commands}")).await;
    }

    async fn execute_erlang(&self, erlang: &str) {
        assert_eq!(self.send_command(&format!("evaluate {erlang}")).await, "{ok, ok}", "{erlang}");
    }

    async fn send_command(&self, command: &str) -> String {
        let mut pipes = self.pipes.lock().await;
        let (command_pipe, response_pipe) = pipes.as_mut().unwrap();
        // If the script has exited, its log is more informative than this error.
        let _ = command_pipe.write_all(format!("{command}\n").as_bytes()).await;
        response_pipe.next_line().await.unwrap().unwrap_or_else(|| {
            panic!("cannot {command}:\n{}", std::fs::read_to_string(&self.log).unwrap())
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.pipes.get_mut().take();
        let _ = self.script_process.wait();
    }
}
