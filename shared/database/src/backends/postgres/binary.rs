//! The binary format of COPY.

use bigdecimal::num_bigint::{BigInt, BigUint, Sign};
use bigdecimal::{BigDecimal, Pow, ToPrimitive};
use chrono::{DateTime, Datelike, NaiveDate, NaiveTime, Timelike, Utc};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Row, Type, Value, new_row};
use uuid::Uuid;

/// The COPY header: the signature, an empty flags field and an empty extension area.
pub const HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
pub const TRAILER: &[u8] = b"\xff\xff";

const JSONB_VERSION: u8 = 1;

/// PostgreSQL's epoch, 2000-01-01, in microseconds since 1970 and in days since the start of the common era.
const EPOCH_MICROS: i64 = 946_684_800_000_000;
const EPOCH_DAYS: i32 = 730_120;

/// Decodes one COPY message as a row. Returns `None` for the trailer.
pub fn decode_row(message: &[u8], kinds: &[Type]) -> Result<Option<Row>> {
    let message = message.trim_prefix(HEADER);
    if message == TRAILER {
        return Ok(None);
    }
    let mut rest = message.get(2..).unwrap_or_default();
    let mut row = new_row(kinds.len());
    for kind in kinds {
        let Some(value) = decode_field(&mut rest, *kind) else {
            return Err(Error::fatal(format!(
                "a {kind} is out of range; cast it to text in a `query`"
            )));
        };
        row.push(value);
    }
    Ok(Some(row))
}

#[inline(always)]
fn read_array<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

#[inline(always)]
fn decode_field(rest: &mut &[u8], kind: Type) -> Option<Value> {
    let Ok(length) = usize::try_from(i32::from_be_bytes(read_array(rest)?)) else {
        return Some(Value::Null);
    };
    let mut field = rest.split_off(..length)?;
    let decode_text = || str::from_utf8(field).ok().map(str::to_owned);
    let to_other = |text: &str| Value::Other(text.to_owned());
    Some(match kind {
        Type::Text | Type::Any => Value::Text(decode_text()?),
        Type::Json => Value::Json(decode_text()?),
        Type::Other => Value::Other(decode_text()?),
        Type::Bytes => field.to_vec().into(),
        Type::Bool => (field != [0]).into(),
        Type::Integer => i64::from_be_bytes(read_array(&mut field)?).into(),
        Type::Float => f64::from_be_bytes(read_array(&mut field)?).into(),
        Type::Decimal => decode_decimal(field)?,
        Type::Uuid => Uuid::from_bytes(read_array(&mut field)?).into(),
        Type::Date => match i32::from_be_bytes(read_array(&mut field)?) {
            i32::MAX => to_other("infinity"),
            i32::MIN => to_other("-infinity"),
            days => NaiveDate::from_num_days_from_ce_opt(days.checked_add(EPOCH_DAYS)?)?.into(),
        },
        Type::Time => match i64::from_be_bytes(read_array(&mut field)?) {
            86_400_000_000 => to_other("24:00:00"),
            micros => DateTime::from_timestamp_micros(micros)?.time().into(),
        },
        Type::Timestamp | Type::Instant => match i64::from_be_bytes(read_array(&mut field)?) {
            i64::MAX => to_other("infinity"),
            i64::MIN => to_other("-infinity"),
            micros => {
                let timestamp = DateTime::from_timestamp_micros(micros.checked_add(EPOCH_MICROS)?)?;
                if kind == Type::Instant { timestamp.into() } else { timestamp.naive_utc().into() }
            }
        },
    })
}

/// The base of a `numeric`'s digits. A number's `weight` is the exponent of its first digit in this base.
const NUMERIC_BASE: u32 = 10_000;
const NEGATIVE_SIGN: u16 = 0x4000;

#[inline(always)]
fn decode_decimal(mut field: &[u8]) -> Option<Value> {
    let digit_count = i64::from(u16::from_be_bytes(read_array(&mut field)?));
    let weight = i64::from(i16::from_be_bytes(read_array(&mut field)?));
    let sign = match u16::from_be_bytes(read_array(&mut field)?) {
        0 => Sign::Plus,
        NEGATIVE_SIGN => Sign::Minus,
        0xd000 => return Some(Value::Other("Infinity".to_owned())),
        0xf000 => return Some(Value::Other("-Infinity".to_owned())),
        _ => return Some(Value::Other("NaN".to_owned())),
    };
    let scale = i64::from(u16::from_be_bytes(read_array(&mut field)?));
    let digits = field.as_chunks().0.iter().map(|digit| u16::from_be_bytes(*digit));
    // Multiplying the digits by 10^`shift` gives `scale` decimal places. A negative `shift` removes only trailing
    // zeros.
    let shift = scale - 4 * (digit_count - 1 - weight);
    let power = shift.unsigned_abs();

    let magnitude = if digit_count <= 4 && 4 * digit_count + shift <= 19 {
        let unscaled =
            digits.fold(0, |sum, digit| sum * u64::from(NUMERIC_BASE) + u64::from(digit));
        let power = 10u64.checked_pow(power as u32)?;
        BigUint::from(if shift < 0 { unscaled / power } else { unscaled * power })
    } else {
        let unscaled = digits.fold(BigUint::ZERO, |sum, digit| sum * NUMERIC_BASE + digit);
        let power = BigUint::from(10u8).pow(power);
        if shift < 0 { unscaled / power } else { unscaled * power }
    };
    Some(BigDecimal::new(BigInt::from_biguint(sign, magnitude), scale).into())
}

/// A column's binary representation. The server reads the bytes as that type without checking them.
#[derive(Clone, Copy)]
pub enum BinaryFormat {
    Full,
    Int2,
    Int4,
    Float4,
    Jsonb,
}

impl BinaryFormat {
    pub fn from_send_function(send_function: &str) -> Self {
        match send_function {
            "int2send" => Self::Int2,
            "int4send" => Self::Int4,
            "float4send" => Self::Float4,
            "jsonb_send" => Self::Jsonb,
            _ => Self::Full,
        }
    }
}

/// Appends `row` to `out`. Returns `false` and appends nothing if a value has no exact binary form in its column.
pub fn encode_row(row: &Row, columns: &[(Type, BinaryFormat)], out: &mut Vec<u8>) -> bool {
    let start = out.len();
    out.extend_from_slice(&(columns.len() as u16).to_be_bytes());
    let is_encoded = row.iter().zip(columns).all(|(value, (kind, format))| {
        (value.is_null() || value.kind() == *kind) && encode_value(value, *format, out).is_some()
    });
    if !is_encoded {
        out.truncate(start);
    }
    is_encoded
}

/// Appends one field to `out`: the total length of `parts`, then their bytes.
#[inline(always)]
fn write_field<const N: usize>(parts: [&[u8]; N], out: &mut Vec<u8>) -> Option<()> {
    let length = i32::try_from(parts.iter().map(|part| part.len()).sum::<usize>()).ok()?;
    out.extend_from_slice(&length.to_be_bytes());
    parts.iter().for_each(|part| out.extend_from_slice(part));
    Some(())
}

#[inline(always)]
fn encode_value(value: &Value, format: BinaryFormat, out: &mut Vec<u8>) -> Option<()> {
    let to_micros = |timestamp: DateTime<Utc>| {
        timestamp.nanosecond().is_multiple_of(1000).then(|| timestamp.timestamp_micros())
    };
    match (value, format) {
        (Value::Null, _) => {
            out.extend_from_slice(&(-1i32).to_be_bytes());
            Some(())
        }
        (Value::Bool(value), _) => write_field([&[u8::from(*value)]], out),
        (Value::Integer(value), BinaryFormat::Int2) => {
            write_field([&i16::try_from(*value).ok()?.to_be_bytes()], out)
        }
        (Value::Integer(value), BinaryFormat::Int4) => {
            write_field([&i32::try_from(*value).ok()?.to_be_bytes()], out)
        }
        (Value::Integer(value), _) => write_field([&value.to_be_bytes()], out),
        (Value::Float(value), BinaryFormat::Float4) => {
            let single_precision = Some(*value as f32)
                .filter(|single_precision| single_precision.is_normal() || *value == 0.0)?;
            write_field([&single_precision.to_be_bytes()], out)
        }
        (Value::Float(value), _) => write_field([&value.to_be_bytes()], out),
        (Value::Decimal(value), _) => encode_decimal(value, out),
        (Value::Json(text), BinaryFormat::Jsonb) => {
            write_field([&[JSONB_VERSION], text.as_bytes()], out)
        }
        (Value::Text(text) | Value::Json(text), _) => write_field([text.as_bytes()], out),
        (Value::Bytes(bytes), _) => write_field([bytes], out),
        (Value::Uuid(id), _) => write_field([id.as_bytes()], out),
        (Value::Date(date), _) => {
            write_field([&(date.num_days_from_ce() - EPOCH_DAYS).to_be_bytes()], out)
        }
        (Value::Time(time), _) => write_field(
            [&to_micros(DateTime::UNIX_EPOCH + (*time - NaiveTime::MIN))?.to_be_bytes()],
            out,
        ),
        (Value::Timestamp(timestamp), _) => {
            write_field([&(to_micros(timestamp.and_utc())? - EPOCH_MICROS).to_be_bytes()], out)
        }
        (Value::Instant(timestamp), _) => {
            write_field([&(to_micros(*timestamp)? - EPOCH_MICROS).to_be_bytes()], out)
        }
        (Value::Other(_), _) => None,
    }
}

/// Encodes a decimal of up to 35 digits. Returns `None` for a wider one, which is sent as text.
fn encode_decimal(value: &BigDecimal, out: &mut Vec<u8>) -> Option<()> {
    const MAX_DIGITS: usize = 10;
    let (number, scale) = value.as_bigint_and_scale();
    let scale = u8::try_from(scale).ok()?;
    let fraction_digit_count = scale.div_ceil(4);
    let padding = [1, 1000, 100, 10][usize::from(scale % 4)];
    let mut rest = number.magnitude().to_u128()?.checked_mul(padding)?;
    let (mut digits, mut first_index) = ([[0; 2]; MAX_DIGITS], MAX_DIGITS);
    while rest > 0 {
        // Uses 64-bit division if `rest` fits, since 128-bit division is much slower.
        let quotient = u64::try_from(rest).map_or_else(
            |_| rest / u128::from(NUMERIC_BASE),
            |rest| (rest / u64::from(NUMERIC_BASE)).into(),
        );
        first_index -= 1;
        digits[first_index] = ((rest - quotient * u128::from(NUMERIC_BASE)) as u16).to_be_bytes();
        rest = quotient;
    }
    let digit_count = (MAX_DIGITS - first_index) as i16;
    let weight = digit_count - 1 - i16::from(fraction_digit_count);
    let sign = if number.sign() == Sign::Minus { NEGATIVE_SIGN } else { 0 };
    let header = [digit_count.cast_unsigned(), weight.cast_unsigned(), sign, scale.into()];
    write_field(
        [header.map(u16::to_be_bytes).as_flattened(), digits[first_index..].as_flattened()],
        out,
    )
}
