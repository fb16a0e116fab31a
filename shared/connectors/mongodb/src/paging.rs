//! Keyset pagination, in short queries that leave no cursor open on the server.

use bson::{Document, RawDocumentBuf, doc};
use chunkline_connector::source::{BATCH_BYTES, Boundary};
use chunkline_core::bounds::{Bounds, ModuloPartition};
use chunkline_core::error::Result;
use chunkline_core::item::{Item, Key, Value, compute_digest};
use mongodb::options::FindOptions;
use tokio::sync::mpsc;

use crate::key::{ASCENDING, DESCENDING, KeyRange};
use crate::{MongoSource, build_conjunction};

/// The maximum number of documents in a page. Each page is one server reply. At this size, the round-trip time is
/// negligible.
pub(crate) const MAX_DOCUMENTS_PER_PAGE: u32 = 5000;

impl MongoSource {
    pub(crate) async fn read_and_verify(
        &self,
        bounds: &Bounds,
        sender: &mpsc::Sender<Vec<Item>>,
    ) -> Result<()> {
        let last_key = self.read_pages(bounds, sender).await?;
        match bounds {
            Bounds::Range { through, .. } if through.is_none() || *through != last_key => {
                self.verifier.verify_read(std::slice::from_ref(self)).await
            }
            _ => Ok(()),
        }
    }

    /// Sends the items within `bounds` to `sender`, and returns the last key that was read.
    async fn read_pages(
        &self,
        bounds: &Bounds,
        sender: &mpsc::Sender<Vec<Item>>,
    ) -> Result<Option<Key>> {
        let Some((range, conditions)) = self.resolve_bounds(bounds).await? else { return Ok(None) };
        // Consuming an item needs the digest of its whole document, so no projection is used in that case.
        let projection =
            self.fields.build_projection(&self.key.path).filter(|_| !self.consumes_items());
        let mut last_key = None;
        for condition in conditions {
            let fetch_next_page = async |range: Option<&KeyRange>| match range {
                Some(range) => self.fetch_page(range, &condition, projection.clone()).await,
                None => Ok(Vec::new()),
            };
            let mut page = fetch_next_page(Some(&range)).await?;
            // A page may be truncated by the reply size limit, so only an empty page indicates the end.
            while let Some(last_document) = page.last().filter(|_| !sender.is_closed()) {
                let remaining_range = range
                    .clone()
                    .start_after(last_key.insert(self.key.extract_key(last_document)?))?;
                (page, _) = tokio::try_join!(
                    fetch_next_page(remaining_range.as_ref()),
                    self.send_page(page, sender)
                )?;
            }
        }
        Ok(last_key)
    }

    /// Returns the key range that contains `bounds`, and disjoint filters that select their documents within it.
    pub(crate) async fn resolve_bounds(
        &self,
        bounds: &Bounds,
    ) -> Result<Option<(KeyRange, Vec<Document>)>> {
        let (after, through, conditions) = match bounds {
            Bounds::Range { after, through, residue: partition } => {
                let condition =
                    partition.map(|partition| self.build_modulo_filter(partition, after.as_ref()));
                (after.as_ref(), through.as_ref(), vec![condition.unwrap_or_default()])
            }
            Bounds::Keys(keys) => {
                (None, None, self.key.build_key_filters(keys).collect::<Result<_>>()?)
            }
        };
        Ok(self
            .key
            .resolve_range(&self.collection, after, through)
            .await?
            .map(|range| (range, conditions)))
    }

    /// Returns the filter for the keys of one modulo partition. The result of `$mod` has the sign of the key, so
    /// negative keys need a second condition. It is omitted if `after` is not negative, which lets the server skip
    /// other keys in the index without fetching their documents.
    fn build_modulo_filter(
        &self,
        ModuloPartition { modulo, remainder }: ModuloPartition,
        after: Option<&Key>,
    ) -> Document {
        let (modulo, remainder) = (i64::from(modulo), i64::from(remainder));
        let build_mod_filter =
            |remainder: i64| doc! { self.key.path.to_string(): { "$mod": [modulo, remainder] } };
        match after.map(|key| &key.0[..]) {
            Some([Value::Integer(0..)]) => build_mod_filter(remainder),
            _ => {
                doc! { "$or": [build_mod_filter(remainder), build_mod_filter(remainder - modulo)] }
            }
        }
    }

    /// Returns the first page of documents in `range` that match `condition`.
    pub(crate) async fn fetch_page(
        &self,
        range: &KeyRange,
        condition: &Document,
        projection: Option<Document>,
    ) -> Result<Vec<RawDocumentBuf>> {
        let build_filter = |range| {
            self.build_item_filter(build_conjunction([
                self.key.build_range_filter(range),
                condition.clone(),
            ]))
        };
        let options =
            FindOptions::builder().sort(self.key.build_sort(ASCENDING)).projection(projection);
        let page = self
            .collection
            .find(build_filter(range), options.build(), MAX_DOCUMENTS_PER_PAGE)
            .await?;
        // Check for duplicate keys across shards that were inserted during the run. The next page starts after this
        // page's last key, so it would skip a duplicate of that key.
        if let Some(last_document) = page.last().filter(|_| self.collection.may_be_sharded) {
            let page_range = range.clone().truncate_after(&self.key.extract_key(last_document)?)?;
            self.key.check_unique(&self.collection, build_filter(&page_range)).await?;
        }
        Ok(page)
    }

    async fn send_page(
        &self,
        page: Vec<RawDocumentBuf>,
        sender: &mpsc::Sender<Vec<Item>>,
    ) -> Result<()> {
        let mut page = page.into_iter().peekable();
        while page.peek().is_some() {
            let (mut batch, mut byte_count) = (Vec::new(), 0);
            while let Some(document) = page.next_if(|_| byte_count < BATCH_BYTES) {
                let row = self.fields.decode_row(&document).map_err(|error| error.to_string());
                let digest =
                    if self.consumes_items() { compute_digest(document.as_bytes()) } else { 0 };
                let item = Item { key: self.key.extract_key(&document)?, row, digest };
                byte_count += item.size();
                batch.push(item);
            }
            if sender.send(batch).await.is_err() {
                break;
            }
        }
        Ok(())
    }

    pub(crate) async fn find_boundary(
        &self,
        after: Option<&Key>,
        item_count: u64,
    ) -> Result<Option<Boundary>> {
        let Some(range) = self.key.resolve_range(&self.collection, after, None).await? else {
            return Ok(None);
        };
        let remaining_filter = self.build_item_filter(self.key.build_range_filter(&range));
        let find_key = |direction, skip| {
            self.key.find_first_key(&self.collection, remaining_filter.clone(), direction, skip)
        };
        Ok(match find_key(ASCENDING, item_count.saturating_sub(1)).await? {
            Some(through) => Some(Boundary { through, is_last: false }),
            None => {
                find_key(DESCENDING, 0).await?.map(|through| Boundary { through, is_last: true })
            }
        })
    }
}
