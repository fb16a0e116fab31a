//! The windows of a `sql` source that is incremental by time or by version.

use async_trait::async_trait;
use chrono::{DateTime, TimeDelta, Utc};
use chrono_tz::Tz;
use chunkline_connector::source::{
    Incremental, Setup, VersionDistance, VersionedKey, Windowed, to_wall_clock,
};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Key, Row, Type, Value};
use chunkline_core::window::{KeyChecksum, TimeWindow, Version, Window};
use chunkline_database::Relation;
use itertools::Itertools;
use xxhash_rust::xxh3::xxh3_64;

use super::SqlSource;

/// The column that holds each row's time or version.
pub(super) struct CursorColumn {
    index: usize,
    /// The source's rows before the window's condition is applied.
    relation: Relation,
    /// The job's `time_zone` if the column is a timestamp without a time zone, and `None` otherwise.
    zone: Option<Tz>,
}

impl CursorColumn {
    fn format_column(&self) -> String {
        self.relation.column(self.index)
    }

    fn is_integer(&self) -> bool {
        self.relation.columns[self.index].kind == Type::Integer
    }

    /// Returns the SQL condition that compares the column's time with `instant`. `operator` is `>` or `<=`.
    fn format_time_comparison(&self, operator: &str, instant: DateTime<Utc>) -> Result<String> {
        let wall_clock = self.zone.map(|zone| to_wall_clock(instant, zone));
        self.relation.compare_time(self.index, operator, instant, wall_clock)
    }

    /// Returns the condition that a row is in `window`, or `None` if every row is.
    fn build_condition(&self, window: Window) -> Result<Option<String>> {
        let format_comparison = |operator, instant| self.format_time_comparison(operator, instant);
        let column = self.format_column();
        Ok(Some(match window {
            Window::Time(TimeWindow { after: None, through }) => format_comparison("<=", through)?,
            Window::Time(TimeWindow { after: Some(after), through }) => {
                format!(
                    "{} AND {}",
                    format_comparison("<=", through)?,
                    format_comparison(">", after)?
                )
            }
            Window::Version { min_version: None } => return Ok(None),
            Window::Version { min_version: Some(min) } if self.is_integer() => {
                format!("({column} >= {min} OR {column} IS NULL)")
            }
            Window::Version { min_version: Some(min) } => {
                let Some(min) = DateTime::from_timestamp_millis(min) else { return Ok(None) };
                format!(
                    "({} OR {column} IS NULL)",
                    format_comparison(">", min - TimeDelta::milliseconds(1))?
                )
            }
        }))
    }

    /// Returns `None` if `value` is not a valid version, or is a local time that does not exist in the column's zone.
    fn convert_to_version(&self, value: &Value) -> Option<Version> {
        let time = match value {
            Value::Integer(version) if self.is_integer() => {
                return Some(Version::Integer(*version));
            }
            _ if self.is_integer() => return None,
            Value::Instant(instant) => *instant,
            Value::Timestamp(local) => {
                local.and_local_timezone(self.zone.unwrap_or(Tz::UTC)).earliest()?.to_utc()
            }
            // SQLite stores a time as text, with or without an offset, or as a number.
            Value::Text(text) => {
                let time = Value::parse(text, Type::Instant)
                    .or_else(|_| Value::parse(text, Type::Timestamp));
                return self.convert_to_version(&time.ok()?);
            }
            Value::Integer(number) => convert_numeric_time(*number as f64)?,
            Value::Float(number) => convert_numeric_time(*number)?,
            _ => return None,
        };
        Some(Version::Time(time))
    }
}

/// Interprets `number` as SQLite's `auto` modifier does: as a Julian day if it is in that range, or else as a Unix time.
fn convert_numeric_time(number: f64) -> Option<DateTime<Utc>> {
    const UNIX_EPOCH_JULIAN_DAY: f64 = 2_440_587.5;
    let is_julian_day = (0.0..5_373_484.5).contains(&number);
    let seconds = if is_julian_day { (number - UNIX_EPOCH_JULIAN_DAY) * 86_400.0 } else { number };
    DateTime::from_timestamp_millis((seconds * 1000.0).floor() as i64)
}

/// Fails if `distance`, the value of the setting `name`, has the wrong unit for `kind`, the type of `field`.
fn check_version_distance(
    field: &str,
    kind: Type,
    name: &str,
    distance: Option<VersionDistance>,
) -> Result<()> {
    match (kind, distance) {
        (Type::Integer, Some(VersionDistance::Duration(_))) => {
            Err(Error::fatal(format!("`{field}` is an integer, so `{name}` must be a number")))
        }
        (Type::Instant | Type::Timestamp, Some(VersionDistance::Count(1..))) => Err(Error::fatal(
            format!("`{field}` is a time, so `{name}` must be a duration such as \"5min\""),
        )),
        _ => Ok(()),
    }
}

impl SqlSource {
    /// Restricts the source to the rows whose `field` is in `setup.window`.
    pub(super) fn apply_window(
        &mut self,
        field: &str,
        setting: &Incremental,
        setup: &Setup<'_>,
    ) -> Result<()> {
        let index = self.relation.columns.position(field)?;
        let kind = self.relation.columns[index].kind;
        if let Incremental::Version { overlap, look_back, .. } = setting {
            check_version_distance(field, kind, "overlap", *overlap)?;
            check_version_distance(field, kind, "look_back", *look_back)?;
        }
        let zone = match (kind, setting) {
            (Type::Instant, _) | (Type::Integer, Incremental::Version { .. }) => None,
            (Type::Timestamp, _) => Some(setup.job.time_zone.ok_or_else(|| {
                Error::fatal(format!(
                    "`{field}` has no time zone; name the zone of its values at the top of the job file, \
                     such as time_zone = \"UTC\""
                ))
            })?),
            _ => {
                return Err(Error::fatal(format!(
                    "`{field}` is of type {kind}; an incremental read by time needs a timestamp or timestamptz, \
                     and a version may also be an integer"
                )));
            }
        };
        let cursor = CursorColumn { index, relation: self.relation.clone(), zone };
        if let Some(window) = setup.window
            && let Some(condition) = cursor.build_condition(window)?
        {
            self.relation.add_filter(&condition);
        }
        self.cursor_column = Some(cursor);
        Ok(())
    }

    /// Returns the first `limit` rows whose key is in (`after`, `through`]. Each has the key columns, followed by the
    /// column at `extra_index`.
    async fn fetch_key_page(
        &self,
        extra_index: Option<usize>,
        after: Option<&Key>,
        through: Option<&Key>,
        limit: usize,
    ) -> Result<Vec<Row>> {
        let mut select =
            self.relation.select(self.key_column_indexes.iter().copied().chain(extra_index));
        self.push_range_condition(&mut select, after, through, None);
        select.push_clause(&format!("ORDER BY {} LIMIT {limit}", self.format_key_columns()));
        self.database.fetch_rows(&select).await
    }

    /// Computes the key checksum in this process, for SQLite, which has no hash function.
    async fn hash_keys_in_process(&self) -> Result<KeyChecksum> {
        const KEYS_PER_QUERY: usize = 50_000;
        let (mut checksum, mut after) = (KeyChecksum::default(), None);
        loop {
            let mut keys = self.list_keys(after.as_ref(), None, KEYS_PER_QUERY).await?;
            for key in &keys {
                let hash_sum = xxh3_64(key.0.iter().join("\0").as_bytes());
                checksum = checksum + KeyChecksum { key_count: 1, hash_sum };
            }
            if keys.len() < KEYS_PER_QUERY {
                return Ok(checksum);
            }
            after = keys.pop();
        }
    }

    /// Fails if the cursor column has a value that is not a valid time, because its row would be in no window.
    pub(super) async fn validate_cursor_times(&self) -> Result<()> {
        let Some(cursor @ CursorColumn { index, relation, .. }) = &self.cursor_column else {
            return Ok(());
        };
        let invalid_condition =
            relation.format_invalid_time_condition(*index).filter(|_| !cursor.is_integer());
        let Some(invalid_condition) = invalid_condition else { return Ok(()) };
        let mut select = relation.select([*index]);
        select.push_clause(&format!("WHERE {invalid_condition} LIMIT 1"));
        let Some(row) = self.fetch_first_row(&select).await? else { return Ok(()) };
        Err(Error::fatal(format!(
            "`{}` holds {}, which is not a time such as 2026-03-25 14:30:00+09:00; correct it",
            relation.columns[*index].name,
            row[0].excerpt()
        )))
    }
}

#[async_trait]
impl Windowed for SqlSource {
    async fn now(&self) -> Result<DateTime<Utc>> {
        let rows: Vec<(i64,)> = self.database.fetch("SELECT {now}", &[]).await?;
        let now = rows.first().and_then(|(micros,)| DateTime::from_timestamp_micros(*micros));
        now.ok_or_else(|| Error::fatal(format!("{} returned no current time", self.database)))
    }

    async fn compute_key_checksum(&self) -> Result<KeyChecksum> {
        let columns =
            self.key_column_indexes.iter().map(|index| self.relation.column(*index)).collect_vec();
        let Some(hash_sum) = self.database.dialect().format_hash_sum(&columns) else {
            return self.hash_keys_in_process().await;
        };
        let select = self.relation.select_count_with_text(&hash_sum);
        match &self.database.fetch_rows(&select).await?.concat()[..] {
            [Value::Integer(0), _] => Ok(KeyChecksum::default()),
            [Value::Integer(count), Value::Text(sum)] if let Ok(hash_sum) = sum.parse() => {
                Ok(KeyChecksum { key_count: count.cast_unsigned(), hash_sum })
            }
            other => Err(Error::fatal(format!("the checksum query returned {other:?}"))),
        }
    }

    async fn count_null_times(&self) -> Result<u64> {
        let Some(cursor) = &self.cursor_column else { return Ok(0) };
        let mut relation = cursor.relation.clone();
        relation.add_filter(&format!("{} IS NULL", cursor.format_column()));
        self.database.count_rows(&relation).await
    }

    async fn list_keys(
        &self,
        after: Option<&Key>,
        through: Option<&Key>,
        limit: usize,
    ) -> Result<Vec<Key>> {
        let rows = self.fetch_key_page(None, after, through, limit).await?;
        Ok(rows.into_iter().map(|row| Key(row.into())).collect())
    }

    async fn list_versions(
        &self,
        after: Option<&Key>,
        through: Option<&Key>,
        limit: usize,
    ) -> Result<Vec<VersionedKey>> {
        let cursor = self.cursor_column.as_ref();
        let cursor =
            cursor.ok_or_else(|| Error::fatal("the source is not incremental by version"))?;
        let rows = self.fetch_key_page(Some(cursor.index), after, through, limit).await?;
        let split_row = |mut row: Row| {
            let value = row.pop().unwrap_or_default();
            VersionedKey { key: Key(row.into()), version: cursor.convert_to_version(&value), value }
        };
        Ok(rows.into_iter().map(split_row).collect())
    }
}
