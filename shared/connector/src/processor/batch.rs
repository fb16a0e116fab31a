//! Groups items into batches, so that an item is never resent as part of a different batch.
//!
//! A write-ahead record of each batch is saved before it is sent. An item that is processed again, even in another
//! chunk or run, is looked up in those records: it reads its result from the cached response, or repeats the identical
//! request with the same idempotency key.

use std::collections::BTreeMap;

use chunkline_api_client::{
    Answer, Call, Calls, RecordOwner, RecordUse, Request, ResponseParser, Trouble, compress,
    decompress,
};
use chunkline_core::error::{Class, Error, Result};
use chunkline_core::hash::compute_stable_hash;
use chunkline_core::item::Row;
use chunkline_core::secret::RedactedBytes;
use chunkline_job::Cost;
use futures::future::{BoxFuture, join_all};
use itertools::{Either, Itertools};
use reqwest::Url;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::{Context, Outcome, Processor, collect_outcomes};

/// A processor that sends up to [`Processor::items_per_call`] rows in one request.
pub trait BatchProcessor: Processor {
    /// Builds the request for `batch`, a list of (row, row id) pairs. The request's id must be the result of
    /// [`compute_batch_id`].
    fn build_request(&self, batch: &[(&Row, u128)]) -> Result<Request>;

    /// Rebuilds a recorded request from its parts. `row` is one of its rows.
    fn restore_request(
        &self,
        id: u128,
        url: Url,
        body: Option<String>,
        cost: Cost,
        row: &Row,
    ) -> Result<Request>;

    /// Returns an outcome for each (index in the batch, row) pair of `rows`. `rows` may be a subset of the `batch_size`
    /// items of the request.
    fn read_batch(
        &self,
        response: &Answer,
        batch_size: usize,
        rows: &[(usize, &Row)],
    ) -> Result<Vec<Outcome>, Trouble>;

    fn build_call<'a>(
        &'a self,
        request: Request,
        row_ids: Vec<u128>,
        read: &'a ResponseParser<'a, Vec<Outcome>>,
    ) -> Call<'a, Vec<Outcome>>;
}

/// Returns the id of the request for `batch`. For a single-row batch, it is the row's id.
pub fn compute_batch_id(batch: &[(&Row, u128)]) -> u128 {
    match batch {
        [(_, id)] => *id,
        _ => xxh3_128(&batch.iter().flat_map(|(_, id)| id.to_le_bytes()).collect_vec()),
    }
}

/// Implements [`Processor::process`] for `processor`.
pub async fn process_batches(
    processor: &dyn BatchProcessor,
    rows: &[Row],
    context: Context<'_>,
) -> Result<Vec<Outcome>> {
    let (calls, mut members, mut results) = (context.calls()?, Vec::new(), Vec::new());
    for (index, (row, &row_id)) in rows.iter().zip(context.row_ids).enumerate() {
        match processor.build_request(&[(row, row_id)]) {
            Ok(request) => members.push(BatchMember::new(index, row, &request)),
            // A row whose request cannot be built is excluded from the batches.
            Err(error) => {
                calls.items.finish_row(row_id, true);
                results.push((index, Err(error)));
            }
        }
    }
    results.extend(Batcher { processor, calls }.process_members(members).await?);
    collect_outcomes(
        results.into_iter().sorted_by_key(|(index, _)| *index).map(|(_, result)| result),
    )
}

/// A row for which a request can be built.
#[derive(Clone, Copy)]
struct BatchMember<'a> {
    /// The index in the processor's input rows.
    index: usize,
    row: &'a Row,
    row_id: u128,
    /// The key of the record that identifies the row's batch. The key changes if the item's data is corrected.
    key: u128,
}

impl<'a> BatchMember<'a> {
    /// `request` is the request that would be sent for a batch of only this row.
    fn new(index: usize, row: &'a Row, request: &Request) -> Self {
        Self {
            index,
            row,
            row_id: request.id,
            key: compute_stable_hash(&("member", request.compute_key())),
        }
    }
}

/// The data needed to resend a batch without its rows. Its headers contain no item fields, so they are rebuilt from the
/// job.
#[derive(Serialize, Deserialize)]
struct BatchRecord {
    id: u128,
    url: RedactedBytes,
    body: Option<RedactedBytes>,
    cost: Cost,
    member_keys: Vec<u128>,
}

/// Each result, paired with the index of its row.
type IndexedResults = Vec<(usize, Result<Outcome>)>;

struct Batcher<'a> {
    processor: &'a dyn BatchProcessor,
    calls: &'a Calls,
}

impl Batcher<'_> {
    async fn process_members(&self, members: Vec<BatchMember<'_>>) -> Result<IndexedResults> {
        let contents =
            self.calls.load_records(members.iter().map(|member| member.key).collect()).await?;
        let (mut members_by_batch, mut unsent_members) =
            (BTreeMap::<u128, Vec<_>>::new(), Vec::new());
        for (member, content) in members.into_iter().zip(contents) {
            match content.as_deref().and_then(decompress) {
                Some(batch_key) => members_by_batch.entry(batch_key).or_default().push(member),
                None => unsent_members.push(member),
            }
        }
        let mut results = IndexedResults::new();
        for resume_result in
            join_all(members_by_batch.iter().map(|(key, members)| self.resume_batch(*key, members)))
                .await
        {
            let (finished_results, remaining_members) = resume_result?;
            results.extend(finished_results);
            unsent_members.extend(remaining_members);
        }
        unsent_members.sort_by_key(|member| member.index);
        results.extend(
            join_all(
                unsent_members
                    .chunks(self.processor.items_per_call())
                    .map(|batch| self.send_batch(batch)),
            )
            .await
            .into_iter()
            .flatten(),
        );
        Ok(results)
    }

    /// Sends a new batch. If the API rejects it without side effects, it is bisected to isolate the invalid rows.
    fn send_batch<'b>(&'b self, batch: &'b [BatchMember<'b>]) -> BoxFuture<'b, IndexedResults> {
        Box::pin(async move {
            let rows = batch.iter().map(|member| (member.row, member.row_id)).collect_vec();
            let request = match self.processor.build_request(&rows) {
                Ok(request) => request,
                Err(error) => return self.finish_rows(batch, Err(error)),
            };
            let batch_key = compute_stable_hash(&("batch", request.compute_key()));
            let record = BatchRecord {
                id: request.id,
                url: RedactedBytes::new(request.url.as_str().as_bytes()),
                body: request.body.as_ref().map(|body| RedactedBytes::new(body.as_bytes())),
                cost: request.cost,
                member_keys: batch.iter().map(|member| member.key).collect(),
            };
            let indexed_rows = batch.iter().map(|member| member.row).enumerate().collect_vec();
            let read_response =
                |response: &_| self.processor.read_batch(response, batch.len(), &indexed_rows);
            let mut call = self.processor.build_call(
                request,
                self.register_records(batch_key, batch),
                &read_response,
            );
            call.write_ahead_records.push((batch_key, compress(&record)));
            call.write_ahead_records
                .extend(batch.iter().map(|member| (member.key, compress(&batch_key))));

            let result = self.calls.execute(&call).await;
            if !result.can_split || batch.len() == 1 {
                return self.finish_rows(batch, result.value);
            }
            let (left, right) = batch.split_at(batch.len() / 2);
            // Depth-first, so that `skip_limit` is reached after a few calls if every item is invalid.
            let mut results = self.send_batch(left).await;
            results.extend(self.send_batch(right).await);
            results
        })
    }

    /// Resumes the recorded batch `batch_key`. Returns the results of the `members` that finished, and the members that
    /// must be sent in a new batch.
    async fn resume_batch<'b>(
        &self,
        batch_key: u128,
        members: &[BatchMember<'b>],
    ) -> Result<(IndexedResults, Vec<BatchMember<'b>>)> {
        let content = self.calls.load_records(vec![batch_key]).await?.pop().flatten();
        let Some(record) = content.as_deref().and_then(decompress::<BatchRecord>) else {
            return Ok((IndexedResults::new(), members.to_vec()));
        };
        let request = self.restore_request(&record, members[0].row)?;
        self.retain_records_for_absent_members(
            &record,
            members,
            [batch_key, request.compute_key()],
        )
        .await?;

        let find_indexed_row = |member: &BatchMember<'b>| {
            Some((record.member_keys.iter().position(|key| *key == member.key)?, member.row))
        };
        let indexed_rows = members.iter().filter_map(find_indexed_row).collect_vec();
        if indexed_rows.len() < members.len() {
            return Ok((IndexedResults::new(), members.to_vec()));
        }
        let read_response = |response: &_| {
            self.processor.read_batch(response, record.member_keys.len(), &indexed_rows)
        };
        let call = Call {
            is_repeat: true,
            ..self.processor.build_call(
                request,
                self.register_records(batch_key, members),
                &read_response,
            )
        };
        let result = match call.is_idempotent {
            true => self.calls.replay(&call).await?,
            false => Some(self.calls.execute(&call).await),
        };
        let Some(result) = result.filter(|result| !result.can_split) else {
            return Ok((IndexedResults::new(), members.to_vec()));
        };
        let outcomes = match result.value {
            Ok(outcomes) if result.is_inherited && call.is_idempotent => outcomes,
            value => return Ok((self.finish_rows(members, value), Vec::new())),
        };
        // As with an unbatched call, an item is requested again if a response from an earlier step execution rejected
        // it.
        let (finished_members, remaining_members): (Vec<_>, Vec<_>) =
            members.iter().zip(outcomes).partition_map(|(member, outcome)| match outcome {
                Outcome::Reject(_) => Either::Right(*member),
                outcome => Either::Left((*member, outcome)),
            });
        let (finished_members, outcomes): (Vec<_>, _) = finished_members.into_iter().unzip();
        Ok((self.finish_rows(&finished_members, Ok(outcomes)), remaining_members))
    }

    fn restore_request(&self, record: &BatchRecord, row: &Row) -> Result<Request> {
        let restore_text = |text: &RedactedBytes| {
            let text = text.restore().and_then(|bytes| String::from_utf8(bytes).ok());
            text.ok_or_else(|| {
                Error::fatal(
                    "cannot restore the request of a previously sent batch: it references a secret that this consumer does not have",
                )
            })
        };
        let url = restore_text(&record.url)?
            .parse::<Url>()
            .map_err(|error| Error::from_source(Class::Fatal, error))?;
        let body = record.body.as_ref().map(restore_text).transpose()?;
        self.processor.restore_request(record.id, url, body, record.cost, row)
    }

    /// If another chunk holds an unwritten item of the batch, prevents this chunk's commit from deleting the records
    /// under `keys`.
    async fn retain_records_for_absent_members(
        &self,
        record: &BatchRecord,
        present_members: &[BatchMember<'_>],
        keys: [u128; 2],
    ) -> Result<()> {
        let absent_keys = record
            .member_keys
            .iter()
            .filter(|key| present_members.iter().all(|member| member.key != **key));
        if self
            .calls
            .load_records(absent_keys.copied().collect())
            .await?
            .iter()
            .any(Option::is_some)
        {
            for key in keys {
                self.calls.items.add_record_use(RecordUse {
                    key,
                    owner: RecordOwner::OtherChunk,
                    is_write: false,
                });
            }
        }
        Ok(())
    }

    /// Associates the records of a batch with the items of its `members`, and returns their row ids.
    fn register_records(&self, batch_key: u128, members: &[BatchMember<'_>]) -> Vec<u128> {
        let (row_ids, is_write) = (
            members.iter().map(|member| member.row_id).collect_vec(),
            !self.processor.is_idempotent(),
        );
        self.calls.items.add_record(batch_key, &row_ids, is_write);
        members
            .iter()
            .for_each(|member| self.calls.items.add_record(member.key, &[member.row_id], is_write));
        row_ids
    }

    fn finish_rows(
        &self,
        members: &[BatchMember<'_>],
        outcomes: Result<Vec<Outcome>>,
    ) -> IndexedResults {
        let results = match outcomes {
            Ok(outcomes) => outcomes.into_iter().map(Ok).collect_vec(),
            Err(error) => members.iter().map(|_| Err(error.clone())).collect(),
        };
        let finish_row = |(member, result): (&BatchMember<'_>, Result<Outcome>)| {
            self.calls.items.finish_row(member.row_id, Outcome::is_failure(result.as_ref()));
            (member.index, result)
        };
        members.iter().zip(results).map(finish_row).collect()
    }
}
