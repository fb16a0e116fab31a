//! MessagePack encoding of items. A value with no MessagePack type is an array that starts with a tag.
//!
//! Queued messages and the ledger store this encoding, so a tag never changes its meaning. The codec bypasses serde,
//! because serde accounted for a third of a consumer's time.

use bigdecimal::num_bigint::BigInt;
use bigdecimal::{BigDecimal, ToPrimitive};
use chrono::{DateTime, Datelike, NaiveDate, NaiveTime, Timelike, Utc};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_bytes::ByteBuf;
use smallvec::SmallVec;
use uuid::Uuid;

use super::{Item, Key, MAX_FRACTION_DIGITS, MAX_INTEGER_DIGITS, Value, new_row};

// MessagePack's markers. `FIXARRAY` and `FIXSTR` hold a length in their low bits.
const FIXARRAY: u8 = 0x90;
const FIXSTR: u8 = 0xa0;
const NIL: u8 = 0xc0;
const FALSE: u8 = 0xc2;
const TRUE: u8 = 0xc3;
const BIN_32: u8 = 0xc6;
const FLOAT_64: u8 = 0xcb;
const INTEGER_16: u8 = 0xd1;
const INTEGER_32: u8 = 0xd2;
const INTEGER_64: u8 = 0xd3;
const STR_8: u8 = 0xd9;
const STR_32: u8 = 0xdb;
const ARRAY_32: u8 = 0xdd;
const FIXARRAY_2: u8 = FIXARRAY + 2;
const FIXARRAY_3: u8 = FIXARRAY + 3;

// Chunkline's type tags.
const DECIMAL: u8 = 0;
const WIDE_DECIMAL: u8 = 1;
const DATE: u8 = 2;
const TIME: u8 = 3;
const TIMESTAMP: u8 = 4;
const INSTANT: u8 = 5;
const UUID: u8 = 6;
const JSON: u8 = 7;
const OTHER: u8 = 8;

impl Item {
    /// Appends `[key, digest, row]` to `out`. An unreadable row is encoded as its error message.
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.push(FIXARRAY_3);
        write_values(&self.key.0, out);
        write_integer(self.digest.cast_signed(), out);
        match &self.row {
            Ok(row) => write_values(row, out),
            Err(cause) => write_text(cause, out),
        }
    }

    /// Decodes one item and advances `bytes` past it. Returns `None` if the item is truncated or invalid.
    #[inline]
    pub fn decode(bytes: &mut &[u8]) -> Option<Self> {
        let mut input = Decoder(bytes);
        input.read_marker().filter(|marker| *marker == FIXARRAY_3)?;
        let mut key = SmallVec::new();
        for _ in 0..input.read_array_length()? {
            key.push(input.read_value()?);
        }
        let digest = input.read_integer()?.cast_unsigned();
        let row = if let FIXARRAY..FIXSTR | ARRAY_32 = *input.0.first()? {
            let column_count = input.read_array_length()?;
            let mut row = new_row(column_count);
            for _ in 0..column_count {
                row.push(input.read_value()?);
            }
            Ok(row)
        } else {
            Err(input.read_text()?)
        };
        *bytes = input.0;
        Some(Self { key: Key(key), row, digest })
    }
}

impl Value {
    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let mut write_triple = |tag, first, second| {
            out.extend_from_slice(&[FIXARRAY_3, tag]);
            write_integer(first, out);
            write_integer(second, out);
        };
        let split_timestamp =
            |timestamp: DateTime<Utc>| (timestamp.timestamp(), timestamp.nanosecond().into());
        match self {
            Self::Null => out.push(NIL),
            Self::Bool(value) => out.push(if *value { TRUE } else { FALSE }),
            Self::Integer(value) => write_integer(*value, out),
            Self::Float(value) => write_with_marker(FLOAT_64, value.to_be_bytes(), out),
            Self::Text(text) => write_text(text, out),
            Self::Bytes(bytes) => write_bytes(bytes, out),
            Self::Decimal(number) => {
                let (digits, scale) = number.as_bigint_and_scale();
                if let Some(digits) = digits.to_i64() {
                    return write_triple(DECIMAL, digits, scale);
                }
                out.extend_from_slice(&[FIXARRAY_3, WIDE_DECIMAL]);
                write_bytes(&digits.to_signed_bytes_be(), out);
                write_integer(scale, out);
            }
            Self::Time(time) => write_triple(
                TIME,
                time.num_seconds_from_midnight().into(),
                time.nanosecond().into(),
            ),
            Self::Timestamp(timestamp) => {
                let (seconds, nanos) = split_timestamp(timestamp.and_utc());
                write_triple(TIMESTAMP, seconds, nanos);
            }
            Self::Instant(timestamp) => {
                let (seconds, nanos) = split_timestamp(*timestamp);
                write_triple(INSTANT, seconds, nanos);
            }
            Self::Date(date) => {
                out.extend_from_slice(&[FIXARRAY_2, DATE]);
                write_integer(date.num_days_from_ce().into(), out);
            }
            Self::Uuid(id) => {
                out.extend_from_slice(&[FIXARRAY_2, UUID]);
                write_bytes(id.as_bytes(), out);
            }
            Self::Json(text) | Self::Other(text) => {
                out.extend_from_slice(&[
                    FIXARRAY_2,
                    if let Self::Json(_) = self { JSON } else { OTHER },
                ]);
                write_text(text, out);
            }
        }
    }
}

#[inline]
fn write_with_marker<const N: usize>(marker: u8, bytes: [u8; N], out: &mut Vec<u8>) {
    out.push(marker);
    out.extend_from_slice(&bytes);
}

#[inline]
fn write_integer(number: i64, out: &mut Vec<u8>) {
    if (0..0x80).contains(&number) {
        out.push(number as u8);
    } else if let Ok(number) = i16::try_from(number) {
        write_with_marker(INTEGER_16, number.to_be_bytes(), out);
    } else if let Ok(number) = i32::try_from(number) {
        write_with_marker(INTEGER_32, number.to_be_bytes(), out);
    } else {
        write_with_marker(INTEGER_64, number.to_be_bytes(), out);
    }
}

#[inline]
fn write_text(text: &str, out: &mut Vec<u8>) {
    match text.len() {
        length @ ..32 => out.push(FIXSTR + length as u8),
        length @ ..256 => write_with_marker(STR_8, [length as u8], out),
        length => write_with_marker(STR_32, (length as u32).to_be_bytes(), out),
    }
    out.extend_from_slice(text.as_bytes());
}

fn write_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    write_with_marker(BIN_32, (bytes.len() as u32).to_be_bytes(), out);
    out.extend_from_slice(bytes);
}

fn write_values(values: &[Value], out: &mut Vec<u8>) {
    match values.len() {
        length @ ..16 => out.push(FIXARRAY + length as u8),
        length => write_with_marker(ARRAY_32, (length as u32).to_be_bytes(), out),
    }
    values.iter().for_each(|value| value.encode(out));
}

/// A cursor over the remaining input bytes. Its methods are inlined, so that a value is constructed in place.
struct Decoder<'a>(&'a [u8]);

impl<'a> Decoder<'a> {
    #[inline(always)]
    fn read_fixed_bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    #[inline(always)]
    fn read_marker(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    #[inline(always)]
    fn read_integer(&mut self) -> Option<i64> {
        Some(match self.read_marker()? {
            fixint @ ..0x80 => fixint.into(),
            INTEGER_16 => i16::from_be_bytes(self.read_fixed_bytes()?).into(),
            INTEGER_32 => i32::from_be_bytes(self.read_fixed_bytes()?).into(),
            INTEGER_64 => i64::from_be_bytes(self.read_fixed_bytes()?),
            _ => return None,
        })
    }

    #[inline(always)]
    fn read_narrow_integer<T: TryFrom<i64>>(&mut self) -> Option<T> {
        self.read_integer()?.try_into().ok()
    }

    /// Rejects a length above the remaining byte count, so that a short message cannot cause a large allocation.
    #[inline(always)]
    fn read_array_length(&mut self) -> Option<usize> {
        let length = match self.read_marker()? {
            marker @ FIXARRAY..FIXSTR => (marker - FIXARRAY).into(),
            ARRAY_32 => u32::from_be_bytes(self.read_fixed_bytes()?) as usize,
            _ => return None,
        };
        (length <= self.0.len()).then_some(length)
    }

    #[inline(always)]
    fn read_bytes(&mut self) -> Option<&'a [u8]> {
        let length = match self.read_marker()? {
            marker @ FIXSTR..NIL => (marker - FIXSTR).into(),
            STR_8 => self.read_marker()?.into(),
            STR_32 | BIN_32 => u32::from_be_bytes(self.read_fixed_bytes()?) as usize,
            _ => return None,
        };
        self.0.split_off(..length)
    }

    #[inline(always)]
    fn read_text(&mut self) -> Option<String> {
        str::from_utf8(self.read_bytes()?).ok().map(str::to_owned)
    }

    #[inline(always)]
    fn read_timestamp(&mut self) -> Option<DateTime<Utc>> {
        DateTime::from_timestamp(self.read_integer()?, self.read_narrow_integer()?)
    }

    #[inline(always)]
    fn read_value(&mut self) -> Option<Value> {
        Some(match *self.0.first()? {
            ..0x80 | INTEGER_16..=INTEGER_64 => Value::Integer(self.read_integer()?),
            FIXSTR..NIL | STR_8 | STR_32 => Value::Text(self.read_text()?),
            BIN_32 => Value::Bytes(self.read_bytes()?.to_vec()),
            _ => match self.read_marker()? {
                NIL => Value::Null,
                marker @ (FALSE | TRUE) => Value::Bool(marker == TRUE),
                FLOAT_64 => Value::Float(f64::from_be_bytes(self.read_fixed_bytes()?)),
                array_marker => match (array_marker, self.read_marker()?) {
                    (FIXARRAY_3, DECIMAL) => Value::Decimal(BigDecimal::new(
                        self.read_integer()?.into(),
                        self.read_scale()?,
                    )),
                    (FIXARRAY_3, WIDE_DECIMAL) => Value::Decimal(self.read_wide_decimal()?),
                    (FIXARRAY_3, TIME) => {
                        Value::Time(NaiveTime::from_num_seconds_from_midnight_opt(
                            self.read_narrow_integer()?,
                            self.read_narrow_integer()?,
                        )?)
                    }
                    (FIXARRAY_3, TIMESTAMP) => Value::Timestamp(self.read_timestamp()?.naive_utc()),
                    (FIXARRAY_3, INSTANT) => Value::Instant(self.read_timestamp()?),
                    (FIXARRAY_2, DATE) => Value::Date(NaiveDate::from_num_days_from_ce_opt(
                        self.read_narrow_integer()?,
                    )?),
                    (FIXARRAY_2, UUID) => Value::Uuid(Uuid::from_slice(self.read_bytes()?).ok()?),
                    (FIXARRAY_2, JSON) => Value::Json(self.read_text()?),
                    (FIXARRAY_2, OTHER) => Value::Other(self.read_text()?),
                    _ => return None,
                },
            },
        })
    }

    /// Returns `None` if the scale is outside the range that sources produce: a few bytes could otherwise encode a
    /// number that is too long to format.
    #[inline(always)]
    fn read_scale(&mut self) -> Option<i64> {
        self.read_integer()
            .filter(|scale| (-MAX_INTEGER_DIGITS..=MAX_FRACTION_DIGITS).contains(scale))
    }

    fn read_wide_decimal(&mut self) -> Option<BigDecimal> {
        const DIGITS_PER_BYTE: usize = 2;
        let max_bytes = (MAX_INTEGER_DIGITS + MAX_FRACTION_DIGITS) as usize / DIGITS_PER_BYTE;
        let digits = self.read_bytes().filter(|digits| digits.len() <= max_bytes)?;
        Some(BigDecimal::new(BigInt::from_signed_bytes_be(digits), self.read_scale()?))
    }
}

/// In the ledger's records, a value is serialized as the bytes of its encoding.
impl Serialize for Value {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_bytes(&super::encode_hash_key([self]))
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let value = Decoder(&ByteBuf::deserialize(input)?).read_value();
        value.ok_or_else(|| {
            de::Error::custom("a value is truncated, of an unknown type or out of range")
        })
    }
}
