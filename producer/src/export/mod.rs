//! Implements the `export` step, which streams the rows of a table or a query into a file.

mod atomic_file;
mod format;
mod xlsx;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use chunkline_core::error::{Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_core::item::{Columns, Row, estimate_size};
use chunkline_database::{Access, Database, Select};
use chunkline_job::{ConfigTable, ExportSettings, Job, TemplateSegment};
use chunkline_sql::source::TableOrQuery;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use tokio::sync::mpsc;

pub use atomic_file::AtomicFile;

use crate::format::format_count;
use format::Format;

/// Rows are sent to the writer thread in batches of about this size, to minimize wake-ups.
const BATCH_BYTES: usize = 128 << 10;
/// The capacity of the channel to the writer thread: enough for reading to continue during a disk write.
const READ_AHEAD_BATCHES: usize = 4;

const PROGRESS_LOG_INTERVAL: Duration = Duration::from_secs(5);

/// The file that a step writes.
pub struct Target {
    pub path: PathBuf,
    format: Format,
}

impl Target {
    /// Validates the settings that do not depend on earlier steps.
    pub fn new(export: &ExportSettings, settings: &ConfigTable, job: &Job) -> Result<Self> {
        let attach_span = |error| settings.error(&export.path, error);
        let get_literal_text = |segment: &TemplateSegment| match segment {
            TemplateSegment::Text(text) => Ok(text.clone()),
            _ => Err(attach_span(
                Error::fatal("only ${params.NAME} can be used in a path")
                    .with_code("export_path_placeholder"),
            )),
        };
        let path: String =
            export.path.get_ref().0.iter().map(get_literal_text).collect::<Result<_>>()?;
        let path = job.file.resolve(path);
        Ok(Self { format: Format::from_path(&path).map_err(attach_span)?, path })
    }
}

fn build_write_error(path: &Path, reason: impl std::fmt::Display) -> Error {
    Error::fatal(format!("cannot write {}: {reason}", path.display()))
        .with_code("export_write_failed")
}

pub struct Export {
    pub source: TableOrQuery,
    pub target: Target,
    database: Database,
}

impl Export {
    pub async fn open(
        export: &ExportSettings,
        settings: &ConfigTable,
        job: &Job,
        database: &Database,
    ) -> Result<Self> {
        let target = Target::new(export, settings, job)?;
        atomic_file::check_writable(&target.path).map_err(|error| {
            settings.error(&export.path, build_write_error(&target.path, error))
        })?;
        let (table, query) = (export.table.as_ref(), export.query.as_ref());
        let source = TableOrQuery::find(table, query, settings, &job.params, database).await?;
        Ok(Self { source, target, database: database.clone() })
    }

    pub fn columns(&self) -> &Columns {
        &self.source.relation.columns
    }

    /// Returns the current row count. Fails if it exceeds the format's limit.
    pub async fn count_rows(&self) -> Result<u64> {
        let row_count = self.database.count_rows(&self.source.relation).await?;
        let limit_check = self.target.format.check_row_count(row_count);
        limit_check.map(|()| row_count).map_err(|error| build_write_error(&self.target.path, error))
    }

    pub async fn fetch_first_rows(&self, max_rows: usize) -> Result<Vec<Row>> {
        let (select, mut connection) =
            (self.build_select(), self.database.acquire_connection(Access::Read).await?);
        let rows = connection.select(&select).await?.take(max_rows);
        rows.map_ok(|row| self.restore_types(row)).try_collect().await
    }

    /// Writes all rows to a temporary file, and returns it with the row count. The caller persists it.
    pub async fn write_temp_file(&self, execution: &StepExecutionId) -> Result<(AtomicFile, u64)> {
        let Target { path, format } = &self.target;
        let atomic_file =
            AtomicFile::create(path, execution).map_err(|error| build_write_error(path, error))?;
        let file = atomic_file.try_clone_file().map_err(|error| build_write_error(path, error))?;
        let (sender, mut batches) = mpsc::channel(READ_AHEAD_BATCHES);
        let (format, columns, temp_directory) =
            (*format, self.columns().clone(), atomic_file.directory().to_owned());
        let writer_task = tokio::task::spawn_blocking(move || {
            // If reading fails, the temporary file is unlinked, and this thread finishes writing to the unlinked file.
            format.write_file(
                &columns,
                std::iter::from_fn(|| batches.blocking_recv()),
                &file,
                &temp_directory,
            )?;
            anyhow::Ok(file.sync_all()?)
        });
        let read_result = self.send_rows(sender).await;
        let row_count = read_result
            .map_err(|error| error.at(format!("cannot read {}", self.source.description)))?;
        writer_task.await.map_err(Error::fatal)?.map_err(|error| build_write_error(path, error))?;
        Ok((atomic_file, row_count))
    }

    /// Sends the rows to `sender` in batches, and returns the row count. Returns `Ok` early if the writer has failed.
    async fn send_rows(&self, sender: mpsc::Sender<Vec<Row>>) -> Result<u64> {
        let (select, mut connection) =
            (self.build_select(), self.database.acquire_connection(Access::Read).await?);
        let mut rows = connection.select(&select).await?;
        let (mut batch, mut byte_count, mut row_count, mut logged_at) =
            (Vec::new(), 0, 0, Instant::now());
        while let Some(row) = rows.try_next().await? {
            byte_count += size_of_val(&row[..]) + estimate_size(&row);
            batch.push(self.restore_types(row));
            row_count += 1;
            if byte_count < BATCH_BYTES {
                continue;
            }
            byte_count = 0;
            if sender.send(std::mem::take(&mut batch)).await.is_err() {
                return Ok(row_count);
            }
            if logged_at.elapsed() >= PROGRESS_LOG_INTERVAL {
                logged_at = Instant::now();
                tracing::info!(
                    "{}: {} so far",
                    self.target.path.display(),
                    format_count(row_count, "row")
                );
            }
        }
        drop(rows);
        connection.end_select().await?;
        let _ = sender.send(batch).await;
        Ok(row_count)
    }

    /// Builds the SELECT for all rows. A table is ordered by its primary key, if any. A query keeps its own order.
    fn build_select(&self) -> Select<'_> {
        let TableOrQuery { relation, table, .. } = &self.source;
        let mut select = relation.select_all();
        if let Some(table) = table.as_ref().filter(|table| !table.primary_key.is_empty()) {
            let key = table.primary_key.iter().map(|position| relation.column(*position));
            select.push_clause(&format!("ORDER BY {}", key.format(", ")));
        }
        select
    }

    fn restore_types(&self, mut row: Row) -> Row {
        self.source.relation.restore_types(&mut row);
        row
    }
}
