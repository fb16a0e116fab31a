//! The pre-scan of the whole file, which runs before any item is read.

use std::collections::HashSet;
use std::io::Write;

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Row, Value};
use xxhash_rust::xxh3::xxh3_128;

use crate::cursor::Cursor;
use crate::delimited::format_multiline_quote_error;
use crate::fields::FieldMapper;
use crate::layout::Layout;
use crate::numbers::SeparatorStats;
use crate::options::Options;
use crate::record::Record;

/// The bytes that terminate a non-null and a null value in the input of `hash_row`. UTF-8 never contains them.
const VALUE_TERMINATOR: u8 = 0xff;
const NULL_TERMINATOR: u8 = 0xfe;

pub(crate) struct FileScan {
    pub item_count: u64,
    pub fingerprint: u64,
    /// The lines that `distinct` drops, in ascending order. They are computed once, so that all reads agree.
    duplicate_lines: Vec<i64>,
}

impl FileScan {
    pub fn scan_file(layout: &Layout, fields: &mut FieldMapper, options: &Options) -> Result<Self> {
        let (mut cursor, mut item_count, mut fingerprint) = (Cursor::new(layout)?, 0, 0u64);
        let mut stats = SeparatorStats::default();
        while let Some(record) = cursor.read_record_through(i64::MAX)? {
            if !options.multiline
                && !layout.header.file_dialect.is_exported
                && may_enclose_records(record, fields)
            {
                let hint = "if the lines are one record, set `multiline = true`";
                let message = format!("{}; {hint}", format_multiline_quote_error(record));
                return Err(layout.input.create_line_error(record.line, message));
            }
            fields.collect_separator_stats(record, &mut stats);
            item_count += 1;
            fingerprint = fingerprint.wrapping_add(fields.compute_digest(record));
        }
        fields.resolve_number_format(&stats, options);
        let mut scan = Self { item_count, fingerprint, duplicate_lines: Vec::new() };
        if options.distinct {
            scan.drop_duplicates(layout, fields)?;
        }
        Ok(scan)
    }

    /// Records the line of each duplicate row, and excludes it from `item_count` and `fingerprint`. This is a second
    /// pass, because parsed values depend on the number format that the first pass infers.
    fn drop_duplicates(&mut self, layout: &Layout, fields: &FieldMapper) -> Result<()> {
        let (mut cursor, mut seen_hashes, mut buffer) =
            (Cursor::new(layout)?, HashSet::new(), Vec::new());
        while let Some(record) = cursor.read_record_through(i64::MAX)? {
            if let Ok(row) = fields.parse_row(record)
                && !seen_hashes.insert(hash_row(&row, &mut buffer)?)
            {
                self.duplicate_lines.push(record.line);
                self.item_count = self.item_count.saturating_sub(1);
                self.fingerprint = self.fingerprint.wrapping_sub(fields.compute_digest(record));
            }
        }
        Ok(())
    }

    pub fn is_duplicate(&self, line: i64) -> bool {
        self.duplicate_lines.binary_search(&line).is_ok()
    }
}

/// Whether two stray quotes, such as ditto marks, may have paired up and enclosed the records between them.
fn may_enclose_records(record: &Record, fields: &FieldMapper) -> bool {
    record.extra_line_count > 0
        && (record.may_be_multiple_records || fields.validate_record(record).is_err())
}

/// Hashes the parsed values of `row`, so that equal values have equal hashes whatever their format in the file.
fn hash_row(row: &Row, buffer: &mut Vec<u8>) -> Result<u128> {
    buffer.clear();
    for value in row {
        let result = match value {
            Value::Null => Ok(()),
            Value::Decimal(number) => write!(buffer, "{}", number.normalized()),
            _ => write!(buffer, "{value}"),
        };
        result.map_err(Error::fatal)?;
        buffer.push(if value.is_null() { NULL_TERMINATOR } else { VALUE_TERMINATOR });
    }
    Ok(xxh3_128(buffer))
}
