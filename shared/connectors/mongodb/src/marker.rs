//! Implements [`Sampled`], with which a source marker detects that the collection has been replaced.

use async_trait::async_trait;
use bson::{Document, RawDocumentBuf};
use chunkline_core::error::Result;
use chunkline_core::item::{ItemVersion, Key, compute_digest};
use chunkline_database::{Instance, InstanceMatch};
use chunkline_ledger::source_marker::{Sampled, Side, SourceIds};
use mongodb::options::FindOptions;

use crate::MongoSource;
use crate::key::DESCENDING;

impl MongoSource {
    /// Returns the versions of at most `limit` documents that pass `filter`, in descending order of keys.
    async fn fetch_versions(&self, filter: Document, limit: usize) -> Result<Vec<ItemVersion>> {
        let options = FindOptions::builder().sort(self.key.build_sort(DESCENDING)).build();
        let compute_version = |document: &RawDocumentBuf| {
            Ok(ItemVersion {
                key: self.key.extract_key(document)?,
                digest: compute_digest(document.as_bytes()),
            })
        };
        self.collection
            .find(filter, options, limit as u32)
            .await?
            .iter()
            .map(compute_version)
            .collect()
    }
}

#[async_trait]
impl Sampled for MongoSource {
    fn get_origin(&self) -> &str {
        &self.origin
    }

    fn retains_items(&self) -> bool {
        !self.consumes_items()
    }

    async fn get_instance(&self) -> Result<Option<Instance>> {
        Ok(Some(Instance {
            database: self.collection.to_string(),
            server: self.collection.process_id.clone(),
            cluster: Some(self.collection.get_uuid().await?),
            ..Instance::default()
        }))
    }

    /// Compares the collection's UUID and the server's process ID with `recorded_instance`. The UUID is the same on
    /// every member of a replica set, and differs in a restored dump.
    async fn match_instance(&self, recorded_instance: &Instance) -> Result<InstanceMatch> {
        if self.collection.to_string() != recorded_instance.database {
            return Ok(InstanceMatch::Other);
        }
        let is_same_uuid = Some(self.collection.get_uuid().await?) == recorded_instance.cluster;
        // A server restart changes the process ID. A source that consumes items has no unchanged sample to verify the
        // database with, so an equal UUID is sufficient for it.
        Ok(match (is_same_uuid, self.collection.process_id == recorded_instance.server) {
            (true, true) => InstanceMatch::Same,
            (true, false) if self.consumes_items() => InstanceMatch::Same,
            (true, false) | (false, true) => InstanceMatch::SameCluster,
            (false, false) => InstanceMatch::Other,
        })
    }

    async fn get_ids(&self) -> Result<SourceIds> {
        Ok(SourceIds { storage: Some(self.collection.get_uuid().await?), schema: 0 })
    }

    async fn sample_items(&self, count: usize) -> Result<Vec<ItemVersion>> {
        self.fetch_versions(Document::new(), count).await
    }

    async fn find_versions(&self, keys: &[Key]) -> Result<Vec<ItemVersion>> {
        let mut versions = Vec::new();
        for filter in self.key.build_key_filters(keys) {
            versions.extend(self.fetch_versions(filter?, keys.len()).await?);
        }
        Ok(versions)
    }

    async fn has_items(&self, side: Side, key: &Key) -> Result<bool> {
        let range = match side {
            Side::Below => self.key.resolve_range(&self.collection, None, Some(key)).await?,
            Side::Above => self.key.resolve_range(&self.collection, Some(key), None).await?,
        };
        let Some(range) = range else { return Ok(false) };
        Ok(self.collection.find_one(self.key.build_range_filter(&range)).await?.is_some())
    }
}
