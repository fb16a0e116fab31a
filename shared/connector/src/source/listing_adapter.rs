//! Adapts a [`ListingSource`] to the [`Source`] trait.

use std::sync::Arc;

use async_trait::async_trait;
use chunkline_api_client::check_credentials;
use chunkline_core::bounds::Bounds;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Columns, Item};
use itertools::Itertools;
use tokio::sync::mpsc;

use super::{Incremental, Listing, ListingSource, Setup, Source};

impl Listing {
    pub fn new(source: impl ListingSource, setup: &Setup<'_>) -> Result<Self> {
        source.api().map(|api| check_credentials(api, setup.secrets)).transpose()?;
        let columns = source.columns().clone();
        let find_index =
            |name: &str| columns.position(name).map_err(|error| setup.settings.table_error(error));
        let key_indexes: Vec<_> =
            source.list_key_fields().iter().map(|name| find_index(name)).try_collect()?;
        let (version_index, overlap) = match source.incremental() {
            None => (None, None),
            Some(Incremental::Version { field, overlap, look_back: None })
                if !key_indexes.is_empty() =>
            {
                (Some(find_index(field)?), *overlap)
            }
            Some(_) => {
                let message = "an incremental listing needs by = \"version\" and a `key`, and has no `look_back`";
                return Err(setup.settings.table_error(message));
            }
        };
        Ok(Self {
            source: Arc::new(source),
            columns,
            key_indexes,
            version_index,
            overlap,
            time_zone: setup.job.time_zone,
            secrets: setup.secrets.clone(),
            store: None,
        })
    }
}

#[async_trait]
impl Source for Listing {
    fn columns(&self) -> &Columns {
        &self.columns
    }

    fn identity(&self) -> String {
        self.source.identity()
    }

    fn key_name(&self) -> String {
        let names = self.key_indexes.iter().map(|index| self.columns[*index].name.as_str());
        ["position"].into_iter().chain(names).join(", ")
    }

    fn incremental(&self) -> Option<&Incremental> {
        self.source.incremental()
    }

    fn as_listing(&self) -> Option<&Listing> {
        Some(self)
    }

    fn is_countable(&self) -> bool {
        false
    }

    async fn count(&self) -> Result<u64> {
        Err(Error::fatal("a listing cannot be counted"))
    }

    /// Reads stored pages only.
    async fn read(&self, bounds: &Bounds, sender: mpsc::Sender<Vec<Item>>) -> Result<()> {
        self.read_stored_items(bounds, &sender).await.map(drop)
    }
}
