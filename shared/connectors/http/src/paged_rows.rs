//! `pagination` on the processor: replaces a row with the records of all of its pages.

use std::collections::HashSet;

use chunkline_api_client::Calls;
use chunkline_connector::processor::{MAX_CHUNK_OUTPUT_MIB, Outcome};
use chunkline_connector::source::PageResponse;
use chunkline_core::error::{Error, Result};
use chunkline_core::hash::compute_stable_hash;
use chunkline_core::item::Row;
use itertools::Itertools;

use crate::Http;

/// The maximum number of passes over an item's pages before the item fails.
const MAX_PASS_COUNT: u32 = 4;

/// The result of reading an item's pages once.
enum PassOutcome {
    Complete(Vec<String>),
    /// Records may have shifted between numbered pages, so the next pass must return the same ones.
    Unverified(Vec<String>),
    Incomplete(Error),
}

impl Http {
    pub(crate) async fn expand_pages(
        &self,
        row: &Row,
        row_id: u128,
        calls: &Calls,
    ) -> Result<Outcome> {
        let (mut previous_records, mut error) = (None, build_unstable_error());
        for pass in 0..MAX_PASS_COUNT {
            // A later pass needs new responses, also in a retry. A redelivery of the chunk replays the saved ones.
            let request_id = match pass {
                0 => row_id,
                _ => compute_stable_hash(&(row_id, pass, calls.get_chunk_id().chunk)),
            };
            let records = match self.read_pages(row, row_id, request_id, calls).await? {
                PassOutcome::Complete(records) => records,
                PassOutcome::Unverified(records) if previous_records.as_ref() == Some(&records) => {
                    records
                }
                PassOutcome::Unverified(records) => {
                    previous_records = Some(records);
                    continue;
                }
                PassOutcome::Incomplete(pass_error) => {
                    error = pass_error;
                    continue;
                }
            };
            let rows = records.iter().map(|record| self.reader.build_output_row(row, record));
            let rows: Vec<Row> = rows.try_collect()?;
            return Ok(if rows.is_empty() { Outcome::Skip } else { Outcome::Expand(rows) });
        }
        Err(error)
    }

    async fn read_pages(
        &self,
        row: &Row,
        row_id: u128,
        request_id: u128,
        calls: &Calls,
    ) -> Result<PassOutcome> {
        let is_later_pass = request_id != row_id;
        let request = self.request_builder.build_request(&self.api, &[(row, request_id)])?;
        let (mut records, mut cursor, mut totals) =
            (Vec::<String>::new(), None::<String>, Vec::new());
        let (mut seen_cursors, mut seen_records) = (HashSet::new(), HashSet::new());
        let (mut byte_count, mut needs_verification) = (0, false);
        loop {
            let mut page = match self
                .fetch_page(request.clone(), cursor.as_deref(), vec![row_id], is_later_pass, calls)
                .await?
            {
                PageResponse::Page(page) => page,
                PageResponse::CursorExpired(reason) => {
                    return Ok(PassOutcome::Incomplete(
                        Error::item(reason).with_code("listing_cursor_rejected"),
                    ));
                }
            };
            if page.overlaps_previous {
                if page.records.first() != records.last() {
                    return Ok(PassOutcome::Incomplete(build_unstable_error()));
                }
                page.records.remove(0);
            } else {
                needs_verification |=
                    page.is_numbered && !page.skips_verification && cursor.is_some();
            }
            let is_third_copy =
                records.rchunks(page.records.len().max(1)).take(2).eq([&page.records[..]; 2]);
            if is_third_copy && page.total_count.is_none() {
                let message = "the API returns the same page for every request; check `pagination`";
                return Err(Error::fatal(message).with_code("listing_page_repeated"));
            }
            if page.is_numbered {
                let hashes = page.records.iter().map(compute_stable_hash).collect_vec();
                needs_verification |= hashes.iter().any(|hash| seen_records.contains(hash));
                seen_records.extend(hashes);
            }
            byte_count += page.records.iter().map(String::len).sum::<usize>();
            if byte_count > MAX_CHUNK_OUTPUT_MIB << 20 {
                return Err(Error::item(format!(
                    "its pages exceed {MAX_CHUNK_OUTPUT_MIB} MiB; use an `http` source"
                )));
            }
            totals.extend(page.total_count);
            records.extend(page.records);
            let Some(next_cursor) = page.next_cursor else { break };
            if !seen_cursors.insert(next_cursor.clone()) {
                let message = "the API returned the cursor of an earlier page; check `pagination`";
                return Err(Error::fatal(message).with_code("listing_cursor_repeated"));
            }
            cursor = Some(next_cursor);
        }
        Ok(match totals.iter().max() {
            Some(&total) if (records.len() as u64) < total => {
                let message = format!(
                    "its pages have {} records, but the API reports a total of {total}",
                    records.len()
                );
                PassOutcome::Incomplete(Error::item(message).with_code("listing_incomplete"))
            }
            _ if needs_verification => PassOutcome::Unverified(records),
            _ => PassOutcome::Complete(records),
        })
    }
}

fn build_unstable_error() -> Error {
    Error::item("its records differ between requests for its numbered pages, so one may be missing; check `pagination` and its `start`")
        .with_code("listing_unstable")
}
