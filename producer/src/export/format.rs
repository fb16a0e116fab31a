//! Export formats, selected by file extension.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Columns, Row, Value};
use chunkline_file::csv;
use chunkline_file::format::{Extension, Format as FileFormat};
use flate2::Compression;
use flate2::write::GzEncoder;

use super::xlsx;

#[derive(Clone, Copy)]
pub(super) enum Format {
    Plain(LineFormat),
    Gzipped(LineFormat),
    Xlsx,
}

#[derive(Clone, Copy)]
pub(super) enum LineFormat {
    Delimited(char),
    Json,
}

impl Format {
    pub fn from_path(path: &Path) -> Result<Self> {
        let extension = Extension::from_path(path);
        let line_format = match extension.get_export_format() {
            Some(FileFormat::Csv) => LineFormat::Delimited(','),
            Some(FileFormat::Tsv) => LineFormat::Delimited('\t'),
            Some(FileFormat::JsonLines) => LineFormat::Json,
            Some(FileFormat::Xlsx) if !extension.is_gzipped => return Ok(Self::Xlsx),
            _ => {
                return Err(Error::fatal(
                    "the name must end in .xlsx, or in .csv, .tsv or .jsonl with or without .gz",
                )
                .with_code("export_unknown_extension"));
            }
        };
        Ok(if extension.is_gzipped { Self::Gzipped(line_format) } else { Self::Plain(line_format) })
    }

    pub fn check_row_count(self, row_count: u64) -> anyhow::Result<()> {
        if matches!(self, Self::Xlsx) { xlsx::check_row_count(row_count) } else { Ok(()) }
    }

    pub fn write_file(
        self,
        columns: &Columns,
        batches: impl Iterator<Item = Vec<Row>>,
        file: &File,
        temp_directory: &Path,
    ) -> anyhow::Result<()> {
        match self {
            Self::Plain(line_format) => line_format.write_lines(columns, batches, file)?,
            Self::Gzipped(line_format) => {
                let mut encoder = GzEncoder::new(file, Compression::default());
                line_format.write_lines(columns, batches, &mut encoder)?;
                encoder.finish()?;
            }
            Self::Xlsx => xlsx::write_workbook(columns, batches.flatten(), file, temp_directory)?,
        }
        Ok(())
    }
}

impl LineFormat {
    fn write_lines(
        self,
        columns: &Columns,
        batches: impl Iterator<Item = Vec<Row>>,
        writer: impl Write,
    ) -> io::Result<()> {
        let column_names = Vec::from_iter(columns.names());
        match self {
            Self::Delimited(delimiter) => {
                write_delimited(&column_names, delimiter, batches, writer)
            }
            Self::Json => write_json_lines(&column_names, batches, writer),
        }
    }
}

fn write_delimited(
    column_names: &[&str],
    delimiter: char,
    batches: impl Iterator<Item = Vec<Row>>,
    mut writer: impl Write,
) -> io::Result<()> {
    writer.write_all(csv::format_header(column_names, delimiter).as_bytes())?;
    let mut text = String::new();
    for batch in batches {
        text.clear();
        batch.iter().for_each(|row| csv::append_row(row, delimiter, &mut text));
        writer.write_all(text.as_bytes())?;
    }
    Ok(())
}

fn write_json_lines(
    column_names: &[&str],
    batches: impl Iterator<Item = Vec<Row>>,
    mut writer: impl Write,
) -> io::Result<()> {
    // For each column, the JSON text that precedes its value: `{"name":` for the first, `,"name":` for the others.
    let separators = std::iter::once('{').chain(std::iter::repeat(','));
    let prefixes = separators
        .zip(column_names)
        .map(|(separator, name)| format!("{separator}{}:", Value::from(*name).to_json()));
    let (prefixes, mut json) = (Vec::from_iter(prefixes), Vec::new());
    for batch in batches {
        json.clear();
        for row in &batch {
            for (prefix, value) in prefixes.iter().zip(row) {
                json.extend(prefix.as_bytes());
                value.write_json(&mut json);
            }
            json.extend(b"}\n");
        }
        writer.write_all(&json)?;
    }
    Ok(())
}
