//! Detects poison items, which crash a consumer, so that they fail and the rest of the run continues.
//!
//! A repeatedly redelivered chunk gets a dry run: its crash count is incremented in the ledger, it is processed in
//! isolation, and the count is cleared if the process survives. A dry run makes no call and no commit. A dry run is
//! also short and waits for no server, so unrelated crashes are unlikely to be attributed to the same items repeatedly.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use chunkline_api_client::Calls;
use chunkline_core::error::{Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_core::hash::compute_stable_hash;
use chunkline_core::item::Item;
use chunkline_core::message::Header;
use chunkline_core::retry::retry_transient;
use tokio::sync::RwLock;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::complete::process_items;
use super::{ChunkWriter, StepContext};

/// The crash count at which a chunk gets a dry run. After a single crash, redelivered chunks are processed normally.
const MIN_CRASHES_FOR_DRY_RUN: u32 = 2;

/// The number of consecutive dry runs that must crash before their items fail.
const MAX_CRASHES_PER_ITEM: i64 = 3;

/// Isolating each poison item costs several crashes. After this many are found, the rest of the chunk fails too.
const MAX_POISON_ITEMS_PER_CHUNK: usize = 3;

/// With this fan-out, two rounds isolate one item among 20,000, in a few hundred dry runs.
const PARTITIONS_PER_ROUND: usize = 150;

/// A dry run that is still waiting after this long counts as passed, because it did not crash immediately.
const DRY_RUN_TIMEOUT: Duration = Duration::from_secs(1);

/// The range of the delay before a dry run is repeated. The delay lets the process's other tasks finish. The jitter
/// prevents a crash that occurs at a fixed time after startup from always being attributed to the same items.
const DRY_RUN_DELAY_MILLIS: std::ops::Range<u64> = 200..800;

/// Selects the chunks of a step execution that need a dry run, and holds the dependencies of dry runs.
pub struct PoisonDetector {
    /// `epoch - 1` if the consumer runs inside a producer's process, otherwise 0. A crash loses such a consumer's
    /// queue, so this count replaces the broker's redelivery count.
    hosted_crash_count: u32,
    /// Chunks up to this number may have been attempted in an earlier epoch.
    inherited_chunk_count: i64,
    dry_run_lock: Arc<RwLock<()>>,
}

impl PoisonDetector {
    pub fn new(
        execution: &StepExecutionId,
        is_hosted: bool,
        inherited_chunk_count: i64,
        dry_run_lock: Arc<RwLock<()>>,
    ) -> Self {
        Self {
            hosted_crash_count: if is_hosted { (execution.epoch - 1) as u32 } else { 0 },
            inherited_chunk_count,
            dry_run_lock,
        }
    }

    fn needs_dry_run(&self, header: &Header, redelivery_count: u32) -> bool {
        let was_attempted = header.chunk <= self.inherited_chunk_count || header.retried.is_some();
        redelivery_count.max(if was_attempted { self.hosted_crash_count } else { 0 })
            >= MIN_CRASHES_FOR_DRY_RUN
    }
}

/// If the chunk needs a dry run, fails the `items` that crash consumers. Otherwise, only waits until no dry run is in
/// progress.
pub async fn reject_poison_items(
    context: &StepContext,
    header: &Header,
    items: &mut [Item],
    redelivery_count: u32,
) -> Result<()> {
    if context.poison_detector.needs_dry_run(header, redelivery_count) {
        return Box::pin(search_in_isolation(context, header, items)).await;
    }
    drop(context.poison_detector.dry_run_lock.read().await);
    Ok(())
}

async fn search_in_isolation(
    context: &StepContext,
    header: &Header,
    items: &mut [Item],
) -> Result<()> {
    let (dry_run_lock, api_client) = (&context.poison_detector.dry_run_lock, &context.api_client);
    let ChunkWriter { ledger, execution, calls_out, .. } = &*context.writer;
    let _exclusive_guard =
        context.stop.run_until_cancelled(dry_run_lock.write()).await.ok_or_else(Error::stopped)?;

    // A cancelled `Calls` sends no request, but still returns cached responses.
    let stop = CancellationToken::new();
    let calls = calls_out.then(|| Calls::new(api_client, execution, header.chunk, stop.clone()));
    stop.cancel();
    let crash_counts =
        retry_transient("read the ledger", || ledger.get_crash_counts(execution)).await?;
    PoisonSearch { context, header, calls, crash_counts }.reject_poison_items(items).await
}

struct PoisonSearch<'a> {
    context: &'a StepContext,
    header: &'a Header,
    calls: Option<Calls>,
    crash_counts: HashMap<String, i64>,
}

impl PoisonSearch<'_> {
    async fn reject_poison_items(&self, items: &mut [Item]) -> Result<()> {
        let mut poison_count = 0;
        for item in
            items.chunks_mut(1).filter(|item| self.get_crash_count(item) >= MAX_CRASHES_PER_ITEM)
        {
            fail_items(item, "processing this item crashed the consumer in every isolated attempt");
            poison_count += 1;
        }
        if poison_count >= MAX_POISON_ITEMS_PER_CHUNK {
            fail_items(items, "several items in its chunk crashed the consumer");
        }
        self.isolate_poison_items(items).await
    }

    /// Dry-runs `items`. If they have crashed a consumer before, first splits them into up to `PARTITIONS_PER_ROUND`
    /// partitions and recurses into each.
    async fn isolate_poison_items(&self, items: &mut [Item]) -> Result<()> {
        if items.iter().all(|item| item.row.is_err()) {
            return Ok(());
        }
        let crash_count = self.get_crash_count(items);
        if crash_count >= MAX_CRASHES_PER_ITEM {
            fail_items(
                items,
                "its chunk crashed the consumer in every attempt; it may need more memory",
            );
            return Ok(());
        }
        if crash_count > 0 && items.len() > 1 {
            for partition in items.chunks_mut(items.len().div_ceil(PARTITIONS_PER_ROUND)) {
                Box::pin(self.isolate_poison_items(partition)).await?;
            }
        }
        if crash_count > 0 {
            sleep(Duration::from_millis(rand::random_range(DRY_RUN_DELAY_MILLIS))).await;
        }
        self.dry_run_items(items, crash_count + 1).await
    }

    async fn dry_run_items(&self, items: &[Item], attempt: i64) -> Result<()> {
        if self.context.stop.is_cancelled() {
            return Err(Error::stopped());
        }
        let ChunkWriter { ledger, execution, .. } = &*self.context.writer;
        let range_id = compute_range_id(items);
        retry_transient("write to the ledger", || {
            ledger.begin_attempt(execution, &range_id, attempt)
        })
        .await?;
        // An error is ignored here, because it recurs when the chunk is processed normally.
        let _ = timeout(
            DRY_RUN_TIMEOUT,
            process_items(self.context, self.header, items.to_vec(), self.calls.as_ref()),
        )
        .await;
        retry_transient("write to the ledger", || ledger.clear_crash_count(execution, &range_id))
            .await
    }

    fn get_crash_count(&self, items: &[Item]) -> i64 {
        if self.crash_counts.is_empty() {
            0
        } else {
            self.crash_counts.get(&compute_range_id(items)).map_or(0, |count| *count)
        }
    }
}

/// Identifies `items` by their first and last keys, not by chunk, so that their crash count also applies in a retry
/// chunk.
fn compute_range_id(items: &[Item]) -> String {
    let boundary_keys = [items.first(), items.last()].map(|item| item.map(|item| &item.key));
    format!("{:032x}", compute_stable_hash(&boundary_keys))
}

fn fail_items(items: &mut [Item], message: &str) {
    for item in items.iter_mut().filter(|item| item.row.is_ok()) {
        item.row = Err(message.to_owned());
    }
}
