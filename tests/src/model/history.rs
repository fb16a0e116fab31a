//! Generates a history: a random sequence of changes and commands. All actions are generated before the first one runs,
//! so they depend only on the seed.

use nix::sys::signal::Signal;
use rand::prelude::*;

use super::scenario::{DaySelection, Scenario, SinkMode, SourceKind};

#[derive(Debug)]
pub enum Action {
    Change(Change),
    Command(CommandKind, Interruption),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Data(DataChange),
    Schema(SchemaChange),
    /// Corrects every invalid row, and widens the sink's decimal if a row needs it.
    FixRows,
    RegenerateTuning,
    SwitchDay,
    Cancel,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DataChange {
    /// Inserts valid rows, or appends lines if the source is a file.
    Insert,
    InsertInvalid,
    /// A row with an earlier key, time and version than rows that are already committed.
    InsertLate,
    /// An update that moves a row of a time source into a later window.
    MoveTime,
    /// A new row with the key of one that was deleted or marked.
    ReuseKey,
    Update,
    Delete,
    ReplaceFile,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SchemaChange {
    AddColumn,
    Rewrite(&'static str),
    Vacuum(&'static str),
    /// Gives the source's `amount` a third decimal place, which the sink lacks.
    WidenSource,
    WidenSink,
    TruncateSink,
    RecreateSink,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CommandKind {
    Run,
    RunAgain,
    RunWithNewKey,
    RunWithKnownKey,
    Resume,
    /// The documented recovery command for the previous command's outcome.
    Recover,
}

#[derive(Debug)]
pub enum Interruption {
    None,
    /// The value of `CHUNKLINE_CRASH_AT`.
    Crash(String),
    /// SIGKILL as soon as the ledger shows that the command has started or resumed a run.
    Kill,
    /// Applies the changes and then sends the signal, while a chunk is blocked between its read and its commit.
    AtBarrier(Vec<Change>, Option<Signal>),
}

pub fn generate_actions(scenario: &Scenario, random: &mut StdRng) -> Vec<Action> {
    let mut actions = Vec::new();
    for round in 0..random.random_range(2..=4) {
        // The first round has only one change, because no run exists yet that more changes could affect.
        let change_count = if round == 0 { 1 } else { random.random_range(0..=3) };
        let changes = generate_changes(scenario, change_count, false, random);
        actions.extend(changes.into_iter().map(Action::Change));
        let kind = generate_command_kind(scenario, random);
        actions.push(Action::Command(kind, generate_interruption(scenario, random)));
    }
    let change_count = random.random_range(0..=2);
    actions.extend(
        generate_changes(scenario, change_count, false, random).into_iter().map(Action::Change),
    );
    actions
}

fn generate_changes(
    scenario: &Scenario,
    count: usize,
    is_at_barrier: bool,
    random: &mut StdRng,
) -> Vec<Change> {
    use {DataChange::*, SchemaChange::*};

    let source = scenario.source;
    let is_file = source == SourceKind::File;
    let table = if is_file || random.random() { "dst" } else { "src" };
    // A sink in `update` mode needs its existing rows.
    let can_clear_sink = scenario.sink != SinkMode::UpdateByAccount;
    let choices = [
        (Change::Data(Insert), 8, true),
        (Change::Data(InsertInvalid), 4, true),
        (Change::Data(InsertLate), if source == SourceKind::Time { 6 } else { 2 }, !is_file),
        (Change::Data(MoveTime), 4, source == SourceKind::Time && !scenario.sink.is_idempotent()),
        (Change::Data(ReuseKey), 3, source.consumes_rows()),
        (Change::Data(Update), if is_at_barrier { 20 } else { 4 }, source != SourceKind::Time),
        (Change::Data(Delete), 3, source.consumes_rows() || source == SourceKind::Table),
        (Change::Data(ReplaceFile), 3, is_file),
        (Change::Schema(AddColumn), 1, true),
        (Change::Schema(Rewrite(table)), 1, true),
        (Change::Schema(Vacuum(table)), 1, true),
        // Excluded with an aggregate: one amount that exceeds the sink's scale would fail its whole group.
        (Change::Schema(WidenSource), 2, !scenario.has_aggregate),
        (Change::Schema(TruncateSink), 1, can_clear_sink),
        (Change::Schema(RecreateSink), 1, can_clear_sink),
        (Change::FixRows, 4, true),
        (Change::RegenerateTuning, 4, !is_at_barrier),
        (Change::SwitchDay, 5, !is_at_barrier && scenario.day_selection != DaySelection::None),
        (Change::Cancel, 5, true),
    ];
    (0..count)
        .map(|_| {
            let choice = choices
                .choose_weighted(random, |(_, weight, applies)| weight * u32::from(*applies));
            choice.unwrap().0
        })
        .collect()
}

fn generate_command_kind(scenario: &Scenario, random: &mut StdRng) -> CommandKind {
    // A file's run is identified by its content, not by a key.
    let key_weight = u32::from(scenario.source != SourceKind::File);
    let choices = [
        (CommandKind::Run, 5),
        (CommandKind::Recover, 4),
        (CommandKind::RunAgain, 2),
        (CommandKind::RunWithNewKey, key_weight * 2),
        (CommandKind::RunWithKnownKey, key_weight * 2),
        (CommandKind::Resume, 2),
    ];
    choices.choose_weighted(random, |(_, weight)| *weight).unwrap().0
}

fn generate_interruption(scenario: &Scenario, random: &mut StdRng) -> Interruption {
    if scenario.has_barrier && random.random() {
        let change_count = random.random_range(1..=2);
        let changes = generate_changes(scenario, change_count, true, random);
        let signals = [None, None, None, None, Some(Signal::SIGKILL), Some(Signal::SIGTERM)];
        return Interruption::AtBarrier(changes, *signals.choose(random).unwrap());
    }
    match random.random_range(0..10) {
        0..4 => {
            // Each crash point, and its typical hit count in a run of a few chunks.
            let crash_points = [
                ("plan-close", 1),
                ("confirm", 3),
                ("commit", 2),
                ("commit", 3),
                ("reply", 2),
                ("ack", 3),
                ("step-end", 2),
            ];
            let (crash_point, hit_count) = crash_points.choose(random).unwrap();
            let side = ["before", "after"].choose(random).unwrap();
            Interruption::Crash(format!(
                "{side}-{crash_point}:{}",
                random.random_range(1..=*hit_count)
            ))
        }
        4 => Interruption::Kill,
        5 | 6 if scenario.has_deferred_cleanup() => {
            let side = ["before", "after"].choose(random).unwrap();
            Interruption::Crash(format!("{side}-cleanup:{}", random.random_range(1..=2)))
        }
        _ => Interruption::None,
    }
}
