//! Detects the header among the first records of a file, and names the columns.

use std::cmp::Reverse;

use chunkline_core::error::{Error, Result};
use chunkline_core::item::Type;
use itertools::Itertools;

use crate::dates::DateSystem;
use crate::delimited::DELIMITERS;
use crate::header_check::{
    RecordClass, classify_record, is_column_name, is_numeric, is_second_header, resembles_records,
};
use crate::input::Input;
use crate::options::Options;
use crate::record::{FieldKind, Record, RecordReader, normalize_name, normalize_whitespace};

/// Large enough that a table's records outnumber the title lines above the table in the sample.
const MAX_SAMPLE_RECORDS: usize = 200;
/// Bounds the memory used by a sample of long records.
const MAX_SAMPLE_BYTES: usize = 1 << 20;

pub(crate) struct Header {
    /// The number of the last line before the records, or 0 if there is none, as in JSON Lines.
    pub line: i64,
    /// One name for each column. An unnamed column has an empty string.
    pub names: Vec<String>,
    /// The columns' types, if the format has any.
    pub column_types: Vec<Type>,
    pub file_dialect: FileDialect,
    /// The first records below the header, for formats in which their field count can differ from the header's.
    pub sample: Vec<Record>,
}

/// File-level properties that determine how field values are parsed.
#[derive(Clone, Copy, Default)]
pub(crate) struct FileDialect {
    /// Whether `export` wrote the file. If so, formulas are escaped, and blank or multiline records are rows.
    pub is_exported: bool,
    pub has_semicolons: bool,
    /// Whether a space follows each delimiter, as in `id, name`.
    pub has_space_after_delimiter: bool,
    /// Whether the writer quotes fields unconditionally, so that `""` means null.
    pub is_always_quoted: bool,
    /// Whether trailing empty fields are omitted, as in a sheet.
    pub is_ragged: bool,
    /// The date system that a workbook declares.
    pub date_system: Option<DateSystem>,
}

pub(crate) fn compute_median(counts: impl Iterator<Item = usize>) -> usize {
    let sorted_counts = counts.sorted().collect_vec();
    sorted_counts.get(sorted_counts.len() / 2).copied().unwrap_or(0)
}

/// Returns the first records from `first_line` on, and the error that ended the sample early, if any.
fn read_sample(records: &mut dyn RecordReader, first_line: i64) -> (Vec<Record>, Option<Error>) {
    let (mut sample, mut byte_count, mut record) = (Vec::new(), 0, Record::default());
    while sample.len() < MAX_SAMPLE_RECORDS && byte_count < MAX_SAMPLE_BYTES {
        match records.read_record(&mut record) {
            Ok(true) if record.line < first_line => {}
            Ok(true) => {
                byte_count += record.size_in_bytes();
                sample.push(record.clone());
            }
            result => return (sample, result.err()),
        }
    }
    (sample, None)
}

/// One interpretation of the start of a file as a title, a header and records.
pub(crate) struct HeaderCandidate {
    first_line: i64,
    /// The records above `header`.
    title_records: Vec<Record>,
    /// The most likely header. `None` if the job declares that there is none, or if the sample is empty.
    header: Option<Record>,
    records_below: Vec<Record>,
    /// The number of expected names that `header` contains. If the file has no header, 1 if the `header` setting lists
    /// as many names as the file has columns, and 0 otherwise.
    matched_name_count: usize,
    classification: RecordClass,
    /// The error that ended the sample early. It is reported only if this candidate is selected, because a wrong
    /// delimiter can cause it.
    error: Option<Error>,
}

impl HeaderCandidate {
    pub fn read(records: &mut dyn RecordReader, first_line: i64, options: &Options) -> Self {
        let first_line = options.header_line.map_or(first_line, |line| line.0.into());
        let (mut records_below, error) = read_sample(records, first_line);
        let (mut title, mut header, mut classification) = (Vec::new(), None, RecordClass::Header);
        let matched_name_count;
        if options.has_header() && !records_below.is_empty() {
            let is_explicit = options.is_header_line_explicit();
            let index;
            (index, matched_name_count) = locate_header(&records_below, is_explicit, options);
            title = records_below.drain(..index).collect();
            let record = header.insert(records_below.remove(0));
            if !is_explicit && matched_name_count == 0 {
                classification = match classify_record(record, &records_below) {
                    RecordClass::Unknown if options.step_names.confirms_header(record) => {
                        RecordClass::Header
                    }
                    classification => classification,
                };
            }
        } else {
            let field_count = compute_median(records_below.iter().map(Record::len));
            let names = options.get_column_names();
            matched_name_count = names.is_some_and(|names| names.len() == field_count).into();
        }
        Self {
            first_line,
            title_records: title,
            header,
            records_below,
            matched_name_count,
            classification,
            error,
        }
    }

    /// The line of the header, or 0 if there is none.
    pub fn get_header_line(&self) -> i64 {
        self.header.as_ref().map_or(0, |header| header.line)
    }

    fn get_first_record(&self) -> Option<&Record> {
        self.header.as_ref().or(self.records_below.first())
    }

    /// Whether the delimiter splits the first record into several columns. If lines were skipped as a title,
    /// `classification` must be `Header`: otherwise the file may be a single column whose values contain the delimiter.
    pub fn is_table(&self) -> bool {
        self.get_first_record()
            .is_some_and(|first_record| first_record.width() > 1 && first_record.error.is_none())
            && (self.title_records.is_empty() || self.classification == RecordClass::Header)
    }

    /// Returns a score that is higher for a more likely delimiter.
    pub fn compute_score(&self) -> impl Ord + use<> {
        self.get_first_record().map(|first_record| {
            let has_matching_width = |record: &&Record| {
                record.len() >= first_record.width() && record.width() <= first_record.len()
            };
            let matching_count = self.records_below.iter().filter(has_matching_width).count();
            // Without a header, the first record may have decimal commas, so its width is not used to break a tie.
            let tie_breaker = match self.header {
                Some(_) => (first_record.width(), Reverse(0)),
                None => (0, Reverse(count_unsplit_fields(first_record))),
            };
            (self.matched_name_count, self.is_table(), matching_count, tie_breaker)
        })
    }

    /// Fails if the header of a tab-separated file is one name that contains another delimiter.
    pub fn check_delimiter(&self, input: &Input) -> Result<()> {
        match &self.header {
            Some(header)
                if self.matched_name_count == 0
                    && header.len() == 1
                    && count_unsplit_fields(header) > 0 =>
            {
                let message = "the header has no tab; set `delimiter` to the character between its \
                               names, or to \"\\t\" if it is one name";
                Err(input.create_line_error(header.line, message))
            }
            _ => Ok(()),
        }
    }

    /// Validates the candidate and returns its header. `detect_dialect` receives the header and the records below it.
    pub fn into_header(
        mut self,
        input: &Input,
        options: &Options,
        detect_dialect: impl FnOnce(Option<&Record>, &[Record]) -> FileDialect,
    ) -> Result<Header> {
        if let Some(error) = self.error.take() {
            return Err(error);
        }
        if let Some(first_record) = self.get_first_record()
            && first_record.fields().any(|field| field.contains('\0'))
        {
            let message = "this is not text; for UTF-16, set `encoding = \"utf-16le\"`";
            return Err(input.create_line_error(first_record.line, message));
        }
        let file_dialect = detect_dialect(self.header.as_ref(), &self.records_below);
        let (line, names) = match &self.header {
            _ if !options.has_header() => {
                (self.first_line - 1, resolve_column_names(&self.records_below, options))
            }
            Some(header) if options.header_line.is_none() || header.line == self.first_line => {
                if !file_dialect.is_exported {
                    self.check_header(header, input, options)?;
                }
                (header.line, header.fields().map(normalize_whitespace).collect())
            }
            _ => {
                return Err(input.create_line_error(
                    self.first_line,
                    "there is no header; name the columns here",
                ));
            }
        };
        if line > self.first_line {
            tracing::info!("{input}: the header is on line {line}; the items are below");
        }
        Ok(Header {
            line,
            names,
            column_types: Vec::new(),
            file_dialect,
            sample: self.records_below,
        })
    }

    /// Fails if `header`, or a line above it, may be a record.
    fn check_header(&self, header: &Record, input: &Input, options: &Options) -> Result<()> {
        let line = header.line;
        if let Some(error) = &header.error {
            return Err(input.create_line_error(line, format!("in the header, {error}")));
        }
        let description = match self.classification {
            RecordClass::Record => {
                Some("the header seems to be missing, as this line looks like data")
            }
            // If the job expects names, column selection fails later with a more specific error: the missing name.
            RecordClass::Unknown if options.list_expected_headers().is_empty() => {
                Some("this line could be the header or a record")
            }
            _ => None,
        };
        if let Some(description) = description {
            let confirmation =
                if self.title_records.is_empty() { "`header = true` or " } else { "" };
            let message = format!(
                "{description}; if it names the columns, set {confirmation}`header_line = {line}`; if \
                 another line does, set `header_line` to its number; if none does, set \
                 `header = false` or `header = [\"name\", …]`"
            );
            return Err(input.create_line_error(line, message));
        }
        let is_record = |record: &&Record| {
            record.width() >= header.width() && resembles_records(record, &self.records_below)
        };
        if let Some(record) = self.title_records.iter().find(is_record) {
            let message = format!(
                "this line looks like a record but is above the header; to skip it, set \
                 `header_line = {line}`"
            );
            return Err(input.create_line_error(record.line, message));
        }
        match self.find_alternative_header(header) {
            Some(other_record)
                if !options.is_header_line_explicit() && self.matched_name_count == 0 =>
            {
                let (first, second) = (line.min(other_record.line), line.max(other_record.line));
                let message = format!(
                    "this line or line {second} could be the header; set `header_line` to one of them"
                );
                Err(input.create_line_error(first, message))
            }
            _ => Ok(()),
        }
    }

    /// Returns a record that may be the header instead of `header`: the name of a single column whose
    /// values contain the delimiter, or the record below a title that is as wide as the table.
    fn find_alternative_header(&self, header: &Record) -> Option<&Record> {
        let is_adjacent =
            self.title_records.last().is_some_and(|last| last.line + 1 == header.line);
        let record_above =
            self.title_records.first().filter(|first| is_adjacent && is_column_name(first));
        let record_below = self
            .records_below
            .split_first()
            .filter(|(next, rest)| is_second_header(header, next, rest));
        record_above.or(record_below.map(|(next, _)| next))
    }
}

/// Returns the index of the most likely header in `records`, and the number of expected names that it contains.
fn locate_header(records: &[Record], is_line_explicit: bool, options: &Options) -> (usize, usize) {
    let expected_names =
        options.list_expected_headers().into_iter().map(normalize_name).collect_vec();
    let count_matched_names = |record: &Record| {
        record
            .fields()
            .map(normalize_name)
            .filter(|name| expected_names.contains(name))
            .unique()
            .count()
    };
    // A title spans at most half of the table's width. The table may not start in the first column.
    let indent = compute_median(records.iter().map(Record::count_leading_blanks));
    let get_width = |record: &Record| record.width().saturating_sub(indent);
    let table_width = compute_median(records.iter().map(get_width));
    let is_wide = |record: &Record| get_width(record) * 2 > table_width;
    let candidates = if is_line_explicit { &records[..1] } else { records };
    let index = candidates
        .iter()
        .position_min_by_key(|record| Reverse((count_matched_names(record), is_wide(record))));
    index.map_or((0, 0), |index| (index, count_matched_names(&records[index])))
}

/// Returns the column names of a file that has no header.
fn resolve_column_names(sample: &[Record], options: &Options) -> Vec<String> {
    match options.get_column_names() {
        Some(names) => names.iter().map(|name| normalize_whitespace(name)).collect(),
        // A file without records is treated as having every expected column.
        None if sample.is_empty() && !options.list_expected_headers().is_empty() => {
            options.list_expected_headers().into_iter().map(normalize_whitespace).unique().collect()
        }
        None => generate_column_names(compute_median(sample.iter().map(Record::len))),
    }
}

pub(crate) fn generate_column_names(column_count: usize) -> Vec<String> {
    (1..=column_count.max(1)).map(|number| format!("column_{number}")).collect()
}

/// Counts the unquoted fields of `record` that contain a delimiter, other than a comma in a number.
fn count_unsplit_fields(record: &Record) -> usize {
    let is_unsplit = |(index, field): &(usize, &str)| {
        record.field_kind(*index) != FieldKind::Quoted
            && field.bytes().any(|byte| DELIMITERS.contains(&byte))
            && !is_numeric(field)
    };
    record.fields().enumerate().filter(is_unsplit).count()
}
