//! The reject table, which has one row for each item whose latest attempt failed.

use std::collections::BTreeSet;
use std::sync::Arc;

use chrono::Utc;
use chunkline_core::error::{Class, Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_core::hash::compute_stable_hash;
use chunkline_core::item::{Column, Columns, Key, Row, Type, Value};
use chunkline_core::secret::redact;
use chunkline_database::{
    Access, ConflictPolicy, Connection, Constraints, Database, Lock, Relation, TableName,
    WriteMode, WritePlan, WriteValidation, arguments,
};
use chunkline_job::{ChunkStep, Job, JobFile, RejectSettings, Spanned};
use chunkline_ledger::{ChunkStepDefinition, Commit};
use itertools::Itertools;

use super::RowBatch;

/// The first column is the key.
const COLUMNS: [(&str, Type); 8] = [
    ("id", Type::Text),
    ("job", Type::Text),
    ("step", Type::Text),
    ("run", Type::Text),
    ("item", Type::Text),
    ("cause", Type::Text),
    ("data", Type::Text),
    ("failed_at", Type::Instant),
];

/// A larger `data` value is stored as null, so that the row is within every server's statement size limit.
const MAX_DATA_BYTES: usize = 1 << 20;

const IDS_PER_DELETE: usize = 1000;

pub struct RejectTable {
    name: Spanned<TableName>,
    job_file: Arc<JobFile>,
}

/// The step of a run that writes to a reject table.
pub struct RejectScope {
    job: String,
    step: String,
    run: String,
    /// Identifies the source if a key denotes the same item in every run. With `None`, each run has its own rows.
    source_id: Option<u128>,
    /// Whether the first value of a key is the item's position in a listing, which differs between runs.
    is_listing: bool,
    source_columns: Columns,
}

impl RejectScope {
    /// `chunk_step` and `definition` describe the step of `execution`.
    pub fn new(
        job: &Job,
        chunk_step: &ChunkStep,
        definition: &ChunkStepDefinition,
        execution: &StepExecutionId,
    ) -> Self {
        let index = execution.step as usize - 1;
        let step = job.steps[index].name.clone();
        let has_stable_keys = definition.is_incremental()
            || ["table", "collection"].iter().any(|name| chunk_step.source.has_key(name));
        let source = match definition.window {
            Some(_) => job.get_cursor_identity(index),
            None => chunk_step.get_consumed_table(),
        };
        Self {
            source_id: has_stable_keys.then(|| compute_stable_hash(&(&job.name, &step, source))),
            job: job.name.clone(),
            step,
            run: execution.run.clone(),
            is_listing: definition.is_listing,
            source_columns: definition.columns.clone(),
        }
    }
}

pub struct RejectWriter {
    write_plan: WritePlan,
    scope: RejectScope,
    /// Whether the reject table may already have a row for an item of a chunk that is not a retry.
    has_earlier_attempts: bool,
}

impl RejectTable {
    pub(super) fn new(settings: &RejectSettings, job: &Job) -> Self {
        Self { name: settings.table.clone(), job_file: job.file.clone() }
    }

    /// Validates the table, and returns whether it exists.
    pub async fn validate_table(&self, database: &Database) -> Result<bool> {
        Ok(self.plan_write(&mut database.acquire_connection(Access::Read).await?).await?.is_some())
    }

    pub async fn create_if_missing(&self, database: &Database) -> Result<()> {
        let mut transaction = database.begin(Lock::Exclusive("create a table")).await?;
        if self.plan_write(&mut transaction).await?.is_none() {
            let columns = COLUMNS.iter().map(|(name, kind)| Column::new(*name, *kind)).collect();
            let constraints = Constraints { key: vec![0], ..Constraints::default() };
            let result =
                transaction.create_table(self.name.get_ref(), &columns, &constraints).await;
            result.map_err(|error| self.attach_span(error))?;
        }
        transaction.commit().await
    }

    pub async fn open_writer(
        &self,
        database: &Database,
        scope: RejectScope,
    ) -> Result<RejectWriter> {
        let mut connection = database.acquire_connection(Access::Read).await?;
        let write_plan = self.plan_write(&mut connection).await?;
        let write_plan =
            write_plan.ok_or_else(|| self.attach_span(Error::fatal("it no longer exists")))?;
        // If the step was reset, the table may have rows of this run before the first attempt at an item.
        let sql = format!(
            "SELECT 'found' FROM {} WHERE run = $1 AND step = $2 LIMIT 1",
            write_plan.table.get_sql_name()
        );
        let has_earlier_attempts = scope.source_id.is_some()
            || !connection
                .fetch::<(String,)>(&sql, &arguments![&scope.run, &scope.step])
                .await?
                .is_empty();
        Ok(RejectWriter { write_plan, scope, has_earlier_attempts })
    }

    /// Returns `None` if the table is missing.
    async fn plan_write(&self, connection: &mut Connection) -> Result<Option<WritePlan>> {
        let Some(table) = connection.describe_table(self.name.get_ref()).await? else {
            return Ok(None);
        };
        let columns = Relation::from_table(&table).columns;
        let targets: Option<Vec<usize>> =
            COLUMNS.iter().map(|(name, _)| columns.position(name).ok()).collect();
        let fills_required_columns = |targets: &Vec<usize>| {
            table
                .columns
                .iter()
                .positions(|column| column.required)
                .all(|column| targets.contains(&column))
        };
        let Some(targets) = targets.filter(fills_required_columns) else {
            let names = COLUMNS.iter().map(|(name, _)| name).join("`, `");
            let message = format!(
                "it needs the columns `{names}`, and a default for any other NOT NULL column"
            );
            return Err(self.attach_span(Error::fatal(message)));
        };
        let policy = ConflictPolicy {
            mode: WriteMode::Upsert,
            key: vec![0],
            newer: None,
            merges: vec![None; COLUMNS.len()],
            keep_existing: Vec::new(),
        };
        let attach_span = |error| self.attach_span(error);
        let write_plan =
            connection.plan_write(table, targets, policy).await.map_err(attach_span)?;
        match connection.validate_write(&write_plan).await.map_err(attach_span)? {
            WriteValidation::Valid => Ok(Some(write_plan)),
            WriteValidation::MissingUniqueIndex(_) => {
                Err(attach_span(Error::fatal("it needs a unique index on `id`")))
            }
        }
    }

    fn attach_span(&self, error: Error) -> Error {
        if error.class() == Class::Transient {
            return error;
        }
        let message = format!("cannot use the reject table `{}`: {error}", self.name);
        self.job_file.error(self.name.span(), message).with_code("reject_table_invalid")
    }
}

impl RejectWriter {
    /// Writes a row for each failed item of `batches`, and deletes the rows of the items that no longer fail.
    pub(crate) async fn update_rows(
        &self,
        commit: &mut Commit<'_>,
        batches: &[&RowBatch],
    ) -> Result<()> {
        let (mut failures, mut resolved_ids) = (Vec::new(), BTreeSet::new());
        for batch in batches {
            for (item, cause) in batch.errors() {
                let source_row = batch.source_rows.get(*item).and_then(Option::as_ref);
                failures.push((batch.get_key(*item), cause.as_str(), source_row));
            }
            let mut keys = match batch.header.retried {
                Some(_) => commit.list_retried_keys(batch.header.chunk).await?,
                None if self.has_earlier_attempts => Vec::new(),
                None => continue,
            };
            keys.extend((0..batch.item_count()).map(|item| batch.get_key(item).clone()));
            resolved_ids.extend(keys.iter().map(|key| self.compute_id(key)));
            for item in (0..batch.item_count()).filter(|item| batch.is_retried(*item)) {
                resolved_ids.remove(&self.compute_id(batch.get_key(item)));
            }
        }

        for ids in Vec::from_iter(resolved_ids).chunks(IDS_PER_DELETE) {
            let list = ids.iter().map(|id| format!("'{id:032x}'")).join(",");
            let sql = format!(
                "DELETE FROM {} WHERE id IN ({list})",
                self.write_plan.table.get_sql_name()
            );
            commit
                .transaction
                .execute_script(&sql)
                .await
                .map_err(|error| self.add_context(error))?;
        }
        self.write_failures(commit, &failures).await
    }

    /// Writes a row for each of `failures`: an item's key, the cause, and its source row if that is known.
    pub async fn write_failures(
        &self,
        commit: &mut Commit<'_>,
        failures: &[(&Key, &str, Option<&Row>)],
    ) -> Result<()> {
        if failures.is_empty() {
            return Ok(());
        }
        let rows: Result<Vec<Row>> =
            failures.iter().map(|failure| self.build_row(commit, *failure)).collect();
        let rows = rows.map_err(|error| self.add_context(error))?;
        let result = commit.transaction.write(&self.write_plan, &rows.iter().collect_vec()).await;
        result.map(drop).map_err(|error| self.add_context(error))
    }

    fn add_context(&self, error: Error) -> Error {
        let table = self.write_plan.table.get_sql_name();
        error.escalate_to_fatal().at(format!("cannot write to the reject table {table}"))
    }

    fn compute_id(&self, key: &Key) -> u128 {
        let RejectScope { step, run, source_id, is_listing, .. } = &self.scope;
        match (source_id, &key.0[usize::from(*is_listing)..]) {
            (Some(source_id), stable_key @ [_, ..]) => {
                compute_stable_hash(&(source_id, stable_key))
            }
            _ => compute_stable_hash(&(run, step, key)),
        }
    }

    /// Returns the values of `COLUMNS`.
    fn build_row(
        &self,
        commit: &Commit<'_>,
        (key, cause, source_row): (&Key, &str, Option<&Row>),
    ) -> Result<Row> {
        let RejectScope { job, step, run, .. } = &self.scope;
        let data =
            source_row.map(|row| self.format_json(row)).filter(|data| data.len() <= MAX_DATA_BYTES);
        let values: [Value; COLUMNS.len()] = [
            format!("{:032x}", self.compute_id(key)).into(),
            job.as_str().into(),
            step.as_str().into(),
            run.as_str().into(),
            commit.to_stored_message(&key.to_string()).into(),
            commit.to_stored_message(cause).into(),
            data.map(|data| commit.transaction.to_storable_text(&redact(&data))).into(),
            Utc::now().into(),
        ];
        let targets = self.write_plan.columns();
        values
            .into_iter()
            .zip(targets)
            .map(|(value, target)| value.convert(target.column.kind))
            .collect()
    }

    fn format_json(&self, row: &Row) -> String {
        let format_member = |(name, value): (&str, &Value)| {
            format!("{}:{}", Value::from(name).to_json(), value.to_json())
        };
        format!("{{{}}}", self.scope.source_columns.names().zip(row).map(format_member).join(","))
    }
}
