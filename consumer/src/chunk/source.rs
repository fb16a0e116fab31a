//! Consumer-side access to a step's source, for steps in which consumers read items directly from the source.

use std::sync::Arc;

use chunkline_connector::source::{
    self, Consumable, PinnedSchema, PushdownResult, Source, SourceStream,
};
use chunkline_core::bounds::Bounds;
use chunkline_core::error::Result;
use chunkline_core::item::{Aggregation, Item};
use chunkline_core::message::{MAX_ITEM_BYTES, reject_if_oversized};
use chunkline_core::retry::retry_transient;
use chunkline_core::secret::Secrets;
use chunkline_database::Database;
use chunkline_job::{ChunkStep, Job};
use chunkline_ledger::ChunkStepDefinition;
use tokio::sync::{OnceCell, Semaphore};

use crate::Registry;

/// High enough that the commit transactions do not wait for input, and low enough to leave connections for them.
const MAX_CONCURRENT_READS: usize = 2;

/// A source that is opened when the first chunk needs it, so that an unreachable source blocks no other run.
pub struct LazySource {
    job: Arc<Job>,
    step: ChunkStep,
    definition: ChunkStepDefinition,
    database: Database,
    secrets: Secrets,
    registry: Registry,
    source: OnceCell<Arc<dyn Source>>,
    read_semaphore: Semaphore,
}

impl LazySource {
    pub fn new(
        job: &Arc<Job>,
        step: &ChunkStep,
        definition: &ChunkStepDefinition,
        database: &Database,
        secrets: &Secrets,
        registry: &Registry,
    ) -> Result<Self> {
        step.source.select_by_type(registry.sources())?;
        step.source.require_secrets(secrets)?;
        Ok(Self {
            job: job.clone(),
            step: step.clone(),
            definition: definition.clone(),
            database: database.clone(),
            secrets: secrets.clone(),
            registry: registry.clone(),
            source: OnceCell::new(),
            read_semaphore: Semaphore::new(MAX_CONCURRENT_READS),
        })
    }

    async fn get_or_open(&self) -> Result<&Arc<dyn Source>> {
        let pinned_schema = PinnedSchema {
            window: self.definition.window,
            columns: Some(&self.definition.columns),
        };
        let source_types = self.registry.sources();
        let open_source = || async {
            let source = source::open(
                source_types,
                &self.job,
                &self.step,
                &self.database,
                &self.secrets,
                pinned_schema,
            )
            .await?;
            if let Some(marker) = &self.definition.source_marker {
                source.verify_marker(marker).await?;
            }
            Ok(source)
        };
        self.source.get_or_try_init(|| retry_transient("open the source", open_source)).await
    }

    pub async fn get_consumable(&self) -> Result<&dyn Consumable> {
        self.get_or_open().await?.require_consumable()
    }

    /// Returns the items within `bounds`, or `None` if their total size exceeds `MAX_ITEM_BYTES`.
    pub async fn read_items(&self, bounds: &Bounds) -> Result<Option<Vec<Item>>> {
        let (source, _permit) = (self.get_or_open().await?, self.read_semaphore.acquire().await);
        retry_transient("read the source", || async {
            let mut stream = SourceStream::start(source, bounds.clone());
            let (mut items, mut byte_count) = (Vec::new(), 0);
            while let Some(mut batch) = stream.next().await? {
                byte_count += batch.iter_mut().map(reject_if_oversized).sum::<usize>();
                if byte_count > MAX_ITEM_BYTES {
                    return Ok(None);
                }
                items.append(&mut batch);
            }
            Ok(Some(items))
        })
        .await
    }

    pub async fn push_down_aggregate(
        &self,
        bounds: &Bounds,
        aggregation: &Aggregation,
    ) -> Result<Option<PushdownResult>> {
        let (source, _permit) =
            (self.get_or_open().await?.require_pushdown()?, self.read_semaphore.acquire().await);
        retry_transient("aggregate in the source", || {
            source.push_down_aggregate(bounds, aggregation)
        })
        .await
    }
}
