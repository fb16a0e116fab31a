//! Broker messages: chunks from the producer, and completion notifications from consumers.
//!
//! A chunk is the MessagePack array `[version, header, items]`. Its column names are in the ledger.

use rmp_serde::decode::Deserializer;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::bounds::Bounds;
use crate::error::{Error, Result};
use crate::execution::StepExecutionId;
use crate::item::Item;

/// Incremented when an older release could not read a chunk correctly.
const FORMAT_VERSION: u8 = 1;

/// RabbitMQ's default limit is 16 MiB, and a message over it closes the channel.
const MAX_MESSAGE_BYTES: usize = 16 << 20;
pub const MAX_ITEM_BYTES: usize = 15 << 20;
const MIN_ITEM_BYTES: usize = 5;

/// Several times the size of the largest valid notification, which lists every chunk that a consumer holds.
const MAX_NOTIFICATION_BYTES: usize = 64 << 10;

/// The nesting limit for deserialization. It is several times a valid message's depth, and prevents a stack overflow.
const MAX_DEPTH: usize = 32;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub ledger: String,
    #[serde(rename = "tenure")]
    pub execution: StepExecutionId,
    pub chunk: i64,
    /// The number of failed items that the chunk retries. Some may since have been removed from the source.
    pub retried: Option<u64>,
    /// If set, the message holds no items: the consumer reads this range from the source.
    pub bounds: Option<Bounds>,
    #[serde(default)]
    pub deferral: DeferralState,
}

/// Whether a chunk's items were deferred by an earlier chunk, and may be deferred again.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeferralState {
    /// 0 for items that are tried for the first time, incremented for each deferral.
    pub round: u32,
    /// If not set, every item must be written, filtered or failed by this chunk.
    pub is_allowed: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Chunk {
    pub header: Header,
    pub items: Vec<Item>,
}

/// Marks `item` as failed if it exceeds `MAX_ITEM_BYTES`. Returns its resulting size.
#[inline]
pub fn reject_if_oversized(item: &mut Item) -> usize {
    let size = item.size();
    if size <= MAX_ITEM_BYTES {
        return size;
    }
    item.row = Err(format!("the item is over the limit of {} MiB", MAX_ITEM_BYTES >> 20));
    item.size()
}

/// The encoded items of a message. They are encoded as they are read, so a chunk is never in memory twice.
#[derive(Debug, Default)]
pub struct Payload {
    bytes: Vec<u8>,
    item_count: u32,
}

impl Payload {
    pub fn with_capacity(byte_count: usize) -> Self {
        Self { bytes: Vec::with_capacity(byte_count), item_count: 0 }
    }

    pub fn push(&mut self, item: &Item) {
        item.encode(&mut self.bytes);
        self.item_count += 1;
    }

    pub fn item_count(&self) -> u32 {
        self.item_count
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn into_message(mut self, header: &Header) -> Vec<u8> {
        let encode_prefix = || -> Result<_, rmp_serde::encode::Error> {
            let mut out = Vec::new();
            rmp::encode::write_array_len(&mut out, 3)?;
            rmp_serde::encode::write(&mut out, &FORMAT_VERSION)?;
            rmp_serde::encode::write_named(&mut out, header)?;
            rmp::encode::write_array_len(&mut out, self.item_count)?;
            Ok(out)
        };
        self.bytes.splice(..0, encode_prefix().expect("writing to memory cannot fail"));
        self.bytes
    }
}

impl Chunk {
    /// Decodes `message`. Fails before decoding any item if the header's ledger is not `ledger`, because decoded items
    /// take many times their encoded size in memory.
    pub fn decode(message: Vec<u8>, ledger: &str) -> Result<Self> {
        if message.len() > MAX_MESSAGE_BYTES {
            return Err(build_invalid_chunk_error(format!(
                "it exceeds {} MiB",
                MAX_MESSAGE_BYTES >> 20
            )));
        }
        let mut remaining_bytes = &message[..];
        rmp::decode::read_array_len(&mut remaining_bytes).map_err(build_invalid_chunk_error)?;
        let version: u64 =
            rmp::decode::read_int(&mut remaining_bytes).map_err(build_invalid_chunk_error)?;
        if version > FORMAT_VERSION.into() {
            return Err(Error::fatal(format!(
                "the message has format version {version}, from a newer Chunkline; upgrade this consumer"
            )).with_code("chunk_format_unsupported"));
        }
        let header: Header =
            deserialize_next(&mut remaining_bytes).map_err(build_invalid_chunk_error)?;
        if header.ledger != ledger {
            return Err(Error::fatal(
                "the message is from a producer with another database; give each database a virtual host of its own",
            ).with_code("chunk_ledger_mismatch"));
        }
        let item_count = rmp::decode::read_array_len(&mut remaining_bytes)
            .map_err(build_invalid_chunk_error)? as usize;
        let mut items = Vec::with_capacity(item_count.min(remaining_bytes.len() / MIN_ITEM_BYTES));
        for _ in 0..item_count {
            let Some(item) = Item::decode(&mut remaining_bytes) else {
                return Err(build_invalid_chunk_error(
                    "an item is truncated or has an invalid value",
                ));
            };
            items.push(item);
        }
        Ok(Self { header, items })
    }
}

/// Deserializes one value and advances `bytes` past it.
fn deserialize_next<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<T, rmp_serde::decode::Error> {
    let mut reader = Deserializer::new(bytes);
    reader.set_max_depth(MAX_DEPTH);
    T::deserialize(&mut reader)
}

fn build_invalid_chunk_error(reason: impl std::fmt::Display) -> Error {
    Error::fatal(format!("the message is not a valid chunk: {reason}")).with_code("chunk_invalid")
}

/// Tells a producer to poll the ledger immediately for the completions of `chunks`. If `chunks` is empty, the producer
/// polls the run's status instead.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CompletionNotification {
    pub chunks: Vec<i64>,
    /// A chunk whose range exceeds a consumer's size limit, and must be split.
    #[serde(rename = "outgrown")]
    pub oversized_chunk: Option<i64>,
}

impl CompletionNotification {
    pub fn from_chunks(chunks: Vec<i64>) -> Self {
        Self { chunks, oversized_chunk: None }
    }

    pub fn encode(&self) -> Vec<u8> {
        rmp_serde::to_vec_named(self).expect("writing to memory cannot fail")
    }

    /// An invalid `message` decodes to the default, which still wakes the producer. Only the ledger is authoritative.
    pub fn decode(message: &[u8]) -> Self {
        deserialize_next(&mut &message[..message.len().min(MAX_NOTIFICATION_BYTES)])
            .unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::item::{Type, Value};

    fn create_sample_chunk() -> Chunk {
        let row = [
            (Type::Bool, "true"),
            (Type::Integer, "-9223372036854775808"),
            (Type::Float, "0.1"),
            (Type::Decimal, "-0.50"),
            (Type::Decimal, "123456789012345678901234567890.10"),
            (Type::Text, "날씨"),
            (Type::Bytes, "\\x00ff"),
            (Type::Date, "2026-03-25"),
            (Type::Time, "14:30:00.25"),
            (Type::Timestamp, "1969-12-31 23:59:59.5"),
            (Type::Instant, "2026-03-25 14:30:00+09"),
            (Type::Uuid, "00112233-4455-6677-8899-aabbccddeeff"),
            (Type::Json, "{\"a\": 1.0}"),
            (Type::Other, "{1,2}"),
        ];
        let row = row.map(|(kind, text)| Value::parse(text, kind).unwrap());
        let execution = StepExecutionId { run: "r".to_owned(), step: 1, epoch: 2 };
        Chunk {
            header: Header {
                ledger: "l".to_owned(),
                execution,
                chunk: 3,
                retried: None,
                bounds: None,
                deferral: DeferralState::default(),
            },
            items: vec![
                Item { key: 4.into(), row: Ok([&row[..], &[Value::Null]].concat()), digest: 5 },
                Item { key: 6.into(), row: Err("bad".to_owned()), digest: 7 },
            ],
        }
    }

    fn encode(chunk: &Chunk) -> Vec<u8> {
        let mut payload = Payload::default();
        chunk.items.iter().for_each(|item| payload.push(item));
        assert!(payload.size() <= chunk.items.iter().map(Item::size).sum());
        payload.into_message(&chunk.header)
    }

    #[test]
    fn a_chunk_round_trips() {
        let decoded = Chunk::decode(encode(&create_sample_chunk()), "l").unwrap();
        // Debug shows a decimal's scale, which == ignores.
        assert_eq!(format!("{decoded:?}"), format!("{:?}", create_sample_chunk()));
    }

    #[test]
    fn a_message_in_the_first_format_stays_readable() {
        let message = hex::decode(
            "930185a66c6564676572a16ca674656e75726583a372756ea172a47374657001a565706f636802a56368\
             756e6b03a772657472696564c0a6626f756e6473c092939104059fc3d38000000000000000cb3fb99999\
             9999999a9300d1ffce029301c60000000e009bd30a3c645943dd1690a03a1202a6eb82a0ec94a8c60000\
             000200ff9202d2000b49749303d20000cbe8d20ee6b2809304d1ffffd21dcd65009305d269c372d80092\
             06c60000001000112233445566778899aabbccddeeff9207aa7b2261223a20312e307d9208a57b312c32\
             7dc093910607a3626164",
        )
        .unwrap();
        assert_eq!(Chunk::decode(message, "l").unwrap(), create_sample_chunk());
    }

    #[test]
    fn a_message_that_is_truncated_or_newer_is_rejected() {
        let mut message = encode(&create_sample_chunk());
        assert!((0..message.len()).all(|end| Chunk::decode(message[..end].to_vec(), "l").is_err()));
        message[1] = FORMAT_VERSION + 1;
        assert!(Chunk::decode(message, "l").unwrap_err().to_string().contains("upgrade"));
    }
}
