//! The windows of a `mongodb` source that is incremental by time or by version.

use async_trait::async_trait;
use bson::{Document, doc};
use chrono::{DateTime, Utc};
use chunkline_connector::source::{Source, VersionedKey, Windowed};
use chunkline_core::bounds::Bounds;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Key, Value};
use chunkline_core::window::{KeyChecksum, TimeWindow, Version, Window};
use tokio::sync::mpsc;

use crate::value::{Path, decode_value};
use crate::{MongoSource, build_conjunction};

/// Returns the filter for the documents whose `field` is in `window`.
pub(crate) fn build_filter(field: &str, window: Option<Window>) -> Document {
    match window {
        Some(Window::Time(TimeWindow { after, through })) => {
            let build_comparison = |(operator, bound): (&str, Option<DateTime<Utc>>)| {
                Some(
                    doc! { field: { operator: bson::DateTime::from_millis(bound?.timestamp_millis()) } },
                )
            };
            build_conjunction(
                [("$gt", after), ("$lte", Some(through))].into_iter().filter_map(build_comparison),
            )
        }
        // `$lt` matches only values of its operand's type, so every run reads a document whose version is neither a
        // number nor a date.
        Some(Window::Version { min_version: Some(min) }) => doc! { "$nor": [
            { field: { "$lt": min } },
            { field: { "$lt": bson::DateTime::from_millis(min) } },
        ] },
        Some(Window::Version { min_version: None }) | None => Document::new(),
    }
}

impl MongoSource {
    fn get_cursor_field(&self) -> Result<&Path> {
        let field = self.incremental_state.as_ref().and_then(|state| state.field.as_ref());
        field.ok_or_else(|| Error::fatal("the source is not incremental by time or by version"))
    }
}

#[async_trait]
impl Windowed for MongoSource {
    async fn now(&self) -> Result<DateTime<Utc>> {
        self.collection.get_server_time().await
    }

    async fn compute_key_checksum(&self) -> Result<KeyChecksum> {
        let key = format!("${}", self.key.path);
        // The hash function truncates a number to an integer, so the key's text is hashed too.
        let text = doc! { "$convert": { "input": &key, "to": "string", "onError": "" } };
        let hash = doc! { "$toHashedIndexKey": { "key": &key, "text": text } };
        // Each hash is reduced modulo 2^32, because a sum that overflows 64 bits becomes a double.
        let hash_sum = doc! { "$sum": { "$mod": [hash, 1_i64 << 32] } };
        let pipeline = vec![
            doc! { "$match": self.build_item_filter(Document::new()) },
            doc! { "$group": { "_id": null, "count": { "$sum": 1_i64 }, "sum": hash_sum } },
        ];
        let groups = self.collection.aggregate(pipeline).await?;
        let mut groups = groups
            .ok_or_else(|| Error::fatal("the checksum query exceeded the server's size limit"))?;
        let Some(group) = groups.pop() else {
            return Ok(KeyChecksum::default());
        };
        let get_integer = |name| {
            group
                .get_i64(name)
                .map(i64::cast_unsigned)
                .map_err(|error| Error::fatal(error.to_string()))
        };
        Ok(KeyChecksum { key_count: get_integer("count")?, hash_sum: get_integer("sum")? })
    }

    async fn count_null_times(&self) -> Result<u64> {
        let null_filter = doc! { self.get_cursor_field()?.to_string(): null };
        self.collection.count_documents(build_conjunction([self.filter.clone(), null_filter])).await
    }

    async fn list_keys(
        &self,
        after: Option<&Key>,
        through: Option<&Key>,
        limit: usize,
    ) -> Result<Vec<Key>> {
        let bounds = Bounds::range(after.cloned(), through.cloned());
        let (sender, mut batches) = mpsc::channel(1);
        let read_future = self.read(&bounds, sender);
        let collect_future = async move {
            let mut keys = Vec::new();
            while keys.len() < limit
                && let Some(batch) = batches.recv().await
            {
                keys.extend(batch.into_iter().map(|item| item.key));
            }
            keys.truncate(limit);
            keys
        };
        let (result, keys) = tokio::join!(read_future, collect_future);
        result.map(|()| keys)
    }

    async fn list_versions(
        &self,
        after: Option<&Key>,
        through: Option<&Key>,
        limit: usize,
    ) -> Result<Vec<VersionedKey>> {
        let field = self.get_cursor_field()?;
        let projection = doc! { &self.key.path.root: 1, &field.root: 1 };
        let mut range = self.key.resolve_range(&self.collection, after, through).await?;
        let mut versions = Vec::new();
        while let Some(remaining_range) = range.filter(|_| versions.len() < limit) {
            let page = self
                .fetch_page(&remaining_range, &Document::new(), Some(projection.clone()))
                .await?;
            let Some(last_document) = page.last() else { break };
            range = remaining_range.start_after(&self.key.extract_key(last_document)?)?;
            for document in &page {
                // A value that cannot be decoded is listed as its error message, which is not a valid version.
                let value = field.find_value(document).and_then(decode_value);
                let value = value.unwrap_or_else(|error| error.to_string().into());
                let version = match value {
                    Value::Instant(time) => Some(Version::Time(time)),
                    Value::Integer(number) => Some(Version::Integer(number)),
                    Value::Float(number) if number.is_finite() => {
                        Some(Version::Integer(number.floor() as i64))
                    }
                    _ => None,
                };
                versions.push(VersionedKey {
                    key: self.key.extract_key(document)?,
                    value,
                    version,
                });
            }
        }
        versions.truncate(limit);
        Ok(versions)
    }
}
