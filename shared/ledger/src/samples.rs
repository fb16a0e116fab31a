//! Samples of the rows that a step wrote. Pruning does not delete the samples.

use chunkline_core::error::Result;
use chunkline_core::execution::StepId;
use chunkline_core::item::{Key, Row, Type, Value};
use chunkline_database::{Dialect, Relation, Select, Table, WritePlan, arguments};
use serde::{Deserialize, Serialize};

use crate::{Commit, Ledger, decode_msgpack, encode_msgpack};

const MAX_SAMPLE_ROWS: usize = 16;
const MAX_SAMPLE_COLUMNS: usize = 8;
const MAX_SAMPLE_VALUE_BYTES: usize = 200;

/// Column values that identify a sample of the written rows in the sink's table.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SinkSample {
    pub columns: Vec<String>,
    pub rows: Vec<Key>,
}

impl SinkSample {
    /// Samples `rows` by the sink's key, else by the table's primary key, else by columns that compare exactly.
    pub fn new(write: &WritePlan, rows: &[Row]) -> Self {
        let rows: Vec<_> =
            rows.iter().step_by(rows.len().div_ceil(MAX_SAMPLE_ROWS).max(1)).collect();
        let find_field = |column: &usize| write.targets.iter().position(|target| target == column);
        let primary_key: Option<Vec<_>> = write.table.primary_key.iter().map(find_field).collect();
        let is_comparable = |field: &usize| {
            let is_small =
                |value: &Value| !value.is_null() && value.size() <= MAX_SAMPLE_VALUE_BYTES;
            matches!(
                write.column(*field).kind,
                Type::Integer | Type::Text | Type::Uuid | Type::Date
            ) && rows.iter().all(|row| is_small(&row[*field]))
        };
        let fields = match primary_key {
            _ if !write.policy.key.is_empty() => write.policy.key.clone(),
            Some(key) if !key.is_empty() => key,
            _ => (0..write.targets.len()).filter(is_comparable).take(MAX_SAMPLE_COLUMNS).collect(),
        };
        Self {
            columns: fields.iter().map(|field| write.column(*field).name.clone()).collect(),
            rows: rows
                .iter()
                .map(|row| Key(fields.iter().map(|field| row[*field].clone()).collect()))
                .collect(),
        }
    }

    /// Returns a query that yields a row if `relation` contains any sampled row, or `None` if the sample has no columns
    /// or `relation` lacks one of them.
    pub fn build_select<'a>(&self, relation: &'a Relation) -> Option<Select<'a>> {
        let indexes: Vec<_> = self
            .columns
            .iter()
            .map(|name| relation.columns.position(name).ok())
            .collect::<Option<_>>()?;
        let mut select = relation.select([*indexes.first()?]);
        let condition = select.match_keys(&indexes, &self.rows);
        select.push_clause(&format!("WHERE {condition} LIMIT 1"));
        Some(select)
    }

    /// Describes the loss of the rows that were written to `sink`.
    pub fn describe_loss(sink: &str) -> String {
        format!(
            "{sink} no longer holds the rows written to it, so it was truncated or replaced \
             (if an application consumed them, add --accept-missing-rows)"
        )
    }
}

/// The state of a step's sink after a later step modified it. Checks for lost rows compare the sink with this baseline.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SinkBaseline {
    /// The number of rows that the step had written when the baseline was recorded.
    pub written_count: u64,
    /// The number of rows that the table held at that time, capped at `written_count`.
    pub remaining_count: u64,
    pub sample: Option<SinkSample>,
}

fn format_baseline_upsert(dialect: &dyn Dialect) -> String {
    let upsert = dialect.format_upsert_clause(&["run", "step", "sink"], &["content"]);
    format!("INSERT INTO chunkline_sink_baselines VALUES ($1, $2, $3, $4) {upsert}")
}

const SELECT_SINK_SAMPLE: &str =
    "SELECT sample FROM chunkline_sink_samples WHERE run = $1 AND step = $2 AND sink = $3";

impl Commit<'_> {
    pub async fn get_sink_sample(&mut self, sink_index: usize) -> Result<Option<SinkSample>> {
        if let Some(sample) = self.remote.as_ref().and_then(|remote| remote.writes.sample.clone()) {
            return Ok(Some(sample));
        }
        let arguments = arguments![&self.execution.run, self.execution.step, sink_index as i64];
        let record = self.fetch_from_ledger(SELECT_SINK_SAMPLE, &arguments).await?.pop();
        record.map(|(sample,): (Vec<u8>,)| decode_msgpack(&sample)).transpose()
    }

    /// Records the contents of `table`, a sink of the earlier `step`, as of this transaction. `table` is `None` if it
    /// is missing or unreadable. `columns` are the columns to sample.
    pub async fn record_sink_baseline(
        &mut self,
        step: i64,
        sink_index: usize,
        written_count: u64,
        table: Option<&Table>,
        columns: &[String],
    ) -> Result<()> {
        let mut baseline = SinkBaseline { written_count, ..SinkBaseline::default() };
        if let Some(table) = table {
            baseline.remaining_count =
                self.transaction.count_rows_up_to(table, written_count).await?;
            let relation = Relation::from_table(table);
            let indexes: Option<Vec<_>> =
                columns.iter().map(|name| relation.columns.position(name).ok()).collect();
            if let Some(indexes) = indexes.filter(|indexes| !indexes.is_empty()) {
                let conditions =
                    indexes.iter().map(|index| format!("{} IS NOT NULL", relation.column(*index)));
                let condition = itertools::join(conditions, " AND ");
                let mut select = relation.select(indexes);
                select.push_clause(&format!("WHERE {condition} LIMIT {MAX_SAMPLE_ROWS}"));
                let rows = self.transaction.fetch_rows(&select).await?;
                baseline.sample = (!rows.is_empty()).then(|| SinkSample {
                    columns: columns.to_vec(),
                    rows: rows.into_iter().map(|row| Key(row.into())).collect(),
                });
            }
        }
        let arguments =
            arguments![&self.execution.run, step, sink_index as i64, encode_msgpack(&baseline)];
        let sql = format_baseline_upsert(self.transaction.dialect());
        self.transaction.execute(&sql, &arguments).await.map(drop)
    }

    /// Stores `sample`, unless the step's sink at `sink_index` already has one.
    pub async fn record_sink_sample(
        &mut self,
        sink_index: usize,
        sample: &SinkSample,
    ) -> Result<()> {
        if let Some(remote) = &mut self.remote {
            remote.writes.sample = Some(sample.clone());
            return Ok(());
        }
        let sql = "INSERT INTO chunkline_sink_samples VALUES ($1, $2, $3, $4)";
        let (run, step) = (&self.execution.run, self.execution.step);
        let arguments = arguments![run, step, sink_index as i64, encode_msgpack(sample)];
        self.transaction.insert_unless_duplicate(sql, &arguments).await.map(drop)
    }
}

impl Ledger {
    pub async fn get_sink_baseline(
        &self,
        step: &StepId,
        sink_index: usize,
    ) -> Result<Option<SinkBaseline>> {
        let sql = "SELECT content FROM chunkline_sink_baselines WHERE run = $1 AND step = $2 AND sink = $3";
        let arguments = arguments![&step.run, step.step, sink_index as i64];
        let record = self.database.fetch(sql, &arguments).await?.pop();
        record.map(|(content,): (Vec<u8>,)| decode_msgpack(&content)).transpose()
    }

    /// Exempts the rows that `step` has written so far from later checks of its sinks.
    pub async fn reset_sink_baseline(&self, step: &StepId) -> Result<()> {
        let sql = format_baseline_upsert(self.database.dialect());
        for (written_count, sink) in self.list_sink_row_counts(step).await?.into_iter().zip(0i64..)
        {
            let baseline = SinkBaseline { written_count, ..SinkBaseline::default() };
            self.database
                .execute(&sql, &arguments![&step.run, step.step, sink, encode_msgpack(&baseline)])
                .await?;
        }
        let sql = "DELETE FROM chunkline_sink_samples WHERE run = $1 AND step = $2";
        self.database.execute(sql, &arguments![&step.run, step.step]).await.map(drop)
    }

    pub async fn get_sink_sample(
        &self,
        step: &StepId,
        sink_index: usize,
    ) -> Result<Option<SinkSample>> {
        let arguments = arguments![&step.run, step.step, sink_index as i64];
        let record = self.database.fetch(SELECT_SINK_SAMPLE, &arguments).await?.pop();
        record.map(|(sample,): (Vec<u8>,)| decode_msgpack(&sample)).transpose()
    }
}
