//! Step records: each step's source, sink and progress.

use chunkline_core::crash::crash_point;
use chunkline_core::error::{Error, Result};
use chunkline_core::execution::{StepExecutionId, StepId};
use chunkline_core::item::Columns;
use chunkline_core::window::Window;
use chunkline_database::{Argument, Record, ResultRow, Transaction, arguments};
use chunkline_job::{ChunkStepIdentity, Job};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::source_marker::SourceMarker;
use crate::{CursorState, Ledger, Plan, corrupt_ledger_error, decode_msgpack, encode_msgpack};

/// A step's properties as resolved by the producer, stored for consumers and for a producer that resumes the run.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum StepDefinition {
    #[serde(rename = "Flow")]
    ChunkStep(Box<ChunkStepDefinition>),
    Task,
    Export,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ChunkStepDefinition {
    /// `source` and `sink` are descriptions for messages. A resumed run compares `identity` instead.
    pub source: String,
    pub sink: String,
    /// Constant for the whole run, like `window`. Read it with [`Ledger::get_chunk_step_identity`].
    #[serde(default)]
    pub identity: Option<ChunkStepIdentity>,
    pub window: Option<Window>,
    pub key_name: String,
    /// The source's columns, which describe the items in this epoch's messages.
    pub columns: Columns,
    #[serde(rename = "reader")]
    pub read_mode: ReadMode,
    #[serde(rename = "consumption")]
    pub cleanup_mode: Option<CleanupMode>,
    #[serde(default)]
    pub source_marker: Option<SourceMarker>,
    /// Each sink table's `Database::get_storage_id` when the step started.
    #[serde(default)]
    pub sink_storage_ids: Vec<Option<String>>,
    /// Whether the step fails if its rows disappear from the sink.
    #[serde(default)]
    pub verifies_sink: bool,
    /// Whether items that are filtered out are deleted or marked too.
    #[serde(default)]
    pub consumes_filtered: bool,
    /// Whether the producer has no broker and processes the chunks itself.
    #[serde(default)]
    pub is_hosted: bool,
    /// Whether each key starts with the item's position in a listing, which differs between runs.
    #[serde(default)]
    pub is_listing: bool,
    /// Whether each chunk records a sample of its rows, so that a later run can detect whether the sink still contains
    /// rows that this step wrote.
    #[serde(default)]
    pub samples_chunks: bool,
}

impl ChunkStepDefinition {
    /// Whether an item that this run does not write may be read by the job's next run.
    pub fn is_incremental(&self) -> bool {
        self.cleanup_mode.is_some() || self.window.is_some()
    }
}

/// Which process reads a step's items.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReadMode {
    Producer,
    /// Consumers read the source, and messages carry only bounds.
    #[serde(rename = "Consumers")]
    Partitioned,
    /// Like `Partitioned`, but the source's database aggregates the items.
    #[serde(rename = "Database")]
    Pushdown,
}

/// When the items that a completion consumed are deleted or marked.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum CleanupMode {
    #[serde(rename = "InCommit")]
    InTransaction,
    /// The commit records a clean-up, which a producer applies later.
    #[serde(rename = "Afterwards")]
    Deferred,
}

#[derive(Debug, Clone)]
pub struct StepRecord {
    pub run: String,
    pub number: i64,
    pub name: String,
    /// `None` until the step starts.
    pub definition: Option<StepDefinition>,
    /// The source's fingerprint when it was last verified against the committed chunks.
    pub fingerprint: Option<u64>,
    pub plan: Plan,
    /// Remains `true` while the step's failed items are retried.
    pub completed: bool,
    /// (step number, written row count) of each earlier step that this step depends on, as of this step's start.
    pub upstream: Option<Vec<(i64, u64)>>,
    pub cursor_state: Option<CursorState>,
    /// Set while the step's window belongs to an incremental cursor.
    pub(crate) cursor_ordinal: Option<i64>,
}

impl StepRecord {
    pub fn as_chunk_step(&self) -> Option<&ChunkStepDefinition> {
        match &self.definition {
            Some(StepDefinition::ChunkStep(chunk_step)) => Some(chunk_step),
            _ => None,
        }
    }

    /// Whether the written row count of an upstream step has changed since this step started. `get_row_count` takes a
    /// step's number.
    pub fn is_stale(&self, get_row_count: impl Fn(i64) -> u64) -> bool {
        self.definition.is_some()
            && self
                .upstream
                .iter()
                .flatten()
                .any(|(step, row_count)| get_row_count(*step) != *row_count)
    }

    /// Whether this step has an incomplete time window, which another run must complete if this run is cancelled.
    pub fn has_open_time_window(&self) -> bool {
        !self.completed
            && self.cursor_ordinal.is_some()
            && matches!(
                self.as_chunk_step().and_then(|chunk_step| chunk_step.window),
                Some(Window::Time(_))
            )
    }

    pub fn step_id(&self) -> StepId {
        StepId { run: self.run.clone(), step: self.number }
    }
}

impl Record for StepRecord {
    fn decode(row: &ResultRow<'_>) -> Result<Self> {
        Ok(Self {
            run: row.get("run")?,
            number: row.get("step")?,
            name: row.get("name")?,
            definition: decode_msgpack_column(row, "definition")?,
            fingerprint: row.get("fingerprint")?,
            plan: Plan {
                chunk_count: row.get("chunks")?,
                last_key: decode_msgpack_column(row, "planned_through")?,
                is_closed: row.get::<i64>("plan_closed")? != 0,
            },
            completed: row.get::<Option<i64>>("completed_at")?.is_some(),
            upstream: decode_msgpack_column(row, "upstream")?,
            cursor_state: decode_msgpack_column(row, "cursor_state")?,
            cursor_ordinal: row.get("cursor_ordinal")?,
        })
    }
}

/// Decodes the MessagePack in the nullable column `name`.
fn decode_msgpack_column<T: DeserializeOwned>(
    row: &ResultRow<'_>,
    name: &str,
) -> Result<Option<T>> {
    row.get::<Option<Vec<u8>>>(name)?.as_deref().map(decode_msgpack).transpose()
}

impl Ledger {
    pub async fn list_steps(&self, run: &str) -> Result<Vec<StepRecord>> {
        self.query_steps("run = $1 ORDER BY step", &arguments![run]).await
    }

    pub async fn get_step(&self, step: impl Into<StepId>) -> Result<StepRecord> {
        let step = &step.into();
        let record = self
            .query_steps("run = $1 AND step = $2", &arguments![&step.run, step.step])
            .await?
            .pop();
        record.ok_or_else(|| {
            corrupt_ledger_error(format!("step {} of run `{}` is missing", step.step, step.run))
        })
    }

    /// Returns `None` unless `record` is a chunk step that has started. Ledger version 1 stored no identity, so for its
    /// steps this derives one from the run's job file.
    pub async fn get_chunk_step_identity(
        &self,
        record: &StepRecord,
    ) -> Result<Option<ChunkStepIdentity>> {
        let Some(definition) = record.as_chunk_step() else { return Ok(None) };
        if definition.identity.is_some() {
            return Ok(definition.identity.clone());
        }
        let run = self.get_run(&record.run).await?;
        let job = Job::with_params(self.get_job_file(&run).await?.into(), run.params)?;
        let chunk_step =
            job.steps.get(record.number as usize - 1).and_then(|step| step.as_chunk_step());
        chunk_step
            .map(|chunk_step| {
                chunk_step.get_identity(&definition.key_name, &definition.source, &definition.sink)
            })
            .transpose()
    }

    /// Returns the step named `step_name` of the latest run of `job` in which it has planned a chunk.
    pub async fn find_last_planned_step(
        &self,
        job: &str,
        step_name: &str,
    ) -> Result<Option<StepRecord>> {
        let filter = "name = $2 AND run = (
            SELECT run FROM chunkline_runs JOIN chunkline_steps planned USING (run)
            WHERE job = $1 AND planned.name = $2 AND planned.chunks > 0 ORDER BY ordinal DESC LIMIT 1)";
        Ok(self.query_steps(filter, &arguments![job, step_name]).await?.pop())
    }

    pub async fn record_upstream(
        &self,
        execution: &StepExecutionId,
        upstream: &[(i64, u64)],
    ) -> Result<()> {
        let mut transaction = self.begin_fenced_transaction(execution).await?;
        let sql = "UPDATE chunkline_steps SET upstream = $3 WHERE run = $1 AND step = $2";
        transaction
            .execute(sql, &arguments![&execution.run, execution.step, encode_msgpack(&upstream)])
            .await?;
        transaction.commit().await
    }

    pub(crate) async fn query_steps(
        &self,
        filter: &str,
        arguments: &[Argument],
    ) -> Result<Vec<StepRecord>> {
        let sql = format!(
            "SELECT run, step, name, definition, fingerprint, chunks, planned_through, plan_closed, completed_at,
                upstream, cursor_state, cursor_ordinal
             FROM chunkline_steps WHERE {filter}"
        );
        self.database.fetch(&sql, arguments).await
    }

    /// Starts or resumes `execution.step`, so that consumers process its chunks. If `fingerprint` has changed the plan
    /// is
    /// reopened, since items may have been appended to the input.
    pub async fn enter_step(
        &self,
        execution: &StepExecutionId,
        definition: &StepDefinition,
        fingerprint: Option<u64>,
    ) -> Result<()> {
        let mut transaction = self.begin_fenced_transaction(execution).await?;
        let sql = "UPDATE chunkline_runs SET step = $2, throughput = NULL WHERE run = $1 AND status = 'running'";
        if transaction.execute(sql, &arguments![&execution.run, execution.step]).await? == 0 {
            return Err(Error::stopped());
        }
        let sql = "UPDATE chunkline_steps SET plan_closed = 0, completed_at = NULL
                   WHERE run = $1 AND step = $2 AND fingerprint <> $3";
        transaction.execute(sql, &arguments![&execution.run, execution.step, fingerprint]).await?;
        let sql = "UPDATE chunkline_steps SET fingerprint = $3, definition = $4 WHERE run = $1 AND step = $2";
        transaction
            .execute(
                sql,
                &arguments![
                    &execution.run,
                    execution.step,
                    fingerprint,
                    encode_msgpack(definition)
                ],
            )
            .await?;
        transaction.commit().await
    }

    pub async fn complete_step(&self, execution: &StepExecutionId) -> Result<()> {
        let mut transaction = self.begin_fenced_transaction(execution).await?;
        mark_completed(&mut transaction, execution).await?;
        crash_point("before-step-end");
        transaction.commit().await?;
        crash_point("after-step-end");
        Ok(())
    }
}

pub(crate) async fn mark_completed(
    transaction: &mut Transaction,
    execution: &StepExecutionId,
) -> Result<()> {
    let sql = "UPDATE chunkline_steps SET completed_at = {now} WHERE run = $1 AND step = $2 AND completed_at IS NULL";
    transaction.execute(sql, &arguments![&execution.run, execution.step]).await.map(drop)
}

/// Replaces the unstarted steps of `run` with those of `job`.
pub(crate) async fn sync_unstarted_steps(
    transaction: &mut Transaction,
    run: &str,
    job: &Job,
) -> Result<()> {
    transaction
        .execute(
            "DELETE FROM chunkline_steps WHERE run = $1 AND definition IS NULL",
            &arguments![run],
        )
        .await?;
    let sql = "INSERT INTO chunkline_steps (run, step, name, chunks, plan_closed)
               VALUES ($1, $2, $3, 0, 0)";
    for (step, number) in job.steps.iter().zip(1i64..) {
        transaction.insert_unless_duplicate(sql, &arguments![run, number, &step.name]).await?;
    }
    Ok(())
}
