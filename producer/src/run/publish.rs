//! Plans, publishes and republishes chunks.

use chunkline_connector::source::SourceStream;
use chunkline_core::bounds::Bounds;
use chunkline_core::crash::crash_point;
use chunkline_core::error::Result;
use chunkline_core::item::Key;
use chunkline_core::message::{Header, MAX_ITEM_BYTES, Payload};
use chunkline_ledger::{Deferral, ItemCounts, Plan, PlannedChunk, ReadMode};
use chunkline_transport::{ChunkMetadata, Confirm};
use tokio::sync::mpsc;

use super::chunker::{Chunker, MAX_CHUNK_BYTES};
use super::coordinator::StepCoordinator;
use super::deferral::DeferralRounds;
use super::plan::{NewChunk, PlanBatch, Planner};
use super::reconcile;

/// Publisher confirms are pipelined, since awaiting each one would make small chunks ten times slower.
const MAX_PENDING_CONFIRMS: usize = 512;

struct Publisher<'a> {
    coordinator: &'a StepCoordinator<'a>,
    plan: Plan,
    rounds: DeferralRounds,
    confirms: mpsc::Sender<Confirm>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum PublishOutcome {
    /// The plan is closed, and every chunk in it is complete.
    Complete,
    /// The chunks within `--limit` are complete.
    LimitReached,
}

pub(super) async fn publish_until_complete(
    coordinator: &StepCoordinator<'_>,
    plan: Plan,
) -> Result<PublishOutcome> {
    let (confirms, mut pending_confirms) = mpsc::channel::<Confirm>(MAX_PENDING_CONFIRMS);
    let await_confirms = async {
        while let Some(confirm) = pending_confirms.recv().await {
            crash_point("before-confirm");
            confirm.await?;
            crash_point("after-confirm");
        }
        Ok(())
    };
    let mut publisher =
        Publisher { coordinator, plan, rounds: DeferralRounds::default(), confirms };
    tokio::select! {
        outcome = publisher.run_publish_loop() => outcome,
        Err(error) = await_confirms => Err(error),
    }
}

impl Publisher<'_> {
    /// In priority order: republishes lost chunks, retries failed items, plans new chunks, and plans deferred items.
    async fn run_publish_loop(&mut self) -> Result<PublishOutcome> {
        let StepCoordinator {
            ledger,
            chunk_step,
            execution,
            failed_chunks,
            in_flight_changed,
            item_limit,
            ..
        } = self.coordinator;
        let chunks_to_retry = ledger.list_chunks_to_retry(execution).await?;
        let mut chunks_to_retry =
            chunks_to_retry.into_iter().filter(|chunk| failed_chunks.contains(chunk)).peekable();
        let (mut planner, mut planning_error) = (None, None);

        loop {
            let (next_to_publish, has_capacity, is_empty) = {
                let mut in_flight = self.coordinator.in_flight.lock();
                (in_flight.take_next_to_publish(), in_flight.has_capacity(), in_flight.is_empty())
            };
            if let Some((chunk, is_oversized)) = next_to_publish {
                self.publish_from_bounds(chunk, is_oversized).await?;
            } else if let Some((chunk, max_items)) =
                item_limit.as_ref().and_then(|limit| limit.lock().take_next_chunk())
            {
                self.admit_chunk(chunk, max_items).await?;
            } else if item_limit.as_ref().is_some_and(|limit| limit.lock().is_reached()) {
                if is_empty {
                    return Ok(PublishOutcome::LimitReached);
                }
                in_flight_changed.notified().await;
            } else if let Some(chunk) = chunks_to_retry.next_if(|_| has_capacity) {
                self.plan_retry(chunk).await?;
            } else if has_capacity && !self.plan.is_closed && planning_error.is_none() {
                let start_planner = || {
                    let remaining_count =
                        item_limit.as_ref().map(|limit| limit.lock().get_remaining_count());
                    Planner::start(chunk_step, self.plan.last_key.clone(), remaining_count)
                };
                tokio::select! {
                    batch = planner.get_or_insert_with(start_planner).receive_batch() => {
                        let mut batch = batch?;
                        planning_error = batch.error.take();
                        self.plan_and_publish(batch).await?;
                    }
                    () = in_flight_changed.notified() => {}
                }
            } else if is_empty {
                if !self.plan_deferred_items().await? {
                    return planning_error.map_or(Ok(PublishOutcome::Complete), Err);
                }
            } else {
                in_flight_changed.notified().await;
            }
        }
    }

    async fn plan_and_publish(&mut self, batch: PlanBatch) -> Result<()> {
        let allocate_new_chunk = |new_chunk: NewChunk| {
            (
                allocate_chunk(&mut self.plan, new_chunk.bounds, new_chunk.item_count, None),
                new_chunk.payload,
            )
        };
        let (chunks, payloads): (Vec<_>, Vec<_>) =
            batch.chunks.into_iter().map(allocate_new_chunk).unzip();
        (self.plan.last_key, self.plan.is_closed) = (batch.through, batch.is_last);
        self.coordinator
            .ledger
            .extend_plan(self.coordinator.execution, &chunks, &self.plan)
            .await?;
        for (chunk, payload) in chunks.into_iter().zip(payloads) {
            if let Some(limit) = &self.coordinator.item_limit {
                limit.lock().postpone_chunk(chunk);
                continue;
            }
            self.coordinator.in_flight.lock().add_chunk(chunk.clone());
            self.publish_chunk(&chunk, payload).await?;
        }
        Ok(())
    }

    async fn plan_retry(&mut self, retry_of_chunk: i64) -> Result<()> {
        let StepCoordinator { ledger, execution, .. } = self.coordinator;
        let keys = ledger.list_failed_keys(*execution, retry_of_chunk).await?;
        let item_count = keys.len() as u64;
        let chunk =
            allocate_chunk(&mut self.plan, Bounds::Keys(keys), item_count, Some(retry_of_chunk));
        ledger.extend_plan(execution, std::slice::from_ref(&chunk), &self.plan).await?;
        self.enqueue_chunk(chunk);
        Ok(())
    }

    /// Starts a round of deferred items, and returns whether there are any. Deferred items of several chunks are
    /// grouped into one new chunk, so that rows which refer to each other can commit together.
    async fn plan_deferred_items(&mut self) -> Result<bool> {
        let StepCoordinator { ledger, execution, chunk_step, .. } = self.coordinator;
        let deferring_chunks = ledger.list_unplanned_deferrals(execution).await?;
        if deferring_chunks.is_empty() {
            return Ok(false);
        }
        reconcile::check_skip_limit(
            self.coordinator,
            self.coordinator.source_item_count.get().copied(),
        )
        .await?;
        let (mut group, mut group_size, mut item_count) = (Vec::<Deferral>::new(), 0, 0);
        for chunk in deferring_chunks {
            let deferral = ledger.get_deferral(*execution, chunk).await?;
            if group.last().is_some_and(|last_deferral| {
                last_deferral.retry_of_chunk != deferral.retry_of_chunk
                    || group_size + deferral.keys.len() > chunk_step.chunk_size() as usize
            }) {
                self.plan_group(std::mem::take(&mut group)).await?;
                group_size = 0;
            }
            group_size += deferral.keys.len();
            item_count += deferral.keys.len();
            group.push(deferral);
        }
        self.plan_group(group).await?;
        self.rounds.start_round(item_count);
        Ok(true)
    }

    async fn plan_group(&mut self, group: Vec<Deferral>) -> Result<()> {
        let StepCoordinator { ledger, execution, .. } = self.coordinator;
        let deferring_chunks: Vec<_> = group.iter().map(|deferral| deferral.chunk).collect();
        let retry_of_chunk = group.first().and_then(|deferral| deferral.retry_of_chunk);
        let keys: Vec<_> = group.into_iter().flat_map(|deferral| deferral.keys).collect();
        let item_count = keys.len() as u64;
        let chunk = allocate_chunk(&mut self.plan, Bounds::Keys(keys), item_count, retry_of_chunk);
        ledger.plan_deferred_items(execution, &deferring_chunks, &chunk, &self.plan).await?;
        self.enqueue_chunk(chunk);
        Ok(())
    }

    fn enqueue_chunk(&self, chunk: PlannedChunk) {
        match &self.coordinator.item_limit {
            Some(limit) => limit.lock().postpone_chunk(chunk),
            None => self.coordinator.in_flight.lock().add_chunk_to_publish(chunk),
        }
    }

    /// Schedules the first `max_items` items of a `chunk` that `--limit` postponed. A larger chunk is split after them.
    async fn admit_chunk(&mut self, chunk: PlannedChunk, max_items: u64) -> Result<()> {
        let mut stream =
            SourceStream::start(&self.coordinator.chunk_step.source, chunk.bounds.clone());
        let (mut item_count, mut last_key) = (0, None);
        while let Some(items) = stream.next().await? {
            let last_index = (max_items - 1).checked_sub(item_count);
            last_key = last_key.or_else(|| Some(items.get(last_index? as usize)?.key.clone()));
            item_count += items.len() as u64;
        }
        let admitted_chunk = match last_key.filter(|_| item_count > max_items) {
            None => Some(chunk),
            Some(last_key) => {
                let subchunks = self.split_chunk(
                    &chunk,
                    vec![(last_key, max_items as u32)],
                    (item_count - max_items) as u32,
                );
                subchunks.await?.into_iter().next()
            }
        };
        if let Some((chunk, limit)) = admitted_chunk.zip(self.coordinator.item_limit.as_ref()) {
            limit.lock().admit_chunk(chunk.number, item_count);
            self.coordinator.in_flight.lock().add_chunk_to_publish(chunk);
        }
        Ok(())
    }

    /// Publishes `chunk` with the items that are currently within its bounds, or splits it if it is oversized.
    async fn publish_from_bounds(&mut self, chunk: PlannedChunk, is_oversized: bool) -> Result<()> {
        let has_payload = self.coordinator.chunk_step.definition.read_mode == ReadMode::Producer;
        if !has_payload && !is_oversized {
            return self.publish_chunk(&chunk, None).await;
        }
        let mut stream =
            SourceStream::start(&self.coordinator.chunk_step.source, chunk.bounds.clone());
        let mut chunker =
            Chunker::new(u32::MAX, if has_payload { MAX_ITEM_BYTES } else { MAX_CHUNK_BYTES });
        let mut split_points = Vec::new();
        while let Some(items) = stream.next().await? {
            split_points.extend(
                chunker.add_items(items).into_iter().map(|encoded_chunk| {
                    (encoded_chunk.last_key, encoded_chunk.payload.item_count())
                }),
            );
        }
        let last_payload =
            chunker.finish_chunk().map_or_default(|encoded_chunk| encoded_chunk.payload);
        if split_points.is_empty() {
            return self.publish_chunk(&chunk, has_payload.then_some(last_payload)).await;
        }
        // Rows within the chunk's bounds have grown or been inserted, so it exceeds the size limit.
        let subchunks = self.split_chunk(&chunk, split_points, last_payload.item_count()).await?;
        subchunks
            .into_iter()
            .for_each(|subchunk| self.coordinator.in_flight.lock().add_chunk_to_publish(subchunk));
        Ok(())
    }

    /// Replaces `chunk` with subchunks and returns them, or returns an empty vector if `chunk` is already complete.
    /// Each of `split_points` is the last key and the item count of one subchunk; a final subchunk of `last_item_count`
    /// items follows them.
    async fn split_chunk(
        &mut self,
        chunk: &PlannedChunk,
        split_points: Vec<(Key, u32)>,
        last_item_count: u32,
    ) -> Result<Vec<PlannedChunk>> {
        let (keys, sizes): (Vec<Key>, Vec<u32>) = split_points.into_iter().unzip();
        let mut plan = self.plan.clone();
        let allocate_subchunk = |(bounds, size): (Bounds, u32)| {
            let item_count =
                if let Bounds::Keys(keys) = &bounds { keys.len() as u64 } else { size.into() };
            allocate_chunk(&mut plan, bounds, item_count, chunk.retry_of_chunk)
        };
        let subchunks = chunk
            .bounds
            .split_after(&keys)
            .into_iter()
            .zip(sizes.into_iter().chain([last_item_count]));
        let subchunks: Vec<_> = subchunks.map(allocate_subchunk).collect();

        let StepCoordinator { ledger, execution, in_flight, job, chunk_step, .. } =
            self.coordinator;
        if let Some(remote) = &chunk_step.remote_database
            && !ledger.insert_tombstone_if_unwritten(remote, execution, job, chunk.number).await?
        {
            return Ok(Vec::new());
        }
        if !ledger.split_if_incomplete(execution, chunk.number, &subchunks, &plan).await? {
            return Ok(Vec::new());
        }
        self.plan = plan;
        in_flight
            .lock()
            .mark_completed(chunk.number, ItemCounts { chunk_count: 1, ..ItemCounts::default() });
        Ok(subchunks)
    }

    /// Publishes the message of `chunk`. If `payload` is `None`, the message has the chunk's bounds, and the consumer
    /// reads the items from the source.
    async fn publish_chunk(&self, chunk: &PlannedChunk, payload: Option<Payload>) -> Result<()> {
        let StepCoordinator { ledger, transport, job, step, execution, metrics, .. } =
            self.coordinator;
        let bounds = payload.is_none().then(|| chunk.bounds.clone());
        let message = payload.unwrap_or_default().into_message(&Header {
            ledger: ledger.id().to_owned(),
            execution: (*execution).clone(),
            chunk: chunk.number,
            retried: chunk.retry_of_chunk.map(|_| chunk.item_count),
            bounds,
            deferral: self.rounds.get_state(chunk),
        });
        let bytes = message.len();
        let metadata = ChunkMetadata { job, run: &execution.run, step, chunk: chunk.number };
        let confirm = transport.publish(&metadata, message).await?;
        metrics.record_publish();
        self.coordinator.in_flight.lock().mark_published(chunk.number, bytes);
        // The send fails only after a confirm has failed, which ends the attempt.
        let _ = self.confirms.send(confirm).await;
        Ok(())
    }
}

/// Allocates the next chunk number in `plan`, and builds the chunk.
fn allocate_chunk(
    plan: &mut Plan,
    bounds: Bounds,
    item_count: u64,
    retry_of_chunk: Option<i64>,
) -> PlannedChunk {
    plan.chunk_count += 1;
    PlannedChunk { number: plan.chunk_count, bounds, item_count, retry_of_chunk }
}
