//! The `file` source. Each format is parsed into [`record`]s, which [`fields`] maps to items.

mod archive;
mod cell_numbers;
pub mod csv;
mod cursor;
mod dates;
mod delimited;
mod detection;
mod dialect;
mod fields;
pub mod format;
mod header;
mod header_check;
mod input;
mod json;
mod layout;
mod lines;
mod numbers;
mod options;
mod quoting;
mod record;
mod scan;
mod step_names;
#[cfg(test)]
mod tests;
mod values;
mod xlsx;
pub mod xlsx_formats;

use std::ops::RangeInclusive;

use async_trait::async_trait;
use chunkline_connector::Connectors;
use chunkline_connector::source::SourceType;
use chunkline_connector::source::{BATCH_BYTES, Source};
use chunkline_core::bounds::Bounds;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Columns, Item, Key, Value};
use chunkline_database::Database;
use chunkline_job::{ChunkStep, ConfigTable, Job};
use itertools::Itertools;
use tokio::sync::mpsc;
use tokio::task::{spawn_blocking, yield_now};

use options::Options;

use cursor::{Cursor, CursorCache};
use fields::FieldMapper;
use input::Input;
use layout::Layout;
use scan::FileScan;
use step_names::StepNames;

/// Adds the `file` source.
pub fn register(connectors: Connectors) -> Connectors {
    connectors.with_source(
        "file",
        SourceType::new::<Options>(|setup| {
            Box::pin(open_source(setup.job, setup.flow, &setup.settings, setup.database))
        }),
    )
}

/// Large enough to amortize the cost of sending a batch, and small enough that a batch fits in the CPU cache.
const MAX_RECORDS_PER_BATCH: usize = 500;

/// Scans the whole file once, and fails on any file-level error.
async fn open_source(
    job: &Job,
    step: &ChunkStep,
    settings: &ConfigTable,
    database: &Database,
) -> Result<Box<dyn Source>> {
    open_with_step_names(job, settings, StepNames::collect(step, database).await?).await
}

async fn open_with_step_names(
    job: &Job,
    settings: &ConfigTable,
    step_names: StepNames,
) -> Result<Box<dyn Source>> {
    let options = Options { step_names, ..settings.parse()? };
    options.check_consistency(settings)?;
    let path = job.file.resolve(options.path.get_ref());
    let settings = settings.clone();
    let source = spawn_blocking(move || {
        let input = Input::new(path, options.format, options.encoding.0)
            .map_err(|error| settings.error(&options.path, error))?;
        let source = FileSource::new(input.clone(), &options, &settings);
        input.check_unchanged().and(source)
    });
    Ok(Box::new(source.await.map_err(Error::fatal)??))
}

#[async_trait]
impl Source for FileSource {
    fn columns(&self) -> &Columns {
        self.field_mapper.columns()
    }

    fn identity(&self) -> String {
        "file".to_owned()
    }

    fn key_name(&self) -> String {
        "line".to_owned()
    }

    fn fingerprint(&self) -> Option<u64> {
        Some(self.scan.fingerprint)
    }

    async fn count(&self) -> Result<u64> {
        Ok(self.scan.item_count)
    }

    async fn read(&self, bounds: &Bounds, sender: mpsc::Sender<Vec<Item>>) -> Result<()> {
        let result = self.send_items(&convert_to_line_ranges(bounds)?, &sender).await;
        // The "file changed" error takes precedence, because a change can cause any other error or a premature EOF.
        self.layout.input.check_unchanged().and(result)
    }
}

type LineRange = RangeInclusive<i64>;

/// Converts `bounds` to line ranges, in ascending order.
fn convert_to_line_ranges(bounds: &Bounds) -> Result<Vec<LineRange>> {
    let get_line = |key: &Key| match key.0[..] {
        [Value::Integer(line)] => Ok(line),
        _ => Err(Error::fatal(format!("the key {key} is not a line of a file"))),
    };
    match bounds {
        Bounds::Range { after, through, .. } => {
            let first_line = after.as_ref().map_or(Ok(0), get_line)?.saturating_add(1);
            let range = first_line..=through.as_ref().map_or(Ok(i64::MAX), get_line)?;
            Ok(vec![range])
        }
        Bounds::Keys(keys) => {
            let lines: Vec<i64> = keys.iter().map(get_line).try_collect()?;
            Ok(lines.into_iter().sorted().map(|line| line..=line).collect())
        }
    }
}

/// A file that has been scanned and validated.
struct FileSource {
    layout: Layout,
    field_mapper: FieldMapper,
    scan: FileScan,
    cursors: CursorCache,
}

impl FileSource {
    fn new(input: Input, options: &Options, settings: &ConfigTable) -> Result<Self> {
        let layout = Layout::detect(input, options)?;
        let mut fields = FieldMapper::new(&layout, options, settings)?;
        let scan = FileScan::scan_file(&layout, &mut fields, options)?;
        Ok(Self { layout, field_mapper: fields, scan, cursors: CursorCache::default() })
    }

    /// Reads on the caller's task, one batch at a time. Allocating and freeing items on different threads costs more
    /// than the short blocking reads of a file that has just been scanned.
    async fn send_items(
        &self,
        mut ranges: &[LineRange],
        sender: &mpsc::Sender<Vec<Item>>,
    ) -> Result<()> {
        let Some(first_range) = ranges.first() else { return Ok(()) };
        let mut cursor = match self.cursors.take_before(*first_range.start()) {
            Some(cursor) => cursor,
            None => Cursor::new(&self.layout)?,
        };
        while !ranges.is_empty() && !sender.is_closed() {
            let batch = self.read_batch(&mut cursor, &mut ranges)?;
            if batch.is_empty() {
                yield_now().await;
            } else {
                self.layout.input.check_unchanged()?;
                // Sending fails only if the receiver has been dropped.
                sender.send(batch).await.ok();
            }
        }
        self.cursors.insert(cursor);
        Ok(())
    }

    /// Returns the next batch of items within `ranges`, and removes the exhausted ranges from `ranges`.
    fn read_batch(&self, cursor: &mut Cursor, ranges: &mut &[LineRange]) -> Result<Vec<Item>> {
        let (mut batch, mut record_count, mut byte_count) =
            (Vec::with_capacity(MAX_RECORDS_PER_BATCH), 0, 0);
        while let Some(range) = ranges.first()
            && record_count < MAX_RECORDS_PER_BATCH
            && byte_count < BATCH_BYTES
        {
            let Some(record) = cursor.read_record_through(*range.end())? else {
                *ranges = &ranges[1..];
                continue;
            };
            (record_count, byte_count) = (record_count + 1, byte_count + record.size_in_bytes());
            if record.line >= *range.start() && !self.scan.is_duplicate(record.line) {
                byte_count += self.field_mapper.columns().len() * size_of::<Value>();
                batch.push(Item {
                    key: record.line.into(),
                    row: self.field_mapper.parse_row(record),
                    digest: self.field_mapper.compute_digest(record),
                });
            }
        }
        Ok(batch)
    }
}
