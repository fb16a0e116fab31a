//! Binds a listing to a step of a run, and reads the pages that are stored for that step.

use std::time::Duration;

use chunkline_api_client::{ApiClient, decompress};
use chunkline_core::bounds::Bounds;
use chunkline_core::error::{Class, Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_core::item::{Item, Key, Value};
use chunkline_database::Database;
use chunkline_job::Job;
use chunkline_ledger::Ledger;
use itertools::Itertools;
use tempfile::TempDir;
use tokio::sync::mpsc;

use super::Listing;

/// How often a preview checks whether its API is unavailable.
const BLOCKED_POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(crate) struct PageStore {
    pub ledger: Ledger,
    pub execution: StepExecutionId,
    pub client: ApiClient,
}

/// Returns the 1-based position that the `key` of a listing item holds. For `None`, returns 0, the position before the
/// first item.
pub fn get_position(key: Option<&Key>) -> i64 {
    match key.and_then(|key| key.0.first()) {
        Some(Value::Integer(position)) => *position,
        _ => 0,
    }
}

impl Listing {
    /// Returns a copy of the listing whose stored pages and API usage belong to `execution`.
    pub fn bind_to_step(&self, ledger: &Ledger, execution: &StepExecutionId) -> Result<Self> {
        let client = ApiClient::with_secrets(ledger.clone(), self.secrets.clone())?;
        let store = PageStore { ledger: ledger.clone(), execution: execution.clone(), client };
        Ok(Self { store: Some(store), ..self.clone() })
    }

    /// Fetches at least `item_limit` items (all items if it is `None`) into a temporary ledger in the returned
    /// directory. Unlike a run, it does not wait for an API that is unavailable.
    pub async fn fetch_preview(
        &self,
        job: &Job,
        item_limit: Option<u64>,
    ) -> Result<(Self, TempDir)> {
        let directory = TempDir::new().map_err(|error| Error::from_source(Class::Fatal, error))?;
        let url = format!("sqlite://{}", directory.path().join("preview.db").display());
        let ledger = Ledger::open(&Database::open(&url).await?).await?;
        let execution = ledger.start_run_if_first(job, None, 1, &[]).await?;
        let execution = execution.expect("a new ledger has no other run").with_step(1);
        let listing = self.bind_to_step(&ledger, &execution)?;
        let wait_until_blocked = async {
            loop {
                tokio::time::sleep(BLOCKED_POLL_INTERVAL).await;
                if let Some(reason) = listing.get_blocked_reason() {
                    break reason;
                }
            }
        };
        tokio::select! {
            outcome = listing.fetch_pages(item_limit, None) => outcome?,
            reason = wait_until_blocked => return Err(Error::fatal(reason)),
        };
        Ok((listing, directory))
    }

    /// Returns why the listing's calls are blocked, or `None` if they wait only for normal rate limiting.
    pub fn get_blocked_reason(&self) -> Option<String> {
        let store = self.store.as_ref()?;
        store.client.get_blocked_reason(&store.execution)
    }

    /// Makes the pages up to the item `last_key` durable. Call it before planning a chunk that ends at `last_key`.
    pub async fn flush_pages(&self, last_key: Option<&Key>) -> Result<()> {
        let PageStore { ledger, execution, .. } = self.get_store()?;
        ledger.flush_pages(execution, get_position(last_key)).await
    }

    pub(super) fn get_store(&self) -> Result<&PageStore> {
        self.store.as_ref().ok_or_else(|| Error::fatal("a listing is read only by a started step"))
    }

    /// Returns the start position and the records of the stored page that holds `position`.
    pub(super) async fn find_page(&self, position: i64) -> Result<Option<(i64, Vec<String>)>> {
        let PageStore { ledger, execution, .. } = self.get_store()?;
        let page = ledger.find_page_records(&execution.into(), position).await?;
        page.map(|(start_position, content)| Ok((start_position, decode_stored(&content)?)))
            .transpose()
    }

    /// Sends the stored items within `bounds` to `sender`, and returns the item count.
    pub async fn read_stored_items(
        &self,
        bounds: &Bounds,
        sender: &mpsc::Sender<Vec<Item>>,
    ) -> Result<u64> {
        let (mut positions, is_bounded) = match bounds {
            Bounds::Range { after, through, .. } => {
                let last_position =
                    through.as_ref().map_or(i64::MAX - 1, |key| get_position(Some(key)));
                let range = get_position(after.as_ref()) + 1..last_position + 1;
                (itertools::Either::Left(range).peekable(), through.is_some())
            }
            Bounds::Keys(keys) => {
                let positions = keys.iter().map(|key| get_position(Some(key))).sorted();
                (itertools::Either::Right(positions).peekable(), true)
            }
        };
        let mut item_count = 0;
        while let Some(&position) = positions.peek() {
            let Some((start_position, records)) = self.find_page(position).await? else {
                if !is_bounded {
                    break;
                }
                // The chunk has completed meanwhile, which the producer sees when it reloads its state.
                return Err(Error::transient(format!(
                    "the page of position {position} is deleted"
                )));
            };
            let mut items = Vec::new();
            while let Some(position) =
                positions.next_if(|next| next - start_position <= records.len() as i64)
            {
                let values =
                    self.parse_record(&records[(position - start_position - 1) as usize])?;
                items.push(self.build_item((position, values)));
            }
            item_count += items.len() as u64;
            if sender.send(items).await.is_err() {
                break;
            }
        }
        Ok(item_count)
    }
}

pub(super) fn decode_stored<T: serde::de::DeserializeOwned>(content: &[u8]) -> Result<T> {
    decompress(content).ok_or_else(|| Error::fatal("the ledger contains an invalid page"))
}
