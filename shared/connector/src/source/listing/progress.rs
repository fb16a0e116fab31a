//! The progress of a listing: its cursor, and the keys of the records that it has read.
//!
//! A *pass* reads the listing from its first page. Another pass follows if a cursor expires, or if records may have
//! been skipped. A record whose key any pass has seen is dropped.

use std::fmt::Write;

use chunkline_api_client::compress;
use chunkline_core::error::{Error, Result};
use chunkline_core::hash::compute_stable_hash;
use chunkline_core::item::Value;
use chunkline_ledger::{HashIndex, StoredPage};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use super::shift_check::ShiftCheck;
use super::store::{PageStore, decode_stored};
use super::versions::ObservedVersions;
use super::{Listing, Page, ParsedRecord};

/// The maximum number of additional passes after a pass that is unverified or has fewer records than the reported
/// total.
const MAX_RECHECK_COUNT: u32 = 3;

/// The limit on consecutive passes whose cursor expires before they read more pages than an earlier pass.
const MAX_STALLED_PASSES: u32 = 2;

/// A page can repeat once if records shift by a whole page, but is unlikely to repeat twice.
const MAX_PAGE_REPEATS: u32 = 1;

/// The state after a page, which is stored with that page.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct ListingState {
    pub page_count: i64,
    pub item_count: i64,
    /// The cursor of the next page, or `None` at the start of a pass.
    pub cursor: Option<String>,
    pub is_closed: bool,
    pub versions: ObservedVersions,
    pass: Pass,
    recheck_count: u32,
    /// The number of pages of the longest pass whose cursor expired.
    max_pass_length: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct Pass {
    number: u64,
    page_count: u64,
    /// The number of records, excluding those that an earlier page of this pass had.
    record_count: u64,
    repeat_count: u64,
    first_total: Option<u64>,
    last_total: Option<u64>,
    has_total_decreased: bool,
    shift_check: ShiftCheck,
}

#[derive(Default)]
pub(super) struct ListingProgress {
    pub state: ListingState,
    /// The hashes of the keys of all passes, and of the keys and cursors of each pass.
    seen_hashes: HashIndex,
    /// The hashes that were added since the last stored page.
    new_hashes: Vec<u8>,
    previous_page_key_hashes: Vec<u128>,
    page_repeat_count: u32,
    stalled_pass_count: u32,
}

pub(super) struct AcceptedPage {
    pub stored_page: StoredPage,
    pub new_records: Vec<ParsedRecord>,
    /// The error that ends the run once the page is stored.
    pub error: Option<Error>,
}

impl ListingProgress {
    pub async fn load(PageStore { ledger, execution, .. }: &PageStore) -> Result<Self> {
        let (mut progress, mut last_page) = (Self::default(), None);
        loop {
            let pages = ledger.list_pages(&execution.into(), last_page.as_ref()).await?;
            for hash in pages.iter().flat_map(|page| page.hashes.as_chunks().0) {
                progress.seen_hashes.insert(u128::from_le_bytes(*hash))?;
            }
            let Some(page) = pages.into_iter().next_back() else { return Ok(progress) };
            progress.state = decode_stored(&page.state)?;
            last_page = Some(page);
        }
    }

    /// Advances the state past `page`.
    pub fn accept_page(&mut self, listing: &Listing, page: Page) -> Result<AcceptedPage> {
        let start_position = self.state.item_count;
        let (texts, new_records) = self.select_new_records(listing, &page.records)?;
        if page.is_numbered && !page.skips_verification {
            self.check_overlap(&page)?;
        }
        if let Some(cursor) = &page.next_cursor
            && !self.insert_hash(compute_stable_hash(&(self.state.pass.number, cursor)))?
        {
            let message = "the API returned the cursor of an earlier page, so the listing would never end; check `pagination`";
            return Err(Error::fatal(message).with_code("listing_cursor_repeated"));
        }
        let ListingState { pass, versions, page_count, .. } = &mut self.state;
        if *page_count == 0 {
            versions.first_page_max = versions.max.clone();
        }
        *page_count += 1;
        pass.page_count += 1;
        if let Some(total) = page.total_count {
            pass.first_total.get_or_insert(total);
            pass.has_total_decreased |= pass.last_total.replace(total) > Some(total);
        }
        self.state.cursor = page.next_cursor;
        let error = match self.state.cursor {
            Some(_) => None,
            // With no key there is no further pass, so the page is not stored, and a resumed run fetches it again.
            None if listing.key_indexes.is_empty() => {
                self.end_pass(page.is_numbered, false).map(|()| None)?
            }
            None => self.end_pass(page.is_numbered, true).err(),
        };
        let stored = StoredPage {
            page: self.state.page_count,
            start_position,
            end_position: self.state.item_count,
            state: compress(&self.state),
            hashes: std::mem::take(&mut self.new_hashes),
            records: (!texts.is_empty()).then(|| compress(&texts)),
        };
        Ok(AcceptedPage { stored_page: stored, new_records, error })
    }

    /// Records whether `page`, whose keys are in `previous_keys`, starts with a record of an earlier page.
    fn check_overlap(&mut self, page: &Page) -> Result<()> {
        let mut is_contiguous = self.state.pass.page_count == 0;
        // A pass that may have a gap no longer needs the hashes.
        if !self.state.pass.shift_check.may_have_gap {
            // The whole record is compared, since an update may have moved it to another position.
            let seed = !self.state.pass.number;
            for (index, record) in page.records.iter().enumerate() {
                let is_new = self.insert_hash(xxh3_128_with_seed(record.as_bytes(), seed))?;
                is_contiguous |= index == 0 && !is_new && page.overlaps_previous;
            }
        }
        let Pass { shift_check, repeat_count, .. } = &mut self.state.pass;
        shift_check.may_have_gap |= !is_contiguous;
        let first_key_hash = self.previous_page_key_hashes.first().map(|hash| *hash as u64);
        if page.overlaps_previous
            && first_key_hash.is_some()
            && first_key_hash == shift_check.last_key_hash
        {
            *repeat_count -= 1;
        }
        shift_check.last_key_hash = self.previous_page_key_hashes.last().map(|hash| *hash as u64);
        Ok(())
    }

    /// Starts another pass, because the API has rejected the cursor for `reason`.
    pub fn restart_after_expiry(&mut self, listing: &Listing, reason: &str) -> Result<()> {
        let ListingState { pass, max_pass_length, cursor, .. } = &mut self.state;
        self.stalled_pass_count =
            if pass.page_count > *max_pass_length { 0 } else { self.stalled_pass_count + 1 };
        *max_pass_length = pass.page_count.max(*max_pass_length);
        let page_number = pass.page_count + 1;
        if cursor.is_none()
            || listing.key_indexes.is_empty()
            || self.stalled_pass_count >= MAX_STALLED_PASSES
        {
            return Err(Error::fatal(format!(
                "the API rejects the cursor of page {page_number}, and restarting the listing does not help: {reason}"
            ))
            .with_code("listing_cursor_rejected"));
        }
        tracing::warn!(
            "the cursor of page {page_number} has expired, so the listing restarts: {reason}"
        );
        self.start_pass();
        Ok(())
    }

    fn start_pass(&mut self) {
        self.state.pass = Pass { number: self.state.pass.number + 1, ..Pass::default() };
        self.state.cursor = None;
        self.previous_page_key_hashes.clear();
    }

    /// Closes the listing, or starts another pass if this one may have skipped records.
    fn end_pass(&mut self, is_numbered: bool, can_restart: bool) -> Result<()> {
        let ListingState { pass, recheck_count, item_count, .. } = &self.state;
        let (is_recheck, item_count) = (*recheck_count > 0, item_count.cast_unsigned());
        let is_count_consistent = match pass.first_total {
            Some(total) => {
                (pass.record_count >= total && !pass.has_total_decreased)
                    || (is_recheck && item_count >= total)
            }
            // A record that moves to a later page shifts another one to a page that was already read.
            None => is_recheck || !is_numbered || pass.repeat_count == 0,
        };
        if is_count_consistent && pass.shift_check.is_verified() {
            if pass.repeat_count > 0 {
                tracing::info!(
                    "dropped {} records whose key an earlier page had",
                    pass.repeat_count
                );
            }
            self.state.is_closed = true;
            return Ok(());
        }
        let error = match pass.first_total {
            Some(total) if !is_count_consistent => Error::fatal(format!(
                "the listing has {item_count} distinct records, but the API reports a total of {total}; check `key`, \
                 `pagination` and its `start`, or resume to list it again"
            ))
            .with_code("listing_incomplete"),
            _ => Error::fatal(
                "records shift between the numbered pages in every pass, so one may be missing; check that `key` is \
                 unique and the order is stable, use `offset` or `cursor` pagination, or resume to list it again",
            )
            .with_code("listing_unstable"),
        };
        let shift_check = pass.shift_check.create_next(pass.repeat_count > 0);
        if !can_restart {
            return Err(error);
        }
        self.start_pass();
        self.state.pass.shift_check = shift_check;
        self.state.recheck_count += 1;
        if self.state.recheck_count > MAX_RECHECK_COUNT {
            return Err(error);
        }
        tracing::info!("the listing is read again, to verify that no record was skipped");
        Ok(())
    }

    /// Returns the text and the values of each of `records` whose key is new.
    fn select_new_records<'a>(
        &mut self,
        listing: &Listing,
        records: &'a [String],
    ) -> Result<(Vec<&'a str>, Vec<ParsedRecord>)> {
        let (mut texts, mut new_records, mut keys) = (Vec::new(), Vec::new(), Vec::new());
        let (mut key_text, mut has_key, mut key_error) = (String::new(), false, None);
        for record in records {
            let values = listing.parse_record(record)?;
            listing.observe_version(&mut self.state.versions, &values)?;
            let is_new = match format_key(listing, &values, &mut key_text) {
                Ok(()) if key_text.is_empty() => {
                    self.state.pass.record_count += 1;
                    true
                }
                Ok(()) => {
                    has_key = true;
                    self.register_key(&key_text, records, &mut keys)?
                }
                // The item fails. Its text is used as its key, so that it fails only once.
                Err(error) => {
                    key_error = Some(error);
                    self.register_key(record, records, &mut keys)?
                }
            };
            if is_new {
                self.state.item_count += 1;
                texts.push(record.as_str());
                new_records.push((self.state.item_count, values));
            }
        }
        if let Some(error) = key_error.filter(|_| !has_key && self.state.page_count == 0) {
            return Err(error.at("no record of the first page has a key").escalate_to_fatal());
        }
        let is_repeat = !keys.is_empty() && keys == self.previous_page_key_hashes;
        self.page_repeat_count = if is_repeat { self.page_repeat_count + 1 } else { 0 };
        self.previous_page_key_hashes = keys;
        if self.page_repeat_count > MAX_PAGE_REPEATS {
            let message = "the API returns the same page for every request; check `pagination`";
            return Err(Error::fatal(message).with_code("listing_page_repeated"));
        }
        Ok((texts, new_records))
    }

    /// Counts the next of `records`, and returns whether its key is new. `keys` has the hashes of those before it.
    fn register_key(
        &mut self,
        key: &str,
        records: &[String],
        keys: &mut Vec<u128>,
    ) -> Result<bool> {
        let hash = xxh3_128(key.as_bytes());
        let is_new = self.insert_hash(hash)?;
        let is_new_in_pass = match self.state.pass.number {
            0 => is_new,
            pass_number => self.insert_hash(xxh3_128_with_seed(key.as_bytes(), pass_number))?,
        };
        if is_new_in_pass {
            let is_in_previous_pass = match self.state.pass.number {
                0 | 1 => !is_new,
                // This is the key's last lookup with the previous pass's seed, so the insertion has no effect.
                number => !self.insert_hash(xxh3_128_with_seed(key.as_bytes(), number - 1))?,
            };
            self.state.pass.shift_check.count_key(is_in_previous_pass);
        }
        let same_page_index =
            (!is_new_in_pass).then(|| keys.iter().position(|other| *other == hash)).flatten();
        match same_page_index {
            Some(index) if records[index] != records[keys.len()] => {
                return Err(Error::fatal(format!(
                    "two different records of one page have the key {}; `key` must be unique",
                    key.split_terminator('\0').join(", ")
                ))
                .with_code("listing_key_duplicate"));
            }
            None if !is_new_in_pass => self.state.pass.repeat_count += 1,
            _ => self.state.pass.record_count += 1,
        }
        keys.push(hash);
        Ok(is_new)
    }

    fn insert_hash(&mut self, hash: u128) -> Result<bool> {
        let is_new = self.seen_hashes.insert(hash)?;
        if is_new {
            self.new_hashes.extend(hash.to_le_bytes());
        }
        Ok(is_new)
    }
}

/// Replaces `text` with the key in `values`. It is formatted before conversion, so it does not depend on `types`.
fn format_key(listing: &Listing, values: &[Result<Value>], text: &mut String) -> Result<()> {
    text.clear();
    for index in &listing.key_indexes {
        match &values[*index] {
            Ok(Value::Null) => {
                return Err(Error::item(format!("`{}` is null", listing.columns[*index].name)));
            }
            Ok(value) => write!(text, "{value}\0").expect("writing to a string cannot fail"),
            Err(error) => return Err(error.clone()),
        }
    }
    Ok(())
}
