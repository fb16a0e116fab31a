//! Checks that a sink still contains the rows that a step wrote to it.
//!
//! The rows of a sink that is not a table cannot be inspected. It is assumed to contain all of them, unless its storage
//! id has changed.

use chunkline_connector::sink::TableSink;
use chunkline_core::error::{Class, Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_database::{Access, Database, Relation, Table, TableName, Task};
use chunkline_job::Identity;
use chunkline_ledger::{Commit, Ledger, SinkRows, SinkSample, StepRecord, WrittenRows};

use super::prepare::is_idempotent_table;
use super::{PreparedChunkStep, PreparedJob, stale, totals};

/// The point in a step's execution at which the sink is checked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CheckPhase {
    /// At the end of the step. An unchanged storage id passes the check, so an application may delete the rows during
    /// the run.
    StepEnd,
    Resume,
}

pub(super) async fn list_storage_ids(
    chunk_step: &PreparedChunkStep,
) -> Result<Vec<Option<String>>> {
    if let Some(external) = chunk_step.pipeline.sink.as_external() {
        return Ok(vec![external.get_storage_id().await?]);
    }
    let (database, mut storage_ids) = (&chunk_step.sink_database, Vec::new());
    for sink_table in chunk_step.list_sink_tables() {
        storage_ids.push(match find_table(database, sink_table).await? {
            Some(table) => database.get_storage_id(&table).await?,
            None => None,
        });
    }
    Ok(storage_ids)
}

/// Returns the error to report if the sink was dropped, replaced or emptied after the step `record` wrote to it. The
/// sampled rows must be missing, and either the table's storage has changed or it has fewer rows than were written.
pub(super) async fn find_loss(
    ledger: &Ledger,
    chunk_step: &PreparedChunkStep,
    sink_index: usize,
    record: &StepRecord,
    phase: CheckPhase,
) -> Result<Option<Error>> {
    let Some(sink_table) = chunk_step.list_sink_tables().get(sink_index).copied() else {
        return find_replaced_storage(ledger, chunk_step, record).await;
    };
    if chunk_step.has_staged_sink() && !record.completed {
        return Ok(None);
    }
    let (database, step) = (&chunk_step.sink_database, &record.step_id());
    let sink = &format!("the table {}", sink_table.table_name());
    let counts = ledger.get_counts(step, &[]).await?;
    let written_count = ledger.count_sink_rows(step, sink_index).await?;
    let (row_count, sample) = match ledger.get_sink_baseline(step, sink_index).await? {
        Some(baseline) => (
            baseline.remaining_count + written_count.saturating_sub(baseline.written_count),
            baseline.sample,
        ),
        None => (written_count, ledger.get_sink_sample(step, sink_index).await?),
    };
    if row_count == 0 || phase == CheckPhase::StepEnd && counts.chunk_count == 1 {
        return Ok(None);
    }
    let Some(table) = find_table(database, sink_table).await? else {
        let message = format!("{sink} is gone, with the rows written to it");
        return Ok(Some(Error::fatal(message).with_code("sink_table_missing")));
    };
    let recorded_id = record
        .as_chunk_step()
        .and_then(|definition| definition.sink_storage_ids.get(sink_index)?.as_ref());
    let is_same_storage = recorded_id
        .zip(database.get_storage_id(&table).await?)
        .map(|(recorded, current)| *recorded == current);
    if phase == CheckPhase::StepEnd && is_same_storage == Some(true) {
        return Ok(None);
    }
    let check_future = async {
        Ok(match contains_sampled_row(database, &table, sample.as_ref()).await? {
            Some(true) => false,
            Some(false) if is_same_storage == Some(false) => true,
            Some(false) => !database.has_rows(&table, row_count).await?,
            // Several rows may share a key, so without a sample only an empty table proves a loss.
            None => {
                let has_key = !sink_table.policy().key.is_empty() || chunk_step.has_staged_sink();
                !database.has_rows(&table, if has_key { 1 } else { row_count }).await?
            }
        })
    };
    let is_lost = ignore_permission_error(database, &table, check_future.await)
        .await?
        .unwrap_or(is_same_storage == Some(false));
    Ok(is_lost
        .then(|| Error::fatal(SinkSample::describe_loss(sink)).with_code("sink_rows_missing")))
}

/// Like [`find_loss`], for a sink that is not a table.
async fn find_replaced_storage(
    ledger: &Ledger,
    chunk_step: &PreparedChunkStep,
    record: &StepRecord,
) -> Result<Option<Error>> {
    let recorded_id =
        record.as_chunk_step().and_then(|definition| definition.sink_storage_ids.first()?.clone());
    let is_lost = recorded_id.is_some()
        && recorded_id != list_storage_ids(chunk_step).await?.pop().flatten()
        && ledger.get_counts(&record.step_id(), &[]).await?.rows_written > 0;
    let message = SinkSample::describe_loss(&chunk_step.definition.sink);
    Ok(is_lost.then(|| Error::fatal(message).with_code("sink_rows_missing")))
}

/// The sink of an earlier step, whose rows a task may remove or change.
pub(super) struct AffectedSink {
    step_number: i64,
    sink_index: usize,
    table_name: TableName,
    written_count: u64,
    sampled_columns: Vec<String>,
    is_readable: bool,
}

/// Returns the sinks that `task`, the step of `execution`, may affect.
pub(super) async fn list_affected_sinks(
    ledger: &Ledger,
    job: &PreparedJob,
    task: &Task,
    execution: &StepExecutionId,
) -> Result<Vec<AffectedSink>> {
    let mut sinks = Vec::new();
    for step_number in 1..execution.step {
        let chunk_step = job.definition.steps[step_number as usize - 1].as_chunk_step();
        let table_names = chunk_step.map_or_default(stale::list_sink_names);
        let (database, step) = (ledger.database(), &(&execution.with_step(step_number)).into());
        for (sink_index, table_name) in table_names.into_iter().enumerate() {
            if !task.may_remove_rows(&table_name) {
                continue;
            }
            let table = database
                .acquire_connection(Access::Read)
                .await?
                .describe_table(&table_name)
                .await?;
            sinks.push(AffectedSink {
                step_number,
                sink_index,
                table_name,
                written_count: ledger.count_sink_rows(step, sink_index).await?,
                sampled_columns: ledger
                    .get_sink_sample(step, sink_index)
                    .await?
                    .unwrap_or_default()
                    .columns,
                is_readable: match table {
                    Some(table) => !database.is_select_denied(&table).await?,
                    None => false,
                },
            });
        }
    }
    Ok(sinks)
}

impl AffectedSink {
    /// Records the sink's state after the task's statements in `commit`, as the baseline for later calls of
    /// `find_loss`.
    pub async fn record_baseline(&self, commit: &mut Commit<'_>) -> Result<()> {
        let table =
            commit.transaction.describe_table(&self.table_name).await?.filter(|_| self.is_readable);
        commit
            .record_sink_baseline(
                self.step_number,
                self.sink_index,
                self.written_count,
                table.as_ref(),
                &self.sampled_columns,
            )
            .await
    }
}

/// Whether a sink is known to hold rows that the step `record` wrote.
pub(super) async fn contains_step_rows(
    ledger: &Ledger,
    chunk_step: &PreparedChunkStep,
    record: &StepRecord,
) -> Result<bool> {
    match get_written_rows(ledger, chunk_step, record).await? {
        Some(rows) => Ok(find_sink_with_rows(ledger, chunk_step, &rows).await?.is_some()),
        None => Ok(false),
    }
}

/// Returns the rows that the step `record` wrote to the sinks of `chunk_step`, or `None` if there are none. If some of
/// the sinks would duplicate a repeated item, the others are omitted.
pub(super) async fn get_written_rows(
    ledger: &Ledger,
    chunk_step: &PreparedChunkStep,
    record: &StepRecord,
) -> Result<Option<WrittenRows>> {
    let recorded_identity = ledger.get_chunk_step_identity(record).await?;
    let (Some(recorded_identity), Some(identity)) =
        (recorded_identity, &chunk_step.definition.identity)
    else {
        return Ok(None);
    };
    let get_destination =
        |sink: &Identity| ["table", "url", "identity"].map(|name| sink.get(name).cloned());
    let recorded_destinations: Vec<_> =
        recorded_identity.iter_sinks().map(get_destination).collect();
    let destinations: Vec<_> = identity.iter_sinks().map(get_destination).collect();
    let (step, tables, mut sinks) = (&record.step_id(), chunk_step.list_sink_tables(), Vec::new());
    for (sink_index, destination) in destinations.iter().enumerate() {
        if !chunk_step.has_idempotent_sink()
            && tables.get(sink_index).copied().is_some_and(is_idempotent_table)
        {
            continue;
        }
        for (recorded_index, recorded_destination) in recorded_destinations.iter().enumerate() {
            if recorded_destination == destination
                && let row_count @ 1.. = ledger.count_sink_rows(step, recorded_index).await?
            {
                let sample = ledger.get_step_sample(step, recorded_index).await?;
                sinks.push(SinkRows { sink_index, row_count, sample });
            }
        }
    }
    Ok((!sinks.is_empty()).then(|| WrittenRows { run: record.run.clone(), sinks }))
}

/// Returns the index of the first sink that is known to hold any of `rows`. Totals that have been reset count as
/// removed.
pub(super) async fn find_sink_with_rows(
    ledger: &Ledger,
    chunk_step: &PreparedChunkStep,
    rows: &WrittenRows,
) -> Result<Option<usize>> {
    let tables = chunk_step.list_sink_tables();
    for sink_rows in &rows.sinks {
        match tables.get(sink_rows.sink_index) {
            Some(table)
                if !contains_rows(
                    ledger,
                    &chunk_step.sink_database,
                    *table,
                    &rows.run,
                    sink_rows,
                )
                .await? => {}
            _ => return Ok(Some(sink_rows.sink_index)),
        }
    }
    Ok(None)
}

/// Whether `sink_table` is known to hold any of `rows`, which `run` wrote.
async fn contains_rows(
    ledger: &Ledger,
    database: &Database,
    sink_table: &dyn TableSink,
    run: &str,
    rows: &SinkRows,
) -> Result<bool> {
    let Some(table) = find_table(database, sink_table).await? else { return Ok(false) };
    let check_future = async {
        let has_row = match contains_sampled_row(database, &table, rows.sample.as_ref()).await? {
            Some(is_found) => is_found,
            None => database.has_rows(&table, 1).await?,
        };
        Ok(has_row
            && !totals::are_totals_reset(ledger, database, sink_table, &table, run, rows).await?)
    };
    Ok(ignore_permission_error(database, &table, check_future.await).await?.unwrap_or(true))
}

/// Whether each sink that would duplicate a repeated item is a table that is missing or known to have no rows.
pub(super) async fn is_sink_empty(chunk_step: &PreparedChunkStep) -> Result<bool> {
    let (database, tables) = (&chunk_step.sink_database, chunk_step.list_sink_tables());
    for sink_table in &tables {
        if !is_idempotent_table(*sink_table)
            && let Some(table) = find_table(database, *sink_table).await?
        {
            let has_rows = database.has_rows(&table, 1).await;
            if ignore_permission_error(database, &table, has_rows).await? != Some(false) {
                return Ok(false);
            }
        }
    }
    Ok(tables.len() == chunk_step.settings.sinks.len())
}

async fn find_table(database: &Database, sink_table: &dyn TableSink) -> Result<Option<Table>> {
    database.acquire_connection(Access::Read).await?.describe_table(sink_table.table_name()).await
}

/// Returns whether `table` contains a row of `sample`, or `None` if there is no sample or it does not match the table's
/// columns.
async fn contains_sampled_row(
    database: &Database,
    table: &Table,
    sample: Option<&SinkSample>,
) -> Result<Option<bool>> {
    let relation = Relation::from_table(table);
    let Some(select) = sample.and_then(|sample| sample.build_select(&relation)) else {
        return Ok(None);
    };
    match database.fetch_rows(&select).await {
        // A sampled value does not convert to its column's current type.
        Err(error) if error.class() == Class::Item => Ok(None),
        rows => Ok(Some(!rows?.is_empty())),
    }
}

/// Converts an error in `result` to `None` if the account may not read `table`. A sink's account may have only the
/// `INSERT` privilege.
async fn ignore_permission_error<T>(
    database: &Database,
    table: &Table,
    result: Result<T>,
) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.class() == Class::Transient => Err(error),
        Err(_) if database.is_select_denied(table).await? => Ok(None),
        Err(error) => Err(Error::fatal(format!(
            "cannot check which rows the sink {} holds: {error}",
            table.get_sql_name()
        ))
        .with_code("sink_check_failed")),
    }
}
