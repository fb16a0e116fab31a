//! The results of a model-based test's generated histories, with failures grouped by kind.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Instant;

use super::scenario::{Scenario, SourceKind};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum FailureKind {
    /// After a successful command, the sink's contents match none of the states that the oracle allows.
    WrongSink,
    /// After a successful command, the later step's output does not reflect the sink.
    StaleSummary,
    /// A source row was deleted, marked or changed although no run could have written it to the sink.
    LostSourceRow,
    /// After a successful command, a row that it should have deleted or marked remains.
    UnconsumedSourceRow,
    /// A repeated command started a new run.
    UnexpectedRun,
    /// A command that must start a new run succeeded without one.
    MissingRun,
    /// Nothing in the history explains this exit code. `None` is an exit by a signal.
    UnexpectedExit(Option<i32>),
    /// The documented recovery steps did not lead to a successful command.
    NoProgress,
    Timeout,
    /// The first command was rejected, as it is by a build that lacks one of the job's settings.
    JobRejected,
    HarnessPanic,
}

pub struct Failure {
    kind: FailureKind,
    message: String,
}

impl Failure {
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }
}

/// The event log and the command exit codes of one history.
#[derive(Default)]
pub struct Transcript {
    pub lines: Vec<String>,
    pub exit_codes: Vec<Option<i32>>,
}

struct FailureGroup {
    seeds: Vec<u64>,
    shortest_description: String,
}

pub struct Report {
    start_time: Instant,
    history_count: usize,
    exit_code_counts: BTreeMap<Option<i32>, usize>,
    failures: BTreeMap<(FailureKind, SourceKind), FailureGroup>,
}

impl Default for Report {
    fn default() -> Self {
        let (exit_code_counts, failures) = Default::default();
        Self { start_time: Instant::now(), history_count: 0, exit_code_counts, failures }
    }
}

impl Report {
    pub fn count_failures(&self) -> usize {
        self.failures.values().map(|group| group.seeds.len()).sum()
    }

    pub(super) fn add_history(
        &mut self,
        seed: u64,
        scenario: &Scenario,
        transcript: Transcript,
        result: Result<(), Failure>,
    ) {
        self.history_count += 1;
        for code in transcript.exit_codes {
            *self.exit_code_counts.entry(code).or_default() += 1;
        }
        let Err(Failure { kind, message }) = result else { return };
        eprintln!(
            "seed {seed} failed with {kind:?}: {}",
            message.lines().next().unwrap_or_default()
        );
        let description = format!(
            "=== CHUNKLINE_TEST_SEED={seed}: {kind:?}\n{scenario:?}\n{}\n{kind:?}: {message}\n",
            transcript.lines.join("\n")
        );
        let group = self.failures.entry((kind, scenario.source)).or_insert_with(|| FailureGroup {
            seeds: Vec::new(),
            shortest_description: description.clone(),
        });
        group.seeds.push(seed);
        if description.len() < group.shortest_description.len() {
            group.shortest_description = description;
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for group in self.failures.values() {
            writeln!(out, "{}", group.shortest_description)?;
        }
        for ((kind, source), FailureGroup { seeds, .. }) in &self.failures {
            let first_seeds = &seeds[..seeds.len().min(10)];
            writeln!(
                out,
                "{:>5}  {kind:?}, {source:?} source; seeds {first_seeds:?}",
                seeds.len()
            )?;
        }
        for (code, count) in &self.exit_code_counts {
            let outcome = code.map_or("were killed".to_owned(), |code| format!("exited {code}"));
            writeln!(out, "{count:>5}  commands {outcome}")?;
        }
        let (failure_count, seconds) = (self.count_failures(), self.start_time.elapsed().as_secs());
        write!(out, "{failure_count} of {} histories failed, in {seconds} s", self.history_count)
    }
}
