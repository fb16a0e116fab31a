//! Run records and the queries that read them.

use std::collections::BTreeSet;
use std::time::Duration;

use chrono::{DateTime, Utc};
use chunkline_core::error::{Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_core::params::Params;
use chunkline_database::{Argument, Record, ResultRow, arguments};
use chunkline_job::{Job, JobFile};
use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};

use crate::{Ledger, corrupt_ledger_error, decode_timestamp};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Running,
    Paused,
    Failed,
    Completed,
    Cancelled,
}

impl std::fmt::Display for Status {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(formatter)
    }
}

#[derive(Debug, Clone)]
pub struct Run {
    pub id: String,
    pub job: String,
    pub params: Params,
    /// The names of the computed parameters. Ledger version 1 did not record them.
    pub computed_params: Option<BTreeSet<String>>,
    pub run_key: Option<String>,
    pub status: Status,
    /// Why the run failed or paused.
    pub cause: Option<String>,
    pub epoch: i64,
    /// The current step number in this epoch, from 1; 0 until a step starts.
    pub step: i64,
    pub started_at: DateTime<Utc>,
    pub ended_at: Option<DateTime<Utc>>,
    /// Whether its chunks and failed items were deleted. A pruned run cannot be resumed.
    pub pruned: bool,
    heartbeat_age: Duration,
}

impl Run {
    /// The interval between a producer's heartbeats.
    pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(750);

    /// Four times `HEARTBEAT_INTERVAL`. Replacing a producer that was only slow costs time but does not affect
    /// correctness.
    const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(3);

    pub fn has_producer(&self) -> bool {
        self.status == Status::Running && self.heartbeat_age < Self::HEARTBEAT_TIMEOUT
    }

    pub fn execution_id(&self) -> StepExecutionId {
        StepExecutionId { run: self.id.clone(), step: self.step, epoch: self.epoch }
    }
}

impl Record for Run {
    fn decode(row: &ResultRow<'_>) -> Result<Self> {
        let computed_params: Option<String> = row.get("computed_params")?;
        let heartbeat_age: i64 = row.get("heartbeat_age")?;
        Ok(Self {
            id: row.get("run")?,
            job: row.get("job")?,
            params: serde_json::from_str(&row.get::<String>("params")?)
                .map_err(corrupt_ledger_error)?,
            computed_params: computed_params
                .as_deref()
                .map(serde_json::from_str)
                .transpose()
                .map_err(corrupt_ledger_error)?,
            run_key: row.get("run_key")?,
            status: Status::deserialize(row.get::<String>("status")?.into_deserializer())
                .map_err(corrupt_ledger_error::<serde::de::value::Error>)?,
            cause: row.get("cause")?,
            epoch: row.get("epoch")?,
            step: row.get("step")?,
            started_at: decode_timestamp(row.get("started_at")?),
            ended_at: row.get::<Option<i64>>("ended_at")?.map(decode_timestamp),
            pruned: row.get::<i64>("pruned")? != 0,
            heartbeat_age: Duration::from_micros(heartbeat_age.try_into().unwrap_or_default()),
        })
    }
}

impl Ledger {
    pub async fn get_run(&self, id: &str) -> Result<Run> {
        self.find_run(id).await?.ok_or_else(|| {
            Error::fatal(format!("no run `{id}` in {}; `chunkline runs` lists them", self.database))
        })
    }

    pub async fn find_run(&self, id: &str) -> Result<Option<Run>> {
        Ok(self.query_runs("run = $1", &arguments![id]).await?.pop())
    }

    /// Returns the ids of the runs of `job` whose parameters satisfy `matches`, newest first.
    pub async fn find_runs(
        &self,
        job: &Job,
        matches: impl Fn(&Params) -> bool,
    ) -> Result<Vec<String>> {
        let sql = "SELECT run, params FROM chunkline_runs WHERE job = $1 ORDER BY started_at DESC";
        let mut ids = Vec::new();
        for (id, params) in
            self.database.fetch::<(String, String)>(sql, &arguments![&job.name]).await?
        {
            ids.extend(
                matches(&serde_json::from_str(&params).map_err(corrupt_ledger_error)?)
                    .then_some(id),
            );
        }
        Ok(ids)
    }

    /// Returns the ordinal of the next run of `job`. Of two producers with the same ordinal, only one starts a run.
    pub async fn get_next_ordinal(&self, job: &str) -> Result<i64> {
        let sql = "SELECT coalesce(max(ordinal), 0) + 1 FROM chunkline_runs WHERE job = $1 AND params_hash = ''";
        Ok(self.database.fetch(sql, &arguments![job]).await?.pop().map_or(1, |(ordinal,)| ordinal))
    }

    pub async fn find_run_by_key(&self, job: &str, key: &str) -> Result<Option<Run>> {
        Ok(self.query_runs("job = $1 AND run_key = $2", &arguments![job, key]).await?.pop())
    }

    pub async fn list_running_runs(&self) -> Result<Vec<Run>> {
        self.query_runs("status = 'running'", &[]).await
    }

    pub async fn list_unfinished_runs(&self, job: &str) -> Result<Vec<Run>> {
        let filter = "job = $1 AND status IN ('running', 'paused', 'failed') ORDER BY started_at";
        self.query_runs(filter, &arguments![job]).await
    }

    pub async fn list_recent_runs(&self, limit: u32) -> Result<Vec<Run>> {
        self.query_runs("true ORDER BY started_at DESC LIMIT $1", &arguments![i64::from(limit)])
            .await
    }

    pub(crate) async fn query_runs(
        &self,
        filter: &str,
        arguments: &[Argument],
    ) -> Result<Vec<Run>> {
        let sql = format!(
            "SELECT run, job, params, run_key, status, cause, epoch, started_at, ended_at, step, computed_params, pruned,
                    {{now}} - heartbeat_at AS heartbeat_age
             FROM chunkline_runs WHERE {filter}"
        );
        self.database.fetch(&sql, arguments).await
    }

    /// Returns the job file that the latest producer of `run` recorded.
    pub async fn get_job_file(&self, run: &Run) -> Result<JobFile> {
        let sql = "SELECT job_path, job_text FROM chunkline_runs WHERE run = $1";
        let row = self.database.fetch::<(String, String)>(sql, &arguments![&run.id]).await?.pop();
        let (path, text) =
            row.ok_or_else(|| corrupt_ledger_error(format!("run `{}` is missing", run.id)))?;
        Ok(JobFile { path: path.into(), text })
    }
}
