//! Compare-and-set: deletes or marks a document only if it is unchanged since it was read.
//!
//! The server cannot compute a digest, so the documents are fetched again, and those with the expected digest are
//! embedded in the filter of the write. The server compares each whole document and writes it atomically.

use std::collections::HashMap;

use bson::raw::RawArrayBuf;
use bson::{Document, RawDocumentBuf, rawdoc};
use chunkline_core::error::Result;
use chunkline_core::item::{ItemVersion, Key, compute_digest, encode_hash_key};
use chunkline_ledger::Attempt;
use itertools::Itertools;
use mongodb::options::FindOptions;

use crate::MongoSource;
use crate::paging::MAX_DOCUMENTS_PER_PAGE;
use crate::server::to_raw_document;

/// The maximum total size of the documents in one write, unless it has only one. The server's command limit is 16 MiB.
const MAX_WRITE_BYTES: usize = 4 << 20;

/// The number of documents in one statement of a write. The server's comparisons are quadratic in this number. Writing
/// 10,000 documents took 0.41 s with 1 per statement, 0.095 s with 32 and 0.18 s with 256.
const DOCUMENTS_PER_STATEMENT: usize = 32;

/// A document whose digest still matches the one in `item`.
struct UnchangedDocument<'a> {
    item: &'a ItemVersion,
    document: RawDocumentBuf,
}

impl MongoSource {
    /// Implements [`chunkline_connector::source::Consumable::consume`].
    pub(crate) async fn consume_unchanged(
        &self,
        items: &[ItemVersion],
        attempt: Attempt,
    ) -> Result<Vec<Key>> {
        let mut conflicts = Vec::new();
        for batch in items.chunks(MAX_DOCUMENTS_PER_PAGE as usize) {
            let mut remaining_items = batch.iter().collect_vec();
            // A reply is truncated at 16 MiB, so the remaining items are known to be missing only when a reply is
            // empty.
            while !remaining_items.is_empty() {
                let mut documents = self.fetch_documents(&remaining_items).await?;
                let (mut unchanged_documents, remaining_count) =
                    (Vec::new(), remaining_items.len());
                remaining_items.retain(|item| {
                    let Some(candidates) = documents.remove(&encode_hash_key(&item.key.0)) else {
                        return true;
                    };
                    let has_expected_digest = |document: &RawDocumentBuf| {
                        item.matches_digest(compute_digest(document.as_bytes()))
                    };
                    match candidates.into_iter().find(has_expected_digest) {
                        Some(document) => {
                            unchanged_documents.push(UnchangedDocument { item, document })
                        }
                        None => conflicts.push(item.key.clone()),
                    }
                    false
                });
                if remaining_items.len() == remaining_count {
                    break;
                }
                for batch in Self::split_into_writes(&unchanged_documents) {
                    conflicts.extend(self.write_batch(batch, attempt).await?);
                }
            }
            let missing_items = remaining_items
                .into_iter()
                .filter(|item| attempt == Attempt::First && item.has_digest());
            conflicts.extend(missing_items.map(|item| item.key.clone()));
        }
        Ok(conflicts)
    }

    /// Returns one page of the documents that have the keys of `items` and pass the item filter, grouped by encoded
    /// key. The result is empty only if no such document exists.
    async fn fetch_documents(
        &self,
        items: &[&ItemVersion],
    ) -> Result<HashMap<Vec<u8>, Vec<RawDocumentBuf>>> {
        let keys = items.iter().map(|item| item.key.clone()).collect_vec();
        for condition in self.key.build_key_filters(&keys) {
            let filter = self.build_item_filter(condition?);
            let documents = self
                .collection
                .find(filter, FindOptions::default(), MAX_DOCUMENTS_PER_PAGE)
                .await?;
            if !documents.is_empty() {
                let pair_with_key = |document: RawDocumentBuf| {
                    self.key.extract_key(&document).map(|key| (encode_hash_key(&key.0), document))
                };
                return documents
                    .into_iter()
                    .map(pair_with_key)
                    .process_results(|pairs| pairs.into_group_map());
            }
        }
        Ok(HashMap::new())
    }

    fn split_into_writes<'a>(
        mut remaining_documents: &'a [UnchangedDocument<'a>],
    ) -> impl Iterator<Item = &'a [UnchangedDocument<'a>]> {
        std::iter::from_fn(move || {
            let mut byte_count = 0;
            let is_within_limit = |unchanged_document: &&UnchangedDocument<'_>| {
                byte_count += unchanged_document.document.as_bytes().len();
                byte_count <= MAX_WRITE_BYTES
            };
            remaining_documents
                .split_off(..remaining_documents.iter().take_while(is_within_limit).count().max(1))
        })
    }

    /// Deletes or marks the documents that have not changed since they were fetched, and returns the conflicts.
    async fn write_batch(
        &self,
        batch: &[UnchangedDocument<'_>],
        attempt: Attempt,
    ) -> Result<Vec<Key>> {
        // Under a collation, different strings can compare equal, so each document gets its own statement, which also
        // compares hashes.
        let statement_size =
            if self.collection.collation.is_some() { 1 } else { DOCUMENTS_PER_STATEMENT };
        let filters =
            batch.chunks(statement_size).map(|documents| self.build_write_filter(documents));
        let mark_update =
            self.incremental_state.as_ref().and_then(|state| state.mark_update.as_ref());
        let written_count =
            self.collection.delete_or_update(filters.try_collect()?, mark_update).await?;
        if written_count >= batch.len() {
            return Ok(Vec::new());
        }

        let mut remaining_items =
            batch.iter().map(|unchanged_document| unchanged_document.item).collect_vec();
        let mut conflicts = Vec::new();
        loop {
            let documents = self.fetch_documents(&remaining_items).await?;
            let conflict_count = conflicts.len();
            conflicts.extend(
                remaining_items
                    .extract_if(.., |item| documents.contains_key(&encode_hash_key(&item.key.0))),
            );
            if conflicts.len() == conflict_count {
                break;
            }
        }
        // Another writer consumed some of the missing documents, and the server does not report which.
        if attempt == Attempt::First && written_count < remaining_items.len() {
            conflicts.extend(remaining_items);
        }
        Ok(conflicts.into_iter().map(|item| item.key.clone()).collect())
    }

    /// Returns a filter that matches only the unchanged documents in `batch`. It compares whole documents, so it needs
    /// no condition on the shard key or the source's `filter`.
    fn build_write_filter(&self, batch: &[UnchangedDocument<'_>]) -> Result<RawDocumentBuf> {
        let keys = batch
            .iter()
            .map(|unchanged_document| unchanged_document.item.key.clone())
            .collect_vec();
        let conditions: Vec<Document> = self.key.build_key_filters(&keys).try_collect()?;
        let key_filter = to_raw_document(&bson::doc! { "$or": conditions })?;
        let comparison = match batch {
            [only_document] => rawdoc! { "$let": {
                "vars": { "expected": { "$literal": only_document.document.clone() } },
                "in": { "$and": [
                    { "$eq": ["$$ROOT", "$$expected"] },
                    { "$eq": [{ "$toHashedIndexKey": "$$ROOT" }, { "$toHashedIndexKey": "$$expected" }] },
                ] },
            } },
            _ => {
                let documents: RawArrayBuf =
                    batch.iter().map(|unchanged_document| &unchanged_document.document).collect();
                rawdoc! { "$in": ["$$ROOT", { "$literal": documents }] }
            }
        };
        Ok(rawdoc! { "$and": [key_filter, { "$expr": comparison }] })
    }
}
