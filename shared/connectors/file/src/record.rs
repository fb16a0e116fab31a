//! The format-independent record: text fields and the number of the line on which they start.

use chunkline_core::error::Result;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// Half of RabbitMQ's 16 MiB message limit. A message must hold at least one item.
pub(crate) const MAX_RECORD_BYTES: usize = 8 << 20;
/// The column limit of a spreadsheet.
pub(crate) const MAX_FIELDS: usize = 16_384;

pub(crate) fn format_record_size_error() -> String {
    format!("the record is over the limit of {} MiB", MAX_RECORD_BYTES >> 20)
}

pub(crate) fn format_field_count_error() -> String {
    format!("the record is over the limit of {MAX_FIELDS} fields")
}

/// A sequential reader of a file's records.
pub(crate) trait RecordReader: Send {
    /// Replaces `record` with the next one that is not blank. Returns false at the end of the file.
    fn read_record(&mut self, record: &mut Record) -> Result<bool>;
}

/// The type information that a file format provides for a field.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum FieldKind {
    /// Untyped text, which is null if it is empty.
    Bare,
    /// In quotes, in delimited text.
    Quoted,
    /// A JSON string, or a blank cell that is explicitly marked as text.
    String,
    /// The first cell of an exported row in which every value is null. It prevents the row from being skipped as blank.
    Null,
    /// A JSON number.
    Number,
    /// A number cell, which the workbook stores as an `f64`.
    Double,
    /// A number cell that is formatted as a code, such as `012-345`.
    Code,
    /// A time or duration cell, formatted as `30:00:00`. Its numeric value is in days.
    Duration,
    /// An invalid value. The field's text is the error message, which is part of the item's digest and must not change.
    Error,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Record {
    pub line: i64,
    /// The number of lines after `line` that quoted fields span.
    #[serde(rename = "more_lines")]
    pub extra_line_count: i64,
    /// Whether each line of a multiline record would have the same field count if the quotes were literal text.
    #[serde(rename = "could_be_several")]
    pub may_be_multiple_records: bool,
    /// Whether every non-empty cell of a sheet's row is bold.
    pub is_bold: bool,
    /// The parse error, if the record is malformed.
    #[serde(rename = "fault")]
    pub error: Option<String>,
    /// The fields, joined by a one-byte separator, so that a line without quotes can be stored without copying.
    pub text: String,
    /// The end offset of each field in `text`.
    pub ends: Vec<usize>,
    /// The kind of each field. Trailing `Bare` entries may be omitted.
    #[serde(rename = "forms")]
    pub field_kinds: Vec<FieldKind>,
}

impl Record {
    pub fn reset(&mut self, line: i64) {
        (self.line, self.extra_line_count, self.may_be_multiple_records, self.error) =
            (line, 0, false, None);
        self.is_bold = false;
        self.text.clear();
        self.ends.clear();
        self.field_kinds.clear();
    }

    pub fn push(&mut self, field: &str, field_kind: FieldKind) {
        self.text.push_str(field);
        self.ends.push(self.text.len());
        self.text.push('\n');
        self.field_kinds.push(field_kind);
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// Returns the field at `index`, or an empty string if `index` is out of range.
    #[inline]
    pub fn field(&self, index: usize) -> &str {
        let Some(&end) = self.ends.get(index) else { return "" };
        &self.text
            [index.checked_sub(1).map_or(0, |previous_index| self.ends[previous_index] + 1)..end]
    }

    pub fn field_kind(&self, index: usize) -> FieldKind {
        self.field_kinds.get(index).copied().unwrap_or(FieldKind::Bare)
    }

    pub fn fields(&self) -> impl DoubleEndedIterator<Item = &str> + ExactSizeIterator {
        (0..self.len()).map(|index| self.field(index))
    }

    pub fn is_blank(&self) -> bool {
        self.fields().all(is_blank)
            && !self
                .field_kinds
                .iter()
                .any(|field_kind| matches!(field_kind, FieldKind::String | FieldKind::Null))
    }

    /// Counts the leading blank fields.
    pub fn count_leading_blanks(&self) -> usize {
        self.fields().take_while(|field| is_blank(field)).count()
    }

    /// The number of fields, excluding trailing blank ones.
    pub fn width(&self) -> usize {
        self.fields().rposition(|field| !is_blank(field)).map_or(0, |last| last + 1)
    }

    pub fn size_in_bytes(&self) -> usize {
        self.text.len() + size_of_val(&self.ends[..])
    }
}

#[inline]
pub(crate) fn is_blank(field: &str) -> bool {
    field.chars().all(char::is_whitespace)
}

/// Trims `name` and collapses each run of whitespace, including line breaks in a spreadsheet cell, to one space.
pub(crate) fn normalize_whitespace(name: &str) -> String {
    name.split_whitespace().join(" ")
}

/// Returns the key by which names are compared: `name` in lowercase, with normalized whitespace.
pub(crate) fn normalize_name(name: &str) -> String {
    normalize_whitespace(name).to_lowercase()
}
