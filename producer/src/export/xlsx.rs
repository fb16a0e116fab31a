//! Writes an XLSX workbook with one sheet. A value that Excel would change is written as text.

use std::fs::File;
use std::io::BufWriter;
use std::path::Path;

use anyhow::{anyhow, ensure};
use chrono::{Datelike, NaiveDate, Timelike};
use chunkline_core::item::{Column, Columns, Row, Type, Value};
use chunkline_file::csv::looks_like_formula;
use chunkline_file::xlsx_formats::{BLANK_TEXT_FORMAT, NULL_ROW_FORMAT};
use indicatif::HumanCount;
use rust_xlsxwriter::{Format, Workbook, Worksheet, XlsxError};

/// A sheet's limit of 1,048,576 rows, minus the header.
const MAX_ROWS: u64 = 1_048_575;
/// The number of significant digits that Excel displays and edits.
const MAX_DIGITS: usize = 15;
/// Excel treats 1900 as a leap year, so programs disagree about earlier dates.
const MIN_DATE: NaiveDate = NaiveDate::from_ymd_opt(1900, 3, 1).expect("a date");
/// The ZIP compression level that Excel uses. The default, 6, is much slower and barely reduces the file size.
const COMPRESSION_LEVEL: u8 = 3;

const FORMAT_HINT: &str = "export to .csv or .jsonl instead";

pub(super) fn check_row_count(row_count: u64) -> anyhow::Result<()> {
    let limit = HumanCount(MAX_ROWS);
    ensure!(
        row_count <= MAX_ROWS,
        "a sheet holds at most {limit} rows below its header; {FORMAT_HINT}"
    );
    Ok(())
}

pub(super) fn write_workbook(
    columns: &Columns,
    rows: impl Iterator<Item = Row>,
    file: &File,
    temp_directory: &Path,
) -> anyhow::Result<()> {
    let (mut workbook, styles) = (Workbook::new(), Styles::new());
    // Rows are buffered in an anonymous file. It is created in `temp_directory`, since the system's temporary directory
    // may be RAM-backed.
    let sheet = workbook.set_tempdir(temp_directory)?.add_worksheet_with_constant_memory()?;
    sheet.set_freeze_panes(1, 0)?;
    for (column, column_index) in columns.iter().zip(0..) {
        sheet.set_column_width(column_index, get_column_width(column))?;
        sheet.write_string_with_format(0, column_index, &column.name, &styles.header)?;
    }
    for (row, row_number) in rows.zip(1u32..) {
        check_row_count(row_number.into())?;
        if row.iter().all(Value::is_null) {
            sheet.write_blank(row_number, 0, &styles.null_row)?;
        }
        for ((value, column), column_index) in row.into_iter().zip(columns.iter()).zip(0..) {
            write_cell(sheet, row_number, column_index, value, &styles).map_err(|error| match error {
                XlsxError::MaxStringLengthExceeded => anyhow!(
                    "row {row_number}, column `{}`: a cell holds at most 32,767 characters; {FORMAT_HINT}",
                    column.name
                ),
                error => error.into(),
            })?;
        }
    }
    let mut writer = BufWriter::new(file);
    workbook.set_zip_compression_level(COMPRESSION_LEVEL).save_to_writer(&mut writer)?;
    writer.into_inner().map_err(|error| error.into_error())?;
    Ok(())
}

/// Returns the width in characters. Excel shows `###` for a date or a number that does not fit.
fn get_column_width(column: &Column) -> f64 {
    let value_width = match column.kind {
        Type::Uuid => 37,
        Type::Timestamp | Type::Instant => 23,
        Type::Bool | Type::Date | Type::Time => 11,
        _ => MAX_DIGITS + 3,
    };
    (column.name.chars().count() + 2).clamp(value_width, 60) as f64
}

struct Styles {
    header: Format,
    /// Keeps the value as text even when its cell is edited.
    quoted_text: Format,
    blank_text: Format,
    null_row: Format,
    /// Indexed by the number of decimal places.
    numbers: Vec<Format>,
    date: Format,
    time: Format,
    timestamp: Format,
}

impl Styles {
    fn new() -> Self {
        let build_format = |pattern: &str| Format::new().set_num_format(pattern);
        let build_number_format = |scale: usize| build_format(&format!("{:.scale$}", 0.0));
        Self {
            header: Format::new().set_bold().set_quote_prefix(),
            quoted_text: Format::new().set_quote_prefix(),
            blank_text: build_format(BLANK_TEXT_FORMAT),
            null_row: build_format(NULL_ROW_FORMAT),
            numbers: (0..=MAX_DIGITS).map(build_number_format).collect(),
            date: build_format("yyyy-mm-dd"),
            time: build_format("hh:mm:ss"),
            timestamp: build_format("yyyy-mm-dd hh:mm:ss"),
        }
    }

    /// Returns the number and its style, or `None` if Excel would lose any of `digits`.
    fn parse_exact_number(&self, digits: &str) -> Option<(f64, &Format)> {
        let scale = digits.split_once('.').map_or(0, |(_, fraction)| fraction.len());
        let is_exact = digits.trim_start_matches(['-', '0']).replace('.', "").len() <= MAX_DIGITS;
        Some((digits.parse().ok()?, self.numbers.get(scale).filter(|_| is_exact)?))
    }
}

fn write_cell(
    sheet: &mut Worksheet,
    row_index: u32,
    column_index: u16,
    value: Value,
    styles: &Styles,
) -> Result<(), XlsxError> {
    let is_supported_date = |date: NaiveDate| date >= MIN_DATE && date.year() <= 9999;
    match value {
        Value::Null => return Ok(()),
        Value::Bool(value) => sheet.write_boolean(row_index, column_index, value),
        Value::Float(number) if number.is_normal() || number == 0.0 => {
            sheet.write_number(row_index, column_index, number)
        }
        Value::Integer(_) | Value::Decimal(_)
            if let Some((number, style)) = styles.parse_exact_number(&value.to_string()) =>
        {
            sheet.write_number_with_format(row_index, column_index, number, style)
        }
        Value::Date(date) if is_supported_date(date) => {
            sheet.write_datetime_with_format(row_index, column_index, date, &styles.date)
        }
        Value::Time(time) if time.nanosecond() == 0 => {
            sheet.write_datetime_with_format(row_index, column_index, time, &styles.time)
        }
        Value::Timestamp(timestamp)
            if is_supported_date(timestamp.date()) && timestamp.nanosecond() == 0 =>
        {
            sheet.write_datetime_with_format(row_index, column_index, timestamp, &styles.timestamp)
        }
        _ => match value.to_string() {
            text if text.trim().is_empty() => {
                sheet.write_string_with_format(row_index, column_index, text, &styles.blank_text)
            }
            text if looks_like_formula(&text) => {
                sheet.write_string_with_format(row_index, column_index, text, &styles.quoted_text)
            }
            text => sheet.write_string(row_index, column_index, text),
        },
    }
    .map(drop)
}
