//! The formats of `to_char` and `to_date`.

use std::str::FromStr;

use PatternKind::{Number, Unsupported, Word};
use chrono::{Datelike, Month, NaiveDate, NaiveDateTime, Timelike};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::Value;

use crate::calendar::make_date;

#[derive(Clone, Copy)]
enum PatternKind {
    /// A numeric field, and its padded width.
    Number(fn(NaiveDateTime) -> u32, usize),
    /// An English name as a `strftime` specifier, and its padded width.
    Word(&'static str, usize),
    /// A PostgreSQL pattern that would otherwise be misparsed as two supported ones.
    Unsupported,
}

/// Ordered for longest match: a pattern precedes any pattern that is a prefix of it.
const PATTERNS: &[(&str, PatternKind)] = &[
    ("YYYY", Number(|timestamp| timestamp.year_ce().1, 4)),
    ("YY", Number(|timestamp| timestamp.year_ce().1 % 100, 2)),
    ("Q", Number(|timestamp| timestamp.quarter(), 1)),
    ("MONTH", Word("%B", 9)),
    ("MON", Word("%b", 3)),
    ("MM", Number(|timestamp| timestamp.month(), 2)),
    ("DAY", Word("%A", 9)),
    ("DY", Word("%a", 3)),
    ("DDD", Number(|timestamp| timestamp.ordinal(), 3)),
    ("DD", Number(|timestamp| timestamp.day(), 2)),
    ("D", Number(|timestamp| timestamp.weekday().number_from_sunday(), 1)),
    ("IYYY", Number(|timestamp| timestamp.iso_week().year().unsigned_abs(), 4)),
    ("IW", Number(|timestamp| timestamp.iso_week().week(), 2)),
    ("IDDD", Unsupported),
    ("ID", Number(|timestamp| timestamp.weekday().number_from_monday(), 1)),
    ("HH24", Number(|timestamp| timestamp.hour(), 2)),
    ("HH12", Number(|timestamp| timestamp.hour12().1, 2)),
    ("HH", Number(|timestamp| timestamp.hour12().1, 2)),
    ("MI", Number(|timestamp| timestamp.minute(), 2)),
    ("SSSS", Unsupported),
    ("SS", Number(|timestamp| timestamp.second(), 2)),
    ("MS", Number(|timestamp| timestamp.nanosecond() / 1_000_000, 3)),
    ("US", Number(|timestamp| timestamp.nanosecond() / 1000, 6)),
    ("AM", Word("%p", 2)),
    ("PM", Word("%p", 2)),
];

#[derive(Clone)]
enum FormatToken {
    Literal(char),
    Pattern { name: &'static str, kind: PatternKind, case: Case, padded: bool },
}

/// The letter case of a pattern, which determines the case of its output: `MON` gives `JAN`, and `Mon` gives `Jan`.
#[derive(Clone, Copy)]
enum Case {
    Upper,
    Lower,
    Title,
}

impl Case {
    fn apply(self, word: &str) -> String {
        match self {
            Self::Upper => word.to_uppercase(),
            Self::Lower => word.to_lowercase(),
            Self::Title => word[..1].to_uppercase() + &word[1..].to_lowercase(),
        }
    }
}

#[derive(Clone)]
pub struct Format(Vec<FormatToken>);

impl FromStr for Format {
    type Err = Error;

    fn from_str(format: &str) -> Result<Self> {
        let (mut tokens, mut rest, mut is_in_quotes) = (Vec::new(), format, false);
        while let Some(character) = rest.chars().next() {
            if character == '\\' || (character.is_ascii_alphabetic() && !is_in_quotes) {
                tokens.push(take_pattern(&mut rest).ok_or_else(|| {
                    Error::item(format!(
                        "the format {format:?} is not supported from {rest:?} on; \
                         put plain letters in double quotes"
                    ))
                })?);
                continue;
            }
            match character {
                '"' => is_in_quotes = !is_in_quotes,
                _ => tokens.push(FormatToken::Literal(character)),
            }
            rest = &rest[character.len_utf8()..];
        }
        Ok(Self(tokens))
    }
}

fn take_pattern(rest: &mut &str) -> Option<FormatToken> {
    let unpadded = rest.strip_prefix("FM").or(rest.strip_prefix("fm"));
    let text = unpadded.unwrap_or(rest);
    let (name, kind, case) = PATTERNS.iter().find_map(|&(name, kind)| {
        let supports_title_case = matches!(kind, Word(_, 3..));
        let mut cases = [Case::Upper, Case::Lower]
            .into_iter()
            .chain(supports_title_case.then_some(Case::Title));
        Some((name, kind, cases.find(|case| text.starts_with(&case.apply(name)))?))
    })?;
    if matches!(kind, Unsupported) {
        return None;
    }
    // PostgreSQL pads fractional seconds even with the `FM` prefix.
    let padded = unpadded.is_none() || matches!(name, "MS" | "US");
    *rest = &text[name.len()..];
    Some(FormatToken::Pattern { name, kind, case, padded })
}

impl Format {
    /// Formats `timestamp`. Returns `None` if the format is empty, because PostgreSQL then returns null.
    pub fn format_timestamp(&self, timestamp: NaiveDateTime) -> Option<String> {
        let mut out = String::new();
        for token in &self.0 {
            match *token {
                FormatToken::Literal(character) => out.push(character),
                FormatToken::Pattern { kind, case, padded, .. } => {
                    let get_width = |padded_width| if padded { padded_width } else { 0 };
                    out += &match kind {
                        Number(get_number, digit_count) => {
                            format!("{:01$}", get_number(timestamp), get_width(digit_count))
                        }
                        Word(specifier, name_width) => {
                            format!(
                                "{:1$}",
                                case.apply(&timestamp.format(specifier).to_string()),
                                get_width(name_width)
                            )
                        }
                        Unsupported => continue,
                    };
                }
            }
        }
        Some(out).filter(|out| !out.is_empty())
    }
}

/// A format that `to_date` can parse with.
#[derive(Clone)]
pub struct DateParser(Format);

impl FromStr for DateParser {
    type Err = Error;

    fn from_str(format: &str) -> Result<Self> {
        let format: Format = format.parse()?;
        let mut used_field_indexes = Vec::new();
        for token in &format.0 {
            let FormatToken::Pattern { name, .. } = token else { continue };
            let field_index = get_field_index(name)
                .filter(|field_index| !used_field_indexes.contains(field_index))
                .ok_or_else(|| {
                    Error::item(format!(
                        "`to_date` cannot read `{name}` here; \
                     it takes YYYY or YY, MM, Mon or Month, DD, HH24, MI and SS, once each"
                    ))
                })?;
            used_field_indexes.push(field_index);
        }
        Ok(Self(format))
    }
}

/// Returns the index of `pattern` in `[year, month, day, hour, minute, second]`.
fn get_field_index(pattern: &str) -> Option<usize> {
    let patterns_by_field: [&[&str]; 6] =
        [&["YYYY", "YY"], &["MM", "MON", "MONTH"], &["DD"], &["HH24"], &["MI"], &["SS"]];
    patterns_by_field.iter().position(|names| names.contains(&pattern))
}

impl DateParser {
    pub fn parse_date(&self, text: &str) -> Result<NaiveDate> {
        match self.parse_fields(text.trim_start()) {
            Some([year, month, day, ..24, ..60, ..60]) => make_date(year, month, day),
            _ => {
                Err(Error::item(format!("{} does not fit the format", Value::from(text).excerpt())))
            }
        }
    }

    /// Parses `text` into `[year, month, day, hour, minute, second]`. As in PostgreSQL, any separator matches any
    /// other, and trailing text is ignored.
    fn parse_fields(&self, mut text: &str) -> Option<[i64; 6]> {
        let mut numbers = [0, 1, 1, 0, 0, 0];
        let mut tokens = self.0.0.iter().peekable();
        while let Some(token) = tokens.next() {
            match *token {
                FormatToken::Literal(expected) => {
                    let is_separator =
                        |character: char| character == ' ' || character.is_ascii_punctuation();
                    text = text.strip_prefix(|character| {
                        character == expected || (is_separator(character) && is_separator(expected))
                    })?;
                }
                FormatToken::Pattern { name, kind, padded, .. } => {
                    text = text.trim_start_matches(' ');
                    let digit_follows = matches!(
                        tokens.peek(),
                        Some(
                            FormatToken::Pattern { kind: Number(..), .. }
                                | FormatToken::Literal('0'..='9')
                        )
                    );
                    let length = match (name, kind) {
                        ("MON", _) => 3,
                        (_, Number(_, digit_count)) if digit_follows && padded => digit_count,
                        (_, Number(..)) => text.bytes().take_while(u8::is_ascii_digit).count(),
                        _ => text.bytes().take_while(u8::is_ascii_alphabetic).count(),
                    };
                    let (field, rest) = text.split_at_checked(length)?;
                    numbers[get_field_index(name)?] = parse_field(name, field)?;
                    text = rest;
                }
            }
        }
        Some(numbers)
    }
}

fn parse_field(pattern: &str, field: &str) -> Option<i64> {
    if pattern.starts_with("MON") {
        return Some(field.parse::<Month>().ok()?.number_from_month().into());
    }
    let number = i64::from(field.parse::<u32>().ok()?);
    match pattern {
        // As in PostgreSQL, a two-digit year is the one nearest to 2020: 1970 to 2069.
        "YY" => (field.len() <= 2).then_some(number + if number < 70 { 2000 } else { 1900 }),
        _ => Some(number),
    }
}
