//! Reads one sheet of a workbook as records. Parsing the XML is slow and needs the shared string table in memory, so
//! the records are parsed once and stored in a temporary file, the [`Spool`].

mod cells;
mod extensions;
mod number_format;
mod package;
mod spool;

use std::fs::File;
use std::io::BufReader;

use calamine::{DataRef, DataType, Reader, SheetType, SheetVisible, Xlsx, XlsxError};
use chunkline_core::error::{Result, format_name_suggestion};
use chunkline_core::item::find_name;
use itertools::Itertools;

pub(super) use spool::Spool;

use crate::dates::DateSystem;
use crate::header::{FileDialect, Header, HeaderCandidate, generate_column_names};
use crate::input::Input;
use crate::options::Options;
use crate::record::{
    FieldKind, MAX_FIELDS, MAX_RECORD_BYTES, Record, format_field_count_error,
    format_record_size_error, normalize_name,
};
use cells::CellStyle;
use spool::SpoolWriter;

/// The maximum number of non-empty cells to search for an expected column name. It covers a title row and a header row.
const MAX_SAMPLE_CELLS: usize = 2 * MAX_FIELDS;

const MISSING_RESULT_MESSAGE: &str =
    "the formula was saved with no result; open the workbook in a spreadsheet and save it";

pub(super) fn read_workbook(input: &Input, options: &Options) -> Result<(Spool, Header)> {
    let (file, has_formulas) = package::open_archive(input)?;
    let book =
        Xlsx::new(file).map_err(|cause| package::create_invalid_workbook_error(input, cause))?;
    let mut workbook = Workbook { input, reader: book };
    let sheet = match &options.sheet {
        Some(name) => workbook.find_sheet(name)?,
        None => workbook.select_sheet(options)?,
    };
    let uncomputed_cells = match has_formulas {
        true => workbook
            .find_uncomputed_formulas(&sheet)
            .map_err(|cause| package::create_invalid_workbook_error(input, cause))?,
        false => Vec::new(),
    };
    let spool = workbook.spool_sheet(&sheet, &uncomputed_cells)?;

    let date_system = Some(DateSystem { is_1904: workbook.reader.has_1904_epoch() });
    let file_dialect = FileDialect { is_ragged: true, date_system, ..FileDialect::default() };
    let candidate = HeaderCandidate::read(&mut spool.open_records(), 1, options);
    let mut header = candidate.into_header(input, options, |_, _| file_dialect)?;
    if !options.has_header() && options.get_column_names().is_none() {
        header.names = generate_column_names(spool.max_field_count);
    }
    header.names.resize(spool.max_field_count.max(header.names.len()), String::new());
    Ok((spool, header))
}

/// Ranks sheets for selection when the job does not set `sheet`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum SheetScore {
    Empty,
    NonEmpty,
    HasExpectedName,
}

struct Workbook<'a> {
    input: &'a Input,
    reader: Xlsx<BufReader<File>>,
}

impl Workbook<'_> {
    fn find_sheet(&self, requested_name: &str) -> Result<String> {
        let sheets = self.reader.sheet_names();
        let names = sheets.iter().map(|name| name.trim());
        let index = find_name(requested_name.trim(), names.clone())?.ok_or_else(|| {
            self.input.create_file_error(format!(
                "there is no sheet `{requested_name}`; {}",
                format_name_suggestion(requested_name, names)
            ))
        })?;
        Ok(sheets[index].clone())
    }

    fn select_sheet(&mut self, options: &Options) -> Result<String> {
        let expected_names =
            options.list_expected_headers().into_iter().map(normalize_name).collect_vec();
        let mut sheets = Vec::new();
        for sheet in self.reader.sheets_metadata().to_vec() {
            if sheet.typ == SheetType::WorkSheet && sheet.visible == SheetVisible::Visible {
                let score = self.score_sheet(&sheet.name, &expected_names);
                sheets.push((
                    sheet.name,
                    score.map_err(|error| {
                        package::create_invalid_workbook_error(self.input, error)
                    })?,
                ));
            }
        }
        sheets.retain(|(_, score)| *score > SheetScore::Empty);
        let best_sheets = sheets.into_iter().max_set_by_key(|(_, score)| *score);
        let names = best_sheets.into_iter().map(|(name, _)| name).collect_vec();
        match &names[..] {
            [] => Err(self.input.create_file_error("the workbook has no visible sheet with data")),
            [only_sheet] => Ok(only_sheet.clone()),
            [first, ..] => Err(self.input.create_file_error(format!(
                "the workbook has the sheets `{}`; name one, such as `sheet = {first:?}`",
                names.iter().format("`, `")
            ))),
        }
    }

    fn score_sheet(
        &mut self,
        sheet: &str,
        expected_names: &[String],
    ) -> Result<SheetScore, XlsxError> {
        let (mut cells, mut non_empty_count) = (self.reader.worksheet_cells_reader(sheet)?, 0);
        while non_empty_count < if expected_names.is_empty() { 1 } else { MAX_SAMPLE_CELLS }
            && let Some(cell) = cells.next_cell_with_formula_metadata()?
        {
            if cell
                .value
                .as_string()
                .is_some_and(|text| expected_names.contains(&normalize_name(&text)))
            {
                return Ok(SheetScore::HasExpectedName);
            }
            non_empty_count += usize::from(cell.value != DataRef::Empty || cell.formula.is_some());
        }
        Ok(if non_empty_count == 0 { SheetScore::Empty } else { SheetScore::NonEmpty })
    }

    /// Returns the sorted coordinates of formulas without a cached result, which would otherwise be read as empty
    /// cells. calamine returns either a cell's formula or its style in one pass, so this is a separate pass.
    fn find_uncomputed_formulas(&mut self, sheet: &str) -> Result<Vec<(u32, u32)>, XlsxError> {
        let (mut cells, mut coordinates) = (self.reader.worksheet_cells_reader(sheet)?, Vec::new());
        while let Some(cell) = cells.next_cell_with_formula_metadata()? {
            if cell.value == DataRef::Empty && cell.formula.is_some() {
                coordinates.push(cell.pos);
            }
        }
        coordinates.sort_unstable();
        Ok(coordinates)
    }

    fn spool_sheet(&mut self, sheet: &str, uncomputed_cells: &[(u32, u32)]) -> Result<Spool> {
        let (input, is_1904) = (self.input, self.reader.has_1904_epoch());
        let convert_error = |cause| package::create_invalid_workbook_error(input, cause);
        let mut cells = self.reader.worksheet_cells_reader(sheet).map_err(convert_error)?;
        let styles = cells.styles().iter().map(CellStyle::new).collect_vec();
        let (mut writer, mut record) = (SpoolWriter::new(input)?, Record::default());

        while let Some((cell, style)) = cells.next_cell_with_style_id().map_err(convert_error)? {
            let coordinates = cell.get_position();
            let (text, field_kind) = match uncomputed_cells.binary_search(&coordinates) {
                Ok(_) => (MISSING_RESULT_MESSAGE.into(), FieldKind::Error),
                Err(_) => cells::format_cell(cell.get_value(), styles.get(style), is_1904),
            };
            if text.is_empty() && field_kind == FieldKind::Bare {
                continue;
            }
            let (line, index) = (i64::from(coordinates.0) + 1, coordinates.1 as usize);
            if (line, index) < (record.line, record.len()) {
                return Err(package::create_invalid_workbook_error(
                    input,
                    "its cells are out of order",
                ));
            }
            if index >= MAX_FIELDS {
                return Err(input.create_line_error(line, format_field_count_error()));
            }
            if line > record.line {
                writer.write_record(&record)?;
                record.reset(line);
                record.is_bold = true;
            }
            record.is_bold &= styles.get(style).is_some_and(|style| style.is_bold);
            (record.len()..index).for_each(|_| record.push("", FieldKind::Bare));
            record.push(&text, field_kind);
            if record.text.len() > MAX_RECORD_BYTES {
                return Err(input.create_line_error(line, format_record_size_error()));
            }
        }
        writer.write_record(&record)?;
        writer.finish()
    }
}
