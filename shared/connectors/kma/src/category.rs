//! The forecast categories (weather variables) of the Korea Meteorological Administration (KMA), with the output
//! columns and the value format of each.

use chunkline_core::item::{Type, Value};

pub struct Category {
    pub code: &'static str,
    /// The numeric column, followed by the class and text columns if the category has them.
    pub columns: &'static [&'static str],
    pub format: ValueFormat,
}

#[derive(Clone, Copy)]
pub enum ValueFormat {
    Measurement,
    /// A code or a percentage.
    Integer,
    /// A measurement. On the last forecast day, an intensity class code instead.
    Wind,
    /// Rain or snow: a measurement with or without its unit, a keyword for "none", a range, or an upper or lower bound.
    /// On the last forecast day, an intensity class code instead.
    Precipitation {
        unit: &'static str,
    },
}

const fn define_category(
    code: &'static str,
    columns: &'static [&'static str],
    format: ValueFormat,
) -> Category {
    Category { code, columns, format }
}

pub const CATEGORIES: [Category; 14] = [
    define_category("TMP", &["temperature_c"], ValueFormat::Measurement),
    define_category("TMN", &["min_temperature_c"], ValueFormat::Measurement),
    define_category("TMX", &["max_temperature_c"], ValueFormat::Measurement),
    define_category("REH", &["humidity_pct"], ValueFormat::Integer),
    define_category("SKY", &["sky"], ValueFormat::Integer),
    define_category("POP", &["precipitation_probability_pct"], ValueFormat::Integer),
    define_category("PTY", &["precipitation_type"], ValueFormat::Integer),
    define_category(
        "PCP",
        &["precipitation_mm", "precipitation_class", "precipitation_text"],
        ValueFormat::Precipitation { unit: "mm" },
    ),
    define_category(
        "SNO",
        &["snow_cm", "snow_class", "snow_text"],
        ValueFormat::Precipitation { unit: "cm" },
    ),
    define_category("WSD", &["wind_speed_ms", "wind_class"], ValueFormat::Wind),
    define_category("VEC", &["wind_direction_deg"], ValueFormat::Measurement),
    define_category("UUU", &["wind_east_ms"], ValueFormat::Measurement),
    define_category("VVV", &["wind_north_ms"], ValueFormat::Measurement),
    define_category("WAV", &["wave_height_m"], ValueFormat::Measurement),
];

/// KMA encodes a missing value as any number of at least this magnitude.
const MIN_MISSING_MAGNITUDE: f64 = 900.0;

/// The lower bound of KMA's "under 1 mm" and "under 0.5 cm" ranges. A smaller amount is reported as none.
const MIN_TRACE_AMOUNT: f64 = 0.1;

const CLASS_CODES: [f64; 4] = [0.0, 1.0, 2.0, 3.0];

/// A parsed value: its number, class and text. A category uses as many of the three as it has columns.
pub type ParsedValue = [Value; 3];

impl ValueFormat {
    pub fn column_types(self) -> [Type; 3] {
        let number_type = if matches!(self, Self::Integer) { Type::Integer } else { Type::Float };
        [number_type, Type::Integer, Type::Text]
    }

    /// Returns `None` if the format of `text` is not recognized.
    pub fn parse_value(self, text: &str, is_class_code: bool) -> Option<ParsedValue> {
        let text = text.trim();
        let number = match (self, text) {
            (Self::Precipitation { .. }, "강수없음" | "적설없음" | "-" | "") => 0.0,
            (_, "-" | "") => return Some(ParsedValue::default()),
            (Self::Precipitation { unit }, _) if text.contains(unit) => {
                return parse_precipitation(text, unit);
            }
            _ => parse_number(text)?,
        };
        match self {
            _ if number.abs() >= MIN_MISSING_MAGNITUDE => Some(ParsedValue::default()),
            Self::Wind | Self::Precipitation { .. } if is_class_code => {
                let class = CLASS_CODES.iter().position(|class| *class == number)?;
                Some([Value::Null, Value::Integer(class as i64), Value::Null])
            }
            Self::Integer => {
                Some([Value::Integer(number.round() as i64), Value::Null, Value::Null])
            }
            _ => Some([Value::Float(number), Value::Null, Value::Null]),
        }
    }
}

/// Parses an amount with its `unit`. For a range or a bound, returns the lower bound and the original `text`.
fn parse_precipitation(text: &str, unit: &str) -> Option<ParsedValue> {
    let without_unit = text.replace(unit, "").replace(' ', "");
    let lower_bound = if let Some(upper_bound) = without_unit.strip_suffix("미만") {
        parse_number(upper_bound).and(Some(MIN_TRACE_AMOUNT))
    } else if let Some(lower_bound) = without_unit.strip_suffix("이상") {
        parse_number(lower_bound)
    } else if let Some((lower_bound, upper_bound)) = without_unit.split_once('~') {
        parse_number(upper_bound).and(parse_number(lower_bound))
    } else {
        return ValueFormat::Measurement.parse_value(&without_unit, false);
    };
    Some([Value::Float(lower_bound?), Value::Null, text.into()])
}

fn parse_number(text: &str) -> Option<f64> {
    text.parse().ok().filter(|number: &f64| number.is_finite())
}
