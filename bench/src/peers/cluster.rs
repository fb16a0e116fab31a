//! A peer's workers, and the launcher that submits jobs to them.

use std::io::{self, PipeWriter, Write};
use std::process::Command;

use chunkline_tests::{Process, ResourceUsage, TestEnvironment, block_on_cleanup, wait_until};
use nix::sys::signal::Signal;

use super::mode::Mode;
use super::peer::{InstalledPeer, Peer};
use super::tables::Tables;
use super::{Cost, WORKER_COUNT, compute_cost};

const READY_MESSAGE: &str = "is ready";

/// Celery options for one task thread. Prefetching lets a worker decode the next chunk while it writes one.
const CELERY_SINGLE_THREAD_OPTIONS: [&str; 3] =
    ["--pool=threads", "--concurrency=1", "--prefetch-multiplier=2"];

/// A peer's processes. They are suspended between jobs, so that they use no CPU while another system is measured.
pub struct PeerCluster<'a> {
    env: &'a TestEnvironment,
    installed: InstalledPeer,
    worker_command: Command,
    workers: Vec<Process>,
    launcher: Launcher,
}

impl<'a> PeerCluster<'a> {
    /// Starts the workers and the launcher for the copy job.
    pub async fn start(peer: Peer, env: &'a TestEnvironment) -> Self {
        Self::start_with(peer, env, WORKER_COUNT, &CELERY_SINGLE_THREAD_OPTIONS).await
    }

    pub async fn start_with(
        peer: Peer,
        env: &'a TestEnvironment,
        worker_count: usize,
        celery_options: &[&str],
    ) -> Self {
        build_aot_cache(peer).await;
        Self::start_installed(peer.install(), env, worker_count, celery_options).await
    }

    async fn start_installed(
        installed: InstalledPeer,
        env: &'a TestEnvironment,
        worker_count: usize,
        celery_options: &[&str],
    ) -> Self {
        let mut worker = installed.build_command(env, "worker");
        let mut launcher = installed.build_command(env, "launcher");
        match installed.peer {
            Peer::Spring => launcher.arg("--spring.batch.jdbc.initialize-schema=always"),
            Peer::Celery => worker.args(celery_options),
        };
        let workers = (0..worker_count).map(|_| Process::start(&mut worker)).collect();
        let mut cluster = Self {
            env,
            installed,
            worker_command: worker,
            workers,
            launcher: Launcher::start(&mut launcher),
        };
        cluster.wait_until_ready().await;
        cluster.send_signal(Signal::SIGSTOP);
        cluster
    }

    async fn wait_until_ready(&self) {
        for process in self.workers.iter().chain([&self.launcher.process]) {
            process.wait_for_log(READY_MESSAGE).await;
        }
    }

    fn send_signal(&mut self, signal: Signal) {
        self.workers
            .iter_mut()
            .chain([&mut self.launcher.process])
            .for_each(|process| process.send_signal(signal));
    }

    /// Resumes the processes and submits a job. The processes keep running after the job.
    pub fn submit_job(&mut self, request: &str) {
        self.send_signal(Signal::SIGCONT);
        self.launcher.send_request(request);
    }

    /// Runs a job, and returns its duration in seconds or its error message.
    pub async fn run_job(&mut self, request: &str) -> Result<f64, String> {
        self.submit_job(request);
        self.launcher.wait_for_result().await
    }

    /// Returns the duration in seconds of a job in processes that are already running.
    pub async fn time_job(&mut self, request: &str) -> f64 {
        let seconds = self.run_job(request).await.unwrap();
        self.send_signal(Signal::SIGSTOP);
        seconds
    }

    /// Times a job in a new launcher. Returns the cost of the whole command, and the seconds spent on start-up and
    /// exit.
    pub async fn time_command(&mut self, mode: Mode) -> (Cost, f64) {
        let workers = if mode.uses_workers() { &mut self.workers[..] } else { &mut [] };
        workers.iter_mut().for_each(|worker| worker.send_signal(Signal::SIGCONT));
        let (usage, job_seconds) =
            run_launcher_once(&mut self.installed.build_command(self.env, "launcher"), &[mode]);
        workers.iter_mut().for_each(|worker| worker.send_signal(Signal::SIGSTOP));
        let peaks = workers.iter().map(Process::peak_megabytes).chain([usage.peak_megabytes]);
        (compute_cost(usage.seconds, peaks), usage.seconds - job_seconds)
    }

    /// Kills the launcher and one worker with SIGKILL, and starts replacements.
    pub async fn crash_and_restart(&mut self) {
        self.launcher.process.send_signal(Signal::SIGKILL);
        self.workers.pop().unwrap().kill();
        self.launcher = Launcher::start(&mut self.installed.build_command(self.env, "launcher"));
        self.workers.push(Process::start(&mut self.worker_command));
        self.wait_until_ready().await;
    }
}

impl Drop for PeerCluster<'_> {
    fn drop(&mut self) {
        self.workers.clear();
        let (env, queues) = (self.env, self.installed.peer.queues());
        block_on_cleanup(async {
            let (_connection, channel) = env.open_channel().await;
            for queue in queues {
                let queue = format!("{}.{queue}", env.name);
                channel.queue_delete(queue.into(), Default::default()).await.unwrap();
            }
        });
    }
}

/// Both peers, ready for the copy job.
pub struct PeerClusters<'a>([PeerCluster<'a>; 2]);

impl<'a> PeerClusters<'a> {
    /// Runs two jobs in each Spring mode, which the JIT compiler needs to reach peak performance.
    pub async fn start_warmed_up(tables: &'a Tables) -> Self {
        let mut clusters = Self::start(&tables.env).await;
        for mode in Peer::Spring.modes().chain(Peer::Spring.modes()) {
            tables.truncate_sink().await;
            clusters.get_for_mode(mode).time_job(&mode.format_request()).await;
        }
        clusters
    }

    pub async fn start(env: &'a TestEnvironment) -> Self {
        Self([
            PeerCluster::start(Peer::Spring, env).await,
            PeerCluster::start(Peer::Celery, env).await,
        ])
    }

    pub fn get_for_mode(&mut self, mode: Mode) -> &mut PeerCluster<'a> {
        self.0.iter_mut().find(|cluster| cluster.installed.peer == mode.peer).unwrap()
    }
}

/// Builds the JVM's AOT cache, if it is missing, from a small job in each mode.
async fn build_aot_cache(peer: Peer) {
    let installed = peer.install();
    if !installed.needs_aot_cache() {
        return;
    }
    let tables = Tables::new(100_000).await;
    tables.allow_duplicates().await;
    let mut training_command = installed.build_training_command(&tables.env);
    let mut cluster = PeerCluster::start_installed(installed, &tables.env, 1, &[]).await;
    cluster.send_signal(Signal::SIGCONT);
    run_launcher_once(&mut training_command, &peer.modes().collect::<Vec<_>>());
}

/// Runs one job per mode in a new launcher. Returns the launcher's resource usage and the last job's seconds.
fn run_launcher_once(command: &mut Command, modes: &[Mode]) -> (ResourceUsage, f64) {
    let mut launcher = Launcher::start(command);
    modes.iter().for_each(|mode| launcher.send_request(&mode.format_request()));
    drop(launcher.request_pipe);
    let (output, usage) = launcher.process.wait_and_measure();
    (usage, parse_results(&output.assert_exit_code(0).stderr).last().unwrap().unwrap())
}

struct Launcher {
    process: Process,
    request_pipe: PipeWriter,
    request_count: usize,
}

impl Launcher {
    fn start(command: &mut Command) -> Self {
        let (input, request_pipe) = io::pipe().unwrap();
        Self { process: Process::start_with_stdin(command, input), request_pipe, request_count: 0 }
    }

    fn send_request(&mut self, request: &str) {
        writeln!(self.request_pipe, "{request}").unwrap();
        self.request_count += 1;
    }

    async fn wait_for_result(&mut self) -> Result<f64, String> {
        let mut result = None;
        wait_until("the job ends", async || {
            assert!(self.process.is_running(), "the launcher has exited");
            result = parse_results(&self.process.read_log()).nth(self.request_count - 1);
            result.is_some()
        })
        .await;
        result.unwrap()
    }
}

fn parse_results(log: &str) -> impl Iterator<Item = Result<f64, String>> {
    log.split_inclusive('\n')
        .filter_map(|line| line.strip_circumfix("result: ", '\n'))
        .map(|result| result.parse().map_err(|_| result.to_owned()))
}
