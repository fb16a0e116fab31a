//! The tables of a history: creating, altering and reading them on each database.

use super::history::SchemaChange;
use super::row::{ACCOUNTS_PER_DAY, DAYS, SinkRow};
use super::scenario::{CursorType, Scenario, SinkMode, SourceKind};
use crate::{DatabaseKind, TestEnvironment};

#[derive(Clone, Copy)]
pub struct Databases<'a> {
    /// The environment of the ledger. Its directory is the processes' working directory.
    pub ledger: &'a TestEnvironment,
    /// The same as `ledger`, unless the source is remote.
    pub source: &'a TestEnvironment,
    /// The same as `ledger`, unless the sink is remote.
    pub sink: &'a TestEnvironment,
}

pub struct Schema<'a> {
    databases: Databases<'a>,
    scenario: &'a Scenario,
    added_column_count: usize,
    pub is_source_wide: bool,
    pub is_sink_wide: bool,
}

impl<'a> Schema<'a> {
    pub fn new(databases: Databases<'a>, scenario: &'a Scenario) -> Self {
        // A SQLite decimal has no scale.
        let is_sink_wide = databases.sink.database_kind == DatabaseKind::Sqlite;
        Self { databases, scenario, added_column_count: 0, is_source_wide: false, is_sink_wide }
    }

    pub async fn create_tables(&self) {
        let Databases { ledger, source, sink } = self.databases;
        sink.execute_sql(&self.format_create_sink_sql()).await;
        if self.scenario.has_summary_step {
            let script =
                "CREATE TABLE IF NOT EXISTS summary (row_count BIGINT, revision_sum BIGINT);
                          DELETE FROM summary";
            ledger.execute_sql(script).await;
        }
        if self.scenario.source == SourceKind::File {
            return;
        }
        let cursor_type = match (self.scenario.cursor_type, source.database_kind) {
            (CursorType::Integer, _) => "BIGINT",
            (CursorType::Timestamptz, DatabaseKind::Mysql) => "TIMESTAMP(6) NULL",
            (CursorType::Timestamptz, _) => "TIMESTAMPTZ",
            (CursorType::Local { .. }, DatabaseKind::Mysql) => "DATETIME(6)",
            (CursorType::Local { .. }, _) => "TIMESTAMP",
        };
        let script = format!(
            "DROP TABLE IF EXISTS src;
             CREATE TABLE src (id BIGINT PRIMARY KEY, day DATE, account BIGINT, amount {}, coupon BIGINT,
                 priority BIGINT, revision BIGINT, divisor BIGINT, is_excluded BIGINT, state VARCHAR(8),
                 changed {cursor_type})",
            get_decimal_type(source.database_kind, false)
        );
        source.execute_sql(&script).await;
    }

    /// Applies `change`, and returns the executed SQL.
    pub async fn apply_change(&mut self, change: SchemaChange) -> Vec<String> {
        self.added_column_count += usize::from(change == SchemaChange::AddColumn);
        self.is_source_wide |= change == SchemaChange::WidenSource;
        self.is_sink_wide |= change == SchemaChange::WidenSink;
        let mut tables = vec![("dst", self.databases.sink)];
        if self.scenario.source != SourceKind::File {
            tables.push(("src", self.databases.source));
        }
        let mut scripts = Vec::new();
        for (table, env) in tables {
            if let Some(script) = self.format_schema_change_sql(change, table, env.database_kind) {
                env.execute_sql(&script).await;
                scripts.push(script);
            }
        }
        scripts
    }

    /// Returns `None` if `change` does not affect `table`.
    fn format_schema_change_sql(
        &self,
        change: SchemaChange,
        table: &str,
        database_kind: DatabaseKind,
    ) -> Option<String> {
        use SchemaChange::*;

        let changed_table = match change {
            AddColumn => table,
            Rewrite(table) | Vacuum(table) => table,
            WidenSource => "src",
            WidenSink | TruncateSink | RecreateSink => "dst",
        };
        let wide_type = get_decimal_type(database_kind, true);
        Some(match (change, database_kind) {
            _ if table != changed_table => return None,
            (AddColumn, _) => {
                format!("ALTER TABLE {table} ADD COLUMN extra_{} BIGINT", self.added_column_count)
            }
            (Rewrite(_), DatabaseKind::Postgres) => {
                format!("ALTER TABLE {table} ALTER priority TYPE BIGINT USING priority + 0")
            }
            (Rewrite(_), DatabaseKind::Mysql) => {
                format!("ALTER TABLE {table} FORCE, ALGORITHM = COPY")
            }
            (Vacuum(_), DatabaseKind::Postgres) => format!("VACUUM FULL {table}"),
            (Vacuum(_), DatabaseKind::Mysql) => format!("OPTIMIZE TABLE {table}"),
            (Rewrite(_) | Vacuum(_), DatabaseKind::Sqlite) => "VACUUM".to_owned(),
            (WidenSource | WidenSink, DatabaseKind::Postgres) => {
                format!("ALTER TABLE {table} ALTER amount TYPE {wide_type}")
            }
            (WidenSource | WidenSink, DatabaseKind::Mysql) => {
                format!("ALTER TABLE {table} MODIFY amount {wide_type}")
            }
            (WidenSource | WidenSink, DatabaseKind::Sqlite) => return None,
            (TruncateSink, DatabaseKind::Sqlite) => "DELETE FROM dst".to_owned(),
            (TruncateSink, _) => "TRUNCATE TABLE dst".to_owned(),
            (RecreateSink, _) => self.format_create_sink_sql(),
        })
    }

    pub async fn read_sink(&self) -> Vec<SinkRow> {
        let query = "SELECT id, account, amount || '', coupon, priority, revision FROM dst";
        let records = self.databases.sink.fetch_rows(query).await.unwrap();
        let to_row =
            |(id, account, amount, coupon, priority, revision): (_, _, Option<String>, _, _, _)| {
                let amount =
                    amount.map(|text| (text.parse::<f64>().unwrap() * 1000.0).round() as i64);
                SinkRow { id, account, amount, coupon, priority, revision }
            };
        records.into_iter().map(to_row).collect()
    }

    /// Returns the sink's row count and sum of revisions, as the summary step recorded them.
    pub async fn read_summary(&self) -> Vec<(i64, i64)> {
        self.databases
            .ledger
            .fetch_rows("SELECT row_count, revision_sum FROM summary")
            .await
            .unwrap()
    }

    /// Returns the id and revision of each source row that is neither deleted nor marked.
    pub async fn read_source(&self) -> Vec<(i64, i64)> {
        self.databases
            .source
            .fetch_rows("SELECT id, revision FROM src WHERE state = 'new'")
            .await
            .unwrap()
    }

    fn format_create_sink_sql(&self) -> String {
        let added_columns: String = (1..=self.added_column_count)
            .map(|number| format!(", extra_{number} BIGINT"))
            .collect();
        let primary_key = match self.scenario.sink {
            SinkMode::Insert => "",
            SinkMode::UpsertById => ", PRIMARY KEY (id)",
            _ => ", PRIMARY KEY (account)",
        };
        let mut script = format!(
            "DROP TABLE IF EXISTS dst; CREATE TABLE dst (id BIGINT, account BIGINT, amount {}, coupon BIGINT, \
             priority BIGINT, revision BIGINT CHECK (revision > 0){added_columns}{primary_key})",
            get_decimal_type(self.databases.sink.database_kind, self.is_sink_wide)
        );
        let accounts: Vec<_> = list_initial_sink_rows(self.scenario)
            .iter()
            .map(|row| format!("({})", row.account))
            .collect();
        if !accounts.is_empty() {
            script += &format!("; INSERT INTO dst (account) VALUES {}", accounts.join(", "));
        }
        script
    }
}

fn get_decimal_type(database_kind: DatabaseKind, is_wide: bool) -> &'static str {
    match database_kind {
        DatabaseKind::Sqlite => "DECIMAL TEXT",
        _ if is_wide => "DECIMAL(13, 3)",
        _ => "DECIMAL(12, 2)",
    }
}

/// Returns one row for each account if the sink mode is `update`, and no rows otherwise.
pub fn list_initial_sink_rows(scenario: &Scenario) -> Vec<SinkRow> {
    let accounts = 0..ACCOUNTS_PER_DAY * DAYS.len() as i64;
    let accounts = accounts.filter(|_| scenario.sink == SinkMode::UpdateByAccount);
    accounts.map(|account| SinkRow { account, ..SinkRow::default() }).collect()
}
