//! Classifies a record as a header or as data by its content, when the job does not specify the header.

use std::collections::HashSet;

use chunkline_core::item::{Type, Value};
use itertools::Itertools;

use crate::record::{Record, normalize_name};
use crate::values::is_common_null_marker;

/// Words that name a column and are rarely values. `is_unambiguous_name` also accepts a last word of `id` or `name`.
const UNAMBIGUOUS_NAMES: &str = "id name firstname lastname surname username category description amount \
    quantity qty sku url title author artist album genre price date city status address currency language \
    latitude longitude 이름 성명 주소 코드 번호";

/// Words that often name a column but can also be values, such as the music genre `Country` or the channel `Email`.
const COMMON_NAMES: &str = "key code value text label comment comments note notes type country email subject \
    body message question answer prompt capital continent state province region district town street phone \
    company department team role product item brand color colour size tag tags source target location \
    도시 지역 내용 제목";

/// Placeholders that a record may have instead of a number or a date.
const PLACEHOLDER_VALUES: &str =
    "unknown missing pending free other never nil undefined tba tbc tbd n.a.";

/// The lexical class of a field. A column name usually compares lower than its values: `Text` < `Code` < `Numeric`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum FieldClass {
    Text,
    /// An identifier such as `A-1`, an email address or a URL.
    Code,
    /// A number, date or time in any format without letters.
    Numeric,
}

/// Returns `None` for a missing value.
fn classify_field(field: &str) -> Option<FieldClass> {
    let field = field.trim();
    if field.is_empty() || is_common_null_marker(field) {
        return None;
    }
    let is_list = field.contains([';', '|', '\t']) || field.matches(',').count() > 1;
    let has_digit = field.contains(|character: char| character.is_ascii_digit());
    let is_word = !field.contains([' ', ',']);
    Some(match is_list {
        false if has_digit && !field.contains(char::is_alphabetic) => FieldClass::Numeric,
        false if is_word && (has_digit || field.contains('@') || field.contains("://")) => {
            FieldClass::Code
        }
        _ => FieldClass::Text,
    })
}

/// The median class of the values at `index`.
fn classify_column(records: &[Record], index: usize) -> Option<FieldClass> {
    let classes = records.iter().filter_map(|record| classify_field(record.field(index)));
    let classes = classes.sorted().collect_vec();
    classes.get(classes.len() / 2).copied()
}

/// Returns the class of each non-null field of `record`, paired with the class of its column in `records_below`.
fn pair_classes(
    record: &Record,
    records_below: &[Record],
) -> impl Iterator<Item = (FieldClass, FieldClass)> {
    let classes = record.fields().map(classify_field).enumerate();
    classes.filter_map(|(index, class)| class.zip(classify_column(records_below, index)))
}

/// Whether `record` has a number, date or code in a column of `records_below` that holds such values.
pub(crate) fn resembles_records(record: &Record, records_below: &[Record]) -> bool {
    pair_classes(record, records_below).any(|(field_class, column_class)| {
        field_class > FieldClass::Text && field_class == column_class
    })
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RecordClass {
    Header,
    Record,
    Unknown,
}

/// Classifies `record` by comparing it with `records_below`.
pub(crate) fn classify_record(record: &Record, records_below: &[Record]) -> RecordClass {
    if record.is_bold && records_below.first().is_none_or(|next_record| !next_record.is_bold) {
        RecordClass::Header
    } else if record.fields().any(is_number_or_date)
        || resembles_records(record, records_below)
        || (records_below.is_empty() && record.fields().any(is_numeric))
    {
        RecordClass::Record
    } else if (0..record.len()).any(|index| is_above_typed_values(record, records_below, index))
        || (has_column_names(record) && !has_recurring_field(record, records_below))
        || is_lowercase_name_above_capitalized_values(record, records_below)
    {
        RecordClass::Header
    } else {
        RecordClass::Unknown
    }
}

/// Whether the field at `index` has a lower class than its column, and is not one of that column's values.
fn is_above_typed_values(record: &Record, records_below: &[Record], index: usize) -> bool {
    let field = record.field(index);
    let Some((field_class, column_class)) =
        classify_field(field).zip(classify_column(records_below, index))
    else {
        return false;
    };
    let values = skip_repeated_headers(record, records_below)
        .map(|other_record| other_record.field(index))
        .collect_vec();
    // A column can mix `Text` and `Code` values, such as `alice` and `bob42`. So above a `Code` column, `field` counts
    // as a header only if both conditions hold:
    // - No value has the same class as `field`.
    // - `field` is an unambiguous name, or some value is an email address or a URL.
    let is_address = |value: &&str| value.contains('@') || value.contains("://");
    let are_values_typed = column_class == FieldClass::Numeric
        || (values.iter().all(|value| classify_field(value) != Some(field_class))
            && (is_unambiguous_name(field) || values.iter().any(is_address)));
    field_class < column_class
        && are_values_typed
        && !is_in_word_list(field, PLACEHOLDER_VALUES)
        && !values.iter().any(|value| value.trim() == field.trim())
}

/// Whether a field of `record` is also a value in any column of `records_below`, which suggests that it is a value
/// itself.
fn has_recurring_field(record: &Record, records_below: &[Record]) -> bool {
    let names: HashSet<_> =
        record.fields().map(str::trim).filter(|name| !name.is_empty()).collect();
    skip_repeated_headers(record, records_below)
        .flat_map(Record::fields)
        .any(|value| names.contains(value.trim()))
}

/// Returns the `records_below` that differ from `header`, because concatenated files repeat their header. If `header`
/// has a single field, a repetition may be an ordinary value, so no record is skipped.
fn skip_repeated_headers<'a>(
    header: &'a Record,
    records_below: &'a [Record],
) -> impl Iterator<Item = &'a Record> {
    records_below
        .iter()
        .filter(|other_record| header.len() == 1 || !other_record.fields().eq(header.fields()))
}

/// Whether the distinct fields of `record` score at least 3, where an unambiguous name scores 2 and a name in
/// [`COMMON_NAMES`] scores 1. One match is not enough, because any word can also be a value.
fn has_column_names(record: &Record) -> bool {
    let names = record.fields().map(normalize_name).unique().collect_vec();
    let unambiguous_count = names.iter().filter(|name| is_unambiguous_name(name)).count();
    let common_count = names.iter().filter(|name| is_in_word_list(name, COMMON_NAMES)).count();
    2 * unambiguous_count + common_count >= 3
}

/// Whether `record` is one unambiguous column name, singular or plural, in lower case, and each of `records_below`
/// starts with a capital letter. A data value is unlikely to be both such a word and the only one in lower case.
fn is_lowercase_name_above_capitalized_values(record: &Record, records_below: &[Record]) -> bool {
    let name = record.field(0);
    record.len() == 1
        && name.chars().all(is_identifier_character)
        && (is_unambiguous_name(name) || name.strip_suffix('s').is_some_and(is_unambiguous_name))
        && !records_below.is_empty()
        && records_below
            .iter()
            .all(|other_record| other_record.field(0).starts_with(char::is_uppercase))
}

fn is_unambiguous_name(field: &str) -> bool {
    let last_word = field.trim().rsplit([' ', '_', '-']).next().unwrap_or_default();
    is_in_word_list(field, UNAMBIGUOUS_NAMES) || is_in_word_list(last_word, "id name")
}

fn is_in_word_list(field: &str, word_list: &str) -> bool {
    word_list.split(' ').any(|name| name.eq_ignore_ascii_case(field.trim()))
}

/// Whether `next_record`, which follows `header`, has column names where `later_records` have numbers or codes.
pub(crate) fn is_second_header(
    header: &Record,
    next_record: &Record,
    later_records: &[Record],
) -> bool {
    next_record.width() > 1
        && next_record.width() >= header.width()
        && !resembles_records(next_record, later_records)
        && pair_classes(next_record, later_records)
            .any(|(field_class, column_class)| field_class < column_class)
        && (has_common_name(next_record, later_records) || next_record.width() > header.width())
}

/// Whether `record` is a single field that looks like a column name (a common name or snake_case), not like a title.
pub(crate) fn is_column_name(record: &Record) -> bool {
    record.len() == 1
        && (has_common_name(record, &[]) || record.field(0).chars().all(is_identifier_character))
}

fn is_identifier_character(character: char) -> bool {
    character.is_ascii_lowercase() || character == '_'
}

pub(crate) fn is_numeric(field: &str) -> bool {
    classify_field(field) == Some(FieldClass::Numeric)
}

fn is_number_or_date(field: &str) -> bool {
    [Type::Decimal, Type::Date].into_iter().any(|kind| Value::parse(field, kind).is_ok())
}

/// Whether a field is a common column name, such as `City` or `customer_id`, that none of `records_below` repeats.
fn has_common_name(record: &Record, records_below: &[Record]) -> bool {
    record.fields().enumerate().any(|(index, field)| {
        (is_unambiguous_name(field) || is_in_word_list(field, COMMON_NAMES))
            && records_below.iter().all(|other_record| other_record.field(index) != field)
    })
}
