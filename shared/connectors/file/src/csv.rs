//! The CSV export format: RFC 4180, with formulas escaped to prevent CSV injection.
//!
//! The `csv` crate quotes all fields by one rule, so it cannot distinguish an empty string from a null.

use std::fmt::Write;

use chunkline_core::item::Value;

/// Without a byte-order mark, Excel decodes UTF-8 with the system's legacy code page.
const BYTE_ORDER_MARK: char = '\u{feff}';
const LINE_END: &str = "\r\n";

/// Returns the byte-order mark and the header line. To mark the file as a Chunkline export, the last column name that
/// needs no quotes is quoted anyway. The `file` source reverses the formula escaping of [`append_row`] only in such a
/// file.
pub fn format_header(names: &[&str], delimiter: char) -> String {
    let (mut output, marker_index) =
        (BYTE_ORDER_MARK.to_string(), find_marker_index(names, delimiter));
    for (index, name) in names.iter().enumerate() {
        output.extend((index > 0).then_some(delimiter));
        match Some(index) == marker_index {
            true => append_quoted(name, &mut output),
            false => append_text(name, &mut output),
        }
    }
    output + LINE_END
}

/// Whether `raw_line`, which follows a byte-order mark and parses to `fields`, is the output of [`format_header`].
pub fn is_header<'a>(
    raw_line: &str,
    fields: impl Iterator<Item = &'a str>,
    delimiter: char,
) -> bool {
    let names = Vec::from_iter(fields.map(unescape_formula));
    let expected_header = format_header(&names, delimiter);
    find_marker_index(&names, delimiter).is_some()
        && expected_header.trim_start_matches(BYTE_ORDER_MARK).trim_end() == raw_line.trim_end()
}

fn find_marker_index(names: &[&str], delimiter: char) -> Option<usize> {
    names.iter().rposition(|name| !name.contains([delimiter, '"', '\r', '\n']))
}

pub fn append_row(row: &[Value], delimiter: char, output: &mut String) {
    for (index, value) in row.iter().enumerate() {
        if index > 0 {
            output.push(delimiter);
        }
        match value {
            Value::Null => {}
            Value::Text(text) | Value::Json(text) | Value::Other(text) => append_text(text, output),
            Value::Float(number) if number.is_infinite() => append_text(&value.to_string(), output),
            _ => write!(output, "{value}").expect("writing to memory cannot fail"),
        }
    }
    output.push_str(LINE_END);
}

fn append_text(text: &str, output: &mut String) {
    // Quote `text` if it contains a delimiter that a reader might auto-detect, or has leading or trailing whitespace
    // that a reader might trim.
    let is_special = |byte| matches!(byte, b'"' | b'\r' | b'\n' | b',' | b'\t' | b';' | b'|');
    let is_plain = !text.is_empty() && text.trim().len() == text.len();
    if is_plain && !text.bytes().any(is_special) && !looks_like_formula(text) {
        output.push_str(text);
    } else {
        append_quoted(text, output);
    }
}

fn append_quoted(text: &str, output: &mut String) {
    output.push_str(if looks_like_formula(text) { "\"'" } else { "\"" });
    for segment in text.split_inclusive('"') {
        output.push_str(segment);
        output.extend(segment.ends_with('"').then_some('"'));
    }
    output.push('"');
}

/// Whether a spreadsheet might evaluate `text` as a formula. Leading apostrophes are ignored, so that
/// [`unescape_formula`] can distinguish the escaping apostrophe from those in the original value.
pub fn looks_like_formula(text: &str) -> bool {
    let trimmed = text.trim_start_matches(['\'', ' ']);
    let is_number = || trimmed.parse().is_ok_and(f64::is_finite);
    match trimmed.chars().next() {
        Some('-') => !is_number(),
        Some('=' | '+' | '@' | '\t' | '\r' | '\n' | '＝' | '＋' | '－' | '＠') => true,
        _ => false,
    }
}

/// Removes the apostrophe that this module prepends to a `field` that looks like a formula.
pub fn unescape_formula(field: &str) -> &str {
    field.strip_prefix('\'').filter(|text| looks_like_formula(text)).unwrap_or(field)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_possible_formulas_are_escaped() {
        for (value, expected) in [
            (Value::from("=1+1"), "\"'=1+1\""),
            ("''@a".into(), "\"'''@a\""),
            (" +82".into(), "\"' +82\""),
            ("-2+3".into(), "\"'-2+3\""),
            ("-inf".into(), "\"'-inf\""),
            (f64::NEG_INFINITY.into(), "\"'-Infinity\""),
            ((-5).into(), "-5"),
            ("-1.50".into(), "-1.50"),
            ("'tis".into(), "'tis"),
            ("a \"b\"".into(), "\"a \"\"b\"\"\""),
            ("".into(), "\"\""),
            (Value::Null, ""),
        ] {
            let mut line = String::new();
            append_row(&[value], ',', &mut line);
            assert_eq!(line, format!("{expected}\r\n"));
        }
        assert_eq!(format_header(&["=a", "b", "c"], ','), "\u{feff}\"'=a\",b,\"c\"\r\n");
        assert_eq!(["''=a", "'a", "'-1", "=a"].map(unescape_formula), ["'=a", "'a", "'-1", "=a"]);
    }
}
