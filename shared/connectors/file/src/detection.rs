//! Detects the [`Dialect`] and [`FileDialect`] of delimited text from its first records.

use chunkline_core::error::Result;
use itertools::Itertools;

use crate::csv;
use crate::delimited::{DELIMITERS, DelimitedReader, is_needlessly_quoted};
use crate::dialect::{Dialect, Quote};
use crate::format::Format;
use crate::header::{FileDialect, Header, HeaderCandidate};
use crate::input::Input;
use crate::lines::LineReader;
use crate::options::Options;
use crate::quoting::detect_quoting;
use crate::record::{FieldKind, Record};

/// The start of the file, parsed with one dialect.
struct DialectCandidate {
    dialect: Dialect,
    header_candidate: HeaderCandidate,
    is_exported: bool,
}

pub(crate) fn detect_dialect(input: &Input, options: &Options) -> Result<(Dialect, Header)> {
    let declared_delimiter = read_declared_delimiter(input)?;
    let explicit_delimiter =
        options.delimiter.as_ref().map(|symbol| symbol.get_ref().0).or(declared_delimiter);
    let fixed_delimiter = explicit_delimiter.or((input.format == Format::Tsv).then_some(b'\t'));
    let evaluate_dialect = |dialect| -> Result<DialectCandidate> {
        let mut records = DelimitedReader::new(input, dialect)?;
        let candidate = HeaderCandidate::read(
            &mut records,
            1 + i64::from(declared_delimiter.is_some()),
            options,
        );
        Ok(DialectCandidate {
            dialect,
            header_candidate: candidate,
            is_exported: records.is_exported,
        })
    };
    let quote = options.quote.unwrap_or(Quote::Enabled(true)).to_byte();
    let escape = options.escape.as_ref().map(|symbol| symbol.get_ref().0);
    let delimiters =
        if fixed_delimiter.is_some() { fixed_delimiter.as_slice() } else { DELIMITERS };
    let candidates =
        delimiters.iter().map(|&delimiter| evaluate_dialect(Dialect { delimiter, quote, escape }));
    let mut best_candidate = select_dialect(candidates.collect::<Result<_>>()?, input, options)?;

    let has_tabs = best_candidate.dialect.delimiter == b'\t'
        && (fixed_delimiter.is_some() || best_candidate.header_candidate.is_table());
    if has_tabs
        && options.quote.is_none()
        && escape.is_none()
        && !options.multiline
        && !detect_quoting(
            input,
            best_candidate.dialect,
            best_candidate.header_candidate.get_header_line(),
        )?
    {
        best_candidate = evaluate_dialect(Dialect { quote: None, ..best_candidate.dialect })?;
    }
    if input.format == Format::Tsv && explicit_delimiter.is_none() {
        best_candidate.header_candidate.check_delimiter(input)?;
    }

    let DialectCandidate { dialect, header_candidate: candidate, is_exported } = best_candidate;
    let mut header = candidate.into_header(input, options, |header, records_below| {
        // A single-column file in which every field is quoted has the same header as an export, so the records must
        // also have no redundant quotes.
        let is_exported = is_exported
            && header.is_some_and(|header| header.line == 1)
            && !records_below.iter().any(has_redundant_quotes);
        let first_record =
            header.or(records_below.first()).filter(|first_record| first_record.len() > 1);
        FileDialect {
            is_exported,
            has_semicolons: dialect.delimiter == b';' && first_record.is_some(),
            has_space_after_delimiter: first_record.is_some_and(|first_record| {
                first_record.fields().skip(1).all(|field| field.starts_with(' '))
            }),
            is_always_quoted: !is_exported && is_always_quoted(header, records_below),
            ..FileDialect::default()
        }
    })?;
    if header.file_dialect.is_exported {
        header.names.iter_mut().for_each(|name| *name = csv::unescape_formula(name).to_owned());
    }
    Ok((dialect, header))
}

/// Returns the first candidate with the highest score. A tie is an error if the file has several columns and no header,
/// because a wrong delimiter would then go undetected.
fn select_dialect(
    candidates: Vec<DialectCandidate>,
    input: &Input,
    options: &Options,
) -> Result<DialectCandidate> {
    let mut best_candidates = candidates.into_iter().max_set_by_key(|dialect_candidate| {
        (dialect_candidate.is_exported, dialect_candidate.header_candidate.compute_score())
    });
    if let [first, second, ..] = &best_candidates[..]
        && !options.has_header()
        && first.header_candidate.is_table()
    {
        let [first, second] =
            [first, second].map(|candidate| char::from(candidate.dialect.delimiter).to_string());
        return Err(input.create_file_error(format!(
            "the delimiter is ambiguous; set `delimiter = {first:?}` or `delimiter = {second:?}`"
        )));
    }
    Ok(best_candidates.swap_remove(0))
}

/// Returns the delimiter that Excel's `sep=;` line declares, if the file starts with one.
fn read_declared_delimiter(input: &Input) -> Result<Option<u8>> {
    let mut line = String::new();
    LineReader::new(input)?.append_line(&mut line, "\"sep=;\"".len())?;
    let line = line.trim_matches('"').to_ascii_lowercase();
    Ok(match line.strip_prefix("sep=").map(str::as_bytes) {
        Some(&[delimiter]) => Some(delimiter),
        _ => None,
    })
}

fn has_redundant_quotes(record: &Record) -> bool {
    (0..record.len()).any(|index| is_needlessly_quoted(record, index))
}

fn is_always_quoted(header: Option<&Record>, records_below: &[Record]) -> bool {
    let has_only_quoted_fields = |record: &Record| {
        (0..record.len()).all(|index| record.field_kind(index) == FieldKind::Quoted)
    };
    header.is_some_and(has_redundant_quotes)
        || records_below.iter().all(has_only_quoted_fields)
            && records_below.iter().any(has_redundant_quotes)
}
