//! Records the keys of a time window, and detects keys that were also in an earlier window.

use chunkline_core::error::Result;
use chunkline_core::execution::StepId;
use chunkline_core::item::Key;
use chunkline_core::window::{TimeWindow, Window};
use chunkline_ledger::{KeyPage, WindowSummary};
use itertools::Itertools;

use super::cursor::Cursor;

/// At 8 bytes per key hash, a full page takes 400 KB.
pub(super) const KEYS_PER_PAGE: usize = 50_000;
const MAX_LISTED_KEYS: usize = 10;

/// A key count, and the first `MAX_LISTED_KEYS` keys for an error message.
#[derive(Default)]
pub(super) struct ReportedKeys {
    pub count: u64,
    first_keys: Vec<Key>,
}

impl ReportedKeys {
    pub fn add_key(&mut self, key: &Key) {
        self.count += 1;
        self.first_keys.extend((self.first_keys.len() < MAX_LISTED_KEYS).then(|| key.clone()));
    }

    pub fn format_keys(&self, cursor: &Cursor<'_>) -> String {
        format!("({} {})", cursor.chunk_step.definition.key_name, self.first_keys.iter().join("; "))
    }
}

/// Stores the hashes of the keys in `window` as the key pages of `step`, which must have no stored page other than page
/// 0. Returns the keys that were also in an earlier window, or an empty result if the step is idempotent.
pub(super) async fn record_keys(
    cursor: &Cursor<'_>,
    step: &StepId,
    window: TimeWindow,
) -> Result<ReportedKeys> {
    let Cursor { ledger, job, step_index: index, chunk_step, execution, .. } = *cursor;
    let source = job.open_source(&chunk_step.settings, Some(Window::Time(window))).await?;
    let checksum = source.require_windowed()?.compute_key_checksum().await?;
    let mut hash_count = 0;
    let (mut repeated_keys, mut after_key) = (ReportedKeys::default(), None);
    for page_number in 0.. {
        let keys =
            source.require_windowed()?.list_keys(after_key.as_ref(), None, KEYS_PER_PAGE).await?;
        let page = KeyPage::new(keys.get(KEYS_PER_PAGE - 1).cloned(), &keys);
        if window.after.is_some() && !chunk_step.is_idempotent() {
            let recorded_hashes =
                ledger.find_recorded_hashes(&job.definition, index, &page).await?;
            (keys.iter().zip(page.get_hashes()))
                .filter(|(_, hash)| recorded_hashes.contains(*hash))
                .for_each(|(key, _)| repeated_keys.add_key(key));
        }
        ledger.put_key_page(execution, &job.definition, (step, page_number), &page).await?;
        hash_count += keys.len();
        after_key = page.last_key;
        if after_key.is_none() {
            break;
        }
    }
    let key_name = chunk_step.definition.key_name.clone();
    ledger
        .put_window_summary(
            execution,
            step,
            &WindowSummary { window, key_name, hash_count, checksum },
        )
        .await?;
    Ok(repeated_keys)
}
