//! Maps the columns of a file to the fields of an item, and converts their values.

use chunkline_core::error::{Result, format_name_suggestion};
use chunkline_core::item::{Column, Columns, Row, Type, find_name, new_row};
use chunkline_job::{ConfigTable, Spanned};
use itertools::Itertools;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::dates::DateParser;
use crate::format::Format;
use crate::header::{Header, compute_median};
use crate::input::Input;
use crate::layout::Layout;
use crate::numbers::{NumberFormat, SeparatorStats};
use crate::options::Options;
use crate::record::{FieldKind, Record, is_blank, normalize_name, normalize_whitespace};
use crate::values::{ValueParser, is_common_null_marker};

pub(crate) struct FieldMapper {
    columns: Columns,
    /// For each of `columns`, the index of its field in a record.
    field_indexes: Vec<usize>,
    header_names: Vec<String>,
    /// A record has `min_field_count` to `max_field_count` fields, because trailing unnamed columns may be omitted.
    min_field_count: usize,
    max_field_count: usize,
    /// The indexes of unnamed columns. A value in one of them is an error, because it would not be read.
    unnamed_indexes: Vec<usize>,
    /// The hash of each selected column's header, so that the same text under another header has a different digest.
    hash_seeds: Vec<u64>,
    /// The indexes of the numeric columns.
    numeric_indexes: Vec<usize>,
    parser: ValueParser,
}

impl FieldMapper {
    pub fn new(layout: &Layout, options: &Options, settings: &ConfigTable) -> Result<Self> {
        let Layout { input, header, .. } = layout;
        let (file_dialect, sample) = (header.file_dialect, &header.sample);
        let (indexes, columns) = select_columns(input, header, options, settings)?;
        let headers = header.names.clone();
        // Some programs write a trailing delimiter on every line except the header.
        let max_field_count = headers.len().max(compute_median(sample.iter().map(Record::len)));
        let is_unnamed = |index: &usize| match headers.get(*index) {
            Some(name) => name.is_empty() && options.columns.is_none(),
            None => true,
        };
        let numeric_indexes = (indexes.iter().zip(columns.iter()))
            .filter_map(|(&index, column)| column.kind.is_number().then_some(index));
        let last_named_index = headers.iter().rposition(|name| !name.is_empty());
        Ok(Self {
            min_field_count: last_named_index
                .filter(|_| !file_dialect.is_ragged)
                .map_or(0, |last_index| last_index + 1),
            max_field_count,
            unnamed_indexes: (0..max_field_count).filter(is_unnamed).collect(),
            hash_seeds: indexes
                .iter()
                .map(|&index| xxh3_64(normalize_name(&headers[index]).as_bytes()))
                .collect(),
            numeric_indexes: numeric_indexes.collect(),
            parser: ValueParser {
                file_dialect,
                number_format: NumberFormat::Unknown,
                null_values: options.null_values.0.clone(),
                date_parser: DateParser {
                    order: options.date_order,
                    zone: options.time_zone,
                    system: file_dialect.date_system.or(options.date_system),
                },
            },
            columns,
            field_indexes: indexes,
            header_names: headers,
        })
    }

    pub fn columns(&self) -> &Columns {
        &self.columns
    }

    pub fn collect_separator_stats(&self, record: &Record, stats: &mut SeparatorStats) {
        for &index in &self.numeric_indexes {
            if matches!(
                record.field_kind(index),
                FieldKind::Bare | FieldKind::Quoted | FieldKind::String
            ) {
                stats.add_number(record.field(index));
            }
        }
    }

    /// Selects the number format from `stats`, which must cover the whole file.
    pub fn resolve_number_format(&mut self, stats: &SeparatorStats, options: &Options) {
        let has_semicolons = self.parser.file_dialect.has_semicolons;
        self.parser.number_format = NumberFormat::new(options.decimal_mark, has_semicolons, stats);
    }

    /// Hashes the line number of `record` and the text of its selected fields. Field order and empty fields do not
    /// affect the hash, because fixing one line of JSON may move or add a column for all other lines.
    pub fn compute_digest(&self, record: &Record) -> u64 {
        let mut sum = 0u64;
        for (&index, &seed) in self.field_indexes.iter().zip(&self.hash_seeds) {
            let text = record.field(index);
            sum = sum.wrapping_add(match text {
                "" if record.field_kind(index) != FieldKind::String => 0,
                _ if record.extra_line_count == 0 => xxh3_64_with_seed(text.as_bytes(), seed),
                _ => {
                    let normalized_text = text.replace("\r\n", "\n").replace('\r', "\n");
                    xxh3_64_with_seed(normalized_text.as_bytes(), seed)
                }
            });
        }
        xxh3_64([sum.to_le_bytes(), record.line.to_le_bytes()].as_flattened())
    }

    pub fn parse_row(&self, record: &Record) -> Result<Row, String> {
        self.validate_record(record)?;
        let mut row = new_row(self.field_indexes.len());
        for (&index, column) in self.field_indexes.iter().zip(self.columns.iter()) {
            let text = record.field(index);
            match self.parser.parse_field(text, record.field_kind(index), column.kind) {
                Ok(value) => row.push(value),
                Err(_) if let Some(value) = self.parser.parse_special_value(text, column.kind) => {
                    row.push(value)
                }
                Err(error) => {
                    let hint = match is_common_null_marker(text.trim()) {
                        true => {
                            format!("; if it means null, set `null_values = ['{}']`", text.trim())
                        }
                        false => String::new(),
                    };
                    return Err(format!("column `{}`: {error}{hint}", self.header_names[index]));
                }
            }
        }
        Ok(row)
    }

    pub fn validate_record(&self, record: &Record) -> Result<(), String> {
        if let Some(error) = &record.error {
            return Err(error.clone());
        }
        let describe_counts = || {
            format!("the header has {} fields and this line {}", self.min_field_count, record.len())
        };
        if record.len() < self.min_field_count {
            let missing_name =
                self.header_names[record.len()..].iter().find(|name| !name.is_empty());
            let missing_name = missing_name.map_or("", String::as_str);
            return Err(format!(
                "{}; add the rest, from `{missing_name}` on, even if empty",
                describe_counts()
            ));
        }
        let mut unnamed_indexes =
            self.unnamed_indexes.iter().take_while(|&&index| index < record.len());
        match unnamed_indexes.find(|&&index| !is_blank(record.field(index))) {
            Some(&index)
                if index < self.header_names.len() && record.len() <= self.max_field_count =>
            {
                Err(format!(
                    "column {} has a value but no name; name it in the header, or select the \
                     others with `columns`",
                    index + 1
                ))
            }
            None if record.len() <= self.max_field_count => Ok(()),
            _ => Err(format!(
                "{}; put a value that holds the delimiter in quotes",
                describe_counts()
            )),
        }
    }
}

/// Returns two parallel lists: the field index of each selected column in a record, and the selected columns.
fn select_columns(
    input: &Input,
    header: &Header,
    options: &Options,
    settings: &ConfigTable,
) -> Result<(Vec<usize>, Columns)> {
    let resolve_column = |(field, name): &(Spanned<String>, Spanned<String>)| {
        let index = find_column(input, header, name.get_ref());
        let index = index.map_err(|error| settings.error(name, error))?;
        Ok((index, create_column(header, index, field.get_ref())))
    };
    let (indexes, columns) = match &options.columns {
        None => select_all_columns(input, header)?,
        Some(selection) if selection.get_ref().0.is_empty() => {
            return Err(settings.error(selection, "name a column, or remove `columns`"));
        }
        Some(selection) => {
            selection.get_ref().0.iter().map(resolve_column).collect::<Result<_>>()?
        }
    };
    let mut columns = Columns(columns);
    for (field, kind) in &options.types.0 {
        let index = match options.columns {
            Some(_) => columns.position(field.get_ref()),
            None => find_column(input, header, field.get_ref())
                .map(|field_index| indexes.partition_point(|&index| index < field_index)),
        };
        columns.0[index.map_err(|error| settings.error(field, error))?].kind = *kind;
    }
    Ok((indexes, columns))
}

fn select_all_columns(input: &Input, header: &Header) -> Result<(Vec<usize>, Vec<Column>)> {
    let named_columns = header.names.iter().enumerate().filter(|(_, name)| !name.is_empty());
    if let Some(name) = named_columns.clone().map(|(_, name)| name).duplicates().next() {
        let message = format!(
            "two columns are named `{name}`; rename one, or select the others with `columns`"
        );
        return Err(input.create_line_error(header.line, message));
    }
    Ok(named_columns.map(|(index, name)| (index, create_column(header, index, name))).collect())
}

fn create_column(header: &Header, index: usize, name: &str) -> Column {
    Column::new(name, header.column_types.get(index).copied().unwrap_or(Type::Text))
}

fn find_column(input: &Input, header: &Header, name: &str) -> Result<usize> {
    let names = header.names.iter().map(String::as_str);
    let column_index = find_name(&normalize_whitespace(name), names.clone());
    let column_index = column_index
        .map(|column_index| column_index.filter(|&index| !header.names[index].is_empty()));
    column_index.map_err(|error| input.create_line_error(header.line, error))?.ok_or_else(|| {
        let hint = format_name_suggestion(name, names.filter(|name| !name.is_empty()));
        let description = match input.format {
            Format::JsonLines => "no line has the key",
            _ => "the header has no column",
        };
        input.create_line_error(header.line, format!("{description} `{name}`; {hint}"))
    })
}
