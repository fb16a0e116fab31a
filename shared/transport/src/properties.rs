//! The AMQP properties and headers of a chunk's message.

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};

use crate::ChunkMetadata;
use crate::traces::TRACEPARENT;

const PERSISTENT_DELIVERY_MODE: u8 = 2;

/// Consumers read only the `traceparent`. The other headers identify the message in RabbitMQ's UI.
pub fn build_chunk_properties(
    &ChunkMetadata { run, step, chunk, .. }: &ChunkMetadata<'_>,
    traceparent: Option<String>,
) -> BasicProperties {
    let mut headers = FieldTable::default();
    headers.insert("run".into(), to_long_string(run));
    headers.insert("step".into(), to_long_string(step));
    headers.insert("chunk".into(), AMQPValue::LongLongInt(chunk));
    if let Some(traceparent) = traceparent {
        headers.insert(TRACEPARENT.into(), to_long_string(&traceparent));
    }
    BasicProperties::default()
        .with_delivery_mode(PERSISTENT_DELIVERY_MODE)
        .with_content_type("application/vnd.msgpack".into())
        .with_message_id(format!("{run}/{step}/{chunk}").into())
        .with_headers(headers)
}

pub fn to_long_string(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

fn get_header<'a>(properties: &'a BasicProperties, name: &str) -> Option<&'a AMQPValue> {
    properties.headers().as_ref()?.inner().get(name)
}

/// Returns the `x-delivery-count` header, or at least 1 if `is_redelivered`. RabbitMQ 4.3 does not increment the header
/// after a consumer timeout, so any number of timeouts count as one redelivery. A consumer that is still processing the
/// chunk can then deduplicate the delivery (single-flight), without counting the timeouts as crashes.
pub fn count_redeliveries(properties: &BasicProperties, is_redelivered: bool) -> u32 {
    let count = get_header(properties, "x-delivery-count");
    let count = count.and_then(|count| count.as_long_long_int()?.try_into().ok());
    count.unwrap_or(0).max(u32::from(is_redelivered))
}

pub fn get_traceparent(properties: &BasicProperties) -> Option<String> {
    Some(get_header(properties, TRACEPARENT)?.as_long_string()?.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_timeouts_count_as_one_redelivery_and_each_crash_is_counted() {
        for (delivery_count, acquired_count, is_redelivered, expected) in [
            (None, None, false, 0),
            // Before RabbitMQ 4.3.
            (Some(3), None, true, 3),
            // Since RabbitMQ 4.3: five timeouts (first two cases), and five timeouts plus two crashes (last case).
            (None, Some(5), true, 1),
            (Some(0), Some(5), true, 1),
            (Some(2), Some(7), true, 2),
        ] {
            let mut headers = FieldTable::default();
            for (name, count) in
                [("x-delivery-count", delivery_count), ("x-acquired-count", acquired_count)]
            {
                if let Some(count) = count {
                    headers.insert(name.into(), AMQPValue::LongLongInt(count));
                }
            }
            let properties = BasicProperties::default().with_headers(headers);
            assert_eq!(count_redeliveries(&properties, is_redelivered), expected);
        }
    }
}
