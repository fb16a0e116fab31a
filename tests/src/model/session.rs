//! Executes the actions of one history, and reports each one to the oracle.

use std::path::Path;

use lapin::options::QueueDeleteOptions;
use nix::sys::signal::Signal;
use rand::prelude::*;

use super::application::Application;
use super::command::{Barrier, Launcher, Processes};
use super::history::{Action, Change, CommandKind, Interruption, SchemaChange};
use super::oracle::{Command, LedgerRun, Oracle, Recovery, Target};
use super::report::{Failure, FailureKind, Transcript};
use super::scenario::{SUMMARY_STEP, Scenario, SinkMode, SourceKind, Tuning};
use super::schema::{Databases, Schema};
use crate::{TestEnvironment, TransportKind};

/// The longest valid recovery sequence has commands for a retry, a rejection, a new run, late items or conflicts, and a
/// stale step.
const MAX_RECOVERY_COMMANDS: usize = 6;

pub struct Session<'a> {
    env: &'a TestEnvironment,
    source_env: &'a TestEnvironment,
    sink_env: &'a TestEnvironment,
    scenario: &'a Scenario,
    launcher: Launcher<'a>,
    schema: Schema<'a>,
    oracle: Oracle<'a>,
    seed: u64,
    random: StdRng,
    day: usize,
    tuning: Tuning,
    /// The recovery action that the last command's outcome requires.
    recovery: Recovery,
    transcript: Transcript,
}

impl<'a> Session<'a> {
    pub fn new(
        databases: Databases<'a>,
        scenario: &'a Scenario,
        seed: u64,
        binary_directory: &'a Path,
    ) -> Self {
        let (env, source_env) = (databases.ledger, databases.source);
        let source_url = source_env.get_variable("CHUNKLINE_DATABASE_URL");
        let job_name = format!("{}_{seed}", env.name);
        let mut random = StdRng::seed_from_u64(!seed);
        Self {
            env,
            source_env,
            sink_env: databases.sink,
            scenario,
            launcher: Launcher {
                env,
                source_url,
                sink_url: databases.sink.get_variable("CHUNKLINE_DATABASE_URL"),
                binary_directory,
                transport_kind: scenario.transport_kind,
                job_name,
            },
            schema: Schema::new(databases, scenario),
            oracle: Oracle::new(scenario),
            seed,
            tuning: Tuning::generate(&mut random),
            random,
            day: 0,
            recovery: Recovery::Repeat,
            transcript: Transcript::default(),
        }
    }

    pub async fn run_actions(&mut self, actions: &[Action]) -> Result<(), Failure> {
        Barrier::write_script(self.env);
        let job_text = self.write_job();
        self.transcript.lines.push(job_text);
        self.schema.create_tables().await;
        self.get_application().insert_initial_rows().await;
        for (index, action) in (0..).zip(actions) {
            // Reseed, so that this action's random choices do not depend on the outcome of an earlier crash.
            self.random = StdRng::seed_from_u64(self.seed.rotate_left(8) ^ index);
            match action {
                Action::Change(change) => self.apply_change(*change, None).await?,
                Action::Command(kind, interruption) => {
                    let target = self.choose_target(*kind).await?;
                    self.run_command(target, interruption).await?;
                }
            }
        }
        self.recover_fully().await
    }

    pub async fn close(self) -> Transcript {
        if self.scenario.transport_kind == TransportKind::Rabbit {
            let (_connection, channel) = self.env.open_channel().await;
            let queue = format!("chunkline.{}", self.launcher.job_name);
            channel.queue_delete(queue.into(), QueueDeleteOptions::default()).await.unwrap();
        }
        self.transcript
    }

    /// Fixes the invalid rows, and checks that the documented recovery commands then lead to success.
    async fn recover_fully(&mut self) -> Result<(), Failure> {
        self.apply_change(Change::FixRows, None).await?;
        self.recover_until_success(None).await?;
        // A later run does not retry the failed items of an earlier time window.
        if self.scenario.source == SourceKind::Time {
            for run_id in self.oracle.list_runs_with_failed_items() {
                self.run_command(Target::Resume(run_id.clone()), &Interruption::None).await?;
                if let Recovery::FromStep(_) = self.recovery {
                    self.recover_until_success(Some(run_id)).await?;
                }
            }
        }
        Ok(())
    }

    async fn recover_until_success(&mut self, run_id: Option<String>) -> Result<(), Failure> {
        for _ in 0..MAX_RECOVERY_COMMANDS {
            let target = self.choose_target(CommandKind::Recover).await?;
            // Resuming a run does not read the rows that were written after it started.
            let is_sufficient = run_id.is_some() || !matches!(target, Target::FromStep(_));
            self.run_command(target, &Interruption::None).await?;
            if self.recovery == Recovery::None
                && (is_sufficient || !self.scenario.source.is_incremental())
            {
                return Ok(());
            }
        }
        Err(Failure::new(
            FailureKind::NoProgress,
            format!("no success in {MAX_RECOVERY_COMMANDS} commands"),
        ))
    }

    async fn apply_change(
        &mut self,
        change: Change,
        blocked_id: Option<i64>,
    ) -> Result<(), Failure> {
        // Repeat the command instead of using `--from-step`: it picks up `change`, and reports the stale step again.
        if let Recovery::FromStep(_) = self.recovery {
            self.recovery = Recovery::Repeat;
        }
        match change {
            Change::Data(change) => self.get_application().apply_change(change, blocked_id).await,
            Change::Schema(change) => self.apply_schema_change(change, blocked_id.is_some()).await,
            Change::FixRows => {
                self.get_application().fix_invalid_rows().await;
                let rows = self.oracle.source.list_live_rows();
                if !self.schema.is_sink_wide && rows.iter().any(|row| row.exceeds_sink_scale) {
                    self.apply_schema_change(SchemaChange::WidenSink, blocked_id.is_some()).await;
                }
            }
            Change::RegenerateTuning => {
                self.tuning = Tuning::generate(&mut self.random);
                self.write_job();
                self.transcript.lines.push(format!("{:?}", self.tuning));
            }
            Change::SwitchDay => (self.day, self.recovery) = (1 - self.day, Recovery::Repeat),
            Change::Cancel => self.cancel_unfinished_runs().await?,
        }
        Ok(())
    }

    async fn apply_schema_change(&mut self, change: SchemaChange, is_during_command: bool) {
        let script = self.schema.apply_change(change).await.join("; ");
        self.transcript.lines.push(format!("{script} -- {change:?}"));
        if !script.is_empty() {
            self.oracle.record_schema_change(change, is_during_command);
        }
    }

    async fn cancel_unfinished_runs(&mut self) -> Result<(), Failure> {
        for run_id in self.oracle.list_unfinished_runs(self.day) {
            let arguments = ["cancel".to_owned(), run_id];
            let output = self.launcher.start_producer(&arguments, "").wait_for_exit().await;
            self.transcript.lines.push(format!(
                "$ chunkline {} -> {:?}",
                arguments.join(" "),
                output.code
            ));
            if output.code != Some(0) {
                return Err(Failure::new(FailureKind::UnexpectedExit(output.code), output.stderr));
            }
            self.observe_database().await?;
        }
        Ok(())
    }

    /// Falls back to a plain `run` if `kind` does not apply to the runs that exist.
    async fn choose_target(&mut self, kind: CommandKind) -> Result<Target, Failure> {
        let target = match (kind, self.recovery.clone()) {
            (CommandKind::RunAgain, _) => Some(Target::Again),
            (CommandKind::RunWithNewKey, _)
                if self.oracle.list_unfinished_runs(self.day).is_empty() =>
            {
                Some(Target::Key(format!("key-{}", self.transcript.exit_codes.len())))
            }
            (CommandKind::RunWithKnownKey, _) => {
                self.oracle.find_run_key(self.day).map(Target::Key)
            }
            (CommandKind::Resume, _) => {
                self.oracle.find_resumable_run(self.day).map(Target::Resume)
            }
            (CommandKind::Recover, Recovery::FromStep(run_id)) => Some(Target::FromStep(run_id)),
            (CommandKind::Recover, Recovery::Accept(flag)) => Some(Target::Accept(flag)),
            (CommandKind::Recover, Recovery::StartOver) => {
                self.cancel_unfinished_runs().await?;
                if self.scenario.sink == SinkMode::Accumulate
                    && !self.scenario.source.is_incremental()
                {
                    self.apply_schema_change(SchemaChange::TruncateSink, false).await;
                }
                Some(Target::Again)
            }
            _ => None,
        };
        Ok(target.unwrap_or(Target::Latest))
    }

    async fn run_command(
        &mut self,
        target: Target,
        interruption: &Interruption,
    ) -> Result<(), Failure> {
        let arguments = self.list_arguments(&target);
        self.transcript
            .lines
            .push(format!("$ chunkline {}  # {interruption:?}", arguments.join(" ")));
        let is_sink_empty = self.sink_env.count_rows("dst").await == 0;
        self.oracle.begin_command(Command { day: self.day, target, interruption, is_sink_empty });

        let crash_at = if let Interruption::Crash(point) = interruption { point } else { "" };
        let barrier = matches!(interruption, Interruption::AtBarrier(..))
            .then(|| self.create_barrier())
            .flatten();
        let mut processes = self.launcher.start_processes(&arguments, crash_at);
        self.interrupt_command(&mut processes, interruption, barrier).await?;
        let output = processes.wait_for_exit().await?;
        self.transcript.exit_codes.push(output.code);
        self.transcript.lines.extend(output.stderr.lines().map(|line| format!("  | {line}")));
        self.transcript.lines.push(format!("  exit {:?}", output.code));

        if output.code != Some(0) && self.env.count_rows("chunkline_runs").await > 0 {
            // Expire the heartbeat and the leases. Otherwise, after a kill, the next command would wait several seconds
            // for them to expire.
            let expiry_sql = "UPDATE chunkline_runs SET heartbeat_at = 0 WHERE status = 'running';
                          DELETE FROM chunkline_leases";
            self.env.execute_sql(expiry_sql).await;
        }
        self.observe_database().await?;
        self.recovery = self.oracle.check_exit(&output)?;
        if self.recovery == Recovery::None {
            let sink = self.schema.read_sink().await;
            self.oracle.check_sink(&sink)?;
            if self.scenario.has_summary_step {
                self.oracle.check_summary(&sink, &self.schema.read_summary().await)?;
            }
        }
        Ok(())
    }

    fn create_barrier(&mut self) -> Option<Barrier<'a>> {
        let row_id = *self.oracle.list_pending_row_ids(self.day).choose(&mut self.random)?;
        Some(Barrier::new(self.env, row_id))
    }

    async fn interrupt_command(
        &mut self,
        processes: &mut Processes,
        interruption: &Interruption,
        barrier: Option<Barrier<'_>>,
    ) -> Result<(), Failure> {
        match (interruption, barrier) {
            (Interruption::Kill, _) => {
                let has_new_epoch = async || self.oracle.has_new_epoch(&self.read_runs().await);
                processes.wait_until(has_new_epoch).await?;
                processes.send_signal(Signal::SIGKILL);
            }
            (Interruption::AtBarrier(changes, signal), Some(barrier)) => {
                if !processes.wait_until(async || barrier.is_reached()).await? {
                    return Ok(());
                }
                self.transcript.lines.push(format!("blocked at id {}", barrier.row_id));
                self.observe_database().await?;
                for change in changes {
                    self.apply_change(*change, Some(barrier.row_id)).await?;
                }
                signal.inspect(|signal| processes.send_signal(*signal));
            }
            _ => {}
        }
        Ok(())
    }

    async fn observe_database(&mut self) -> Result<(), Failure> {
        // Read the runs before the source: once a run has ended, all of its commits are visible in the source.
        let runs = self.read_runs().await;
        self.oracle.observe_runs(runs)?;
        if self.scenario.source != SourceKind::File {
            self.oracle.observe_source(&self.schema.read_source().await)?;
        }
        Ok(())
    }

    async fn read_runs(&self) -> Vec<LedgerRun> {
        // The first command in a database creates the ledger.
        if self.transcript.exit_codes.len() <= 1 && self.env.count_rows("chunkline_runs").await == 0
        {
            return Vec::new();
        }
        let query = "SELECT run, params, run_key, status, epoch,
                         (SELECT count(*) FROM chunkline_steps s WHERE s.run = r.run AND completed_at IS NULL)
                     FROM chunkline_runs r WHERE job = $1 ORDER BY started_at";
        let records =
            self.env.database.fetch(query, &[(&self.launcher.job_name).into()]).await.unwrap();
        records
            .into_iter()
            .map(|(id, parameters, key, status, epoch, incomplete_step_count)| LedgerRun {
                id,
                parameters,
                key,
                status,
                epoch,
                incomplete_step_count,
            })
            .collect()
    }

    fn list_arguments(&mut self, target: &Target) -> Vec<String> {
        let mut arguments: Vec<_> = match target {
            Target::Latest => vec!["run", "job.toml"],
            Target::Again => vec!["run", "job.toml", "--again"],
            Target::Accept(flag) => vec!["run", "job.toml", flag],
            Target::Key(key) => vec!["run", "job.toml", "--run-key", key],
            Target::Resume(run_id) => vec!["resume", run_id],
            Target::FromStep(run_id) => vec!["resume", run_id, "--from-step", SUMMARY_STEP],
        }
        .into_iter()
        .chain(["--json"])
        .map(str::to_owned)
        .collect();
        if arguments[0] == "run" {
            arguments.extend(self.scenario.list_parameters(
                self.day,
                self.tuning,
                &mut self.random,
            ));
        }
        arguments
    }

    fn write_job(&self) -> String {
        let text = self.scenario.format_job(&self.launcher.job_name, self.tuning);
        self.env.write_file("job.toml", &text);
        text
    }

    fn get_application(&mut self) -> Application<'_> {
        Application {
            env: self.source_env,
            scenario: self.scenario,
            schema: &self.schema,
            log: &mut self.oracle.source,
            random: &mut self.random,
            day: self.day,
            transcript: &mut self.transcript.lines,
        }
    }
}
