//! `CAST`, `::` and typed literals.

use bigdecimal::BigDecimal;
use chunkline_core::error::{Error, Result, format_name_suggestion};
use chunkline_core::item::{Type, Value};
use sqlparser::ast::DataType;

use crate::calendar::check_year_range;
use crate::node::{Node, owned};
use crate::zone::Zone;
use crate::{decimal, text};

const TYPE_NAMES: &[(Type, &[&str])] = &[
    (Type::Bool, &["boolean", "bool"]),
    (Type::Integer, &["bigint", "int8", "integer", "int", "int4", "smallint", "int2"]),
    (Type::Float, &["double precision", "float8", "float"]),
    (Type::Decimal, &["numeric", "decimal", "dec"]),
    (Type::Text, &["text", "varchar", "character varying"]),
    (Type::Bytes, &["bytea"]),
    (Type::Date, &["date"]),
    (Type::Time, &["time", "time without time zone"]),
    (Type::Timestamp, &["timestamp", "timestamp without time zone"]),
    (Type::Instant, &["timestamptz", "timestamp with time zone"]),
    (Type::Uuid, &["uuid"]),
    (Type::Json, &["json"]),
];

/// The constraint that a type name adds to its [`Type`]: a bit width, a precision or a length.
#[derive(Clone, Copy)]
enum Limit {
    None,
    Bits(u32),
    Digits { precision: i64, scale: i64 },
    Length(i64),
}

pub fn cast(operand: Node, target: &DataType) -> Result<Node> {
    let name = target.to_string().to_lowercase();
    let (kind, limit) = parse_type_name(&name)?;
    let operand = if operand.is_untyped() { operand.coerce_to(kind)? } else { operand };
    if !is_castable(operand.kind, kind) {
        return Err(Error::fatal(format!("{} cannot be cast to {name}", operand.kind)));
    }
    Ok(Node::eager(kind, vec![operand], move |nodes, row| {
        let value = convert(&*nodes[0].evaluate_unchecked(row)?, kind, nodes[0].zone)?;
        owned(limit.apply(value, &name)?)
    }))
}

fn parse_type_name(type_name: &str) -> Result<(Type, Limit)> {
    let unsupported_error =
        |hint: &str| Error::fatal(format!("the type `{type_name}` is not supported; {hint}"));
    let (name, modifiers) = match type_name.strip_suffix(')').and_then(|rest| rest.split_once('('))
    {
        Some((name, modifiers)) => {
            (name, modifiers.split(',').map(|size| size.trim().parse()).collect())
        }
        None => (type_name, Ok(Vec::new())),
    };
    let Some((kind, _)) = TYPE_NAMES.iter().find(|(_, names)| names.contains(&name)) else {
        return Err(unsupported_error(&match name {
            "real" | "float4" => "use `double precision`".to_owned(),
            "jsonb" => "use `json`".to_owned(),
            "char" | "character" => "use `text` or `varchar`".to_owned(),
            _ => format_name_suggestion(name, TYPE_NAMES.iter().map(|(_, names)| names[0])),
        }));
    };
    // The ranges are PostgreSQL's.
    let limit = match (name, kind, modifiers.as_deref()) {
        ("integer" | "int" | "int4", _, Ok([])) => Limit::Bits(32),
        ("smallint" | "int2", _, Ok([])) => Limit::Bits(16),
        (_, _, Ok([])) => Limit::None,
        (_, Type::Decimal, Ok(&[precision @ 1..=1000])) => Limit::Digits { precision, scale: 0 },
        (_, Type::Decimal, Ok(&[precision @ 1..=1000, scale @ -1000..=1000])) => {
            Limit::Digits { precision, scale }
        }
        (_, Type::Text, Ok(&[length @ 1..=i64::MAX])) => Limit::Length(length),
        _ => return Err(unsupported_error("change or remove the modifier in parentheses")),
    };
    Ok((*kind, limit))
}

impl Limit {
    fn apply(self, value: Value, name: &str) -> Result<Value> {
        let constrained_value = match (self, &value) {
            (Self::Bits(bits), Value::Integer(number)) => {
                matches!(number >> (bits - 1), 0 | -1).then_some(Value::Integer(*number))
            }
            (Self::Digits { precision, scale }, Value::Decimal(number)) => {
                let rounded = decimal::round(number, scale);
                (rounded.abs() < BigDecimal::new(1.into(), scale - precision))
                    .then(|| rounded.into())
            }
            (Self::Length(length), Value::Text(content)) => {
                Some(text::left(content, length).into())
            }
            _ => return Ok(value),
        };
        constrained_value
            .ok_or_else(|| Error::item(format!("{} does not fit {name}", value.excerpt())))
    }
}

/// Whether a cast from `from` to `to` is defined. A sink converts any type to JSON, but a cast to JSON only parses
/// text.
fn is_castable(from: Type, to: Type) -> bool {
    from.converts_to(to)
        && (to != Type::Json || matches!(from, Type::Text | Type::Json | Type::Other | Type::Any))
}

/// Formats `value` as text. An instant is formatted with the UTC offset of `zone`.
pub fn format_value(value: &Value, zone: Zone) -> Result<String> {
    match value {
        Value::Instant(timestamp) if zone != Zone::UTC => {
            Ok(zone.format_instant(check_year_range(timestamp.naive_utc())?))
        }
        _ => Ok(value.to_string()),
    }
}

/// Like [`Value::convert`], except where a cast differs from an assignment to a column.
/// Local dates and times are in `zone`.
pub fn convert(value: &Value, kind: Type, zone: Zone) -> Result<Value> {
    let converted = match (value, kind) {
        (Value::Integer(number), Type::Bool) => Value::Bool(*number != 0),
        // PostgreSQL keeps the 15 significant digits that a float guarantees.
        (Value::Float(number), Type::Decimal) if number.is_finite() => {
            let digits: BigDecimal = format!("{number:.14e}").parse().map_err(Error::item)?;
            decimal::enforce_limits(digits.normalized())?.into()
        }
        (Value::Text(text), Type::Instant | Type::Date) => {
            // Text with no UTC offset is in `zone`, and a cast to date discards the time.
            Value::parse(text, kind).or_else(|error| {
                convert(&Value::parse(text, Type::Timestamp).map_err(|_| error)?, kind, zone)
            })?
        }
        (Value::Date(date), Type::Instant) => {
            convert(&Value::Timestamp((*date).into()), kind, zone)?
        }
        (Value::Timestamp(timestamp), Type::Instant) if zone != Zone::UTC => {
            zone.to_utc(check_year_range(*timestamp)?).and_utc().into()
        }
        (Value::Instant(timestamp), Type::Timestamp | Type::Date | Type::Time)
            if zone != Zone::UTC =>
        {
            Value::from(zone.to_local(check_year_range(timestamp.naive_utc())?)).convert(kind)?
        }
        (_, Type::Text) if !value.is_null() => format_value(value, zone)?.into(),
        _ if is_castable(value.kind(), kind) => value.clone().convert(kind)?,
        _ => value.clone(),
    };
    if converted.is_null() || converted.kind() == kind {
        return Ok(converted);
    }
    Err(Error::item(format!("{} cannot be cast to {kind}", value.excerpt())))
}
