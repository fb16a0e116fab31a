//! Detects whether a tab-separated file uses quoting. Spreadsheets quote fields as in CSV, whereas
//! database dumps and most data sets write quotes as ordinary text.

use chunkline_core::error::Result;

use crate::delimited::DelimitedReader;
use crate::dialect::Dialect;
use crate::input::Input;
use crate::record::{FieldKind, Record, RecordReader};

/// Reads the file with `dialect` until a field proves that quotes enclose values. Fails if the file has quoted fields
/// and it is ambiguous whether the quotes are part of the values.
pub(crate) fn detect_quoting(input: &Input, dialect: Dialect, header_line: i64) -> Result<bool> {
    let (mut records, mut record) = (DelimitedReader::new(input, dialect)?, Record::default());
    let (mut has_literal_quote, mut first_quoted_line) = (false, None);
    loop {
        match records.read_record(&mut record) {
            Ok(true) => {}
            Ok(false) => break,
            // Assume that an unclosed quote caused the error. Any other error recurs when the file is read again.
            Err(_) => return Ok(false),
        }
        if record.error.is_some() {
            has_literal_quote = true;
            continue;
        }
        // A multiline record may be several records that two unrelated literal quotes enclose.
        let may_be_several_records =
            record.extra_line_count > 0 && (record.may_be_multiple_records || record.len() == 1);
        if record.field_kinds.is_empty() {
            has_literal_quote |= record.text.contains('"');
            continue;
        }
        for (index, field) in record.fields().enumerate() {
            if record.field_kind(index) != FieldKind::Quoted {
                has_literal_quote |= field.contains('"');
            } else if record.line == header_line
                || !may_be_several_records && field.contains(['"', '\t', '\r', '\n'])
            {
                return Ok(true);
            } else {
                first_quoted_line.get_or_insert(record.line);
            }
        }
    }
    match first_quoted_line {
        Some(line) if !has_literal_quote => Err(input.create_line_error(
            line,
            "a value is in quotes, which is ambiguous in a tab-separated file; set \
             `quote = false` to keep the quotes, or `quote = true` to remove them",
        )),
        _ => Ok(false),
    }
}
