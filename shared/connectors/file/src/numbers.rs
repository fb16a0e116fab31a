//! Numbers with decimal commas and thousands separators.

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Type, Value};
use schemars::JsonSchema;
use serde::Deserialize;

/// Thousands separators: the two decimal marks, three kinds of space and two apostrophes.
const SEPARATORS: [char; 7] = [',', '.', ' ', '\u{a0}', '\u{202f}', '\'', '’'];

/// The decimal separator.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[schemars(transform = chunkline_core::params::or_parameter)]
pub(crate) enum DecimalMark {
    #[serde(rename = ".")]
    Point,
    #[serde(rename = ",")]
    Comma,
}

impl DecimalMark {
    fn opposite(self) -> Self {
        match self {
            Self::Point => Self::Comma,
            Self::Comma => Self::Point,
        }
    }

    fn to_char(self) -> char {
        match self {
            Self::Point => '.',
            Self::Comma => ',',
        }
    }
}

/// Statistics on the separators in a file's numbers, from which its decimal mark is inferred.
#[derive(Default)]
pub(crate) struct SeparatorStats {
    /// For each mark, whether some number is valid only with that mark, such as `12.5`.
    is_required: [bool; 2],
    /// For each mark, whether a number that requires it uses the other mark as a thousands separator, as in `1,234.50`.
    has_grouping: [bool; 2],
}

impl SeparatorStats {
    #[inline]
    pub fn add_number(&mut self, text: &str) {
        let count_separator = |separator| text.bytes().filter(|byte| *byte == separator).count();
        match (count_separator(b'.'), count_separator(b','), self.is_required) {
            (0, 0, _) | (1, 0, [true, _]) | (0, 1, [_, true]) => {}
            _ => self.record_separators(text),
        }
    }

    fn record_separators(&mut self, text: &str) {
        let mark = match (
            normalize_number(text, DecimalMark::Point),
            normalize_number(text, DecimalMark::Comma),
        ) {
            (Some(_), None) => DecimalMark::Point,
            (None, Some(_)) => DecimalMark::Comma,
            _ => return,
        };
        self.is_required[mark as usize] = true;
        self.has_grouping[mark as usize] |= text.contains(mark.opposite().to_char());
    }
}

/// A file's decimal mark, and how it was determined.
#[derive(Clone, Copy)]
pub(crate) enum NumberFormat {
    /// The job sets `decimal_mark`.
    Explicit(DecimalMark),
    /// The conventional mark for the file's delimiter. No number in the file contradicts it.
    Conventional(DecimalMark),
    /// No number contradicts this mark, and some number uses the other mark as a thousands separator.
    Confirmed(DecimalMark),
    Unknown,
}

impl NumberFormat {
    pub fn new(
        explicit_mark: Option<DecimalMark>,
        has_semicolons: bool,
        stats: &SeparatorStats,
    ) -> Self {
        let conventional_mark =
            if has_semicolons { DecimalMark::Comma } else { DecimalMark::Point };
        let is_possible = |mark: DecimalMark| !stats.is_required[mark.opposite() as usize];
        let is_confirmed =
            |mark: &DecimalMark| is_possible(*mark) && stats.has_grouping[*mark as usize];
        match (
            explicit_mark,
            [DecimalMark::Point, DecimalMark::Comma].into_iter().find(is_confirmed),
        ) {
            (Some(mark), _) => Self::Explicit(mark),
            (None, Some(mark)) => Self::Confirmed(mark),
            (None, None) if is_possible(conventional_mark) => Self::Conventional(conventional_mark),
            (None, None) => Self::Unknown,
        }
    }

    pub fn parse(self, text: &str, kind: Type) -> Result<Value> {
        let has_decimal_point = matches!(
            self,
            Self::Explicit(DecimalMark::Point)
                | Self::Conventional(DecimalMark::Point)
                | Self::Confirmed(DecimalMark::Point)
        );
        if (has_decimal_point || !text.contains('.'))
            && let Ok(value) = Value::parse(text, kind)
        {
            return Ok(value);
        }
        let interpretations = (
            normalize_number(text, DecimalMark::Point),
            normalize_number(text, DecimalMark::Comma),
        );
        let normalized_text = match (self, interpretations) {
            (Self::Explicit(DecimalMark::Point), (None, Some(_)))
            | (Self::Explicit(DecimalMark::Comma), (Some(_), None)) => {
                return Err(Error::item(format!("{text:?} does not use the `decimal_mark`")));
            }
            (Self::Explicit(DecimalMark::Point), (normalized_text, _))
            | (Self::Explicit(DecimalMark::Comma), (_, normalized_text)) => normalized_text,
            (_, (Some(point), Some(comma))) if point != comma => {
                Some(self.resolve_ambiguity(text, kind, point, comma)?)
            }
            (_, (point, comma)) => point.or(comma),
        };
        match normalized_text.and_then(|normalized_text| {
            Value::parse(strip_zero_fraction(&normalized_text, kind), kind).ok()
        }) {
            Some(value) => Ok(value),
            None => Value::parse(text, kind),
        }
    }

    /// Selects between the decimal-point interpretation (`point`) and the decimal-comma interpretation (`comma`) of a
    /// number such as `1,234`. Fails if the number remains ambiguous.
    fn resolve_ambiguity(
        self,
        text: &str,
        kind: Type,
        point: String,
        comma: String,
    ) -> Result<String> {
        match (self, kind, text.contains(',')) {
            (Self::Confirmed(DecimalMark::Point), ..) => Ok(point),
            (Self::Confirmed(DecimalMark::Comma), ..) => Ok(comma),
            (Self::Conventional(DecimalMark::Point), Type::Integer, true) => Ok(point),
            (Self::Conventional(DecimalMark::Comma), Type::Float | Type::Decimal, true) => {
                Ok(comma)
            }
            _ => Err(Error::item(format!(
                "{text:?} is ambiguous; set `decimal_mark = \".\"` if it is {point}, or \
                 `decimal_mark = \",\"` if it is {comma}"
            ))),
        }
    }
}

/// Removes an all-zero fraction if `kind` is `Integer`: `12.00` becomes `12`.
fn strip_zero_fraction(normalized_text: &str, kind: Type) -> &str {
    match normalized_text.split_once('.') {
        Some((integer_part, fraction))
            if kind == Type::Integer && fraction.bytes().all(|byte| byte == b'0') =>
        {
            integer_part
        }
        _ => normalized_text,
    }
}

/// Returns `text` with a decimal point and no thousands separators, or `None` if it is not valid with `mark`.
fn normalize_number(text: &str, mark: DecimalMark) -> Option<String> {
    let text = text.trim();
    let (sign, unsigned_text) = match text.strip_prefix(['-', '−']) {
        Some(unsigned_text) => ("-", unsigned_text),
        None => ("", text.trim_prefix('+')),
    };
    let (digits, exponent) =
        unsigned_text.split_at(unsigned_text.find(['e', 'E']).unwrap_or(unsigned_text.len()));
    let (integer_part, fraction) = digits.split_once(mark.to_char()).unwrap_or((digits, ""));
    if !is_digits(fraction)
        || !(is_digits(integer_part) || is_grouped(integer_part) && exponent.is_empty())
    {
        return None;
    }
    let point = if fraction.is_empty() { "" } else { "." };
    Some([sign, &integer_part.replace(SEPARATORS, ""), point, fraction, exponent].concat())
}

/// Whether `integer_part` has valid digit grouping: Western (`1,234,567`) or Indian (`12,34,567`).
fn is_grouped(integer_part: &str) -> bool {
    let Some(separator) = integer_part.matches(SEPARATORS).next() else { return false };
    let groups: Vec<&str> = integer_part.split(separator).collect();
    let [first, middle @ .., last] = &groups[..] else { return false };
    let has_group_size =
        |size| first.len() <= size && middle.iter().all(|group| group.len() == size);
    groups.iter().all(|group| is_digits(group))
        && first.starts_with(|digit| digit != '0')
        && last.len() == 3
        && (has_group_size(3) || has_group_size(2))
}

fn is_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}
