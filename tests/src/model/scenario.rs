//! The job of a history, and the database and transport that it runs on.

use rand::prelude::*;

use super::row::DAYS;
use crate::{DatabaseKind, TransportKind};

pub const SUMMARY_STEP: &str = "summarize";

/// The `overlap` setting for an integer version cursor. It is large enough to include every late row.
pub const VERSION_OVERLAP: i64 = 5;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum SourceKind {
    File,
    Table,
    Delete,
    Mark,
    Time,
    Version,
}

impl SourceKind {
    pub fn is_incremental(self) -> bool {
        !matches!(self, Self::File | Self::Table)
    }

    pub fn consumes_rows(self) -> bool {
        matches!(self, Self::Delete | Self::Mark)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SinkMode {
    Insert,
    UpsertById,
    UpsertByAccount,
    UpdateByAccount,
    Accumulate,
}

impl SinkMode {
    /// Whether writing an item twice has the same result as writing it once.
    pub fn is_idempotent(self) -> bool {
        !matches!(self, Self::Insert | Self::Accumulate)
    }

    pub fn is_keyed_by_id(self) -> bool {
        matches!(self, Self::Insert | Self::UpsertById)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CursorType {
    Integer,
    Timestamptz,
    /// A zoneless column that holds the local time of `time_zone`.
    Local {
        time_zone: &'static str,
        utc_offset_hours: i64,
    },
}

/// How the job selects the rows of its `day` parameter.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DaySelection {
    /// The job has no such parameter, and all rows have the first day.
    None,
    Filter,
    Where,
}

#[derive(Debug)]
pub struct Scenario {
    pub database_kind: DatabaseKind,
    /// Set if the source table is in another database than the ledger.
    pub remote_database_kind: Option<DatabaseKind>,
    /// Set if the sink table is in a database of its own.
    pub remote_sink_kind: Option<DatabaseKind>,
    pub transport_kind: TransportKind,
    pub source: SourceKind,
    pub sink: SinkMode,
    pub cursor_type: CursorType,
    pub day_selection: DaySelection,
    pub partition: Option<&'static str>,
    pub has_typed_day: bool,
    /// Whether [`Tuning`] is given with `--param`, or else written into the job file.
    pub has_tuning_parameters: bool,
    pub has_filter: bool,
    pub has_newer: bool,
    pub has_keep_existing: bool,
    pub has_aggregate: bool,
    pub has_summary_step: bool,
    /// Whether a `command` processor can block a chunk between its read and its commit.
    pub has_barrier: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct Tuning {
    pub chunk_size: u32,
    pub skip_limit: u32,
}

impl Tuning {
    pub fn generate(random: &mut StdRng) -> Self {
        Self {
            chunk_size: *[1, 2, 2, 3, 3, 100].choose(random).unwrap(),
            skip_limit: *[0, 100, 100].choose(random).unwrap(),
        }
    }
}

impl Scenario {
    pub fn generate(random: &mut StdRng) -> Self {
        use {SinkMode::*, SourceKind::*};

        let source =
            *[File, File, Table, Table, Delete, Mark, Time, Time, Version].choose(random).unwrap();
        let sink = *[Insert, UpsertById, UpsertByAccount, UpdateByAccount, Accumulate]
            .choose(random)
            .unwrap();
        let sink = if source == Version { UpsertById } else { sink };
        let cursor_types = [
            CursorType::Timestamptz,
            CursorType::Timestamptz,
            CursorType::Local { time_zone: "Asia/Seoul", utc_offset_hours: 9 },
            CursorType::Local { time_zone: "Pacific/Honolulu", utc_offset_hours: -10 },
        ];
        let cursor_type = match source {
            Time => *cursor_types.choose(random).unwrap(),
            Version if random.random() => *cursor_types.choose(random).unwrap(),
            _ => CursorType::Integer,
        };
        // A time or version source selects the day with `where`, because its cursor is keyed only by the parameters
        // that the source uses. A file source has no `where`.
        let day_selections: &[_] = match source {
            File => &[DaySelection::None, DaySelection::Filter],
            Time | Version => &[DaySelection::None, DaySelection::Where],
            _ => &[DaySelection::None, DaySelection::Filter, DaySelection::Where],
        };
        let partition = ["'range'", "{ modulo = 3 }"].choose(random).copied();
        let database_kinds = [DatabaseKind::Postgres, DatabaseKind::Mysql, DatabaseKind::Sqlite];
        Self {
            database_kind: *database_kinds.choose(random).unwrap(),
            remote_database_kind: database_kinds
                .choose(random)
                .copied()
                .filter(|_| source != File && random.random_ratio(1, 4)),
            remote_sink_kind: None,
            transport_kind: if random.random_ratio(1, 16) {
                TransportKind::Rabbit
            } else {
                TransportKind::Memory
            },
            source,
            sink,
            cursor_type,
            day_selection: *day_selections.choose(random).unwrap(),
            partition: partition.filter(|_| source != File && random.random_ratio(1, 4)),
            has_typed_day: random.random(),
            has_tuning_parameters: random.random(),
            has_filter: random.random(),
            has_newer: sink.is_idempotent() && random.random_ratio(1, 4),
            has_keep_existing: sink.is_idempotent() && random.random_ratio(1, 4),
            has_aggregate: sink == Accumulate && random.random(),
            has_summary_step: random.random_ratio(2, 5),
            has_barrier: source != File && random.random(),
        }
    }

    /// Moves the sink to a database of its own in a third of the scenarios that allow it. Two kinds do not: those with
    /// a summary step, which reads the sink table in the ledger's database, and those that delete or mark source rows
    /// in a SQLite ledger's file, which is rejected with a remote sink.
    pub fn choose_remote_sink(&mut self, random: &mut StdRng) {
        let consumes_ledger_file = self.source.consumes_rows()
            && self.remote_database_kind.is_none()
            && self.database_kind == DatabaseKind::Sqlite;
        let database_kinds = [DatabaseKind::Postgres, DatabaseKind::Mysql, DatabaseKind::Sqlite];
        self.remote_sink_kind = database_kinds.choose(random).copied().filter(|_| {
            !self.has_summary_step && !consumes_ledger_file && random.random_ratio(1, 3)
        });
    }

    /// Whether rows are deleted or marked after their commit, which allows conflicts.
    pub fn has_deferred_cleanup(&self) -> bool {
        self.remote_database_kind.or(self.remote_sink_kind).is_some() && self.source.consumes_rows()
    }

    /// Whether runs of different days write to the same sink keys, so that their order matters.
    pub fn shares_accounts_between_days(&self) -> bool {
        self.source == SourceKind::Table && self.sink.is_idempotent()
    }

    pub fn format_job(&self, name: &str, tuning: Tuning) -> String {
        let mut lines = vec![format!("name = '{name}'")];
        if let CursorType::Local { time_zone, .. } = self.cursor_type {
            lines.push(format!("time_zone = '{time_zone}'"));
        }
        lines.push("[params]".to_owned());
        if self.day_selection != DaySelection::None {
            lines.push(
                if self.has_typed_day { "day = { type = 'date' }" } else { "day = {}" }.to_owned(),
            );
        }
        let Tuning { chunk_size, skip_limit } = tuning;
        lines.push(if self.has_tuning_parameters {
            "chunk_size = {}\nskip_limit = {}\n[[steps]]\n\
             chunk_size = '${params.chunk_size}'\nskip_limit = '${params.skip_limit}'"
                .to_owned()
        } else {
            format!("[[steps]]\nchunk_size = {chunk_size}\nskip_limit = {skip_limit}")
        });
        lines.push("name = 'load'".to_owned());
        lines.push(format!("source = {{ {} }}", self.format_source()));
        lines.push(format!("processors = [\n  {},\n]", self.list_processors().join(",\n  ")));
        lines.push(match self.has_sink_group() {
            true => self.format_sink_group(),
            false => format!("sink = {{ type = 'sql', table = 'dst', {} }}", self.format_sink()),
        });
        if self.has_summary_step {
            lines.push(format!(
                "[[steps]]\nname = '{SUMMARY_STEP}'\nsql = 'DELETE FROM summary; \
                 INSERT INTO summary SELECT count(*), coalesce(sum(revision), 0) FROM dst'"
            ));
        }
        lines.join("\n")
    }

    /// Returns the `--param` arguments. A typed date has two formats, which must identify the same run.
    pub fn list_parameters(&self, day: usize, tuning: Tuning, random: &mut StdRng) -> Vec<String> {
        let mut parameters = Vec::new();
        if self.day_selection != DaySelection::None {
            let separator = if self.has_typed_day && random.random() { "" } else { "-" };
            parameters.push(format!("--param=day={}", DAYS[day].replace('-', separator)));
        }
        if self.has_tuning_parameters {
            parameters.push(format!("--param=chunk_size={}", tuning.chunk_size));
            parameters.push(format!("--param=skip_limit={}", tuning.skip_limit));
        }
        parameters
    }

    fn format_source(&self) -> String {
        let incremental = match (self.source, self.cursor_type) {
            (SourceKind::File, _) => {
                return "type = 'file', path = 'input.csv', types = { id = 'integer', day = 'date', \
                        account = 'integer', amount = 'decimal', coupon = 'integer', priority = 'integer', \
                        revision = 'integer', divisor = 'integer', is_excluded = 'integer' }"
                    .to_owned();
            }
            (SourceKind::Table, _) => None,
            (SourceKind::Delete, _) => Some("by = 'delete'".to_owned()),
            (SourceKind::Mark, _) => {
                Some("by = 'mark', field = 'state', from = 'new', to = 'done'".to_owned())
            }
            (SourceKind::Time, _) => Some("by = 'time', field = 'changed', lag = '1ms'".to_owned()),
            (SourceKind::Version, CursorType::Integer) => {
                Some(format!("by = 'version', field = 'changed', overlap = {VERSION_OVERLAP}"))
            }
            (SourceKind::Version, _) => {
                Some("by = 'version', field = 'changed', overlap = '1h'".to_owned())
            }
        };
        let mut settings = vec!["type = 'sql', table = 'src'".to_owned()];
        settings.extend(incremental.map(|value| format!("incremental = {{ {value} }}")));
        settings.extend(self.remote_database_kind.map(|_| "url = '${secrets.source}'".to_owned()));
        settings.extend(self.partition.map(|value| format!("partition = {value}")));
        if self.day_selection == DaySelection::Where {
            settings.push("where = 'day = :day'".to_owned());
        }
        settings.join(", ")
    }

    fn list_processors(&self) -> Vec<String> {
        let mut dropped_fields = vec!["day", "divisor", "is_excluded"];
        if self.source != SourceKind::File {
            dropped_fields.extend(["state", "changed"]);
        }
        if self.sink == SinkMode::Accumulate {
            dropped_fields.extend(["id", "coupon"]);
        }
        let map_settings =
            format!("type = 'map', set.revision = 'revision / divisor', drop = {dropped_fields:?}");
        let aggregate_settings = "type = 'aggregate', group_by = ['account'], \
                         sum = { amount = 'amount', revision = 'revision' }, max = { priority = 'priority' }";
        [
            (self.has_barrier, "type = 'command', name = 'barrier', fields = ['id']"),
            (self.day_selection == DaySelection::Filter, "type = 'filter', keep = 'day = :day'"),
            (self.has_filter, "type = 'filter', keep = 'is_excluded = 0'"),
            (true, &map_settings),
            (self.has_aggregate, aggregate_settings),
        ]
        .into_iter()
        .filter(|(is_used, _)| *is_used)
        .map(|(_, settings)| format!("{{ {settings} }}"))
        .collect()
    }

    /// Whether `dst` is the second of two sinks. Derived from unrelated fields instead of a new random value, which
    /// would change the history that each seed generates.
    fn has_sink_group(&self) -> bool {
        self.has_typed_day
            && self.has_tuning_parameters
            && !self.has_aggregate
            && self.remote_sink_kind.is_none()
    }

    /// The first sink is idempotent, so the oracle's predictions for `dst` do not change. `dst` gets a row only if the
    /// first sink has returned that row's account.
    fn format_sink_group(&self) -> String {
        let fields = match self.sink {
            SinkMode::Accumulate => "",
            _ => ", 'id', 'coupon'",
        };
        format!(
            "sinks = [\n  {{ type = 'sql', table = 'accounts', mode = 'upsert', key = 'account', fields = ['account'], \
             returning = {{ account_id = 'id', stored_account = 'account' }} }},\n  \
             {{ type = 'sql', table = 'dst', {}, fields = ['account', 'amount', 'priority', 'revision'{fields}], \
             when = 'account_id > 0 AND stored_account = account' }},\n]",
            self.format_sink()
        )
    }

    fn format_sink(&self) -> String {
        let mode = match self.sink {
            SinkMode::Insert => "mode = 'insert'",
            SinkMode::UpsertById => "mode = 'upsert', key = 'id'",
            SinkMode::UpsertByAccount => "mode = 'upsert', key = 'account'",
            SinkMode::UpdateByAccount => "mode = 'update', key = 'account'",
            SinkMode::Accumulate => {
                "mode = 'accumulate', key = 'account', add = ['amount', 'revision'], max = 'priority'"
            }
        };
        let newer = if self.has_newer { ", newer = 'priority'" } else { "" };
        let keep_existing =
            if self.has_keep_existing { ", keep_existing = ['coupon']" } else { "" };
        let url = self.remote_sink_kind.map_or("", |_| ", url = '${secrets.sink}'");
        format!("{mode}{newer}{keep_existing}{url}")
    }
}
