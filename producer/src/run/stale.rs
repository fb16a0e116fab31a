//! Detects stale steps. A step is stale if an earlier step of its run has written more rows since it ran.

use chunkline_core::error::{Error, Result};
use chunkline_database::{Access, Database, TableName};
use chunkline_job::{ChunkStep, ConfigTable};
use chunkline_ledger::{Ledger, Run, StepRecord};

use super::{PreparedJob, sink_check};

/// What an earlier step of the run has written.
pub(super) struct StepOutput {
    pub row_count: u64,
    /// The tables that the step changes, in lower case and without their schema; `None` if it may change others.
    tables: Option<Vec<String>>,
}

impl StepOutput {
    /// Returns `None` for a task or an export, since such a step writes only once and so cannot make a later step
    /// stale.
    pub async fn read(
        ledger: &Ledger,
        job: &PreparedJob,
        record: &StepRecord,
    ) -> Result<Option<Self>> {
        let Some(chunk_step) = job.definition.steps[record.number as usize - 1].as_chunk_step()
        else {
            return Ok(None);
        };
        let mut are_tables_known = !chunk_step.is_incremental()
            && !chunk_step.sinks.is_empty()
            && list_sink_names(chunk_step).len() == chunk_step.sinks.len();
        let names = list_written_tables(chunk_step);
        for name in &names {
            are_tables_known = are_tables_known && is_plain_table(ledger.database(), name).await?;
        }
        Ok(Some(Self {
            row_count: ledger.get_counts(&record.step_id(), &[]).await?.rows_written,
            tables: are_tables_known.then(|| names.iter().map(to_base_name).collect()),
        }))
    }
}

/// Returns the step number and row count of each of `outputs` that the step at `index` may depend on. An output is
/// excluded only if its `tables` are known, and `list_tables` shows that the step uses none of them.
pub(super) async fn find_upstream(
    ledger: &Ledger,
    job: &PreparedJob,
    index: usize,
    outputs: &[Option<StepOutput>],
) -> Result<Vec<(i64, u64)>> {
    let tables = match job.definition.steps[index].as_chunk_step() {
        Some(chunk_step) => list_tables(ledger.database(), chunk_step).await?,
        None => None,
    };
    let is_upstream = |output: &StepOutput| {
        tables.as_ref().zip(output.tables.as_ref()).is_none_or(|(tables, written_tables)| {
            written_tables.iter().any(|table| tables.contains(table))
        })
    };
    let numbered_outputs = outputs[..index]
        .iter()
        .zip(1..)
        .filter_map(|(output, number)| Some((number, output.as_ref()?)));
    Ok(numbered_outputs
        .filter(|(_, output)| is_upstream(output))
        .map(|(number, output)| (number, output.row_count))
        .collect())
}

/// Returns the tables that `chunk_step` reads or writes, if they are all known.
async fn list_tables(database: &Database, chunk_step: &ChunkStep) -> Result<Option<Vec<String>>> {
    let source = get_table_name(&chunk_step.source);
    let are_tables_known = match &source {
        Some(_) if chunk_step.source.has_key("where") => false,
        Some(name) => chunk_step.source.has_key("url") || is_plain_table(database, name).await?,
        None => chunk_step.source.has_type("file") || chunk_step.source.has_type("mongodb"),
    };
    let are_tables_known = are_tables_known
        && chunk_step.sinks.iter().all(|sink| sink.has_type("sql"))
        && !chunk_step.processors.iter().any(|processor| processor.has_type("lookup"));
    Ok(are_tables_known
        .then(|| source.iter().chain(&list_sink_names(chunk_step)).map(to_base_name).collect()))
}

/// Whether `chunk_step`, which deletes or marks the rows of its source, may do so in the table `sink_name`.
pub(super) async fn may_consume_table(
    database: &Database,
    chunk_step: &ChunkStep,
    sink_name: &TableName,
) -> Result<bool> {
    Ok(match get_table_name(&chunk_step.source) {
        Some(name) if to_base_name(&name) == to_base_name(sink_name) => true,
        Some(name) => !chunk_step.source.has_key("url") && !is_plain_table(database, &name).await?,
        None => !chunk_step.source.has_type("mongodb"),
    })
}

/// Returns the table of each sink, in order. Empty if the step's sink is not a table in the ledger's database.
pub(super) fn list_sink_names(chunk_step: &ChunkStep) -> Vec<TableName> {
    chunk_step.sinks.iter().filter(|sink| !sink.has_key("url")).filter_map(get_table_name).collect()
}

fn list_written_tables(chunk_step: &ChunkStep) -> Vec<TableName> {
    let reject_table = chunk_step.rejects.as_ref().map(|rejects| rejects.table.get_ref().clone());
    list_sink_names(chunk_step).into_iter().chain(reject_table).collect()
}

/// Returns the table of the source or sink with these `settings`.
fn get_table_name(settings: &ConfigTable) -> Option<TableName> {
    #[derive(serde::Deserialize)]
    struct TableSettings {
        table: TableName,
    }
    settings.parse().ok().filter(|_| settings.has_type("sql")).map(|TableSettings { table }| table)
}

fn to_base_name(name: &TableName) -> String {
    let name = name.to_string().to_lowercase();
    name.split_once('.').map_or(&*name, |(_, table)| table).to_owned()
}

async fn is_plain_table(database: &Database, name: &TableName) -> Result<bool> {
    let mut connection = database.acquire_connection(Access::Read).await?;
    match connection.describe_table(name).await? {
        Some(table) => connection.is_plain_table(&table).await,
        None => Ok(false),
    }
}

/// Fails if repeating the steps from `first_index` would discard a pending clean-up or write rows twice.
/// If a repeated task
/// precedes a step, records the rows that the task must remove before that step starts.
pub(super) async fn check_repeatable(
    ledger: &Ledger,
    job: &PreparedJob,
    run: &Run,
    records: &[StepRecord],
    first_index: usize,
) -> Result<()> {
    let id = &run.id;
    let build_rejection =
        |reason: &str| Err(Error::fatal(format!("cannot repeat steps of run {id}: {reason}")));
    if run.pruned {
        return build_rejection("it was pruned; `run --again` starts a new run");
    }
    if run.has_producer() {
        return build_rejection(&format!("it is running; `chunkline pause {id}` stops it"));
    }
    if ledger.list_pending_cleanups(&run.job).await?.iter().any(|chunk| chunk.run == *id) {
        return build_rejection(&format!(
            "some of its items are still to be deleted or marked; run `chunkline resume {id}` first"
        ));
    }
    for (index, record) in records.iter().enumerate().skip(first_index) {
        let Some(chunk_step) = job.get_chunk_step(index).filter(|chunk_step| {
            !chunk_step.has_idempotent_sink() && chunk_step.definition.cleanup_mode.is_none()
        }) else {
            continue;
        };
        let Some(rows) = sink_check::get_written_rows(ledger, chunk_step, record).await? else {
            continue;
        };
        if job.has_task_among(first_index..index) {
            ledger.put_rows_to_remove(&record.step_id(), &rows).await?;
        } else if let Some(sink_index) =
            sink_check::find_sink_with_rows(ledger, chunk_step, &rows).await?
        {
            let hint = match chunk_step.list_sink_tables().get(sink_index) {
                Some(table) => format!("delete them from the table {} first", table.table_name()),
                None => "`run --again` starts a new run".to_owned(),
            };
            return build_rejection(&format!(
                "step {} would write its rows a second time; {hint}",
                record.name
            ))
            .map_err(|error: Error| error.with_code("step_not_repeatable"));
        }
    }
    Ok(())
}
