//! Sources that list their records page by page, and cannot list the same page again: paginated APIs.
//!
//! A [`Listing`] stores each page in the ledger with the cursor of the next one. Chunks are planned, republished and
//! retried from the stored pages, so a crash repeats only the requests in flight.

mod fetch_queue;
mod fetcher;
mod progress;
mod shift_check;
mod store;
mod types;
mod versions;

use std::sync::Arc;

use async_trait::async_trait;
use chrono::{DateTime, Utc};
use chrono_tz::Tz;
use chunkline_api_client::Calls;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Columns, Item, Key, Type, Value};
use chunkline_core::secret::Secrets;
use chunkline_job::Api;

use super::{Incremental, VersionDistance};
pub use fetch_queue::MAX_CONCURRENT_PAGES;
use store::PageStore;
pub use store::get_position;

/// A paginated listing. Wrap it in a [`Listing`] to get a [`Source`](super::Source).
#[async_trait]
pub trait ListingSource: Send + Sync + 'static {
    /// Values are converted to these types. A column of [`Type::Any`] is inferred from the first page if the sink's
    /// table has to be created.
    fn columns(&self) -> &Columns;

    /// Describes the listing, such as "the orders of shop 7". A run cannot be resumed if this text has changed.
    fn identity(&self) -> String;

    /// The names of the columns that identify a record. A record is dropped if the run has already listed its key. With
    /// no key, a listing cannot be restarted.
    fn list_key_fields(&self) -> Vec<String>;

    /// The API that [`Self::fetch_page`] calls through [`PageRequest::calls`], if any.
    fn api(&self) -> Option<&Api> {
        None
    }

    /// `None` or [`Incremental::Version`], from the source's `incremental` setting.
    fn incremental(&self) -> Option<&Incremental> {
        None
    }

    /// Fetches one page. A call that fails with [`Error::transient`] is repeated, and any other error ends the run.
    async fn fetch_page(&self, request: PageRequest<'_>) -> Result<PageResponse>;

    /// Returns a value for each column from one of [`Page::records`]. An error fails the record's item. A retry parses
    /// the stored record again.
    fn parse_record(&self, record: &str) -> Vec<Result<Value>>;
}

#[derive(Clone, Copy)]
pub struct PageRequest<'a> {
    /// The [`Page::next_cursor`] of the previous page, or `None` for the first page.
    pub cursor: Option<&'a str>,
    /// For an incremental source, the lowest version to list: an integer, a date, a timestamp or an instant.
    pub since: Option<&'a Value>,
    /// The API client. It treats every request as idempotent, and neither saves nor caches a response.
    pub calls: &'a Calls,
}

pub enum PageResponse {
    Page(Page),
    /// The API no longer accepts the request's cursor, for this reason. The listing restarts from its first page.
    CursorExpired(String),
}

#[derive(Debug, Default)]
pub struct Page {
    /// Each record as text, such as JSON. They are stored in the ledger, so they must hold no credentials.
    pub records: Vec<String>,
    /// `None` on the last page. It is stored in the ledger.
    pub next_cursor: Option<String>,
    /// The cursors that are expected to follow `next_cursor`. Their pages are fetched concurrently.
    pub predicted_cursors: Vec<String>,
    /// The number of records in the whole listing, if the API reports it.
    pub total_count: Option<u64>,
    /// Whether the page is addressed by a number or an offset, so that records can shift between pages. Unless
    /// consecutive pages overlap, the listing is read again to verify that no record was skipped. That pass requires
    /// key fields and empty `predicted_cursors`.
    pub is_numbered: bool,
    /// Whether the page was requested at the offset of the previous page's last record.
    pub overlaps_previous: bool,
    /// Whether the listing is declared not to change while it is read, so that its numbered pages are not verified.
    pub skips_verification: bool,
    /// The API's clock when it responded, which bounds an incremental cursor.
    pub server_time: Option<DateTime<Utc>>,
}

/// The [`Source`](super::Source) for a [`ListingSource`]. An item's key is its position in the listing, followed by its
/// key fields.
#[derive(Clone)]
pub struct Listing {
    pub(super) source: Arc<dyn ListingSource>,
    /// The source's columns, with any types that were inferred.
    pub(super) columns: Columns,
    pub(super) key_indexes: Vec<usize>,
    pub(super) version_index: Option<usize>,
    pub(super) overlap: Option<VersionDistance>,
    pub(super) time_zone: Option<Tz>,
    pub(super) secrets: Secrets,
    /// Set by [`Self::bind_to_step`].
    pub(super) store: Option<PageStore>,
}

/// A record's position, and the result of [`ListingSource::parse_record`].
type ParsedRecord = (i64, Vec<Result<Value>>);

impl Listing {
    pub fn has_untyped_columns(&self) -> bool {
        self.columns.iter().any(|column| column.kind == Type::Any)
    }

    fn parse_record(&self, record: &str) -> Result<Vec<Result<Value>>> {
        let values = self.source.parse_record(record);
        if values.len() != self.columns.len() {
            return Err(Error::fatal(format!(
                "`parse_record` returned {} values for {} columns",
                values.len(),
                self.columns.len()
            )));
        }
        Ok(values)
    }

    fn build_item(&self, (position, values): ParsedRecord) -> Item {
        let key_values = self
            .key_indexes
            .iter()
            .map(|index| values[*index].as_ref().cloned().unwrap_or_default());
        let key = Key([position.into()].into_iter().chain(key_values).collect());
        let null_key_index =
            self.key_indexes.iter().find(|index| matches!(values[**index], Ok(Value::Null)));
        let row = match null_key_index {
            Some(index) => Err(format!("the key field `{}` is null", self.columns[*index].name)),
            None => self.convert_values(values),
        };
        Item { key, row, digest: 0 }
    }
}
