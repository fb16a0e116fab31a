//! Simulates the user's application, which writes to the source table or the input file.

use chrono::{SubsecRound, TimeDelta, Utc};
use chunkline_core::retry::retry_transient;
use rand::prelude::*;

use super::history::DataChange;
use super::oracle::SourceLog;
use super::row::{ACCOUNTS_PER_DAY, DAYS, Row};
use super::scenario::{CursorType, DaySelection, Scenario, SinkMode, SourceKind, VERSION_OVERLAP};
use super::schema::Schema;
use crate::{DatabaseKind, TestEnvironment};

/// The step between consecutive ids, which leaves unused ids for late rows.
const ID_INTERVAL: i64 = 10;

const COLUMNS: &str = "id,day,account,amount,coupon,priority,revision,divisor,is_excluded";

pub struct Application<'a> {
    /// The environment that contains the source table or the input file.
    pub env: &'a TestEnvironment,
    pub scenario: &'a Scenario,
    pub schema: &'a Schema<'a>,
    pub log: &'a mut SourceLog,
    pub random: &'a mut StdRng,
    /// Most new rows belong to this day.
    pub day: usize,
    /// Receives a line for each write.
    pub transcript: &'a mut Vec<String>,
}

impl Application<'_> {
    pub async fn insert_initial_rows(&mut self) {
        let row_count = self.random.random_range(5..=9);
        let has_invalid_row = self.random.random_ratio(1, 3);
        let invalid_index = has_invalid_row.then(|| self.random.random_range(0..row_count));
        self.insert_rows(row_count, invalid_index).await;
    }

    /// Applies `change`. An update or a delete usually targets `blocked_id`, the row that is read but not yet
    /// committed.
    pub async fn apply_change(&mut self, change: DataChange, blocked_id: Option<i64>) {
        let live_rows = self.log.list_live_rows();
        let blocked_row = live_rows.iter().find(|row| Some(row.id) == blocked_id);
        let target = blocked_row
            .filter(|_| self.random.random_ratio(3, 4))
            .or(live_rows.choose(self.random));
        match (change, target) {
            (DataChange::Insert, _) => {
                let row_count = self.random.random_range(1..=3);
                self.insert_rows(row_count, None).await;
            }
            (DataChange::InsertInvalid, _) => self.insert_rows(2, Some(0)).await,
            (DataChange::ReplaceFile, _) => {
                live_rows.iter().for_each(|row| self.log.record_deletion(row.id));
                self.transcript.push("remove every line".to_owned());
                self.insert_initial_rows().await;
            }
            (DataChange::InsertLate, Some(neighbor)) => {
                let id = (neighbor.id..).find(|id| !self.log.contains_id(*id)).unwrap();
                let row =
                    Row { is_late: true, changed_at: neighbor.changed_at, ..self.generate_row(id) };
                self.log.record_write(row);
                self.write_insertions(&[row]).await;
            }
            (DataChange::MoveTime, _) => {
                if let Some(row) = target.filter(|row| !row.is_invalid()) {
                    // A time source reads the moved row as a new item, so it is logged as a deletion and an insert.
                    self.log.record_deletion(row.id);
                    let moved_row =
                        Row { has_updated_timestamp: true, ..self.generate_version(row) };
                    self.update_row(moved_row).await;
                }
            }
            (DataChange::ReuseKey, _) => {
                if let Some(consumed_row) = self.log.list_consumed_rows().choose(self.random) {
                    self.execute_sql(format!("DELETE FROM src WHERE id = {}", consumed_row.id))
                        .await;
                    let row = self.generate_version(consumed_row);
                    self.log.record_write(row);
                    self.write_insertions(&[row]).await;
                }
            }
            (DataChange::Update, Some(row)) => {
                let row = self.generate_version(row);
                self.update_row(row).await;
            }
            (DataChange::Delete, Some(row)) => {
                let statement = format!("DELETE FROM src WHERE id = {} AND state = 'new'", row.id);
                if self.execute_sql(statement).await {
                    self.log.record_deletion(row.id);
                }
            }
            (DataChange::InsertLate | DataChange::Update | DataChange::Delete, None) => {}
        }
    }

    pub async fn fix_invalid_rows(&mut self) {
        for row in self.log.list_live_rows().iter().filter(|row| row.is_invalid()) {
            let mut fixed_row = Row { divisor: 1, ..self.generate_version(row) };
            if self.scenario.source == SourceKind::Time {
                fixed_row.changed_at = row.changed_at;
            }
            self.update_row(fixed_row).await;
        }
    }

    async fn insert_rows(&mut self, row_count: usize, invalid_index: Option<usize>) {
        // A `divisor` of -1 must violate the sink's CHECK constraint. In the other modes, a later item may replace the
        // row before the constraint is evaluated.
        let Scenario { sink, has_newer, .. } = *self.scenario;
        let is_check_constraint_evaluated =
            sink == SinkMode::Insert || (sink == SinkMode::UpsertById && !has_newer);
        let mut rows = Vec::new();
        for index in 0..row_count {
            let mut row = self.generate_row(self.log.get_max_id() + ID_INTERVAL);
            if Some(index) == invalid_index {
                row.divisor =
                    if is_check_constraint_evaluated && self.random.random() { -1 } else { 0 };
            }
            self.log.record_write(row);
            rows.push(row);
        }
        self.write_insertions(&rows).await;
    }

    fn generate_row(&mut self, id: i64) -> Row {
        let has_days = self.scenario.day_selection != DaySelection::None;
        let day = if has_days && self.random.random_ratio(1, 3) { 1 - self.day } else { self.day };
        let account_offset =
            if self.scenario.shares_accounts_between_days() { 0 } else { day as i64 };
        let has_third_decimal = self.schema.is_source_wide && self.random.random();
        let third_decimal = if has_third_decimal { self.random.random_range(1..10) } else { 0 };
        Row {
            id,
            day_index: day,
            account: account_offset * ACCOUNTS_PER_DAY
                + self.random.random_range(0..ACCOUNTS_PER_DAY),
            amount: self.random.random_range(1..100_000) * 10 + third_decimal,
            coupon: self.random.random::<bool>().then(|| self.random.random_range(1..100)),
            priority: self.random.random_range(0..3),
            revision: self.log.get_next_revision(),
            divisor: 1,
            is_excluded: self.scenario.has_filter && self.random.random_ratio(1, 4),
            exceeds_sink_scale: has_third_decimal && !self.schema.is_sink_wide,
            is_late: false,
            has_updated_timestamp: false,
            changed_at: Utc::now().trunc_subsecs(3),
        }
    }

    /// Generates a new version of `row`, keeping the values that determine its sink key and whether it is selected.
    fn generate_version(&mut self, row: &Row) -> Row {
        let Row { id, day_index: day, account, divisor, is_excluded, .. } = *row;
        Row { day_index: day, account, divisor, is_excluded, ..self.generate_row(id) }
    }

    async fn write_insertions(&mut self, rows: &[Row]) {
        if self.scenario.source == SourceKind::File {
            self.transcript.extend(rows.iter().map(|row| format!("append {}", format_line(row))));
            return self.write_file();
        }
        let format_tuple = |row| {
            format!("({}, 'new', {})", format_values(row, "'", "NULL"), self.format_cursor(row))
        };
        let tuples: Vec<_> = rows.iter().map(format_tuple).collect();
        self.execute_sql(format!(
            "INSERT INTO src ({COLUMNS},state,changed) VALUES\n  {}",
            tuples.join(",\n  ")
        ))
        .await;
    }

    async fn update_row(&mut self, row: Row) {
        if self.scenario.source == SourceKind::File {
            self.transcript.push(format!("edit {}", format_line(&row)));
            self.log.record_write(row);
            return self.write_file();
        }
        let statement = format!(
            "UPDATE src SET amount = '{}', coupon = {}, priority = {}, revision = {}, divisor = {}, changed = {} \
             WHERE id = {} AND state = 'new'",
            row.format_amount(),
            row.coupon.map_or("NULL".to_owned(), |coupon| coupon.to_string()),
            row.priority,
            row.revision,
            row.divisor,
            self.format_cursor(&row),
            row.id
        );
        // The UPDATE matches no row if a run has just deleted or marked the row's previous version.
        if self.execute_sql(statement).await {
            self.log.record_write(row);
        }
    }

    fn write_file(&self) {
        let lines: String =
            self.log.list_live_rows().iter().map(|row| format_line(row) + "\n").collect();
        self.env.write_file("input.csv", format!("{COLUMNS}\n{lines}"));
    }

    /// Returns whether `statement` changed a row. Retries on a transient error, such as a deadlock.
    async fn execute_sql(&mut self, statement: String) -> bool {
        let result =
            retry_transient("write to the source", || self.env.database.execute(&statement, &[]))
                .await;
        let row_count = result.unwrap_or_else(|error| panic!("{error} in {statement}"));
        self.transcript.push(format!("{statement} -- {row_count} rows"));
        row_count > 0
    }

    fn format_cursor(&self, row: &Row) -> String {
        match (self.scenario.cursor_type, self.env.database_kind) {
            (CursorType::Integer, _) => {
                (row.revision - i64::from(row.is_late) * (VERSION_OVERLAP - 1)).to_string()
            }
            (CursorType::Timestamptz, DatabaseKind::Mysql) => {
                format!("from_unixtime({})", row.changed_at.format("%s%.3f"))
            }
            (CursorType::Timestamptz, _) => row.changed_at.format("'%F %T%.3f+00:00'").to_string(),
            (CursorType::Local { utc_offset_hours, .. }, _) => (row.changed_at
                + TimeDelta::hours(utc_offset_hours))
            .format("'%F %T%.3f'")
            .to_string(),
        }
    }
}

fn format_line(row: &Row) -> String {
    format_values(row, "", "")
}

/// Formats the values of [`COLUMNS`].
fn format_values(row: &Row, quote: &str, null: &str) -> String {
    let Row { id, account, priority, revision, divisor, .. } = row;
    let (day, amount, is_excluded) =
        (DAYS[row.day_index], row.format_amount(), u8::from(row.is_excluded));
    let coupon = row.coupon.map_or(null.to_owned(), |coupon| coupon.to_string());
    format!(
        "{id},{quote}{day}{quote},{account},{quote}{amount}{quote},{coupon},{priority},{revision},{divisor},{is_excluded}"
    )
}
