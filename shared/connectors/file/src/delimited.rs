//! Parses delimited text into records. The `csv` crate cannot distinguish `""` from an empty field, and accepts text
//! after a closing quote.

use chunkline_core::error::Result;

use crate::csv;
use crate::dialect::Dialect;
use crate::input::Input;
use crate::lines::LineReader;
use crate::record::{
    FieldKind, MAX_FIELDS, MAX_RECORD_BYTES, Record, RecordReader, format_field_count_error,
    format_record_size_error,
};

/// The candidates for delimiter detection. If scores are equal, the earliest in this list is selected.
pub(crate) const DELIMITERS: &[u8] = b",;\t|";

const QUOTE_HINT: &str = "put the whole value in quotes, and double each quote inside it; \
    if quotes are ordinary text set `quote = false`, and if a backslash precedes them set `escape = '\\'`";

pub(crate) fn format_multiline_quote_error(record: &Record) -> String {
    let last_line = record.line + record.extra_line_count;
    format!("a quoted field starts here and extends to line {last_line}; {QUOTE_HINT}")
}

/// Whether the field at `index` is quoted although its content does not require quotes.
pub(crate) fn is_needlessly_quoted(record: &Record, index: usize) -> bool {
    let field = record.field(index);
    record.field_kind(index) == FieldKind::Quoted
        && field.starts_with(char::is_alphanumeric)
        && !field.ends_with(char::is_whitespace)
        && !field.bytes().any(|byte| DELIMITERS.contains(&byte) || b"\"\r\n".contains(&byte))
}

pub(crate) struct DelimitedReader {
    /// Whether the file starts with the header of a Chunkline export.
    pub is_exported: bool,
    /// A blank record with this many fields is a row, and is not skipped.
    pub blank_row_width: Option<usize>,
    lines: LineReader,
    dialect: Dialect,
    /// The line ending of the first record.
    file_line_ending: Option<&'static str>,
    /// The raw text of the current record. After parsing, it is empty if no field is quoted.
    raw_record: String,
}

impl RecordReader for DelimitedReader {
    fn read_record(&mut self, record: &mut Record) -> Result<bool> {
        loop {
            record.reset(self.lines.line_count + 1);
            self.raw_record.clear();
            if !self.append_line(record.line)? {
                return Ok(false);
            }
            self.parse_record(record)?;
            if self.file_line_ending.is_none() {
                self.inspect_first_record(record);
            }
            if !record.is_blank() || self.blank_row_width == Some(record.len()) {
                return Ok(true);
            }
        }
    }
}

impl DelimitedReader {
    pub fn new(input: &Input, dialect: Dialect) -> Result<Self> {
        Ok(Self {
            is_exported: false,
            blank_row_width: None,
            lines: LineReader::new(input)?,
            dialect,
            file_line_ending: None,
            raw_record: String::new(),
        })
    }

    fn inspect_first_record(&mut self, record: &Record) {
        self.file_line_ending = Some(self.lines.line_ending);
        self.is_exported = self.lines.has_utf8_bom
            && csv::is_header(&self.raw_record, record.fields(), self.dialect.delimiter.into());
    }

    /// Parses the record that starts in `raw_record`. Each field is an optional quoted part, followed by text up to the
    /// delimiter. Consecutive unquoted fields are copied to `record.text` as one slice, including their delimiters.
    fn parse_record(&mut self, record: &mut Record) -> Result<()> {
        let Dialect { delimiter, quote, .. } = self.dialect;
        let (mut index, mut copied_length, mut is_malformed) = (0, 0, false);
        let mut bytes = self.raw_record.as_bytes();
        loop {
            if let Some(quote) = quote
                && bytes.get(index) == Some(&quote)
            {
                record.text.push_str(&self.raw_record[copied_length..index]);
                if !is_malformed {
                    record.field_kinds.resize(record.len(), FieldKind::Bare);
                    record.field_kinds.push(FieldKind::Quoted);
                }
                index = self.parse_quoted(index + 1, quote, record, &mut is_malformed)?;
                (bytes, copied_length) = (self.raw_record.as_bytes(), index);
                is_malformed |= bytes.get(index).is_some_and(|&byte| byte != delimiter);
            }
            let quoted_start = split_bare_fields(bytes, index, self.dialect, copied_length, record);
            if record.len() > MAX_FIELDS {
                return Err(self
                    .lines
                    .input
                    .create_line_error(record.line, format_field_count_error()));
            }
            let Some(quoted_start) = quoted_start else { break };
            index = quoted_start;
        }
        if copied_length == 0 {
            std::mem::swap(&mut self.raw_record, &mut record.text);
            return Ok(());
        }
        record.text.push_str(&self.raw_record[copied_length..]);
        self.check_quoting(record, is_malformed)
    }

    /// Appends the quoted text that starts at `start` to `record`, reading more lines as needed. Returns the index
    /// after the closing quote.
    fn parse_quoted(
        &mut self,
        mut start: usize,
        quote: u8,
        record: &mut Record,
        is_malformed: &mut bool,
    ) -> Result<usize> {
        let escape = self.dialect.escape.unwrap_or(quote);
        let mut index = start;
        loop {
            let bytes = self.raw_record.as_bytes();
            index = memchr::memchr2(quote, escape, &bytes[index..])
                .map_or(bytes.len(), |offset| index + offset);
            if index == bytes.len() {
                self.raw_record.push_str(self.get_quoted_line_ending());
                if !self.append_line(record.line)? {
                    let message = format!("a quote is never closed; {QUOTE_HINT}");
                    return Err(self.lines.input.create_line_error(record.line, message));
                }
                continue;
            }
            record.text.push_str(&self.raw_record[start..index]);
            let next_byte = bytes.get(index + 1);
            if bytes[index] == quote && next_byte != Some(&quote) {
                return Ok(index + 1);
            }
            // Only a quote, an escape or a delimiter may be escaped. Otherwise `\t` would silently be read as `t`.
            *is_malformed |= next_byte.is_some_and(|next_byte| {
                ![quote, escape, self.dialect.delimiter].contains(next_byte)
            });
            (start, index) = (index + 1, bytes.len().min(index + 2));
        }
    }

    /// Sets the line count and the quoting error of `record`. Fails if it `is_malformed` and spans several lines.
    fn check_quoting(&self, record: &mut Record, is_malformed: bool) -> Result<()> {
        record.extra_line_count = self.lines.line_count - record.line;
        match (is_malformed, record.extra_line_count) {
            (false, 0) => {}
            (false, _) => {
                record.may_be_multiple_records =
                    record.len() > 1 && self.has_field_count_on_each_line(record.len());
            }
            (true, 0) if self.dialect.escape.is_some() => {
                record.error = Some(
                    "text follows a closing quote, or `escape` precedes an ordinary character"
                        .into(),
                );
            }
            (true, 0) => {
                record.error = Some(format!("text follows a closing quote; {QUOTE_HINT}"));
            }
            (true, _) => {
                return Err(self
                    .lines
                    .input
                    .create_line_error(record.line, format_multiline_quote_error(record)));
            }
        }
        Ok(())
    }

    /// Returns the text to store for the line ending that was just read inside a quoted field. An ending that equals
    /// `file_line_ending` is normalized to LF, because a tool that converts line endings also converts quoted ones.
    /// CRLF in a Chunkline export is preserved.
    fn get_quoted_line_ending(&self) -> &'static str {
        match self.lines.line_ending {
            "\r\n" if self.is_exported => "\r\n",
            ending if Some(ending) == self.file_line_ending => "\n",
            ending => ending,
        }
    }

    fn has_field_count_on_each_line(&self, field_count: usize) -> bool {
        let mut lines = self.raw_record.split(['\r', '\n']).filter(|line| !line.is_empty());
        lines.all(|line| line.split(char::from(self.dialect.delimiter)).count() == field_count)
    }

    /// Appends the next line to the record that starts on `first_line`. Returns false at the end of the file.
    #[inline]
    fn append_line(&mut self, first_line: i64) -> Result<bool> {
        let has_line = self.lines.append_line(&mut self.raw_record, MAX_RECORD_BYTES)?;
        if has_line && self.raw_record.len() > MAX_RECORD_BYTES {
            let hint = "look for a quote that is never closed, or shorten the record";
            return Err(self
                .lines
                .input
                .create_line_error(first_line, format!("{}; {hint}", format_record_size_error())));
        }
        Ok(has_line)
    }
}

/// Appends the end offset of each field in `bytes[start..]` to `record.ends`. Returns the index of the next opening
/// quote, or `None` at the end of `bytes` or soon after the field count exceeds [`MAX_FIELDS`]. `record.text` holds the
/// parsed form of the first `copied_length` bytes.
#[inline]
fn split_bare_fields(
    bytes: &[u8],
    start: usize,
    dialect: Dialect,
    copied_length: usize,
    record: &mut Record,
) -> Option<usize> {
    // If quoting is disabled, 0xff is a sentinel that matches no byte of UTF-8.
    let quote = dialect.quote.unwrap_or(0xff);
    let removed_length = copied_length - record.text.len();
    let mut word_start = start;
    while word_start < bytes.len() && record.len() <= MAX_FIELDS {
        let mut delimiters = match_bytes(load_word(bytes, word_start), dialect.delimiter);
        while delimiters != 0 {
            let end = word_start + delimiters.trailing_zeros() as usize / 8;
            record.ends.push(end - removed_length);
            if bytes.get(end + 1) == Some(&quote) {
                return Some(end + 1);
            }
            delimiters &= delimiters - 1;
        }
        word_start += 8;
    }
    record.ends.push(bytes.len() - removed_length);
    None
}

/// Returns the eight bytes from `start` on, padded with 0xff, which UTF-8 never contains.
#[inline]
fn load_word(bytes: &[u8], start: usize) -> u64 {
    let rest = &bytes[start..];
    match (rest.first_chunk(), bytes.last_chunk()) {
        (Some(word), _) => u64::from_le_bytes(*word),
        (None, Some(last_word)) => !(!u64::from_le_bytes(*last_word) >> (64 - 8 * rest.len())),
        (None, None) => rest.iter().rfold(u64::MAX, |word, &byte| word << 8 | u64::from(byte)),
    }
}

/// Returns a mask with the top bit set in each byte of `word` that equals `byte` (SWAR). Unquoted fields are too short
/// for `memchr` to be faster.
fn match_bytes(word: u64, byte: u8) -> u64 {
    const LOW_BITS: u64 = u64::from_ne_bytes([0x7f; 8]);
    let differences = word ^ u64::from_ne_bytes([byte; 8]);
    !(((differences & LOW_BITS) + LOW_BITS) | differences | LOW_BITS)
}
